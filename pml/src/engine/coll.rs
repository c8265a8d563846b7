//! What lets every member of a communicator return from a collective call that cannot complete.
//!
//! A rank is *absent* from a communicator once it will send nothing more for its collective
//! calls: it has freed the communicator, one of its calls has failed, or it is between calls and
//! knows that a member is gone. Its `ABSENT` packet follows its last message, so it ends only the
//! waits that nothing else would. A wait learns that it is hopeless in one of three ways:
//!
//! - A rank whose call fails tells the ranks that wait for it in any round, and so do they.
//! - A wait that lasts sends a `QUERY`, which is answered whenever its target becomes absent.
//! - A member has died or failed, and the awaited rank stays silent, as one that makes no calls does.

use std::collections::HashMap;

use taglane_request::{Bytes, Id};
use taglane_tag::{Context, Pattern, Tag};
use taglane_transports::Peer;

use super::matching::Members;
use super::peers::channel::wire::{Violation, take_words};
use super::peers::{Faults, TICK};
use super::proto::{Parts, receive};
use super::requests::ANY_PEER;
use super::rma::{ABSENT, QUERY, Rma, RmaState};
use crate::error::{Departure, Error, Result};

/// A wait sends its query after this many ticks, so that a call in good health never does.
const TICKS_TO_QUERY: u32 = 2;

/// A wait fails this many ticks after it has learnt of a death. The member may have died after it
/// finished the call, and then the others get this long to finish it too.
const TICKS_AFTER_DEATH: u32 = 10;

/// The most bytes of an error's text that travel with it. Every ring has room for them.
const LONGEST_CAUSE: usize = 400;

/// The kinds of error in an `ABSENT` packet from this on are a rank's departures.
const GONE: u64 = 4;

/// The lowest tags are the library's own. Collective calls use the very lowest.
pub const LIBRARY_TAGS: i32 = 1024;

pub fn is_library_tag(tag: i32) -> bool {
    tag < Tag::MIN_RUNTIME.get() + LIBRARY_TAGS
}

/// A collective call. Each of its messages starts with its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Barrier,
    Duplicate,
    Split,
    OpenWindow,
    Fence,
    CloseWindow,
}

impl Call {
    /// The user's word for the call that has a number.
    pub fn name(number: u64) -> &'static str {
        const NAMES: [&str; 6] = [
            "a barrier",
            "a duplicate",
            "a split",
            "a window's opening",
            "a fence",
            "a window's close",
        ];
        let name = NAMES.get(number as usize).copied();
        name.unwrap_or("a collective call")
    }

    /// How far apart the ranks are that meet in each round of a call among `size` ranks.
    pub fn distances(size: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(1), |distance| Some(2 * distance)).take_while(move |&d| d < size)
    }
}

/// This rank's part in the collective calls of one communicator.
#[derive(Default)]
struct Group {
    in_call: bool,
    /// Why no further call can complete.
    failure: Option<Error>,
    /// The ranks that would wait for this one have been told of the failure.
    announced: bool,
    /// How many peers were gone when none of them was found to be a member.
    gone_checked: usize,
    /// Which of this rank's windows the communicator belongs to, counting from one.
    window: Option<u32>,
}

/// Why a peer is absent.
struct Absence {
    error: Error,
    /// It has closed the context's window, so no notification will come from it either.
    closed_window: bool,
}

/// The state of an engine's collective calls.
#[derive(Default)]
pub struct Collectives {
    /// By context.
    groups: Vec<Group>,
    absent: HashMap<(Context, Peer), Absence>,
    /// The queries that have had no answer, each with its epoch.
    queries: HashMap<(Context, Peer), u16>,
    windows_opened: u32,
    ticks: u32,
    /// It changes whenever a wait has reason to look again.
    version: u32,
}

impl Collectives {
    #[inline(always)]
    pub fn over<'a>(&'a mut self, parts: &'a mut Parts, rma: &'a mut RmaState) -> Coll<'a> {
        Coll {
            state: self,
            parts,
            rma,
        }
    }

    #[inline]
    fn group(&mut self, context: Context) -> &mut Group {
        let index = usize::from(context.get());
        if index >= self.groups.len() {
            self.groups.resize_with(index + 1, Group::default);
        }
        &mut self.groups[index]
    }

    /// The number of the window that a context belongs to.
    pub fn window(&self, context: Context) -> Option<u32> {
        self.groups.get(usize::from(context.get()))?.window
    }
}

