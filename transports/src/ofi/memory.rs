//! What stands behind a region, and its part of a key.
#![allow(unsafe_code)]

use super::endpoint::{Endpoint, Registration};
use crate::common::messaging::Route;
use crate::common::regions::{Local, Origin};
use crate::common::wire::{malformed, push_words, words};
use crate::{Pages, Protection, Result};

/// What the provider calls the first byte of a peer's region, and the region's key.
pub(super) type RemoteKey = [u64; 2];

pub(super) struct Backing {
    /// A region with none fits a frame, and its transfers are copied through one. It is declared
    /// before the pages, so that it closes before they are unmapped.
    pub registration: Option<Registration>,
    _pages: Option<Pages>,
}

impl Backing {
    pub fn allocate(endpoint: &mut Endpoint, len: usize) -> Result<(*mut u8, Self)> {
        let pages = Pages::new(len)?;
        let (base, access) = (pages.base(), Some(Protection::ReadWrite));
        // SAFETY: the result keeps the pages for longer than the registration.
        let registration = Some(unsafe { endpoint.register(base, len, access) }?);
        let _pages = Some(pages);
        Ok((
            base,
            Self {
                registration,
                _pages,
            },
        ))
    }

    /// # Safety
    /// The memory must stay valid for `access` while the result lives.
    pub unsafe fn register(
        endpoint: &mut Endpoint,
        base: *mut u8,
        len: usize,
        access: Protection,
    ) -> Result<Self> {
        let is_due = !endpoint.profile.pins() || len > endpoint.profile.frame;
        // SAFETY: the caller keeps the memory mapped.
        let registration = is_due.then(|| unsafe { endpoint.register(base, len, Some(access)) });
        Ok(Self {
            registration: registration.transpose()?,
            _pages: None,
        })
    }
}

/// Registers a region that was too short for that so far. If that fails, messages reach it.
pub(super) fn expose(endpoint: &mut Endpoint, local: &mut Local<Backing>) {
    if let (None, Origin::Registered(access)) = (&local.backing.registration, local.origin) {
        // SAFETY: whoever registered the range keeps it mapped until it is released.
        let registered = unsafe { endpoint.register(local.base, local.len, Some(access)) };
        local.backing.registration = registered.ok();
    }
}

pub(super) fn export(endpoint: &Endpoint, local: &Local<Backing>, key: &mut Vec<u8>) {
    if let Some(registration) = &local.backing.registration {
        let by_address = endpoint.profile.mr_mode & ofi_sys::FI_MR_VIRT_ADDR != 0;
        let start = if by_address {
            local.base.addr() as u64
        } else {
            0
        };
        push_words(&[start, registration.key()], key);
    }
}

pub(super) fn import(bytes: &[u8]) -> Result<Route<RemoteKey>> {
    match bytes {
        [] => Ok(Route::Message),
        _ => words(bytes)
            .map(Route::Direct)
            .ok_or_else(|| malformed("key")),
    }
}
