//! Giving a function a global name while the process runs.
//!
//! The loader takes names only from shared objects, so this writes the least object that has one.
//! It holds no code. Its symbol is made to point at the function once the object has an address.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::io::{self, Write};
use std::mem::{self, offset_of};
use std::os::fd::AsRawFd;
use std::{fs, slice};

use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Sym};

use crate::{exit, file};

// The tags of the dynamic section.
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_STRSZ: usize = 10;
const DT_SYMENT: usize = 11;

const GLOBAL_FUNCTION: u8 = 0x12;
const NAMES_SIZE: usize = 64;

/// The whole file, which is loaded as one segment. It has no padding.
#[repr(C)]
struct Object {
    header: Elf64_Ehdr,
    segments: [Elf64_Phdr; 3],
    dynamic: [[usize; 2]; 6],
    /// The first is the null symbol.
    symbols: [Elf64_Sym; 2],
    /// The numbers of buckets and of symbols, the one bucket, the chains, and a spare word.
    hash: [u32; 6],
    names: [u8; NAMES_SIZE],
}

/// Where the symbol's value is in the object.
const VALUE: usize =
    offset_of!(Object, symbols) + size_of::<Elf64_Sym>() + offset_of!(Elf64_Sym, st_value);

impl Object {
    /// An object for the machine of `own`, whose symbol points at its own value.
    fn new(own: Elf64_Ehdr, name: &[u8]) -> Self {
        let segment = |p_type, start: usize, len: usize, p_align| Elf64_Phdr {
            p_type,
            p_flags: libc::PF_R | libc::PF_W,
            p_offset: start as u64,
            p_vaddr: start as u64,
            p_paddr: start as u64,
            p_filesz: len as u64,
            p_memsz: len as u64,
            p_align,
        };
        let symbol = |st_name, st_info, st_shndx, st_value| Elf64_Sym {
            st_name,
            st_info,
            st_other: 0,
            st_shndx,
            st_value,
            st_size: 0,
        };
        let dynamic = [
            [DT_HASH, offset_of!(Self, hash)],
            [DT_STRTAB, offset_of!(Self, names)],
            [DT_SYMTAB, offset_of!(Self, symbols)],
            [DT_STRSZ, NAMES_SIZE],
            [DT_SYMENT, size_of::<Elf64_Sym>()],
            [0, 0],
        ];
        let (dynamic_start, dynamic_len) = (offset_of!(Self, dynamic), size_of_val(&dynamic));
        let page = rustix::param::page_size() as u64;
        let segments = [
            segment(libc::PT_LOAD, 0, size_of::<Self>(), page),
            segment(libc::PT_DYNAMIC, dynamic_start, dynamic_len, 8),
            // Without this the loader would make every stack executable.
            segment(libc::PT_GNU_STACK, 0, 0, 16),
        ];
        let mut names = [0; NAMES_SIZE];
        names[1..=name.len()].copy_from_slice(name);
        Self {
            header: Elf64_Ehdr {
                e_type: libc::ET_DYN,
                e_entry: 0,
                e_phoff: offset_of!(Self, segments) as u64,
                e_phnum: segments.len() as u16,
                e_shoff: 0,
                e_shnum: 0,
                e_shstrndx: 0,
                ..own
            },
            segments,
            dynamic,
            symbols: [
                symbol(0, 0, 0, 0),
                symbol(1, GLOBAL_FUNCTION, 1, VALUE as u64),
            ],
            hash: [1, 2, 1, 0, 0, 0],
            names,
        }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: it holds only integers, with no padding.
        unsafe { slice::from_raw_parts((&raw const *self).cast(), size_of::<Self>()) }
    }
}

/// Makes `name` stand for `function` in the libraries that are loaded from now on, unless the name is
/// global already. This lasts as long as the process, and so does the library that calls it.
pub fn define(name: &CStr, function: *const ()) -> io::Result<()> {
    let refused = || io::Error::other(format!("the loader refused an object that names {name:?}"));
    if name.count_bytes() + 2 > NAMES_SIZE {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: `Dl_info` holds only pointers, for which zero is valid. The base that `dladdr` gives is
    // where the header of this code's own file is mapped.
    let own = unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        libc::dladdr(define as *const _, &mut found);
        *(found.dli_fbase.cast::<Elf64_Ehdr>().as_ref()).ok_or_else(refused)?
    };
    let mut file = file::in_memory()?;
    file::check_length(size_of::<Object>() as u64)?;
    file.write_all(Object::new(own, name.to_bytes()).bytes())?;
    // A debugger opens this path too, and `self` would be the debugger.
    let process = fs::read_link("/proc/self")?;
    let path = format!("/proc/{}/fd/{}", process.display(), file.as_raw_fd());
    let path = CString::new(path)?;
    exit::stay_loaded();
    // SAFETY: the object runs no code, and is mapped writable and private. Nobody else can look its
    // symbol up until the second `dlopen`.
    unsafe {
        let object = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        if object.is_null() {
            return Err(refused());
        }
        // The loader knows an object by its path, so the number must never name another file.
        mem::forget(file);
        let value = libc::dlsym(object, name.as_ptr()).cast::<usize>();
        if value.is_null() {
            return Err(refused());
        }
        value.write(function.addr().wrapping_sub(value.addr() - VALUE));
        let global = libc::RTLD_NOW | libc::RTLD_GLOBAL | libc::RTLD_NOLOAD;
        match libc::dlopen(path.as_ptr(), global).is_null() {
            true => Err(refused()),
            false => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loader_finds_a_defined_name() {
        extern "C" fn function() {}
        // SAFETY: the address is only compared.
        let find = |name: &CStr| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }.addr();
        let (function, getpid) = (function as *const (), find(c"getpid"));
        assert_eq!(find(c"taglane_test_name"), 0);
        define(c"taglane_test_name", function).unwrap();
        assert_eq!(find(c"taglane_test_name"), function.addr());
        define(c"getpid", function).unwrap();
        assert_eq!(find(c"getpid"), getpid);
        assert!(define(&CString::new([b'x'; 63]).unwrap(), function).is_err());
    }
}
