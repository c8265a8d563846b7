//! The libfabric objects of one rank, and the calls on them.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};

use ofi_sys::{self as sys, Library, call, fi_addr_t};
use taglane_sys::Errno;
use taglane_sys::float::Untrapped;

use super::info::Info;
use super::profile::Profile;
use crate::common::messaging::{Direction, Order};
use crate::{Error, Outcome, Protection, Result};

const AGAIN: isize = -(sys::FI_EAGAIN as isize);

/// The longest endpoint name, which is libfabric's `FI_PATH_MAX`.
pub(super) const MAX_NAME: usize = 256;

fn errno(code: isize) -> Errno {
    Errno::from_raw_os_error(code.unsigned_abs().clamp(1, 4095) as c_int)
}

/// Local bytes, with the descriptor of their registration.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub base: *mut u8,
    pub len: usize,
    pub descriptor: *mut c_void,
}

impl Buffer {
    fn vector(self) -> sys::iovec {
        sys::iovec {
            iov_base: self.base.cast(),
            iov_len: self.len,
        }
    }
}

/// What the completion queue held.
pub(super) enum Polled {
    /// So many entries, perhaps none.
    Done(usize),
    /// An operation failed. Its context is null if it was none of ours.
    Failed(*mut c_void, String),
    /// The queue itself failed.
    Broken(String),
}

/// A registration. It must be dropped before its endpoint.
pub(super) struct Registration(NonNull<sys::fid_mr>);

impl Registration {
    pub fn descriptor(&self) -> *mut c_void {
        // SAFETY: the registration is open.
        unsafe { (*self.0.as_ptr()).mem_desc }
    }

    pub fn key(&self) -> u64 {
        // SAFETY: the registration is open.
        unsafe { (*self.0.as_ptr()).key }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the registration is open, and its endpoint's domain outlives it.
        unsafe { sys::fi_close(self.0.as_ptr().cast()) };
    }
}

/// An endpoint and all that it stands on. A pointer is null until its object is open.
pub(super) struct Endpoint {
    pub api: Library,
    pub profile: Profile,
    fabric: *mut sys::fid_fabric,
    domain: *mut sys::fid_domain,
    addresses: *mut sys::fid_av,
    queue: *mut sys::fid_cq,
    endpoint: *mut sys::fid_ep,
    pub descriptor: Option<RawFd>,
    last_key: u64,
    info: Info,
}

// SAFETY: `FI_THREAD_DOMAIN` allows any thread, one at a time, and every call takes `&mut self`.
unsafe impl Send for Endpoint {}

impl Endpoint {
    /// Opens and enables an endpoint, under `name` if one is given.
    pub fn open(api: Library, info: Info, profile: Profile, name: Option<&CStr>) -> Result<Self> {
        let none = ptr::null_mut();
        let mut this = Self {
            api,
            profile,
            fabric: ptr::null_mut(),
            domain: ptr::null_mut(),
            addresses: ptr::null_mut(),
            queue: ptr::null_mut(),
            endpoint: ptr::null_mut(),
            descriptor: None,
            last_key: 0,
            info,
        };
        let (info, provider) = (this.info.as_ptr(), this.profile.name.clone());
        let check = |what: &str, code: isize| match code {
            0 => Ok(()),
            _ => Err(Error::Unavailable(format!(
                "{what} failed on the {provider} provider: {}",
                api.describe(code)
            ))),
        };
        // SAFETY: each call uses only the live `info`, objects that earlier calls opened, and
        // locals that outlast it. Every object begins with its `fid`.
        unsafe {
            let code = (api.fi_fabric)((*info).fabric_attr, &mut this.fabric, none);
            check("fi_fabric", code as isize)?;
            let fabric = this.fabric;
            let code = call!(fabric => ops.domain(fabric, info, &mut this.domain, none));
            check("fi_domain", code)?;

            let domain = this.domain;
            let mut table = sys::fi_av_attr {
                type_: (*(*info).domain_attr).av_type,
                ..Default::default()
            };
            let code = call!(domain => ops.av_open(domain, &mut table, &mut this.addresses, none));
            check("fi_av_open", code)?;
            check("fi_cq_open", this.open_queue())?;

            let code = call!(domain => ops.endpoint(domain, info, &mut this.endpoint, none));
            check("fi_endpoint", code)?;
            let (endpoint, id) = (this.endpoint, this.endpoint.cast());
            if let Some(name) = name.map(CStr::to_bytes_with_nul) {
                let code = call!(endpoint => cm.setname(id, name.as_ptr() as _, name.len()));
                check("fi_setname", code)?;
            }
            let both = (sys::FI_TRANSMIT | sys::FI_RECV).into();
            check("fi_ep_bind", sys::fi_bind(id, this.addresses.cast(), 0))?;
            check("fi_ep_bind", sys::fi_bind(id, this.queue.cast(), both))?;
            check("fi_enable", sys::fi_control(id, sys::FI_ENABLE, none))?;
        }
        let mut profile = this.profile.clone();
        // SAFETY: the limits are each a `size_t`, and the option of `efa` is a `bool`.
        unsafe {
            profile.obey(|name| this.option(name).unwrap_or(usize::MAX))?;
            profile.nic_reads |=
                profile.is_efa() && this.option(sys::FI_OPT_EFA_EMULATED_READ) == Some(0_u8);
        }
        this.profile = profile;
        Ok(this)
    }

