//! How a rank on shared memory takes back a buffer that it has lent for writing.

#[path = "../../../transports/src/shm/permit.rs"]
mod permit;

use loom::sync::Arc;
use loom::thread;
use permit::Permit;

use crate::memory::atomic::AtomicU64;
use crate::memory::{self, atomic};
use crate::{check, spin};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recall {
    Withdrawn,
    Busy,
    Over,
}

/// With `reuses`, the lender first tries to give the only word to another loan.
#[test]
fn no_write_of_a_borrower_overlaps_what_follows_a_recall() {
    for reuses in [false, true] {
        check(move || {
            let (words, mut tickets) = (Arc::new([AtomicU64::default()]), 0);
            let buffer = memory::allocate(1, std::iter::empty());
            let (permit, theirs) = (
                Permit::issue(&*words, &mut tickets).unwrap(),
                Arc::clone(&words),
            );
            let borrower = thread::spawn(move || {
                let write = |piece| {
                    permit.while_open(&*theirs, piece == 2, || memory::write(buffer, piece))
                };
                write(1) && write(2)
            });
            let _ = reuses.then(|| Permit::issue(&*words, &mut tickets));
            let recall = spin(|| Some(permit.recall(&*words)).filter(|&it| it != Recall::Busy));
            assert_eq!(memory::read(buffer) == 2, recall == Recall::Over);
            memory::write(buffer, 3);
            assert_eq!(borrower.join().unwrap(), recall == Recall::Over);
        });
    }
}
