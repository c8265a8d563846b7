//! Finding a message that can be received in one step, because all of its bytes are here.
//!
//! One that is still at its sender is fetched first, and stays in its queue meanwhile. So a caller
//! that gives up between two looks has taken nothing, and has changed no order.

use taglane_request::Status;
use taglane_tag::{PackedTag, Pattern, Rank};
use taglane_transports::Peer;

use super::fetch::Fetch;
use super::parts::Parts;
use super::withdraw;
use crate::engine::matching::Body;
use crate::engine::requests::status_of;
use crate::error::Result;

/// While the oldest message is being fetched, so many of those that wait are searched for other
/// senders. More would let a rank get past a longer queue, and slow every look meanwhile.
const LOOKAHEAD: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    AtSender,
    Arriving,
    /// Its bytes are here, or its transfer has failed.
    Ended,
}

/// The oldest eligible message of one sender.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    tag: PackedTag,
    peer: Peer,
    len: usize,
    stage: Stage,
    /// Its number among all arrivals, which tells it from any other message.
    pub order: u64,
}

impl Candidate {
    #[inline]
    pub fn status(&self) -> Status {
        status_of(self.tag, self.len)
    }
}

#[inline]
fn oldest(parts: &mut Parts, pattern: Pattern) -> Option<Candidate> {
    let (tag, message) = parts.matcher.peek(pattern)?;
    let stage = match message.body {
        Body::Rts(..) => Stage::AtSender,
        Body::Requeued(id) | Body::Fetched(id) if parts.requests.is_active(id) => Stage::Arriving,
        _ => Stage::Ended,
    };
    Some(Candidate {
        tag,
        peer: message.peer,
        len: message.len,
        stage,
        order: message.order,
    })
}

/// The message that [`find`] would give or fetch next.
#[inline]
pub fn next(parts: &mut Parts, pattern: Pattern) -> Option<Candidate> {
    match oldest(parts, pattern)? {
        first if first.stage != Stage::Arriving => Some(first),
        _ if pattern.source().is_some() => None,
        first => from_another(parts, pattern, first.tag.source()),
    }
}

/// Looks past a `slow` sender, which may be computing while its message needs it.
#[cold]
fn from_another(parts: &mut Parts, pattern: Pattern, slow: Rank) -> Option<Candidate> {
    let mut senders = Vec::new();
    for (tag, _) in parts.matcher.messages().take(LOOKAHEAD) {
        if pattern.matches(tag) && tag.source() != slow && !senders.contains(&tag.source()) {
            senders.push(tag.source());
        }
    }
    let narrowed = |sender| Pattern::new(pattern.tag(), Some(sender), pattern.context());
    senders.into_iter().find_map(|sender| {
        let found = oldest(parts, narrowed(sender))?;
        let may_fetch = parts.matcher.budget().may_fetch_from(found.peer);
        (found.stage == Stage::Ended || found.stage == Stage::AtSender && may_fetch)
            .then_some(found)
    })
}

/// A message that a receive from its sender would end with at once, or one whose length is not
/// `wanted`. Others are fetched.
#[inline]
pub fn find(
    parts: &mut Parts,
    pattern: Pattern,
    wanted: impl Fn(usize) -> bool,
) -> Result<Option<Candidate>> {
    loop {
        match next(parts, pattern) {
            Some(found) if found.stage == Stage::AtSender && wanted(found.len) => {
                fetch(parts, found.tag)?
            }
            found => return Ok(found),
        }
    }
}

#[inline(never)]
fn fetch(parts: &mut Parts, tag: PackedTag) -> Result<()> {
    let taken = parts.matcher.take(Pattern::exact(tag));
    let (_, mut message) = taken.expect("the message was just found");
    let fetch = Fetch::prepare(&mut parts.requests, &mut message);
    withdraw::requeue(parts, tag, message);
    fetch.map(|fetch| fetch.start(parts))
}

/// Receives a message that [`find`] has just given in the vector that it was fetched into, if any.
#[inline]
pub fn take_fetched(parts: &mut Parts, found: Candidate) -> Option<Vec<u8>> {
    let pattern = Pattern::exact(found.tag);
    let Body::Fetched(id) = parts.matcher.peek(pattern)?.1.body else {
        return None;
    };
    // A trace shows a message where a request receives it.
    if !parts.requests.holds_copy(id) || parts.requests.trace().is_some() {
        return None;
    }
    let (_, message) = parts.matcher.take(pattern)?;
    parts.release_fetched(message.peer, message.len);
    Some(parts.requests.take_copy(id))
}
