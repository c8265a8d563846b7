//! Wake-up pipes. Every end is open for reading and writing, so a write never raises SIGPIPE and
//! a poll never sees a hang-up.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;

use taglane_sys::process::{descriptor_limit, thread_id};

use super::address::Locator;
use super::atomic::{AtomicUsize, Ordering::Relaxed};
use super::process::Handle;
use super::segment;
use crate::Result;

/// How many peers' pipes this process keeps open. It takes at most an eighth of its descriptors,
/// which belong to the host program. Waking any other peer takes four more system calls.
static KEPT: AtomicUsize = AtomicUsize::new(0);

/// Makes a rank's own pipe. Opening it as peers will also proves that `/proc` allows that.
pub fn pipe() -> io::Result<File> {
    let (reader, _writer) = io::pipe()?;
    let reader = File::from(OwnedFd::from(reader));
    let pipe = Handle::of(&reader)?.open(thread_id())?.keep();
    pipe.ok_or(taglane_sys::Errno::MFILE.into())
}

/// Makes a pipe readable.
pub fn signal(mut pipe: &File) {
    // It never blocks, and fails only when it is full and so readable already.
    let _ = pipe.write(&[1]);
}

/// Empties a pipe.
pub fn drain(mut pipe: &File) {
    let mut bytes = [0; 64];
    while pipe.read(&mut bytes).is_ok_and(|len| len == bytes.len()) {}
}

/// The way to wake one peer. Its pipe is opened when it first sleeps.
#[derive(Default)]
pub struct Waker(Option<File>);

impl Waker {
    pub fn wake(&mut self, locator: &Locator, pipe: Handle) -> Result<()> {
        if let Some(kept) = &self.0 {
            signal(kept);
        } else if let Some(pipe) = segment::open(locator, pipe)? {
            signal(&pipe);
            let limit = (descriptor_limit() / 8) as usize;
            let admit = |kept| (kept < limit).then_some(kept + 1);
            let is_admitted = |_: &File| KEPT.fetch_update(Relaxed, Relaxed, admit).is_ok();
            self.0 = pipe.keep().filter(is_admitted);
        }
        Ok(())
    }
}

impl Drop for Waker {
    fn drop(&mut self) {
        if self.0.is_some() {
            KEPT.fetch_sub(1, Relaxed);
        }
    }
}
