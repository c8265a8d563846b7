//! Saying what a rank waits for, in the user's terms.

use std::fmt::{self, Write};

use taglane_request::{Flags, Id};
use taglane_tag::{Context, PackedTag, Pattern, Tag};
use taglane_transports::Peer;

use super::counters::Counters;
use crate::direction::Direction;
use crate::engine::coll::{ACTIVE_TAG, Call, is_library_tag};
use crate::engine::matching::Body;
use crate::engine::progress::Core;
use crate::engine::requests::{ANY_PEER, Role, State};
use crate::engine::rma::{COMPLETE_TAG, LockMode, Name, POST_TAG, Purpose};

/// A list shows this many different entries, so that a report fits a screen.
pub(super) const SHOWN: usize = 8;

/// A wait that is no request. A report's line for it must change when the wait has moved on.
#[derive(Clone, Copy, Debug)]
pub enum Awaited {
    /// A peer's part in a collective call.
    Member(Context, Call, Peer),
    /// The remote end of an RMA channel.
    RemoteEnd(Id),
    /// The lock at the far end of a window's channel.
    Lock(Id, LockMode),
    /// A peer's promise to leave a detached region alone.
    Detachment(Id),
    /// A message of a lane, or room for it: its channel, the message's number, the lane's depth.
    Slot(Id, u64, usize),
    /// A halo plan's neighbour in an exchange, or with `None` in its building.
    Neighbour(Id, Option<u64>),
    /// A peer's answers to so many active messages.
    Answers(Peer, u32),
    /// Any active message, after so many batches of them.
    Handler(u64),
}

/// A tag or any, a job rank or any, and a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Label {
    tag: Option<Tag>,
    peer: Peer,
    context: Context,
    /// The number of the collective call that a message belongs to, if that is known.
    call: Option<u64>,
}

impl Label {
    fn of_pattern(pattern: Pattern, peer: Peer) -> Self {
        let (tag, context) = (pattern.tag(), pattern.context());
        Self {
            tag,
            peer,
            context,
            call: None,
        }
    }

    fn of_message(tag: PackedTag, peer: Peer) -> Self {
        Self::of_pattern(Pattern::exact(tag), peer)
    }

    /// Whether a message differs from what this waits for in just one of the three.
    fn narrowly_misses(self, message: Self) -> bool {
        let user_tag = message.tag.is_some_and(|tag| tag.get() >= 0);
        let fits = [
            self.tag.map_or(user_tag, |_| self.tag == message.tag),
            self.peer == ANY_PEER || self.peer == message.peer,
            self.context == message.context,
        ];
        fits.iter().filter(|&&fits| fits).count() == 2
    }

    fn is_collective(self) -> bool {
        (self.tag).is_some_and(|tag| is_library_tag(tag.get()))
    }
}

/// The first few different entries of a list of any length, each with its count and bytes.
struct Summary<K> {
    shown: Vec<(K, usize, usize)>,
    total: usize,
}

impl<K: PartialEq> FromIterator<(K, usize)> for Summary<K> {
    fn from_iter<I: IntoIterator<Item = (K, usize)>>(entries: I) -> Self {
        let (mut shown, mut total) = (Vec::<(K, usize, usize)>::new(), 0);
        for (key, len) in entries {
            total += 1;
            if let Some((_, count, bytes)) = shown.iter_mut().find(|entry| entry.0 == key) {
                (*count, *bytes) = (*count + 1, bytes.saturating_add(len));
            } else if shown.len() < SHOWN {
                shown.push((key, 1, len));
            }
        }
        Self { shown, total }
    }
}

impl<K> Summary<K> {
    fn write(&self, text: &mut String, title: &str, name: impl Fn(&K) -> String) -> fmt::Result {
        writeln!(text, "  {title}: {}", self.total)?;
        let mut rest = self.total;
        for (key, count, bytes) in &self.shown {
            rest -= count;
            match count {
                1 => writeln!(text, "    {}, {bytes} bytes", name(key))?,
                _ => writeln!(text, "    {count} times {}, {bytes} bytes", name(key))?,
            }
        }
        match rest {
            0 => Ok(()),
            _ => writeln!(text, "    and {rest} more"),
        }
    }
}

