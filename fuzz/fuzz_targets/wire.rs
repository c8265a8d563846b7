//! The packet decoder.
#![no_main]

use taglane::raw::decode_batch;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(count) = decode_batch(bytes) else {
        return;
    };
    // Packets delimit themselves: batches can be joined, and cannot lose a byte unnoticed.
    assert_eq!(decode_batch(&bytes.repeat(2)), Ok(2 * count));
    if let Some((_, shorter)) = bytes.split_last() {
        assert!(decode_batch(shorter).is_err());
    }
});
