//! The three fields of a packed tag, as types that cannot hold a value that does not fit.

use std::fmt;

/// A value does not fit its field of the packed tag.
#[derive(Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RangeError {
    /// A user's tag is negative or above [`Tag::MAX`].
    #[error("tag {0} is out of range: tags go from 0 to {max}", max = Tag::MAX)]
    Tag(i32),
    /// A runtime's tag is not in the negative half of the field.
    #[error("runtime tag {0} is out of range: they go from {min} to -1", min = Tag::MIN_RUNTIME)]
    RuntimeTag(i32),
    /// A rank is above [`Rank::MAX`].
    #[error("rank {0} is out of range: ranks go from 0 to {max}", max = Rank::MAX)]
    Rank(u32),
}

impl std::fmt::Debug for RangeError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

/// The label of a message: a signed 24-bit number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub(crate) i32);

impl Tag {
    /// The largest tag, 8,388,607.
    pub const MAX: Self = Self((1 << 23) - 1);
    /// The smallest of the tags kept for runtimes, -8,388,608.
    pub const MIN_RUNTIME: Self = Self(-(1 << 23));

    /// A user's tag, from 0 to [`Tag::MAX`].
    #[inline]
    pub const fn new(tag: i32) -> Result<Self, RangeError> {
        if 0 <= tag && tag <= Self::MAX.0 {
            Ok(Self(tag))
        } else {
            Err(RangeError::Tag(tag))
        }
    }

    /// A runtime's tag, from [`Tag::MIN_RUNTIME`] to -1. "Any tag" never matches one.
    #[inline]
    pub const fn runtime(tag: i32) -> Result<Self, RangeError> {
        if Self::MIN_RUNTIME.0 <= tag && tag < 0 {
            Ok(Self(tag))
        } else {
            Err(RangeError::RuntimeTag(tag))
        }
    }

    /// The number.
    #[inline]
    pub const fn get(self) -> i32 {
        self.0
    }
}

/// A process's number within a communicator: 24 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(pub(crate) u32);

impl Rank {
    /// The largest rank, 16,777,215.
    pub const MAX: Self = Self((1 << 24) - 1);

    /// A rank from 0 to [`Rank::MAX`].
    #[inline]
    pub const fn new(rank: u32) -> Result<Self, RangeError> {
        if rank <= Self::MAX.0 {
            Ok(Self(rank))
        } else {
            Err(RangeError::Rank(rank))
        }
    }

    /// The number.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }
}

/// The number that keeps one communicator's messages from another's. It has no wildcard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Context(u16);

impl Context {
    /// Every 16-bit number is a context.
    #[inline]
    pub const fn new(context: u16) -> Self {
        Self(context)
    }

    /// The number.
    #[inline]
    pub const fn get(self) -> u16 {
        self.0
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
