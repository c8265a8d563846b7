//! Windows: memory that every member of a communicator can put to and get from.

mod memory;
mod transfer;

pub use memory::Window;
pub use transfer::{ElementsOf, Target};
