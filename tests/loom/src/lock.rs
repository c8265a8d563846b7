//! A window's lock on mapped memory: the product's steps, done by its own atomics.

#[path = "../../../pml/src/engine/rma/ticket.rs"]
mod ticket;
#[path = "../../../pml/src/engine/rma/update.rs"]
mod update;

use loom::thread;
use ticket::LockMode::{self, Exclusive, Shared};
use ticket::{READ_RETURNED, Step, lock_bytes, read_claim};

use crate::{check, memory, spin};

/// A lock among three members, and the byte that it guards.
#[derive(Clone, Copy)]
struct Guarded(*mut u8, *mut u8);

impl Guarded {
    fn new() -> Self {
        let words = [0, 8].into_iter().chain((0..3).map(lock_bytes));
        let lock = memory::allocate(lock_bytes(3), words);
        Self(lock, memory::allocate(1, std::iter::empty()))
    }

    fn run(self, step: Step) -> u64 {
        // SAFETY: the words last for this execution.
        unsafe { step.update.apply(self.0.add(step.offset), step.operand) }
    }

    /// Gives the ticket.
    fn ask(self, mode: LockMode, member: u32) -> u64 {
        mode.request(member).map(|step| self.run(step))[1]
    }

    fn admits(self, mode: LockMode, ticket: u64) -> bool {
        mode.admits(ticket, self.run(READ_RETURNED))
    }

    fn release(self, mode: LockMode, member: u32) {
        let _ = mode.release(member).map(|step| self.run(step));
    }

    /// Waits for a ticket's turn, uses the byte as its mode allows, and gives what it read.
    fn serve(self, mode: LockMode, member: u32, ticket: u64) -> u8 {
        spin(|| self.admits(mode, ticket).then_some(()));
        let seen = memory::read(self.1);
        if mode == Exclusive {
            memory::write(self.1, seen + 1);
        }
        self.release(mode, member);
        seen
    }

    fn visit(self, mode: LockMode, member: u32) -> u8 {
        self.serve(mode, member, self.ask(mode, member))
    }
}

#[test]
fn a_writer_excludes_a_writer_and_a_reader() {
    for other in [Exclusive, Shared] {
        check(move || {
            let lock = Guarded::new();
            let thread = thread::spawn(move || lock.visit(other, 1));
            lock.visit(Exclusive, 0);
            thread.join().unwrap();
            assert_eq!(lock.visit(Shared, 2), 1 + u8::from(other == Exclusive));
        });
    }
}

#[test]
fn a_reader_that_comes_after_a_waiting_writer_waits_for_it() {
    check(|| {
        let lock = Guarded::new();
        let (reader, writer) = (lock.ask(Shared, 0), lock.ask(Exclusive, 1));
        let late = thread::spawn(move || lock.visit(Shared, 2));
        assert!(!lock.admits(Exclusive, writer));
        lock.serve(Shared, 0, reader);
        lock.serve(Exclusive, 1, writer);
        assert_eq!(late.join().unwrap(), 1);
    });
}

#[test]
fn readers_hold_it_together() {
    check(|| {
        let lock = Guarded::new();
        let first = lock.ask(Shared, 0);
        thread::spawn(move || lock.visit(Shared, 1)).join().unwrap();
        lock.serve(Shared, 0, first);
        assert_eq!(lock.visit(Exclusive, 2), 0);
    });
}

/// A member dies after any number of its steps. Whoever it holds up for ever finds its claim.
#[test]
fn a_member_that_dies_leaves_a_claim_or_a_free_lock() {
    for (mode, steps) in [Shared, Exclusive]
        .into_iter()
        .flat_map(|m| (0..=5).map(move |n| (m, n)))
    {
        check(move || {
            let lock = Guarded::new();
            let victim = thread::spawn(move || {
                let [claim, draw, _] = mode.request(1);
                (steps >= 1).then(|| lock.run(claim));
                let ticket = (steps >= 2).then(|| lock.run(draw));
                if ticket.is_some_and(|ticket| steps >= 3 && lock.admits(mode, ticket)) {
                    mode.release(1)
                        .into_iter()
                        .take(steps - 3)
                        .for_each(|step| _ = lock.run(step));
                }
            });
            let ticket = lock.ask(Exclusive, 0);
            victim.join().unwrap();
            assert!(lock.admits(Exclusive, ticket) || lock.run(read_claim(1)) != 0);
        });
    }
}

#[test]
fn the_counters_may_overflow() {
    check(|| {
        let lock = Guarded::new();
        for step in [Exclusive.request(0)[1], Exclusive.release(0)[0]] {
            let operand = u64::MAX;
            lock.run(Step { operand, ..step });
        }
        let thread = thread::spawn(move || [lock.visit(Shared, 1), lock.visit(Exclusive, 1)]);
        lock.visit(Exclusive, 0);
        thread.join().unwrap();
        assert_eq!(lock.visit(Shared, 2), 2);
    });
}
