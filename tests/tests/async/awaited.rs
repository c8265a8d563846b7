//! Awaiting lanes, halo plans and collective calls, and using a window from many threads.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use taglane::reduce::{Ordered, Sum};
use taglane::{Atomic, Error, Grid, LockMode, Settings, Target, Worker};
use taglane_tests::{Job, Net, isolated, on_every_transport, on_transports};

use crate::support::{
    Bell, block_on, on_another_thread, poll_with, progress_threads, spinning_job,
};

const ROUNDS: u64 = 40;

/// Polls a future once and drops it, as a `select!` that it loses does.
fn lose(future: impl Future) {
    let _ = poll_with(&mut Box::pin(future), Bell::new());
}

/// One task fills two lanes and another empties two, so a blocking wait would stop both ranks.
async fn lanes(worker: &Worker) {
    let (world, other) = (worker.world(), 1 - worker.world().rank());
    let fill = async |tag| {
        let mut lane = world.lane::<u64>(tag, 4).to(other).open().unwrap();
        for round in 0..ROUNDS {
            lose(lane.acquire_async());
            lane.acquire_async().await.unwrap().fill(round);
            lane.publish(4).unwrap();
        }
        lane.flush_async().await.unwrap();
    };
    let empty = async |tag| {
        let mut lane = world.lane::<u64>(tag, 4).from(other).open().unwrap();
        lose(lane.connect_async());
        for round in 0..ROUNDS {
            lose(lane.receive_async());
            assert_eq!(lane.receive_async().await.unwrap(), [round; 4]);
            lane.release().unwrap();
        }
        let end = lane.receive_async().await.unwrap_err();
        assert!(matches!(end, Error::PeerClosed { .. }), "{end}");
    };
    tokio::join!(fill(1), empty(1), fill(2), empty(2));
}

/// Rank 1 starts each exchange only when rank 0, which is awaiting that exchange, tells it to.
async fn halo(worker: &Worker) {
    let (world, rank) = (worker.world(), worker.world().rank());
    let grid = Grid::new(2, [4, 4], [1, 1]).west_east(1 - rank, 1 - rank);
    let mut builder = world.halo_plan(3, grid).unwrap();
    let field = builder.allocate::<u64>().unwrap();
    let mut plan = builder.build().unwrap();
    for round in 0..ROUNDS / 4 {
        field.cells_mut().unwrap().fill(2 * round + u64::from(rank));
        if rank == 0 {
            plan.start_async(..).await.unwrap();
            lose(plan.finish_async());
            let go = async { world.isend("go", 1, 4).unwrap().await.unwrap() };
            tokio::join!(biased; plan.finish_async(), go).0.unwrap();
        } else {
            world.recv_vec_async::<u8>(0, 4, 2).await.unwrap();
            plan.exchange_async(..).await.unwrap();
        }
        let halo = field.cells().unwrap()[grid.index(0, 2, 1)];
        assert_eq!(halo, 2 * round + u64::from(1 - rank));
    }
}

/// Each rank has a ghost of the other's one cell.
async fn sums(worker: &Worker) {
    let (world, rank) = (worker.world(), u64::from(worker.world().rank()));
    let mesh = world.mesh(&[rank], &[1 - rank]).unwrap();
    let mut builder = world.halo_plan(5, &mesh).unwrap();
    let field = builder.register(vec![0, 1 + rank]).unwrap();
    let mut plan = builder.build().unwrap();
    assert!(plan.start_sum_async::<f64>(..).await.is_err());
    for round in 1..ROUNDS / 4 {
        plan.start_sum_async::<u64>(..).await.unwrap();
        plan.finish_async().await.unwrap();
        assert_eq!(field.cells().unwrap()[0], round * (2 - rank));
    }
}

fn lanes_and_halos_are_awaited(worker: &Worker) {
    block_on(lanes(worker));
    block_on(halo(worker));
    block_on(sums(worker));
    block_on(worker.world().ibarrier().unwrap()).unwrap();
}

on_every_transport!(Job::new(2).with_seeds(3) => lanes_and_halos_are_awaited);
on_transports!([shm] spinning_job(2) => spinning_lanes_and_halos = lanes_and_halos_are_awaited);

/// A store to a mapped slot is no event, so each lost wake-up would cost a tick of 100 ms.
fn a_lane_is_woken_beside_other_futures(worker: &Worker) {
    let (world, other) = (worker.world(), 1 - worker.world().rank());
    let mut lane = world
        .lane::<u64>(1, 1)
        .to(other)
        .from(other)
        .open()
        .unwrap();
    let (mut aside, mut slow) = (Box::pin(world.recv_vec_async::<u8>(other, 9, 1)), 0);
    for round in 0..2 * ROUNDS {
        let start = Instant::now();
        if u64::from(world.rank()) == round % 2 {
            thread::sleep(Duration::from_micros(round * 10));
            block_on(lane.acquire_async()).unwrap()[0] = round;
            lane.publish(1).unwrap();
            continue;
        }
        block_on(async {
            tokio::select! {
                biased;
                slot = lane.receive_async() => assert_eq!(slot.unwrap(), [round]),
                _ = &mut aside => panic!("nobody sent tag 9"),
            }
        });
        lane.release().unwrap();
        slow += u64::from(start.elapsed() > Duration::from_millis(90));
    }
    assert!(slow < ROUNDS / 2, "{slow} rounds waited for the tick");
    world.barrier().unwrap();
}

on_transports!([shm] Job::new(2).silent() => a_lane_is_woken_beside_other_futures);
on_transports!([shm] spinning_job(2).silent() => also_when_they_spin = a_lane_is_woken_beside_other_futures);

