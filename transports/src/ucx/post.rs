//! Checks each operation, and sends it down its region's route.
#![allow(unsafe_code)]

use std::rc::Rc;

use super::link::{Link, Phase};
use super::outbox::{Awaited, Message};
use super::regions::{Buffer, Import, Route};
use super::rma::{Next, Word};
use super::state::State;
use super::wire::{Header, Kind};
use super::worker::Status;
use crate::common::float::Untrapped;
use crate::{Error, Event, Outcome, Peer, Remote, Result, Signal, Token, Transfer};

/// What a post works with.
pub(super) struct Post<'a> {
    link: &'a mut Link,
    token: Token,
    /// The local range, the peer's region and the offset in it.
    transfer: Option<(Buffer, &'a Import, usize)>,
    signal: Option<(&'a Import, Signal)>,
}

impl Post<'_> {
    /// Queues a put, a signal or both.
    ///
    /// # Safety
    /// As for `Transport::put`, and the ranges must have been checked.
    pub unsafe fn write(self) -> Status<Outcome> {
        let Self {
            link,
            token,
            transfer,
            signal,
        } = self;
        let header = signal.map_or(Header::of(Kind::Write), |(import, signal)| Header {
            signal: import.spot(signal.offset),
            value: signal.value,
            ..Header::of(Kind::Signal)
        });
        let word = signal.map(|(import, signal)| match &import.route {
            Route::Rma(key) => Word::Put {
                key: Rc::clone(key),
                address: import.base + signal.offset as u64,
                value: signal.value,
            },
            // Unlike a store to mapped memory, a message wakes a peer that sleeps.
            _ => Word::Message(header),
        });
        let mut message = Message::empty(header);
        match transfer {
            Some((from, import, offset)) => match (&import.route, &link.endpoint) {
                (Route::Rma(key), Some(endpoint)) => {
                    // SAFETY: the caller keeps the source, and the operation keeps the key.
                    let request = unsafe { key.put(endpoint, from, import.base + offset as u64) }?;
                    let next = word.map_or(Next::Complete, Next::Order);
                    link.rma
                        .push(Some(token), request, Some(Rc::clone(key)), next);
                    link.rma.dirty = true;
                    return Ok(Outcome::Pending);
                }
                (Route::Mapped { base, .. }, _) => {
                    // SAFETY: both ranges were checked, and the import keeps the mapping.
                    unsafe { base.as_ptr().add(offset).copy_from(from.data, from.len) };
                    if word.is_none() {
                        return Ok(Outcome::Done);
                    }
                }
                _ => {
                    let header = Header {
                        target: import.spot(offset),
                        ..header
                    };
                    // SAFETY: the caller keeps the source until the token completes.
                    message = unsafe { Message::new(header, from.data, from.len) };
                }
            },
            None => {
                if let Some(word @ Word::Put { .. }) = word {
                    link.rma.push(Some(token), None, None, Next::Publish(word));
                    link.rma.dirty = true;
                    return Ok(Outcome::Pending);
                }
            }
        }
        message.token = Some(token);
        link.outbox.push(message);
        Ok(Outcome::Pending)
    }

    /// # Safety
    /// As for `Transport::get`, and the ranges must have been checked.
    pub unsafe fn read(self) -> Status<Outcome> {
        let Self {
            link,
            token,
            transfer: Some((into, import, offset)),
            ..
        } = self
        else {
            return Ok(Outcome::Done);
        };
        match (&import.route, &link.endpoint) {
            (Route::Rma(key), Some(endpoint)) => {
                // SAFETY: the caller lends the range, and the operation keeps the key.
                let request = unsafe { key.get(endpoint, into, import.base + offset as u64) }?;
                link.rma
                    .push(Some(token), request, Some(Rc::clone(key)), Next::Complete);
            }
            (Route::Mapped { base, .. }, _) => {
                // SAFETY: both ranges were checked, and the import keeps the mapping.
                unsafe { into.data.copy_from(base.as_ptr().add(offset), into.len) };
                return Ok(Outcome::Done);
            }
            _ => {
                let (target, value) = (import.spot(offset), into.len as u64);
                link.outbox.push(Message::empty(Header {
                    target,
                    value,
                    ..Header::of(Kind::Get)
                }));
                link.outbox.awaited.push_back(Awaited::Data {
                    token,
                    into: into.data,
                    left: into.len,
                });
            }
        }
        Ok(Outcome::Pending)
    }

    pub fn flush(self) -> Status<Outcome> {
        let Self { link, token, .. } = self;
        if link.rma.dirty || link.rma.len() > 0 {
            link.rma.push(Some(token), None, None, Next::Flush);
            link.rma.dirty = false;
        } else if link.outbox.is_flushed() {
            // Copies to mapped memory are visible to whoever hears from us next.
            return Ok(Outcome::Done);
        } else {
            link.outbox.push_flush(token);
        }
        Ok(Outcome::Pending)
    }
}

impl State {
    /// Checks an operation, has `queue` queue it, and takes it as far as it goes at once.
    pub fn post(
        &mut self,
        peer: Peer,
        token: Token,
        transfer: Option<Transfer>,
        signal: Option<Signal>,
        queue: impl FnOnce(Post) -> Status<Outcome>,
    ) -> Result<Outcome> {
        transfer.as_ref().map_or(Ok(()), Transfer::check)?;
        signal.as_ref().map_or(Ok(()), Signal::check)?;
        let _untrapped = Untrapped::if_needed();
        self.catch_up();
        let import = |remote: Remote| {
            let import = self
                .imports
                .get(remote.id as usize)
                .filter(|import| import.peer == peer);
            import.ok_or_else(|| Error::Invalid(format!("the region is not one of rank {peer}")))
        };
        let transfer = match transfer {
            Some(Transfer {
                local,
                local_offset,
                remote,
                remote_offset,
                len,
            }) => {
                let (data, handle) = (
                    local.base.wrapping_add(local_offset),
                    self.regions.handle(local.id),
                );
                Some((Buffer { data, len, handle }, import(remote)?, remote_offset))
            }
            None => None,
        };
        let signal = match signal {
            Some(signal) => Some((import(signal.remote)?, signal)),
            None => None,
        };
        let link = self.links.connected(peer)?;
        if let Phase::Gone(error) = &link.phase {
            return Err(error.clone());
        }
        if link.is_full() {
            return Ok(Outcome::Retry);
        }
        if link.error().is_some() {
            link.doomed.push(token);
            return Ok(Outcome::Pending);
        }
        match queue(Post {
            link,
            token,
            transfer,
            signal,
        }) {
            Ok(Outcome::Pending) => {}
            Ok(outcome) => return Ok(outcome),
            Err(status) => {
                self.links.connected(peer)?.doomed.push(token);
                self.fail(peer, status);
                return Ok(Outcome::Pending);
            }
        }
        let link = self.links.connected(peer)?;
        let (alone, reported) = (link.pending() == 1, self.events.len());
        self.advance(peer);
        if alone && self.events[reported..] == [Event::Completed(token, Ok(()))] {
            self.events.pop();
            return Ok(Outcome::Done);
        }
        Ok(Outcome::Pending)
    }
}
