//! Active messages.

use std::cell::RefCell;
use std::rc::Rc;

use fastrand::Rng;
use taglane::{ActiveMessage, ActiveMessages, Any, Communicator, Error, Payload, Worker};
use taglane_tests::{fabric, meet, meet_polling, on_every_transport, on_transports, pattern};

use crate::{MOMENT, assert_error, job, ring};

const ASK: u8 = 0;
const ANSWER: u8 = 255;

/// The arguments and bytes of a message, and where a long one lands.
#[derive(Clone, Debug, PartialEq)]
struct Content {
    arguments: Vec<u64>,
    bytes: Vec<u8>,
    offset: Option<usize>,
}

impl Content {
    /// `end` is the first free byte of the target's window.
    fn draw(rng: &mut Rng, end: &mut usize) -> Self {
        let arguments = Vec::from_iter((0..[0, 1, 5, 16][rng.usize(..4)]).map(|_| rng.u64(..)));
        let is_long = rng.u8(..4) == 0;
        let len = [0, 1, 100, 4096, 20_000][rng.usize(..4 + usize::from(is_long))];
        let offset = is_long.then(|| std::mem::replace(end, *end + len));
        let mut bytes = vec![0; len];
        rng.fill(&mut bytes);
        Self {
            arguments,
            bytes,
            offset,
        }
    }

    fn payload(&self) -> Payload<'_> {
        match self.offset {
            Some(offset) => Payload::Long(&self.bytes, offset),
            None if self.bytes.is_empty() => Payload::None,
            None => Payload::Medium(&self.bytes),
        }
    }

    fn of(message: &ActiveMessage<'_>) -> Self {
        let mut bytes = message.payload().to_vec();
        if let Some(range) = message.landed() {
            bytes.resize(range.len(), 0);
            message.read_window(range.start, &mut bytes).unwrap();
        }
        Self {
            arguments: message.arguments().to_vec(),
            bytes,
            offset: message.landed().map(|range| range.start),
        }
    }
}

/// One rank's traffic, by the other rank.
#[derive(Clone, Default, PartialEq)]
struct Log {
    requests: Vec<Vec<Content>>,
    replies: Vec<Vec<Content>>,
}

pub fn check_random(group: &Communicator, rng: &mut Rng) {
    let (rank, size) = (group.rank() as usize, group.size() as usize);
    let empty = Log {
        requests: vec![Vec::new(); size],
        replies: vec![Vec::new(); size],
    };
    let (mut expected, mut ends) = (empty.clone(), vec![0; size]);
    let (mut to_send, mut to_reply) = (Vec::new(), vec![Vec::new(); size]);
    for from in 0..size {
        // Some ranks ask nothing, and some ask one rank more than their credits allow.
        let (count, favourite) = ([0, 6, 12, 80][rng.usize(..4)], rng.usize(..size));
        for _ in 0..count {
            let to = if count > 64 {
                favourite
            } else {
                rng.usize(..size)
            };
            let request = Content::draw(rng, &mut ends[to]);
            let reply = rng.bool().then(|| Content::draw(rng, &mut ends[from]));
            if from == rank {
                to_send.push((to as u32, request.clone()));
                expected.replies[to].extend(reply.clone());
            }
            if to == rank {
                expected.requests[from].push(request);
                to_reply[from].push(reply);
            }
        }
    }
    let window = match rng.bool() {
        true => group.allocate_window(ends[rank]),
        false => group.register_window(vec![0; ends[rank]]),
    };
    let window = Rc::new(window.unwrap());
    let mut bystander = window.notification(Any, Any, 1).unwrap();
    bystander.start().unwrap();
    let handlers = (group.active_messages(empty).window(Rc::clone(&window)))
        .handler(ASK, move |log, message| {
            let from = message.source() as usize;
            if let Some(reply) = &to_reply[from][log.requests[from].len()] {
                (message.reply(ANSWER, &reply.arguments, reply.payload())).unwrap();
            }
            log.requests[from].push(Content::of(message));
        })
        .handler(ANSWER, |log, message| {
            log.replies[message.source() as usize].push(Content::of(message));
        });
    let handlers = handlers.open().unwrap();
    for (to, request) in &to_send {
        (handlers.request(*to, ASK, &request.arguments, request.payload())).unwrap();
    }
    handlers.flush().unwrap();
    let has_replies = handlers.with_state(|log| log.replies == expected.replies);
    assert!(has_replies.unwrap(), "a flush left replies out");
    assert!(handlers.close().unwrap() == expected);
    assert!(!matches!(bystander.test(), Ok(Some(_))));
    drop(bystander);
    Rc::into_inner(window).unwrap().close().unwrap();
}

