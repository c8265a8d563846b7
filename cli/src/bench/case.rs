//! What a case is.

use super::stage::{Result, Stage};

/// One row of the table.
pub struct Case {
    pub name: &'static str,
    /// What one timed operation is.
    pub unit: &'static str,
    /// The payload bytes of one operation, where a rate means something.
    pub moves: Option<usize>,
    pub ranks: u32,
    /// Sets up, and gives the nanoseconds that [`Stage::measure`] found.
    pub run: fn(&mut Stage<'_>) -> Result<f64>,
}

/// A case for two ranks.
pub const fn pair(
    name: &'static str,
    unit: &'static str,
    moves: Option<usize>,
    run: fn(&mut Stage<'_>) -> Result<f64>,
) -> Case {
    Case {
        name,
        unit,
        moves,
        ranks: 2,
        run,
    }
}
