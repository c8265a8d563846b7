//! The messages of a schedule.
//!
//! Each starts with the call's signature and its number among the communicator's calls. A packer
//! joins that to the data, so the bytes always travel through the rings, and neither a device nor a
//! peer is given the user's memory. A call that fails can thus return with no help from anyone.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;

use taglane_request::{Buffer, Bytes, Flags, Id, Packer, Space};
use taglane_tag::{Context, Tag};
use taglane_transports::Peer;

use super::call::Signature;
use super::schedule::WINDOW;
use crate::engine::proto::{Parts, receive, send, withdraw};
use crate::engine::requests::{Mode, State};
use crate::error::{Error, Result};

const HEAD: usize = size_of::<Head>();

/// The start of a message.
#[derive(Debug, Default)]
struct Head(Cell<[u64; 3]>);

// SAFETY: only the thread that has the engine uses a head, by its owner or through a request.
unsafe impl Sync for Head {}

impl Head {
    /// What is left of the head at an offset in the message, and the data from there on.
    fn locate(&self, data: *mut u8, offset: usize) -> ((*mut u8, usize), *mut u8) {
        let skipped = offset.min(HEAD);
        let head = self.0.as_ptr().cast::<u8>().wrapping_add(skipped);
        ((head, HEAD - skipped), data.wrapping_add(offset - skipped))
    }
}

impl Packer for Head {
    unsafe fn pack(&self, base: *mut u8, offset: usize, mut to: Space<'_>) {
        let ((head, left), data) = self.locate(base, offset);
        // SAFETY: the piece lies in the message, which is this head and then the data.
        unsafe {
            to.put(Bytes::new(head, left.min(to.len())));
            if !to.is_empty() {
                to.put(Bytes::new(data, to.len()));
            }
        }
    }

    unsafe fn unpack(&self, base: *mut u8, offset: usize, mut from: Bytes<'_>) {
        let ((head, left), data) = self.locate(base, offset);
        // SAFETY: as in `pack`.
        unsafe {
            if let Some(first) = from.take(left.min(from.len())) {
                Space::new(head, left).put(first);
            }
            if !from.is_empty() {
                Space::new(data, from.len()).put(from);
            }
        }
    }
}

/// The member that a schedule cannot go on without.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocker {
    pub peer: Peer,
    /// If it has finished the call, then it has left out what is waited for.
    pub is_owed: bool,
}

impl Blocker {
    pub fn owing(peer: Peer) -> Self {
        let is_owed = true;
        Self { peer, is_owed }
    }
}

#[derive(Debug)]
pub struct Transfers {
    /// One for each receive of a window, and a last for all sends. They never move.
    heads: Arc<[Head]>,
    /// One to a member that has left has no request.
    sends: VecDeque<Option<Id>>,
    /// Each with the index of its head.
    receives: Vec<(Id, usize)>,
}

impl Default for Transfers {
    fn default() -> Self {
        Self {
            heads: (0..=WINDOW).map(|_| Head::default()).collect(),
            sends: VecDeque::new(),
            receives: Vec::new(),
        }
    }
}

impl Transfers {
    /// Begins a call. No transfer of the last one is left.
    #[inline]
    pub fn begin(&mut self, Signature([what, len]): Signature, number: u64) {
        self.heads[WINDOW as usize].0.set([what, len, number]);
    }

    /// # Safety
    /// The data must be valid until the transfer has been waited for or abandoned.
    unsafe fn buffer(&self, head: usize, data: *mut u8, len: usize) -> Buffer {
        let packer: &dyn Packer = &self.heads[head];
        // SAFETY: by the caller's contract, which the head outlasts.
        unsafe { Buffer::packed(data, HEAD + len, NonNull::from(packer)) }
    }

    /// # Safety
    /// As for `buffer`, and the data must not change meanwhile.
    pub unsafe fn send(
        &mut self,
        parts: &mut Parts,
        (context, to): (Context, u32),
        data: *mut u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: by the caller's contract.
        let buffer = unsafe { self.buffer(WINDOW as usize, data, len) };
        let to = (context, to, Tag::MIN_RUNTIME);
        match send::create(parts, Flags::ACTIVE, to, buffer, Mode::Standard) {
            Ok(id) => {
                send::start(parts, id, false);
                self.sends.push_back(Some(id));
                Ok(())
            }
            Err(error) => excuse(error).map(|()| self.sends.push_back(None)),
        }
    }

