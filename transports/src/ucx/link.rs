//! The connection to one peer, from its first message to its end.

use std::task::Poll;
use std::time::{Duration, Instant};

use ucx_sys::{UCS_ERR_INVALID_ADDR, ucs_status_t};

use super::library::Library;
use super::outbox::Outbox;
use super::regions::Regions;
use super::rma::{Next, Operations};
use super::settings::Medium;
use super::wire::Kind;
use super::worker::{Endpoint, Request};
use crate::{Error, Event, Peer, Token};

/// How many operations a link accepts before it says `Retry`. It only bounds memory.
pub(super) const DEPTH: usize = 256;

/// How long closing waits for accepted data to leave and to be confirmed.
pub(super) const LINGER: Duration = Duration::from_secs(2);

pub(super) enum Phase {
    /// The peer said hello from this worker address, and we have yet to connect back.
    Called(Vec<u8>),
    Open,
    /// The peer has said `Bye`, and our true puts and gets to it are finishing. Where UCX emulates
    /// those, it crashes the process if an endpoint closes under them.
    Parting(Instant),
    /// The link has broken, and its endpoint is still open. `notice` is for the peer.
    Broken {
        error: Error,
        notice: Option<Kind>,
    },
    /// UCX is closing the endpoint.
    Closing {
        error: Error,
        request: Option<Request>,
    },
    /// `PeerGone` has been reported.
    Gone(Error),
}

pub(super) struct Link {
    pub peer: Peer,
    pub phase: Phase,
    pub endpoint: Option<Endpoint>,
    pub medium: Option<Medium>,
    pub outbox: Outbox,
    pub rma: Operations,
    /// Operations posted after it ended, which fail with the others.
    pub doomed: Vec<Token>,
    /// The sequence number of the peer's next message.
    pub expected: u16,
    /// The body of our greeting.
    pub note: Option<Box<[u8]>>,
    /// Whether it is in the list of links with work to do.
    pub listed: bool,
    /// Whether our `Bye` has been queued, after which we answer nothing.
    pub leaving: bool,
    /// Whether the peer's hello has come.
    pub heard: bool,
}

impl Link {
    pub fn new(peer: Peer, outbox: Outbox, worker_address: &[u8]) -> Self {
        Self {
            peer,
            phase: Phase::Called(worker_address.to_vec()),
            endpoint: None,
            medium: None,
            outbox,
            rma: Operations::default(),
            doomed: Vec::new(),
            expected: 0,
            note: None,
            listed: false,
            leaving: false,
            heard: false,
        }
    }

    /// Why the link has ended, if it has.
    pub fn error(&self) -> Option<&Error> {
        match &self.phase {
            Phase::Called(_) | Phase::Open => None,
            Phase::Parting(_) => Some(&Error::Left),
            Phase::Broken { error, .. } | Phase::Closing { error, .. } | Phase::Gone(error) => {
                Some(error)
            }
        }
    }

    /// How many messages, answers and true puts and gets it has yet to finish.
    pub fn pending(&self) -> usize {
        self.outbox.len() + self.outbox.awaited.len() + self.rma.len()
    }

    pub fn is_full(&self) -> bool {
        self.pending() + self.doomed.len() >= DEPTH
    }

    /// Whether it has something to do other than wait for the peer's messages.
    pub fn has_work(&self) -> bool {
        match self.phase {
            Phase::Open => self.outbox.len() + self.rma.len() > 0,
            Phase::Gone(_) => false,
            _ => true,
        }
    }

    /// Whether closing now could lose something that the caller handed over.
    pub fn has_data_at_stake(&self) -> bool {
        self.rma.len() > 0 || self.outbox.has_data_at_stake()
    }

    /// Ends the link. The first cause stands.
    #[cold]
    pub fn fail(&mut self, error: Error, notice: Option<Kind>) {
        let error = match self.phase {
            Phase::Called(_) | Phase::Open => error,
            Phase::Parting(_) => Error::Left,
            _ => return,
        };
        self.phase = Phase::Broken { error, notice };
    }

    /// Starts a flush of its true puts that nobody waits for.
    pub fn settle_puts(&mut self) {
        if std::mem::take(&mut self.rma.dirty) {
            self.rma.push(None, None, None, Next::Flush);
        }
    }

