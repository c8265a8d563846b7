//! Handing files over Unix sockets, between ranks that may not open each other's through `/proc`.
//!
//! Each rank listens under a random name. A rank that connects to a peer queues one note there, and
//! the peer answers with its own when it next looks.
//!
//! ```text
//! hello    recipient's token, sender's address, sender's file
//! goodbye  recipient's token, sender's address, a byte for the reason unless it is good order
//! wake-up  nothing
//! ```
//!
//! The sender's ring lies in its own file, and the queue keeps that file alive. So a first message
//! needs nothing from its receiver, and outlives its sender.
//!
//! Anyone can connect to such a name. So a file goes only to the process and user that the peer's
//! address names, and a note counts only if it comes from this user and has this rank's token.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use taglane_sys::process::{credentials, random};
use taglane_sys::reserve::{self, Brief};
use taglane_sys::socket::{Connection, Listener};
use taglane_sys::{Errno, is_shortage};

use super::address::{ADDRESS_BYTES, Address, Locator};
use crate::Failure;

/// One look takes at most this many connections, so that strangers cannot hold a rank in it. It is
/// as many as the kernel queues by default.
const MOST_AT_ONCE: usize = 4096;

const REASON_AT: usize = 8 + ADDRESS_BYTES;

/// A note's sender, its file if the note is a hello, and its reason if it is a goodbye.
pub struct Note(pub Address, Brief<(usize, Option<File>)>, u8);

impl Note {
    pub fn file(&self) -> Option<&File> {
        self.1.1.as_ref()
    }

    pub fn failure(&self) -> Option<Failure> {
        Failure::from_number(self.2.into())
    }

    /// The file for good, unless descriptors are short.
    pub fn keep_file(self) -> Option<File> {
        self.1.keep()?.1
    }
}

/// This rank's listener.
#[derive(Default)]
pub struct Mailbox {
    listener: Option<Listener>,
    /// Connections whose note has not been sent yet, or could not be read for want of a descriptor.
    unread: Vec<Brief<Connection>>,
}

impl Mailbox {
    /// Listens, and gives the name. That is zero if sockets are not allowed, which most jobs
    /// never need.
    pub fn open() -> (Self, u64) {
        let listen = |name| Ok((Some(Listener::bind(name)?), name));
        let (listener, name) = random().and_then(listen).unwrap_or((None, 0));
        let unread = Vec::new();
        (Self { listener, unread }, name)
    }

    pub fn descriptor(&self) -> Option<RawFd> {
        self.listener.as_ref().map(Listener::as_raw_fd)
    }

    /// Whether a note may come with no wake-up.
    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Whether [`read`](Self::read) has anything to look at.
    pub fn has_mail(&self) -> bool {
        self.has_unread() || self.listener.as_ref().is_some_and(Listener::is_ready)
    }

    /// Takes the notes that have come for the rank with `token`. False if some had to be left.
    pub fn read(&mut self, token: u64, mut take: impl FnMut(Note)) -> bool {
        let Self { listener, unread } = self;
        let mut complete = true;
        // Says whether the connection is still needed.
        let mut read = |connection: &Brief<Connection>| match read_note(connection, token) {
            Ok(note) => {
                note.map(&mut take);
                false
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => true,
            Err(error) => {
                complete &= !is_shortage(&error);
                is_shortage(&error)
            }
        };
        unread.retain(&mut read);
        for _ in 0..MOST_AT_ONCE {
            let Some(listener) = listener.as_ref().filter(|listener| listener.is_ready()) else {
                return complete;
            };
            match reserve::open(|| listener.accept()) {
                Ok(connection) if read(&connection) => unread.push(connection),
                Ok(_) => {}
                Err(_) => break,
            }
        }
        false
    }
}

fn read_note(connection: &Connection, token: u64) -> io::Result<Option<Note>> {
    let (pid, user) = connection.peer()?;
    if user != credentials().0 {
        return Ok(None);
    }
    let mut bytes = [0; REASON_AT + 1];
    let received = reserve::open(|| connection.peek(&mut bytes))?;
    let address = bytes[..received.0.min(REASON_AT)].strip_prefix(&token.to_le_bytes());
    let address = address.and_then(|address| Address::decode(address).ok());
    let address = address.filter(|address| address.locator.process.pid == pid);
    Ok(address.map(|address| Note(address, received, bytes[REASON_AT])))
}

/// Queues a hello at a peer. The error is `ConnectionRefused` if the peer no longer listens.
pub fn send_hello(from: &Address, to: &Locator, file: &File) -> io::Result<()> {
    send(from, to, Some(file), &[])
}

pub fn send_goodbye(from: &Address, to: &Locator, failure: Option<Failure>) -> io::Result<()> {
    send(from, to, None, failure.map(|it| it as u8).as_slice())
}

fn send(from: &Address, to: &Locator, file: Option<&File>, reason: &[u8]) -> io::Result<()> {
    let connection = reserve::open(|| Connection::to(to.socket))?;
    match connection.peer()? {
        // A name is free for anyone to take once its owner has gone.
        (pid, _) if pid != to.process.pid => Err(Errno::CONNREFUSED.into()),
        (_, user) if user != credentials().0 => Err(io::Error::other("it belongs to another user")),
        _ => connection.send(
            &[&to.token.to_le_bytes(), &from.encode()[..], reason].concat(),
            file,
        ),
    }
}

/// Makes a peer's listener readable.
pub fn wake(peer: &Locator) -> io::Result<()> {
    reserve::open(|| Connection::to(peer.socket)).map(drop)
}

/// Whether a peer is known to have closed its listener.
pub fn has_closed(peer: &Locator) -> bool {
    reserve::open(|| Listener::exists(peer.socket)).is_ok_and(|exists| !*exists)
}
