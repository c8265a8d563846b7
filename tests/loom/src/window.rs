//! The order of a window's puts, gets, reads, writes and flushes, on mapped memory.
//!
//! A put and a write are both `store`, and a get and a read are both `load`.

#[path = "../../../pml/src/engine/rma/order.rs"]
mod order;

use loom::thread;

use crate::memory;
use crate::{check, spin};

fn words() -> [*mut u8; 2] {
    let base = memory::allocate(16, [0, 8].into_iter());
    [base, base.wrapping_add(8)]
}

fn put(word: *mut u8, value: u64) {
    // SAFETY: both are words that last for this execution.
    unsafe { order::store((&raw const value).cast(), word, 8) };
}

fn get(word: *mut u8) -> u64 {
    let mut value = 0;
    // SAFETY: as in `put`.
    unsafe { order::load(word, (&raw mut value).cast(), 8) };
    value
}

/// Two ranks each put a flag, call `between`, and get the other's.
fn one_rank_sees_the_other(between: fn()) {
    check(move || {
        let [first, second] = words();
        let claim = move |own, other| {
            put(own, 1);
            between();
            get(other)
        };
        let thread = thread::spawn(move || claim(first, second));
        let seen = claim(second, first) + thread.join().unwrap();
        assert!(seen > 0, "both missed the other's put");
    });
}

#[test]
fn a_get_never_overtakes_a_flushed_put() {
    one_rank_sees_the_other(order::flush);
}

#[test]
#[should_panic = "both missed"]
fn a_get_may_overtake_a_put_that_is_not_flushed() {
    one_rank_sees_the_other(|| {});
}

#[test]
fn whoever_reads_a_flag_sees_the_bytes_that_were_flushed_before_it() {
    check(|| {
        let ([flag, _], data) = (words(), memory::allocate(1, std::iter::empty()));
        let thread = thread::spawn(move || {
            memory::write(data, 7);
            order::flush();
            put(flag, 1);
        });
        spin(|| (get(flag) == 1).then_some(()));
        assert_eq!(memory::read(data), 7);
        thread.join().unwrap();
    });
}

#[test]
fn bytes_may_be_reused_once_their_reader_has_flushed_and_put_a_flag() {
    check(|| {
        let ([flag, _], data) = (words(), memory::allocate(1, std::iter::empty()));
        let thread = thread::spawn(move || {
            assert_eq!(memory::read(data), 0);
            order::flush();
            put(flag, 1);
        });
        spin(|| (get(flag) == 1).then_some(()));
        memory::write(data, 7);
        thread.join().unwrap();
    });
}

#[test]
fn a_flush_passes_on_what_its_rank_has_read() {
    check(|| {
        let ([first, second], data) = (words(), memory::allocate(1, std::iter::empty()));
        let writer = thread::spawn(move || {
            memory::write(data, 7);
            order::flush();
            put(first, 1);
        });
        let relay = thread::spawn(move || {
            let seen = get(first);
            order::flush();
            put(second, seen);
        });
        if get(second) == 1 {
            assert_eq!(memory::read(data), 7);
        }
        writer.join().unwrap();
        relay.join().unwrap();
    });
}
