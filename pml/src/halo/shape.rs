//! The kinds of part that a plan can be built for.

use std::ops::Range;

use super::grid::Grid;
use super::mesh::Mesh;
use super::subdomain::Subdomain;
use crate::direction::Direction;
use crate::{Communicator, NULL_RANK, Result};

/// What [`Communicator::halo_plan`] takes: a [`Grid`], or a reference to a [`Subdomain`] or a
/// [`Mesh`].
pub trait HaloShape: sealed::Describe {}

impl<T: sealed::Describe> HaloShape for T {}

mod sealed {
    pub struct Described(pub(in crate::halo) super::Shape);

    pub trait Describe {
        /// Checks it for a plan on a communicator.
        fn describe(self, communicator: &crate::Communicator) -> crate::Result<Described>;
    }
}

use sealed::{Describe, Described};

impl Describe for Grid {
    fn describe(self, communicator: &Communicator) -> Result<Described> {
        self.subdomain()?.describe(communicator)
    }
}

impl Describe for &Subdomain {
    fn describe(self, _: &Communicator) -> Result<Described> {
        self.check()?;
        Ok(Described(Shape::Subdomain(self.clone())))
    }
}

impl Describe for &Mesh {
    fn describe(self, communicator: &Communicator) -> Result<Described> {
        self.check(communicator)?;
        Ok(Described(Shape::Mesh(self.clone())))
    }
}

/// A shape that has been checked.
#[derive(Debug)]
pub(super) enum Shape {
    Subdomain(Subdomain),
    Mesh(Mesh),
}

impl Shape {
    pub fn subdomain(&self) -> Option<&Subdomain> {
        match self {
            Self::Subdomain(subdomain) => Some(subdomain),
            Self::Mesh(_) => None,
        }
    }

    pub fn cells(&self) -> usize {
        match self {
            Self::Subdomain(subdomain) => subdomain.cells(),
            Self::Mesh(mesh) => mesh.cells(),
        }
    }

    /// Whether no exchange writes any of a range that has cells.
    pub fn is_interior(&self, cells: &Range<usize>) -> bool {
        match self {
            Self::Subdomain(subdomain) => subdomain.is_interior(cells),
            Self::Mesh(mesh) => cells.end <= mesh.owned(),
        }
    }

    /// The neighbours that rank `own` knows without asking any.
    pub fn neighbours(&self, own: u32) -> Vec<(Direction, u32)> {
        match self {
            Self::Subdomain(subdomain) => (subdomain.directions(1))
                .map(|direction| (direction, subdomain.beside(direction)))
                .filter(|&(_, rank)| rank != NULL_RANK)
                .collect(),
            Self::Mesh(mesh) => (mesh.neighbours())
                .map(|rank| (Direction::between(own, rank), rank))
                .collect(),
        }
    }
}
