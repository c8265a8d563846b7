//! One virtual control queue and the commands in flight on it.
//!
//! A command asks for two notices. The TCQ's says that it has left, and carries its callback
//! data. The MRQ's says that it has taken effect, and carries only `edata`, of which Tofu-D keeps
//! one byte. So a queue has 256 slots, and a slot's number is its command's `edata`. Nothing
//! depends on the order of notices, or on the addresses and queue ids in them.
//!
//! A doorbell's `edata` is the low byte of the sender's rank, which tells the target where to look.
//! That slot is never used, so a notice about a doorbell is never taken for another command's.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::{c_int, c_ulong, c_void};
use std::ptr;
use std::time::Duration;

use utofu_sys::{self as sys, Api, MrqNotice, TniId, VcqHdl, VcqId};

use super::stadds::Stadds;
use crate::nic::device::Completion;
use crate::{Error, Peer, Result};

/// How many values `edata` can take.
const SLOTS: usize = 256;
/// The most slots that one peer may hold, so that a silent peer leaves some for the rest. At a
/// round trip of 2 microseconds it still allows 30 million commands a second.
const PEER_SLOTS: u8 = 64;
/// Notices taken from one MRQ in one poll, so that a flood cannot hold the caller for ever.
const BATCH: usize = 4096;
/// How often a closing queue is polled for its last notices, and the pause between two polls.
const CLOSING: (usize, Duration) = (1000, Duration::from_micros(20));

/// The last three arguments of a post.
pub(super) struct Tail {
    pub edata: u64,
    pub flags: c_ulong,
    pub cbdata: *mut c_void,
}

/// Whose command it is.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    pub task: u64,
    /// The link's number, from [`Vcq::open_account`].
    pub account: usize,
    pub doorbell: bool,
}

#[derive(Clone, Copy)]
struct Command {
    origin: Origin,
    cbdata: usize,
    left: bool,
    /// The code of a failed MRQ notice that came before the TCQ's.
    failure: Option<c_int>,
}

pub(super) struct Vcq {
    api: Api,
    pub tni: TniId,
    pub handle: VcqHdl,
    pub id: VcqId,
    pub stadds: Stadds,
    doorbell: u8,
    slots: Box<[Option<Command>; SLOTS]>,
    /// Oldest first, so that an `edata` comes round as late as can be.
    free: VecDeque<u8>,
    /// Slots held, by account.
    held: Vec<u8>,
    posted: usize,
    /// TCQ notices still to come.
    unsent: usize,
}

pub(super) fn failure(call: &str, code: c_int) -> String {
    format!("{call} gave {}", sys::code_name(code))
}

impl Vcq {
    pub fn create(api: Api, tni: TniId, rank: Peer) -> std::result::Result<Self, String> {
        let mut handle = 0;
        // SAFETY: `handle` is a valid place for the result.
        let mut create = |flags| unsafe { (api.create_vcq)(tni, flags, &mut handle) };
        // One thread at a time uses this VCQ, but its hardware queue may be shared with VCQs that
        // other threads of the process use.
        let code = match create(sys::VCQ_FLAG_THREAD_SAFE) {
            sys::ERR_NOT_SUPPORTED | sys::ERR_INVALID_FLAGS => create(0),
            code => code,
        };
        if code != sys::SUCCESS {
            return Err(failure("utofu_create_vcq", code));
        }
        let doorbell = rank as u8;
        let mut vcq = Self {
            api,
            tni,
            handle,
            id: 0,
            stadds: Stadds::default(),
            doorbell,
            slots: Box::new([None; SLOTS]),
            // Slot 0 stays empty, so that a blank notice matches nothing.
            free: (1..=u8::MAX).filter(|&slot| slot != doorbell).collect(),
            held: Vec::new(),
            posted: 0,
            unsent: 0,
        };
        // SAFETY: the queue is open, and `id` is a valid place for the result.
        match unsafe { (api.query_vcq_id)(handle, &mut vcq.id) } {
            sys::SUCCESS => Ok(vcq),
            code => Err(failure("utofu_query_vcq_id", code)),
        }
    }

    /// Makes room for the count of one more link, and gives its number.
    pub fn open_account(&mut self) -> usize {
        self.held.push(0);
        self.held.len() - 1
    }

