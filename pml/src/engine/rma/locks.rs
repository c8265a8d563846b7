//! Taking and releasing the lock of a window's member. [`ticket`](super::ticket) has the protocol.
//!
//! A rank that must wait gets a request, which progress completes. Nobody wakes it: it looks at the
//! lock again, since a holder that had to wake others would need to know them.
#![allow(unsafe_code)]

use std::time::Duration;

use taglane_request::{Buffer, Id};
use taglane_sys::clock::now;
use taglane_transports::Peer;

use super::order;
use super::state::{Acquisition, Rma, WhichRegion};
use super::ticket::{LockMode, READ_RETURNED, Step, read_claim, writers_ahead};
use super::types::{Access, AccessNumber};
use crate::engine::peers::TICK;
use crate::error::Result;

/// Over a network, a waiter lets this long pass for each writer ahead of it before it looks again.
/// No lock changes hands faster, and looking sooner would only keep its target busy.
const PAUSE_PER_WRITER: Duration = Duration::from_micros(2);

/// It also pauses for an eighth of the time for which the lock has stood still, and at most for
/// this long. A longer pause would save little CPU, and leave a free lock idle for longer.
const LONGEST_PAUSE: Duration = Duration::from_millis(16);

/// # Safety
/// `lock` must be a mapped lock that has the step's word.
#[inline(always)]
unsafe fn apply(lock: *mut u8, step: Step) -> u64 {
    // SAFETY: by the caller's contract.
    unsafe { step.update.apply(lock.add(step.offset), step.operand) }
}

