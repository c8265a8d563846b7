//! The contract between the protocol engine and a device.
//!
//! It is written for the weakest device. Unless a method says otherwise, operations land in any
//! order, their lines land in any order, a source is read as late as its completion, and nothing
//! lands until the target calls [`Transport::progress`]. A line that a device writes is never
//! also written by the CPU while the device may write it.
//!
//! Two ranks start talking in one of two ways. Where memory is shared, [`Transport::inboxes`]
//! gives each a region of the other with no handshake. Elsewhere each allocates a region and
//! sends its key with [`Transport::greet`].
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use taglane_sys::memory::Mapping;

use crate::memory::check_range;
use crate::{Atomic, Atomics, Error, Failure, Heap, Protection, Region, Remote, Result};

/// A rank's number in the whole job. Numbers past the job's size are those of guests: processes of
/// other jobs, which each rank numbers by itself as it [admits](Transport::admit) them.
pub type Peer = u32;

/// The name that every process has for a process, whichever job either is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(C)]
pub struct Identity {
    /// The launcher's number for its job.
    pub job: u32,
    /// Its rank in that job.
    pub rank: u32,
}

/// The caller's name for an operation, handed back in [`Event::Completed`]. Any value is allowed,
/// and several operations may share one.
pub type Token = u64;

/// The longest key that [`Transport::export`] may give, in bytes.
pub const MAX_KEY: usize = 1024;

/// The most ranges in one [`Transport::gather`].
pub const MAX_RANGES: usize = 256;

/// A device's limits and preferences. They never change while it is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// The most bytes in one put or get; at least 4 KiB. The caller splits longer ones.
    pub max_transfer: usize,
    /// Puts up to this length travel inside the command itself.
    pub inline_size: usize,
    /// The unit in which the device writes memory: a power of two from 64 to 256.
    pub line_size: usize,
    /// The longest key that [`Transport::export`] gives; at most [`MAX_KEY`].
    pub max_key: usize,
    /// How many NICs a [`Rail`] can choose from; at least 1.
    pub rails: u8,
    /// Whether [`Transport::inboxes`] gives memory and every allocated region imports as mapped.
    pub mapped: bool,
    /// How large messages travel fastest.
    pub bulk: Bulk,
    /// A get moves bytes in place only if both addresses and the length are multiples of this
    /// power of two. Any other get works, but is copied on the way, so a put is faster.
    pub get_alignment: usize,
    /// The longest message that is cheaper to copy than to send by rendezvous.
    pub eager_limit: usize,
    /// A [`Transport::put_signal`] of up to this length, once accepted, lands with no further call
    /// by its sender, unless a queue is full. That holds if its signal is
    /// [verified](Signal::verified) and lies in the same region. With zero it may hold for none.
    pub unattended_limit: usize,
    /// Whether a signal that is neither verified nor trailing waits for its sender's next call, even
    /// within that limit. Elsewhere a receiver's check gains nothing.
    pub prefers_verified: bool,
    /// Whether a get of registered memory needs no call by its target, where the system allows it.
    pub unattended_gets: bool,
    /// What carries its bytes.
    pub medium: Medium,
    /// What [`Transport::atomic`] takes. It is empty where messages would serve as well, and on a
    /// mapped transport, where the CPU's atomics do. Two ranks may differ, if their devices do.
    pub atomics: Atomics,
}

impl Capabilities {
    /// Those of a plain device with one NIC, for each transport to amend.
    pub(crate) const PLAIN: Self = Self {
        // Libraries and the kernel count a transfer's bytes in 31 or 32 bits.
        max_transfer: 1 << 30,
        inline_size: 0,
        line_size: 64,
        max_key: MAX_KEY,
        rails: 1,
        mapped: false,
        // A put would need a flush, which is one more round trip.
        bulk: Bulk::Get,
        get_alignment: 1,
        eager_limit: 0,
        unattended_limit: usize::MAX,
        prefers_verified: false,
        unattended_gets: true,
        medium: Medium::Direct,
        atomics: Atomics::NONE,
    };
}

/// What carries a transport's bytes, best first. It counts for more than the choice of library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Medium {
    /// Shared memory, or a NIC that is driven without the kernel.
    Direct,
    /// Such a NIC's datagrams. It has no puts or gets, so both ends copy every byte.
    Datagrams,
    /// The kernel's sockets.
    Sockets,
}

