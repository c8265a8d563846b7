//! The network behind the software uTofu and uGNI devices. It is test equipment.
//!
//! Each process is a node with one sleeping thread, which plays the NIC: it moves commands over
//! abstract Unix sockets and writes them into its own process's memory. So neither end has to make
//! calls for a command to land, no process touches another's memory, a death shows as a closed
//! socket, and no file is left behind.
//!
//! A [`Model`] adds a vendor's interface and rules. It owns ports, registers memory with them,
//! posts [`Command`]s, and hears of their fate through [`Port`].

mod arrival;
mod command;
mod fabric;
pub mod harness;
mod memory;
mod node;
mod settings;
mod target;
mod wire;

pub use command::{Address, Change, Command, Fault, Local, Place, Port, Update};
pub use fabric::Fabric;
pub use memory::{Region, can_pin};
pub use node::{Counter, Model, Queue};
pub use settings::{Failure, Settings};
