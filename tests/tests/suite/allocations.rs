//! Messages to and from memory that the other ranks of the host can map.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::time::Duration;

use taglane::{Allocation, Layout, wait_all};

use crate::support::*;
use crate::system::*;

/// Longer than any ring, so it cannot wait in one.
const HUGE: usize = 3 << 20;

fn zeros(worker: &Worker, len: usize) -> Allocation<u8> {
    let allocation = worker.allocate(len).unwrap();
    assert_eq!(allocation.is_shared(), net().transport == "shm");
    allocation
}

fn stamped(worker: &Worker, stamp: u64, len: usize) -> Allocation<u8> {
    let mut allocation = worker.allocate(len).unwrap();
    allocation.copy_from_slice(&pattern(stamp, len));
    allocation
}

fn any_part_meets_any_buffer(worker: &Worker) {
    const ROOM: usize = LONG + 100;
    let (world, rank, peer) = pair(worker);
    let mut shared = [(); 2].map(|()| zeros(worker, ROOM));
    let mut private = [(); 2].map(|()| vec![0u8; ROOM]);
    let mut random = fastrand::Rng::with_seed(rank.into());
    for round in 0..48 {
        let [out, into] = [0, 1].map(|_| random.bool());
        let ([shared_out, shared_in], [private_out, private_in]) = (&mut shared, &mut private);
        let out: &mut [u8] = if out { shared_out } else { private_out };
        let into: &mut [u8] = if into { shared_in } else { private_in };
        let (len, from, to) = (
            [8, 40_000, LONG][round % 3],
            random.usize(..99),
            random.usize(..99),
        );
        let (out, room) = (&mut out[from..][..len], len - round % 2 * random.usize(..8));
        out.copy_from_slice(&pattern(round as u64, len));
        into.fill(0xee);
        let outcome = world.sendrecv(out, peer, 1, &mut into[to..][..room], peer, 1);
        assert_eq!(matches!(outcome, Err(Error::Truncated { .. })), room < len);
        assert_pattern(&into[to..][..room], round as u64);
        assert!((into[..to].iter().chain(&into[to + room..])).all(|&byte| byte == 0xee));
    }
}

/// There are enough of them for a receiver to try both the ring and a pull, and then to choose.
fn exchanges_into_private_memory_go_either_way(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    let (mut shared, mut private) = (zeros(worker, LONG), vec![0; LONG]);
    let mut into = vec![0; LONG];
    for round in 1..=40 {
        let out: &mut [u8] = if round % 2 == 0 {
            &mut shared
        } else {
            &mut private
        };
        out.fill(round);
        world.sendrecv(out, peer, 1, &mut into, peer, 1).unwrap();
        assert!(into == *out);
    }
}

fn persistent_and_strided_requests_use_it(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    let mut send = world.send_init(zeros(worker, LONG), peer, 1).unwrap();
    let mut receive = world.recv_init(zeros(worker, LONG), peer, 1).unwrap();
    for round in 0..3 {
        (send.buffer_mut().unwrap()).copy_from_slice(&pattern(round, LONG));
        receive.start().and_then(|()| send.start()).unwrap();
        send.wait().and_then(|_| receive.wait()).unwrap();
        assert_pattern(receive.buffer().unwrap(), round);
    }
    let halves = Layout::strided(0, 2, LONG / 2, LONG).unwrap();
    let (mut gaps, mut whole) = (zeros(worker, 2 * LONG), stamped(worker, 7, LONG));
    (world.sendrecv(&whole, peer, 1, &mut halves.of(&mut gaps[..]), peer, 1)).unwrap();
    whole.fill(0);
    (world.sendrecv(&halves.of(&gaps[..]), peer, 1, &mut whole, peer, 1)).unwrap();
    assert_pattern(&whole, 7);
}

on_transports!([shm shm_no_cma ucx_tcp] every_protocol(2) =>
    any_part_meets_any_buffer,
    exchanges_into_private_memory_go_either_way,
    persistent_and_strided_requests_use_it,
);