/// Counts requests, and replies to each with the count.
fn counter(world: &Communicator) -> ActiveMessages<(u64, u64)> {
    let handlers = world
        .active_messages((0, 0))
        .handler(ASK, |state, message| {
            state.0 += 1;
            message.reply(ANSWER, &[state.0], Payload::None).unwrap();
        });
    let handlers = handlers.handler(ANSWER, |state, message| state.1 = message.arguments()[0]);
    handlers.open().unwrap()
}

/// Rank 0 ends each of rank 1's waits only once that rank has answered it from inside the wait.
fn handlers_run_inside_any_wait(worker: &Worker) {
    let (world, (rank, _, peer)) = (worker.world(), ring(worker));
    let handlers = counter(world);
    let mut lane = world.lane::<u8>(0, 1).to(peer).from(peer).open().unwrap();
    for step in 1..=4 {
        if step == 4 {
            // From here on the worker waits as one that has other threads does.
            drop(world.share().unwrap());
        }
        if rank == 0 {
            handlers.request(1, ASK, &[], Payload::None).unwrap();
            handlers.wait_until(|state| state.1 == step).unwrap();
        }
        match (step, rank) {
            (1, 0) => world.send(&[0u8], 1, 0).unwrap(),
            (1, _) => _ = world.recv(&mut [0u8], 0, 0).unwrap(),
            (2, 0) => lane
                .acquire()
                .map(drop)
                .and_then(|()| lane.publish(1))
                .unwrap(),
            (2, _) => _ = lane.receive().unwrap(),
            _ => world.barrier().unwrap(),
        }
    }
    assert_eq!(handlers.close().unwrap(), [(0, 4), (4, 0)][rank as usize]);
}

on_every_transport!(job(2).with_seeds(2) => handlers_run_inside_any_wait);

on_transports!([shm sim] job(2).with_seeds(1) => lent_state_holds_handlers_back = |worker| {
    let (world, handlers) = (worker.world(), counter(worker.world()));
    if world.rank() == 0 {
        meet_polling(worker);
        (0..64).for_each(|_| handlers.request(1, ASK, &[], Payload::None).unwrap());
        world.send(&[0u8; 0], 1, 0).unwrap();
        assert_eq!(handlers.flush_timeout(MOMENT), Err(Error::Timeout));
        meet_polling(worker);
        // This one has no credit until an answer has come.
        handlers.request(1, ASK, &[], Payload::None).unwrap();
        assert_ne!(handlers.with_state(|state| state.1), Ok(0));
    } else {
        let lend = |state: &mut (u64, u64)| {
            meet_polling(worker);
            world.recv(&mut [0u8; 0], 0, 0).unwrap();
            assert_error(handlers.flush(), "their state is lent");
            meet_polling(worker);
            state.0
        };
        assert_eq!(handlers.with_state(lend), Ok(0));
        assert!(handlers.with_state(|state| state.0 >= 64).unwrap());
    }
    assert_eq!(handlers.close().unwrap(), [(0, 65), (65, 0)][world.rank() as usize]);
});

thread_local! {
    static SMUGGLED: RefCell<Option<Communicator>> = const { RefCell::new(None) };
}

