//! The connection to each peer, and the requests that UCX has on them.
#![allow(unsafe_code)]

use std::rc::Rc;

use super::library::Library;
use super::memory::RemoteKey;
use super::settings::Medium;
use super::worker::{Endpoint, Request, Started};
use crate::common::messaging::{Completion, HEADER};
use crate::common::peers::PeerTable;
use crate::{Error, Outcome, Peer, Result};

/// How many requests one peer may have on a NIC, where each lasts until it is acknowledged. It is
/// the default depth of UCX's send queue; UCX would only hold more back itself.
const NIC_WINDOW: usize = 256;

/// It stands in for an empty body, which UCX would send by copying. See `ZCOPY_THRESH`.
const PADDING: [u8; 8] = [0; 8];

#[derive(Default)]
pub(super) struct Connection {
    /// It is taken when it is closed.
    pub endpoint: Option<Endpoint>,
    pub medium: Option<Medium>,
    /// Something was put since the last flush began.
    pub has_put: bool,
    sends: usize,
}

impl Connection {
    pub fn is_on_nic(&self) -> bool {
        !matches!(self.medium, Some(Medium::Tcp | Medium::Shared))
    }
}

/// What a request is, with what must last until it ends.
pub(super) enum Purpose {
    /// The header and perhaps the body; or else the region that holds the body.
    Send(Vec<u8>, Option<u64>),
    Transfer {
        _key: Rc<RemoteKey>,
    },
    Flush,
    Close,
}

struct InFlight {
    peer: Peer,
    operation: u64,
    request: Request,
    purpose: Purpose,
}

pub(super) struct Requests {
    library: &'static Library,
    in_flight: Vec<InFlight>,
    pub connections: PeerTable<Connection>,
    /// Used buffers, kept so that a warm send allocates nothing.
    spare: Vec<Vec<u8>>,
}

impl Requests {
    pub fn new(library: &'static Library, ranks: u32) -> Self {
        Self {
            library,
            in_flight: Vec::new(),
            connections: PeerTable::new(ranks),
            spare: Vec::new(),
        }
    }

    pub fn endpoint(&self, peer: Peer) -> Result<&Endpoint> {
        let endpoint = self
            .connections
            .get(peer)
            .and_then(|it| it.endpoint.as_ref());
        endpoint.ok_or_else(|| Error::Failed("the connection to it has been closed".into()))
    }

    /// Keeps a request that UCX has just been given, unless it has ended already.
    pub fn track(
        &mut self,
        (peer, operation): (Peer, u64),
        started: Started,
        purpose: Purpose,
    ) -> Result<Outcome> {
        let Some(request) = started.map_err(|status| self.library.broken(status))? else {
            if let Purpose::Send(buffer, _) = purpose {
                self.spare.push(buffer);
            }
            return Ok(Outcome::Done);
        };
        self.connections[peer].sends += usize::from(matches!(purpose, Purpose::Send(..)));
        self.in_flight.push(InFlight {
            peer,
            operation,
            request,
            purpose,
        });
        Ok(Outcome::Pending)
    }

    /// # Safety
    /// As for [`Provider::send`](crate::common::messaging::Provider::send).
    pub unsafe fn send(
        &mut self,
        to: (Peer, u64),
        header: &[u8],
        body: &[u8],
        region: Option<u64>,
    ) -> Result<Outcome> {
        // Off a NIC, a send that has not ended shows that the socket or the queue is full.
        let connection = self.connections.connected(to.0)?;
        let on_nic = connection.is_on_nic();
        if connection.sends >= if on_nic { NIC_WINDOW } else { 1 } {
            return Ok(Outcome::Retry);
        }
        let mut buffer = self.spare.pop().unwrap_or_default();
        let endpoint = self.endpoint(to.0)?;
        // Only an endpoint that reports failures can cancel a send, and so give a body back.
        let region = region.filter(|_| endpoint.reports_faults && !body.is_empty());
        buffer.clear();
        buffer.extend_from_slice(header);
        if region.is_none() {
            buffer.extend_from_slice(if body.is_empty() { &PADDING } else { body });
        }
        let (header, copy) = buffer.split_at(HEADER);
        // SAFETY: the request keeps the buffer, and the caller vouches for a body in a region.
        let started = unsafe { endpoint.send(header, region.map_or(copy, |_| body), on_nic) };
        self.track(to, started, Purpose::Send(buffer, region))
    }

    /// Makes earlier puts visible at the peer.
    pub fn flush(&mut self, to: (Peer, u64)) -> Result<Outcome> {
        let has_put = std::mem::take(&mut self.connections.connected(to.0)?.has_put);
        if !has_put && !self.has(to.0, |purpose| matches!(purpose, Purpose::Flush)) {
            return Ok(Outcome::Done);
        }
        self.track(to, self.endpoint(to.0)?.flush(), Purpose::Flush)
    }

    pub fn has(&self, peer: Peer, wanted: impl Fn(&Purpose) -> bool) -> bool {
        (self.in_flight.iter()).any(|one| one.peer == peer && wanted(&one.purpose))
    }

    /// The peers that have a request.
    pub fn peers(&self) -> impl Iterator<Item = Peer> {
        self.in_flight.iter().map(|one| one.peer)
    }

    /// The peer of a send that still reads from a region. A NIC may report a send after the peer
    /// has it all, but then it reads only pages that it has pinned, so those do not count.
    pub fn reader_of(&self, region: u64) -> Option<Peer> {
        let reads = |one: &&InFlight| {
            let connection = &self.connections[one.peer];
            matches!(one.purpose, Purpose::Send(_, Some(home)) if home == region)
                && connection.endpoint.is_some()
                && !connection.is_on_nic()
                && one.request.result().is_none()
        };
        self.in_flight.iter().find(reads).map(|one| one.peer)
    }

    /// Reports the requests that have ended.
    pub fn poll(&mut self, found: &mut Vec<Completion>) {
        self.in_flight.retain_mut(|one| {
            let Some(result) = one.request.result() else {
                return true;
            };
            if let Purpose::Send(buffer, _) = &mut one.purpose {
                self.spare.push(std::mem::take(buffer));
                self.connections[one.peer].sends -= 1;
            }
            let result = result.map_err(|status| self.library.broken(status));
            found.push(Completion::Finished(one.operation, result));
            false
        });
    }

    /// Closes a peer's endpoint, which cancels its requests. False if it was closed already.
    pub fn close(&mut self, peer: Peer) -> bool {
        let endpoint = self
            .connections
            .get_mut(peer)
            .and_then(|it| it.endpoint.take());
        (endpoint.map(|it| self.track((peer, 0), Ok(it.close()), Purpose::Close))).is_some()
    }

    /// Forgets the requests of a closed endpoint, if none of them touches the caller's memory.
    pub fn abandon(&mut self, peer: Peer) -> bool {
        // Some releases never cancel a flush, but that holds no memory.
        if self.has(peer, |it| {
            !matches!(it, Purpose::Flush | Purpose::Send(_, None))
        }) {
            return false;
        }
        for one in self.in_flight.extract_if(.., |one| one.peer == peer) {
            // UCX has not cancelled it, so the buffer that it points to has to stay.
            std::mem::forget(one.purpose);
        }
        self.connections.entry(peer, Connection::default).sends = 0;
        true
    }
}
