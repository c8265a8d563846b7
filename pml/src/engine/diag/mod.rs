//! Diagnosis. `counters` and `trace` are leaves that any part may call. `report` reads every part,
//! and `stall` decides when to print it.

pub mod counters;
pub mod report;
pub mod stall;
pub mod trace;
