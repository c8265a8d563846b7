//! Acts on peers' messages, from inside the provider's poll. Every name, offset and length in them
//! is checked. Answers are only queued, since the provider cannot be called from here.

use std::time::Instant;

use super::links::{Answer, Body, DEPTH, Health, Links, Operation};
use super::message::{Header, Kind};
use super::provider::Certainty;
use crate::common::regions::Regions;
use crate::common::wire::words;
use crate::{Error, Event, MAX_KEY, Protection, Result};

/// What a message can change.
pub struct Inbound<'a, K, R> {
    /// This rank's random name.
    pub cookie: u64,
    pub links: &'a mut Links<K>,
    pub regions: &'a Regions<R>,
    /// The operations whose answers have come.
    pub answered: &'a mut Vec<u64>,
}

fn invalid(what: &str) -> Error {
    Error::Invalid(what.into())
}

impl<K, R> Inbound<'_, K, R> {
    pub fn handle(&mut self, header: &[u8], body: &[u8]) {
        // What is not for this rank has no peer to blame.
        let ours = |header: Header| {
            let from = self.links.names.sender(&header, self.cookie)?;
            Some(Header { from, ..header })
        };
        if let Some(header) = Header::decode(header).and_then(ours)
            && let Err(error) = self.handle_in_order(&header, body)
        {
            self.links.reject(header.from, &error);
        }
    }

    fn handle_in_order(&mut self, header: &Header, body: &[u8]) -> Result<()> {
        let body = body.get(..header.len as usize);
        let body = body.ok_or_else(|| invalid("a message is shorter than its header says"))?;
        let link = self.links.link(header.from);
        link.contact.heard = true;
        if header.kind == Kind::Abort || link.arrivals.admit(header, body)? {
            self.apply(header, body)?;
            while let Some((header, body)) = self.links.table[header.from].arrivals.pop() {
                self.apply(&header, &body)?;
            }
        }
        Ok(())
    }

    fn apply(&mut self, header: &Header, body: &[u8]) -> Result<()> {
        let (peer, links) = (header.from, &mut *self.links);
        let link = &mut links.table[peer];
        match &mut link.health {
            _ if header.kind == Kind::Hello => {}
            Health::Good => {}
            Health::Ending(ending, _) if ending.certainty < Certainty::Final => {
                ending.since = Instant::now();
            }
            _ => return Ok(()),
        }
        match header.kind {
            Kind::Probe => {}
            Kind::Hello => {
                link.contact.caller = Some(body.into());
                links.list(peer);
            }
            Kind::Greeting if body.len() > MAX_KEY + 32 => {
                return Err(invalid("a greeting is too long"));
            }
            Kind::Greeting => links.events.push(Event::Greeting(peer, body.into())),
            Kind::Doorbell if links.events.last() == Some(&Event::Doorbell(peer)) => {}
            Kind::Doorbell => links.events.push(Event::Doorbell(peer)),
            Kind::Write => self.regions.store(header.target, body, None)?,
            Kind::Signal => {
                let signal = Some((header.signal, header.value));
                self.regions.store(header.target, body, signal)?;
            }
            Kind::Pull | Kind::Get | Kind::Flush if link.contact.leaving || !link.is_good() => {}
            // Each end has at most `DEPTH` operations; the rest is room for doorbells between them.
            Kind::Pull | Kind::Get | Kind::Flush if link.queue.len() > 8 * DEPTH => {
                return Err(invalid("it made more requests than it may have pending"));
            }
            Kind::Pull => {
                let body = links.copy(body);
                links.pulls.push((*header, body));
            }
            Kind::Get => {
                let [len] = words(body).ok_or_else(|| invalid("a get is malformed"))?;
                (self.regions).resolve(header.target, len as usize, Protection::Read)?;
                let body = Body::Lent(header.target, len as usize);
                let answer = Operation::message(peer, Header::new(Kind::Data, header.value), body);
                let id = links.operations.insert(answer);
                links.enqueue(peer, id);
            }
            Kind::Flush => links.tell(peer, Header::new(Kind::Done, header.value), &[]),
            Kind::Data | Kind::Done => self.handle_answer(header, body)?,
            Kind::Goodbye => {
                let answer = (header.value == 1 && !link.contact.leaving).then_some(Kind::Goodbye);
                links.end(peer, Error::Left, Certainty::Final, answer);
            }
            Kind::Abort => {
                let why = String::from_utf8_lossy(&body[..body.len().min(256)]);
                let text = format!("it gave up on this rank: {}", why.escape_debug());
                links.end(peer, Error::Failed(text), Certainty::Final, None);
            }
        }
        Ok(())
    }

    fn handle_answer(&mut self, header: &Header, body: &[u8]) -> Result<()> {
        let operation = self.links.operations.get_mut(header.value);
        let operation = operation.filter(|one| one.peer == header.from && one.message.is_none());
        let unasked = || invalid("an answer came that nothing asked for");
        let answer = &mut operation.ok_or_else(unasked)?.answer;
        *answer = match (header.kind, &*answer) {
            (Kind::Done, Some(Answer::Done)) => None,
            (Kind::Data, &Some(Answer::Data(into, left))) if body.len() <= left => {
                self.regions.store(into, body, None)?;
                (body.len() < left).then(|| Answer::Data(into.after(body.len()), left - body.len()))
            }
            _ => return Err(unasked()),
        };
        (self.answered).extend(answer.is_none().then_some(header.value));
        Ok(())
    }
}
