//! Structs that can grow, and the options and layout of a transfer.
//!
//! A struct grows only at its end, past any padding, and zero is the default of each new field.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use taglane::raw::Foreign;
use taglane::{Layout, Mode};

use crate::arguments::{check_array, const_array};
use crate::error::{Fault, Result, invalid};

/// The default mode. A send completes when its buffer may be reused.
pub const TAGLANE_MODE_STANDARD: c_int = 0;
/// A send completes only once a receive has matched it.
pub const TAGLANE_MODE_SYNCHRONOUS: c_int = 1;
/// A send completes at once. What cannot leave yet is copied, and goes out during later calls.
pub const TAGLANE_MODE_BUFFERED: c_int = 2;
/// As a standard send. The caller says that the receive is posted, but nothing rests on it.
pub const TAGLANE_MODE_READY: c_int = 3;
/// A put or get gives `TAGLANE_ERROR_BUSY` where it would have to wait for resources.
pub const TAGLANE_MODE_IMMEDIATE: c_int = 4;

/// Which bytes, from an address or an offset on, take part in a message or an access. It is strided
/// or listed. The call that is given it makes a copy.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_layout {
    pub struct_size: usize,
    /// Unless it is zero, blocks of this many bytes repeat in each of `count` dimensions.
    pub block: usize,
    /// The number of dimensions, or of listed runs.
    pub count: usize,
    /// How many blocks each dimension has, the fastest first. Or the bytes in each run.
    pub lengths: *const usize,
    /// The bytes from one step of each dimension to the next. Or the offset of each run, which is
    /// its address if `data` is NULL.
    pub offsets: *const usize,
}

/// The options of a send, receive, put or get.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct taglane_options {
    pub struct_size: usize,
    /// Unless it is zero, the buffer is strided: its `len` bytes lie in blocks of this many.
    pub block: usize,
    /// The bytes from the start of one block to that of the next.
    pub stride: usize,
    /// A `TAGLANE_MODE_*`. A receive has only the standard one.
    pub mode: c_int,
    /// Unless it is NULL, where the buffer's `len` bytes lie. It takes the place of `block` and
    /// `stride`. To gather or scatter separate buffers, list their addresses and give NULL for the
    /// buffer.
    pub layout: *const taglane_layout,
}

/// The size that `taglane_options` had before it gained `layout`.
const FIRST_OPTIONS: usize = std::mem::offset_of!(taglane_options, layout);

/// No struct will grow this far, so a larger size is an unset one.
const LARGEST_STRUCT: usize = 4096;

/// The `struct_size` of the caller's struct, which has not grown since its release.
///
/// # Safety
/// `given` must point to a struct that begins with its size.
pub(crate) unsafe fn size_given<T>(given: *const T) -> Result<usize> {
    // SAFETY: by the caller's contract.
    unsafe { size_since(given, size_of::<T>()) }
}

/// As [`size_given`], for a struct that was released with `first` bytes.
///
/// # Safety
/// As for [`size_given`].
unsafe fn size_since<T>(given: *const T, first: usize) -> Result<usize> {
    // SAFETY: by the caller's contract.
    let size = unsafe { given.cast::<usize>().read() };
    if size != first && !(size_of::<T>()..=LARGEST_STRUCT).contains(&size) {
        let name = std::any::type_name::<T>()
            .rsplit(':')
            .next()
            .unwrap_or_default();
        return Err(invalid!(
            "`struct_size` is {size}; set it to sizeof({name})"
        ));
    }
    Ok(size)
}

/// Copies the caller's struct, unless the pointer is null. One from a later header will do if it
/// leaves the later fields zero.
///
/// # Safety
/// Unless it is null, `given` must point to a struct that begins with its size.
#[inline(always)]
pub(crate) unsafe fn read<T: Copy>(given: *const T) -> Result<Option<T>> {
    // SAFETY: by the caller's contract.
    unsafe { read_since(given, size_of::<T>()) }
}

/// As [`read`], for a struct that was released with `first` bytes. The fields that the caller's
/// header lacks become zero.
///
/// # Safety
/// As for [`read`], and zeros must be valid for every field after the first bytes.
#[inline(always)]
unsafe fn read_since<T: Copy>(given: *const T, first: usize) -> Result<Option<T>> {
    if given.is_null() {
        return Ok(None);
    }
    // SAFETY: by the caller's contract, it has as many bytes as it says.
    let (known, later) = unsafe {
        let Some(later) = size_since(given, first)?.checked_sub(size_of::<T>()) else {
            let mut known = MaybeUninit::<T>::zeroed();
            (known.as_mut_ptr().cast::<u8>()).copy_from_nonoverlapping(given.cast(), first);
            return Ok(Some(known.assume_init()));
        };
        (
            given.read(),
            std::slice::from_raw_parts(given.add(1).cast::<u8>(), later),
        )
    };
    match later.iter().all(|&byte| byte == 0) {
        true => Ok(Some(known)),
        false => Err(invalid!(
            "a struct sets fields that this version of taglane does not have"
        )),
    }
}

/// A checked buffer, and the mode that came with it.
pub(crate) struct Transfer {
    pub buffer: Foreign,
    pub mode: c_int,
}

