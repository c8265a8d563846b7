//! The TNIs of a rank as one device: opening them, connecting and registering.
#![allow(unsafe_code)]

use std::ptr;

use utofu_sys::{self as sys, Api, OnesidedCaps, TniId};

use super::post::{Limits, Link, Poster, STRIPE, Signalling};
use super::vcq::{Vcq, failure};
use crate::nic::device::{Completion, Device, Handle, KEY_WORDS, Purpose, Step, Work};
use crate::{Atomics, Bulk, Capabilities, Config, DriverOption, Error, Peer, Protection, Result};

pub(super) const RAILS: DriverOption = DriverOption {
    name: "TAGLANE_UTOFU_RAILS",
    choices: &[],
    help: "The most TNIs that one rank uses, from 1. Unset: all",
};

pub(super) const SIGNAL: DriverOption = DriverOption {
    name: "TAGLANE_UTOFU_SIGNAL",
    choices: &["trailing", "ordered", "confirmed"],
    help: "How a signal follows its bytes: in the same put, in the next one, or once they arrived",
};

/// The TNIs of a Tofu-D node. Every mailbox has room for keys of this many.
const NODE_TNIS: usize = 6;
/// The longest command. The length field has 24 bits, and the library does not always refuse more.
const MAX_PIECE: usize = 8 << 20;

pub(super) struct Utofu {
    api: Api,
    vcqs: Vec<Vcq>,
    /// How many TNIs the library listed.
    listed: usize,
    limits: Limits,
    signalling: Signalling,
    rank: Peer,
    library: String,
}

fn list_tnis(api: &Api) -> Result<Vec<TniId>> {
    let (mut ids, mut count) = (ptr::null_mut(), 0);
    // SAFETY: both are valid places for the results.
    let code = unsafe { (api.get_onesided_tnis)(&mut ids, &mut count) };
    if code != sys::SUCCESS {
        return Err(Error::Unavailable(failure("utofu_get_onesided_tnis", code)));
    }
    if ids.is_null() {
        return Ok(Vec::new());
    }
    // SAFETY: the library gave `count` ids in an array from `malloc`, which is ours to free.
    unsafe {
        let tnis = std::slice::from_raw_parts(ids, count.min(KEY_WORDS)).to_vec();
        libc::free(ids.cast());
        Ok(tnis)
    }
}

fn query_caps(api: &Api, tni: TniId) -> std::result::Result<OnesidedCaps, String> {
    let mut caps = ptr::null_mut();
    // SAFETY: `caps` is a valid place for the result.
    let code = unsafe { (api.query_onesided_caps)(tni, &mut caps) };
    // SAFETY: it is still null, or points at a structure that the library keeps.
    match unsafe { caps.as_ref() }.filter(|_| code == sys::SUCCESS) {
        None => Err(failure("utofu_query_onesided_caps", code)),
        Some(c) if c.max_piggyback_size < 8 || c.max_edata_size < 1 || c.max_putget_size < 256 => {
            Err(format!("TNI {tni} has limits that are too low: {c:?}"))
        }
        Some(caps) => Ok(*caps),
    }
}

impl Utofu {
    pub fn open(api: Api, library: &str, config: &Config) -> Result<Self> {
        let rails = config.option(&RAILS).map_or(Ok(KEY_WORDS), |text| {
            text.parse().ok().filter(|&n| n > 0).ok_or_else(|| {
                Error::Unavailable(format!("{} is {text:?}, not a count above 0", RAILS.name))
            })
        })?;
        let ways = [
            Signalling::Trailing,
            Signalling::Ordered,
            Signalling::Confirmed,
        ];
        let mut signalling = config.choose(&SIGNAL, &ways)?;
        let mut tnis = list_tnis(&api)?;
        let listed = tnis.len();
        // Ranks that take only some TNIs start at different ones.
        if rails < listed {
            tnis.rotate_left(config.rank as usize * rails % listed);
        }
        let mut limits = Limits {
            piece: MAX_PIECE,
            piggyback: usize::MAX,
            line: 64,
            armw_ops: !0,
        };
        let (mut vcqs, mut cause) = (Vec::new(), "the library lists no TNI".to_owned());
        for tni in tnis {
            if vcqs.len() == rails {
                break;
            }
            // Queues are shared with MPI and with the node's other ranks, so a TNI may have none
            // left. One is enough.
            let create = |caps| Ok((Vcq::create(api, tni, config.rank)?, caps));
            match query_caps(&api, tni).and_then(create) {
                Ok((vcq, caps)) => {
                    vcqs.push(vcq);
                    limits.piece = limits.piece.min(1 << caps.max_putget_size.ilog2());
                    limits.piggyback = limits.piggyback.min(caps.max_piggyback_size);
                    let has_atomics = caps.flags & sys::CAP_FLAG_ARMW != 0;
                    limits.armw_ops &= if has_atomics { caps.armw_ops } else { 0 };
                    let line = caps.cache_line_size;
                    limits.line = limits.line.max(line.min(256).next_power_of_two());
                    if signalling == Signalling::Trailing && !matches!(line, 64 | 128 | 256) {
                        signalling = Signalling::Ordered;
                    }
                }
                Err(error) => cause = error,
            }
        }
        if vcqs.is_empty() {
            return Err(Error::Unavailable(cause));
        }
        Ok(Self {
            api,
            vcqs,
            listed,
            limits,
            signalling,
            rank: config.rank,
            library: library.into(),
        })
    }

