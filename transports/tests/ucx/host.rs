//! Loading the library, and what that leaves in the process.

use std::process::Command;
use std::{env, fs, mem, ptr};

use taglane_transports::{Error, Protection};

use crate::harness::*;

fn refusal(option: &str, value: &str) -> String {
    let mut config = config(0, 2);
    config.options.insert(option.into(), value.into());
    match open(&config).map(drop) {
        Err(Error::Unavailable(text)) => text,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_missing_or_foreign_library_is_named() {
    for path in ["/nonexistent/libucp.so", "libm.so.6"] {
        let text = refusal("TAGLANE_UCX_LIB", path);
        assert!(
            text.contains(path) && text.contains("TAGLANE_UCX_LIB"),
            "{text}"
        );
    }
}

#[test]
fn an_old_library_is_named_with_its_version() {
    let path = format!(
        "{}/libucp-old-{}",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id()
    );
    let source = format!("{path}.c");
    fs::write(
        &source,
        "void ucp_get_version(int *a, int *b, int *c) { *a = 1, *b = 9, *c = 0; }",
    )
    .unwrap();
    let built = Command::new("cc")
        .args(["-shared", "-fPIC", "-o", &path, &source])
        .status();
    assert!(built.unwrap().success());
    let text = refusal("TAGLANE_UCX_LIB", &path);
    fs::remove_file(&path).and(fs::remove_file(source)).unwrap();
    for words in [&path, "UCX 1.9.0", "1.13", "TAGLANE_UCX_LIB"] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn an_unknown_way_of_writing_is_refused() {
    assert!(refusal("TAGLANE_UCX_WRITES", "pigeon").contains("auto, message, put"));
}

fn handler(signal: i32) -> usize {
    // SAFETY: zero is a valid action, and the call only fills it.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    }
}

fn signal_stack() -> usize {
    // SAFETY: zero is a valid description, and the call only fills it.
    unsafe {
        let mut stack: libc::stack_t = mem::zeroed();
        libc::sigaltstack(ptr::null(), &mut stack);
        stack.ss_sp.addr()
    }
}

/// The address and first bytes of each function that UCX hooks, by relocation or by patching.
fn memory_functions() -> Vec<(usize, [u8; 16])> {
    let functions = [
        libc::mmap as *const u8,
        libc::munmap as *const u8,
        libc::mremap as *const u8,
        libc::madvise as *const u8,
        libc::sbrk as *const u8,
        libc::malloc as *const u8,
        libc::free as *const u8,
    ];
    // SAFETY: code is readable, and none of these ends its mapping.
    let start = |code: *const u8| unsafe { code.cast::<[u8; 16]>().read_volatile() };
    functions.map(|code| (code.addr(), start(code))).into()
}

/// Asks for hooks as a registration cache does, and says whether UCX installed them.
fn ucx_accepts_a_cache() -> bool {
    type SetHandler = unsafe extern "C" fn(i32, i32, extern "C" fn(), usize) -> i8;
    const VM_UNMAPPED: i32 = 1 << 17;
    extern "C" fn ignore() {}
    // SAFETY: the library is loaded already, and this is the function in `ucm/api/ucm.h`.
    unsafe {
        let library = libloading::Library::new("libucm.so.0").unwrap();
        library.get::<SetHandler>(b"ucm_set_event_handler").unwrap()(VM_UNMAPPED, 0, ignore, 0) == 0
    }
}

fn exercise() {
    let [mut a, mut b] = Rank::pair();
    let mut buffer = vec![0; 1 << 20];
    // SAFETY: the buffer outlives its registration.
    unsafe {
        let region = a
            .transport
            .register(buffer.as_mut_ptr(), buffer.len(), Protection::ReadWrite);
        a.transport.release(region.unwrap());
    }
    assert!(a.put_signal(1 << 20, 1, 0).unwrap());
    wait_until("the signal", || {
        a.progress();
        b.progress();
        b.word() == 1
    });
}

#[test]
fn the_host_keeps_its_handlers_allocator_and_environment() {
    isolated(&[&[], TCP, SM_PUT], || {
        let observe = || {
            let handlers: Vec<_> = (1..32).map(handler).collect();
            (
                handlers,
                signal_stack(),
                memory_functions(),
                Vec::from_iter(env::vars_os()),
            )
        };
        let before = observe();
        exercise();
        // On a host with a NIC, UCX itself would have asked.
        assert!(!ucx_accepts_a_cache());
        assert_eq!(observe(), before);
    });
}

#[test]
fn handlers_and_hooks_stay_when_the_user_asks() {
    isolated(
        &[&[TCP[0], ("UCX_HANDLE_ERRORS", "bt"), ("UCX_MEM_EVENTS", "y")]],
        || {
            let before = (
                handler(libc::SIGSEGV),
                handler(libc::SIGHUP),
                memory_functions(),
            );
            exercise();
            assert!(ucx_accepts_a_cache());
            assert_ne!(handler(libc::SIGSEGV), before.0);
            assert_eq!(handler(libc::SIGHUP), before.1);
            assert_ne!(memory_functions(), before.2);
        },
    );
}
