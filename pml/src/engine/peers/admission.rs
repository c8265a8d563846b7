//! How guests come and go.
//!
//! Two processes admit each other before either opens a context that has both, and stay admitted
//! while one is open. They free that context at different times, and may meet again. So they
//! disconnect only by agreement:
//!
//! | A rank | Does this |
//! |---|---|
//! | Frees its last context with a guest that is connected | Offers to disconnect |
//! | Opens a context with such a guest | Tells it so, which turns down any offer made before |
//! | Has made an offer and got one | Says goodbye |
//! | Has no context with a guest that has said goodbye or died | Frees all that it kept for it |
//!
//! Both count the contexts that they have opened together, and an offer holds only for its count. A
//! rank that has made one opens no context with that guest until it is turned down or both are free.

use taglane_tag::Rank;
use taglane_transports::{Identity, Peer};

use super::backlog::Control;
use super::channel::wire::Violation;
use super::endpoint::Endpoint;
use super::guests::{Guest, Registry, Source, Stage};
use super::table::Peers;
use crate::error::{Error, Result};

// Admitting.
impl Peers {
    /// Readies this rank for guests, while its address is still the one that it first published.
    pub fn expect_guests(&mut self, registry: Box<dyn Registry>) {
        self.guests.registry = Some((registry, Some(self.device_count())));
    }

    fn guest(&self, peer: Peer) -> Option<&Guest> {
        (self.guests.table).get(peer.checked_sub(self.size())? as usize)
    }

    fn guest_mut(&mut self, peer: Peer) -> Option<&mut Guest> {
        let index = peer.checked_sub(self.size())?;
        self.guests.table.get_mut(index as usize)
    }

    /// Who a number stands for, if that is a guest.
    pub fn identity(&self, peer: Peer) -> Option<Identity> {
        self.guest(peer).map(|guest| guest.identity)
    }

    /// Whether a number is that of a rank of the job or of a guest.
    pub fn is_peer(&self, peer: Peer) -> bool {
        peer < self.size() || self.guest(peer).is_some()
    }

    /// Each guest's number and identity.
    pub fn guests(&self) -> impl Iterator<Item = (Peer, Identity)> {
        let all = self.guests.table.iter();
        all.map(|(index, guest)| (self.size() + index as Peer, guest.identity))
    }

    pub fn is_admitted(&self, identity: Identity) -> bool {
        self.guests.numbers.contains_key(&identity)
    }

    /// Whether a process cannot be admitted yet, because it is on its way out.
    pub fn is_leaving(&self, identity: Identity) -> bool {
        self.guests.numbers.get(&identity).is_some_and(|&peer| {
            let is_gone = self.faults().gone(peer).is_some();
            (self.guest(peer))
                .is_some_and(|it| it.contexts == 0 && (is_gone || it.stage != Stage::Staying))
        })
    }

    /// The number of a process that is not leaving. It is admitted if it has none.
    pub fn admit(&mut self, identity: Identity) -> Result<Peer> {
        if self.endpoint.config().job == Some(identity.job) {
            return Ok(identity.rank);
        }
        if let Some(&peer) = self.guests.numbers.get(&identity) {
            return Ok(peer);
        }
        let peer = self.size() + self.guests.table.vacant_key() as Peer;
        Rank::new(peer)?;
        let source = self.find_source(peer, identity)?;
        self.guests.table.insert(Guest {
            identity,
            source,
            contexts: 0,
            opened: 0,
            has_offered: false,
            stage: Stage::Staying,
        });
        self.guests.numbers.insert(identity, peer);
        self.links.admit(peer);
        Ok(peer)
    }

    /// Makes a guest known to the device that will reach it. If shared memory does not, the guest
    /// finds the same, and so both open their networks and publish them before either connects.
    fn find_source(&mut self, peer: Peer, identity: Identity) -> Result<Source> {
        let unexpected = || Error::Invalid("this job cannot meet processes of others".into());
        let (registry, first_devices) = self.guests.registry.as_mut().ok_or_else(unexpected)?;
        let (endpoint, address) = (&mut self.endpoint, registry.first_address(identity)?);
        let route = |endpoint: &mut Endpoint| match endpoint.route(peer, Some(identity), &address) {
            Ok((device, _)) => Ok(Some(endpoint.devices()[device].capabilities().mapped)),
            Err(Error::Unreachable { .. }) => Ok(None),
            Err(error) => Err(error),
        };
        if route(endpoint)? == Some(true) {
            return Ok(Source::Kept(address.into()));
        }
        endpoint.open_networks();
        if first_devices.is_some_and(|count| count != endpoint.devices().len()) {
            registry.publish_later(&endpoint.address())?;
            *first_devices = None;
        }
        // Its greeting may come before this rank has needed its later address.
        for device in endpoint.devices_mut() {
            let _ = device.transport().admit(peer, identity);
        }
        Ok(route(endpoint)?.map_or(Source::Later, |_| Source::First))
    }

    /// The address by which to connect to a peer, if it is a guest.
    pub(super) fn guest_address(&mut self, peer: Peer) -> Option<Result<Vec<u8>>> {
        let guest = (self.guests.table).get(peer.checked_sub(self.size())? as usize)?;
        let (registry, _) = self.guests.registry.as_mut()?;
        Some(match &guest.source {
            Source::Kept(address) => Ok(address.to_vec()),
            Source::First => registry.first_address(guest.identity),
            // One that could open no network has no later address, and the first shows that.
            Source::Later => (registry.later_address(guest.identity))
                .or_else(|_| registry.first_address(guest.identity)),
        })
    }

