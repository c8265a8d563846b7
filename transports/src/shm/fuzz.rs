//! The parsers, for fuzzing. Nothing here looks at the process that an address names.

use super::address::{Address, MAGIC, Route};
use super::regions::Key;

pub fn parse(bytes: &[u8]) {
    if let Ok(address) = Address::decode(&[&MAGIC.to_le_bytes(), bytes].concat()) {
        assert!(address.locator.process.pid as i32 > 0);
        let again = Address::decode(&address.encode()).unwrap();
        assert_eq!(again.locator, address.locator);
        assert_eq!(address.route_to(&again), Ok(Route::Proc));
    }
    assert!(Address::decode(bytes).is_err() || bytes.starts_with(&MAGIC.to_le_bytes()));
    if let Ok(key) = Key::decode(bytes, 0) {
        assert!((1..=isize::MAX as usize).contains(&key.len));
    }
}
