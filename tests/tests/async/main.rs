//! Futures, threads and diagnosis.

mod descriptor;
mod dropped;
mod futures;
mod report;
mod support;
mod threads;
mod trace;