/// How the body of a large message travels fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bulk {
    /// Copied in pieces through allocated memory, so that both ends work. A get is the second
    /// choice, for when the sender is busy elsewhere.
    Copy,
    /// The receiver gets it from the sender's buffer.
    Get,
    /// The sender puts it into the receiver's buffer.
    Put,
}

/// What became of a region that was lent for writing, when it was [recalled](Transport::recall).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recall {
    /// The peer had not written its last byte, and now it never will.
    Withdrawn,
    /// A put is under way, so nothing was done.
    Busy,
    /// The peer has written its last byte, or it had been recalled already.
    Over,
}

/// The NICs at the two ends of an operation. A number past the last NIC wraps round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rail {
    /// The NIC that issues it.
    pub local: u8,
    /// The peer's NIC.
    pub remote: u8,
}

/// What every posted operation has.
#[derive(Clone, Copy, Debug)]
pub struct Op {
    /// The connected peer that it goes to.
    pub peer: Peer,
    /// Its name in [`Event::Completed`].
    pub token: Token,
    /// Its NICs. With `None` the transport chooses, and may stripe it over several.
    pub rail: Option<Rail>,
}

/// A range of local memory and a range of a peer's, of equal length and any alignment.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The local region.
    pub local: Region,
    /// Where the range starts in `local`.
    pub local_offset: usize,
    /// The peer's region.
    pub remote: Remote,
    /// Where the range starts in `remote`.
    pub remote_offset: usize,
    /// Its length: from 1 to [`Capabilities::max_transfer`].
    pub len: usize,
}

impl Transfer {
    /// Checks that both ranges lie inside their regions.
    pub fn check(&self) -> Result<()> {
        check_range("local", self.local_offset, self.len, self.local.len)?;
        check_range("remote", self.remote_offset, self.len, self.remote.len)
    }

    /// Checks that too, and that it has from 1 to `limit` bytes.
    pub(crate) fn check_within(&self, limit: usize) -> Result<()> {
        match self.len {
            len if (1..=limit).contains(&len) => self.check(),
            len => Err(Error::Invalid(format!(
                "a transfer has 1 to {limit} bytes, not {len}"
            ))),
        }
    }
}

/// The 64-bit word that publishes a put.
#[derive(Clone, Copy, Debug)]
pub struct Signal {
    /// The peer's region that holds the word. It came from [`Transport::allocate`] or
    /// [`Transport::inboxes`], and need not be the region that takes the bytes.
    pub remote: Remote,
    /// Where the word is in `remote`: a multiple of 8.
    pub offset: usize,
    /// What to write, in native byte order. It appears whole or not at all.
    pub value: u64,
    /// The word directly follows the transfer in the same remote region and ends a line, and the
    /// 8 bytes after the source, in its region, hold `value`. The rest of that line is padding,
    /// which may land after the word. A device that writes a put's last line last may then send
    /// both as one put; any other ignores this.
    pub trailing: bool,
    /// The receiver checks a value in the last line of the bytes before it trusts them. So the word
    /// may land although their put has failed, and a device need not wait to learn that it has not.
    pub verified: bool,
}

impl Signal {
    /// Checks that the word is aligned and lies inside its region.
    pub fn check(&self) -> Result<()> {
        if !self.offset.is_multiple_of(8) {
            let offset = self.offset;
            return Err(Error::Invalid(format!(
                "signal offset {offset} is not a multiple of 8"
            )));
        }
        check_range("signal", self.offset, 8, self.remote.len)
    }

    /// Whether it lies where [`trailing`](Self::trailing) says, after a checked transfer.
    pub(crate) fn trails(&self, transfer: Option<Transfer>, line_size: usize) -> bool {
        transfer.is_some_and(|t| {
            (t.remote.id, t.remote_offset + t.len) == (self.remote.id, self.offset)
                && t.local.len - t.local_offset - t.len >= 8
                && (self.offset + 8).is_multiple_of(line_size)
        })
    }
}

/// What became of a post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    /// It is complete. No event follows.
    Done,
    /// It was accepted. Exactly one [`Event::Completed`] follows, even if the peer fails.
    Pending,
    /// The queue is full and nothing was done. Call [`Transport::progress`] and post again.
    Retry,
}

