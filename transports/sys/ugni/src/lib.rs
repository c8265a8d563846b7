//! Raw bindings to Cray's uGNI, loaded at run time.
//!
//! Only what taglane calls is declared. Constants drop their `GNI_` prefix.
#![allow(unsafe_code)]

use std::ffi::{OsStr, c_void};
use std::mem::offset_of;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// The file that the loader searches for.
pub const LIBRARY: &str = "libugni.so";

/// A communication domain, a NIC, an endpoint or a completion queue.
pub type Handle = *mut c_void;
/// What every call returns.
pub type Code = u32;
/// An event. Only the library's own functions may decode it.
pub type CqEntry = u64;
/// The name of a registration, which peers use as it is.
pub type MemHandle = [u64; 2];

macro_rules! codes {
    ($($name:ident = $value:literal,)*) => {
        $(#[doc = concat!("`GNI_", stringify!($name), "`.")] pub const $name: Code = $value;)*

        /// The usual name for a return code, or else its number.
        pub fn code_name(code: Code) -> String {
            match code {
                $($value => concat!("GNI_", stringify!($name)).into(),)*
                _ => format!("uGNI error {code}"),
            }
        }
    };
}

codes! {
    RC_SUCCESS = 0,
    RC_NOT_DONE = 1,
    RC_INVALID_PARAM = 2,
    RC_ERROR_RESOURCE = 3,
    RC_TIMEOUT = 4,
    RC_PERMISSION_ERROR = 5,
    RC_DESCRIPTOR_ERROR = 6,
    RC_ALIGNMENT_ERROR = 7,
    RC_INVALID_STATE = 8,
    RC_NO_MATCH = 9,
    RC_SIZE_ERROR = 10,
    RC_TRANSACTION_ERROR = 11,
    RC_ILLEGAL_OP = 12,
    RC_ERROR_NOMEM = 13,
}

/// A put by the block transfer engine (BTE).
pub const POST_RDMA_PUT: u32 = 1;
/// A get by the BTE.
pub const POST_RDMA_GET: u32 = 2;
/// A put that the CPU drives (FMA).
pub const POST_FMA_PUT: u32 = 3;
/// An FMA put, and then a word in the same registration.
pub const POST_FMA_PUT_W_SYNCFLAG: u32 = 4;
/// An FMA get.
pub const POST_FMA_GET: u32 = 5;
/// An atomic, which the CPU drives.
pub const POST_AMO: u32 = 6;

/// Aries' fetching and of 64 bits. These commands drop their `GNI_FMA_` prefix.
pub const ATOMIC2_FAND: u32 = 0x41;
/// Its or.
pub const ATOMIC2_FOR: u32 = 0x43;
/// Its exclusive or.
pub const ATOMIC2_FXOR: u32 = 0x45;
/// Its swap.
pub const ATOMIC2_FSWAP: u32 = 0x47;
/// Its compare-and-swap, which expects the first operand and stores the second.
pub const ATOMIC2_FCSWAP: u32 = 0x4b;
/// Its signed minimum.
pub const ATOMIC2_FIMIN: u32 = 0x51;
/// Its signed maximum.
pub const ATOMIC2_FIMAX: u32 = 0x53;
/// Its addition.
pub const ATOMIC2_FIADD: u32 = 0x55;

/// The 32-bit form of one of those commands, which the header names with `_S`.
pub const fn atomic2_short(command: u32) -> u32 {
    0x200 | command & !1
}

/// From `GNI_GetDeviceType`: the NIC is an Aries, and not a Gemini.
pub const DEVICE_ARIES: u32 = 1;

/// An event once the BTE has finished with local memory.
pub const CQMODE_LOCAL_EVENT: u16 = 1;
/// An event once the target has answered.
pub const CQMODE_GLOBAL_EVENT: u16 = 2;
/// An event in the queue of the target's registration.
pub const CQMODE_REMOTE_EVENT: u16 = 4;

/// Packets take any route.
pub const DLVMODE_PERFORMANCE: u16 = 0;
/// Later BTE descriptors wait for this one.
pub const RDMAMODE_FENCE: u16 = 2;

/// The NIC never writes the memory.
pub const MEM_READ_ONLY: u32 = 1;
/// The NIC writes host memory in the order in which packets arrive.
pub const MEM_STRICT_PI_ORDERING: u32 = 0x20;
/// The NIC flushes its writes to host memory before it answers.
pub const MEM_PI_FLUSH: u32 = 0x40;
/// The NIC's writes may pass each other on the host's bus, which is faster.
pub const MEM_RELAXED_PI_ORDERING: u32 = 0x100;

/// A child of `fork` gets copies of registered pages, and the parent keeps the originals.
pub const CDM_MODE_FORK_FULLCOPY: u32 = 2;
/// A failed transaction does not end the process.
pub const CDM_MODE_ERR_NO_KILL: u32 = 8;
/// All BTE descriptors use one channel.
pub const CDM_MODE_BTE_SINGLE_CHANNEL: u32 = 0x40;
/// A post may ask for both a local and a global event.
pub const CDM_MODE_DUAL_EVENTS: u32 = 0x1000;
/// The domain shares the node's few FMA windows.
pub const CDM_MODE_FMA_SHARED: u32 = 0x2_0000;

/// A queue that is only ever polled.
pub const CQ_NOBLOCK: u32 = 0;

/// One transaction. The library keeps its address, and writes to it, until `GNI_GetCompleted`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PostDescriptor {
    /// The library's list pointers, transaction id and status.
    pub private: [u64; 4],
    /// The library's record of the events delivered.
    pub cq_mode_complete: u16,
    /// One of the `POST_` values.
    pub kind: u32,
    /// `CQMODE_` bits.
    pub cq_mode: u16,
    /// `DLVMODE_` bits.
    pub dlvr_mode: u16,
    /// The address here.
    pub local_addr: u64,
    /// Its registration. An FMA put needs none.
    pub local_mem_hndl: MemHandle,
    /// The address at the target.
    pub remote_addr: u64,
    /// Its registration.
    pub remote_mem_hndl: MemHandle,
    /// How many bytes.
    pub length: u64,
    /// `RDMAMODE_` bits.
    pub rdma_mode: u16,
    /// The queue for a BTE post's events, as an address.
    pub src_cq_hndl: usize,
    /// The word of a put with a sync flag.
    pub sync_flag_value: u64,
    /// Where that word goes.
    pub sync_flag_addr: u64,
    /// One of the `ATOMIC2_` commands.
    pub amo_cmd: u32,
    /// An atomic's operand.
    pub first_operand: u64,
    /// Its second, if it has two.
    pub second_operand: u64,
    /// The operands of queue writes and collectives, which taglane does not use.
    pub unused: [u64; 3],
}

