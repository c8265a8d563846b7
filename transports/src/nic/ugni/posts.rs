//! Descriptors in flight, and the bounce memory of unaligned gets and of atomics.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{Ordering, fence};

use ugni_sys::{self as sys, CqEntry, Handle, MemHandle, PostDescriptor};

use super::domain::{Domain, failure};
use super::plan::{BOUNCE, Local, Plan};
use crate::nic::device::{Completion, Step};
use crate::{Error, Pages, Result};

/// Descriptors in flight, in all and for one peer, so that a silent peer leaves some for the rest.
pub(super) const SLOTS: usize = 1024;
const PEER_SLOTS: usize = 128;
/// Pieces of bounce memory, in all and for one peer. More would pin more for a rare case.
const BOUNCES: usize = 16;
const PEER_BOUNCES: usize = 4;
/// After those pieces, each slot has a line for an atomic's old value.
const CELL: usize = 64;
pub(super) const BOUNCE_BYTES: usize = BOUNCES * BOUNCE + SLOTS * CELL;
/// How often a transaction is sent again after errors that the library calls recoverable, as in
/// libfabric's GNI provider. More would put off the report of a link that stays bad.
const RETRIES: u8 = 5;

pub(super) struct Endpoint {
    /// Null once it is destroyed.
    pub handle: Handle,
    /// Its peer has been given up, so nothing is sent again.
    pub is_cut: bool,
    /// Its descriptors in flight, and how many of them hold bounce memory.
    pub posts: usize,
    pub bounces: usize,
}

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
    task: u64,
    endpoint: usize,
    bounced: Option<Bounced>,
    is_atomic: bool,
    retries_left: u8,
}

pub(super) struct Posts {
    /// A `Pinned` per slot. It is a mapping of its own, so it never moves and no reference covers it.
    pinned: Pages,
    flights: Vec<Option<Flight>>,
    free: Vec<usize>,
    /// The slots whose transactions are to be sent again.
    damaged: Vec<usize>,
    bounces: Pages,
    free_bounces: Vec<usize>,
    pub bounce_handle: MemHandle,
    pub endpoints: Vec<Endpoint>,
}

impl Posts {
    pub fn new() -> Result<Self> {
        Ok(Self {
            pinned: Pages::new(SLOTS * size_of::<Pinned>())?,
            flights: vec![None; SLOTS],
            free: (0..SLOTS).rev().collect(),
            damaged: Vec::new(),
            bounces: Pages::new(BOUNCE_BYTES)?,
            free_bounces: (0..BOUNCES).collect(),
            bounce_handle: MemHandle::default(),
            endpoints: Vec::new(),
        })
    }

    pub fn bounce(&self, index: usize) -> *mut u8 {
        self.bounces.base().wrapping_add(index * BOUNCE)
    }

    fn cell(&self, slot: usize) -> *mut u64 {
        self.bounce(BOUNCES).wrapping_add(slot * CELL).cast()
    }

    fn pinned(&self, slot: usize) -> *mut Pinned {
        self.pinned.base().cast::<Pinned>().wrapping_add(slot)
    }

    /// The slot of a descriptor that came back. It is known by its address, since the library
    /// overwrites its id.
    fn slot_of(&self, descriptor: *mut PostDescriptor) -> Option<usize> {
        let slot = descriptor.addr().checked_sub(self.pinned(0).addr())? / size_of::<Pinned>();
        self.flights.get(slot)?.map(|_| slot)
    }

