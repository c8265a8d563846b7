//! What a rank knows of its peers: connecting, waking, noticing their end and announcing its own.

use std::fs::File;
use std::time::{Duration, Instant};

use super::address::Locator;
use super::doorbell::{NOTICE, RUNG};
use super::os::{self, Mapping};
use super::process::Fate;
use super::segment::{self, Header, Layout};
use super::wake::{self, Waker};
use crate::{Error, Event, Peer, Readiness, Region, Remote, Result};

/// One call of `check` in this many reads a peer's start time as well as its descriptor. Only a
/// dead rank's descendant that got its id needs that. At ten calls a second it shows within one.
const THOROUGH_EVERY: usize = 8;

/// How long closing waits for a peer's write: several times what the longest one takes. A peer
/// that is stopped for longer finds the witness gone, unless it had just looked at it.
const WRITER_PATIENCE: Duration = Duration::from_secs(5);

/// How a peer ended.
#[derive(Clone, Copy)]
enum End {
    Left,
    Died,
    Abandoned,
}

/// A peer that `reach` accepted.
pub struct Known {
    pub locator: Locator,
    pub link: Option<Box<Link>>,
    rank: Peer,
    end: Option<End>,
    reported: bool,
}

/// What a connected peer has besides.
pub struct Link {
    /// `None` if it was gone before the connection.
    pub header: Option<Header>,
    pub inboxes: (Region, Remote),
    /// Why the system refused direct access to its memory, once it has.
    pub denied: Option<Error>,
    waker: Waker,
}

impl Known {
    /// Fails if the peer is known to be gone.
    pub fn check_present(&self) -> Result<()> {
        let pid = self.locator.process.pid;
        match self.end {
            None => Ok(()),
            Some(End::Left) => Err(Error::Left),
            Some(End::Died) => Err(Error::Failed(format!("its process ({pid}) has died"))),
            Some(End::Abandoned) => Err(Error::Failed(format!(
                "its process ({pid}) ran another program or closed its shared memory"
            ))),
        }
    }

    fn header(&self) -> Option<&Header> {
        self.link.as_ref()?.header.as_ref()
    }

    fn has_left(&self, own: &Header) -> bool {
        own.has_farewell(self.rank) || self.header().is_some_and(Header::is_closed)
    }

    /// Writes to its pipe, and says whether that is dealt with.
    fn wake(&mut self) -> bool {
        let Some(Link {
            header: Some(header),
            waker,
            ..
        }) = self.link.as_deref_mut()
        else {
            return true;
        };
        !matches!(
            waker.wake(&self.locator, header.pipe()),
            Err(Error::Exhausted(_))
        )
    }
}

pub struct Peers {
    rank: Peer,
    layout: Layout,
    /// This rank's own header and pipe.
    pub header: Header,
    pub pipe: File,
    /// By rank: one more than the index in `known`, or zero.
    slots: Vec<u32>,
    known: Vec<Known>,
    /// Sleepers that could not be woken for want of a descriptor, as indices in `known`.
    owed: Vec<usize>,
    checks: usize,
}

impl Peers {
    pub fn new(rank: Peer, size: u32, layout: Layout, header: Header, pipe: File) -> Self {
        let slots = vec![0; size as usize];
        Self {
            rank,
            layout,
            header,
            pipe,
            slots,
            known: Vec::new(),
            owed: Vec::new(),
            checks: 0,
        }
    }

    fn index(&self, peer: Peer) -> Option<usize> {
        (*self.slots.get(peer as usize)? as usize).checked_sub(1)
    }

    pub fn get(&mut self, peer: Peer) -> Result<&mut Known> {
        let index = self.index(peer).ok_or_else(not_connected)?;
        Ok(&mut self.known[index])
    }

    /// This rank's header, or a connected peer's.
    pub fn header_of(&mut self, rank: Peer) -> Option<&Header> {
        match rank == self.rank {
            true => Some(&self.header),
            false => self.get(rank).ok()?.header(),
        }
    }

    pub fn link(&mut self, peer: Peer) -> Result<&mut Link> {
        self.get(peer)?
            .link
            .as_deref_mut()
            .ok_or_else(not_connected)
    }

    /// Starts to watch a peer.
    pub fn learn(&mut self, peer: Peer, locator: Locator) -> Result<()> {
        if let Some(index) = self.index(peer) {
            let known = &mut self.known[index];
            if known.locator != locator && (known.link.is_some() || known.end.is_some()) {
                return Err(Error::Invalid("it already has another address".into()));
            }
            known.locator = locator;
            return Ok(());
        }
        let slot = self.slots.get_mut(peer as usize);
        let slot = slot.ok_or_else(|| Error::Invalid("the job has no such rank".into()))?;
        self.known.push(Known {
            locator,
            link: None,
            rank: peer,
            end: None,
            reported: false,
        });
        *slot = self.known.len() as u32;
        if self.header.has_farewell(peer) {
            self.notify_self();
        }
        Ok(())
    }

    /// Opens a peer's file, or gives `None` and sees to its [`Event::PeerGone`].
    pub fn open(&mut self, peer: Peer) -> Result<Option<File>> {
        let known = self.get(peer)?;
        if known.end.is_some() {
            return Ok(None);
        }
        let file = segment::open(&known.locator, known.locator.file)?;
        if file.is_none() {
            self.examine(peer);
        }
        Ok(file)
    }

    /// Maps a peer's header and its inbox for this rank, or a stand-in for that if it is gone.
    pub fn attach(&mut self, peer: Peer) -> Result<(Option<Header>, Mapping)> {
        let Some(file) = self.open(peer)? else {
            return Ok((None, Mapping::private(self.layout.inbox_bytes)?));
        };
        let token = self.get(peer)?.locator.token;
        let header = Header::attach(&file, &self.layout, peer, token)?;
        Ok((Some(header), self.layout.map_inbox(&file, self.rank)?))
    }

