//! Lets a receiver fetch a message by itself although a buffer has gaps, at either end.
//!
//! | Gaps | Shared memory | A network whose gets need no call by their target |
//! |---|---|---|
//! | At the sender | Its RTS has an outline of its layout. A receiver that sees no data reads the runs through the kernel | It packs a copy, and gives the key of that |
//! | At the receiver | If it sees no data, it gets pieces and unpacks them | It does so at once |
//!
//! So two ranks of one host that are both in the library still pack straight into the ring. A packer
//! that has no layout is treated as on a network. None of this applies to a sender that stays in
//! the library.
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

/// A receiver pulls once its sender has written nothing for this long. That is longer than for other
/// messages, since a sender that comes back gains nothing from what was pulled.
pub(super) const PATIENCE: Duration = Duration::from_micros(100);

/// The most bytes in the copies of a rank's sends. A message that would pass it waits for its sender.
const MOST_COPIED: usize = 64 << 20;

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
    if (1..=MOST_COPIED - stock.copied).contains(&buffer.len())
        && let Some(mut packed) = stock.blocks.take(buffer.len())
    {
        buffer.read(0, packed.bytes_mut().into());
        handshake.pinned = peers.device(peer).pin(&packed.buffer(), Protection::Read);
        let gaps = handshake.gaps.insert(stock.take());
        (gaps.packed, gaps.charged) = (Some(packed), buffer.len());
        stock.copied += buffer.len();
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

/// Begins to read the next piece, if that can be done.
#[inline(never)]
pub(super) fn read_piece(parts: &mut Parts, id: Id) -> Option<Piece> {
    let (handshakes, peers) = (&mut parts.handshakes, &mut parts.peers);
    let (handshake, stock) = (&mut handshakes.table[id], &mut handshakes.stock);
    let (peer, at, gaps) = (handshake.peer, handshake.moved, handshake.gaps.as_mut()?);
    let (len, device) = (PULL_BYTES.min(handshake.end - at), peers.device(peer));
    if gaps.packed.is_none() {
        // Later pieces are no longer, but the runs of an outline are read with their gaps.
        let room = if gaps.has_outline() { PULL_BYTES } else { len };
        gaps.packed = stock.blocks.take(room);
    }
    let packed = gaps.packed.as_mut()?;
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
    if handshake.pinned.is_none() {
        handshake.pinned = device.pin(&packed.buffer(), Protection::ReadWrite);
    }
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
