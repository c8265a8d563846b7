//! The `self` transport: from a rank to itself, by plain copies.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use slab::Slab;

use crate::{
    Bulk, Capabilities, Config, Driver, Error, Event, Op, Outcome, Pages, Peer, Protection,
    Readiness, Region, Remote, Result, Signal, Span, Token, Transfer, Transport,
};

pub(crate) const DRIVER: Driver = Driver {
    name: "self",
    span: Span::Host,
    options: &[],
    open: |config| Ok(Box::new(Loopback::open(config)?)),
};

/// Past this, one copy from the sender's buffer is cheaper than two through the inbox. An
/// announcement costs about as much as copying this many cached bytes.
const EAGER_LIMIT: usize = 4 << 10;

/// A region's memory. It outlives the region for as long as an import of it is open.
struct Block {
    base: NonNull<u8>,
    len: usize,
    access: Protection,
    /// Tells this region from every other that has had its slot, here or in another transport.
    serial: u64,
    released: bool,
    imports: usize,
    /// What backs an allocation.
    pages: Option<Pages>,
}

struct Loopback {
    rank: Peer,
    /// Random, so that another transport's address and keys are refused.
    identity: u64,
    next_serial: u64,
    /// Indexed by the ids of regions and remotes alike.
    blocks: Slab<Block>,
    inbox: Region,
    /// Non-zero while a doorbell is unreported. A `Box` would claim to be its only pointer.
    rung: Arc<AtomicU64>,
}

// SAFETY: the pointers name memory that this value owns or was lent, and no thread owns that.
unsafe impl Send for Loopback {}

impl Loopback {
    fn open(config: &Config) -> Result<Self> {
        let identity = fastrand::Rng::new().u64(..);
        let mut this = Self {
            rank: config.rank,
            identity,
            next_serial: identity,
            blocks: Slab::new(),
            inbox: Region {
                id: 0,
                base: ptr::null_mut(),
                len: 0,
            },
            rung: Arc::default(),
        };
        this.inbox = this.allocate(config.inbox_bytes)?;
        // The inbox is imported for ever.
        this.blocks[this.inbox.id as usize].imports = 1;
        Ok(this)
    }

    fn insert(
        &mut self,
        base: *mut u8,
        len: usize,
        access: Protection,
        pages: Option<Pages>,
    ) -> Result<Region> {
        let Some(start) = NonNull::new(base).filter(|_| len > 0) else {
            return Err(Error::Invalid("a region cannot be null or empty".into()));
        };
        self.next_serial = self.next_serial.wrapping_add(1);
        let id = self.blocks.insert(Block {
            base: start,
            len,
            access,
            serial: self.next_serial,
            released: false,
            imports: 0,
            pages,
        }) as u64;
        Ok(Region { id, base, len })
    }

    fn check_peer(&self, peer: Peer) -> Result<()> {
        if peer == self.rank {
            return Ok(());
        }
        Err(Error::Unreachable("it reaches only its own rank".into()))
    }

    /// The start of a region whose memory is still there and allows `access`.
    fn base(&self, id: u64, access: Protection) -> Result<*mut u8> {
        match self.blocks.get(id as usize) {
            Some(block) if access == Protection::ReadWrite && block.access == Protection::Read => {
                Err(Error::Invalid("the region is read-only".into()))
            }
            Some(block) if !block.released || block.pages.is_some() => Ok(block.base.as_ptr()),
            _ => Err(Error::Invalid("the region has been released".into())),
        }
    }

    /// Changes a block, and frees it if nothing refers to it any more.
    fn retire(&mut self, id: u64, change: impl FnOnce(&mut Block)) {
        if let Some(block) = self.blocks.get_mut(id as usize) {
            change(block);
            if block.released && block.imports == 0 {
                self.blocks.remove(id as usize);
            }
        }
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
            max_transfer: 1 << 30,
            inline_size: 0,
            line_size: 64,
            rails: 1,
            mapped: true,
            bulk: Bulk::Get,
            get_alignment: 1,
            eager_limit: EAGER_LIMIT,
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
        self.check_peer(peer)?;
        let Region { id, base, len } = self.inbox;
        Ok(Some((
            self.inbox,
            Remote {
                id,
                len,
                mapped: NonNull::new(base),
            },
        )))
    }

    fn notify(&mut self, peer: Peer) {
        if peer == self.rank {
            self.rung.store(1, Ordering::Relaxed);
        }
    }

