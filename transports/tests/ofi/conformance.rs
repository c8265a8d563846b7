//! The checks that every transport must pass.

use std::process::Command;

use taglane_transports::Error;
use taglane_transports::conformance::Verdict;

use crate::process::alone;
use crate::rank::{Rank, config, options};
use crate::threads::{Threads, run_on_threads};

fn conforms(provider: &str, more: &[(&str, &str)]) {
    let options = options(provider);
    let options = options.iter().map(|(name, value)| (&**name, &**value));
    let options: Vec<_> = options.chain(more.iter().copied()).collect();
    let report = run_on_threads(taglane_transports::driver("ofi").unwrap(), 3, &options);
    println!("{report}");
    assert!(report.passed());
}

#[test]
fn tcp() {
    conforms("tcp", &[]);
}

#[test]
fn tcp_with_ordered_writes() {
    conforms("tcp", &[("TAGLANE_OFI_SIGNAL", "ordered")]);
}

#[test]
fn tcp_with_delivered_writes() {
    conforms("tcp", &[("TAGLANE_OFI_SIGNAL", "delivered")]);
}

#[test]
fn tcp_with_the_providers_atomics() {
    let mut threads = Threads::new(3);
    threads.config.options.extend(options("tcp"));
    (threads.config.options).insert("TAGLANE_OFI_ATOMICS".into(), "provider".into());
    (threads.checks).retain(|check| check.name.starts_with("atomics"));
    let report = threads.run(|_| taglane_transports::driver("ofi").unwrap().open);
    let passed = (report.verdicts.iter()).filter(|(_, verdict)| *verdict == Verdict::Passed);
    assert_eq!(passed.count(), 3, "{report}");
}

#[test]
fn shm() {
    conforms("shm", &[]);
}

#[test]
fn shm_with_delivered_writes() {
    conforms("shm", &[("TAGLANE_OFI_SIGNAL", "delivered")]);
}

#[test]
fn tcp_with_acknowledged_sends() {
    // The provider may then hold bytes back, so completions must come from the target.
    let wrapper = ["env", "FI_TCP_STAGING_SBUF_SIZE=9000"];
    let test = "conformance::tcp_with_acknowledged_sends";
    alone(test, &wrapper, || conforms("tcp", &[]));
}

#[test]
fn tcp_without_lifelines() {
    conforms("tcp", &[("TAGLANE_OFI_WATCH", "probe")]);
}

/// Builds `strict.c`, which makes the demands of hardware providers, and gives its path.
pub fn strict_library(provider_keys: bool) -> String {
    wrapper(
        "strict",
        &format!("PROVIDER_KEYS={}", u8::from(provider_keys)),
    )
}

/// Builds a wrapper round the libfabric under test, with a macro defined, and gives its path.
pub fn wrapper(name: &str, definition: &str) -> String {
    let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/ofi");
    let real = std::env::var("TAGLANE_OFI_LIB").unwrap_or("libfabric.so.1".into());
    let (directory, test) = (env!("CARGO_TARGET_TMPDIR"), std::thread::current());
    let library = format!("{directory}/libfabric_{name}_{}.so", test.name().unwrap());
    let status = Command::new("cc")
        .args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"])
        .args([format!("-DREAL={real:?}"), format!("-D{definition}")])
        .arg(format!("-Wl,--version-script={sources}/wrap.map"))
        .args([&format!("{sources}/{name}.c"), "-ldl", "-o", &library])
        .status();
    assert!(status.unwrap().success());
    library
}

#[test]
fn provider_keys_and_no_order() {
    alone("conformance::provider_keys_and_no_order", &[], || {
        conforms("tcp", &[("TAGLANE_OFI_LIB", &strict_library(true))]);
    });
}

#[test]
fn keys_of_one_byte() {
    alone("conformance::keys_of_one_byte", &[], || {
        let library = strict_library(false);
        conforms("tcp", &[("TAGLANE_OFI_LIB", &library)]);

        let mut config = config("tcp", 0);
        config.options.insert("TAGLANE_OFI_LIB".into(), library);
        let mut transport = Rank::with(&config).transport;
        let regions: Vec<_> = std::iter::from_fn(|| transport.allocate(8).ok()).collect();
        assert!((250..256).contains(&regions.len()));
        assert!(matches!(transport.allocate(8), Err(Error::Exhausted(_))));
        // SAFETY: nothing uses it.
        unsafe { transport.release(regions[100]) };
        transport.allocate(8).unwrap();
    });
}
