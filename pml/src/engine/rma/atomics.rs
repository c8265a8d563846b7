//! Atomics on a remote end's elements, by the route of its window.
//!
//! Unless the window has a device, CPUs do them all: the origin's where the memory is mapped, and
//! otherwise the target's, which is asked [in pieces](super::pieces). A device's atomics are not
//! atomic with a CPU's, so a window that has one uses it even for the rank's own elements.
//!
//! A device takes its operations in any order. So the accesses to a peer take turns, and only the
//! elements of one are in flight together.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use taglane_request::{Buffer, Id};
use taglane_transports::Error::{Failed, Left};
use taglane_transports::{Atomic, AtomicOp, Peer, Width};

use super::state::{Element, Pieces, Rma, Shape, Stage, WhichRegion};
use super::types::{Access, AccessNumber};
use super::update::{Number, Operator, Update};
use crate::engine::peers::{AtomicPost, Owner, Work};
use crate::error::{Error, Result};

/// Operands up to this length are copied if nothing is fetched, so that their call need not wait.
pub const COPIED_OPERANDS: usize = 1024;

/// So many elements of an access are with the device at once. That hides a round trip, and more
/// would only fill its queue.
const ELEMENTS_IN_FLIGHT: usize = 32;

/// The CPU works through operands in a block of this many bytes on its stack.
pub(super) const BLOCK: usize = 512;

#[cold]
fn misfit(update: Update, access: &Access) -> Error {
    let (size, len, offset) = (update.number.size(), access.buffer.len(), access.offset);
    Error::Invalid(match len.is_multiple_of(size) {
        true => format!("the {size}-byte number at byte {offset} is not aligned in memory"),
        false => format!("{len} bytes are no whole number of {size}-byte numbers"),
    })
}

/// # Safety
/// `first` must be aligned, and valid for the length of the access.
#[inline(always)]
unsafe fn update_mapped(update: Update, first: *mut u8, access: &Access) {
    let (buffer, size) = (&access.buffer, update.number.size());
    let Some(value) = buffer.as_ptr().filter(|_| buffer.len() == size) else {
        // SAFETY: by the caller's contract.
        return unsafe { update_blocks(update, first, access) };
    };
    // SAFETY: by the caller's contract and the buffer's. It is written only if it is for a result.
    unsafe {
        let mut bytes = [0; 8];
        value.copy_to_nonoverlapping(bytes.as_mut_ptr(), size);
        update.apply_all(first, &mut bytes[..size]);
        if access.is_get {
            value.copy_from_nonoverlapping(bytes.as_ptr(), size);
        }
    }
}

/// # Safety
/// As for [`update_mapped`].
#[inline(never)]
unsafe fn update_blocks(update: Update, first: *mut u8, access: &Access) {
    let (mut block, len) = ([0; BLOCK], access.buffer.len());
    for at in (0..len).step_by(BLOCK) {
        let block = &mut block[..BLOCK.min(len - at)];
        access.buffer.read(at, (&mut *block).into());
        // SAFETY: by the caller's contract.
        unsafe { update.apply_all(first.add(at), block) };
        if access.is_get {
            access.buffer.write(at, (&*block).into());
        }
    }
}

/// The device's operation for an update, if any device could have one.
fn device_op(update: Update) -> Option<AtomicOp> {
    let is_signed = matches!(update.number, Number::I32 | Number::I64);
    Some(match update.operator {
        Operator::Read => AtomicOp::Read,
        Operator::Swap => AtomicOp::Swap,
        Operator::CompareSwap => AtomicOp::CompareSwap,
        _ if update.number.is_float() => return None,
        Operator::Add => AtomicOp::Add,
        Operator::And => AtomicOp::And,
        Operator::Or => AtomicOp::Or,
        Operator::Xor => AtomicOp::Xor,
        Operator::Min if is_signed => AtomicOp::SignedMin,
        Operator::Max if is_signed => AtomicOp::SignedMax,
        Operator::Min => AtomicOp::UnsignedMin,
        Operator::Max => AtomicOp::UnsignedMax,
    })
}

