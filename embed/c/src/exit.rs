//! Closing the workers that the exiting thread has left open, so that their sends are not lost.
//!
//! That is done in a destructor of the library. It runs after the program's `atexit` handlers,
//! which may still use a worker, and before those of the vendor libraries that were loaded later.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::sync::Once;

use crate::objects::call;
use crate::progress::close_at_exit as close_threads;

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = close_workers;

/// The frames of `exit` take less than this, which is assumed only if they cannot be unwound.
const EXIT_FRAMES: usize = 512;

thread_local! {
    /// The status that this thread gave `exit`, and the top of that function's frame. Above it the
    /// stack is in use; below, it has been given up if `main` has returned.
    static EXIT: Cell<Option<(c_int, usize)>> = const { Cell::new(None) };
}

#[cfg(target_env = "gnu")]
unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Call it once a worker has been opened, and so has loaded its vendor libraries.
pub(crate) fn prepare() {
    static PREPARED: Once = Once::new();
    PREPARED.call_once(|| {
        // A static link keeps the destructor only if something refers to it.
        std::hint::black_box(&DESTRUCTOR);
        // SAFETY: the handlers take no pointers, and the library is never unloaded.
        unsafe {
            if is_vendor_finalized_first() {
                libc::atexit(close_workers);
            }
            #[cfg(target_env = "gnu")]
            on_exit(note_exit, std::ptr::null_mut());
        }
    });
}

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        argument: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
    fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
}

/// The stack pointer with which this thread called `exit`.
fn stack_at_exit() -> Option<usize> {
    /// The address of `exit`, whether the last frame was its own, and the answer.
    struct Search(usize, bool, Option<usize>);

    unsafe extern "C" fn visit(frame: *mut c_void, search: *mut c_void) -> c_int {
        // SAFETY: the unwinder gives a live frame, and the argument below.
        unsafe {
            let Search(exit, is_caller, found) = &mut *search.cast();
            *found = is_caller.then(|| _Unwind_GetCFA(frame));
            *is_caller = _Unwind_GetRegionStart(frame) == *exit;
            // Anything but zero ends the walk.
            found.is_some().into()
        }
    }
    // SAFETY: the name is a C string, and the search outlives the walk.
    unsafe {
        let mut search = Search(
            libc::dlsym(libc::RTLD_NEXT, c"exit".as_ptr()).addr(),
            false,
            None,
        );
        _Unwind_Backtrace(visit, (&raw mut search).cast());
        search.2
    }
}

extern "C" fn note_exit(status: c_int, _: *mut c_void) {
    let guess = (&raw const status).addr() + EXIT_FRAMES;
    EXIT.set(Some((status, stack_at_exit().unwrap_or(guess))));
}

/// Whether a vendor's library was loaded before this one, and so has its destructor run first.
fn is_vendor_finalized_first() -> bool {
    unsafe extern "C" fn classify(
        info: *mut libc::dl_phdr_info,
        _: usize,
        _: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes one object, with its name and its program headers.
        let (base, name, headers) = unsafe {
            let info = &*info;
            let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            (info.dlpi_addr, CStr::from_ptr(info.dlpi_name), headers)
        };
        let own = ((&raw const DESTRUCTOR).addr() as u64).wrapping_sub(base);
        let name = name.to_string_lossy();
        let vendors = ["libucp", "libfabric", "libtofucom", "libugni"];
        match (headers.iter()).any(|header| own.wrapping_sub(header.p_vaddr) < header.p_memsz) {
            true => -1,
            false => vendors.iter().any(|vendor| name.contains(vendor)).into(),
        }
    }
    // SAFETY: the callback only reads what it is given. The walk ends with its first answer.
    unsafe { libc::dl_iterate_phdr(Some(classify), std::ptr::null_mut()) == 1 }
}

/// The part of this thread's stack below `frame`, whose variables may have ended.
fn ended_stack(frame: usize) -> Option<Range<usize>> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    maps.lines().find_map(|line| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let [start, end] = [start, end].map(|text| usize::from_str_radix(text, 16).ok());
        (start?..end?).contains(&frame).then_some(start?..frame)
    })
}

extern "C" fn close_workers() {
    // An exit from inside a call, as by a signal handler, finds the objects borrowed and does
    // nothing. Another thread's workers are never touched, since it may be using them.
    call(|objects| {
        let here = 0;
        let (status, frame) = (EXIT.get()).unwrap_or((0, (&raw const here).addr() + 4096));
        let ended = || ended_stack(frame).unwrap_or(frame.saturating_sub(8 << 20)..frame);
        for rank in objects.workers.values() {
            rank.worker.close_at_exit(status != 0, ended());
        }
        close_threads(|| (status != 0, ended()));
        Ok(())
    });
}