/// Something that [`Transport::progress`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A pending operation has ended, and the device no longer touches its local memory.
    Completed(Token, Result<()>),
    /// A peer, perhaps not connected yet, sent these bytes with [`Transport::greet`].
    Greeting(Peer, Vec<u8>),
    /// A peer, perhaps not connected yet, used its doorbell. These may merge, and some may be spurious.
    Doorbell(Peer),
    /// A peer is gone. It is reported once, after its greetings and doorbells, and nothing from
    /// it lands afterwards.
    PeerGone(Peer, Error),
}

/// Whether the caller may sleep, as told by [`Transport::arm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    /// There is work: call [`Transport::progress`].
    Busy,
    /// [`Transport::descriptor`] becomes readable at the next event, and when a signal lands.
    /// A plain put or store may wake nobody. Look at memory once more before
    /// sleeping, for what landed just before the call. Loopback has no descriptor, as nothing can
    /// happen to it during a sleep.
    Armed,
    /// The device cannot wake a sleeper, so sleep only briefly.
    Unarmed,
}

/// Whether local memory can still be written, as told by [`Transport::close`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Closed {
    /// It is certain that neither the device nor a peer will write to registered memory again.
    Released,
    /// A write may still land, for the reason given. Every registered region must stay allocated,
    /// and the transport must be closed again or leaked, never dropped.
    InUse(String),
}

/// One rank's end of a device.
///
/// No call blocks on a peer. Dropping it [closes](Self::close) it if need be, releases every
/// region, key and connection, and returns in bounded time whatever peers do. A transport spends
/// at most a few dozen bytes on a peer that is not connected.
pub trait Transport: Send {
    /// The name in `TAGLANE_TRANSPORTS`.
    fn name(&self) -> &'static str;

    /// The library, version and device in use, in one line for `taglane info`.
    fn describe(&self) -> String;

    /// Its limits and preferences.
    fn capabilities(&self) -> Capabilities;

    /// What a peer needs to connect to this rank.
    fn address(&self) -> Vec<u8>;

    /// Learns of a peer and says whether there is a path to it, cheaply and without connecting.
    /// Both ends reach the same answer. The bytes are untrusted. Calling it again is harmless.
    fn reach(&mut self, peer: Peer, address: &[u8]) -> Result<()>;

    /// Gives a guest a number that is not in use. Neither of the two connects before each has
    /// admitted the other and, on a mapped transport, [reached](Self::reach) it. Calling it again is
    /// harmless. It needs [`Config::job`](crate::Config::job).
    fn admit(&mut self, _peer: Peer, _identity: Identity) -> Result<()> {
        Err(Error::Unreachable(
            "it reaches only the ranks of this job".into(),
        ))
    }

    /// Says goodbye to one guest, to which nothing is posted afterwards. If the two are connected, both
    /// get an [`Event::PeerGone`], this rank once the guest has done the same or ended.
    fn disconnect(&mut self, _peer: Peer) {}

    /// Frees all that is kept for a guest that has been disconnected, its inboxes included. Its number
    /// is then free, and it may be admitted again. False means not yet: make progress and call again.
    ///
    /// # Safety
    /// Neither its inboxes nor what was imported from it may be used again.
    unsafe fn dismiss(&mut self, _peer: Peer) -> bool {
        true
    }

    /// Whether [`reach`](Self::reach) would accept an address on this host. It remembers nothing.
    fn shares_host(&self, _address: &[u8]) -> bool {
        false
    }

    /// On a mapped transport: a number that the ranks which it reaches have too, and others hardly
    /// ever. It lets ranks group themselves by host without looking at each other's addresses.
    fn host(&self) -> Option<u64> {
        None
    }

    /// What [`host`](Self::host) gives on the rank that has an address. The bytes are untrusted.
    fn host_of(&self, _address: &[u8]) -> Option<u64> {
        None
    }

    /// Readies operations to a peer that [`reach`](Self::reach) accepted. It is called once per
    /// peer, and the peer need not have called it yet.
    fn connect(&mut self, peer: Peer, address: &[u8]) -> Result<()>;

    /// On a [mapped](Capabilities::mapped) transport: this rank's inbox for a connected peer, and
    /// that peer's inbox for this rank. Both start zeroed, have [`Config::inbox_bytes`] bytes and
    /// last as long as the transport. If the peer is already gone, the local one still holds
    /// what it wrote, the remote one leads nowhere, and [`Event::PeerGone`] tells.
    ///
    /// The peer's stores may appear only with its first [`Event::Doorbell`], which may also undo
    /// what this rank has stored to its own inbox until then.
    ///
    /// [`Config::inbox_bytes`]: crate::Config::inbox_bytes
    fn inboxes(&mut self, _peer: Peer) -> Result<Option<(Region, Remote)>> {
        Ok(None)
    }