impl Rma<'_> {
    /// Starts an atomic on each element of a range of a remote end's data. The access's buffer has
    /// the operands, and if it is a get they are replaced by what the elements held. Gives `None`
    /// if it is done already.
    #[inline(always)]
    pub fn accumulate(
        &mut self,
        id: Id,
        access: &Access,
        update: Update,
    ) -> Result<Option<AccessNumber>> {
        self.check_access(id, access.offset, access.buffer.len())?;
        let skew = (self.state.channels[id].remote.as_ref()).map_or(0, |end| end.skew);
        if !((access.offset + skew) | access.buffer.len()).is_multiple_of(update.number.size()) {
            return Err(misfit(update, access));
        }
        self.route_update(id, access, update, WhichRegion::Data)
    }

    /// The fast path of that, for one element that the CPU can reach. It counts the traffic too.
    #[inline(always)]
    pub fn try_fetch_and_op(
        &mut self,
        id: Id,
        offset: usize,
        update: Update,
        operand: u64,
    ) -> Option<u64> {
        let (channel, size) = (self.state.channels.get(id)?, update.number.size());
        let (data, link) = (
            &channel.remote.as_ref()?.data,
            self.parts.peers.find_mut(channel.peer)?,
        );
        let element = data.mapped()?.wrapping_add(offset);
        let is_inside =
            offset.checked_add(size)? <= data.len && element.addr().is_multiple_of(size);
        let is_broken =
            channel.closing.received || link.is_closed() || self.parts.requests.is_closed();
        if !is_inside || is_broken || channel.atomics.device.is_some() {
            return None;
        }
        link.traffic().count_access(true, size);
        // SAFETY: it is aligned and inside the mapping, which lasts as long as the channel.
        Some(unsafe { update.apply(element, operand) })
    }

    /// As [`accumulate`](Self::accumulate), for a range that is known to be aligned and to lie
    /// inside a region.
    pub(super) fn update(
        &mut self,
        id: Id,
        access: &Access,
        update: Update,
        which: WhichRegion,
    ) -> Result<Option<AccessNumber>> {
        self.check_channel(id)?;
        self.route_update(id, access, update, which)
    }

    #[inline(always)]
    fn route_update(
        &mut self,
        id: Id,
        access: &Access,
        update: Update,
        which: WhichRegion,
    ) -> Result<Option<AccessNumber>> {
        let channel = &self.state.channels[id];
        let mapped = (channel.remote.as_ref()).and_then(|end| which.of(end).mapped());
        let Some(base) = mapped.filter(|_| channel.atomics.device.is_none()) else {
            return self.queue_update(id, *access, update, which).map(Some);
        };
        // SAFETY: the range is aligned and inside the mapping, which lasts as long as the channel.
        unsafe { update_mapped(update, base.add(access.offset), access) };
        Ok(access
            .notification
            .and_then(|_| self.notify_now(id, access)))
    }

    #[inline(never)]
    fn queue_update(
        &mut self,
        id: Id,
        mut access: Access,
        update: Update,
        which: WhichRegion,
    ) -> Result<AccessNumber> {
        let (mut pieces, len) = (
            Pieces::new(Shape::Update(update, which)),
            access.buffer.len(),
        );
        if !access.is_get && len <= COPIED_OPERANDS {
            pieces.copy = self.copy_of(&access.buffer, true)?;
            // SAFETY: the access owns the copy, and leaves it alone until it retires.
            access.buffer = unsafe { Buffer::contiguous(pieces.copy.as_mut_ptr(), len) };
        }
        let peer = self.state.channels[id].peer;
        let number = self.enqueue(id, &access, Stage::Device);
        self.started(peer, number.0 - 1).pieces = Some(pieces);
        if len == 0 {
            self.end_access(peer, number.0 - 1, None);
        } else if self.state.channels[id].atomics.device.is_none() {
            self.emulate(peer, number.0 - 1);
        } else {
            self.state.of(peer).turns.updates.push_back(number.0 - 1);
            if self.state.of(peer).turns.updates.len() == 1 {
                self.start_oldest_update(peer);
            }
        }
        Ok(number)
    }
}

