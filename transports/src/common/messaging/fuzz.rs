//! The parsers of keys and messages, for fuzzing. Nothing here reaches a provider.

use super::inbound::Inbound;
use super::links::Links;
use super::message::{HEADER, Header};
use crate::common::regions::{Key, Origin, Regions};
use crate::common::wire::seal;

pub fn parse(bytes: &[u8]) {
    // No fuzzer guesses a checksum, so the input is also tried with a right one.
    let mut sealed = Vec::new();
    seal(("key", 0), &[], &mut sealed, |out| out.extend(bytes));
    for (key, _) in [bytes, &sealed].iter().flat_map(|it| Key::decode(it, 0)) {
        assert!(key.len <= isize::MAX as usize);
    }
    let (mut memory, mut regions) = ([0u64; 12], Regions::default());
    let middle = memory[4..8].as_mut_ptr().cast();
    regions.add(middle, 32, Origin::Allocated, ()).unwrap();
    let mut inbound = Inbound {
        cookie: 0,
        links: &mut Links::<()>::new(&crate::Config::new(0, 2)),
        regions: &regions,
        answered: &mut Vec::new(),
    };
    for (header, body) in bytes
        .chunks(2 * HEADER)
        .flat_map(|it| it.split_at_checked(HEADER))
    {
        assert!(Header::decode(header).is_none_or(|decoded| decoded.encode() == header));
        inbound.handle(header, body);
    }
    assert_eq!([&memory[..4], &memory[8..]], [&[0; 4]; 2]);
}
