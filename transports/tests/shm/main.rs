//! Shared memory between real processes: conformance, deaths, forks, limits and refusals.
#![allow(unsafe_code)]

mod conformance;
mod deaths;
mod limits;
mod refusals;
mod support;
