//! Pairing an object with its remote end on a peer, and closing the channel between them.
//!
//! ```text
//! opening   OFFER(name, parameters, keys) ->   <- OFFER(name, parameters, keys)
//! closing   flush, CLOSE ->                    <- flush, CLOSE
//! ```
//!
//! Neither end waits to send its offer, so channels may be opened in any order. Those of one name
//! pair oldest first. `CLOSE` promises that the sender's accesses have all ended and that none
//! follows. An end that was shown its peer's caller's memory answers `CLOSE` by itself, because
//! that caller is waiting. Any other keeps the mappings, which it may have lent, until it closes.
//!
//! An end that closes before it is paired says `WITHDRAW` instead. An offer that is withdrawn, or
//! whose communicator has been freed, is answered with `CLOSE` at once, so that its memory can go.
//! A withdrawn one keeps its turn, and the end that takes it starts closed and sends no offer.

use taglane_request::Id;
use taglane_tag::{Context, Tag};
use taglane_transports::Peer;

use super::state::{Channel, Closing, RemoteOffer, Rma, SecondImports, Stage};
use super::types::{Access, Name, Offer, Purpose, RemoteEnd, RemoteMemory};
use crate::engine::peers::{Imported, Peers};
use crate::error::{Error, Result};

// Opening.
impl Rma<'_> {
    /// Opens a channel to a rank of a context. It pairs during later calls.
    pub fn open_channel(
        &mut self,
        context: Context,
        rank: u32,
        tag: Tag,
        offer: Offer<'_>,
    ) -> Result<Id> {
        self.parts.requests.check_open()?;
        let contexts = self.parts.matcher.contexts();
        let Some((peer, envelope)) = contexts.address(context, rank, tag) else {
            let size = contexts.members(context).size();
            return Err(Error::NoSuchRank { rank, size });
        };
        self.parts.peers.connect(peer)?;
        let named = |purpose| Name::new(context, envelope.epoch, tag, purpose);
        let wanted = named(offer.purpose.opposite());
        let id = self.add_channel(peer, wanted, offer)?;
        let queues = self.state.of(peer);
        let place = queues.unexpected.iter().position(|o| o.name == wanted);
        match place.and_then(|place| queues.unexpected.remove(place)) {
            Some(theirs) if theirs.withdrawn => self.handle_close(id),
            Some(theirs) => {
                self.queue_offer(peer, id, named(offer.purpose), offer);
                self.pair(id, theirs);
            }
            None => {
                queues.unpaired.push_back(id);
                self.queue_offer(peer, id, named(offer.purpose), offer);
            }
        }
        Ok(id)
    }

    /// Records a channel whose remote end's offer will have the name `wanted`.
    pub(super) fn add_channel(&mut self, peer: Peer, wanted: Name, offer: Offer<'_>) -> Result<Id> {
        let channel = self.state.channels.insert(Channel {
            peer,
            wanted,
            data: offer.data,
            words: offer.words,
            remote: None,
            imports: [None, None],
            trigger: Default::default(),
            flow: Default::default(),
            closing: Closing::default(),
            atomics: Default::default(),
        });
        let id = channel.map_err(Error::no_memory)?;
        for region in [offer.data, offer.words].into_iter().flatten() {
            self.hold_region(region);
        }
        Ok(id)
    }

    pub(super) fn handle_offer(&mut self, peer: Peer, theirs: RemoteOffer) {
        let (name, contexts) = (theirs.name, self.parts.matcher.contexts());
        let is_stale = contexts.has_freed(name.context(), peer, name.epoch());
        let is_named = |&id: &Id| (self.state.channels.get(id)).is_some_and(|c| c.wanted == name);
        let place = (self.state.find(peer)).and_then(|q| q.unpaired.iter().position(is_named));
        match place.and_then(|place| self.state.of(peer).unpaired.remove(place)) {
            Some(id) => self.pair(id, theirs),
            None if is_stale => self.queue_refusal(peer, theirs.id),
            None if name.purpose() == Purpose::Lookup => self.handle_lookup(peer, theirs),
            None => self.state.of(peer).unexpected.push_back(theirs),
        }
    }

    pub(super) fn handle_withdrawal(&mut self, peer: Peer, theirs: u64) {
        let mut unexpected = self.state.of(peer).unexpected.iter_mut();
        if let Some(offer) = unexpected.rfind(|offer| offer.id == theirs && !offer.withdrawn) {
            (offer.withdrawn, offer.keys) = (true, Default::default());
            return self.queue_refusal(peer, theirs);
        }
        // This rank's offer or refusal crossed the withdrawal on its way.
        let is_paired =
            |c: &Channel| c.peer == peer && c.remote.is_some_and(|end| end.id == theirs);
        if let Some(&id) = self.channels_where(is_paired).first() {
            self.handle_close(id);
        }
    }

    /// Refuses the offers that wait in a context that has just been freed.
    pub fn refuse_offers(&mut self, context: Context, members: impl Iterator<Item = Peer>) {
        for peer in members {
            while let Some(queues) = self.state.find(peer)
                && let Some(place) =
                    (queues.unexpected.iter()).position(|o| o.name.context() == context)
                && let Some(offer) = self.state.of(peer).unexpected.remove(place)
            {
                if !offer.withdrawn {
                    self.queue_refusal(peer, offer.id);
                }
            }
        }
    }

    pub(super) fn pair(&mut self, id: Id, theirs: RemoteOffer) {
        let (second, lens, one_region) = (self.second_device(id), theirs.lens, theirs.one_region);
        let (channel, peers) = (&mut self.state.channels[id], &mut self.parts.peers);
        let peer = channel.peer;
        let needed = [lens[0].max(lens[1] * usize::from(one_region)), lens[1]];
        let import = |peers: &mut Peers, device, keys: &[Vec<u8>; 2]| {
            [0, 1].map(|which| {
                peers
                    .device_at(device)
                    .import(peer, &keys[which], needed[which])
            })
        };
        let linked = peers.link(peer).device();
        channel.imports = import(peers, linked, &theirs.keys);
        channel.atomics.imports = second.map(|device| {
            let has_keys = theirs.second_keys.iter().any(|key| !key.is_empty());
            let regions = match has_keys && peers.connect_for_atomics(device, peer) {
                true => import(peers, device, &theirs.second_keys),
                false => [None, None],
            };
            SecondImports {
                device,
                one_region,
                regions,
            }
        });
        let memory = |which: usize| RemoteMemory {
            len: lens[which],
            remote: (channel.imports[which * usize::from(!one_region)].as_ref())
                .map(Imported::remote),
        };
        channel.remote = Some(RemoteEnd {
            parameters: theirs.parameters,
            foreign: theirs.foreign,
            data: memory(0),
            words: memory(1),
            id: theirs.id,
            skew: memory(0)
                .mapped()
                .map_or(theirs.skew, |data| data.addr() % 8),
        });
        self.advance_closing(id);
    }

    /// The other end of a channel once its offer has come, or why it never will.
    pub fn remote_end(&self, id: Id) -> Option<Result<RemoteEnd>> {
        (self.state.channels[id].remote.map(Ok)).or_else(|| self.check_channel(id).err().map(Err))
    }

    /// An error if nothing more can be sent through a channel, and nothing more will come.
    #[inline(always)]
    pub fn check_channel(&self, id: Id) -> Result<()> {
        let channel = &self.state.channels[id];
        let is_gone = (self.parts.peers.find(channel.peer)).is_none_or(|link| link.is_closed());
        match channel.closing.received || self.parts.requests.is_closed() || is_gone {
            true => Err(why_broken(self.parts, channel)),
            false => Ok(()),
        }
    }

    /// Gives up on a channel's peer, which has broken the protocol of its front.
    #[cold]
    pub fn reject_remote_end(&mut self, id: Id, why: &str) -> Error {
        let peer = self.state.channels[id].peer;
        self.parts.peers.reject(peer, why);
        (self.parts.peers.faults().gone(peer).cloned()).expect("it has just been given up")
    }

    /// Gives up on a peer that waits for a message which this rank could not send, so that it gets
    /// an error instead. Telling it so takes no memory.
    #[cold]
    pub fn give_up(&mut self, peer: Peer, why: &Error) {
        let peers = &mut self.parts.peers;
        let is_sound = peers.find(peer).is_some() && peers.faults().failure(peer).is_none();
        if is_sound && !self.parts.requests.is_closed() {
            let cause = format!("it could not be sent a message that it waits for: {why}");
            peers.give_up(peer, Error::lost(peer, cause));
        }
    }

    fn channels_where(&self, chosen: impl Fn(&Channel) -> bool) -> Vec<Id> {
        let all = self.state.channels.iter();
        all.filter_map(|(id, channel)| chosen(channel).then_some(id))
            .collect()
    }
}

