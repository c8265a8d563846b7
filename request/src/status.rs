//! What a completed request or a probe reports.

use std::num::NonZeroU64;

/// The rank that is nobody. Sends to it and receives from it complete at once and move nothing.
///
/// It is far from zero, so that `rank - 1` wrapping round is an error and not this.
pub const NULL_RANK: u32 = 1 << 31;

/// The source, tag and length of a message, and whether its request was cancelled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status {
    source: u32,
    tag: i32,
    len: usize,
    /// From the lowest bit: a one, whether it was cancelled, and the offset. They share a word so
    /// that a message's status costs no further store.
    rest: NonZeroU64,
}

const CANCELLED_BIT: u64 = 2;
const OFFSET_SHIFT: u32 = 2;

impl Status {
    #[doc(hidden)]
    pub const EMPTY: Self = Self::new(NULL_RANK, 0, 0);

    #[doc(hidden)]
    pub const CANCELLED: Self = Self {
        rest: NonZeroU64::MIN.saturating_add(CANCELLED_BIT),
        ..Self::EMPTY
    };

    #[doc(hidden)]
    #[inline]
    pub const fn new(source: u32, tag: i32, len: usize) -> Self {
        Self {
            source,
            tag,
            len,
            rest: NonZeroU64::MIN,
        }
    }

    /// This status, for the notification of an access of `len` bytes at element `offset`.
    #[doc(hidden)]
    #[inline]
    pub fn of_access(self, offset: usize, len: usize) -> Self {
        let rest = NonZeroU64::MIN | (offset as u64) << OFFSET_SHIFT;
        Self { len, rest, ..self }
    }

    /// The sender's rank in the communicator, or [`NULL_RANK`] if no message was received.
    #[inline]
    pub fn source(&self) -> u32 {
        self.source
    }

    /// The message's tag, or zero if no message was received.
    #[inline]
    pub fn tag(&self) -> i32 {
        self.tag
    }

    /// The length in bytes of the received message, or of the access that a notification tells of.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// For a notification, the element of the window at which its access began. Otherwise zero.
    #[inline]
    pub fn offset(&self) -> usize {
        (self.rest.get() >> OFFSET_SHIFT) as usize
    }

    /// Whether no bytes were received.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The length in elements of `T`, or `None` if it is not a whole number of them.
    pub fn count<T>(&self) -> Option<usize> {
        let count = self.len.checked_div(size_of::<T>())?;
        (count * size_of::<T>() == self.len).then_some(count)
    }

    /// Whether the request was withdrawn, and so moved nothing.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.rest.get() & CANCELLED_BIT != 0
    }
}

impl std::fmt::Debug for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Status")
            .field("source", &self.source)
            .field("tag", &self.tag)
            .field("len", &self.len)
            .field("offset", &self.offset())
            .field("cancelled", &self.is_cancelled())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn count_is_in_whole_elements() {
        let status = Status::new(1, 2, 12);
        assert_eq!(status.count::<u32>(), Some(3));
        assert_eq!(status.count::<u64>(), None);
        assert_eq!(status.count::<()>(), None);
    }
}
