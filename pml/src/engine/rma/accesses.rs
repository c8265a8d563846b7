//! Puts, gets and flushes through a channel: by a copy, by the device, or emulated over the ring.
//!
//! The accesses to one peer run at once and retire in order. A flush begins only when all before
//! it have retired, because a put may be denied late and must then be emulated first.
//! Notifications leave as their accesses retire, and so keep their order too.
#![allow(unsafe_code)]

use taglane_request::{Buffer, Bytes, Flags, Id, Space};
use taglane_tag::Envelope;
use taglane_transports::Error::{Denied, Exhausted};
use taglane_transports::{Peer, Protection, Region, Transfer};

use super::order;
use super::state::{Pieces, Rma, Stage, Started};
use super::types::{Access, AccessNumber, Form, Notification, RemoteEnd, Signal};
use crate::engine::peers::channel::word::Word;
use crate::engine::peers::{Owner, Work};
use crate::engine::proto::send;
use crate::engine::requests::{Extent, Mode, Request, Role, State};
use crate::error::{Error, Result};

/// With this many accesses to a peer under way, a further one waits. No device queue is deeper, so
/// more would only take memory.
pub const MOST_ACCESSES: usize = 1024;

/// Does an access by plain copies and stores, if all that it touches is mapped.
#[inline(always)]
fn copy_mapped(remote: &RemoteEnd, access: &Access) -> bool {
    let len = access.buffer.len();
    let (data, words) = (remote.data.mapped(), remote.words.mapped());
    if len > 0 && data.is_none() || access.signal.is_some() && words.is_none() {
        return false;
    }
    if let Some(data) = data {
        // SAFETY: the range was checked against the mapping, which lasts as long as the channel.
        unsafe {
            let there = data.add(access.offset);
            match (access.is_get, access.buffer.as_ptr().filter(|_| len == 8)) {
                (true, Some(word)) => order::load(there, word, 8),
                (false, Some(word)) => order::store(word, there, 8),
                (true, None) => {
                    access.buffer.write(0, Bytes::new(there, len));
                    order::after_load();
                }
                (false, None) => access.buffer.read(0, Space::new(there, len)),
            }
        }
    }
    if let (Some(signal), Some(words)) = (access.signal, words) {
        // SAFETY: as above, and fronts align their words. It publishes the bytes just copied.
        unsafe { Word::at(words, signal.offset) }.publish(signal.value);
    }
    true
}

#[cold]
fn out_of_bounds(rank: Peer, offset: usize, len: usize, size: usize) -> Error {
    Error::Invalid(format!(
        "{len} bytes at byte {offset} are outside the {size} bytes of rank {rank}"
    ))
}

