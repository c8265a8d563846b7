//! The memory that can be sent, received into, or lent to the library.

pub mod allocation;
pub mod data;
pub mod foreign;
pub mod layout;
pub mod owner;
pub mod storage;
