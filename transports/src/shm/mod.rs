//! The `shm` transport: shared memory between the processes and threads of one host.
//!
//! Nothing has a name, so nothing can clash or be left behind. Each rank owns one sparse memory
//! file ([`segment`]) and one pipe ([`wake`]), which peers open through a descriptor of its
//! process ([`watch`]) or through `/proc`. Where that is not allowed, the file is passed over a socket ([`handover`]). Allocated
//! regions are ranges of the file and are mapped by whoever imports them. Registered regions stay
//! private, and the kernel copies them ([`direct`]), unless they are buffers in the heap, which are
//! mapped too ([`loans`]). Every operation is complete when it returns.
#![allow(unsafe_code)]

mod address;
mod departure;
mod direct;
mod doorbell;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod guests;
mod handover;
mod loans;
mod os;
mod peer;
mod peer_heaps;
mod peers;
mod permit;
mod process;
mod ration;
mod regions;
mod rings;
mod segment;
mod views;
mod wake;
mod watch;
mod yama;

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{self, AtomicU64, Ordering};

use taglane_sys::memory::Mapping;
use taglane_sys::{Errno, errno, reserve};

use self::address::{Address, Locator};
use self::direct::{Target, TokenPage};
use self::handover::Mailbox;
use self::peer::Known;
use self::peers::{Own, Peers};
use self::process::{Handle, Process};
use self::regions::{Backing, Key, Loan, Regions};
use self::segment::{Header, Layout};
use self::watch::Watches;
use crate::{
    Bulk, Capabilities, Closed, Config, Driver, DriverOption, Error, Event, Failure, Heap,
    Identity, MAX_RANGES, Op, Outcome, Peer, Protection, Readiness, Recall, Region, Remote, Result,
    Signal, Span, Token, Transfer, Transport,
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

/// Past this a handshake adds under a tenth, and in return nothing is copied aside.
const EAGER_LIMIT: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Put,
    Get,
}

