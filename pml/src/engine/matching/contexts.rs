//! Contexts: who is in each, and which of its successive users a message belongs to.
//!
//! A message may still be on its way when its communicator is freed and the context is reused.
//! So each pair of ranks counts the communicators that both have freed in a context, which needs
//! no agreement, and stamps its messages with that epoch. One from an older epoch is dropped.

use std::sync::Arc;

use taglane_request::NULL_RANK;
use taglane_tag::{Context, Envelope, PackedTag, Pattern, Rank, Tag};
use taglane_transports::Peer;

use crate::engine::requests::ANY_PEER;
use crate::error::{Error, Result};

/// How a peer breaks the protocol whose message has a source that stands for another peer.
pub const FORGERY: &str = "it signed a message as another rank";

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

    /// The member that has a job rank.
    pub fn rank_of(&self, peer: u32) -> Option<u32> {
        match self {
            Self::First(_) => self.get(peer),
            Self::Listed(ranks) => (0..).zip(&**ranks).find(|it| *it.1 == peer).map(|it| it.0),
        }
    }

    /// Every member's job rank.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        (0..self.size()).filter_map(|rank| self.get(rank))
    }
}

struct Entry {
    /// Empty while the context is closed.
    members: Members,
    /// The source that this rank signs its messages with.
    rank: Rank,
    /// By job rank. Those past its end are zero.
    epochs: Vec<u16>,
    /// A receive or probe from any source has had to wait here.
    has_wildcards: bool,
    /// Such a wait goes on when the other members are gone, since this rank may send to itself.
    is_kept_open: bool,
}

impl Entry {
    const CLOSED: Self = Self {
        members: Members::First(0),
        rank: Rank::MAX,
        epochs: Vec::new(),
        has_wildcards: false,
        is_kept_open: false,
    };

    #[inline(always)]
    fn epoch(&self, peer: Peer) -> u16 {
        self.epochs.get(peer as usize).copied().unwrap_or(0)
    }

    #[inline(always)]
    fn has_outlived(&self, peer: Peer, epoch: u16) -> bool {
        (epoch.wrapping_sub(self.epoch(peer)) as i16) < 0
    }

    #[inline(always)]
    fn is_source(&self, peer: Peer, tag: PackedTag) -> bool {
        self.members.get(tag.source().get()) == Some(peer)
    }
}

#[derive(Default)]
pub struct Contexts(Vec<Entry>);

impl Contexts {
    #[inline(always)]
    fn get(&self, context: Context) -> Option<&Entry> {
        self.0.get(context.get() as usize)
    }

    pub fn open(&mut self, context: Context, rank: u32, members: Members) -> Result<()> {
        let index = context.get() as usize;
        if self.members(context).size() != 0 {
            return Err(Error::Invalid(format!("context {index} is in use")));
        }
        (self.0).resize_with(self.0.len().max(index + 1), || Entry::CLOSED);
        (self.0[index].rank, self.0[index].members) = (Rank::new(rank)?, members);
        Ok(())
    }

    /// Frees a context, and begins its next epoch with each member.
    pub fn close(&mut self, context: Context) {
        let Some(entry) = self.0.get_mut(context.get() as usize) else {
            return;
        };
        let members = std::mem::replace(&mut entry.members, Members::First(0));
        (entry.has_wildcards, entry.is_kept_open) = (false, false);
        let needed = members.iter().max().map_or(0, |peer| peer as usize + 1);
        entry.epochs.resize(entry.epochs.len().max(needed), 0);
        for peer in members.iter() {
            entry.epochs[peer as usize] = entry.epochs[peer as usize].wrapping_add(1);
        }
    }

    /// Starts a guest's number again at the first epoch, as the guest does with this rank's.
    pub fn forget(&mut self, peer: Peer) {
        let epochs = (self.0.iter_mut()).filter_map(|entry| entry.epochs.get_mut(peer as usize));
        epochs.for_each(|epoch| *epoch = 0);
    }

    /// The members of a context. One that is not open has none.
    #[inline(always)]
    pub fn members(&self, context: Context) -> &Members {
        const NOBODY: &Members = &Members::First(0);
        self.get(context).map_or(NOBODY, |entry| &entry.members)
    }

