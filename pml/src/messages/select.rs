//! The ways to name a source and a tag.

use taglane_tag::Tag;

use crate::engine::coll::{ACTIVE_TAG, LIBRARY_TAGS};
use crate::{Error, Result};

/// The largest user tag. The smallest is zero.
pub const MAX_TAG: i32 = Tag::MAX.get();

/// The wildcard, for the source or the tag of a receive or probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Any;

/// A negative tag, for a runtime's own traffic. [`Any`] never matches one.
///
/// It is from -8,387,584 to -1. The 1,024 tags below those are the library's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuntimeTag(pub i32);

/// A tag of either kind, for a front that learns which only at run time.
#[derive(Clone, Copy, Debug)]
pub enum EitherTag {
    /// A program's.
    User(i32),
    /// A runtime's.
    Runtime(RuntimeTag),
}

/// The tags that such a front's receive takes: one, or with `None` any.
#[derive(Clone, Copy, Debug)]
pub struct TagFilter(pub Option<EitherTag>);

/// The tag of active messages, which the library keeps too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ActiveTag;

pub(crate) mod sealed {
    use super::{Result, Tag};

    pub trait Source {
        fn source(self) -> Option<u32>;
    }

    pub trait SendTag {
        fn tag(self) -> Result<Tag>;
    }

    pub trait RecvTag {
        fn filter(self) -> Result<Option<Tag>>;
    }
}

/// Where a message may come from: a `u32` rank, [`Any`], or an `Option<u32>` with `None` for any.
pub trait Source: sealed::Source + Copy {}

/// The tag of a send: an `i32` from 0 to [`MAX_TAG`], or a [`RuntimeTag`].
pub trait SendTag: sealed::SendTag + Copy {}

/// The tags that a receive takes: one [`SendTag`], [`Any`], or an `Option<i32>` with `None` for any.
pub trait RecvTag: sealed::RecvTag + Copy {}

impl<T: sealed::Source + Copy> Source for T {}
impl<T: sealed::SendTag + Copy> SendTag for T {}
impl<T: sealed::RecvTag + Copy> RecvTag for T {}

impl sealed::Source for u32 {
    #[inline]
    fn source(self) -> Option<u32> {
        Some(self)
    }
}

impl sealed::Source for Any {
    #[inline]
    fn source(self) -> Option<u32> {
        None
    }
}

impl sealed::Source for Option<u32> {
    #[inline]
    fn source(self) -> Option<u32> {
        self
    }
}

impl sealed::SendTag for i32 {
    #[inline]
    fn tag(self) -> Result<Tag> {
        Ok(Tag::new(self)?)
    }
}

impl sealed::SendTag for RuntimeTag {
    #[inline]
    fn tag(self) -> Result<Tag> {
        const LOWEST: i32 = Tag::MIN_RUNTIME.get() + LIBRARY_TAGS;
        match self.0 {
            tag @ LOWEST..0 => Ok(Tag::runtime(tag)?),
            tag => Err(Error::Invalid(format!(
                "runtime tag {tag} is outside {LOWEST}..=-1"
            ))),
        }
    }
}

impl sealed::SendTag for EitherTag {
    #[inline]
    fn tag(self) -> Result<Tag> {
        match self {
            Self::User(tag) => sealed::SendTag::tag(tag),
            Self::Runtime(tag) => sealed::SendTag::tag(tag),
        }
    }
}

impl sealed::RecvTag for TagFilter {
    #[inline]
    fn filter(self) -> Result<Option<Tag>> {
        self.0.map(sealed::SendTag::tag).transpose()
    }
}

impl sealed::SendTag for ActiveTag {
    #[inline]
    fn tag(self) -> Result<Tag> {
        Ok(Tag::runtime(ACTIVE_TAG)?)
    }
}

impl<T: sealed::SendTag> sealed::RecvTag for T {
    #[inline]
    fn filter(self) -> Result<Option<Tag>> {
        self.tag().map(Some)
    }
}

impl sealed::RecvTag for Any {
    #[inline]
    fn filter(self) -> Result<Option<Tag>> {
        Ok(None)
    }
}

impl sealed::RecvTag for Option<i32> {
    #[inline]
    fn filter(self) -> Result<Option<Tag>> {
        self.map(sealed::SendTag::tag).transpose()
    }
}
