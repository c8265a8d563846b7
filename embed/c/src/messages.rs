//! Sends and receives: blocking, nonblocking and persistent.

use std::ffi::{c_int, c_void};

use taglane::Communicator;

use crate::arguments::{filter_of, rank_of, required, source_of, tag_of};
use crate::error::Result;
use crate::handles::{taglane_comm, taglane_request};
use crate::objects::{Operation, call};
use crate::options::{Transfer, taglane_options};
use crate::shared::messages::{self as shared, Ending};
use crate::status::{report, taglane_status};
use crate::table::is_shared;

#[inline(always)]
fn start(
    comm: taglane_comm,
    request: Option<&mut taglane_request>,
    make: impl FnOnce(&Communicator) -> Result<Operation>,
) -> c_int {
    call(|objects| {
        let (out, comm) = (required(request, "request")?, objects.comms.entry(comm.id)?);
        objects
            .requests
            .add(&mut out.id, comm.owner, || make(&comm.value))
    })
}

/// Sends `len` bytes, and returns when they may be reused. A long message waits for its receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_send(
    comm: taglane_comm,
    data: *const c_void,
    len: usize,
    to: c_int,
    tag: c_int,
    options: *const taglane_options,
) -> c_int {
    call(|objects| {
        // SAFETY: the caller keeps to the header.
        let (mode, data) = unsafe { Transfer::new(data, len, "data", options) }?.for_send()?;
        if is_shared(comm.id) {
            return shared::send(comm.id, (mode, data), to, tag, Ending::Wait(None));
        }
        Ok(objects
            .comms
            .get(comm.id)?
            .send_in(mode, &data, rank_of(to)?, tag_of(tag))?)
    })
}

/// Receives a message of at most `len` bytes. `from` and `tag` may be `TAGLANE_ANY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_recv(
    comm: taglane_comm,
    buffer: *mut c_void,
    len: usize,
    from: c_int,
    tag: c_int,
    options: *const taglane_options,
    status: Option<&mut taglane_status>,
) -> c_int {
    call(|objects| {
        // SAFETY: the caller keeps to the header.
        let mut buffer = unsafe { Transfer::new(buffer, len, "buffer", options) }?.standard()?;
        if is_shared(comm.id) {
            return shared::recv(comm.id, buffer, from, tag, Ending::Wait(status));
        }
        let comm = objects.comms.get(comm.id)?;
        Ok(report(
            comm.recv(&mut buffer, source_of(from)?, filter_of(tag)),
            status,
        )?)
    })
}

/// Sends in the standard mode and receives at once, so that ranks in a ring cannot wait for each
/// other. The two buffers must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_sendrecv(
    comm: taglane_comm,
    data: *const c_void,
    send_len: usize,
    to: c_int,
    send_tag: c_int,
    send_options: *const taglane_options,
    buffer: *mut c_void,
    recv_len: usize,
    from: c_int,
    recv_tag: c_int,
    recv_options: *const taglane_options,
    status: Option<&mut taglane_status>,
) -> c_int {
    call(|objects| {
        // SAFETY: the caller keeps to the header.
        let (data, mut buffer) = unsafe {
            (
                Transfer::new(data, send_len, "data", send_options)?.standard()?,
                Transfer::new(buffer, recv_len, "buffer", recv_options)?.standard()?,
            )
        };
        if is_shared(comm.id) {
            return shared::sendrecv(
                comm.id,
                (data, to, send_tag),
                (buffer, from, recv_tag),
                status,
            );
        }
        let (comm, to, from) = (objects.comms.get(comm.id)?, rank_of(to)?, source_of(from)?);
        let outcome = comm.sendrecv(
            &data,
            to,
            tag_of(send_tag),
            &mut buffer,
            from,
            filter_of(recv_tag),
        );
        Ok(report(outcome, status)?)
    })
}

/// Starts a send. Do not change `data` until the request has completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_isend(
    comm: taglane_comm,
    data: *const c_void,
    len: usize,
    to: c_int,
    tag: c_int,
    options: *const taglane_options,
    request: Option<&mut taglane_request>,
) -> c_int {
    if is_shared(comm.id) {
        return call(|_| {
            // SAFETY: the caller keeps to the header.
            let data = unsafe { Transfer::new(data, len, "data", options) }?.for_send()?;
            shared::send(comm.id, data, to, tag, Ending::Request(request))
        });
    }
    start(comm, request, |comm| {
        // SAFETY: the caller keeps to the header.
        let (mode, data) = unsafe { Transfer::new(data, len, "data", options) }?.for_send()?;
        Ok(Operation::Once(comm.isend_in(
            mode,
            data,
            rank_of(to)?,
            tag_of(tag),
        )?))
    })
}

/// Starts a receive. Do not touch `buffer` until the request has completed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_irecv(
    comm: taglane_comm,
    buffer: *mut c_void,
    len: usize,
    from: c_int,
    tag: c_int,
    options: *const taglane_options,
    request: Option<&mut taglane_request>,
) -> c_int {
    if is_shared(comm.id) {
        return call(|_| {
            // SAFETY: the caller keeps to the header.
            let buffer = unsafe { Transfer::new(buffer, len, "buffer", options) }?.standard()?;
            shared::recv(comm.id, buffer, from, tag, Ending::Request(request))
        });
    }
    start(comm, request, |comm| {
        // SAFETY: the caller keeps to the header.
        let buffer = unsafe { Transfer::new(buffer, len, "buffer", options) }?.standard()?;
        Ok(Operation::Once(comm.irecv(
            buffer,
            source_of(from)?,
            filter_of(tag),
        )?))
    })
}

/// Makes a persistent send, for `taglane_start`. `data` must stay allocated until it is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_send_init(
    comm: taglane_comm,
    data: *const c_void,
    len: usize,
    to: c_int,
    tag: c_int,
    options: *const taglane_options,
    request: Option<&mut taglane_request>,
) -> c_int {
    start(comm, request, |comm| {
        // SAFETY: the caller keeps to the header.
        let (mode, data) = unsafe { Transfer::new(data, len, "data", options) }?.for_send()?;
        Ok(Operation::Persistent(comm.send_init_in(
            mode,
            data,
            rank_of(to)?,
            tag_of(tag),
        )?))
    })
}

/// Makes a persistent receive, for `taglane_start`. `buffer` must stay allocated until it is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_recv_init(
    comm: taglane_comm,
    buffer: *mut c_void,
    len: usize,
    from: c_int,
    tag: c_int,
    options: *const taglane_options,
    request: Option<&mut taglane_request>,
) -> c_int {
    start(comm, request, |comm| {
        // SAFETY: the caller keeps to the header.
        let buffer = unsafe { Transfer::new(buffer, len, "buffer", options) }?.standard()?;
        Ok(Operation::Persistent(comm.recv_init(
            buffer,
            source_of(from)?,
            filter_of(tag),
        )?))
    })
}
