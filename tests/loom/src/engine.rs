//! The ring with its credits and its switches, and the sleep handshake.

#[path = "../../../transports/src/shm/doorbell.rs"]
mod doorbell;

use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use crate::memory::{self, atomic};
pub use crate::stand_ins::engine::{self as rma, Engine};
use crate::{check, spin};
use doorbell::{Doorbell, NOTIFIED};
use peers::channel::wire::{Header, Kind};
use peers::channel::{Geometry, Reach, Reader, Ring, Writer};

/// These two give the product's files the paths that they import from.
pub mod peers {
    pub(crate) use crate::channel;
}
pub mod diag {
    pub use crate::stand_ins::engine as report;
}

/// One end of a mapped link.
struct End {
    writer: Writer,
    reader: Reader,
    /// The ring that the reader is in, unless it is at home.
    away: Option<usize>,
}

fn allocate(geometry: Geometry) -> *mut u8 {
    let before_data = geometry.inbox_bytes() - geometry.data_bytes();
    let words = (0..768).step_by(8).chain((768..before_data).step_by(64));
    memory::allocate(geometry.inbox_bytes(), words)
}

fn busy() -> Geometry {
    Geometry::new(16 << 10)
}

fn link(geometry: Geometry) -> [End; 2] {
    let [a, b] = [(); 2].map(|()| allocate(geometry));
    // SAFETY: both are whole inboxes, which last for this execution.
    [(a, b), (b, a)].map(|(own, theirs)| unsafe {
        let mut writer = Writer::new(geometry, own);
        writer.open_mapped(theirs);
        let (reader, away) = (Reader::new(geometry, own), None);
        End {
            writer,
            reader,
            away,
        }
    })
}

impl End {
    fn send(&mut self, number: u8, len: usize) {
        let header = Header::new(Kind::Eager, 0, len);
        spin(|| {
            let fill = |to: taglane_request::Space<'_>| memory::write(to.as_ptr(), number);
            let written = (self.writer).write(Reach::Reserve, header, number.into(), fill);
            if !written {
                self.writer.read_credits().unwrap();
            }
            written.then_some(())
        });
    }

    /// The name of a ring is its address here.
    fn promote(&mut self, base: usize) {
        // This stands for all the writer's uses of the ring, which its reader will free.
        memory::write(base as *mut u8, 0);
        // SAFETY: the ring lasts for this execution.
        unsafe {
            self.writer.switch(
                Some((base as u64, Ring::new(busy(), base as *mut u8))),
                true,
            )
        };
    }

    fn demote(&mut self) {
        spin(|| {
            self.writer.read_credits().unwrap();
            self.writer.has_reader().then_some(())
        });
        // SAFETY: the reader has come to another ring.
        unsafe { self.writer.switch(None, true) };
    }

    fn receive(&mut self, number: u8) {
        loop {
            let header = spin(|| self.reader.peek());
            let packet = self.reader.take(header).unwrap();
            let is_switch = header.is(Kind::Switch);
            if is_switch {
                let base = Some(packet.argument as usize).filter(|&base| base != 0);
                // SAFETY: the ring lasts for this execution.
                unsafe {
                    self.reader
                        .switch(base.map(|base| Ring::new(busy(), base as *mut u8)))
                };
                if let Some(left) = std::mem::replace(&mut self.away, base) {
                    memory::write(left as *mut u8, 0);
                }
            } else {
                assert_eq!(packet.argument, number.into());
                assert_eq!(memory::read(packet.payload.as_ptr()), number);
            }
            if self.reader.owes_credit() {
                self.reader.credit_in_place(false);
            }
            if !is_switch {
                return;
            }
        }
    }
}

/// The ring holds `full` messages, so the two after those need credits and reuse memory.
fn lap_the_ring(geometry: Geometry, len: usize, full: u8) {
    check(move || {
        let [mut sender, mut receiver] = link(geometry);
        (0..full - 1).for_each(|number| sender.send(number, len));
        let thread = thread::spawn(move || (full - 1..full + 2).for_each(|n| sender.send(n, len)));
        (0..full + 2).for_each(|number| receiver.receive(number));
        thread.join().unwrap();
    });
}

#[test]
fn the_data_ring_is_reused_only_after_it_is_read() {
    lap_the_ring(busy(), 4000, 4);
    lap_the_ring(Geometry::QUIET, 1000, 2);
}

#[test]
fn a_slot_is_reused_only_after_it_is_read() {
    lap_the_ring(busy(), 8, 63);
}

/// The last two messages reuse the memory of the first two, which filled the home.
#[test]
fn order_holds_across_a_promotion_and_a_demotion() {
    check(|| {
        let [mut sender, mut receiver] = link(Geometry::QUIET);
        let ring = allocate(busy()) as usize;
        let thread = thread::spawn(move || {
            (0..2).for_each(|number| sender.send(number, 1000));
            sender.promote(ring);
            sender.send(2, 1000);
            sender.demote();
            (3..5).for_each(|number| sender.send(number, 1000));
        });
        (0..5).for_each(|number| receiver.receive(number));
        thread.join().unwrap();
    });
}

