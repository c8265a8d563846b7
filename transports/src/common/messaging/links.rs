//! Each peer's link, and the operations that are under way on it.

use std::collections::VecDeque;
use std::time::Instant;

use super::guests::Names;
use super::message::{Arrivals, Header, Kind};
use super::provider::{Certainty, Direction, Ending, Plan, Route};
use crate::atomic::Old;
use crate::common::flush::Flushes;
use crate::common::peers::PeerTable;
use crate::common::regions::{Key, Location, Table};
use crate::{Atomic, Config, Error, Event, Peer, Token};

/// How many of the caller's operations a link accepts before it says `Retry`. More would only hold
/// more memory for a stalled peer.
pub const DEPTH: usize = 256;

/// What is left to send of a message's body.
pub enum Body {
    Own(Vec<u8>),
    /// A range of a region. It is looked up for each piece, in case it has been released since.
    Lent(Location, usize),
}

/// What the provider is to do to the region of a key.
pub enum Rma<K> {
    Transfer {
        direction: Direction,
        local: Location,
        len: usize,
        remote: (K, usize),
    },
    Atomic(Atomic, K, Old),
}

/// What the peer has yet to send for an operation.
pub enum Answer {
    Done,
    /// So many more bytes, which belong here.
    Data(Location, usize),
}

/// One operation, from its post until all its parts have ended. They are posted in this order.
pub struct Operation<K> {
    pub peer: Peer,
    /// It is absent from the transport's own operations.
    pub token: Option<Token>,
    pub rma: Option<Rma<K>>,
    /// The provider is to flush. The message is then needed only if messages are unconfirmed.
    pub flushes: bool,
    pub message: Option<(Header, Body)>,
    /// The message waits until the parts before it have ended.
    pub is_sequential: bool,
    pub answer: Option<Answer>,
    /// How many of its parts the provider holds.
    pub in_flight: u32,
    pub is_queued: bool,
    /// Its number among the writes that a flush cannot simply follow in the queue.
    pub write: Option<u64>,
    /// How many writes of the link its answer confirms.
    pub confirms: u64,
    /// For a peer's `Pull`: the signal to store at the end, its value, and the peer's operation.
    pub publishes: Option<(Location, u64, u64)>,
}

impl<K> Operation<K> {
    pub fn new(peer: Peer) -> Self {
        Self {
            peer,
            token: None,
            rma: None,
            flushes: false,
            message: None,
            is_sequential: false,
            answer: None,
            in_flight: 0,
            is_queued: false,
            write: None,
            confirms: 0,
            publishes: None,
        }
    }

    pub fn message(peer: Peer, header: Header, body: Body) -> Self {
        let mut operation = Self::new(peer);
        operation.message = Some((header, body));
        operation
    }

    /// Whether the provider has yet to take or to finish some part of it.
    pub fn is_sending(&self) -> bool {
        self.rma.is_some() || self.flushes || self.message.is_some() || self.in_flight > 0
    }

    /// Whether closing now could lose something that the caller handed over.
    pub fn holds_data(&self) -> bool {
        let kind = self.message.as_ref().map(|(header, _)| header.kind);
        self.token.is_some() && self.is_sending()
            || self.write.is_some()
            || matches!(kind, Some(Kind::Greeting | Kind::Doorbell))
    }
}

#[derive(Default)]
pub enum Health {
    #[default]
    Good,
    /// With the message, if any, that tells the peer that the link is over.
    Ending(Ending, Option<Kind>),
    /// It has been reported.
    Gone(Error),
}

/// How far the two ends of a link have come.
#[derive(Default)]
pub struct Contact {
    /// The peer's random name, once its address is known.
    pub cookie: Option<u64>,
    /// The address in its hello, until this rank has connected back.
    pub caller: Option<Vec<u8>>,
    /// It is there once the provider has connected.
    pub plan: Option<Plan>,
    pub heard: bool,
    pub greeted: bool,
    /// This rank has queued its goodbye, and answers nothing more.
    pub leaving: bool,
}

pub struct Link<K> {
    pub contact: Contact,
    pub health: Health,
    /// The operations that wait for the provider, oldest first.
    pub queue: VecDeque<u64>,
    /// The sequence number of the next message out.
    pub sent: u32,
    pub arrivals: Arrivals,
    /// How many of the caller's operations are pending.
    pub pending: usize,
    pub flushes: Flushes,
    /// How many writes only a message's round trip can confirm, and how many of them one has.
    pub written: u64,
    pub confirmed: u64,
    /// The regions that the peer's last `Pull` messages named, since a lane names one repeatedly.
    pub sources: VecDeque<(Key, Route<K>)>,
    is_listed: bool,
}

impl<K> Link<K> {
    fn new() -> Self {
        Self {
            contact: Contact::default(),
            health: Health::Good,
            queue: VecDeque::new(),
            sent: 0,
            arrivals: Arrivals::default(),
            pending: 0,
            flushes: Flushes::default(),
            written: 0,
            confirmed: 0,
            sources: VecDeque::new(),
            is_listed: false,
        }
    }

