//! The protocol suite and the scenarios, in one binary because linking is slow.

mod abandoning;
mod cancelling;
mod communicators;
mod matching;
mod persistent;
mod sending;
mod simulation;
mod starting;
mod support;
mod waiting;
