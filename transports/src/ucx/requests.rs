//! The connection to each peer, and the requests that UCX has on them.
#![allow(unsafe_code)]

use std::rc::Rc;

use super::bounce::{Bounce, Bounces};
use super::memory::{Mapping, RemoteKey};
use super::settings::Family;
use super::worker::{Context, Endpoint, Request, Started, Status};
use crate::atomic::Old;
use crate::common::messaging::{Completion, Direction, HEADER};
use crate::common::peers::PeerTable;
use crate::{Atomic, Error, Outcome, Peer, Result, Width};

/// How many requests one peer may have on a NIC, where each lasts until it is acknowledged. It is
/// the default depth of UCX's send queue; UCX would only hold more back itself.
const NIC_WINDOW: usize = 256;

/// It stands in for an empty body, which UCX would send by copying. See `ZCOPY_THRESH`.
const PADDING: [u8; 8] = [0; 8];

#[derive(Default)]
pub(super) struct Connection {
    /// It is taken when it is closed.
    pub endpoint: Option<Endpoint>,
    pub family: Option<Family>,
    /// Something was put since the last flush began.
    pub has_put: bool,
    sends: usize,
}

impl Connection {
    fn endpoint(&self) -> Result<&Endpoint> {
        let closed = || Error::Failed("the connection to it has been closed".into());
        self.endpoint.as_ref().ok_or_else(closed)
    }

    pub fn is_on_nic(&self) -> bool {
        !matches!(self.family, Some(Family::Tcp | Family::Shared))
    }
}

/// What a request is, with what must last until it ends.
pub(super) enum Purpose {
    /// The header and perhaps the body; or else the region that holds the body.
    Send(Vec<u8>, Option<u64>),
    Transfer {
        _key: Rc<RemoteKey>,
        bounce: Option<Bounce>,
    },
    /// With the operand and the reply, in a buffer that never moves.
    Atomic {
        _key: Rc<RemoteKey>,
        words: Vec<[u64; 2]>,
        old: (Old, Width),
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
    context: Rc<Context>,
    in_flight: Vec<InFlight>,
    bounces: Bounces,
    pub connections: PeerTable<Connection>,
    /// Used buffers, kept so that a warm send allocates nothing.
    spare: Vec<Vec<u8>>,
    spare_words: Vec<Vec<[u64; 2]>>,
}

impl Requests {
    pub fn new(context: Rc<Context>, ranks: u32) -> Self {
        Self {
            context,
            bounces: Bounces::default(),
            in_flight: Vec::new(),
            connections: PeerTable::new(ranks),
            spare: Vec::new(),
            spare_words: Vec::new(),
        }
    }

    /// Keeps a request that UCX has just been given, unless it has ended already.
    fn track(
        &mut self,
        (peer, operation): (Peer, u64),
        started: Started,
        purpose: Purpose,
    ) -> Result<Outcome> {
        let request = match started {
            Ok(Some(request)) => request,
            ended => {
                return self
                    .finish(purpose, ended.map(drop))
                    .map(|()| Outcome::Done);
            }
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

    /// Takes back what a request has held.
    fn finish(&mut self, purpose: Purpose, result: Status) -> Result<()> {
        match purpose {
            Purpose::Send(buffer, _) => self.spare.push(buffer),
            Purpose::Transfer {
                bounce: Some(bounce),
                ..
            } => self.bounces.finish(bounce, result.is_ok()),
            Purpose::Atomic {
                words,
                old: (old, width),
                ..
            } => {
                if result.is_ok() {
                    // SAFETY: its end is reported after this, and its peer's only once it has ended.
                    unsafe { old.write(width, words[0][1]) };
                }
                self.spare_words.push(words);
            }
            _ => {}
        }
        result.map_err(|status| self.context.library.broken(status))
    }

    /// Posts a put or a get of a range, which comes with its registration if it has one.
    ///
    /// # Safety
    /// As for [`Provider::transfer`](crate::common::messaging::Provider::transfer).
    pub unsafe fn transfer(
        &mut self,
        to: (Peer, u64),
        direction: Direction,
        (start, len, mapping): (*mut u8, usize, Option<&Mapping>),
        (key, offset): (&Rc<RemoteKey>, usize),
    ) -> Result<Outcome> {
        let connection = self.connections.connected(to.0)?;
        connection.has_put |= direction == Direction::Put;
        let must_pin = mapping.is_none() && connection.is_on_nic();
        let endpoint = connection.endpoint()?;
        let taken = match must_pin {
            // SAFETY: the caller keeps the range until the request ends, which finishes the bounce.
            true => unsafe { self.bounces.take(&self.context, direction, (start, len)) },
            false => None,
        };
        let (bounce, local) = match taken {
            Some((bounce, mapping)) => {
                let local = (bounce.buffer, len, Some(mapping));
                (Some(bounce), local)
            }
            None => (None, (start, len, mapping)),
        };
        // SAFETY: the caller or the request keeps the local range, and the request keeps the key.
        let started = unsafe { key.transfer(endpoint, direction, local, offset) };
        let _key = Rc::clone(key);
        self.track(to, started, Purpose::Transfer { _key, bounce })
    }

    /// # Safety
    /// As for [`Provider::atomic`](crate::common::messaging::Provider::atomic).
    pub unsafe fn atomic(
        &mut self,
        to: (Peer, u64),
        atomic: Atomic,
        key: &Rc<RemoteKey>,
        old: Old,
    ) -> Result<Outcome> {
        let endpoint = self.connections.connected(to.0)?.endpoint()?;
        let mut words = self.spare_words.pop().unwrap_or_else(|| vec![[0; 2]]);
        // SAFETY: the request keeps the key and the words.
        let started = unsafe { key.atomic(endpoint, atomic, words.as_mut_ptr()) };
        let (_key, old) = (Rc::clone(key), (old, atomic.width));
        self.track(to, started, Purpose::Atomic { _key, words, old })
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
        let endpoint = connection.endpoint()?;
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
        self.track(
            to,
            self.connections[to.0].endpoint()?.flush(),
            Purpose::Flush,
        )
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
    #[inline(always)]
    pub fn poll(&mut self, found: &mut Vec<Completion>) {
        if !self.in_flight.is_empty() {
            self.collect(found);
        }
    }

    fn collect(&mut self, found: &mut Vec<Completion>) {
        let mut in_flight = std::mem::take(&mut self.in_flight);
        in_flight.retain_mut(|one| {
            let Some(result) = one.request.result() else {
                return true;
            };
            let purpose = std::mem::replace(&mut one.purpose, Purpose::Close);
            self.connections[one.peer].sends -= usize::from(matches!(purpose, Purpose::Send(..)));
            found.push(Completion::Finished(
                one.operation,
                self.finish(purpose, result),
            ));
            false
        });
        self.in_flight = in_flight;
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
