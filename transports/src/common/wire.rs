//! The encoding of addresses and keys: little-endian words, a vendor's own bytes, and a checksum.
//!
//! Vendors' libraries parse their bytes with no length, and a wrong key fails a connection or hits
//! a stranger's memory. So damage is caught here, before a library sees it.

use std::os::unix::fs::MetadataExt;

use crate::error::{Error, Result};

/// The version of all that goes through [`seal`], and of the protocols that use it.
const VERSION: u64 = 5;

/// FNV-1a. Unlike the standard hasher, it is the same in every build.
pub fn digest(bytes: &[u8]) -> u64 {
    mix(0xcbf2_9ce4_8422_2325, bytes)
}

fn mix(hash: u64, bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(hash, step)
}

/// A number that processes share if they run on one kernel and see the same files at `paths`.
pub fn identify_host(paths: &[&str]) -> u64 {
    let boot = digest(&std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    let files = paths.iter().flat_map(std::fs::metadata);
    let numbers = files.flat_map(|file| [file.dev(), file.ino()]);
    numbers.fold(boot, |hash, number| mix(hash, &number.to_le_bytes()))
}

pub fn push_words(words: &[u64], out: &mut Vec<u8>) {
    out.extend(words.iter().flat_map(|word| word.to_le_bytes()));
}

/// Splits off the first `N` words.
pub fn split_words<const N: usize>(bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let (head, rest) = bytes.split_at_checked(8 * N)?;
    let (chunks, _) = head.as_chunks();
    Some((std::array::from_fn(|i| u64::from_le_bytes(chunks[i])), rest))
}

/// Reads exactly `N` words.
pub fn words<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    split_words(bytes).and_then(|(words, rest)| rest.is_empty().then_some(words))
}

/// What sealed bytes are, such as `"key"`, and a number that names whose they are. Both go into
/// the checksum, so that another rank's or another transport's bytes are refused.
pub type Label = (&'static str, u64);

fn checksum((what, owner): Label, bytes: &[u8]) -> [u8; 8] {
    let seed = mix(digest(what.as_bytes()) ^ VERSION, &owner.to_le_bytes());
    mix(seed, bytes).to_le_bytes()
}

/// Appends the words, whatever `more` appends, and a checksum of them all.
pub fn seal(label: Label, words: &[u64], out: &mut Vec<u8>, more: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    push_words(words, out);
    more(out);
    out.extend(checksum(label, &out[start..]));
}

/// Undoes [`seal`].
pub fn unseal<const N: usize>(label: Label, bytes: &[u8]) -> Result<([u64; N], &[u8])> {
    let body = bytes.split_last_chunk();
    let body = body.filter(|(body, sum)| checksum(label, body) == **sum);
    (body.and_then(|(body, _)| split_words(body))).ok_or_else(|| malformed(label.0))
}

#[cold]
pub fn malformed(what: &str) -> Error {
    Error::Invalid(format!(
        "the {what} is damaged, or belongs to another rank or another version of taglane"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sealed_bytes_survive_whole_and_are_refused_when_cut_flipped_or_anothers() {
        let (label, mut bytes) = (("key", 7), Vec::new());
        seal(label, &[1, 2], &mut bytes, |out| out.extend(b"vendor"));
        assert_eq!(unseal(label, &bytes), Ok(([1, 2], &b"vendor"[..])));
        assert!((0..bytes.len()).all(|len| unseal::<2>(label, &bytes[..len]).is_err()));
        for bit in 0..8 * bytes.len() {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(unseal::<2>(label, &damaged).is_err(), "bit {bit}");
        }
        for other in [("key", 8), ("address", 7)] {
            assert!(unseal::<2>(other, &bytes).is_err());
        }
    }
}