    /// The source that this rank signs its messages with, if the context is open.
    pub fn rank(&self, context: Context) -> Option<u32> {
        let open = self.get(context).filter(|entry| entry.members.size() != 0);
        open.map(|entry| entry.rank.get())
    }

    #[inline(always)]
    pub fn epoch(&self, context: Context, peer: Peer) -> u16 {
        self.get(context).map_or(0, |entry| entry.epoch(peer))
    }

    /// The peer that `rank` stands for, and the envelope of a message to it.
    #[inline(always)]
    pub fn address(&self, context: Context, rank: u32, tag: Tag) -> Option<(Peer, Envelope)> {
        let entry = self.get(context)?;
        let peer = entry.members.get(rank)?;
        let (tag, epoch) = (PackedTag::new(tag, entry.rank, context), entry.epoch(peer));
        Some((peer, Envelope { tag, epoch }))
    }

    /// The peer and pattern of a receive from one member.
    #[inline(always)]
    pub fn select_one(
        &self,
        context: Context,
        from: u32,
        tag: Option<Tag>,
    ) -> Option<(Peer, Pattern)> {
        let peer = self.get(context)?.members.get(from)?;
        Some((
            peer,
            Pattern::new(tag, Some(Rank::new(from).ok()?), context),
        ))
    }

    /// The peer and pattern of any receive, or `None` for one from the null rank.
    #[inline(always)]
    pub fn select(
        &self,
        context: Context,
        from: Option<u32>,
        tag: Option<Tag>,
    ) -> Result<Option<(Peer, Pattern)>> {
        match from.map(|from| (from, self.select_one(context, from, tag))) {
            None if self.members(context).size() == 0 => Err(Error::Stale),
            None => Ok(Some((ANY_PEER, Pattern::new(tag, None, context)))),
            Some((from, None)) => self.expect_null(context, from).map(|()| None),
            Some((_, selected)) => Ok(selected),
        }
    }

    /// Accepts a rank that stands for no peer only if it is the null rank of an open context.
    #[cold]
    pub fn expect_null(&self, context: Context, rank: u32) -> Result<()> {
        match self.members(context).size() {
            0 => Err(Error::Stale),
            _ if rank == NULL_RANK => Ok(()),
            size => Err(Error::NoSuchRank { rank, size }),
        }
    }

    /// Whether a message may match: its communicator is open, and has `peer` at its source.
    #[inline(always)]
    pub fn is_current(&self, peer: Peer, Envelope { tag, epoch }: Envelope) -> bool {
        matches!(self.get(tag.context()), Some(entry)
            if !entry.has_outlived(peer, epoch) && entry.is_source(peer, tag))
    }

    /// Whether this rank has freed the communicator that a peer names by its context and epoch.
    #[inline(always)]
    pub fn has_freed(&self, context: Context, peer: Peer, epoch: u16) -> bool {
        (self.get(context)).is_some_and(|entry| entry.has_outlived(peer, epoch))
    }

    /// Whether the source of a message is not `peer`. That shows only once its context is open.
    #[inline(always)]
    pub fn is_forged(&self, peer: Peer, tag: PackedTag) -> bool {
        let entry = self.get(tag.context());
        entry.is_some_and(|entry| entry.members.size() != 0 && !entry.is_source(peer, tag))
    }

    #[inline]
    pub fn note_wildcard(&mut self, context: Context) {
        self.0[context.get() as usize].has_wildcards = true;
    }

    /// Has waits for any source in an open context outlast its other members.
    pub fn keep_open(&mut self, context: Context) {
        self.0[context.get() as usize].is_kept_open = true;
    }

    pub fn is_kept_open(&self, context: Context) -> bool {
        self.get(context).is_some_and(|entry| entry.is_kept_open)
    }

    /// The contexts from number `first` on in which a wait for any source may be pending, and this
    /// rank's place in each.
    pub fn with_wildcards(&self, first: usize) -> impl Iterator<Item = (Context, u32)> {
        let all = self.0.iter().enumerate().skip(first);
        let marked = all.filter(|(_, entry)| entry.has_wildcards);
        marked.map(|(index, entry)| (Context::new(index as u16), entry.rank.get()))
    }
}
