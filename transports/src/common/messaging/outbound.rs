//! Gives the parts of each operation to the provider, and ends it when they have all ended.
//!
//! An operation waits only for the provider to have room, or for its own earlier parts. Messages
//! to one peer leave in order, so a flush or a goodbye follows the writes before it.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering;

use super::links::{Answer, Body, Link, Links, Operation, Rma};
use super::message::{Header, Kind};
use super::provider::{Bytes, Certainty, Direction, Provider, Route};
use crate::common::regions::{Key, Location, Regions};
use crate::common::wire::{malformed, split_words};
use crate::{Error, Event, Outcome, Peer, Protection, Result};

/// How many of a peer's source keys are kept. More would spare a rank with more lanes to one peer
/// an import for each long slot, and hold more of the provider's memory.
const SOURCES: usize = 8;

/// The first `most` bytes of a body, their region if they are lent, and how many are left.
#[inline(always)]
fn piece_of<'a, R>(
    regions: &'a Regions<R>,
    body: &'a Body,
    most: usize,
) -> Result<(&'a [u8], Option<u64>, usize)> {
    Ok(match *body {
        Body::Own(ref bytes) => (bytes, None, 0),
        Body::Lent(at, len) => {
            let piece = len.min(most);
            let start = regions.resolve(at, piece, Protection::Read)?;
            // SAFETY: the range lies in a live region, which its owner does not write now.
            let bytes = unsafe { std::slice::from_raw_parts(start, piece) };
            (bytes, Some(at.region), len - piece)
        }
    })
}

/// Gives the provider a signed message of an operation, as the next of its link.
///
/// # Safety
/// As for [`Provider::send`].
#[inline(always)]
unsafe fn post<P: Provider>(
    provider: &mut P,
    (link, peer, id): (&mut Link<P::Key>, Peer, u64),
    mut header: Header,
    body: &[u8],
    region: Option<u64>,
) -> Result<Outcome> {
    (header.sequence, header.len) = (link.sent, body.len() as u32);
    // SAFETY: the contracts are the same.
    let outcome = unsafe { provider.send((peer, id), &header.encode(), body, region) }?;
    link.sent = link.sent.wrapping_add((outcome != Outcome::Retry).into());
    Ok(outcome)
}

/// What posting can change.
pub struct Outbound<'a, P: Provider> {
    pub links: &'a mut Links<P::Key>,
    pub regions: &'a Regions<P::Registration>,
    pub provider: &'a mut P,
}

