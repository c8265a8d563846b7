//! Processes of other jobs, which only the raw engine admits. Each job is one rank on a thread.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use taglane::raw::{Addresses, Buffer, Context, Endpoint, Engine, Id, Identity, Registry, Tag};

use crate::support::*;
use crate::system::heap_use;

const HOST: u32 = 1000;

/// The launcher: it has each job's address, and a barrier of two jobs.
#[derive(Clone, Default)]
struct Launcher {
    addresses: Arc<Mutex<HashMap<u32, Vec<u8>>>>,
    arrivals: Arc<AtomicU32>,
}

impl Registry for Launcher {
    fn first_address(&mut self, of: Identity) -> taglane::Result<Vec<u8>> {
        Ok(self.addresses.lock().unwrap()[&of.job].clone())
    }

    fn later_address(&mut self, of: Identity) -> taglane::Result<Vec<u8>> {
        self.first_address(of)
    }

    fn publish_later(&mut self, _: &[u8]) -> taglane::Result<()> {
        unreachable!("the settings name the transport")
    }
}

struct Process {
    engine: Engine,
    launcher: Launcher,
}

impl Process {
    fn start(launcher: &Launcher, net: Net, job: u32) -> Self {
        let mut settings = Settings::default();
        net.select(&mut settings);
        let endpoint = Endpoint::open_in(Some(job), settings, 0, 1).unwrap();
        launcher
            .addresses
            .lock()
            .unwrap()
            .insert(job, endpoint.address());
        let mut engine = Engine::new(endpoint, Box::new(Addresses::new(&[vec![]]))).unwrap();
        engine.expect_guests(Box::new(launcher.clone()));
        let launcher = launcher.clone();
        Self { engine, launcher }
    }

    fn until(&mut self, is_done: impl Fn(&Engine) -> bool) {
        while !is_done(&self.engine) {
            self.engine.progress();
            thread::yield_now();
        }
    }

    /// As Open MPI's barriers do, it makes no progress.
    fn barrier(&self) {
        let arrivals = &self.launcher.arrivals;
        let end = (arrivals.fetch_add(1, SeqCst) | 1) + 1;
        while arrivals.load(SeqCst) < end {
            thread::yield_now();
        }
    }

    fn meet(&mut self, job: u32, context: u16) -> Context {
        let (context, other) = (Context::new(context), Identity { job, rank: 0 });
        self.barrier();
        (self.engine.open_context_with_guests(context, 0, &[other])).unwrap();
        self.barrier();
        context
    }

    fn finish(&mut self, id: Id) -> taglane::Result<Status> {
        self.until(|engine| !engine.is_active(id));
        let outcome = self.engine.outcome(id);
        self.engine.free(id);
        outcome
    }

    fn swap(&mut self, context: Context, stamp: u64, len: usize) {
        let mut bytes = [pattern(stamp, len), vec![0; len]];
        // SAFETY: both requests end before the vectors are used again.
        let [from, into] =
            (bytes.each_mut()).map(|it| unsafe { Buffer::contiguous(it.as_mut_ptr(), len) });
        let receive = self.engine.irecv(context, Some(0), None, into).unwrap();
        let send = (self.engine).isend(context, 0, Tag::MAX, from, Mode::Synchronous);
        self.finish(send.unwrap()).unwrap();
        self.finish(receive).unwrap();
        assert_pattern(&bytes[1], stamp);
    }

