//! Messages, probes and collective calls on a shared communicator.

use std::ffi::c_int;
use std::time::Instant;

use taglane::raw::{Collective, Foreign};
use taglane::{Error, Mode, NULL_RANK, SharedCommunicator};

use super::requests;
use super::store::{Request, comm, objects};
use crate::arguments::{duration_of, filter_of, rank_of, required, source_of, tag_of};
use crate::error::Result;
use crate::handles::{taglane_message, taglane_request};
use crate::status::{report, taglane_status};

/// How a call ends: by waiting, or by giving a request.
pub(crate) enum Ending<'a> {
    Wait(Option<&'a mut taglane_status>),
    Request(Option<&'a mut taglane_request>),
}

impl Ending<'_> {
    /// Nothing is started that this thread could not wait for.
    pub(super) fn run(
        self,
        owner: u64,
        may_block: impl FnOnce() -> taglane::Result<()>,
        make: impl FnOnce() -> Result<Request>,
    ) -> Result {
        match self {
            Self::Wait(status) => {
                may_block()?;
                make()?.finish(status)
            }
            Self::Request(request) => requests::start(owner, request, make),
        }
    }

    fn on(self, id: u64, make: impl FnOnce(&SharedCommunicator) -> Result<Request>) -> Result {
        let (comm, owner) = comm(id)?;
        self.run(owner, || comm.check_may_block(), || make(&comm))
    }
}

#[inline(never)]
pub(crate) fn send(
    id: u64,
    (mode, data): (Mode, Foreign),
    to: c_int,
    tag: c_int,
    ending: Ending<'_>,
) -> Result {
    ending.on(id, |comm| {
        let request = comm.isend_in(mode, data, rank_of(to)?, tag_of(tag));
        Ok(Request::Transfer(request))
    })
}

#[inline(never)]
pub(crate) fn recv(
    id: u64,
    buffer: Foreign,
    from: c_int,
    tag: c_int,
    ending: Ending<'_>,
) -> Result {
    ending.on(id, |comm| {
        let request = comm.irecv(buffer, source_of(from)?, filter_of(tag));
        Ok(Request::Transfer(request))
    })
}

#[inline(never)]
pub(crate) fn sendrecv(
    id: u64,
    (data, to, send_tag): (Foreign, c_int, c_int),
    (buffer, from, recv_tag): (Foreign, c_int, c_int),
    status: Option<&mut taglane_status>,
) -> Result {
    let (comm, to, from) = (comm(id)?.0, rank_of(to)?, source_of(from)?);
    comm.check_may_block()?;
    // A send that will be refused must not cost a message. This one is checked alike, and sends nothing.
    let nobody = if to < comm.size() { NULL_RANK } else { to };
    comm.isend(Vec::<u8>::new(), nobody, tag_of(send_tag))
        .started()?;
    let receive = comm.irecv(buffer, from, filter_of(recv_tag));
    receive.started()?;
    // If every rank of a ring is short of resources, no send will find its receive.
    if let Err(error @ Error::Exhausted(_)) = receive.test() {
        return Err(error.into());
    }
    let sent = comm.isend(data, to, tag_of(send_tag)).wait();
    if sent.is_err() {
        receive.cancel();
    }
    // The buffer is the caller's again only once the receive has ended.
    let received = receive.wait();
    Ok(report(sent.and(received), status)?)
}

#[inline(never)]
pub(crate) fn probe(
    id: u64,
    (from, tag): (c_int, c_int),
    timeout_ns: i64,
    status: Option<&mut taglane_status>,
) -> Result {
    let (from, tag, timeout) = (source_of(from)?, filter_of(tag), duration_of(timeout_ns)?);
    Ok(report(
        comm(id)?.0.probe_within(from, tag, timeout),
        status,
    )?)
}

#[inline(never)]
pub(crate) fn mprobe(
    id: u64,
    (from, tag): (c_int, c_int),
    timeout_ns: i64,
    message: Option<&mut taglane_message>,
    status: Option<&mut taglane_status>,
) -> Result {
    let out = &mut required(message, "message")?.id;
    *out = 0;
    let (from, tag, timeout) = (source_of(from)?, filter_of(tag), duration_of(timeout_ns)?);
    let ((comm, owner), start) = (comm(id)?, Instant::now());
    // Another thread may take the message that the probe has seen.
    let message = loop {
        if let Some(message) = comm.improbe(from, tag)? {
            break message;
        }
        comm.probe_within(
            from,
            tag,
            timeout.map(|it| it.saturating_sub(start.elapsed())),
        )?;
    };
    report(Ok(message.status()), status)?;
    // One that finds no room is dropped after the table's lock.
    let mut entry = Some((message, comm));
    let added = objects()
        .messages
        .add(out, owner, || Ok(entry.take().expect("it is taken once")));
    drop(entry);
    added
}

#[inline(never)]
pub(crate) fn mrecv(id: &mut u64, buffer: Foreign, ending: Ending<'_>) -> Result {
    let (comm, owner) = {
        let all = objects();
        let entry = all.messages.entry(*id)?;
        (entry.value.1.clone(), entry.owner)
    };
    let receive = || {
        let (message, _) = objects().messages.take(id)?;
        Ok(Request::Transfer(message.irecv(buffer)))
    };
    ending.run(owner, || comm.check_may_block(), receive)
}

#[inline(never)]
pub(crate) fn collective(
    id: u64,
    (nothing, kept): (Foreign, Option<Box<dyn Send>>),
    call: Collective,
    ending: Ending<'_>,
) -> Result {
    ending.on(id, |comm| {
        Ok(Request::Transfer(comm.start_untyped(nothing, kept, call)))
    })
}
