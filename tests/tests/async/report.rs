//! What a stuck rank says.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

use taglane::{Any, Error, Mode, Worker};
use taglane_tests::{Job, Net, meet, meet_polling, on_transports, poll_until};

use crate::support::block_on;

#[track_caller]
fn assert_lines(report: &str, lines: &[&str]) {
    for line in lines {
        let found = report.lines().any(|other| other.trim() == *line);
        assert!(found, "{line:?} is not in:\n{report}");
    }
}

fn near_misses_are_named(worker: &Worker) {
    let world = worker.world();
    let other = world.duplicate().unwrap();
    match world.rank() {
        0 => {
            let _receive = world.irecv(vec![0u8; 16], 1, 7).unwrap();
            poll_until(worker, || worker.counters().unexpected == 4);
            assert_eq!(world.iprobe(2, 8), Ok(None));
            let report = worker.report();
            let wait = report.lines().nth(1).unwrap();
            let mut parts: Vec<_> = wait.trim().split("; ").collect();
            parts[1..].sort_unstable();
            let expected = [
                "waiting for tag 7 from rank 1",
                "rank 1 sent tag 7 in communicator 1",
                "rank 1 sent tag 8",
                "rank 2 sent tag 7",
            ];
            assert_eq!(parts, expected);
            assert!(report.contains("probing for tag 8 from rank 2; rank"));
            let lines = [
                "rank 0 of 3",
                "posted receives: 1",
                "tag 7 from rank 1, 16 bytes",
                "unexpected messages: 4",
                "tag 9 from rank 2, 3 bytes",
            ];
            assert_lines(&report, &lines);
            meet_polling(worker);
            world.recv(&mut [0u8], 1, 8).unwrap();
        }
        1 => {
            let send = world.isend_in(Mode::Synchronous, "a", 0, 8).unwrap();
            other.send("b", 0, 7).unwrap();
            let line = "tag 8 to rank 0, not matched yet, 1 bytes";
            assert_lines(&worker.report(), &["unfinished sends: 1", line]);
            meet_polling(worker);
            send.finish().unwrap();
        }
        _ => {
            world.send("cc", 0, 7).unwrap();
            world.send("ddd", 0, 9).unwrap();
            meet_polling(worker);
        }
    }
}

on_transports!([shm ucx_tcp] Job::new(3) => near_misses_are_named);

fn a_message_given_back_keeps_its_source(worker: &Worker) {
    let world = worker.world();
    if world.rank() == 1 {
        world.recv(&mut [0u8; 0], 0, 0).unwrap();
        world.send("abc", 0, 7).unwrap();
    } else {
        let receive = world.irecv(vec![0u8; 16], Any, 7).unwrap();
        world.send(&[0u8; 0], 1, 0).unwrap();
        poll_until(worker, || !receive.is_active());
        drop(receive);
        assert_lines(&worker.report(), &["tag 7 from rank 1, 3 bytes"]);
        world.recv(&mut [0u8; 3], 1, 7).unwrap();
    }
}

on_transports!([shm] Job::new(2) => a_message_given_back_keeps_its_source);

fn long_queues_are_summarised_and_gone_peers_named(worker: &Worker) {
    let world = worker.world();
    if world.rank() == 1 {
        return (0..5000).for_each(|n| world.send("xy", 0, n % 100).unwrap());
    }
    assert!(matches!(world.probe(1, 100), Err(Error::PeerGone { .. })));
    let report = worker.report();
    let lines = [
        "unexpected messages: 5000",
        "50 times tag 0 from rank 1, 100 bytes",
        "and 4600 more",
    ];
    assert_lines(&report, &lines);
    assert!(report.contains("rank 1 is gone") && report.lines().count() < 20);
}

on_transports!([shm] Job::new(2) => long_queues_are_summarised_and_gone_peers_named);

const STALL: Duration = Duration::from_millis(150);

/// Gives a wait for this process to print some words on its standard error, which from now on goes
/// to its standard output.
#[allow(unsafe_code)]
fn watch_for(words: &'static str) -> impl FnOnce() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    // SAFETY: both descriptors are open, and standard error stays open.
    assert_eq!(unsafe { libc::dup2(writer.as_raw_fd(), 2) }, 2);
    let (sender, seen) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        // A report is one write, which a pipe keeps whole.
        let mut bytes = vec![0; 1 << 16];
        while let Ok(len @ 1..) = reader.read(&mut bytes) {
            std::io::stdout().write_all(&bytes[..len]).unwrap();
            if String::from_utf8_lossy(&bytes[..len]).contains(words) {
                _ = sender.send(());
            }
        }
    });
    move || seen.recv().unwrap()
}

