//! What members tell each other so that all return from a call that cannot complete.
//!
//! A communicator's calls are numbered alike on all members. An `ABSENT` packet says one of four
//! things, and follows its sender's last message, so it ends only the waits that nothing else would.
//!
//! | It says | It is sent |
//! |---|---|
//! | The calls from this number on have failed, and why | To every member that may wait for this one. They pass it on |
//! | A member has died | To the members at growing distances, by whoever sees or hears that first |
//! | This rank has freed the communicator | In answer to a query |
//! | This rank has finished the call with this number | In answer to a query |
//!
//! A wait that lasts sends a `QUERY` with its call's number and signature. That also finds the
//! disagreements in which two members never exchange any data.

use taglane_request::Bytes;
use taglane_tag::Context;
use taglane_transports::Peer;

use super::call::{Signature, distances};
use super::state::{Absence, Coll, Health, Query};
use crate::engine::matching::Members;
use crate::engine::peers::channel::wire::{Violation, take_words};
use crate::engine::proto::Parts;
use crate::engine::rma::{ABSENT, LONGEST_CAUSE, RmaState, shortened};
use crate::error::{Departure, Error, Result};

// The kinds of `ABSENT` packet. Those from `CLOSED` on are failures, by the kind of their error, and
// those from `GONE` on by a rank's departure.
const FINISHED: u64 = 0;
const FREED: u64 = 1;
const CLOSED: u64 = 2;
const MISMATCH: u64 = 3;
const OTHER: u64 = 4;
const GONE: u64 = 5;

/// In place of the number of the first call to fail: it is only the news of a death.
const NO_CALL: u64 = u64::MAX;

/// How the error begins that a member's own failure causes on the others.
const ANOTHER_MEMBER: &str = "another member could not do its part: ";

/// Whether every peer will learn what this rank has closed or given up, with no further call.
pub fn has_told_peers(parts: &Parts, rma: &RmaState) -> bool {
    let peers = &parts.peers;
    let is_busy = |&peer: &Peer| {
        rma.has_output(peer) || peers.find(peer).is_some_and(|link| link.has_operations())
    };
    !peers.connected().iter().any(is_busy)
}

