//! Lets a receiver fetch a message by itself although a buffer has gaps, at either end.
//!
//! | Gaps | Shared memory | A network whose gets need no call by their target |
//! |---|---|---|
//! | At the sender | Its RTS has an outline of its layout. A receiver that sees no data reads the runs through the kernel | It packs a copy, and gives the key of that |
//! | At the receiver | If it sees no data, it gets pieces and unpacks them | It gets the whole message at once and unpacks that, or pieces if memory is short |
//!
//! So two ranks of one host that are both in the library still pack straight into the ring. A packer
//! that has no layout is treated as on a network. None of this applies to a sender that stays in
//! the library. On a crowded core a receiver does not wait for data, unless the sender's runs are short.
//!
//! A packer takes its bytes in order. So these pieces come from the front of the message, unlike
//! other pulls, and what the sender then streams a second time is dropped.

use std::time::Duration;

use taglane_request::{Buffer, Bytes, Id, Outline, Runs};
use taglane_transports::{MAX_RANGES, Peer, Protection, Transfer};

use super::handshakes::{Handshake, PULL_BYTES, Step};
use super::parts::Parts;
use crate::engine::peers::channel::wire::take_words;
use crate::engine::peers::{Owner, Peers, Work};
use crate::engine::pool::zeroed;
use crate::engine::requests::Packed;

/// A receiver pulls once its sender has written nothing for this long. That is longer than for other
/// messages, since a sender that comes back gains nothing from what was pulled.
pub(super) const PATIENCE: Duration = Duration::from_micros(100);

/// The most bytes in a rank's copies of whole messages, sent or received. A send that would pass it
/// waits for its sender, and a receive is fetched in pieces.
const MOST_COPIED: usize = 64 << 20;

/// The most with those pieces, past which a receive waits for its sender too. They have room of their
/// own, so that a few long messages cannot stop all others.
const MOST_HELD: usize = MOST_COPIED + 64 * PULL_BYTES;

/// A gap of up to this length is read with the runs on both sides, since the kernel takes as long to
/// begin another range. It is shorter than a page, so all of it is mapped.
const BRIDGED_GAP: u64 = 1 << 10;

// The sender's side.

/// The most bytes that an outline adds to a key.
pub(super) const OUTLINE_BYTES: usize = 8 * Outline::WORDS;

/// Leaves a send whose buffer has gaps where its receiver can fetch it, as far as memory allows.
/// Says whether that is by an outline, which is then the handshakes' key. A copy is pinned instead.
#[inline(never)]
pub(super) fn expose(parts: &mut Parts, id: Id) -> bool {
    let (handshakes, peers) = (&mut parts.handshakes, &mut parts.peers);
    let (handshake, stock) = (&mut handshakes.table[id], &mut handshakes.stock);
    let (buffer, peer) = (parts.requests[handshake.request].buffer(), handshake.peer);
    if let Some(outline) = buffer.outline().filter(|_| peers.link(peer).is_mapped()) {
        // The receiver knows an outline by its being longer than any key of the transport's.
        let key = &mut handshakes.key;
        key.clear();
        key.resize(peers.device(peer).capabilities().max_key, 0);
        key.extend_from_slice(outline.words().map(u64::to_ne_bytes).as_flattened());
        handshake.gaps = Some(stock.take());
        return true;
    }
    if let Some(mut packed) = stock.take_block(buffer.len(), MOST_COPIED) {
        buffer.read(0, packed.bytes_mut().into());
        handshake.pinned = peers.device(peer).pin(&packed.buffer(), Protection::Read);
        handshake.gaps.insert(stock.take()).packed = Some(packed);
    }
    false
}

// The receiver's side.

/// The outline in an RTS, if it has one in place of a key.
pub(super) fn outline_in(peers: &mut Peers, peer: Peer, mut key: Bytes<'_>) -> Option<Outline> {
    key.take(peers.device(peer).capabilities().max_key)?;
    let words = take_words(&mut key).ok()?;
    (peers.link(peer).is_mapped()).then(|| Outline::from_words(words))
}

/// Whether to read a message costs about as much as to pass it through the ring. With shorter runs
/// the kernel's work for each, or the gaps that are read with them, can cost many times as much.
pub(super) fn is_cheap_to_read(outline: Option<Outline>) -> bool {
    outline.is_none_or(|outline| outline.mean_run() >= BRIDGED_GAP)
}

/// Has a receive fetch its message from the front, by an outline or by the key that it holds.
#[inline(never)]
pub(super) fn prepare(parts: &mut Parts, id: Id, outline: Option<Outline>) {
    let mut gaps = parts.handshakes.stock.take();
    gaps.source = outline.map(|outline| (outline, None));
    parts.handshakes.table[id].gaps = Some(gaps);
}

/// How the reading of a piece stands.
pub(super) enum Piece {
    InDevice,
    /// It has ended already, and is to be handled as a get that has.
    Read(taglane_transports::Result<()>),
}

