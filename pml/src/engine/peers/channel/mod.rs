//! The way that packets take between two ranks: a ring in the receiver's inbox for each direction.
//!
//! These files import only each other and `atomic`, so that the loom tests can compile them
//! against loom's atomics.

mod credits;
mod lookahead;
mod reader;
mod ring;
pub mod wire;
pub mod word;
mod writer;

pub use reader::Reader;
pub use ring::{ABORT_AT, Geometry, Position, Reach, Ring};
pub use writer::{Frame, Writer};
