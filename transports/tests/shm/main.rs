//! Shared memory between real processes: conformance, deaths, forks, limits and refusals.
#![allow(unsafe_code)]

mod conformance;
mod deaths;
mod handover;
mod limits;
mod refusals;
mod sleeping;
mod support;
#[path = "../support/threads.rs"]
mod threads;
mod writers;
