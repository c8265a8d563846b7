//! Memory that a long message leaves or reaches in one copy.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use taglane_transports::{Block, Heap};

use super::data::sealed::{self, Memory};
use crate::{Error, Result};

/// A shorter allocation is private. Its messages are far below the default eager limit, so sharing
/// it would gain nothing, and the process's own allocator is faster and wastes less.
const SHORTEST_SHARED: usize = 64 << 10;

/// No page is shorter, so shared memory is aligned at least to this.
const SHARED_ALIGNMENT: usize = 4096;

/// Bytes that are shared if they can be, and are freed on drop.
enum Backing {
    Heap(Block),
    /// From the global allocator, unless the layout is empty.
    Process(NonNull<u8>, Layout),
}

// SAFETY: it owns its bytes, and gives out only a pointer.
unsafe impl Send for Backing {}
// SAFETY: as above.
unsafe impl Sync for Backing {}

impl Backing {
    fn new(heap: Option<&Arc<Heap>>, layout: Layout, zeroed: bool) -> Option<Self> {
        let len = layout.size();
        let heap = heap.filter(|_| len >= SHORTEST_SHARED && layout.align() <= SHARED_ALIGNMENT);
        if let Some(block) = heap.and_then(|heap| heap.allocate(len)) {
            if zeroed && !block.is_zeroed() {
                // SAFETY: the block has that many bytes, and nothing else has it yet.
                unsafe { block.base().write_bytes(0, len) };
            }
            return Some(Self::Heap(block));
        }
        let base = match len {
            0 => std::ptr::without_provenance_mut(layout.align()),
            // SAFETY: the layout is not empty.
            _ if zeroed => unsafe { alloc::alloc_zeroed(layout) },
            // SAFETY: as above.
            _ => unsafe { alloc::alloc(layout) },
        };
        Some(Self::Process(NonNull::new(base)?, layout))
    }

    fn base(&self) -> NonNull<u8> {
        match self {
            Self::Heap(block) => block.base(),
            Self::Process(base, _) => *base,
        }
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        if let Self::Process(base, layout) = *self
            && layout.size() != 0
        {
            // SAFETY: it came from the global allocator, with this layout.
            unsafe { alloc::dealloc(base.as_ptr(), layout) };
        }
    }
}

/// A slice in memory that the other ranks of its host can map, from
/// [`Worker::allocate`](crate::Worker::allocate).
///
/// A message over the eager limit that is sent from any part of it, or received into one, moves
/// between those ranks in one plain copy. It may outlive its worker, and move to another thread.
pub struct Allocation<T> {
    elements: NonNull<[T]>,
    backing: Backing,
    marker: PhantomData<T>,
}

// SAFETY: it owns its elements, as a box does.
unsafe impl<T: Send> Send for Allocation<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Allocation<T> {}

impl<T: Pod> Allocation<T> {
    /// `len` zeroed elements, in the heap if there is one with room.
    pub(crate) fn new(heap: Option<&Arc<Heap>>, len: usize) -> Result<Self> {
        let size = size_of::<T>();
        let exhausted =
            || Error::Exhausted(format!("no memory for {len} elements of {size} bytes"));
        let layout = Layout::array::<T>(len).map_err(|_| exhausted())?;
        let backing = Backing::new(heap, layout, true).ok_or_else(exhausted)?;
        Ok(Self {
            elements: NonNull::slice_from_raw_parts(backing.base().cast(), len),
            backing,
            marker: PhantomData,
        })
    }
}

impl<T> Allocation<T> {
    /// Whether other ranks can map it. They cannot if it has under 64 KiB, if its worker has no
    /// shared-memory transport, or if the system refused more shared memory.
    pub fn is_shared(&self) -> bool {
        matches!(self.backing, Backing::Heap(_))
    }
}

impl<T> Deref for Allocation<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the elements are this value's, and any bits are valid in them. A peer writes them
        // only during a receive, which has this value or a mutable borrow of it.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> DerefMut for Allocation<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { self.elements.as_mut() }
    }
}

impl<T> fmt::Debug for Allocation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Allocation").field("len", &self.len()))
            .field("is_shared", &self.is_shared())
            .finish()
    }
}

impl<T: Pod> sealed::SendData for Allocation<T> {
    #[inline]
    fn memory(&self) -> Memory {
        Memory::plain(self.elements.as_ptr().cast::<T>(), self.elements.len())
    }
}

impl<T: Pod> sealed::RecvData for Allocation<T> {
    #[inline]
    fn memory_mut(&mut self) -> Memory {
        sealed::SendData::memory(self)
    }
}

impl<T: 'static> sealed::OwnedData for Allocation<T> {}

/// The memory that a front has given out by address, and takes back by address alone.
#[derive(Default)]
pub struct Allocations(Mutex<BTreeMap<usize, Backing>>);

impl Allocations {
    /// A table with none.
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    fn table(&self) -> MutexGuard<'_, BTreeMap<usize, Backing>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Bytes with any contents and an address of their own, aligned at least as by `malloc`.
    pub fn allocate(&self, heap: Option<&Arc<Heap>>, layout: Layout) -> Option<NonNull<u8>> {
        let layout = Layout::from_size_align(layout.size().max(1), layout.align().max(16));
        let backing = Backing::new(heap, layout.ok()?, false)?;
        let base = backing.base();
        self.table().insert(base.addr().get(), backing);
        Some(base)
    }

    /// Keeps a vector's bytes where they are. An empty one has no address.
    pub fn adopt(&self, bytes: Vec<u8>) -> Option<NonNull<u8>> {
        let layout = (Layout::array::<u8>(bytes.capacity()).ok()).filter(|_| !bytes.is_empty())?;
        let base = NonNull::new(std::mem::ManuallyDrop::new(bytes).as_mut_ptr())?;
        (self.table()).insert(base.addr().get(), Backing::Process(base, layout));
        Some(base)
    }

    /// Whether peers can map the bytes at an address, if there are any.
    pub fn is_shared(&self, address: usize) -> Option<bool> {
        (self.table().get(&address)).map(|backing| matches!(backing, Backing::Heap(_)))
    }

    /// Frees the bytes at an address. Says whether there were any.
    pub fn free(&self, address: usize) -> bool {
        // They are dropped after the lock, since giving pages back may take long.
        let backing = self.table().remove(&address);
        backing.is_some()
    }
}
