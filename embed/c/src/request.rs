//! Requests: starting, cancelling and freeing.

use std::ffi::c_int;

use taglane::Handle;
use taglane::raw::start_handles;

use crate::arguments::{const_array, required};
use crate::error::{Fault, Result, invalid};
use crate::handles::taglane_request;
use crate::objects::{Operation, call};
use crate::shared::requests as shared;
use crate::table::is_shared;

impl Operation {
    #[inline(always)]
    pub(crate) fn handle(&self) -> &Handle {
        match self {
            Self::Once(request) => request,
            Self::Persistent(request) => request,
            Self::Accesses(request) => request,
            Self::Flush(request) => request,
            Self::Notification(request) => request,
        }
    }

    #[inline(always)]
    pub(crate) fn is_persistent(&self) -> bool {
        matches!(self, Self::Persistent(_) | Self::Notification(_))
    }

    #[inline(always)]
    fn start(&mut self) -> Result {
        Ok(match self {
            Self::Persistent(request) => request.start(),
            Self::Notification(request) => request.start(),
            Self::Once(_) | Self::Accesses(_) | Self::Flush(_) => return Err(not_persistent()),
        }?)
    }

    /// Frees it. Merely dropping a receive would keep its message in C's buffer, for another.
    #[inline(always)]
    pub(crate) fn detach(self) {
        match self {
            Self::Once(request) => request.detach(),
            Self::Persistent(request) => request.detach(),
            Self::Accesses(request) => request.detach(),
            Self::Flush(request) => request.detach(),
            Self::Notification(request) => request.detach(),
        }
    }
}

#[cold]
fn not_persistent() -> Fault {
    invalid!("only a persistent request can be started")
}

#[cold]
pub(crate) fn different_workers() -> Fault {
    invalid!("the requests belong to different workers")
}

/// Starts a persistent request that is not active.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_start(request: taglane_request) -> c_int {
    call(|objects| objects.requests.get_mut(request.id)?.start())
}

/// Starts different persistent requests of one worker, the sends in order and the receives in
/// order. If one cannot start, none does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_start_all(
    requests: *const taglane_request,
    count: usize,
) -> c_int {
    call(|objects| {
        // SAFETY: the caller keeps to the header.
        let requests = unsafe { const_array(requests, count, "requests") }?;
        let mut owner = None;
        for request in requests {
            let entry = objects.requests.entry(request.id)?;
            if !entry.value.is_persistent() {
                return Err(not_persistent());
            } else if *owner.get_or_insert(entry.owner) != entry.owner {
                return Err(different_workers());
            }
        }
        let found = requests
            .iter()
            .map(|request| objects.requests.get(request.id));
        // SAFETY: they were just seen to be of one worker, and C's buffers are never lent.
        Ok(unsafe { start_handles(found.flatten().map(Operation::handle)) }?)
    })
}

/// Asks for a request to be withdrawn. Wait for it, and its status tells whether it was. A short
/// standard send completes without a match, and cannot be withdrawn once it has left.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_cancel(request: taglane_request) -> c_int {
    call(|objects| {
        if is_shared(request.id) {
            return shared::cancel(request.id);
        }
        objects.requests.get(request.id)?.handle().cancel();
        Ok(())
    })
}

/// Frees a request. One that is active goes on, and uses its buffer until it completes.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_request_free(request: Option<&mut taglane_request>) -> c_int {
    call(|objects| {
        let id = &mut required(request, "request")?.id;
        match is_shared(*id) {
            true => shared::free(id),
            false => objects.requests.take(id).map(Operation::detach),
        }
    })
}
