//! What a rank keeps about a peer that it has connected to or heard from.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ofi_sys::fi_addr_t;

use super::lifeline::Lifeline;
use super::wire::Address;
use crate::{Error, Token};

/// How many operations a peer may have in flight before posts are refused. It bounds the memory
/// that a stalled peer holds, at 1 to 4 MiB of frames.
pub(super) const WINDOW: usize = 64;

/// How far ahead of a missing note another may be. It is several times any provider's queue.
const MAX_EARLY: u32 = 1 << 14;

/// Where notes to a peer go.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub address: fi_addr_t,
    pub cookie: u64,
}

/// How a peer is doing.
#[derive(Default)]
pub(super) enum Health {
    #[default]
    Good,
    /// It is gone, but what it sent before may still arrive.
    Ending(Ending),
    /// It has been reported.
    Gone(Error),
}

pub(super) struct Ending {
    pub error: Error,
    /// When it was found to be gone, or was last heard from since.
    pub since: Instant,
    /// Nothing more of its notes is wanted: it sent its last, or a bad one.
    pub silent: bool,
    /// How long this rank has polled since.
    pub waited: Duration,
}

#[derive(Default)]
pub(super) struct Link {
    /// Known once we connect, or once the peer asks for an answer.
    pub route: Option<Route>,
    pub connected: bool,
    /// The cookie that its keys must carry, once it is connected.
    pub cookie: u64,
    pub lifeline: Option<Lifeline>,
    /// Its address, while there is no descriptor for a lifeline to it.
    pub unwatched: Option<Address>,
    /// Its process has stopped calling the provider for good.
    pub stopped: bool,
    /// The provider has shown that it has no connection to it.
    pub disconnected: bool,
    /// A note of its has arrived.
    pub heard: bool,
    /// On the shm provider, the file that keeps ours in place until the peer has mapped it.
    pub pin: Option<PathBuf>,
    pub health: Health,
    /// The sequence number of the next note out.
    pub sent: u32,
    /// Slots whose notes wait for the provider or for a write, oldest first.
    pub backlog: VecDeque<usize>,
    /// It is in the list of links with a backlog.
    pub listed: bool,
    /// The slot of a doorbell in the backlog, which later rings merge with.
    pub doorbell: Option<usize>,
    /// How many slots send to it.
    pub slots: usize,
    /// How many writes were numbered, and which of them are not delivered yet, lowest first.
    pub writes: u64,
    pub undelivered: VecDeque<u64>,
    /// The provider has taken something for it, so a connection exists.
    pub used: bool,
    /// Something was sent since the last flush.
    pub dirty: bool,
    /// Flushes that await an answer, oldest first. The one made on closing has no token.
    pub flushes: VecDeque<Option<Token>>,
    /// Operations that failed, to be reported with its end.
    pub failed: Vec<Token>,
    pub arrivals: Arrivals,
}

impl Link {
    pub fn is_good(&self) -> bool {
        matches!(self.health, Health::Good)
    }

    /// Drops the pin once the provider has taken a post, which shows that the peer has answered.
    pub fn unpin(&mut self) {
        if let Some(pin) = self.pin.take_if(|_| self.used) {
            let _ = std::fs::remove_file(pin);
        }
    }
}

/// Puts a peer's notes back in the order sent. Providers need not complete receives in order.
#[derive(Default)]
pub(super) struct Arrivals {
    next: u32,
    early: BTreeMap<u32, Vec<u8>>,
}

impl Arrivals {
    /// Whether this note is the next. If it is early, a copy is kept for [`Self::pop`].
    pub fn admit(&mut self, sequence: u32, body: &[u8]) -> Result<bool, Error> {
        let ahead = sequence.wrapping_sub(self.next);
        if ahead == 0 {
            self.next = self.next.wrapping_add(1);
        } else if ahead > MAX_EARLY || self.early.insert(sequence, body.to_vec()).is_some() {
            let next = self.next;
            return Err(Error::Invalid(format!(
                "note {sequence} came when {next} was due"
            )));
        }
        Ok(ahead == 0)
    }

    /// An early note whose turn has come.
    pub fn pop(&mut self) -> Option<Vec<u8>> {
        let body = self.early.remove(&self.next)?;
        self.next = self.next.wrapping_add(1);
        Some(body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shuffled_notes_come_out_in_order_across_the_wrap() {
        let first = u32::MAX - 100;
        let mut arrivals = Arrivals {
            next: first,
            ..Arrivals::default()
        };
        let mut order: Vec<u8> = (0..=255).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut order);
        let mut seen = Vec::new();
        for number in order {
            let sequence = first.wrapping_add(number.into());
            if arrivals.admit(sequence, &[number]).unwrap() {
                seen.push(number);
                seen.extend(std::iter::from_fn(|| arrivals.pop()).flatten());
            }
        }
        assert!(seen.into_iter().eq(0..=255));
    }

    #[test]
    fn repeated_and_distant_notes_are_refused() {
        let mut arrivals = Arrivals::default();
        assert_eq!(arrivals.admit(0, &[]), Ok(true));
        assert_eq!(arrivals.admit(2, &[]), Ok(false));
        for sequence in [0, 2, MAX_EARLY + 2] {
            assert!(arrivals.admit(sequence, &[]).is_err());
        }
    }
}
