//! Strided and gathered buffers. They are packed straight into the ring, piece by piece.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::{NoUninit, Pod};
use taglane_request::Runs;

use crate::buffers::data::sealed::{self, Memory};
use crate::{Error, OwnedData, Result};

/// Which elements of a slice of `T` make up a message, and in what order. Clones are cheap.
///
/// ```
/// # let worker = taglane::Worker::from_env()?;
/// # let world = worker.world();
/// let matrix: Vec<u32> = (0..12).collect();
/// let second_column = taglane::Layout::strided(1, 3, 1, 4)?;
/// let mut column = [0u32; 3];
/// world.sendrecv(&second_column.of(&matrix[..]), 0, 1, &mut column, 0, 1)?;
/// assert_eq!(column, [1, 5, 9]);
/// # Ok::<(), taglane::Error>(())
/// ```
#[derive(Debug)]
pub struct Layout<T> {
    pub(crate) runs: Arc<Runs>,
    element: PhantomData<fn(T)>,
}

impl<T> Clone for Layout<T> {
    fn clone(&self) -> Self {
        let (runs, element) = (Arc::clone(&self.runs), PhantomData);
        Self { runs, element }
    }
}

impl<T> Layout<T> {
    /// `count` blocks of `block` elements, the first at `start` and each `stride` after the last.
    pub fn strided(start: usize, count: usize, block: usize, stride: usize) -> Result<Self> {
        let bytes = |elements: usize| elements.checked_mul(size_of::<T>());
        Self::new((|| {
            Runs::strided(bytes(start)?, count, bytes(block)?, bytes(stride)?)
        })())
    }

    /// Blocks of `block` elements in any number of dimensions, the first at `start`. Each dimension
    /// is a count and a stride, and the first varies fastest.
    pub fn nested(start: usize, block: usize, dimensions: &[(usize, usize)]) -> Result<Self> {
        // A saturated stride overflows the extent, unless its count makes no use of it.
        let bytes = |elements: usize| elements.saturating_mul(size_of::<T>());
        let dimensions = (dimensions.iter()).map(|&(count, stride)| (count, bytes(stride)));
        Self::new(Runs::nested(bytes(start), bytes(block), dimensions))
    }

    /// These ranges of elements, one after another.
    pub fn gathered(ranges: impl IntoIterator<Item = Range<usize>>) -> Result<Self> {
        let bytes = |elements: usize| elements.checked_mul(size_of::<T>());
        let run = |range: Range<usize>| Some((bytes(range.start)?, bytes(range.len())?));
        let runs: Option<Vec<_>> = ranges.into_iter().map(run).collect();
        Self::new(runs.and_then(Runs::listed))
    }

    fn new(runs: Option<Runs>) -> Result<Self> {
        let too_large = || Error::Invalid("the layout is larger than any memory".into());
        let runs = runs.filter(|runs| runs.len() <= isize::MAX as usize);
        let runs = runs.ok_or_else(too_large)?.in_elements(size_of::<T>());
        let (runs, element) = (Arc::new(runs), PhantomData);
        Ok(Self { runs, element })
    }

    /// How many bytes it chooses, for the C library.
    #[doc(hidden)]
    pub fn byte_len(&self) -> usize {
        self.runs.len()
    }

    /// These elements of `data`, which is borrowed or owned. If the layout reaches past its end,
    /// sending or receiving is an error.
    pub fn of<D: Deref<Target = [T]>>(&self, data: D) -> View<D> {
        let runs = Arc::clone(&self.runs);
        View { data, runs }
    }
}

/// A buffer with a [`Layout`]. It dereferences to the whole buffer.
#[derive(Debug)]
pub struct View<D> {
    data: D,
    runs: Arc<Runs>,
}

impl<D> View<D> {
    /// The buffer.
    pub fn into_inner(self) -> D {
        self.data
    }

    fn select(&self, whole: Memory) -> Memory {
        let runs = Some(NonNull::from(&*self.runs));
        // A view of a view chooses from the same whole buffer.
        Memory { runs, ..whole }
    }
}

impl<D: Deref> Deref for View<D> {
    type Target = D::Target;

    fn deref(&self) -> &D::Target {
        &self.data
    }
}

impl<D: DerefMut> DerefMut for View<D> {
    fn deref_mut(&mut self) -> &mut D::Target {
        &mut self.data
    }
}

impl<D: sealed::SendData> sealed::SendData for View<D> {
    fn memory(&self) -> Memory {
        self.select(self.data.memory())
    }
}

impl<D: sealed::RecvData> sealed::RecvData for View<D> {
    fn memory_mut(&mut self) -> Memory {
        let whole = self.data.memory_mut();
        self.select(whole)
    }
}

impl<D: OwnedData> sealed::OwnedData for View<D> {}

/// Separate slices by their addresses, which are offsets from null.
fn runs_at(slices: impl Iterator<Item = Memory>) -> Runs {
    let runs = Runs::listed(slices.map(|slice| (slice.base.expose_provenance(), slice.extent)));
    runs.expect("the slices together are shorter than the address space")
}

fn memory_of(runs: &Runs) -> Memory {
    Memory {
        base: std::ptr::null_mut(),
        extent: usize::MAX,
        element: 1,
        runs: Some(runs.into()),
    }
}

/// Separate slices that are sent as one message.
#[derive(Debug)]
pub struct Gather<'a>(Runs, PhantomData<&'a [u8]>);

impl<'a> Gather<'a> {
    /// The slices, in order. For different element types, use [`bytemuck::cast_slice`].
    pub fn new<T: NoUninit>(slices: impl IntoIterator<Item = &'a [T]>) -> Self {
        Self(
            runs_at(slices.into_iter().map(sealed::SendData::memory)),
            PhantomData,
        )
    }
}

impl sealed::SendData for Gather<'_> {
    fn memory(&self) -> Memory {
        memory_of(&self.0)
    }
}

/// Separate slices that one message is received into.
#[derive(Debug)]
pub struct Scatter<'a>(Runs, PhantomData<&'a mut [u8]>);

impl<'a> Scatter<'a> {
    /// The slices, in order. For different element types, use [`bytemuck::cast_slice_mut`].
    pub fn new<T: Pod>(slices: impl IntoIterator<Item = &'a mut [T]>) -> Self {
        Self(
            runs_at(slices.into_iter().map(sealed::RecvData::memory_mut))
                .in_elements(size_of::<T>()),
            PhantomData,
        )
    }
}

impl sealed::RecvData for Scatter<'_> {
    fn memory_mut(&mut self) -> Memory {
        memory_of(&self.0)
    }
}