impl Rma<'_> {
    /// Asks for the lock at the far end of a window's channel, as `member` of that window. Gives a
    /// request unless this rank has the lock already.
    #[inline]
    pub fn lock(&mut self, id: Id, mode: LockMode, member: u32) -> Result<Option<Id>> {
        self.check_channel(id)?;
        self.check_flow(id)?;
        self.check_lock(id)?;
        let steps = mode.request(member);
        let Some(lock) = self.mapped_lock(id) else {
            return self.begin_acquisition(id, mode, steps.map(|step| step.operand), &steps);
        };
        // SAFETY: the lock is mapped, aligned, and has a word for each member.
        let words = unsafe {
            [
                apply(lock, steps[0]),
                apply(lock, steps[1]),
                apply(lock, steps[2]),
            ]
        };
        match mode.admits(words[1], words[2]) {
            true => Ok(None),
            false => (self.begin_acquisition(id, mode, words, &[]))
                .inspect_err(|error| self.abandon_lock(id, error)),
        }
    }

    /// Releases a lock whose accesses have ended. Says whether it is free already, and
    /// otherwise it is once the channel has no access left. If those fail, the caller must
    /// [abandon](Self::abandon_lock) it.
    #[inline]
    pub fn unlock(&mut self, id: Id, mode: LockMode, member: u32) -> Result<bool> {
        (self.return_ticket(id, mode, member)).inspect_err(|error| self.abandon_lock(id, error))
    }

    fn return_ticket(&mut self, id: Id, mode: LockMode, member: u32) -> Result<bool> {
        self.check_channel(id)?;
        let lock = self.mapped_lock(id);
        for mut step in mode.release(member) {
            match lock {
                // SAFETY: as in `lock`.
                Some(lock) => _ = unsafe { apply(lock, step) },
                // SAFETY: an operand that fetches nothing is copied.
                None => _ = unsafe { self.start_step(id, step, &raw mut step.operand, false) }?,
            }
        }
        Ok(lock.is_some())
    }

    /// The fast path of a flush and then [`unlock`](Self::unlock), for a mapped lock whose channel
    /// has nothing under way. False means that nothing was done.
    #[inline(always)]
    pub fn try_unlock(&mut self, id: Id, mode: LockMode, member: u32) -> bool {
        let flow = &self.state.channels[id].flow;
        let is_quiet = flow.pending == 0 && !flow.unflushed && flow.failure.is_none();
        let Some(lock) =
            (self.mapped_lock(id)).filter(|_| is_quiet && self.check_channel(id).is_ok())
        else {
            return false;
        };
        order::flush();
        let [give_back, unclaim] = mode.release(member);
        // SAFETY: as in `lock`.
        let _ = unsafe { [apply(lock, give_back), apply(lock, unclaim)] };
        true
    }

    /// Where the lock of a channel's remote end is, if the CPU can reach it and may.
    #[inline(always)]
    fn mapped_lock(&self, id: Id) -> Option<*mut u8> {
        let channel = &self.state.channels[id];
        let words = channel.remote.as_ref()?.words.mapped()?;
        let lock = words.wrapping_add(channel.atomics.lock?);
        channel.atomics.device.is_none().then_some(lock)
    }

    /// # Safety
    /// `word` must hold the step's operand. If it `fetches`, it must stay valid and otherwise unused
    /// until the access has retired.
    unsafe fn start_step(
        &mut self,
        id: Id,
        step: Step,
        word: *mut u64,
        fetches: bool,
    ) -> Result<AccessNumber> {
        let lock = self.state.channels[id].atomics.lock;
        let offset = lock.expect("a window has checked its locks") + step.offset;
        // SAFETY: by the caller's contract.
        let access = Access::put(unsafe { Buffer::contiguous(word.cast(), 8) }, None, offset);
        let is_get = fetches;
        let number = self.update(
            id,
            &Access { is_get, ..access },
            step.update,
            WhichRegion::Words,
        )?;
        Ok(number.unwrap_or_default())
    }

    /// Makes the request of a rank that waits, and starts the steps that it has yet to take.
    #[inline(never)]
    fn begin_acquisition(
        &mut self,
        channel: Id,
        mode: LockMode,
        words: [u64; 3],
        steps: &[Step],
    ) -> Result<Option<Id>> {
        let (peer, began) = (self.state.channels[channel].peer, now());
        let request = self.create_request(peer)?;
        let mut waiter = Acquisition {
            channel,
            request,
            mode,
            words: words.to_vec(),
            last: AccessNumber::default(),
            moved: (words[2], began),
            next_look: began,
            audit: (0, began + TICK),
            suspect: None,
        };
        for (index, &step) in steps.iter().enumerate() {
            self.ask(&mut waiter, step, index);
        }
        self.state.of(peer).acquisitions.push(waiter);
        self.state.acquisitions += 1;
        self.parts.peers.add_to_backlog(peer);
        Ok(Some(request))
    }

    /// Starts a step whose result goes to one of a waiter's words.
    fn ask(&mut self, waiter: &mut Acquisition, step: Step, index: usize) {
        let word = waiter.words.as_mut_ptr().wrapping_add(index);
        // SAFETY: a waiter has three words, which it reads or frees only when `last` has retired.
        let started = unsafe {
            word.write(step.operand);
            self.start_step(waiter.channel, step, word, true)
        };
        // Only a broken channel refuses it, and `review` looks at that before any word.
        waiter.last = started.unwrap_or(waiter.last);
    }

    /// Lets the ranks that wait for a peer's locks look at them. Says whether any lock has moved.
    pub(super) fn advance_acquisitions(&mut self, peer: Peer) -> bool {
        let (mut waiters, mut moved) =
            (std::mem::take(&mut self.state.of(peer).acquisitions), false);
        waiters.retain_mut(|waiter| {
            let before = waiter.moved.0;
            let outcome = self.review(peer, waiter).transpose();
            moved |= outcome.is_some() || waiter.moved.0 != before;
            let Some(outcome) = outcome else {
                return true;
            };
            self.state.acquisitions -= 1;
            if let Err(error) = &outcome {
                self.abandon_lock(waiter.channel, error);
            }
            self.parts.requests.end(waiter.request, outcome.err());
            false
        });
        self.state.of(peer).acquisitions = waiters;
        moved
    }

    /// Gives something once a waiter has its lock.
    fn review(&mut self, peer: Peer, waiter: &mut Acquisition) -> Result<Option<()>> {
        if !self.has_retired(peer, waiter.last) {
            return Ok(None);
        }
        let is_mapped = self.mapped_lock(waiter.channel).is_some();
        if is_mapped {
            self.ask(waiter, READ_RETURNED, 2);
        }
        self.check_channel(waiter.channel)?;
        self.check_flow(waiter.channel)?;
        let (claim, ticket, returned) = (waiter.words[0], waiter.words[1], waiter.words[2]);
        if waiter.mode.admits(ticket, returned) {
            return Ok(Some(()));
        } else if let Some(suspect) = waiter.suspect.take().filter(|_| claim != 0) {
            self.check_channel(suspect)?;
        }
        self.check_lock(waiter.channel)?;
        let now = now();
        if returned != waiter.moved.0 {
            waiter.moved = (returned, now);
        }
        if let Some((member, channel)) = self.next_suspect(waiter, now) {
            waiter.suspect = Some(channel);
            self.ask(waiter, read_claim(member), 0);
        } else if !is_mapped && now >= waiter.next_look {
            let queue = PAUSE_PER_WRITER * writers_ahead(ticket, returned).max(1);
            waiter.next_look = now + queue.max((now - waiter.moved.1) / 8).min(LONGEST_PAUSE);
            self.ask(waiter, READ_RETURNED, 2);
        }
        Ok(None)
    }

    /// Once in each tick, goes through the members that have gone and may have left a claim. The
    /// dead come first, since the others may have left for that very reason.
    fn next_suspect(&self, waiter: &mut Acquisition, now: Duration) -> Option<(u32, Id)> {
        if now < waiter.audit.1 {
            return None;
        }
        let context = self.state.channels[waiter.channel].wanted.context();
        let members = &self.state.windows.get(&context)?.members;
        let faults = self.parts.peers.faults();
        while waiter.audit.0 < 2 * members.len() {
            let (pass, member) = (
                waiter.audit.0 / members.len(),
                waiter.audit.0 % members.len(),
            );
            waiter.audit.0 += 1;
            let channel = &self.state.channels[members[member]];
            let is_dead = faults.death(channel.peer).is_some();
            let has_left = channel.closing.received || faults.gone(channel.peer).is_some();
            if [is_dead, has_left && !is_dead][pass] {
                return Some((member as u32, members[member]));
            }
        }
        waiter.audit = (0, now + TICK);
        None
    }
}
