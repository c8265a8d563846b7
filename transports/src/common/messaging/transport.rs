//! The [`Transport`] methods: each checks its arguments and makes an operation of them.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::ptr::NonNull;

use super::links::{Answer, Body, DEPTH, Health, Link, Operation, Rma};
use super::message::{Header, Kind};
use super::provider::{Direction, Order, Provider, Route};
use super::session::Session;
use crate::atomic::Old;
use crate::common::peers::not_connected;
use crate::common::regions::{Key, Location, Origin, check_range};
use crate::common::wire::push_words;
use crate::{
    Atomic, Capabilities, Closed, Error, Event, Identity, MAX_KEY, Op, Outcome, Peer, Protection,
    Readiness, Region, Remote, Result, Signal, Token, Transfer, Transport,
};

impl<P: Provider> Session<P> {
    fn connected(&mut self, peer: Peer) -> Result<&mut Link<P::Key>> {
        let link = self.links.table.get_mut(peer);
        (link.filter(|link| link.contact.cookie.is_some())).ok_or_else(|| not_connected(peer))
    }

    /// Has `make` add an operation if the link has room, and takes that as far as it goes at once.
    fn submit(
        &mut self,
        (peer, token): (Peer, Token),
        make: impl FnOnce(&mut Self) -> Result<u64>,
    ) -> Result<Outcome> {
        self.catch_up();
        let link = self.connected(peer)?;
        let id = match &link.health {
            Health::Gone(error) => return Err(error.clone()),
            _ if link.pending >= DEPTH => return Ok(Outcome::Retry),
            Health::Good => make(self)?,
            // It is never posted, and fails with the peer's other operations.
            Health::Ending(..) => self.links.operations.insert(Operation::new(peer)),
        };
        let Some(operation) = self.links.operations.get_mut(id) else {
            return Ok(Outcome::Done);
        };
        operation.token = Some(token);
        self.links.table[peer].pending += 1;
        Ok(Outcome::Pending)
    }

    fn start(&mut self, operation: Operation<P::Key>) -> u64 {
        let id = self.links.operations.insert(operation);
        self.outbound().resume(id);
        id
    }

    /// Starts a put, a signal or both. The source must not change until the operation has ended.
    fn write(
        &mut self,
        peer: Peer,
        transfer: Option<Transfer>,
        signal: Option<Signal>,
    ) -> Result<u64> {
        let mut header = Header::new(Kind::Write, 0);
        if let Some(signal) = signal {
            let (key, _) = self.imports.of(peer, signal.remote)?;
            header = Header::new(Kind::Signal, signal.value);
            header.signal = key.check(signal.offset, 8, Protection::ReadWrite)?;
        }
        let (mut rma, mut body) = (None, Body::Own(Vec::new()));
        let plan = self.links.table[peer].contact.plan.unwrap_or_default();
        if let Some(transfer) = transfer {
            let (key, route) = self.imports.of(peer, transfer.remote)?;
            let (offset, len) = (transfer.remote_offset, transfer.len);
            let local = Location::new(transfer.local.id, transfer.local_offset);
            let source = self.regions.resolve(local, len, Protection::Read)?;
            header.target = match route {
                // The target checks what a message asks of it.
                Route::Message => Location::new(key.region, offset),
                _ => key.check(offset, len, Protection::ReadWrite)?,
            };
            match route {
                // SAFETY: both ranges have been checked, and the key keeps the mapping.
                Route::Mapped(base, _) => unsafe {
                    base.as_ptr().add(offset).copy_from(source, len)
                },
                Route::Message => body = Body::Lent(local, len),
                _ if signal.is_some() && len <= plan.copy_limit => body = Body::Lent(local, len),
                _ if signal.is_some() && plan.order == Order::Pull => {
                    return self.offer(peer, header, local, len);
                }
                _ if plan.avoids_puts => body = Body::Lent(local, len),
                Route::Direct(key) => {
                    self.provider.check_transfers()?;
                    rma = Some(Rma::Transfer {
                        direction: Direction::Put,
                        local,
                        len,
                        remote: (key.clone(), offset),
                    });
                }
            }
        }
        let link = &mut self.links.table[peer];
        // Even after a copy to mapped memory a signal is a message, since that wakes a sleeper.
        let has_message = signal.is_some() || matches!(body, Body::Lent(..));
        let follows = rma.is_some() && plan.order == Order::SendAfterWrite;
        link.written += u64::from(follows || has_message);
        if has_message && rma.is_none() {
            return Ok(self.outbound().send(peer, header, body));
        }
        let mut operation = Operation::new(peer);
        if rma.is_some() && !follows {
            (operation.write, operation.is_sequential) = (Some(link.flushes.begin_write()), true);
        }
        (operation.rma, operation.message) = (rma, has_message.then_some((header, body)));
        Ok(self.start(operation))
    }

