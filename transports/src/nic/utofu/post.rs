//! Turns what is left of an operation into its next command.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong};

use utofu_sys::{self as sys, Api, Stadd, VcqId};

use super::vcq::{Origin, Tail, Vcq};
use crate::nic::device::{Bytes, Step, Target, Update, Word, Work};
use crate::{AtomicOp, Peer, Result, Width};

/// The shortest stripe. A link takes 10 microseconds over it, which pays for the round trip that
/// a signal then has to wait for.
pub(super) const STRIPE: usize = 64 << 10;
/// Signalled puts up to this length go into the target's cache, since it reads them at once.
/// It is the size of an A64FX core's first-level cache.
const INJECT: usize = 64 << 10;

/// How much of the device's ordering a signal relies on, most first.
///
/// A strongly ordered put lands even if the one before it has failed. So a word follows its bytes
/// at once only if its receiver will check them, and otherwise waits until they have arrived.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Signalling {
    /// A strongly ordered put writes its last line last.
    Trailing,
    /// A strongly ordered put lands after the earlier ones of its queue and path.
    Ordered,
    /// None: the word is posted once the bytes have arrived.
    Confirmed,
}

/// The limits that all TNIs in use meet.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub piece: usize,
    pub piggyback: usize,
    pub line: usize,
    /// As [`sys::OnesidedCaps::armw_ops`].
    pub armw_ops: c_ulong,
}

impl Limits {
    pub fn has_atomic(&self, op: AtomicOp) -> bool {
        let bit = match op {
            AtomicOp::CompareSwap => sys::CAP_ARMW_OP_CSWAP,
            op => armw_op(op).map_or(0, |code| 1 << code),
        };
        self.armw_ops & bit != 0
    }
}

fn armw_op(op: AtomicOp) -> Option<c_int> {
    match op {
        AtomicOp::Swap => Some(sys::ARMW_OP_SWAP),
        AtomicOp::Add | AtomicOp::Read => Some(sys::ARMW_OP_ADD),
        AtomicOp::Xor => Some(sys::ARMW_OP_XOR),
        AtomicOp::And => Some(sys::ARMW_OP_AND),
        AtomicOp::Or => Some(sys::ARMW_OP_OR),
        _ => None,
    }
}

#[derive(Default)]
pub(super) struct Link {
    pub peer: Peer,
    pub vcqs: Vec<VcqId>,
    pub account: usize,
}

/// What posting uses of the device.
pub(super) struct Poster<'a> {
    pub api: &'a Api,
    pub vcqs: &'a mut [Vcq],
    pub limits: Limits,
    pub signalling: Signalling,
    pub rank: Peer,
}

/// Positions in our VCQs and in the peer's.
#[derive(Clone, Copy)]
struct Route {
    local: usize,
    remote: usize,
}

/// A peer's stadd is untrusted, so the sum may wrap; the device then refuses it.
fn stadd(place: Target<'_>, rail: usize) -> Stadd {
    place.key[rail].wrapping_add(place.offset as u64)
}

