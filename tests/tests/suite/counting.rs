//! Counted receives that meet messages with bytes, which only the raw engine can send them.
#![allow(unsafe_code)]

use taglane::raw::{Addresses, Buffer, Context, Endpoint, Engine, Id, Members, Tag};

use crate::support::*;

const WORLD: Context = Context::new(0);

/// A lone engine that has read the first pieces of a message to itself, and that message's send.
/// `post` runs before the message is sent.
fn midway(mode: Mode, post: impl FnOnce(&mut Engine) -> Id) -> (Engine, Id, Id) {
    let mut settings = Settings::default();
    (settings.ring_size, settings.eager_limit) = (Some(16 << 10), Some(LONG));
    let endpoint = Endpoint::new(settings, 0, 1).unwrap();
    let mut engine = Engine::new(endpoint, Box::new(Addresses::new(&[vec![]]))).unwrap();
    engine.open_context(WORLD, 0, Members::First(1)).unwrap();
    let receive = post(&mut engine);
    let send = engine.isend(WORLD, 0, Tag::MAX, leaked(), mode).unwrap();
    engine.advance();
    assert!(engine.is_active(send) && engine.counters().total().received_messages == 1);
    (engine, receive, send)
}

fn leaked() -> Buffer {
    // SAFETY: the memory is never freed, and nothing else has it.
    unsafe { Buffer::contiguous(vec![0u8; LONG].leak().as_mut_ptr(), LONG) }
}

fn counted(engine: &mut Engine) -> Id {
    let id = engine.counted_init(WORLD, Some(0), None, 2).unwrap();
    engine.start(id).unwrap();
    id
}

fn finish(mut engine: Engine, send: Id) {
    while engine.progress() {}
    engine.outcome(send).unwrap();
    let counters = engine.counters();
    assert_eq!((counters.posted, counters.unexpected), (0, 0));
}

#[test]
fn one_ends_in_the_middle_of_a_message() {
    let endings: [fn(&mut Engine, Id); 3] = [
        |engine, id| engine.cancel(id).unwrap(),
        |engine, _| engine.close_context(WORLD),
        |engine, _| engine.close().unwrap(),
    ];
    isolated(|| {
        for end in endings {
            for mode in [Mode::Standard, Mode::Synchronous] {
                let (mut engine, receive, send) = midway(mode, |engine| {
                    let id = counted(engine);
                    engine.free(id);
                    id
                });
                end(&mut engine, receive);
                assert_eq!(engine.outcome(receive), Err(Error::Stale));
                finish(engine, send);
            }
        }
    });
}

#[test]
fn one_is_cancelled_after_it_took_an_abandoned_message() {
    isolated(|| {
        let plain = |engine: &mut Engine| engine.irecv(WORLD, None, None, leaked()).unwrap();
        let (mut engine, abandoned, send) = midway(Mode::Standard, plain);
        assert!(engine.abandon_request(abandoned, WORLD, || 7));
        let receive = counted(&mut engine);
        engine.cancel(receive).unwrap();
        assert!(!engine.free(receive));
        finish(engine, send);
    });
}

#[test]
fn one_that_finds_no_memory_leaves_nothing_posted() {
    isolated(|| {
        let worker = Worker::from_env().unwrap();
        let window = worker.world().allocate_window::<u8>(1).unwrap();
        assert_says(window.notification(0, 1, u32::MAX), "at most 16777216");
        let mut arrival = window.notification(0, 1, 100_000).unwrap();
        crate::system::with_blocks_up_to(64 << 10, || arrival.start()).unwrap();
        assert!(matches!(arrival.wait(), Err(Error::Exhausted(_))));
        assert_eq!(worker.counters().posted, 0);
    });
}

/// At quadratic cost this would take an hour, and so miss the deadline.
#[test]
fn half_a_million_are_cancelled_in_linear_time() {
    isolated(|| {
        let endpoint = Endpoint::new(Settings::default(), 0, 1).unwrap();
        let mut engine = Engine::new(endpoint, Box::new(Addresses::new(&[vec![]]))).unwrap();
        engine.open_context(WORLD, 0, Members::First(1)).unwrap();
        let all: Vec<Id> = (0..500_000).map(|_| counted(&mut engine)).collect();
        all.iter().for_each(|&id| engine.cancel(id).unwrap());
        assert_eq!(engine.counters().posted, 0);
    });
}
