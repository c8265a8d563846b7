//! Sending to one rank with many messages in flight, and a bound on their bytes.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, TryLockError};

use taglane::Outbox;

use crate::arguments::{check_member, const_array, duration_of, rank_of, required, tag_of};
use crate::error::{Fault, Result, TAGLANE_ERROR_ACTIVE};
use crate::handles::{taglane_comm, taglane_outbox};
use crate::objects::call;
use crate::shared;

/// Lends an outbox to one call at a time. Waiting for it would overrun the second call's timeout.
fn with_outbox(outbox: taglane_outbox, body: impl FnOnce(&mut Outbox<Vec<u8>>) -> Result) -> c_int {
    call(|_| {
        let outbox = Arc::clone(shared::objects().outboxes.get(outbox.id)?);
        match outbox.try_lock() {
            Ok(mut outbox) => body(&mut outbox),
            Err(TryLockError::Poisoned(outbox)) => body(&mut outbox.into_inner()),
            Err(TryLockError::WouldBlock) => {
                let why = "another thread is using the outbox";
                Err(Fault::new(TAGLANE_ERROR_ACTIVE, &why))
            }
        }
    })
}

/// Opens an outbox for rank `to` of a shared communicator. It takes no further message while its
/// unfinished sends hold over `capacity` bytes, each counted as its length and 512 more. Any thread
/// may use it, but a call during another thread's is `TAGLANE_ERROR_ACTIVE`.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_outbox_open(
    comm: taglane_comm,
    to: c_int,
    capacity: usize,
    outbox: Option<&mut taglane_outbox>,
) -> c_int {
    call(|_| {
        let out = &mut required(outbox, "outbox")?.id;
        *out = 0;
        let ((comm, owner), rank) = (shared::comm(comm.id)?, rank_of(to)?);
        check_member(rank, comm.size())?;
        let outbox = Arc::new(Mutex::new(comm.outbox(rank, capacity)));
        let mut all = shared::objects();
        all.outboxes.add(out, owner, || Ok(Arc::clone(&outbox)))
    })
}

/// Waits for room, and starts to send a copy of `len` bytes. The error of a send is returned once,
/// by a later call. After any error or a timeout, this call has sent nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_outbox_send(
    outbox: taglane_outbox,
    data: *const c_void,
    len: usize,
    tag: c_int,
    timeout_ns: i64,
) -> c_int {
    with_outbox(outbox, |outbox| {
        // SAFETY: the caller keeps to the header.
        let data = unsafe { const_array(data.cast(), len, "data") }?;
        Ok(outbox.send_copy(data, tag_of(tag), duration_of(timeout_ns)?)?)
    })
}

/// Waits until every send has completed, or returns the error of the next one that failed.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_outbox_flush(outbox: taglane_outbox, timeout_ns: i64) -> c_int {
    with_outbox(outbox, |outbox| {
        Ok(outbox.flush_within(duration_of(timeout_ns)?)?)
    })
}

/// Frees an outbox without waiting. Its unfinished sends are still delivered.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_outbox_close(outbox: Option<&mut taglane_outbox>) -> c_int {
    call(|_| {
        let id = &mut required(outbox, "outbox")?.id;
        let outbox = shared::objects().outboxes.take(id);
        outbox.map(drop)
    })
}
