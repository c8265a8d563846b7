//! What the channels of one window have in common: its members, the route of its atomics, and the
//! regions that are attached to it.
//!
//! A rank that first touches a peer's attached region opens a channel that names an address. The
//! peer answers with a channel that shows the region there, or refuses. To detach a region is to
//! close those channels, so it is free only when no rank has a key to it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use taglane_request::{Buffer, Id};
use taglane_tag::Context;
use taglane_transports::Peer;

use super::state::{Attachment, RemoteOffer, Rma, WhichRegion, WindowState};
use super::ticket::{READ_RETURNED, lock_bytes};
use super::types::{Access, AccessNumber, MemoryRegion, Offer, Purpose};
use crate::error::Result;

impl Rma<'_> {
    /// Records the window of a context, before any of its channels opens. With `prefers_device`,
    /// they get ready to use the atomics of the device that reaches its other hosts.
    pub fn open_window(&mut self, context: Context, prefers_device: bool) {
        let members = self.parts.matcher.contexts().members(context).iter();
        let device = prefers_device.then(|| self.parts.peers.atomic_device(members));
        let window = WindowState {
            members: Vec::new(),
            device: device.flatten(),
            attached: BTreeMap::new(),
        };
        self.state.windows.insert(context, window);
    }

    /// Forgets a window, whose attached regions are closed to all.
    pub fn close_window(&mut self, context: Context) {
        let window = self.state.windows.remove(&context);
        for attachment in window.into_iter().flat_map(|w| w.attached.into_values()) {
            (attachment.channels.into_iter()).for_each(|id| self.close_channel(id));
        }
    }

    /// Takes a paired channel as that of a window's next member, whose lock ends its words. Says
    /// whether the window's device, if it has one, reaches that member's memory.
    pub fn add_member(&mut self, id: Id) -> Result<bool> {
        let channel = &mut self.state.channels[id];
        let context = channel.wanted.context();
        let size = self.parts.matcher.contexts().members(context).size();
        let end = channel.remote.expect("the channel is paired");
        let start = end.words.mapped().map_or(0, |words| words.addr());
        let lock = end.words.len.checked_sub(lock_bytes(size));
        channel.atomics.lock = lock.filter(|lock| (lock | start).is_multiple_of(8));
        if channel.atomics.lock.is_none() {
            return Err(self.reject_remote_end(id, "its window has no lock"));
        }
        let window = (self.state.windows.get_mut(&context)).expect("the window is open");
        window.members.push(id);
        channel.atomics.device = window.device;
        let reaches = |which| channel.device_target(which).is_some();
        Ok(reaches(WhichRegion::Words)
            && (end.data.len == 0 || reaches(WhichRegion::Data) && end.skew == 0))
    }

    /// Reads this rank's own lock and first element through its window's device. A device may take a
    /// registration and deny atomics on it, and only trying shows that. Gives the last access.
    ///
    /// # Safety
    /// `scratch` must be two words, valid and otherwise unused until that access has retired.
    pub unsafe fn try_device(&mut self, id: Id, scratch: *mut u64) -> Option<AccessNumber> {
        let channel = &self.state.channels[id];
        let (lock, len) = (channel.atomics.lock?, channel.remote?.data.len);
        let mut update = READ_RETURNED.update;
        update.number = super::update::Number::U32;
        let mut last = None;
        let places = [(WhichRegion::Words, lock), (WhichRegion::Data, 0)];
        for (which, offset) in places.into_iter().take(1 + usize::from(len >= 4)) {
            // SAFETY: by the caller's contract.
            let word = unsafe { Buffer::contiguous(scratch.add(which as usize).cast(), 4) };
            let (is_get, access) = (true, Access::put(word, None, offset));
            let started = self.update(id, &Access { is_get, ..access }, update, which);
            last = started.ok().flatten().or(last);
        }
        last
    }

    /// Says whether those reads succeeded, once they have retired, and forgets their failure.
    pub fn end_trial(&mut self, id: Id) -> bool {
        self.state.channels[id].flow.failure.take().is_none()
    }

    /// Leaves a window's atomics to the CPUs, because not every member can use its device.
    pub fn forgo_device(&mut self, context: Context) {
        let window = (self.state.windows.get_mut(&context)).expect("the window is open");
        window.device = None;
        for id in window.members.clone() {
            self.state.channels[id].atomics.device = None;
            let imports = std::mem::take(&mut self.state.channels[id].atomics.imports);
            self.close_imports(imports);
        }
    }

    /// The device for which a channel needs keys of its own, since its peer is linked by another.
    pub(super) fn second_device(&mut self, id: Id) -> Option<usize> {
        let channel = &self.state.channels[id];
        let is_window = channel.wanted.purpose() == Purpose::Window;
        let window = (self.state.windows.get(&channel.wanted.context())).filter(|_| is_window)?;
        (window.device).filter(|&device| device != self.parts.peers.link(channel.peer).device())
    }
}

