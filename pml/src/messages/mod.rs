//! Tagged sends and receives, and their requests.

mod blocking;
pub mod handle;
pub mod owned;
pub mod persistent;
pub mod probe;
pub mod request;
pub mod scope;
pub mod select;
pub mod wait;
pub mod whole;

pub(crate) use blocking::Borrowed;
