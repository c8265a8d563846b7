//! Which stadd a registration gets, and when it ends.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{MutexGuard, PoisonError};

use model_core::{Place, Region};

use crate::device::{Device, OFFSET_BITS, Repeats};

fn repeats(device: &Device) -> Option<MutexGuard<'_, Repeats>> {
    let repeats = device.repeats.as_ref()?;
    Some(repeats.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Gives the place of the region's first byte, or nothing if the table is full.
///
/// # Safety
/// The memory must stay mapped, and writable if the region is, until it is deregistered.
pub unsafe fn register(device: &Device, port: u32, mut region: Region) -> Option<Place> {
    let mut repeats = repeats(device);
    let mut known = repeats.iter().flat_map(|repeats| repeats.iter());
    let same_address = known.find(|&(&(at, _), &(base, _))| (at, base) == (port, region.base));
    let key = device.with(|fabric| {
        let owed = |key| (repeats.as_ref()).is_some_and(|r| r.contains_key(&(port, key)));
        let key = match same_address {
            Some((&(_, key), _)) => key,
            None if device.reuse => {
                (1..).find(|&key| fabric.region(port, key).is_none() && !owed(key))?
            }
            // No two queues share a key, so a stadd is of no use on another.
            None => device.keys_made.fetch_add(1, Relaxed) % ((1 << (64 - OFFSET_BITS)) - 1) + 1,
        };
        if let Some(old) = same_address.and_then(|_| fabric.deregister(port, key)) {
            region.len = region.len.max(old.len);
            region.writable |= old.writable;
        }
        fabric.trace(|| format!("memory: any {}", region.len));
        // SAFETY: the callers of this and of the earlier registration keep the memory mapped.
        unsafe { fabric.register(port, key, region) }.then_some(key)
    })?;
    if let Some(repeats) = &mut repeats {
        repeats.entry((port, key)).or_insert((region.base, 0)).1 += 1;
    }
    let at = region.origin;
    Some(Place { key, at })
}

/// Says whether there was such a registration. Of merged ones the first call ends all, and yet
/// each has to be undone, so a caller is right whether or not a library counts them.
pub fn deregister(device: &Device, port: u32, place: Place) -> bool {
    let mut repeats = repeats(device);
    let ended = device.with(|fabric| {
        let region = fabric.region(port, place.key);
        region.filter(|region| region.origin == place.at)?;
        fabric.deregister(port, place.key)
    });
    let Some(repeats) = &mut repeats else {
        return ended.is_some();
    };
    let Some((_, count)) = repeats.get_mut(&(port, place.key)) else {
        return false;
    };
    *count -= 1;
    if *count == 0 {
        repeats.remove(&(port, place.key));
    }
    true
}