    /// Waits until its one guest's number is free.
    fn await_dismissal(&mut self) {
        self.until(|engine| engine.identity(1).is_none());
    }
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// Guests end in turn by agreement, by closing and by vanishing.
fn guests_leave_nothing_behind(net: Net) {
    let launcher = Launcher::default();
    let mut host = Process::start(&launcher, net, HOST);
    let be_guest = |job: u32| {
        let mut guest = Process::start(&launcher, net, job);
        let context = guest.meet(HOST, 3);
        guest.swap(context, job.into(), LONG);
        match job % 3 {
            0 => {
                guest.engine.close_context(context);
                guest.await_dismissal();
            }
            1 => guest.engine.close().unwrap(),
            _ => guest.barrier(),
        }
    };
    let visit = |host: &mut Process, job: u32| {
        let context = host.meet(job, 3);
        assert_eq!(host.engine.identity(1), Some(Identity { job, rank: 0 }));
        host.swap(context, job.into(), LONG);
        if job % 3 == 2 {
            host.barrier();
        }
        if !job.is_multiple_of(3) {
            host.until(|engine| engine.gone_ranks() == [1]);
            assert_gone(host.engine.peek(context, Some(0), None), 1);
        }
        host.engine.close_context(context);
        host.await_dismissal();
        assert_eq!(host.engine.gone_ranks(), []);
    };
    let mut have_visits = |jobs: Range<u32>| {
        thread::scope(|scope| {
            scope.spawn(|| jobs.clone().for_each(be_guest));
            heap_use(|| jobs.clone().for_each(|job| visit(&mut host, job)))
        })
    };
    have_visits(0..3);
    let (before, mut jobs) = (descriptors(), 3);
    // A queue may meet a new peak in any stretch, and a leak grows in every one. Each more than
    // doubles the jobs so far, so that a table which doubles does so too.
    let is_level = [9, 21, 45, 93].into_iter().any(|end| {
        let stretch = std::mem::replace(&mut jobs, end)..end;
        let grown = have_visits(stretch.clone()).bytes;
        println!("the heap has grown by {grown} bytes in the jobs {stretch:?}");
        grown < 8 * stretch.len() as isize
    });
    assert!(is_level);
    host.until(|_| descriptors() <= before);
    let received = host.engine.counters().total().received_messages;
    assert_eq!(received, u64::from(jobs));
}

/// Each frees a context at once, after some polls, or only after the next meeting.
fn guests_meet_again_whenever_each_let_go(net: Net) {
    let launcher = Launcher::default();
    let live = |own: u32, other: u32| {
        let (mut process, mut kept) = (Process::start(&launcher, net, own), None);
        for round in 0..18 {
            let context = process.meet(other, round % 2);
            kept.take().inspect(|&it| process.engine.close_context(it));
            process.swap(context, round.into(), ONE_OF_EACH[usize::from(round) % 4]);
            match if own == HOST {
                round % 3
            } else {
                round / 3 % 3
            } {
                0 => process.engine.close_context(context),
                1 => kept = Some(context),
                _ => {
                    (0..200).for_each(|_| _ = process.engine.progress());
                    process.engine.close_context(context);
                }
            }
        }
        process.await_dismissal();
    };
    thread::scope(|scope| {
        scope.spawn(|| live(1, HOST));
        live(HOST, 1);
    });
}

fn a_device_that_has_no_guests_says_so(net: Net) {
    let launcher = Launcher::default();
    let [mut host, _guest] = [HOST, 1].map(|job| Process::start(&launcher, net, job));
    let (context, guest) = (Context::new(0), Identity { job: 1, rank: 0 });
    (host.engine.open_context_with_guests(context, 0, &[guest])).unwrap();
    let sent = (host.engine).isend(context, 0, Tag::MAX, Buffer::EMPTY, Mode::Standard);
    assert_says(sent, "it reaches only the ranks of this job");
}

macro_rules! on {
    ($case:ident: $($net:ident)+) => {
        mod $case {
            use super::*;
            $(#[test]
            fn $net() {
                let net = Net::named(stringify!($net));
                let isolated = Isolated { env: net.env(), ..Isolated::default() };
                isolated.run(|| super::$case(net));
            })+
        }
    };
}

on!(guests_leave_nothing_behind: shm ucx_tcp ucx_sm ofi_tcp ofi_shm);
on!(guests_meet_again_whenever_each_let_go: shm ucx_tcp ucx_sm ofi_tcp ofi_shm);
on!(a_device_that_has_no_guests_says_so: utofu_model);
