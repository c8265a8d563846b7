//! What a job needs of a network: that it is the best one, and works while a rank computes.

use taglane::raw::{self, Endpoint, Engine};

use crate::support::*;

/// The sender makes no call from its post until the receiver has the bytes.
fn a_message_and_a_lane_slot_arrive_while_their_sender_computes(worker: &Worker) {
    let (world, rank, other) = pair(worker);
    for len in [8, 4096, 16 << 10, 50_000] {
        let lane = world.lane::<u8>(1, len).to(other).from(other);
        let mut lane = lane.open().unwrap();
        // The first slots each way make the lane's connection.
        lane.acquire().unwrap();
        lane.publish(0).unwrap();
        assert!(lane.receive().unwrap().is_empty());
        lane.release().unwrap();
        meet_polling(worker);
        if rank == 0 {
            lane.acquire().unwrap().copy_from_slice(&pattern(1, len));
            lane.publish(len).unwrap();
            meet();
            let send = isend(world, 2, len, other, 0);
            meet();
            send.wait().unwrap();
        } else {
            assert_pattern(lane.receive().unwrap(), 1);
            meet();
            expect(world, 2, len, other, 0);
            meet();
        }
        meet_polling(worker);
    }
}
on_transports!([ucx_as_rdma ucx_tcp ofi_tcp] Job::new(2) =>
    a_message_and_a_lane_slot_arrive_while_their_sender_computes
);

/// Runs a job on a vendor's model with more of its settings.
fn on_model(vendor: &str, job: Job, settings: &[(&str, u32)], body: fn(&Worker)) {
    let prefix = vendor.to_uppercase();
    let variable = |(name, value): &(_, u32)| (format!("{prefix}_MODEL_{name}"), value.to_string());
    let child = Isolated {
        env: settings.iter().map(variable).collect(),
        ..Isolated::default()
    };
    child.run(|| job.run_here(Net::named(&format!("{vendor}_model")), 0, &body));
}

fn on_utofu(job: Job, setting: (&str, u32), body: fn(&Worker)) {
    on_model("utofu", job, &[setting], body);
}

/// Each message has arrived before the next starts, so only unpolled ends can fill a queue.
#[test]
fn a_long_row_of_sends_needs_no_other_call_on_the_models() {
    // The uTofu model hides TCQ notices at random, so its TOQ gets the depth of a real one.
    let settings = [("BUSY", 0), ("TOQ", 2048)];
    for vendor in ["utofu", "ugni"] {
        on_model(vendor, Job::new(2), &settings, |worker| {
            let (world, rank, other) = pair(worker);
            crate::overlap::warm_up(worker);
            let mut sends = Vec::new();
            for stamp in 0..300 {
                match rank {
                    0 => sends.push(isend(world, stamp, 64, other, 0)),
                    _ => _ = expect(world, stamp, 64, other, 0),
                }
                meet();
            }
            taglane::wait_all(&sends).unwrap();
        });
    }
}

#[test]
fn messages_arrive_while_their_sender_computes_on_the_utofu_model() {
    on_utofu(Job::new(2), ("BUSY", 0), |worker| {
        let (world, rank, other) = pair(worker);
        world.barrier().unwrap();
        meet_polling(worker);
        let lens = [8, 1000, 16 << 10];
        let start = |&len: &usize| isend(world, 1, len, other, 0);
        let sends: Vec<_> = lens.iter().filter(|_| rank == 0).map(start).collect();
        for len in lens.into_iter().filter(|_| rank == 1) {
            expect(world, 1, len, other, 0);
        }
        meet();
        taglane::wait_all(&sends).unwrap();
    });
}

/// By then the ring is full of earlier messages, which a signal with no bytes would bring back.
#[test]
fn a_put_that_fails_on_the_utofu_model_delivers_no_old_message() {
    for command in 200..204 {
        on_utofu(every_protocol(2), ("FAIL_AT", command), |worker| {
            let (world, rank, other) = pair(worker);
            let mut buffer = vec![0; 1000];
            let exchange = |stamp| {
                if rank == 0 {
                    return world.send(&pattern(stamp, 1000), other, 0).map(drop);
                }
                world.recv(&mut buffer, other, 0)?;
                assert_pattern(&buffer, stamp);
                Ok(())
            };
            assert_gone((0..1000).try_for_each(exchange), other);
        });
    }
}

