//! Halo plans: the exchange of a stencil code's boundary cells, described once.

mod builder;
mod face;
mod field;
mod grid;
mod measure;
mod plan;

pub use builder::HaloBuilder;
pub use field::Field;
pub use grid::{Grid, HaloMethod};
pub use plan::HaloPlan;
pub(crate) use plan::MAX_FIELDS;
