//! Watching one's own window for a peer's flag. `tests/loom` checks the order of the accesses.

use taglane::{Target, Window, Worker};
use taglane_tests::on_every_transport;

use crate::job;

fn a_loop_of_reads_sees_a_flag_and_what_was_flushed_before(worker: &Worker) {
    type Look = fn(&Window<u64>, &mut [u64; 1]);
    let looks: [Look; 2] = [
        |window, flag| window.read(0, flag).unwrap(),
        |window, flag| window.get(flag, Target::new(0, 0)).unwrap(),
    ];
    let world = worker.world();
    let windows = [
        world.allocate_window(501),
        world.register_window(vec![0; 501]),
    ];
    for window in windows.map(Result::unwrap) {
        for (round, look) in (1..).zip(looks) {
            let (mut flag, mut data) = ([0], [0; 500]);
            if world.rank() == 0 {
                while flag != [round] {
                    look(&window, &mut flag);
                }
                window.read(1, &mut data).unwrap();
                assert_eq!(data, [round; 500]);
            } else {
                window.put(&[round; 500], Target::new(0, 1)).unwrap();
                window.flush(0).unwrap();
                window.put(&[round], Target::new(0, 0)).unwrap();
            }
            window.fence().unwrap();
        }
        window.close().unwrap();
    }
}

on_every_transport!(job(2) => a_loop_of_reads_sees_a_flag_and_what_was_flushed_before);
