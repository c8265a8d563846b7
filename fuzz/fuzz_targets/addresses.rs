//! A peer's address, and each transport's addresses, keys and headers.
//!
//! No real transport is opened, so no input can make this connect to anything.
#![no_main]

use taglane::Settings;
use taglane::raw::Endpoint;
use taglane_transports::{PARSERS, sim::Fabric};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&pick, bytes)) = input.split_first() {
        let parser = PARSERS.get(usize::from(pick) % (PARSERS.len() + 1));
        parser.copied().unwrap_or(whole_address)(bytes);
    }
});

fn whole_address(bytes: &[u8]) {
    let fabric = Fabric::new(0, 2);
    let mut endpoint = Endpoint::new(Settings::default(), 1, 2).unwrap();
    endpoint.add(fabric.open(endpoint.config()).unwrap());
    let own = fabric.address(0);
    let good = endpoint.address_with([("sim", own.clone())].into_iter());

    // The input alone, after a good head, and as damage to a good address.
    let headed = [&endpoint.address_with([].into_iter()), bytes].concat();
    let mut damaged = good.clone();
    damaged.iter_mut().zip(bytes).for_each(|(to, by)| *to ^= by);
    for address in [bytes, &headed, &damaged] {
        match endpoint.reaches(0, address) {
            Ok(true) => assert!(address.windows(own.len()).any(|part| part == own)),
            Ok(false) => {}
            Err(error) => assert!(error.to_string().contains("rank 0"), "{error}"),
        }
    }
    assert_eq!(endpoint.reaches(0, &good), Ok(true));
}