/// Puts the state of the parts into words.
pub struct Reporter<'a>(pub &'a Core);

impl Reporter<'_> {
    pub fn counters(&self) -> Counters {
        let (peers, matcher) = (&self.0.parts.peers, &self.0.parts.matcher);
        Counters {
            transports: peers.traffic(),
            connections: peers.connected().len(),
            polled_rings: peers.polled().len(),
            posted: matcher.posted().len(),
            posted_peak: matcher.peaks().0,
            unexpected: matcher.waiting(),
            unexpected_peak: matcher.peaks().1,
            unexpected_bytes: matcher.budget().usage().0,
            unexpected_bytes_peak: matcher.budget().usage().1,
        }
    }

    /// The words that follow "waiting for".
    #[cold]
    pub fn awaited(&self, awaited: Awaited) -> String {
        let (peer, name) = match awaited {
            Awaited::Member(context, call, peer) => {
                let (call, group) = (Call::name(call as u64), self.context_name(context));
                return format!("rank {peer} in {call} of {group}");
            }
            Awaited::Answers(peer, count) => {
                return format!("rank {peer} to handle active messages, {count} of them");
            }
            Awaited::Handler(batches) => {
                return format!("an active message to end a wait, after {batches} batches of them");
            }
            Awaited::RemoteEnd(id)
            | Awaited::Lock(id, _)
            | Awaited::Detachment(id)
            | Awaited::Slot(id, ..)
            | Awaited::Neighbour(id, _) => self.0.rma.identify(id),
        };
        let object = self.object(name);
        match (awaited, name.purpose()) {
            (Awaited::Lock(_, LockMode::Shared), _) => {
                format!("a shared lock on rank {peer} of {object}")
            }
            (Awaited::Lock(..), _) => format!("an exclusive lock on rank {peer} of {object}"),
            (Awaited::Detachment(_), _) => {
                format!("rank {peer} to give up a region that is being detached from {object}")
            }
            (_, Purpose::Attached) => format!("rank {peer} to show an attached region of {object}"),
            (Awaited::Slot(_, count, _), Purpose::Sending(0)) => {
                format!("message {count} of a lane from rank {peer}")
            }
            (Awaited::Slot(_, count, depth), purpose) => {
                match (count.saturating_sub(depth as u64), purpose) {
                    (oldest, Purpose::Receiving(0)) => format!(
                        "rank {peer} to release message {oldest} of {object}, which is full"
                    ),
                    (oldest, _) => format!("rank {peer} to take face {oldest} of {object}"),
                }
            }
            (Awaited::Neighbour(_, Some(number)), _) => {
                format!("rank {peer} to take part in exchange {number} of {object}")
            }
            (Awaited::Neighbour(_, None), _) => format!("rank {peer} to finish building {object}"),
            _ => {
                let others = self.0.rma.unexpected_offers(peer).take(3);
                let others =
                    others.map(|name| format!("; rank {peer} has opened {}", self.opening(name)));
                let others = String::from_iter(others);
                format!("rank {peer} to open {}{others}", self.opening(name))
            }
        }
    }

    /// The lane, halo plan or window that a name belongs to.
    fn object(&self, name: Name) -> String {
        let (tag, place) = (name.tag(), self.place(name.context()));
        match name.purpose() {
            Purpose::Sending(0) | Purpose::Receiving(0) => format!("a lane with tag {tag}{place}"),
            Purpose::Window | Purpose::Lookup | Purpose::Attached => {
                self.context_name(name.context())
            }
            _ => format!("the halo plan with tag {tag}{place}"),
        }
    }

    /// What a peer has done, or has to do, to make an offer of this name.
    fn opening(&self, name: Name) -> String {
        let object = self.object(name);
        match name.purpose() {
            Purpose::Sending(0) => format!("the sending end of {object}"),
            Purpose::Receiving(0) => format!("the receiving end of {object}"),
            Purpose::Neighbour(direction) => match Direction(direction).name() {
                side if side.is_empty() => format!("{object}, on a mesh"),
                side => format!("{object}, with this rank to its {side}"),
            },
            _ => object,
        }
    }

    /// The user's name for a context.
    fn context_name(&self, context: Context) -> String {
        match (self.0.collectives.window(context), context.get()) {
            (Some(number), _) => format!("window {number}"),
            (None, 0) => "the world communicator".into(),
            (None, number) => format!("communicator {number}"),
        }
    }

    /// Says which context something is in. The world goes without saying.
    fn place(&self, context: Context) -> String {
        match context.get() {
            0 => String::new(),
            _ => format!(" in {}", self.context_name(context)),
        }
    }

    /// What kind of message a label stands for.
    fn subject(&self, label: Label) -> String {
        let tag = (label.tag).map_or("any tag".into(), |tag| format!("tag {}", tag.get()));
        match self.0.collectives.window(label.context) {
            _ if label.tag.map(Tag::get) == Some(ACTIVE_TAG) => "an active message".into(),
            _ if label.is_collective() => {
                format!("a step of {}", Call::name(label.call.unwrap_or(u64::MAX)))
            }
            Some(_) if label.tag.map(Tag::get) == Some(POST_TAG) => "a post".into(),
            Some(_) if label.tag.map(Tag::get) == Some(COMPLETE_TAG) => {
                "the end of an access epoch".into()
            }
            Some(_) => format!("a notification with {tag}"),
            None => tag,
        }
    }

    fn describe(&self, label: &Label) -> String {
        let (subject, place) = (self.subject(*label), self.place(label.context));
        match label.peer {
            ANY_PEER => format!("{subject} from any rank{place}"),
            peer => format!("{subject} from rank {peer}{place}"),
        }
    }

    /// At shutdown, names the messages that were never received.
    pub fn print_unreceived(&self) {
        let messages = self.waiting_messages();
        let left: Summary<Label> = messages
            .filter(|(label, _)| !label.is_collective())
            .collect();
        if left.total > 0 {
            let mut text = format!("taglane: rank {} is closing\n", self.0.parts.peers.rank());
            let _ = left.write(&mut text, "messages never received", |l| self.describe(l));
            crate::error::print(&text);
        }
    }

    /// Writes the whole report, given the probes and the other waits that have been noted.
    pub fn write_report<'a>(
        &self,
        text: &mut String,
        probes: impl Iterator<Item = (Pattern, Peer)>,
        notes: impl Iterator<Item = &'a str>,
    ) -> fmt::Result {
        let (peers, faults) = (&self.0.parts.peers, self.0.parts.peers.faults());
        writeln!(text, "rank {} of {}", peers.rank(), peers.size())?;
        for (peer, guest) in peers.guests().filter(|guest| peers.find(guest.0).is_some()) {
            let (rank, job) = (guest.rank, guest.job);
            writeln!(text, "  rank {peer} stands for rank {rank} of job {job}")?;
        }
        let posted: Summary<Label> = (self.0.parts.matcher.posted().iter())
            .map(|(pattern, &id)| (pattern, &self.0.parts.requests[id]))
            .map(|(pattern, r)| (Label::of_pattern(pattern, r.peer()), r.buffer().len()))
            // A collective call describes its own wait.
            .filter(|(label, _)| !label.is_collective())
            .collect();
        for &(label, ..) in &posted.shown {
            self.write_wait(text, "waiting", label)?;
        }
        for (pattern, peer) in probes {
            self.write_wait(text, "probing", Label::of_pattern(pattern, peer))?;
        }
        for note in notes {
            writeln!(text, "  waiting for {note}")?;
        }
        for (context, signature, peer) in self.0.collectives.waits().take(SHOWN) {
            let (call, arguments) = (signature.name(), signature.arguments());
            let group = self.context_name(context);
            writeln!(
                text,
                "  waiting for rank {peer} in {call} of {group}{arguments}"
            )?;
        }
        self.write_accesses(text)?;
        posted.write(text, "posted receives", |label| self.describe(label))?;
        let unexpected: Summary<Label> = self.waiting_messages().collect();
        unexpected.write(text, "unexpected messages", |label| self.describe(label))?;
        self.write_transfers(text)?;
        let gone = faults.ranks();
        let causes = gone.iter().filter_map(|&rank| faults.gone(rank));
        for why in causes.take(SHOWN) {
            writeln!(text, "  {why}")?;
        }
        if gone.len() > SHOWN {
            writeln!(text, "  and {} more ranks are gone", gone.len() - SHOWN)?;
        }
        Ok(())
    }

    fn waiting_messages(&self) -> impl Iterator<Item = (Label, usize)> {
        self.0.parts.matcher.messages().map(|(tag, message)| {
            let mut label = Label::of_message(tag, message.peer);
            if let (true, Body::Eager(payload)) = (label.is_collective(), &message.body) {
                label.call = payload.bytes().take_word();
            }
            (label, message.len)
        })
    }

    /// Writes a line for the oldest unfinished access to each of the first few peers.
    fn write_accesses(&self, text: &mut String) -> fmt::Result {
        let oldest = |&peer: &Peer| self.0.rma.oldest_access(peer);
        let peers = self.0.parts.peers.backlogged().iter();
        for (access, channel, count, is_atomic) in peers.filter_map(oldest).take(SHOWN) {
            let (peer, name) = self.0.rma.identify(channel);
            let what = match (access.is_get, access.buffer.len()) {
                (_, len) if is_atomic => format!("an atomic on {len} bytes"),
                (true, len) => format!("a get of {len} bytes"),
                (false, 0) => "a flush or signal".into(),
                (false, len) => format!("a put of {len} bytes"),
            };
            let object = self.object(name);
            write!(
                text,
                "  waiting for rank {peer} to take {what} for {object}"
            )?;
            match count - 1 {
                0 => writeln!(text)?,
                more => writeln!(text, ", and {more} more")?,
            }
        }
        Ok(())
    }

    fn write_wait(&self, text: &mut String, verb: &str, wait: Label) -> fmt::Result {
        write!(text, "  {verb} for {}", self.describe(&wait))?;
        let misses: Summary<Label> = (self.waiting_messages())
            .filter(|&(message, _)| wait.narrowly_misses(message))
            .collect();
        for (miss, ..) in misses.shown.iter().take(3) {
            let place = match miss.context.get() {
                0 if miss.context != wait.context => " in the world communicator".into(),
                _ => self.place(miss.context),
            };
            let (peer, subject) = (miss.peer, self.subject(*miss));
            write!(text, "; rank {peer} sent {subject}{place}")?;
        }
        writeln!(text)
    }

    fn write_transfers(&self, text: &mut String) -> fmt::Result {
        let active = (self.0.parts.requests.iter()).filter(|request| request.is(Flags::ACTIVE));
        let sends: Summary<(Label, &str)> = active
            .filter_map(|request| {
                let Role::Send(envelope, _) = request.role() else {
                    return None;
                };
                let state = match request.state() {
                    State::Queued(_) => "waiting for room at the receiver",
                    State::Handshake(id) if self.0.parts.handshakes.is_unmatched(id) => {
                        "not matched yet"
                    }
                    _ => "under way",
                };
                let label = Label::of_message(envelope.tag, request.peer());
                Some(((label, state), request.buffer().len()))
            })
            .collect();
        sends.write(text, "unfinished sends", |(to, state)| {
            let (subject, place) = (self.subject(*to), self.place(to.context));
            format!("{subject} to rank {}{place}, {state}", to.peer)
        })?;
        let receives: Summary<(i32, Peer)> = (self.0.parts.handshakes.iter())
            .map(|(request, peer)| (&self.0.parts.requests[request], peer))
            .filter(|(request, _)| !request.is_send())
            .map(|(request, peer)| ((request.status().tag(), peer), request.status().len()))
            .collect();
        match receives.total {
            0 => Ok(()),
            _ => receives.write(text, "matched receives that lack data", |(tag, peer)| {
                format!("tag {tag} from rank {peer}")
            }),
        }
    }
}
