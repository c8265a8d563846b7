//! Payloads in which a byte out of place, or from another message, shows.

fn byte(stamp: u64, index: usize) -> u8 {
    let mixed = (stamp << 40 ^ stamp).wrapping_add(index as u64 + 1);
    let mixed = mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed >> 56 ^ mixed >> 29) as u8
}

/// `len` bytes that depend on `stamp`. A shorter pattern is the start of a longer one.
pub fn pattern(stamp: u64, len: usize) -> Vec<u8> {
    (0..len).map(|index| byte(stamp, index)).collect()
}

/// Panics, naming the first wrong byte, unless `bytes` are the [`pattern`] of `stamp`.
#[track_caller]
pub fn assert_pattern(bytes: &[u8], stamp: u64) {
    let len = bytes.len();
    if let Some(index) = (0..len).find(|&index| bytes[index] != byte(stamp, index)) {
        panic!("byte {index} of the {len} stamped {stamp} is wrong");
    }
}