    /// Posts one command through `call`, or returns false if there is no room for it.
    pub fn post(&mut self, origin: Origin, call: impl FnOnce(Tail) -> c_int) -> Result<bool> {
        let room = self.held[origin.account] < PEER_SLOTS;
        let Some(&slot) = self.free.front().filter(|_| room) else {
            return Ok(false);
        };
        // The count tells a late TCQ notice from that of the slot's next command.
        let cbdata = self.posted.wrapping_mul(SLOTS) + usize::from(slot);
        let (edata, notice) = match origin.doorbell {
            true => (self.doorbell, sys::FLAG_REMOTE_MRQ_NOTICE),
            false => (slot, sys::FLAG_LOCAL_MRQ_NOTICE),
        };
        match call(Tail {
            edata: edata.into(),
            flags: sys::FLAG_TCQ_NOTICE | notice,
            cbdata: ptr::without_provenance_mut(cbdata),
        }) {
            sys::SUCCESS => {}
            sys::ERR_BUSY => return Ok(false),
            code => return Err(Error::Failed(failure("posting a command", code))),
        }
        self.free.pop_front();
        self.slots[usize::from(slot)] = Some(Command {
            origin,
            cbdata,
            left: false,
            failure: None,
        });
        self.held[origin.account] += 1;
        self.posted += 1;
        self.unsent += 1;
        Ok(true)
    }

    pub fn poll(&mut self, found: &mut Vec<Completion>) {
        self.poll_tcq(found);
        self.poll_mrq(found);
    }

    fn poll_tcq(&mut self, found: &mut Vec<Completion>) {
        while self.unsent > 0 {
            let mut cbdata = ptr::null_mut();
            // SAFETY: the queue is open, and `cbdata` is a valid place for the result.
            let code = unsafe { (self.api.poll_tcq)(self.handle, 0, &mut cbdata) };
            if code == sys::ERR_NOT_FOUND || cbdata.is_null() {
                return;
            }
            self.unsent -= 1;
            let slot = cbdata.addr() as u8;
            let entry = self.slots[usize::from(slot)].as_mut();
            let Some(command) = entry.filter(|c| c.cbdata == cbdata.addr()) else {
                continue;
            };
            command.left = true;
            let code = command.failure.unwrap_or(code);
            if code != sys::SUCCESS || command.origin.doorbell {
                self.finish(slot, code, found);
            }
        }
    }

    /// The MRQ is drained whether or not anything is due: notices may come unasked, and a full
    /// MRQ is fatal.
    fn poll_mrq(&mut self, found: &mut Vec<Completion>) {
        let mut seen = [0_u64; SLOTS / 64];
        for _ in 0..BATCH {
            let mut notice = MrqNotice::default();
            // SAFETY: the queue is open, and `notice` is a valid place for the result.
            let code = unsafe { (self.api.poll_mrq)(self.handle, 0, &mut notice) };
            if code == sys::ERR_NOT_FOUND {
                return;
            }
            let slot = notice.edata as u8;
            let index = usize::from(slot);
            match (notice.notice_type, &mut self.slots[index]) {
                (sys::MRQ_TYPE_RMT_PUT, _) if seen[index / 64] >> (index % 64) & 1 == 0 => {
                    seen[index / 64] |= 1 << (index % 64);
                    let (first, step) = (slot.into(), SLOTS);
                    found.push(Completion::Mail { first, step });
                }
                (
                    kind @ (sys::MRQ_TYPE_LCL_PUT | sys::MRQ_TYPE_LCL_GET | sys::MRQ_TYPE_LCL_ARMW),
                    Some(command),
                ) => {
                    if kind == sys::MRQ_TYPE_LCL_ARMW && code == sys::SUCCESS {
                        found.push(Completion::Fetched(command.origin.task, notice.rmt_value));
                    }
                    // After an error the device may still be reading the rest of the source.
                    if code == sys::SUCCESS || command.left {
                        self.finish(slot, code, found);
                    } else {
                        command.failure = Some(code);
                    }
                }
                // An error that names no command shows as a peer's silence.
                _ if code != sys::SUCCESS => return,
                _ => {}
            }
        }
    }

    fn finish(&mut self, slot: u8, code: c_int, found: &mut Vec<Completion>) {
        if let Some(Command { origin, .. }) = self.slots[usize::from(slot)].take() {
            self.held[origin.account] -= 1;
            self.free.push_back(slot);
            let result = match code {
                sys::SUCCESS => Ok(()),
                code => Err(Error::Failed(failure("a command", code))),
            };
            found.push(Completion::Finished(origin.task, result));
        }
    }
}

impl Drop for Vcq {
    fn drop(&mut self) {
        // A queue is freed with no notice unread, in case the library minds.
        for polls_left in (0..CLOSING.0).rev() {
            self.poll(&mut Vec::new());
            let ready = self.unsent == 0 || polls_left == 0;
            // SAFETY: the queue is open, and its handle is used again only if it still is.
            if ready && unsafe { (self.api.free_vcq)(self.handle) } != sys::ERR_BUSY {
                return;
            }
            std::thread::sleep(CLOSING.1);
        }
    }
}
