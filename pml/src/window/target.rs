//! The two ends of an access: the memory here, and the place in the window.

use std::sync::Arc;

use taglane_request::Runs;

use crate::Layout;

/// Memory whose elements are of type `T`, which a [`Window<T>`](crate::Window) can put or get.
///
/// A [`Gather`](crate::Gather) or [`Scatter`](crate::Scatter) has no element type. It goes with any
/// window, and must hold a whole number of its elements.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not hold the window's elements, which are `{T}`",
    note = "to move the same bytes as another type, use `bytemuck::cast_slice`"
)]
pub trait ElementsOf<T>: sealed::ElementsOf<T> {}

#[diagnostic::do_not_recommend]
impl<T, D: sealed::ElementsOf<T> + ?Sized> ElementsOf<T> for D {}

impl<T> sealed::ElementsOf<T> for [T] {}
impl<T, const N: usize> sealed::ElementsOf<T> for [T; N] {}
impl<T> sealed::ElementsOf<T> for Vec<T> {}
impl<T> sealed::ElementsOf<T> for Box<[T]> {}
impl<T, O> sealed::ElementsOf<T> for crate::Owner<O, T> {}
impl<T> sealed::ElementsOf<T> for crate::Storage<T> {}
impl<T> sealed::ElementsOf<T> for crate::Allocation<T> {}
impl<T, D: sealed::ElementsOf<T>> sealed::ElementsOf<T> for crate::View<D> {}
impl sealed::ElementsOf<u8> for str {}
impl sealed::ElementsOf<u8> for String {}
impl sealed::ElementsOf<u8> for Box<str> {}
#[cfg(feature = "bytes")]
impl sealed::ElementsOf<u8> for bytes::Bytes {}
#[cfg(feature = "bytes")]
impl sealed::ElementsOf<u8> for bytes::BytesMut {}
impl sealed::ElementsOf<u8> for crate::buffers::foreign::Foreign {}

impl<T, D: sealed::ElementsOf<T> + ?Sized> sealed::ElementsOf<T> for &D {
    const IS_TYPED: bool = D::IS_TYPED;
}

impl<T, D: sealed::ElementsOf<T> + ?Sized> sealed::ElementsOf<T> for &mut D {
    const IS_TYPED: bool = D::IS_TYPED;
}

impl<T, D: sealed::ElementsOf<T> + ?Sized> sealed::ElementsOf<T> for std::rc::Rc<D> {
    const IS_TYPED: bool = D::IS_TYPED;
}

impl<T, D: sealed::ElementsOf<T> + ?Sized> sealed::ElementsOf<T> for Arc<D> {
    const IS_TYPED: bool = D::IS_TYPED;
}

impl<T> sealed::ElementsOf<T> for crate::Gather<'_> {
    const IS_TYPED: bool = false;
}

impl<T> sealed::ElementsOf<T> for crate::Scatter<'_> {
    const IS_TYPED: bool = false;
}

/// Where a put or get goes in a [`Window`](crate::Window), and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Target {
    pub(super) rank: u32,
    pub(super) offset: usize,
    pub(super) tag: Option<i32>,
    /// The tag is negative, and of the library's own choosing.
    pub(super) is_runtime: bool,
    pub(super) immediate: bool,
}

impl Target {
    /// The elements of `rank` from `offset` on.
    #[inline]
    pub fn new(rank: u32, offset: usize) -> Self {
        Self {
            rank,
            offset,
            tag: None,
            is_runtime: false,
            immediate: false,
        }
    }

    /// Sends the target a [notification](crate::Window::notification) once a put is visible there, or a
    /// get has read its elements. Those from one rank arrive in the order of their accesses.
    #[inline]
    pub fn notify(self, tag: i32) -> Self {
        let tag = Some(tag);
        Self { tag, ..self }
    }

    /// As [`notify`](Self::notify), with a tag that no wildcard takes, for active messages. Such a
    /// put is in no epoch.
    pub(crate) fn notify_runtime(mut self, tag: crate::RuntimeTag) -> Self {
        self.is_runtime = true;
        self.notify(tag.0)
    }

    /// Fails with [`Error::Busy`](crate::Error::Busy), having done nothing, where it would have to
    /// wait for resources.
    #[inline]
    pub fn immediate(self) -> Self {
        Self {
            immediate: true,
            ..self
        }
    }
}

/// The elements that a [`Layout`] chooses at a [`Target`].
#[derive(Debug)]
#[must_use]
pub struct TargetView<'a, T>(Target, &'a Layout<T>);

impl<T> Layout<T> {
    /// These elements of a window, counted from the target's offset. The buffer of the put or get
    /// must have as many, and may have a layout of its own.
    ///
    /// ```
    /// # let worker = taglane::Worker::from_env()?;
    /// use taglane::{Layout, Target};
    ///
    /// let window = worker.world().allocate_window::<u8>(9)?;
    /// let diagonal = Layout::strided(0, 3, 1, 4)?;
    /// window.put(&[1, 2, 3], diagonal.at(Target::new(0, 0)))?;
    /// window.flush(0)?;
    /// let mut matrix = [0; 9];
    /// window.read(0, &mut matrix)?;
    /// assert_eq!(matrix, [1, 0, 0, 0, 2, 0, 0, 0, 3]);
    /// # Ok::<(), taglane::Error>(())
    /// ```
    pub fn at(&self, target: Target) -> TargetView<'_, T> {
        TargetView(target, self)
    }
}

mod sealed {
    use super::{Arc, Runs, Target};

    pub trait ElementsOf<T> {
        /// False for bytes of no type, which must be checked to be a whole number of elements.
        const IS_TYPED: bool = true;
    }

    pub trait TargetOf<T> {
        fn parts(&self) -> (Target, Option<&Arc<Runs>>);
    }
}

/// Where a put or get goes in a window of `T`: a [`Target`], or a [`Layout`] [at](Layout::at) one.
pub trait TargetOf<T>: sealed::TargetOf<T> {}

impl<T, P: sealed::TargetOf<T>> TargetOf<T> for P {}

impl<T> sealed::TargetOf<T> for Target {
    #[inline(always)]
    fn parts(&self) -> (Target, Option<&Arc<Runs>>) {
        (*self, None)
    }
}

impl<T> sealed::TargetOf<T> for TargetView<'_, T> {
    #[inline(always)]
    fn parts(&self) -> (Target, Option<&Arc<Runs>>) {
        (self.0, Some(&self.1.runs))
    }
}
