//! Futures, threads and diagnosis.

mod awaited;
mod bounds;
mod buffers;
mod cancelling;
mod descriptor;
mod dropped;
mod fairness;
mod futures;
mod report;
mod streams;
mod supervision;
mod support;
mod threads;
mod trace;
#[expect(dead_code, reason = "its `main` is not run here")]
#[path = "../../../pml/examples/work_queue.rs"]
mod work_queue;
