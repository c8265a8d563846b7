//! A command at its target.

use crate::memory::Shuffle;
use crate::wire::Header;

/// A command that has reached its target and has not finished landing.
pub(crate) struct Arrival {
    pub wire: u64,
    pub header: Header,
    pub payload: Vec<u8>,
    /// Rounds until its first line lands.
    pub hold: u8,
    /// It is to stop for a round part of the way through.
    pub tear: bool,
    /// Its last word has landed ahead of the rest of that line.
    pub word_landed: bool,
    pub notified: bool,
    pub shuffle: Option<Shuffle>,
}
