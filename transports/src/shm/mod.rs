//! The `shm` transport: shared memory between the processes and threads of one host.
//!
//! Nothing has a name, so nothing can clash or be left behind. Each rank owns one sparse memory
//! file ([`segment`]) and one pipe ([`wake`]), which peers open through `/proc`. Allocated
//! regions are ranges of the file and are mapped by whoever imports them. Registered regions stay
//! private, and the kernel copies them ([`direct`]). Every operation is complete when it returns.
#![allow(unsafe_code)]

mod address;
mod direct;
mod doorbell;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod os;
mod peers;
mod process;
mod regions;
mod segment;
mod wake;

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{self, AtomicU64, Ordering};

use self::address::{Address, Locator};
use self::direct::{Target, Witness};
use self::peers::Peers;
use self::process::{Handle, Process};
use self::regions::{Key, Place, Regions};
use self::segment::{Header, Layout};
use crate::{
    Bulk, Capabilities, Config, Driver, DriverOption, Error, Event, Op, Outcome, Peer, Protection,
    Readiness, Region, Remote, Result, Signal, Span, Token, Transfer, Transport,
};

const CMA: DriverOption = DriverOption {
    name: "TAGLANE_SHM_CMA",
    choices: &["on", "off"],
    help: "Whether ranks may copy each other's private memory with process_vm_readv and writev",
};

pub(crate) const DRIVER: Driver = Driver {
    name: "shm",
    span: Span::Host,
    options: &[CMA],
    open: |config| Ok(Box::new(Shm::open(config)?)),
};

/// The kernel moves a little under 2 GiB in one call.
const MAX_TRANSFER: usize = 1 << 30;
/// Past this a handshake adds under a tenth, and in return nothing is copied aside.
const EAGER_LIMIT: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Put,
    Get,
}

struct Shm {
    address: Address,
    layout: Layout,
    line_size: usize,
    cma: bool,
    _witness: Witness,
    peers: Peers,
    regions: Regions,
}

impl Shm {
    fn open(config: &Config) -> Result<Self> {
        let cma = match config.option(&CMA) {
            Some("on") | None => true,
            Some("off") => false,
            Some(other) => {
                let name = CMA.name;
                return Err(Error::Unavailable(format!(
                    "{name} must be on or off, not {other:?}"
                )));
            }
        };
        let failed = |what| move |error: io::Error| os::failure(what, &error, Error::Unavailable);
        let layout = Layout::new(config)?;
        let process = Process::current().map_err(failed("use /proc"))?;
        let token = os::random().map_err(failed("draw a random token"))?;
        let pipe = wake::pipe().map_err(failed("open a pipe through /proc"))?;
        let file = os::memory_file().map_err(failed("create a memory file"))?;
        let handle = |file| Handle::of(file).map_err(failed("examine a descriptor"));
        let locator = Locator {
            process,
            file: handle(&file)?,
            token,
        };
        let witness = Witness::new(token)?;
        let header = Header::create(
            &file,
            &layout,
            config.rank,
            token,
            handle(&pipe)?,
            witness.address(),
        )?;
        let line_size = line_size();
        taglane_sys::barrier::accept_fences();
        Ok(Self {
            address: Address::new(config, locator, line_size)?,
            layout,
            line_size,
            cma,
            _witness: witness,
            peers: Peers::new(config.rank, config.size, layout, header, pipe),
            regions: Regions::new(file, layout),
        })
    }