    #[cold]
    pub fn handle_bye(&mut self) {
        self.settle_puts();
        self.phase = Phase::Parting(Instant::now());
    }

    #[cold]
    pub fn fail_with(&mut self, library: &Library, status: ucs_status_t) {
        let cause = match status {
            UCS_ERR_INVALID_ADDR => "it used a region that had been released".into(),
            _ => format!("the connection to it broke: {}", library.explain(status)),
        };
        self.fail(Error::Failed(cause), None);
    }

    /// Moves an open link's operations on. After an error it must be failed.
    pub fn advance(
        &mut self,
        regions: &Regions,
        events: &mut Vec<Event>,
    ) -> Result<(), ucs_status_t> {
        let (Phase::Open | Phase::Parting(_), Some(endpoint)) = (&self.phase, &self.endpoint)
        else {
            return Ok(());
        };
        self.rma.advance(endpoint, &mut self.outbox, events)?;
        match self.outbox.advance(endpoint, regions, events) {
            Poll::Ready(result) => result,
            Poll::Pending => Ok(()),
        }
    }

    /// Closes a broken link's endpoint. Once UCX has let go of our memory, it fails what was
    /// pending and reports the peer.
    #[cold]
    pub fn wind_up(&mut self, events: &mut Vec<Event>) {
        if let Phase::Parting(since) = self.phase
            && (self.rma.len() == 0 || since.elapsed() > LINGER)
        {
            self.fail(Error::Left, Some(Kind::Bye));
        }
        if let Phase::Broken { error, notice } = &self.phase {
            if let (Some(endpoint), Some(kind)) = (&self.endpoint, notice) {
                self.outbox.send_last(endpoint, *kind);
            }
            let (error, request) = (
                error.clone(),
                self.endpoint.take().and_then(Endpoint::close),
            );
            self.phase = Phase::Closing { error, request };
            // One more poll follows the close, for what the device had already taken in.
            return;
        }
        let Phase::Closing { error, request } = &mut self.phase else {
            return;
        };
        if Request::poll(request).is_ready() && self.outbox.is_quiet() && self.rma.is_quiet() {
            let error = error.clone();
            let mut fail = |token| events.push(Event::Completed(token, Err(error.clone())));
            self.outbox.abandon(&mut fail);
            self.rma.abandon(&mut fail);
            self.doomed.drain(..).for_each(fail);
            events.push(Event::PeerGone(self.peer, error.clone()));
            self.phase = Phase::Gone(error);
        }
    }
}

/// Every link, by rank. A peer that is not connected costs one pointer.
pub(super) struct Links {
    table: Vec<Option<Box<Link>>>,
    /// The peers that have a link.
    pub known: Vec<Peer>,
    /// The peers whose links may have work.
    pub busy: Vec<Peer>,
}

impl Links {
    pub fn new(size: u32) -> Self {
        let table = (0..size).map(|_| None).collect();
        Self {
            table,
            known: Vec::new(),
            busy: Vec::new(),
        }
    }

    pub fn size(&self) -> usize {
        self.table.len()
    }

    pub fn get(&mut self, peer: Peer) -> Option<&mut Link> {
        self.table.get_mut(peer as usize)?.as_deref_mut()
    }

    pub fn connected(&mut self, peer: Peer) -> crate::Result<&mut Link> {
        let unconnected = || Error::Invalid(format!("rank {peer} is not connected"));
        self.get(peer).ok_or_else(unconnected)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Link> {
        self.known
            .iter()
            .filter_map(|&peer| self.table[peer as usize].as_deref())
    }

    /// Adds the link of a rank of the job that has none.
    pub fn insert(&mut self, link: Link) {
        let peer = link.peer;
        self.table[peer as usize] = Some(Box::new(link));
        self.known.push(peer);
        self.wake(peer);
    }

    /// Has `progress` attend to a link, if it has work.
    pub fn wake(&mut self, peer: Peer) {
        if let Some(link) = self
            .get(peer)
            .filter(|link| !link.listed && link.has_work())
        {
            link.listed = true;
            self.busy.push(peer);
        }
    }
}
