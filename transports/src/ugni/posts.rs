//! Descriptors in flight, and the bounce memory of unaligned gets.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{Ordering, fence};

use ugni_sys::{self as sys, CqEntry, PostDescriptor};

use super::Ugni;
use super::domain::failure;
use super::plan::{Local, Plan};
use crate::nic::{Notice, Step};
use crate::{Error, Pages, Result};

/// Descriptors in flight, in all and for one peer, so that a silent peer leaves some for the rest.
pub(super) const SLOTS: usize = 1024;
const PEER_SLOTS: usize = 128;
/// One piece of bounce memory. The four of a peer cover several round trips at 10 GB/s.
pub(super) const BOUNCE: usize = 32 << 10;
const BOUNCES: usize = 16;
const PEER_BOUNCES: usize = 4;
pub(super) const BOUNCE_BYTES: usize = BOUNCES * BOUNCE;

/// What the library may read and write while a transaction is in flight.
#[repr(C)]
struct Pinned {
    descriptor: PostDescriptor,
    /// Stays zero, in case a later revision of the descriptor is longer.
    slack: [u64; 8],
    word: u64,
}

/// Bytes to copy out of bounce memory on completion.
#[derive(Clone, Copy)]
struct Bounced {
    bounce: usize,
    skip: usize,
    target: *mut u8,
    len: usize,
}

#[derive(Clone, Copy)]
struct Flight {
    task: usize,
    endpoint: usize,
    bounced: Option<Bounced>,
}

pub(super) struct Posts {
    /// A `Pinned` per slot. It is a mapping of its own, so it never moves and no reference covers it.
    pinned: Pages,
    flights: Vec<Option<Flight>>,
    free: Vec<usize>,
    bounces: Pages,
    free_bounces: Vec<usize>,
}

impl Posts {
    pub fn new() -> Result<Self> {
        Ok(Self {
            pinned: Pages::new(SLOTS * size_of::<Pinned>())?,
            flights: vec![None; SLOTS],
            free: (0..SLOTS).rev().collect(),
            bounces: Pages::new(BOUNCE_BYTES)?,
            free_bounces: (0..BOUNCES).collect(),
        })
    }

    pub fn bounce(&self, index: usize) -> *mut u8 {
        self.bounces.base().wrapping_add(index * BOUNCE)
    }

    fn pinned(&self, slot: usize) -> *mut Pinned {
        self.pinned.base().cast::<Pinned>().wrapping_add(slot)
    }

    /// Frees the slot of a descriptor that came back. It is known by its address, since the
    /// library overwrites its id.
    fn land(&mut self, descriptor: *mut PostDescriptor) -> Option<Flight> {
        let offset = descriptor.addr().checked_sub(self.pinned(0).addr())?;
        let slot = offset / size_of::<Pinned>();
        let flight = self.flights.get_mut(slot)?.take()?;
        self.free.push(slot);
        self.free_bounces.extend(flight.bounced.map(|b| b.bounce));
        Some(flight)
    }
}