    /// An option of the open endpoint, if its provider has it.
    ///
    /// # Safety
    /// `T` must be an integer of the option's size.
    unsafe fn option<T: Default>(&self, name: c_int) -> Option<T> {
        let (endpoint, mut value, mut len) = (self.endpoint, T::default(), size_of::<T>());
        let (level, room) = (sys::FI_OPT_ENDPOINT as c_int, (&raw mut value).cast());
        // SAFETY: the endpoint is open, and `room` has `len` bytes.
        let code =
            unsafe { call!(endpoint => ops.getopt(endpoint.cast(), level, name, room, &mut len)) };
        (code == 0).then_some(value)
    }

    /// Opens the completion queue, with a descriptor to sleep on if the provider has one.
    fn open_queue(&mut self) -> isize {
        let (domain, none) = (self.domain, ptr::null_mut());
        let mut attributes = sys::fi_cq_attr {
            size: self.profile.completions,
            format: sys::FI_CQ_FORMAT_MSG,
            wait_obj: sys::FI_WAIT_FD,
            ..Default::default()
        };
        // SAFETY: the domain is open, and `FI_GETWAIT` writes one `int` for `FI_WAIT_FD`.
        unsafe {
            if self.profile.wakes()
                && call!(domain => ops.cq_open(domain, &mut attributes, &mut self.queue, none)) == 0
            {
                let mut fd: c_int = -1;
                let code = sys::fi_control(self.queue.cast(), sys::FI_GETWAIT, &raw mut fd as _);
                self.descriptor = (code == 0 && fd >= 0).then_some(fd);
                return 0;
            }
            attributes.wait_obj = sys::FI_WAIT_NONE;
            call!(domain => ops.cq_open(domain, &mut attributes, &mut self.queue, none))
        }
    }

    fn error(&self, what: &str, code: isize) -> Error {
        let text = format!("{what} failed: {}", self.api.describe(code));
        match errno(code) {
            Errno::NOMEM | Errno::NOSPC | Errno::MFILE | Errno::NFILE => Error::Exhausted(text),
            _ => Error::Failed(text),
        }
    }

    pub fn posted(&self, what: &str, code: isize) -> Result<Outcome> {
        match code {
            0 => Ok(Outcome::Pending),
            // Its queue is full, or it is still connecting.
            AGAIN => Ok(Outcome::Retry),
            _ => match self.error(what, code) {
                Error::Exhausted(_) => Ok(Outcome::Retry),
                error => Err(error),
            },
        }
    }

    /// The provider's name for this endpoint.
    pub fn name(&mut self) -> Result<Vec<u8>> {
        let mut name = vec![0; MAX_NAME];
        let (endpoint, room, mut len) = (self.endpoint, name.as_mut_ptr().cast(), name.len());
        // SAFETY: the endpoint is open, and `room` has `len` bytes.
        match unsafe { call!(endpoint => cm.getname(endpoint.cast(), room, &mut len)) } {
            0 => name.truncate(len),
            code => return Err(self.error("fi_getname", code)),
        }
        Ok(name)
    }

    /// Makes a peer's endpoint addressable.
    ///
    /// # Safety
    /// `name` must have the provider's format: it reads as far as that format says.
    pub unsafe fn insert(&mut self, name: &[u8]) -> Result<fi_addr_t> {
        let (table, name, none) = (self.addresses, name.as_ptr().cast(), ptr::null_mut());
        let (mut address, _untrapped) = (sys::FI_ADDR_UNSPEC, Untrapped::new());
        // SAFETY: the table is open, and the caller vouches for the one name.
        match unsafe { call!(table => ops.insert(table, name, 1, &mut address, 0, none)) } {
            1 if address != sys::FI_ADDR_UNSPEC => Ok(address),
            code if code < 0 => Err(self.error("fi_av_insert", code)),
            _ => Err(Error::Unreachable(format!(
                "the {} provider refused its address, or has no room for more peers",
                self.profile.name
            ))),
        }
    }

