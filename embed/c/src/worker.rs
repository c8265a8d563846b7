//! Workers: joining, leaving, progress and diagnosis.

use std::ffi::{CStr, CString, c_char, c_int};
use std::os::fd::AsRawFd;

use crate::arguments::{array, required};
use crate::bootstrap::{join, taglane_worker_options};
use crate::error::invalid;
use crate::handles::{taglane_comm, taglane_worker};
use crate::objects::{Ownership, call, guard, with_objects};
use crate::options;

/// A worker's counters. Bytes are those of payloads.
#[repr(C)]
pub struct taglane_counters {
    pub struct_size: usize,
    /// Messages sent by the eager protocol.
    pub eager_messages: u64,
    pub eager_bytes: u64,
    /// Messages sent by the rendezvous protocol.
    pub rendezvous_messages: u64,
    pub rendezvous_bytes: u64,
    /// Messages that have begun to arrive, by either protocol.
    pub received_messages: u64,
    pub received_bytes: u64,
    /// Slots published in lanes.
    pub lane_messages: u64,
    pub lane_bytes: u64,
    /// Faces and corners sent by halo plans, with those that opening a plan times.
    pub halo_faces: u64,
    pub halo_bytes: u64,
    /// Puts to windows. A notification counts as a message besides.
    pub puts: u64,
    pub put_bytes: u64,
    /// Gets from windows.
    pub gets: u64,
    pub get_bytes: u64,
    /// Peers that have been connected. From here on, the counters are of all transports.
    pub connections: u64,
    /// Receives that wait for a message.
    pub posted: u64,
    pub posted_peak: u64,
    /// Messages that wait for a receive.
    pub unexpected: u64,
    pub unexpected_peak: u64,
    /// What those are charged against the budget.
    pub unexpected_bytes: u64,
    pub unexpected_bytes_peak: u64,
}

/// The version of the library that is running. `TAGLANE_VERSION` is that of this header.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Joins the job that `options` describes, or that of whatever started this process: `taglane run`,
/// or a launcher with PMIx or PMI-1, such as `mpirun`, `mpiexec` and `srun`. With no launcher it
/// forms a job of this process alone. Every rank must call it, and none returns before all have.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_worker_open(
    options: *const taglane_worker_options,
    worker: Option<&mut taglane_worker>,
) -> c_int {
    guard(|| {
        let out = &mut required(worker, "worker")?.id;
        *out = 0;
        taglane::raw::Foreign::expect();
        // The objects are not borrowed yet, so the all-gather may use another worker.
        // SAFETY: the caller keeps to the header.
        let worker = unsafe { join(options::read(options)?) }?;
        crate::exit::prepare();
        with_objects(|objects| objects.add_worker(out, Ownership::Owned(worker)))
    })
}

/// Delivers the sends that are under way and leaves the job, without waiting for the other ranks
/// to do so. It frees every handle that came from the worker, and lets go of all your memory, even
/// if it fails.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_worker_close(worker: Option<&mut taglane_worker>) -> c_int {
    call(|objects| {
        let handle = required(worker, "worker")?;
        let owner = handle.id;
        objects.workers.get(owner)?.owned()?;
        let closed = match objects.workers.take(&mut handle.id)?.worker {
            Ownership::Owned(worker) => worker.close(),
            Ownership::Lent(_) => Ok(()),
        };
        objects.sweep(owner);
        crate::shared::sweep(owner);
        Ok(closed?)
    })
}

/// Gives the communicator of all ranks. It is the same each time, and cannot be freed.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_worker_world(
    worker: taglane_worker,
    world: Option<&mut taglane_comm>,
) -> c_int {
    call(|objects| {
        required(world, "world")?.id = objects.workers.get(worker.id)?.world;
        Ok(())
    })
}

/// Does what can be done without waiting. Call it during long computations to keep large transfers
/// moving. Unless it is NULL, `busy` tells whether there was anything to do.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_worker_progress(
    worker: taglane_worker,
    busy: Option<&mut c_int>,
) -> c_int {
    call(|objects| {
        let found = objects.workers.get(worker.id)?.worker.progress();
        if let Some(busy) = busy {
            *busy = found.into();
        }
        Ok(())
    })
}

/// Gives the descriptor that an event loop watches for reading. Never read from it or close it.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_worker_descriptor(
    worker: taglane_worker,
    descriptor: Option<&mut c_int>,
) -> c_int {
    call(|objects| {
        let out = required(descriptor, "descriptor")?;
        *out = objects
            .workers
            .get(worker.id)?
            .worker
            .descriptor()?
            .as_raw_fd();
        Ok(())
    })
}

