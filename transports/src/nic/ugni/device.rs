//! A domain as a device: opening it, connecting, registering and hearing doorbells.
#![allow(unsafe_code)]

use std::ptr;

use ugni_sys::{self as sys, Api};

use super::credentials::Credentials;
use super::domain::{Domain, check, failure};
use super::posts::{BOUNCE_BYTES, Endpoint, Posts, SLOTS};
use super::{plan, quota};
use crate::nic::device::{self, Completion, Device, Purpose, Step, Work};
use crate::{Atomics, Capabilities, Config, Error, Peer, Protection, Result};

/// Entries in the queue of doorbells. An overrun costs only a scan of all mailboxes.
const DOORBELLS: u32 = 4096;
const KEY_WORDS: usize = 3;
/// The host order that production codes poll sync flags under.
const WRITABLE: u32 = sys::MEM_STRICT_PI_ORDERING | sys::MEM_PI_FLUSH;

pub(super) struct Ugni {
    /// Dropped before `posts`, whose descriptors the library may point to until then.
    domain: Domain,
    posts: Posts,
    credentials: Credentials,
    quota: usize,
    /// Gemini has no atomics of 32 bits, and other commands for the rest.
    is_aries: bool,
    rank: Peer,
    library: String,
}

// SAFETY: uGNI's handles are tied to no thread, and `&mut self` keeps its calls apart.
unsafe impl Send for Ugni {}

impl Ugni {
    pub fn open(api: Api, library: &str, config: &Config) -> Result<Self> {
        let find_ptag = |device, cookie| {
            let (find, mut ptag) = (api.get_ptag.ok_or("this uGNI has no GNI_GetPtag")?, 0);
            // SAFETY: `ptag` is a valid place for the result.
            match unsafe { find(device, cookie, &mut ptag) } {
                sys::RC_SUCCESS => Ok(ptag),
                code => Err(failure("GNI_GetPtag", code)),
            }
        };
        let credentials = Credentials::read(|name| std::env::var(name).ok(), find_ptag)?;
        let unavailable = |error: Error| Error::Unavailable(error.to_string());
        let mut posts = Posts::new().map_err(unavailable)?;
        // With room for twice the posts in flight, the queue of completions cannot overrun.
        let domain = Domain::open(api, credentials, 2 * SLOTS as u32, DOORBELLS)?;
        // SAFETY: the bounce memory is deregistered when this value is dropped, before `posts`.
        let bounce_handle =
            unsafe { domain.register(posts.bounce(0), BOUNCE_BYTES, ptr::null_mut(), WRITABLE) };
        posts.bounce_handle = bounce_handle.map_err(unavailable)?;
        let mut kind = 0;
        // SAFETY: `kind` is a valid place for the result.
        let code = api.get_device_type.map(|get| unsafe { get(&mut kind) });
        Ok(Self {
            is_aries: (code, kind) == (Some(sys::RC_SUCCESS), sys::DEVICE_ARIES),
            domain,
            posts,
            credentials,
            quota: quota::share(config.size),
            rank: config.rank,
            library: library.into(),
        })
    }

    fn destroy(&mut self, endpoint: usize) {
        let handle = std::mem::replace(&mut self.posts.endpoints[endpoint].handle, ptr::null_mut());
        if !handle.is_null() {
            // SAFETY: the endpoint is open, and nothing uses its handle after this.
            unsafe {
                (self.domain.api.ep_unbind)(handle);
                (self.domain.api.ep_destroy)(handle);
            }
        }
    }

    fn poll_doorbells(&mut self, found: &mut Vec<Completion>) {
        let (api, mut lost) = (&self.domain.api, false);
        for _ in 0..DOORBELLS {
            let mut entry = 0;
            // SAFETY: the queue is open, `entry` is a valid place, and decoding takes any value.
            unsafe {
                match (api.cq_get_event)(self.domain.doorbells, &mut entry) {
                    sys::RC_NOT_DONE => break,
                    sys::RC_SUCCESS if (api.cq_rem_overrun)(entry) == 0 => {
                        let (first, step) = ((api.cq_get_rem_inst_id)(entry) as Peer, usize::MAX);
                        found.push(Completion::Mail { first, step });
                    }
                    _ => lost = true,
                }
            }
        }
        if lost {
            found.push(Completion::Mail { first: 0, step: 1 });
        }
    }
}

impl Drop for Ugni {
    fn drop(&mut self) {
        (0..self.posts.endpoints.len()).for_each(|endpoint| self.destroy(endpoint));
        self.domain.deregister(self.posts.bounce_handle);
    }
}

impl Device for Ugni {
    /// A position in `endpoints`.
    type Link = usize;