    fn allocate(&mut self, len: usize) -> Result<Region> {
        let pages = Pages::new(len)?;
        self.insert(pages.base(), len, Protection::ReadWrite, Some(pages))
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Protection) -> Result<Region> {
        self.insert(base, len, access, None)
    }

    unsafe fn release(&mut self, region: Region) {
        self.retire(region.id, |block| block.released = true);
    }

    fn export(&mut self, region: Region, key: &mut Vec<u8>) -> Result<()> {
        let block = self
            .blocks
            .get(region.id as usize)
            .filter(|block| !block.released);
        let block = block.ok_or_else(|| Error::Invalid("the region has been released".into()))?;
        key.extend(region.id.to_le_bytes());
        key.extend(block.serial.to_le_bytes());
        Ok(())
    }

    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        self.check_peer(peer)?;
        let (&[id, serial], []) = key.as_chunks() else {
            return Err(Error::Invalid(format!(
                "a key has 16 bytes, not {}",
                key.len()
            )));
        };
        let id = u64::from_le_bytes(id);
        match self.blocks.get_mut(id as usize) {
            Some(block) if !block.released && block.serial == u64::from_le_bytes(serial) => {
                block.imports += 1;
                Ok(Remote {
                    id,
                    len: block.len,
                    mapped: Some(block.base),
                })
            }
            _ => Err(Error::Invalid("the key names no live region".into())),
        }
    }

    unsafe fn forget(&mut self, remote: Remote) {
        self.retire(remote.id, |block| {
            block.imports = block.imports.saturating_sub(1)
        });
    }

    unsafe fn put(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        self.check_peer(op.peer)?;
        transfer.check()?;
        let target = self.base(transfer.remote.id, Protection::ReadWrite)?;
        // SAFETY: both regions are live and hold their ranges. `copy` lets them overlap.
        unsafe {
            let source = transfer.local.base.add(transfer.local_offset);
            ptr::copy(source, target.add(transfer.remote_offset), transfer.len);
        }
        Ok(Outcome::Done)
    }

    unsafe fn put_signal(
        &mut self,
        op: Op,
        transfer: Option<Transfer>,
        signal: Signal,
    ) -> Result<Outcome> {
        self.check_peer(op.peer)?;
        signal.check()?;
        let block = self.blocks.get(signal.remote.id as usize);
        let Some(base) = block
            .and_then(|block| block.pages.as_ref())
            .map(Pages::base)
        else {
            return Err(Error::Invalid(
                "a signal must lie in allocated memory".into(),
            ));
        };
        if let Some(transfer) = transfer {
            // SAFETY: the caller's contract is that of `put`.
            let _done = unsafe { self.put(op, transfer) }?;
        }
        // SAFETY: the word is aligned, and inside pages that the import keeps mapped.
        let word = unsafe { AtomicU64::from_ptr(base.add(signal.offset).cast()) };
        // Publishes the bytes to whoever loads the word with acquire order.
        word.store(signal.value, Ordering::Release);
        Ok(Outcome::Done)
    }

    unsafe fn get(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        self.check_peer(op.peer)?;
        transfer.check()?;
        let source = self.base(transfer.remote.id, Protection::Read)?;
        let target = self.base(transfer.local.id, Protection::ReadWrite)?;
        // SAFETY: both regions are live and hold their ranges. `copy` lets them overlap.
        unsafe {
            let source = source.add(transfer.remote_offset);
            ptr::copy(source, target.add(transfer.local_offset), transfer.len);
        }
        Ok(Outcome::Done)
    }

    fn flush(&mut self, peer: Peer, _token: Token) -> Result<Outcome> {
        self.check_peer(peer).map(|()| Outcome::Done)
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        if self.rung.load(Ordering::Relaxed) != 0 {
            self.rung.store(0, Ordering::Relaxed);
            events.push(Event::Doorbell(self.rank));
        }
    }

    fn activity(&self) -> Option<NonNull<AtomicU64>> {
        Some(NonNull::from(&*self.rung))
    }

    /// Only the caller can cause an event, so nothing happens while it sleeps and there is no
    /// descriptor to watch.
    fn arm(&mut self) -> Readiness {
        match self.rung.load(Ordering::Relaxed) {
            0 => Readiness::Armed,
            _ => Readiness::Busy,
        }
    }
}
