//! How packets move: from a rank's outgoing list to its target's incoming list, then to memory.
//!
//! One lock guards it all. Memory is touched only under that lock and only through a live region,
//! so nothing touches a region after its release, or after its transport is dropped.
#![allow(unsafe_code)]

use std::mem;
use std::ops::Range;
use std::ptr;

use fastrand::Rng;

use super::node::{Content, Link, Movement, Node, Packet};
use super::settings::Settings;
use crate::atomic::Old;
use crate::common::peers::PeerTable;
use crate::common::regions::Location;
use crate::{Atomic, Error, Event, Peer, Protection, Result, Token};

/// What is on a fabric now, and what has happened on it, over all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Live allocated regions.
    pub allocated: usize,
    /// Live registered regions.
    pub registered: usize,
    /// Imports that have not been forgotten.
    pub imported: usize,
    /// Connections made by open ranks, each direction counted.
    pub connections: usize,
    /// Operations and control messages on their way.
    pub in_flight: usize,
    /// Posts accepted so far.
    pub accepted: u64,
    /// Breaches of the contract so far that may have no other trace: an operation that met a
    /// released region, a second release or forget, a doorbell for a peer that is not connected.
    pub violations: u64,
}

/// Longer puts are never copied: a real device's bounce buffers are about this size.
const BUFFER_LIMIT: usize = 16 << 10;

pub struct Network {
    pub settings: Settings,
    pub totals: Counts,
    pub nodes: PeerTable<Node>,
    /// The pairs between which nothing passes, each in both orders.
    cuts: Vec<[Peer; 2]>,
    rng: Rng,
    serial: u64,
    /// Used copies of sources, kept so that a warm fabric allocates nothing.
    spare: Vec<Vec<u8>>,
}

