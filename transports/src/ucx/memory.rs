//! Memory that UCX knows of, here and at peers.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::rc::Rc;

use taglane_sys::float::Untrapped;
use ucx_sys::*;

use super::worker::{Context, Endpoint, Started, Status, bytes, check, host_memory};
use crate::common::arena::{ALIGNMENT, Piece};
use crate::common::messaging::Direction;
use crate::common::regions::Key;
use crate::{Atomic, AtomicOp, MAX_KEY, Pages, Protection};

/// What stands behind a region.
pub(super) enum Backing {
    /// A part of memory that UCX has allocated.
    Piece(Piece),
    /// The caller's memory, which UCX has registered.
    Mapped(Mapping),
    /// The caller's memory, which UCX is to register if a peer is ever given its key.
    Deferred,
    /// Memory that only messages will reach, and which UCX is not shown at all.
    Unmapped { _pages: Option<Pages> },
}

/// A registration, or an allocation of UCX's.
pub(super) struct Mapping {
    context: Rc<Context>,
    handle: ucp_mem_h,
}

impl Mapping {
    /// Registers a range, or with a null `base` allocates one.
    ///
    /// # Safety
    /// A range must stay valid for `access` while the result lives.
    pub unsafe fn new(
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
                | UCP_MEM_MAP_PARAM_FIELD_PROT
                | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE)
                .into(),
            address: base.cast(),
            length: len,
            flags: u32::from(base.is_null()) * UCP_MEM_MAP_ALLOCATE,
            prot: read | (u32::from(access == Protection::ReadWrite) * write),
            memory_type: UCS_MEMORY_TYPE_HOST,
        };
        let (context, mut handle) = (Rc::clone(context), ptr::null_mut());
        let _untrapped = Untrapped::if_needed();
        // SAFETY: the context is live, and the caller vouches for the range.
        check(unsafe { (context.library.ucp).ucp_mem_map(context.handle, &params, &mut handle) })?;
        Ok(Self { context, handle })
    }

    /// Has UCX allocate memory. It promises neither zeroes nor alignment, so this asks for spare
    /// bytes and gives an aligned range inside them.
    pub fn allocate(context: &Rc<Context>, len: usize) -> Status<(*mut u8, Self)> {
        // UCX rounds lengths up without checking for overflow.
        if len > isize::MAX as usize / 2 {
            return Err(UCS_ERR_NO_MEMORY);
        }
        let mut attributes = ucp_mem_attr_t {
            field_mask: UCP_MEM_ATTR_FIELD_ADDRESS.into(),
            ..Default::default()
        };
        // SAFETY: UCX chooses the memory, and the aligned range lies inside it.
        unsafe {
            let this = Self::new(
                context,
                ptr::null_mut(),
                len + ALIGNMENT,
                Protection::ReadWrite,
            )?;
            check((context.library.ucp).ucp_mem_query(this.handle, &mut attributes))?;
            let start = attributes.address.cast::<u8>();
            let base = start.add(start.addr().wrapping_neg() % ALIGNMENT);
            Ok((base, this))
        }
    }

    /// Appends UCX's key, unless that fails or is too long. It grows with the number of NICs, and
    /// without it messages still reach the region.
    pub fn pack(&self, key: &mut Vec<u8>) {
        let (ucp, mut packed, mut len) = (&self.context.library.ucp, ptr::null_mut(), 0);
        // SAFETY: the mapping is live, and the buffer is released only after it is read.
        unsafe {
            if ucp.ucp_rkey_pack(self.context.handle, self.handle, &mut packed, &mut len) == UCS_OK
            {
                key.extend(bytes(
                    packed,
                    if Key::BYTES + 8 + len <= MAX_KEY {
                        len
                    } else {
                        0
                    },
                ));
                ucp.ucp_rkey_buffer_release(packed);
            }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let context = &self.context;
        // SAFETY: this is the only handle, and it holds its context.
        unsafe { (context.library.ucp).ucp_mem_unmap(context.handle, self.handle) };
    }
}

/// A peer's region, unpacked. It must not outlive the worker.
pub(super) struct RemoteKey {
    ucp: &'static Ucp,
    handle: ucp_rkey_h,
    /// The region's address at the peer.
    base: u64,
}

