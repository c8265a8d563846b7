//! Contexts: who is in each, and which of its successive users a message belongs to.
//!
//! A message may still be on its way when its communicator is freed and the context is reused.
//! So each pair of ranks counts the communicators that both have freed in a context, which needs
//! no agreement, and stamps its messages with that epoch. One from an older epoch is dropped.

use std::sync::Arc;

use taglane_request::NULL_RANK;
use taglane_tag::{Context, PackedTag, Rank, Tag};
use taglane_transports::Peer;

use super::Engine;
use super::wire::{Envelope, Verdict, Violation};
use crate::{Error, Result};

/// The job ranks that a context's own ranks stand for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Members {
    /// The first so many ranks of the job, in order.
    First(u32),
    /// These ranks of the job.
    Listed(Arc<[u32]>),
}

impl Members {
    /// The given job ranks, with no list kept if they are the first ones in order.
    pub fn new(ranks: &[u32]) -> Self {
        match ranks.iter().copied().eq(0..ranks.len() as u32) {
            true => Self::First(ranks.len() as u32),
            false => Self::Listed(ranks.into()),
        }
    }

    /// How many there are.
    #[inline]
    pub fn size(&self) -> u32 {
        match self {
            Self::First(size) => *size,
            Self::Listed(ranks) => ranks.len() as u32,
        }
    }

    /// The job rank of a member.
    #[inline(always)]
    pub fn get(&self, rank: u32) -> Option<u32> {
        match self {
            Self::First(size) => (rank < *size).then_some(rank),
            Self::Listed(ranks) => ranks.get(rank as usize).copied(),
        }
    }

    /// Every member's job rank.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        (0..self.size()).filter_map(|rank| self.get(rank))
    }
}

pub(super) struct ContextState {
    /// Empty while the context is closed.
    members: Members,
    rank: Rank,
    /// By job rank. Those past its end are zero.
    epochs: Vec<u16>,
    /// A member that is gone, once all but this rank are.
    pub deserted_by: Option<Peer>,
    /// Set once a receive or probe from any source has had to wait: whether this rank is known to
    /// be connected to another member that is not gone.
    connected: Option<bool>,
}

impl ContextState {
    const CLOSED: Self = Self {
        members: Members::First(0),
        rank: Rank::MAX,
        epochs: Vec::new(),
        deserted_by: None,
        connected: None,
    };

    #[inline]
    pub fn note_wildcard(&mut self) {
        self.connected.get_or_insert(false);
    }

    #[inline(always)]
    pub fn peer(&self, rank: u32) -> Option<Peer> {
        self.members.get(rank)
    }

    #[inline(always)]
    pub fn epoch(&self, peer: Peer) -> u16 {
        self.epochs.get(peer as usize).copied().unwrap_or(0)
    }

    #[inline(always)]
    fn has_outlived(&self, peer: Peer, epoch: u16) -> bool {
        (epoch.wrapping_sub(self.epoch(peer)) as i16) < 0
    }

    #[inline(always)]
    fn is_source(&self, peer: Peer, tag: PackedTag) -> bool {
        self.peer(tag.source().get()) == Some(peer)
    }

    pub fn is_open(&self) -> bool {
        self.members.size() != 0
    }
}

/// Whether a message may match: its communicator is open, and has `peer` at its source.
#[inline(always)]
pub(super) fn is_current(contexts: &[ContextState], peer: Peer, envelope: Envelope) -> bool {
    let state = contexts.get(envelope.tag.context().get() as usize);
    state.is_some_and(|state| {
        !state.has_outlived(peer, envelope.epoch) && state.is_source(peer, envelope.tag)
    })
}

pub(super) const FORGERY: Violation = Violation("it signed a message as another rank");

impl Engine {
    /// Lets `context` be used to talk to `members`. This rank signs its messages with `rank`,
    /// which in an intercommunicator counts in another group. Messages may arrive before this.
    pub fn open_context(&mut self, context: Context, rank: u32, members: Members) -> Result<()> {
        let (index, size) = (context.get() as usize, self.size());
        if self.closing {
            return Err(Error::Closed);
        }
        if let Some(rank) = members.iter().find(|&peer| peer >= size) {
            return Err(Error::NoSuchRank { rank, size });
        }
        if index >= self.contexts.len() {
            self.contexts
                .resize_with(index + 1, || ContextState::CLOSED);
        }
        let state = &mut self.contexts[index];
        if state.is_open() {
            return Err(Error::Invalid(format!("context {index} is in use")));
        }
        state.rank = Rank::new(rank)?;
        state.members = members;
        self.update_deserted(index);
        let state = &self.contexts[index];
        let forged = (self.unexpected).drain_where(|tag, arrival| {
            tag.context() == context && !state.is_source(arrival.peer, tag)
        });
        for (_, arrival) in forged {
            self.abandon(arrival.peer, FORGERY.0);
            self.store.release(arrival.kept);
        }
        Ok(())
    }

