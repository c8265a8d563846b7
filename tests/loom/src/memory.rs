//! Shared memory as loom sees it: an atomic for each signal word, and a cell for each payload.
//!
//! Loom runs all threads of a model on one real thread, so real thread-locals are its globals.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use loom::cell::UnsafeCell;

#[derive(Default)]
struct Memory {
    blocks: Vec<Vec<u64>>,
    words: HashMap<usize, Box<atomic::AtomicU64>>,
    payloads: HashMap<usize, Rc<UnsafeCell<()>>>,
}

thread_local! {
    static MEMORY: RefCell<Memory> = RefCell::default();
}

/// Frees what the last execution allocated.
pub fn reset() {
    MEMORY.take();
}

/// Zeroed memory that lasts for this execution, with a signal word at each of the offsets.
pub fn allocate(len: usize, words: impl Iterator<Item = usize>) -> *mut u8 {
    MEMORY.with_borrow_mut(|memory| {
        let mut block = vec![0; len.div_ceil(8)];
        let base = block.as_mut_ptr().cast::<u8>();
        memory.blocks.push(block);
        let word = |offset| (base.addr() + offset, Box::default());
        memory.words.extend(words.map(word));
        base
    })
}

fn payload(at: *const u8) -> Rc<UnsafeCell<()>> {
    MEMORY.with_borrow_mut(|memory| Rc::clone(memory.payloads.entry(at.addr()).or_default()))
}

/// Fails the model unless this write comes after every earlier use of the payload at `at`.
pub fn write(at: *mut u8, value: u8) {
    // SAFETY: the code under test lent this byte.
    payload(at).with_mut(|_| unsafe { at.write(value) });
}

/// Fails the model unless this read comes after the last write of the payload at `at`.
pub fn read(at: *const u8) -> u8 {
    // SAFETY: the code under test lent this byte.
    payload(at).with(|_| unsafe { at.read() })
}

/// What the product takes from `std::sync::atomic`.
pub mod atomic {
    pub use loom::sync::atomic::{
        AtomicBool, AtomicUsize, Ordering, fence, fence as compiler_fence,
    };

    #[derive(Debug, Default)]
    pub struct AtomicU64(loom::sync::atomic::AtomicU64);

    impl AtomicU64 {
        /// # Safety
        /// The result must not outlive this execution.
        pub unsafe fn from_ptr<'a>(at: *mut u64) -> &'a Self {
            let word = |memory: &super::Memory| &raw const *memory.words[&at.addr()];
            // SAFETY: it is boxed, and stays until the next execution.
            unsafe { &*super::MEMORY.with_borrow(word) }
        }
    }

    /// No model has words of this size.
    pub struct AtomicU32;

    impl AtomicU32 {
        /// # Safety
        /// It must not be called.
        pub unsafe fn from_ptr<'a>(_: *mut u32) -> &'a loom::sync::atomic::AtomicU32 {
            unreachable!("the models have only 64-bit words")
        }
    }

    impl std::ops::Deref for AtomicU64 {
        type Target = loom::sync::atomic::AtomicU64;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }
}