    /// Asks a peer to get `len` bytes and then to store their signal.
    fn offer(
        &mut self,
        peer: Peer,
        mut header: Header,
        local: Location,
        len: usize,
    ) -> Result<u64> {
        let mut body = self.links.copy(&[0; 8]);
        push_words(&[local.offset as u64, len as u64], &mut body);
        self.append_key(local.region, &mut body)?;
        let id = self.links.operations.insert(Operation::new(peer));
        body[..8].copy_from_slice(&id.to_le_bytes());
        header.kind = Kind::Pull;
        if let Some(operation) = self.links.operations.get_mut(id) {
            operation.message = Some((header, Body::Own(body)));
            operation.answer = Some(Answer::Done);
            operation.write = Some(self.links.table[peer].flushes.begin_write());
        }
        self.outbound().resume(id);
        Ok(id)
    }

    fn append_key(&mut self, region: u64, key: &mut Vec<u8>) -> Result<()> {
        if let Some(local) = self.regions.get_mut(region) {
            self.provider.expose(local);
        }
        (self.regions).export(region, self.cookie, key, |local, key| {
            self.provider.export(local, key)
        })
    }

    fn start_flush(&mut self, peer: Peer) -> u64 {
        let (link, mut operation) = (&mut self.links.table[peer], Operation::new(peer));
        operation.flushes = true;
        if link.written > link.confirmed {
            operation.message = Some((Header::new(Kind::Flush, 0), Body::Own(Vec::new())));
            (operation.answer, operation.confirms) = (Some(Answer::Done), link.written);
        }
        let id = self.links.operations.insert(operation);
        if !link.flushes.wait(id) {
            self.outbound().resume(id);
        }
        id
    }

    /// Sends a greeting or a doorbell.
    fn tell(&mut self, peer: Peer, kind: Kind, body: &[u8]) {
        self.catch_up();
        if self.links.table[peer].is_good() {
            self.links.tell(peer, Header::new(kind, 0), body);
            self.outbound().post_queue(peer);
        }
    }
}

