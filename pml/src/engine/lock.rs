//! A mutex that costs no atomic read-modify-write while one thread has it to itself.
//!
//! Such an instruction waits until earlier stores have landed, so after a send it waits for a line
//! from the peer's core, which costs more than the send. Most programs that ask for threads
//! communicate from one at a time. A thread that has taken the mutex many times in a row is
//! therefore given a bias, and then enters by a plain store to a flag of its own. Another thread
//! takes the mutex, withdraws the bias, and waits for that flag to clear.
//!
//! Each of the two stores one word and then loads the other's. The biased thread has no fence
//! between those. The other thread's [`barrier`] interrupts it, which has the same effect.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;

use crate::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use crate::threading::{Mutex, MutexGuard, allow_barriers, barrier, thread_key, yield_now};

/// How often a thread takes the mutex in a row before it gets the bias. Withdrawing it costs about
/// a hundred uncontended turns, so a shorter streak would slow down threads that alternate.
const STREAK: u32 = if cfg!(loom) { 1 } else { 4096 };

/// How many threads can ever have the bias. A thread may store to its flag long after it has lost
/// the bias, so no flag is given to another.
const CLAIMS: usize = 8;

#[derive(Default)]
struct Claim {
    /// Its thread's key, or zero while it has none.
    thread: AtomicUsize,
    is_inside: AtomicBool,
}

/// Which thread took the mutex last, and how often in a row.
#[derive(Default)]
struct Streak {
    thread: usize,
    turns: u32,
    may_bias: bool,
}

/// A mutex that is biased to a thread that has had it to itself.
pub struct Lock<T> {
    value: UnsafeCell<T>,
    mutex: Mutex<Streak>,
    /// The claim that has the bias, or [`CLAIMS`]. It changes only under the mutex.
    biased: AtomicUsize,
    claims: [Claim; CLAIMS],
    /// The thread that is inside by the mutex, or zero. Only that thread ever acts on it.
    holder: AtomicUsize,
    /// How many threads wait for the mutex.
    queued: AtomicUsize,
}

// SAFETY: the value is reached only through a `Guard`, of which there is one at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T> {
    value: &'a UnsafeCell<T>,
    entry: Entry<'a>,
}

enum Entry<'a> {
    Biased(&'a AtomicBool),
    /// The guard drops it, in a call that keeps this code out of the biased path.
    Mutex(ManuallyDrop<MutexEntry<'a>>),
}

struct MutexEntry<'a> {
    holder: &'a AtomicUsize,
    _guard: MutexGuard<'a, Streak>,
}

impl MutexEntry<'_> {
    #[inline(never)]
    fn leave(self) {
        self.holder.store(0, Relaxed);
    }
}

impl<T> Lock<T> {
    /// A lock that gives no bias until [`allow_bias`](Self::allow_bias).
    pub fn new(value: T) -> Self {
        Self {
            value: UnsafeCell::new(value),
            mutex: Mutex::default(),
            biased: AtomicUsize::new(CLAIMS),
            claims: Default::default(),
            holder: AtomicUsize::new(0),
            queued: AtomicUsize::new(0),
        }
    }

    /// Lets a thread earn the bias from now on, if the kernel has the barrier that withdraws it.
    pub fn allow_bias(&self) {
        let may_bias = allow_barriers();
        self.queue().may_bias = may_bias;
    }

