//! How a wait in a collective call learns that it is hopeless.
//!
//! - A member has said that the call has failed.
//! - The awaited member is gone, has freed the communicator, or has finished the call.
//! - A member has died or failed, and the awaited one stays silent, as one that makes no calls does.

use std::collections::HashMap;

use taglane_request::Id;
use taglane_tag::{Context, Pattern, Tag};
use taglane_transports::Peer;

use super::call::{Signature, distances};
use super::state::{Coll, CollectiveWait};
use super::transfers::Blocker;
use crate::engine::peers::TICK;
use crate::engine::proto::receive;
use crate::engine::requests::ANY_PEER;
use crate::engine::rma::QUERY;
use crate::error::{Error, Result};

/// A wait sends its query after this many ticks, so that a call in good health never does.
const TICKS_TO_QUERY: u32 = 2;

/// A wait fails this many ticks after it has learnt of a death. The member may have died after it
/// finished the call, and then the others get this long to finish it too.
const TICKS_AFTER_DEATH: u32 = 10;

impl Coll<'_> {
    /// An error once a wait is hopeless. Call it whenever the wait has just looked and found nothing.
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
        let waited = now.wrapping_sub(*wait.began.get_or_insert(now));
        if let Some(blocker @ Blocker { peer, .. }) = wait.awaited {
            let group = self.open_group(context)?;
            let number = match wait.signature {
                Signature::NONE => group.next_number(),
                _ => group.finished,
            };
            self.check_member(wait, blocker, number)?;
            if waited >= TICKS_TO_QUERY && !std::mem::replace(&mut wait.has_queried, true) {
                self.query(wait, peer, number);
            }
        }
        match waited {
            ..TICKS_TO_QUERY => Ok(()),
            _ => self.watch_members(wait, waited),
        }
    }

    fn check_member(
        &mut self,
        wait: &CollectiveWait,
        Blocker { peer, is_owed }: Blocker,
        number: u64,
    ) -> Result<()> {
        let health = &self.state.group(wait.context).health;
        health.failure_of(number).cloned().map_or(Ok(()), Err)?;
        if let Some((rank, finished, theirs)) = health.passed
            && is_owed
            && (rank, finished) == (peer, number)
        {
            return Err(wait
                .signature
                .passed_by(self.parts.peers.rank(), peer, theirs));
        }
        let absence = (self.state.notices.absent.get(&(wait.context, peer))).map(|it| &it.error);
        let error = absence.or_else(|| self.faults().gone(peer).filter(|_| is_owed));
        error.cloned().map_or(Ok(()), Err)
    }

    #[cold]
    fn query(&mut self, wait: &CollectiveWait, peer: Peer, number: u64) {
        let (context, Signature([what, len])) = (wait.context, wait.signature);
        if self.probe_life(peer) {
            let words = [
                context.get().into(),
                self.epoch(context, peer).into(),
                number,
                what,
                len,
            ];
            self.rma().queue_advisory(peer, QUERY, &words, &[]);
        }
        // A network tells only of peers that are connected.
        let members = self.members(context).clone();
        let size = members.size();
        for distance in distances(size).filter(|_| wait.probed.is_some()) {
            for rank in [wait.rank + distance, wait.rank + size - distance] {
                members.get(rank % size).map(|peer| self.probe_life(peer));
            }
        }
    }

    /// An error some time after any member has died.
    #[cold]
    fn watch_members(&mut self, wait: &mut CollectiveWait, waited: u32) -> Result<()> {
        let members = self.members(wait.context).clone();
        // The others are tried ever more slowly, since each connection costs memory, and only
        // after a long time, since one that has finished the call and left looks like a dead one.
        let timeout = self.parts.peers.endpoint().settings().peer_timeout;
        let patience = timeout.as_millis() / TICK.as_millis();
        if let Some(probed) = wait
            .probed
            .as_mut()
            .filter(|probed| **probed < members.size())
            && u128::from(waited) > patience + u128::from(*probed).pow(2)
        {
            *probed += 1;
            members
                .get((wait.rank + *probed) % members.size())
                .map(|peer| self.probe_life(peer));
        }
        // Only a schedule heeds what others have seen, since other waits go on after a death.
        let heard = (self.state.find(wait.context)).and_then(|group| group.health.death.as_ref());
        let heard = heard.filter(|_| wait.signature != Signature::NONE);
        if self.faults().count() == wait.ignored.len() && heard.is_none() {
            return Ok(());
        }
        let death = |peer| self.faults().untimely_end(peer);
        let mut concerned = members.iter().filter(|peer| !wait.ignored.contains(peer));
        match concerned.find_map(death).or(heard) {
            Some(error) if waited >= *wait.death_seen.get_or_insert(waited) + TICKS_AFTER_DEATH => {
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }

    /// Connects to a peer, so that its transport reports its death. Says whether it could.
    fn probe_life(&mut self, peer: Peer) -> bool {
        let connected = self.parts.peers.connect(peer);
        if let Err(error @ Error::PeerGone { .. }) = &connected {
            self.parts.peers.fail(peer, error.clone());
        }
        connected.is_ok()
    }

    /// Has reports speak of a context as this rank's next window.
    pub fn name_window(&mut self, context: Context) {
        self.state.windows_opened = self.state.windows_opened.wrapping_add(1);
        let number = self.state.windows_opened;
        if let Ok(group) = self.open_group(context) {
            group.window = Some(number);
        }
    }

    /// Lets time pass for the waits, and fails the notification requests that only ranks which
    /// have closed their window could complete. Says whether any failed.
    pub fn tick(&mut self) -> bool {
        self.state.ticks = self.state.ticks.wrapping_add(1);
        self.state.alert_waits();
        self.answer_queries();
        self.forget_freed_plans();
        self.state.sites.boards.sweep(&mut self.parts.peers);
        if !(self.state.notices.absent.values()).any(|absence| absence.closed_window) {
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
        let absent = &self.state.notices.absent;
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
