//! What loading and using libfabric does to the process and the machine.

use std::ffi::CStr;
use std::fs;

use taglane_transports::Error;

use crate::process::{Other, alone};
use crate::rank::{Rank, config, deliver, open};

fn refusal(option: &str, value: &str) -> String {
    let mut config = config("tcp", 0);
    config.options.insert(option.into(), value.into());
    match open(&config).map(|transport| transport.describe()) {
        Err(Error::Unavailable(text)) => text,
        other => panic!("{option}={value} gave {other:?}"),
    }
}

#[test]
fn a_missing_or_wrong_library_is_named_with_its_setting() {
    for path in ["/nonexistent/libfabric.so.1", "libm.so.6"] {
        let text = refusal("TAGLANE_OFI_LIB", path);
        assert!(
            text.contains(path) && text.contains("TAGLANE_OFI_LIB"),
            "{text}"
        );
    }
}

#[test]
fn an_old_library_is_refused_with_its_version() {
    let directory = env!("CARGO_TARGET_TMPDIR");
    let [source, library] = ["c", "so"].map(|kind| format!("{directory}/old_fabric.{kind}"));
    fs::write(&source, "unsigned fi_version(void) { return 1 << 16 | 4; }").unwrap();
    let mut compiler = std::process::Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o", &library, &source]);
    assert!(compiler.status().unwrap().success());
    let text = refusal("TAGLANE_OFI_LIB", &library);
    assert!(text.contains("version 1.4, and 1.9 is needed"), "{text}");
}

#[test]
fn an_unknown_provider_or_domain_is_named() {
    for option in ["TAGLANE_OFI_PROVIDER", "TAGLANE_OFI_DOMAIN"] {
        let text = refusal(option, "nonesuch");
        assert!(text.contains(&format!("{option}=nonesuch")), "{text}");
    }
}

#[test]
fn fi_provider_chooses_too() {
    let wrapper = ["env", "FI_PROVIDER=shm"];
    alone("host::fi_provider_chooses_too", &wrapper, || {
        let mut config = config("shm", 0);
        config.options.remove("TAGLANE_OFI_PROVIDER");
        assert!(open(&config).unwrap().describe().contains("provider shm"));
    });
}

#[test]
fn with_no_provider_named_a_network_is_chosen() {
    let test = "host::with_no_provider_named_a_network_is_chosen";
    alone(test, &["env", "-u", "FI_PROVIDER"], || {
        let mut config = config("tcp", 0);
        config.options.remove("TAGLANE_OFI_PROVIDER");
        let text = open(&config).unwrap().describe();
        assert!(text.contains("provider tcp"), "{text}");
    });
}

fn handlers() -> Vec<libc::sighandler_t> {
    let handler = |signal| {
        // SAFETY: zero is a valid action, and with no new one `sigaction` only reads.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        }
    };
    (1..32).map(handler).collect()
}

/// The first instructions of the functions that libfabric's memory hooks overwrite.
fn allocator_code() -> Vec<[u8; 16]> {
    let code = |name: &CStr| {
        // SAFETY: the C library has each of these functions, and its code is readable.
        unsafe { *libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).cast() }
    };
    [c"mmap", c"munmap", c"mremap", c"madvise", c"brk", c"free"]
        .map(code)
        .into()
}

#[test]
fn the_process_is_left_as_it_was() {
    // HFI_BACKTRACE makes the PSM2 library install handlers too.
    let wrapper = ["env", "HFI_BACKTRACE=1"];
    alone("host::the_process_is_left_as_it_was", &wrapper, || {
        extern "C" fn ours(_: libc::c_int) {}
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGTERM, ours as *const () as libc::sighandler_t) };
        let environment = || std::env::vars_os().collect::<Vec<_>>();
        let before = (handlers(), allocator_code(), environment());
        for provider in ["tcp", "shm"] {
            let mut ranks = Rank::pair(provider);
            deliver(&mut ranks, 1 << 20, 1);
            assert_eq!((handlers(), allocator_code(), environment()), before);
        }
        assert_eq!((handlers(), allocator_code(), environment()), before);
    });
}

fn files_of(other: &Other) -> usize {
    let (process, files) = (other.process, fs::read_dir("/dev/shm").unwrap());
    let names = files.map(|file| file.unwrap().file_name().to_string_lossy().into_owned());
    let marks = [format!("taglane-ofi-{process}-"), format!("{process}:")];
    names
        .filter(|name| marks.iter().any(|mark| name.starts_with(mark)))
        .count()
}

#[test]
fn shared_memory_is_removed_however_a_rank_ends() {
    for end in ["close", "exit", "kill"] {
        let mut here = Rank::new("shm", 0);
        let mut other = Other::start("shm", 1, &mut here);
        other.shake_hands(1, &mut here);
        assert_eq!(files_of(&other), 1);
        match end {
            "close" => other.finish(),
            "exit" => {
                other.order("exit");
                other.finish();
            }
            _ => {
                other.kill();
                // With no survivor that notices, the next rank to open clears up.
                drop(Rank::new("shm", 0));
            }
        }
        assert_eq!(files_of(&other), 0, "after {end}");
    }
}
