//! Shares the launcher's socket with an MPI library, which takes it for its own.
//!
//! MPI would start the connection a second time, read replies that are ours, and end the connection
//! while addresses are still to be fetched. It may be loaded at any time, so its descriptor is always
//! replaced. A thread answers `init` and `finalize` there, and passes on all other bytes in turn.

use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use taglane_sys::descriptor::replace_socket;
use taglane_sys::process::without_signals;
use taglane_sys::socket::send_all;

use super::connection::{Connection, read, wait_for, word};
use crate::error::warn;

/// Puts the relay in the place of the socket at `fd`.
pub(super) fn start(fd: RawFd, launcher: Arc<Connection>) -> io::Result<()> {
    let (ours, theirs) = UnixStream::pair()?;
    let relay = thread::Builder::new().name("taglane-pmi".into());
    // When it ends, MPI finds its socket closed.
    without_signals(|| relay.spawn(move || serve(&ours, &launcher)))?;
    replace_socket(fd, theirs.into())
}

fn serve(mpi: &UnixStream, launcher: &Connection) -> io::Result<()> {
    let (server, mut buffer) = (launcher.socket(), [0; 4096]);
    let is_ready = |socket| wait_for([socket], Duration::ZERO);
    // From a request until the end of its reply, nobody else may ask.
    let mut turn = None;
    wait_for([mpi], Duration::MAX);
    loop {
        wait_for([mpi, server], Duration::MAX);
        if is_ready(mpi) {
            let request = read(mpi, &mut buffer)?;
            match own_reply(request) {
                Some(reply) => send_all(mpi, reply.as_bytes())?,
                None => {
                    turn.get_or_insert_with(|| launcher.take_turn());
                    send_all(server, request)?;
                }
            }
            continue;
        }
        // Whatever is left once it is nobody else's turn is for MPI.
        let held = turn.take().unwrap_or_else(|| launcher.take_turn());
        if is_ready(server) {
            let reply = read(server, &mut buffer)?;
            send_all(mpi, reply)?;
            // The second is how PMI-2 ends a reply.
            turn = (!matches!(reply.last(), Some(b'\n' | b';'))).then_some(held);
        }
    }
}

/// The reply to a request that must not reach the launcher. MPI writes each of them in one piece.
fn own_reply(request: &[u8]) -> Option<&'static str> {
    let line = str::from_utf8(request).ok()?;
    match word(line, "cmd")? {
        "init" if word(line, "pmi_version") == Some("1") => {
            Some("cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\n")
        }
        "init" => {
            warn(
                "MPI asks for PMI-2, but this process already speaks PMI-1 to its launcher. Start \
                 MPI first, and join through it: with `bootstrap::Mpi` in Rust, and with an \
                 `all_gather` in the worker's options in C",
            );
            Some("cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=-1\n")
        }
        "finalize" => Some("cmd=finalize_ack rc=0\n"),
        _ => None,
    }
}
