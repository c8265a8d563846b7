//! The socket to the launcher. A request is one line of `key=value` words, and so is its reply.

use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use taglane_sys::event::Poller;
use taglane_sys::socket::send_all;

/// Launchers' own lines have at most a few KiB.
const LONGEST_REPLY: usize = 64 << 10;

pub(super) struct Connection {
    socket: UnixStream,
    /// Held from a request until its reply. It has the reason, once the two are out of step.
    turn: Mutex<Option<String>>,
}

/// A reply of the expected kind that reports no failure.
pub(super) struct Reply(String);

impl Connection {
    pub fn new(socket: UnixStream) -> Self {
        let turn = Mutex::new(None);
        Self { socket, turn }
    }

    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }

    pub fn take_turn(&self) -> MutexGuard<'_, Option<String>> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends `cmd=` and the request, and waits up to `patience` for the reply `cmd=expected`.
    pub fn ask(&self, request: &str, expected: &str, patience: Duration) -> io::Result<Reply> {
        let mut broken = self.take_turn();
        let command = request.split(' ').next().unwrap_or_default();
        let fail = |why: &str| io::Error::other(format!("the launcher's PMI-1 server {why}"));
        if let Some(why) = &*broken {
            return Err(fail(why));
        }
        let why = match self.exchange(request, patience).map(Reply) {
            Ok(reply) if reply.word("cmd") != Some(expected) => {
                format!("answered `{command}` with {}", reply.quoted())
            }
            // Some servers leave out the code when it is zero.
            Ok(reply) if reply.word("rc").is_none_or(|code| code == "0") => return Ok(reply),
            Ok(reply) => return Err(fail(&format!("refused `{command}`: {}", reply.quoted()))),
            Err(error) => match error.kind() {
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset | ErrorKind::UnexpectedEof => {
                    format!("closed its connection at `{command}`")
                }
                ErrorKind::TimedOut => format!("did not answer `{command}` in {patience:?}"),
                _ => format!("failed at `{command}`: {error}"),
            },
        };
        Err(fail(broken.insert(why)))
    }

    pub fn send(&self, request: &str) -> io::Result<()> {
        send_all(&self.socket, format!("cmd={request}\n").as_bytes())
    }

    /// Sends the last request. It waits for the reply, but for no other thread's turn.
    pub fn finish(&self, request: &str, patience: Duration) {
        match self.turn.try_lock() {
            Ok(broken) if broken.is_none() => drop(self.exchange(request, patience)),
            _ => drop(self.send(request)),
        }
    }

    fn exchange(&self, request: &str, patience: Duration) -> io::Result<String> {
        self.send(request)?;
        let (began, mut line, mut buffer) = (Instant::now(), Vec::new(), [0; 4096]);
        let invalid = |why| Err(io::Error::new(ErrorKind::InvalidData, why));
        loop {
            let left = patience.saturating_sub(began.elapsed());
            if !wait_for([&self.socket], left) {
                return Err(ErrorKind::TimedOut.into());
            }
            line.extend(read(&self.socket, &mut buffer)?);
            match line.iter().position(|&byte| byte == b'\n') {
                Some(end) if end + 1 < line.len() => return invalid("it sent more than one line"),
                Some(end) => return Ok(String::from_utf8_lossy(&line[..end]).into_owned()),
                None if line.len() > LONGEST_REPLY => return invalid("its reply has no end"),
                None => {}
            }
        }
    }
}

/// Whether one of the sockets has become readable in time. Signals do not end the wait.
pub(super) fn wait_for<const N: usize>(sockets: [&UnixStream; N], patience: Duration) -> bool {
    /// Older kernels take a timeout only in 32 bits of milliseconds.
    const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

    let (began, mut poller) = (Instant::now(), Poller::default());
    loop {
        let left = patience.saturating_sub(began.elapsed());
        let is_ready = poller.sleep(sockets.map(AsRawFd::as_raw_fd), left.min(LONGEST_SLEEP));
        if is_ready || left.is_zero() {
            return is_ready;
        }
    }
}

/// What a readable socket holds. Its end is an error.
pub(super) fn read<'a>(mut socket: &UnixStream, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    match socket.read(buffer) {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Ok(len) => Ok(&buffer[..len]),
        Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => {
            Ok(&[])
        }
        Err(error) => Err(error),
    }
}

/// The value of a line's first word with this key.
pub(super) fn word<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    (line.split_ascii_whitespace()).find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
}

impl Reply {
    fn word(&self, key: &str) -> Option<&str> {
        word(&self.0, key)
    }

    /// What `parse` makes of a value that the reply must have.
    pub fn value<T>(&self, key: &str, parse: impl FnOnce(&str) -> Option<T>) -> io::Result<T> {
        self.word(key).and_then(parse).ok_or_else(|| {
            let line = self.quoted();
            io::Error::other(format!(
                "the launcher's PMI-1 server gave no usable `{key}` in {line}"
            ))
        })
    }

    fn quoted(&self) -> String {
        format!("{:?}", self.0.chars().take(120).collect::<String>())
    }
}
