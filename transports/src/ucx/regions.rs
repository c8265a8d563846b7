//! This rank's regions, and the regions of peers that it has imported.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::rc::Rc;

use slab::Slab;
use ucx_sys::*;

use super::wire::{Key, Spot};
use super::worker::{Context, Endpoint, Started, Status, bytes, check};
use crate::{Error, MAX_KEY, Pages, Peer, Protection, Region, Result};

/// What the contract promises of an allocation.
const ALIGNMENT: usize = 256;

/// Memory that UCX knows of.
struct Mapping {
    context: Rc<Context>,
    handle: ucp_mem_h,
}

impl Mapping {
    /// Registers a range, or with a null `base` allocates one.
    unsafe fn new(
        context: &Rc<Context>,
        base: *mut u8,
        len: usize,
        access: Protection,
    ) -> Status<Self> {
        let read = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ;
        let write = UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_WRITE;
        let params = ucp_mem_map_params_t {
            field_mask: (UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | UCP_MEM_MAP_PARAM_FIELD_FLAGS
                | UCP_MEM_MAP_PARAM_FIELD_PROT)
                .into(),
            address: base.cast(),
            length: len,
            flags: if base.is_null() {
                UCP_MEM_MAP_ALLOCATE
            } else {
                0
            },
            prot: if access == Protection::Read {
                read
            } else {
                read | write
            },
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live, and the caller vouches for the range.
        check(unsafe {
            context
                .library
                .ucp
                .ucp_mem_map(context.handle, &params, &mut handle)
        })?;
        Ok(Self {
            context: Rc::clone(context),
            handle,
        })
    }

    fn base(&self) -> Status<*mut u8> {
        let mut attributes = ucp_mem_attr_t {
            field_mask: UCP_MEM_ATTR_FIELD_ADDRESS.into(),
            ..Default::default()
        };
        // SAFETY: the mapping is live.
        check(unsafe {
            self.context
                .library
                .ucp
                .ucp_mem_query(self.handle, &mut attributes)
        })?;
        Ok(attributes.address.cast())
    }

    fn with_packed_key(&self, read: impl FnOnce(&[u8])) -> Status {
        let ucp = &self.context.library.ucp;
        let (mut packed, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the mapping is live, and the buffer is released only after it is read.
        unsafe {
            check(ucp.ucp_rkey_pack(self.context.handle, self.handle, &mut packed, &mut len))?;
            read(bytes(packed, len));
            ucp.ucp_rkey_buffer_release(packed);
        }
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the only handle, and we hold its context.
        unsafe {
            self.context
                .library
                .ucp
                .ucp_mem_unmap(self.context.handle, self.handle)
        };
    }
}

struct Local {
    /// The slot in the low half, and a serial number above, so that a stale name finds nothing.
    id: u64,
    base: *mut u8,
    len: usize,
    access: Protection,
    allocated: bool,
    mapping: Option<Mapping>,
    _pages: Option<Pages>,
}

/// This rank's regions. Those that only messages will reach are not shown to UCX at all.
pub(super) struct Regions {
    table: Slab<Local>,
    serial: u32,
    context: Rc<Context>,
    map_allocated: bool,
    map_registered: bool,
}

impl Regions {
    pub fn new(context: Rc<Context>, map_allocated: bool, map_registered: bool) -> Self {
        Self {
            table: Slab::new(),
            serial: 0,
            context,
            map_allocated,
            map_registered,
        }
    }

    fn insert(&mut self, local: Local) -> Region {
        self.serial = self.serial.wrapping_add(1);
        let id = u64::from(self.serial) << 32 | self.table.vacant_key() as u64;
        let Local { base, len, .. } = local;
        self.table.insert(Local { id, ..local });
        Region { id, base, len }
    }

    fn get(&self, id: u64) -> Option<&Local> {
        self.table
            .get(id as u32 as usize)
            .filter(|local| local.id == id)
    }

    pub fn allocate(&mut self, len: usize) -> Result<Region> {
        let (base, mapping, _pages) = if self.map_allocated {
            let exhausted = |status| {
                let cause = self.context.library.explain(status);
                Error::Exhausted(format!("UCX cannot allocate {len} bytes: {cause}"))
            };
            // UCX rounds lengths up without checking for overflow.
            if len > isize::MAX as usize / 2 {
                return Err(exhausted(UCS_ERR_NO_MEMORY));
            }
            // SAFETY: UCX chooses the memory. It promises neither alignment nor zeroes, so we
            // ask for spare bytes and clear an aligned range inside them.
            unsafe {
                let mapping = Mapping::new(
                    &self.context,
                    ptr::null_mut(),
                    len + ALIGNMENT,
                    Protection::ReadWrite,
                )
                .map_err(exhausted)?;
                let start = mapping.base().map_err(exhausted)?;
                let base = start.add(start.addr().wrapping_neg() % ALIGNMENT);
                base.write_bytes(0, len);
                (base, Some(mapping), None)
            }
        } else {
            let pages = Pages::new(len)?;
            (pages.base(), None, Some(pages))
        };
        let access = Protection::ReadWrite;
        Ok(self.insert(Local {
            id: 0,
            base,
            len,
            access,
            allocated: true,
            mapping,
            _pages,
        }))
    }

    /// # Safety
    /// The memory must stay valid for `access` until it is released.
    pub unsafe fn register(
        &mut self,
        base: *mut u8,
        len: usize,
        access: Protection,
    ) -> Result<Region> {
        if base.is_null() {
            return Err(Error::Invalid("cannot register a null pointer".into()));
        }
        // Memory that UCX will not register, such as read-only pages, is reached by messages.
        // SAFETY: the caller vouches for the range.
        let map = || unsafe { Mapping::new(&self.context, base, len, access) }.ok();
        let mapping = self.map_registered.then(map).flatten();
        Ok(self.insert(Local {
            id: 0,
            base,
            len,
            access,
            allocated: false,
            mapping,
            _pages: None,
        }))
    }

    pub fn release(&mut self, id: u64) {
        if self.get(id).is_some() {
            self.table.remove(id as u32 as usize);
        }
    }

    pub fn export(&self, owner: Peer, id: u64, out: &mut Vec<u8>) -> Result<()> {
        let unknown = || Error::Invalid("the region has been released".into());
        let local = self.get(id).ok_or_else(unknown)?;
        let key = Key {
            owner,
            allocated: local.allocated,
            region: id,
            base: local.base.addr() as u64,
            len: local.len,
            packed: &[],
        };
        let start = out.len();
        let packed = local.mapping.as_ref().is_some_and(|mapping| {
            mapping
                .with_packed_key(|packed| Key { packed, ..key }.encode(out))
                .is_ok()
        });
        // Without UCX's part, which grows with the number of NICs, messages still reach it.
        if !packed || out.len() - start > MAX_KEY {
            out.truncate(start);
            key.encode(out);
        }
        Ok(())
    }

    /// UCX's handle to a region, or null.
    pub fn handle(&self, id: u64) -> ucp_mem_h {
        let mapping = self.get(id).and_then(|local| local.mapping.as_ref());
        mapping.map_or(ptr::null_mut(), |mapping| mapping.handle)
    }

    /// The address of a range that a peer named, if it lies in a live region that allows `access`.
    pub fn resolve(&self, spot: Spot, len: u64, access: Protection) -> Option<*mut u8> {
        let local = self.get(spot.region)?;
        let allowed = access == Protection::Read || local.access == Protection::ReadWrite;
        let inside = spot.offset.checked_add(len)? <= local.len as u64;
        (allowed && inside).then(|| local.base.wrapping_add(spot.offset as usize))
    }
}

/// An unpacked key. It must not outlive the worker.
pub(super) struct RemoteKey {
    ucp: &'static Ucp,
    handle: ucp_rkey_h,
}

impl RemoteKey {
    /// Unpacks a key that has passed its checksum.
    pub fn unpack(endpoint: &Endpoint, packed: &[u8]) -> Status<Self> {
        let (ucp, mut handle) = (endpoint.ucp, ptr::null_mut());
        // SAFETY: the endpoint is live, and the bytes are those that the peer's UCX packed.
        check(unsafe {
            ucp.ucp_ep_rkey_unpack(endpoint.handle, packed.as_ptr().cast(), &mut handle)
        })?;
        Ok(Self { ucp, handle })
    }

    /// Where the peer's `address` is mapped in this process, if it is.
    pub fn pointer(&self, address: u64) -> Option<NonNull<u8>> {
        let mut mapped = ptr::null_mut();
        // SAFETY: the key is live, and the call only does arithmetic.
        check(unsafe { self.ucp.ucp_rkey_ptr(self.handle, address, &mut mapped) }).ok()?;
        NonNull::new(mapped.cast())
    }

    /// # Safety
    /// The key must be the endpoint's, and it and both ranges must last until the request ends.
    pub unsafe fn put(&self, endpoint: &Endpoint, from: Buffer, address: u64) -> Started {
        let (data, param) = (from.data.cast(), from.param());
        // SAFETY: as the caller promises.
        endpoint.started(unsafe {
            self.ucp.ucp_put_nbx(
                endpoint.handle,
                data,
                from.len,
                address,
                self.handle,
                &param,
            )
        })
    }

    /// # Safety
    /// As for [`put`](Self::put).
    pub unsafe fn get(&self, endpoint: &Endpoint, into: Buffer, address: u64) -> Started {
        let (data, param) = (into.data.cast(), into.param());
        // SAFETY: as the caller promises.
        endpoint.started(unsafe {
            self.ucp.ucp_get_nbx(
                endpoint.handle,
                data,
                into.len,
                address,
                self.handle,
                &param,
            )
        })
    }
}

impl Drop for RemoteKey {
    fn drop(&mut self) {
        // SAFETY: this is the only handle, and every operation that used it held a reference.
        unsafe { self.ucp.ucp_rkey_destroy(self.handle) };
    }
}

/// The local end of a put or get.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub data: *mut u8,
    pub len: usize,
    /// Its registration, or null. With no cache, UCX would otherwise register it each time.
    pub handle: ucp_mem_h,
}

impl Buffer {
    fn param(&self) -> ucp_request_param_t {
        ucp_request_param_t {
            op_attr_mask: if self.handle.is_null() {
                0
            } else {
                UCP_OP_ATTR_FIELD_MEMH
            },
            memh: self.handle,
            ..Default::default()
        }
    }
}

/// How a peer's region is reached.
pub(super) enum Route {
    Message,
    /// By loads and stores. The key keeps the mapping.
    Mapped {
        base: NonNull<u8>,
        _key: RemoteKey,
    },
    /// By UCP puts and gets.
    Rma(Rc<RemoteKey>),
}

/// A peer's region.
pub(super) struct Import {
    pub peer: Peer,
    pub region: u64,
    pub base: u64,
    pub route: Route,
}

impl Import {
    pub fn spot(&self, offset: usize) -> Spot {
        Spot {
            region: self.region,
            offset: offset as u64,
        }
    }
}
