//! A software uGNI device, for tests only. It builds as `libugni.so`.
//!
//! It has FMA and BTE puts and gets, and takes every liberty that Aries is thought to take.
//! `docs/ugni.md` lists those, and its settings.

mod device;
mod exports;
mod post;

/// The prefix of its environment variables.
pub const PREFIX: &str = "UGNI_MODEL_";

/// The path of the shared library, for a test that has this crate as a dependency.
pub fn library() -> std::path::PathBuf {
    model_core::harness::library(ugni_sys::LIBRARY)
}
