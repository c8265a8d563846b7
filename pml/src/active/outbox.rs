//! Sending active messages, and keeping count of the requests that have had no answer.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use super::wire::{Header, Kind, Packet, Payload};
use crate::messages::select::ActiveTag;
use crate::{Communicator, Error, Mode, Result, RuntimeTag, Target, Window};

/// A rank leaves at most this many requests to one other unanswered. More would keep a fast network
/// full of short ones, and let each peer take more than a quarter of a MiB for medium ones.
pub(crate) const CREDITS: u32 = 64;

/// The tags of long payloads count down from here, well clear of those that a window uses itself.
const FIRST_NOTIFICATION_TAG: i32 = -(1 << 20);

/// What requests and handlers both send through. Handlers may run during any of its sends, so it
/// stays borrowed through none.
pub(super) struct Outbox {
    /// Its own, so that active messages meet no others.
    pub communicator: Communicator,
    pub window: Option<Rc<Window<u8>>>,
    /// By rank, where it is not zero.
    unanswered: RefCell<BTreeMap<u32, u32>>,
    /// The first failure that no call has reported yet.
    failure: RefCell<Option<Error>>,
    /// Room for a message, kept so that a warm send allocates nothing.
    spare: Cell<Vec<u8>>,
}

impl Outbox {
    pub fn new(communicator: Communicator, window: Option<Rc<Window<u8>>>) -> Self {
        Self {
            communicator,
            window,
            unanswered: RefCell::default(),
            failure: RefCell::default(),
            spare: Cell::default(),
        }
    }

    /// The tag that notifies long payloads of one kind, in the window's communicator.
    ///
    /// No wildcard takes it, and it differs between sets of handlers that share a window. Requests
    /// and replies differ too, since a reply may leave between a request's put and its message.
    pub fn notification_tag(&self, kind: Kind) -> RuntimeTag {
        let context = i32::from(self.communicator.context().get());
        RuntimeTag(FIRST_NOTIFICATION_TAG - (2 * context + i32::from(kind == Kind::Reply)))
    }

    /// What a long message calls this rank's window.
    pub fn window_name(&self) -> Option<u16> {
        Some(self.window.as_ref()?.communicator().context().get())
    }

    pub fn window(&self) -> Result<&Window<u8>> {
        let lacking = || Error::Invalid("these active messages were opened with no window".into());
        self.window.as_deref().ok_or_else(lacking)
    }

    /// Checks a request or a reply to a member. It makes no use of the engine.
    pub fn prepare<'a>(
        &self,
        to: u32,
        mut header: Header,
        arguments: &'a [u64],
        payload: Payload<'a>,
    ) -> Result<Packet<'a>> {
        if let Payload::Long(bytes, offset) = payload {
            let (len, size) = (bytes.len(), self.window()?.len_of(to)?);
            if offset > size || len > size - offset {
                return Err(Error::Invalid(format!(
                    "{len} bytes at byte {offset} are outside the {size} bytes of rank {to}"
                )));
            }
            header.window = self.window_name();
        }
        Packet::new(header, arguments, payload)
    }

    /// Where a long payload goes.
    pub fn target(&self, to: u32, kind: Kind, offset: usize) -> Target {
        Target::new(to, offset).notify_runtime(self.notification_tag(kind))
    }

    pub fn send(&self, to: u32, packet: Packet<'_>) -> Result<()> {
        let mut bytes = self.spare.take();
        packet.encode(&mut bytes);
        let sent = self.send_encoded(to, &bytes);
        self.spare.set(bytes);
        sent
    }

    /// It never waits. The credits bound the copies that this may leave.
    pub fn send_encoded(&self, to: u32, bytes: &[u8]) -> Result<()> {
        (self.communicator).send_in(Mode::Buffered, bytes, to, ActiveTag)
    }

    /// Gives up on a rank whose next messages would be out of step without one that could not be
    /// sent, or which would wait for that for ever.
    #[cold]
    pub fn give_up(&self, rank: u32, why: &Error) {
        let peer = self.communicator.job_rank(rank);
        (self.communicator.local()).with_rma(|rma| rma.give_up(peer, why));
    }

    pub fn unanswered(&self, rank: u32) -> u32 {
        self.unanswered.borrow().get(&rank).copied().unwrap_or(0)
    }

    /// The lowest rank that owes an answer.
    pub fn first_awaited(&self) -> Option<u32> {
        self.unanswered.borrow().keys().next().copied()
    }

    pub fn count_request(&self, rank: u32) {
        *self.unanswered.borrow_mut().entry(rank).or_default() += 1;
    }

    /// Answers to requests that have been given up are ignored.
    pub fn count_answers(&self, rank: u32, answers: u32) {
        let mut unanswered = self.unanswered.borrow_mut();
        match unanswered.get_mut(&rank) {
            Some(count) if *count > answers => *count -= answers,
            Some(_) => _ = unanswered.remove(&rank),
            None => {}
        }
    }

    /// Keeps an error that has no caller to go to, unless one is kept already.
    #[cold]
    pub fn note_failure(&self, error: Error) {
        self.failure.borrow_mut().get_or_insert(error);
    }

    /// Gives the error that was kept, once.
    pub fn take_failure(&self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}
