//! A link's outgoing messages, and the answers that it waits for.
//!
//! A long body is cut into pieces that UCX sends whole, so that the receiver copies each straight
//! to its place and nothing is reassembled. UCX gets one piece at a time, which keeps the order in
//! our hands. A peer answers gets and flushes in the order that they were sent.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr;
use std::task::{Poll, ready};

use ucx_sys::UCS_ERR_INVALID_ADDR;

use super::regions::Regions;
use super::wire::{EncodedHeader, Header, Kind};
use super::worker::{Endpoint, Request, Status};
use crate::{Event, Peer, Protection, Token};

/// Stands in for an empty body, which UCX would send by copying. See `ZCOPY_THRESH`.
static PADDING: [u8; 8] = [0; 8];

pub(super) struct Message {
    header: Header,
    /// What remains of the body. That of `Data` is at `header.target` in our own regions.
    body: *const u8,
    left: usize,
    begun: bool,
    /// Completes when the last piece has been sent.
    pub token: Option<Token>,
}

impl Message {
    pub fn empty(header: Header) -> Self {
        Self {
            header,
            body: ptr::null(),
            left: 0,
            begun: false,
            token: None,
        }
    }

    /// # Safety
    /// The body must stay as it is until the message is sent or its endpoint closed.
    pub unsafe fn new(header: Header, body: *const u8, len: usize) -> Self {
        Self {
            body,
            left: len,
            ..Self::empty(header)
        }
    }

    /// The answer to a `Get`.
    pub fn data(get: &Header) -> Self {
        let header = Header {
            target: get.target,
            ..Header::of(Kind::Data)
        };
        Self {
            left: get.value as usize,
            ..Self::empty(header)
        }
    }
}

/// An answer that the peer owes.
pub(super) enum Awaited {
    Data {
        token: Token,
        into: *mut u8,
        left: usize,
    },
    Flushed(Token),
}

pub(super) struct Outbox {
    queue: VecDeque<Message>,
    pub awaited: VecDeque<Awaited>,
    request: Option<Request>,
    /// The header of the piece that UCX has. It is boxed because UCX keeps its address.
    sent: Box<EncodedHeader>,
    /// The body of that piece, on an endpoint whose sends cannot be cancelled.
    copy: Vec<u8>,
    /// Whether that body lies in a region.
    lent: bool,
    from: Peer,
    instance: u32,
    sequence: u16,
    /// The longest body of one piece.
    pub piece: usize,
    /// Whether anything was written since the last flush.
    pub dirty: bool,
}