const _: () = {
    assert!(size_of::<PostDescriptor>() == 184 && align_of::<PostDescriptor>() == 8);
    assert!(offset_of!(PostDescriptor, cq_mode_complete) == 32);
    assert!(offset_of!(PostDescriptor, kind) == 36);
    assert!(offset_of!(PostDescriptor, cq_mode) == 40);
    assert!(offset_of!(PostDescriptor, dlvr_mode) == 42);
    assert!(offset_of!(PostDescriptor, local_addr) == 48);
    assert!(offset_of!(PostDescriptor, local_mem_hndl) == 56);
    assert!(offset_of!(PostDescriptor, remote_addr) == 72);
    assert!(offset_of!(PostDescriptor, remote_mem_hndl) == 80);
    assert!(offset_of!(PostDescriptor, length) == 96);
    assert!(offset_of!(PostDescriptor, rdma_mode) == 104);
    assert!(offset_of!(PostDescriptor, src_cq_hndl) == 112);
    assert!(offset_of!(PostDescriptor, sync_flag_value) == 120);
    assert!(offset_of!(PostDescriptor, sync_flag_addr) == 128);
    assert!(offset_of!(PostDescriptor, amo_cmd) == 136);
    assert!(offset_of!(PostDescriptor, second_operand) == 152);
};