#[test]
fn lane_slots_arrive_while_their_sender_computes_on_the_utofu_model() {
    on_utofu(Job::new(2), ("BUSY", 0), |worker| {
        let (world, rank, other) = pair(worker);
        for capacity in [8, 248, 1000, 4096] {
            let lane = world.lane::<u8>(1, capacity).depth(1).to(other).from(other);
            let mut lane = lane.open().unwrap();
            lane.connect().unwrap();
            let bytes = pattern(1, capacity);
            for len in [capacity, 1, capacity / 2, capacity - 1, capacity] {
                // A slot keeps its bytes from one message to the next, even those under a stamp.
                let slot = lane.acquire().unwrap();
                if len == capacity {
                    slot.copy_from_slice(&bytes);
                }
                assert_eq!(slot, bytes);
                meet_polling(worker);
                if rank == 0 {
                    lane.publish(len).unwrap();
                } else {
                    assert_eq!(lane.receive().unwrap(), &bytes[..len]);
                    lane.release().unwrap();
                }
                meet();
            }
            meet_polling(worker);
        }
    });
}

#[test]
fn a_put_that_fails_on_the_utofu_model_delivers_no_old_slot() {
    // A slot takes three commands: its bytes, its watchdog and its credit.
    for command in 200..204 {
        on_utofu(Job::new(2), ("FAIL_AT", command), |worker| {
            let (world, rank, other) = pair(worker);
            let lane = world.lane::<u8>(1, 4096).depth(1).to(other).from(other);
            let mut lane = lane.open().unwrap();
            let exchange = |stamp| {
                if rank == 0 {
                    lane.acquire()?[..1000].copy_from_slice(&pattern(stamp, 1000));
                    return lane.publish(1000);
                }
                assert_pattern(lane.receive()?, stamp);
                lane.release()
            };
            assert_gone((0..1000).try_for_each(exchange), other);
            // It fails if the put that was lost was a slot's.
            let _ = lane.close();
        });
    }
}

/// The transport that rank 0 takes to rank 1, when both have UCX on TCP and this libfabric provider.
fn chosen_beside_ucx_on_tcp(provider: &str) -> &'static str {
    let mut settings = Settings::default();
    Net::named(provider).select(&mut settings);
    (settings.transports, settings.linger) = (None, BRIEF);
    // Cargo puts the models where the loader would find them.
    for name in ["TAGLANE_UTOFU_LIB", "TAGLANE_UGNI_LIB"] {
        settings
            .driver_options
            .insert(name.into(), "/missing".into());
    }
    let endpoints = [0, 1].map(|rank| {
        let mut endpoint = Endpoint::new(settings.clone(), rank, 2).unwrap();
        endpoint.open_networks();
        endpoint
    });
    let addresses = endpoints.each_ref().map(Endpoint::address);
    let [sender, receiver] = endpoints.map(|endpoint| {
        let addresses = addresses.clone();
        let directory = move |rank: u32| Ok(addresses[rank as usize].clone());
        raw::worker(Engine::new(endpoint, Box::new(directory)).unwrap()).unwrap()
    });
    let _send = isend(sender.world(), 1, 8, 1, 0);
    let mut used = None;
    poll_until(&sender, || {
        receiver.progress();
        let all = receiver.counters().transports;
        used = all
            .into_iter()
            .find(|(_, traffic)| traffic.received_messages > 0);
        used.is_some()
    });
    used.unwrap().0
}

#[test]
fn a_transport_on_sockets_is_the_last_choice() {
    let child = Isolated {
        env: Net::named("ucx_tcp").env(),
        ..Isolated::default()
    };
    child.run(|| {
        assert_eq!(chosen_beside_ucx_on_tcp("ofi_tcp"), "ucx");
        assert_eq!(chosen_beside_ucx_on_tcp("ofi_shm"), "ofi");
    });
}
