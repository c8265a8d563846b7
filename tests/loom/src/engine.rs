//! The ring with its credits, and the sleep handshake.

#[path = "../../../transports/src/shm/doorbell.rs"]
mod doorbell;

use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use crate::memory::{self, atomic};
pub use crate::stand_ins::engine::{self as rma, Engine};
use crate::{check, spin};
use doorbell::{Doorbell, NOTIFIED};
use peers::channel::wire::{Header, Kind};
use peers::channel::{Geometry, Reader, Writer};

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
}

fn link() -> [End; 2] {
    let geometry = Geometry::new(16 << 10);
    let before_data = geometry.inbox_bytes() - geometry.data_bytes();
    let words = || (0..512).step_by(8).chain((512..before_data).step_by(64));
    let [a, b] = [(); 2].map(|()| memory::allocate(geometry.inbox_bytes(), words()));
    // SAFETY: both are whole inboxes, which last for this execution.
    [(a, b), (b, a)].map(|(own, theirs)| unsafe {
        let mut writer = Writer::new(geometry, own);
        writer.open_mapped(theirs);
        let reader = Reader::new(geometry, own);
        End { writer, reader }
    })
}

impl End {
    fn send(&mut self, number: u8, len: usize) {
        let header = Header::new(Kind::Eager, 0, len);
        let mut write = || {
            (self.writer).write(header, number.into(), |to| {
                memory::write(to.as_ptr(), number)
            })
        };
        spin(|| write().then_some(()));
    }

    fn receive(&mut self, number: u8) {
        let header = spin(|| self.reader.peek());
        let packet = self.reader.take(header).unwrap();
        assert_eq!(packet.argument, number.into());
        assert_eq!(memory::read(packet.payload.as_ptr()), number);
        if self.reader.owes_credit() {
            let (offset, word) = self.reader.credit(false);
            self.writer.store(offset, word);
        }
    }
}

/// The ring holds `full` messages, so the two after those need credits and reuse memory.
fn lap_the_ring(len: usize, full: u8) {
    check(move || {
        let [mut sender, mut receiver] = link();
        (0..full - 1).for_each(|number| sender.send(number, len));
        let thread = thread::spawn(move || (full - 1..full + 2).for_each(|n| sender.send(n, len)));
        (0..full + 2).for_each(|number| receiver.receive(number));
        thread.join().unwrap();
    });
}

#[test]
fn the_data_ring_is_reused_only_after_it_is_read() {
    lap_the_ring(4000, 4);
}

#[test]
fn a_slot_is_reused_only_after_it_is_read() {
    lap_the_ring(8, 64);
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

    fn ring(&self, from: u32) {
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
        let [mut sender, mut receiver] = link();
        receiver.reader.polling().set(true);
        let door = Arc::new(Door::default());
        let theirs = Arc::clone(&door);
        let thread = thread::spawn(move || {
            sender.send(1, 8);
            if sender.writer.needs_doorbell() {
                theirs.ring(0);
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
                door.ring(rank as u32);
            })
        });
        let mut heard = 0;
        while heard < 2 {
            if door.arm(false) {
                door.sleep();
                door.bell().disarm();
            }
            if door.bell().take() & NOTIFIED != 0 {
                let note = |rank| memory::read(notes.wrapping_add(rank as usize));
                door.bell().answer(|rank| heard += note(rank));
            } else {
                thread::yield_now();
            }
        }
        threads.into_iter().for_each(|t| t.join().unwrap());
    });
}