#[cold]
fn why_broken(parts: &crate::engine::proto::Parts, channel: &Channel) -> Error {
    channel.flow.reported.set(true);
    match parts.peers.faults().gone(channel.peer) {
        _ if parts.requests.is_closed() => Error::Closed,
        Some(error) if !channel.closing.received => error.clone(),
        _ if channel.wanted.purpose() == Purpose::Attached => Error::Invalid(format!(
            "the access is outside the regions that rank {} has attached",
            channel.peer
        )),
        _ => Error::PeerClosed { rank: channel.peer },
    }
}

// Closing.
impl Rma<'_> {
    /// Ends a channel for its front, which must not use it or its mappings again. The peer is told
    /// after the channel's accesses have ended.
    pub fn close_channel(&mut self, id: Id) {
        self.state.channels[id].closing.requested = true;
        self.advance_closing(id);
    }

    /// Whether every put of a channel has been delivered, once that is known after a flush.
    pub fn delivery(&self, id: Id) -> Option<Result<()>> {
        let channel = &self.state.channels[id];
        match self.unreported_losses(channel) {
            _ if channel.flow.pending > 0 => None,
            0 => Some(Ok(())),
            // Whether the peer had left is known only once all that it sent has been read.
            _ => (self.parts.peers.faults().gone(channel.peer))
                .and_then(|_| self.channel_outcome(id)),
        }
    }

    /// Once a closed channel has nothing left to do but wait for its remote end, whether its peer
    /// has died.
    pub fn close_outcome(&self, id: Id, peer: Peer) -> Option<Result<()>> {
        let (channel, peers) = (self.state.channels.get(id), &self.parts.peers);
        let busy = channel.is_some_and(|channel| channel.flow.pending > 0)
            || peers.find(peer).is_some_and(|link| link.has_operations());
        (!busy).then(|| peers.faults().death(peer).cloned().map_or(Ok(()), Err))
    }

    pub(super) fn handle_close(&mut self, id: Id) {
        let channel = &mut self.state.channels[id];
        channel.closing.received = true;
        let (peer, name) = (channel.peer, channel.wanted);
        if channel.remote.is_none() {
            self.state.of(peer).unpaired.retain(|&other| other != id);
        }
        if name.purpose() == Purpose::Window {
            self.state.closed_windows.push((peer, name));
            self.parts.peers.request_dispatch();
        }
        self.advance_closing(id);
    }

    /// Takes whichever steps of closing have become due.
    pub(super) fn advance_closing(&mut self, id: Id) {
        let channel = &self.state.channels[id];
        let (peer, closing) = (channel.peer, channel.closing);
        let (remote, data) = (channel.remote, channel.data);
        if !(closing.requested || closing.received) {
            return;
        }
        self.state.of(peer).triggered.retain(|&other| other != id);
        let is_awaited = closing.received && remote.is_some_and(|end| end.foreign);
        let is_mute = self.parts.peers.link(peer).is_closed() || self.parts.requests.is_closed();
        if (closing.requested || is_awaited) && !closing.sent && !is_mute {
            self.state.channels[id].closing.sent = true;
            if remote.is_some() {
                self.enqueue(id, &Access::EMPTY, Stage::Flush);
                self.enqueue(id, &Access::EMPTY, Stage::Close);
            } else if !closing.received {
                self.queue_withdrawal(peer, id);
            }
        }
        // A peer says goodbye only when its accesses have ended, so the caller's memory is free
        // then. Slots that the peer has mapped are not, since its program may still borrow them.
        let is_free = closing.received
            || self.parts.peers.faults().is_quiesced(peer)
            || data.is_some_and(|region| region.foreign) && self.has_peer_left(peer);
        if closing.requested && is_free && self.state.channels[id].flow.pending == 0 {
            self.destroy_channel(id);
        }
    }

    fn destroy_channel(&mut self, id: Id) {
        let channel = self.state.channels.remove(id).expect("the channel is open");
        for _ in 0..self.unreported_losses(&channel) {
            self.parts.requests.note_undelivered(channel.peer);
        }
        for imported in channel.imports.into_iter().flatten() {
            self.parts.peers.device(channel.peer).unimport(imported);
        }
        self.close_imports(channel.atomics.imports);
        for region in [channel.data, channel.words].into_iter().flatten() {
            self.drop_region(region);
        }
    }

    pub(super) fn close_imports(&mut self, imports: Option<SecondImports>) {
        if let Some(SecondImports {
            device, regions, ..
        }) = imports
        {
            for imported in regions.into_iter().flatten() {
                self.parts.peers.device_at(device).unimport(imported);
            }
        }
    }

    fn has_peer_left(&self, peer: Peer) -> bool {
        (self.parts.peers.faults().gone(peer)).is_some_and(Error::is_close)
    }

    /// Ends what waits for a peer that is gone.
    #[cold]
    pub fn fail_peer(&mut self, peer: Peer, error: &Error) {
        if self.state.find(peer).is_none() {
            return;
        }
        let queues = self.state.of(peer);
        queues.pairing.clear();
        queues.advisories.clear();
        queues.owed.answers.clear();
        queues.owed.fetched.clear();
        queues.owed.asked.clear();
        queues.triggered.clear();
        queues.emulating.clear();
        for number in queues.retired..queues.retired + queues.accesses.len() as u64 {
            if matches!(self.started(peer, number).stage, Stage::Emulated(_)) {
                self.end_access(peer, number, Some(error.clone()));
            }
        }
        for id in self.channels_where(|channel| channel.peer == peer) {
            self.advance_closing(id);
        }
    }

    /// How many of a channel's puts have failed without its user's knowledge.
    fn unreported_losses(&self, channel: &Channel) -> usize {
        let (flow, closing, peer) = (&channel.flow, channel.closing, channel.peer);
        // A peer that has taken all it wanted may leave before a flush of that can be answered.
        let is_doubtful = flow.unconfirmed && !closing.received && !self.has_peer_left(peer);
        match flow.reported.get() {
            true => 0,
            false => flow.lost_puts.max(is_doubtful.into()),
        }
    }

    /// At shutdown, counts the puts and slots that have failed unseen or are still under way.
    pub fn count_lost_puts(&mut self) {
        let (channels, mut lost) = (&self.state.channels, Vec::new());
        for (_, channel) in channels.iter() {
            let count = self.unreported_losses(channel);
            lost.extend(std::iter::repeat_n(channel.peer, count));
        }
        for (peer, queues) in self.state.all_queues() {
            let undelivered = (queues.accesses.iter()).filter(|a| a.is_undelivered(channels));
            lost.extend(undelivered.map(|_| peer));
        }
        (lost.into_iter()).for_each(|peer| self.parts.requests.note_undelivered(peer));
    }

    /// Makes every put land before the engine says goodbye, and sets off no more.
    pub fn flush_all(&mut self) {
        for id in self.channels_where(|channel| channel.flow.unflushed || channel.flow.pending > 0)
        {
            self.enqueue(id, &Access::EMPTY, Stage::Flush);
        }
        (self.state.queues.iter_mut().flatten()).for_each(|queues| queues.triggered.clear());
    }
}
