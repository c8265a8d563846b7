//! The parsers, for fuzzing. Nothing here reaches libfabric, or opens what a name leads to.

use std::path::Path;

use super::wire::{Address, Envelope, HEADER, Key, MAX_NAME, Note};
use super::{lifeline, segment};

pub fn parse(bytes: &[u8]) {
    if let Ok(address) = Address::decode(bytes) {
        assert!(address.name.len() <= MAX_NAME);
        assert_eq!(address.encode(), bytes);
    }
    assert!(lifeline::socket_address(bytes).is_none() || bytes.len() >= 8);
    if let Some(path) = segment::path(bytes) {
        assert_eq!(path.parent(), Some(Path::new("/dev/shm")));
    }
    if let Ok(key) = Key::decode(bytes) {
        let mut again = Vec::new();
        key.encode(&mut again);
        assert_eq!(again, bytes);
        assert!(key.start.checked_add(key.len as u64).is_some());
    }
    if let Some((envelope, rest)) = Envelope::decode(bytes)
        && let Some((note, payload)) = Note::decode(rest)
    {
        assert_eq!(HEADER + payload.len(), bytes.len());
        let again = envelope.encode(note);
        let (same, rest) = Envelope::decode(&again).unwrap();
        assert_eq!((same, Note::decode(rest).unwrap().0), (envelope, note));
    }
}
