//! A process's one connection to a launcher with PMIx or PMI-1, which lasts until it exits.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;
use std::{io, process, thread};

use taglane_sys::exit;

use super::interface::{Bootstrap, Client, Pieces};
use crate::blame;

/// How long a failing process waits for the launcher to take its output, which an abort discards.
const OUTPUT_PATIENCE: Duration = Duration::from_secs(2);

static SESSION: OnceLock<Session> = OnceLock::new();

pub(super) struct Session {
    client: Client,
    process: u32,
    /// A stored value cannot be changed, so each round has keys of its own.
    rounds: Mutex<u64>,
}

impl Session {
    /// The session that is open, or else the one that `connect` opens.
    pub fn get_or_connect(
        connect: impl FnOnce() -> io::Result<Option<Client>>,
    ) -> io::Result<Option<&'static Self>> {
        static CONNECTING: Mutex<()> = Mutex::new(());
        let _alone = CONNECTING.lock().unwrap_or_else(PoisonError::into_inner);
        match SESSION.get() {
            Some(session) if session.process == process::id() => Ok(Some(session)),
            Some(_) => Err(io::Error::other(
                "this process is the forked child of a rank, and cannot join its parent's job",
            )),
            None => Ok(connect()?.map(|client| {
                exit::run_last(leave);
                SESSION.get_or_init(|| Self {
                    client,
                    process: process::id(),
                    rounds: Mutex::new(0),
                })
            })),
        }
    }

    /// Takes part in the next round, and gives its number.
    fn put(&self, mine: &[u8]) -> io::Result<u64> {
        let Client { rank, store, .. } = &self.client;
        let mut rounds = self.rounds.lock().unwrap_or_else(PoisonError::into_inner);
        *rounds += 1;
        store.put(*rounds, mine)?;
        if store.get(*rounds, *rank)? != mine {
            let message = format!("another process has joined the job as rank {rank}");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        Ok(*rounds)
    }
}

/// One use of the session.
pub(super) struct Job {
    pub session: &'static Session,
}

impl Bootstrap for Job {
    fn rank(&self) -> u32 {
        self.session.client.rank
    }

    fn size(&self) -> u32 {
        self.session.client.size
    }

    fn all_gather(&mut self, mine: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let (round, store) = (self.session.put(mine)?, &self.session.client.store);
        (0..self.size())
            .map(|rank| store.get(round, rank))
            .collect()
    }

    fn publish(&mut self, mine: &[u8]) -> io::Result<Pieces> {
        let (round, store) = (self.session.put(mine)?, &self.session.client.store);
        Ok(Pieces::Stored(Box::new(move |rank| store.get(round, rank))))
    }
}

/// Runs last of all, so that exit handlers may still use a worker or MPI.
fn leave(status: i32) {
    let Some(Client { size, store, .. }) = SESSION.get().map(|session| &session.client) else {
        return;
    };
    if status == 0 || *size == 1 {
        return store.finalize();
    }
    exit::flush_output(OUTPUT_PATIENCE);
    thread::sleep(blame::grace());
    store.abort(status);
}