    /// Moves the bytes of a transfer.
    ///
    /// # Safety
    /// As for [`Transport::put`] or [`Transport::get`].
    unsafe fn copy(&mut self, peer: Peer, transfer: Transfer, direction: Direction) -> Result<()> {
        transfer.check()?;
        let known = self.peers.get(peer)?;
        known.check_present()?;
        let Locator { process, token, .. } = known.locator;
        let Transfer {
            local,
            remote_offset,
            len,
            ..
        } = transfer;
        if direction == Direction::Get && !Regions::is_writable(local) {
            return Err(Error::Invalid("the local region is read-only".into()));
        }
        let local = local.base.wrapping_add(transfer.local_offset);
        let remote = match *self.regions.place(peer, transfer.remote)? {
            Place::Mapped(ref mapping) => {
                let remote = mapping.base().as_ptr().wrapping_add(remote_offset);
                let (from, to) = match direction {
                    Direction::Put => (local, remote),
                    Direction::Get => (remote, local),
                };
                // SAFETY: both regions are live, and both ranges were checked against them.
                unsafe { ptr::copy(from, to, len) };
                return Ok(());
            }
            Place::Private {
                writable: false, ..
            } if direction == Direction::Put => {
                return Err(Error::Invalid("the remote region is read-only".into()));
            }
            Place::Private {
                address,
                direct: true,
                ..
            } if self.cma => address + remote_offset as u64,
            Place::Private { .. } => return Err(Error::Denied(format!("{} is off", CMA.name))),
        };
        let link = self.peers.link(peer)?;
        if let Some(denied) = &link.denied {
            return Err(denied.clone());
        }
        let header = link.header.as_ref().ok_or(Error::Left)?;
        let witness = header.witness();
        let target = Target {
            pid: process.pid,
            witness,
            token,
        };
        // SAFETY: the local range is inside a live region that allows this access, and the remote
        // one is inside a region that the peer registered for it.
        let result = unsafe {
            match direction {
                Direction::Put => header
                    .while_open(self.address.rank, || target.write(local, remote, len))
                    .ok_or(Error::Left)?,
                Direction::Get => target.read(local, remote, len),
            }
        };
        result.or_else(|error| self.explain(peer, &error))
    }

    /// Turns the failure of a kernel copy into the error that tells the caller what to do next.
    #[cold]
    fn explain(&mut self, peer: Peer, error: &io::Error) -> Result<()> {
        self.peers.examine(peer);
        self.peers.get(peer)?.check_present()?;
        let text = format!(
            "cannot copy its private memory (process_vm_readv, process_vm_writev): {error}"
        );
        Err(match error.raw_os_error() {
            Some(libc::ENOMEM) => Error::Exhausted(text),
            // The range is not mapped, or is device memory that the kernel cannot pin. Either way
            // its owner can still be asked for the bytes, and other ranges are not affected.
            Some(libc::EFAULT) => Error::Denied(text),
            _ => self
                .peers
                .link(peer)?
                .denied
                .insert(Error::Denied(text))
                .clone(),
        })
    }
}

/// Whether this is the process that opened the transport, rather than a forked child.
fn is_owner(address: &Address) -> bool {
    std::process::id() == address.locator.process.pid
}

fn line_size() -> usize {
    if cfg!(target_arch = "x86_64") {
        return 64;
    }
    let path = "/sys/devices/system/cpu/cpu0/cache/index0/coherency_line_size";
    match std::fs::read_to_string(path) {
        Ok(text) if text.trim() == "64" => 64,
        _ => 128,
    }
}

impl Drop for Shm {
    fn drop(&mut self) {
        // No hole is punched: peers may still be reading, and the last mapping frees the file.
        if is_owner(&self.address) {
            self.peers.leave();
        }
    }
}

