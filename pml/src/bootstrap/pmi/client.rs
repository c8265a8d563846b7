//! Pieces as PMI-1's values, which are short and must be text.
//!
//! A piece is its length in four bytes and then its bytes, all in hexadecimal. That text is cut into
//! values under the keys `tl-ROUND-RANK-PART`.

use std::fmt::Write;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use taglane_sys::descriptor::{duplicate, identify_socket};

use super::connection::Connection;
use super::relay;
use crate::bootstrap::interface::{Client, Store};
use crate::bootstrap::programs_mpi::has_mpich_started;
use crate::bootstrap::socket::check_length;

/// How long a request that needs no other rank may take. One server answers a whole host, or even a
/// whole job, so it can be slow while that starts.
const PATIENCE: Duration = Duration::from_secs(120);
/// The same for the last request, whose answer nothing depends on.
const FINAL_PATIENCE: Duration = Duration::from_secs(10);

/// Slurm and older hydras read a line into 1,024 bytes, whatever they allow a value. The job's name
/// and the value share what the other words leave.
const ROOM_IN_LINE: usize = 900;
const LONGEST_NAME: usize = 256;
/// Enough for the keys of a billion rounds in the largest job.
const LONGEST_KEY: usize = 32;
/// A value must at least hold a piece's length.
const SHORTEST_VALUE: usize = 8;

struct Pmi {
    connection: Arc<Connection>,
    rank: u32,
    /// The name of the job's store.
    name: String,
    /// How many digits go in one value. It is even.
    digits: usize,
}

/// Connects through the socket at `fd`, which an MPI library can go on using.
pub fn connect(fd: RawFd, rank: u32, size: u32) -> io::Result<Client> {
    if identify_socket(fd).is_err() {
        return Err(io::Error::other(format!(
            "the launcher's socket is not open at PMI_FD={fd}. A wrapper must leave descriptors \
             open, and a program must open its first worker before `MPI_Finalize` closes that one. \
             To run a rank's child as a separate job, start it with `taglane run`"
        )));
    }
    let connection = Arc::new(Connection::new(duplicate(fd, 3)?.into()));
    let ask = |request, expected| connection.ask(request, expected, PATIENCE);
    // Slurm does not answer a second `init`.
    if !has_mpich_started() {
        let reply = ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        reply.value("pmi_version", |version| (version == "1").then_some(()))?;
    }
    let maxes = ask("get_maxes", "maxes")?;
    // The limits count the zero at a string's end.
    let above = |least| move |text: &str| text.parse().ok().filter(|&most: &usize| most > least);
    maxes.value("keylen_max", above(LONGEST_KEY))?;
    let longest_value = maxes.value("vallen_max", above(SHORTEST_VALUE))? - 1;
    let name = ask("get_my_kvsname", "my_kvsname")?.value("kvsname", |name| {
        (1..=LONGEST_NAME)
            .contains(&name.len())
            .then(|| name.to_owned())
    })?;
    relay::start(fd, Arc::clone(&connection))?;
    let store = Box::new(Pmi {
        digits: longest_value.min(ROOM_IN_LINE - name.len()) & !1,
        connection,
        rank,
        name,
    });
    Ok(Client { rank, size, store })
}

impl Pmi {
    /// The words that name one value.
    fn key(&self, round: u64, rank: u32, part: usize) -> String {
        format!("kvsname={} key=tl-{round}-{rank}-{part}", self.name)
    }

    fn get_part<T>(&self, key: &str, take: impl FnOnce(Vec<u8>) -> Option<T>) -> io::Result<T> {
        let reply = (self.connection).ask(&format!("get {key}"), "get_result", PATIENCE)?;
        reply.value("value", |text| take(decode(text)?))
    }
}

impl Store for Pmi {
    fn put(&self, round: u64, piece: &[u8]) -> io::Result<()> {
        check_length(piece.len())?;
        let bytes = [&(piece.len() as u32).to_be_bytes(), piece].concat();
        for (part, bytes) in bytes.chunks(self.digits / 2).enumerate() {
            let mut request = format!("put {} value=", self.key(round, self.rank, part));
            bytes
                .iter()
                .for_each(|byte| _ = write!(request, "{byte:02x}"));
            self.connection.ask(&request, "put_result", PATIENCE)?;
        }
        let ended = (self.connection).ask("barrier_in", "barrier_out", Duration::MAX);
        ended.map(drop)
    }

    fn get(&self, round: u64, rank: u32) -> io::Result<Vec<u8>> {
        let (len, mut piece) = self.get_part(&self.key(round, rank, 0), |bytes| {
            let (len, start) = bytes.split_first_chunk()?;
            let len = u32::from_be_bytes(*len) as usize;
            (check_length(len).is_ok() && start.len() <= len).then(|| (len, start.to_vec()))
        })?;
        let mut part = 0;
        while piece.len() < len {
            part += 1;
            let fits = |bytes: &Vec<u8>| (1..=len - piece.len()).contains(&bytes.len());
            let key = self.key(round, rank, part);
            piece.extend(self.get_part(&key, |bytes| Some(bytes).filter(fits))?);
        }
        Ok(piece)
    }

    fn finalize(&self) {
        self.connection.finish("finalize", FINAL_PATIENCE);
    }

    fn abort(&self, status: i32) {
        let _ = self.connection.send(&format!("abort exitcode={status}"));
    }
}

fn decode(text: &str) -> Option<Vec<u8>> {
    let (pairs, odd) = text.as_bytes().as_chunks();
    let digit = |digit: u8| char::from(digit).to_digit(16);
    let byte = |&[high, low]: &[u8; 2]| Some((digit(high)? << 4 | digit(low)?) as u8);
    odd.is_empty().then(|| pairs.iter().map(byte).collect())?
}
