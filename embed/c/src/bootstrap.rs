//! Joining a job, and a bootstrap made of the caller's all-gather.

use std::ffi::{c_char, c_int, c_void};
use std::io;

use taglane::Worker;
use taglane::bootstrap::Bootstrap;

use crate::error::{Result, invalid};
use crate::settings::settings_of;

/// Gives the `len` bytes at `mine` to every rank, and fills `all` with `len` bytes from each, in
/// rank order. `len` is the same on all ranks. It returns zero, or else an error of its own.
pub type taglane_all_gather = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        mine: *const c_void,
        len: usize,
        all: *mut c_void,
    ) -> c_int,
>;

/// The options of a worker.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_worker_options {
    pub struct_size: usize,
    /// Strings such as "TAGLANE_TRANSPORTS=shm", ended by NULL, that override the environment.
    pub settings: *const *const c_char,
    /// With this, the job is one of your own runtime. It is called only while the worker opens.
    pub all_gather: taglane_all_gather,
    /// The first argument of `all_gather`.
    pub context: *mut c_void,
    /// With `all_gather`, this rank's number.
    pub rank: c_int,
    /// With `all_gather`, how many ranks the job has.
    pub size: c_int,
}

/// What a rank gathers in place of a length when its settings are wrong.
const REFUSED: u64 = u64::MAX;
/// No address comes near this, so a longer one was garbled by the all-gather.
const LONGEST_PIECE: u64 = 1 << 20;

/// Options with an all-gather that is safe to call, and a rank below the size.
struct Callbacks(taglane_worker_options);

impl Callbacks {
    fn gather_equal(&self, mine: &[u8]) -> io::Result<Vec<u8>> {
        let all_gather = self.0.all_gather.ok_or(io::ErrorKind::Unsupported)?;
        let (mut all, len) = (Vec::new(), mine.len() * self.size() as usize);
        all.try_reserve_exact(len)?;
        all.resize(len, 0);
        let (from, to) = (mine.as_ptr().cast(), all.as_mut_ptr().cast());
        // SAFETY: both are as long as the header promises the callback.
        match unsafe { all_gather(self.0.context, from, mine.len(), to) } {
            0 if all[self.rank() as usize * mine.len()..].starts_with(mine) => Ok(all),
            0 => Err(io::Error::other(
                "the all-gather did not put this rank's bytes in their place",
            )),
            code => Err(io::Error::other(format!("the all-gather returned {code}"))),
        }
    }

    fn gather_lengths(&self, mine: u64) -> io::Result<Vec<usize>> {
        let all = self.gather_equal(&mine.to_le_bytes())?;
        let check = |(rank, bytes): (usize, &[u8; 8])| match u64::from_le_bytes(*bytes) {
            len @ 1..=LONGEST_PIECE => Ok(len as usize),
            REFUSED => Err(format!("rank {rank} has a wrong setting")),
            _ => Err(format!("the all-gather did not bring rank {rank}'s bytes")),
        };
        let lengths = all.as_chunks().0.iter().enumerate().map(check);
        lengths
            .collect::<std::result::Result<_, _>>()
            .map_err(io::Error::other)
    }
}

impl Bootstrap for Callbacks {
    fn rank(&self) -> u32 {
        self.0.rank as u32
    }

    fn size(&self) -> u32 {
        self.0.size as u32
    }

    fn all_gather(&mut self, mine: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let lengths = self.gather_lengths(mine.len() as u64)?;
        let longest = lengths.iter().copied().fold(1, usize::max);
        let mut padded = mine.to_vec();
        padded.resize(longest, 0);
        let all = self.gather_equal(&padded)?;
        let pieces = all.chunks(longest).zip(lengths);
        Ok(pieces.map(|(piece, len)| piece[..len].to_vec()).collect())
    }
}

/// # Safety
/// The options' pointers must be as the header says.
pub(crate) unsafe fn join(options: Option<taglane_worker_options>) -> Result<Worker> {
    let Some(options) = options else {
        return Ok(Worker::from_env()?);
    };
    let taglane_worker_options { rank, size, .. } = options;
    // SAFETY: by the caller's contract.
    let settings = unsafe { settings_of(options.settings) };
    if options.all_gather.is_none() {
        if (rank, size) != (0, 0) {
            return Err(invalid!(
                "`rank` and `size` are set, but `all_gather` is a null pointer"
            ));
        }
        return Worker::under_launcher(settings);
    }
    if !(0..size).contains(&rank) {
        return Err(invalid!("rank {rank} is not in a job of {size} ranks"));
    }
    let mut callbacks = Callbacks(options);
    match settings {
        Ok(settings) => Ok(Worker::new(&mut callbacks, settings)?),
        Err(fault) => {
            // This tells the others, who would wait. The error to report is the setting's.
            let _ = callbacks.gather_lengths(REFUSED);
            Err(fault)
        }
    }
}
