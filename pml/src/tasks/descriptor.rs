//! The descriptor through which an event loop sleeps on a worker.

use std::os::fd::BorrowedFd;

use crate::engine::wait::Sleeper;
use crate::{Result, Worker};

impl Worker {
    /// The one descriptor that an event loop watches for reading. Never read from it. Repeat:
    ///
    /// 1. Call [`prepare_sleep`](Self::prepare_sleep).
    /// 2. Test what is awaited.
    /// 3. Sleep until the descriptor is readable.
    ///
    /// Whatever happens after step 1 makes it readable, also if another call into this worker
    /// finds it first, so no wake-up is lost. It suits level- and edge-triggered loops.
    #[allow(unsafe_code)]
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let mut engine = self.world().local().engine();
        let descriptor = engine.alarm(Sleeper::Program)?.descriptor();
        // SAFETY: an alarm lasts as long as the engine, which the borrowed worker keeps.
        Ok(unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    /// Makes progress, and has the [`descriptor`](Self::descriptor) become readable when there is
    /// more to do: at the next event, or in a tenth of a second to look for dead peers.
    pub fn prepare_sleep(&self) -> Result<()> {
        let local = self.world().local();
        let mut engine = local.engine();
        let prepared = engine.set_alarm(Sleeper::Program);
        local.finish_call(engine);
        prepared
    }
}