/// The kernel may not copy, as the first message shows. So the others are read from the mapping.
fn a_message_leaves_it_without_its_sender(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    let send = (rank == 0).then(|| isend(world, 1, LONG, peer, 1));
    let receive = (rank == 1).then(|| world.irecv(vec![0u8; LONG], peer, 1).unwrap());
    meet();
    (receive.as_ref()).inspect(|it| assert_eq!(it.wait_timeout(BRIEF), Err(Error::Timeout)));
    meet();
    send.inspect(|send| _ = send.wait().unwrap());
    receive.map(|receive| expect_in(receive, 1, LONG));
    for round in 0..12 {
        let send = (rank == 0).then(|| world.isend(stamped(worker, round, LONG), peer, 1).unwrap());
        match (rank, round % 3) {
            (0, _) => {}
            (_, 0) => {
                let receive = world.irecv(zeros(worker, LONG), peer, 1).unwrap();
                assert_pattern(&receive.finish().unwrap().0, round);
            }
            _ => _ = expect(world, round, LONG, peer, 1),
        }
        meet();
        send.inspect(|send| _ = send.wait().unwrap());
    }
}

/// The receiver makes no call after its answer, and a ring would hold only a part.
fn a_message_enters_it_without_its_receiver(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    if rank == 0 {
        world.send(&vec![1u8; HUGE], peer, 1).unwrap();
        return;
    }
    let mut buffer = zeros(worker, HUGE);
    let last = &raw mut buffer[HUGE - 1];
    world.probe(peer, 1).unwrap();
    let receive = world.irecv(buffer, peer, 1).unwrap();
    worker.progress();
    // SAFETY: the request keeps the memory, whose bytes only go from zero to one.
    while unsafe { last.read_volatile() } == 0 {
        std::thread::yield_now();
    }
    assert!(*receive.finish().unwrap().0 == *vec![1; HUGE]);
}

on_transports!([shm_no_cma] Job::new(2) =>
    a_message_leaves_it_without_its_sender,
    a_message_enters_it_without_its_receiver,
);

/// The receiver has offered its buffer, pulled instead, and given the memory another use. The
/// sender then comes to that offer.
fn a_late_sender_never_writes_a_buffer_that_was_freed(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    if rank == 0 {
        let send = isend(world, 1, LONG, peer, 1);
        meet();
        send.wait().unwrap();
        return meet();
    }
    let receive = world.irecv(zeros(worker, LONG), peer, 1).unwrap();
    let first = receive.finish().unwrap().0;
    assert_pattern(&first, 1);
    let address = first.as_ptr();
    drop(first);
    let second = zeros(worker, LONG);
    meet();
    meet();
    assert!(second.as_ptr() == address && second.iter().all(|&byte| byte == 0));
}

/// Rank 1 has claimed the message, and reads it only after the buffer has been used again.
fn a_panic_takes_a_send_buffer_back(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    world.barrier().unwrap();
    if rank == 0 {
        let mut data = stamped(worker, 1, LONG);
        let scope = || {
            world.scope::<()>(|scope| {
                scope.isend(&data, peer, 1)?;
                meet_polling(worker);
                resume_unwind(Box::new("on purpose"))
            })
        };
        assert!(catch_unwind(AssertUnwindSafe(scope)).is_err());
        data.fill(0);
        meet();
        return meet_polling(worker);
    }
    let message = world.mprobe(peer, 1).unwrap();
    meet_polling(worker);
    meet();
    assert_pattern(&message.recv_vec::<u8>().unwrap(), 1);
    meet_polling(worker);
}

/// A rank can lend 128 buffers for writing at once. The others go another way.
fn more_receives_than_permits_are_under_way(worker: &Worker) {
    const LEN: usize = 64 << 10;
    let (world, _, peer) = pair(worker);
    let send = |tag: u8| {
        let mut data = zeros(worker, LEN);
        data.fill(tag);
        world.isend(data, peer, i32::from(tag)).unwrap()
    };
    let receive = |tag| world.irecv(zeros(worker, LEN), peer, tag).unwrap();
    let receives = Vec::from_iter((1..=200).map(receive));
    wait_all(&Vec::from_iter((1..=200).map(send))).unwrap();
    for (tag, receive) in (1..=200).zip(receives) {
        assert!(*receive.finish().unwrap().0 == [tag; LEN]);
    }
}

on_transports!([shm] every_protocol(2) =>
    a_late_sender_never_writes_a_buffer_that_was_freed,
    a_panic_takes_a_send_buffer_back,
    more_receives_than_permits_are_under_way,
);

