//! The payload of a notification.

/// The offset and the length in bytes of an access, in seven bytes and eight. One byte more would
/// not fit in an entry of the unexpected queue, so that each early notification would need a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent(pub [u8; Self::BYTES]);

impl Extent {
    pub const BYTES: usize = 15;

    /// No offset reaches this, which is the size of the largest address space.
    pub const LIMIT: usize = 1 << 56;

    #[inline(always)]
    pub fn new(offset: usize, len: usize) -> Self {
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&(offset as u64).to_le_bytes());
        bytes[7..].copy_from_slice(&(len as u64).to_le_bytes());
        Self(bytes)
    }

    /// The offset and the length in a payload. That was copied as two words which overlap, and a
    /// load that spans both stores would wait for them.
    #[inline(always)]
    pub fn read(payload: &[u8]) -> Option<(usize, usize)> {
        let bytes = payload.first_chunk::<{ Self::BYTES }>()?;
        let half = |at: usize| Some(u32::from_le_bytes(*bytes[at..].first_chunk()?) as usize);
        let len = u64::from_le_bytes(*bytes.last_chunk()?) as usize;
        Some((half(0)? | half(3)? << 24, len))
    }
}

#[test]
fn the_largest_numbers_stay_apart() {
    let most = Extent::LIMIT - 1;
    for (offset, len) in [(0, most), (most, 0), (most, most), (8, 3)] {
        assert_eq!(
            Extent::read(&Extent::new(offset, len).0),
            Some((offset, len))
        );
    }
}