impl RemoteKey {
    /// Unpacks a key that has passed its checksum.
    pub fn unpack(endpoint: &Endpoint, base: u64, packed: &[u8]) -> Status<Self> {
        let (ucp, packed, mut handle) = (endpoint.ucp, packed.as_ptr().cast(), ptr::null_mut());
        // SAFETY: the endpoint is live, and the bytes are those that the peer's UCX packed.
        check(unsafe { ucp.ucp_ep_rkey_unpack(endpoint.handle, packed, &mut handle) })?;
        Ok(Self { ucp, handle, base })
    }

    /// Where the region is mapped in this process, if it is.
    pub fn pointer(&self) -> Option<NonNull<u8>> {
        let mut mapped = ptr::null_mut();
        // SAFETY: the key is live, and the call only does arithmetic.
        check(unsafe { self.ucp.ucp_rkey_ptr(self.handle, self.base, &mut mapped) }).ok()?;
        NonNull::new(mapped.cast())
    }

    /// Posts an atomic, whose old value then replaces the second of `words`.
    ///
    /// # Safety
    /// The key must be the endpoint's, and it and the words must last until the request ends.
    pub unsafe fn atomic(
        &self,
        endpoint: &Endpoint,
        atomic: Atomic,
        words: *mut [u64; 2],
    ) -> Started {
        let Atomic {
            op,
            operand,
            compare,
            width,
            offset,
            ..
        } = atomic.without_read();
        let (code, buffer) = (
            atomic_code(op).ok_or(UCS_ERR_UNSUPPORTED)?,
            words.cast::<u64>(),
        );
        let mut param = host_memory(ptr::null_mut());
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        param.datatype =
            (width.bytes() as u64) << UCP_DATATYPE_SHIFT | u64::from(UCP_DATATYPE_CONTIG);
        param.reply_buffer = buffer.wrapping_add(1).cast();
        let (ep, remote) = (endpoint.handle, self.base.wrapping_add(offset as u64));
        // SAFETY: as the caller promises.
        endpoint.started(unsafe {
            // A compare-and-swap takes its new value from the reply buffer.
            words.write([
                if op == AtomicOp::CompareSwap {
                    compare
                } else {
                    operand
                },
                operand,
            ]);
            (self.ucp).ucp_atomic_op_nbx(ep, code, buffer.cast(), 1, remote, self.handle, &param)
        })
    }

    /// # Safety
    /// The key must be the endpoint's, and it and both ranges must last until the request ends.
    pub unsafe fn transfer(
        &self,
        endpoint: &Endpoint,
        direction: Direction,
        (start, len, mapping): (*mut u8, usize, Option<&Mapping>),
        offset: usize,
    ) -> Started {
        let param = host_memory(mapping.map_or(ptr::null_mut(), |mapping| mapping.handle));
        let (ep, start) = (endpoint.handle, start.cast());
        let (ucp, remote) = (self.ucp, self.base.wrapping_add(offset as u64));
        // SAFETY: as the caller promises.
        endpoint.started(unsafe {
            match direction {
                Direction::Put => ucp.ucp_put_nbx(ep, start, len, remote, self.handle, &param),
                Direction::Get => ucp.ucp_get_nbx(ep, start, len, remote, self.handle, &param),
            }
        })
    }
}

/// UCX's code for an operation, if it has one.
pub(super) fn atomic_code(op: AtomicOp) -> Option<ucp_atomic_op_t> {
    match op {
        AtomicOp::Swap => Some(UCP_ATOMIC_OP_SWAP),
        AtomicOp::CompareSwap => Some(UCP_ATOMIC_OP_CSWAP),
        AtomicOp::Add | AtomicOp::Read => Some(UCP_ATOMIC_OP_ADD),
        AtomicOp::And => Some(UCP_ATOMIC_OP_AND),
        AtomicOp::Or => Some(UCP_ATOMIC_OP_OR),
        AtomicOp::Xor => Some(UCP_ATOMIC_OP_XOR),
        _ => None,
    }
}

impl Drop for RemoteKey {
    fn drop(&mut self) {
        // SAFETY: this is the only handle, and every request that used it held a reference.
        unsafe { self.ucp.ucp_rkey_destroy(self.handle) };
    }
}