impl Network {
    pub fn new(seed: u64, size: u32) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            settings: Settings::draw(&mut rng),
            totals: Counts::default(),
            nodes: PeerTable::new(size),
            cuts: Vec::new(),
            rng,
            serial: 0,
            spare: Vec::new(),
        }
    }

    pub fn node(&mut self, rank: Peer) -> &mut Node {
        self.nodes.entry(rank, Node::default)
    }

    /// How a rank ended, if it has. Asking costs an unused rank nothing.
    pub fn end_of(&self, rank: Peer) -> Option<&Error> {
        self.nodes.get(rank)?.end.as_ref()
    }

    /// Why nothing more can pass from `rank` to `peer`, if that is so.
    pub fn obstacle(&self, rank: Peer, peer: Peer) -> Option<Error> {
        let cut_off = || {
            self.end_of(rank)
                .map(|_| Error::Failed("this rank was killed".into()))
        };
        let cut = || {
            (self.cuts.contains(&[rank, peer])).then(|| Error::Failed("its link was cut".into()))
        };
        self.end_of(peer).cloned().or_else(cut_off).or_else(cut)
    }

    pub fn chance(&mut self, percent: u8) -> bool {
        percent > 0 && self.rng.u8(..100) < percent
    }

    fn delay(&mut self) -> u8 {
        self.rng.u8(..=self.settings.max_delay)
    }

    fn packet(
        &mut self,
        origin: Peer,
        target: Peer,
        token: Option<Token>,
        content: Content,
    ) -> Packet {
        self.serial += 1;
        Packet {
            origin,
            target,
            serial: self.serial,
            token,
            delay: self.delay(),
            content,
        }
    }

    /// Takes a packet from a rank. With no token, an operation is complete already.
    pub fn send(&mut self, origin: Peer, target: Peer, token: Option<Token>, content: Content) {
        let needs_origin = token.is_some() || !matches!(content, Content::Put(_));
        let packet = self.packet(origin, target, token, content);
        if needs_origin && self.chance(50) && self.settings.capabilities.unattended_limit == 0 {
            let node = self.node(origin);
            node.outgoing.push(packet);
            node.wake();
        } else {
            self.transmit(packet);
        }
    }

    /// Copies a put's source, after which the put may complete.
    pub fn buffer(&mut self, origin: Peer, put: &mut Movement) -> Result<()> {
        let mut copy = self.spare.pop().unwrap_or_default();
        copy.clear();
        if !put.left.is_empty() {
            copy.extend_from_slice(self.node(origin).source(put.local, put.left.end)?);
        }
        put.copy = Some(copy);
        Ok(())
    }

    fn transmit(&mut self, packet: Packet) {
        if let Some(error) = self.obstacle(packet.origin, packet.target) {
            return self.retire(packet, Err(error));
        }
        let is_unattended = self.settings.capabilities.unattended_gets
            && matches!(packet.content, Content::Get(_) | Content::Atomic(..));
        match is_unattended {
            true => self.node(packet.origin).receive(packet),
            false => self.node(packet.target).receive(packet),
        }
    }

    pub fn complete(&mut self, origin: Peer, token: Token, result: Result<()>) {
        let node = self.node(origin);
        node.events.push(Event::Completed(token, result));
        node.wake();
    }

    /// Ends a packet's journey, well or badly.
    fn retire(&mut self, packet: Packet, result: Result<()>) {
        let Packet {
            origin,
            target,
            token,
            content,
            ..
        } = packet;
        if matches!(result, Err(Error::Invalid(_))) && self.end_of(origin).is_none() {
            self.totals.violations += 1;
        }
        let node = self.node(origin);
        if let Some(link) = node.links.get_mut(target as usize) {
            match content {
                Content::Put(_) | Content::Get(_) | Content::Atomic(..) | Content::Flush => {
                    link.queued -= 1;
                    node.wake();
                }
                Content::Doorbell => link.clear(Link::NOTIFYING),
                Content::Greeting(_) | Content::Gone(_) => {}
            }
        }
        if let Some(token) = token {
            self.complete(origin, token, result);
        }
        if let Content::Put(Movement {
            copy: Some(copy), ..
        }) = content
        {
            self.spare.push(copy);
        }
    }

    pub fn progress(&mut self, rank: Peer, events: &mut Vec<Event>) {
        if self.node(rank).has_work() {
            self.drive_outgoing(rank);
            self.drive_incoming(rank);
            let node = self.node(rank);
            node.has_news = false;
            events.append(&mut node.events);
        }
    }

    fn drive_outgoing(&mut self, rank: Peer) {
        let mut packets = mem::take(&mut self.node(rank).outgoing);
        for at in (0..packets.len()).rev() {
            if packets[at].delay > 0 {
                packets[at].delay -= 1;
                continue;
            }
            let mut packet = packets.swap_remove(at);
            packet.delay = self.delay();
            if let (Content::Put(put), Some(token)) = (&mut packet.content, packet.token)
                && put.left.len() <= BUFFER_LIMIT
                && self.end_of(packet.target).is_none()
                && self.chance(self.settings.buffer_chance)
                && self.buffer(rank, put).is_ok()
            {
                packet.token = None;
                self.complete(rank, token, Ok(()));
            }
            self.transmit(packet);
        }
        self.node(rank).outgoing = packets;
    }

    fn drive_incoming(&mut self, rank: Peer) {
        let mut packets = mem::take(&mut self.node(rank).incoming);
        // Newest first, so that packets with equal delays overtake each other as well.
        for at in (0..packets.len()).rev() {
            if packets[at].delay > 0 {
                packets[at].delay -= 1;
            } else if !self.is_held(&packets[at], &packets) {
                match self.land(&mut packets[at]) {
                    Ok(false) => packets[at].delay = self.delay(),
                    ended => self.retire(packets.swap_remove(at), ended.map(drop)),
                }
            }
        }
        self.node(rank).incoming = packets;
    }

    /// Whether a packet must wait for others: a flush for earlier puts, an end for everything.
    fn is_held(&mut self, packet: &Packet, incoming: &[Packet]) -> bool {
        let same_way =
            |other: &Packet| (other.origin, other.target) == (packet.origin, packet.target);
        match packet.content {
            Content::Flush => {
                let mut all = incoming.iter().chain(&self.node(packet.origin).outgoing);
                all.any(|p| {
                    same_way(p) && p.serial < packet.serial && matches!(p.content, Content::Put(_))
                })
            }
            Content::Gone(_) => incoming
                .iter()
                .any(|p| same_way(p) && p.serial != packet.serial),
            _ => false,
        }
    }

    /// Takes a packet one step, at its target, and says whether that was its last.
    fn land(&mut self, packet: &mut Packet) -> Result<bool> {
        let Packet { origin, target, .. } = *packet;
        let event = match &mut packet.content {
            Content::Get(get) => return self.land_get(origin, target, get),
            &mut Content::Atomic(at, atomic, old) => {
                return self.land_atomic(target, at, atomic, old);
            }
            Content::Flush => return Ok(true),
            Content::Put(put) => {
                let landed = self.land_put(origin, target, put)?;
                if !landed || !self.chance(self.settings.spurious_chance) {
                    return Ok(landed);
                }
                Event::Doorbell(origin)
            }
            Content::Greeting(note) => Event::Greeting(origin, mem::take(note)),
            Content::Doorbell => Event::Doorbell(origin),
            Content::Gone(error) => {
                self.node(target).links[origin as usize].set(Link::REPORTED);
                Event::PeerGone(origin, error.clone())
            }
        };
        self.node(target).events.push(event);
        Ok(true)
    }

    /// Takes the lines that land next off one end of what is left. `start` is where byte 0 goes.
    fn next_piece(&mut self, left: &mut Range<usize>, start: usize) -> Range<usize> {
        let whole = left.clone();
        if whole.len() > 1 && self.chance(self.settings.tear_chance) {
            let line = self.settings.capabilities.line_size.max(1);
            let cut = self.rng.u64(whole.start as u64 + 1..whole.end as u64) as usize;
            // Lines are whole where there are several. Within one, nothing is promised either.
            let aligned = ((start + cut) / line * line).saturating_sub(start);
            let cut = if aligned > whole.start { aligned } else { cut };
            let (head, tail) = (whole.start..cut, cut..whole.end);
            let (piece, rest) = if self.chance(75) {
                (tail, head)
            } else {
                (head, tail)
            };
            *left = rest;
            return piece;
        }
        left.start = left.end;
        whole
    }

    fn land_put(&mut self, origin: Peer, target: Peer, put: &mut Movement) -> Result<bool> {
        if !put.left.is_empty() {
            let piece = self.next_piece(&mut put.left, put.remote.offset);
            let to = self.address(target, put.remote, &piece, Protection::ReadWrite)?;
            let from = match &put.copy {
                Some(copy) => copy[piece.clone()].as_ptr(),
                None => self.address(origin, put.local, &piece, Protection::Read)?,
            };
            // SAFETY: each range is in the copy or in a live region that allows this access.
            unsafe { ptr::copy(from, to, piece.len()) };
            let signal_lags = put.signal.is_some() && self.chance(self.settings.tear_chance);
            if !put.left.is_empty() || signal_lags {
                return Ok(false);
            }
        }
        if let Some((place, value)) = put.signal {
            let regions = &self.node(target).regions;
            regions.store(place, &[], Some((place, value)))?;
        }
        Ok(true)
    }

    fn land_get(&mut self, origin: Peer, target: Peer, get: &mut Movement) -> Result<bool> {
        let piece = self.next_piece(&mut get.left, get.local.offset);
        let from = self.address(target, get.remote, &piece, Protection::Read)?;
        let to = self.address(origin, get.local, &piece, Protection::ReadWrite)?;
        // SAFETY: each range is in a live region that allows this access.
        unsafe { ptr::copy(from, to, piece.len()) };
        Ok(get.left.is_empty())
    }

    /// It is a read and then a write, so it is not atomic with the target's CPU.
    fn land_atomic(
        &mut self,
        target: Peer,
        at: Location,
        atomic: Atomic,
        old: Old,
    ) -> Result<bool> {
        let (len, mut bytes) = (atomic.width.bytes(), [0; 8]);
        let place = self.address(target, at, &(0..len), Protection::ReadWrite)?;
        if !place.addr().is_multiple_of(len) {
            return Err(Error::Invalid("an atomic's address is not aligned".into()));
        }
        // SAFETY: the integer is in a live, writable region, and its packet has not been retired.
        unsafe {
            ptr::copy(place, bytes.as_mut_ptr(), len);
            let found = u64::from_le_bytes(bytes);
            ptr::copy(atomic.result(found).to_le_bytes().as_ptr(), place, len);
            old.write(atomic.width, found);
        }
        Ok(true)
    }

    fn address(
        &mut self,
        rank: Peer,
        start: Location,
        piece: &Range<usize>,
        access: Protection,
    ) -> Result<*mut u8> {
        (self.node(rank).regions).resolve(start.after(piece.start), piece.len(), access)
    }

    /// Sends `rank` the news of a peer's end, if one is due.
    pub fn report_end(&mut self, rank: Peer, peer: Peer) {
        let Some(error) = self.obstacle(rank, peer) else {
            return;
        };
        let watched = if self.settings.watch_unconnected {
            Link::REACHED
        } else {
            Link::CONNECTED
        };
        let link = self.node(rank).links.get_mut(peer as usize);
        if link.is_some_and(|link| link.has(watched) && link.set(Link::ENDING)) {
            let notice = self.packet(peer, rank, None, Content::Gone(error));
            self.node(rank).receive(notice);
        }
    }

    /// Breaks a link. What is still at its origin fails when it leaves.
    pub fn cut(&mut self, [one, other]: [Peer; 2]) {
        self.cuts.extend([[one, other], [other, one]]);
        for [rank, peer] in [[one, other], [other, one]] {
            let is_lost = |packet: &mut Packet| {
                [packet.origin, packet.target].contains(&peer)
                    && !matches!(packet.content, Content::Gone(_))
            };
            let lost = Vec::from_iter(self.node(rank).incoming.extract_if(.., is_lost));
            lost.into_iter().for_each(|packet| self.transmit(packet));
            self.report_end(rank, peer);
        }
    }

    /// Takes a rank off the network, by death or by closing.
    pub fn end(&mut self, rank: Peer, how: Error) {
        if self.end_of(rank).is_some() {
            return;
        }
        let is_orderly = how == Error::Left;
        self.node(rank).end = Some(how);
        // Only what the contract has promised still arrives: completed signals, and control messages.
        let survives = |packet: &Packet| match &packet.content {
            Content::Put(put) => packet.token.is_none() && put.signal.is_some(),
            Content::Get(_) | Content::Atomic(..) | Content::Flush => false,
            Content::Greeting(_) | Content::Doorbell | Content::Gone(_) => true,
        };
        let mut lost = Vec::new();
        for packet in mem::take(&mut self.node(rank).outgoing) {
            if is_orderly && survives(&packet) && self.end_of(packet.target).is_none() {
                self.node(packet.target).receive(packet);
            } else {
                lost.push(packet);
            }
        }
        for (_, node) in self.nodes.iter_mut() {
            let is_lost = |packet: &mut Packet| match packet.content {
                Content::Gone(_) => false,
                _ => packet.target == rank || packet.origin == rank && !survives(packet),
            };
            lost.extend(node.incoming.extract_if(.., is_lost));
        }
        for packet in lost {
            let error = self.obstacle(packet.origin, packet.target);
            self.retire(packet, error.map_or(Ok(()), Err));
        }
        for other in self.nodes.select(|_| true) {
            self.report_end(other, rank);
        }
        if !is_orderly {
            (0..self.node(rank).links.len() as Peer).for_each(|peer| self.report_end(rank, peer));
        }
    }
}
