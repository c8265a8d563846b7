//! Raw bindings to uTofu, loaded at run time.
//!
//! They follow version 1.0 of Fujitsu's public `utofu.h`, with its `utofu_` prefix dropped. Only
//! the functions that taglane calls are looked up.
#![allow(unsafe_code)]

use std::ffi::{OsStr, c_int, c_uint, c_ulong, c_void};
use std::mem::offset_of;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// The file that the loader searches for.
pub const LIBRARY: &str = "libtofucom.so";

/// The number of a TNI, which is one NIC.
pub type TniId = u16;
/// This process's handle on a virtual control queue.
pub type VcqHdl = usize;
/// The opaque name of a virtual control queue anywhere in the network.
pub type VcqId = u64;
/// A registered address. It belongs to one queue, and byte offsets may be added to it.
pub type Stadd = u64;

/// For `create_vcq`: several threads may use the queue at once.
pub const VCQ_FLAG_THREAD_SAFE: c_ulong = 1;
/// For `create_vcq`: the hardware queue is shared with nobody.
pub const VCQ_FLAG_EXCLUSIVE: c_ulong = 1 << 1;
/// For `reg_mem`: the device never writes the memory.
pub const REG_MEM_FLAG_READ_ONLY: c_ulong = 1;

/// Memory is written after that of earlier commands, and the last line last.
pub const FLAG_STRONG_ORDER: c_ulong = 1;
/// The target gets a notice in its MRQ.
pub const FLAG_REMOTE_MRQ_NOTICE: c_ulong = 1 << 2;
/// The bytes go into the target's cache.
pub const FLAG_CACHE_INJECTION: c_ulong = 1 << 5;
/// The origin gets a notice in its TCQ when the command has left.
pub const FLAG_TCQ_NOTICE: c_ulong = 1 << 14;
/// The origin gets a notice in its MRQ when the command has been carried out.
pub const FLAG_LOCAL_MRQ_NOTICE: c_ulong = 1 << 15;

/// A put that this queue issued.
pub const MRQ_TYPE_LCL_PUT: u8 = 0;
/// A put that this queue received.
pub const MRQ_TYPE_RMT_PUT: u8 = 1;
/// A get that this queue issued.
pub const MRQ_TYPE_LCL_GET: u8 = 2;
/// A get that this queue served.
pub const MRQ_TYPE_RMT_GET: u8 = 3;
/// An atomic that this queue issued.
pub const MRQ_TYPE_LCL_ARMW: u8 = 4;

/// In [`OnesidedCaps::flags`]: the TNI has atomics.
pub const CAP_FLAG_ARMW: c_ulong = 1 << 1;
/// In [`OnesidedCaps::armw_ops`]: `cswap4` and `cswap8`. Each `ARMW_OP_` has the bit of its number.
pub const CAP_ARMW_OP_CSWAP: c_ulong = 1;

/// The operand replaces the value.
pub const ARMW_OP_SWAP: c_int = 1;
/// Unsigned addition.
pub const ARMW_OP_ADD: c_int = 2;
/// Bitwise exclusive or.
pub const ARMW_OP_XOR: c_int = 3;
/// Bitwise and.
pub const ARMW_OP_AND: c_int = 4;
/// Bitwise or.
pub const ARMW_OP_OR: c_int = 5;

