//! The life of a call: made, queued behind its communicator's earlier ones, run and completed.

use taglane_request::{Buffer, Flags, Id};
use taglane_tag::Context;

use super::failure::has_told_peers;
use super::operation::Collective;
use super::run::{Run, Scene};
use super::state::{Coll, CollectiveWait, Form, Plan, group_in};
use crate::engine::proto::withdraw;
use crate::engine::requests::{ANY_PEER, Role};
use crate::error::{Error, Result};

/// So many ended runs are kept with their schedules, in at most so many bytes. That serves a loop
/// of a few different calls; more would only hold on to memory.
const SPARE_RUNS: usize = 8;
const SPARE_BYTES: usize = 4 << 20;

/// A failed call completes once the other members will learn of that with no further call on this
/// rank, which may never make one. A peer that makes no calls can prevent that, so the wait is short.
const TICKS_TO_TELL: u32 = 5;

impl Coll<'_> {
    /// Makes the request of a call, and starts it unless it is persistent. A call that is refused
    /// for its arguments does not count, so the other members go on waiting for this one.
    pub fn create(&mut self, context: Context, mut call: Collective, form: Form) -> Result<Id> {
        if self.state.plans.len() == self.state.plans.capacity() {
            self.forget_freed_plans();
            self.state.plans.reserve(self.state.plans.len());
        }
        let index = self.state.plans.vacant_key();
        let checked = self.parts.requests.check_open().and_then(|()| {
            let rank = self.open_group(context)?.site.rank();
            call.check(rank, self.members(context).size())
        });
        let made = checked
            .and_then(|signature| Ok((signature, self.create_request(context, index, form)?)));
        let (signature, request) = made.inspect_err(|_| self.release(call.cookie))?;
        self.state.plans.insert(Plan {
            call,
            context,
            signature,
            form,
            request,
        });
        if form != Form::Persistent && self.enqueue(index) {
            self.advance_group(context);
            self.end_turn();
        }
        Ok(request)
    }

    fn create_request(&mut self, context: Context, plan: usize, form: Form) -> Result<Id> {
        let (requests, role) = (&mut self.parts.requests, Role::Collective(plan as u32));
        if form == Form::Persistent {
            return requests.create(Flags::PERSISTENT, ANY_PEER, role, Buffer::EMPTY);
        }
        let made = requests.create(Flags::ACTIVE, ANY_PEER, role, Buffer::EMPTY);
        made.inspect_err(|error| self.end(context, Some(error)))
    }

    fn release(&mut self, cookie: Option<u64>) {
        cookie.inspect(|&cookie| self.parts.requests.push_completion(cookie));
    }

    /// Drops the plans of the persistent requests that have been freed.
    pub(super) fn forget_freed_plans(&mut self) {
        let requests = &mut self.parts.requests;
        self.state.plans.retain(|_, plan| {
            let is_freed = requests.get(plan.request).is_none();
            if let (true, Some(cookie)) = (is_freed, plan.call.cookie) {
                requests.push_completion(cookie);
            }
            !is_freed
        });
    }

    /// Queues a call whose request has become active. Says whether it is first in its queue.
    fn enqueue(&mut self, index: usize) -> bool {
        let Plan {
            context, request, ..
        } = self.state.plans[index];
        match self.open_group(context) {
            Ok(group) => group.queue.push_back(index),
            Err(error) => {
                self.parts.requests.fail(request, error);
                return false;
            }
        }
        let is_first = self.state.group(context).queue.len() == 1;
        self.state.active.extend(is_first.then_some(context));
        is_first
    }

    /// Takes every step of every call that can be taken now. Says whether there was any.
    #[inline(never)]
    pub fn advance(&mut self) -> bool {
        while let Some(plan) = self.parts.requests.next_started_collective() {
            self.enqueue(plan as usize);
            self.state.moves += 1;
        }
        let before = self.state.moves;
        // A group whose queue empties leaves the list, and the last one takes its place.
        for index in (0..self.state.active.len()).rev() {
            self.advance_group(self.state.active[index]);
        }
        self.end_turn();
        self.state.moves != before
    }

    #[inline]
    fn end_turn(&mut self) {
        if !self.state.failing.is_empty() {
            self.complete_failed();
        }
        let is_busy = !(self.state.active.is_empty() && self.state.failing.is_empty());
        self.parts.peers.poll_collectives(is_busy);
    }

    fn advance_group(&mut self, context: Context) {
        while let Some(&plan) = self.state.group(context).queue.front() {
            match self.advance_call(context, plan) {
                Ok(false) => return,
                Ok(true) => self.end_call(context, None),
                Err(error) => {
                    let number = self.state.group(context).finished;
                    let error = self.fail(context, number, error);
                    self.end_call(context, Some(error));
                }
            }
        }
        self.deactivate(context);
    }

    /// Says whether the call has completed.
    #[inline]
    fn advance_call(&mut self, context: Context, plan: usize) -> Result<bool> {
        let (gone, group) = (self.faults().count(), self.state.group(context));
        let (number, is_new) = (group.finished, group.run.is_none());
        // A member may have seen the fast path's post, finished the call and left.
        if is_new && !group.health.is_sound(gone) && !group.site.has_posted_ahead() {
            let synchronises = self.state.plans[plan].call.call.synchronises();
            self.obstacle(context, number, synchronises)
                .map_or(Ok(()), Err)?;
        }
        let state = &mut *self.state;
        let (group, plan) = (group_in(&mut state.groups, context), &state.plans[plan]);
        let mut scene = Scene {
            call: &plan.call,
            signature: plan.signature,
            number,
            site: &mut group.site,
            sites: &mut state.sites,
            parts: self.parts,
        };
        let run = group.run.get_or_insert_with(|| {
            let (key, spare) = (scene.key(), &mut state.spare);
            let found = spare.iter().rposition(|run| run.key() == key);
            let taken = found.or((spare.len() == SPARE_RUNS).then_some(0));
            taken.map_or_else(Box::default, |index| spare.remove(index))
        });
        if is_new {
            run.begin(&mut scene)?;
        }
        let (before, absent) = (run.moves(), &state.notices.absent);
        let outcome = run.advance(&mut scene, |peer| absent.contains_key(&(context, peer)));
        let has_moved = run.moves() != before;
        state.moves += u64::from(has_moved);
        let Some(blocker) = outcome? else {
            return Ok(true);
        };
        match &mut group.wait {
            Some(wait) if !has_moved && wait.awaited == Some(blocker) => {
                if wait.version == Some(state.version) {
                    return Ok(false);
                }
            }
            wait => {
                // A member that has finished and left looks dead to a network that first tries it
                // then. So that is tried only where none can finish long before the others.
                let may_probe = plan.form == Form::Blocking && plan.call.call.synchronises();
                *wait = Some(CollectiveWait {
                    awaited: Some(blocker),
                    signature: plan.signature,
                    probed: may_probe.then_some(0),
                    ..CollectiveWait::new(context, group.site.rank(), None, Vec::new())
                });
            }
        }
        let mut wait = group.wait.take();
        let checked = wait.as_mut().map_or(Ok(()), |wait| self.check(wait));
        self.state.group(context).wait = wait;
        checked.map(|()| false)
    }

    /// Ends the first call of a queue.
    fn end_call(&mut self, context: Context, error: Option<Error>) {
        let state = &mut *self.state;
        let group = group_in(&mut state.groups, context);
        let Some(index) = group.queue.pop_front() else {
            return;
        };
        let Plan {
            request,
            signature,
            form,
            ..
        } = state.plans[index];
        (group.wait, state.moves) = (None, state.moves + 1);
        if let Some(mut run) = group.run.take() {
            if error.is_some() {
                run.abandon(self.parts);
            }
            keep_spare(&mut state.spare, run);
        }
        match error {
            None => {
                (group.finished, group.last) = (group.finished + 1, signature);
                self.parts.requests.complete(request);
            }
            // The front of one of the library's own calls waits for that by itself.
            Some(error) if group.in_call => self.parts.requests.fail(request, error),
            Some(error) => state.failing.push((request, error, state.ticks)),
        }
        if form != Form::Persistent {
            let cookie = state.plans.remove(index).call.cookie;
            self.release(cookie);
        }
        if !self.state.notices.queries.is_empty() {
            self.answer_queries();
        }
    }

    #[cold]
    fn complete_failed(&mut self) {
        let has_told = self.parts.requests.is_closed() || has_told_peers(self.parts, self.rma);
        let now = self.state.ticks;
        let is_due =
            |failed: &mut (Id, Error, u32)| has_told || now.wrapping_sub(failed.2) > TICKS_TO_TELL;
        for (request, error, _) in self.state.failing.extract_if(.., is_due) {
            self.parts.requests.fail(request, error);
            self.state.moves += 1;
        }
    }

    /// Takes a group whose queue has emptied off the list.
    fn deactivate(&mut self, context: Context) {
        let active = &mut self.state.active;
        if let Some(index) = active.iter().rposition(|&other| other == context) {
            active.swap_remove(index);
        }
        if self.state.group(context).is_freed {
            self.close_context(context);
        }
    }

    /// Frees a context, or has that done when its last call has ended.
    pub fn close_context(&mut self, context: Context) {
        if self
            .state
            .find(context)
            .is_some_and(|group| !group.queue.is_empty())
        {
            self.state.group(context).is_freed = true;
            return;
        }
        let members = self.members(context).clone();
        withdraw::close_context(self.parts, context);
        let group = self
            .state
            .groups
            .get_mut(usize::from(context.get()))
            .and_then(Option::take);
        self.forget_members(context, &members, group.as_ref().map(|group| &group.health));
        if let Some(group) = group {
            group.site.close(&mut self.state.sites, self.parts);
        }
        self.rma().refuse_offers(context, members.iter());
    }

    /// Fails the calls of a rank that is closing, and counts them as undelivered.
    pub fn close_all(&mut self) {
        while let Some(&context) = self.state.active.last() {
            let awaited = (self.state.group(context).wait.as_ref()).and_then(|wait| wait.awaited);
            awaited.inspect(|blocker| self.parts.requests.note_undelivered(blocker.peer));
            while !self.state.group(context).queue.is_empty() {
                self.end_call(context, Some(Error::Closed));
            }
            self.deactivate(context);
        }
        self.end_turn();
    }
}

#[expect(clippy::vec_box, reason = "the boxes are what is reused")]
fn keep_spare(spare: &mut Vec<Box<Run>>, run: Box<Run>) {
    let footprint = run.footprint();
    if footprint > SPARE_BYTES {
        return;
    }
    // Only a large one is worth adding up the others for.
    let is_over = |spare: &[Box<Run>]| {
        footprint > SPARE_BYTES / 64
            && spare.iter().map(|run| run.footprint()).sum::<usize>() + footprint > SPARE_BYTES
    };
    while spare.len() >= SPARE_RUNS || is_over(spare) {
        spare.remove(0);
    }
    spare.push(run);
}