    fn undo(&mut self, key: &[u64]) {
        for (vcq, &stadd) in self.vcqs.iter_mut().zip(key) {
            for _ in 0..vcq.stadds.remove(stadd) {
                // SAFETY: the queue is open, and gave this stadd as often as it is undone here.
                if unsafe { (self.api.dereg_mem)(vcq.handle, stadd, 0) } != sys::SUCCESS {
                    break;
                }
            }
        }
    }
}

impl Device for Utofu {
    type Link = Link;

    const NAME: &'static str = "utofu";
    /// The library only moves a steering tag to a cache, and its hardware queue may outlive a VCQ.
    const REVOKES: bool = false;

    /// Half of the smallest table of steering tags, which MPI's VCQs on the same queue share.
    fn caller_registrations(&self) -> usize {
        1024
    }

    fn describe(&self) -> String {
        let tnis: Vec<_> = self.vcqs.iter().map(|vcq| vcq.tni).collect();
        format!("uTofu from {}, TNIs {tnis:?}", self.library)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_transfer: 1 << 40,
            inline_size: self.limits.piggyback,
            line_size: self.limits.line,
            atomics: Atomics::matching(|_, op| self.limits.has_atomic(op)),
            rails: self.vcqs.len() as u8,
            // A put is a one-way trip from an engine that streams, where a get asks for each piece.
            bulk: Bulk::Put,
            // Unmeasured: copying this much twice takes about as long as registering it on six
            // TNIs at both ends and making two more trips.
            eager_limit: 32 << 10,
            unattended_limit: match self.signalling {
                Signalling::Confirmed => 0,
                _ => self.limits.piece.min(2 * STRIPE - 1),
            },
            prefers_verified: self.signalling != Signalling::Confirmed,
            ..Capabilities::PLAIN
        }
    }

    fn max_key_words(&self) -> usize {
        self.listed.max(NODE_TNIS)
    }

    fn key_words(&self) -> usize {
        self.vcqs.len()
    }

    fn address(&self) -> Vec<u64> {
        self.vcqs.iter().map(|vcq| vcq.id).collect()
    }

    fn reach(&self, address: &[u64]) -> Result<usize> {
        match address.len() {
            rails @ 1..=KEY_WORDS => Ok(rails),
            rails => Err(Error::Invalid(format!("the address has {rails} VCQs"))),
        }
    }

    fn connect(&mut self, peer: Peer, address: &[u64]) -> Result<Link> {
        let mut vcqs = address.to_vec();
        if let Some(set_path) = self.api.set_vcq_id_path {
            for id in &mut vcqs {
                // SAFETY: `id` is valid to read and write, and no coordinates ask for the default.
                let code = unsafe { set_path(id, ptr::null_mut()) };
                if !matches!(code, sys::SUCCESS | sys::ERR_NOT_SUPPORTED) {
                    return Err(Error::Unreachable(failure("utofu_set_vcq_id_path", code)));
                }
            }
        }
        // Every link opens an account on every VCQ, so all of them give it the same number.
        let mut account = 0;
        for vcq in &mut self.vcqs {
            account = vcq.open_account();
        }
        Ok(Link {
            peer,
            vcqs,
            account,
        })
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, purpose: Purpose) -> Result<Handle> {
        let mut key = Handle::default();
        let flags = match purpose {
            Purpose::Caller(Protection::Read) => sys::REG_MEM_FLAG_READ_ONLY,
            _ => 0,
        };
        for rail in 0..self.vcqs.len() {
            let (vcq, mut stadd) = (self.vcqs[rail].handle, 0);
            // SAFETY: the queue is open, and the caller keeps the memory valid.
            let code = unsafe { (self.api.reg_mem)(vcq, base.cast(), len, flags, &mut stadd) };
            if code != sys::SUCCESS {
                self.undo(&key[..rail]);
                let cause = failure("utofu_reg_mem", code);
                return Err(match code {
                    sys::ERR_FULL | sys::ERR_OUT_OF_RESOURCE | sys::ERR_OUT_OF_MEMORY => {
                        Error::Exhausted(cause)
                    }
                    _ => Error::Denied(cause),
                });
            }
            self.vcqs[rail].stadds.add(stadd);
            key[rail] = stadd;
        }
        Ok(key)
    }

    fn deregister(&mut self, key: &Handle) {
        self.undo(key);
    }

    fn key_at(&self, key: &Handle, offset: usize) -> Handle {
        std::array::from_fn(|rail| match rail < self.vcqs.len() {
            true => key[rail] + offset as u64,
            false => 0,
        })
    }

    unsafe fn post(&mut self, link: &mut Link, work: &Work<'_>) -> Result<Step> {
        let mut poster = Poster {
            api: &self.api,
            vcqs: &mut self.vcqs,
            limits: self.limits,
            signalling: self.signalling,
            rank: self.rank,
        };
        // SAFETY: the caller keeps the local range registered and untouched.
        unsafe { poster.post_next(link, work) }
    }

    fn poll(&mut self, found: &mut Vec<Completion>) {
        for vcq in &mut self.vcqs {
            vcq.poll(found);
        }
    }
}
