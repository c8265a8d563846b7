//! What the counters say of lanes, halo plans and windows.

use taglane::{HaloMethod, Target, Worker};
use taglane_tests::Net;

use crate::halo::small_plan;
use crate::{job, ring};

fn traffic(worker: &Worker) {
    let (world, (_, _, peer)) = (worker.world(), ring(worker));
    let mut lane = world.lane::<u32>(0, 8).to(peer).from(peer).open().unwrap();
    lane.acquire().unwrap();
    lane.publish(5).unwrap();
    lane.receive().unwrap();
    for method in [HaloMethod::Direct, HaloMethod::Packed] {
        small_plan(worker, method).0.exchange(..).unwrap();
    }
    let window = world.allocate_window::<u8>(4096).unwrap();
    let there = Target::new(peer, 0);
    window.put(&[1u8; 7], there).unwrap();
    window.iput(vec![1u8; 2000], there).unwrap().wait().unwrap();
    window.get(&mut [0u8; 9], there).unwrap();
    window.put(&[0u8; 4097], there).unwrap_err();
    window.close().unwrap();
}

#[test]
fn each_kind_of_traffic_is_printed() {
    let job = job(2).with(|settings| settings.stats = true).with_seeds(1);
    for net in ["shm", "sim"] {
        let Some(output) = job.run(Net::named(net), traffic) else {
            continue;
        };
        let expected = "lane_messages=1 lane_bytes=20 halo_faces=4 halo_bytes=32 \
                        puts=2 put_bytes=2007 gets=1 get_bytes=9";
        assert_eq!(output.matches(expected).count(), 2, "{output}");
    }
}
