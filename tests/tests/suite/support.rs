//! What the tests of this binary share.

use std::fmt::Debug;
use std::time::Duration;

pub use taglane::{Any, Communicator, Error, Mode, Request, Settings, Status, Worker};
pub use taglane_tests::*;

/// Past every transport's eager limit, and longer than a ring.
pub const LONG: usize = 300_000;

/// With [`every_protocol`]: in a slot, in one packet, in eager pieces, and by rendezvous.
pub const ONE_OF_EACH: [usize; 4] = [8, 1000, 20_000, LONG];

/// A wait that is meant to time out.
pub const BRIEF: Duration = Duration::from_millis(3);

pub const NOTHING: [u8; 0] = [];

/// A job whose protocol boundaries are the same on every transport.
pub fn every_protocol(ranks: u32) -> Job {
    Job::new(ranks).with(|settings| {
        settings.ring_size = Some(16 << 10);
        settings.eager_limit = Some(32 << 10);
    })
}

/// The world, this rank, and the other one of two.
pub fn pair(worker: &Worker) -> (&Communicator, u32, u32) {
    let world = worker.world();
    (world, world.rank(), 1 - world.rank())
}

pub fn isend(comm: &Communicator, stamp: u64, len: usize, to: u32, tag: i32) -> Request<Vec<u8>> {
    comm.isend(pattern(stamp, len), to, tag).unwrap()
}

/// Receives a message, which must be the pattern of `stamp` and have `len` bytes.
#[track_caller]
pub fn expect(
    comm: &Communicator,
    stamp: u64,
    len: usize,
    from: impl taglane::Source,
    tag: impl taglane::RecvTag,
) -> Status {
    let mut buffer = vec![0xee; len + 1];
    let status = comm.recv(&mut buffer, from, tag).unwrap();
    assert_eq!((status.len(), buffer[len]), (len, 0xee));
    assert_pattern(&buffer[..len], stamp);
    status
}

/// Finishes a receive, which must have got the pattern of `stamp` in `len` bytes.
#[track_caller]
pub fn expect_in(request: Request<Vec<u8>>, stamp: u64, len: usize) -> Status {
    let (buffer, status) = request.finish().unwrap();
    assert_eq!(status.len(), len);
    assert_pattern(&buffer[..len], stamp);
    status
}

/// Checks that an error names a rank that is gone, and gives the cause.
#[track_caller]
pub fn assert_gone<T: Debug>(outcome: Result<T, impl Into<Error>>, gone: u32) -> String {
    match outcome.map_err(Into::into) {
        Err(Error::PeerGone { rank, cause, .. }) if rank == gone => cause,
        other => panic!("expected rank {gone} to be gone, not {other:?}"),
    }
}

/// Checks that an error's text has `words` in it.
#[track_caller]
pub fn assert_says<T: Debug>(outcome: Result<T, impl Into<Error>>, words: &str) {
    let text = outcome.map_err(Into::into).unwrap_err().to_string();
    assert!(text.contains(words), "{text:?} does not say {words:?}");
}
