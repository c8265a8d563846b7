//! Making the name that a loaded library exports stand for another function.
//!
//! The library's own symbol table is changed, so the order in which the loader searches does not
//! matter: that could pass over a second definition.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, mem, ptr, slice};

use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Sym};

use crate::exit;

/// Asks `dladdr1` for the entry in the symbol table.
const RTLD_DL_SYMENT: c_int = 1;

/// Has the loader give `new` from now on where it would give `old`, which a library exports as `name`.
/// Callers that are bound already keep `old`. The library that calls this is never unloaded.
///
/// # Safety
///
/// The two functions must have one type, and the library of `old` must stay loaded during the call.
pub unsafe fn redirect(name: &CStr, old: *const (), new: *const ()) -> io::Result<()> {
    let missing = || io::Error::other(format!("no library exports {name:?} at that address"));
    // SAFETY: `Dl_info` holds only pointers, for which zero is valid. With a symbol, `dladdr1` gives
    // its name and where the header of its file is mapped. The list of segments follows that header.
    let (symbol, segments) = unsafe {
        let (mut found, mut symbol) = (mem::zeroed::<libc::Dl_info>(), ptr::null_mut());
        libc::dladdr1(old.cast(), &mut found, &mut symbol, RTLD_DL_SYMENT);
        if symbol.is_null()
            || !ptr::addr_eq(found.dli_saddr, old)
            || CStr::from_ptr(found.dli_sname) != name
        {
            return Err(missing());
        }
        let header = found.dli_fbase.cast::<Elf64_Ehdr>().read();
        let segments = found.dli_fbase.byte_add(header.e_phoff as usize).cast();
        let segments = slice::from_raw_parts(segments, header.e_phnum.into());
        (symbol.cast::<Elf64_Sym>(), segments)
    };
    // SAFETY: the entry is in the library's table.
    let (value, base) = unsafe {
        let value = &raw mut (*symbol).st_value;
        (value, (old.addr() as u64).wrapping_sub(value.read()))
    };
    let access = access_at(segments, value.addr() as u64 - base).ok_or_else(missing)?;
    let page = value.map_addr(|at| at & !(rustix::param::page_size() - 1));
    exit::stay_loaded();
    // SAFETY: the page is a private mapping and loses no right. Another thread's lookup reads the old
    // value or the new one, and may call either function.
    unsafe {
        if libc::mprotect(page.cast(), 1, access | libc::PROT_WRITE) != 0 {
            return Err(io::Error::last_os_error());
        }
        AtomicU64::from_ptr(value).store((new.addr() as u64).wrapping_sub(base), Ordering::Release);
        libc::mprotect(page.cast(), 1, access);
    }
    Ok(())
}

/// How the loader has mapped an address of a library.
fn access_at(segments: &[Elf64_Phdr], address: u64) -> Option<c_int> {
    let holds = |it: &&Elf64_Phdr| (it.p_vaddr..it.p_vaddr + it.p_memsz).contains(&address);
    let mut loaded = segments.iter().filter(|it| it.p_type == libc::PT_LOAD);
    let flags = loaded.find(holds)?.p_flags;
    let right = |flag, right| if flags & flag == 0 { 0 } else { right };
    Some(libc::PROT_READ | right(libc::PF_W, libc::PROT_WRITE) | right(libc::PF_X, libc::PROT_EXEC))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loader_gives_the_new_function() {
        extern "C" fn function(_: *const libc::c_char) -> libc::c_long {
            0
        }
        let new = function as *const ();
        // SAFETY: that is the type of `a64l`, which nothing here uses, and the C library stays.
        unsafe {
            let library = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY);
            let find = |scope| libc::dlsym(scope, c"a64l".as_ptr()).cast_const().cast();
            let old = find(library);
            assert!(redirect(c"l64a", old, new).is_err());
            assert!(redirect(c"a64l", ptr::null(), new).is_err());
            assert_eq!(find(library), old);
            redirect(c"a64l", old, new).unwrap();
            assert_eq!([find(library), find(libc::RTLD_DEFAULT)], [new, new]);
        }
    }
}
