//! uGNI's functions. Each pointer argument must be null or valid as the interface says.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use model_core::{Address, Fault, Region, can_pin};
use ugni_sys::*;

use crate::device::{
    Cq, Device, Domain, Endpoint, FAULT_SHIFT, Nic, OVERRUN, Object, Outcome, device, lock, require,
};
use crate::post::post;

/// The registration flags that a user may set: read-only, and those for host order.
const MEMORY_FLAGS: u32 =
    MEM_READ_ONLY | MEM_STRICT_PI_ORDERING | MEM_PI_FLUSH | MEM_RELAXED_PI_ORDERING;
/// A registration covers whole pages.
const PAGE: u64 = 4096;

fn call(body: impl FnOnce(&'static Device) -> Outcome) -> Code {
    let device = match device() {
        Ok(device) => device,
        Err(code) => return code,
    };
    let code = body(device).err().unwrap_or(RC_SUCCESS);
    if matches!(
        code,
        RC_INVALID_PARAM | RC_ALIGNMENT_ERROR | RC_DESCRIPTOR_ERROR
    ) {
        device.rejected.add(1);
    }
    code
}

/// # Safety
/// `pointer` must be null or valid for the rest of the call.
unsafe fn out<'a, T>(pointer: *mut T) -> Result<&'a mut T, Code> {
    // SAFETY: the caller says so.
    unsafe { pointer.as_mut() }.ok_or(RC_INVALID_PARAM)
}

fn new_handle(device: &Device, object: Object) -> Handle {
    ptr::without_provenance_mut(device.insert(object))
}

/// Defines C functions whose bodies get the device, return an `Outcome` and may use pointers.
macro_rules! export {
    ($(fn $name:ident($device:pat $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Code {
            // SAFETY: the bodies use only the caller's pointers, as the interface allows.
            call(|$device| unsafe { $body })
        }
    )*};
}

export! {
    fn GNI_CdmCreate(device, instance: u32, _ptag: u8, cookie: u32, modes: u32, cdm: *mut Handle) {
        let cdm = out(cdm)?;
        // At most one way to treat `fork`.
        require(instance < 1 << 24 && (modes & 7).count_ones() <= 1, RC_INVALID_PARAM)?;
        *cdm = new_handle(device, Object::Cdm(Domain { instance, cookie, modes }, 0));
        device.handles.add(1);
        Ok(())
    }

    fn GNI_GetPtag(_, id: u32, cookie: u32, ptag: *mut u8) {
        require(id == 0, RC_NO_MATCH)?;
        *out(ptag)? = (cookie % 255) as u8 + 1;
        Ok(())
    }

    fn GNI_GetDeviceType(device, kind: *mut u32) {
        *out(kind)? = if device.is_gemini { 0 } else { DEVICE_ARIES };
        Ok(())
    }

    fn GNI_CdmAttach(device, cdm: Handle, id: u32, address: *mut u32, nic: *mut Handle) {
        let (address, nic) = (out(address)?, out(nic)?);
        let Some(Object::Cdm(domain, _)) = device.object(cdm) else {
            return Err(RC_INVALID_PARAM);
        };
        require(id == 0, RC_NO_MATCH)?;
        require(device.cookie.is_none_or(|n| n == domain.cookie.into()), RC_PERMISSION_ERROR)?;
        let (source_queues, remote_queues) = Default::default();
        let port = Nic { device, source_queues, remote_queues };
        require(device.with(|fabric| fabric.open(domain.instance, port)), RC_INVALID_STATE)?;
        *address = device.with(|fabric| fabric.node());
        *nic = new_handle(device, Object::Nic(domain));
        device.replace(cdm.addr(), Some(Object::Cdm(domain, nic.addr())));
        Ok(())
    }

    fn GNI_CdmDestroy(device, cdm: Handle) {
        let Some(Object::Cdm(domain, nic)) = device.object(cdm) else {
            return Err(RC_INVALID_PARAM);
        };
        if nic != 0 {
            device.with(|fabric| fabric.close(domain.instance));
            device.replace(nic, None);
        }
        device.replace(cdm.addr(), None);
        device.handles.add(-1);
        Ok(())
    }

    fn GNI_CqCreate(
        device, nic: Handle, entries: u32, _delay: u32, mode: u32, handler: *const c_void,
        _context: *mut c_void, cq: *mut Handle
    ) {
        let (domain, cq) = (device.nic(nic)?, out(cq)?);
        require(entries > 0 && mode == CQ_NOBLOCK && handler.is_null(), RC_INVALID_PARAM)?;
        *cq = new_handle(device, Object::Cq(Arc::new(Cq {
            domain,
            capacity: entries as usize,
            entries: Default::default(),
            overrun: Default::default(),
            endpoints: Default::default(),
            regions: Default::default(),
            transactions: Default::default(),
        })));
        device.queues.add(1);
        Ok(())
    }

    fn GNI_CqDestroy(device, handle: Handle) {
        let cq = device.cq(handle)?;
        require(cq.endpoints.load(Relaxed) + cq.regions.load(Relaxed) == 0, RC_ERROR_RESOURCE)?;
        device.replace(handle.addr(), None);
        device.queues.add(-1);
        Ok(())
    }

    fn GNI_CqGetEvent(device, cq: Handle, entry: *mut CqEntry) {
        let (cq, entry) = (device.cq(cq)?, out(entry)?);
        let (event, overrun) = (cq.entries.pop(), cq.overrun.swap(false, Relaxed));
        if event.is_none() && !overrun {
            device.help();
            return Err(RC_NOT_DONE);
        }
        *entry = event.unwrap_or(0) | if overrun { OVERRUN } else { 0 };
        require(!overrun, RC_ERROR_RESOURCE)?;
        require(gni_cq_get_status(*entry) == 0, RC_TRANSACTION_ERROR)
    }

    fn GNI_GetCompleted(device, cq: Handle, entry: CqEntry, result: *mut *mut PostDescriptor) {
        let (cq, result, id) = (device.cq(cq)?, out(result)?, gni_cq_get_data(entry));
        let mut transactions = lock(&cq.transactions);
        // Destroying an endpoint drops its transactions, but not their events.
        let transaction = transactions.get_mut(&id).ok_or(RC_NO_MATCH)?;
        *result = ptr::with_exposed_provenance_mut(transaction.address);
        let intact = **result == transaction.descriptor;
        transaction.events -= 1;
        if transaction.events == 0 {
            transactions.remove(&id);
        }
        require(intact, RC_DESCRIPTOR_ERROR)?;
        require(gni_cq_get_status(entry) == 0, RC_TRANSACTION_ERROR)
    }

    fn GNI_CqErrorStr(_, entry: CqEntry, text: *mut c_void, len: u32) {
        let cause = match gni_cq_get_status(entry) {
            0 => c"no error",
            1 => c"no such NIC or instance",
            2 => c"invalid memory handle",
            3 => c"address out of bounds",
            4 => c"write to read-only memory",
            _ => c"injected error",
        };
        let cause = cause.to_bytes_with_nul();
        require(!text.is_null(), RC_INVALID_PARAM)?;
        require(cause.len() <= len as usize, RC_SIZE_ERROR)?;
        text.cast::<u8>().copy_from_nonoverlapping(cause.as_ptr(), cause.len());
        Ok(())
    }

    fn GNI_CqErrorRecoverable(_, entry: CqEntry, recoverable: *mut u32) {
        require(gni_cq_get_status(entry) != 0, RC_INVALID_STATE)?;
        *out(recoverable)? = (gni_cq_get_status(entry) == Fault::Transient as u64).into();
        Ok(())
    }

    fn GNI_EpCreate(device, nic: Handle, cq: Handle, handle: *mut Handle) {
        let (domain, cq, handle) = (device.nic(nic)?, device.cq(cq)?, out(handle)?);
        let usable = cq.domain.instance == domain.instance && cq.regions.load(Relaxed) == 0;
        require(usable, RC_INVALID_PARAM)?;
        cq.endpoints.fetch_add(1, Relaxed);
        *handle = new_handle(device, Object::Endpoint(Arc::new(Endpoint {
            domain,
            cq: cq.clone(),
            target: Default::default(),
            remote_data: AtomicU64::new(domain.instance.into()),
        })));
        let key = handle.addr() as u64;
        device.with(|fabric| fabric.port(domain.instance)?.source_queues.insert(key, cq));
        device.handles.add(1);
        Ok(())
    }

    fn GNI_EpBind(device, handle: Handle, node: u32, port: u32) {
        let endpoint = device.endpoint(handle)?;
        let mut target = lock(&endpoint.target);
        require(target.is_none() && (node | port) < 1 << 24, RC_INVALID_PARAM)?;
        *target = Some(Address { node, port });
        Ok(())
    }

    fn GNI_EpSetEventData(device, handle: Handle, _local: u32, remote: u32) {
        device.endpoint(handle)?.remote_data.store(remote.into(), Relaxed);
        Ok(())
    }

    fn GNI_EpUnbind(device, handle: Handle) {
        let endpoint = device.endpoint(handle)?;
        let busy = lock(&endpoint.cq.transactions).values().any(|t| t.endpoint == handle.addr());
        require(!busy, RC_NOT_DONE)?;
        *lock(&endpoint.target) = None;
        Ok(())
    }

    fn GNI_EpDestroy(device, handle: Handle) {
        let (endpoint, key) = (device.endpoint(handle)?, handle.addr() as u64);
        device.with(|fabric| {
            fabric.cancel(|command| command.context[2] == key);
            fabric.port(endpoint.domain.instance)?.source_queues.remove(&key)
        });
        lock(&endpoint.cq.transactions).retain(|_, t| t.endpoint != handle.addr());
        endpoint.cq.endpoints.fetch_sub(1, Relaxed);
        device.replace(handle.addr(), None);
        device.handles.add(-1);
        Ok(())
    }

    fn GNI_MemRegister(
        device, nic: Handle, address: u64, len: u64, cq: Handle, flags: u32, _index: u32,
        memory: *mut MemHandle
    ) {
        let (domain, memory) = (device.nic(nic)?, out(memory)?);
        let cq = (!cq.is_null()).then(|| device.cq(cq)).transpose()?;
        let usable = cq.as_ref().is_none_or(|cq| {
            cq.domain.instance == domain.instance && cq.endpoints.load(Relaxed) == 0
        });
        let writable = flags & MEM_READ_ONLY == 0;
        require(usable && len > 0 && flags & !MEMORY_FLAGS == 0, RC_INVALID_PARAM)?;
        let pinned = len < 1 << 48 && can_pin(address as usize, len as usize, writable);
        require(pinned, RC_PERMISSION_ERROR)?;
        let origin = address - address % PAGE;
        let len = (address + len - origin).next_multiple_of(PAGE) as usize;
        let relaxed = flags & MEM_STRICT_PI_ORDERING == 0 && flags & MEM_RELAXED_PI_ORDERING != 0;
        let region = Region { base: origin as usize, len, origin, writable, relaxed };
        let serial = device.serial().rotate_left(32);
        let key = domain.key([serial, !serial]);
        device.with(|fabric| {
            require(fabric.register(domain.instance, key, region), RC_ERROR_RESOURCE)?;
            fabric.trace(|| format!("memory: {} {len}", if relaxed { "relaxed" } else { "strict" }));
            if let (Some(cq), Some(port)) = (cq, fabric.port(domain.instance)) {
                cq.regions.fetch_add(1, Relaxed);
                port.remote_queues.insert(key, cq);
            }
            Outcome::Ok(())
        })?;
        *memory = [serial, !serial];
        device.registrations.add(1);
        Ok(())
    }

    fn GNI_MemDeregister(device, nic: Handle, memory: *mut MemHandle) {
        let domain = device.nic(nic)?;
        let key = domain.key(*out(memory)?);
        let cq = device.with(|fabric| {
            fabric.deregister(domain.instance, key)?;
            Some(fabric.port(domain.instance)?.remote_queues.remove(&key))
        });
        cq.ok_or(RC_INVALID_PARAM)?.map(|cq| cq.regions.fetch_sub(1, Relaxed));
        device.registrations.add(-1);
        Ok(())
    }

    fn GNI_PostFma(device, endpoint: Handle, descriptor: *mut PostDescriptor) {
        post(device, endpoint, out(descriptor)?, false)
    }

    fn GNI_PostRdma(device, endpoint: Handle, descriptor: *mut PostDescriptor) {
        post(device, endpoint, out(descriptor)?, true)
    }
}

#[unsafe(no_mangle)]
extern "C" fn gni_cq_get_status(entry: CqEntry) -> u64 {
    (entry & !OVERRUN) >> FAULT_SHIFT
}

#[unsafe(no_mangle)]
extern "C" fn gni_cq_get_data(entry: CqEntry) -> u64 {
    entry % (1 << FAULT_SHIFT)
}

#[unsafe(no_mangle)]
extern "C" fn gni_cq_get_rem_inst_id(entry: CqEntry) -> u64 {
    entry % (1 << 32)
}

#[unsafe(no_mangle)]
extern "C" fn gni_cq_overrun(entry: CqEntry) -> u64 {
    (entry & OVERRUN != 0).into()
}

#[unsafe(no_mangle)]
extern "C" fn gni_cq_rem_overrun(entry: CqEntry) -> u64 {
    gni_cq_overrun(entry)
}
