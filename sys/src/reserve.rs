//! A few descriptors held back, so that a program that has used up its own can still connect.

use std::io;
use std::ops::Deref;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::descriptor::with_number;
use crate::process::descriptor_limit;
use crate::{Errno, errno};

/// The most that a connection has open at once is two: a socket, and the file that came over it.
/// The third is for a second worker that connects at the same moment.
const SPARES: usize = 3;

/// A network keeps its descriptors, up to four for each peer. More would let a program that has
/// none left reach more new peers, and would leave it fewer files to open.
const NETWORK_SPARES: usize = 16;

struct Stock {
    claims: usize,
    /// How many spares to hold while there are claims.
    wanted: usize,
    spares: Vec<UnixDatagram>,
}

static STOCK: Mutex<Stock> = Mutex::new(Stock {
    claims: 0,
    wanted: 0,
    spares: Vec::new(),
});

fn stock() -> MutexGuard<'static, Stock> {
    STOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes back any spare that is missing, if the process has a descriptor free.
pub fn refill() {
    let mut stock = stock();
    while stock.spares.len() < stock.wanted {
        match UnixDatagram::unbound() {
            Ok(spare) => stock.spares.push(spare),
            Err(_) => return,
        }
    }
}

/// The process keeps its spare descriptors for as long as one of these lives.
#[derive(Debug)]
pub struct Claim(());

impl Claim {
    /// Opens the spares, unless the process has them already.
    pub fn stake() -> Self {
        Self::of(SPARES)
    }

    /// As [`stake`](Self::stake), with enough spares for a few connections over a network.
    pub fn for_network() -> Self {
        Self::of(NETWORK_SPARES)
    }

    fn of(spares: usize) -> Self {
        let mut stock = stock();
        (stock.claims, stock.wanted) = (stock.claims + 1, stock.wanted.max(spares));
        drop(stock);
        refill();
        Self(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut stock = stock();
        stock.claims -= 1;
        if stock.claims == 0 {
            stock.wanted = 0;
            stock.spares.clear();
        }
    }
}

/// Something with a descriptor that may have taken the place of a spare.
#[derive(Debug)]
pub struct Brief<T> {
    // Fields drop in order, so the descriptor is free by the time that the loan ends.
    value: T,
    loan: Option<Loan>,
}

#[derive(Debug)]
struct Loan;

impl Drop for Loan {
    fn drop(&mut self) {
        refill();
    }
}

impl<T> Brief<T> {
    /// The value for good, unless it holds a spare's place.
    pub fn keep(self) -> Option<T> {
        self.loan.is_none().then_some(self.value)
    }
}

impl<T> Deref for Brief<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// Runs a call that opens one descriptor. If none is free, it closes a spare and tries again.
pub fn open<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<Brief<T>> {
    let mut loan = None;
    loop {
        match call() {
            Err(error)
                if matches!(errno(&error), Some(Errno::MFILE | Errno::NFILE))
                    && stock().spares.pop().is_some() =>
            {
                loan.get_or_insert_with(|| Loan);
            }
            result => return result.map(|value| Brief { value, loan }),
        }
    }
}

fn limit() -> RawFd {
    descriptor_limit().try_into().unwrap_or(RawFd::MAX)
}

fn is_free(&fd: &RawFd) -> bool {
    with_number(fd, |fd| rustix::io::fcntl_getfd(fd)).is_err()
}

/// The numbers that the next descriptors will get, in order.
pub fn vacancies() -> impl Iterator<Item = RawFd> {
    let lowest = UnixDatagram::unbound().map_or(RawFd::MAX, |probe| probe.as_raw_fd());
    (lowest..limit()).filter(is_free)
}

/// How many more descriptors the process can open, counting no further than `most`.
pub fn count_free(most: usize) -> usize {
    (0..limit()).rev().filter(is_free).take(most).count()
}

/// Leaves `count` descriptors free for a library that opens its own, and says how many are, up to
/// that. It closes spares if it must, and takes missing ones back if it can.
pub fn make_room(count: usize) -> usize {
    let mut stock = stock();
    let held = stock.spares.len();
    let total = held + count_free(count + stock.wanted - held);
    let kept = total.saturating_sub(count);
    stock.spares.truncate(kept);
    let new = (held..kept).map_while(|_| UnixDatagram::unbound().ok());
    stock.spares.extend(new);
    total.min(count)
}
