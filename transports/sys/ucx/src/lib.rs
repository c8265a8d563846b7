//! Raw bindings to UCX, loaded at run time.
//!
//! [`Ucp`] holds the functions of `libucp` that taglane calls. They come from the headers of UCX
//! 1.13 and work with every later 1.x release. UCX's `ucp.h` documents them, and `regenerate.sh`
//! rebuilds them.

#[allow(
    missing_docs,
    non_camel_case_types,
    unsafe_code,
    unsafe_op_in_unsafe_fn,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
mod bindings;

pub use bindings::*;
