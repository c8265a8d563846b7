//! Probes, matched probes and their receives.

use std::ffi::{c_int, c_void};

use taglane::Error;

use crate::arguments::{duration_of, filter_of, required, source_of};
use crate::handles::{taglane_comm, taglane_message, taglane_request};
use crate::objects::{Operation, call};
use crate::options::{Transfer, taglane_options};
use crate::shared::messages::{self as shared, Ending};
use crate::status::{report, taglane_status};
use crate::table::is_shared;

/// Waits for a message that a receive with this source and tag would take, and leaves it.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_probe(
    comm: taglane_comm,
    from: c_int,
    tag: c_int,
    timeout_ns: i64,
    status: Option<&mut taglane_status>,
) -> c_int {
    call(|objects| {
        if is_shared(comm.id) {
            return shared::probe(comm.id, (from, tag), timeout_ns, status);
        }
        let (comm, from, tag) = (
            objects.comms.get(comm.id)?,
            source_of(from)?,
            filter_of(tag),
        );
        let outcome = match duration_of(timeout_ns)? {
            None => comm.probe(from, tag),
            Some(timeout) => comm.probe_timeout(from, tag, timeout),
        };
        Ok(report(outcome, status)?)
    })
}

/// As `taglane_probe`, and takes the message.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_mprobe(
    comm: taglane_comm,
    from: c_int,
    tag: c_int,
    timeout_ns: i64,
    message: Option<&mut taglane_message>,
    status: Option<&mut taglane_status>,
) -> c_int {
    call(|objects| {
        if is_shared(comm.id) {
            return shared::mprobe(comm.id, (from, tag), timeout_ns, message, status);
        }
        let (out, comm) = (required(message, "message")?, objects.comms.entry(comm.id)?);
        objects.messages.add(&mut out.id, comm.owner, || {
            let (comm, from, tag) = (&comm.value, source_of(from)?, filter_of(tag));
            let message = match duration_of(timeout_ns)? {
                None => comm.mprobe(from, tag)?,
                Some(timeout) => {
                    comm.probe_timeout(from, tag, timeout)?;
                    // Its sender may have withdrawn it since.
                    comm.improbe(from, tag)?.ok_or(Error::Timeout)?
                }
            };
            report(Ok(message.status()), status)?;
            Ok(message)
        })
    })
}

/// Receives a message that `taglane_mprobe` took, and frees its handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_mrecv(
    message: Option<&mut taglane_message>,
    buffer: *mut c_void,
    len: usize,
    options: *const taglane_options,
    status: Option<&mut taglane_status>,
) -> c_int {
    call(|objects| {
        // SAFETY: the caller keeps to the header.
        let mut buffer = unsafe { Transfer::new(buffer, len, "buffer", options) }?.standard()?;
        let id = &mut required(message, "message")?.id;
        if is_shared(*id) {
            return shared::mrecv(id, buffer, Ending::Wait(status));
        }
        let message = objects.messages.take(id)?;
        Ok(report(message.recv(&mut buffer), status)?)
    })
}

/// Starts to receive a message that `taglane_mprobe` took, and frees its handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_imrecv(
    message: Option<&mut taglane_message>,
    buffer: *mut c_void,
    len: usize,
    options: *const taglane_options,
    request: Option<&mut taglane_request>,
) -> c_int {
    call(|objects| {
        let (id, out) = (
            &mut required(message, "message")?.id,
            required(request, "request")?,
        );
        if is_shared(*id) {
            // SAFETY: the caller keeps to the header.
            let buffer = unsafe { Transfer::new(buffer, len, "buffer", options) }?.standard()?;
            return shared::mrecv(id, buffer, Ending::Request(Some(out)));
        }
        let owner = objects.messages.entry(*id)?.owner;
        objects.requests.add(&mut out.id, owner, || {
            // SAFETY: the caller keeps to the header.
            let buffer = unsafe { Transfer::new(buffer, len, "buffer", options) }?.standard()?;
            Ok(Operation::Once(objects.messages.take(id)?.irecv(buffer)?))
        })
    })
}

/// Puts a message that `taglane_mprobe` took back in its place in its queue.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_message_free(message: Option<&mut taglane_message>) -> c_int {
    call(|objects| {
        let id = &mut required(message, "message")?.id;
        if is_shared(*id) {
            let message = crate::shared::objects().messages.take(id);
            return message.map(drop);
        }
        objects.messages.take(id).map(drop)
    })
}
