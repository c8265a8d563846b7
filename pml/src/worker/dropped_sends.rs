//! Back-pressure on threads that start sends or accesses faster than they leave, and drop the requests.
//!
//! Nothing awaits such a request, so only its drop can slow its thread down. Each destination has its
//! own allowance. As at a receiver that is flooded, that may slow a program and never stop it: the
//! allowance grows if nothing leaves.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use taglane_transports::Peer;

use crate::engine::rma::MOST_ACCESSES;

/// The bytes that the dropped requests to one rank may hold before the next one waits.
const ALLOWANCE: usize = 64 << 20;

/// About what the library keeps for a send, besides its buffer.
pub(crate) const SEND_COST: usize = 512;

/// One send counts for no more than this, so that a few long ones that wait for their receives
/// delay nothing.
const HEAVIEST: usize = ALLOWANCE / 16;

/// The allowance grows by half when no send has ended for this long, times the square of its
/// growth so far. A program that needs a little more loses a second, and a flood comes to a crawl.
const PATIENCE: Duration = Duration::from_secs(1);

/// What a request would count for if it were dropped unfinished.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Load {
    peer: Peer,
    bytes: u32,
}

impl Load {
    #[inline]
    pub fn of_send(peer: Peer, len: usize) -> Self {
        let bytes = (len.min(HEAVIEST) + SEND_COST) as u32;
        Self { peer, bytes }
    }

    /// An access counts for at least so much that [`MOST_ACCESSES`] of them fill the allowance.
    #[inline]
    pub fn of_access(peer: Peer, len: usize) -> Self {
        Self::of_send(peer, len.max(ALLOWANCE / MOST_ACCESSES - SEND_COST))
    }
}

/// One stretch of time for which a rank's allowance is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Congestion(NonZeroU64);

#[derive(Debug, Default)]
pub(crate) struct DroppedSends {
    state: Mutex<State>,
    freed: Condvar,
    /// How many accounts are full. It spares most sends the mutex.
    full: AtomicUsize,
}

#[derive(Debug, Default)]
struct State {
    /// Only of the ranks to which something is charged.
    accounts: HashMap<Peer, Account>,
    /// How many congestions have begun.
    congestions: u64,
    is_closed: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Account {
    bytes: usize,
    /// What the allowance has grown by.
    extra: usize,
    /// How many requests have ended.
    ended: u64,
    full: Option<Congestion>,
}

/// A dropped request's part of the allowance, until this is dropped.
pub(crate) struct Charge(Arc<DroppedSends>, Load);

impl DroppedSends {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Once an account is full, senders wait until an eighth is free, so that each end need not wake them.
    fn update(&self, state: &mut State, peer: Peer, change: impl FnOnce(&mut Account)) {
        let account = state.accounts.entry(peer).or_default();
        change(account);
        let (allowance, was_full) = (ALLOWANCE + account.extra, account.full.is_some());
        let is_full = account.bytes > allowance - usize::from(was_full) * (allowance / 8);
        if is_full && !was_full {
            state.congestions += 1;
            account.full = NonZeroU64::new(state.congestions).map(Congestion);
            self.full.fetch_add(1, Relaxed);
        } else if was_full && !is_full {
            account.full = None;
            self.full.fetch_sub(1, Relaxed);
            self.freed.notify_all();
        }
        if account.bytes == 0 {
            state.accounts.remove(&peer);
        }
    }

    pub fn charge(self: &Arc<Self>, load: Load) -> Charge {
        self.update(&mut self.lock(), load.peer, |it| {
            it.bytes += load.bytes as usize
        });
        Charge(Arc::clone(self), load)
    }

    /// The present congestion, if the allowance of a load's rank is full.
    #[inline]
    pub fn congestion(&self, load: Load) -> Option<Congestion> {
        match self.full.load(Relaxed) {
            0 => None,
            _ => self.lock().accounts.get(&load.peer)?.full,
        }
    }

    /// Blocks until a congestion is over, so requests that were started together wait only once. The
    /// worker's own thread frees the requests, and so must not call this.
    #[cold]
    pub fn wait_out(&self, Load { peer, .. }: Load, congestion: Congestion) {
        let if_full = |state: &State| {
            let account = state.accounts.get(&peer).copied();
            account.filter(|it| it.full == Some(congestion) && !state.is_closed)
        };
        let mut state = self.lock();
        while let Some(before) = if_full(&state) {
            let growth = 1.0 + before.extra as f64 / ALLOWANCE as f64;
            let patience = PATIENCE.mul_f64(growth * growth);
            let waited =
                (self.freed).wait_timeout_while(state, patience, |it| if_full(it).is_some());
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            if if_full(&state).is_some_and(|now| now.ended == before.ended) {
                self.update(&mut state, peer, |it| {
                    it.extra = (it.bytes + it.bytes / 2).saturating_sub(ALLOWANCE);
                });
            }
        }
    }

    /// Nobody waits from now on.
    pub fn close(&self) {
        self.lock().is_closed = true;
        self.freed.notify_all();
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let Load { peer, bytes } = self.1;
        self.0.update(&mut self.0.lock(), peer, |it| {
            (it.bytes, it.ended) = (it.bytes - bytes as usize, it.ended + 1);
            if it.bytes < ALLOWANCE / 2 {
                it.extra = 0;
            }
        });
    }
}
