//! Bounds on the work.
use std::cell::Cell;
thread_local!(pub static STEPS: Cell<u64> = const { Cell::new(0) });