    const NAME: &'static str = "ugni";
    const REVOKES: bool = true;

    fn caller_registrations(&self) -> usize {
        self.quota
    }

    fn describe(&self) -> String {
        let library = &self.library;
        let Credentials { device, ptag, .. } = self.credentials;
        format!("uGNI from {library}, device {device}, protection tag {ptag}")
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_transfer: 1 << 40,
            inline_size: plan::FMA,
            get_alignment: 4,
            atomics: Atomics::matching(|_, op| self.is_aries && plan::atomic_command(op).is_some()),
            eager_limit: plan::FMA,
            unattended_limit: plan::FMA_SIGNALLED,
            ..Capabilities::PLAIN
        }
    }

    fn max_key_words(&self) -> usize {
        KEY_WORDS
    }

    fn key_words(&self) -> usize {
        KEY_WORDS
    }

    fn address(&self) -> Vec<u64> {
        let words = [
            self.domain.address,
            self.domain.instance,
            self.credentials.cookie,
        ];
        words.map(u64::from).into()
    }

    fn reach(&self, address: &[u64]) -> Result<usize> {
        match *address {
            [nic, instance, cookie] if (nic | instance | cookie) >> 32 == 0 => {
                // Protection tags may differ between nodes, but the cookie is the job's.
                if cookie != u64::from(self.credentials.cookie) {
                    return Err(Error::Unreachable("its cookie differs".into()));
                }
                Ok(KEY_WORDS)
            }
            _ => Err(Error::Invalid("that is not a ugni address".into())),
        }
    }

    fn connect(&mut self, _peer: Peer, address: &[u64]) -> Result<usize> {
        let Domain {
            api, nic, posts, ..
        } = self.domain;
        let mut handle = ptr::null_mut();
        // SAFETY: the NIC and the queue are open, and `handle` is a valid place for the result.
        let code = unsafe { (api.ep_create)(nic, posts, &mut handle) };
        check("GNI_EpCreate", code, Error::Failed)?;
        self.posts.endpoints.push(Endpoint {
            handle,
            is_cut: false,
            posts: 0,
            bounces: 0,
        });
        let endpoint = self.posts.endpoints.len() - 1;
        // SAFETY: the endpoint is open.
        let code = unsafe { (api.ep_bind)(handle, address[0] as u32, address[1] as u32) };
        let ready = check("GNI_EpBind", code, Error::Unreachable).and_then(|()| {
            // SAFETY: the endpoint is open.
            let code = unsafe { (api.ep_set_event_data)(handle, 0, self.rank) };
            check("GNI_EpSetEventData", code, Error::Failed)
        });
        ready.inspect_err(|_| self.destroy(endpoint))?;
        Ok(endpoint)
    }

    unsafe fn register(
        &mut self,
        base: *mut u8,
        len: usize,
        purpose: Purpose,
    ) -> Result<device::Handle> {
        let (queue, flags) = match purpose {
            Purpose::Mailboxes => (self.domain.doorbells, WRITABLE),
            Purpose::Caller(Protection::Read) => (ptr::null_mut(), sys::MEM_READ_ONLY),
            // It holds no signal, and the strict write of a later one cannot pass its bytes.
            Purpose::Caller(Protection::ReadWrite) => {
                (ptr::null_mut(), sys::MEM_RELAXED_PI_ORDERING)
            }
            Purpose::Allocation => (ptr::null_mut(), WRITABLE),
        };
        // SAFETY: the caller keeps the memory valid, and the queue is null or ours.
        let [first, second] = unsafe { self.domain.register(base, len, queue, flags) }?;
        let mut key = device::Handle::default();
        key[..KEY_WORDS].copy_from_slice(&[base.addr() as u64, first, second]);
        Ok(key)
    }

    fn deregister(&mut self, key: &device::Handle) {
        self.domain.deregister([key[1], key[2]]);
    }

    fn key_at(&self, key: &device::Handle, offset: usize) -> device::Handle {
        let mut key = *key;
        key[0] += offset as u64;
        key
    }

    fn cut(&mut self, &endpoint: &usize) {
        self.posts.endpoints[endpoint].is_cut = true;
    }

    unsafe fn post(&mut self, endpoint: &mut usize, work: &Work<'_>) -> Result<Step> {
        match plan::next(work) {
            // SAFETY: the caller keeps the local range registered and untouched.
            Some(plan) => unsafe { self.posts.post(&self.domain, *endpoint, work.task, plan) },
            None => Ok(Step::Wait),
        }
    }

    fn poll(&mut self, found: &mut Vec<Completion>) {
        self.posts.poll(&self.domain, found);
        self.poll_doorbells(found);
    }
}
