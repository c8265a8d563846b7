//! Giving the executor its thread back now and then, although every future is ready.
//!
//! A task runs until something that it awaits is pending, so under a backlog its timers and all other
//! tasks would starve. Each thread therefore counts the futures that it completes. When they have
//! used up a slice, every new one wakes its task and is pending, so that a `select!` over several of
//! them is pending too. That lasts until one of those is polled again or dropped.

use std::cell::Cell;
use std::task::{Context, Poll};
use std::time::Duration;

use taglane_sys::clock::now;

/// A turn of the executor costs about a microsecond. A longer slice would save little of that, and
/// delay timers more: an executor may look at them only once in some dozens of turns.
const SLICE: Duration = Duration::from_micros(250);

/// The clock is read once for so many futures, and a slice has at least that many.
const BATCH: u32 = 8;

/// A slice begins again after so many futures have yielded, in case all of them were set aside.
const MOST_YIELDS: u32 = 64;

#[derive(Clone, Copy)]
enum Slice {
    New,
    /// When its first future completed, and how many have.
    Running(Duration, u32),
    /// How many futures have yielded.
    Spent(u32),
}

thread_local! {
    static SLICE_IN_USE: Cell<Slice> = const { Cell::new(Slice::New) };
}

/// How a future's last poll ended.
#[derive(Debug, Default, PartialEq, Eq)]
enum Last {
    #[default]
    Ready,
    Yielded,
    Pending,
}

/// One future's or stream's part in that.
#[derive(Debug, Default)]
pub(super) struct Fairness(Last);

impl Fairness {
    /// Is pending, with the task woken, if the executor should have a turn before this future.
    #[inline]
    pub fn proceed(&mut self, task: &Context<'_>) -> Poll<()> {
        if let (Last::Ready, Slice::Spent(yields)) = (&self.0, SLICE_IN_USE.get())
            && yields < MOST_YIELDS
        {
            SLICE_IN_USE.set(Slice::Spent(yields + 1));
            self.0 = Last::Yielded;
            task.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.end_yield();
        self.0 = Last::Pending;
        Poll::Ready(())
    }

    /// Counts a completion.
    #[inline]
    pub fn note_ready(&mut self) {
        self.0 = Last::Ready;
        SLICE_IN_USE.set(match SLICE_IN_USE.get() {
            Slice::New | Slice::Spent(MOST_YIELDS) => Slice::Running(now(), 1),
            Slice::Running(start, count) => match count.wrapping_add(1) {
                count if count.is_multiple_of(BATCH) && now() - start >= SLICE => Slice::Spent(0),
                count => Slice::Running(start, count),
            },
            spent => spent,
        });
    }

    #[inline]
    fn end_yield(&self) {
        if self.0 == Last::Yielded && matches!(SLICE_IN_USE.get(), Slice::Spent(_)) {
            SLICE_IN_USE.set(Slice::New);
        }
    }
}

impl Drop for Fairness {
    #[inline]
    fn drop(&mut self) {
        self.end_yield();
    }
}
