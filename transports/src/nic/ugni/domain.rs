//! The communication domain with its NIC and two completion queues.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use ugni_sys::{self as sys, Api, Code, Handle, MemHandle};

use super::credentials::Credentials;
use crate::{Error, Result};

/// Instance ids to try. One may be taken by MPI or by another process of the node.
const ATTEMPTS: usize = 32;

pub(super) fn failure(call: &str, code: Code) -> String {
    format!("{call} gave {}", sys::code_name(code))
}

/// The error of a call that makes something, which may fail for lack of room.
pub(super) fn check(call: &str, code: Code, otherwise: fn(String) -> Error) -> Result<()> {
    match code {
        sys::RC_SUCCESS => Ok(()),
        sys::RC_ERROR_RESOURCE | sys::RC_ERROR_NOMEM => Err(Error::Exhausted(failure(call, code))),
        _ => Err(otherwise(failure(call, code))),
    }
}

pub(super) struct Domain {
    pub api: Api,
    cdm: Handle,
    pub nic: Handle,
    /// The completions of our own posts.
    pub posts: Handle,
    /// The doorbells that peers use. A queue serves one side only.
    pub doorbells: Handle,
    pub address: u32,
    pub instance: u32,
}

/// An id of 24 bits: the process's, which has at most 22, and a count. The top bit keeps it clear
/// of the ranks that MPI uses as its ids.
fn next_instance() -> u32 {
    static MADE: AtomicU32 = AtomicU32::new(0);
    let count = MADE.fetch_add(1, Ordering::Relaxed);
    1 << 23 | std::process::id().wrapping_add(count.wrapping_mul(0x40_9e37)) & 0x7f_ffff
}

impl Domain {
    pub fn open(api: Api, credentials: Credentials, posts: u32, doorbells: u32) -> Result<Self> {
        let mut attempts = (0..ATTEMPTS).map(|_| Self::attach(api, credentials));
        let taken = |attempt: &_| matches!(attempt, Err((_, sys::RC_INVALID_STATE)));
        let mut domain = (attempts.find(|attempt| !taken(attempt)))
            .unwrap_or(Err(("GNI_CdmAttach", sys::RC_INVALID_STATE)))
            .map_err(|(call, code)| {
                Error::Unavailable(format!("{}; {}", failure(call, code), credentials.advice()))
            })?;
        domain.posts = domain.create_queue(posts)?;
        domain.doorbells = domain.create_queue(doorbells)?;
        Ok(domain)
    }

    fn attach(api: Api, job: Credentials) -> std::result::Result<Self, (&'static str, Code)> {
        let modes =
            sys::CDM_MODE_FORK_FULLCOPY | sys::CDM_MODE_ERR_NO_KILL | sys::CDM_MODE_FMA_SHARED;
        let (instance, mut cdm) = (next_instance(), ptr::null_mut());
        // SAFETY: `cdm` is a valid place for the result.
        match unsafe { (api.cdm_create)(instance, job.ptag, job.cookie, modes, &mut cdm) } {
            sys::RC_SUCCESS => {}
            code => return Err(("GNI_CdmCreate", code)),
        }
        let mut domain = Self {
            api,
            cdm,
            nic: ptr::null_mut(),
            posts: ptr::null_mut(),
            doorbells: ptr::null_mut(),
            address: 0,
            instance,
        };
        // SAFETY: the domain is open, and both are valid places for the results.
        match unsafe { (api.cdm_attach)(cdm, job.device, &mut domain.address, &mut domain.nic) } {
            sys::RC_SUCCESS => Ok(domain),
            code => Err(("GNI_CdmAttach", code)),
        }
    }

    fn create_queue(&self, entries: u32) -> Result<Handle> {
        let (create, mut queue, none) = (self.api.cq_create, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the NIC is attached, there is no handler, and `queue` is a valid place.
        match unsafe {
            create(
                self.nic,
                entries,
                0,
                sys::CQ_NOBLOCK,
                none,
                none,
                &mut queue,
            )
        } {
            sys::RC_SUCCESS => Ok(queue),
            code => Err(Error::Unavailable(failure("GNI_CqCreate", code))),
        }
    }

    /// Registers a range, widened to whole 4-byte words so that a get can cover any part of it.
    ///
    /// # Safety
    /// The memory must stay valid until it is deregistered. `queue` is null or this domain's.
    pub unsafe fn register(
        &self,
        base: *mut u8,
        len: usize,
        queue: Handle,
        flags: u32,
    ) -> Result<MemHandle> {
        let base = base.expose_provenance() as u64;
        let len = (base % 4 + len as u64).next_multiple_of(4);
        let (register, mut memory) = (self.api.mem_register, MemHandle::default());
        // SAFETY: the caller vouches for the range, and widening it reaches no other page.
        let code = unsafe { register(self.nic, base & !3, len, queue, flags, !0, &mut memory) };
        check("GNI_MemRegister", code, Error::Denied).map(|()| memory)
    }

    pub fn deregister(&self, mut memory: MemHandle) {
        // SAFETY: the NIC is attached, and `memory` is valid to read and write.
        unsafe { (self.api.mem_deregister)(self.nic, &mut memory) };
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: the handles are open, and nothing uses them after this.
        unsafe {
            for queue in [self.posts, self.doorbells] {
                if !queue.is_null() {
                    (self.api.cq_destroy)(queue);
                }
            }
            (self.api.cdm_destroy)(self.cdm);
        }
    }
}
