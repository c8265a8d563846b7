//! The checked-in header is what cbindgen makes of the source. `make c-header` rewrites it.

use std::path::Path;
use std::{env, fs};

/// The modules with public items, in the header's order.
const MODULES: &[&str] = &[
    "error",
    "arguments",
    "handles",
    "options",
    "bootstrap",
    "worker",
    "settings",
    "communicator",
    "messages",
    "allocation",
    "probe",
    "status",
    "request",
    "wait",
    "reduction",
    "collective",
    "lane",
    "cartesian",
    "halo",
    "window",
    "access",
    "epoch",
    "active",
    "threads",
    "outbox",
];

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    config.after_includes = Some(format!(
        "\n#define TAGLANE_VERSION \"{}\"\n#define TAGLANE_VERSION_MAJOR {}\n\
         #define TAGLANE_VERSION_MINOR {}\n#define TAGLANE_VERSION_PATCH {}",
        env!("CARGO_PKG_VERSION"),
        env!("CARGO_PKG_VERSION_MAJOR"),
        env!("CARGO_PKG_VERSION_MINOR"),
        env!("CARGO_PKG_VERSION_PATCH"),
    ));
    let mut builder = cbindgen::Builder::new().with_config(config);
    for module in MODULES {
        builder = builder.with_src(root.join(format!("src/{module}.rs")));
    }
    let mut header = Vec::new();
    builder.generate().unwrap().write(&mut header);

    let path = root.join("include/taglane.h");
    if env::var_os("TAGLANE_TEST_BLESS").is_some() {
        fs::write(&path, &header).unwrap();
    }
    assert!(
        fs::read(&path).unwrap() == header,
        "taglane.h is out of date: run `make c-header`"
    );
}
