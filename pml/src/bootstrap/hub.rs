//! The launcher's side of `taglane run`: each rank has a thread that gathers on its behalf.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::Arc;
use std::{io, thread};

use super::interface::{Bootstrap, RANK_VARIABLE, SIZE_VARIABLE, SOCKET_VARIABLE};
use super::{Threads, socket};

/// Starts the ranks of a job and serves their [`Launched`](super::Launched) bootstraps.
///
/// This is for the `taglane` command and for tests. It may change in any release.
#[derive(Debug)]
pub struct Hub {
    unstarted: std::vec::IntoIter<Threads>,
    sockets: Vec<Arc<UnixStream>>,
}

impl Hub {
    /// A hub for `size` ranks, none of them started.
    pub fn new(size: u32) -> Self {
        Self {
            unstarted: Threads::group(size).into_iter(),
            sockets: Vec::new(),
        }
    }

    /// Starts `command` as the next rank.
    pub fn spawn(&mut self, mut command: Command) -> io::Result<Child> {
        let member = self.unstarted.next();
        let member = member.ok_or_else(|| io::Error::other("every rank has been started"))?;
        let (ours, theirs) = UnixStream::pair()?;
        let name = socket::pass_to_child(&theirs, &mut command)?;
        command
            .env(SOCKET_VARIABLE, name)
            .env(RANK_VARIABLE, member.rank().to_string())
            .env(SIZE_VARIABLE, member.size().to_string());
        let ours = Arc::new(ours);
        self.sockets.push(Arc::clone(&ours));
        let server = thread::Builder::new().name(format!("rank {}", member.rank()));
        server.spawn(move || {
            // However it ended, the rank learns of it from the socket and the others from `member`.
            let _ = serve(member, &ours);
            let _ = ours.shutdown(Shutdown::Both);
        })?;
        command.spawn()
    }

    /// Tells the hub that a rank has exited, in case a child of it still holds its socket open.
    pub fn exited(&self, rank: u32) {
        if let Some(socket) = self.sockets.get(rank as usize) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        (0..self.sockets.len()).for_each(|rank| self.exited(rank as u32));
    }
}

/// Answers one rank until its socket closes or carries nonsense.
fn serve(mut member: Threads, rank: &UnixStream) -> io::Result<()> {
    loop {
        let piece = socket::read_piece(rank)?;
        let mut reply = Vec::new();
        match member.all_gather(&piece) {
            Ok(pieces) => {
                socket::encode(&[], &mut reply)?;
                for piece in &pieces {
                    socket::encode(piece, &mut reply)?;
                }
            }
            Err(error) => socket::encode(error.to_string().as_bytes(), &mut reply)?,
        }
        socket::send(rank, &reply)?;
    }
}