// Attached regions.
impl Rma<'_> {
    /// Shows a region to whoever asks for an address from `start` on. Its owner must detach it, or
    /// close the window, before it drops the region.
    pub fn attach_region(&mut self, context: Context, start: usize, region: MemoryRegion) {
        let window = (self.state.windows.get_mut(&context)).expect("the window is open");
        let channels = Vec::new();
        window
            .attached
            .insert(start, Attachment { region, channels });
    }

    /// Closes the region at `start` to all. Gives the channels of those that had asked for it.
    pub fn detach_region(&mut self, context: Context, start: usize) -> Vec<Id> {
        let window = self.state.windows.get_mut(&context);
        let attachment = window.and_then(|window| window.attached.remove(&start));
        let channels = attachment.map_or(Vec::new(), |attachment| attachment.channels);
        channels.iter().for_each(|&id| self.close_channel(id));
        channels
    }

    /// Whether the remote end of a closed channel may still touch its memory.
    pub fn is_closing(&self, id: Id) -> bool {
        self.state.channels.get(id).is_some()
    }

    /// Why the peer of such a channel will never promise to leave it alone, if this rank has given
    /// that peer up although it may be alive.
    pub fn check_closing(&self, id: Id) -> Result<()> {
        let channel = &self.state.channels[id];
        let gone = self.parts.peers.faults().gone(channel.peer);
        (gone.filter(|_| channel.flow.pending == 0).cloned()).map_or(Ok(()), Err)
    }

    /// Has the next flush of a channel wait for every earlier access to its peer, through any.
    pub fn widen_flush(&mut self, id: Id) {
        self.state.channels[id].flow.unflushed = true;
    }

    /// Says which member's channel covers the puts of one to an attached region.
    pub fn set_member(&mut self, id: Id, member: Id) {
        self.state.channels[id].flow.member = Some(member);
    }

    /// The channel that counts another's lost puts.
    #[inline]
    pub(super) fn counting_channel(&self, id: Id) -> Id {
        let member = self.state.channels[id].flow.member;
        (member.filter(|&member| self.state.channels.get(member).is_some())).unwrap_or(id)
    }

    /// Notes that the device has been given a put that only a flush can confirm.
    #[inline]
    pub(super) fn note_unflushed(&mut self, id: Id) {
        for id in [id, self.counting_channel(id)] {
            self.state.channels[id].flow.unflushed = true;
        }
    }

    /// Answers a peer that asks for the region at an address.
    pub(super) fn handle_lookup(&mut self, peer: Peer, theirs: RemoteOffer) {
        let (context, address) = (theirs.name.context(), theirs.parameters[0] as usize);
        let is_member = |window: &&WindowState| {
            let member = window.members.get(theirs.parameters[1] as usize);
            member.is_some_and(|&id| self.state.channels.get(id).is_some_and(|c| c.peer == peer))
        };
        let window = self.state.windows.get(&context).filter(is_member);
        let found = window.and_then(|window| window.attached.range(..=address).next_back());
        let found = found.map(|(&start, attachment)| (start, attachment.region));
        let Some((start, region)) = found.filter(|(start, region)| address - start < region.len)
        else {
            return self.queue_refusal(peer, theirs.id);
        };
        let offer = Offer {
            purpose: Purpose::Attached,
            parameters: &[start as u64],
            data: Some(region),
            words: None,
        };
        let Ok(id) = self.add_channel(peer, theirs.name, offer) else {
            return self.queue_refusal(peer, theirs.id);
        };
        self.queue_offer(peer, id, theirs.name.with(offer.purpose), offer);
        self.pair(id, theirs);
        let window = self.state.windows.get_mut(&context);
        if let Some(attachment) = window.and_then(|window| window.attached.get_mut(&start)) {
            attachment.channels.push(id);
        }
    }
}