impl<P: Provider> Transport for Session<P> {
    fn name(&self) -> &'static str {
        P::NAME
    }

    fn describe(&self) -> String {
        self.provider.describe()
    }

    fn capabilities(&self) -> Capabilities {
        self.provider.capabilities()
    }

    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn reach(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        self.locate(peer, address).map(drop)
    }

    fn admit(&mut self, peer: Peer, identity: Identity) -> Result<()> {
        self.links.names.admit(peer, identity)?;
        self.links.table.admit(peer);
        Ok(())
    }

    fn disconnect(&mut self, peer: Peer) {
        self.part_from(peer);
    }

    unsafe fn dismiss(&mut self, peer: Peer) -> bool {
        self.free_guest(peer)
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        self.catch_up();
        self.dial(peer, address)?;
        self.outbound().post_queue(peer);
        Ok(())
    }

    fn greet(&mut self, peer: Peer, note: &[u8]) -> Result<()> {
        let greeted = &mut self.connected(peer)?.contact.greeted;
        if note.len() > MAX_KEY + 32 || std::mem::replace(greeted, true) {
            let text = "a peer takes only one short greeting";
            return Err(Error::Invalid(text.into()));
        }
        self.tell(peer, Kind::Greeting, note);
        Ok(())
    }

    fn notify(&mut self, peer: Peer) {
        let Ok(last) = self.connected(peer).map(|link| link.queue.back().copied()) else {
            return;
        };
        // A doorbell at the back of the queue stands for this one too.
        let last = last.and_then(|id| self.links.operations.get(id)?.message.as_ref());
        if last.is_none_or(|(header, _)| header.kind != Kind::Doorbell) {
            self.tell(peer, Kind::Doorbell, &[]);
        }
    }

    fn allocate(&mut self, len: usize) -> Result<Region> {
        let (base, registration) = self.provider.allocate(len.max(1))?;
        self.regions.add(base, len, Origin::Allocated, registration)
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Protection) -> Result<Region> {
        check_range(base, len)?;
        // SAFETY: the caller keeps the memory valid until `release` drops the registration.
        let registration = unsafe { self.provider.register(base, len, access) }?;
        (self.regions).add(base, len, Origin::Registered(access), registration)
    }

    unsafe fn release(&mut self, region: Region) {
        if let Some(local) = self.regions.remove(region.id) {
            self.provider.release(region.id, local.backing);
        }
    }

    fn export(&mut self, region: Region, key: &mut Vec<u8>) -> Result<()> {
        self.append_key(region.id, key)
    }

    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        let link = self.connected(peer)?;
        let (key, vendor) = Key::decode(key, link.contact.cookie.unwrap_or_default())?;
        let route = match link.is_good() {
            true => self.provider.import(peer, &key, vendor)?,
            false => Route::Message,
        };
        let mapped = match route {
            Route::Mapped(base, _) => Some(base),
            _ => None,
        };
        Ok(self.imports.import(peer, key.len, mapped, (key, route)))
    }

    unsafe fn forget(&mut self, remote: Remote) {
        self.imports.remove(remote.id);
    }

    unsafe fn put(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        transfer.check_within(self.capabilities().max_transfer)?;
        self.submit((op.peer, op.token), |this| {
            this.write(op.peer, Some(transfer), None)
        })
    }

    unsafe fn put_signal(
        &mut self,
        op: Op,
        transfer: Option<Transfer>,
        signal: Signal,
    ) -> Result<Outcome> {
        transfer.map_or(Ok(()), |it| {
            it.check_within(self.capabilities().max_transfer)
        })?;
        signal.check()?;
        self.submit((op.peer, op.token), |this| {
            this.write(op.peer, transfer, Some(signal))
        })
    }

    unsafe fn get(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        transfer.check_within(self.capabilities().max_transfer)?;
        self.submit((op.peer, op.token), |this| {
            let (key, route) = this.imports.of(op.peer, transfer.remote)?.clone();
            let remote = match route {
                Route::Message => Location::new(key.region, transfer.remote_offset),
                _ => key.check(transfer.remote_offset, transfer.len, Protection::Read)?,
            };
            let local = Location::new(transfer.local.id, transfer.local_offset);
            let get = this
                .outbound()
                .get(op.peer, (local, transfer.len), (remote, &route))?;
            Ok(this.start(get))
        })
    }

    unsafe fn atomic(&mut self, op: Op, atomic: Atomic, old: NonNull<u64>) -> Result<Outcome> {
        atomic.check(self.capabilities().atomics)?;
        self.submit((op.peer, op.token), |this| {
            let (key, route) = this.imports.of(op.peer, atomic.remote)?;
            key.check(atomic.offset, atomic.width.bytes(), Protection::ReadWrite)?;
            let (Route::Direct(key) | Route::Mapped(_, key)) = route else {
                return Err(Error::Denied("only messages reach that memory".into()));
            };
            let mut operation = Operation::new(op.peer);
            operation.rma = Some(Rma::Atomic(atomic, key.clone(), Old(old)));
            Ok(this.start(operation))
        })
    }

    fn flush(&mut self, peer: Peer, token: Token) -> Result<Outcome> {
        self.submit((peer, token), |this| Ok(this.start_flush(peer)))
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        self.drive();
        if !self.links.ending.is_empty() {
            self.report_ends();
        }
        self.landed = false;
        if !self.links.events.is_empty() {
            events.append(&mut self.links.events);
        }
    }

    fn check_peers(&mut self) {
        self.provider.check_peers();
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.provider.descriptor()
    }

    fn arm(&mut self) -> Readiness {
        if self.drive() || self.landed || !self.links.events.is_empty() {
            Readiness::Busy
        } else if self.links.ending.is_empty() {
            self.provider.arm()
        } else {
            Readiness::Unarmed
        }
    }

    fn close(&mut self) -> Closed {
        if !std::mem::replace(&mut self.has_closed, true) {
            self.linger();
        }
        self.provider.close()
    }
}

impl<P: Provider> Drop for Session<P> {
    fn drop(&mut self) {
        let _ = self.close();
        self.provider.stop();
    }
}