/// Rank 0 makes the same calls on the worker's own thread.
fn collective_calls_are_awaited_on_any_thread(worker: &Worker) {
    let (world, rank) = (worker.world(), worker.world().rank());
    let weight = Arc::new(10);
    let digits = {
        let weight = Arc::clone(&weight);
        Ordered(move |a: u32, b: u32| a * u32::pow(*weight, b.ilog10() + 1) + b)
    };
    macro_rules! calls {
        ($world:ident $(.$unwrap:ident())?) => {
            block_on(async {
                $world.ibarrier()$(.$unwrap())?.await.unwrap();
                let sum = $world.iallreduce(vec![rank; 5000], Sum)$(.$unwrap())?;
                let number = $world.iallreduce(vec![rank + 1], digits)$(.$unwrap())?;
                drop($world.ireduce(vec![1u8], Sum, 2));
                let word = $world.ibroadcast(vec![rank], 2)$(.$unwrap())?;
                let scan = $world.iscan(vec![1], Sum)$(.$unwrap())?;
                let all = $world.iallgather(vec![rank], vec![0; 3])$(.$unwrap())?;
                let mine = vec![rank; rank as usize];
                let some = $world.igatherv(mine, vec![0; 3], &[0, 1, 2], 1)$(.$unwrap())?;
                assert_eq!(some.await.unwrap().0.1, if rank == 1 { [1, 2, 2] } else { [0; 3] });
                assert_eq!(all.await.unwrap().0.1, [0, 1, 2]);
                assert_eq!(scan.await.unwrap().0, [rank + 1]);
                assert_eq!(word.await.unwrap().0, [2]);
                assert_eq!(number.await.unwrap().0, [123]);
                assert_eq!(sum.await.unwrap().0, [3; 5000]);
            })
        };
    }
    match rank {
        0 => calls!(world.unwrap()),
        _ => on_another_thread(worker, |world| calls!(world)),
    }
    world.barrier().unwrap();
    assert_eq!(Arc::strong_count(&weight), 1);
}

on_transports!([shm sim ucx_tcp] Job::new(3).with_seeds(2).silent() =>
    collective_calls_are_awaited_on_any_thread,
);

fn threads_share_a_window(worker: &Worker) {
    const THREADS: u64 = 3;
    let (world, other) = (worker.world(), 1 - worker.world().rank());
    let window = world.allocate_window::<u64>(5000).unwrap().share().unwrap();
    let work = |number: u64| {
        block_on(async {
            let (counter, own) = (
                Target::new(0, 0),
                Target::new(other, 1 + 1000 * number as usize),
            );
            for _ in 0..10 {
                window.fetch_and_op(Atomic::Add, 1, counter).await.unwrap();
                drop(window.iaccumulate(Atomic::Add, vec![1], counter));
            }
            window.iflush(0).await.unwrap();
            window
                .iput(vec![number; 1000], own.notify(number as i32))
                .await
                .unwrap();
            assert_eq!(
                window.iget(vec![9; 1000], own).await.unwrap().0,
                [number; 1000]
            );
            let status = window.notified(other, number as i32, 1).await.unwrap().1;
            let mut seen = [9; 1000];
            window.read(status.offset(), &mut seen).unwrap();
            assert_eq!(seen, [number; 1000]);
            let error = window
                .iget(vec![0; 2], Target::new(other, 4999))
                .await
                .unwrap_err()
                .error;
            assert!(matches!(error, Error::Invalid(_)), "{error}");
            assert!(matches!(window.write(5000, &[1]), Err(Error::Invalid(_))));
        })
    };
    thread::scope(|threads| {
        let threads: Vec<_> = (0..THREADS)
            .map(|n| threads.spawn(move || work(n)))
            .collect();
        taglane_tests::poll_until(worker, || threads.iter().all(|it| it.is_finished()));
    });
    let total = window.with(worker, |window| {
        window.fence()?;
        let _lock = window.lock(0, LockMode::Shared)?;
        window.fetch_and_op(Atomic::Read, 0, Target::new(0, 0))
    });
    assert_eq!(total, Ok(2 * THREADS * 20));
    let second = window.clone();
    assert_eq!(window.into_window(worker).unwrap_err().error, Error::Active);
    second.into_window(worker).unwrap().close().unwrap();
}

on_every_transport!(Job::new(2).with_seeds(3).silent() => threads_share_a_window);

/// Rank 1's own thread makes no call between the opening and the closing.
#[test]
fn a_progress_thread_serves_gets_over_tcp() {
    isolated(|| {
        let mut settings = Settings::default();
        Net::named("ofi_tcp").select(&mut settings);
        let ranks = progress_threads::<2>(&settings);
        let open = |worker: &Worker| worker.world().allocate_window::<u64>(8)?.share();
        let opened =
            block_on(async { tokio::join!(ranks[0].run_async(open), ranks[1].run_async(open)) });
        let (origin, target) = (opened.0.unwrap(), opened.1.unwrap());
        target.write(3, &[42]).unwrap();
        assert_eq!(
            block_on(origin.iget(vec![0], Target::new(1, 3))).unwrap().0,
            [42]
        );
        let stranger = origin.clone();
        let refused = ranks[1].run(move |worker| stranger.with(worker, |_| Ok(())));
        assert!(matches!(refused, Err(Error::Invalid(_))));
        drop(ranks);
        assert_eq!(target.read(3, &mut [0]), Err(Error::Closed));
        let late = origin.iget(vec![0], Target::new(1, 3)).finish();
        assert_eq!(late.unwrap_err().error, Error::Closed);
    });
}