// What fronts call.
impl Rma<'_> {
    /// Checks that a paired channel is open, and that a range lies inside its remote end's data.
    #[inline(always)]
    pub fn check_access(&self, id: Id, offset: usize, len: usize) -> Result<()> {
        self.check_channel(id)?;
        let channel = &self.state.channels[id];
        let size = channel.remote.as_ref().map_or(0, |remote| remote.data.len);
        match offset <= size && len <= size - offset {
            true => Ok(()),
            false => Err(out_of_bounds(channel.peer, offset, len, size)),
        }
    }

    /// Starts an access of any form through a paired channel. Gives `None` if it is done already.
    #[inline(always)]
    pub fn start(
        &mut self,
        id: Id,
        access: &Access,
        form: Form<'_>,
    ) -> Result<Option<AccessNumber>> {
        match form {
            Form::Plain => self.access(id, access),
            Form::Runs(runs) => self.access_runs(id, access, runs),
            Form::Atomic(update) => self.accumulate(id, access, update),
        }
    }

    /// Starts a put or get of one range through a paired channel. Gives `None` if it is done already.
    #[inline(always)]
    pub fn access(&mut self, id: Id, access: &Access) -> Result<Option<AccessNumber>> {
        self.check_access(id, access.offset, access.buffer.len())?;
        let channel = &self.state.channels[id];
        let (peer, Some(remote)) = (channel.peer, &channel.remote) else {
            return Err(Error::Stale);
        };
        if let Some(Signal { offset, .. }) =
            access.signal.filter(|s| s.offset + 8 > remote.words.len)
        {
            return Err(out_of_bounds(peer, offset, 8, remote.words.len));
        }
        if !copy_mapped(remote, access) {
            let number = self.enqueue(id, access, Stage::Device);
            self.begin(peer, number.0 - 1);
            return Ok(Some(number));
        }
        Ok(self.notify_now(id, access))
    }

    /// Tells the peer of an access that has been done in its mapped memory. Gives a number if its
    /// notification has to wait.
    #[inline(always)]
    pub(super) fn notify_now(&mut self, id: Id, access: &Access) -> Option<AccessNumber> {
        let (channel, peers) = (&self.state.channels[id], &mut self.parts.peers);
        // The notification is borrowed, not copied. A copy would load it with wider instructions
        // than stored it, which defeats store forwarding: the CPU would wait for all earlier
        // stores, the put's among them, before it asked for the ring's cache line.
        let Some(note) = &access.notification else {
            peers.notify_if_idle(channel.peer);
            return None;
        };
        let address = self
            .parts
            .matcher
            .contexts()
            .address(note.context, note.rank, note.tag);
        let address = address.filter(|_| channel.flow.pending == 0);
        // SAFETY: the bytes outlive the send, which only reads them, at once or not at all.
        let extent =
            unsafe { Buffer::contiguous(note.extent.0.as_ptr().cast_mut(), Extent::BYTES) };
        let sent = address.is_some_and(|(peer, to)| peers.send_direct(peer, to, &extent));
        (!sent).then(|| self.enqueue(id, access, Stage::Done))
    }

    /// Starts a flush of a channel, which ends when all its earlier accesses are visible at the
    /// peer and their notifications are sent. Then it sends its own. Gives `None` if it has nothing
    /// to do.
    #[inline]
    pub fn flush_channel(
        &mut self,
        id: Id,
        notification: Option<Notification>,
    ) -> Result<Option<AccessNumber>> {
        let flow = &self.state.channels[id].flow;
        if !flow.unflushed && flow.pending == 0 && notification.is_none() {
            return Ok(None);
        }
        self.parts.requests.check_open()?;
        let mut flush = Access::EMPTY;
        flush.notification = notification;
        Ok(Some(self.enqueue(id, &flush, Stage::Flush)))
    }

    /// Once a channel has no access under way, whether any has failed.
    #[inline]
    pub fn channel_outcome(&self, id: Id) -> Option<Result<()>> {
        (self.state.channels[id].flow.pending == 0).then(|| self.check_flow(id))
    }

    /// The first error of a channel's accesses so far.
    #[inline]
    pub fn check_flow(&self, id: Id) -> Result<()> {
        let flow = &self.state.channels[id].flow;
        flow.failure.as_ref().map_or(Ok(()), |error| {
            flow.reported.set(true);
            Err(error.clone())
        })
    }

    /// Whether an access, and every earlier one to its peer, has ended.
    #[inline]
    pub fn has_retired(&self, peer: Peer, number: AccessNumber) -> bool {
        number.0 <= self.state.find(peer).map_or(0, |queues| queues.retired)
    }

    /// Whether another access to a peer would have to wait for resources. With `strictly`, a full
    /// device queue or ring counts too.
    #[inline]
    pub fn is_congested(&mut self, peer: Peer, strictly: bool) -> bool {
        let queues = self.state.of(peer);
        queues.accesses.len() >= MOST_ACCESSES
            || strictly
                && (!queues.emulating.is_empty()
                    || self.parts.peers.link(peer).backlog().is_stalled())
    }
}

