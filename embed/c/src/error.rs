//! Error codes, and each thread's last message.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::io::Write;

use taglane::{Departure, Error, Failure, NULL_RANK};

/// Success. Every other code is positive, and later versions may add some.
pub const TAGLANE_OK: c_int = 0;
/// An argument is wrong, such as a null pointer or a rank or tag out of range. Nothing was done.
pub const TAGLANE_ERROR_INVALID: c_int = 1;
/// A handle is null, was freed already, or belongs to another thread. Nothing was done.
pub const TAGLANE_ERROR_STALE: c_int = 2;
/// The timeout passed. What was waited for goes on, and can be waited for again.
pub const TAGLANE_ERROR_TIMEOUT: c_int = 3;
/// The message was longer than the buffer, which holds its first bytes. The status is set.
pub const TAGLANE_ERROR_TRUNCATED: c_int = 4;
/// The request or exchange has been started already.
pub const TAGLANE_ERROR_ACTIVE: c_int = 5;
/// An immediate put or get found resources short. Nothing was done.
pub const TAGLANE_ERROR_BUSY: c_int = 6;
/// A peer has died, shut down or broken the protocol. Other peers are unaffected.
pub const TAGLANE_ERROR_PEER_GONE: c_int = 7;
/// A peer has closed its end of a lane, halo plan or window, freed the communicator, or abandoned a
/// lock.
pub const TAGLANE_ERROR_PEER_CLOSED: c_int = 8;
/// A peer described its end of a lane, halo plan or window differently, or is in another
/// collective call.
pub const TAGLANE_ERROR_MISMATCH: c_int = 9;
/// No transport has a path to a peer.
pub const TAGLANE_ERROR_UNREACHABLE: c_int = 10;
/// Closing found sends, slots or puts that never reached their peer, of which no call had told.
pub const TAGLANE_ERROR_UNDELIVERED: c_int = 11;
/// Memory, descriptors, registrations or communicator contexts ran out.
pub const TAGLANE_ERROR_EXHAUSTED: c_int = 12;
/// A setting is wrong.
pub const TAGLANE_ERROR_SETTINGS: c_int = 13;
/// The ranks could not form a job.
pub const TAGLANE_ERROR_BOOTSTRAP: c_int = 14;
/// A transport could not be opened, or refused an operation.
pub const TAGLANE_ERROR_TRANSPORT: c_int = 15;
/// A bug in the library. Close the worker, and please report the message.
pub const TAGLANE_ERROR_INTERNAL: c_int = 16;
/// The message is over the limit of `taglane_recv_alloc`. The status is set.
pub const TAGLANE_ERROR_TOO_LONG: c_int = 17;

/// The last error was not `TAGLANE_ERROR_PEER_GONE`.
pub const TAGLANE_DEPARTURE_NONE: c_int = 0;
/// The peer closed its worker in good order.
pub const TAGLANE_DEPARTURE_CLOSED: c_int = 1;
/// A Rust panic dropped its worker.
pub const TAGLANE_DEPARTURE_PANICKED: c_int = 2;
/// It exited with a status other than zero, and had left its worker open.
pub const TAGLANE_DEPARTURE_FAILED: c_int = 3;
/// It closed its worker in one of those three ways, and has not been able to say which.
pub const TAGLANE_DEPARTURE_UNKNOWN: c_int = 4;
/// It died, broke the protocol or cannot be reached.
pub const TAGLANE_DEPARTURE_LOST: c_int = 5;

/// Enough for the longest message, which gives a reason for each transport.
const MESSAGE_BYTES: usize = 2048;

// They have no destructors, so they still work in `atexit` handlers.
thread_local! {
    static MESSAGE: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) };
    static RANK: Cell<c_int> = const { Cell::new(NULL_RANK as c_int) };
    static DEPARTURE: Cell<c_int> = const { Cell::new(TAGLANE_DEPARTURE_NONE) };
}

/// The code of an error whose message has been recorded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fault(pub c_int);

pub(crate) type Result<T = ()> = std::result::Result<T, Fault>;

impl Fault {
    #[cold]
    pub(crate) fn new(code: c_int, message: &dyn Display) -> Self {
        MESSAGE.with(|text| {
            // SAFETY: it is this thread's, and formatting a message makes no other.
            let text = unsafe { &mut *text.as_ptr() };
            let mut room = &mut text[..MESSAGE_BYTES - 1];
            // A message that does not fit is cut short.
            let _ = write!(room, "{message}");
            let end = MESSAGE_BYTES - 1 - room.len();
            text[end] = 0;
        });
        RANK.set(NULL_RANK as c_int);
        DEPARTURE.set(TAGLANE_DEPARTURE_NONE);
        Self(code)
    }
}

/// An error and all that is known of it, on its way to another thread.
#[derive(Clone)]
pub(crate) struct Record(c_int, Box<[u8; MESSAGE_BYTES]>, c_int, c_int);

