//! What dropped requests and short receives may hold, and whom those bounds slow down.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use taglane::{Error, ProgressThread, Settings, SharedRequest, Target, Worker};
use taglane_tests::{Net, isolated};

use crate::support::{Bell, block_on, poll_with, progress_threads};

/// Waiting for the stalled rank would pass the deadline, as each wait is longer than the last.
#[test]
fn sends_that_timed_out_block_no_task_and_no_other_rank() {
    isolated(|| {
        let [zero, one, two] = progress_threads(&Settings::default());
        let (world, data) = (zero.world(), Arc::new(vec![1u8; 4 << 20]));
        let mut outbox = world.outbox(2, usize::MAX);
        for _ in 0..200 {
            let mut send = world.isend(data.clone(), 2, 1);
            assert!(poll_with(&mut send, Bell::new()).is_pending());
            outbox.start(data.clone(), 1);
        }
        drop(outbox);
        block_on(world.isend(vec![1u8; 8], 2, 2)).unwrap();
        drop(world.isend(data.clone(), 1, 1));
        let (bytes, _) = one.world().recv_vec::<u8>(0, 1, 4 << 20).unwrap();
        assert!(bytes == *data);
        drop(two);
    });
}

#[test]
fn dropped_accesses_to_a_stalled_target_slow_their_thread() {
    const COUNT: usize = 4000;
    isolated(|| {
        let mut settings = Settings::default();
        Net::named("ofi_tcp").select(&mut settings);
        let ranks = progress_threads::<2>(&settings);
        let open = |worker: &Worker| worker.world().allocate_window::<u64>(1)?.share();
        let opened =
            block_on(async { tokio::join!(ranks[0].run_async(open), ranks[1].run_async(open)) });
        let (origin, target) = (opened.0.unwrap(), opened.1.unwrap());
        let (started, at) = (AtomicUsize::new(0), Target::new(1, 0));
        let ((stalled, has_stalled), (resume, resumed)) = (mpsc::channel(), mpsc::channel());
        thread::scope(|threads| {
            threads.spawn(|| {
                ranks[1].run(move |_| {
                    stalled.send(()).unwrap();
                    resumed.recv().unwrap()
                })
            });
            has_stalled.recv().unwrap();
            threads.spawn(|| {
                for number in 1..=COUNT {
                    drop(origin.iput(vec![number as u64], at));
                    started.fetch_add(1, SeqCst);
                }
            });
            // The allowance has to grow once for this.
            while started.load(SeqCst) <= 1100 {
                thread::sleep(Duration::from_millis(1));
            }
            thread::sleep(Duration::from_millis(200));
            let count = started.load(SeqCst);
            resume.send(Ok::<(), Error>(())).unwrap();
            assert!(count < COUNT, "all {count} puts are held");
        });
        origin.iflush(1).finish().unwrap();
        let mut last = [0];
        target.read(0, &mut last).unwrap();
        assert_ne!(last, [0]);
    });
}

const HUGE: usize = 24 << 20;

type Sends = Vec<SharedRequest<Arc<Vec<u8>>>>;

/// The last of six messages has room only when the allowance has grown three times, and that takes
/// a second each time. So a machine that has been slower than this may have let it through.
const BEFORE_IT_FITS: Duration = Duration::from_secs(2);

/// Matches six long messages to short receives, and waits until the two that fit have been sent.
fn truncate_six([zero, one]: &[ProgressThread; 2]) -> (Sends, Vec<SharedRequest<Vec<u8>>>) {
    let (data, start) = (Arc::new(vec![7u8; HUGE]), Instant::now());
    let receive = |tag| one.world().irecv(vec![0u8; 4096], 0, tag);
    // Some are posted before their messages come, and some after.
    let mut receives = Vec::from_iter((0..4).map(receive));
    let sends = Vec::from_iter((0..6).map(|tag| zero.world().isend(data.clone(), 1, tag)));
    one.world().probe(0, 5).unwrap();
    receives.extend((4..6).map(receive));
    sends[1].wait().unwrap();
    let last = sends[5].wait_timeout(Duration::from_millis(200));
    assert!(last == Err(Error::Timeout) || start.elapsed() > BEFORE_IT_FITS);
    (sends, receives)
}

#[test]
fn short_receives_keep_a_bounded_total_and_lose_no_bytes() {
    isolated(|| {
        let ranks = progress_threads(&Settings::default());
        let (world, (sends, receives)) = (ranks[1].world(), truncate_six(&ranks));
        drop(receives);
        let whole = vec![7u8; HUGE];
        assert!(world.recv(vec![0u8; HUGE], 0, 5).unwrap().0 == whole);
        for tag in 0..5 {
            assert!(world.recv_vec::<u8>(0, tag, HUGE).unwrap().0 == whole);
        }
        sends.iter().for_each(|send| _ = send.wait().unwrap());

        let start = Instant::now();
        let (sends, receives) = truncate_six(&ranks);
        // No room is freed for this one, so the allowance has to grow.
        sends[2].wait().unwrap();
        // A blocking receive needs no room at all.
        let other = ranks[0].world().isend(whole, 1, 9);
        let failure = world.recv(Vec::<u8>::new(), 0, 9).unwrap_err();
        assert!(matches!(failure.error, Error::Truncated { .. }));
        other.wait().unwrap();
        assert!(sends[5].test() == Ok(None) || start.elapsed() > BEFORE_IT_FITS);
        for receive in receives {
            let failure = block_on(receive).unwrap_err();
            assert!(matches!(
                failure.error,
                Error::Truncated { capacity: 4096, .. }
            ));
        }
        sends.iter().for_each(|send| _ = send.wait().unwrap());
    });
}

#[test]
fn a_receive_that_waits_for_room_fails_when_its_sender_leaves() {
    isolated(|| {
        let mut settings = Settings::default();
        settings.linger = Duration::from_millis(50);
        let ranks = progress_threads(&settings);
        let start = Instant::now();
        let (_sends, receives) = truncate_six(&ranks);
        let [zero, _one] = ranks;
        match (zero.close(), receives[5].wait()) {
            (Err(Error::Undelivered { .. }), Err(Error::PeerGone { .. })) => {}
            ends => assert!(start.elapsed() > BEFORE_IT_FITS, "{ends:?}"),
        }
    });
}
