//! Raw bindings to UCX, loaded at run time.
//!
//! [`Ucp`] holds the functions of `libucp` that taglane calls. They come from the headers of UCX
//! 1.13 and work with every later 1.x release. UCX's `ucp.h` documents them, and `regenerate.sh`
//! rebuilds them.

/// Makes `Ucp`, with a method for each function that `bindings` declares.
macro_rules! api {
    ($(pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        pub struct Ucp {
            _library: libloading::Library,
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        impl Ucp {
            pub unsafe fn from_library(
                library: impl Into<libloading::Library>,
            ) -> Result<Self, libloading::Error> {
                let library = library.into();
                Ok(Self {
                    $($name: *library.get(stringify!($name).as_bytes())?,)*
                    _library: library,
                })
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) $(-> $result)? {
                (self.$name)($($argument),*)
            })*
        }
    };
}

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