struct Shm {
    line_size: usize,
    cma: bool,
    /// Its file has slots for guests.
    has_guests: bool,
    /// It is there until the transport closes.
    token_page: Option<TokenPage>,
    /// Why it is going to close, unless that is in good order.
    failure: Option<Failure>,
    _reserve: reserve::Claim,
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
        let token = taglane_sys::process::random().map_err(failed("draw a random token"))?;
        let pipe = wake::pipe().map_err(failed("open a pipe through /proc"))?;
        let file = taglane_sys::file::in_memory().map_err(failed("create a memory file"))?;
        let watches = Watches::new().map_err(failed("create an epoll set"))?;
        let handle = |file| Handle::of(file).map_err(failed("examine a descriptor"));
        let (mailbox, socket) = Mailbox::open();
        let locator = Locator {
            process,
            file: handle(&file)?,
            token,
            socket,
        };
        let token_page = TokenPage::new(token)?;
        let header = Header::create(
            &file,
            &layout,
            config.rank,
            token,
            handle(&pipe)?,
            token_page.address(),
        )?;
        let line_size = taglane_sys::cache::line_size();
        let own = Own {
            address: Address::new(config, locator, line_size)?,
            layout,
            file: Arc::new(file),
            header,
            pipe,
        };
        Ok(Self {
            line_size,
            cma,
            has_guests: config.job.is_some(),
            token_page: Some(token_page),
            failure: None,
            _reserve: reserve::Claim::stake(),
            regions: Regions::new(config.rank, Arc::clone(&own.file), layout),
            peers: Peers::new(own, mailbox, watches, config.size),
        })
    }

    /// Starts to watch a peer.
    fn learn(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        let address = Address::decode(address)?;
        if peer >= self.peers.own.layout.ranks && self.has_guests {
            return self.peers.learn_guest(peer, &address);
        }
        if address.rank != peer {
            self.peers.own.address.route_to(&address)?;
            let rank = address.rank;
            return Err(Error::Invalid(format!(
                "the address is that of rank {rank}"
            )));
        }
        self.peers.learn(&address)
    }

    /// Moves the bytes of a transfer.
    ///
    /// # Safety
    /// As for [`Transport::put`] or [`Transport::get`].
    unsafe fn copy(&mut self, peer: Peer, transfer: Transfer, direction: Direction) -> Result<()> {
        transfer.check()?;
        let known = self.peers.get(peer)?;
        known.check_present()?;
        let Transfer {
            local,
            remote_offset,
            len,
            ..
        } = transfer;
        if direction == Direction::Get && !self.regions.is_writable(local) {
            return Err(Error::Invalid("the local region is read-only".into()));
        }
        let local = local.base.wrapping_add(transfer.local_offset);
        let remote = match *self.regions.imports.of(peer, transfer.remote)? {
            Backing::Mapped(ref view) => {
                let remote = view.base().as_ptr().wrapping_add(remote_offset);
                let (from, to) = match direction {
                    Direction::Put => (local, remote),
                    Direction::Get => (remote, local),
                };
                // SAFETY: both regions are live, and both ranges were checked against them.
                unsafe { ptr::copy(from, to, len) };
                return Ok(());
            }
            Backing::Lent(ref view, ticket) => {
                let remote = view.base().as_ptr().wrapping_add(remote_offset);
                let lender = known.header().ok_or_else(unanswered)?;
                // SAFETY: as above.
                let copy = |from, to| unsafe { loans::copy(from, to, len) };
                if direction == Direction::Get {
                    copy(remote, local);
                    return loans::check_read(lender);
                }
                let is_last = remote_offset + len == transfer.remote.len;
                let ticket = ticket.ok_or_else(read_only)?;
                return match ticket.while_open(lender.permits(), is_last, || copy(local, remote)) {
                    true => Ok(()),
                    false => Err(Error::Denied("it has taken its buffer back".into())),
                };
            }
            Backing::Private {
                writable: false, ..
            } if direction == Direction::Put => return Err(read_only()),
            Backing::Private {
                address,
                direct: true,
                ..
            } if self.cma => address + remote_offset as u64,
            Backing::Private { .. } => return Err(self.deny_for_good(peer, cma_is_off())),
        };
        let (target, header) = target_of(known)?;
        if direction == Direction::Get {
            // SAFETY: the local range is inside a live region that may be written.
            let result = unsafe { target.read(local, remote, len) };
            return result.or_else(|error| self.explain(peer, &error));
        }
        let (own, mut done) = (&self.peers.own, 0);
        let slot = known.our_slot(own.address.rank).ok_or(Error::Left)?;
        while done < len {
            let range = own.header.prepare_write(remote + done as u64, len - done);
            // SAFETY: the remote range is inside a region that the peer registered for writing.
            let write = || unsafe { target.write(local.wrapping_add(done), len - done, range) };
            match header.departure().while_open(slot, write) {
                Some(Ok(moved)) => done += moved,
                Some(Err(error)) => return self.explain(peer, &error),
                None => {
                    let failure = header.departure().reason().and_then(Failure::from_number);
                    return Err(failure.map_or(Error::Left, Error::Quit));
                }
            }
        }
        Ok(())
    }

    /// Turns the failure of a kernel copy into the error that tells the caller what to do next.
    #[cold]
    fn explain(&mut self, peer: Peer, error: &io::Error) -> Result<()> {
        self.peers.examine(peer);
        self.peers.get(peer)?.check_present()?;
        let text = format!(
            "cannot copy its private memory (process_vm_readv, process_vm_writev): {error}"
        );
        Err(match errno(error) {
            Some(Errno::NOMEM) => Error::Exhausted(text),
            // The range is not mapped, or is device memory that the kernel cannot pin. Either way
            // its owner can still be asked for the bytes, and other ranges are not affected.
            Some(Errno::FAULT) => Error::Denied(text),
            _ => self.deny_for_good(peer, Error::Denied(text)),
        })
    }

    /// Remembers why none of a peer's private memory can be copied.
    #[cold]
    fn deny_for_good(&mut self, peer: Peer, denial: Error) -> Error {
        (self.peers.link(peer))
            .map_or_else(|error| error, |link| link.denied.insert(denial).clone())
    }
}

/// The process of a peer whose private memory may be copied, and its header.
fn target_of(known: &Known) -> Result<(Target, &Header)> {
    if let Some(denied) = known.link.as_ref().and_then(|link| link.denied.as_ref()) {
        return Err(denied.clone());
    }
    let header = known.header().ok_or_else(unanswered)?;
    let target = Target {
        pid: known.locator.process.pid,
        token_page: header.token_page(),
        token: known.locator.token,
    };
    Ok((target, header))
}

fn cma_is_off() -> Error {
    Error::Denied(format!("{} is off", CMA.name))
}

fn read_only() -> Error {
    Error::Invalid("the remote region is read-only".into())
}

fn unanswered() -> Error {
    Error::Denied("it has not answered this rank yet".into())
}