    /// Gives the library a slot's descriptor, and says whether there was room.
    ///
    /// # Safety
    /// The library must not have the slot, whose descriptor must name live memory.
    unsafe fn send(&self, domain: &Domain, slot: usize, endpoint: usize) -> Result<bool> {
        let descriptor = self.pinned(slot).cast::<PostDescriptor>();
        // SAFETY: the slot is ours, and is not touched again until the library hands it back. The
        // endpoint is open, and the caller vouches for the memory.
        let (call, code) = unsafe {
            let (call, post) = match (*descriptor).kind {
                sys::POST_RDMA_PUT | sys::POST_RDMA_GET => {
                    (*descriptor).src_cq_hndl = domain.posts.expose_provenance();
                    ("GNI_PostRdma", domain.api.post_rdma)
                }
                _ => ("GNI_PostFma", domain.api.post_fma),
            };
            (call, post(self.endpoints[endpoint].handle, descriptor))
        };
        match code {
            sys::RC_SUCCESS => Ok(true),
            sys::RC_ERROR_RESOURCE => Ok(false),
            code => Err(Error::Failed(failure(call, code))),
        }
    }

    /// # Safety
    /// The plan's local range must stay registered and untouched until it has finished.
    pub unsafe fn post(
        &mut self,
        domain: &Domain,
        endpoint: usize,
        task: u64,
        plan: Plan,
    ) -> Result<Step> {
        let state = &self.endpoints[endpoint];
        let Some(&slot) = self.free.last().filter(|_| state.posts < PEER_SLOTS) else {
            return Ok(Step::Busy);
        };
        let (pinned, mut descriptor) = (self.pinned(slot), plan.descriptor);
        let (mut word, mut bounced) = (0, None);
        match plan.local {
            Local::Direct => {}
            Local::Word(value) => {
                word = value;
                let offset = std::mem::offset_of!(Pinned, word);
                descriptor.local_addr = (pinned.expose_provenance() + offset) as u64;
            }
            Local::Cell { .. } => {
                descriptor.local_addr = self.cell(slot).addr() as u64;
                descriptor.local_mem_hndl = self.bounce_handle;
            }
            Local::Bounce { skip, target } => {
                let free = self.free_bounces.last();
                let Some(&bounce) = free.filter(|_| state.bounces < PEER_BOUNCES) else {
                    return Ok(Step::Busy);
                };
                descriptor.local_addr = self.bounce(bounce).addr() as u64;
                descriptor.local_mem_hndl = self.bounce_handle;
                bounced = Some(Bounced {
                    bounce,
                    skip,
                    target,
                    len: plan.len,
                });
            }
        }
        // SAFETY: the slot is free and inside its mapping, and the caller vouches for the memory.
        let is_taken = unsafe {
            pinned.write(Pinned {
                descriptor,
                slack: [0; 8],
                word,
            });
            self.send(domain, slot, endpoint)
        };
        if !is_taken? {
            return Ok(Step::Busy);
        }
        self.free.pop();
        self.endpoints[endpoint].posts += 1;
        if bounced.is_some() {
            self.free_bounces.pop();
            self.endpoints[endpoint].bounces += 1;
        }
        self.flights[slot] = Some(Flight {
            task,
            endpoint,
            bounced,
            is_atomic: matches!(plan.local, Local::Cell { .. }),
            retries_left: match plan.local {
                // It may have taken effect before an error, and must not do so twice.
                Local::Cell { repeatable: false } => 0,
                _ => RETRIES,
            },
        });
        Ok(Step::of(true, plan.len, plan.word, plan.doorbell))
    }

    pub fn poll(&mut self, domain: &Domain, found: &mut Vec<Completion>) {
        let (api, queue) = (domain.api, domain.posts);
        for _ in self.free.len()..SLOTS {
            let (mut entry, mut descriptor) = (0, ptr::null_mut());
            // SAFETY: the queue is open, and `entry` is a valid place for the result.
            let event = unsafe { (api.cq_get_event)(queue, &mut entry) };
            // An entry that reports an overrun still names a descriptor. The peers of any that
            // were lost seem silent, and time out.
            if !matches!(
                event,
                sys::RC_SUCCESS | sys::RC_TRANSACTION_ERROR | sys::RC_ERROR_RESOURCE
            ) {
                break;
            }
            // SAFETY: the entry is this queue's, and `descriptor` is a valid place for the result.
            let code = unsafe { (api.get_completed)(queue, entry, &mut descriptor) };
            let Some(slot) = self.slot_of(descriptor) else {
                continue;
            };
            let result = match (event, code) {
                (sys::RC_TRANSACTION_ERROR, _) if self.admit_retry(domain, slot, entry) => continue,
                (sys::RC_TRANSACTION_ERROR, _) => Err(Self::explain(domain, entry)),
                (_, sys::RC_SUCCESS) => Ok(()),
                _ => Err(Error::Failed(failure("GNI_GetCompleted", code))),
            };
            self.finish(slot, result, found);
        }
        if !self.damaged.is_empty() {
            self.retry(domain, found);
        }
    }

