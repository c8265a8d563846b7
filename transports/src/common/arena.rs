//! Cuts many allocations from a few registrations, of which a device has only so many.
//!
//! No byte is given out twice, so a new allocation is zero, and a peer's late write to an old one
//! harms nothing. A chunk is freed when the last allocation in it is.

use slab::Slab;

use crate::Result;

/// The alignment that the contract promises, which also keeps allocations out of each other's lines.
pub const ALIGNMENT: usize = 256;

/// A new chunk is as long as all the others together, within these bounds. Longer ones would take
/// fewer registrations, and pin more memory that is not yet used.
const SHORTEST: usize = 1 << 20;
const LONGEST: usize = 64 << 20;

struct Chunk<C> {
    memory: C,
    len: usize,
    /// How many bytes have been given out, and in how many allocations that are still live.
    used: usize,
    pieces: usize,
}

/// Where an allocation lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    chunk: usize,
    pub offset: usize,
}

/// The chunks, each of which is a `C` that its transport has made.
pub struct Arena<C> {
    chunks: Slab<Chunk<C>>,
    /// The chunk that short allocations are cut from.
    open: Option<usize>,
}

impl<C> Default for Arena<C> {
    fn default() -> Self {
        let (chunks, open) = (Slab::new(), None);
        Self { chunks, open }
    }
}

impl<C> Arena<C> {
    /// Finds room for `len` bytes, if need be in a new chunk, which `make` makes from its length.
    pub fn allocate(
        &mut self,
        len: usize,
        mut make: impl FnMut(usize) -> Result<C>,
    ) -> Result<Piece> {
        let span = len.checked_next_multiple_of(ALIGNMENT).unwrap_or(len);
        let fits = |&open: &usize| span <= self.chunks[open].len - self.chunks[open].used;
        let index = match self.open.filter(fits) {
            Some(open) => open,
            None => {
                let held: usize = self.chunks.iter().map(|(_, chunk)| chunk.len).sum();
                let usual = held.clamp(SHORTEST, LONGEST);
                // A long allocation has a chunk to itself. So has any, if memory is short.
                match (span <= usual / 2).then(|| make(usual)) {
                    Some(Ok(memory)) => {
                        let index = self.add(memory, usual);
                        *self.open.insert(index)
                    }
                    _ => self.add(make(span)?, span),
                }
            }
        };
        let chunk = &mut self.chunks[index];
        let offset = chunk.used;
        (chunk.used, chunk.pieces) = (offset + span, chunk.pieces + 1);
        Ok(Piece {
            chunk: index,
            offset,
        })
    }

    fn add(&mut self, memory: C, len: usize) -> usize {
        self.chunks.insert(Chunk {
            memory,
            len,
            used: 0,
            pieces: 0,
        })
    }

    /// The chunk of a live allocation.
    pub fn chunk(&self, piece: Piece) -> &C {
        &self.chunks[piece.chunk].memory
    }

    /// Ends an allocation, and gives its chunk if that holds no other.
    pub fn release(&mut self, piece: Piece) -> Option<C> {
        self.chunks[piece.chunk].pieces -= 1;
        (self.chunks[piece.chunk].pieces == 0).then(|| {
            self.open.take_if(|open| *open == piece.chunk);
            self.chunks.remove(piece.chunk).memory
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn the_rings_of_100_000_peers_take_few_chunks_and_never_overlap() {
        let (mut arena, mut made) = (Arena::default(), Vec::new());
        let mut make = |len| {
            made.push(len);
            Ok(made.len())
        };
        let pieces: Vec<_> = (0..200_000)
            .map(|_| arena.allocate(40_000, &mut make).unwrap())
            .collect();
        assert!(made.len() < 140, "{}", made.len());
        for pair in pieces.windows(2) {
            assert!(pair[0].offset.is_multiple_of(ALIGNMENT));
            assert!(pair[0].offset + 40_000 <= made[arena.chunk(pair[0]) - 1]);
            assert!(pair[0].chunk != pair[1].chunk || pair[0].offset + 40_000 <= pair[1].offset);
        }
        let freed = pieces.into_iter().filter_map(|piece| arena.release(piece));
        assert!(freed.eq(1..=made.len()));
    }

    #[test]
    fn bytes_are_not_given_out_again() {
        let mut arena = Arena::default();
        let [kept, first] = [1, 1].map(|len| arena.allocate(len, Ok).unwrap());
        assert_eq!(arena.release(first), None);
        let second = arena.allocate(1, Ok).unwrap();
        assert_eq!(
            [kept, first, second].map(|piece| piece.offset),
            [0, 256, 512]
        );
    }

    #[test]
    fn an_allocation_has_its_own_chunk_if_it_is_long_or_memory_is_short() {
        let mut arena = Arena::default();
        let scarce = |len| {
            if len <= 4096 {
                Ok(len)
            } else {
                Err(Error::Exhausted("full".into()))
            }
        };
        let short = arena.allocate(1000, scarce).unwrap();
        let long = arena.allocate(3 << 20, Ok).unwrap();
        assert_eq!([*arena.chunk(short), *arena.chunk(long)], [1024, 3 << 20]);
        assert!(arena.allocate(usize::MAX, scarce).is_err());
    }
}
