//! What a writer does to mapped lines ahead of its next packet, so that its stores do not wait for
//! the reader's cache. None of it changes what the reader sees.
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};

use taglane_sys::{Gauge, Stores};

use super::ring::{LINE, Ring};

/// Streaming stores end with a fence, which costs a shorter payload more than they gain.
pub(super) const STREAMED_FROM: u32 = 1 << 10;

/// After so many bytes that could be streamed, both kinds of store are timed on so many more.
/// More trials would follow a reader that changes cores sooner, and cost more than their 3%.
const TRIAL_INTERVAL: u32 = 512 << 10;
const TRIAL_BYTES: usize = 8 << 10;

/// Slots are claimed in groups. Stores wait for their lines in order, so a group costs what one
/// does, and a larger one would only hold up the store that follows it.
const SLOT_GROUP: u32 = 8;

/// Takes the lines of the slots after the next few from the reader's cache, which has had them
/// since the last lap. It stores to them, because some CPUs ignore a prefetch of a shared line.
///
/// # Safety
/// The ring must be mapped, and its reader must have released the slots up to `limit`.
#[inline(always)]
pub(super) unsafe fn claim_slots(ring: &Ring, limit: u32) {
    let (geometry, inbox, next) = (ring.geometry, ring.base, ring.next.slot);
    if next.is_multiple_of(SLOT_GROUP) && limit.wrapping_sub(next) as i32 >= 2 * SLOT_GROUP as i32 {
        let group = geometry.slot_at(next.wrapping_add(SLOT_GROUP));
        for slot in 0..SLOT_GROUP as usize {
            // SAFETY: an aligned group of slots lies inside the inbox, and these are released. The
            // reader reads a slot's argument only after its header.
            unsafe { inbox.add(group + slot * LINE + 8).write_volatile(0) };
        }
    }
}

/// Chooses between cached and streaming stores, by timing both now and then.
#[derive(Debug, Default)]
pub(super) struct StoreTrials {
    gauge: Gauge,
    /// The bytes written since the last trial.
    written: u32,
}

impl StoreTrials {
    #[inline(always)]
    pub fn stores(&self) -> Stores {
        self.gauge.stores()
    }

    /// Counts a payload, and runs a trial if one is due.
    ///
    /// # Safety
    /// The `free` bytes at `next` must be writable, and hold nothing that the reader needs.
    #[inline(always)]
    pub unsafe fn count(&mut self, span: u32, next: *mut u8, free: usize) {
        self.written += span;
        if self.written >= TRIAL_INTERVAL {
            // SAFETY: by the caller's contract.
            unsafe { self.try_both(next, free) };
        }
    }

    #[cold]
    unsafe fn try_both(&mut self, next: *mut u8, free: usize) {
        static ZEROS: [u8; TRIAL_BYTES] = [0; TRIAL_BYTES];
        if free < 2 * TRIAL_BYTES {
            self.written = TRIAL_INTERVAL - TRIAL_INTERVAL / 16;
            return;
        }
        self.written = 0;
        for (stores, at) in [(Stores::Cached, 0), (Stores::Streaming, TRIAL_BYTES)] {
            // The first fence keeps earlier stores out of the timing, and the second keeps the
            // trial's own in it.
            fence(Ordering::SeqCst);
            self.gauge.time(stores, TRIAL_BYTES, |stores| {
                // SAFETY: both trials lie in the free bytes.
                unsafe { stores.copy_runs((ZEROS.as_ptr(), 0), (next.add(at), 0), TRIAL_BYTES, 1) };
                fence(Ordering::SeqCst);
            });
        }
    }
}
