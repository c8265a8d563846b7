//! Buffers of types that the library does not know.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::{NoUninit, Pod};

use super::data::sealed::{self, Memory};

/// Makes a buffer of any value that lends a slice of `T`, such as a memory map or a block from a
/// pool. It can be sent if the value is `AsRef<[T]>`, and received into if it is `AsMut<[T]>`.
///
/// ```
/// struct Frame([u8; 4]);
///
/// impl AsRef<[u8]> for Frame {
///     fn as_ref(&self) -> &[u8] {
///         &self.0
///     }
/// }
///
/// # let worker = taglane::Worker::from_env()?;
/// # let world = worker.world();
/// let send = world.isend(taglane::Owner::new(Frame(*b"ping")), 0, 7)?;
/// assert_eq!(world.recv_vec::<u8>(0, 7, 100)?.0, b"ping");
/// let Frame(_again) = send.finish()?.0.into_inner();
/// # Ok::<(), taglane::Error>(())
/// ```
///
/// The value is boxed, so it stays in place when a request moves. It must not call into the library
/// while it lends its slice.
pub struct Owner<O, T = u8>(Box<O>, PhantomData<fn() -> T>);

impl<O, T> Owner<O, T> {
    /// Takes a value.
    pub fn new(value: O) -> Self {
        Self(Box::new(value), PhantomData)
    }

    /// Gives it back.
    pub fn into_inner(self) -> O {
        *self.0
    }
}

impl<O: AsRef<[T]>, T: NoUninit> sealed::SendData for Owner<O, T> {
    fn memory(&self) -> Memory {
        O::as_ref(&self.0).memory()
    }
}

impl<O: AsMut<[T]>, T: Pod> sealed::RecvData for Owner<O, T> {
    fn memory_mut(&mut self) -> Memory {
        O::as_mut(&mut self.0).memory_mut()
    }
}

// It has no `DerefMut`, so nothing reaches the value while a request has the slice.
impl<O: 'static, T: 'static> sealed::OwnedData for Owner<O, T> {}

impl<O, T> fmt::Debug for Owner<O, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owner").finish_non_exhaustive()
    }
}