    /// Frees a context, and drops its unreceived messages, also those still on their way. Sends
    /// carry on, and receives that are still posted are cancelled.
    pub fn close_context(&mut self, context: Context) {
        let forked = self.is_forked();
        let (Some(state), false) = (self.contexts.get_mut(context.get() as usize), forked) else {
            return;
        };
        let members = std::mem::replace(&mut state.members, Members::First(0));
        (state.deserted_by, state.connected) = (None, None);
        let needed = members.iter().max().map_or(0, |peer| peer as usize + 1);
        state.epochs.resize(state.epochs.len().max(needed), 0);
        for peer in members.iter() {
            state.epochs[peer as usize] = state.epochs[peer as usize].wrapping_add(1);
        }
        self.free_collectives(context, &members);
        self.refuse_offers(context, &members);
        for id in self
            .posted
            .drain_where(|pattern, _| pattern.context() == context)
        {
            if self.is_active(id) {
                self.complete_cancelled(id);
            }
        }
        self.discard_messages(|tag| tag.context() == context, Verdict::Delivered);
    }

    /// The epoch of this rank's messages to a peer in a context.
    pub(super) fn epoch(&self, context: Context, peer: Peer) -> u16 {
        let state = self.contexts.get(context.get() as usize);
        state.map_or(0, |state| state.epoch(peer))
    }

    /// Whether this rank has freed the communicator that a peer names by its context and epoch.
    pub(super) fn has_freed(&self, context: Context, peer: Peer, epoch: u16) -> bool {
        let state = self.contexts.get(context.get() as usize);
        state.is_some_and(|state| state.has_outlived(peer, epoch))
    }

    /// The members of an open context.
    #[inline(always)]
    pub(super) fn members(&self, context: Context) -> &Members {
        const NOBODY: &Members = &Members::First(0);
        let state = self.contexts.get(context.get() as usize);
        state.map_or(NOBODY, |state| &state.members)
    }

    /// The peer that `rank` stands for, and the envelope of a message to it.
    #[inline(always)]
    pub(super) fn address_to(
        &self,
        context: Context,
        rank: u32,
        tag: Tag,
    ) -> Option<(Peer, Envelope)> {
        let state = self.contexts.get(context.get() as usize)?;
        let peer = state.members.get(rank)?;
        let tag = PackedTag::new(tag, state.rank, context);
        let epoch = state.epoch(peer);
        Some((peer, Envelope { tag, epoch }))
    }

    /// Accepts a rank that stands for no peer only if it is the null rank of an open context.
    #[cold]
    pub(crate) fn expect_null(&self, context: Context, rank: u32) -> Result<()> {
        match self.members(context).size() {
            0 => Err(Error::Stale),
            _ if rank == NULL_RANK => Ok(()),
            size => Err(Error::NoSuchRank { rank, size }),
        }
    }

    /// Whether a message that no receive has taken is to be kept, which it is unless its
    /// communicator has been freed. One for a context that is not open is checked when it opens.
    #[inline(always)]
    pub(super) fn is_wanted(&self, peer: Peer, envelope: Envelope) -> Result<bool, Violation> {
        match self.contexts.get(envelope.tag.context().get() as usize) {
            Some(state) if state.has_outlived(peer, envelope.epoch) => Ok(false),
            Some(state) if state.is_open() && !state.is_source(peer, envelope.tag) => Err(FORGERY),
            _ => Ok(true),
        }
    }

    pub(super) fn update_deserted(&mut self, index: usize) {
        let state = &mut self.contexts[index];
        let others = || state.members.iter().filter(|&peer| peer != self.rank);
        let deserted = others().all(|peer| self.gone.contains_key(&peer));
        let by = others().next().filter(|_| deserted);
        state.deserted_by = by;
        state.connected = state.connected.map(|_| false);
    }

    /// A wait for any source ends when all other members are gone, but a network reports the death
    /// only of a connected peer. One live connection for each such context is enough. While those
    /// that are tried turn out to be dead, twice as many are tried each time.
    pub(super) fn connect_for_wildcards(&mut self) {
        for index in 0..self.contexts.len() {
            if self.contexts[index].connected != Some(false) {
                continue;
            }
            let (members, rank) = (
                self.contexts[index].members.clone(),
                self.contexts[index].rank,
            );
            let size = members.size();
            // Each rank starts after itself, so that not all connect to the same one.
            let others = (1..=size).filter_map(|step| members.get((rank.get() + step) % size));
            let (gone, left): (Vec<Peer>, Vec<Peer>) = others
                .filter(|&peer| peer != self.rank)
                .partition(|peer| self.gone.contains_key(peer));
            let connected = left.iter().any(|&peer| self.links[peer as usize].is_some());
            let made = left
                .iter()
                .filter(|&&peer| !connected && self.connect(peer).is_ok());
            let made = made.take(gone.len().max(1)).count();
            if connected || made != 0 || left.is_empty() {
                self.contexts[index].connected = Some(true);
            }
        }
    }
}