    /// # Safety
    /// As for `buffer`, and nothing else may use the data meanwhile.
    pub unsafe fn receive(
        &mut self,
        parts: &mut Parts,
        (context, from): (Context, u32),
        data: *mut u8,
        len: usize,
    ) -> Result<()> {
        let head = self.receives.len();
        assert!(head < WINDOW as usize);
        // SAFETY: by the caller's contract.
        let buffer = unsafe { self.buffer(head, data, len) };
        self.heads[head].0.set([u64::MAX; 3]);
        let selected =
            (parts.matcher.contexts()).select(context, Some(from), Some(Tag::MIN_RUNTIME))?;
        let id = receive::create(parts, Flags::ACTIVE, selected, buffer)?;
        if let Some((peer, pattern)) = selected {
            receive::start(parts, id, peer, pattern);
        }
        self.receives.push((id, head));
        Ok(())
    }

    /// Checks the receives that have ended, and names the sender of one that has not.
    pub fn poll_receives(&mut self, parts: &mut Parts) -> Result<Option<Blocker>> {
        while let Some(index) =
            (self.receives.iter()).position(|it| !parts.requests.is_active(it.0))
        {
            let (id, head) = self.receives.remove(index);
            let (peer, expected) = (parts.requests[id].peer(), parts.requests[id].buffer().len());
            let outcome = parts.requests.outcome(id);
            parts.requests.free(id);
            let (Ok(status) | Err(Error::Truncated { status, .. })) = outcome else {
                return outcome.map(|_| None);
            };
            let [theirs, own] = [head, WINDOW as usize].map(|index| self.heads[index].0.get());
            if theirs != own || status.len() != expected {
                let lengths = [expected, status.len()].map(|len| len.saturating_sub(HEAD));
                return Err(disagreement(
                    [parts.peers.rank(), peer],
                    [own, theirs],
                    lengths,
                ));
            }
        }
        Ok((self.receives.first()).map(|it| Blocker::owing(parts.requests[it.0].peer())))
    }

    /// The same for all but the `later` sends. One to a member that is `absent` is left to end by itself.
    pub fn poll_sends(
        &mut self,
        parts: &mut Parts,
        later: usize,
        is_absent: impl Fn(Peer) -> bool,
    ) -> Result<Option<Blocker>> {
        while self.sends.len() > later {
            let Some(id) = self.sends[0] else {
                self.sends.pop_front();
                continue;
            };
            let request = &parts.requests[id];
            let peer = request.peer();
            if request.is(Flags::ACTIVE) && !is_absent(peer) {
                let is_owed = matches!(request.state(), State::Handshake(it) if parts.handshakes.is_unmatched(it));
                return Ok(Some(Blocker { peer, is_owed }));
            }
            self.sends.pop_front();
            abandon(parts, id).or_else(excuse)?;
        }
        Ok(None)
    }

    /// Ends every use of the schedule's memory.
    #[cold]
    pub fn abandon(&mut self, parts: &mut Parts) {
        for id in self
            .sends
            .drain(..)
            .flatten()
            .chain(self.receives.drain(..).map(|it| it.0))
        {
            // The call has its error already.
            let _ = abandon(parts, id);
        }
    }
}

/// Frees a request and its buffer. Gives its error, if it had ended with one.
fn abandon(parts: &mut Parts, id: Id) -> Result<()> {
    if parts.requests.is_active(id) {
        withdraw::cancel(parts, id)?;
    }
    if parts.requests.is_active(id) {
        // Only a lack of memory prevents this, and then the link is closed and reads no buffer.
        if !withdraw::release_buffer(parts, id) {
            parts.requests.free(id);
        }
        return Ok(());
    }
    let outcome = parts.requests.outcome(id);
    parts.requests.free(id);
    outcome.map(drop)
}

/// A member that has left in good order either had what was sent to it, or did not want it.
fn excuse(error: Error) -> Result<()> {
    match error.is_orderly_close() {
        true => Ok(()),
        false => Err(error),
    }
}

/// Each pair has this rank's first, and then the sender's.
#[cold]
fn disagreement(
    [own, rank]: [Peer; 2],
    heads: [[u64; 3]; 2],
    [expected, sent]: [usize; 2],
) -> Error {
    let [mine, theirs] = heads.map(|[what, len, _]| Signature([what, len]));
    let what = match heads[1][2].cmp(&heads[0][2]) {
        std::cmp::Ordering::Greater => return mine.passed_by(own, rank, Signature::NONE),
        std::cmp::Ordering::Equal if mine != theirs => return mine.disagreement(own, rank, theirs),
        std::cmp::Ordering::Equal => {
            format!("in {mine}, rank {rank} sends {sent} bytes where rank {own} counts {expected}")
        }
        std::cmp::Ordering::Less => format!(
            "rank {rank} sent data in {theirs} that rank {own} did not expect, so they made that \
             earlier call with different operations, roots or counts"
        ),
    };
    Error::Mismatch { rank, what }
}