on_transports!([shm sim] job(2).with_seeds(1) => a_broken_rule_is_an_error_on_both_ranks = |worker| {
    let (world, rank) = (worker.world(), worker.world().rank());
    SMUGGLED.set(Some(world.clone()));
    let window = world.allocate_window::<u8>(8).unwrap();
    let handlers = world
        .active_messages(0)
        .handler(0, |_, _| SMUGGLED.with_borrow(|it| it.as_ref().unwrap().barrier().unwrap()))
        .handler(1, |_, message| {
            message.reply(2, &[], Payload::None).unwrap();
            panic!("out of luck");
        })
        .handler(2, |replies, message| {
            assert_error(message.reply(2, &[], Payload::None), "cannot be replied to");
            *replies += 1;
        })
        .handler(3, |_, message| {
            assert_error(message.reply(2, &[0; 17], Payload::None), "17 arguments");
            assert_error(message.reply(2, &[], Payload::Long(&[1], 0)), "no window");
            assert_error(message.read_window(0, &mut []), "no window");
            message.reply(2, &[], Payload::None).unwrap();
            assert_error(message.reply(2, &[], Payload::None), "has a reply already");
        });
    let (handlers, _kept) = match rank {
        0 => (handlers.window(window), None),
        _ => (handlers, Some(window)),
    };
    let handlers = handlers.open().unwrap();
    for (handler, payload, words) in [
        (0, Payload::None, "which a handler may not do"),
        (1, Payload::None, "handler 1 panicked: out of luck"),
        (9, Payload::None, "there is no handler 9"),
        (3, Payload::Long(&[1], 0), "a window that its handlers were not given"),
    ] {
        if rank == 0 {
            handlers.request(1, handler, &[], payload).unwrap();
            assert_error(handlers.flush(), words);
        } else {
            assert_error(handlers.wait_until(|_| false), words);
        }
        meet_polling(worker);
    }
    if rank == 0 {
        let request = |to, arguments, payload| handlers.request(to, 3, arguments, payload);
        assert_error(request(2, &[], Payload::None), "rank 2 is not in");
        assert_error(request(1, &[0; 17], Payload::None), "17 arguments");
        assert_error(request(1, &[], Payload::Medium(&[0; 4097])), "4097 bytes");
        assert_error(request(1, &[], Payload::Long(&[0; 2], 7)), "outside the 8 bytes");
        assert_error(request(1, &[], Payload::Long(&[], usize::MAX)), "outside");
        request(1, &[], Payload::None).unwrap();
    }
    assert_eq!(handlers.wait_until_timeout(|_| false, MOMENT), Err(Error::Timeout));
    assert_eq!(handlers.close().unwrap(), 1 - rank);
    let twice = world.active_messages(()).handler(4, |_, _| {}).handler(4, |_, _| {});
    assert_error(twice.open(), "handler 4 was registered twice");
    SMUGGLED.take();
    meet_polling(worker);
});

/// Rank 1's put cannot end while that rank stays out of the library.
fn a_slow_long_reply_holds_up_no_other_rank(worker: &Worker) {
    const LEN: usize = 4 << 20;
    let (world, rank) = (worker.world(), worker.world().rank());
    let window = Rc::new(world.register_window(vec![0u8; LEN]).unwrap());
    let handlers = (world.active_messages(Vec::new()).window(Rc::clone(&window)))
        .handler(ASK, |sources, message| {
            let bytes = pattern(7, message.arguments()[0] as usize);
            let payload = if bytes.is_empty() {
                Payload::None
            } else {
                Payload::Long(&bytes, 0)
            };
            message.reply(ANSWER, &[], payload).unwrap();
            sources.push(message.source());
        })
        .handler(ANSWER, |sources, message| {
            assert!(message.source() == 2 || Content::of(message).bytes == pattern(7, LEN));
            sources.push(message.source());
        });
    let handlers = handlers.open().unwrap();
    match rank {
        0 => handlers
            .request(1, ASK, &[LEN as u64], Payload::None)
            .unwrap(),
        1 => handlers.wait_until(|sources| !sources.is_empty()).unwrap(),
        _ => {}
    }
    meet_polling(worker);
    match rank {
        0 => {
            handlers.request(2, ASK, &[0], Payload::None).unwrap();
            handlers.wait_until(|sources| sources.contains(&2)).unwrap();
            world.send(&[0u8; 0], 2, 0).unwrap();
        }
        2 => _ = world.recv(&mut [0u8; 0], 0, 0).unwrap(),
        _ => {}
    }
    meet();
    assert_eq!(handlers.close().unwrap().len(), [2, 1, 1][rank as usize]);
    Rc::into_inner(window).unwrap().close().unwrap();
}

