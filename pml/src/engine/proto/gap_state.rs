//! What the handshakes keep for messages whose buffers have gaps. `gaps` has their protocol.

use taglane_request::{Buffer, Outline, Runs};

use crate::engine::requests::{Packed, SpareBlocks};

/// So many unused [`Gaps`] are kept, so that a steady exchange allocates nothing.
const MOST_SPARE: usize = 64;

/// What a handshake has besides if its receiver may fetch through gaps.
#[derive(Debug, Default)]
pub(super) struct Gaps {
    /// At the sender, the whole message. At the receiver, room for one read.
    pub packed: Option<Packed>,
    /// The sender's layout, and the runs that it stands for once they have been read.
    pub source: Option<(Outline, Option<Runs>)>,
    /// Where in the message the piece that is being read begins.
    pub piece_at: usize,
    /// How many bytes have come through the ring.
    pub streamed: usize,
}

impl Gaps {
    /// The memory that a peer or a device uses in place of the request's buffer, if there is any.
    pub fn packed(&mut self) -> Option<Buffer> {
        self.packed.as_mut().map(Packed::buffer)
    }

    pub fn has_outline(&self) -> bool {
        self.source.is_some()
    }

    pub fn forget_outline(&mut self) {
        self.source = None;
    }
}

/// The memory that all handshakes have for this.
#[derive(Debug, Default)]
pub(super) struct Stock {
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    spare: Vec<Box<Gaps>>,
    blocks: SpareBlocks,
    /// The bytes in the blocks that are in use.
    held: usize,
    /// Room for the ranges of one read.
    pub ranges: Vec<[u64; 2]>,
}

impl Stock {
    pub fn take(&mut self) -> Box<Gaps> {
        self.spare.pop().unwrap_or_default()
    }

    /// A block of `len` bytes, if memory allows and those in use then have at most `most`.
    pub fn take_block(&mut self, len: usize, most: usize) -> Option<Packed> {
        let fits = (1..=most.saturating_sub(self.held)).contains(&len);
        let block = fits.then(|| self.blocks.take(len))??;
        self.held += len;
        Some(block)
    }

    /// Takes back a block that has no registration.
    pub fn recycle_block(&mut self, block: Packed) {
        self.held -= block.bytes().len();
        self.blocks.recycle(block);
    }

    /// Takes back what a handshake had, once that has no registration.
    #[inline(never)]
    pub fn recycle(&mut self, mut place: Box<Gaps>) {
        if let Some(block) = std::mem::take(&mut *place).packed {
            self.recycle_block(block);
        }
        if self.spare.len() < MOST_SPARE {
            self.spare.push(place);
        }
    }
}