impl Coll<'_> {
    /// Enters one of the library's own calls, or says why it cannot complete. Call
    /// [`end`](Self::end) in either case.
    #[inline]
    pub fn begin(&mut self, context: Context) -> Result<()> {
        self.parts.requests.check_open()?;
        let gone = self.faults().count();
        let group = self.open_group(context)?;
        group.in_call = true;
        let number = group.next_number();
        match group.health.is_sound(gone) {
            true => Ok(()),
            false => self.obstacle(context, number, true).map_or(Ok(()), Err),
        }
    }

    /// Leaves such a call. With an error, every later call on the context fails on every member.
    #[inline]
    pub fn end(&mut self, context: Context, error: Option<&Error>) {
        let Ok(group) = self.open_group(context) else {
            return;
        };
        group.in_call = false;
        let number = group.next_number();
        match error {
            Some(error) => drop(self.fail(context, number, error.clone())),
            None if self.state.notices.queries.is_empty() => {}
            None => self.answer_queries(),
        }
    }

    /// Why a call that this rank has not begun cannot complete, if that is known. A member that has
    /// left in good order may have done its part in one that does not synchronise.
    #[cold]
    pub(super) fn obstacle(
        &mut self,
        context: Context,
        number: u64,
        synchronises: bool,
    ) -> Option<Error> {
        let departed = self
            .departed(context)
            .filter(|error| synchronises || !error.is_orderly_close());
        let failure = self.state.group(context).health.failure_of(number).cloned();
        failure.or(departed.map(|error| self.blame(context, error)))
    }

    fn departed(&mut self, context: Context) -> Option<Error> {
        let gone = self.faults().count();
        if std::mem::replace(&mut self.state.group(context).health.gone_checked, gone) != gone {
            let gone = self
                .members(context)
                .iter()
                .filter_map(|peer| self.faults().gone(peer));
            let first = gone.min_by_key(|error| error.is_orderly_close()).cloned();
            self.state.group(context).health.departed = first;
        }
        self.state.group(context).health.departed.clone()
    }

    /// The error for a call that has found a member gone or its end closed. That member may have
    /// given up for a cause that it has told, or that this rank knows of.
    #[cold]
    pub fn blame(&mut self, context: Context, error: Error) -> Error {
        let (Error::PeerGone { rank, .. } | Error::PeerClosed { rank }) = error else {
            return error;
        };
        let Ok(group) = self.open_group(context) else {
            return error;
        };
        let failure = group.health.failure.clone().map(|(_, error)| error);
        let absence = (self.state.notices.absent.get(&(context, rank))).map(|it| it.error.clone());
        let death = self.departed(context).filter(|_| error.is_orderly_close());
        let death = death.filter(|death| !death.is_orderly_close());
        failure.or(absence).or(death).unwrap_or(error)
    }

    /// Fails the calls from `number` on, here and on every member. Gives the error that they get,
    /// which is the first that was known.
    #[cold]
    pub(super) fn fail(&mut self, context: Context, number: u64, error: Error) -> Error {
        let error = self.blame(context, error);
        self.record_failure(context, number, error)
    }

    fn record_failure(&mut self, context: Context, number: u64, error: Error) -> Error {
        self.state.alert_waits();
        let health = &mut self.state.group(context).health;
        let failure = health.failure.get_or_insert((number, error));
        failure.0 = failure.0.min(number);
        let (first, error) = failure.clone();
        if health.announced.replace(first) != Some(first) && !self.parts.requests.is_closed() {
            self.spread_failure(context, first, &error);
        }
        error
    }

    /// Tells the members that this rank has a link to, those that its schedule names, and a few at
    /// growing distances, through whom the news reaches all that are in the library.
    fn spread_failure(&mut self, context: Context, first: u64, error: &Error) {
        let members = self.members(context).clone();
        let (size, group) = (members.size(), self.state.group(context));
        let spread = distances(size).map(|distance| (group.site.rank() + size - distance) % size);
        let ranks = Vec::from_iter(spread.chain(group.run.iter().flat_map(|run| run.partners())));
        for peer in ranks.into_iter().filter_map(|rank| members.get(rank)) {
            // One that cannot be reached cannot be waiting for this rank's data either.
            let _ = self.parts.peers.connect(peer);
        }
        for peer in members.iter() {
            if peer != self.parts.peers.rank() && self.parts.peers.find(peer).is_some() {
                self.state.notices.queries.remove(&(context, peer));
                self.tell_failure((context, peer, self.epoch(context, peer)), first, error);
            }
        }
    }

    fn tell(
        &mut self,
        (context, to, epoch): (Context, Peer, u16),
        [kind, number, a, b]: [u64; 4],
        text: &str,
    ) {
        let words = [context.get().into(), epoch.into(), kind, number, a, b];
        self.rma()
            .queue_advisory(to, ABSENT, &words, text.as_bytes());
    }

    fn tell_failure(&mut self, address: (Context, Peer, u16), first: u64, error: &Error) {
        let (own, to) = (self.parts.peers.rank(), address.1);
        let teller = self.parts.peers.describe(self.parts.peers.name(own));
        let (kind, rank, cause) = match error.clone() {
            Error::PeerGone {
                rank,
                cause,
                departure,
            } => (GONE + departure as u64, rank, cause),
            Error::Unreachable { rank, .. } => (
                GONE + Departure::Lost as u64,
                rank,
                format!("{teller} cannot reach it"),
            ),
            Error::PeerClosed { rank } => (CLOSED, rank, String::new()),
            Error::Mismatch { rank, what } => (MISMATCH, if rank == to { own } else { rank }, what),
            Error::Exhausted(cause) if cause.starts_with(ANOTHER_MEMBER) => (OTHER, own, cause),
            error => (OTHER, own, format!("{ANOTHER_MEMBER}{teller}: {error}")),
        };
        let name = self.parts.peers.name(rank);
        self.tell(address, [kind, first, name, 0], shortened(&cause));
    }

    pub fn handle_absent(&mut self, peer: Peer, mut payload: Bytes<'_>) -> Result<(), Violation> {
        let [context, epoch, kind, number, a, b] = take_words(&mut payload)?;
        let (context, epoch) = (Context::new(context as u16), epoch as u16);
        if self.has_freed(context, peer, epoch) {
            return Ok(());
        }
        let mut text = Vec::new();
        payload.first(LONGEST_CAUSE).append_to(&mut text);
        let cause = String::from_utf8_lossy(&text).into_owned();
        let error = match (kind, self.parts.peers.named(a)) {
            (FINISHED, _) => {
                if let Ok(group) = self.open_group(context) {
                    group.health.passed = Some((peer, number, Signature([a, b])));
                }
                self.state.alert_waits();
                return Ok(());
            }
            (FREED, _) => {
                self.note_absence(context, peer);
                return Ok(());
            }
            (CLOSED, Some(rank)) => Error::PeerClosed { rank },
            (MISMATCH, Some(rank)) => Error::Mismatch { rank, what: cause },
            (OTHER, _) => Error::Exhausted(cause),
            (_, None) => {
                let stranger = self.parts.peers.describe(a);
                Error::Exhausted(format!("{ANOTHER_MEMBER}{stranger}: {cause}"))
            }
            (GONE.., Some(rank)) => Error::PeerGone {
                rank,
                cause,
                departure: Departure::from_number(kind - GONE),
            },
        };
        match self.members(context).iter().any(|member| member == peer)
            && self.open_group(context).is_ok()
        {
            true if number == NO_CALL => self.spread_death(context, &error),
            false if number == NO_CALL => {}
            true => drop(self.record_failure(context, number, error)),
            false => drop(
                self.state
                    .notices
                    .early
                    .insert((context, peer), (number, error)),
            ),
        }
        Ok(())
    }

    fn has_freed(&self, context: Context, peer: Peer, epoch: u16) -> bool {
        (self.parts.matcher.contexts()).has_freed(context, peer, epoch)
    }

    fn note_absence(&mut self, context: Context, rank: Peer) -> &mut Absence {
        self.state.alert_waits();
        let entry = self.state.notices.absent.entry((context, rank));
        entry.or_insert(Absence {
            error: Error::PeerClosed { rank },
            closed_window: false,
        })
    }

    /// A peer has closed or dropped its part of a context's window.
    pub fn note_closed_window(&mut self, context: Context, rank: Peer, epoch: u16) {
        if !self.has_freed(context, rank, epoch) {
            self.note_absence(context, rank).closed_window = true;
        }
    }

    pub fn handle_query(&mut self, peer: Peer, mut payload: Bytes<'_>) -> Result<(), Violation> {
        let [context, epoch, number, what, len] = take_words(&mut payload)?;
        let (context, epoch, signature) = (
            Context::new(context as u16),
            epoch as u16,
            Signature([what, len]),
        );
        let query = Query {
            epoch,
            number,
            signature,
        };
        if !self.answer_query(context, peer, query) {
            self.state.notices.queries.insert((context, peer), query);
        }
        Ok(())
    }

    /// Says whether there was an answer to give.
    fn answer_query(&mut self, context: Context, peer: Peer, query: Query) -> bool {
        let (
            Query {
                number, signature, ..
            },
            address,
        ) = (query, (context, peer, query.epoch));
        if self.has_freed(context, peer, query.epoch) {
            self.tell(address, [FREED, 0, 0, 0], "");
            return true;
        }
        let Ok(group) = self.open_group(context) else {
            return false;
        };
        let is_known = signature != Signature::NONE;
        if number < group.finished {
            let Signature([what, len]) = if number + 1 == group.finished {
                group.last
            } else {
                Signature::NONE
            };
            self.tell(address, [FINISHED, number, what, len], "");
            return true;
        }
        let (next, in_call) = (group.next_number(), group.in_call);
        let place = number
            .checked_sub(group.finished)
            .and_then(|place| group.queue.get(place as usize).copied());
        let error = match place.map(|plan| self.state.plans[plan].signature) {
            Some(own) if is_known && own != signature => {
                Some(own.disagreement(self.parts.peers.rank(), peer, signature))
            }
            None if !in_call && number >= next => {
                self.obstacle(context, number, signature.synchronises())
            }
            _ => None,
        };
        if let Some(error) = error {
            self.fail(context, number, error);
        }
        let failure = self.state.group(context).health.failure.clone();
        let failure = failure.filter(|(first, _)| *first <= number);
        (failure.inspect(|(first, error)| self.tell_failure(address, *first, error))).is_some()
    }

    /// Answers the queries that have an answer by now.
    pub fn answer_queries(&mut self) {
        let mut queries = std::mem::take(&mut self.state.notices.queries);
        queries.retain(|&(context, peer), query| !self.answer_query(context, peer, *query));
        self.state.notices.queries = queries;
    }

    /// A peer has become gone.
    #[cold]
    pub fn handle_fault(&mut self, peer: Peer, error: &Error) {
        self.state.alert_waits();
        self.answer_queries();
        // One that never answered this rank may have left in good order before it was tried.
        let link = self.parts.peers.find_mut(peer);
        let was_met = link.is_some_and(|link| link.staging().is_none_or(|it| it.is_greeted()));
        let (Error::PeerGone { departure, .. }, true) = (error, was_met) else {
            return;
        };
        if matches!(departure, Departure::Closed | Departure::Unknown) {
            return;
        }
        for context in (0..self.state.groups.len()).map(|index| Context::new(index as u16)) {
            let is_news = (self.state.find(context)).is_some_and(|it| it.health.death.is_none());
            if is_news && self.members(context).iter().any(|member| member == peer) {
                self.spread_death(context, error);
            }
        }
    }

    /// A network tells of a death only those that were connected, and a wait that tried the others
    /// would take one that has finished and left for dead. So the news is passed on between the
    /// members at growing distances, whom a communicator's first call has connected.
    fn spread_death(&mut self, context: Context, error: &Error) {
        let group = self.state.group(context);
        if group.health.death.is_some() {
            return;
        }
        group.health.death = Some(error.clone());
        let (rank, members) = (group.site.rank(), self.members(context).clone());
        let size = members.size();
        let ranks = distances(size).flat_map(|distance| [rank + distance, rank + size - distance]);
        for peer in ranks.filter_map(|rank| members.get(rank % size)) {
            if self.parts.peers.find(peer).is_some() && !self.parts.requests.is_closed() {
                self.tell_failure((context, peer, self.epoch(context, peer)), NO_CALL, error);
            }
        }
        self.state.alert_waits();
    }

    /// Forgets the members of a context that has just been freed, and tells those who wait in it.
    pub(super) fn forget_members(
        &mut self,
        context: Context,
        members: &Members,
        health: Option<&Health>,
    ) {
        for peer in members.iter() {
            let notices = &mut self.state.notices;
            notices.absent.remove(&(context, peer));
            notices.early.remove(&(context, peer));
            if let Some(query) = notices.queries.remove(&(context, peer)) {
                let address = (context, peer, query.epoch);
                match health.and_then(|health| health.failure_of(query.number)) {
                    Some(error) => self.tell_failure(address, query.number, error),
                    None => self.tell(address, [FREED, 0, 0, 0], ""),
                }
            }
        }
    }

    /// Forgets a guest that is gone, and that no context has.
    pub fn forget_guest(&mut self, guest: Peer) {
        let notices = &mut self.state.notices;
        notices.absent.retain(|key, _| key.1 != guest);
        notices.early.retain(|key, _| key.1 != guest);
        notices.queries.retain(|key, _| key.1 != guest);
        (self.state.sites.boards).forget_guest(&mut self.parts.peers, guest);
    }
}
