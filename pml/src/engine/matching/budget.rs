//! The copied bytes of unexpected messages, and the budget that bounds their memory.

use std::collections::BTreeSet;

use taglane_request::{Bytes, Space};
use taglane_transports::Peer;

use crate::engine::pool::{LARGEST_BLOCK, Pool};
use crate::error::{Error, Result};

/// Payloads shorter than this lie in the queue's own entry.
pub const INLINE: usize = 16;

/// What the budget is charged for an entry in the queue and its index.
const ENTRY_COST: usize = 128;

/// A copy of some bytes, charged to the budget until it is given to [`Budget::release`].
#[derive(Debug)]
pub enum Payload {
    Inline(u8, [u8; INLINE - 1]),
    Block(Vec<u8>),
}

impl Payload {
    #[inline]
    pub fn bytes(&self) -> Bytes<'_> {
        match self {
            Self::Inline(len, bytes) => bytes[..*len as usize].into(),
            Self::Block(block) => block[..].into(),
        }
    }

    #[inline(always)]
    fn append(&mut self, from: Bytes<'_>) {
        match self {
            Self::Inline(len, bytes) => {
                Space::from(&mut bytes[*len as usize..]).put(from);
                *len += from.len() as u8;
            }
            Self::Block(block) => from.append_to(block),
        }
    }

    #[inline]
    fn cost(&self) -> usize {
        match self {
            Self::Inline(..) => ENTRY_COST,
            Self::Block(block) => ENTRY_COST + block.capacity(),
        }
    }
}

#[derive(Debug, Default)]
pub struct Budget {
    /// The setting, and what it has [grown](Self::grow) to until the messages are received.
    limit: usize,
    allowance: usize,
    used: usize,
    peak: usize,
    /// It starts past the allowance and ends at three quarters of it, so that senders do not switch
    /// protocol at every message.
    is_over: bool,
    /// What is charged to each peer, by rank.
    shares: Vec<usize>,
    /// The peers that have been told to hold their messages back.
    throttled: BTreeSet<Peer>,
    /// Those that must be told to go on.
    relieved: Vec<Peer>,
    pool: Pool,
}

// Who may send.
impl Budget {
    pub fn new(limit: usize, ranks: u32) -> Self {
        Self {
            limit,
            allowance: limit,
            shares: vec![0; ranks as usize],
            ..Self::default()
        }
    }

    /// Makes room for a guest's share.
    pub fn admit(&mut self, peer: Peer) {
        (self.shares).resize(self.shares.len().max(peer as usize + 1), 0);
    }

    /// Stops minding a guest that has left.
    pub fn forget(&mut self, peer: Peer) {
        self.throttled.remove(&peer);
        self.relieved.retain(|&other| other != peer);
    }

    /// The bytes charged now, and the most that ever were.
    pub fn usage(&self) -> (usize, usize) {
        (self.used, self.peak)
    }

    /// What is charged to a peer. It is zero only if none of its messages is here.
    #[inline(always)]
    pub fn share(&self, peer: Peer) -> usize {
        self.shares
            .get(peer as usize)
            .copied()
            .unwrap_or(usize::MAX)
    }

    #[inline(always)]
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    /// Whether a peer's long message may be fetched ahead of an older one. Past the allowance it may
    /// only if little is charged to that peer, so that others' messages do not shut it out.
    pub fn may_fetch_from(&self, peer: Peer) -> bool {
        !self.is_over || self.share(peer) <= (self.allowance / 4).max(LARGEST_BLOCK)
    }

    /// Whether a peer must hold its messages back. Past the allowance there is a quarter more, and
    /// a peer is throttled once it has half of what is left of that. So a flood stops its own
    /// sender first. Its headers may still use the quarter up, so a peer may always have a part of
    /// it that shrinks with the number of floods. All such parts add up to less than another quarter.
    #[inline]
    pub fn throttles(&mut self, peer: Peer) -> bool {
        self.is_over && {
            let (quarter, floods) = (self.allowance / 4, self.throttled.len() + 1);
            let left = self
                .allowance
                .saturating_add(quarter)
                .saturating_sub(self.used);
            if self.share(peer) > left.max(quarter / floods.pow(2)) / 2 {
                self.throttled.insert(peer);
            }
            self.throttled.contains(&peer)
        }
    }

