//! Saying what a rank waits for, on demand or when it has stalled.

use std::fmt::{self, Write};
use std::time::Duration;

use taglane_request::Flags;
use taglane_tag::{Context, PackedTag, Pattern, Tag};
use taglane_transports::Peer;

use super::rendezvous::Stage;
use super::request::{ANY_PEER, Place, Role};
use super::{Call, Engine};

/// A list shows this many different entries, so that a report fits a screen.
pub(super) const SHOWN: usize = 8;

/// A probe or a note that has not been repeated for this many ticks is no longer a wait. A rank
/// that returns from a long computation also gets this many ticks before it counts as stalled.
const GRACE_TICKS: u32 = 3;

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
        (self.tag).is_some_and(|tag| crate::select::is_library_tag(tag.get()))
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

/// The waits that no queue shows, and how long nothing has moved.
#[derive(Debug, Default)]
pub(super) struct Stall {
    /// Probes that found nothing, each with the tick at which it last looked.
    probes: [Option<(Pattern, Peer, u32)>; SHOWN],
    notes: Vec<(String, u32)>,
    /// How many more notes are taken before the next tick.
    listening: u8,
    ticks: u32,
    /// The messages sent and matched, the transfers open and the accesses ended, when they last
    /// changed.
    moved: (u64, u64, usize, u64),
    /// When they did.
    since: Option<(Duration, u32)>,
    reported: bool,
}

impl Stall {
    /// Notes a probe that found nothing, if there is room.
    #[inline]
    pub fn note_probe(&mut self, pattern: Pattern, peer: Peer) {
        if let Some(free) = self.probes.iter_mut().find(|probe| probe.is_none()) {
            *free = Some((pattern, peer, self.ticks));
        }
    }

    #[inline]
    pub fn forget_probe(&mut self, pattern: Pattern) {
        for probe in &mut self.probes {
            probe.take_if(|probe| probe.0 == pattern);
        }
    }

    #[cold]
    fn note(&mut self, line: String) {
        self.listening -= 1;
        let room = self.notes.len() < 2 * SHOWN;
        match self.notes.iter_mut().find(|note| note.0 == line) {
            Some(note) => note.1 = self.ticks,
            None if room => self.notes.push((line, self.ticks)),
            None => {}
        }
    }

    /// Forgets the waits that have ended. Says whether a note was among them.
    fn age(&mut self) -> bool {
        self.ticks = self.ticks.wrapping_add(1);
        let is_fresh = |seen: u32| self.ticks.wrapping_sub(seen) <= GRACE_TICKS;
        for probe in &mut self.probes {
            probe.take_if(|probe| !is_fresh(probe.2));
        }
        let before = self.notes.len();
        self.notes.retain(|note| is_fresh(note.1));
        self.notes.len() != before
    }
}

impl Engine {
    /// Adds a line to a stall report, for a wait that is no request. Call it whenever the wait
    /// looks and finds nothing; it costs one branch. The line follows "waiting for", and must
    /// change when the wait has moved on, as in "message 12 of the lane from rank 1".
    #[inline(always)]
    pub fn note_wait(&mut self, what: impl FnOnce() -> String) {
        self.note_wait_with(|_| what());
    }

    #[inline(always)]
    pub(super) fn note_wait_with(&mut self, what: impl FnOnce(&Self) -> String) {
        if self.stall.listening != 0 {
            self.note_now(what);
        }
    }

    #[cold]
    fn note_now(&mut self, what: impl FnOnce(&Self) -> String) {
        let line = what(self);
        self.stall.note(line);
    }

    /// Notes a wait for a peer's part in a collective call.
    #[inline(always)]
    pub(crate) fn note_collective(&mut self, context: Context, call: Call, peer: Peer) {
        self.note_wait_with(|engine| {
            let (call, group) = (Call::name(call as u64), engine.context_name(context));
            format!("rank {peer} in {call} of {group}")
        });
    }

    /// The user's name for a context.
    pub(super) fn context_name(&self, context: Context) -> String {
        match (self.collectives.window(context), context.get()) {
            (Some(number), _) => format!("window {number}"),
            (None, 0) => "the world communicator".into(),
            (None, number) => format!("communicator {number}"),
        }
    }

    /// Says which context something is in. The world goes without saying.
    pub(super) fn place(&self, context: Context) -> String {
        match context.get() {
            0 => String::new(),
            _ => format!(" in {}", self.context_name(context)),
        }
    }

