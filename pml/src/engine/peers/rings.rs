//! What a link has only when it may leave its home ring. `sizing` decides when it does.

use std::collections::VecDeque;

use taglane_request::Id;
use taglane_sys::memory::Mapping;

use super::channel::{Position, Writer};
use super::laps::Laps;
use super::stillness::Stillness;

/// When a deferred send completes.
#[derive(Clone, Copy, Debug)]
enum Due {
    /// When the window has reached its end in the present ring. The number is the writer's position.
    InWindow(Position, u32),
    /// Its ring has been left, so when the reader has given a credit at this position or later.
    AtCredit(u32),
}

#[derive(Debug, Default)]
pub struct Rings {
    /// The ones that it writes to and reads from. Each is `None` at home.
    pub(super) outbound: Option<Mapping>,
    pub(super) inbound: Option<Mapping>,
    /// The bytes of earlier outbound rings that the reader may not have left yet.
    pub(super) behind: usize,
    /// The data that its ring counts for in the budget. A ring that has overflowed is larger.
    pub(super) granted: usize,
    pub(super) laps: Laps,
    /// The budget or the transport has refused it a ring, so it does not ask before the next tick.
    pub(super) refused: bool,
    /// Of the writer, in ticks.
    pub(super) idle: Stillness,
    /// For how many ticks it has had a ring that overflowed.
    pub(super) overflowed: u8,
    /// Sends that were written past the window. Each completes when the reader
    /// has come near, so that a sender that waits for its sends cannot run further ahead.
    deferred: VecDeque<(Id, Due)>,
    /// How many of those may complete.
    settled: usize,
}

impl Rings {
    pub fn deferred(&self) -> usize {
        self.deferred.len()
    }

    /// Defers a send whose last packet has just been written.
    pub fn defer(&mut self, id: Id, writer: &Writer) {
        (self.deferred).push_back((id, Due::InWindow(writer.next(), writer.position())));
    }

    /// The writer has left a ring of so many slots. Its reader gives a credit for each quarter of
    /// them, so a send that it has read is then sure to be due.
    pub(super) fn note_left(&mut self, slots: usize) {
        for (_, due) in self.deferred.iter_mut().rev() {
            let Due::InWindow(_, end) = *due else { break };
            *due = Due::AtCredit(end.wrapping_sub(slots as u32 / 4));
        }
    }

    /// Notes which deferred sends the credits that the writer has read allow to complete.
    pub fn note_credits(&mut self, writer: &Writer) {
        let is_due = |&&(_, due): &&(Id, Due)| match due {
            Due::InWindow(end, _) => writer.is_in_window(end),
            Due::AtCredit(at) => {
                (writer.reader_position()).is_some_and(|read| read.wrapping_sub(at) as i32 >= 0)
            }
        };
        self.settled += self
            .deferred
            .range(self.settled..)
            .take_while(is_due)
            .count();
    }

    /// Takes the oldest deferred send if it may complete, or with `all` in any case.
    pub fn pop_deferred(&mut self, all: bool) -> Option<Id> {
        self.settled = self.settled.checked_sub(1).or(all.then_some(0))?;
        self.deferred.pop_front().map(|(id, _)| id)
    }
}