    /// Gives up a peer's address, and with it the provider's connection.
    ///
    /// # Safety
    /// It must come from [`insert`](Self::insert), and no post to it may be pending or follow.
    pub unsafe fn remove(&mut self, mut address: fi_addr_t) {
        let (table, _untrapped) = (self.addresses, Untrapped::new());
        // SAFETY: the table is open. If the provider refuses, the entry goes with the table.
        unsafe { call!(table => ops.remove(table, &mut address, 1, 0)) };
    }

    /// Registers memory for local use, and for peers too if `remote` says how.
    ///
    /// # Safety
    /// The memory must stay mapped while the registration lives.
    pub unsafe fn register(
        &mut self,
        base: *mut u8,
        len: usize,
        remote: Option<Protection>,
    ) -> Result<Registration> {
        let source = sys::FI_WRITE | sys::FI_REMOTE_READ;
        let access = u64::from(match remote {
            None => sys::FI_SEND | sys::FI_RECV | sys::FI_READ | sys::FI_WRITE,
            Some(Protection::Read) => source,
            Some(Protection::ReadWrite) => source | sys::FI_READ | sys::FI_REMOTE_WRITE,
        });
        let (domain, id, none) = (self.domain, self.domain.cast(), ptr::null_mut());
        let (base, mut region, mut code) = (base.cast(), ptr::null_mut(), 0);
        // Short keys wrap round to ones that are still in use.
        for _ in 0..=self.profile.key_mask.min(1 << 16) {
            self.last_key = (self.last_key + 1) & self.profile.key_mask;
            let key = self.last_key;
            // SAFETY: the domain is open, and the caller keeps the memory mapped.
            code = unsafe {
                call!(domain => mr.reg(id, base, len, access, 0, key, 0, &mut region, none))
            };
            if code != -(sys::FI_ENOKEY as isize) {
                break;
            }
        }
        let registration = NonNull::new(region).filter(|_| code == 0).map(Registration);
        if registration.is_some()
            && self.profile.mr_mode & sys::FI_MR_ENDPOINT != 0
            && self.is_open()
        {
            // SAFETY: the registration and the endpoint are open.
            code = unsafe {
                match sys::fi_bind(region.cast(), self.endpoint.cast(), 0) {
                    0 => sys::fi_control(region.cast(), sys::FI_ENABLE, none),
                    code => code,
                }
            };
        }
        registration.filter(|_| code == 0).ok_or_else(|| {
            let text = format!("cannot register {len} bytes: {}", self.api.describe(code));
            match errno(code) {
                Errno::FAULT | Errno::ACCESS | Errno::PERM => Error::Denied(text),
                _ => Error::Exhausted(text),
            }
        })
    }

    fn flags(&self, len: usize) -> u64 {
        let inject = u64::from(len <= self.profile.inject_size) * u64::from(sys::FI_INJECT);
        u64::from(sys::FI_COMPLETION) | self.profile.completion | inject
    }

    /// Posts a receive for a message from anyone.
    ///
    /// # Safety
    /// The buffer and the context are the provider's until the completion.
    pub unsafe fn post_receive(&mut self, buffer: Buffer, context: *mut c_void) -> Result<Outcome> {
        let (ep, base, any) = (self.endpoint, buffer.base.cast(), sys::FI_ADDR_UNSPEC);
        // SAFETY: the endpoint is open, and the caller lends the rest.
        let code =
            unsafe { call!(ep => msg.recv(ep, base, buffer.len, buffer.descriptor, any, context)) };
        self.posted("fi_recv", code)
    }

    /// Posts a message.
    ///
    /// # Safety
    /// As for [`Self::post_receive`], and `to` came from [`Self::insert`].
    pub unsafe fn post_send(
        &mut self,
        to: fi_addr_t,
        mut buffer: Buffer,
        context: *mut c_void,
    ) -> Result<Outcome> {
        let (endpoint, vector, flags) = (self.endpoint, buffer.vector(), self.flags(buffer.len));
        // Providers connect at the first operation to a peer.
        let _untrapped = Untrapped::if_needed();
        let message = sys::fi_msg {
            msg_iov: &vector,
            desc: &mut buffer.descriptor,
            iov_count: 1,
            addr: to,
            context,
            data: 0,
        };
        // SAFETY: the endpoint is open, the provider copies the description, and the caller lends
        // what it describes.
        let code = unsafe { call!(endpoint => msg.sendmsg(endpoint, &message, flags)) };
        self.posted("fi_sendmsg", code)
    }

