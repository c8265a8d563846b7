//! The product's own source files, compiled against loom's atomics. `make test-loom` runs them.
//!
//! A writer's compiler fence is modelled as a full fence, since a sleeper looks again once the
//! writer's store must have landed. The pipe is a flag under a mutex, and the engine around a lane
//! is a stand-in with nothing to do.
#![cfg(all(loom, test))]
#![allow(dead_code, unsafe_code)]

// Only two items of that crate are named here, and building it would take longer than the models.
extern crate self as taglane_transports;

mod biased;
mod board;
#[path = "../../../pml/src/engine/peers/channel/mod.rs"]
#[allow(unused_imports)]
mod channel;
mod endings;
mod engine;
mod lane;
mod lock;
mod memory;
mod permits;
mod stand_ins;
mod window;

use biased::threading;
use memory::atomic;
use stand_ins::{Communicator, Error, MAX_KEY, Rail, Result, Storage, remote};

/// Tries every order of `body`'s threads with up to three preemptions, and every value that a
/// load may see.
fn check(body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.max_branches = 10_000;
    builder.check(move || {
        memory::reset();
        body();
    });
}

/// Gives other threads a turn until `look` finds something.
fn spin<T>(mut look: impl FnMut() -> Option<T>) -> T {
    loop {
        match look() {
            Some(found) => return found,
            None => loom::thread::yield_now(),
        }
    }
}