    /// What kind of message a label stands for.
    fn subject(&self, label: Label) -> String {
        let tag = (label.tag).map_or("any tag".into(), |tag| format!("tag {}", tag.get()));
        match self.collectives.window(label.context) {
            _ if label.is_collective() => {
                format!("a step of {}", Call::name(label.call.unwrap_or(u64::MAX)))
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

    /// At shutdown, names the messages that were never received, if stall reports are wanted.
    pub(super) fn report_unreceived(&self) {
        if self.settings.stall_report.is_none() {
            return;
        }
        let messages = self.waiting_messages();
        let left: Summary<Label> = messages
            .filter(|(label, _)| !label.is_collective())
            .collect();
        if left.total > 0 {
            let mut text = format!("taglane: rank {} is closing\n", self.rank);
            let _ = left.write(&mut text, "messages never received", |l| self.describe(l));
            crate::error::print(&text);
        }
    }

    /// Prints the report, once, when the rank has waited for long and nothing has moved.
    pub(super) fn watch_for_stall(&mut self, now: Duration) {
        let note_ended = self.stall.age();
        let Some(limit) = self.settings.stall_report else {
            return;
        };
        self.stall.listening = SHOWN as u8;
        let traffic = self.counters().total();
        let moved = (
            (traffic.eager_messages).wrapping_add(traffic.rendezvous_messages),
            (traffic.received_messages).wrapping_sub(self.unexpected.len() as u64),
            self.handshakes.len(),
            self.accesses_retired(),
        );
        let stall = &mut self.stall;
        let waits = !(self.posted.is_empty()
            && self.handshakes.is_empty()
            && self.backlogged.is_empty()
            && stall.notes.is_empty()
            && stall.probes.iter().all(Option::is_none));
        if std::mem::replace(&mut stall.moved, moved) != moved || note_ended || !waits {
            (stall.since, stall.reported) = (None, false);
        }
        if waits {
            let (since, tick) = *stall.since.get_or_insert((now, stall.ticks));
            let due = now - since >= limit && stall.ticks.wrapping_sub(tick) > GRACE_TICKS;
            if due && !std::mem::replace(&mut stall.reported, true) {
                let (report, seconds) = (self.report(), (now - since).as_secs_f64());
                crate::error::print(&format!("taglane: stalled for {seconds:.1} s: {report}"));
            }
        }
    }

    /// What this rank waits for and what nearly matches it, both queues, unfinished sends and gone
    /// peers, as lines for people. Ranks are those of the whole job. It does not poll.
    pub fn report(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = self.write_report(&mut text);
        text
    }

    fn write_report(&self, text: &mut String) -> fmt::Result {
        writeln!(text, "rank {} of {}", self.rank, self.size())?;
        let posted: Summary<Label> = (self.posted.iter())
            .map(|(pattern, &id)| (pattern, &self.requests[id]))
            .map(|(pattern, r)| (Label::of_pattern(pattern, r.peer), r.buffer.len()))
            // A collective call describes its own wait.
            .filter(|(label, _)| !label.is_collective())
            .collect();
        for &(label, ..) in &posted.shown {
            self.write_wait(text, "waiting", label)?;
        }
        for &(pattern, peer, _) in self.stall.probes.iter().flatten() {
            self.write_wait(text, "probing", Label::of_pattern(pattern, peer))?;
        }
        for (note, _) in &self.stall.notes {
            writeln!(text, "  waiting for {note}")?;
        }
        self.write_accesses(text)?;
        posted.write(text, "posted receives", |label| self.describe(label))?;
        let unexpected: Summary<Label> = self.waiting_messages().collect();
        unexpected.write(text, "unexpected messages", |label| self.describe(label))?;
        self.write_transfers(text)?;
        let gone = self.gone_ranks();
        for rank in gone.iter().take(SHOWN) {
            writeln!(text, "  {}", self.gone[rank])?;
        }
        if gone.len() > SHOWN {
            writeln!(text, "  and {} more ranks are gone", gone.len() - SHOWN)?;
        }
        Ok(())
    }

    fn waiting_messages(&self) -> impl Iterator<Item = (Label, usize)> {
        let returned = self.returned.iter().map(|(tag, message)| {
            let peer = self.members(tag.context()).get(tag.source().get());
            (
                Label::of_message(tag, peer.unwrap_or(ANY_PEER)),
                message.len(&self.requests),
            )
        });
        let arrived = (self.unexpected.iter()).map(|(tag, arrival)| {
            let mut label = Label::of_message(tag, arrival.peer);
            if label.is_collective() && !arrival.announced {
                let first = arrival.kept.as_slice().first_chunk();
                label.call = first.map(|&word| u64::from_ne_bytes(word));
            }
            (label, arrival.len)
        });
        returned.chain(arrived)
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
            write!(
                text,
                "; rank {} sent {}{place}",
                miss.peer,
                self.subject(*miss)
            )?;
        }
        writeln!(text)
    }

    fn write_transfers(&self, text: &mut String) -> fmt::Result {
        let active = (self.requests.iter().map(|(_, request)| request))
            .filter(|request| request.flags.contains(Flags::ACTIVE));
        let sends: Summary<(Label, &str)> = active
            .filter_map(|request| {
                let Role::Send(envelope, _) = request.role else {
                    return None;
                };
                let state = match request.place {
                    Place::Queued(_) => "waiting for room at the receiver",
                    Place::Handshake(id) if self.handshakes[id].stage == Stage::Offered => {
                        "not matched yet"
                    }
                    _ => "under way",
                };
                let label = Label::of_message(envelope.tag, request.peer);
                Some(((label, state), request.buffer.len()))
            })
            .collect();
        sends.write(text, "unfinished sends", |(to, state)| {
            format!(
                "{} to rank {}{}, {state}",
                self.subject(*to),
                to.peer,
                self.place(to.context)
            )
        })?;
        let receives: Summary<(i32, Peer)> = (self.handshakes.iter())
            .map(|(_, handshake)| (&self.requests[handshake.request], handshake.peer))
            .filter(|(request, _)| !matches!(request.role, Role::Send(..)))
            .map(|(request, peer)| ((request.status.tag(), peer), request.status.len()))
            .collect();
        match receives.total {
            0 => Ok(()),
            _ => receives.write(text, "matched receives that lack data", |(tag, peer)| {
                format!("tag {tag} from rank {peer}")
            }),
        }
    }
}