macro_rules! codes {
    ($($name:ident = $value:literal,)*) => {
        $(#[doc = concat!("`UTOFU_", stringify!($name), "`.")] pub const $name: c_int = $value;)*

        /// The header's name for a return code, or else its number.
        pub fn code_name(code: c_int) -> String {
            match code {
                $($value => concat!("UTOFU_", stringify!($name)).into(),)*
                _ => format!("uTofu error {code}"),
            }
        }
    };
}

codes! {
    SUCCESS = 0,
    ERR_NOT_FOUND = -1,
    ERR_NOT_COMPLETED = -2,
    ERR_NOT_PROCESSED = -3,
    ERR_BUSY = -4,
    ERR_USED = -5,
    ERR_FULL = -6,
    ERR_NOT_AVAILABLE = -7,
    ERR_NOT_SUPPORTED = -8,
    ERR_TCQ_OTHER = -128,
    ERR_TCQ_DESC = -129,
    ERR_TCQ_MEMORY = -130,
    ERR_TCQ_STADD = -131,
    ERR_TCQ_LENGTH = -132,
    ERR_MRQ_OTHER = -192,
    ERR_MRQ_PEER = -193,
    ERR_MRQ_LCL_MEMORY = -194,
    ERR_MRQ_RMT_MEMORY = -195,
    ERR_MRQ_LCL_STADD = -196,
    ERR_MRQ_RMT_STADD = -197,
    ERR_MRQ_LCL_LENGTH = -198,
    ERR_MRQ_RMT_LENGTH = -199,
    ERR_INVALID_ARG = -512,
    ERR_INVALID_POINTER = -513,
    ERR_INVALID_FLAGS = -514,
    ERR_INVALID_COORDS = -515,
    ERR_INVALID_PATH = -516,
    ERR_INVALID_TNI_ID = -517,
    ERR_INVALID_CQ_ID = -518,
    ERR_INVALID_CMP_ID = -520,
    ERR_INVALID_VCQ_HDL = -521,
    ERR_INVALID_VCQ_ID = -522,
    ERR_INVALID_PATH_ID = -524,
    ERR_INVALID_STADD = -525,
    ERR_INVALID_ADDRESS = -526,
    ERR_INVALID_SIZE = -527,
    ERR_INVALID_STAG = -528,
    ERR_INVALID_EDATA = -529,
    ERR_INVALID_NUMBER = -530,
    ERR_INVALID_OP = -531,
    ERR_INVALID_DESC = -532,
    ERR_INVALID_DATA = -533,
    ERR_OUT_OF_RESOURCE = -640,
    ERR_OUT_OF_MEMORY = -641,
    ERR_FATAL = -768,
}

/// `struct utofu_onesided_caps`: the limits of one TNI.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct OnesidedCaps {
    /// Optional features.
    pub flags: c_ulong,
    /// The atomic operations on offer.
    pub armw_ops: c_ulong,
    /// How many virtual queues can share a hardware queue.
    pub num_cmp_ids: c_uint,
    /// How many steering tags the caller may choose by number.
    pub num_reserved_stags: c_uint,
    /// The unit in which the device writes memory.
    pub cache_line_size: usize,
    /// The alignment of memory registered under a chosen steering tag.
    pub stag_address_alignment: usize,
    /// The longest prepared descriptor.
    pub max_toq_desc_size: usize,
    /// The longest put or get.
    pub max_putget_size: usize,
    /// The longest put that travels in its descriptor.
    pub max_piggyback_size: usize,
    /// How many bytes of `edata` reach a notice.
    pub max_edata_size: usize,
    /// The longest packet.
    pub max_mtu: usize,
    /// The widest gap between packets.
    pub max_gap: usize,
}

/// `struct utofu_mrq_notice`: one entry of an MRQ.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct MrqNotice {
    /// One of the `MRQ_TYPE_` values.
    pub notice_type: u8,
    /// Unused.
    pub padding1: [u8; 7],
    /// The queue at the other end.
    pub vcq_id: VcqId,
    /// The value that the command was posted with.
    pub edata: u64,
    /// The old value, after an atomic operation.
    pub rmt_value: u64,
    /// An address at the origin.
    pub lcl_stadd: Stadd,
    /// An address at the target.
    pub rmt_stadd: Stadd,
    /// Unused.
    pub reserved: [u64; 2],
}