impl Transfer {
    /// # Safety
    /// `options` is as for [`read`], and the memory as for [`Foreign::new`].
    #[inline(always)]
    pub(crate) unsafe fn new(
        start: *const c_void,
        len: usize,
        name: &str,
        options: *const taglane_options,
    ) -> Result<Self> {
        let start = start.cast::<u8>().cast_mut();
        // SAFETY: by the caller's contract.
        let options = unsafe { read_since(options, FIRST_OPTIONS) }?;
        let (layout, mode) = match options {
            None => (None, TAGLANE_MODE_STANDARD),
            Some(it) if it.block == 0 && it.stride == 0 && it.layout.is_null() => (None, it.mode),
            // SAFETY: by the caller's contract.
            Some(it) => (Some(unsafe { with_gaps(start, len, name, &it) }?), it.mode),
        };
        let extent = match layout {
            Some(_) => isize::MAX as usize,
            None => check_array(start, len, name).map(|()| len)?,
        };
        // SAFETY: by the caller's contract.
        let buffer = unsafe { Foreign::new(start, extent, layout) };
        Ok(Self { buffer, mode })
    }

    #[inline(always)]
    pub(crate) fn for_send(self) -> Result<(Mode, Foreign)> {
        let mode = match self.mode {
            TAGLANE_MODE_STANDARD => Mode::Standard,
            TAGLANE_MODE_SYNCHRONOUS => Mode::Synchronous,
            TAGLANE_MODE_BUFFERED => Mode::Buffered,
            TAGLANE_MODE_READY => Mode::Ready,
            mode => return Err(no_such_mode(mode, "a send")),
        };
        Ok((mode, self.buffer))
    }

    /// The buffer, for a call that has only the standard mode.
    #[inline(always)]
    pub(crate) fn standard(self) -> Result<Foreign> {
        match self.mode {
            TAGLANE_MODE_STANDARD => Ok(self.buffer),
            mode => Err(no_such_mode(mode, "a call that receives")),
        }
    }
}

/// Whether an access to a window in this mode is immediate.
#[inline(always)]
pub(crate) fn is_immediate(mode: c_int) -> Result<bool> {
    match mode {
        TAGLANE_MODE_STANDARD => Ok(false),
        TAGLANE_MODE_IMMEDIATE => Ok(true),
        mode => Err(no_such_mode(mode, "a put or get")),
    }
}

#[cold]
fn no_such_mode(mode: c_int, what: &str) -> Fault {
    invalid!("{what} has no mode {mode}")
}

/// Checks where a buffer with a layout starts. Only a list can hold addresses, and so start at null.
///
/// # Safety
/// Unless it is null, `layout` must point to what the header says.
pub(crate) unsafe fn check_start(
    start: *mut u8,
    len: usize,
    name: &str,
    layout: *const taglane_layout,
) -> Result {
    // SAFETY: by the caller's contract.
    match unsafe { read(layout) }? {
        Some(layout) if layout.block == 0 => Ok(()),
        _ => check_array(start, len, name),
    }
}

/// The layout of a buffer whose options say that it has gaps.
///
/// # Safety
/// The options' layout must be as the header says.
#[inline(never)]
unsafe fn with_gaps(
    start: *mut u8,
    len: usize,
    name: &str,
    options: &taglane_options,
) -> Result<Layout<u8>> {
    // SAFETY: by the caller's contract.
    unsafe { check_start(start, len, name, options.layout) }?;
    // SAFETY: by the caller's contract.
    match unsafe { layout_of(options.layout) }? {
        None => strided(len, options),
        Some(_) if (options.block, options.stride) != (0, 0) => {
            Err(invalid!("the options have both a `layout` and a stride"))
        }
        Some(layout) if layout.byte_len() != len => Err(invalid!(
            "the layout has {} bytes, but the length is {len}",
            layout.byte_len()
        )),
        Some(layout) => Ok(layout),
    }
}

fn strided(len: usize, options: &taglane_options) -> Result<Layout<u8>> {
    let taglane_options { block, stride, .. } = *options;
    if block == 0 || stride < block {
        return Err(invalid!(
            "a block of {block} bytes is empty, or longer than its stride of {stride}"
        ));
    }
    if !len.is_multiple_of(block) {
        return Err(invalid!(
            "{len} bytes are no whole number of {block}-byte blocks"
        ));
    }
    Ok(Layout::strided(0, len / block, block, stride)?)
}

/// # Safety
/// Unless it is null, `given` must point to what the header says.
pub(crate) unsafe fn layout_of(given: *const taglane_layout) -> Result<Option<Layout<u8>>> {
    // SAFETY: by the caller's contract.
    let Some(layout) = unsafe { read(given) }? else {
        return Ok(None);
    };
    // SAFETY: by the caller's contract.
    let (lengths, offsets) = unsafe {
        let lengths = const_array(layout.lengths, layout.count, "lengths")?;
        (
            lengths,
            const_array(layout.offsets, layout.count, "offsets")?,
        )
    };
    let pairs = lengths.iter().copied().zip(offsets.iter().copied());
    Ok(Some(match layout.block {
        0 if pairs.clone().any(|(len, at)| at.checked_add(len).is_none()) => {
            return Err(invalid!("the layout is larger than any memory"));
        }
        0 => Layout::gathered(pairs.map(|(len, at)| at..at + len))?,
        block => Layout::nested(0, block, &Vec::from_iter(pairs))?,
    }))
}