    /// Takes the lock. It panics if this thread holds it already.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        let thread = thread_key();
        let entry = match self.enter_biased(thread) {
            Some(flag) => Entry::Biased(flag),
            None => self.take_mutex(thread),
        };
        let value = &self.value;
        Guard { value, entry }
    }

    #[inline(always)]
    fn enter_biased(&self, thread: usize) -> Option<&AtomicBool> {
        let index = self.biased.load(Relaxed);
        let claim = self.claims.get(index)?;
        if claim.thread.load(Relaxed) != thread || claim.is_inside.load(Relaxed) {
            return None;
        }
        claim.is_inside.store(true, Relaxed);
        compiler_fence(SeqCst);
        // Only this thread gives itself the bias, and the mutex has ordered all that came before.
        if self.biased.load(Relaxed) == index {
            return Some(&claim.is_inside);
        }
        claim.is_inside.store(false, Release);
        None
    }

    #[inline(never)]
    fn take_mutex(&self, thread: usize) -> Entry<'_> {
        // The error of a poisoned mutex holds the guard, so it is dropped before the wait.
        let free = self.mutex.try_lock().ok();
        if free.is_none() || self.biased.load(Relaxed) != CLAIMS {
            self.refuse_reentry(thread);
        }
        let mut streak = free.unwrap_or_else(|| self.queue());
        if let Some(claim) = self.claims.get(self.biased.load(Relaxed)) {
            self.biased.store(CLAIMS, Relaxed);
            barrier();
            // Pairs with the release in `Guard::drop`, which publishes the value.
            while claim.is_inside.load(Acquire) {
                yield_now();
            }
        }
        if streak.thread != thread {
            (streak.thread, streak.turns) = (thread, 0);
        }
        streak.turns += 1;
        if streak.turns == STREAK {
            streak.turns = 0;
            if let Some(flag) = streak.may_bias.then(|| self.give_bias(thread)).flatten() {
                return Entry::Biased(flag);
            }
        }
        self.holder.store(thread, Relaxed);
        Entry::Mutex(ManuallyDrop::new(MutexEntry {
            holder: &self.holder,
            _guard: streak,
        }))
    }

    /// A reduction's closure runs under the lock, and would wait for itself if it made a call.
    #[cold]
    fn refuse_reentry(&self, thread: usize) {
        let has_me =
            |claim: &Claim| claim.thread.load(Relaxed) == thread && claim.is_inside.load(Relaxed);
        let is_inside = self.holder.load(Relaxed) == thread || self.claims.iter().any(has_me);
        assert!(!is_inside, "the library was called from inside itself");
    }

    /// Gives the bias to the thread that has the mutex, and puts it inside.
    #[cold]
    fn give_bias(&self, thread: usize) -> Option<&AtomicBool> {
        let suits = |claim: &Claim| [0, thread].contains(&claim.thread.load(Relaxed));
        let index = self.claims.iter().position(suits)?;
        let claim = &self.claims[index];
        claim.thread.store(thread, Relaxed);
        claim.is_inside.store(true, Relaxed);
        self.biased.store(index, Relaxed);
        Some(&claim.is_inside)
    }

    #[cold]
    fn queue(&self) -> MutexGuard<'_, Streak> {
        self.queued.fetch_add(1, Relaxed);
        let streak = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        self.queued.fetch_sub(1, Relaxed);
        streak
    }

    /// Whether a thread waits for the lock.
    #[inline(always)]
    pub fn is_wanted(&self) -> bool {
        self.queued.load(Relaxed) != 0
    }
}

impl<T> Guard<'_, T> {
    /// Whether no other thread has taken the lock for some time.
    #[inline(always)]
    pub fn is_biased(&self) -> bool {
        matches!(self.entry, Entry::Biased(_))
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: a thread with the mutex has waited for the biased one to leave, and no thread
        // gets the bias without the mutex. So this is the only guard.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match &mut self.entry {
            Entry::Biased(is_inside) => is_inside.store(false, Release),
            // SAFETY: the guard is being dropped, so its entry is not used again.
            Entry::Mutex(entry) => unsafe { ManuallyDrop::take(entry) }.leave(),
        }
    }
}

#[cfg(all(test, not(loom)))]
#[test]
fn threads_that_take_the_bias_from_each_other_lose_no_update() {
    const TURNS: u32 = 20 * STREAK;
    let lock = Lock::new(0);
    lock.allow_bias();
    let count = || {
        (0..TURNS).for_each(|turn| {
            *lock.lock() += 1;
            (turn % (2 * STREAK) == 0).then(yield_now);
        })
    };
    count();
    assert_eq!(lock.lock().is_biased(), allow_barriers());
    std::thread::scope(|scope| (0..CLAIMS + 2).for_each(|_| drop(scope.spawn(count))));
    assert_eq!(*lock.lock(), TURNS * (CLAIMS as u32 + 3));
}

#[cfg(all(test, not(loom)))]
#[test]
fn taking_it_twice_panics_and_leaves_it_free() {
    let (lock, (sender, receiver)) = (Lock::new(7), std::sync::mpsc::channel());
    lock.allow_bias();
    std::thread::spawn(move || {
        let twice = || std::panic::AssertUnwindSafe(|| drop((lock.lock(), lock.lock())));
        let by_mutex = std::panic::catch_unwind(twice()).is_err();
        (0..STREAK).for_each(|_| drop(lock.lock()));
        let by_bias = std::panic::catch_unwind(twice()).is_err();
        sender.send((by_mutex && by_bias, *lock.lock()))
    });
    let deadline = std::time::Duration::from_secs(60);
    assert_eq!(receiver.recv_timeout(deadline), Ok((true, 7)));
}
