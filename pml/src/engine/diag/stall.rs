//! Noticing that a rank has waited for long with nothing moving.

use std::time::Duration;

use taglane_tag::Pattern;
use taglane_transports::Peer;

use super::report::{Awaited, Reporter, SHOWN};
use crate::engine::progress::Core;

/// A probe or a note that has not been repeated for this many ticks is no longer a wait. A rank
/// that returns from a long computation also gets this many ticks before it counts as stalled.
const GRACE_TICKS: u32 = 3;

/// The waits that no queue shows, and how long nothing has moved.
#[derive(Debug, Default)]
pub struct Stall {
    /// Probes that found nothing, each with the tick at which it last looked.
    probes: [Option<(Pattern, Peer, u32)>; SHOWN],
    notes: Vec<(String, u32)>,
    /// How many more notes are taken before the next tick.
    listening: u8,
    ticks: u32,
    /// The messages matched and sent, the transfers open, and the accesses and collective steps
    /// ended, when they last changed.
    moved: ((u64, u64), usize, u64),
    /// When they did.
    since: Option<(Duration, u32)>,
    reported: bool,
}

impl Stall {
    /// Notes a probe that found nothing, if there is room.
    #[inline]
    pub fn note_probe(&mut self, pattern: Pattern, peer: Peer) {
        if let Some(known) = (self.probes.iter_mut().flatten()).find(|probe| probe.0 == pattern) {
            known.2 = self.ticks;
        } else if let Some(free) = self.probes.iter_mut().find(|probe| probe.is_none()) {
            *free = Some((pattern, peer, self.ticks));
        }
    }

    /// Whether this probe has found nothing since the last tick.
    #[inline(always)]
    pub fn has_fresh_probe(&self, pattern: Pattern) -> bool {
        (self.probes.iter().flatten()).any(|probe| probe.0 == pattern && probe.2 == self.ticks)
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

    /// Notes a wait that is no request. Call it whenever the wait looks and finds nothing; it
    /// costs one branch.
    #[inline(always)]
    pub fn note_wait(&mut self, core: &Core, awaited: Awaited) {
        if self.listening != 0 {
            self.note(Reporter(core).awaited(awaited));
        }
    }

    /// The probes that are still being repeated.
    pub fn probes(&self) -> impl Iterator<Item = (Pattern, Peer)> + Clone {
        (self.probes.iter().flatten()).map(|&(pattern, peer, _)| (pattern, peer))
    }

    pub fn report(&self, core: &Core) -> String {
        let (mut text, notes) = (String::new(), self.notes.iter().map(|note| &note.0[..]));
        // Writing to a string cannot fail.
        let _ = Reporter(core).write_report(&mut text, self.probes(), notes);
        text
    }

    /// Counts a tick. Prints the report, once, when nothing has moved for as long as the settings
    /// allow.
    pub fn tick(&mut self, core: &Core, now: Duration) {
        let (note_ended, parts) = (self.age(), &core.parts);
        let Some(limit) = parts.peers.endpoint().settings().stall_report else {
            return;
        };
        self.listening = SHOWN as u8;
        let ended = core.rma.retired() + core.collectives.moves();
        let moved = (parts.moved(), parts.handshakes.len(), ended);
        let requests =
            parts.matcher.posted().len() + parts.handshakes.len() + parts.peers.backlogged().len();
        let waits = requests + self.notes.len() + self.probes.iter().flatten().count() != 0
            || core.collectives.is_running();
        if std::mem::replace(&mut self.moved, moved) != moved || note_ended || !waits {
            (self.since, self.reported) = (None, false);
        }
        if waits {
            let (since, tick) = *self.since.get_or_insert((now, self.ticks));
            let due = now - since >= limit && self.ticks.wrapping_sub(tick) > GRACE_TICKS;
            if due && !std::mem::replace(&mut self.reported, true) {
                let (report, seconds) = (self.report(core), (now - since).as_secs_f64());
                crate::error::print(&format!("taglane: stalled for {seconds:.1} s: {report}"));
            }
        }
    }
}
