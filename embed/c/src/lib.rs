//! The C library of taglane: a front on the safe API of the `taglane` crate.
//!
//! The comments on public items become `include/taglane.h`, so they are written for C. The contract
//! of every `unsafe` function is C's: a pointer that is not null points to what the header says.
#![allow(unsafe_code, non_camel_case_types)]

mod access;
mod active;
mod allocation;
mod arguments;
mod bootstrap;
mod cartesian;
mod collective;
mod communicator;
mod epoch;
mod error;
mod exit;
mod halo;
mod handles;
mod lane;
mod messages;
mod objects;
mod options;
mod outbox;
mod probe;
mod progress;
mod reduction;
mod request;
mod settings;
mod shared;
mod status;
mod table;
mod threads;
mod wait;
mod window;
mod worker;
