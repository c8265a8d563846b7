//! Memory for a program's own buffers, which the other ranks of its host can map.
//!
//! It is cut from a few sparse segments of the rank's shared file, so an allocation costs no mapping
//! and no descriptor. Pages are backed when they are first touched, as those of `malloc` are, and
//! given back when they are freed. A segment's addresses and offsets are kept and used again, which
//! lets peers keep their mappings too.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use taglane_sys::file::{back, punch};
use taglane_sys::fork::PrivateInChild;
use taglane_sys::memory::{self, Mapping, page_size};

/// A new segment is as long as all the others together, within these bounds, unless one block needs
/// more. So a terabyte takes about a thousand mappings.
const SHORTEST_SEGMENT: usize = 16 << 20;
const LONGEST_SEGMENT: usize = 1 << 30;

/// So many freed blocks keep their pages, up to so many bytes, for a loop that allocates and frees.
/// glibc's `malloc` does that for blocks of up to the same length.
const SPARE_BLOCKS: usize = 16;
const SPARE_BYTES: usize = 32 << 20;

/// Sets aside a new range of the file, lengthens the file to hold it, and gives its offset.
type Reserve = Box<dyn Fn(&File, usize) -> Option<u64> + Send + Sync>;

/// A rank's heap. Any thread may use it, and it may outlive its transport.
pub struct Heap {
    reserve: Reserve,
    /// A forked child has a copy, which must leave the file and the lock alone.
    process: u32,
    is_used: AtomicBool,
    state: Mutex<State>,
    file: Arc<File>,
}

struct Segment {
    _in_child: PrivateInChild,
    mapping: Mapping,
    offset: u64,
    len: usize,
}

#[derive(Default)]
struct State {
    /// By address.
    segments: BTreeMap<usize, Segment>,
    /// The ranges that have no pages: their lengths by address, and the same by length.
    holes: BTreeMap<usize, usize>,
    holes_by_len: BTreeSet<(usize, usize)>,
    /// The address and length of each freed block that has kept its pages, oldest first.
    spare: VecDeque<(usize, usize)>,
    /// The kernel would refuse a page at its first touch, with a signal.
    backs_at_once: bool,
}

/// Page-aligned memory of a [`Heap`], to which it returns on drop.
pub struct Block {
    heap: Arc<Heap>,
    base: NonNull<u8>,
    span: usize,
    is_zeroed: bool,
}

