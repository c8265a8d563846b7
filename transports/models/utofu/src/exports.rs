//! The functions of `utofu.h`. Each pointer argument must be null or valid as the header says.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong, c_void};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};

use model_core::{Address, Change, Command, Fabric, Local, Region, Update, can_pin};
use utofu_sys::*;

use crate::device::{
    Device, NO_PATH, OFFSET_BITS, Queues, Vcq, device, place, split_vcq_id, stadd, vcq_id,
};
use crate::memory;

type Outcome = Result<(), c_int>;

/// The flags that take no argument, and then the fields for the SPS and the path.
const POST_FLAGS: c_ulong = 0xc12f | 0xf << 24 | 0xff << 28;

fn call(body: impl FnOnce(&'static Device) -> Outcome) -> c_int {
    let device = match device() {
        Ok(device) => device,
        Err(code) => return code,
    };
    let code = body(device).err().unwrap_or(SUCCESS);
    if (ERR_OUT_OF_RESOURCE + 1..=ERR_INVALID_ARG).contains(&code) {
        device.rejected.add(1);
    }
    code
}

fn require(condition: bool, code: c_int) -> Outcome {
    if condition { Ok(()) } else { Err(code) }
}

/// # Safety
/// `pointer` must be null or valid for the rest of the call.
unsafe fn out<'a, T>(pointer: *mut T) -> Result<&'a mut T, c_int> {
    // SAFETY: the caller says so.
    unsafe { pointer.as_mut() }.ok_or(ERR_INVALID_POINTER)
}

fn queues(device: &Device, vcq: VcqHdl) -> Result<Arc<Queues>, c_int> {
    let vcqs = device.vcqs.read().unwrap_or_else(PoisonError::into_inner);
    vcqs.get(&vcq).cloned().ok_or(ERR_INVALID_VCQ_HDL)
}

/// Defines C functions whose bodies get the device, return an `Outcome` and may use pointers.
macro_rules! export {
    ($(fn $name:ident($device:pat $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: the bodies use only the caller's pointers, as the header allows.
            call(|$device| unsafe { $body })
        }
    )*};
}

export! {
    fn utofu_get_onesided_tnis(device, ids: *mut *mut TniId, count: *mut usize) {
        let (ids, count) = (out(ids)?, out(count)?);
        *ids = libc::calloc(device.tnis.len() + 1, size_of::<TniId>()).cast();
        require(!ids.is_null(), ERR_OUT_OF_MEMORY)?;
        *count = device.tnis.len();
        ids.copy_from_nonoverlapping(device.tnis.as_ptr(), *count);
        Ok(())
    }

    fn utofu_query_onesided_caps(device, tni: TniId, caps: *mut *mut OnesidedCaps) {
        require(device.tnis.contains(&tni), ERR_INVALID_TNI_ID)?;
        *out(caps)? = ptr::from_ref(&device.caps).cast_mut();
        Ok(())
    }

    fn utofu_create_vcq(device, tni: TniId, flags: c_ulong, vcq: *mut VcqHdl) {
        create_vcq(device, tni, flags, out(vcq)?)
    }

    fn utofu_free_vcq(device, vcq: VcqHdl) {
        let mut vcqs = device.vcqs.write().unwrap_or_else(PoisonError::into_inner);
        let queues = vcqs.get(&vcq).ok_or(ERR_INVALID_VCQ_HDL)?;
        require(queues.tcq.unread() == 0, ERR_BUSY)?;
        device.with(|fabric| fabric.close(queues.port));
        vcqs.remove(&vcq);
        device.queues.add(-1);
        Ok(())
    }

    fn utofu_query_vcq_id(device, vcq: VcqHdl, id: *mut VcqId) {
        let port = queues(device, vcq)?.port;
        let node = device.with(|fabric| fabric.node());
        *out(id)? = vcq_id(Address { node, port }, NO_PATH);
        Ok(())
    }

    fn utofu_set_vcq_id_path(_, id: *mut VcqId, coords: *mut u8) {
        let id = out(id)?;
        let path = match coords.cast::<[u8; 3]>().as_ref() {
            None => 0,
            Some(&[a @ 0..2, b @ 0..3, c @ 0..2]) => a * 6 + b * 2 + c,
            Some(_) => return Err(ERR_INVALID_PATH),
        };
        *id = vcq_id(split_vcq_id(*id)?.0, path);
        Ok(())
    }

    fn utofu_reg_mem(
        device, vcq: VcqHdl, base: *mut c_void, len: usize, flags: c_ulong, result: *mut Stadd
    ) {
        let (port, result) = (queues(device, vcq)?.port, out(result)?);
        require(flags & !REG_MEM_FLAG_READ_ONLY == 0, ERR_INVALID_FLAGS)?;
        require((1..1 << (OFFSET_BITS - 1)).contains(&len), ERR_INVALID_SIZE)?;
        let (base, writable) = (base.expose_provenance(), flags == 0);
        require(can_pin(base, len, writable), ERR_INVALID_ADDRESS)?;
        let region = Region { base, len, origin: base as u64 % 256, writable, relaxed: false };
        *result = stadd(memory::register(device, port, region).ok_or(ERR_FULL)?);
        device.registrations.add(1);
        Ok(())
    }

    fn utofu_dereg_mem(device, vcq: VcqHdl, stadd: Stadd, flags: c_ulong) {
        let port = queues(device, vcq)?.port;
        require(flags == 0, ERR_INVALID_FLAGS)?;
        require(memory::deregister(device, port, place(stadd)), ERR_INVALID_STADD)?;
        device.registrations.add(-1);
        Ok(())
    }

    fn utofu_put(
        device, vcq: VcqHdl, target: VcqId, local: Stadd, remote: Stadd, len: usize,
        edata: u64, flags: c_ulong, cbdata: *mut c_void
    ) {
        let local = Local::Source(place(local));
        post(device, vcq, target, (local, None), remote, len, (edata, flags, cbdata))
    }

    fn utofu_get(
        device, vcq: VcqHdl, target: VcqId, local: Stadd, remote: Stadd, len: usize,
        edata: u64, flags: c_ulong, cbdata: *mut c_void
    ) {
        let local = Local::Destination(place(local));
        post(device, vcq, target, (local, None), remote, len, (edata, flags, cbdata))
    }

    fn utofu_put_piggyback(
        device, vcq: VcqHdl, target: VcqId, bytes: *mut c_void, remote: Stadd, len: usize,
        edata: u64, flags: c_ulong, cbdata: *mut c_void
    ) {
        require(len <= device.caps.max_piggyback_size, ERR_INVALID_SIZE)?;
        require(!bytes.is_null(), ERR_INVALID_POINTER)?;
        let local = Local::Inline(std::slice::from_raw_parts(bytes.cast(), len).to_vec());
        post(device, vcq, target, (local, None), remote, len, (edata, flags, cbdata))
    }

    fn utofu_put_piggyback8(
        device, vcq: VcqHdl, target: VcqId, value: u64, remote: Stadd, len: usize,
        edata: u64, flags: c_ulong, cbdata: *mut c_void
    ) {
        let local = Local::Inline(value.to_le_bytes().get(..len).ok_or(ERR_INVALID_SIZE)?.to_vec());
        post(device, vcq, target, (local, None), remote, len, (edata, flags, cbdata))
    }

    fn utofu_armw4(
        device, vcq: VcqHdl, target: VcqId, op: c_int, operand: u32, remote: Stadd,
        edata: u64, flags: c_ulong, cbdata: *mut c_void
    ) {
        let local = atomic(device, Some(op), operand.into(), 0)?;
        post(device, vcq, target, local, remote, 4, (edata, flags, cbdata))
    }

    fn utofu_armw8(
        device, vcq: VcqHdl, target: VcqId, op: c_int, operand: u64, remote: Stadd,
        edata: u64, flags: c_ulong, cbdata: *mut c_void
    ) {
        let local = atomic(device, Some(op), operand, 0)?;
        post(device, vcq, target, local, remote, 8, (edata, flags, cbdata))
    }

    fn utofu_cswap4(
        device, vcq: VcqHdl, target: VcqId, old: u32, new: u32, remote: Stadd,
        edata: u64, flags: c_ulong, cbdata: *mut c_void
    ) {
        let local = atomic(device, None, new.into(), old.into())?;
        post(device, vcq, target, local, remote, 4, (edata, flags, cbdata))
    }

    fn utofu_cswap8(
        device, vcq: VcqHdl, target: VcqId, old: u64, new: u64, remote: Stadd,
        edata: u64, flags: c_ulong, cbdata: *mut c_void
    ) {
        let local = atomic(device, None, new, old)?;
        post(device, vcq, target, local, remote, 8, (edata, flags, cbdata))
    }

    fn utofu_poll_tcq(device, vcq: VcqHdl, flags: c_ulong, cbdata: *mut *mut c_void) {
        let (queues, cbdata) = (queues(device, vcq)?, out(cbdata)?);
        require(flags == 0, ERR_INVALID_FLAGS)?;
        // So a command's TCQ notice may show after its MRQ notice.
        require(queues.tcq.unread() == 0 || device.with(Fabric::toss), ERR_NOT_FOUND)?;
        let (code, data) = queues.tcq.pop().ok_or_else(|| empty(device))?;
        queues.toq_used.fetch_sub(1, Relaxed);
        *cbdata = ptr::with_exposed_provenance_mut(data);
        require(code == SUCCESS, code)
    }

    fn utofu_poll_mrq(device, vcq: VcqHdl, flags: c_ulong, notice: *mut MrqNotice) {
        let (queues, notice) = (queues(device, vcq)?, out(notice)?);
        require(flags == 0, ERR_INVALID_FLAGS)?;
        let code;
        (code, *notice) = queues.mrq.pop().ok_or_else(|| empty(device))?;
        require(code == SUCCESS, code)
    }

    fn utofu_query_num_unread_tcq(device, vcq: VcqHdl, count: *mut usize) {
        *out(count)? = queues(device, vcq)?.tcq.unread();
        Ok(())
    }

    fn utofu_query_num_unread_mrq(device, vcq: VcqHdl, count: *mut usize) {
        *out(count)? = queues(device, vcq)?.mrq.unread();
        Ok(())
    }
}

fn empty(device: &Device) -> c_int {
    device.help();
    ERR_NOT_FOUND
}

fn create_vcq(device: &'static Device, tni: TniId, flags: c_ulong, vcq: &mut VcqHdl) -> Outcome {
    require(device.tnis.contains(&tni), ERR_INVALID_TNI_ID)?;
    let known = VCQ_FLAG_THREAD_SAFE | VCQ_FLAG_EXCLUSIVE;
    require(flags & !known == 0, ERR_INVALID_FLAGS)?;
    require(flags & !device.vcq_flags == 0, ERR_NOT_SUPPORTED)?;
    let mut vcqs = device.vcqs.write().unwrap_or_else(PoisonError::into_inner);
    let used = vcqs.values().filter(|queues| queues.tni == tni).count();
    require(used < device.vcqs_per_tni, ERR_FULL)?;
    let handle = |port| (port as VcqHdl) << 4;
    let made = device.vcqs_made.fetch_add(1, Relaxed);
    let vacant = (1..=made).find(|&port| device.reuse && !vcqs.contains_key(&handle(port)));
    let port = vacant.unwrap_or(made + 1);
    let queues = Arc::new(Queues {
        tni,
        port,
        tcq: Default::default(),
        mrq: Default::default(),
        toq_used: AtomicUsize::new(0),
    });
    *vcq = handle(port);
    vcqs.insert(*vcq, queues.clone());
    drop(vcqs);
    device.with(|fabric| fabric.open(port, Vcq { queues, device }));
    device.queues.add(1);
    Ok(())
}

/// The origin's side of a command, and its atomic if it is one.
type Kind = (Local, Option<Update>);

/// With no `op` it is a compare-and-swap.
fn atomic(device: &Device, op: Option<c_int>, operand: u64, compare: u64) -> Result<Kind, c_int> {
    let change = match op {
        None => Change::CompareSwap,
        Some(ARMW_OP_SWAP) => Change::Swap,
        Some(ARMW_OP_ADD) => Change::Add,
        Some(ARMW_OP_XOR) => Change::Xor,
        Some(ARMW_OP_AND) => Change::And,
        Some(ARMW_OP_OR) => Change::Or,
        Some(_) => return Err(ERR_INVALID_OP),
    };
    require(
        device.caps.armw_ops >> op.unwrap_or(0) & 1 != 0,
        ERR_INVALID_OP,
    )?;
    let update = Update {
        change,
        operand,
        compare,
    };
    Ok((Local::Fetched(0), Some(update)))
}

fn post(
    device: &Device,
    vcq: VcqHdl,
    target: VcqId,
    (local, update): Kind,
    remote: Stadd,
    len: usize,
    (edata, flags, cbdata): (u64, c_ulong, *mut c_void),
) -> Outcome {
    let queues = queues(device, vcq)?;
    let (target, path) = split_vcq_id(target)?;
    require(path != NO_PATH, ERR_INVALID_PATH)?;
    require(flags & !POST_FLAGS == 0, ERR_INVALID_FLAGS)?;
    require(len <= device.caps.max_putget_size, ERR_INVALID_SIZE)?;
    require(
        update.is_none() || remote.is_multiple_of(len as u64),
        ERR_INVALID_STADD,
    )?;
    require(edata <= 0xff, ERR_INVALID_EDATA)?;
    let notify = flags & FLAG_REMOTE_MRQ_NOTICE != 0 || device.unasked_notices;
    let command = Command {
        port: queues.port,
        target,
        path: path ^ (flags >> 28) as u8,
        local,
        remote: place(remote),
        len,
        update,
        flag: None,
        ordered: flags & FLAG_STRONG_ORDER != 0,
        notice: notify.then_some(edata),
        context: [edata, flags as _, cbdata.expose_provenance() as u64],
    };
    device.with(|fabric| {
        let room = queues.toq_used.load(Relaxed) < device.toq_entries;
        require(room && !fabric.refuses(), ERR_BUSY)?;
        queues.toq_used.fetch_add(1, Relaxed);
        fabric.trace(|| describe(&command, queues.tni, flags));
        // SAFETY: no uTofu command has an unregistered source.
        unsafe { fabric.post(command) };
        Ok(())
    })
}

fn describe(command: &Command, tni: TniId, flags: c_ulong) -> String {
    let kind = match command.local {
        Local::Inline(_) => "piggyback",
        Local::Destination(_) => "get",
        Local::Fetched(_) => "atomic",
        _ => "put",
    };
    let named = |flag, name| if flags & flag != 0 { name } else { "" };
    let order = named(FLAG_STRONG_ORDER, " ordered");
    let cache = named(FLAG_CACHE_INJECTION, " injected");
    format!("{tni}: {kind} {}{order}{cache}", command.len)
}
