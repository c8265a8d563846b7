//! The 64-bit word that a message is matched by, and the patterns that match it.

use std::fmt;

use crate::{Context, Rank, Tag};

pub(crate) const TAG_SHIFT: u32 = 40;
const SOURCE_SHIFT: u32 = 16;

/// The bits compared for any tag from any source: the context and the tag's sign.
///
/// The sign is in every mask, so that "any tag" never matches a runtime's negative tag.
pub const ANY_SOURCE_MASK: u64 = 0x8000_0000_0000_ffff;
/// The bits compared for any tag from one source.
pub const ONE_SOURCE_MASK: u64 = 0x8000_00ff_ffff_ffff;
/// The bits added to either source mask to ask for one tag.
pub const ONE_TAG_MASK: u64 = 0x7fff_ff00_0000_0000;

/// Every mask that a pattern can have, in the order of [`Pattern::kind`].
pub(crate) const MASKS: [u64; 4] = [
    ANY_SOURCE_MASK,
    ONE_SOURCE_MASK,
    ANY_SOURCE_MASK | ONE_TAG_MASK,
    ONE_SOURCE_MASK | ONE_TAG_MASK,
];

/// The tag, source and context of a message in one word.
///
/// ```text
///  63          40 39          16 15       0
/// | tag (signed) | source rank  | context  |
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct PackedTag(u64);

impl PackedTag {
    /// Packs the three fields.
    #[inline]
    pub const fn new(tag: Tag, source: Rank, context: Context) -> Self {
        let tag = (tag.get() as u64) << TAG_SHIFT;
        let source = (source.get() as u64) << SOURCE_SHIFT;
        Self(tag | source | context.get() as u64)
    }

    /// Every word is a packed tag, though its source may be no rank of the communicator.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The word.
    #[inline]
    pub const fn bits(self) -> u64 {
        self.0
    }

    /// The tag, with its sign.
    #[inline]
    pub const fn tag(self) -> Tag {
        Tag((self.0 as i64 >> TAG_SHIFT) as i32)
    }

    /// The sender's rank in the communicator.
    #[inline]
    pub const fn source(self) -> Rank {
        Rank((self.0 >> SOURCE_SHIFT) as u32 & Rank::MAX.get())
    }

    /// The communicator's context.
    #[inline]
    pub const fn context(self) -> Context {
        Context::new(self.0 as u16)
    }
}

/// The tag of a message, and which of the successive users of its context sent it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// What it is matched by.
    pub tag: PackedTag,
    /// How many communicators its sender and receiver have both freed in that context.
    pub epoch: u16,
}

/// The messages that a receive accepts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pattern {
    /// Zero outside `mask`, so that equal patterns have equal bits.
    pub(crate) bits: u64,
    /// One of [`MASKS`].
    pub(crate) mask: u64,
}

impl Pattern {
    /// A pattern in which `None` stands for any user's tag, or for any source.
    #[inline]
    pub const fn new(tag: Option<Tag>, source: Option<Rank>, context: Context) -> Self {
        let (tag, tag_mask) = match tag {
            Some(tag) => (tag, ONE_TAG_MASK),
            None => (Tag(0), 0),
        };
        let (source, source_mask) = match source {
            Some(source) => (source, ONE_SOURCE_MASK),
            None => (Rank(0), ANY_SOURCE_MASK),
        };
        Self {
            bits: PackedTag::new(tag, source, context).0,
            mask: tag_mask | source_mask,
        }
    }

    /// The pattern that matches `tag` and nothing else.
    #[inline]
    pub const fn exact(tag: PackedTag) -> Self {
        Self::masked(tag, u64::MAX)
    }

    /// The only pattern with this mask that could match `tag`.
    #[inline]
    pub(crate) const fn masked(tag: PackedTag, mask: u64) -> Self {
        let bits = tag.0 & mask;
        Self { bits, mask }
    }

    /// Whether a message with this tag is eligible.
    #[inline]
    pub const fn matches(self, tag: PackedTag) -> bool {
        tag.0 & self.mask == self.bits
    }

    /// Whether some message is eligible for both.
    #[inline]
    pub(crate) const fn overlaps(self, other: Self) -> bool {
        (self.bits ^ other.bits) & self.mask & other.mask == 0
    }

    /// The tag asked for, or `None` for any.
    #[inline]
    pub const fn tag(self) -> Option<Tag> {
        match self.mask & ONE_TAG_MASK {
            0 => None,
            _ => Some(PackedTag(self.bits).tag()),
        }
    }

    /// The source asked for, or `None` for any.
    #[inline]
    pub const fn source(self) -> Option<Rank> {
        match self.mask & ONE_SOURCE_MASK {
            ONE_SOURCE_MASK => Some(PackedTag(self.bits).source()),
            _ => None,
        }
    }

    /// The communicator's context.
    #[inline]
    pub const fn context(self) -> Context {
        PackedTag(self.bits).context()
    }

    /// The position of this pattern's mask in [`MASKS`].
    #[inline]
    pub(crate) const fn kind(self) -> usize {
        let one_source = (self.mask >> SOURCE_SHIFT) & 1;
        let one_tag = (self.mask >> TAG_SHIFT) & 1;
        (one_tag * 2 + one_source) as usize
    }
}

impl fmt::Debug for PackedTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PackedTag")
            .field("tag", &self.tag().get())
            .field("source", &self.source().get())
            .field("context", &self.context().get())
            .finish()
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pattern")
            .field("tag", &self.tag().map(Tag::get))
            .field("source", &self.source().map(Rank::get))
            .field("context", &self.context().get())
            .finish()
    }
}
