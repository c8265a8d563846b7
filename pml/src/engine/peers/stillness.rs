//! How long one end of a ring has stood still.

/// A position, and at how many looks in a row it was unchanged.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stillness {
    position: u32,
    looks: u8,
}

impl Stillness {
    /// Looks at the position again, and says for how many looks it has stood there.
    pub fn look(&mut self, position: u32) -> u8 {
        let has_moved = std::mem::replace(&mut self.position, position) != position;
        self.looks = if has_moved {
            0
        } else {
            self.looks.saturating_add(1)
        };
        self.looks
    }

    /// Forgets all but so many looks.
    pub fn limit(&mut self, looks: u8) {
        self.looks = self.looks.min(looks);
    }
}
