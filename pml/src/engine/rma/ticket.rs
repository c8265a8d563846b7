//! The protocol of a window's locks, as lists of atomics that any route can carry.
//!
//! It is a ticket lock for readers and writers, so ranks are served in the order in which they ask
//! and nobody starves. Each member has these words:
//!
//! ```text
//! | tickets drawn | tickets returned | padding to 64 bytes | a claim word for each member |
//! ```
//!
//! Both counters have the writers in their low half and the readers in their high half. When the
//! writers overflow, they carry into the readers of both counters alike.
//!
//! A rank's claim word is set from before it draws until after it has returned its ticket. So a
//! waiter can tell whether a rank that has gone will hold it up for ever.

use super::update::{Number, Operator, Update};

const DRAWN: usize = 0;
const RETURNED: usize = 8;
const CLAIMS: usize = 64;

/// Whom a lock keeps out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockMode {
    /// Only the ranks that ask for it exclusively.
    Shared,
    /// Every other rank.
    Exclusive,
}

/// One atomic on the word that lies so many bytes into a lock.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub offset: usize,
    pub update: Update,
    pub operand: u64,
}

#[inline(always)]
const fn step(offset: usize, operator: Operator, operand: u64) -> Step {
    let update = Update {
        number: Number::U64,
        operator,
        expected: 0,
    };
    Step {
        offset,
        update,
        operand,
    }
}

/// The size in bytes of a lock among so many members.
pub const fn lock_bytes(members: u32) -> usize {
    CLAIMS + 8 * members as usize
}

/// Reads how many tickets have been returned.
pub const READ_RETURNED: Step = step(RETURNED, Operator::Read, 0);

/// Reads a member's claim word, which is zero unless it holds the lock or waits for it.
pub const fn read_claim(member: u32) -> Step {
    step(lock_bytes(member), Operator::Read, 0)
}

impl LockMode {
    #[inline(always)]
    fn unit(self) -> u64 {
        match self {
            Self::Shared => 1 << 32,
            Self::Exclusive => 1,
        }
    }

    /// How a member asks for the lock, in order. The second step gives its ticket, and the third
    /// the tickets returned.
    #[inline(always)]
    pub(crate) fn request(self, member: u32) -> [Step; 3] {
        let claim = step(lock_bytes(member), Operator::Swap, 1);
        let draw = step(DRAWN, Operator::Add, self.unit());
        [claim, draw, READ_RETURNED]
    }

    /// How it releases the lock, in order. The first step publishes what it did meanwhile to whoever
    /// reads the tickets returned.
    #[inline(always)]
    pub(crate) fn release(self, member: u32) -> [Step; 2] {
        let give_back = step(RETURNED, Operator::Add, self.unit());
        [give_back, step(lock_bytes(member), Operator::Swap, 0)]
    }

    /// Whether a ticket has the lock. A reader need not wait for the readers before it.
    #[inline(always)]
    pub(crate) fn admits(self, ticket: u64, returned: u64) -> bool {
        match self {
            Self::Shared => ticket as u32 == returned as u32,
            Self::Exclusive => ticket == returned,
        }
    }
}

/// How many writers come before a ticket.
pub fn writers_ahead(ticket: u64, returned: u64) -> u32 {
    (ticket as u32).wrapping_sub(returned as u32)
}