/// Runs two ranks as processes.
fn run(rank: impl FnOnce(Worker)) {
    if let Some(job) = Job::new(2).spawn(Net::named("shm"), rank) {
        job.finish(&[]);
    }
}

/// Ones, with a page in the middle that stops this process when it is first read.
fn ones_that_stop_their_reader() -> &'static [u8] {
    static PAGE: AtomicPtr<libc::c_void> = AtomicPtr::new(std::ptr::null_mut());
    extern "C" fn stop(_signal: i32) {
        // SAFETY: both are system calls, and the page is one of the mapping below.
        unsafe {
            libc::raise(libc::SIGSTOP);
            libc::mprotect(PAGE.load(SeqCst), 1, libc::PROT_READ);
        }
    }
    let ones = map_pages(HUGE);
    ones.fill(1);
    PAGE.store(ones[HUGE / 2..].as_mut_ptr().cast(), SeqCst);
    // SAFETY: the handler makes the page readable again.
    unsafe {
        libc::signal(libc::SIGSEGV, stop as extern "C" fn(i32) as usize);
        assert_eq!(libc::mprotect(PAGE.load(SeqCst), 1, libc::PROT_NONE), 0);
    }
    ones
}

/// Rank 0 stops in the middle of its copy to rank 1, which then runs `rest` on its receive.
fn with_stopped_sender(rest: fn(Worker, Request<Allocation<u8>>)) -> Option<Processes> {
    let job = Job::new(2).spawn(Net::named("shm"), |worker| {
        let (world, rank, peer) = pair(&worker);
        if rank == 0 {
            return world.send(ones_that_stop_their_reader(), peer, 1).unwrap();
        }
        world.probe(peer, 1).unwrap();
        let receive = world
            .irecv(worker.allocate(HUGE).unwrap(), peer, 1)
            .unwrap();
        worker.progress();
        pause("offered");
        rest(worker, receive);
    })?;
    job.expect(1, "offered");
    let mut status = 0;
    // SAFETY: the pointer is to a local.
    unsafe { libc::waitpid(job.id(0) as i32, &mut status, libc::WUNTRACED) };
    assert!(libc::WIFSTOPPED(status));
    job.resume(1);
    Some(job)
}

fn continue_sender(job: &Processes) {
    // SAFETY: it takes no pointers.
    unsafe { libc::kill(job.id(0) as i32, libc::SIGCONT) };
}

#[test]
fn a_receive_waits_for_a_sender_that_stopped_in_its_copy() {
    let rest = |_worker, receive: Request<Allocation<u8>>| {
        receive.cancel();
        assert_eq!(receive.wait_timeout(30 * BRIEF), Err(Error::Timeout));
        announce("waiting");
        assert!(*receive.finish().unwrap().0 == *vec![1; HUGE]);
    };
    if let Some(job) = with_stopped_sender(rest) {
        job.expect(1, "waiting");
        continue_sender(&job);
        job.finish(&[]);
    }
}

#[test]
fn a_sender_that_dies_in_its_copy_fails_the_receive_and_gives_the_buffer_back() {
    let rest = |_worker, receive: Request<Allocation<u8>>| {
        let failure = receive.finish().unwrap_err();
        assert!(matches!(failure.error, Error::PeerGone { rank: 0, .. }));
        assert_eq!((failure.buffer[0], failure.buffer[HUGE - 1]), (1, 0));
    };
    if let Some(mut job) = with_stopped_sender(rest) {
        job.kill(0);
        job.finish(&[0]);
    }
}

#[test]
fn a_buffer_that_a_stopped_sender_is_writing_is_not_used_again() {
    let rest = |worker: Worker, receive| {
        drop(receive);
        worker.progress();
        let other = worker.allocate::<u8>(HUGE).unwrap();
        announce("dropped");
        assert_gone(worker.world().probe(0, 2), 0);
        assert!(other.is_shared() && *other == *vec![0; HUGE]);
    };
    if let Some(job) = with_stopped_sender(rest) {
        job.expect(1, "dropped");
        continue_sender(&job);
        job.finish(&[]);
    }
}

