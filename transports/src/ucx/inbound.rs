//! Acts on a peer's messages. Every name, offset and length in them is checked, and a peer that
//! sends a bad one is cut off, since what it meant to write would otherwise be silently missing.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};

use super::link::{DEPTH, Link, Links};
use super::outbox::{Awaited, Message, Outbox};
use super::regions::Regions;
use super::wire::{Address, Header, Kind};
use crate::{Error, Event, Peer, Protection};

/// What a message can change.
pub(super) struct Inbound<'a> {
    pub rank: Peer,
    pub instance: u32,
    pub links: &'a mut Links,
    pub regions: &'a Regions,
    pub events: &'a mut Vec<Event>,
    pub late: &'a mut Vec<(u32, Vec<u8>)>,
}

impl Inbound<'_> {
    pub fn handle_message(&mut self, header: &[u8], body: &[u8]) {
        // What is not ours has no peer to blame. If it was ours, the next message shows a gap.
        let Some(header) = Header::decode(header).filter(|header| header.instance == self.instance)
        else {
            return;
        };
        let body = body.get(..header.len as usize);
        if header.kind == Kind::Hello {
            self.handle_hello(header.from, body.unwrap_or_default());
        }
        let Some(link) = self
            .links
            .get(header.from)
            .filter(|link| link.error().is_none())
        else {
            return;
        };
        let result = body
            .ok_or("a message shorter than its header says")
            .and_then(|body| apply(link, self.regions, self.events, &header, body));
        if let Err(what) = result {
            link.fail(Error::Failed(format!("it sent {what}")), Some(Kind::Abort));
        }
        self.links.wake(header.from);
    }

    #[cold]
    fn handle_hello(&mut self, peer: Peer, address: &[u8]) {
        let stranger = peer == self.rank || peer as usize >= self.links.size();
        if let Ok(address) = Address::decode(address)
            && address.rank == peer
            && !stranger
        {
            let Some(link) = self.links.get(peer) else {
                let outbox = Outbox::new(self.rank, address.instance);
                let mut link = Link::new(peer, outbox, address.worker);
                link.heard = true;
                return self.links.insert(link);
            };
            let first = !std::mem::replace(&mut link.heard, true);
            if first && matches!(link.error(), Some(Error::Exhausted(_))) {
                self.late.push((address.instance, address.worker.to_vec()));
            }
        }
    }
}

/// Obeys one message, or says what is wrong with it.
fn apply(
    link: &mut Link,
    regions: &Regions,
    events: &mut Vec<Event>,
    header: &Header,
    body: &[u8],
) -> Result<(), &'static str> {
    if header.sequence != link.expected {
        return Err("a message out of order");
    }
    link.expected = link.expected.wrapping_add(1);
    match header.kind {
        Kind::Hello => {}
        Kind::Greeting => events.push(Event::Greeting(link.peer, body.to_vec())),
        Kind::Ring => {
            if events.last() != Some(&Event::Doorbell(link.peer)) {
                events.push(Event::Doorbell(link.peer));
            }
        }
        Kind::Write => store(regions, header, body)?,
        Kind::Signal => {
            let word = regions
                .resolve(header.signal, 8, Protection::ReadWrite)
                .map(<*mut u8>::cast::<u64>)
                .filter(|word| word.is_aligned())
                .ok_or("a signal that is not an aligned word of a writable region")?;
            store(regions, header, body)?;
            // Publishes the bytes of this and earlier messages to whoever acquires the word.
            // SAFETY: the word is aligned and lies in a live, writable region.
            unsafe { AtomicU64::from_ptr(word) }.store(header.value, Ordering::Release);
        }
        Kind::Get => {
            regions
                .resolve(header.target, header.value, Protection::Read)
                .ok_or("a get from outside any region")?;
            answer(link, Message::data(header))?;
        }
        Kind::Flush => answer(link, Message::empty(Header::of(Kind::Flushed)))?,
        Kind::Data => {
            let Some(Awaited::Data { token, into, left }) = link.outbox.awaited.front_mut() else {
                return Err("data that nobody asked for");
            };
            *left = left
                .checked_sub(body.len())
                .ok_or("more data than was asked for")?;
            // SAFETY: the pending get lent us at least this many bytes at `into`.
            unsafe { into.copy_from_nonoverlapping(body.as_ptr(), body.len()) };
            *into = into.wrapping_add(body.len());
            if *left == 0 {
                events.push(Event::Completed(*token, Ok(())));
                link.outbox.awaited.pop_front();
            }
        }
        Kind::Flushed => {
            let Some(&Awaited::Flushed(token)) = link.outbox.awaited.front() else {
                return Err("an answer to no flush");
            };
            events.push(Event::Completed(token, Ok(())));
            link.outbox.awaited.pop_front();
        }
        Kind::Bye => link.handle_bye(),
        Kind::Abort => {
            let cause = "it gave up on this rank, after a bad operation or for want of descriptors";
            link.fail(Error::Failed(cause.into()), None);
        }
    }
    Ok(())
}

fn store(regions: &Regions, header: &Header, body: &[u8]) -> Result<(), &'static str> {
    if !body.is_empty() {
        let target = regions
            .resolve(header.target, body.len() as u64, Protection::ReadWrite)
            .ok_or("a write outside any writable region")?;
        // SAFETY: the range lies in a live, writable region, and the body is in UCX's buffer.
        unsafe { target.copy_from_nonoverlapping(body.as_ptr(), body.len()) };
    }
    Ok(())
}

fn answer(link: &mut Link, message: Message) -> Result<(), &'static str> {
    // Each side has at most `DEPTH` operations; the rest is room for our rings between them.
    if link.outbox.len() > 8 * DEPTH {
        return Err("more requests than it may have pending");
    }
    if !link.leaving {
        link.outbox.push(message);
    }
    Ok(())
}