// The steps of an access. Each is named by its peer and by how many came before it.
impl Rma<'_> {
    /// Moves a peer's accesses and packets on. Says whether any access began or ended.
    #[inline(never)]
    pub fn advance(&mut self, peer: Peer) -> bool {
        let mut moved = self.fire_triggers(peer);
        // The peer can make nothing of a channel's packets before it has the offer.
        if self.write_pairing(peer) {
            moved |= self.retire(peer);
            self.write_emulated(peer);
            self.write_answers(peer);
        }
        self.write_advisories(peer);
        moved |= self.retire(peer);
        moved | (!self.state.of(peer).acquisitions.is_empty() && self.advance_acquisitions(peer))
    }

    #[inline(never)]
    pub(super) fn enqueue(&mut self, channel: Id, access: &Access, stage: Stage) -> AccessNumber {
        self.state.channels[channel].flow.pending += 1;
        let peer = self.state.channels[channel].peer;
        if let Some(region) = access.region {
            self.hold_region(region);
        }
        let contexts = self.parts.matcher.contexts();
        let address = |note: Notification| {
            let (_, envelope) = contexts.address(note.context, note.rank, note.tag)?;
            Some((envelope, note.extent))
        };
        let queues = self.state.of(peer);
        queues.accesses.push_back(Started {
            channel,
            access: *access,
            stage,
            request: None,
            notification: access.notification.and_then(address),
            pinned: None,
            error: None,
            reported: false,
            covers_puts: false,
            pieces: None,
        });
        self.parts.peers.add_to_backlog(peer);
        self.parts.peers.request_dispatch();
        AccessNumber(queues.retired + queues.accesses.len() as u64)
    }

    pub(super) fn started(&mut self, peer: Peer, number: u64) -> &mut Started {
        (self.state.of(peer).started(number)).expect("the access has not retired")
    }

    pub(super) fn pieces(&mut self, peer: Peer, number: u64) -> &mut Pieces {
        (self.started(peer, number).pieces.as_mut()).expect("the access is in pieces")
    }

    /// Gives an access to the device, or else to the ring.
    #[inline(never)]
    fn begin(&mut self, peer: Peer, number: u64) {
        let (channel, access) = self.started(peer, number).target();
        if access.buffer.is_empty() && access.signal.is_none() {
            return self.end_access(peer, number, None);
        }
        let Some(mut work) = self.device_work(peer, number) else {
            return self.emulate(peer, number);
        };
        if !access.is_get && (access.remote || access.notification.is_some()) {
            work = work.flushed();
        } else if !access.is_get {
            self.note_unflushed(channel);
        }
        self.started(peer, number).stage = Stage::Device;
        (self.parts.peers).submit(work.on(access.rail), Owner::Access(number));
    }

    fn device_work(&mut self, peer: Peer, number: u64) -> Option<Work> {
        let (channel, access) = self.started(peer, number).target();
        let channel = &self.state.channels[channel];
        let (end, denied, buffer) = (channel.remote?, channel.flow.denied, access.buffer);
        let signal = match access.signal {
            None => None,
            Some(signal) => Some(taglane_transports::Signal {
                remote: end.words.remote?,
                offset: signal.offset,
                value: signal.value,
                trailing: signal.trailing,
                verified: signal.verified,
            }),
        };
        if buffer.is_empty() {
            return Some(Work::put(peer, None, signal));
        }
        let (remote, start) = (end.data.remote.filter(|_| !denied)?, buffer.as_ptr()?);
        let local = self.local_region(peer, number, &buffer)?;
        let transfer = Transfer {
            local,
            local_offset: start.addr() - local.base.addr(),
            remote,
            remote_offset: access.offset,
            len: buffer.len(),
        };
        Some(match access.is_get {
            true => Work::get(peer, transfer),
            false => Work::put(peer, Some(transfer), signal),
        })
    }

    /// The registration of an access's bytes, which are one run: its region's, or else its own.
    pub(super) fn local_region(
        &mut self,
        peer: Peer,
        number: u64,
        bytes: &Buffer,
    ) -> Option<Region> {
        let access = self.started(peer, number).access;
        if let Some(region) = access.region {
            return self.registration(region, peer);
        }
        let needs = match access.is_get {
            true => Protection::ReadWrite,
            false => Protection::Read,
        };
        let pinned = self.parts.peers.device(peer).pin(bytes, needs)?;
        Some(self.started(peer, number).pinned.insert(pinned).0)
    }

    /// The device has finished with an access, or with one of its runs.
    pub fn handle_ended(
        &mut self,
        peer: Peer,
        number: u64,
        result: taglane_transports::Result<()>,
    ) {
        let result = match self.started(peer, number).pieces {
            Some(_) => self.handle_run(peer, number, result),
            None => Some(result),
        };
        let Some(result) = result else {
            return;
        };
        let started = self.started(peer, number);
        let (channel, has_bytes) = (started.channel, !started.access.buffer.is_empty());
        if let Some(pinned) = started.pinned.take() {
            self.parts.peers.device(peer).unpin(pinned);
        }
        match result {
            Err(cause @ (Denied(_) | Exhausted(_))) if has_bytes => {
                self.state.channels[channel].flow.denied |= matches!(cause, Denied(_));
                self.emulate(peer, number);
            }
            _ => {
                let error = (result.err()).map(|cause| self.parts.peers.break_link(peer, cause));
                self.end_access(peer, number, error);
            }
        }
    }

    /// An access no longer uses its local bytes.
    pub(super) fn end_access(&mut self, peer: Peer, number: u64, error: Option<Error>) {
        let started = self.started(peer, number);
        (started.stage, started.error) = (Stage::Done, error.clone());
        let request = started.request.take_if(|_| started.notification.is_none());
        self.started(peer, number).reported |= self.end_request(request, error);
    }

    /// Takes the oldest accesses through the steps that must be in order. Says whether any moved.
    fn retire(&mut self, peer: Peer) -> bool {
        std::iter::from_fn(|| self.step_oldest(peer).then_some(())).count() != 0
    }

    fn step_oldest(&mut self, peer: Peer) -> bool {
        let queues = self.state.of(peer);
        let (number, is_offered) = (queues.retired, queues.pairing.is_empty());
        let Some(&Started { channel, stage, .. }) = queues.accesses.front() else {
            return false;
        };
        let failure = |rma: &Self| rma.parts.peers.faults().failure(peer).cloned();
        match stage {
            Stage::Device | Stage::Emulated(_) => return false,
            Stage::Flush | Stage::Ordered | Stage::Close if failure(self).is_some() => {
                let unflushed = std::mem::take(&mut self.state.channels[channel].flow.unflushed);
                self.started(peer, number).covers_puts = unflushed;
                self.end_access(peer, number, failure(self));
            }
            Stage::Flush if std::mem::take(&mut self.state.channels[channel].flow.unflushed) => {
                let started = self.started(peer, number);
                (started.stage, started.covers_puts) = (Stage::Device, true);
                (self.parts.peers).submit(Work::flush(peer), Owner::Access(number));
            }
            Stage::Flush => {
                let failure = self.state.channels[channel].flow.failure.clone();
                self.end_access(peer, number, failure);
            }
            Stage::Ordered => self.begin(peer, number),
            Stage::Close if is_offered && self.write_close(channel) => {
                self.end_access(peer, number, None)
            }
            Stage::Close => return false,
            Stage::Done => {
                let started = self.started(peer, number);
                let notification = started.notification.take();
                let Some(note) = notification.filter(|_| started.error.is_none()) else {
                    self.retire_oldest(peer);
                    return true;
                };
                match failure(self).map_or_else(|| self.queue_notification(peer, note), Err) {
                    Ok(send) => self.started(peer, number).stage = Stage::Notifying(send),
                    Err(error) => self.end_access(peer, number, Some(error)),
                }
            }
            Stage::Notifying(send) => {
                let requests = &mut self.parts.requests;
                // A send in a handshake has told its receiver of the notification, and only waits
                // for a match because that receiver throttles this rank. It counts as having left.
                if requests.is_active(send)
                    && !matches!(requests[send].state(), State::Handshake(_))
                {
                    return false;
                }
                let error = requests.outcome(send).err().filter(|e| *e != Error::Active);
                requests.free(send);
                self.end_access(peer, number, error);
            }
        }
        true
    }

    /// Queues a message, which `progress` writes just after it has advanced this part.
    fn queue_notification(
        &mut self,
        peer: Peer,
        (envelope, extent): (Envelope, Extent),
    ) -> Result<Id> {
        let role = Role::Send(envelope, Mode::Standard);
        let request = Request::new(
            Flags::ACTIVE | Flags::NOTIFICATION,
            peer,
            role,
            Buffer::EMPTY,
        );
        let id = self.parts.requests.create_owed(request)?;
        let kept = self.parts.requests.keep_extent(id, extent, (0, 0));
        let queued = kept.and_then(|()| send::queue(self.parts, id, peer));
        queued.inspect_err(|_| self.parts.requests.destroy(id))?;
        Ok(id)
    }

    fn retire_oldest(&mut self, peer: Peer) {
        let queues = self.state.of(peer);
        let Some(oldest) = queues.accesses.pop_front() else {
            return;
        };
        queues.retired += 1;
        let is_reported = self.end_request(oldest.request, oldest.error.clone()) || oldest.reported;
        let is_lost = oldest.error.is_some() && oldest.is_undelivered(&self.state.channels);
        self.state.lock_accesses += u64::from(oldest.is_on_lock());
        if let Some(pieces) = oldest.pieces {
            self.state.copies.recycle(pieces.copy);
        }
        let flow = &mut self.state.channels[oldest.channel].flow;
        flow.pending -= 1;
        if let Some(error) = oldest.error {
            flow.failure.get_or_insert(error);
            let counted = self.counting_channel(oldest.channel);
            let flow = &mut self.state.channels[counted].flow;
            flow.lost_puts += usize::from(is_lost && !oldest.covers_puts);
            flow.unconfirmed |= is_lost && oldest.covers_puts;
            flow.reported.set(flow.reported.get() || is_reported);
        }
        if let Some(region) = oldest.access.region {
            self.drop_region(region);
        }
        self.advance_closing(oldest.channel);
    }
}
