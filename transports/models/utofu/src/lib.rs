//! A software uTofu device, for tests only. It builds as `libtofucom.so`.
//!
//! It has the one-sided puts and gets of `utofu.h`, and takes every liberty that the hardware is
//! thought to take. `docs/utofu.md` lists those, and its settings.

mod device;
mod exports;
mod memory;

/// The prefix of its environment variables.
pub const PREFIX: &str = "UTOFU_MODEL_";

/// The path of the shared library, for a test that has this crate as a dependency.
pub fn library() -> std::path::PathBuf {
    model_core::harness::library(utofu_sys::LIBRARY)
}