    pub fn is_good(&self) -> bool {
        matches!(self.health, Health::Good)
    }

    /// How to send on it and the peer's random name, if it is connected and good.
    #[inline(always)]
    pub fn way(&self) -> Option<(Plan, u64)> {
        (self.contact.plan.zip(self.contact.cookie)).filter(|_| self.is_good())
    }

    fn has_work(&self) -> bool {
        self.contact.caller.is_some() || self.is_good() && !self.queue.is_empty()
    }
}

pub struct Links<K> {
    pub table: PeerTable<Link<K>>,
    pub names: Names,
    pub operations: Table<Operation<K>>,
    /// What the next `progress` reports.
    pub events: Vec<Event>,
    /// The peers that are gone and not yet reported.
    pub ending: Vec<Peer>,
    /// The `Pull` messages that came during the present poll.
    pub pulls: Vec<(Header, Vec<u8>)>,
    /// The peers whose links have something to post.
    busy: Vec<Peer>,
    /// Used bodies, kept so that a warm link allocates nothing.
    spare: Vec<Vec<u8>>,
}

impl<K> Links<K> {
    pub fn new(config: &Config) -> Self {
        Self {
            table: PeerTable::new(config.size),
            names: Names::new(config),
            operations: Table::default(),
            events: Vec::new(),
            ending: Vec::new(),
            pulls: Vec::new(),
            busy: Vec::new(),
            spare: Vec::new(),
        }
    }

    /// The link to a rank of the job, which is made if need be.
    pub fn link(&mut self, peer: Peer) -> &mut Link<K> {
        self.table.entry(peer, Link::new)
    }

    /// Forgets a guest that has been reported gone, or was never heard of.
    pub fn dismiss(&mut self, peer: Peer) {
        self.table.remove(peer);
        self.names.dismiss(peer);
        self.busy.retain(|&other| other != peer);
        let theirs = self.operations.iter().filter(|(_, one)| one.peer == peer);
        for id in theirs.map(|(id, _)| id).collect::<Vec<_>>() {
            self.operations.remove(id);
        }
    }

    /// A copy of some bytes, in a buffer that [`recycle`](Self::recycle) takes back.
    pub fn copy(&mut self, bytes: &[u8]) -> Vec<u8> {
        let spare = (!bytes.is_empty()).then(|| self.spare.pop());
        let mut buffer = spare.flatten().unwrap_or_default();
        buffer.extend_from_slice(bytes);
        buffer
    }

    pub fn recycle(&mut self, mut buffer: Vec<u8>) {
        buffer.clear();
        self.spare.extend((buffer.capacity() > 0).then_some(buffer));
    }

    /// Puts an operation at the back of its link's queue.
    pub fn enqueue(&mut self, peer: Peer, id: u64) {
        if let Some(operation) = self.operations.get_mut(id) {
            operation.is_queued = true;
            self.table[peer].queue.push_back(id);
            self.list(peer);
        }
    }

    /// Queues a message of the transport's own.
    pub fn tell(&mut self, peer: Peer, header: Header, body: &[u8]) {
        let message = Operation::message(peer, header, Body::Own(self.copy(body)));
        let id = self.operations.insert(message);
        self.enqueue(peer, id);
    }

    /// Has the next round of posting attend to a link.
    pub fn list(&mut self, peer: Peer) {
        if !std::mem::replace(&mut self.table[peer].is_listed, true) {
            self.busy.push(peer);
        }
    }

    /// Whether any link has something to post, or any pull is to be started.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !(self.busy.is_empty() && self.pulls.is_empty())
    }

    pub fn nth_busy(&self, index: usize) -> Option<Peer> {
        self.busy.get(index).copied()
    }

    /// Takes the links that have nothing left to post off the list.
    pub fn prune(&mut self) {
        self.busy.retain(|&peer| {
            let link = &mut self.table[peer];
            link.is_listed = link.has_work();
            link.is_listed
        });
    }

    /// Starts a peer's end, or improves on its cause. `last` is what to tell the peer.
    #[cold]
    pub fn end(&mut self, peer: Peer, error: Error, certainty: Certainty, last: Option<Kind>) {
        let health = &mut self.link(peer).health;
        let ending = Ending {
            error,
            certainty,
            since: Instant::now(),
        };
        match health {
            Health::Good => {
                *health = Health::Ending(ending, last);
                self.ending.push(peer);
            }
            Health::Ending(known, _) if known.certainty < certainty => *known = ending,
            _ => {}
        }
    }

    /// Gives up on a peer that broke the protocol, since what it meant to write would otherwise
    /// be silently missing.
    #[cold]
    pub fn reject(&mut self, peer: Peer, why: &Error) {
        let error = Error::Failed(format!("it sent bad data: {why}"));
        self.end(peer, error, Certainty::Final, Some(Kind::Abort));
    }
}
