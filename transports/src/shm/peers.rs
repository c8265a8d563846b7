//! The table of a rank's peers: connecting, waking, noticing their end and announcing its own.

use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use taglane_sys::is_shortage;
use taglane_sys::reserve::{self, Brief};

use super::address::{Address, Route};
use super::doorbell::{ATTENTION, NOTIFIED, POLL};
use super::guests::GuestSlots;
use super::handover::{self, Mailbox, Note};
use super::os;
use super::peer::{End, Known, Link};
use super::permit::Permit;
use super::segment::{self, Header, Layout};
use super::views::Views;
use super::wake;
use super::watch::{Watch, Watches};
use crate::common::peers::{PeerTable, not_connected};
use crate::{Closed, Error, Event, Failure, Peer, Readiness, Recall, Result};

/// Each call of `check` looks at this many peers, in turn. That finds what no descriptor
/// tells: the end of a peer that was never used, and one that has run another program. More would
/// find those sooner in a large job, and each that has no watch costs some 20 microseconds in `/proc`.
const EXAMINED_PER_CHECK: usize = 2;

/// While a hello may come, one poll in this many looks for it. The system call then adds about a
/// nanosecond to each poll, and a first message waits a few microseconds.
const POLLS_PER_LOOK: u32 = 256;

/// How long closing waits for a peer's write before it says that memory is still in use. The
/// longest write, of a gibibyte, takes less. A shorter wait would leak memory needlessly.
const WRITER_PATIENCE: Duration = Duration::from_secs(1);

/// How long closing sleeps between two looks at a peer.
const NAP: Duration = Duration::from_micros(200);

/// What a shortage kept this rank from doing for a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Retry {
    WakeUp,
    Hello,
}

/// The things of this rank's that its peers use.
pub struct Own {
    pub address: Address,
    pub layout: Layout,
    pub file: Arc<File>,
    pub header: Header,
    pub pipe: File,
}

pub struct Peers {
    pub own: Own,
    mailbox: Mailbox,
    known: PeerTable<Known>,
    guests: GuestSlots,
    /// What must be tried again.
    retries: Vec<(Peer, Retry)>,
    /// Whether `arm` has been called, with no event or `disarm` since.
    armed: bool,
    watches: Watches,
    /// The inboxes in this rank's own file, of which one mapping holds several hundred.
    inboxes: Views,
    /// Which peer is examined next.
    turn: usize,
    polls: u32,
}

impl Peers {
    pub fn new(own: Own, mailbox: Mailbox, watches: Watches, size: u32) -> Self {
        Self {
            own,
            mailbox,
            known: PeerTable::new(size),
            guests: GuestSlots::default(),
            retries: Vec::new(),
            armed: false,
            watches,
            inboxes: Views::default(),
            turn: 0,
            polls: 0,
        }
    }

    pub fn get(&self, peer: Peer) -> Result<&Known> {
        self.known.get(peer).ok_or_else(|| not_connected(peer))
    }

    /// This rank's header, or a connected peer's.
    pub fn header_of(&self, rank: Peer) -> Option<&Header> {
        match rank == self.own.address.rank {
            true => Some(&self.own.header),
            false => self.known.get(rank)?.header(),
        }
    }

    pub fn link(&mut self, peer: Peer) -> Result<&mut Link> {
        let link = self.known.connected(peer)?.link.as_deref_mut();
        link.ok_or_else(|| not_connected(peer))
    }

    /// Starts to watch a peer.
    pub fn learn(&mut self, address: &Address) -> Result<()> {
        let new = Known::new(address, self.own.address.route_to(address)?);
        if let Some(known) = self.known.get_mut(new.rank) {
            if known.locator != new.locator {
                if known.link.is_some() || known.end.is_some() {
                    return Err(Error::Invalid("it already has another address".into()));
                }
                *known = new;
            }
            return Ok(());
        }
        if self.known.is_guest(new.rank) {
            let (rank, ranks) = (new.rank, self.known.ranks());
            return Err(Error::Invalid(format!(
                "a job of {ranks} has no rank {rank}"
            )));
        }
        if new.may_say_hello() {
            self.own.header.doorbell().set_poll(true);
        }
        if self.own.header.departure().has_goodbye(new.rank) {
            self.notify_self();
        }
        self.known.entry(new.rank, || new);
        Ok(())
    }

