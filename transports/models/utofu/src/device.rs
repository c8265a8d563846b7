//! The device's state: TNIs, VCQs and their queues, and what ids and stadds mean.

use std::collections::HashMap;
use std::ffi::{c_int, c_ulong};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use model_core::{Address, Command, Fault, Local, Model, Place, Port, Queue, Settings};
use utofu_sys::*;

/// By port and key: where a region starts, and how many registrations have yet to be undone.
pub type Repeats = HashMap<(u32, u64), (usize, usize)>;

/// A stadd is a key above this many bits of offset.
pub const OFFSET_BITS: u32 = 40;
/// The path in a VCQ id until `utofu_set_vcq_id_path` chooses one.
pub const NO_PATH: u8 = 0xff;

pub type Device = Model<Vcq, State>;

pub struct State {
    pub tnis: Vec<TniId>,
    pub caps: OnesidedCaps,
    pub vcqs_per_tni: usize,
    pub toq_entries: usize,
    pub mrq_entries: usize,
    pub unasked_notices: bool,
    /// The flags that `utofu_create_vcq` supports.
    pub vcq_flags: c_ulong,
    /// The lowest vacant VCQ id and stadd are given out, and not new ones.
    pub reuse: bool,
    /// Present if registrations that start at one address share a stadd.
    pub repeats: Option<Mutex<Repeats>>,
    pub vcqs: RwLock<HashMap<VcqHdl, Arc<Queues>>>,
    pub vcqs_made: AtomicU32,
    pub keys_made: AtomicU64,
}

impl State {
    fn read(settings: &Settings) -> Result<Self, String> {
        let size = |name, default| settings.number(name, default).map(|n| n as usize);
        let tnis = settings.text("TNIS").unwrap_or("0,1,2,3,4,5".into());
        let ids = tnis.split_terminator(',').map(str::parse);
        let wrong = |_| format!("{}TNIS is {tnis:?}, not a list of ids", crate::PREFIX);
        Ok(Self {
            tnis: ids.collect::<Result<_, _>>().map_err(wrong)?,
            caps: OnesidedCaps {
                flags: CAP_FLAG_ARMW,
                armw_ops: settings.number("ARMW_OPS", 0x3f)? as c_ulong,
                num_cmp_ids: 8,
                num_reserved_stags: 256,
                cache_line_size: size("LINE", 256)?.max(8).next_power_of_two(),
                stag_address_alignment: 256,
                max_toq_desc_size: 64,
                max_putget_size: size("MAX_PUT", (1 << 24) - 1)?,
                max_piggyback_size: size("PIGGYBACK", 32)?,
                max_edata_size: 1,
                max_mtu: 1920,
                max_gap: 255,
            },
            vcqs_per_tni: size("VCQS", 72)?,
            toq_entries: size("TOQ", 48)?,
            mrq_entries: size("MRQ", 131_072)?,
            unasked_notices: size("UNASKED_NOTICES", 0)? != 0,
            vcq_flags: settings.number("VCQ_FLAGS", 3)? as c_ulong,
            reuse: size("REUSE", 0)? != 0,
            repeats: (size("MERGE", 0)? != 0).then(Mutex::default),
            vcqs: RwLock::default(),
            vcqs_made: AtomicU32::new(0),
            keys_made: AtomicU64::new(0),
        })
    }
}

/// The device, started at the first call.
pub fn device() -> Result<&'static Device, c_int> {
    static DEVICE: OnceLock<Option<&Device>> = OnceLock::new();
    extern "C" fn report() {
        device().map(Device::report).ok();
    }
    let start = || {
        let mut settings = Settings::read(crate::PREFIX, 6144)?;
        settings.stale = settings.number("STALE", 130)? as usize;
        let state = State::read(&settings)?;
        Model::start("utofu-model", settings, state, report).map_err(|error| error.to_string())
    };
    let started = DEVICE.get_or_init(|| start().map_err(|e| eprintln!("uTofu model: {e}")).ok());
    started.ok_or(ERR_FATAL)
}

/// What callers poll.
pub struct Queues {
    pub tni: TniId,
    pub port: u32,
    /// Return codes with their callback data.
    pub tcq: Queue<(c_int, usize)>,
    pub mrq: Queue<(c_int, MrqNotice)>,
    /// Commands that have not left, or whose TCQ notice is unread.
    pub toq_used: AtomicUsize,
}