    /// On a mapped transport: makes `len` zeroed bytes for a connected peer, and gives the name, never
    /// zero, by which that peer can [`attach`](Self::attach) them even after this rank has ended.
    /// It needs no call by the peer. They stay allocated until either end discards them.
    fn share(&mut self, _peer: Peer, _len: usize) -> Result<(u64, Mapping)> {
        Err(Error::Unavailable("it shares nothing but inboxes".into()))
    }

    /// Maps what a connected peer has shared. The name and the length are untrusted.
    fn attach(&mut self, _peer: Peer, _name: u64, _len: usize) -> Result<Mapping> {
        Err(Error::Invalid("it shares nothing but inboxes".into()))
    }

    /// Sends a connected peer one short note, which is at most 32 bytes longer than a key of this
    /// transport. It is called at most once per peer, and never on a mapped transport. The
    /// transport copies the note and retries by itself.
    fn greet(&mut self, _peer: Peer, _note: &[u8]) -> Result<()> {
        Err(Error::Invalid("a mapped transport has no greetings".into()))
    }

    /// Causes an [`Event::Doorbell`] at a connected peer, and wakes it if it is armed. The
    /// transport retries by itself. Stores to mapped memory made earlier are visible by then;
    /// puts that were not flushed may not be.
    fn notify(&mut self, peer: Peer);

    /// A word of this rank or of a connected peer, which starts at zero and which all ranks on the
    /// host share, if the transport has such words. It suits only hints, since anyone may write it.
    fn hint(&mut self, _rank: Peer) -> Option<&std::sync::atomic::AtomicU64> {
        None
    }

    /// Makes a zeroed region of `len` bytes (at least 1), aligned to 256 bytes, ready for any use.
    fn allocate(&mut self, len: usize) -> Result<Region>;