    /// Starts to watch a guest, and gives it a slot.
    pub fn learn_guest(&mut self, peer: Peer, address: &Address) -> Result<()> {
        let own = &self.own;
        own.address.check_guest(address)?;
        match self.known.get(peer) {
            Some(known) if known.locator == address.locator => return Ok(()),
            Some(_) => return Err(Error::Invalid("it already has another address".into())),
            None => {}
        }
        let guest = (self.guests).assign((&own.file, &own.layout), peer, address)?;
        let known = self.known.entry(peer, || Known::new(address, Route::Proc));
        (known.rank, known.guest) = (peer, Some(Box::new(guest)));
        Ok(())
    }

    /// Says goodbye to a guest.
    pub fn disconnect(&mut self, peer: Peer) {
        if let Some(known) = self.known.get_mut(peer) {
            known.say_goodbye(&self.own.address, &self.own.layout, Failure::number(None));
        }
    }

    /// Whether a guest can be dismissed: it writes no more, and that has been reported.
    pub fn has_reported(&self, peer: Peer) -> bool {
        self.known.get(peer).is_none_or(|known| known.reported)
    }

    /// Forgets such a guest, and gives its link.
    pub fn dismiss(&mut self, peer: Peer) -> Option<Box<Link>> {
        let (known, own) = (self.known.remove(peer)?, &self.own);
        self.retries.retain(|retry| retry.0 != peer);
        own.header.departure().clear(known.slot());
        (self.guests).free((&own.file, &own.layout), known.guest.as_deref()?);
        known.link
    }

    /// Opens a peer's file, or gives `None` and sees to its [`Event::PeerGone`].
    pub fn open(&mut self, peer: Peer) -> Result<Option<Brief<File>>> {
        self.open_by(peer, None)
    }

    /// The same for a peer that may have no link yet to hold its watch.
    fn open_by(&mut self, peer: Peer, watch: Option<&Watch>) -> Result<Option<Brief<File>>> {
        let known = &self.known[peer];
        if known.end.is_some() {
            return Ok(None);
        }
        let file = segment::open(&known.locator, watch.or(known.watch()), known.locator.file)?;
        if file.is_none() {
            self.examine(known.rank);
        }
        Ok(file)
    }

    /// Runs `work` on a connected peer's file.
    pub fn with_file<T>(&mut self, peer: Peer, work: impl FnOnce(&File) -> Result<T>) -> Result<T> {
        if self.get(peer)?.route == Route::Proc {
            return match self.open(peer)? {
                Some(file) => work(&file),
                None => self.known[peer].check_present().and(Err(Error::Left)),
            };
        }
        self.await_hello(peer);
        self.known[peer].check_present()?;
        work(self.known[peer].handed_file()?)
    }

    /// Gives a peer its link, if it has none.
    pub fn connect(&mut self, peer: Peer) -> Result<()> {
        self.await_hello(peer);
        let (watch, layout) = (self.new_watch(peer), self.own.layout);
        if let Some(link) = &mut self.known[peer].link {
            link.watch = link.watch.take().or(watch);
            return Ok(());
        }
        let mut link = match self.known[peer].route {
            Route::Socket => {
                let link = Link::awaiting_hello(&self.own.file, &layout, peer)?;
                let failed = |e| os::failure("pass it shared memory", &e, Error::Unreachable);
                let sent = self
                    .check_for_descriptor()
                    .and_then(|()| self.say_hello(peer));
                sent.map_err(failed)?;
                link
            }
            Route::Proc => {
                let (header, outbox) = match self.open_by(peer, watch.as_ref())? {
                    Some(file) => {
                        let own = (&self.own.address, &layout);
                        let (header, ring) = self.known[peer].attach_with_ring(&file, own)?;
                        (Some(header), ring)
                    }
                    None => (None, Link::stand_in(&layout)?),
                };
                let own = (self.own.address.rank, &*self.own.file);
                let at = layout.back_ring(own.1, self.known[peer].slot())?;
                // Connections may use the mappings that regions must leave free.
                let inbox = (self.inboxes).map_if(|| Ok(()), own, at, layout.inbox_bytes)?;
                Link::new(header, inbox, outbox)
            }
        };
        link.watch = watch;
        self.known[peer].link = Some(link);
        Ok(())
    }