impl<P: Provider> Outbound<'_, P> {
    /// Makes the operation that reads `len` bytes of a peer's region, or reads them at once.
    pub fn get(
        &mut self,
        peer: Peer,
        (local, len): (Location, usize),
        (remote, route): (Location, &Route<P::Key>),
    ) -> Result<Operation<P::Key>> {
        let target = self.regions.resolve(local, len, Protection::ReadWrite)?;
        let mut operation = Operation::new(peer);
        match route {
            Route::Direct(key) => {
                self.provider.check_transfers()?;
                operation.rma = Some(Rma::Transfer {
                    direction: Direction::Get,
                    local,
                    len,
                    remote: (key.clone(), remote.offset),
                });
            }
            // SAFETY: both ranges have been checked, and the key keeps the mapping.
            Route::Mapped(base, _) => unsafe {
                target.copy_from(base.as_ptr().add(remote.offset), len);
            },
            Route::Message => {
                let mut header = Header::new(Kind::Get, 0);
                header.target = remote;
                let body = self.links.copy(&(len as u64).to_le_bytes());
                operation.message = Some((header, Body::Own(body)));
                operation.answer = Some(Answer::Data(local, len));
            }
        }
        Ok(operation)
    }

    /// Starts an operation that is only a message, and gives its id. One that leaves whole at once
    /// never enters the table.
    #[inline(always)]
    pub fn send(&mut self, peer: Peer, mut header: Header, body: Body) -> u64 {
        let (id, link) = (self.links.operations.next_id(), &mut self.links.table[peer]);
        let mut posted = Ok(Outcome::Retry);
        if let Some((plan, cookie)) = link.way().filter(|_| link.queue.is_empty())
            && let Ok((bytes, region, 0)) = piece_of(self.regions, &body, plan.piece)
        {
            self.links.names.sign(&mut header, peer, cookie);
            // SAFETY: a source stays as it is until its operation ends, and `release` ends the send.
            posted = unsafe { post(self.provider, (link, peer, id), header, bytes, region) };
        }
        if !matches!(posted, Ok(Outcome::Done)) {
            self.keep(id, Operation::message(peer, header, body), posted);
        }
        id
    }

    /// Keeps the operation of a message whose first post has not ended it.
    #[inline(never)]
    fn keep(&mut self, id: u64, mut operation: Operation<P::Key>, posted: Result<Outcome>) {
        let peer = operation.peer;
        if matches!(posted, Ok(Outcome::Pending)) {
            (operation.message, operation.in_flight) = (None, 1);
        }
        self.links.operations.fill(id, operation);
        if let Err(error) = posted {
            self.handle_refusal(peer, error);
        }
        self.resume(id);
    }

    /// Ends a link, unless the provider has only run short of something.
    #[cold]
    fn handle_refusal(&mut self, peer: Peer, error: Error) {
        let (error, last) = match error {
            Error::Exhausted(_) => return,
            Error::Invalid(why) => (format!("it used {why}"), Some(Kind::Abort)),
            error => (error.to_string(), None),
        };
        (self.links).end(peer, Error::Failed(error), Certainty::Symptom, last);
    }

    /// Starts the gets that peers have asked for.
    pub fn start_pulls(&mut self) {
        let mut pulls = std::mem::take(&mut self.links.pulls);
        for (header, body) in pulls.drain(..) {
            if let Err(error) = self.start_pull(&header, &body) {
                self.links.reject(header.from, &error);
            }
            self.links.recycle(body);
        }
        self.links.pulls = pulls;
    }

    fn start_pull(&mut self, header: &Header, body: &[u8]) -> Result<()> {
        let (peer, link) = (header.from, &mut self.links.table[header.from]);
        let Some(cookie) = link.contact.cookie.filter(|_| link.is_good()) else {
            return Ok(());
        };
        let ([theirs, offset, len], key) = split_words(body).ok_or_else(|| malformed("pull"))?;
        let (key, vendor) = Key::decode(key, cookie)?;
        let known = link.sources.iter().find(|one| one.0.region == key.region);
        let (key, route) = match known {
            Some(source) => source.clone(),
            None => {
                let source = (key, self.provider.import(peer, &key, vendor)?);
                link.sources.truncate(SOURCES - 1);
                link.sources.push_front(source.clone());
                source
            }
        };
        let source = key.check(offset as usize, len as usize, Protection::Read)?;
        self.regions.word(header.signal)?;
        let mut operation = self.get(peer, (header.target, len as usize), (source, &route))?;
        operation.publishes = Some((header.signal, header.value, theirs));
        let id = self.links.operations.insert(operation);
        self.resume(id);
        Ok(())
    }

    /// Takes an operation as far as it goes, unless it is waiting its turn in the queue.
    pub fn resume(&mut self, id: u64) {
        if let Some(&Operation { peer, .. }) =
            self.links.operations.get(id).filter(|o| !o.is_queued)
        {
            let is_first = self.links.table[peer].queue.is_empty();
            match self.advance(peer, id, is_first) {
                true => self.end_if_done(id),
                false => self.links.enqueue(peer, id),
            }
        }
    }

    /// Posts a link's queue until the provider refuses.
    pub fn post_queue(&mut self, peer: Peer) {
        while let Some(&id) = self.links.table[peer].queue.front()
            && self.advance(peer, id, true)
        {
            self.links.table[peer].queue.pop_front();
            self.links.operations[id].is_queued = false;
            self.end_if_done(id);
        }
    }

    /// Posts an operation's parts. False if one must be tried again, or its link has ended.
    fn advance(&mut self, peer: Peer, id: u64, is_first: bool) -> bool {
        loop {
            match self.post_part(peer, id, is_first) {
                Ok(None) => return true,
                Ok(Some(Outcome::Done | Outcome::Pending)) => {}
                Ok(Some(Outcome::Retry)) => return false,
                Err(error) => {
                    self.handle_refusal(peer, error);
                    return false;
                }
            }
        }
    }

    /// Posts the next part, if one is due.
    fn post_part(&mut self, peer: Peer, id: u64, is_first: bool) -> Result<Option<Outcome>> {
        let link = &mut self.links.table[peer];
        let Some(operation) = self.links.operations.get_mut(id) else {
            return Ok(None);
        };
        let waits = operation.is_sequential && operation.in_flight > 0;
        if operation.rma.is_none() && !operation.flushes && (operation.message.is_none() || waits) {
            return Ok(None);
        }
        let Some((plan, cookie)) = link.way() else {
            return Ok(Some(Outcome::Retry));
        };
        let outcome = if let Some(rma) = &operation.rma {
            let outcome = match *rma {
                Rma::Transfer {
                    direction,
                    local,
                    len,
                    remote: (ref key, offset),
                } => {
                    let local = Bytes {
                        start: self.regions.resolve(local, len, Protection::Read)?,
                        len,
                        registration: &self.regions.live(local.region)?.backing,
                    };
                    // SAFETY: whoever started the operation leaves its local range alone until it ends.
                    unsafe { (self.provider).transfer((peer, id), direction, local, (key, offset)) }
                }
                // SAFETY: whoever started the operation keeps `old` valid until it ends.
                Rma::Atomic(atomic, ref key, old) => unsafe {
                    self.provider.atomic((peer, id), atomic, key, old)
                },
            }?;
            operation.rma.take_if(|_| outcome != Outcome::Retry);
            outcome
        } else if operation.flushes {
            let outcome = self.provider.flush((peer, id))?;
            operation.flushes = outcome == Outcome::Retry;
            outcome
        } else if let Some((header, body)) = operation.message.as_mut().filter(|_| is_first) {
            let (bytes, region, left) = piece_of(self.regions, body, plan.piece)?;
            let (len, mut piece) = (bytes.len(), *header);
            self.links.names.sign(&mut piece, peer, cookie);
            match piece.kind {
                Kind::Signal if left > 0 => piece.kind = Kind::Write,
                Kind::Get | Kind::Flush => piece.value = id,
                _ => {}
            }
            // SAFETY: a source stays as it is until its operation ends, and `release` ends the send.
            let outcome = unsafe { post(self.provider, (link, peer, id), piece, bytes, region) }?;
            if outcome == Outcome::Retry {
                return Ok(Some(outcome));
            }
            operation.in_flight += u32::from(outcome == Outcome::Pending);
            match body {
                Body::Lent(at, rest) if left > 0 => {
                    (*at, *rest, header.target) = (at.after(len), left, header.target.after(len));
                    operation.is_sequential = false;
                }
                _ => {
                    if let Some((_, Body::Own(buffer))) = operation.message.take() {
                        self.links.recycle(buffer);
                    }
                }
            }
            return Ok(Some(outcome));
        } else {
            Outcome::Retry
        };
        operation.in_flight += u32::from(outcome == Outcome::Pending);
        Ok(Some(outcome))
    }

    pub fn handle_finished(&mut self, id: u64, result: Result<()>) {
        match (self.links.operations.get_mut(id), result) {
            (None, _) => {}
            (Some(operation), Ok(())) => {
                operation.in_flight -= 1;
                self.resume(id);
            }
            // It stays in flight, and fails with its peer once the cause of that is known.
            (Some(&mut Operation { peer, .. }), Err(error)) => {
                self.links.end(peer, error, Certainty::Symptom, None);
            }
        }
    }

    fn end_if_done(&mut self, id: u64) {
        let operations = &mut self.links.operations;
        let done = |one: &Operation<_>| !one.is_sending() && one.answer.is_none();
        let ended = operations.get(id).is_some_and(done);
        let Some(operation) = ended.then(|| operations.remove(id)).flatten() else {
            return;
        };
        let (peer, link) = (operation.peer, &mut self.links.table[operation.peer]);
        link.confirmed = link.confirmed.max(operation.confirms);
        if let Some(token) = operation.token {
            link.pending -= 1;
            self.links.events.push(Event::Completed(token, Ok(())));
        }
        if let Some(number) = operation.write {
            link.flushes.end_write(number);
            while let Some(flush) = self.links.table[peer].flushes.pop_ready() {
                self.links.enqueue(peer, flush);
            }
        }
        if let Some((signal, value, theirs)) = operation.publishes {
            match self.regions.word(signal) {
                // The get has completed, so this publishes its bytes to an acquiring load.
                Ok(word) => word.store(value, Ordering::Release),
                Err(error) => return self.links.reject(peer, &error),
            }
            self.links.tell(peer, Header::new(Kind::Done, theirs), &[]);
        }
    }

    /// Tells a peer that the link is over, if the provider has room, and forgets the message.
    #[cold]
    pub fn send_last(&mut self, peer: Peer, kind: Kind, why: &Error) {
        let (link, why) = (&self.links.table[peer], why.to_string());
        let body = &why.as_bytes()[..why.len().min(256)];
        let mut header = Header::new(kind, 0);
        (self.links.names).sign(&mut header, peer, link.contact.cookie.unwrap_or(0));
        (header.sequence, header.len) = (link.sent, body.len() as u32);
        // SAFETY: the body is in no region, so it is copied. No operation has the id 0.
        let _ = unsafe { self.provider.send((peer, 0), &header.encode(), body, None) };
    }
}
