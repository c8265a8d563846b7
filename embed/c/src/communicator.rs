//! Communicators.

use std::ffi::c_int;

use taglane::Communicator;

use crate::arguments::{check_member, duration_of, rank_of, required};
use crate::collective::{TAGLANE_BLOCKING, taglane_barrier};
use crate::error::{code_of, invalid};
use crate::handles::taglane_comm;
use crate::objects::call;
use crate::progress::threads;
use crate::shared::{self, Membership};
use crate::table::is_shared;

/// A member that is gone, and a place in the order of departures. Zero it to begin with the first.
#[repr(C)]
pub struct taglane_departed {
    /// Its rank in the communicator.
    pub rank: c_int,
    /// A `TAGLANE_DEPARTURE_*`.
    pub departure: c_int,
    /// The library's own count.
    pub place: usize,
}

/// Gives this rank's number in the communicator.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_rank(comm: taglane_comm, rank: Option<&mut c_int>) -> c_int {
    call(|objects| {
        *required(rank, "rank")? = Membership::of(objects, comm.id)?.rank() as c_int;
        Ok(())
    })
}

/// Gives the number of its ranks.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_size(comm: taglane_comm, size: Option<&mut c_int>) -> c_int {
    call(|objects| {
        *required(size, "size")? = Membership::of(objects, comm.id)?.size() as c_int;
        Ok(())
    })
}

/// Gives the number in the whole job of one of its ranks. Errors and reports use those.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_job_rank(
    comm: taglane_comm,
    rank: c_int,
    job_rank: Option<&mut c_int>,
) -> c_int {
    call(|objects| {
        let (size, rank) = (Membership::of(objects, comm.id)?.size(), rank_of(rank)?);
        check_member(rank, size)?;
        *required(job_rank, "job_rank")? = match is_shared(comm.id) {
            true => shared::comm(comm.id)?.0.job_rank(rank),
            false => objects.comms.get(comm.id)?.job_rank(rank),
        } as c_int;
        Ok(())
    })
}

/// Returns once every member has called it.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_barrier(comm: taglane_comm) -> c_int {
    taglane_barrier(comm, TAGLANE_BLOCKING, None)
}

/// Gives a handle to the communicator that `make` makes of another, or a null one.
fn derive(
    parent: taglane_comm,
    (out, name): (Option<&mut taglane_comm>, &str),
    make: impl FnOnce(&Communicator) -> taglane::Result<Option<Communicator>>,
) -> c_int {
    call(|objects| {
        let (out, owner) = (required(out, name)?, objects.comms.entry(parent.id)?.owner);
        out.id = 0;
        objects.comms.reserve(1)?;
        match make(objects.comms.get(parent.id)?)? {
            Some(made) => objects.comms.add(&mut out.id, owner, || Ok(made)),
            None => Ok(()),
        }
    })
}

/// Makes a communicator of the same ranks. Every member must call it.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_duplicate(
    comm: taglane_comm,
    copy: Option<&mut taglane_comm>,
) -> c_int {
    derive(comm, (copy, "copy"), |parent| parent.duplicate().map(Some))
}

/// Makes a communicator of the members that give the same colour, ranked by `key` and then by
/// their rank here. Every member must call it. One with a negative colour gets a null handle.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_split(
    comm: taglane_comm,
    colour: c_int,
    key: c_int,
    part: Option<&mut taglane_comm>,
) -> c_int {
    derive(comm, (part, "part"), |parent| {
        parent.split(colour.try_into().ok(), key)
    })
}

/// Makes a communicator of the members that share memory with this one, in the order that they have
/// here. Every member must call it.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_split_by_host(
    comm: taglane_comm,
    part: Option<&mut taglane_comm>,
) -> c_int {
    derive(comm, (part, "part"), |parent| {
        parent.split_by_host().map(Some)
    })
}

/// Waits for the next other member to die or leave, after the one in `departed`, and puts it there.
/// What that member sent may still be waiting to be received. The call connects to every member.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_next_departure(
    comm: taglane_comm,
    timeout_ns: i64,
    departed: Option<&mut taglane_departed>,
) -> c_int {
    call(|objects| {
        let (out, timeout) = (required(departed, "departed")?, duration_of(timeout_ns)?);
        let gone = match is_shared(comm.id) {
            true => shared::comm(comm.id)?
                .0
                .next_departed(&mut out.place, timeout),
            false => objects
                .comms
                .get(comm.id)?
                .next_departed(&mut out.place, timeout),
        }?;
        (out.rank, out.departure) = (gone.rank as c_int, code_of(gone.departure));
        Ok(())
    })
}

/// Has receives from `TAGLANE_ANY` go on waiting once every other member is gone, for a runtime that
/// also sends to its own rank.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_keep_inbox_open(comm: taglane_comm) -> c_int {
    call(|objects| {
        match is_shared(comm.id) {
            true => shared::comm(comm.id)?.0.keep_inbox_open(),
            false => objects.comms.get(comm.id)?.keep_inbox_open(),
        }
        Ok(())
    })
}

/// Frees a communicator, without waiting for its other members. What was made from it goes on.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_free(comm: Option<&mut taglane_comm>) -> c_int {
    call(|objects| {
        let id = &mut required(comm, "comm")?.id;
        if is_shared(*id) {
            if threads().values().any(|thread| thread.world.id == *id) {
                return Err(invalid!("the world is freed only by closing its thread"));
            }
            let comm = shared::objects().comms.take(id);
            return comm.map(drop);
        }
        let owner = objects.comms.entry(*id)?.owner;
        if objects.workers.get(owner)?.world == *id {
            return Err(invalid!("the world is freed only by closing its worker"));
        }
        objects.comms.take(id).map(drop)
    })
}
