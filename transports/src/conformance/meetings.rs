//! How the ranks of a check meet, and agree on its verdict.
//!
//! Each meeting is one all-gather whose first byte says whether the rank goes on. A rank that
//! stops says so at its next meeting, which is then the last for everybody. So ranks never
//! disagree on the number of all-gathers, wherever one of them fails.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use super::books::Books;
use super::rank::{Rank, pause};
use super::verdict::{Step, Stop, Verdict};
use crate::Transport;

// The first byte at a meeting.
const GOING_ON: u8 = 0;
const PASSED: u8 = 1;
const SKIPPED: u8 = 2;
const FAILED: u8 = 3;

impl Rank<'_> {
    pub fn barrier(&mut self) -> Step {
        self.gather(&[]).map(drop)
    }

    /// Meets the others without one call on the transport.
    pub fn barrier_unattended(&mut self) -> Step {
        self.gather_unattended().map(drop)
    }

    /// Does that too, and gives what the others have brought.
    pub fn gather_unattended(&mut self) -> Step<Vec<Vec<u8>>> {
        let transport = self.transport.take();
        let met = self.gather(&[]);
        self.transport = transport;
        met
    }

    pub fn gather(&mut self, bytes: &[u8]) -> Step<Vec<Vec<u8>>> {
        self.meet(GOING_ON, bytes)
    }

    fn meet(&mut self, state: u8, bytes: &[u8]) -> Step<Vec<Vec<u8>>> {
        let over = AtomicBool::new(false);
        let (books, transport) = (&mut self.books, self.transport.as_deref_mut());
        let (all, driven) = thread::scope(|scope| {
            let drive = |transport: &mut dyn Transport, books: &mut Books| {
                let (began, mut result) = (Instant::now(), Ok(()));
                while !over.load(Ordering::Relaxed) {
                    // Peers may still depend on this rank after it has found a fault.
                    result = result.and(books.poll(transport));
                    pause(began.elapsed());
                }
                result
            };
            let driver = transport.map(|transport| scope.spawn(move || drive(transport, books)));
            let all = catch_unwind(AssertUnwindSafe(|| {
                (self.all_gather)(&[&[state], bytes].concat())
            }));
            over.store(true, Ordering::Relaxed);
            let driven = driver.map_or(Ok(Ok(())), |driver| driver.join());
            (
                all,
                driven.unwrap_or_else(|panic| Err(Stop::panicked(&*panic))),
            )
        });
        let broken =
            |why: &str| Stop::Agreed(Verdict::Failed(format!("the all-gather failed: {why}")));
        let mut all = all
            .map_err(|_| broken("it panicked"))?
            .map_err(|why| broken(&why))?;
        if all.len() != self.size as usize || all.iter().any(Vec::is_empty) {
            return Err(broken("it lost a rank's bytes"));
        }
        if let Some(verdict) = verdict(&all) {
            return Err(Stop::Agreed(verdict));
        }
        all.iter_mut().for_each(|bytes| _ = bytes.remove(0));
        driven.map(|()| all)
    }

    /// Ends a check that went well so far: nothing is left pending, and nothing more turns up.
    pub fn finish(&mut self) -> Step {
        self.drain()?;
        self.barrier()?;
        self.progress()
    }

    /// Holds the last meeting, unless that has happened, and closes the transport.
    pub fn conclude(mut self, ending: Step) -> Verdict {
        let last = match ending {
            Ok(()) => self.meet(PASSED, &[]),
            Err(Stop::Skipped(why)) => self.meet(SKIPPED, why.as_bytes()),
            Err(Stop::Failed(why) | Stop::Denied(why)) => self.meet(FAILED, why.as_bytes()),
            Err(agreed) => Err(agreed),
        };
        match (
            last,
            catch_unwind(AssertUnwindSafe(|| self.transport = None)),
        ) {
            (_, Err(_)) => Verdict::Failed("the transport panicked when dropped".into()),
            (Err(Stop::Agreed(verdict)), _) => verdict,
            _ => Verdict::Failed("the all-gather changed this rank's bytes".into()),
        }
    }
}

/// The verdict of a meeting at which some rank has stopped.
fn verdict(all: &[Vec<u8>]) -> Option<Verdict> {
    let saying = |state| {
        let ranks = all
            .iter()
            .enumerate()
            .filter(move |(_, bytes)| bytes[0] == state);
        ranks.map(|(rank, bytes)| (rank, String::from_utf8_lossy(&bytes[1..])))
    };
    // A large job would repeat one fault thousands of times.
    let faults: Vec<_> = saying(FAILED)
        .take(4)
        .map(|(rank, why)| format!("rank {rank}: {why}"))
        .collect();
    if !faults.is_empty() {
        return Some(Verdict::Failed(faults.join("; ")));
    }
    if let Some((_, why)) = saying(SKIPPED).next() {
        return Some(Verdict::Skipped(why.into()));
    }
    match saying(PASSED).count() {
        0 => None,
        count if count == all.len() => Some(Verdict::Passed),
        _ => Some(Verdict::Failed("the ranks fell out of step".into())),
    }
}
