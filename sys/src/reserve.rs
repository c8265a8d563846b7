//! A few descriptors held back, so that a program that has used up its own can still connect.

use std::io;
use std::ops::Deref;
use std::os::unix::net::UnixDatagram;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Errno, errno};

/// The most that a connection has open at once is two: a socket, and the file that came over it.
/// The third is for a second worker that connects at the same moment.
const SPARES: usize = 3;

struct Stock {
    claims: usize,
    spares: Vec<UnixDatagram>,
}

static STOCK: Mutex<Stock> = Mutex::new(Stock {
    claims: 0,
    spares: Vec::new(),
});

fn stock() -> MutexGuard<'static, Stock> {
    STOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes back any spare that is missing, if the process has a descriptor free.
pub fn refill() {
    let mut stock = stock();
    while stock.claims > 0 && stock.spares.len() < SPARES {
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
        stock().claims += 1;
        refill();
        Self(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut stock = stock();
        stock.claims -= 1;
        if stock.claims == 0 {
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
        if self.loan.is_none() {
            return Some(self.value);
        }
        None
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