on_transports!([shm_no_cma] job(3) => a_slow_long_reply_holds_up_no_other_rank);

on_transports!([shm sim] job(2).with_seeds(1) => a_drop_ends_the_waits_for_it = |worker| {
    let handlers = counter(worker.world());
    let handlers = Some(handlers).filter(|_| worker.world().rank() == 0);
    meet_polling(worker);
    if let Some(handlers) = handlers {
        handlers.request(1, ASK, &[], Payload::None).unwrap();
        assert_error(handlers.flush(), "rank 1 has closed");
        handlers.flush().unwrap();
    }
    meet_polling(worker);
});

// Rank 0 is owed an answer by the rank that dies. Rank 1 only waits, and cannot know for whom.
on_transports!([sim] job(3).with_seeds(1) => a_death_ends_each_kind_of_wait_once = |worker| {
    let (world, rank) = (worker.world(), worker.world().rank());
    let handlers = Some(counter(world)).filter(|_| rank != 2);
    meet_polling(worker);
    if let Some(handlers) = handlers.as_ref().filter(|_| rank == 0) {
        handlers.request(2, ASK, &[], Payload::None).unwrap();
    }
    world.barrier().unwrap();
    meet_polling(worker);
    if rank == 2 {
        fabric().unwrap().kill(2);
    }
    meet();
    if let Some(handlers) = handlers {
        match rank {
            0 => assert_error(handlers.flush(), "rank 2 is gone"),
            _ => assert_error(handlers.wait_until(|_| false), "rank 2 is gone"),
        }
        handlers.request(1 - rank, ASK, &[], Payload::None).unwrap();
        handlers.wait_until(|state| *state == (1, 1)).unwrap();
        assert_error(handlers.request(2, ASK, &[], Payload::None), "rank 2 is gone");
    }
    meet_polling(worker);
});

thread_local! {
    static DOOMED: RefCell<Vec<Box<dyn std::any::Any>>> = const { RefCell::new(Vec::new()) };
}

// Later rounds drop from a reduction's closure, which runs inside the engine itself. In the last,
// the worker has been shared.
on_transports!([shm] job(2) => a_drop_inside_a_handler_or_closure_frees_nothing_in_use = |worker| {
    let (world, (rank, _, peer)) = (worker.world(), ring(worker));
    let handlers = world.active_messages(()).handler(ASK, |_, _| drop(DOOMED.take()));
    let handlers = handlers.open().unwrap();
    for round in 0..3 {
        let _shared = (round == 2).then(|| world.duplicate().unwrap().share().unwrap());
        let bytes: Rc<[u8]> = Rc::new([7; 8]);
        let send = world.isend_in(taglane::Mode::Synchronous, Rc::clone(&bytes), peer, round);
        let window = world.register_window(vec![0u8; 64]).unwrap();
        let lane = world.lane::<u8>(round, 8).from(peer).receive_storage(vec![0; 16]);
        let lane = lane.open().unwrap();
        DOOMED.set(vec![Box::new((send.unwrap(), window, lane, world.duplicate().unwrap()))]);
        if round == 0 {
            handlers.request(rank, ASK, &[], Payload::None).unwrap();
            handlers.flush().unwrap();
        } else {
            let operation = taglane::reduce::Ordered(|a: u8, b| {
                drop(DOOMED.take());
                a + b
            });
            world.allreduce(&mut [1u8], operation).unwrap();
        }
        // Only one rank need have run the closure.
        let has_dropped = DOOMED.with_borrow(Vec::is_empty);
        assert_eq!(Rc::strong_count(&bytes), 2, "a buffer in use was freed");
        let (mut received, mut drops) = ([0u8; 8], [u32::from(has_dropped)]);
        world.allreduce(&mut drops, taglane::reduce::Sum).unwrap();
        world.recv(&mut received, peer, round).unwrap();
        assert!(received == [7; 8] && drops[0] > 0);
        world.barrier().unwrap();
        DOOMED.take();
    }
    handlers.close().unwrap();
});

