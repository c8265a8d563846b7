//! Communicators.

use std::ffi::c_int;

use taglane::NULL_RANK;

use crate::arguments::{rank_of, required};
use crate::error::invalid;
use crate::handles::taglane_comm;
use crate::objects::call;

/// Gives this rank's number in the communicator.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_rank(comm: taglane_comm, rank: Option<&mut c_int>) -> c_int {
    call(|objects| {
        *required(rank, "rank")? = objects.comms.get(comm.id)?.rank() as c_int;
        Ok(())
    })
}

/// Gives the number of its ranks.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_size(comm: taglane_comm, size: Option<&mut c_int>) -> c_int {
    call(|objects| {
        *required(size, "size")? = objects.comms.get(comm.id)?.size() as c_int;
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
        let (comm, rank) = (objects.comms.get(comm.id)?, rank_of(rank)?);
        let size = comm.size();
        if rank >= size && rank != NULL_RANK {
            return Err(invalid!(
                "rank {rank} is not in a communicator of {size} ranks"
            ));
        }
        *required(job_rank, "job_rank")? = comm.job_rank(rank) as c_int;
        Ok(())
    })
}

/// Returns once every member has called it.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_barrier(comm: taglane_comm) -> c_int {
    call(|objects| Ok(objects.comms.get(comm.id)?.barrier()?))
}

/// Makes a communicator of the same ranks. Every member must call it.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_duplicate(
    comm: taglane_comm,
    copy: Option<&mut taglane_comm>,
) -> c_int {
    call(|objects| {
        let (out, parent) = (required(copy, "copy")?, objects.comms.entry(comm.id)?);
        let (owner, parent) = (parent.owner, parent.value.clone());
        objects
            .comms
            .add(&mut out.id, owner, || Ok(parent.duplicate()?))
    })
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
    call(|objects| {
        let (out, parent) = (required(part, "part")?, objects.comms.entry(comm.id)?);
        out.id = 0;
        match parent.value.split(colour.try_into().ok(), key)? {
            Some(part) => objects.comms.add(&mut out.id, parent.owner, || Ok(part)),
            None => Ok(()),
        }
    })
}

/// Makes a communicator of the members that share memory with this one, in the order that they have
/// here. Every member must call it.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_split_by_host(
    comm: taglane_comm,
    part: Option<&mut taglane_comm>,
) -> c_int {
    call(|objects| {
        let (out, parent) = (required(part, "part")?, objects.comms.entry(comm.id)?);
        let (owner, parent) = (parent.owner, parent.value.clone());
        objects
            .comms
            .add(&mut out.id, owner, || Ok(parent.split_by_host()?))
    })
}

/// Frees a communicator, without waiting for its other members. What was made from it goes on.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_comm_free(comm: Option<&mut taglane_comm>) -> c_int {
    call(|objects| {
        let id = &mut required(comm, "comm")?.id;
        let owner = objects.comms.entry(*id)?.owner;
        if objects.workers.get(owner)?.world == *id {
            return Err(invalid!("the world is freed only by closing its worker"));
        }
        objects.comms.take(id).map(drop)
    })
}
