//! The protocol suite and the scenarios, in one binary because linking is slow.

mod abandoning;
mod cancelling;
mod closing;
mod communicators;
mod corruption;
mod counting;
mod environment;
mod fabrics;
mod failures;
mod first_contact;
mod hidden_ranks;
mod matching;
mod memory;
mod memory_in_use;
mod mistakes;
mod panics;
mod persistent;
mod put_rendezvous;
mod sending;
mod shortages;
mod simulation;
mod starting;
mod support;
mod system;
mod waiting;
