//! An executor with no reactor, wakers that can be watched, and ranks on other threads.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use taglane::bootstrap::Threads;
use taglane::{ProgressThread, Settings, SharedCommunicator, Worker};
use taglane_tests::Job;

/// Over every transport's eager limit.
pub const LONG: usize = 600_000;

/// Counts its wake-ups, and unparks the thread that made it.
pub struct Bell(AtomicUsize, Thread);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
        self.1.unpark();
    }
}

impl Bell {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(AtomicUsize::new(0), thread::current()))
    }

    pub fn rings(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }

    pub fn wait_past(&self, rings: usize) {
        while self.rings() == rings {
            thread::park();
        }
    }
}

pub fn poll_with<F: Future + Unpin>(future: &mut F, waker: impl Into<Waker>) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(&waker.into()))
}

/// Polls only when woken. Also gives how many times it was.
pub fn count_wakes<F: IntoFuture>(future: F) -> (F::Output, usize) {
    let (mut future, bell) = (pin!(future.into_future()), Bell::new());
    loop {
        let rings = bell.rings();
        match poll_with(&mut future, bell.clone()) {
            Poll::Ready(output) => return (output, rings),
            Poll::Pending => bell.wait_past(rings),
        }
    }
}

pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    count_wakes(future).0
}

pub fn tokio() -> tokio::runtime::Runtime {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().build().unwrap()
}

/// A job whose futures poll for a moment before they sleep, as they do by default.
pub fn spinning_job(ranks: u32) -> Job {
    Job::new(ranks).with(|settings| settings.spin = std::time::Duration::from_micros(20))
}

pub fn progress_threads<const RANKS: usize>(settings: &Settings) -> [ProgressThread; RANKS] {
    let start = |mut member: Threads| {
        let settings = settings.clone();
        thread::spawn(|| ProgressThread::spawn(move || Worker::new(&mut member, settings)))
    };
    let started: Vec<_> = Threads::group(RANKS as u32)
        .into_iter()
        .map(start)
        .collect();
    let mut started = started.into_iter().map(|t| t.join().unwrap().unwrap());
    [(); RANKS].map(|()| started.next().unwrap())
}

/// Runs `body` on another thread, while this one serves the worker.
pub fn on_another_thread(worker: &Worker, body: impl FnOnce(SharedCommunicator) + Send) {
    let shared = worker.world().share().unwrap();
    thread::scope(|threads| {
        threads.spawn(|| body(shared));
        worker.serve();
    });
}

/// A field of `/proc/self/task/*/status` for each thread that has this name.
pub fn thread_status(name: &str, field: &str) -> Vec<String> {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    tasks
        .flat_map(|task| std::fs::read_to_string(task.unwrap().path().join("status")))
        .filter(|status| status.starts_with(&format!("Name:\t{name}\n")))
        .flat_map(|status| {
            let value = status.lines().find_map(|line| line.strip_prefix(field));
            value.map(|value| value.trim().to_owned())
        })
        .collect()
}
