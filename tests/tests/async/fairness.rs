//! Futures that are always ready still let the executor run, and still get their turn.

use std::time::Duration;

use taglane::{Any, ProgressThread, Settings, Worker};
use taglane_tests::isolated;

use crate::support::{Bell, poll_with, progress_threads, tokio};

const BACKLOG: usize = 4000;

/// Takes jobs of 100 µs until a timer of 5 ms fires, which is due after fifty of them.
async fn assert_a_timer_fires(mut next: impl AsyncFnMut()) {
    let mut timer = std::pin::pin!(tokio::time::sleep(Duration::from_millis(5)));
    for _ in 0..BACKLOG / 10 {
        tokio::select! {
            biased;
            () = &mut timer => return,
            () = next() => std::thread::sleep(Duration::from_micros(100)),
        }
    }
    panic!("the timer was starved");
}

#[test]
fn a_timer_fires_under_a_backlog() {
    isolated(|| {
        let worker = Worker::from_env().unwrap();
        let (world, shared) = (worker.world(), worker.world().share().unwrap());
        (0..BACKLOG).for_each(|_| world.send(&1u8, 0, 1).unwrap());
        while worker.progress() {}
        let (mut first, mut second) = (
            world.messages::<u8>(0, 1, 1),
            shared.messages::<u8>(0, 1, 1),
        );
        let mut outbox = shared.outbox(taglane::NULL_RANK, 1 << 20);
        tokio().block_on(async {
            let receive = || world.irecv(vec![0u8], Any, 1).unwrap();
            assert_a_timer_fires(async || drop(receive().await.unwrap())).await;
            let claim = async || world.mprobe_async(Any, 1).await?.recv_vec::<u8>();
            assert_a_timer_fires(async || drop(claim().await.unwrap())).await;
            let receive = || shared.irecv(vec![0u8], Any, 1);
            assert_a_timer_fires(async || drop(receive().await.unwrap())).await;
            assert_a_timer_fires(async || drop(first.next().await.unwrap())).await;
            assert_a_timer_fires(async || outbox.send("x", 1).await.unwrap()).await;
            // If only one branch yielded, the other would win.
            assert_a_timer_fires(async || {
                tokio::select! {
                    _ = first.next() => {}
                    _ = second.next() => {}
                    _ = world.recv_vec_async::<u8>(0, 1, 1) => {}
                }
            })
            .await;
        });
    });
}

/// The branch of lower priority is always ready, and never lets the task yield.
#[test]
fn a_message_that_has_arrived_wins_its_select() {
    isolated(|| {
        let progress = ProgressThread::spawn(Worker::from_env).unwrap();
        let world = progress.world();
        tokio().block_on(async {
            for _ in 0..1000 {
                world.isend(vec![1u8], 0, 1).await.unwrap();
            }
            let (mut taken, mut others) = (0, 0);
            while taken < 1000 {
                tokio::select! {
                    biased;
                    received = world.irecv(vec![0u8], 0, 1) => taken += received.unwrap().1.len(),
                    () = async {} => others += 1,
                }
                assert!(others < 200, "{taken} messages against {others} other jobs");
            }
        });
    });
}

#[test]
fn posting_a_receive_does_not_make_futures_spin() {
    isolated(|| {
        let mut settings = Settings::default();
        settings.spin = Duration::from_millis(1);
        let [progress] = progress_threads(&settings);
        let spins = |_: &u32| {
            let (mut receive, bell) = (progress.world().irecv(vec![0u8], 0, 1), Bell::new());
            assert!(poll_with(&mut receive, bell.clone()).is_pending());
            // A future that spins wakes its own task before its poll returns.
            let has_spun = bell.rings() != 0;
            std::thread::sleep(Duration::from_millis(1));
            has_spun
        };
        let count = (0..50).filter(spins).count();
        assert!(count < 25, "{count} of 50 idle rounds spun");
    });
}
