//! A panic never waits for a peer that makes no calls.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use taglane::ProgressThread;
use taglane::bootstrap::Threads;

use crate::support::*;

fn unwind(body: impl FnOnce()) {
    assert!(catch_unwind(AssertUnwindSafe(body)).is_err());
}

fn fail() -> ! {
    resume_unwind(Box::new("on purpose"))
}

/// Rank 1 has claimed the message, and makes no call until the sender has reused its buffer.
fn a_scope_takes_its_send_buffer_back(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    world.barrier().unwrap();
    if rank == 0 {
        let mut data = pattern(1, LONG);
        unwind(|| {
            let _: Result<(), _> = world.scope(|scope| {
                scope.isend(&data, peer, 1)?;
                meet_polling(worker);
                fail()
            });
        });
        data.fill(0);
        meet();
        // The receiver is left alone with the old key for long enough to try it.
        std::thread::sleep(30 * BRIEF);
        return meet_polling(worker);
    }
    let message = world.mprobe(peer, 1).unwrap();
    meet_polling(worker);
    meet();
    match message.recv_vec::<u8>() {
        Ok(bytes) => assert_pattern(&bytes, 1),
        // A network's key cannot be revoked, so the sender has given this rank up.
        error if net().transport != "shm" => _ = assert_gone(error, 0),
        Err(error) => panic!("{error}"),
    }
    meet_polling(worker);
}

on_transports!([shm shm_no_cma ucx_tcp ofi_tcp] Job::new(2) => a_scope_takes_its_send_buffer_back);

/// The receive has matched, and its sender makes no call until the scope has ended.
fn a_scope_takes_its_receive_buffer_back(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    if rank == 0 {
        let send = isend(world, 1, LONG, peer, 1);
        meet();
        send.wait().unwrap();
        return world.send(&pattern(2, 8), peer, 1).unwrap();
    }
    let mut buffer = vec![0u8; LONG];
    world.probe(peer, 1).unwrap();
    unwind(|| {
        let _: Result<(), _> = world.scope(|scope| {
            scope.irecv(&mut buffer, peer, 1)?;
            fail()
        });
    });
    meet();
    expect(world, 2, 8, peer, 1);
    assert!(buffer.iter().all(|&byte| byte == 0));
}

on_transports!([shm_no_cma] Job::new(2) => a_scope_takes_its_receive_buffer_back);

#[test]
fn a_worker_that_is_dropped_by_a_panic_does_not_linger() {
    isolated(|| {
        let mut settings = Settings::default();
        settings.linger = Duration::from_secs(3600);
        let [mut first, mut second, mut third] = Threads::group(3).try_into().ok().unwrap();
        let (same, again) = (settings.clone(), settings.clone());
        let direct = std::thread::spawn(move || {
            let worker = Worker::new(&mut second, same).unwrap();
            let _send = isend(worker.world(), 1, LONG, 0, 1);
            fail()
        });
        let threaded = std::thread::spawn(move || {
            let progress = ProgressThread::spawn(move || Worker::new(&mut third, again)).unwrap();
            let _send = progress.world().isend(pattern(1, LONG), 0, 1);
            fail()
        });
        let _silent = Worker::new(&mut first, settings).unwrap();
        assert!(direct.join().is_err() && threaded.join().is_err());
    });
}
