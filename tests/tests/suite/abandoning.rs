//! Requests and messages that are dropped, detached or forgotten.

use taglane::wait_all;

use crate::support::*;

/// Rank 0 sends the messages stamped 0 to 3, with those tags. Rank 1 runs `meddle` once they have
/// arrived, and must then still receive them all in order.
fn order_survives(worker: &Worker, meddle: impl Fn(&Communicator, usize)) {
    let (world, rank, peer) = pair(worker);
    for len in ONE_OF_EACH {
        let send = |tag: i32| isend(world, tag as u64, len, peer, tag);
        let sends = (rank == 0).then(|| [0, 1, 2, 3].map(send));
        world.barrier().unwrap();
        if let Some(sends) = sends {
            wait_all(&sends).unwrap();
        } else {
            meddle(world, len);
            for tag in 0..4 {
                assert_eq!(world.probe(Any, Any).unwrap().tag(), tag);
                expect(world, tag as u64, len, Any, Any);
            }
        }
        world.barrier().unwrap();
    }
}

fn dropped_receives_give_their_messages_back_in_order(worker: &Worker) {
    let post = |world: &Communicator, len, tag| world.irecv(vec![0u8; len], Any, tag).unwrap();
    order_survives(worker, |world, len| {
        let [first, second] = [(); 2].map(|()| post(world, len, None));
        drop((second, first));
    });
    order_survives(worker, |world, len| drop(post(world, len, Some(2))));
    order_survives(worker, |world, len| {
        drop([(); 6].map(|()| post(world, len, None)))
    });
}

fn dropped_messages_go_back_in_order(worker: &Worker) {
    order_survives(worker, |world, len| {
        drop([(); 2].map(|()| world.mprobe(Any, Any).unwrap()));
        drop(world.mprobe(Any, 3).unwrap().irecv(vec![0u8; len]).unwrap());
        drop(world.mprobe(Any, 3).unwrap());
        assert_says(
            world.mprobe(Any, 2).unwrap().recv_vec::<[u8; 7]>(),
            "7-byte",
        );
    });
}

fn a_message_that_was_put_back_can_be_withdrawn(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    let send = isend(world, 1, LONG, peer, 1);
    drop(world.mprobe(peer, 1).unwrap());
    world.barrier().unwrap();
    send.cancel();
    assert!(send.wait().unwrap().is_cancelled());
    world.barrier().unwrap();
    assert_eq!(worker.counters().unexpected, 0);
}

fn dropped_sends_arrive_and_detached_receives_consume(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    for len in ONE_OF_EACH {
        if rank == 0 {
            isend(world, 1, len, peer, 1).detach();
            drop(isend(world, 2, len, peer, 1));
            // Whatever reuses their memory must not show in them.
            drop(vec![vec![0xaau8; len]; 2]);
        } else {
            drop(world.irecv(vec![0u8; len], peer, 1));
            drop(world.mprobe(peer, 1));
            world.irecv(vec![0u8; len], peer, 1).unwrap().detach();
            expect(world, 2, len, peer, 1);
        }
    }
}

fn a_long_list_of_receives_is_dropped_during_a_transfer(worker: &Worker) {
    let (world, rank, peer) = pair(worker);
    if rank == 0 {
        return world
            .send_in(Mode::Synchronous, &pattern(1, 8), peer, 1)
            .unwrap();
    }
    world.probe(peer, 1).unwrap();
    let post = |_| world.irecv(vec![0u8; 8], peer, 1).unwrap();
    drop((0..100_000).map(post).collect::<Vec<_>>());
    expect(world, 1, 8, peer, 1);
}

on_every_transport!(every_protocol(2) =>
    dropped_receives_give_their_messages_back_in_order,
    dropped_messages_go_back_in_order,
    a_message_that_was_put_back_can_be_withdrawn,
    dropped_sends_arrive_and_detached_receives_consume,
);
on_transports!([shm] Job::new(2).with(|settings| settings.eager_limit = Some(0)) =>
    a_long_list_of_receives_is_dropped_during_a_transfer);

/// A forgotten request keeps its worker's transports open for ever, which a simulated device
/// would count as a leak.
fn forgotten_requests_keep_their_buffers(worker: &Worker) {
    let (world, _, peer) = pair(worker);
    for len in ONE_OF_EACH {
        std::mem::forget(world.irecv(vec![0u8; len], peer, 1));
        std::mem::forget(isend(world, 1, len, peer, 1));
        std::mem::forget(isend(world, 2, len, peer, 1));
        let bystander = vec![0x55u8; len];
        expect(world, 2, len, peer, 1);
        assert!(bystander.iter().all(|&byte| byte == 0x55));
    }
}

on_transports!([shm shm_no_cma ucx_tcp ofi_tcp] every_protocol(2) =>
    forgotten_requests_keep_their_buffers);

fn a_message_whose_buffer_was_lent_is_not_delivered_again(worker: &Worker) {
    let world = worker.world();
    for overwrite in [true, false] {
        let mut receive = world.recv_init(vec![0u8; 4], 0, 7).unwrap();
        receive.start().unwrap();
        world.send(&[1u8, 2, 3, 4], 0, 7).unwrap();
        poll_until(worker, || !receive.is_active());
        match overwrite {
            true => receive.buffer_mut().unwrap().fill(99),
            false => assert_eq!(receive.buffer().unwrap(), [1, 2, 3, 4]),
        }
        drop(receive);
        assert_eq!(world.iprobe(0, 7), Ok(None));
    }
}

/// At quadratic cost these would take hours, and so miss the deadline.
const MANY: usize = 200_000;

fn arrive_many(world: &Communicator, mode: Mode) -> Vec<Request<Vec<usize>>> {
    let send = |n| world.isend_in(mode, vec![n], 0, 1).unwrap();
    let sends = (0..MANY).map(send).collect();
    let last = world.isend(vec![0u8], 0, 2).unwrap();
    world.recv(&mut [0u8], 0, 2).and(last.wait()).unwrap();
    sends
}

fn putting_a_message_back_does_not_walk_its_queue(worker: &Worker) {
    let world = worker.world();
    let _sends = arrive_many(world, Mode::Standard);
    let post = |_| world.irecv(vec![0usize], 0, 1).unwrap();
    drop((0..MANY / 2).map(post).collect::<Vec<_>>());
    for n in 0..MANY {
        drop((world.mprobe(0, 1).unwrap(), post(n)));
        let mut found = [0usize];
        world.recv(&mut found, 0, 1).unwrap();
        assert_eq!(found, [n]);
    }
}

fn cancelling_a_send_walks_no_queue_at_either_end(worker: &Worker) {
    let world = worker.world();
    let at_the_receiver = arrive_many(world, Mode::Synchronous);
    // With no poll between them, all but a ring of these stay at the sender.
    let send = |n| world.isend_in(Mode::Synchronous, vec![n], 0, 1).unwrap();
    for sends in [(0..MANY).map(send).collect(), at_the_receiver] {
        (0..MANY).for_each(|n| sends[n * 7919 % MANY].cancel());
        assert!(sends.iter().all(|send| send.wait().unwrap().is_cancelled()));
    }
    assert_eq!(worker.counters().unexpected, 0);
}

on_transports!([loopback] Job::new(1) =>
    a_message_whose_buffer_was_lent_is_not_delivered_again,
    putting_a_message_back_does_not_walk_its_queue,
    cancelling_a_send_walks_no_queue_at_either_end,
);
