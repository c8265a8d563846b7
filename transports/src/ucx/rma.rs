//! A link's true puts and gets.
//!
//! UCP orders nothing between puts, and its fence blocks on the whole worker. So a signal is
//! three steps, each started when the one before has ended: put the bytes, flush the endpoint,
//! put the word.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr;
use std::rc::Rc;
use std::task::{Poll, ready};

use super::outbox::{Message, Outbox};
use super::regions::{Buffer, RemoteKey};
use super::wire::Header;
use super::worker::{Endpoint, Request, Status};
use crate::{Event, Token};

/// How a signal's word gets there.
pub(super) enum Word {
    Put {
        key: Rc<RemoteKey>,
        address: u64,
        value: u64,
    },
    Message(Header),
}

/// What an operation does when its request ends.
pub(super) enum Next {
    Complete,
    /// Flush, and then write the word.
    Order(Word),
    Publish(Word),
    /// Flush, once all earlier operations have ended, and then flush the messages.
    Flush,
    FlushMessages,
}

struct Operation {
    token: Option<Token>,
    request: Option<Request>,
    next: Next,
    /// Keeps the key of the request, even if its region is forgotten.
    key: Option<Rc<RemoteKey>>,
    /// The source of the word's put, boxed because UCX keeps its address.
    word: Box<u64>,
}

#[derive(Default)]
pub(super) struct Operations {
    queue: VecDeque<Operation>,
    #[expect(
        clippy::vec_box,
        reason = "the boxes are reused for their stable addresses"
    )]
    spare_words: Vec<Box<u64>>,
    /// Whether anything was put since the last flush.
    pub dirty: bool,
}

impl Operations {
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn push(
        &mut self,
        token: Option<Token>,
        request: Option<Request>,
        key: Option<Rc<RemoteKey>>,
        next: Next,
    ) {
        let word = self.spare_words.pop().unwrap_or_default();
        self.queue.push_back(Operation {
            token,
            request,
            next,
            key,
            word,
        });
    }

    /// Moves every operation on as far as it can go.
    pub fn advance(
        &mut self,
        endpoint: &Endpoint,
        outbox: &mut Outbox,
        events: &mut Vec<Event>,
    ) -> Status {
        let mut index = 0;
        while let Some(operation) = self.queue.get_mut(index) {
            if operation
                .advance(endpoint, outbox, index == 0)?
                .is_pending()
            {
                index += 1;
            } else if let Some(ended) = self.queue.remove(index) {
                events.extend(ended.token.map(|token| Event::Completed(token, Ok(()))));
                self.spare_words.push(ended.word);
            }
        }
        Ok(())
    }

    /// Whether UCX has let go of the caller's memory. Some releases never cancel a flush, but that
    /// holds none.
    pub fn is_quiet(&self) -> bool {
        let is_flush = |next: &Next| matches!(next, Next::Publish(_) | Next::FlushMessages);
        let transfers = self.queue.iter().filter(|one| !is_flush(&one.next));
        !(transfers.flat_map(|one| &one.request)).any(Request::is_pending)
    }

    /// Drops everything, and passes on the tokens.
    pub fn abandon(&mut self, fail: &mut impl FnMut(Token)) {
        for operation in std::mem::take(&mut self.queue) {
            if operation.request.as_ref().is_some_and(Request::is_pending) {
                // UCX never cancelled it, so what it points to has to stay.
                std::mem::forget((operation.key, operation.word));
            }
            operation.token.into_iter().for_each(&mut *fail);
        }
    }
}

impl Operation {
    fn advance(&mut self, endpoint: &Endpoint, outbox: &mut Outbox, oldest: bool) -> Poll<Status> {
        loop {
            ready!(Request::poll(&mut self.request))?;
            if matches!(self.next, Next::Flush) && !oldest {
                return Poll::Pending;
            }
            match std::mem::replace(&mut self.next, Next::Complete) {
                Next::Complete => return Poll::Ready(Ok(())),
                Next::Order(word) => {
                    self.request = endpoint.flush()?;
                    self.next = Next::Publish(word);
                }
                Next::Publish(Word::Put {
                    key,
                    address,
                    value,
                }) => {
                    *self.word = value;
                    let data = (&raw mut *self.word).cast();
                    let from = Buffer {
                        data,
                        len: 8,
                        handle: ptr::null_mut(),
                    };
                    // SAFETY: the operation keeps the word and the key until the request ends.
                    self.request = unsafe { self.key.insert(key).put(endpoint, from, address) }?;
                }
                Next::Publish(Word::Message(header)) => {
                    let mut message = Message::empty(header);
                    message.token = self.token.take();
                    outbox.push(message);
                }
                Next::Flush => {
                    self.request = endpoint.flush()?;
                    self.next = Next::FlushMessages;
                }
                Next::FlushMessages => {
                    if let Some(token) = self.token.take_if(|_| !outbox.is_flushed()) {
                        outbox.push_flush(token);
                    }
                }
            }
        }
    }
}