pub fn vcq_id(address: Address, path: u8) -> VcqId {
    u64::from(path) << 56 | u64::from(address.node) << 32 | u64::from(address.port)
}

pub fn split_vcq_id(id: VcqId) -> Result<(Address, u8), c_int> {
    let (node, port) = ((id >> 32) as u32 & 0xff_ffff, id as u32);
    if node == 0 || port == 0 {
        return Err(ERR_INVALID_VCQ_ID);
    }
    Ok((Address { node, port }, (id >> 56) as u8))
}

pub fn place(stadd: Stadd) -> Place {
    Place {
        key: stadd >> OFFSET_BITS,
        at: stadd % (1 << OFFSET_BITS),
    }
}

pub fn stadd(place: Place) -> Stadd {
    (place.key << OFFSET_BITS).wrapping_add(place.at)
}

/// A VCQ as the fabric sees it. A command's context is its `edata`, flags and callback data.
pub struct Vcq {
    pub queues: Arc<Queues>,
    pub device: &'static Device,
}

impl Vcq {
    /// The real library ends the process when an MRQ overflows. The model counts it, and loses
    /// the notice.
    fn push(&self, code: c_int, notice: MrqNotice) -> bool {
        let room = self.queues.mrq.unread() < self.device.mrq_entries;
        if room {
            self.queues.mrq.push((code, notice));
        } else {
            self.device.rejected.add(1);
            eprintln!("uTofu model: an MRQ overflowed");
        }
        room
    }
}

impl Port for Vcq {
    const EARLY_NOTICES: bool = false;
    const POOLS_REGISTRATIONS: bool = false;

    fn line(&self) -> usize {
        self.device.caps.cache_line_size
    }

    fn sent(&mut self, command: &Command, result: Result<(), Fault>) {
        let [_, flags, cbdata] = command.context;
        let code = match result {
            Ok(()) if flags as c_ulong & FLAG_TCQ_NOTICE == 0 => {
                self.queues.toq_used.fetch_sub(1, Relaxed);
                return;
            }
            Ok(()) => SUCCESS,
            Err(Fault::Unregistered) => ERR_TCQ_STADD,
            Err(Fault::Range) => ERR_TCQ_LENGTH,
            Err(Fault::ReadOnly) => ERR_TCQ_MEMORY,
            Err(Fault::Peer | Fault::Broken | Fault::Transient) => ERR_TCQ_OTHER,
        };
        self.queues.tcq.push((code, cbdata as usize));
    }

    fn finished(&mut self, command: &Command, result: Result<(), Fault>) {
        let [edata, flags, _] = command.context;
        let asked = flags as c_ulong & FLAG_LOCAL_MRQ_NOTICE != 0;
        let code = match result {
            Ok(()) if !asked && !self.device.unasked_notices => return,
            Ok(()) => SUCCESS,
            Err(Fault::Peer) => ERR_MRQ_PEER,
            Err(Fault::Unregistered) => ERR_MRQ_RMT_STADD,
            Err(Fault::Range) => ERR_MRQ_RMT_LENGTH,
            Err(Fault::ReadOnly) => ERR_MRQ_RMT_MEMORY,
            Err(Fault::Broken | Fault::Transient) => ERR_MRQ_OTHER,
        };
        let end = |place| stadd(place).wrapping_add(command.len as u64);
        let (notice_type, lcl_stadd, rmt_value) = match command.local {
            Local::Destination(place) => (MRQ_TYPE_LCL_GET, end(place), 0),
            Local::Fetched(value) => (MRQ_TYPE_LCL_ARMW, 0, value),
            _ => (MRQ_TYPE_LCL_PUT, 0, 0),
        };
        let notice = MrqNotice {
            notice_type,
            vcq_id: vcq_id(command.target, NO_PATH),
            edata,
            rmt_value,
            lcl_stadd,
            rmt_stadd: end(command.remote),
            ..MrqNotice::default()
        };
        self.push(code, notice);
    }

    fn notify(&mut self, from: Address, get: bool, end: Place, edata: u64) -> bool {
        let notice = MrqNotice {
            notice_type: if get {
                MRQ_TYPE_RMT_GET
            } else {
                MRQ_TYPE_RMT_PUT
            },
            vcq_id: vcq_id(from, NO_PATH),
            edata,
            rmt_stadd: stadd(end),
            ..MrqNotice::default()
        };
        self.push(SUCCESS, notice)
    }
}
