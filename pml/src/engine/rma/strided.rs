//! Puts and gets whose bytes lie in runs at the remote end.
//!
//! Mapped runs are copied. A few runs, or long ones, each go to the device, so that the target need
//! not help. Any others travel [in pieces](super::pieces) through the ring, many to a packet.
#![allow(unsafe_code)]

use std::sync::Arc;

use taglane_request::{Buffer, Bytes, Id, Packer, Runs, Space};
use taglane_transports::{Peer, Transfer};

use super::order;
use super::state::{Pieces, Rma, Shape, Stage};
use super::types::{Access, AccessNumber};
use crate::engine::peers::{Owner, Work};
use crate::error::Result;

/// The device takes this many runs whatever their length, and more only if they are this long on
/// average. An operation costs about as much as copying such a run through the ring.
const FEW_RUNS: usize = 16;
const LONG_RUN: usize = 1024;

/// Where both ends have gaps, the bytes pass through a block of this size. It stays in the first
/// cache, and is long enough that finding its place in each layout costs little.
const BLOCK: usize = 4096;

/// # Safety
/// The runs must lie in valid memory from `base`, and have the length of the access.
unsafe fn copy_mapped(runs: &Runs, base: *mut u8, access: &Access) {
    let (buffer, len) = (&access.buffer, access.buffer.len());
    // SAFETY: by the caller's contract and the buffer's.
    unsafe {
        match (buffer.as_ptr(), access.is_get) {
            (Some(local), true) => runs.pack(base, 0, Space::new(local, len)),
            (Some(local), false) => runs.unpack(base, 0, Bytes::new(local, len)),
            (None, is_get) => {
                let mut block = [0; BLOCK];
                for at in (0..len).step_by(BLOCK) {
                    let block = &mut block[..BLOCK.min(len - at)];
                    if is_get {
                        runs.pack(base, at, (&mut *block).into());
                        buffer.write(at, (&*block).into());
                    } else {
                        buffer.read(at, (&mut *block).into());
                        runs.unpack(base, at, (&*block).into());
                    }
                }
            }
        }
    }
    order::after_load();
}

impl Rma<'_> {
    /// As [`access`](Self::access), with no signal, for bytes that lie in `runs` from its offset.
    /// Panics unless those have the length of its buffer.
    pub fn access_runs(
        &mut self,
        id: Id,
        access: &Access,
        runs: &Arc<Runs>,
    ) -> Result<Option<AccessNumber>> {
        assert_eq!(runs.len(), access.buffer.len());
        if runs.is_empty() {
            return self.access(id, access);
        }
        self.check_access(id, access.offset, runs.extent())?;
        let channel = &self.state.channels[id];
        let peer = channel.peer;
        if let Some(data) = channel.remote.and_then(|end| end.data.mapped()) {
            // SAFETY: the runs were checked against the mapping, which lasts as long as the channel.
            unsafe { copy_mapped(runs, data.add(access.offset), access) };
            return Ok(self.notify_now(id, access));
        }
        let number = self.enqueue(id, access, Stage::Device);
        self.started(peer, number.0 - 1).pieces = Some(Pieces::new(Shape::Runs(Arc::clone(runs))));
        if self.post_runs(peer, number.0 - 1, runs).is_none() {
            self.emulate(peer, number.0 - 1);
        }
        Ok(Some(number))
    }

    /// Gives each run to the device, or else nothing.
    fn post_runs(&mut self, peer: Peer, number: u64, runs: &Runs) -> Option<()> {
        let (id, access) = self.started(peer, number).target();
        let channel = &self.state.channels[id];
        let is_worthwhile = runs.count() <= FEW_RUNS.max(runs.len() / LONG_RUN);
        let remote =
            (channel.remote?.data.remote).filter(|_| is_worthwhile && !channel.flow.denied)?;
        let mut buffer = access.buffer;
        if buffer.as_ptr().is_none() {
            let mut copy = self.copy_of(&buffer, !access.is_get).ok()?;
            // SAFETY: the access owns the copy, and leaves it alone while the device has it.
            buffer = unsafe { Buffer::contiguous(copy.as_mut_ptr(), copy.len()) };
            self.pieces(peer, number).copy = copy;
        }
        let local = self.local_region(peer, number, &buffer)?;
        let (mut local_offset, mut count) = (buffer.address() - local.base.addr(), 0);
        let mut submit = |work: Work| {
            (self.parts.peers).submit(work.on(access.rail), Owner::Access(number));
            count += 1;
        };
        runs.visit(0, runs.len(), |offset, len| {
            let transfer = Transfer {
                local,
                local_offset,
                remote,
                remote_offset: access.offset + offset,
                len,
            };
            submit(match access.is_get {
                true => Work::get(peer, transfer),
                false => Work::put(peer, Some(transfer), None),
            });
            local_offset += len;
            true
        });
        if !access.is_get && (access.remote || access.notification.is_some()) {
            submit(Work::flush(peer));
        } else if !access.is_get {
            self.note_unflushed(id);
        }
        self.pieces(peer, number).in_flight = count;
        Some(())
    }

    /// The device has finished with one run. After the last, gives the result of them all.
    pub(super) fn handle_run(
        &mut self,
        peer: Peer,
        number: u64,
        result: taglane_transports::Result<()>,
    ) -> Option<taglane_transports::Result<()>> {
        let access = self.started(peer, number).access;
        let pieces = self.pieces(peer, number);
        pieces.failure = pieces.failure.take().or(result.err());
        pieces.in_flight -= 1;
        if pieces.in_flight == 0 && pieces.failure.is_none() && access.is_get {
            access.buffer.write(0, pieces.copy[..].into());
        }
        (pieces.in_flight == 0).then(|| pieces.failure.take().map_or(Ok(()), Err))
    }
}
