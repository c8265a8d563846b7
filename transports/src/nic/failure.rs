//! How a peer's end is noticed and reported.

use std::time::{Duration, Instant};

use super::device::Device;
use super::state::Nic;
use crate::{Error, Event, Peer};

/// A peer is probed after an eighth of the time that it has been unused, within these bounds: a
/// death is noticed soon, and a long wait costs the network next to nothing.
const PROBE_INTERVAL: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(2));
/// The most that one check adds to the clocks. Time in which this rank did not poll says nothing
/// about its peers.
const LONGEST_TICK: Duration = Duration::from_millis(250);
/// How long a failed peer's puts may stay silent before their failure is reported. It is enough to
/// send a full queue of the longest commands at either device's speed.
pub(super) const DRAIN: Duration = Duration::from_secs(1);

impl<D: Device> Nic<D> {
    /// Gives up on a peer, unless its mailbox has a better explanation.
    #[cold]
    pub(super) fn fail(&mut self, peer: Peer, error: Error) {
        self.read_mailbox(peer);
        self.cut(peer, error);
    }

    /// Stops all traffic with a peer. It is reported once its tasks have ended.
    pub(super) fn cut(&mut self, peer: Peer, error: Error) {
        if !self.mail.close(peer) {
            return;
        }
        match self.links.get_mut(peer) {
            Some(link) => {
                self.device.cut(&link.path);
                link.quiet = error == Error::Left;
                link.failure = Some(error);
                link.watch.answered();
                self.departing.push(peer);
            }
            None => {
                self.mail.declare_quiet(peer);
                self.events.push(Event::PeerGone(peer, error));
            }
        }
    }

    /// Reports the failed peers whose tasks have ended, unless one may be alive and still writing
    /// to the caller's memory. Such a peer is probed until it has stopped, or has proved dead.
    pub(super) fn report_departures(&mut self) {
        self.departing.retain(|&peer| {
            let link = &mut self.links[peer];
            if link.unfinished == 0 {
                self.mail.declare_quiet(peer);
            }
            if link.tasks > 0 || !link.quiet && self.locals.is_exposed() {
                return true;
            }
            link.quiet = true;
            let gone = link.failure.clone().map(|e| Event::PeerGone(peer, e));
            self.events.extend(gone);
            false
        });
    }

    /// Advances every link's clocks, probes the quiet ones and gives up on the silent ones.
    pub(super) fn watch_links(&mut self) {
        let now = Instant::now();
        let tick = (now - std::mem::replace(&mut self.checked, now)).min(LONGEST_TICK);
        let mut index = 0;
        while let Some(peer) = self.links.nth(index) {
            index += 1;
            self.read_mailbox(peer);
            let link = &mut self.links[peer];
            let watch = &mut link.watch;
            watch.unused += tick;
            watch.unheard += tick;
            if link.in_flight > 0 {
                watch.stalled += tick;
            }
            let interval = (watch.unused / 8).clamp(PROBE_INTERVAL.0, PROBE_INTERVAL.1);
            if link.failure.is_some() {
                if link.in_flight > 0 && watch.stalled > DRAIN {
                    watch.answered();
                    self.abandon(peer);
                } else if !link.quiet && link.tasks == 0 && watch.unheard >= PROBE_INTERVAL.0 {
                    link.outbox.probe = true;
                    self.send_mail(peer);
                }
            } else if watch.stalled > self.peer_timeout {
                let silence = format!("its NIC did not answer for {:?}", self.peer_timeout);
                self.fail(peer, Error::Failed(silence));
                self.abandon(peer);
            } else if link.in_flight == 0 && watch.unheard >= interval {
                link.outbox.probe = true;
                self.send_mail(peer);
            }
        }
    }
}
