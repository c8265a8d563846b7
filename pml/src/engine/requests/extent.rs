//! The payload of a notification.

/// The offset and the length in bytes of an access, in 60 bits each. One byte more would not fit
/// in an entry of the unexpected queue, so that each early notification would need a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent(pub [u8; Self::BYTES]);

impl Extent {
    pub const BYTES: usize = 15;

    /// No offset or length reaches this, which is more than any address space.
    pub const LIMIT: usize = 1 << 60;

    #[inline(always)]
    pub fn new(offset: usize, len: usize) -> Self {
        let bits = (len as u128) << Self::LIMIT.ilog2() | offset as u128;
        let [bytes @ .., _] = bits.to_le_bytes();
        Self(bytes)
    }

    /// The offset and the length.
    #[inline]
    pub fn get(self) -> (usize, usize) {
        let mut bytes = [0; 16];
        bytes[..Self::BYTES].copy_from_slice(&self.0);
        let bits = u128::from_le_bytes(bytes);
        let len = bits >> Self::LIMIT.ilog2();
        (bits as usize % Self::LIMIT, len as usize)
    }
}

#[test]
fn the_largest_numbers_stay_apart() {
    let most = Extent::LIMIT - 1;
    for (offset, len) in [(0, most), (most, 0), (most, most), (8, 3)] {
        assert_eq!(Extent::new(offset, len).get(), (offset, len));
    }
}
