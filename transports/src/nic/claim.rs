//! How a rank gets its slot in a peer's [tables](super::slots), before its first control message.
//!
//! A claim is the NIC's compare-and-swap of an owner word, which needs no call by the peer. A free
//! word holds the peer's stamp, so a claim changes nothing at the heir of a closed rank's queues.
//! Every answer carries the stamp as well, so a search notices a peer's end as a probe does.
//!
//! A rank that is refused a slot has no receipt to probe, yet the peer may hold its keys, which
//! travel by other ways too. So it *resigns* in a word that all such ranks share, and the peer gives
//! it up and says in another word when it has stopped writing. A rank takes the first word only if
//! that is as it saw it a probe interval ago, which leaves each holder time to hear its answer.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use super::device::{Device, Update};
use super::mailbox::{Control, LANDED_SEQUEL, STAMP, Search};
use super::slots::{
    ASKED, DISMISSED, READY, REFUSED, REQUEST, RESIGNED, SEQUEL, SEQUEL_BYTES, mark,
};
use super::state::{Nic, Owner, Task};
use crate::{Error, Peer};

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
                task.atomic = Some(Update::replacing(stamp));
            }
            Search::Ask => {
                task.signal = Some(((remote, REQUEST), stamp | ASKED));
                task.atomic = Some(Update::replacing(stamp));
            }
            Search::Resign { seen } => {
                task.signal = Some(((outbox.first, RESIGNED), mark(stamp, self.rank)));
                task.atomic = Some(Update::replacing(seen));
            }
            Search::Hear { .. } => {
                let landing = outbox.landing.location(LANDED_SEQUEL);
                task.transfer = Some((landing, (outbox.first, DISMISSED), 8));
                task.get = true;
            }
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
            Search::Claim { .. } | Search::Ask | Search::Resign { .. } => outbox.fetched,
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
            Search::Resign { .. } => Search::Hear { seen: answer },
            Search::Hear { seen } => {
                let link = &mut self.links[peer];
                link.quiet |= answer == mark(stamp, self.rank);
                link.outbox.probe = false;
                Search::Resign { seen }
            }
            _ if answer & READY != 0 => Search::Follow,
            Search::Look => Search::Ask,
            Search::Wait { .. } if answer & REFUSED != 0 => Search::Resign { seen: stamp },
            Search::Wait { since, .. } => wait(since),
        };
        self.links[peer].outbox.search = Some(next);
        if let (Search::Wait { .. }, Search::Resign { .. }) = (search, next) {
            let cause = "it has no memory or registration left for more mailboxes";
            self.fail(peer, Error::Failed(cause.into()));
        }
    }

    /// Gives up the rank that has resigned, and answers it once nothing is in flight to it.
    pub(super) fn serve_resignation(&mut self) {
        if let Some(peer) = self.mail.slots.resigned() {
            let cause = "it gave up on this rank, which could not register a mailbox for it";
            self.fail(peer, Error::Failed(cause.into()));
            if self.mail.is_quiet(peer) {
                self.mail.slots.dismiss(peer);
            }
        }
    }
}