const _: () = {
    assert!(size_of::<OnesidedCaps>() == 88);
    assert!(offset_of!(OnesidedCaps, num_cmp_ids) == 16);
    assert!(offset_of!(OnesidedCaps, cache_line_size) == 24);
    assert!(offset_of!(OnesidedCaps, max_putget_size) == 48);
    assert!(offset_of!(OnesidedCaps, max_piggyback_size) == 56);
    assert!(offset_of!(OnesidedCaps, max_edata_size) == 64);
    assert!(size_of::<MrqNotice>() == 64);
    assert!(offset_of!(MrqNotice, vcq_id) == 8);
    assert!(offset_of!(MrqNotice, edata) == 16);
    assert!(offset_of!(MrqNotice, rmt_value) == 24);
    assert!(offset_of!(MrqNotice, lcl_stadd) == 32);
    assert!(offset_of!(MrqNotice, rmt_stadd) == 40);
};

macro_rules! api {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        /// The library's functions. They stay valid until the process ends.
        #[derive(Clone, Copy, Debug)]
        pub struct Api {
            $(#[doc = concat!("`utofu_", stringify!($name), "`.")]
            pub $name: unsafe extern "C" fn($($argument: $type),*) -> c_int,)*
            /// `utofu_set_vcq_id_path`. A library with no choice of paths may lack it.
            pub set_vcq_id_path: Option<unsafe extern "C" fn(*mut VcqId, *mut u8) -> c_int>,
        }

        impl Api {
            /// Loads the library for good, since it may leave threads and exit handlers behind.
            ///
            /// # Safety
            /// `path` must name an implementation of uTofu. Its initialisers run.
            pub unsafe fn load(path: &OsStr) -> Result<Self, libloading::Error> {
                // SAFETY: the caller vouches for the library, the types are those of its header,
                // and it is never unloaded once a pointer into it is returned.
                unsafe {
                    let library = Library::open(Some(path), RTLD_NOW | RTLD_LOCAL)?;
                    let api = Self {
                        $($name: *library.get(concat!("utofu_", stringify!($name)).as_bytes())?,)*
                        set_vcq_id_path: library.get(b"utofu_set_vcq_id_path").ok().map(|f| *f),
                    };
                    library.into_raw();
                    Ok(api)
                }
            }
        }
    };
}

api! {
    get_onesided_tnis(ids: *mut *mut TniId, count: *mut usize);
    query_onesided_caps(tni: TniId, caps: *mut *mut OnesidedCaps);
    create_vcq(tni: TniId, flags: c_ulong, vcq: *mut VcqHdl);
    free_vcq(vcq: VcqHdl);
    query_vcq_id(vcq: VcqHdl, id: *mut VcqId);
    reg_mem(vcq: VcqHdl, base: *mut c_void, len: usize, flags: c_ulong, stadd: *mut Stadd);
    dereg_mem(vcq: VcqHdl, stadd: Stadd, flags: c_ulong);
    put(vcq: VcqHdl, target: VcqId, local: Stadd, remote: Stadd, len: usize,
        edata: u64, flags: c_ulong, cbdata: *mut c_void);
    put_piggyback(vcq: VcqHdl, target: VcqId, bytes: *mut c_void, remote: Stadd, len: usize,
        edata: u64, flags: c_ulong, cbdata: *mut c_void);
    get(vcq: VcqHdl, target: VcqId, local: Stadd, remote: Stadd, len: usize,
        edata: u64, flags: c_ulong, cbdata: *mut c_void);
    armw4(vcq: VcqHdl, target: VcqId, op: c_int, operand: u32, remote: Stadd,
        edata: u64, flags: c_ulong, cbdata: *mut c_void);
    armw8(vcq: VcqHdl, target: VcqId, op: c_int, operand: u64, remote: Stadd,
        edata: u64, flags: c_ulong, cbdata: *mut c_void);
    cswap4(vcq: VcqHdl, target: VcqId, old: u32, new: u32, remote: Stadd,
        edata: u64, flags: c_ulong, cbdata: *mut c_void);
    cswap8(vcq: VcqHdl, target: VcqId, old: u64, new: u64, remote: Stadd,
        edata: u64, flags: c_ulong, cbdata: *mut c_void);
    poll_tcq(vcq: VcqHdl, flags: c_ulong, cbdata: *mut *mut c_void);
    poll_mrq(vcq: VcqHdl, flags: c_ulong, notice: *mut MrqNotice);
}
