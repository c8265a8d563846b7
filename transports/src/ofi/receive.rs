//! Drives the provider, and handles the notes that arrive. Nothing in a note is trusted.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::time::{Duration, Instant};

use taglane_sys::clock::coarse_now;

use super::endpoint::{Polled, Refusal};
use super::link::{Health, WINDOW};
use super::slots::Part;
use super::transport::Ofi;
use super::wire::{Envelope, Key, Note};
use crate::{Error, Event, Peer, Result};

/// How many completions one poll takes.
const BATCH: usize = 32;

/// How many polls one `drive` makes at most, so that a flood cannot keep the caller.
const POLLS: usize = 8;

/// A pause after which a peer may have closed unheard. It is well under the time for which a
/// closing peer waits for our answer.
const PAUSE: Duration = Duration::from_millis(100);

impl Ofi {
    /// Takes completions, posts what waited for them, and says whether there were any.
    pub fn drive(&mut self) -> bool {
        self.driven = coarse_now();
        if !self.endpoint.is_open() {
            return false;
        }
        let mut entries = [ofi_sys::fi_cq_msg_entry::default(); BATCH];
        let mut found = false;
        for _ in 0..POLLS {
            let more = match self.endpoint.poll(&mut entries) {
                Polled::Done(0) => break,
                Polled::Done(count) => {
                    for entry in &entries[..count] {
                        self.handle_completion(entry.op_context, Ok(entry.len));
                    }
                    count == BATCH
                }
                Polled::Failed(context, why) => {
                    self.handle_completion(context, Err(why));
                    true
                }
                Polled::Broken(why) => {
                    self.end_all(&why);
                    break;
                }
            };
            found = true;
            if !more {
                break;
            }
        }
        if let Err(error) = self.post_receives() {
            self.end_all(&error.to_string());
        }
        if !self.backlogged.is_empty() {
            self.pump_backlogs();
        }
        found
    }

    /// Reads before we write, after a pause. If a peer closed meanwhile, a write to it would fail
    /// the connection, and the provider would drop what the peer had sent.
    pub fn catch_up(&mut self) {
        if coarse_now().saturating_sub(self.driven) > PAUSE {
            self.drain();
        }
    }

    /// Drives the provider until it seems idle, and says whether it was from the start. One empty
    /// poll proves little, as a write lands with no completion here.
    #[cold]
    pub fn drain(&mut self) -> bool {
        let (mut idle, mut polls) = (0, 0);
        while idle < WINDOW && polls < 16 * WINDOW {
            idle = if self.drive() { 0 } else { idle + 1 };
            polls += 1;
        }
        idle == polls
    }

    pub fn post_receives(&mut self) -> Result<()> {
        while let Some(&slot) = self.unposted.last() {
            let frame = self.slots.frame(slot, self.endpoint.profile.frame);
            let context = self.slots.context(slot, Part::Note);
            // SAFETY: the slot keeps its context and frame until the receive completes.
            match unsafe { self.endpoint.post_receive(frame, context) } {
                Ok(()) => self.slots[slot].posted[Part::Note as usize] = true,
                Err(Refusal::Again | Refusal::Error(Error::Exhausted(_))) => break,
                Err(Refusal::Error(error)) => return Err(error),
            }
            self.unposted.pop();
        }
        Ok(())
    }

    fn handle_completion(&mut self, context: *mut c_void, len: std::result::Result<usize, String>) {
        let Some((slot, part)) = self.slots.complete(context) else {
            return;
        };
        if let Some(peer) = self.slots[slot].peer {
            return self.handle_sent(slot, part, peer, len.err());
        }
        // A failed receive names no sender. It is a stranger's, or part of a connection's end.
        if let Ok(len) = len {
            let frame = self.slots.frame(slot, len.min(self.endpoint.profile.frame));
            // SAFETY: the provider has given the frame back, frames never move, and this one is
            // neither free nor posted again until it is listed below.
            self.handle_frame(unsafe { std::slice::from_raw_parts(frame.base, frame.len) });
        }
        self.unposted.push(slot);
    }

    fn handle_frame(&mut self, bytes: &[u8]) {
        let Some((envelope, body)) = Envelope::decode(bytes) else {
            return;
        };
        let peer = envelope.from;
        // It is for an earlier owner of our address, or is not from taglane at all.
        if envelope.cookie != self.address.cookie || peer >= self.size {
            return;
        }
        self.landed = true;
        let mut handle = || {
            if self.listens_to(peer) && self.link(peer).arrivals.admit(envelope.sequence, body)? {
                self.handle_note(peer, body)?;
                while let Some(early) = self.link(peer).arrivals.pop() {
                    if self.listens_to(peer) {
                        self.handle_note(peer, &early)?;
                    }
                }
            }
            Result::Ok(())
        };
        if let Err(error) = handle() {
            self.reject(peer, &error);
        }
    }

    fn listens_to(&mut self, peer: Peer) -> bool {
        let link = self.link(peer);
        link.heard = true;
        match &mut link.health {
            Health::Good => true,
            Health::Ending(ending) if !ending.silent => {
                ending.since = Instant::now();
                true
            }
            _ => false,
        }
    }

    fn handle_note(&mut self, peer: Peer, body: &[u8]) -> Result<()> {
        let invalid = |text: &str| Error::Invalid(text.into());
        let (note, payload) = Note::decode(body).ok_or_else(|| invalid("a note is malformed"))?;
        match note {
            Note::Signal { data, word, value } => {
                self.regions.signal(data, payload, word, value)?
            }
            Note::Greeting if payload.len() > Key::LEN + 32 => {
                return Err(invalid("a greeting is too long"));
            }
            Note::Greeting => self.events.push(Event::Greeting(peer, payload.to_vec())),
            Note::Doorbell => self.events.push(Event::Doorbell(peer)),
            Note::Flush => self.handle_flush(peer, payload)?,
            Note::Flushed => {
                let flush = self.link(peer).flushes.pop_front();
                let token = flush.ok_or_else(|| invalid("an answer came for no flush"))?;
                (self.events).extend(token.map(|token| Event::Completed(token, Ok(()))));
            }
            Note::Probe => {}
            Note::Goodbye => self.end(peer, Error::Left, true),
            Note::Rejected => {
                let why = String::from_utf8_lossy(&payload[..payload.len().min(256)]);
                let text = format!("it refused what this rank sent: {}", why.escape_debug());
                self.end(peer, Error::Failed(text), true);
            }
        }
        Ok(())
    }

    fn handle_flush(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        let link = self.link(peer);
        if !link.is_good() {
            return Ok(());
        }
        if link.route.is_none() {
            let address = self.check_address(peer, address)?;
            // SAFETY: the address has just been checked.
            if unsafe { self.add_route(peer, &address) }.is_err() {
                // It has gone since it asked. Its later notes still count.
                self.end(peer, Error::Failed("it cannot be answered".into()), false);
                return Ok(());
            }
        }
        self.post_or_end(peer, Note::Flushed);
        Ok(())
    }
}