#[allow(unsafe_code)]
// SAFETY: it owns its range, and gives out only a pointer.
unsafe impl Send for Block {}
#[allow(unsafe_code)]
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Heap {
    /// It maps nothing until it is first used.
    pub(crate) fn new(file: Arc<File>, reserve: Reserve) -> Arc<Self> {
        Arc::new(Self {
            reserve,
            process: std::process::id(),
            is_used: AtomicBool::new(false),
            state: Mutex::default(),
            file,
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }

    /// At least `len` bytes. There are none in a forked child, or past a limit of the system's.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Option<Block> {
        // Eight lengths for each power of two, so that a spare block often fits.
        let step = (len.checked_next_power_of_two()? / 16).max(page_size());
        let span = len.max(1).checked_next_multiple_of(step)?;
        let mut state = (!self.is_forked()).then(|| self.state())?;
        let spare = state.spare.iter().rposition(|&(_, kept)| kept == span);
        let spare = spare.and_then(|index| state.spare.remove(index));
        let address = match spare {
            Some((address, _)) => address,
            None => self.cut(&mut state, span)?,
        };
        let (_, segment) = state.segment(address)?;
        let base = segment.mapping.base().with_addr(address.try_into().ok()?);
        Some(Block {
            heap: Arc::clone(self),
            base,
            span,
            is_zeroed: spare.is_none(),
        })
    }

    /// Takes the start of the shortest hole that is long enough.
    fn cut(&self, state: &mut State, span: usize) -> Option<usize> {
        // The kernel's own check on a request that could never be met covers only private memory.
        if span >= SHORTEST_SEGMENT && memory::available().is_some_and(|free| span > free) {
            return None;
        }
        let fitting = state.holes_by_len.range((span, 0)..).next().copied();
        let (len, address) = fitting.or_else(|| self.grow(state, span))?;
        state.remove_hole(address);
        state.add_hole(address + span, len - span);
        if state.backs_at_once && back(&self.file, state.offset(address, span)?, span).is_err() {
            self.give_back(state, address, span);
            return None;
        }
        Some(address)
    }

    /// Adds a segment, and gives its length and address.
    #[cold]
    fn grow(&self, state: &mut State, span: usize) -> Option<(usize, usize)> {
        let held: usize = state.segments.values().map(|segment| segment.len).sum();
        let usual = held.clamp(SHORTEST_SEGMENT, LONGEST_SEGMENT);
        let len = span.checked_next_power_of_two()?.max(usual);
        memory::check_room_for_mapping().ok()?;
        // Offsets are never given back, so first see that there are addresses for them.
        drop(Mapping::shared(&self.file, 0, len, false).ok()?);
        let offset = (self.reserve)(&self.file, len)?;
        let mapping = Mapping::shared(&self.file, offset, len, false).ok()?;
        let address = mapping.base().addr().get();
        let segment = Segment {
            _in_child: PrivateInChild::new(&mapping, Arc::clone(&self.file), offset),
            mapping,
            offset,
            len,
        };
        state.segments.insert(address, segment);
        state.backs_at_once = memory::forbids_overcommit();
        self.is_used.store(true, Ordering::Relaxed);
        Some((len, address))
    }

    /// Frees a range's pages, and joins it to the holes beside it in its segment.
    fn give_back(&self, state: &mut State, mut address: usize, mut len: usize) {
        if let Some((at, segment)) = state.segment(address) {
            segment.free_pages(&self.file, at, len);
        }
        if !state.segments.contains_key(&(address + len)) {
            len += state.remove_hole(address + len);
        }
        if let Some((&before, &length)) = state.holes.range(..address).next_back()
            && before + length == address
            && !state.segments.contains_key(&address)
        {
            (address, len) = (before, len + state.remove_hole(before));
        }
        state.add_hole(address, len);
    }

    /// Where some bytes are in the file, if they are this heap's.
    #[inline]
    pub(crate) fn offset(&self, base: *mut u8, len: usize) -> Option<u64> {
        // Whatever brought a block's address to this thread has published the flag too.
        let is_used = self.is_used.load(Ordering::Relaxed);
        is_used.then(|| self.state().offset(base.addr(), len))?
    }
}

impl Drop for Heap {
    /// Peers keep the file, and with it any page that is not given back.
    fn drop(&mut self) {
        if !self.is_forked() {
            for segment in self.state().segments.values() {
                segment.free_pages(&self.file, 0, segment.len);
            }
        }
    }
}

impl Segment {
    /// The first call tells registration caches, and the second also frees pages that are locked.
    fn free_pages(&self, file: &File, at: usize, len: usize) {
        self.mapping.remove_pages(at, len);
        punch(file, self.offset + at as u64, len);
    }
}

impl State {
    /// The last segment that starts at or before an address, and the distance from its start.
    fn segment(&self, address: usize) -> Option<(usize, &Segment)> {
        let (start, segment) = self.segments.range(..=address).next_back()?;
        Some((address - start, segment))
    }

    fn offset(&self, address: usize, len: usize) -> Option<u64> {
        let (at, segment) = self.segment(address)?;
        (len <= segment.len.checked_sub(at)?).then_some(segment.offset + at as u64)
    }

    fn add_hole(&mut self, address: usize, len: usize) {
        if len != 0 {
            self.holes.insert(address, len);
            self.holes_by_len.insert((len, address));
        }
    }

    /// Gives its length, or zero if none starts there.
    fn remove_hole(&mut self, address: usize) -> usize {
        let len = self.holes.remove(&address).unwrap_or(0);
        self.holes_by_len.remove(&(len, address));
        len
    }
}

impl Block {
    /// The first byte.
    pub fn base(&self) -> NonNull<u8> {
        self.base
    }

    /// Whether it began as zeros. If not, it began with the bytes of a block that was freed.
    pub fn is_zeroed(&self) -> bool {
        self.is_zeroed
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.heap.is_forked() {
            return;
        }
        let (mut state, address) = (self.heap.state(), self.base.addr().get());
        if self.span > SPARE_BYTES {
            return self.heap.give_back(&mut state, address, self.span);
        }
        state.spare.push_back((address, self.span));
        while (state.spare.len() > SPARE_BLOCKS
            || state.spare.iter().map(|&(_, len)| len).sum::<usize>() > SPARE_BYTES)
            && let Some((address, len)) = state.spare.pop_front()
        {
            self.heap.give_back(&mut state, address, len);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    fn heap() -> Arc<Heap> {
        let append = |file: &File, len| {
            let end = file.metadata().ok()?.len();
            file.set_len(end + len as u64).ok().map(|()| end)
        };
        let file = taglane_sys::file::in_memory().unwrap();
        Heap::new(Arc::new(file), Box::new(append))
    }

    #[test]
    fn blocks_never_overlap_and_their_holes_join_again() {
        let (heap, mut live) = (heap(), Vec::new());
        for step in 0..5000_usize {
            let random = step.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
            match live.len() < 300 && random % 3 != 0 {
                true => live.push(heap.allocate((1 + random % 997) << (random % 11)).unwrap()),
                false if live.is_empty() => {}
                false => drop(live.swap_remove(random % live.len())),
            }
            live.sort_by_key(|block| block.base);
            let end = |block: &Block| block.base.addr().get() + block.span;
            assert!((live.windows(2)).all(|pair| end(&pair[0]) <= pair[1].base.addr().get()));
        }
        live.clear();
        let mut state = heap.state();
        while let Some((address, len)) = state.spare.pop_front() {
            heap.give_back(&mut state, address, len);
        }
        let whole = state.segments.iter().map(|(at, it)| (at, &it.len));
        assert!(state.holes.iter().eq(whole) && state.segments.len() < 8);
        assert_eq!(state.holes.len(), state.holes_by_len.len());
    }

    #[test]
    fn freed_pages_go_back_but_for_a_few_spare_blocks() {
        let (heap, len) = (heap(), 64 << 10);
        let blocks = Vec::from_iter((0..100).map(|_| heap.allocate(len).unwrap()));
        for block in &blocks {
            let offset = heap.offset(block.base.as_ptr(), len).unwrap();
            heap.file.write_all_at(&vec![1; len], offset).unwrap();
        }
        let backed = || 512 * heap.file.metadata().unwrap().blocks() as usize;
        assert!(backed() >= 100 * len);
        drop(blocks);
        assert!(backed() < 100 * len / 2);
        assert!(!heap.allocate(len).unwrap().is_zeroed());
        assert!(heap.allocate(2 * len).unwrap().is_zeroed());
        assert!(heap.allocate(usize::MAX).is_none() && heap.allocate(1 << 60).is_none());
        let file = Arc::clone(&heap.file);
        drop(heap);
        assert_eq!(file.metadata().unwrap().blocks(), 0);
    }
}
