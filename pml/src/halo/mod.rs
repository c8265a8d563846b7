//! Halo plans: the exchange of a code's boundary cells, described once.
//!
//! A [`Subdomain`], a [`Grid`] or a [`Mesh`] says which cells go to which rank. Building turns that
//! into one face for each neighbour, and from then on a plan treats them all alike.

mod builder;
mod cartesian;
mod face;
mod field;
mod grid;
mod measure;
mod meeting;
mod mesh;
mod plan;
mod selection;
mod shape;
mod subdomain;
mod sum;

pub use builder::HaloBuilder;
pub use cartesian::Cartesian;
pub use field::Field;
pub use grid::Grid;
pub use mesh::Mesh;
pub use plan::HaloPlan;
pub(crate) use plan::MAX_FIELDS;
pub use shape::HaloShape;
pub(crate) use subdomain::MAX_AXES;
pub use subdomain::{Axis, HaloMethod, Order, Subdomain};