    pub fn throttled(&self) -> &BTreeSet<Peer> {
        &self.throttled
    }

    /// A peer that was throttled, and no longer is.
    pub fn next_relieved(&mut self) -> Option<Peer> {
        self.relieved.pop()
    }

    /// The allowance that [`grow`](Self::grow) would give: half as much again as is used.
    pub fn next_allowance(&self) -> usize {
        self.used
            .saturating_add(self.used / 2)
            .max(self.allowance)
            .max(LARGEST_BLOCK)
    }

    /// Allows more until the messages that are here have been received.
    pub fn grow(&mut self) {
        self.allowance = self.next_allowance();
        self.relieve_all();
    }

    fn relieve_all(&mut self) {
        self.is_over = false;
        self.relieved.extend(std::mem::take(&mut self.throttled));
    }

    /// Says whether anyone has been relieved.
    #[cold]
    fn review(&mut self, peer: Peer) -> bool {
        if self.used <= self.allowance / 4 * 3 {
            self.relieve_all();
            return true;
        }
        let is_relieved = self.share(peer) == 0 && self.throttled.remove(&peer);
        self.relieved.extend(is_relieved.then_some(peer));
        is_relieved
    }

    /// Goes back to the setting, if what made it grow has been received.
    pub fn shrink_if_drained(&mut self) {
        if self.used <= self.limit / 4 * 3 {
            self.allowance = self.limit;
        }
    }
}

// Charging.
impl Budget {
    #[inline(always)]
    pub fn copy(&mut self, peer: Peer, bytes: Bytes<'_>) -> Result<Payload> {
        let mut payload = self.reserve(peer, bytes.len())?;
        payload.append(bytes);
        Ok(payload)
    }

    /// Room for the first pieces of a message. `len` is only what its sender claims.
    pub fn begin(&mut self, peer: Peer, len: usize) -> Result<Payload> {
        self.reserve(peer, len.min(LARGEST_BLOCK))
    }

    /// Adds a piece to a message that was begun with `len`, which the pieces must not pass.
    pub fn extend(
        &mut self,
        peer: Peer,
        payload: &mut Payload,
        piece: Bytes<'_>,
        len: usize,
    ) -> Result<()> {
        if let Payload::Block(block) = payload
            && piece.len() > block.capacity() - block.len()
        {
            let before = block.capacity();
            let room = before.max(piece.len()).min(len - block.len());
            block.try_reserve_exact(room).map_err(Error::no_memory)?;
            self.charge(peer, block.capacity() - before);
        }
        payload.append(piece);
        Ok(())
    }

    /// Says whether senders or held messages may have been waiting for this.
    #[inline(always)]
    #[must_use]
    pub fn release(&mut self, peer: Peer, payload: Payload) -> bool {
        let cost = payload.cost();
        if let Payload::Block(block) = payload {
            self.pool.recycle(block);
        }
        self.refund(peer, cost)
    }

    /// Charges for a message of `len` bytes that a request of the engine's own holds.
    pub fn charge_fetched(&mut self, peer: Peer, len: usize) {
        self.charge(peer, ENTRY_COST + len);
    }

    /// As [`release`](Self::release), for such a message.
    #[must_use]
    pub fn release_fetched(&mut self, peer: Peer, len: usize) -> bool {
        self.refund(peer, ENTRY_COST + len)
    }

    #[inline(always)]
    fn reserve(&mut self, peer: Peer, len: usize) -> Result<Payload> {
        let payload = match len {
            ..INLINE => Payload::Inline(0, Default::default()),
            _ => Payload::Block(self.pool.take(len)?),
        };
        self.charge(peer, payload.cost());
        Ok(payload)
    }

    #[inline]
    fn charge(&mut self, peer: Peer, bytes: usize) {
        self.used += bytes;
        self.shares[peer as usize] += bytes;
        self.peak = self.peak.max(self.used);
        self.is_over |= self.used > self.allowance;
    }

    #[inline(always)]
    fn refund(&mut self, peer: Peer, bytes: usize) -> bool {
        self.used -= bytes;
        self.shares[peer as usize] -= bytes;
        self.is_over && self.review(peer)
    }
}
