//! How a rank gets its slot in a peer's [tables](super::slots), before its first control message.
//!
//! A claim is the NIC's compare-and-swap of an owner word, which needs no call by the peer. A free
//! word holds the peer's stamp, so a claim changes nothing at the heir of a closed rank's queues.
//! Every answer carries the stamp as well, so a search notices a peer's end as a probe does.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use super::device::{Device, Update};
use super::mailbox::{Control, LANDED_SEQUEL, STAMP, Search};
use super::slots::{READY, REFUSED, REQUEST, SEQUEL, SEQUEL_BYTES, mark};
use super::state::{Nic, Owner, Task};
use crate::{AtomicOp, Error, Peer, Width};

/// A rank that waits for a peer's next table looks again after a quarter of the time so far, but
/// at most this. So a crowd of them costs a peer that computes next to nothing.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

impl<D: Device> Nic<D> {
    /// Sets out for the next candidate in the peer's table, or takes this rank's in a direct one.
    pub(super) fn aim(&mut self, peer: Peer, taken: u32) {
        let outbox = &mut self.links[peer].outbox;
        (outbox.slot, outbox.search) = match outbox.layout.candidate(self.rank, taken) {
            _ if outbox.layout.is_direct() => (self.rank, None),
            Some(slot) => (0, Some(Search::Claim { slot, taken })),
            None => (0, Some(Search::Look)),
        };
    }

    /// Starts a step, and says whether it could.
    #[cold]
    pub(super) fn start_search(&mut self, peer: Peer, search: Search) -> bool {
        let link = &self.links[peer];
        let (outbox, failed) = (&link.outbox, link.failure.is_some());
        let (remote, stamp) = (outbox.remote, outbox.state & STAMP);
        let mut task = Task::new(peer, Owner::Mail(Control::Search { failed }));
        match search {
            Search::Claim { slot, .. } => {
                task.signal = Some(((remote, outbox.layout.owner(slot)), mark(stamp, self.rank)));
                task.atomic = Some(Update {
                    width: Width::Bits64,
                    op: AtomicOp::CompareSwap,
                    compare: stamp,
                    repeatable: true,
                });
            }
            Search::Ask => task.signal = Some(((remote, REQUEST), stamp)),
            Search::Wait { due, .. } if Instant::now() < due => return false,
            Search::Look | Search::Wait { .. } | Search::Follow => {
                let landing = outbox.landing.location(LANDED_SEQUEL);
                task.transfer = Some((landing, (remote, SEQUEL), SEQUEL_BYTES));
                task.get = true;
            }
        }
        // SAFETY: the landing lasts as long as the transport.
        let started = unsafe { self.start(task) };
        self.links[peer].outbox.busy = started;
        started
    }

    /// Takes in the answer to a step that has ended well.
    #[cold]
    pub(super) fn advance_search(&mut self, peer: Peer) {
        let outbox = &self.links[peer].outbox;
        let (stamp, landing) = (outbox.state & STAMP, outbox.landing);
        let Some(search) = outbox.search else { return };
        let answer = match search {
            Search::Claim { .. } => outbox.fetched,
            Search::Ask => stamp,
            _ => self.landed(landing, LANDED_SEQUEL),
        };
        if answer & STAMP != stamp {
            self.fail_as_replaced(peer);
            self.links[peer].quiet = true;
            return;
        }
        let now = Instant::now();
        let wait = |since| Search::Wait {
            since,
            due: now + LONGEST_PAUSE.min((now - since) / 4),
        };
        let next = match search {
            // A claim that was sent twice finds its own mark.
            Search::Claim { slot, .. } if [stamp, mark(stamp, self.rank)].contains(&answer) => {
                let outbox = &mut self.links[peer].outbox;
                (outbox.slot, outbox.search) = (slot, None);
                return;
            }
            Search::Claim { taken, .. } => return self.aim(peer, taken + 1),
            Search::Follow => {
                let key = std::array::from_fn(|i| self.landed(landing, LANDED_SEQUEL + 8 + 8 * i));
                let outbox = &mut self.links[peer].outbox;
                (outbox.remote, outbox.layout) = (key, outbox.layout.next());
                return self.aim(peer, 0);
            }
            Search::Ask => wait(now),
            _ if answer & READY != 0 => Search::Follow,
            Search::Look => Search::Ask,
            Search::Wait { since, .. } => wait(since),
        };
        self.links[peer].outbox.search = Some(next);
        if matches!(search, Search::Wait { .. }) && answer & REFUSED != 0 {
            let cause = "it has no memory or registration left for more mailboxes";
            self.fail(peer, Error::Failed(cause.into()));
        }
    }
}