impl Poster<'_> {
    /// # Safety
    /// The local range must stay registered and untouched until the command has finished.
    pub(super) unsafe fn post_next(&mut self, link: &Link, work: &Work<'_>) -> Result<Step> {
        let rails = self.vcqs.len().min(link.vcqs.len());
        let stripes = match work.rail {
            None if work.total >= 2 * STRIPE => rails.min(work.total / STRIPE),
            _ => 1,
        };
        let turn = if stripes > 1 { work.posted } else { 0 };
        // By default a rank sends from and receives on a TNI of its own, so that the ranks of a
        // node do not compete.
        let (local, remote) = match work.rail {
            Some(rail) => (rail.local.into(), rail.remote.into()),
            None => (self.rank as usize + turn, link.peer as usize + turn),
        };
        let route = Route {
            local: local % self.vcqs.len(),
            remote: remote % link.vcqs.len(),
        };
        // Order holds only between one pair of queues.
        let ordered = stripes == 1 && self.signalling != Signalling::Confirmed;

        if let Some(bytes) = work.bytes {
            let share = work.total.div_ceil(stripes).next_multiple_of(256);
            let len = bytes.len.min(share).min(self.limits.piece);
            let word = ordered
                && self.signalling == Signalling::Trailing
                && work.word.is_some_and(|word| word.trailing)
                && work.total + 8 <= self.limits.piece;
            let mut flags = 0;
            if work.word.is_some() && ordered {
                flags |= sys::FLAG_STRONG_ORDER;
            }
            if work.word.is_some() && work.total <= INJECT {
                flags |= sys::FLAG_CACHE_INJECTION;
            }
            let bytes = Bytes {
                len: if word { len + 8 } else { len },
                ..bytes
            };
            // SAFETY: the range is the caller's, and a trailing word is part of its source.
            let posted = unsafe { self.post_bytes(link, work, route, bytes, flags) }?;
            return Ok(Step::of(posted, len, word, false));
        }

        if let Some(word) = work.word
            && let Some(update) = word.update
        {
            let posted = self.post_atomic(link, work.task, route, word, update)?;
            return Ok(Step::of(posted, 0, true, false));
        }

        let (place, value, doorbell) = match (work.word, work.doorbell) {
            // The receiver's check covers only the last command.
            (Some(word), _)
                if work.in_flight > 0 && !(ordered && word.verified && work.posted == 1) =>
            {
                return Ok(Step::Wait);
            }
            (Some(word), _) => (word.remote, word.value, false),
            (None, Some(sink)) => (sink, 0, true),
            (None, None) => return Ok(Step::Wait),
        };
        let origin = Origin {
            task: work.task,
            account: link.account,
            doorbell,
        };
        let (api, vcq) = (&self.api, &mut self.vcqs[route.local]);
        let (handle, target) = (vcq.handle, link.vcqs[route.remote]);
        let mut value = value;
        let posted = vcq.post(origin, |tail| {
            let flags = tail.flags | sys::FLAG_STRONG_ORDER | sys::FLAG_CACHE_INJECTION;
            let (source, remote) = ((&raw mut value).cast(), stadd(place, route.remote));
            let (edata, cbdata) = (tail.edata, tail.cbdata);
            // SAFETY: the queue is open, and a piggyback's bytes are copied before it returns.
            unsafe { (api.put_piggyback)(handle, target, source, remote, 8, edata, flags, cbdata) }
        })?;
        Ok(Step::of(posted, 0, !doorbell, doorbell))
    }

    fn post_atomic(
        &mut self,
        link: &Link,
        task: u64,
        route: Route,
        word: Word<'_>,
        update: Update,
    ) -> Result<bool> {
        let origin = Origin {
            task,
            account: link.account,
            doorbell: false,
        };
        let (api, vcq) = (&self.api, &mut self.vcqs[route.local]);
        let (from, to, at) = (
            vcq.handle,
            link.vcqs[route.remote],
            stadd(word.remote, route.remote),
        );
        let (old, new) = (update.compare, word.value);
        vcq.post(
            origin,
            |Tail {
                 edata,
                 flags,
                 cbdata,
             }| {
                // SAFETY: the queue is open, and no local memory is named.
                unsafe {
                    match (armw_op(update.op), update.width) {
                        (Some(op), Width::Bits32) => {
                            (api.armw4)(from, to, op, new as u32, at, edata, flags, cbdata)
                        }
                        (Some(op), Width::Bits64) => {
                            (api.armw8)(from, to, op, new, at, edata, flags, cbdata)
                        }
                        (None, Width::Bits32) => {
                            (api.cswap4)(from, to, old as u32, new as u32, at, edata, flags, cbdata)
                        }
                        (None, Width::Bits64) => {
                            (api.cswap8)(from, to, old, new, at, edata, flags, cbdata)
                        }
                    }
                }
            },
        )
    }

    /// # Safety
    /// As for `post_next`.
    unsafe fn post_bytes(
        &mut self,
        link: &Link,
        work: &Work<'_>,
        route: Route,
        bytes: Bytes<'_>,
        flags: c_ulong,
    ) -> Result<bool> {
        let origin = Origin {
            task: work.task,
            account: link.account,
            doorbell: false,
        };
        let (api, vcq) = (&self.api, &mut self.vcqs[route.local]);
        let (handle, target, len) = (vcq.handle, link.vcqs[route.remote], bytes.len);
        let local = stadd(bytes.local, route.local);
        let remote = stadd(bytes.remote, route.remote);
        vcq.post(origin, |tail| {
            let (edata, flags, cbdata) = (tail.edata, tail.flags | flags, tail.cbdata);
            // SAFETY: the queue is open, and the local range is registered with it and left alone.
            unsafe {
                if work.get {
                    (api.get)(handle, target, local, remote, len, edata, flags, cbdata)
                } else if len <= self.limits.piggyback {
                    let source = bytes.pointer.cast();
                    (api.put_piggyback)(handle, target, source, remote, len, edata, flags, cbdata)
                } else {
                    (api.put)(handle, target, local, remote, len, edata, flags, cbdata)
                }
            }
        })
    }
}