/// Whether this is the process that opened the transport, rather than a forked child.
fn is_owner(address: &Address) -> bool {
    std::process::id() == address.locator.process.pid
}

impl Drop for Shm {
    fn drop(&mut self) {
        // No hole is punched: peers may still be reading, and the last mapping frees the file.
        let _ = self.close();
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
            line_size: self.line_size,
            max_key: regions::KEY_BYTES,
            mapped: true,
            bulk: Bulk::Copy,
            eager_limit: EAGER_LIMIT,
            unattended_gets: self.cma,
            ..Capabilities::PLAIN
        }
    }

    fn address(&self) -> Vec<u8> {
        self.peers.own.address.encode()
    }

    fn reach(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        self.learn(peer, address)
    }

    fn admit(&mut self, peer: Peer, _: Identity) -> Result<()> {
        let refusal = || Error::Invalid(format!("rank {peer} cannot be a guest"));
        self.has_guests.then_some(()).ok_or_else(refusal)
    }

    fn disconnect(&mut self, peer: Peer) {
        self.peers.disconnect(peer);
    }

    unsafe fn dismiss(&mut self, peer: Peer) -> bool {
        let is_over = self.peers.has_reported(peer);
        let link = is_over.then(|| self.peers.dismiss(peer)).flatten();
        if let Some((_, outbox)) = link.and_then(|link| link.inboxes) {
            self.regions.imports.remove(outbox.id);
            self.regions.peer_heaps.forget(peer);
        }
        is_over
    }

    fn shares_host(&self, address: &[u8]) -> bool {
        Address::decode(address).is_ok_and(|other| self.peers.own.address.route_to(&other).is_ok())
    }

    fn host(&self) -> Option<u64> {
        Some(self.peers.own.address.host())
    }

    fn host_of(&self, address: &[u8]) -> Option<u64> {
        Some(Address::decode(address).ok()?.host())
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        self.learn(peer, address)?;
        self.peers.connect(peer)?;
        if self.cma {
            yama::admit(self.peers.get(peer)?.locator.process.pid);
        }
        let len = self.peers.own.layout.inbox_bytes;
        let link = self.peers.link(peer)?;
        if link.inboxes.is_none() {
            let local = Regions::register(link.inbox.base().as_ptr(), len, Protection::ReadWrite)?;
            let outbox = Backing::Mapped(link.outbox.clone());
            link.inboxes = Some((local, self.regions.import(peer, outbox, len)));
        }
        Ok(())
    }

    fn inboxes(&mut self, peer: Peer) -> Result<Option<(Region, Remote)>> {
        Ok(self.peers.link(peer)?.inboxes)
    }

    fn share(&mut self, peer: Peer, len: usize) -> Result<(u64, Mapping)> {
        rings::share(&mut self.peers, peer, len)
    }

    fn attach(&mut self, peer: Peer, name: u64, len: usize) -> Result<Mapping> {
        rings::attach(&mut self.peers, peer, name, len)
    }

    fn notify(&mut self, peer: Peer) {
        self.peers.notify(peer);
    }

    fn hint(&mut self, rank: Peer) -> Option<&atomic::AtomicU64> {
        self.peers.header_of(rank).map(Header::hint)
    }

    fn allocate(&mut self, len: usize) -> Result<Region> {
        self.regions.allocate(&self.peers.own.header, len)
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Protection) -> Result<Region> {
        Regions::register(base, len, access)
    }

    fn heap(&self) -> Option<Arc<Heap>> {
        Some(Arc::clone(&self.regions.heap))
    }

    unsafe fn lend(
        &mut self,
        peer: Peer,
        base: *mut u8,
        len: usize,
        access: Protection,
    ) -> Option<Region> {
        (self.regions).lend((&self.peers.own.header, peer), base, len, access)
    }

    fn recall(&mut self, region: Region) -> Recall {
        let ticket = self.regions.loan(region).and_then(|loan| loan.ticket);
        ticket.map_or(Recall::Over, |ticket| {
            ticket.recall(self.peers.own.header.permits())
        })
    }

    unsafe fn release(&mut self, region: Region) {
        if let Some(loan) = self.regions.loan(region)
            && loan.ticket.is_some()
            && is_owner(&self.peers.own.address)
        {
            // The peer is still copying only if this rank has given up on it.
            while !self.peers.end_loan(loan.peer, loan.ticket) {}
        }
        self.regions
            .release(region, || is_owner(&self.peers.own.address));
    }

    fn export(&mut self, region: Region, key: &mut Vec<u8>) -> Result<()> {
        self.regions
            .export(region, self.peers.own.address.locator.token, self.cma, key)
    }

    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        self.peers.link(peer)?;
        let key = Key::decode(key, self.peers.get(peer)?.locator.token)?;
        let backing = match (key.private(), key.loan()) {
            (Some(backing), _) => backing,
            (_, Some((buffer, ticket))) => {
                let heaps = &mut self.regions.peer_heaps;
                let view = match heaps.find(peer, &buffer)? {
                    Some(view) => view,
                    None => (self.peers).with_file(peer, |file| heaps.map(peer, &buffer, file))?,
                };
                Backing::Lent(view, ticket)
            }
            _ => (self.peers).with_file(peer, |file| self.regions.map(peer, &key, file))?,
        };
        Ok(self.regions.import(peer, backing, key.len))
    }

    unsafe fn forget(&mut self, remote: Remote) {
        self.regions.imports.remove(remote.id);
    }

    unsafe fn put(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        // SAFETY: the contract is the caller's own.
        unsafe { self.copy(op.peer, transfer, Direction::Put) }?;
        self.peers.wake_for_put(op.peer);
        Ok(Outcome::Done)
    }

    unsafe fn put_signal(
        &mut self,
        op: Op,
        transfer: Option<Transfer>,
        signal: Signal,
    ) -> Result<Outcome> {
        signal.check()?;
        let Backing::Mapped(view) = self.regions.imports.of(op.peer, signal.remote)? else {
            return Err(Error::Invalid(
                "a signal must lie in allocated memory".into(),
            ));
        };
        let word = view.base().as_ptr().wrapping_add(signal.offset);
        match transfer {
            // SAFETY: the contract is the caller's own.
            Some(transfer) => unsafe { self.copy(op.peer, transfer, Direction::Put) }?,
            None => self.peers.get(op.peer)?.check_present()?,
        }
        // SAFETY: the word is aligned, and inside a mapping that lasts until `forget`.
        let word = unsafe { AtomicU64::from_ptr(word.cast()) };
        // Publishes the bytes to whoever loads the word with acquire order.
        word.store(signal.value, Ordering::Release);
        self.peers.wake_for_put(op.peer);
        Ok(Outcome::Done)
    }

    unsafe fn get(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        // SAFETY: the contract is the caller's own.
        unsafe { self.copy(op.peer, transfer, Direction::Get) }.map(|()| Outcome::Done)
    }

    fn gather(&mut self, peer: Peer, ranges: &[[u64; 2]], to: &mut [u8]) -> Result<()> {
        let total = (ranges.iter()).try_fold(0u64, |total, range| total.checked_add(range[1]));
        if ranges.len() > MAX_RANGES || total != Some(to.len() as u64) {
            return Err(Error::Invalid(format!(
                "a gather takes up to {MAX_RANGES} ranges, which must fill its buffer"
            )));
        }
        let known = self.peers.get(peer)?;
        known.check_present()?;
        self.cma.then_some(()).ok_or_else(cma_is_off)?;
        let result = target_of(known)?.0.gather(ranges, to);
        result.or_else(|error| self.explain(peer, &error))
    }

    fn denies_all_reads(&mut self, peer: Peer) -> bool {
        !self.cma || (self.peers.link(peer).ok()).is_none_or(|link| link.denied.is_some())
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
        Some(NonNull::from(self.peers.own.header.doorbell().summary))
    }

    fn check_peers(&mut self) {
        self.peers.check();
    }

    fn descriptor(&self) -> Option<RawFd> {
        Some(self.peers.own.pipe.as_raw_fd())
    }

    fn listener(&self) -> Option<RawFd> {
        self.peers.listener()
    }

    fn arm(&mut self) -> Readiness {
        self.peers.arm()
    }

    fn disarm(&mut self) {
        self.peers.disarm();
    }

    fn set_failure(&mut self, failure: Failure) {
        self.failure = Some(failure);
    }

    fn close(&mut self) -> Closed {
        if !is_owner(&self.peers.own.address) {
            return Closed::Released;
        }
        if self.token_page.is_some() {
            self.peers.leave(self.failure);
            self.token_page = None;
        }
        for (_, &Loan { peer, ticket, .. }) in &self.regions.loans {
            if !self.peers.end_loan(peer, ticket) {
                return Closed::InUse(format!("rank {peer} has not finished writing a message"));
            }
        }
        self.peers.end_writes()
    }
}