impl Transport for Shm {
    fn name(&self) -> &'static str {
        DRIVER.name
    }

    fn describe(&self) -> String {
        let cma = if self.cma { "on" } else { "off" };
        format!(
            "shared memory (memfd), {}-byte lines, cross-memory attach {cma}",
            self.line_size
        )
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_transfer: MAX_TRANSFER,
            inline_size: 0,
            line_size: self.line_size,
            rails: 1,
            mapped: true,
            bulk: Bulk::Copy,
            get_alignment: 1,
            eager_limit: EAGER_LIMIT,
        }
    }

    fn address(&self) -> Vec<u8> {
        self.address.encode()
    }

    fn reach(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        let address = Address::decode(address)?;
        self.address.check_path(&address)?;
        if address.rank != peer {
            return Err(Error::Invalid(format!(
                "the address is that of rank {}",
                address.rank
            )));
        }
        self.peers.learn(peer, address.locator)
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        self.reach(peer, address)?;
        if self.peers.get(peer)?.link.is_some() {
            return Ok(());
        }
        let (header, outbox) = self.peers.attach(peer)?;
        let local = self.regions.inbox(peer)?;
        let remote = self.regions.import(peer, Place::Mapped(outbox), local.len);
        self.peers.connect(peer, header, (local, remote))
    }

    fn inboxes(&mut self, peer: Peer) -> Result<Option<(Region, Remote)>> {
        Ok(Some(self.peers.link(peer)?.inboxes))
    }

    fn notify(&mut self, peer: Peer) {
        self.peers.ring(peer);
    }

    fn hint(&mut self, rank: Peer) -> Option<&atomic::AtomicU64> {
        self.peers.header_of(rank).map(Header::hint)
    }

    fn allocate(&mut self, len: usize) -> Result<Region> {
        self.regions.allocate(len)
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Protection) -> Result<Region> {
        Regions::register(base, len, access)
    }

    unsafe fn release(&mut self, region: Region) {
        self.regions.release(region, || is_owner(&self.address));
    }

    fn export(&mut self, region: Region, key: &mut Vec<u8>) -> Result<()> {
        self.regions
            .export(region, self.address.locator.token, self.cma, key)
    }

    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        self.peers.link(peer)?;
        let key = Key::decode(key, self.peers.get(peer)?.locator.token)?;
        let place = match key.private() {
            Some(place) => place,
            None => match self.peers.open(peer)? {
                Some(file) => key.map(&file, &self.layout)?,
                None => return self.peers.get(peer)?.check_present().and(Err(Error::Left)),
            },
        };
        Ok(self.regions.import(peer, place, key.len))
    }

    unsafe fn forget(&mut self, remote: Remote) {
        self.regions.forget(remote);
    }

    unsafe fn put(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        // SAFETY: the contract is the caller's own.
        unsafe { self.copy(op.peer, transfer, Direction::Put) }?;
        self.peers.nudge(op.peer);
        Ok(Outcome::Done)
    }

    unsafe fn put_signal(
        &mut self,
        op: Op,
        transfer: Option<Transfer>,
        signal: Signal,
    ) -> Result<Outcome> {
        signal.check()?;
        let Place::Mapped(mapping) = self.regions.place(op.peer, signal.remote)? else {
            return Err(Error::Invalid(
                "a signal must lie in allocated memory".into(),
            ));
        };
        let word = mapping.base().as_ptr().wrapping_add(signal.offset);
        match transfer {
            // SAFETY: the contract is the caller's own.
            Some(transfer) => unsafe { self.copy(op.peer, transfer, Direction::Put) }?,
            None => self.peers.get(op.peer)?.check_present()?,
        }
        // SAFETY: the word is aligned, and inside a mapping that lasts until `forget`.
        let word = unsafe { AtomicU64::from_ptr(word.cast()) };
        // Publishes the bytes to whoever loads the word with acquire order.
        word.store(signal.value, Ordering::Release);
        self.peers.nudge(op.peer);
        Ok(Outcome::Done)
    }

    unsafe fn get(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        // SAFETY: the contract is the caller's own.
        unsafe { self.copy(op.peer, transfer, Direction::Get) }.map(|()| Outcome::Done)
    }

    fn flush(&mut self, peer: Peer, _token: Token) -> Result<Outcome> {
        // Every put has ended with a full fence already.
        self.peers
            .get(peer)?
            .check_present()
            .map(|()| Outcome::Done)
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        self.peers.progress(events);
    }

    fn activity(&self) -> Option<NonNull<AtomicU64>> {
        Some(NonNull::from(self.peers.header.doorbell().summary))
    }

    fn check_peers(&mut self) {
        self.peers.check();
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.peers.pipe.as_raw_fd())
    }

    fn arm(&mut self) -> Readiness {
        self.peers.arm()
    }

    fn fence_peers(&mut self) -> bool {
        taglane_sys::barrier::fence_everyone()
    }

    fn disarm(&mut self) {
        self.peers.header.doorbell().disarm();
    }
}
