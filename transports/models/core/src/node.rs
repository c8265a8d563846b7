//! A process's one device: its lock, its thread and its counters.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::*};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Fabric, Port, Settings};

/// How long the thread pauses between rounds while it holds commands back, in nanoseconds.
const ROUND: i64 = 30_000;
/// One empty poll in this many does a round itself. Ranks that spin on every core would otherwise
/// wait for the scheduler to run the thread.
const HELP: usize = 8;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A count for the report.
#[derive(Debug, Default)]
pub struct Counter(AtomicI64);

impl Counter {
    /// Changes the count.
    pub fn add(&self, change: i64) {
        self.0.fetch_add(change, Relaxed);
    }
}

/// A completion queue. Polling an empty one takes no lock.
#[derive(Debug)]
pub struct Queue<T> {
    entries: Mutex<VecDeque<T>>,
    len: AtomicUsize,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            entries: Mutex::default(),
            len: AtomicUsize::new(0),
        }
    }
}

impl<T> Queue<T> {
    /// Appends an entry.
    pub fn push(&self, entry: T) {
        let mut entries = lock(&self.entries);
        entries.push_back(entry);
        self.len.store(entries.len(), Release);
    }

    /// Takes the oldest entry.
    pub fn pop(&self) -> Option<T> {
        if self.unread() == 0 {
            return None;
        }
        let mut entries = lock(&self.entries);
        let entry = entries.pop_front();
        self.len.store(entries.len(), Release);
        entry
    }

    /// How many entries it has.
    pub fn unread(&self) -> usize {
        self.len.load(Acquire)
    }
}

/// The device of this process, with a vendor's state `S`.
pub struct Model<P, S> {
    fabric: Mutex<Fabric<P>>,
    state: S,
    report: Option<String>,
    alarm: UnixStream,
    /// The thread sleeps with no timeout.
    is_parked: AtomicBool,
    polls: AtomicUsize,
    /// Registrations that are open, or that were left for their port to take along.
    pub registrations: Counter,
    /// Queues that are open.
    pub queues: Counter,
    /// Other handles that are open.
    pub handles: Counter,
    /// Calls that broke the device's rules.
    pub rejected: Counter,
}

impl<P, S> Deref for Model<P, S> {
    type Target = S;
    fn deref(&self) -> &S {
        &self.state
    }
}

impl<P: Port, S: Send + Sync + 'static> Model<P, S> {
    /// Starts the device, which lasts as long as the process, and has `at_exit` run at its end.
    pub fn start(
        network: &'static str,
        settings: Settings,
        state: S,
        at_exit: extern "C" fn(),
    ) -> std::io::Result<&'static Self> {
        let (alarm, bell) = UnixStream::pair()?;
        alarm.set_nonblocking(true)?;
        bell.set_nonblocking(true)?;
        let model: &Self = Box::leak(Box::new(Self {
            report: settings.report.clone(),
            fabric: Mutex::new(Fabric::new(network, settings)?),
            state,
            alarm,
            is_parked: AtomicBool::new(false),
            polls: AtomicUsize::new(0),
            registrations: Counter::default(),
            queues: Counter::default(),
            handles: Counter::default(),
            rejected: Counter::default(),
        }));
        stay_loaded(at_exit);
        let thread = std::thread::Builder::new().name(network.into());
        thread.spawn(move || model.run(bell))?;
        // SAFETY: the function is in this library, which is never unloaded.
        unsafe { libc::atexit(at_exit) };
        Ok(model)
    }

    /// Works on the fabric, and wakes the thread if that leaves it something to do.
    pub fn with<R>(&self, work: impl FnOnce(&mut Fabric<P>) -> R) -> R {
        let mut fabric = lock(&self.fabric);
        let result = work(&mut fabric);
        self.unlock(fabric);
        result
    }

    /// Lends the device the time of a caller that found its queue empty.
    pub fn help(&self) {
        if self.polls.fetch_add(1, Relaxed).is_multiple_of(HELP)
            && let Ok(mut fabric) = self.fabric.try_lock()
        {
            fabric.step();
            self.unlock(fabric);
        }
    }

    fn unlock(&self, mut fabric: MutexGuard<'_, Fabric<P>>) {
        let stale = std::mem::take(&mut fabric.rewired) || fabric.has_work();
        let wake = stale && self.is_parked.swap(false, Relaxed);
        drop(fabric);
        if wake {
            // If the socket is full, the thread has a wake-up waiting.
            (&self.alarm).write_all(&[0]).ok();
        }
    }

    fn run(&self, mut bell: UnixStream) {
        become_device_thread();
        loop {
            let mut fabric = lock(&self.fabric);
            fabric.step();
            fabric.rewired = false;
            let (busy, mut descriptors) = (fabric.has_work(), fabric.descriptors());
            self.is_parked.store(!busy, Relaxed);
            drop(fabric);
            descriptors.push(libc::pollfd {
                fd: bell.as_raw_fd(),
                events: libc::POLLIN,
                revents: 0,
            });
            let pause = libc::timespec {
                tv_sec: 0,
                tv_nsec: ROUND,
            };
            let timeout = if busy { &raw const pause } else { ptr::null() };
            let count = descriptors.len() as _;
            // SAFETY: the pointer and the count describe `descriptors`, and `pause` is alive.
            unsafe { libc::ppoll(descriptors.as_mut_ptr(), count, timeout, ptr::null()) };
            if descriptors.last().is_some_and(|bell| bell.revents != 0) {
                while bell.read(&mut [0; 64]).is_ok_and(|count| count == 64) {}
            }
        }
    }

    /// Appends one line of counts to the file that the settings name, if they name one.
    pub fn report(&self) {
        let Some(path) = &self.report else { return };
        let [registrations, queues, handles, rejected] = [
            &self.registrations,
            &self.queues,
            &self.handles,
            &self.rejected,
        ]
        .map(|counter| counter.0.load(Relaxed));
        let line = format!(
            "pid={} registrations={registrations} queues={queues} handles={handles} \
             rejected={rejected}\n",
            std::process::id(),
        );
        let file = std::fs::File::options()
            .create(true)
            .append(true)
            .open(path);
        if let Err(error) = file.and_then(|mut file| file.write_all(line.as_bytes())) {
            eprintln!("device model: cannot write {path}: {error}");
        }
    }
}

/// Keeps `dlclose` from unmapping the library that holds `function`, whose thread runs on.
fn stay_loaded(function: extern "C" fn()) {
    // SAFETY: `Dl_info` is plain data, and `dladdr` leaves a valid name in it when it succeeds.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(function as *const _, &mut info) != 0 {
            libc::dlopen(info.dli_fname, libc::RTLD_NOW | libc::RTLD_NOLOAD);
        }
    }
}

/// Leaves signals to the program's own threads, and asks for short time slices, with which Linux
/// 6.12 and later let this thread interrupt a spinning one. Neither has to succeed.
fn become_device_thread() {
    // SAFETY: both structures are plain data, filled in before use, and affect only this thread.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigfillset(&mut signals);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, ptr::null_mut());
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        attributes.size = size_of_val(&attributes) as u32;
        attributes.sched_nice = libc::getpriority(libc::PRIO_PROCESS, 0);
        attributes.sched_runtime = 100_000;
        libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
    }
}