impl Outbox {
    pub fn new(from: Peer, instance: u32) -> Self {
        Self {
            queue: VecDeque::new(),
            awaited: VecDeque::new(),
            request: None,
            sent: Box::default(),
            copy: Vec::new(),
            lent: false,
            from,
            instance,
            sequence: 0,
            piece: 0,
            dirty: false,
        }
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn push(&mut self, message: Message) {
        self.dirty |= matches!(message.header.kind, Kind::Write | Kind::Signal);
        self.queue.push_back(message);
    }

    /// Puts the hello ahead of answers that were queued before the link had an endpoint.
    pub fn push_first(&mut self, hello: Message) {
        self.queue.push_front(hello);
    }

    /// Whether closing now could lose something that the caller handed over.
    pub fn has_data_at_stake(&self) -> bool {
        let data = |message: &Message| !matches!(message.header.kind, Kind::Hello | Kind::Bye);
        !self.is_flushed() || self.queue.iter().any(data)
    }

    /// Whether the newest message is a ring that has not left, and so can stand for another.
    pub fn ends_with_ring(&self) -> bool {
        let last = self.queue.back();
        last.is_some_and(|message| message.header.kind == Kind::Ring && !message.begun)
    }

    /// Whether UCX is still reading from `region` to answer a get.
    pub fn lends(&mut self, region: u64) -> bool {
        let lent = |message: &Message| {
            message.header.kind == Kind::Data && message.header.target.region == region
        };
        self.queue.front().is_some_and(lent) && !self.is_quiet()
    }

    /// Sends until the queue is empty or UCX is busy.
    pub fn advance(
        &mut self,
        endpoint: &Endpoint,
        regions: &Regions,
        events: &mut Vec<Event>,
    ) -> Poll<Status> {
        while let Some(message) = self.queue.front_mut() {
            ready!(Request::poll(&mut self.request))?;
            if message.begun && message.left == 0 {
                events.extend(message.token.map(|token| Event::Completed(token, Ok(()))));
                self.queue.pop_front();
                continue;
            }
            let mut header = message.header;
            let len = match header.kind {
                Kind::Hello | Kind::Greeting => message.left,
                _ => message.left.min(self.piece),
            };
            let mut body = match header.kind {
                _ if len == 0 => PADDING.as_ptr(),
                // The region is looked up for each piece, in case it has been released since.
                Kind::Data => regions
                    .resolve(header.target, len as u64, Protection::Read)
                    .ok_or(UCS_ERR_INVALID_ADDR)?,
                _ => message.body,
            };
            if header.kind == Kind::Signal && len < message.left {
                header.kind = Kind::Write;
            }
            (header.from, header.instance) = (self.from, self.instance);
            (header.sequence, header.len) = (self.sequence, len as u32);
            *self.sent = header.encode();
            let padded = if len == 0 { PADDING.len() } else { len };
            let own = len == 0 || matches!(header.kind, Kind::Hello | Kind::Greeting);
            self.lent = !own && endpoint.reports_faults;
            if !own && !self.lent {
                self.copy.clear();
                // SAFETY: the body has that length.
                (self.copy).extend_from_slice(unsafe { std::slice::from_raw_parts(body, padded) });
                body = self.copy.as_ptr();
            }
            // SAFETY: `sent` changes only once the request has ended. The body is static, or
            // vouched for by `Message::new`, or in a region whose release asks `lends` first.
            self.request = unsafe { endpoint.send(&*self.sent, body, padded) }?;
            self.sequence = self.sequence.wrapping_add(1);
            message.begun = true;
            message.left -= len;
            message.body = message.body.wrapping_add(len);
            message.header.target.offset += len as u64;
        }
        Poll::Ready(Ok(()))
    }

    /// Tells the peer that the link is over, if UCX has room, and forgets about the message.
    pub fn send_last(&mut self, endpoint: &Endpoint, kind: Kind) {
        if Request::poll(&mut self.request) == Poll::Ready(Ok(())) {
            let (from, instance, sequence) = (self.from, self.instance, self.sequence);
            *self.sent = Header {
                from,
                instance,
                sequence,
                ..Header::of(kind)
            }
            .encode();
            // SAFETY: the padding is static, and `sent` never changes again.
            let started = unsafe { endpoint.send(&*self.sent, PADDING.as_ptr(), PADDING.len()) };
            (self.request, self.lent) = (started.ok().flatten(), false);
        }
    }

    /// Whether UCX has let go of the caller's memory.
    pub fn is_quiet(&self) -> bool {
        !(self.lent && self.request.as_ref().is_some_and(Request::is_pending))
    }

    /// Drops everything, and passes on the tokens.
    pub fn abandon(&mut self, fail: &mut impl FnMut(Token)) {
        self.request = None;
        std::mem::take(&mut self.queue)
            .iter()
            .filter_map(|message| message.token)
            .for_each(&mut *fail);
        for Awaited::Data { token, .. } | Awaited::Flushed(token) in
            std::mem::take(&mut self.awaited)
        {
            fail(token);
        }
    }

    /// Queues a flush of the messages so far.
    pub fn push_flush(&mut self, token: Token) {
        self.push(Message::empty(Header::of(Kind::Flush)));
        self.awaited.push_back(Awaited::Flushed(token));
        self.dirty = false;
    }

    /// Whether every write sent as a message is known to be visible.
    pub fn is_flushed(&self) -> bool {
        !self.dirty
            && !self
                .awaited
                .iter()
                .any(|answer| matches!(answer, Awaited::Flushed(_)))
    }
}