    /// Says whether a failed transaction is to be sent again, and lists it if so.
    #[cold]
    fn admit_retry(&mut self, domain: &Domain, slot: usize, entry: CqEntry) -> bool {
        let mut recoverable = 0;
        // SAFETY: `recoverable` is a valid place for the result.
        let code = unsafe { (domain.api.cq_error_recoverable)(entry, &mut recoverable) };
        let is_due = |flight: &&mut Flight| {
            code == sys::RC_SUCCESS && recoverable != 0 && flight.retries_left > 0
        };
        let Some(flight) = self.flights[slot].as_mut().filter(is_due) else {
            return false;
        };
        flight.retries_left -= 1;
        self.damaged.push(slot);
        true
    }

    #[cold]
    fn retry(&mut self, domain: &Domain, found: &mut Vec<Completion>) {
        for slot in std::mem::take(&mut self.damaged) {
            let endpoint = self.flights[slot].map(|flight| flight.endpoint);
            let sent = match endpoint.filter(|&endpoint| !self.endpoints[endpoint].is_cut) {
                // SAFETY: the library has handed the slot back, and until its link is cut a task
                // keeps its memory for every command that has not finished.
                Some(endpoint) => unsafe { self.send(domain, slot, endpoint) },
                None => Err(Error::Failed("a transaction failed".into())),
            };
            match sent {
                Ok(true) => {}
                Ok(false) => self.damaged.push(slot),
                Err(error) => self.finish(slot, Err(error), found),
            }
        }
    }

    fn finish(&mut self, slot: usize, result: Result<()>, found: &mut Vec<Completion>) {
        let Some(flight) = self.flights[slot].take() else {
            return;
        };
        self.free.push(slot);
        self.free_bounces.extend(flight.bounced.map(|b| b.bounce));
        let state = &mut self.endpoints[flight.endpoint];
        state.posts -= 1;
        state.bounces -= usize::from(flight.bounced.is_some());
        if let (Some(bounced), Ok(())) = (flight.bounced, &result) {
            // The device wrote the bytes before the event.
            fence(Ordering::Acquire);
            // SAFETY: the get filled this much bounce memory, which has not been reused yet, and
            // its task still holds the caller's range.
            unsafe {
                let source = self.bounce(bounced.bounce).add(bounced.skip);
                source.copy_to_nonoverlapping(bounced.target, bounced.len);
            }
        }
        if flight.is_atomic && result.is_ok() {
            fence(Ordering::Acquire);
            // SAFETY: the cell is aligned and inside its mapping, and the device has finished with it.
            let value = unsafe { self.cell(slot).read_volatile() };
            found.push(Completion::Fetched(flight.task, value));
        }
        found.push(Completion::Finished(flight.task, result));
    }

    #[cold]
    fn explain(domain: &Domain, entry: CqEntry) -> Error {
        let mut text = [0_u8; 256];
        // SAFETY: the buffer is longer than the length given, so it stays terminated.
        unsafe { (domain.api.cq_error_str)(entry, text.as_mut_ptr().cast(), 255) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
        Error::Failed(format!("a transaction failed: {}", text.to_string_lossy()))
    }
}
