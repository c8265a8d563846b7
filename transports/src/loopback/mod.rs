//! The `self` transport: from a rank to itself, by plain copies.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::Protection::{Read, ReadWrite};
use crate::common::regions::{Imports, Key, Location, Origin, Regions};
use crate::{
    Capabilities, Config, Driver, Error, Event, Op, Outcome, Pages, Peer, Protection, Readiness,
    Region, Remote, Result, Signal, Span, Token, Transfer, Transport,
};

pub(crate) const DRIVER: Driver = Driver {
    name: "self",
    span: Span::Host,
    options: &[],
    open: |config| Ok(Box::new(Loopback::open(config)?)),
};

/// Past this, one copy from the sender's buffer to a posted receive is cheaper than two through the
/// inbox.
const EAGER_LIMIT: usize = 8 << 10;

/// What backs an allocation. Each import holds it too, so that a mapping outlives its region.
type Backing = Option<Arc<Pages>>;

struct Loopback {
    rank: Peer,
    /// It is random, so that another transport's address and keys are refused.
    identity: u64,
    regions: Regions<Backing>,
    imports: Imports<(Key, Backing)>,
    inboxes: Option<(Region, Remote)>,
    /// It is non-zero while a doorbell is unreported. A `Box` would claim to be its only pointer.
    doorbell: Arc<AtomicU64>,
}

impl Loopback {
    fn open(config: &Config) -> Result<Self> {
        let mut this = Self {
            rank: config.rank,
            identity: fastrand::Rng::new().u64(..),
            regions: Regions::default(),
            imports: Imports::default(),
            inboxes: None,
            doorbell: Arc::default(),
        };
        let (inbox, mut key) = (this.allocate(config.inbox_bytes)?, Vec::new());
        this.export(inbox, &mut key)?;
        this.inboxes = Some((inbox, this.import(config.rank, &key)?));
        Ok(this)
    }

    fn check_peer(&self, peer: Peer) -> Result<()> {
        let other = || Error::Unreachable("it reaches only its own rank".into());
        (peer == self.rank).then_some(()).ok_or_else(other)
    }

    /// The address of a range of an import whose memory is still there and allows `access`.
    fn remote(
        &self,
        peer: Peer,
        (remote, offset): (Remote, usize),
        len: usize,
        access: Protection,
    ) -> Result<*mut u8> {
        self.check_peer(peer)?;
        let (key, backing) = self.imports.of(peer, remote)?;
        let at = key.check(offset, len, access)?;
        match backing {
            Some(pages) => Ok(pages.base().wrapping_add(offset)),
            None => self.regions.resolve(at, len, access),
        }
    }

    /// The local and the remote address of a transfer.
    fn ends(
        &self,
        peer: Peer,
        t: Transfer,
        [here, there]: [Protection; 2],
    ) -> Result<[*mut u8; 2]> {
        let remote = self.remote(peer, (t.remote, t.remote_offset), t.len, there)?;
        let local = Location::new(t.local.id, t.local_offset);
        Ok([self.regions.resolve(local, t.len, here)?, remote])
    }
}

impl Transport for Loopback {
    fn name(&self) -> &'static str {
        DRIVER.name
    }

    fn describe(&self) -> String {
        "copies within one rank".into()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            mapped: true,
            eager_limit: EAGER_LIMIT,
            // The sender is the receiver, and so is never away.
            unattended_gets: false,
            ..Capabilities::PLAIN
        }
    }

    fn address(&self) -> Vec<u8> {
        self.identity.to_le_bytes().into()
    }

    fn reach(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        self.check_peer(peer)?;
        if address != self.identity.to_le_bytes() {
            return Err(Error::Invalid("the address is not this rank's own".into()));
        }
        Ok(())
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        self.reach(peer, address)
    }

    fn inboxes(&mut self, peer: Peer) -> Result<Option<(Region, Remote)>> {
        self.check_peer(peer).map(|()| self.inboxes)
    }

    fn notify(&mut self, peer: Peer) {
        if peer == self.rank {
            self.doorbell.store(1, Ordering::Relaxed);
        }
    }

    fn allocate(&mut self, len: usize) -> Result<Region> {
        let pages = Arc::new(Pages::new(len)?);
        (self.regions).add(pages.base(), len, Origin::Allocated, Some(pages))
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Protection) -> Result<Region> {
        (self.regions).add(base, len, Origin::Registered(access), None)
    }

    unsafe fn release(&mut self, region: Region) {
        self.regions.remove(region.id);
    }

    fn export(&mut self, region: Region, key: &mut Vec<u8>) -> Result<()> {
        (self.regions).export(region.id, self.identity, key, |_, _| {})
    }

    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        self.check_peer(peer)?;
        let (key, _) = Key::decode(key, self.identity)?;
        let local = self.regions.live(key.region)?;
        let (mapped, kept) = (NonNull::new(local.base), (key, local.backing.clone()));
        Ok(self.imports.import(peer, key.len, mapped, kept))
    }

    unsafe fn forget(&mut self, remote: Remote) {
        self.imports.remove(remote.id);
    }

    unsafe fn put(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        let [local, remote] = self.ends(op.peer, transfer, [Read, ReadWrite])?;
        // SAFETY: both regions are live and hold their ranges, which may overlap.
        unsafe { local.copy_to(remote, transfer.len) };
        Ok(Outcome::Done)
    }

    unsafe fn put_signal(
        &mut self,
        op: Op,
        transfer: Option<Transfer>,
        signal: Signal,
    ) -> Result<Outcome> {
        signal.check()?;
        let word = self.remote(op.peer, (signal.remote, signal.offset), 8, ReadWrite)?;
        if self.imports.of(op.peer, signal.remote)?.1.is_none() {
            let text = "a signal must lie in allocated memory";
            return Err(Error::Invalid(text.into()));
        }
        if let Some(transfer) = transfer {
            // SAFETY: the caller's contract is that of `put`.
            let _done = unsafe { self.put(op, transfer) }?;
        }
        // SAFETY: the word is aligned, and inside pages that the import keeps mapped.
        let word = unsafe { AtomicU64::from_ptr(word.cast()) };
        // Publishes the bytes to whoever loads the word with acquire order.
        word.store(signal.value, Ordering::Release);
        Ok(Outcome::Done)
    }

    unsafe fn get(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        let [local, remote] = self.ends(op.peer, transfer, [ReadWrite, Read])?;
        // SAFETY: both regions are live and hold their ranges, which may overlap.
        unsafe { local.copy_from(remote, transfer.len) };
        Ok(Outcome::Done)
    }

    fn flush(&mut self, peer: Peer, _token: Token) -> Result<Outcome> {
        self.check_peer(peer).map(|()| Outcome::Done)
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        if self.doorbell.load(Ordering::Relaxed) != 0 {
            self.doorbell.store(0, Ordering::Relaxed);
            events.push(Event::Doorbell(self.rank));
        }
    }

    fn activity(&self) -> Option<NonNull<AtomicU64>> {
        Some(NonNull::from(&*self.doorbell))
    }

    /// Only the caller can cause an event, so nothing happens while it sleeps and there is no
    /// descriptor to watch.
    fn arm(&mut self) -> Readiness {
        match self.doorbell.load(Ordering::Relaxed) {
            0 => Readiness::Armed,
            _ => Readiness::Busy,
        }
    }
}
