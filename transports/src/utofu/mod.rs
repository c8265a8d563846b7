//! The `utofu` transport, for Fujitsu's Tofu-D interconnect. It has never run on hardware;
//! `docs/utofu.md` lists what it assumes.
//!
//! A rank has one VCQ on each TNI, and a key holds one stadd per VCQ.
#![allow(unsafe_code)]

mod post;
mod stadds;
mod vcq;

use std::ptr;
use std::sync::Mutex;

use utofu_sys::{self as sys, Api, OnesidedCaps, TniId, VcqId};

use self::vcq::{Vcq, failure};
use crate::common::load::Vendor;
use crate::nic::{Device, Nic, Notice, Purpose, Step, Work};
use crate::{
    Bulk, Capabilities, Config, Driver, DriverOption, Error, Peer, Protection, Result, Span,
};

const LIB: DriverOption = DriverOption {
    name: "TAGLANE_UTOFU_LIB",
    choices: &[],
    help: "Path of libtofucom.so",
};

const RAILS: DriverOption = DriverOption {
    name: "TAGLANE_UTOFU_RAILS",
    choices: &[],
    help: "The most TNIs that one rank uses (default: all)",
};

const SIGNAL: DriverOption = DriverOption {
    name: "TAGLANE_UTOFU_SIGNAL",
    choices: &["trailing", "ordered", "confirmed"],
    help: "How a signal follows its bytes: in the same put, in the next one, or once they arrived",
};

pub(crate) const DRIVER: Driver = Driver {
    name: Utofu::NAME,
    span: Span::Network,
    options: &[LIB, RAILS, SIGNAL],
    open: |config| {
        // SAFETY: the library is the system's, or the one that the user named as such.
        let load =
            |path: &str, _: &_| unsafe { Api::load(path.as_ref()) }.map_err(|e| e.to_string());
        UTOFU.start(config, load, |&api| {
            Nic::open(Utofu::open(api, config)?, config)
        })
    },
};

static UTOFU: Vendor<Api> = Vendor {
    file: sys::LIBRARY,
    option: LIB,
    package: "Fujitsu's uTofu",
    loaded: Mutex::new(Vec::new()),
};

/// The most TNIs in use. It keeps a key within `MAX_KEY`.
const MAX_RAILS: usize = 126;
/// The TNIs of a Tofu-D node. Every mailbox has room for keys of this many.
const NODE_TNIS: usize = 6;
/// The longest command. The length field has 24 bits, and the library does not always refuse more.
const MAX_PIECE: usize = 8 << 20;

/// How much of the device's ordering a signal relies on, most first.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Signalling {
    /// A strongly ordered put writes its last line last.
    Trailing,
    /// A strongly ordered put lands after the earlier ones of its queue and path.
    Ordered,
    /// None: the word is posted once the bytes have arrived.
    Confirmed,
}

/// The limits that all TNIs in use meet.
#[derive(Clone, Copy)]
struct Limits {
    piece: usize,
    piggyback: usize,
    line: usize,
}

struct Utofu {
    api: Api,
    vcqs: Vec<Vcq>,
    /// How many TNIs the library listed.
    listed: usize,
    limits: Limits,
    signalling: Signalling,
    rank: Peer,
    library: String,
}

struct Link {
    peer: Peer,
    vcqs: Vec<VcqId>,
    account: usize,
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
        let tnis = std::slice::from_raw_parts(ids, count.min(MAX_RAILS)).to_vec();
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
    fn open(api: Api, config: &Config) -> Result<Self> {
        let rails = config.option(&RAILS).map_or(Ok(MAX_RAILS), |text| {
            text.parse().ok().filter(|&n| n > 0).ok_or_else(|| {
                Error::Unavailable(format!("{} is {text:?}, not a count above 0", RAILS.name))
            })
        })?;
        let mut signalling = match config.option(&SIGNAL) {
            Some("confirmed") => Signalling::Confirmed,
            Some("ordered") => Signalling::Ordered,
            _ => Signalling::Trailing,
        };
        let library = UTOFU.path(config).to_owned();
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
            library,
        })
    }
}

impl Device for Utofu {
    type Link = Link;

    const NAME: &'static str = "utofu";
    /// Half of the smallest table of steering tags that the library can be set to.
    const CALLER_REGISTRATIONS: usize = 4096;

    fn describe(&self) -> String {
        let tnis: Vec<_> = self.vcqs.iter().map(|vcq| vcq.tni).collect();
        format!("uTofu from {}, TNIs {tnis:?}", self.library)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_transfer: 1 << 40,
            inline_size: self.limits.piggyback,
            line_size: self.limits.line,
            rails: self.vcqs.len() as u8,
            mapped: false,
            bulk: Bulk::Get,
            get_alignment: 1,
            // Unmeasured: copying this much twice takes about as long as registering it on six
            // TNIs at both ends and making two more trips.
            eager_limit: 32 << 10,
        }
    }

    fn max_key_words(&self) -> usize {
        self.listed.max(NODE_TNIS)
    }

    fn address(&self) -> Vec<u64> {
        self.vcqs.iter().map(|vcq| vcq.id).collect()
    }

    fn reach(&self, address: &[u64]) -> Result<usize> {
        match address.len() {
            rails @ 1..=MAX_RAILS => Ok(rails),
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
        // Every queue numbers its accounts alike.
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

    unsafe fn register(
        &mut self,
        base: *mut u8,
        len: usize,
        purpose: Purpose,
        key: &mut Vec<u64>,
    ) -> Result<()> {
        let flags = match purpose {
            Purpose::Caller(Protection::Read) => sys::REG_MEM_FLAG_READ_ONLY,
            _ => 0,
        };
        for rail in 0..self.vcqs.len() {
            let (vcq, mut stadd) = (self.vcqs[rail].handle, 0);
            // SAFETY: the queue is open, and the caller keeps the memory valid.
            let code = unsafe { (self.api.reg_mem)(vcq, base.cast(), len, flags, &mut stadd) };
            if code != sys::SUCCESS {
                self.deregister(key);
                let cause = failure("utofu_reg_mem", code);
                return Err(match code {
                    sys::ERR_FULL | sys::ERR_OUT_OF_RESOURCE | sys::ERR_OUT_OF_MEMORY => {
                        Error::Exhausted(cause)
                    }
                    _ => Error::Denied(cause),
                });
            }
            self.vcqs[rail].stadds.add(stadd);
            key.push(stadd);
        }
        Ok(())
    }

    fn deregister(&mut self, key: &[u64]) {
        for (vcq, &stadd) in self.vcqs.iter_mut().zip(key) {
            for _ in 0..vcq.stadds.remove(stadd) {
                // SAFETY: the queue is open, and gave this stadd as often as it is undone here.
                if unsafe { (self.api.dereg_mem)(vcq.handle, stadd, 0) } != sys::SUCCESS {
                    break;
                }
            }
        }
    }

    unsafe fn post(&mut self, link: &mut Link, work: &Work<'_>) -> Result<Step> {
        // SAFETY: the caller keeps the local range registered and untouched.
        unsafe { self.post_next(link, work) }
    }

    fn poll(&mut self, notices: &mut Vec<Notice>) {
        for vcq in &mut self.vcqs {
            vcq.poll(notices);
        }
    }
}
