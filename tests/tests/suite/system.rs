//! The allocator, limits and filters with which tests watch and hinder their own process.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

/// What one thread, and so one rank, has done with the heap.
#[derive(Clone, Copy, Debug)]
pub struct Heap {
    pub allocations: u64,
    pub bytes: isize,
    pub peak: isize,
}

thread_local! {
    static HEAP: Cell<Heap> = const { Cell::new(Heap { allocations: 0, bytes: 0, peak: 0 }) };
    static LARGEST: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Records an allocation that makes a block `grown` bytes longer, unless it is to be refused.
fn admit(size: usize, grown: isize) -> bool {
    let (heap, admitted) = (HEAP.get(), size <= LARGEST.get());
    if admitted {
        HEAP.set(Heap {
            allocations: heap.allocations + 1,
            bytes: heap.bytes + grown,
            peak: heap.peak.max(heap.bytes + grown),
        });
    }
    admitted
}

// SAFETY: every call goes to the system's allocator unchanged, or fails with null.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match admit(layout.size(), layout.size() as isize) {
            // SAFETY: the contract is the caller's own.
            true => unsafe { System.alloc(layout) },
            false => std::ptr::null_mut(),
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        match admit(layout.size(), layout.size() as isize) {
            // SAFETY: the contract is the caller's own.
            true => unsafe { System.alloc_zeroed(layout) },
            false => std::ptr::null_mut(),
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        match admit(size, size as isize - layout.size() as isize) {
            // SAFETY: the contract is the caller's own.
            true => unsafe { System.realloc(block, layout, size) },
            false => std::ptr::null_mut(),
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let bytes = HEAP.get().bytes - layout.size() as isize;
        HEAP.set(Heap {
            bytes,
            ..HEAP.get()
        });
        // SAFETY: the contract is the caller's own.
        unsafe { System.dealloc(block, layout) }
    }
}

/// What `body` does with the heap on this thread.
pub fn heap_use(body: impl FnOnce()) -> Heap {
    HEAP.set(Heap {
        allocations: 0,
        bytes: 0,
        peak: 0,
    });
    body();
    HEAP.get()
}

/// Runs `body` with no memory for this thread in blocks longer than `largest`.
pub fn with_blocks_up_to<T>(largest: usize, body: impl FnOnce() -> T) -> T {
    LARGEST.set(largest);
    let value = body();
    LARGEST.set(usize::MAX);
    value
}

/// The processor time that this thread has had, which other work on the machine does not add to.
pub fn cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the pointer is to a local of the right type.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Binds this thread to the first processor that it may use.
pub fn stay_on_first_processor() {
    let mut mask = [0u64; 64];
    // SAFETY: the pointer is to a local of that size.
    let read = unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) };
    let first = mask.iter().position(|&word| word != 0).unwrap();
    mask[first] &= mask[first].wrapping_neg();
    mask[first + 1..].fill(0);
    // SAFETY: as above.
    let written = unsafe { libc::sched_setaffinity(0, size_of_val(&mask), mask.as_ptr().cast()) };
    assert_eq!((read, written), (0, 0));
}

/// Lowers this process's limit on open files, and opens as many as it allows.
pub fn hoard_descriptors() -> Vec<std::fs::File> {
    let limit = libc::rlimit {
        rlim_cur: 128,
        rlim_max: 128,
    };
    // SAFETY: `limit` is valid for the read.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect()
}

/// Makes cross-memory attach fail on this thread from now on, as a container's filter does.
pub fn refuse_cross_memory_attach() {
    let step = |code: u32, k, jt| libc::sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    };
    let jump_if = libc::BPF_JMP | libc::BPF_JEQ;
    let mut program = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(jump_if, libc::SYS_process_vm_readv as u32, 2),
        step(jump_if, libc::SYS_process_vm_writev as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        step(
            libc::BPF_RET,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
            0,
        ),
    ];
    let header = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_mut_ptr(),
    };
    let mode = u64::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `header` describes a live program, which the kernel copies.
    unsafe {
        assert_eq!(
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1u64, 0u64, 0u64, 0u64),
            0
        );
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &header), 0);
    }
}

/// Puts new, zeroed pages in the place of whole pages that came from [`map_pages`].
pub fn replace_pages(pages: &mut [u8]) {
    assert_eq!(
        map(pages.as_mut_ptr(), pages.len(), libc::MAP_FIXED),
        pages.as_mut_ptr()
    );
}

/// Zeroed pages that are never freed.
pub fn map_pages(len: usize) -> &'static mut [u8] {
    // SAFETY: the mapping is new, and has that length.
    unsafe { std::slice::from_raw_parts_mut(map(std::ptr::null_mut(), len, 0), len) }
}

fn map(at: *mut u8, len: usize, flags: i32) -> *mut u8 {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: only pages that the caller has borrowed exclusively are replaced.
    let base = unsafe {
        libc::mmap(
            at.cast(),
            len,
            libc::PROT_READ | libc::PROT_WRITE,
            flags,
            -1,
            0,
        )
    };
    assert_ne!(base, libc::MAP_FAILED);
    base.cast()
}

/// The address of the handler of every signal that a host program might catch.
pub fn signal_handlers() -> Vec<usize> {
    let handler = |signal| {
        // SAFETY: zeros are a valid action, and the call only writes to it.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        }
    };
    (1..32).map(handler).collect()
}

/// Forks a child that runs `body` and exits. Gives its id.
pub fn fork(body: impl FnOnce()) -> i32 {
    // SAFETY: the process's other threads only wait, so the child finds no lock held.
    match unsafe { libc::fork() } {
        0 => {
            body();
            // SAFETY: it takes no pointers.
            unsafe { libc::_exit(0) }
        }
        child => child,
    }
}

/// Waits for a child, and says whether it succeeded.
pub fn reap(child: i32) -> bool {
    let mut status = -1;
    // SAFETY: the pointer is to a local.
    unsafe { libc::waitpid(child, &mut status, 0) == child && status == 0 }
}

/// Kills a process that this test started.
pub fn kill(process: i32) {
    assert!(process > 1);
    // SAFETY: it takes no pointers.
    unsafe { libc::kill(process, libc::SIGKILL) };
}

/// Whether this process has no child, running or ended.
pub fn has_no_children() -> bool {
    // SAFETY: the call accepts a null status.
    unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG) == -1 }
}

/// Runs `body`, which must not touch them, while pages from [`map_pages`] cannot be read.
pub fn with_pages_hidden(pages: &[u8], body: impl FnOnce()) {
    let protect = |access| {
        // SAFETY: the pages are a mapping of their own, and keep their contents.
        let code = unsafe { libc::mprotect(pages.as_ptr().cast_mut().cast(), pages.len(), access) };
        assert_eq!(code, 0);
    };
    protect(libc::PROT_NONE);
    body();
    protect(libc::PROT_READ | libc::PROT_WRITE);
}
