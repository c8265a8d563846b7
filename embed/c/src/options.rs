//! Structs that can grow, and the options of a transfer.
//!
//! A struct grows only at its end, past any padding, and zero is the default of each new field.

use std::ffi::{c_int, c_void};

use taglane::raw::Foreign;
use taglane::{Layout, Mode};

use crate::arguments::check_array;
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
}

/// No struct will grow this far, so a larger size is an unset one.
const LARGEST_STRUCT: usize = 4096;

/// The `struct_size` of the caller's struct, which is at least that of a `T`.
///
/// No struct has grown since its release. One that does must also accept its earlier sizes.
///
/// # Safety
/// `given` must point to a struct that begins with its size.
pub(crate) unsafe fn size_given<T>(given: *const T) -> Result<usize> {
    // SAFETY: by the caller's contract.
    let size = unsafe { given.cast::<usize>().read() };
    if !(size_of::<T>()..=LARGEST_STRUCT).contains(&size) {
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
    if given.is_null() {
        return Ok(None);
    }
    // SAFETY: by the caller's contract, it has as many bytes as it says, and those include a `T`.
    let (known, later) = unsafe {
        let later = size_given(given)? - size_of::<T>();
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
    mode: c_int,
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
        check_array(start, len, name)?;
        // SAFETY: by the caller's contract.
        let (extent, layout, mode) = match unsafe { read(options) }? {
            None => (len, None, TAGLANE_MODE_STANDARD),
            Some(options) if options.block == 0 && options.stride == 0 => (len, None, options.mode),
            Some(options) => (
                isize::MAX as usize,
                Some(strided(len, &options)?),
                options.mode,
            ),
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

    /// Whether a put or get is immediate.
    #[inline(always)]
    pub(crate) fn is_immediate(&self) -> Result<bool> {
        match self.mode {
            TAGLANE_MODE_STANDARD => Ok(false),
            TAGLANE_MODE_IMMEDIATE => Ok(true),
            mode => Err(no_such_mode(mode, "a put or get")),
        }
    }
}

#[cold]
fn no_such_mode(mode: c_int, what: &str) -> Fault {
    invalid!("{what} has no mode {mode}")
}

#[inline(never)]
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