/// A sender may go on through any number of rings before its reader has seen the first.
#[test]
fn order_holds_along_a_chain_of_rings() {
    check(|| {
        let [mut sender, mut receiver] = link(Geometry::QUIET);
        let rings = [(); 2].map(|()| allocate(busy()) as usize);
        let thread = thread::spawn(move || {
            for (number, ring) in (0..).zip(rings) {
                sender.send(number, 8);
                sender.promote(ring);
            }
            sender.send(2, 8);
        });
        (0..3).for_each(|number| receiver.receive(number));
        thread.join().unwrap();
    });
}

/// A rank's doorbell and its pipe.
#[derive(Default)]
struct Door {
    words: [atomic::AtomicU64; 3],
    readable: Mutex<bool>,
    written: Condvar,
}

impl Door {
    fn bell(&self) -> Doorbell<'_> {
        Doorbell {
            summary: &self.words[0],
            sleeping: &self.words[1],
            bitmap: &self.words[2..],
        }
    }

    fn notify(&self, from: u32) {
        self.wake_if(self.bell().notify(from));
    }

    fn wake_if(&self, claimed: bool) {
        if claimed {
            *self.readable.lock().unwrap() = true;
            self.written.notify_one();
        }
    }

    fn arm(&self, again: bool) -> bool {
        *self.readable.lock().unwrap() = false;
        self.bell().arm(again)
    }

    /// A lost wake-up leaves the thread here, which loom reports as a deadlock.
    fn sleep(&self) {
        let mut readable = self.readable.lock().unwrap();
        while !*readable {
            readable = self.written.wait(readable).unwrap();
        }
    }
}

/// The steps of `Engine::arm` against those of a direct send.
#[test]
fn a_sleeper_sees_the_message_or_is_woken() {
    check(|| {
        let [mut sender, mut receiver] = link(busy());
        receiver.reader.polling().set(true);
        let door = Arc::new(Door::default());
        let theirs = Arc::clone(&door);
        let thread = thread::spawn(move || {
            sender.send(1, 8);
            if sender.writer.needs_doorbell() {
                theirs.notify(0);
            }
        });
        let idle = door.arm(false);
        receiver.reader.polling().set(false);
        atomic::fence(atomic::Ordering::SeqCst);
        if idle && receiver.reader.peek().is_none() {
            door.sleep();
        }
        receiver.receive(1);
        thread.join().unwrap();
    });
}

/// The reader polls its home until it sleeps, and the message goes to a ring that it has not seen.
#[test]
fn a_sleeper_is_woken_for_a_message_in_a_new_ring() {
    check(|| {
        let [mut sender, mut receiver] = link(Geometry::QUIET);
        receiver.reader.polling().set(true);
        let (door, ring) = (Arc::new(Door::default()), allocate(busy()) as usize);
        let theirs = Arc::clone(&door);
        let thread = thread::spawn(move || {
            sender.promote(ring);
            theirs.notify(0);
            sender.send(1, 8);
            assert!(sender.writer.needs_doorbell());
        });
        let idle = door.arm(false);
        receiver.reader.polling().set(false);
        if idle && receiver.reader.peek().is_none() {
            door.sleep();
        }
        receiver.receive(1);
        thread.join().unwrap();
    });
}

/// A waiter arms, looks at a signal word, and arms again before it sleeps. It awaits two puts.
#[test]
fn a_put_between_the_last_look_and_the_sleep_is_not_slept_through() {
    check(|| {
        let door = Arc::new(Door::default());
        let signal = Arc::new(atomic::AtomicU64::default());
        let theirs = (Arc::clone(&door), Arc::clone(&signal));
        let thread = thread::spawn(move || {
            for value in 1..=2 {
                theirs.1.store(value, atomic::Ordering::Release);
                theirs.0.wake_if(theirs.0.bell().claim_wake_up());
            }
        });
        let _ = door.arm(false);
        while signal.load(atomic::Ordering::Acquire) != 2 {
            if door.arm(true) {
                door.sleep();
            }
        }
        thread.join().unwrap();
    });
}

#[test]
fn every_ringer_is_answered_with_what_it_wrote() {
    check(|| {
        let door = Arc::new(Door::default());
        let notes = memory::allocate(2, std::iter::empty());
        let threads = [0, 1].map(|rank| {
            let door = Arc::clone(&door);
            thread::spawn(move || {
                memory::write(notes.wrapping_add(rank), 1);
                door.notify(rank as u32);
            })
        });
        let mut heard = 0;
        while heard < 2 {
            if door.arm(false) {
                door.sleep();
                door.bell().disarm();
            }
            let summary = door.bell().take();
            if summary & NOTIFIED != 0 {
                let note = |rank| memory::read(notes.wrapping_add(rank as usize));
                door.bell().answer(summary, |rank| heard += note(rank));
            } else {
                thread::yield_now();
            }
        }
        threads.into_iter().for_each(|t| t.join().unwrap());
    });
}