/// Gives the reports printed while rank 1 sends the wrong tag, and much later the right one. That is
/// not before the first report, if one is expected.
fn reports(is_expected: bool, wait: fn(&Worker)) -> Option<Vec<String>> {
    let job = Job::new(2).with(|settings| settings.stall_report = Some(STALL));
    let output = job.run(Net::named("shm"), |worker| {
        let world = worker.world();
        if world.rank() == 0 {
            meet();
            return wait(worker);
        }
        let await_report = is_expected.then(|| watch_for("stalled for"));
        world.send("a", 0, 8).unwrap();
        meet();
        await_report.map_or_else(|| sleep(5 * STALL), |await_report| await_report());
        sleep(5 * STALL);
        world.send("b", 0, 7).unwrap();
    })?;
    let reports = output.split("taglane: stalled for ").skip(1);
    Some(reports.map(str::to_owned).collect())
}

fn assert_one_report(verb: &str, wait: fn(&Worker)) {
    let reports = reports(true, wait).unwrap();
    assert_eq!(reports.len(), 1, "{reports:?}");
    let line = format!("{verb} for tag 7 from rank 1; rank 1 sent tag 8");
    assert_lines(&reports[0], &[&line]);
}

#[test]
fn a_blocked_receive_is_reported_once() {
    assert_one_report("waiting", |w| _ = w.world().recv(&mut [0u8], 1, 7).unwrap());
}

#[test]
fn a_blocked_probe_is_reported_once() {
    assert_one_report("probing", |w| _ = w.world().probe(1, 7).unwrap());
}

#[test]
fn a_polling_loop_is_reported_once() {
    assert_one_report("waiting", |worker| {
        let receive = worker.world().irecv(vec![0u8], 1, 7).unwrap();
        while receive.test().unwrap().is_none() {
            sleep(Duration::from_millis(1));
        }
    });
}

#[test]
fn a_future_is_reported_once() {
    assert_one_report("probing", |w| {
        _ = block_on(w.world().probe_async(1, 7)).unwrap()
    });
}

#[test]
fn a_rank_that_moves_or_waits_for_nothing_is_not_reported() {
    let reports = reports(false, |worker| {
        let (world, start) = (worker.world(), Instant::now());
        let idle = world.irecv(vec![0u8], Any, 5).unwrap();
        while start.elapsed() < 5 * STALL {
            world.sendrecv("a", 0, 1, &mut [0u8], 0, 1).unwrap();
            worker.progress();
            sleep(Duration::from_millis(1));
        }
        drop(idle);
        while worker.counters().unexpected < 2 {
            worker.progress();
            sleep(Duration::from_millis(1));
        }
    });
    assert_eq!(reports, Some(Vec::new()));
}

#[test]
fn a_lane_is_reported_only_when_it_stands_still() {
    const MESSAGES: usize = 60;
    const LAST: &str = "waiting for message 60 of a lane from rank 1";
    let job = Job::new(2).with(|settings| settings.stall_report = Some(5 * STALL));
    let output = job.run(Net::named("shm"), |worker| {
        let (world, lane) = (worker.world(), worker.world().lane::<u8>(0, 8));
        let sends = world.rank() == 1;
        let mut await_report = sends.then(|| watch_for(LAST));
        let mut last = Instant::now();
        meet();
        let lane = if sends { lane.to(0) } else { lane.from(1) };
        let mut lane = lane.open().unwrap();
        for number in 0..=MESSAGES {
            if sends {
                match number {
                    MESSAGES => await_report.take().unwrap()(),
                    _ => sleep(STALL / 6),
                }
                lane.acquire().unwrap();
                lane.publish(8).unwrap();
            } else {
                lane.receive().unwrap();
                lane.release().unwrap();
            }
            // A loaded machine can make the lane stand still too, and then a report is right.
            let step = std::mem::replace(&mut last, Instant::now()).elapsed();
            if number < MESSAGES && step > 2 * STALL {
                println!("the machine held a rank up");
            }
        }
    });
    let output = output.unwrap();
    let count = |words| output.matches(words).count();
    assert!(
        count("stalled for") <= 1 + count("held a rank up"),
        "{output}"
    );
    assert_lines(&output, &[LAST]);
}