/// One wait inside a collective call.
pub struct CollectiveWait {
    context: Context,
    rank: u32,
    /// The rank that it waits for. A halo plan names none, and watches its neighbours by itself.
    awaited: Option<Peer>,
    /// The ranks whose deaths do not concern it.
    ignored: Vec<Peer>,
    version: Option<u32>,
    /// The ticks at which it began, and at which it learnt of a death.
    began: Option<u32>,
    death_seen: Option<u32>,
    has_queried: bool,
    /// How many members it has connected to only to learn whether they live.
    probed: u32,
}

impl CollectiveWait {
    /// A wait of `rank` of a context for a peer.
    #[inline]
    pub fn new(context: Context, rank: u32, awaited: Option<Peer>, ignored: Vec<Peer>) -> Self {
        Self {
            context,
            rank,
            awaited,
            ignored,
            version: None,
            began: None,
            death_seen: None,
            has_queried: false,
            probed: 0,
        }
    }
}

/// The protocol, over its own state and the parts below it.
pub struct Coll<'a> {
    state: &'a mut Collectives,
    parts: &'a mut Parts,
    rma: &'a mut RmaState,
}

impl Coll<'_> {
    fn faults(&self) -> &Faults {
        self.parts.peers.faults()
    }

    fn members(&self, context: Context) -> &Members {
        self.parts.matcher.contexts().members(context)
    }

    fn epoch(&self, context: Context, peer: Peer) -> u16 {
        self.parts.matcher.contexts().epoch(context, peer)
    }

    fn has_freed(&self, context: Context, peer: Peer, epoch: u16) -> bool {
        (self.parts.matcher.contexts()).has_freed(context, peer, epoch)
    }

    fn rma(&mut self) -> Rma<'_> {
        self.rma.over(self.parts)
    }

    fn own_absence(&self) -> Error {
        let rank = self.parts.peers.rank();
        Error::PeerClosed { rank }
    }

    /// Enters a collective call, or says why it cannot complete. Call
    /// [`end`](Self::end) in either case.
    #[inline]
    pub fn begin(&mut self, context: Context) -> Result<()> {
        self.parts.requests.check_open()?;
        let gone = self.faults().count();
        let group = self.state.group(context);
        group.in_call = true;
        match group.failure.is_some() || group.gone_checked != gone {
            true => self.failure(context).map_or(Ok(()), Err),
            false => Ok(()),
        }
    }

    /// Leaves a collective call. With an error, `rank` becomes absent from the context for good.
    #[inline]
    pub fn end(&mut self, context: Context, rank: u32, error: Option<&Error>) {
        self.state.group(context).in_call = false;
        match error {
            Some(error) => self.announce_failure(context, rank, error),
            None if self.faults().count() == 0 => {}
            None => self.answer_queries(),
        }
    }

    /// Why the next call on a context cannot complete, if that is known.
    #[cold]
    fn failure(&mut self, context: Context) -> Option<Error> {
        let gone = self.faults().count();
        let group = self.state.group(context);
        if group.failure.is_none() && std::mem::replace(&mut group.gone_checked, gone) != gone {
            // A member that has left may have done so only because another died.
            let members = self.members(context).iter();
            let gone = members.filter_map(|peer| Some((peer, self.faults().gone(peer)?)));
            let first = gone.min_by_key(|(_, error)| error.is_orderly_close());
            let failure = first.map(|(peer, error)| self.blame(context, peer, error.clone()));
            self.state.group(context).failure = failure;
        }
        self.state.group(context).failure.clone()
    }

    /// The error for a call in which an exchange with a peer has failed. A peer that gave up on
    /// the call and then left has told the real cause.
    #[cold]
    pub fn blame(&self, context: Context, peer: Peer, error: Error) -> Error {
        let absence = self.state.absent.get(&(context, peer));
        absence.map_or(error, |absence| absence.error.clone())
    }

    /// Whether a peer has said that it takes no more part in a context's collective calls.
    pub fn is_absent(&self, context: Context, peer: Peer) -> bool {
        self.state.absent.contains_key(&(context, peer))
    }

    #[cold]
    fn announce_failure(&mut self, context: Context, rank: u32, error: &Error) {
        let group = self.state.group(context);
        let error = group.failure.get_or_insert_with(|| error.clone()).clone();
        if std::mem::replace(&mut group.announced, true) || self.parts.requests.is_closed() {
            return;
        }
        let members = self.members(context).clone();
        let size = members.size();
        for to in Call::distances(size).filter_map(|d| members.get((rank + size - d) % size)) {
            if self.parts.peers.connect(to).is_ok() {
                self.queue_absent(context, to, self.epoch(context, to), &error);
            }
        }
        self.answer_queries();
    }

    /// An error once a wait is hopeless. Call it whenever the wait looks and finds nothing.
    #[inline(always)]
    pub fn check(&mut self, wait: &mut CollectiveWait) -> Result<()> {
        match wait.version == Some(self.state.version) {
            true => Ok(()),
            false => self.review_wait(wait),
        }
    }

    #[inline(never)]
    fn review_wait(&mut self, wait: &mut CollectiveWait) -> Result<()> {
        let (context, now) = (wait.context, self.state.ticks);
        wait.version = Some(self.state.version);
        let absence = |peer| self.state.absent.get(&(context, peer));
        if let Some(absence) = wait.awaited.and_then(absence) {
            return Err(absence.error.clone());
        }
        match now.wrapping_sub(*wait.began.get_or_insert(now)) {
            ..TICKS_TO_QUERY => Ok(()),
            waited => self.review_long_wait(wait, waited),
        }
    }

    #[cold]
    fn review_long_wait(&mut self, wait: &mut CollectiveWait, waited: u32) -> Result<()> {
        let (context, members) = (wait.context, self.members(wait.context).clone());
        let (rank, size) = (wait.rank, members.size());
        let above = |distance| members.get((rank + distance) % size);
        if let Some(peer) = wait.awaited.filter(|_| !wait.has_queried) {
            wait.has_queried = true;
            if self.parts.peers.connect(peer).is_ok() {
                let words = [context.get().into(), self.epoch(context, peer).into()];
                self.rma().queue_advisory(peer, QUERY, &words, &[]);
            }
            // A network tells only of peers that are connected. The call needs these in any case.
            let partners = Call::distances(size).flat_map(|d| [above(d), above(size - d)]);
            partners.flatten().for_each(|peer| self.probe_life(peer));
        }
        // The others are tried ever more slowly, since each connection costs memory, and only
        // after a long time, since one that has finished the call and left looks like a dead one.
        let timeout = self.parts.peers.endpoint().settings().peer_timeout;
        let patience = timeout.as_millis() / TICK.as_millis();
        if wait.probed < size && u128::from(waited) > patience + u128::from(wait.probed).pow(2) {
            wait.probed += 1;
            above(wait.probed).inspect(|&peer| self.probe_life(peer));
        }
        if self.faults().count() == wait.ignored.len() {
            return Ok(());
        }
        let death = |peer| self.faults().untimely_end(peer);
        let mut concerned = members.iter().filter(|peer| !wait.ignored.contains(peer));
        match concerned.find_map(death) {
            Some(error) if waited >= *wait.death_seen.get_or_insert(waited) + TICKS_AFTER_DEATH => {
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }

    /// Connects to a peer, so that its transport reports its death.
    fn probe_life(&mut self, peer: Peer) {
        if let Err(error @ Error::PeerGone { .. }) = self.parts.peers.connect(peer) {
            self.parts.peers.fail(peer, error);
        }
    }

    fn queue_absent(&mut self, context: Context, to: Peer, epoch: u16, error: &Error) {
        let own = self.parts.peers.rank();
        let (kind, rank, mut cause) = match error.clone() {
            Error::PeerGone {
                rank,
                cause,
                departure,
            } => (GONE + departure as u64, rank, cause),
            Error::Unreachable { rank, .. } => (
                GONE + Departure::Lost as u64,
                rank,
                format!("rank {own} cannot reach it"),
            ),
            Error::PeerClosed { rank } => (1, rank, String::new()),
            Error::Mismatch { rank, what } => (2, if rank == to { own } else { rank }, what),
            Error::Exhausted(cause) if cause.starts_with(ANOTHER_MEMBER) => (3, own, cause),
            error => (3, own, format!("{ANOTHER_MEMBER}rank {own}: {error}")),
        };
        let whole = (0..=LONGEST_CAUSE).rfind(|&len| cause.is_char_boundary(len));
        cause.truncate(whole.unwrap_or(0));
        let words = [context.get().into(), epoch.into(), kind, rank.into()];
        self.rma()
            .queue_advisory(to, ABSENT, &words, cause.as_bytes());
    }

    pub fn handle_absent(&mut self, peer: Peer, mut payload: Bytes<'_>) -> Result<(), Violation> {
        let [context, epoch, kind, rank] = take_words(&mut payload)?;
        let mut text = Vec::new();
        payload.first(LONGEST_CAUSE).append_to(&mut text);
        let (rank, cause) = (rank as u32, String::from_utf8_lossy(&text).into_owned());
        let error = match kind {
            GONE.. => Error::PeerGone {
                rank,
                cause,
                departure: Departure::from_number(kind - GONE),
            },
            1 => Error::PeerClosed { rank },
            2 => Error::Mismatch { rank, what: cause },
            _ => Error::Exhausted(cause),
        };
        self.note_absence(Context::new(context as u16), peer, epoch as u16, error);
        Ok(())
    }

    fn note_absence(
        &mut self,
        context: Context,
        peer: Peer,
        epoch: u16,
        error: Error,
    ) -> Option<&mut Absence> {
        if self.has_freed(context, peer, epoch) {
            return None;
        }
        self.state.version = self.state.version.wrapping_add(1);
        let entry = self.state.absent.entry((context, peer));
        Some(entry.or_insert(Absence {
            error,
            closed_window: false,
        }))
    }

    /// A peer has closed or dropped its part of a context's window.
    pub fn note_closed_window(&mut self, context: Context, rank: Peer, epoch: u16) {
        if let Some(absence) = self.note_absence(context, rank, epoch, Error::PeerClosed { rank }) {
            absence.closed_window = true;
        }
    }

    pub fn handle_query(&mut self, peer: Peer, mut payload: Bytes<'_>) -> Result<(), Violation> {
        let [context, epoch] = take_words(&mut payload)?;
        let (context, epoch) = (Context::new(context as u16), epoch as u16);
        if !self.answer_query(context, peer, epoch) {
            self.state.queries.insert((context, peer), epoch);
        }
        Ok(())
    }

    /// Says whether this rank is absent, and so has answered.
    fn answer_query(&mut self, context: Context, peer: Peer, epoch: u16) -> bool {
        let error = if self.has_freed(context, peer, epoch) {
            Some(self.own_absence())
        } else if self.members(context).size() == 0 || self.state.group(context).in_call {
            None
        } else {
            self.failure(context)
        };
        error.is_some_and(|error| {
            self.queue_absent(context, peer, epoch, &error);
            true
        })
    }

    /// Answers the queries about the contexts from which this rank has become absent.
    pub fn answer_queries(&mut self) {
        let mut queries = std::mem::take(&mut self.state.queries);
        queries.retain(|&(context, peer), epoch| !self.answer_query(context, peer, *epoch));
        self.state.queries = queries;
    }

    /// Forgets a context that has just been freed, and tells those who wait in it.
    pub fn free(&mut self, context: Context, members: &Members) {
        for peer in members.iter() {
            self.state.absent.remove(&(context, peer));
            if let Some(epoch) = self.state.queries.remove(&(context, peer)) {
                let failure = self.state.group(context).failure.clone();
                let error = failure.unwrap_or(self.own_absence());
                self.queue_absent(context, peer, epoch, &error);
            }
        }
        *self.state.group(context) = Group::default();
    }

    /// Has reports speak of a context as this rank's next window.
    pub fn name_window(&mut self, context: Context) {
        self.state.windows_opened = self.state.windows_opened.wrapping_add(1);
        self.state.group(context).window = Some(self.state.windows_opened);
    }

    /// Lets time pass for the waits, and fails the notification requests that only ranks which
    /// have closed their window could complete. Says whether any failed.
    pub fn tick(&mut self) -> bool {
        let state = &mut *self.state;
        (state.ticks, state.version) = (state.ticks.wrapping_add(1), state.version.wrapping_add(1));
        if !state.absent.values().any(|absence| absence.closed_window) {
            return false;
        }
        let doomed = |(pattern, &id): (Pattern, &Id)| {
            let is_notification = pattern.tag().map(Tag::get).is_none_or(|tag| tag >= 0);
            let closed = self.closed_source(pattern.context(), self.parts.requests[id].peer());
            closed.filter(|_| is_notification).map(|rank| (id, rank))
        };
        let failed: HashMap<Id, Peer> = (self.parts.matcher.posted().iter())
            .filter_map(doomed)
            .collect();
        for id in (self.parts.matcher).unpost_where(|_, id| failed.contains_key(&id)) {
            let rank = failed[&id];
            self.parts.requests.fail(id, Error::PeerClosed { rank });
        }
        !failed.is_empty()
    }

    /// A rank that has closed its window, if no other is left that `source` stands for.
    fn closed_source(&self, context: Context, source: Peer) -> Option<Peer> {
        self.state.window(context)?;
        let absent = &self.state.absent;
        let closed = |&peer: &Peer| (absent.get(&(context, peer))).is_some_and(|a| a.closed_window);
        if source != ANY_PEER {
            return Some(source).filter(closed);
        }
        let others =
            || (self.members(context).iter()).filter(|&peer| peer != self.parts.peers.rank());
        let none_is_left = others().all(|peer| closed(&peer) || self.faults().gone(peer).is_some());
        (none_is_left && !receive::expects_from_itself(self.parts))
            .then(|| others().find(closed))?
    }
}

/// How the error begins that a member's own failure causes on the others.
const ANOTHER_MEMBER: &str = "another member could not do its part: ";
