//! Jobs on one host whose ranks may not look into each other.
#![allow(unsafe_code)]

use taglane::{Target, wait_all};

use crate::support::*;

#[test]
fn undumpable_ranks_use_messages_lanes_and_windows_on_shared_memory() {
    // Every rank runs this line before it joins, so the test must have a process of its own.
    taglane_tests::isolated(|| {
        // SAFETY: this option takes no pointer.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0u64) }, 0);
        let job = Job::new(4).spawn(Net::named("shm"), use_everything);
        job.unwrap().finish(&[]);
    });
}

fn use_everything(worker: Worker) {
    let world = worker.world();
    let (rank, size) = (world.rank(), world.size());
    for len in [8, LONG] {
        let send = |to| isend(world, u64::from(size * rank + to), len, to, 1);
        let sends: Vec<_> = (0..size).map(send).collect();
        for from in 0..size {
            expect(world, u64::from(size * from + rank), len, from, 1);
        }
        wait_all(&sends).unwrap();
    }
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let mut lane = world
        .lane::<u32>(2, 1)
        .to(next)
        .from(previous)
        .open()
        .unwrap();
    lane.acquire().unwrap()[0] = rank;
    lane.publish(1).unwrap();
    assert_eq!(lane.receive().unwrap(), [previous]);
    let window = world.register_window(vec![0u32]).unwrap();
    window.put(&[rank], Target::new(next, 0)).unwrap();
    window.fence().unwrap();
    let mut found = [u32::MAX];
    window.get(&mut found, Target::new(previous, 0)).unwrap();
    assert_eq!(found, [(previous + size - 1) % size]);
    world.barrier().unwrap();
}

/// The sender has no answer yet, so the ring for its message lies in its own file.
#[test]
fn a_first_message_in_a_large_ring_needs_no_descriptor_at_its_receiver() {
    let rank = |worker: Worker| {
        let (world, rank, peer) = pair(&worker);
        if rank == 0 {
            world.send(&pattern(1, 40_000), peer, 1).unwrap();
            assert_gone(world.probe(peer, 1), peer);
            return;
        }
        let limit = libc::rlimit {
            rlim_cur: 128,
            rlim_max: 128,
        };
        // SAFETY: the pointer is to a local.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
        let _all = Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
        std::thread::sleep(100 * BRIEF);
        expect(world, 1, 40_000, peer, 1);
    };
    taglane_tests::isolated(|| {
        // SAFETY: this option takes no pointer.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0u64) }, 0);
        Job::new(2)
            .spawn(Net::named("shm"), rank)
            .unwrap()
            .finish(&[]);
    });
}
