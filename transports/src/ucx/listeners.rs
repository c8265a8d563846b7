//! Decides when UCX accepts TCP connections.
//!
//! Left alone, UCX accepts them on a thread of its own. If the process has no descriptor free just
//! then, it closes its listener and aborts. So that thread is told to ignore the listeners, and
//! UCX's handler for them is run from here, once it is known that there is room.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use taglane_sys::reserve;
use ucx_sys::UCS_OK;

use super::library::AsyncHandlers;
use super::sockets;
use crate::Result;
use crate::common::acceptor::Acceptor;
use crate::common::messaging::Shortage;
use crate::common::sockets::with;

/// UCX's handler accepts until none is waiting, so connections that arrive meanwhile need
/// descriptors too. With fewer than this to spare, they are turned away until it has finished.
/// More would be safer in a storm, and would delay more connections by a second.
const MARGIN: usize = 64;

struct Sockets {
    handlers: AsyncHandlers,
    listeners: Vec<RawFd>,
    /// The worker's address, which names the listeners' ports.
    address: Vec<u8>,
    /// The accepting thread has left work for the rank's own.
    deferred: AtomicBool,
}

pub(super) struct Listeners {
    _acceptor: Acceptor,
    sockets: Arc<Sockets>,
}

impl Listeners {
    /// # Safety
    /// The listeners must be those of a worker that outlives the result.
    pub unsafe fn take_over(
        handlers: AsyncHandlers,
        listeners: Vec<RawFd>,
        address: &[u8],
    ) -> Result<Self> {
        for &listener in &listeners {
            // SAFETY: it takes no pointers, and fails for a descriptor that has no handler.
            unsafe { (handlers.modify)(listener, 0) };
        }
        let sockets = Arc::new(Sockets {
            handlers,
            listeners: listeners.clone(),
            address: address.to_vec(),
            deferred: AtomicBool::new(false),
        });
        let shared = Arc::clone(&sockets);
        // The program may be opening files, so this thread accepts only when there is ample room.
        let _acceptor = Acceptor::start(listeners, move || {
            let ample = shared.has_ample_room();
            match ample {
                true => shared.accept(),
                false => shared.deferred.store(true, Ordering::Relaxed),
            }
            ample
        })?;
        Ok(Self { _acceptor, sockets })
    }

    /// Whether [`accept_deferred`](Self::accept_deferred) must precede the worker's next poll.
    pub fn is_deferred(&self) -> bool {
        self.sockets.deferred.load(Ordering::Relaxed)
    }

    /// Accepts with the help of the reserve, and says whether that was enough.
    #[cold]
    pub fn accept_deferred(&self) -> bool {
        let sockets = &self.sockets;
        sockets.deferred.store(false, Ordering::Relaxed);
        let tight = match sockets.has_ample_room() {
            true => &[][..],
            false => &sockets.listeners,
        };
        tight.iter().copied().for_each(sockets::ignore_callers);
        // UCX's last `accept`, which finds nothing, needs a free descriptor too.
        let waiting = sockets.waiting();
        let enough = reserve::make_room(waiting + Shortage::ROOM) > waiting;
        if enough {
            sockets.accept();
        }
        for &listener in tight {
            with(listener, |socket| socket.detach_filter());
        }
        reserve::make_room(Shortage::ROOM);
        enough
    }
}

impl Sockets {
    fn waiting(&self) -> usize {
        self.listeners.iter().copied().map(sockets::waiting).sum()
    }

    fn has_ample_room(&self) -> bool {
        let wanted = self.waiting() + MARGIN;
        reserve::count_free(wanted) == wanted
    }

    fn accept(&self) {
        const READABLE: u8 = 1;
        let (listeners, count) = (self.listeners.as_ptr(), self.listeners.len());
        sockets::opening(self.waiting() + Shortage::ROOM, &self.address, || {
            // SAFETY: the list has that length, and the worker that owns the handlers is live.
            while unsafe { (self.handlers.dispatch)(listeners, count, READABLE) } != UCS_OK {
                // The worker's next poll will now run the handler too, and needs room for that.
                self.deferred.store(true, Ordering::Relaxed);
                std::thread::sleep(Duration::from_micros(50));
            }
        });
    }
}
