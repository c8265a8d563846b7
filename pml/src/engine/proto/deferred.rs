//! Answering the RTSs that were left at their senders for want of room for their stand-ins.

use super::parts::Parts;
use super::rendezvous;
use crate::engine::requests::Deferred;

/// Starts a transfer, or gives it back if it must go on waiting.
fn start(parts: &mut Parts, rts: Deferred) -> Option<Deferred> {
    let Deferred { id, peer, .. } = rts;
    if let Some(error) = parts.peers.faults().gone(peer) {
        parts.requests.fail(id, error.clone());
    } else if parts.requests.give_buffer(id) {
        let key = rts.key[..].into();
        rendezvous::accept_rts(parts, id, peer, rts.send_handshake, key, rts.attended);
    } else {
        return Some(rts);
    }
    None
}

#[inline(always)]
pub fn has_any(parts: &Parts) -> bool {
    !parts.requests.stand_ins.deferred.is_empty()
}

/// Starts the oldest, while there is room. Says whether there were any.
#[inline(always)]
pub fn resume(parts: &mut Parts) -> bool {
    has_any(parts) && resume_now(parts)
}

#[cold]
fn resume_now(parts: &mut Parts) -> bool {
    let mut busy = false;
    while let Some(rts) = parts.requests.stand_ins.deferred.pop_front() {
        if let Some(rts) = start(parts, rts) {
            parts.requests.stand_ins.deferred.push_front(rts);
            break;
        }
        busy = true;
    }
    busy
}

/// Also starts the later ones that need no room any more. Says whether there were any.
pub fn tick(parts: &mut Parts) -> bool {
    parts.requests.tick_stand_ins();
    let waiting = std::mem::take(&mut parts.requests.stand_ins.deferred);
    let count = waiting.len();
    let left = waiting.into_iter().filter_map(|rts| start(parts, rts));
    parts.requests.stand_ins.deferred = left.collect();
    parts.requests.stand_ins.deferred.len() != count
}
