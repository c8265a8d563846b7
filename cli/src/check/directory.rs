//! An all-gather through files, for ranks that have only a file system in common.
//!
//! ```text
//! DIR/taglane-check/
//!     rank.R      R has joined. Finding it there already means that the directory is in use
//!     N.R         R's piece for round N. It appears whole, by a rename
//!     left.R      R reads no more, so rank 0 may remove everything
//! ```

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use taglane::bootstrap::Bootstrap;

/// The longest pause between two listings. A file server sees at most twenty a second from a rank
/// that has waited a while.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub struct Directory {
    path: PathBuf,
    rank: u32,
    size: u32,
    round: u64,
    patience: Duration,
}

impl Directory {
    pub fn join(parent: &Path, rank: u32, size: u32, patience: Duration) -> io::Result<Self> {
        let directory = Self {
            path: parent.join("taglane-check"),
            rank,
            size,
            round: 0,
            patience,
        };
        directory.claim().map_err(|error| directory.name(error))?;
        Ok(directory)
    }

    fn claim(&self) -> io::Result<()> {
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700).create(&self.path)?;
        // Addresses open a rank's memory to whoever reads them, and ranks call whatever they read.
        let found = fs::symlink_metadata(&self.path)?;
        let user = fs::metadata("/proc/self")?.uid();
        if found.uid() != user || found.mode() & 0o077 != 0 {
            return Err(io::Error::other("it is not private to this user"));
        }
        match File::create_new(self.file("rank", self.rank)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(io::Error::other(
                "another run is using it, or ended early; remove it or choose another --dir",
            )),
            other => other.map(drop),
        }
    }

    /// Leaves nothing in the parent directory, once every rank has called it.
    pub fn leave(self) -> io::Result<()> {
        let mut left = fs::write(self.file("left", self.rank), []);
        if self.rank == 0 {
            left = left.and_then(|()| self.wait_for_all("left"));
            left = left.and_then(|()| fs::remove_dir_all(&self.path));
        }
        left.map_err(|error| self.name(error))
    }

    fn exchange(&self, mine: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let (round, draft) = (self.round.to_string(), self.file("draft", self.rank));
        fs::write(&draft, mine)?;
        fs::rename(draft, self.file(&round, self.rank))?;
        self.wait_for_all(&round)?;
        // Whoever has written this round has read the one before.
        if let Some(before) = self.round.checked_sub(1) {
            fs::remove_file(self.file(&before.to_string(), self.rank))?;
        }
        let pieces = (0..self.size).map(|rank| fs::read(self.file(&round, rank)));
        pieces.collect()
    }

    /// It lists the directory, because NFS remembers for a while that a name was missing.
    fn wait_for_all(&self, stem: &str) -> io::Result<()> {
        let (began, prefix) = (Instant::now(), format!("{stem}."));
        let mut seen = HashSet::<u32>::new();
        loop {
            for entry in fs::read_dir(&self.path)? {
                let name = entry?.file_name();
                let rank = name.to_str().and_then(|name| name.strip_prefix(&prefix));
                seen.extend(rank.and_then(|rank| rank.parse::<u32>().ok()));
            }
            let Some(missing) = (0..self.size).find(|rank| !seen.contains(rank)) else {
                return Ok(());
            };
            if began.elapsed() > self.patience {
                let patience = self.patience;
                let message = format!(
                    "rank {missing} wrote nothing here for {patience:?}: it has died, has not \
                     started, or does not share this directory"
                );
                return Err(io::Error::new(ErrorKind::TimedOut, message));
            }
            thread::sleep((began.elapsed() / 2).min(LONGEST_PAUSE));
        }
    }

    fn file(&self, stem: &str, rank: u32) -> PathBuf {
        self.path.join(format!("{stem}.{rank}"))
    }

    fn name(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("{}: {error}", self.path.display()))
    }
}

impl Bootstrap for Directory {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn all_gather(&mut self, mine: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let pieces = self.exchange(mine).map_err(|error| self.name(error));
        self.round += 1;
        pieces
    }
}
