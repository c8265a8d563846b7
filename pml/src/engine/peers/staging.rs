//! What a link has only when its peer's inbox is not mapped.
//!
//! Packets then gather in a staging ring at the sender, with the layout of the peer's data ring,
//! and each batch travels as one put. A send completes with the put of its batch, since its owner
//! may make no call after that.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use taglane_request::Id;
use taglane_transports::{Region, Remote, Signal, Transfer, Transport};

use super::channel::Frame;
use super::stillness::Stillness;

/// The most memory for copies of sends to one peer that is still connecting. More would let a
/// sender run further ahead of a late peer; past it, sends wait as they do for a full ring.
const EARLY_BYTES: usize = 1 << 20;

/// After this many ticks with nothing sent, the peer is told to stop polling. Fewer would take an
/// idle ring out of its loop sooner, and cost more messages a doorbell and a flush.
const TICKS_TO_PARK: u8 = 10;

/// A batch that has been given to the device.
#[derive(Debug)]
struct Batch {
    position: u32,
    /// How many sends it completes.
    sends: usize,
    succeeded: Option<bool>,
}

/// How far a connection has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// No put has completed, so the next may need a call by the peer. The bytes are those that
    /// copies of sends have cost meanwhile.
    Connecting {
        copied: usize,
        awaited: bool,
    },
    Established,
    /// A batch was lost. The peer reads batches in order, so it will read no later one.
    Failed,
}

#[derive(Debug)]
pub struct Staging {
    own_inbox: Region,
    ring: Region,
    /// The peer's inbox, once its greeting has come.
    inbox: Option<Remote>,
    /// The sends of the batches in flight, and then `unsealed` more of the open batch.
    sends: VecDeque<Id>,
    unsealed: usize,
    batches: VecDeque<Batch>,
    phase: Phase,
    /// Of the writer, in ticks.
    idle: Stillness,
    /// This rank has promised a doorbell before it sends again.
    parked: bool,
    /// The reader's position just after the peer made that promise.
    peer_parked_at: Option<u32>,
}

impl Staging {
    pub(super) fn new(own_inbox: Region, ring: Region) -> Self {
        Self {
            own_inbox,
            ring,
            inbox: None,
            sends: VecDeque::new(),
            unsealed: 0,
            batches: VecDeque::new(),
            phase: Phase::Connecting {
                copied: 0,
                awaited: false,
            },
            idle: Stillness::default(),
            parked: false,
            peer_parked_at: None,
        }
    }

    /// Gives its memory back to the transport that made it.
    ///
    /// # Safety
    /// Neither its link, nor an operation, nor the peer may use that memory again.
    pub(super) unsafe fn free(&mut self, transport: &mut dyn Transport) {
        // SAFETY: all three are live until now; the rest is the contract.
        unsafe {
            self.inbox.take().inspect(|&inbox| transport.forget(inbox));
            transport.release(self.ring);
            transport.release(self.own_inbox);
        }
    }

    pub fn is_greeted(&self) -> bool {
        self.inbox.is_some()
    }

    /// Takes in the peer's inbox, and gives the memory of a staging ring of at least `len` bytes.
    pub(super) fn open(
        &mut self,
        inbox: Remote,
        len: usize,
        transport: &mut dyn Transport,
    ) -> taglane_transports::Result<*mut u8> {
        self.inbox = Some(inbox);
        if self.ring.len < len {
            let unused = std::mem::replace(&mut self.ring, transport.allocate(len)?);
            // SAFETY: nothing is staged before the greeting, and no peer has this region's key.
            unsafe { transport.release(unused) };
        }
        Ok(self.ring.base)
    }

    /// The signal that writes a word of the peer's inbox.
    pub(super) fn signal(&self, offset: usize, value: u64) -> Option<Signal> {
        let (remote, trailing) = (self.inbox?, false);
        Some(Signal {
            remote,
            offset,
            value,
            trailing,
            verified: false,
        })
    }

    /// Has a send whose last byte is in the open batch complete with that batch.
    pub fn add_send(&mut self, id: Id) {
        self.sends.push_back(id);
        self.unsealed += 1;
    }

    /// Records a batch that the writer has sealed at `position`, and gives its put.
    pub(super) fn seal(&mut self, frame: Frame, position: u32) -> Option<(Transfer, Signal)> {
        let mut signal = self.signal(frame.signal_offset, frame.signal)?;
        // The reader checks the batch's stamp.
        signal.verified = true;
        let (sends, succeeded) = (std::mem::take(&mut self.unsealed), None);
        self.batches.push_back(Batch {
            position,
            sends,
            succeeded,
        });
        let transfer = Transfer {
            local: self.ring,
            local_offset: frame.staging_offset,
            remote: signal.remote,
            remote_offset: frame.inbox_offset,
            len: frame.len,
        };
        Some((transfer, signal))
    }

    /// The put of a batch has ended. A send is on its way only once its own batch and all before
    /// it are, so this gives each send whose fate is now known, and whether it has left.
    pub(super) fn end_batch(
        &mut self,
        position: u32,
        succeeded: bool,
        mut end: impl FnMut(Id, bool),
    ) {
        let index = position.wrapping_sub(self.batches[0].position) as usize;
        self.batches[index].succeeded = Some(succeeded);
        while let Some(batch) = self.batches.front()
            && let Some(succeeded) = batch.succeeded
        {
            let (sends, has_left) = (batch.sends, succeeded && self.phase != Phase::Failed);
            self.phase = match has_left {
                true => Phase::Established,
                false => Phase::Failed,
            };
            self.sends.drain(..sends).for_each(|id| end(id, has_left));
            self.batches.pop_front();
        }
    }

    /// Takes a send out of the open batch, which will never be put.
    pub fn pop_unsealed(&mut self) -> Option<Id> {
        self.unsealed = self.unsealed.checked_sub(1)?;
        self.sends.pop_back()
    }

    pub fn is_connecting(&self) -> bool {
        matches!(self.phase, Phase::Connecting { .. })
    }

    /// Says whether a send may be copied because the peer is still connecting, and charges it.
    pub fn admit_early_copy(&mut self, cost: usize) -> bool {
        match &mut self.phase {
            Phase::Connecting { copied, .. } if *copied + cost <= EARLY_BYTES => *copied += cost,
            _ => return false,
        }
        true
    }

    /// True at most once: copies wait for the connection, and nobody has waited for it yet.
    pub fn begin_await(&mut self) -> bool {
        match &mut self.phase {
            Phase::Connecting {
                copied: 1..,
                awaited,
            } => !std::mem::replace(awaited, true),
            _ => false,
        }
    }

    /// Counts a tick, and says whether the writer has stood at `position` for long enough to park.
    pub(super) fn is_due_to_park(&mut self, position: u32) -> bool {
        self.idle.look(position) >= TICKS_TO_PARK && !self.parked
    }

    /// Sets whether this rank has parked, and gives whether it had.
    pub(super) fn set_parked(&mut self, parked: bool) -> bool {
        std::mem::replace(&mut self.parked, parked)
    }

    pub(super) fn note_peer_parked(&mut self, position: u32) {
        self.peer_parked_at = Some(position);
    }

    /// Whether the peer's last packet, which ended at `position`, said that it has parked.
    pub(super) fn has_peer_parked(&self, position: u32) -> bool {
        self.peer_parked_at == Some(position)
    }
}
