//! Wake-up pipes. Every end is open for reading and writing, so a write never raises SIGPIPE and
//! a poll never sees a hang-up.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;

use taglane_sys::process::thread_id;

use super::address::Locator;
use super::process::Handle;
use super::ration::{Ration, Rationed};
use super::segment;
use super::watch::Watch;
use crate::Result;

/// The pipes of peers that are kept open. Waking any other peer takes four more system calls.
static PIPES: Ration = Ration::new();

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
pub struct Waker(Option<Rationed<File>>);

impl Waker {
    pub fn wake(&mut self, locator: &Locator, watch: Option<&Watch>, pipe: Handle) -> Result<()> {
        if let Some(kept) = &self.0 {
            signal(kept);
        } else if let Some(pipe) = segment::open(locator, watch, pipe)? {
            signal(&pipe);
            self.0 = pipe.keep().and_then(|pipe| PIPES.keep(pipe));
        }
        Ok(())
    }
}
