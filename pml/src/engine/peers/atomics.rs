//! Choosing the device whose atomics a window uses, and reaching through it the peers that are
//! linked by another.

use taglane_transports::Peer;

use super::table::Peers;

impl Peers {
    /// The one network that links this rank to those of `members` that are not on its host, if it
    /// has atomics that can make all others. The members must be connected.
    pub fn atomic_device(&self, members: impl Iterator<Item = Peer>) -> Option<usize> {
        let devices = self.endpoint.devices();
        let linked = members.filter_map(|peer| Some(self.find(peer)?.device()));
        let mut networks = linked.filter(|&device| !devices[device].capabilities().mapped);
        let device = networks.next()?;
        let is_able = devices[device].capabilities().atomics.is_universal();
        let is_allowed = self.endpoint.settings().device_atomics;
        (is_able && is_allowed && networks.all(|other| other == device)).then_some(device)
    }

    /// Connects a device to a peer that is linked by another, or to this rank. Says whether it is.
    pub fn connect_for_atomics(&mut self, device: usize, peer: Peer) -> bool {
        // A transport connects once, so a failure is remembered too.
        if let Some(&is_connected) = self.device_at(device).unlinked().get(&peer) {
            return is_connected;
        }
        let address = match peer == self.rank() {
            true => Some(self.device_at(device).address()),
            false => (self.address_of(peer).ok())
                .and_then(|address| self.endpoint.address_on(device, peer, &address)),
        };
        let transport = self.device_at(device).transport();
        let is_connected = address.is_some_and(|address| {
            let reached = transport.reach(peer, &address);
            (reached.and_then(|()| transport.connect(peer, &address))).is_ok()
        });
        self.device_at(device).unlinked().insert(peer, is_connected);
        is_connected
    }
}
