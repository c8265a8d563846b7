//! The state of the rendezvous handshakes that are open.

use std::time::Duration;

use taglane_request::{Buffer, Id, Table};
use taglane_transports::Peer;

use super::gap_state::{Gaps, Stock};
use super::pulls::{Pulls, Trial};
use crate::engine::peers::Imported;
use crate::engine::requests::Pinned;

/// A receiver pulls this much at a time, so that a sender that comes back can share the work. The
/// system call's own cost is small beside it.
pub(super) const PULL_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// The sender is still writing the eager pieces of a synchronous message.
    Writing,
    /// The sender waits for a match.
    AwaitingMatch,
    /// The sender is writing the data to the ring.
    Streaming,
    Putting,
    /// The receiver has recalled its buffer, pulled the message and sent its FIN. The put, which
    /// was therefore denied, has yet to be reported.
    PuttingNeedlessly,
    /// The sender has done its part, and waits for the FIN.
    Sent,
    /// The receiver waits for data, or for word of a put.
    Receiving,
    /// The receiver is getting this many bytes: those before `end`, or with gaps the first that it lacks.
    Getting(usize),
}

/// One end of a rendezvous. It has a handle of its own, new at each start of its request, so
/// that a late packet can never be taken for the next run's.
#[derive(Debug)]
pub(super) struct Handshake {
    pub request: Id,
    pub peer: Peer,
    pub step: Step,
    /// The other end's handshake.
    pub remote: u64,
    /// How much the receiver takes.
    pub len: usize,
    /// The bytes in `moved..end` have yet to move.
    pub moved: usize,
    pub end: usize,
    /// The receiver has sent, or queued, its CTS.
    pub has_cts: bool,
    /// `pinned` is a loan of the receiver's buffer, which the sender may still write.
    pub is_lent: bool,
    /// It is that of a send over the eager limit.
    pub is_long_send: bool,
    pub trial: Option<Trial>,
    pub pinned: Option<Pinned>,
    pub imported: Option<Imported>,
    pub gaps: Option<Box<Gaps>>,
}

impl Handshake {
    /// The memory that a peer or a device uses in place of the request's buffer, if there is any.
    pub fn packed(&mut self) -> Option<Buffer> {
        self.gaps.as_mut()?.packed()
    }

    /// Whether the device has a put or get of it, and so may touch its buffer.
    pub fn is_in_device(&self) -> bool {
        matches!(
            self.step,
            Step::Putting | Step::PuttingNeedlessly | Step::Getting(_)
        )
    }
}

/// Its fields are private to `proto`.
#[derive(Default)]
pub struct Handshakes {
    pub(super) table: Table<Handshake>,
    /// Receives that have sent a CTS, and could pull from the sender's buffer if it stalls. An
    /// entry may have ended.
    pub(super) pullable: Vec<Id>,
    /// The sender of the last of those, its ring's position, and since when that has stood still.
    pub(super) watched: Option<((Peer, u32), Duration)>,
    /// The peers whose private memory this rank may not read.
    pub(super) unreadable: Vec<Peer>,
    pub(super) pulls: Pulls,
    pub(super) stock: Stock,
    /// How many are those of long sends.
    pub(super) long_sends: usize,
    /// Other tasks want this rank's core.
    pub(super) is_crowded: bool,
    /// Room for one key.
    pub(super) key: Vec<u8>,
}

impl Handshakes {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// Whether a receive may have to pull its message, and so this rank must not sleep.
    #[inline(always)]
    pub fn may_pull(&self) -> bool {
        !self.pullable.is_empty()
    }

    /// Notes whether other tasks want this rank's core.
    pub fn set_crowded(&mut self, is_crowded: bool) {
        self.is_crowded = is_crowded;
    }

    /// Whether a sender's handshake still waits for a match.
    pub fn is_unmatched(&self, id: Id) -> bool {
        self.table[id].step == Step::AwaitingMatch
    }

    /// The request and the peer of each.
    pub fn iter(&self) -> impl Iterator<Item = (Id, Peer)> {
        self.table.iter().map(|(_, open)| (open.request, open.peer))
    }

    /// The handshake that a peer names, if it is one with that peer.
    pub(super) fn named_by(&mut self, peer: Peer, bits: u64) -> Option<(Id, &mut Handshake)> {
        let id = Id::from_bits(bits)?;
        Some((id, self.table.get_mut(id).filter(|open| open.peer == peer)?))
    }
}