// The device's route. The oldest of a peer's `updates` is the one that runs.
impl Rma<'_> {
    fn start_oldest_update(&mut self, peer: Peer) {
        while let Some(&number) = self.state.of(peer).turns.updates.front() {
            if let Some(error) = self.parts.peers.faults().failure(peer).cloned() {
                self.state.of(peer).turns.updates.pop_front();
                self.end_access(peer, number, Some(error));
                continue;
            }
            // No element is in flight, and the vector never grows while one is.
            let elements = &mut self.state.of(peer).turns.elements;
            elements.clear();
            elements.reserve(ELEMENTS_IN_FLIGHT);
            while self.state.of(peer).turns.elements.len() < ELEMENTS_IN_FLIGHT
                && let Some(element) = self.next_element(peer, number)
            {
                self.state.of(peer).turns.elements.push(element);
                let slot = self.state.of(peer).turns.elements.len() - 1;
                self.post_element(peer, number, slot);
            }
            return;
        }
    }

    /// Takes the next element of an access that has not been posted, if there is one.
    fn next_element(&mut self, peer: Peer, number: u64) -> Option<Element> {
        let (channel, access) = self.started(peer, number).target();
        let pieces = self.pieces(peer, number);
        let (&Shape::Update(update, which), at) = (&pieces.shape, pieces.begun) else {
            unreachable!("only atomics have elements")
        };
        if at == access.buffer.len() || pieces.failure.is_some() {
            return None;
        }
        let (mut bytes, size) = ([0; 8], update.number.size());
        pieces.begun += size;
        access.buffer.read(at, (&mut bytes[..size]).into());
        let operand = update.number.read(&bytes[..size]);
        let width = [Width::Bits32, Width::Bits64][size / 8];
        let (device, remote) = self.state.channels[channel].device_target(which)?;
        let offered = self.parts.peers.device_at(device).capabilities().atomics;
        let native = device_op(update).filter(|&op| offered.has(width, op));
        let atomic = Atomic {
            remote,
            offset: access.offset + at,
            width,
            op: native.unwrap_or(AtomicOp::CompareSwap),
            // A loop of compare-and-swap first guesses that the element is zero.
            operand: native.map_or(update.result(0, operand), |_| operand),
            compare: native.map_or(0, |_| update.expected & width.mask()),
        };
        Some(Element {
            post: AtomicPost::new(device, atomic),
            at,
            operand,
            update,
            is_loop: native.is_none(),
        })
    }

    fn post_element(&mut self, peer: Peer, number: u64, slot: usize) {
        self.pieces(peer, number).in_flight += 1;
        let elements = self.state.of(peer).turns.elements.as_mut_ptr();
        // SAFETY: the slot is in the vector, and stays there untouched until its operation ends.
        let work = unsafe {
            Work::atomic(
                peer,
                NonNull::new_unchecked(&raw mut (*elements.add(slot)).post),
            )
        };
        self.parts.peers.submit(work, Owner::Element(slot));
    }

    /// The device has finished with one element of the running access.
    pub fn handle_element(
        &mut self,
        peer: Peer,
        slot: usize,
        result: taglane_transports::Result<()>,
    ) {
        let queues = self.state.of(peer);
        // SAFETY: the slot is in the vector, and the device has finished with it, though not with
        // the others.
        let element = unsafe { &mut *queues.turns.elements.as_mut_ptr().add(slot) };
        let (number, update, old) = (queues.turns.updates[0], element.update, element.post.old);
        let (device, new) = (element.post.device, update.result(old, element.operand));
        self.pieces(peer, number).in_flight -= 1;
        if let Err(cause) = result {
            self.pieces(peer, number).failure.get_or_insert(cause);
        } else if element.is_loop && old != element.post.atomic.compare && new != old {
            (element.post.atomic.compare, element.post.atomic.operand) = (old, new);
            return self.post_element(peer, number, slot);
        } else {
            let (access, mut bytes) = (self.started(peer, number).access, [0; 8]);
            let bytes = &mut bytes[..update.number.size()];
            update.number.write(old, bytes);
            if access.is_get {
                access.buffer.write(element.at, (&*bytes).into());
            }
            if let Some(next) = self.next_element(peer, number) {
                *element = next;
                return self.post_element(peer, number, slot);
            }
        }
        if self.pieces(peer, number).in_flight == 0 {
            let failure = self.pieces(peer, number).failure.take();
            let peers = &mut self.parts.peers;
            let error = failure.map(|cause| match cause {
                Left | Failed(_) if peers.link(peer).device() == device => {
                    peers.break_link(peer, cause)
                }
                _ => peers.device_at(device).error(peer, cause),
            });
            self.state.of(peer).turns.updates.pop_front();
            self.end_access(peer, number, error);
            self.start_oldest_update(peer);
        }
    }
}
