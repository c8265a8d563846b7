//! What can be sent and received.
#![allow(unsafe_code)]

use std::rc::Rc;
use std::sync::Arc;

use bytemuck::{NoUninit, Pod};
use taglane_request::{Buffer, Runs};

pub(crate) mod sealed {
    use std::ptr::NonNull;

    use super::{Buffer, Runs};
    use crate::{Error, Result};

    /// Where a value's message bytes are.
    #[derive(Clone, Copy)]
    pub struct Memory {
        pub(crate) base: *mut u8,
        /// The bytes that may be touched from `base`.
        pub(crate) extent: usize,
        /// The size of an element, if there are no runs.
        pub(crate) element: usize,
        pub(crate) runs: Option<NonNull<Runs>>,
    }

    impl Memory {
        #[inline]
        pub(crate) fn plain<T>(base: *const T, count: usize) -> Self {
            Self {
                base: base.cast_mut().cast(),
                extent: count * size_of::<T>(),
                element: size_of::<T>(),
                runs: None,
            }
        }

        /// # Safety
        /// The value that this describes must stay alive, and be neither changed nor (for a
        /// receive) read, while a request with the buffer is active. It may move only if it is
        /// [`OwnedData`](super::OwnedData).
        #[inline]
        pub(crate) unsafe fn buffer(self) -> Result<Buffer> {
            let Some(runs) = self.runs else {
                // SAFETY: by the caller's contract.
                return Ok(unsafe { Buffer::elements(self.base, self.extent, self.element) });
            };
            // SAFETY: the value holds its runs, and it is alive.
            let (len, reach) = unsafe { (runs.as_ref().len(), runs.as_ref().extent()) };
            if reach > self.extent {
                let extent = self.extent;
                return Err(Error::Invalid(format!(
                    "the layout reaches byte {reach} of a buffer of {extent} bytes"
                )));
            }
            // SAFETY: by the caller's contract, and the runs were just checked to be in bounds.
            Ok(unsafe { Buffer::packed(self.base, len, runs) })
        }
    }

    pub trait SendData {
        fn memory(&self) -> Memory;
    }

    pub trait RecvData {
        fn memory_mut(&mut self) -> Memory;
    }

    /// Its `Memory` stays the same when it moves, and when it is changed through `DerefMut`.
    pub trait OwnedData: 'static {}
}

use sealed::Memory;

/// Memory that can be sent: a slice, array, `Vec` or `Box` of elements with no padding
/// ([`bytemuck::NoUninit`]), one such value in a `Box`, a number, a string, a [`View`](crate::View),
/// a [`Gather`](crate::Gather), an [`Allocation`](crate::Allocation), or an `Rc` or `Arc` of any of
/// those. The `bytes` feature adds `Bytes` and `BytesMut`, and an [`Owner`](crate::Owner) makes a
/// buffer of any other type.
pub trait SendData: sealed::SendData {}

/// Memory that can be received into: a slice, array, `Vec` or `Box` of elements for which any
/// bits are valid ([`bytemuck::Pod`]), one such value in a `Box`, a number, a [`View`](crate::View),
/// a [`Scatter`](crate::Scatter), an [`Allocation`](crate::Allocation) or an
/// [`Owner`](crate::Owner). The `bytes` feature adds `BytesMut`.
/// A `Vec` is filled up to its length, not its capacity. A message that ends inside an element is
/// [`Error::PartialElement`](crate::Error::PartialElement).
pub trait RecvData: sealed::RecvData {}

/// Memory that a request can own, because it stays in place when its owner moves: a `Vec`, `Box`,
/// `Rc`, `Arc`, `String`, `Bytes`, `BytesMut`, [`Allocation`](crate::Allocation),
/// [`Owner`](crate::Owner) or `'static` reference, or a [`View`](crate::View) of one.
pub trait OwnedData: sealed::OwnedData {}

impl<D: sealed::SendData + ?Sized> SendData for D {}
impl<D: sealed::RecvData + ?Sized> RecvData for D {}
impl<D: sealed::OwnedData> OwnedData for D {}

impl<T: NoUninit> sealed::SendData for [T] {
    #[inline]
    fn memory(&self) -> Memory {
        Memory::plain(self.as_ptr(), self.len())
    }
}

impl<T: Pod> sealed::RecvData for [T] {
    #[inline]
    fn memory_mut(&mut self) -> Memory {
        Memory::plain(self.as_mut_ptr(), self.len())
    }
}

impl sealed::SendData for str {
    #[inline]
    fn memory(&self) -> Memory {
        self.as_bytes().memory()
    }
}

impl<T: NoUninit> sealed::SendData for Box<T> {
    #[inline]
    fn memory(&self) -> Memory {
        Memory::plain::<T>(&raw const **self, 1)
    }
}

impl<T: Pod> sealed::RecvData for Box<T> {
    #[inline]
    fn memory_mut(&mut self) -> Memory {
        Memory::plain::<T>(&raw mut **self, 1)
    }
}

macro_rules! numbers {
    ($($number:ty),+) => {$(
        impl sealed::SendData for $number {
            #[inline]
            fn memory(&self) -> Memory {
                Memory::plain::<Self>(self, 1)
            }
        }

        impl sealed::RecvData for $number {
            #[inline]
            fn memory_mut(&mut self) -> Memory {
                Memory::plain::<Self>(&raw mut *self, 1)
            }
        }
    )+};
}

numbers!(
    u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64
);

/// Lends a type the memory of what it points to or holds.
macro_rules! forward {
    ($trait:ident $method:ident ($this:ty) $([$($generics:tt)*] $type:ty => $inner:ty),* $(,)?) => {$(
        impl<$($generics)*> sealed::$trait for $type {
            #[inline]
            fn $method(self: $this) -> Memory {
                <$inner as sealed::$trait>::$method(self)
            }
        }
    )*};
}

forward!(SendData memory (&Self)
    [T: NoUninit, const N: usize] [T; N] => [T],
    [T: NoUninit] Vec<T> => [T],
    [T: NoUninit] Box<[T]> => [T],
    [D: SendData + ?Sized] Rc<D> => D,
    [D: SendData + ?Sized] Arc<D> => D,
    [] String => str,
    [] Box<str> => str,
    [D: SendData + ?Sized] &D => D,
    [D: SendData + ?Sized] &mut D => D,
);

forward!(RecvData memory_mut (&mut Self)
    [T: Pod, const N: usize] [T; N] => [T],
    [T: Pod] Vec<T> => [T],
    [T: Pod] Box<[T]> => [T],
    [D: RecvData + ?Sized] &mut D => D,
);

impl<T: 'static> sealed::OwnedData for Vec<T> {}
impl<D: ?Sized + 'static> sealed::OwnedData for Box<D> {}
impl<D: ?Sized + 'static> sealed::OwnedData for Rc<D> {}
impl<D: ?Sized + 'static> sealed::OwnedData for Arc<D> {}
impl sealed::OwnedData for String {}
impl<D: ?Sized> sealed::OwnedData for &'static D {}
impl<T> sealed::OwnedData for &'static mut [T] {}

#[cfg(feature = "bytes")]
mod with_bytes {
    use bytes::{Bytes, BytesMut};

    use super::{Memory, sealed};

    forward!(SendData memory (&Self) [] Bytes => [u8], [] BytesMut => [u8]);
    forward!(RecvData memory_mut (&mut Self) [] BytesMut => [u8]);

    impl sealed::OwnedData for Bytes {}
    impl sealed::OwnedData for BytesMut {}
}
