//! What a rank knows of one peer: where it is, what is mapped of it, and whether it has ended.

use std::fs::File;
use std::sync::Arc;

use taglane_sys::{is_shortage, process};

use super::address::{Address, Locator, Route};
use super::doorbell::ATTENTION;
use super::guests::Guest;
use super::process::Fate;
use super::segment::{self, Header, Layout};
use super::views::View;
use super::wake::Waker;
use super::watch::Watch;
use super::{handover, os};
use crate::{Error, Failure, Peer, Region, Remote, Result};

/// How a peer ended.
#[derive(Clone, Copy)]
pub enum End {
    /// It closed, in good order or not.
    Left(Option<Failure>),
    Died,
    Abandoned,
    /// It lives, but the file that it handed over could not be mapped.
    Unmapped,
}

/// A peer that `reach` accepted, or that has sent a note.
pub struct Known {
    pub locator: Locator,
    pub link: Option<Box<Link>>,
    pub guest: Option<Box<Guest>>,
    pub rank: Peer,
    pub route: Route,
    pub end: Option<End>,
    pub reported: bool,
}

/// What a connected peer has besides.
pub struct Link {
    /// `None` if it was gone before the connection, or has yet to hand its file over.
    pub header: Option<Header>,
    /// Private memory stands in for a ring in a file that this rank does not have.
    pub inbox: View,
    pub outbox: View,
    /// The handles of those two, once the caller has connected.
    pub inboxes: Option<(Region, Remote)>,
    /// The file that it handed over. Without one its regions cannot be mapped.
    pub file: Option<File>,
    /// Why the system refused direct access to its memory, once it has.
    pub denied: Option<Error>,
    /// Without one, each check looks in `/proc`.
    pub watch: Option<Watch>,
    waker: Waker,
}

impl Link {
    pub fn new(header: Option<Header>, inbox: View, outbox: View) -> Box<Self> {
        Box::new(Self {
            header,
            inbox,
            outbox,
            inboxes: None,
            file: None,
            denied: None,
            watch: None,
            waker: Waker::default(),
        })
    }

    /// A link on [`Route::Socket`], to a peer that has not been heard from.
    pub fn awaiting_hello(own: &File, layout: &Layout, peer: Peer) -> Result<Box<Self>> {
        let inbox = Self::stand_in(layout)?;
        let outbox = View::whole(Arc::new(layout.map_ring(own, peer)?));
        Ok(Self::new(None, inbox, outbox))
    }

    /// Private memory in the place of a ring.
    pub fn stand_in(layout: &Layout) -> Result<View> {
        os::map_private(layout.inbox_bytes).map(|memory| View::whole(Arc::new(memory)))
    }
}

impl Known {
    pub fn new(address: &Address, route: Route) -> Self {
        Self {
            locator: address.locator,
            link: None,
            guest: None,
            rank: address.rank,
            route,
            end: None,
            reported: false,
        }
    }

    /// Its slot in this rank's file.
    pub fn slot(&self) -> u32 {
        self.guest.as_ref().map_or(self.rank, |guest| guest.slot)
    }

    /// The slot in its file that this rank may write by, given this rank's number.
    #[inline]
    pub fn our_slot(&self, own: Peer) -> Option<u32> {
        match &self.guest {
            None => Some(own),
            Some(guest) => guest.our_slot.filter(|_| !guest.is_told),
        }
    }

    /// The layout of its file, given that of this rank's.
    pub fn layout<'a>(&'a self, own: &'a Layout) -> &'a Layout {
        self.guest.as_ref().map_or(own, |guest| &guest.layout)
    }

    /// Its rank in its own job, and its token.
    fn identity(&self) -> (Peer, u64) {
        let rank = self.guest.as_ref().map_or(self.rank, |guest| guest.rank);
        (rank, self.locator.token)
    }

    /// Maps the header of its file.
    fn attach(&self, file: &File, own: &Layout) -> Result<Header> {
        let (rank, token) = self.identity();
        Header::attach(file, self.layout(own), rank, token)
    }

    /// Maps that, and its ring for this rank.
    pub fn attach_with_ring(
        &mut self,
        file: &File,
        (own, layout): (&Address, &Layout),
    ) -> Result<(Header, View)> {
        if let Some(guest) = &mut self.guest {
            guest.find_our_slot(file, own.locator.token);
        }
        let unknown = || Error::Unreachable("it has not admitted this rank".into());
        let slot = self.our_slot(own.rank).ok_or_else(unknown)?;
        Header::attach_with_ring(file, self.layout(layout), self.identity(), slot)
    }

    /// Fails if the peer is known to be gone.
    #[inline]
    pub fn check_present(&self) -> Result<()> {
        let Some(end) = self.end else { return Ok(()) };
        let what = match end {
            End::Left(failure) => return Err(failure.map_or(Error::Left, Error::Quit)),
            End::Died => "has died",
            End::Abandoned => "ran another program or closed its shared memory",
            End::Unmapped => "passed shared memory that this rank could not map",
        };
        let pid = self.locator.process.pid;
        Err(Error::Failed(format!("its process ({pid}) {what}")))
    }

