//! Payloads in which a byte out of place, or from another message, shows.
//!
//! They are cut from one table, so making and checking them is quick even in unoptimised code.

/// A prime, so that no ring, piece or counter of the library has this period.
const PERIOD: usize = 65_521;

static TABLE: [u8; PERIOD] = {
    let (mut table, mut index, mut state) = ([0; PERIOD], 0, 1u64);
    while index < PERIOD {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        table[index] = (state >> 56) as u8;
        index += 1;
    }
    table
};

/// The endless pattern of a stamp, in parts. Any `PERIOD` stamps in a row begin at different places.
fn parts(stamp: u64) -> impl Iterator<Item = &'static [u8]> {
    let start = (stamp % PERIOD as u64) as usize * 40_499 % PERIOD;
    std::iter::once(&TABLE[start..]).chain(std::iter::repeat(&TABLE[..]))
}

/// `len` bytes that depend on `stamp`. A shorter pattern is the start of a longer one.
pub fn pattern(stamp: u64, len: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(len);
    for part in parts(stamp) {
        bytes.extend_from_slice(&part[..part.len().min(len - bytes.len())]);
        if bytes.len() == len {
            break;
        }
    }
    bytes
}

/// Panics, naming the first wrong byte, unless `bytes` are the [`pattern`] of `stamp`.
#[track_caller]
pub fn assert_pattern(bytes: &[u8], stamp: u64) {
    let mut rest = bytes;
    let is_right = parts(stamp).find_map(|part| {
        let first;
        (first, rest) = rest.split_at(part.len().min(rest.len()));
        let is_right = part.starts_with(first);
        (!is_right || rest.is_empty()).then_some(is_right)
    });
    if is_right != Some(true) {
        let mut pairs = bytes.iter().zip(parts(stamp).flatten());
        let (index, len) = (pairs.position(|(a, b)| a != b).unwrap(), bytes.len());
        panic!("byte {index} of the {len} stamped {stamp} is wrong");
    }
}

#[test]
fn a_wrong_byte_a_shift_and_another_stamp_show() {
    let right = pattern(7, 3 * PERIOD);
    assert_pattern(&right, 7);
    assert_pattern(&right[..5], 7);
    let is_refused = |bytes: &[u8]| std::panic::catch_unwind(|| assert_pattern(bytes, 7)).is_err();
    for index in [0, PERIOD, 3 * PERIOD - 1] {
        let mut wrong = right.clone();
        wrong[index] ^= 1;
        assert!(is_refused(&wrong));
    }
    assert!(is_refused(&right[1 << 16..]) && is_refused(&pattern(8, 8)));
}