/// Gives a receive the block that it reads into, pinned if that is by a key.
fn take_block(parts: &mut Parts, id: Id) -> Option<Packed> {
    let (handshakes, peers) = (&mut parts.handshakes, &mut parts.peers);
    let (handshake, stock) = (&mut handshakes.table[id], &mut handshakes.stock);
    if handshake.gaps.as_ref()?.has_outline() {
        // Its runs are read with their gaps.
        return stock.take_block(PULL_BYTES, MOST_HELD);
    }
    handshake.imported.as_ref()?;
    let (peer, rest) = (handshake.peer, handshake.end - handshake.moved);
    // On a network each piece costs a round trip, and a call by a receiver that only tests.
    let whole = (rest > PULL_BYTES && !peers.link(peer).is_mapped()).then_some((rest, MOST_COPIED));
    for (len, most) in whole.into_iter().chain([(rest.min(PULL_BYTES), MOST_HELD)]) {
        if let Some(mut block) = stock.take_block(len, most) {
            handshake.pinned = peers
                .device(peer)
                .pin(&block.buffer(), Protection::ReadWrite);
            if handshake.pinned.is_some() {
                return Some(block);
            }
            stock.recycle_block(block);
        }
    }
    None
}

/// Begins to read the next piece, if that can be done.
#[inline(never)]
pub(super) fn read_piece(parts: &mut Parts, id: Id) -> Option<Piece> {
    if parts.handshakes.table[id].packed().is_none() {
        let block = take_block(parts, id)?;
        parts.handshakes.table[id].gaps.as_mut()?.packed = Some(block);
    }
    let (handshakes, peers) = (&mut parts.handshakes, &mut parts.peers);
    let (handshake, stock) = (&mut handshakes.table[id], &mut handshakes.stock);
    let (peer, at, gaps) = (handshake.peer, handshake.moved, handshake.gaps.as_mut()?);
    let packed = gaps.packed.as_mut()?;
    let (len, device) = (
        packed.bytes().len().min(handshake.end - at),
        peers.device(peer),
    );
    gaps.piece_at = at;
    if let Some((outline, runs)) = &mut gaps.source {
        let mut read =
            |ranges: &[[u64; 2]], to: &mut [u8]| device.transport().gather(peer, ranges, to);
        if runs.is_none() {
            let (address, entries) = outline.list(handshake.len);
            let mut list = zeroed::<[usize; 2]>(entries).ok()?;
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut list);
            if let Err(error) = read(&[[address, bytes.len() as u64]], bytes) {
                handshake.step = Step::Getting(0);
                return Some(Piece::Read(Err(error)));
            }
            *runs = Runs::from_outline(outline, &list, handshake.len);
        }
        let (piece, bytes) = (
            (runs.as_ref()?, outline.base(), at, len),
            packed.bytes_mut(),
        );
        let spanned = cover(piece, &mut stock.ranges, |_, _| {});
        let (result, mut len) = (read(&stock.ranges, &mut bytes[..spanned]), 0);
        cover(piece, &mut stock.ranges, |start, run| {
            bytes.copy_within(start..start + run, len);
            len += run;
        });
        handshake.step = Step::Getting(len);
        return Some(Piece::Read(result));
    }
    let remote = handshake.imported.as_ref()?.remote();
    let transfer = Transfer {
        local: handshake.pinned.as_ref()?.0,
        local_offset: 0,
        remote,
        remote_offset: at,
        len,
    };
    handshake.step = Step::Getting(len);
    peers.submit(Work::get(peer, transfer), Owner::Handshake(id));
    peers.request_dispatch();
    Some(Piece::InDevice)
}

/// Finds the ranges of the sender's memory that hold up to `len` packed bytes from `at`, as many as
/// one read takes, and gives the sum of their lengths. `each` is told where in them each run lies.
fn cover(
    (runs, base, at, len): (&Runs, u64, usize, usize),
    ranges: &mut Vec<[u64; 2]>,
    mut each: impl FnMut(usize, usize),
) -> usize {
    let mut spanned = 0;
    ranges.clear();
    runs.visit(at, len, |offset, run| {
        let start = base.wrapping_add(offset as u64);
        let gap = (ranges.last()).map(|&[first, len]| start.wrapping_sub(first).wrapping_sub(len));
        let gap = gap.filter(|&gap| gap <= BRIDGED_GAP);
        let more = gap.unwrap_or(0) as usize + run;
        if spanned + more > PULL_BYTES || gap.is_none() && ranges.len() == MAX_RANGES {
            return false;
        }
        match ranges.last_mut().filter(|_| gap.is_some()) {
            Some(last) => last[1] += more as u64,
            None => ranges.push([start, run as u64]),
        }
        spanned += more;
        each(spanned - run, run);
        true
    });
    spanned
}

/// Unpacks the piece of `len` bytes that has been read, but for what the ring has brought meanwhile.
#[inline(never)]
pub(super) fn store_piece(handshake: &mut Handshake, buffer: Buffer, len: usize) {
    if let Some(gaps) = &handshake.gaps
        && let Some(packed) = &gaps.packed
    {
        let new = &packed.bytes()[len.min(handshake.moved - gaps.piece_at)..len];
        buffer.write(handshake.moved, new.into());
        handshake.moved += new.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_bridges_short_gaps_and_keeps_within_its_limits() {
        let mut ranges = Vec::new();
        let mut read = |block, stride| {
            let (runs, mut len) = (Runs::strided(0, 1 << 20, block, stride).unwrap(), 0);
            let spanned = cover((&runs, 0, 0, PULL_BYTES), &mut ranges, |_, run| len += run);
            (ranges.len(), spanned, len)
        };
        assert_eq!(read(8, 16), (1, PULL_BYTES - 8, PULL_BYTES / 2));
        assert_eq!(read(8, 4096), (MAX_RANGES, 8 * MAX_RANGES, 8 * MAX_RANGES));
        assert_eq!(read(1 << 20, 2 << 20), (1, PULL_BYTES, PULL_BYTES));
        assert_eq!(read(8, 0), (MAX_RANGES, 8 * MAX_RANGES, 8 * MAX_RANGES));
    }
}
