//! Receiving active messages, running their handlers in order, and answering them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::message::{ActiveMessage, Reply};
use super::outbox::{CREDITS, Outbox};
use super::wire::{Header, Kind, MAX_MEDIUM, MAX_WORDS, Packet};
use crate::messages::select::ActiveTag;
use crate::{Any, Error, Handle, Persistent, Result, Status};

pub(super) type Handler<S> = Box<dyn FnMut(&mut S, &mut ActiveMessage<'_>) + Send>;

/// The user's state and handlers, and the answers that running them leaves to send.
pub(super) struct Handlers<S> {
    pub state: S,
    /// By number.
    table: Vec<Option<Handler<S>>>,
    reply: Reply,
    /// A rank, and how many of its requests in a row have had no reply. One message answers them.
    owed: (u32, u16),
}

/// One rank's messages that wait, oldest first, for the long payload of the oldest to land.
#[derive(Default)]
struct Held {
    messages: VecDeque<Vec<u64>>,
    notification: Option<Persistent<()>>,
    /// For requests and for replies, how many notifications are still to be taken. All but the last
    /// belong to messages that were refused, for want of a request to wait with.
    untaken: [u32; 2],
}

pub(super) struct Dispatcher<S> {
    pub handlers: Handlers<S>,
    /// One receive from any rank. The matcher's unexpected queue keeps the rest of a burst.
    inbox: Persistent<Vec<u64>>,
    /// The inbox has been started, and its outcome has not been taken.
    is_listening: bool,
    /// By source. A slow put holds up only the messages of its own rank.
    held: BTreeMap<u32, Held>,
    /// What the completions of its requests queue, so that the worker serves it.
    cookie: u64,
}

fn start_with_cookie<B>(request: &mut Persistent<B>, cookie: u64) -> Result<()> {
    if let Some(id) = request.id {
        request.communicator.local().engine().set_cookie(id, cookie);
    }
    request.start()
}

/// How a request has ended, if it has. It makes no progress.
fn outcome(request: &Handle) -> Option<Result<Status>> {
    request.check(&request.communicator.local().engine())
}

#[cold]
fn violation(outbox: &Outbox, source: u32, what: &str) -> Error {
    let (rank, what) = (outbox.communicator.job_rank(source), what.into());
    Error::Mismatch { rank, what }
}

impl<S> Dispatcher<S> {
    pub fn new(outbox: &Outbox, handlers: Handlers<S>, cookie: u64) -> Result<Self> {
        Ok(Self {
            handlers,
            inbox: (outbox.communicator).recv_init(vec![0; MAX_WORDS], Any, ActiveTag)?,
            is_listening: false,
            held: BTreeMap::new(),
            cookie,
        })
    }

    /// Starts the inbox, unless it is started. A failure waits for the user's next call.
    pub fn listen(&mut self, outbox: &Outbox) {
        if !self.is_listening {
            match start_with_cookie(&mut self.inbox, self.cookie) {
                Ok(()) => self.is_listening = true,
                Err(error) => outbox.note_failure(error),
            }
        }
    }

    /// Handles all that has arrived, and says whether there was any.
    pub fn run(&mut self, outbox: &Outbox) -> bool {
        // What a handler uses may be gone by the time that its worker closes.
        if outbox.communicator.local().engine().is_closing() {
            outbox.note_failure(Error::Closed);
            return std::mem::take(&mut self.is_listening);
        }
        let mut moved = false;
        while self.is_listening
            && let Some(received) = outcome(&self.inbox)
        {
            (self.is_listening, moved) = (false, true);
            // A receive that lacks resources would fail again at once, and so for ever.
            let goes_on = !matches!(received, Err(Error::Exhausted(_) | Error::Closed));
            if let Err(error) = received.and_then(|status| self.accept(outbox, status)) {
                outbox.note_failure(error);
            }
            if goes_on {
                self.listen(outbox);
            }
        }
        self.held.retain(|&source, held| {
            while held.advance(outbox, source, &mut self.handlers, self.cookie) {
                moved = true;
            }
            !held.messages.is_empty() || held.untaken != [0; 2]
        });
        self.handlers.acknowledge(outbox);
        moved
    }

    /// Handles the message in the inbox, or holds a copy of it.
    fn accept(&mut self, outbox: &Outbox, status: Status) -> Result<()> {
        let (source, words) = (status.source(), &self.inbox.buffer()?[..status.len() / 8]);
        let Some(packet) = Packet::decode(words) else {
            return Err(violation(outbox, source, "its active message is malformed"));
        };
        if packet.header.window.is_none() && !self.held.contains_key(&source) {
            self.handlers.handle(outbox, source, packet, Ok(None));
            return Ok(());
        }
        let messages = &mut self.held.entry(source).or_default().messages;
        // Its own requests, and its answers to this rank's.
        if messages.len() == 2 * CREDITS as usize {
            let what = "it has sent more active messages than it has credits for";
            return Err(violation(outbox, source, what));
        }
        messages.push_back(words.to_vec());
        Ok(())
    }
}

impl Held {
    /// Handles the oldest message, if its payload has landed or never will. Says whether it did.
    fn advance<S>(
        &mut self,
        outbox: &Outbox,
        source: u32,
        handlers: &mut Handlers<S>,
        cookie: u64,
    ) -> bool {
        let oldest = self.messages.front();
        let Some(packet) = oldest.and_then(|words| Packet::decode(words)) else {
            return false;
        };
        let landed = match packet.header.window {
            None => Ok(None),
            name if name != outbox.window_name() => {
                Err("a long payload is for a window that its handlers were not given".into())
            }
            Some(_) => {
                let untaken = &mut self.untaken[usize::from(packet.header.kind == Kind::Reply)];
                let notification = (&mut self.notification, untaken);
                match await_payload(notification, outbox, (source, packet), cookie) {
                    Ok(None) => return false,
                    landed => landed.map_err(|error| format!("a long payload is lost: {error}")),
                }
            }
        };
        self.notification = None;
        handlers.handle(outbox, source, packet, landed);
        self.messages.pop_front();
        true
    }
}

/// Where a message's long payload is, once its notification has come.
fn await_payload(
    (notification, untaken): (&mut Option<Persistent<()>>, &mut u32),
    outbox: &Outbox,
    (source, packet): (u32, Packet<'_>),
    cookie: u64,
) -> Result<Option<Range<usize>>> {
    let window = outbox.window()?;
    let request = match notification {
        Some(request) => request,
        None => {
            let tag = outbox.notification_tag(packet.header.kind);
            *untaken += 1;
            let mut request = window.notification(source, tag, *untaken)?;
            start_with_cookie(&mut request, cookie)?;
            notification.insert(request)
        }
    };
    let Some(status) = outcome(request).transpose()? else {
        return Ok(None);
    };
    *untaken = 0;
    match status.offset()..status.offset().saturating_add(status.len()) {
        range if range.end <= window.len() => Ok(Some(range)),
        _ => Err(violation(outbox, source, "it put outside the window")),
    }
}

impl<S> Handlers<S> {
    pub fn new(state: S, table: Vec<Option<Handler<S>>>) -> Self {
        Self {
            state,
            table,
            reply: Reply::default(),
            owed: (0, 0),
        }
    }

    /// Does what a message asks. `landed` is where its long payload is, or why it has none.
    fn handle(
        &mut self,
        outbox: &Outbox,
        source: u32,
        packet: Packet<'_>,
        landed: Result<Option<Range<usize>>, String>,
    ) {
        let Header { kind, answers, .. } = packet.header;
        let handled = match kind {
            Kind::Acknowledgement => Ok(()),
            Kind::Refusal => {
                let what = String::from_utf8_lossy(packet.bytes);
                outbox.note_failure(violation(outbox, source, &what));
                Ok(())
            }
            Kind::Request | Kind::Reply => {
                landed.and_then(|landed| self.call(outbox, source, packet, landed))
            }
        };
        if let Err(why) = &handled {
            let rank = outbox.communicator.job_rank(source);
            let why = format!("an active message from rank {rank} failed: {why}");
            outbox.note_failure(Error::Invalid(why));
        }
        match kind {
            Kind::Request => self.answer(outbox, source, handled),
            _ => outbox.count_answers(source, answers.into()),
        }
    }

    /// Runs a handler. A panic must not unwind through whichever call happens to make progress.
    fn call(
        &mut self,
        outbox: &Outbox,
        source: u32,
        packet: Packet<'_>,
        landed: Option<Range<usize>>,
    ) -> Result<(), String> {
        let number = packet.header.handler;
        let Some(Some(handler)) = self.table.get_mut(usize::from(number)) else {
            return Err(format!("there is no handler {number}"));
        };
        let mut message = ActiveMessage {
            source,
            packet,
            landed,
            outbox,
            reply: &mut self.reply,
        };
        let call = AssertUnwindSafe(|| handler(&mut self.state, &mut message));
        let outcome = (outbox.communicator.local()).without_calls(|| catch_unwind(call));
        outbox.communicator.local().run_deferred();
        outcome.map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            let text = text.unwrap_or("no cause was given");
            format!("handler {number} panicked: {text}")
        })
    }

    /// Sends a request's reply or refusal, or notes that it is owed an acknowledgement.
    fn answer(&mut self, outbox: &Outbox, to: u32, mut handled: Result<(), String>) {
        if let Some((bytes, offset)) = self.reply.long.take().filter(|_| handled.is_ok()) {
            let target = outbox.target(to, Kind::Reply, offset);
            let put = (outbox.window()).and_then(|window| Ok(window.iput(bytes, target)?));
            handled = (put.map(crate::Request::detach))
                .map_err(|error| format!("a long reply is lost: {error}"));
        }
        let sent = match handled {
            Ok(()) if self.reply.encoded.is_empty() => {
                if self.owed.0 != to || u32::from(self.owed.1) == CREDITS {
                    self.acknowledge(outbox);
                }
                self.owed = (to, self.owed.1 + 1);
                Ok(())
            }
            Ok(()) => outbox.send_encoded(to, &self.reply.encoded),
            Err(why) => {
                let why = format!("an active message failed there: {why}");
                let packet = Packet {
                    header: Header::new(Kind::Refusal, 0),
                    arguments: &[],
                    bytes: &why.as_bytes()[..why.len().min(MAX_MEDIUM)],
                };
                outbox.send(to, packet)
            }
        };
        self.reply.encoded.clear();
        if let Err(error) = sent {
            outbox.give_up(to, &error);
            outbox.note_failure(error);
        }
    }

    fn acknowledge(&mut self, outbox: &Outbox) {
        let (to, answers @ 1..) = std::mem::take(&mut self.owed) else {
            return;
        };
        let header = Header {
            answers,
            ..Header::new(Kind::Acknowledgement, 0)
        };
        let packet = Packet {
            header,
            arguments: &[],
            bytes: &[],
        };
        match outbox.send(to, packet) {
            // A rank that is gone needs no credit.
            Ok(()) | Err(Error::PeerGone { .. }) => {}
            Err(error) => {
                outbox.give_up(to, &error);
                outbox.note_failure(error);
            }
        }
    }
}
