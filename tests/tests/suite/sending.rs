//! Sends and receives of every size, mode and layout.

use taglane::Worker;
use taglane_tests::*;

fn a_message_goes_round(worker: &Worker) {
    let world = worker.world();
    let (rank, size) = (world.rank(), world.size());
    let (right, left) = ((rank + 1) % size, (rank + size - 1) % size);
    for len in [0, 8, 5000, 300_000] {
        let (data, mut buffer) = (pattern(rank.into(), len), vec![0u8; len]);
        let status = world.sendrecv(&data, right, 1, &mut buffer, left, 1);
        assert_eq!(status.unwrap().len(), len);
        assert_pattern(&buffer, left.into());
    }
}

on_every_transport!(Job::new(3) => a_message_goes_round);