/// Has the descriptor become readable at the next event. Call this, then test what you wait for,
/// and only then sleep.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_worker_prepare_sleep(worker: taglane_worker) -> c_int {
    call(|objects| Ok(objects.workers.get(worker.id)?.worker.prepare_sleep()?))
}

/// Says what this rank waits for, what nearly matches it, and what is in its queues. The text is
/// for people, and lasts until the worker's next report or its close.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_worker_report(
    worker: taglane_worker,
    text: Option<&mut *const c_char>,
) -> c_int {
    call(|objects| {
        let (out, rank) = (required(text, "text")?, objects.workers.get_mut(worker.id)?);
        rank.report = CString::new(rank.worker.report().replace('\0', " ")).unwrap_or_default();
        *out = rank.report.as_ptr();
        Ok(())
    })
}

/// Names the open transports, as in "shm,ucx". The text lasts until the worker is closed.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_worker_transports(
    worker: taglane_worker,
    text: Option<&mut *const c_char>,
) -> c_int {
    call(|objects| {
        let (out, rank) = (required(text, "text")?, objects.workers.get(worker.id)?);
        let list = || {
            let open = rank.worker.counters().transports;
            let names = Vec::from_iter(open.iter().map(|&(name, _)| name));
            CString::new(names.join(",")).unwrap_or_default()
        };
        *out = rank.transports.get_or_init(list).as_ptr();
        Ok(())
    })
}

/// Reads the counters of one open transport, such as "shm", or of all if `transport` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_worker_counters(
    worker: taglane_worker,
    transport: *const c_char,
    counters: *mut taglane_counters,
) -> c_int {
    call(|objects| {
        let out = required(std::ptr::NonNull::new(counters), "counters")?;
        // SAFETY: the caller keeps to the header.
        let struct_size = unsafe { options::size_given(counters) }?;
        let all = objects.workers.get(worker.id)?.worker.counters();
        let mut traffic = all.total();
        if !transport.is_null() {
            // SAFETY: the caller keeps to the header.
            let wanted = unsafe { CStr::from_ptr(transport) }.to_string_lossy();
            let found = all.transports.iter().find(|(name, _)| *name == wanted);
            traffic = found
                .ok_or_else(|| invalid!("no transport named {wanted:?} is open"))?
                .1;
        }
        let known = taglane_counters {
            struct_size,
            eager_messages: traffic.eager_messages,
            eager_bytes: traffic.eager_bytes,
            rendezvous_messages: traffic.rendezvous_messages,
            rendezvous_bytes: traffic.rendezvous_bytes,
            received_messages: traffic.received_messages,
            received_bytes: traffic.received_bytes,
            lane_messages: traffic.lane_messages,
            lane_bytes: traffic.lane_bytes,
            halo_faces: traffic.halo_faces,
            halo_bytes: traffic.halo_bytes,
            puts: traffic.puts,
            put_bytes: traffic.put_bytes,
            gets: traffic.gets,
            get_bytes: traffic.get_bytes,
            connections: all.connections as u64,
            posted: all.posted as u64,
            posted_peak: all.posted_peak as u64,
            unexpected: all.unexpected as u64,
            unexpected_peak: all.unexpected_peak as u64,
            unexpected_bytes: all.unexpected_bytes as u64,
            unexpected_bytes_peak: all.unexpected_bytes_peak as u64,
        };
        // SAFETY: it has as many bytes as it says. The fields of a later header become zero.
        unsafe {
            out.cast::<u8>().write_bytes(0, struct_size);
            out.write(known);
        }
        Ok(())
    })
}

/// Counts the ranks of the job that are known to have died or shut down, and lists the first
/// `capacity` of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_worker_gone_ranks(
    worker: taglane_worker,
    ranks: *mut c_int,
    capacity: usize,
    count: Option<&mut usize>,
) -> c_int {
    call(|objects| {
        // SAFETY: the caller keeps to the header.
        let ranks = unsafe { array(ranks, capacity, "ranks") }?;
        let gone = objects.workers.get(worker.id)?.worker.gone_ranks();
        *required(count, "count")? = gone.len();
        for (out, rank) in ranks.iter_mut().zip(gone) {
            *out = rank as c_int;
        }
        Ok(())
    })
}
