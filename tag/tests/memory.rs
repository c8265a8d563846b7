//! What the queues ask of the allocator, and what they do when it refuses.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use taglane_tag::{PackedTag, Pattern, Posted, Unexpected};

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
    static HELD: Cell<isize> = const { Cell::new(0) };
    static REFUSE: Cell<bool> = const { Cell::new(false) };
}

struct Metered;

// SAFETY: it passes each call on to `System` unchanged, or reports failure with a null pointer.
unsafe impl GlobalAlloc for Metered {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if REFUSE.get() {
            return std::ptr::null_mut();
        }
        CALLS.set(CALLS.get() + 1);
        HELD.set(HELD.get() + layout.size() as isize);
        // SAFETY: the caller's contract is `System`'s.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: `alloc` had the pointer from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Metered = Metered;

fn tag(n: u32) -> PackedTag {
    PackedTag::from_bits(u64::from(n) << 40)
}

#[derive(Default)]
struct Queues(Posted<u32>, Unexpected<u32>);

impl Queues {
    fn fill(&mut self, count: u32) {
        for n in 0..count {
            self.0.push(Pattern::exact(tag(n)), n);
            self.1.push(tag(n), n);
        }
    }

    fn match_in_reverse(&mut self, count: u32) -> bool {
        (0..count).rev().all(|n| {
            self.0.take(tag(n)) == Some(n)
                && self.1.take(Pattern::exact(tag(n))) == Some((tag(n), n))
        })
    }
}

#[test]
fn warm_queues_do_not_allocate() {
    let mut queues = Queues::default();
    let mut round = |count| {
        queues.fill(count);
        assert!(queues.match_in_reverse(count));
        CALLS.get()
    };
    let warm = round(1000);
    assert_eq!([1, 1000, 64, 1000].map(round), [warm; 4]);
}

#[test]
fn a_million_indexed_messages_take_forty_bytes_each() {
    const COUNT: u32 = 1 << 20;
    let before = HELD.get();
    let mut unexpected = Unexpected::new();
    for n in 0..COUNT {
        unexpected.push(tag(n), n);
    }
    assert!(unexpected.take(Pattern::exact(tag(COUNT - 1))).is_some());
    let held = HELD.get() - before;
    assert!(held <= 40 * COUNT as isize, "{held} bytes");
}

#[test]
fn without_memory_reserving_fails_and_matching_still_works() {
    let mut queues = Queues::default();
    queues.fill(256);
    REFUSE.set(true);
    let refused = queues.0.reserve_one().is_err() && queues.1.reserve_one().is_err();
    let found = queues.1.peek(Pattern::exact(tag(200))).is_some();
    let matched = queues.match_in_reverse(256);
    let reused = queues.0.reserve_one().is_ok() && queues.1.reserve_one().is_ok();
    REFUSE.set(false);
    assert_eq!([refused, found, matched, reused], [true; 4]);
}
