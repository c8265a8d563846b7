//! What the transport keeps: for each operation, for each peer, and as a whole.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::device::{Completion, Device, Handle, Update};
use super::mailbox::{Control, Mail, Outbox};
use super::regions::Locals;
use super::slots::Slot;
use crate::atomic::Old;
use crate::common::flush::Flushes;
use crate::common::peers::PeerTable;
use crate::common::regions::{Imports, Location, Table};
use crate::{Capabilities, Error, Event, Peer, Rail, Result, Token};

/// Who hears of a task's end.
#[derive(Clone, Copy, Default)]
pub(super) enum Owner {
    Caller(Token),
    Mail(Control),
    /// Its failure has been reported, and it only waits for the device to finish its commands.
    #[default]
    Abandoned,
}

/// One put, signal, get or atomic, from its post until all its commands have finished.
#[derive(Clone, Copy, Default)]
pub(super) struct Task {
    pub peer: Peer,
    pub owner: Owner,
    /// It is the caller's, or was until it was abandoned.
    pub callers: bool,
    pub rail: Option<Rail>,
    pub get: bool,
    /// The local bytes, the peer's key with the offset under it, and the length.
    pub transfer: Option<(Location, (Handle, usize), usize)>,
    /// The peer's key with the offset under it, and the value.
    pub signal: Option<((Handle, usize), u64)>,
    pub trailing: bool,
    pub verified: bool,
    /// What makes the signal an atomic, or each word of a transfer of whole words.
    pub atomic: Option<Update>,
    /// Where the caller wants the value that it found.
    pub old: Option<Old>,
    /// The target has yet to be sent a notice.
    pub doorbell: bool,
    /// The notice waits until the commands before it have finished.
    pub rings_last: bool,
    /// Its number among the writes that flushes wait for.
    pub write: Option<u64>,
    /// How many bytes and commands have been posted, and how many of those have not finished.
    pub sent: usize,
    pub posted: usize,
    pub in_flight: usize,
    /// It is in the backlog, which alone may end it.
    pub queued: bool,
    pub failed: bool,
}

impl Task {
    pub fn new(peer: Peer, owner: Owner) -> Self {
        let callers = matches!(owner, Owner::Caller(_));
        Self {
            peer,
            owner,
            callers,
            ..Self::default()
        }
    }

    pub fn len(&self) -> usize {
        self.transfer.map_or(0, |(_, _, len)| len)
    }

    pub fn all_posted(&self) -> bool {
        self.sent == self.len() && self.signal.is_none() && !self.doorbell
    }

    pub fn is_callers_get(&self) -> bool {
        self.get && self.callers
    }

    /// Whether it serves to learn if a failed peer has stopped writing.
    pub fn is_last_probe(&self) -> bool {
        matches!(
            self.owner,
            Owner::Mail(Control::Probe { failed: true } | Control::Search { failed: true })
        )
    }
}

/// The clocks of one link, advanced by `check_peers`.
#[derive(Default)]
pub(super) struct Watch {
    /// Since the caller last posted.
    pub unused: Duration,
    /// Since a command last finished.
    pub unheard: Duration,
    /// The part of `unheard` with commands in flight.
    pub stalled: Duration,
}

impl Watch {
    pub fn answered(&mut self) {
        (self.unheard, self.stalled) = (Duration::ZERO, Duration::ZERO);
    }
}

#[derive(Default)]
pub(super) struct Link<P> {
    /// The device's side.
    pub path: P,
    pub key_words: usize,
    /// The peer's slot in our tables, once it has been found.
    pub slot: Option<Slot>,
    pub outbox: Outbox,
    pub watch: Watch,
    /// How many tasks have not ended, and how many of those are in the backlog.
    pub tasks: usize,
    pub queued: usize,
    /// How many commands have not finished.
    pub in_flight: usize,
    /// A write ends only once it has arrived, so a flush just waits for the earlier ones.
    pub flushes: Flushes,
    pub lost_write: bool,
    pub failure: Option<Error>,
    /// It is known that nothing more from the peer can land.
    pub quiet: bool,
    /// How many commands of the caller's have not finished, abandoned ones included.
    pub unfinished: usize,
}

impl<P> Link<P> {
    /// The result of an operation. Every failed one has failed its link.
    pub fn verdict(&self, failed: bool) -> Result<()> {
        self.failure.clone().filter(|_| failed).map_or(Ok(()), Err)
    }
}

/// One rank's transport over a device.
pub(super) struct Nic<D: Device> {
    pub device: D,
    pub capabilities: Capabilities,
    pub rank: Peer,
    pub peer_timeout: Duration,
    pub locals: Locals,
    pub imports: Imports<Handle>,
    pub mail: Mail,
    pub links: PeerTable<Link<D::Link>>,
    pub tasks: Table<Task>,
    /// Tasks that met a full queue half way, or failed as they started.
    pub backlog: VecDeque<u64>,
    /// Failed peers that have not been reported.
    pub departing: Vec<Peer>,
    pub found: Vec<Completion>,
    pub events: Vec<Event>,
    pub checked: Instant,
    pub closing: bool,
}
