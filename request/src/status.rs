//! What a completed request or a probe reports.

/// The rank that is nobody. Sends to it and receives from it complete at once and move nothing.
///
/// It is far from zero, so that `rank - 1` wrapping round is an error and not this.
pub const NULL_RANK: u32 = 1 << 31;

/// The source, tag and length of a message, and whether its request was cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    source: u32,
    tag: i32,
    len: usize,
    cancelled: bool,
}

impl Status {
    #[doc(hidden)]
    pub const EMPTY: Self = Self::new(NULL_RANK, 0, 0);

    #[doc(hidden)]
    pub const CANCELLED: Self = Self {
        cancelled: true,
        ..Self::EMPTY
    };

    #[doc(hidden)]
    #[inline]
    pub const fn new(source: u32, tag: i32, len: usize) -> Self {
        Self {
            source,
            tag,
            len,
            cancelled: false,
        }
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

    /// The length of the received message in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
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
        self.cancelled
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