impl Record {
    pub(crate) fn of(fault: Fault) -> Self {
        Self(
            fault.0,
            Box::new(MESSAGE.get()),
            RANK.get(),
            DEPARTURE.get(),
        )
    }

    /// Makes it this thread's last error.
    pub(crate) fn restore(self) -> Fault {
        MESSAGE.set(*self.1);
        RANK.set(self.2);
        DEPARTURE.set(self.3);
        Fault(self.0)
    }
}

/// Records that an argument is wrong.
macro_rules! invalid {
    ($($message:tt)+) => {
        $crate::error::Fault::new($crate::error::TAGLANE_ERROR_INVALID, &format_args!($($message)+))
    };
}
pub(crate) use invalid;

/// An error's code, and the rank in the whole job that it blames.
pub(crate) fn classify(error: &Error) -> (c_int, Option<u32>) {
    match *error {
        Error::PeerGone { rank, .. } => (TAGLANE_ERROR_PEER_GONE, Some(rank)),
        Error::PeerClosed { rank, .. } | Error::Abandoned { rank, .. } => {
            (TAGLANE_ERROR_PEER_CLOSED, Some(rank))
        }
        Error::Mismatch { rank, .. } => (TAGLANE_ERROR_MISMATCH, Some(rank)),
        Error::Unreachable { rank, .. } => (TAGLANE_ERROR_UNREACHABLE, Some(rank)),
        Error::Undelivered { rank, .. } => (TAGLANE_ERROR_UNDELIVERED, Some(rank)),
        Error::Range(_) | Error::NoSuchRank { .. } | Error::Invalid(_) => {
            (TAGLANE_ERROR_INVALID, None)
        }
        Error::Stale | Error::Closed => (TAGLANE_ERROR_STALE, None),
        Error::Timeout => (TAGLANE_ERROR_TIMEOUT, None),
        Error::Truncated { .. } => (TAGLANE_ERROR_TRUNCATED, None),
        Error::TooLong { .. } => (TAGLANE_ERROR_TOO_LONG, None),
        Error::Active => (TAGLANE_ERROR_ACTIVE, None),
        Error::Busy => (TAGLANE_ERROR_BUSY, None),
        Error::NoContext | Error::Exhausted(_) => (TAGLANE_ERROR_EXHAUSTED, None),
        Error::Settings(_) => (TAGLANE_ERROR_SETTINGS, None),
        Error::Bootstrap(_) => (TAGLANE_ERROR_BOOTSTRAP, None),
        Error::Transport { .. } => (TAGLANE_ERROR_TRANSPORT, None),
        _ => (TAGLANE_ERROR_INTERNAL, None),
    }
}

pub(crate) fn code_of(departure: Departure) -> c_int {
    match departure {
        Departure::Closed => TAGLANE_DEPARTURE_CLOSED,
        Departure::Panicked => TAGLANE_DEPARTURE_PANICKED,
        Departure::Failed => TAGLANE_DEPARTURE_FAILED,
        Departure::Lost => TAGLANE_DEPARTURE_LOST,
        _ => TAGLANE_DEPARTURE_UNKNOWN,
    }
}

impl From<Error> for Fault {
    #[cold]
    fn from(error: Error) -> Self {
        let (code, rank) = classify(&error);
        let fault = Self::new(code, &error);
        RANK.set(rank.unwrap_or(NULL_RANK) as c_int);
        if let Error::PeerGone { departure, .. } = error {
            DEPARTURE.set(code_of(departure));
        }
        fault
    }
}

impl<B> From<Failure<B>> for Fault {
    #[cold]
    fn from(failure: Failure<B>) -> Self {
        failure.error.into()
    }
}

/// Why this thread's last failed call failed. The next one that fails overwrites the text.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_error_message() -> *const c_char {
    MESSAGE.with(|text| text.as_ptr().cast_const().cast())
}

/// The rank in the whole job that this thread's last error blames, or `TAGLANE_NULL_RANK`.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_error_rank() -> c_int {
    RANK.get()
}

/// The `TAGLANE_DEPARTURE_*` that says how the peer of this thread's last error came to be gone.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_error_departure() -> c_int {
    DEPARTURE.get()
}

/// Makes a copy of `message` this thread's last error, and returns `code`. With it a task of
/// `taglane_thread_run` tells its caller why it failed. NULL is an empty message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_error_set(code: c_int, message: *const c_char) -> c_int {
    // The message may be the last one, or a part of it, so it is copied before that is overwritten.
    let mut copy = [0; MESSAGE_BYTES];
    if !message.is_null() {
        // SAFETY: the caller keeps to the header.
        let text = unsafe { CStr::from_ptr(message) }.to_bytes();
        let len = text.len().min(MESSAGE_BYTES - 1);
        copy[..len].copy_from_slice(&text[..len]);
    }
    let fault = Fault::new(code, &"");
    MESSAGE.set(copy);
    fault.0
}
