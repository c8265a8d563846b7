//! What a back end supplies: registration, one command at a time, and completions.
#![allow(unsafe_code)]

use crate::{AtomicOp, Capabilities, Peer, Protection, Rail, Result, Width};

/// The most words in a device's key.
pub(crate) const KEY_WORDS: usize = 12;

/// A device's key for a region. The words that it does not use are zero.
pub(crate) type Handle = [u64; KEY_WORDS];

/// A place in registered memory: the device's key for the region, and an offset into it.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub key: &'a Handle,
    pub offset: usize,
}

/// The bytes of an operation that have yet to be posted.
#[derive(Clone, Copy)]
pub(crate) struct Bytes<'a> {
    pub local: Target<'a>,
    /// The address of `local`.
    pub pointer: *mut u8,
    pub remote: Target<'a>,
    /// At least 1.
    pub len: usize,
}

/// How an atomic applies a [`Word`], whose value is then its operand. It is never a read.
#[derive(Clone, Copy)]
pub(crate) struct Update {
    pub width: Width,
    pub op: AtomicOp,
    pub compare: u64,
    /// It does no harm if it takes effect twice.
    pub repeatable: bool,
}

impl Update {
    /// Replaces a word of a table of mailboxes, unless that holds something other than `compare`.
    pub fn replacing(compare: u64) -> Self {
        Self {
            width: Width::Bits64,
            op: AtomicOp::CompareSwap,
            compare,
            repeatable: true,
        }
    }
}

/// The word that follows the bytes, or the integer of an atomic, which has no bytes.
#[derive(Clone, Copy)]
pub(crate) struct Word<'a> {
    pub remote: Target<'a>,
    pub value: u64,
    /// As [`Signal::trailing`](crate::Signal::trailing).
    pub trailing: bool,
    /// As [`Signal::verified`](crate::Signal::verified).
    pub verified: bool,
    pub update: Option<Update>,
}

/// What is left of an operation. The parts are posted in the order bytes, word, doorbell.
pub(crate) struct Work<'a> {
    /// Its name in [`Completion::Finished`].
    pub task: u64,
    pub get: bool,
    pub rail: Option<Rail>,
    pub bytes: Option<Bytes<'a>>,
    pub word: Option<Word<'a>>,
    /// The target is to get a [`Completion::Mail`]. This is a word that nobody reads, for a device
    /// that needs a write of its own to cause one.
    pub doorbell: Option<Target<'a>>,
    /// The length of the whole operation.
    pub total: usize,
    /// How many of its commands were posted.
    pub posted: usize,
    /// How many of those have not finished.
    pub in_flight: usize,
}

/// What became of an attempt to post the next command.
pub(crate) enum Step {
    /// One command took this many bytes, and perhaps the word and the doorbell.
    Posted {
        len: usize,
        word: bool,
        doorbell: bool,
    },
    /// A queue is full.
    Busy,
    /// The word has to wait until the commands before it have finished.
    Wait,
}

impl Step {
    /// `Posted` if the device took the command, and otherwise `Busy`.
    pub fn of(taken: bool, len: usize, word: bool, doorbell: bool) -> Self {
        match taken {
            true => Self::Posted {
                len,
                word,
                doorbell,
            },
            false => Self::Busy,
        }
    }
}

/// Something that a poll found.
pub(crate) enum Completion {
    /// A command of this task has taken effect at its destination, or has failed.
    Finished(u64, Result<()>),
    /// This task's atomic has found this value. Its [`Finished`](Self::Finished) follows.
    Fetched(u64, u64),
    /// The mailboxes of ranks `first`, `first + step` and so on may have changed.
    Mail { first: Peer, step: usize },
}

/// What memory is registered for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A table of mailboxes, which is the only kind of target of doorbells.
    Mailboxes,
    /// Memory of our own, which may hold signals.
    Allocation,
    /// The caller's memory.
    Caller(Protection),
}

/// A NIC behind its vendor's library. Dropping it closes the NIC.
pub(crate) trait Device: Send {
    /// What it keeps for a connected peer.
    type Link: Default + Send;

    const NAME: &'static str;
    /// Whether a peer's put fails once its target has been deregistered, or the NIC closed.
    const REVOKES: bool;

    /// How many registrations of the caller's memory may be open at once.
    fn caller_registrations(&self) -> usize;

    fn describe(&self) -> String;

    fn capabilities(&self) -> Capabilities;

    /// The most words in a key of this rank, or of any rank on a node like this one.
    fn max_key_words(&self) -> usize;

    /// The words in a key of this rank.
    fn key_words(&self) -> usize;

    fn address(&self) -> Vec<u64>;

    /// Checks a peer's address, and says how many words that peer's keys have.
    fn reach(&self, address: &[u64]) -> Result<usize>;

    /// Opens a link to an address that `reach` accepted.
    fn connect(&mut self, peer: Peer, address: &[u64]) -> Result<Self::Link>;

    /// Registers memory.
    ///
    /// # Safety
    /// The memory must stay valid for the purpose until it is deregistered.
    unsafe fn register(&mut self, base: *mut u8, len: usize, purpose: Purpose) -> Result<Handle>;

    fn deregister(&mut self, key: &Handle);

    /// The key of the memory that starts `offset` bytes into a registration.
    fn key_at(&self, key: &Handle, offset: usize) -> Handle;

    /// Says that a link has failed, after which the sources of its puts may be freed at any time.
    fn cut(&mut self, _link: &Self::Link) {}

    /// Posts the next command of an operation.
    ///
    /// # Safety
    /// The local range must stay registered and untouched until the command has finished.
    unsafe fn post(&mut self, link: &mut Self::Link, work: &Work<'_>) -> Result<Step>;

    /// Drains the device's queues.
    fn poll(&mut self, found: &mut Vec<Completion>);
}