#[test]
fn the_buffer_of_a_sender_that_has_closed_is_not_taken_for_its_message() {
    let rank = |worker: Worker| {
        let (world, rank, peer) = pair(&worker);
        if rank == 1 {
            let message = world.mprobe(peer, 1).unwrap();
            pause("claimed");
            assert_gone(message.recv_vec::<u8>().map(drop), peer);
            return;
        }
        let send = world.isend(stamped(&worker, 1, LONG), peer, 1).unwrap();
        pause("sent");
        drop((send, worker));
        pause("closed");
    };
    let hasty = Job::new(2).with(|settings| settings.linger = Duration::from_millis(1));
    if let Some(job) = hasty.spawn(Net::named("shm"), rank) {
        job.expect(1, "claimed");
        job.expect(0, "sent");
        job.resume(0);
        job.expect(0, "closed");
        (0..2).for_each(|rank| job.resume(rank));
        job.finish(&[]);
    }
}

#[test]
fn a_forked_child_has_its_own_copy() {
    let rank = |worker: Worker| {
        let mut all = [1, 2].map(|stamp| Some(stamped(&worker, stamp, LONG)));
        let (mut reader, writer) = std::io::pipe().unwrap();
        let mut writer = Some(writer);
        let child = fork(|| {
            drop(writer.take());
            std::io::copy(&mut reader, &mut std::io::sink()).unwrap();
            let is_intact = **all[0].as_ref().unwrap() == *pattern(1, LONG);
            all[1].take().unwrap().fill(0);
            if !is_intact || worker.allocate::<u8>(LONG).unwrap().is_shared() {
                std::process::abort();
            }
        });
        all[0].as_mut().unwrap().fill(9);
        drop(writer);
        assert!(reap(child));
        let (world, _, peer) = pair(&worker);
        let [into, out] = all.each_mut().map(|it| it.as_mut().unwrap());
        world.sendrecv(out, peer, 1, into, peer, 1).unwrap();
        assert!(into.is_shared());
        assert_pattern(into, 2);
    };
    run(rank);
}

#[test]
fn it_outlives_its_worker_on_another_thread() {
    let rank = |worker: Worker| {
        let (world, _, peer) = pair(&worker);
        let (out, mut into) = (stamped(&worker, 1, LONG), stamped(&worker, 2, LONG));
        world.sendrecv(&out, peer, 1, &mut into, peer, 1).unwrap();
        worker.close().unwrap();
        drop(out);
        let check = move || assert!(into.is_shared() && *into == *pattern(1, LONG));
        std::thread::spawn(check).join().unwrap();
    };
    run(rank);
}

/// Lowers a limit of this process, so that shared memory can be neither made nor mapped.
fn leave_no_room(resource: u32) {
    let status = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = status.split(' ').next().unwrap().parse().unwrap();
    let most = match resource {
        libc::RLIMIT_AS => pages * taglane_sys::memory::page_size() as u64 + (12 << 20),
        _ => 100 << 20,
    };
    let limit = libc::rlimit {
        rlim_cur: most,
        rlim_max: most,
    };
    // SAFETY: `limit` is valid for the read.
    assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
}

#[test]
fn a_shortage_loses_no_message() {
    let shortages: [fn(&Worker); 3] = [
        |_| std::mem::forget(hoard_descriptors()),
        |_| leave_no_room(libc::RLIMIT_AS),
        |worker| {
            leave_no_room(libc::RLIMIT_FSIZE);
            assert!(!worker.allocate::<u8>(64 << 20).unwrap().is_shared());
        },
    ];
    for shortage in shortages {
        let rank = |worker: Worker| {
            let (world, _, peer) = pair(&worker);
            let (out, mut into) = (stamped(&worker, 1, LONG), stamped(&worker, 2, LONG));
            shortage(&worker);
            world.sendrecv(&out, peer, 1, &mut into, peer, 1).unwrap();
            assert_pattern(&into, 1);
            let send = world.isend(out, peer, 1).unwrap();
            expect(world, 1, LONG, peer, 1);
            send.wait().unwrap();
        };
        run(rank);
    }
}

fn odd_lengths_are_private_or_refused(worker: &Worker) {
    for len in [0, 1, (64 << 10) - 1] {
        let short = worker.allocate::<u8>(len).unwrap();
        assert!(!short.is_shared() && *short == *vec![0; len]);
    }
    assert_says(worker.allocate::<u64>(usize::MAX / 4), "no memory");
    assert_says(worker.allocate::<u8>(1 << 60), "no memory");
}

on_transports!([shm] Job::new(2).silent() => odd_lengths_are_private_or_refused);