macro_rules! api {
    ($($name:ident = $symbol:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        /// The library's functions. They stay valid until the process ends. No two threads may
        /// use one domain at once.
        #[derive(Clone, Copy, Debug)]
        pub struct Api {
            $(#[doc = concat!("`", stringify!($symbol), "`.")]
            pub $name: unsafe extern "C" fn($($argument: $type),*) -> $result,)*
            /// `GNI_GetPtag`, which early revisions lack.
            pub get_ptag: Option<unsafe extern "C" fn(device: u32, cookie: u32, *mut u8) -> Code>,
            /// `GNI_GetDeviceType`, which those may lack too.
            pub get_device_type: Option<unsafe extern "C" fn(*mut u32) -> Code>,
        }

        impl Api {
            /// Loads the library for good, since it may leave threads and exit handlers behind.
            ///
            /// # Safety
            /// `path` must name an implementation of uGNI. Its initialisers run.
            pub unsafe fn load(path: &OsStr) -> Result<Self, libloading::Error> {
                // SAFETY: the caller vouches for the library, the types are those of its ABI, and
                // it is never unloaded once a pointer into it is returned.
                unsafe {
                    let library = Library::open(Some(path), RTLD_NOW | RTLD_LOCAL)?;
                    let api = Self {
                        $($name: *library.get(stringify!($symbol).as_bytes())?,)*
                        get_ptag: library.get(b"GNI_GetPtag").ok().map(|function| *function),
                        get_device_type: library.get(b"GNI_GetDeviceType").ok().map(|f| *f),
                    };
                    library.into_raw();
                    Ok(api)
                }
            }
        }
    };
}

api! {
    cdm_create = GNI_CdmCreate(instance: u32, ptag: u8, cookie: u32, modes: u32,
        cdm: *mut Handle) -> Code;
    cdm_attach = GNI_CdmAttach(cdm: Handle, device: u32, address: *mut u32,
        nic: *mut Handle) -> Code;
    cdm_destroy = GNI_CdmDestroy(cdm: Handle) -> Code;
    cq_create = GNI_CqCreate(nic: Handle, entries: u32, delay: u32, mode: u32,
        handler: *const c_void, context: *mut c_void, cq: *mut Handle) -> Code;
    cq_destroy = GNI_CqDestroy(cq: Handle) -> Code;
    cq_get_event = GNI_CqGetEvent(cq: Handle, entry: *mut CqEntry) -> Code;
    cq_error_str = GNI_CqErrorStr(entry: CqEntry, text: *mut c_void, len: u32) -> Code;
    cq_error_recoverable = GNI_CqErrorRecoverable(entry: CqEntry, recoverable: *mut u32) -> Code;
    get_completed = GNI_GetCompleted(cq: Handle, entry: CqEntry,
        descriptor: *mut *mut PostDescriptor) -> Code;
    ep_create = GNI_EpCreate(nic: Handle, cq: Handle, ep: *mut Handle) -> Code;
    ep_bind = GNI_EpBind(ep: Handle, address: u32, instance: u32) -> Code;
    ep_set_event_data = GNI_EpSetEventData(ep: Handle, local: u32, remote: u32) -> Code;
    ep_unbind = GNI_EpUnbind(ep: Handle) -> Code;
    ep_destroy = GNI_EpDestroy(ep: Handle) -> Code;
    mem_register = GNI_MemRegister(nic: Handle, address: u64, len: u64, cq: Handle, flags: u32,
        index: u32, memory: *mut MemHandle) -> Code;
    mem_deregister = GNI_MemDeregister(nic: Handle, memory: *mut MemHandle) -> Code;
    post_fma = GNI_PostFma(ep: Handle, descriptor: *mut PostDescriptor) -> Code;
    post_rdma = GNI_PostRdma(ep: Handle, descriptor: *mut PostDescriptor) -> Code;
    cq_get_rem_inst_id = gni_cq_get_rem_inst_id(entry: CqEntry) -> u64;
    cq_rem_overrun = gni_cq_rem_overrun(entry: CqEntry) -> u64;
}
