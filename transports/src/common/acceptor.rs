//! A thread that accepts TCP connections while the rank computes.
//!
//! The kernel queues only `net.core.somaxconn` connections for a listener, which is 128 before
//! Linux 5.4. It ignores later ones, so to their ranks a busy peer would look like a dead path.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use taglane_sys::event::{Flag, Poller};

use crate::error::{Error, Result};

/// The pause after connections had to be left waiting. A shorter one would take them sooner once
/// there is room, and burn more of a core until then.
const PAUSE: Duration = Duration::from_millis(10);

/// Dropping it ends the thread.
pub struct Acceptor {
    stop: Arc<(AtomicBool, Flag)>,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    /// Calls `accept` whenever a listener has connections waiting. It says whether it took them.
    pub fn start(
        listeners: Vec<RawFd>,
        mut accept: impl FnMut() -> bool + Send + 'static,
    ) -> Result<Self> {
        let failed = |why| Error::Unavailable(format!("cannot start to accept connections: {why}"));
        let stop = Arc::new((AtomicBool::new(false), Flag::new().map_err(failed)?));
        let told = Arc::clone(&stop);
        let run = move || {
            let (mut poller, wake) = (Poller::default(), told.1.as_raw_fd());
            loop {
                let ready = poller.sleep(listeners.iter().copied().chain([wake]), Duration::MAX);
                if told.0.load(Ordering::Acquire) {
                    return;
                }
                if !ready || !accept() {
                    poller.sleep([wake], PAUSE);
                }
            }
        };
        let builder = Builder::new().name("taglane-accept".into());
        let thread = taglane_sys::process::without_signals(|| builder.spawn(run));
        let thread = Some(thread.map_err(failed)?);
        Ok(Self { stop, thread })
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.stop.0.store(true, Ordering::Release);
        self.stop.1.raise();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