    pub fn connect(
        &mut self,
        peer: Peer,
        header: Option<Header>,
        inboxes: (Region, Remote),
    ) -> Result<()> {
        let link = Link {
            header,
            inboxes,
            denied: None,
            waker: Waker::default(),
        };
        self.get(peer)?.link = Some(Box::new(link));
        Ok(())
    }

    pub fn ring(&mut self, peer: Peer) {
        let rank = self.rank;
        self.wake_if(peer, |header| header.doorbell().ring(rank));
    }

    /// Wakes a peer, if it sleeps, for something that has landed.
    pub fn nudge(&mut self, peer: Peer) {
        self.wake_if(peer, |header| header.doorbell().claim_wake_up());
    }

    fn wake_if(&mut self, peer: Peer, must_wake: impl FnOnce(&Header) -> bool) {
        let Some(index) = self.index(peer) else {
            return;
        };
        let known = &mut self.known[index];
        if known.header().is_some_and(must_wake) && !known.wake() && !self.owed.contains(&index) {
            self.owed.push(index);
        }
    }

    fn pay_wake_ups(&mut self) {
        self.owed.retain(|&index| !self.known[index].wake());
    }

    fn notify_self(&self) {
        if self.header.doorbell().raise(NOTICE) {
            wake::signal(&self.pipe);
        }
    }

    /// Finds out for certain whether a peer is gone.
    #[cold]
    pub fn examine(&mut self, peer: Peer) {
        let Some(index) = self.index(peer) else {
            return;
        };
        let known = &mut self.known[index];
        if known.end.is_some() {
            return;
        }
        let fate = known.locator.process.examine(known.locator.file);
        // The flags are read second: a peer sets them before it closes its file or exits.
        known.end = Some(match fate {
            _ if known.has_left(&self.header) => End::Left,
            Fate::Holds(_) | Fate::Unknown(_) => return,
            Fate::Dead => End::Died,
            Fate::Closed if known.header().is_some() => End::Abandoned,
            // It closed before it had heard of this rank.
            Fate::Closed => End::Left,
        });
        self.notify_self();
    }

    /// Looks for ends that nobody announced.
    pub fn check(&mut self) {
        self.pay_wake_ups();
        self.checks = self.checks.wrapping_add(1);
        for index in 0..self.known.len() {
            let known = &self.known[index];
            let Locator { process, file, .. } = known.locator;
            if known.end.is_none()
                && (index % THOROUGH_EVERY == self.checks % THOROUGH_EVERY
                    || known.has_left(&self.header)
                    || file
                        .check(process.pid)
                        .is_err_and(|error| !os::is_shortage(&error)))
            {
                self.examine(known.rank);
            }
        }
    }

    pub fn progress(&mut self, events: &mut Vec<Event>) {
        let doorbell = self.header.doorbell();
        let summary = doorbell.take();
        if summary == 0 {
            return;
        }
        // Ends are settled first and reported last, so that no doorbell is left behind one.
        let notice = summary & !RUNG != 0;
        if notice {
            for known in &mut self.known {
                if known.end.is_none() && known.has_left(&self.header) {
                    known.end = Some(End::Left);
                }
            }
        }
        doorbell.answer(|peer| {
            let reported = self
                .index(peer)
                .is_some_and(|index| self.known[index].reported);
            if (peer as usize) < self.slots.len() && !reported {
                events.push(Event::Doorbell(peer));
            }
        });
        if notice {
            for known in self.known.iter_mut().filter(|known| !known.reported) {
                if let Err(error) = known.check_present() {
                    known.reported = true;
                    events.push(Event::PeerGone(known.rank, error));
                }
            }
        }
    }

    pub fn arm(&mut self) -> Readiness {
        self.pay_wake_ups();
        wake::drain(&self.pipe);
        match self.header.doorbell().arm() {
            false => Readiness::Busy,
            true if self.owed.is_empty() => Readiness::Armed,
            // Come back soon, to try those wake-ups again.
            true => Readiness::Unarmed,
        }
    }

    /// Lets kernel writes that began before the close end, as the caller may now free its memory.
    fn outwait_writers(&mut self) {
        let began = Instant::now();
        for peer in 0..self.slots.len() as Peer {
            while self.header.is_written_by(peer) && began.elapsed() < WRITER_PATIENCE {
                self.examine(peer);
                if self.get(peer).is_ok_and(|known| known.end.is_some()) {
                    break;
                }
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }

    /// Tells every peer that this rank has closed. One that cannot be told finds out by `check`.
    pub fn leave(&mut self) {
        self.header.close();
        self.outwait_writers();
        for known in self.known.iter_mut().filter(|known| known.end.is_none()) {
            let (header, mut waker) = match known.link.take() {
                Some(link) => (link.header, link.waker),
                None if self.header.has_farewell(known.rank) => continue,
                None => (visit(known, &self.layout), Waker::default()),
            };
            let Some(header) = header else { continue };
            header.bid_farewell(self.rank);
            if header.doorbell().raise(NOTICE) {
                let _ = waker.wake(&known.locator, header.pipe());
            }
        }
    }
}

/// Maps the header of a peer that is not connected.
fn visit(known: &Known, layout: &Layout) -> Option<Header> {
    let file = segment::open(&known.locator, known.locator.file).ok()??;
    Header::attach(&file, layout, known.rank, known.locator.token).ok()
}

#[cold]
fn not_connected() -> Error {
    Error::Invalid("the peer is not connected".into())
}
