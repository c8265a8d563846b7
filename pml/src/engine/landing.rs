//! The short ways for arrivals: runs of whole messages that come in the order of their receives,
//! or that no receive waits for.

use taglane_request::{Bytes, Flags, Id, Table};
use taglane_tag::{PackedTag, Posted};
use taglane_transports::Peer;

use super::Engine;
use super::context::is_current;
use super::inbound::status_of;
use super::request::{Notice, Place, Request};
use super::store::{Arrival, INLINE};
use super::trace::Stamp;
use super::wire::{Envelope, Raw, WholeMessages};

/// Ends a receive that has just matched a whole message, if nothing more is to be done for it.
#[inline(always)]
pub(super) fn land(
    requests: &mut Table<Request>,
    notices: &mut Vec<Notice>,
    id: Id,
    (tag, order): (PackedTag, u64),
    bytes: Bytes<'_>,
) -> bool {
    const PLAIN: Flags = Flags::ACTIVE
        .union(Flags::PERSISTENT)
        .union(Flags::NOTIFY)
        .union(Flags::ONE_SHOT);
    let Some(mut request) = requests.entry(id) else {
        return false;
    };
    let (flags, buffer) = (request.flags, request.buffer);
    if !PLAIN.contains(flags)
        || bytes.len() > buffer.len()
        || buffer.as_ptr().is_none()
        || flags.contains(Flags::NOTIFY) && notices.len() == notices.capacity()
    {
        return false;
    }
    buffer.write(0, bytes);
    if flags.contains(Flags::NOTIFY) {
        notices.push(
            match flags.intersects(Flags::ONE_SHOT | Flags::PERSISTENT) {
                true => Notice::received(request.cookie, tag, bytes.len()),
                false => Notice::bare(request.cookie),
            },
        );
    }
    if flags.contains(Flags::ONE_SHOT) {
        // It has no rare part, or it would have been started by the general path.
        std::mem::forget(request.remove());
    } else {
        request.flags = flags.difference(Flags::ACTIVE);
        (request.status, request.order) = (status_of(tag, bytes.len()), order);
        request.place = Place::Committed;
    }
    true
}

/// A message's source, context and epoch, which are checked once for a run that shares them.
#[inline(always)]
fn signature(raw: Raw<'_>) -> u64 {
    raw.argument << 24 | u64::from(raw.header.epoch())
}

/// Lands messages while each has the given signature and the oldest receive takes it. Gives the
/// sum of their lengths. The parts of the engine come apart, so that they are known not to alias.
#[inline(never)]
fn land_in_order<'a>(
    posted: &mut Posted<Id>,
    requests: &mut Table<Request>,
    notices: &mut Vec<Notice>,
    arrivals: &mut u64,
    packets: &mut impl WholeMessages<'a>,
    checked: u64,
) -> usize {
    let mut bytes = 0;
    while let Some(raw) = packets.front().filter(|&raw| signature(raw) == checked) {
        let tag = PackedTag::from_bits(raw.argument);
        if !posted.take_head_if(tag, |&id| {
            land(requests, notices, id, (tag, *arrivals + 1), raw.payload)
        }) {
            break;
        }
        packets.skip(raw.payload.len());
        *arrivals += 1;
        bytes += raw.payload.len();
    }
    bytes
}

impl Engine {
    /// Lands or keeps the short messages at the front of a peer's ring. Says whether it took any.
    #[inline(always)]
    pub(super) fn take_slots(&mut self, peer: Peer) -> bool {
        let mut slots = self.link(peer).reader.slots();
        let taken = self.take_run(peer, &mut slots);
        self.link(peer).reader.pass(slots);
        taken
    }

    /// Lands whole messages while the oldest receive takes each, or else keeps them while none
    /// could. Says whether it took any.
    #[inline(always)]
    pub(super) fn take_run<'a>(
        &mut self,
        peer: Peer,
        packets: &mut impl WholeMessages<'a>,
    ) -> bool {
        let link = self.link(peer);
        let Some(first) = packets
            .front()
            .filter(|_| link.express && link.incoming.is_none())
        else {
            return false;
        };
        let (tag, epoch) = (PackedTag::from_bits(first.argument), first.header.epoch());
        if !is_current(&self.contexts, peer, Envelope { tag, epoch }) {
            return false;
        }
        let (before, checked) = (self.arrivals, signature(first));
        let bytes = match self.posted.surely_refuses(tag) {
            true => self.keep_run(peer, packets, checked),
            false => land_in_order(
                &mut self.posted,
                &mut self.requests,
                &mut self.notices,
                &mut self.arrivals,
                packets,
                checked,
            ),
        };
        let count = self.arrivals - before;
        self.link(peer).traffic.count_all_received(count, bytes);
        count != 0
    }

    /// Keeps tiny messages while each has the given signature and no receive could take it. Gives
    /// the sum of their lengths.
    #[inline(never)]
    fn keep_run<'a>(
        &mut self,
        peer: Peer,
        packets: &mut impl WholeMessages<'a>,
        checked: u64,
    ) -> usize {
        let mut bytes = 0;
        while let Some(raw) = packets.front().filter(|&raw| signature(raw) == checked)
            && let (tag, len) = (PackedTag::from_bits(raw.argument), raw.payload.len())
            && len < INLINE
            && self.posted.surely_refuses(tag)
            && self.unexpected.reserve_one().is_ok()
            && let Ok(mut kept) = self.store.reserve(len)
        {
            kept.append(raw.payload);
            self.arrivals += 1;
            let arrival = Arrival {
                peer,
                announced: false,
                len,
                sender: 0,
                kept,
                order: self.arrivals,
                stamp: Stamp::default(),
            };
            self.unexpected.push(tag, arrival);
            packets.skip(len);
            bytes += len;
        }
        self.peaks.unexpected = self.peaks.unexpected.max(self.unexpected.len());
        bytes
    }
}