    /// Counts a context that has been opened with a peer.
    pub fn hold(&mut self, peer: Peer) {
        if let Some(guest) = self.guest_mut(peer) {
            (guest.contexts, guest.opened) = (guest.contexts + 1, guest.opened + 1);
            guest.has_offered = false;
            self.tell(peer, false);
        }
    }
}

// Naming. A peer's number means nothing in another job, so a packet that speaks of a third process
// has its name: its rank in the low bits, and above them one more than its job, if that is known.
impl Peers {
    /// The name by which every process knows a peer, or this rank.
    pub fn name(&self, peer: Peer) -> u64 {
        let (job, rank) = match self.identity(peer) {
            Some(Identity { job, rank }) => (Some(job), rank),
            None => (self.endpoint.config().job, peer),
        };
        job.map_or(0, |job| u64::from(job) + 1) << RANK_BITS | u64::from(rank)
    }

    /// This rank's number for a name, if that is of its job or of a guest.
    pub fn named(&self, name: u64) -> Option<Peer> {
        let (job, rank) = split_name(name);
        if job == self.endpoint.config().job.map(u64::from) {
            return (rank < self.size()).then_some(rank);
        }
        let job = job?.try_into().ok()?;
        self.guests.numbers.get(&Identity { job, rank }).copied()
    }

    /// A name in words that hold for any process that may read them.
    pub fn describe(&self, name: u64) -> String {
        match split_name(name) {
            (Some(job), rank) if !self.guests.table.is_empty() => {
                format!("rank {rank} of job {job}")
            }
            (_, rank) => format!("rank {rank}"),
        }
    }
}

/// As many as leave room for any job.
const RANK_BITS: u32 = 31;

fn split_name(name: u64) -> (Option<u64>, u32) {
    let rank = name % (1 << RANK_BITS);
    ((name >> RANK_BITS).checked_sub(1), rank as u32)
}

// Disconnecting.
impl Peers {
    /// Counts a context with a peer that has been freed.
    pub fn release(&mut self, peer: Peer) {
        if let Some(guest) = self.guest_mut(peer) {
            guest.contexts -= 1;
            self.offer_if_unused(peer);
        }
    }

    fn offer_if_unused(&mut self, peer: Peer) {
        let is_open = self.find(peer).is_some_and(|link| link.is_open());
        let Some(guest) = self.guest_mut(peer).filter(|it| it.contexts == 0) else {
            return;
        };
        let offers = guest.stage == Stage::Staying && is_open;
        if offers || guest.stage == Stage::Offered {
            guest.stage = match guest.has_offered {
                true => Stage::Agreed,
                false => Stage::Offered,
            };
        }
        self.guests.changed.insert(peer);
        if offers {
            self.tell(peer, true);
        }
    }

    /// Takes in how many contexts a guest has opened with this rank, and whether it offers to
    /// disconnect after those.
    pub fn handle_contexts(
        &mut self,
        peer: Peer,
        opened: u64,
        offers: bool,
    ) -> Result<(), Violation> {
        let guest = self.guest_mut(peer);
        let guest = guest.ok_or(Violation("a rank of this job acted as a guest"))?;
        if offers && opened == guest.opened {
            guest.has_offered = true;
            self.offer_if_unused(peer);
        } else if offers {
            // This rank may have had no link by which to tell it of the newer context.
            self.tell(peer, false);
        } else if opened > guest.opened && guest.stage == Stage::Offered {
            guest.stage = Stage::Staying;
        }
        Ok(())
    }

    fn tell(&mut self, peer: Peer, offers: bool) {
        if let Some((guest, link)) = self.guest(peer).zip(self.find(peer))
            && !link.has_said_goodbye()
        {
            self.queue_control(peer, Control::Contexts(guest.opened, offers));
        }
    }

    /// Says goodbye to the guests that have agreed or failed, and have no context. Gives all those,
    /// which stay listed until they are [dismissed](Self::dismiss).
    pub fn disconnect_guests(&mut self) -> Vec<Peer> {
        let mut disconnected = Vec::new();
        for peer in std::mem::take(&mut self.guests.changed) {
            let is_gone = self.faults().gone(peer).is_some();
            let is_leaving = |it: &&Guest| {
                it.contexts == 0
                    && (is_gone || !matches!(it.stage, Stage::Staying | Stage::Offered))
            };
            let Some(stage) = self.guest(peer).filter(is_leaving).map(|it| it.stage) else {
                continue;
            };
            self.guests.changed.insert(peer);
            if !is_gone {
                // The goodbye must not overtake this rank's own offer.
                let link = self.link(peer);
                if link.backlog().control().is_some() || link.has_operations() {
                    continue;
                }
                self.fail(peer, Error::left(peer, None));
            }
            // Leaving the backlog writes to its inbox, which the goodbye gives back.
            if self.backlogged.contains(&peer) {
                continue;
            }
            if stage != Stage::Disconnected {
                (self.guest_mut(peer).into_iter()).for_each(|it| it.stage = Stage::Disconnected);
                for device in self.endpoint.devices_mut() {
                    device.transport().disconnect(peer);
                }
            }
            disconnected.push(peer);
        }
        disconnected
    }

    /// Frees the link and the number of a guest that has been disconnected, if no device needs them
    /// any more. The parts above must have nothing of it left. Says whether it did.
    pub fn dismiss(&mut self, peer: Peer) -> bool {
        let is_free = self.remove_link(peer);
        if is_free {
            let index = (peer - self.size()) as usize;
            let guest = self.guests.table.remove(index);
            self.guests.numbers.remove(&guest.identity);
            self.guests.changed.remove(&peer);
        }
        is_free
    }
}
