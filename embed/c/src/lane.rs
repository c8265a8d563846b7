//! Lanes.

use std::ffi::{c_int, c_void};

use taglane::LaneBuilder;

use crate::arguments::{duration_of, rank_of, required, storage_of, tag_of};
use crate::error::{Result, invalid};
use crate::handles::{taglane_comm, taglane_lane};
use crate::objects::{OpenLane, call};
use crate::options;

/// The options of a lane.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_lane_options {
    pub struct_size: usize,
    /// How many messages may be published and not released: at most 4096, and 2 by default.
    pub depth: usize,
    /// Your own memory to send from, which holds `depth` slots end to end.
    pub send_memory: *mut c_void,
    /// Your own memory to receive into, likewise.
    pub receive_memory: *mut c_void,
    /// The NIC that sends, counted from 1 and wrapping round. By default the transport chooses.
    pub send_rail: c_int,
    /// The NIC that receives, likewise.
    pub receive_rail: c_int,
}

const DEFAULT_DEPTH: usize = 2;

pub(crate) fn rail_of(rail: c_int) -> Result<Option<u8>> {
    match rail {
        0 => Ok(None),
        1..=256 => Ok(Some((rail - 1) as u8)),
        _ => Err(invalid!("rail {rail} is outside 0..=256")),
    }
}

/// # Safety
/// The options' memory must be as the header says.
unsafe fn configure(
    mut builder: LaneBuilder<u8>,
    slot_len: usize,
    options: taglane_lane_options,
) -> Result<LaneBuilder<u8>> {
    let depth = if options.depth == 0 {
        DEFAULT_DEPTH
    } else {
        options.depth
    };
    // Opening refuses a slot or a depth that could overflow this.
    let len = slot_len.saturating_mul(depth);
    // SAFETY: by the caller's contract.
    if let Some(storage) = unsafe { storage_of(options.send_memory, len) } {
        builder = builder.send_storage(storage);
    }
    // SAFETY: by the caller's contract.
    if let Some(storage) = unsafe { storage_of(options.receive_memory, len) } {
        builder = builder.receive_storage(storage);
    }
    if let Some(rail) = rail_of(options.send_rail)? {
        builder = builder.send_rail(rail);
    }
    if let Some(rail) = rail_of(options.receive_rail)? {
        builder = builder.receive_rail(rail);
    }
    Ok(builder.depth(depth))
}

/// Opens a lane with slots of `slot_len` bytes that sends to one rank and receives from one. Either
/// may be `TAGLANE_NULL_RANK`. It does not wait: between two ranks, the nth sender with a tag meets
/// the nth receiver with it when they are first used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn taglane_lane_open(
    comm: taglane_comm,
    slot_len: usize,
    to: c_int,
    from: c_int,
    tag: c_int,
    options: *const taglane_lane_options,
    lane: Option<&mut taglane_lane>,
) -> c_int {
    call(|objects| {
        let (out, comm) = (required(lane, "lane")?, objects.comms.entry(comm.id)?);
        objects.lanes.add(&mut out.id, comm.owner, || {
            let builder = comm
                .value
                .lane(tag_of(tag), slot_len)
                .to(rank_of(to)?)
                .from(rank_of(from)?);
            // SAFETY: the caller keeps to the header.
            let builder = unsafe {
                match options::read(options)? {
                    Some(options) => configure(builder, slot_len, options)?,
                    None => builder,
                }
            };
            let lane = builder.open()?;
            Ok(OpenLane { lane, slot_len })
        })
    })
}

/// Gives the bytes that each of a lane's slots holds.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_lane_slot_len(lane: taglane_lane, len: Option<&mut usize>) -> c_int {
    call(|objects| {
        *required(len, "len")? = objects.lanes.get(lane.id)?.slot_len;
        Ok(())
    })
}

/// Waits until the other ends have opened, and checks that they agree on slots and depth.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_lane_connect(lane: taglane_lane, timeout_ns: i64) -> c_int {
    call(|objects| {
        let lane = &mut objects.lanes.get_mut(lane.id)?.lane;
        Ok(match duration_of(timeout_ns)? {
            None => lane.connect(),
            Some(timeout) => lane.connect_timeout(timeout),
        }?)
    })
}

/// Waits for a free slot, and lends it until it is published.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_lane_acquire(
    lane: taglane_lane,
    timeout_ns: i64,
    slot: Option<&mut *mut c_void>,
) -> c_int {
    call(|objects| {
        let (out, lane) = (
            required(slot, "slot")?,
            &mut objects.lanes.get_mut(lane.id)?.lane,
        );
        let slot = match duration_of(timeout_ns)? {
            None => lane.acquire(),
            Some(timeout) => lane.acquire_timeout(timeout),
        }?;
        *out = slot.as_mut_ptr().cast();
        Ok(())
    })
}

/// Sends the first `len` bytes of the acquired slot. It never waits.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_lane_publish(lane: taglane_lane, len: usize) -> c_int {
    call(|objects| Ok(objects.lanes.get_mut(lane.id)?.lane.publish(len)?))
}

/// Waits for the oldest message that is not released, and lends it until it is. `len` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_lane_receive(
    lane: taglane_lane,
    timeout_ns: i64,
    slot: Option<&mut *const c_void>,
    len: Option<&mut usize>,
) -> c_int {
    call(|objects| {
        let (out, lane) = (
            required(slot, "slot")?,
            &mut objects.lanes.get_mut(lane.id)?.lane,
        );
        let slot = match duration_of(timeout_ns)? {
            None => lane.receive(),
            Some(timeout) => lane.receive_timeout(timeout),
        }?;
        *out = slot.as_ptr().cast();
        if let Some(len) = len {
            *len = slot.len();
        }
        Ok(())
    })
}

/// Gives the received message's slot back to the sender.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_lane_release(lane: taglane_lane) -> c_int {
    call(|objects| Ok(objects.lanes.get_mut(lane.id)?.lane.release()?))
}

/// Waits until every published message will arrive with no further call on this rank.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_lane_flush(lane: taglane_lane) -> c_int {
    call(|objects| Ok(objects.lanes.get_mut(lane.id)?.lane.flush()?))
}

/// As `taglane_lane_flush`. After a timeout the messages are still on their way.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_lane_flush_timeout(lane: taglane_lane, timeout_ns: i64) -> c_int {
    call(|objects| {
        let lane = &mut objects.lanes.get_mut(lane.id)?.lane;
        Ok(match duration_of(timeout_ns)? {
            None => lane.flush(),
            Some(timeout) => lane.flush_timeout(timeout),
        }?)
    })
}

/// Tells the other ends, and frees the lane. What it has published is still delivered.
#[unsafe(no_mangle)]
pub extern "C" fn taglane_lane_close(lane: Option<&mut taglane_lane>) -> c_int {
    call(|objects| {
        objects
            .lanes
            .take(&mut required(lane, "lane")?.id)?
            .lane
            .close()?;
        Ok(())
    })
}