impl Ugni {
    /// # Safety
    /// The plan's local range must stay registered and untouched until it has finished.
    pub(super) unsafe fn post_plan(
        &mut self,
        endpoint: usize,
        task: usize,
        plan: Plan,
    ) -> Result<Step> {
        let (posts, state) = (&mut self.posts, &mut self.endpoints[endpoint]);
        let Some(&slot) = posts.free.last().filter(|_| state.posts < PEER_SLOTS) else {
            return Ok(Step::Busy);
        };
        let (pinned, mut descriptor) = (posts.pinned(slot), plan.descriptor);
        let (mut word, mut bounced) = (0, None);
        match plan.local {
            Local::Direct => {}
            Local::Word(value) => {
                word = value;
                let offset = std::mem::offset_of!(Pinned, word);
                descriptor.local_addr = (pinned.expose_provenance() + offset) as u64;
            }
            Local::Bounce { skip, target } => {
                let free = posts.free_bounces.last();
                let Some(&bounce) = free.filter(|_| state.bounces < PEER_BOUNCES) else {
                    return Ok(Step::Busy);
                };
                descriptor.local_addr = posts.bounce(bounce).addr() as u64;
                descriptor.local_mem_hndl = self.bounce_handle;
                bounced = Some(Bounced {
                    bounce,
                    skip,
                    target,
                    len: plan.len,
                });
            }
        }
        let (call, post) = match descriptor.kind {
            sys::POST_RDMA_PUT | sys::POST_RDMA_GET => {
                descriptor.src_cq_hndl = self.domain.posts.expose_provenance();
                ("GNI_PostRdma", self.domain.api.post_rdma)
            }
            _ => ("GNI_PostFma", self.domain.api.post_fma),
        };
        // SAFETY: the slot is free and inside its mapping, and is not touched again until the
        // library hands it back. The endpoint is open, and the caller vouches for the memory.
        let code = unsafe {
            pinned.write(Pinned {
                descriptor,
                slack: [0; 8],
                word,
            });
            post(state.handle, pinned.cast())
        };
        match code {
            sys::RC_SUCCESS => {}
            sys::RC_ERROR_RESOURCE => return Ok(Step::Busy),
            code => return Err(Error::Failed(failure(call, code))),
        }
        posts.free.pop();
        state.posts += 1;
        if bounced.is_some() {
            posts.free_bounces.pop();
            state.bounces += 1;
        }
        posts.flights[slot] = Some(Flight {
            task,
            endpoint,
            bounced,
        });
        Ok(Step::of(true, plan.len, plan.word, plan.bell))
    }

    pub(super) fn poll_posts(&mut self, notices: &mut Vec<Notice>) {
        let (api, queue) = (self.domain.api, self.domain.posts);
        for _ in self.posts.free.len()..SLOTS {
            let (mut entry, mut descriptor) = (0, ptr::null_mut());
            // SAFETY: the queue is open, and `entry` is a valid place for the result.
            let event = unsafe { (api.cq_get_event)(queue, &mut entry) };
            // An entry that reports an overrun still names a descriptor. The peers of any that
            // were lost seem silent, and time out.
            if !matches!(
                event,
                sys::RC_SUCCESS | sys::RC_TRANSACTION_ERROR | sys::RC_ERROR_RESOURCE
            ) {
                return;
            }
            // SAFETY: the entry is this queue's, and `descriptor` is a valid place for the result.
            let code = unsafe { (api.get_completed)(queue, entry, &mut descriptor) };
            if let Some(flight) = self.posts.land(descriptor) {
                let result = match (event, code) {
                    (sys::RC_TRANSACTION_ERROR, _) => Err(self.explain(entry)),
                    (_, sys::RC_SUCCESS) => Ok(()),
                    _ => Err(Error::Failed(failure("GNI_GetCompleted", code))),
                };
                self.finish(flight, result, notices);
            }
        }
    }

    fn finish(&mut self, flight: Flight, result: Result<()>, notices: &mut Vec<Notice>) {
        let state = &mut self.endpoints[flight.endpoint];
        state.posts -= 1;
        state.bounces -= usize::from(flight.bounced.is_some());
        if let (Some(bounced), Ok(())) = (flight.bounced, &result) {
            // The device wrote the bytes before the event.
            fence(Ordering::Acquire);
            // SAFETY: the get filled this much bounce memory, which has not been reused yet, and
            // its task still holds the caller's range.
            unsafe {
                let source = self.posts.bounce(bounced.bounce).add(bounced.skip);
                source.copy_to_nonoverlapping(bounced.target, bounced.len);
            }
        }
        notices.push(Notice::Finished(flight.task, result));
    }

    #[cold]
    fn explain(&self, entry: CqEntry) -> Error {
        let mut text = [0_u8; 256];
        // SAFETY: the buffer is longer than the length given, so it stays terminated.
        unsafe { (self.domain.api.cq_error_str)(entry, text.as_mut_ptr().cast(), 255) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
        Error::Failed(format!("a transaction failed: {}", text.to_string_lossy()))
    }
}