    /// Asks the kernel to tell of a peer's death, unless it will already. Should the peer's id have
    /// been taken over just now, its turn in `check` shows that.
    fn new_watch(&self, peer: Peer) -> Option<Watch> {
        let (known, own) = (&self.known[peer], self.own.address.locator.process);
        let is_needed = known.watch().is_none() && known.locator.process != own;
        is_needed.then(|| self.watches.add(peer, known.locator.process.pid))?
    }

    /// Fails if even the spare descriptors are gone, a shortage that no peer can end.
    fn check_for_descriptor(&self) -> io::Result<()> {
        reserve::open(|| self.own.pipe.try_clone()).map(drop)
    }

    /// Hands this rank's file to a peer, now or when a shortage has passed.
    fn say_hello(&mut self, peer: Peer) -> io::Result<()> {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset};
        let locator = self.known[peer].locator;
        match handover::send_hello(&self.own.address, &locator, &self.own.file) {
            Err(error) if is_shortage(&error) => self.retry_later(peer, Retry::Hello),
            Err(e) if matches!(e.kind(), ConnectionRefused | ConnectionReset | BrokenPipe) => {
                self.examine(peer)
            }
            sent => return sent,
        }
        Ok(())
    }

    /// Looks whether a peer's hello has come, if it is due.
    fn await_hello(&mut self, peer: Peer) {
        if self.known[peer].may_say_hello() {
            self.read_mail();
        }
    }

    /// Takes in the notes that have come. False if some had to be left.
    #[cold]
    fn read_mail(&mut self) -> bool {
        if !self.mailbox.has_mail() {
            return true;
        }
        // This may take a wake-up from the listener just before the caller sleeps.
        wake::signal(&self.own.pipe);
        let (mut mailbox, token) = (
            std::mem::take(&mut self.mailbox),
            self.own.address.locator.token,
        );
        let complete = mailbox.read(token, |note| self.handle_note(note));
        self.mailbox = mailbox;
        complete
    }

    fn handle_note(&mut self, note: Note) {
        let peer = note.0.rank;
        if self.learn(&note.0).is_err() {
            return;
        }
        if note.file().is_none() {
            let reason = Failure::number(note.failure());
            self.own.header.departure().record_goodbye(peer, reason);
            return self.notify_self();
        }
        if !self.known[peer].may_say_hello() {
            return;
        }
        let is_first = self.known[peer].link.is_none();
        if self.map_hello(peer, note).is_err() {
            self.known[peer].end = Some(End::Unmapped);
            self.notify_self();
        }
        // The peer writes and then looks for this answer, and this rank answers and then reads. So
        // whatever the peer wrote while it could not use the doorbell is read after this one.
        if is_first && self.known[peer].end.is_none() {
            let _ = self.say_hello(peer);
        }
        self.notify_from(peer);
    }

    fn map_hello(&mut self, peer: Peer, note: Note) -> Result<()> {
        let (known, layout) = (&mut self.known[peer], &self.own.layout);
        let file = note.file().ok_or_else(|| not_connected(peer))?;
        let header = Header::attach(file, layout, known.rank, known.locator.token)?;
        let inbox = layout.map_ring(file, self.own.address.rank)?;
        let link = match &mut known.link {
            Some(link) => link,
            link => link.insert(Link::awaiting_hello(&self.own.file, layout, known.rank)?),
        };
        let replaced = link.inbox.replace(inbox);
        replaced.map_err(os::exhausted("map", layout.inbox_bytes))?;
        if header.departure().is_closed() && self.own.header.doorbell().raise(ATTENTION) {
            wake::signal(&self.own.pipe);
        }
        (link.header, link.file) = (Some(header), note.keep_file());
        Ok(())
    }

    pub fn notify(&mut self, peer: Peer) {
        let known = self.known.get(peer);
        if let Some(slot) = known.and_then(|known| known.our_slot(self.own.address.rank)) {
            self.wake_if(peer, |header| header.doorbell().notify(slot));
        }
    }

    /// Wakes a peer, if it sleeps, for a put that has landed.
    pub fn wake_for_put(&mut self, peer: Peer) {
        self.wake_if(peer, |header| header.doorbell().claim_wake_up());
    }

    fn wake_if(&mut self, peer: Peer, must_wake: impl FnOnce(&Header) -> bool) {
        if self.known.get(peer).is_none() {
            return;
        }
        if self.known[peer].header().is_none() {
            // Pairs with the peer's answer in `handle_note`.
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            self.await_hello(peer);
        }
        let known = &mut self.known[peer];
        if known.header().is_some_and(must_wake) && !known.wake() {
            self.retry_later(peer, Retry::WakeUp);
        }
    }

    fn retry_later(&mut self, peer: Peer, retry: Retry) {
        if !self.retries.contains(&(peer, retry)) {
            self.retries.push((peer, retry));
            self.own.header.doorbell().set_poll(true);
        }
    }

    /// Tries again what a shortage prevented, and takes in the notes that have come.
    fn catch_up(&mut self) {
        for (peer, retry) in std::mem::take(&mut self.retries) {
            match retry {
                _ if self.known[peer].end.is_some() => {}
                Retry::WakeUp if self.known[peer].wake() => {}
                Retry::WakeUp => self.retry_later(peer, retry),
                Retry::Hello => {
                    let _ = self.say_hello(peer);
                    if !self.retries.contains(&(peer, retry)) {
                        self.notify_from(peer);
                    }
                }
            }
        }
        self.read_mail();
    }

    fn notify_from(&self, from: Peer) {
        if self.own.header.doorbell().notify(from) {
            wake::signal(&self.own.pipe);
        }
    }

    fn notify_self(&self) {
        if self.own.header.doorbell().raise(ATTENTION) {
            wake::signal(&self.own.pipe);
        }
    }

    /// Finds out for certain whether a peer is gone.
    #[cold]
    pub fn examine(&mut self, peer: Peer) {
        let known = self.known.get_mut(peer);
        if let Some(known) = known.filter(|known| known.end.is_none()) {
            known.end = known.find_end(&self.own.header);
            if known.end.is_some() {
                self.notify_self();
            }
        }
    }

    /// Looks for ends that nobody announced.
    pub fn check(&mut self) {
        reserve::refill();
        self.catch_up();
        while let Some(peer) = self.watches.next_ended() {
            // A watch tells only once. If this look proves nothing, each check looks again.
            self.link(peer).map(|link| link.watch = None).ok();
            self.examine(peer);
        }
        let (own, count) = (self.own.address.locator.process, self.known.iter().count());
        self.turn = (self.turn + EXAMINED_PER_CHECK) % count.max(1);
        for index in 0..count {
            let Some(known) = self.known.nth(index).map(|peer| &self.known[peer]) else {
                break;
            };
            let has_turn = (index + count - self.turn) % count < EXAMINED_PER_CHECK;
            let is_unwatched = known.link.is_some() && known.watch().is_none();
            let looks_gone = || match has_turn {
                true => !known.is_surely_there(),
                false => is_unwatched && known.locator.process != own && known.looks_gone(),
            };
            match known.end {
                None if known.goodbye(&self.own.header).is_some() || looks_gone() => {
                    self.examine(known.rank)
                }
                Some(_) if !known.reported => self.notify_self(),
                _ => {}
            }
        }
        let expecting =
            !self.retries.is_empty() || self.known.iter().any(|(_, known)| known.may_say_hello());
        self.own.header.doorbell().set_poll(expecting);
    }

    pub fn progress(&mut self, events: &mut Vec<Event>) {
        let summary = self.own.header.doorbell().take();
        if summary & POLL != 0 {
            self.polls = self.polls.wrapping_add(1);
            if self.polls.is_multiple_of(POLLS_PER_LOOK) {
                self.catch_up();
            }
        }
        if summary & !POLL == 0 {
            return;
        }
        // Ends are marked first and reported last, so that no doorbell is left behind one.
        let may_report = summary & ATTENTION != 0 && self.mark_ends();
        let before = events.len();
        let groups = if summary & ATTENTION != 0 {
            NOTIFIED
        } else {
            summary
        };
        self.own.header.doorbell().answer(groups, |slot| {
            if let Some(peer) = self.guests.peer_in(&self.own.layout, slot)
                && !self.known.get(peer).is_some_and(|known| known.reported)
            {
                events.push(Event::Doorbell(peer));
            }
        });
        if may_report {
            for (_, known) in self.known.iter_mut().filter(|(_, known)| !known.reported) {
                if let Err(error) = known.check_present() {
                    known.reported = true;
                    events.push(Event::PeerGone(known.rank, error));
                }
            }
        }
        self.armed &= events.len() == before;
    }

    /// Marks the peers that have left. False while the hello of one that has ended may be unread.
    #[cold]
    fn mark_ends(&mut self) -> bool {
        let mut unheard = false;
        for (_, known) in self.known.iter_mut() {
            known.end = known.end.or_else(|| known.goodbye(&self.own.header));
            unheard |= known.end.is_some() && known.may_say_hello();
        }
        let complete = !unheard || self.read_mail();
        // A goodbye that was only just read shows that a peer taken for dead had closed first.
        for (_, known) in self
            .known
            .iter_mut()
            .filter(|(_, known)| unheard && !known.reported)
        {
            known.end = (known.end).map(|end| known.goodbye(&self.own.header).unwrap_or(end));
        }
        complete
    }

    pub fn listener(&self) -> Option<RawFd> {
        self.mailbox.descriptor()
    }

    pub fn arm(&mut self) -> Readiness {
        self.catch_up();
        wake::drain(&self.own.pipe);
        let again = std::mem::replace(&mut self.armed, true);
        match self.own.header.doorbell().arm(again) {
            false => Readiness::Busy,
            true if self.retries.is_empty() && !self.mailbox.has_unread() => Readiness::Armed,
            // Come back soon, to try those again.
            true => Readiness::Unarmed,
        }
    }

    pub fn disarm(&mut self) {
        self.armed = false;
        self.own.header.doorbell().disarm();
    }

    /// Tells every peer that this rank has closed. One that cannot be told finds out by `check`.
    pub fn leave(&mut self, failure: Option<Failure>) {
        let reason = Failure::number(failure);
        self.own.header.departure().close(reason);
        // A hello carries this rank's messages, so it is sent however long a full queue takes.
        self.catch_up();
        let is_hello = |&(_, retry): &(Peer, Retry)| retry == Retry::Hello;
        while self.retries.iter().any(is_hello) && self.check_for_descriptor().is_ok() {
            std::thread::sleep(10 * NAP);
            self.check();
        }
        let Own {
            address,
            layout,
            header: own,
            ..
        } = &self.own;
        for (_, known) in self.known.iter_mut() {
            // A guest that has only disconnected lives on, and waits for this.
            let has_ended = known.end.is_some() || own.departure().has_goodbye(known.slot());
            if (known.guest.is_some() || !has_ended)
                && !known.say_goodbye(address, layout, reason)
                && known.route == Route::Socket
            {
                _ = handover::send_goodbye(address, &known.locator, failure);
            }
        }
    }

    /// After [`leave`](Self::leave), makes sure that no peer still writes to private memory.
    pub fn end_writes(&mut self) -> Closed {
        let began = Instant::now();
        let ranks = (0..self.known.ranks()).map(|peer| (peer, peer));
        let guests = self.known.iter().filter(|(_, known)| known.guest.is_some());
        let guests = Vec::from_iter(guests.map(|(peer, known)| (peer, known.slot())));
        for (peer, slot) in ranks.chain(guests) {
            while self.own.header.departure().is_written_by(slot) && !self.revoke_write(peer) {
                if began.elapsed() >= WRITER_PATIENCE {
                    return Closed::InUse(format!("rank {peer} has not finished a put"));
                }
                std::thread::sleep(NAP);
            }
        }
        Closed::Released
    }

    /// Makes sure that a peer never again writes a buffer that was lent to it. False if it is
    /// writing, and has neither finished nor died in some time.
    pub fn end_loan(&mut self, peer: Peer, ticket: Option<Permit>) -> bool {
        let (own, mut began) = (&self.own.header, None);
        while let Some(ticket) =
            ticket.filter(|ticket| ticket.recall(own.permits()) == Recall::Busy)
        {
            let end = |known: &Known| known.end.or_else(|| known.find_end(own));
            if self.get(peer).ok().and_then(end).is_some() {
                ticket.void(own.permits());
            } else if began.get_or_insert_with(Instant::now).elapsed() >= WRITER_PATIENCE {
                return false;
            } else {
                std::thread::sleep(NAP);
            }
        }
        true
    }

    /// Says whether a peer's write has ended with the peer, or can no longer begin.
    fn revoke_write(&mut self, peer: Peer) -> bool {
        let Ok(known) = self.get(peer) else {
            return false;
        };
        let revoked = known.with_header(&self.own.layout, Header::revoke_write);
        revoked.is_some() && known.locator.process.is_stopped()
            || matches!(
                known.find_end(&self.own.header),
                Some(End::Died | End::Abandoned)
            )
    }
}
