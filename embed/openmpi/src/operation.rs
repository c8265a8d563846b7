//! One send or receive as the adapter describes it, and how it ended.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use taglane::raw::{Buffer, Context, Id, Runs};
use taglane::{Error, Mode, NULL_RANK, RangeError, Result, Status};

use crate::host::Host;
use crate::rank::{State, is_finalized};
use crate::tags::ANY_TAG;

/// `MPI_ANY_SOURCE`.
const ANY_SOURCE: i32 = -1;
/// `MPI_PROC_NULL`.
const PROC_NULL: i32 = -2;

/// `enum tl_code`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Code {
    Ok,
    Cancelled,
    Truncated,
    Stranded,
    Tag,
    Rank,
    NoMemory,
    Other,
}

/// `enum tl_mode`.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
#[expect(dead_code, reason = "only the adapter makes these")]
pub enum SendMode {
    Standard,
    Blocking,
    Synchronous,
    Copied,
}

/// `struct tl_result`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Outcome {
    len: usize,
    source: i32,
    tag: i32,
    code: Code,
}

impl Outcome {
    const fn empty(code: Code) -> Self {
        Self {
            len: 0,
            source: ANY_SOURCE,
            tag: ANY_TAG,
            code,
        }
    }

    /// `wanted` is the tag that was asked for. Only it can match if it was folded.
    #[inline(always)]
    pub fn of(status: Status, wanted: i32) -> Self {
        match status.source() {
            NULL_RANK if status.is_cancelled() => Self::empty(Code::Cancelled),
            NULL_RANK => Self {
                source: PROC_NULL,
                ..Self::empty(Code::Ok)
            },
            _ => Self::received(status, wanted),
        }
    }

    /// As [`of`](Self::of), for the status of a message.
    #[inline(always)]
    pub fn received(status: Status, wanted: i32) -> Self {
        Self {
            len: status.len(),
            source: status.source() as i32,
            tag: if wanted < ANY_TAG {
                wanted
            } else {
                status.tag()
            },
            code: Code::Ok,
        }
    }

    #[cold]
    pub fn failed(state: &mut State, error: Error, wanted: i32) -> Self {
        let code = match error {
            Error::Truncated { status, .. } => {
                return Self {
                    code: Code::Truncated,
                    ..Self::of(status, wanted)
                };
            }
            Error::Range(RangeError::Tag(_) | RangeError::RuntimeTag(_)) => Code::Tag,
            Error::Range(_) | Error::NoSuchRank { .. } => Code::Rank,
            Error::Exhausted(_) => Code::NoMemory,
            _ => Code::Other,
        };
        state.report(error);
        Self::empty(code)
    }
}

/// The engine's name for a destination.
#[inline(always)]
pub fn destination(rank: i32) -> u32 {
    match rank {
        PROC_NULL => NULL_RANK,
        _ => rank as u32,
    }
}

/// The engine's name for a source. `None` is the wildcard.
#[inline(always)]
pub fn source(rank: i32) -> Option<u32> {
    (rank != ANY_SOURCE).then(|| destination(rank))
}

/// `struct tl_op`. From its start until it is handed back it must not move, its memory must stay
/// valid, and the adapter must not write to it. Its address is its request's cookie.
#[repr(C)]
pub struct Operation {
    base: *mut u8,
    len: usize,
    pub peer: i32,
    pub tag: i32,
    context: u16,
    packed: bool,
    pub mode: SendMode,
    pub persistent: bool,
    /// It is set when a persistent operation is made.
    pub is_send: bool,
    pub id: Option<Id>,
    next: *mut Operation,
    pub outcome: Outcome,
    layout: Option<NonNull<Runs>>,
}

impl Operation {
    #[inline(always)]
    pub fn context(&self) -> Context {
        Context::new(self.context)
    }

    #[inline(always)]
    pub fn mode(&self) -> Mode {
        match self.mode {
            SendMode::Standard | SendMode::Blocking => Mode::Standard,
            SendMode::Synchronous => Mode::Synchronous,
            SendMode::Copied => Mode::Buffered,
        }
    }

    /// `host` must be the rank's own, which outlives every request.
    #[inline(always)]
    pub fn buffer(&self, host: &Host) -> Buffer {
        // SAFETY: only the adapter makes operations, and it keeps the contract of this type.
        unsafe {
            match (self.packed, self.layout) {
                (false, _) => Buffer::contiguous(self.base, self.len),
                (true, Some(runs)) => Buffer::packed(self.base, self.len, runs),
                (true, None) => Buffer::packed(self.base, self.len, NonNull::from(host)),
            }
        }
    }

    /// The buffer of an operation that is not packed.
    #[inline(always)]
    pub fn run(&self) -> Buffer {
        debug_assert!(!self.packed);
        // SAFETY: as in `buffer`.
        unsafe { Buffer::contiguous(self.base, self.len) }
    }

    #[inline(always)]
    pub fn cookie(&mut self) -> u64 {
        ptr::from_mut(self).expose_provenance() as u64
    }

    /// Takes charge of a request that was just made. True if the operation has ended already, so
    /// that it will not be handed back; a persistent one has ended only if it could not be made.
    #[inline(always)]
    pub fn adopt(&mut self, state: &mut State, made: Result<Id>) -> bool {
        match made {
            Ok(id) => {
                self.id = Some(id);
                let ended = !state.engine.set_cookie(id, self.cookie()) && !self.persistent;
                if ended {
                    self.end(state);
                }
                ended
            }
            Err(error) => {
                self.id = None;
                self.fail(state, error);
                true
            }
        }
    }

    /// Puts it at the head of a list that is handed back to the adapter.
    #[inline(always)]
    pub fn link(&mut self, head: &mut *mut Self) {
        self.next = std::mem::replace(head, self);
    }

    #[cold]
    pub fn fail(&mut self, state: &mut State, error: Error) {
        self.outcome = Outcome::failed(state, error, self.tag);
    }

    #[inline(never)]
    fn end(&mut self, state: &mut State) {
        let Some(id) = self.id else { return };
        match state.engine.outcome(id) {
            Ok(status) => self.outcome = Outcome::of(status, self.tag),
            Err(error)
                if is_finalized(&error) && self.tag >= ANY_TAG && state.engine.is_receive(id) =>
            {
                self.outcome = Outcome::empty(Code::Stranded);
            }
            Err(error) => self.fail(state, error),
        }
        if !self.persistent {
            state.engine.free(id);
        }
    }
}

/// Links up the operations that have ended, oldest first: osc/pt2pt applies accumulates in the
/// order in which their receives complete.
#[inline(always)]
pub fn collect(state: &mut State) -> *mut Operation {
    let mut first = ptr::null_mut();
    // The engine gives the newest first.
    while let Some(completion) = state.engine.next_completion() {
        let ended = ptr::with_exposed_provenance_mut::<Operation>(completion.cookie as usize);
        // SAFETY: cookies come only from `cookie`, and the operation is ours until handed back.
        let operation = unsafe { &mut *ended };
        match completion.status() {
            // The engine has freed it, unless it is persistent.
            Some(status) => operation.outcome = Outcome::received(status, operation.tag),
            None => operation.end(state),
        }
        operation.link(&mut first);
    }
    first
}

const _: () = assert!(size_of::<Operation>() == 80, "see `struct tl_op`");
