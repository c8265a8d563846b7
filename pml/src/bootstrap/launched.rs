//! A rank's side of `taglane run`.

use std::os::unix::net::UnixStream;
use std::sync::{Mutex, PoisonError};
use std::{env, io};

use super::interface::{Bootstrap, RANK_VARIABLE, SIZE_VARIABLE, SOCKET_VARIABLE};
use super::socket;

/// A rank that `taglane run` started.
///
/// It talks to the launcher over an inherited socket that has no name, so no other process can
/// reach it and nothing is left behind. A process may make several workers, one after another, if
/// every rank makes them in the same order.
#[derive(Debug)]
pub struct Launched {
    rank: u32,
    size: u32,
    socket: UnixStream,
}

impl Launched {
    /// Joins the job that started this process, or returns `None` if `taglane run` did not.
    ///
    /// It is an error if the launcher's variables are there but its socket is not: carrying on
    /// alone would silently turn one job into many.
    pub fn from_env() -> io::Result<Option<Self>> {
        let Some(name) = env::var_os(SOCKET_VARIABLE).filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        let (rank, size) = (number(RANK_VARIABLE)?, number(SIZE_VARIABLE)?);
        if rank >= size {
            let message = format!("{RANK_VARIABLE}={rank} is not below {SIZE_VARIABLE}={size}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let Some(socket) = socket::inherited(&name.to_string_lossy())? else {
            let message = format!(
                "this process did not inherit the socket that {SOCKET_VARIABLE}={name:?} names: \
                 a wrapper under `taglane run` must leave descriptors open, and a process that \
                 is not a rank must have the variable unset"
            );
            return Err(io::Error::new(io::ErrorKind::NotConnected, message));
        };
        Ok(Some(Self { rank, size, socket }))
    }

    fn exchange(&self, mine: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut request = Vec::new();
        socket::encode(mine, &mut request)?;
        socket::send(&self.socket, &request)?;
        let failure = socket::read_piece(&self.socket)?;
        if !failure.is_empty() {
            let message = String::from_utf8_lossy(&failure);
            return Err(io::Error::new(io::ErrorKind::ConnectionAborted, message));
        }
        let pieces = (0..self.size).map(|_| socket::read_piece(&self.socket));
        pieces.collect()
    }
}

fn number(variable: &str) -> io::Result<u32> {
    let text = env::var(variable).unwrap_or_default();
    text.parse().map_err(|_| {
        let message = format!("{variable}={text:?} is not the number that `taglane run` set");
        io::Error::new(io::ErrorKind::InvalidInput, message)
    })
}

impl Bootstrap for Launched {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, InvalidData, UnexpectedEof};

        // Every `Launched` of a process shares one stream.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);

        let pieces = self.exchange(mine).map_err(|error| match error.kind() {
            kind @ (BrokenPipe | ConnectionReset | UnexpectedEof) => {
                io::Error::new(kind, "the launcher has closed its connection to this rank")
            }
            _ => error,
        })?;
        if pieces[self.rank as usize] != mine {
            let message = format!("another process has joined the job as rank {}", self.rank);
            return Err(io::Error::new(InvalidData, message));
        }
        Ok(pieces)
    }
}