    pub fn header(&self) -> Option<&Header> {
        self.link.as_ref()?.header.as_ref()
    }

    /// The file that it handed over.
    pub fn handed_file(&self) -> Result<&File> {
        let why = "there was no descriptor for its shared memory (too many open files)";
        let file = self.link.as_ref().and_then(|link| link.file.as_ref());
        file.ok_or_else(|| Error::Exhausted(why.into()))
    }

    pub fn watch(&self) -> Option<&Watch> {
        self.link.as_ref()?.watch.as_ref()
    }

    /// Whether its watch shows that it lives and still has its file.
    pub fn is_surely_there(&self) -> bool {
        let watch = self.watch().filter(|_| self.route == Route::Proc);
        watch.is_some_and(|watch| watch.open(self.locator.file).is_some())
    }

    /// Whether a hello may still come from it.
    pub fn may_say_hello(&self) -> bool {
        self.route == Route::Socket && self.header().is_none() && !self.reported
    }

    /// How it has closed, if it has said so.
    pub fn goodbye(&self, own: &Header) -> Option<End> {
        let recorded = own.departure().goodbye(self.slot());
        // A guest sets its flag before it records its goodbye, and must keep its slot until then.
        let flagged = || self.header().filter(|_| self.guest.is_none());
        let reason = recorded.or_else(|| flagged()?.departure().reason())?;
        Some(End::Left(Failure::from_number(reason)))
    }

    /// Whether one system call gives a reason to call [`find_end`](Self::find_end).
    pub fn looks_gone(&self) -> bool {
        let Locator { process, file, .. } = self.locator;
        match self.route {
            Route::Proc => file.check(process.pid).is_err_and(|e| !is_shortage(&e)),
            Route::Socket => process::is_vacant(process.pid),
        }
    }

    /// Finds out for certain whether it is gone.
    pub fn find_end(&self, own: &Header) -> Option<End> {
        let Locator { process, file, .. } = self.locator;
        let fate = match self.route {
            Route::Proc => Some(process.examine(file)),
            // A dying process closes its listener only once all of its threads are exiting.
            Route::Socket => match (handover::has_closed(&self.locator), process.is_dead()) {
                (_, true) => Some(Fate::Dead),
                (closed, false) => closed.then_some(Fate::Closed),
            },
        };
        // The flags are read second: a peer sets them before it closes its file or exits.
        self.goodbye(own).or(match fate {
            None | Some(Fate::Holds(_) | Fate::Unknown(_)) => None,
            Some(Fate::Dead) => Some(End::Died),
            Some(Fate::Closed) if self.header().is_some() => Some(End::Abandoned),
            // It closed before it had heard of this rank.
            Some(Fate::Closed) => Some(End::Left(None)),
        })
    }

    /// Runs `work` on its header, which is mapped for the occasion if need be.
    pub fn with_header<T>(&self, layout: &Layout, work: impl FnOnce(&Header) -> T) -> Option<T> {
        if self.link.is_some() || self.route == Route::Socket {
            return self.header().map(work);
        }
        let file = segment::open(&self.locator, None, self.locator.file).ok()??;
        let header = self.attach(&file, layout);
        drop(file);
        header.ok().as_ref().map(work)
    }

    /// Records this rank's goodbye in its header, and wakes it. False if that could not be done.
    pub fn say_goodbye(&mut self, own: &Address, layout: &Layout, reason: u64) -> bool {
        if let Some(guest) = self.guest.as_mut().filter(|it| it.our_slot.is_none())
            && let Ok(Some(file)) = segment::open(&self.locator, None, self.locator.file)
        {
            guest.find_our_slot(&file, own.locator.token);
        }
        let Some(slot) = self.our_slot(own.rank) else {
            return false;
        };
        let record = |header: &Header| {
            header.departure().record_goodbye(slot, reason);
            header.doorbell().raise(ATTENTION).then(|| header.pipe())
        };
        match self.with_header(layout, record) {
            None => return false,
            Some(None) => {}
            Some(Some(_)) if self.link.is_some() => _ = self.wake(),
            Some(Some(pipe)) => _ = Waker::default().wake(&self.locator, None, pipe),
        }
        self.guest.iter_mut().for_each(|guest| guest.is_told = true);
        true
    }

    /// Ends the sleep of a connected peer. False if that must be tried again.
    pub fn wake(&mut self) -> bool {
        if let (Route::Proc, Some(link)) = (self.route, &mut self.link) {
            let pipe = link.header.as_ref().map(Header::pipe);
            let watch = link.watch.as_ref();
            if pipe.is_none_or(|pipe| link.waker.wake(&self.locator, watch, pipe).is_ok()) {
                return true;
            }
        }
        !handover::wake(&self.locator).is_err_and(|error| is_shortage(&error))
    }
}
