//! Telling a long yield to the job's own ranks from one to a task that never yields.
//!
//! Where a host has more ranks than cores, those that share this core mostly work as long as this one
//! does. Sleeping gains nothing on them, and leaves a core idle until each wake-up has arrived.

use std::time::Duration;

use taglane_sys::process::{processor_count, processor_time};

use crate::engine::peers::Peers;

/// Ranks are spread and loaded unevenly, so each may take this many times as long as this one.
const UNEVENNESS: u32 = 2;

#[derive(Debug, Default)]
pub(super) struct Siblings {
    /// How many other ranks a core has, unless a long yield has come since they were counted.
    counted: Option<u32>,
    /// The processor time of this process at the last long yield.
    worked: Duration,
}

impl Siblings {
    /// Counts the ranks that this one shares memory with, if that is due.
    pub fn count(&mut self, peers: &Peers) {
        self.counted.get_or_insert_with(|| {
            let others = peers.connected().iter().filter(|&&it| it != peers.rank());
            let local = others.filter(|&&peer| peers.find(peer).is_some_and(|it| it.is_mapped()));
            local.count() as u32 / processor_count()
        });
    }

    /// How much of a long yield the other ranks' work may account for.
    pub fn share(&mut self) -> Duration {
        self.share_at(processor_time())
    }

    fn share_at(&mut self, worked: Duration) -> Duration {
        let own = worked.saturating_sub(std::mem::replace(&mut self.worked, worked));
        own.saturating_mul(UNEVENNESS * self.counted.take().unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ranks_that_share_the_core_account_for_a_yield_and_only_by_new_work() {
        let mut siblings = Siblings::default();
        let shares = [(0, 5), (3, 6), (3, 6), (1, 8)].map(|(others, worked)| {
            siblings.counted = Some(others);
            siblings.share_at(Duration::from_millis(worked)).as_millis()
        });
        assert_eq!(shares, [0, 6, 0, 4]);
    }
}