on_transports!([shm sim] job(2).with_seeds(1) => a_drop_inside_a_handler_takes_effect_after_it = |worker| {
    let (world, rank) = (worker.world(), worker.world().rank());
    let handlers = world.active_messages(()).handler(ASK, |_, _| drop(DOOMED.take()));
    let (handlers, group) = (handlers.open().unwrap(), world.duplicate().unwrap());
    let window = world.register_window(vec![0u8; 64]).unwrap();
    if rank == 0 {
        let bytes: Rc<[u8]> = Rc::new([7; 8]);
        let send = world.isend_in(taglane::Mode::Synchronous, Rc::clone(&bytes), 1, 0).unwrap();
        let receive = world.irecv(vec![0u8], 1, 1).unwrap();
        DOOMED.set(vec![Box::new((send, receive, window, group))]);
        handlers.request(0, ASK, &[], Payload::None).unwrap();
        handlers.flush().unwrap();
        world.recv(&mut [0u8], 1, 1).unwrap();
        taglane_tests::poll_until(worker, || Rc::strong_count(&bytes) == 1);
    } else {
        assert_error(window.fence(), "rank 0 has closed");
        assert_error(group.barrier(), "rank 0 has closed");
        world.send(&[1u8], 0, 1).unwrap();
        world.recv(&mut [0u8; 8], 0, 0).unwrap();
    }
    handlers.close().unwrap();
});

on_transports!([loopback] job(1) => a_handler_cannot_use_a_shared_communicator = |worker| {
    let (world, shared) = (worker.world(), worker.world().share().unwrap());
    let handlers = world.active_messages(shared).handler(ASK, |shared, _| {
        assert_error(shared.isend(vec![1u8], 0, 0).test(), "a handler cannot use");
        assert_error(shared.irecv(vec![0u8], 0, 0).test(), "a handler cannot use");
        assert_error(shared.iprobe(0, 0), "a handler cannot use");
        let other_thread = std::thread::scope(|scope| scope.spawn(|| shared.iprobe(0, 0)).join());
        assert_eq!(other_thread.unwrap(), Ok(None));
    });
    let handlers = handlers.open().unwrap();
    handlers.request(0, ASK, &[], Payload::None).unwrap();
    assert_eq!(handlers.close().unwrap().iprobe(0, 0), Ok(None));
});

on_transports!([shm] job(2) => a_lock_stops_no_long_reply_and_an_error_loses_no_state = |worker| {
    let (world, rank) = (worker.world(), worker.world().rank());
    let window = Rc::new(world.allocate_window::<u8>(8).unwrap());
    let lock = window.lock(rank, taglane::LockMode::Shared).unwrap();
    let handlers = (world.active_messages(None).window(Rc::clone(&window)))
        .handler(ASK, |_, message| message.reply(ANSWER, &[], Payload::Long(&[1; 3], 2)).unwrap())
        .handler(ANSWER, |landed, message| *landed = message.landed());
    let handlers = handlers.open().unwrap();
    handlers.request(1 - rank, ASK, &[], Payload::None).unwrap();
    handlers.flush().unwrap();
    world.barrier().unwrap();
    if rank == 0 {
        handlers.request(1, 9, &[], Payload::None).unwrap();
    }
    let failure = handlers.close().unwrap_err();
    assert!(failure.error.to_string().contains("no handler 9"), "{failure}");
    assert_eq!(failure.buffer, Some(2..5));
    drop(lock);
    world.barrier().unwrap();
});

on_transports!([shm] job(3) => a_member_that_leaves_early_ends_a_wait = |worker| {
    let (rank, handlers) = (worker.world().rank(), counter(worker.world()));
    meet_polling(worker);
    if rank != 2 {
        assert_error(handlers.wait_until(|_| false), "rank 2 is gone");
        let signal = [0u8; 0];
        (worker.world().sendrecv(&signal, 1 - rank, 0, &mut [0u8; 0], 1 - rank, 0)).unwrap();
    }
});
