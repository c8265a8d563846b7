//! The parsers, for fuzzing. Nothing here reaches UCX.

use super::wire::{ADDRESS_MAGIC, Address, Header, KEY_MAGIC, Key, seal};

pub fn parse(bytes: &[u8]) {
    // No fuzzer guesses a checksum, so the input is also tried with a right one.
    let [address, key] = [ADDRESS_MAGIC, KEY_MAGIC].map(|magic| {
        let mut sealed = Vec::new();
        seal(magic, &[], bytes, &mut sealed);
        sealed
    });
    for bytes in [bytes, &address, &key] {
        if let Ok(address) = Address::decode(bytes) {
            assert!(!address.worker.is_empty());
            assert_eq!(address.encode(), bytes);
        }
        if let Ok(key) = Key::decode(bytes) {
            assert!(key.base.checked_add(key.len as u64).is_some());
        }
    }
    if let Some(header) = Header::decode(bytes) {
        let again = header.encode().map(u64::to_ne_bytes);
        assert_eq!(Header::decode(again.as_flattened()), Some(header));
    }
}