    /// Makes `len` bytes (at least 1) of the caller's memory reachable. Ranges may overlap.
    /// Nothing is cached past [`release`](Self::release), so addresses may be reused.
    ///
    /// # Safety
    /// The memory must stay valid for `access` until it is released.
    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Protection) -> Result<Region>;

    /// On a mapped transport: memory for the program's own buffers, which can be [lent](Self::lend).
    fn heap(&self) -> Option<Arc<Heap>> {
        None
    }

    /// As [`register`](Self::register), for one message to or from a connected peer, which imports
    /// the region as mapped. It must reach that only by puts or gets. There is none if the memory
    /// is not in the [`heap`](Self::heap), or if too much is lent for writing.
    ///
    /// The region may be released whatever the peer does. That waits for a put that is under way.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    unsafe fn lend(
        &mut self,
        _peer: Peer,
        _base: *mut u8,
        _len: usize,
        _access: Protection,
    ) -> Option<Region> {
        None
    }

    /// Has every later put to a lent region be [`Error::Denied`]. So is any that follows a put of its
    /// last byte. The region stays live for local use.
    fn recall(&mut self, _region: Region) -> Recall {
        Recall::Over
    }

    /// Ends a registration, or frees an allocation.
    ///
    /// # Safety
    /// The region must be live, with no local operation pending on it, and no peer that is still
    /// there may use it again.
    unsafe fn release(&mut self, region: Region);

    /// Appends the key with which any peer can [`import`](Self::import) a region.
    fn export(&mut self, region: Region, key: &mut Vec<u8>) -> Result<()>;

    /// Opens a connected peer's region. The bytes are untrusted.
    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote>;

    /// Closes an imported region. The transport keeps what pending operations still need.
    ///
    /// # Safety
    /// The handle must be live, and neither it nor its mapping may be used again.
    unsafe fn forget(&mut self, remote: Remote);

    /// Writes bytes to a peer. Completion means that the source may be reused.
    ///
    /// # Safety
    /// Both handles must be live, and the source must not change until completion.
    unsafe fn put(&mut self, op: Op, transfer: Transfer) -> Result<Outcome>;

    /// Writes bytes, if any, and then a word, so that whoever loads the word with acquire order
    /// sees the bytes. It promises nothing about other puts. Completion means that the source may
    /// be reused and that the word will land with no further call on this rank.
    ///
    /// # Safety
    /// As for [`put`](Self::put).
    unsafe fn put_signal(
        &mut self,
        op: Op,
        transfer: Option<Transfer>,
        signal: Signal,
    ) -> Result<Outcome>;

    /// Reads bytes from a peer. Completion means that they are here. No byte outside the local
    /// range is written.
    ///
    /// # Safety
    /// Both handles must be live, and nothing else may use the local range until completion.
    unsafe fn get(&mut self, op: Op, transfer: Transfer) -> Result<Outcome>;

    /// On a mapped transport: reads ranges of a connected peer's private memory, each an address and
    /// a length, end to end into `to`. They are untrusted, and need no registration. It fails where a
    /// get of registered memory would, and also unless there are at most [`MAX_RANGES`] that fill `to`.
    fn gather(&mut self, _peer: Peer, _ranges: &[[u64; 2]], _to: &mut [u8]) -> Result<()> {
        Err(Error::Denied("it reads only regions".into()))
    }

    /// On a mapped transport that has just [denied](Error::Denied) an access to a peer's private
    /// memory: whether it will deny every later read of that too, whatever the range.
    fn denies_all_reads(&mut self, _peer: Peer) -> bool {
        true
    }

    /// Applies one of [`Capabilities::atomics`] to an integer of a peer's. Completion means that it
    /// has taken effect there, and that the integer's former value is in `old`. That is plain
    /// memory, which the transport writes with the CPU, inside one of its calls.
    ///
    /// It is atomic with respect to this method on any rank, and to nothing else: not to puts, gets
    /// or the owner's CPU. So a transport that has atomics also reaches and connects its own rank
    /// and the others of its host, and [`Op::rail`] is ignored, since two NICs are not atomic with
    /// each other. Operations in flight take effect in any order, and a flush need not cover them.
    /// It is [`Error::Denied`] if the device cannot reach that region, although puts may.
    ///
    /// # Safety
    /// The handle must be live, and `old` must stay valid and otherwise unused until completion.
    unsafe fn atomic(&mut self, _op: Op, _atomic: Atomic, _old: NonNull<u64>) -> Result<Outcome> {
        Err(Error::Invalid("the device has no atomics".into()))
    }

    /// Completes once every put and signal accepted for `peer` so far, on any rail, is visible
    /// there. Later ones do not hold it up for ever.
    fn flush(&mut self, peer: Peer, token: Token) -> Result<Outcome>;

    /// Drives the device and appends what happened. When idle it allocates nothing.
    fn progress(&mut self, events: &mut Vec<Event>);

    /// A word that is zero whenever [`progress`](Self::progress) has nothing to do, so that a
    /// polling loop can skip the call. It lasts as long as the transport.
    fn activity(&self) -> Option<NonNull<AtomicU64>> {
        None
    }

    /// Looks for peers that have died, with system calls if need be. The caller does this about
    /// ten times a second while it polls or sleeps; `progress` reports what was found.
    fn check_peers(&mut self) {}

    /// A descriptor to sleep on. It lasts as long as the transport.
    fn descriptor(&self) -> Option<RawFd> {
        None
    }

    /// A second descriptor to sleep on, which tells only of peers that this rank has not heard
    /// from before. It lasts as long as the transport.
    fn listener(&self) -> Option<RawFd> {
        None
    }

    /// Prepares to sleep, and clears stale readiness from the descriptors. A caller arms, looks at
    /// memory, and arms again just before it sleeps. So a call that follows another, with no event
    /// or [`disarm`](Self::disarm) between them, says [`Readiness::Busy`] if a signal has landed
    /// since the last [`progress`](Self::progress) or may have.
    fn arm(&mut self) -> Readiness {
        Readiness::Unarmed
    }

    /// Says that the caller is awake again, so that peers need not pay to wake it.
    fn disarm(&mut self) {}

    /// Has peers learn of this rank's close as [`Error::Quit`]. A [mapped](Capabilities::mapped)
    /// transport must, since it also tells peers that never connected. Any other may ignore it.
    fn set_failure(&mut self, _failure: Failure) {}

    /// Says goodbye to peers and ends all access to registered memory, in bounded time. The
    /// passing of time proves nothing, so the answer is [`Closed::InUse`] unless the end is known.
    /// Afterwards the only call allowed is this one, which tries again. The default suits a
    /// transport whose drop is sure to end all access.
    fn close(&mut self) -> Closed {
        Closed::Released
    }
}
