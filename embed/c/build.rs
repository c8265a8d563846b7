//! Gives the shared library the name under which it is installed.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libtaglane.so.0");
    // A host may unload it after the Rust runtime has registered thread destructors.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