    /// Posts a write or a read.
    ///
    /// # Safety
    /// As for [`Self::post_send`].
    pub unsafe fn post_transfer(
        &mut self,
        direction: Direction,
        to: fi_addr_t,
        mut buffer: Buffer,
        remote: sys::fi_rma_iov,
        context: *mut c_void,
    ) -> Result<Outcome> {
        let (endpoint, vector) = (self.endpoint, buffer.vector());
        let _untrapped = Untrapped::if_needed();
        let message = sys::fi_msg_rma {
            msg_iov: &vector,
            desc: &mut buffer.descriptor,
            iov_count: 1,
            addr: to,
            rma_iov: &remote,
            rma_iov_count: 1,
            context,
            data: 0,
        };
        if direction == Direction::Get {
            let flags = sys::FI_COMPLETION.into();
            // SAFETY: as in `post_send`.
            let code = unsafe { call!(endpoint => rma.readmsg(endpoint, &message, flags)) };
            return self.posted("fi_readmsg", code);
        }
        let flags = match self.profile.order {
            Order::SendAfterWrite => self.flags(buffer.len),
            _ => (sys::FI_COMPLETION | sys::FI_DELIVERY_COMPLETE).into(),
        };
        // SAFETY: as in `post_send`.
        let code = unsafe { call!(endpoint => rma.writemsg(endpoint, &message, flags)) };
        self.posted("fi_writemsg", code)
    }

    /// Drives the provider and takes completions, or one entry of the error queue.
    pub fn poll(&mut self, entries: &mut [sys::fi_cq_msg_entry]) -> Polled {
        let (queue, room) = (self.queue, entries.as_mut_ptr().cast());
        let _untrapped = Untrapped::if_needed();
        // SAFETY: the queue is open and has this format, and `room` holds that many entries.
        match unsafe { call!(queue => ops.read(queue, room, entries.len())) } {
            AGAIN => Polled::Done(0),
            count @ 0.. => Polled::Done(count as usize),
            code if code == -(sys::FI_EAVAIL as isize) => self.poll_error(),
            code => Polled::Broken(self.error("fi_cq_read", code).to_string()),
        }
    }

    #[cold]
    fn poll_error(&mut self) -> Polled {
        // Later releases have a longer entry, so leave room in case a provider fills it all.
        let mut room = [sys::fi_cq_err_entry::default(); 2];
        let queue = self.queue;
        // SAFETY: the queue is open, and a zeroed entry asks for no error data.
        match unsafe { call!(queue => ops.readerr(queue, room.as_mut_ptr(), 0)) } {
            1.. => Polled::Failed(room[0].op_context, self.api.describe(room[0].err as isize)),
            0 | AGAIN => Polled::Done(0),
            code => Polled::Broken(self.error("fi_cq_readerr", code).to_string()),
        }
    }

    /// Whether it is safe to sleep on the descriptor; `None` if the provider cannot tell.
    pub fn try_wait(&mut self) -> Option<bool> {
        self.descriptor?;
        let (fabric, mut queue) = (self.fabric, self.queue.cast());
        // SAFETY: the fabric and the one queue in the list are open.
        match unsafe { call!(fabric => ops.trywait(fabric, &mut queue, 1)) } {
            0 => Some(true),
            AGAIN => Some(false),
            _ => None,
        }
    }

    /// The endpoint itself, which is null once it has closed.
    pub fn handle(&self) -> *mut sys::fid_ep {
        self.endpoint
    }

    pub fn is_open(&self) -> bool {
        !self.endpoint.is_null()
    }

    /// Closes the endpoint, which ends its operations. Some providers refuse while registrations
    /// are bound to it, and it then stays [open](Self::is_open).
    ///
    /// # Safety
    /// Nothing may be posted once it has closed.
    pub unsafe fn stop(&mut self) {
        // SAFETY: the endpoint is open, and is forgotten once it has closed.
        if self.is_open() && unsafe { sys::fi_close(self.endpoint.cast()) } == 0 {
            self.endpoint = ptr::null_mut();
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let objects: [*mut sys::fid; 5] = [
            self.endpoint.cast(),
            self.queue.cast(),
            self.addresses.cast(),
            self.domain.cast(),
            self.fabric.cast(),
        ];
        for object in objects.into_iter().filter(|object| !object.is_null()) {
            // SAFETY: it is open, and those that stand on it were closed before it.
            unsafe { sys::fi_close(object) };
        }
    }
}
