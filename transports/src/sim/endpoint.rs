//! A rank's transport on the fabric. It holds its caller to the letter of the contract.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, RawFd};
use std::ptr::NonNull;

use taglane_sys::event::Flag;

use super::fabric::Fabric;
use super::network::Network;
use super::node::{Content, Link, Movement, Node};
use crate::Protection::{Read, ReadWrite};
use crate::atomic::Old;
use crate::common::regions::{Key, Location, Origin};
use crate::{
    Atomic, Capabilities, Closed, Config, Error, Event, Op, Outcome, Pages, Peer, Protection,
    Readiness, Region, Remote, Result, Signal, Token, Transfer, Transport,
};

pub struct Endpoint {
    fabric: Fabric,
    rank: Peer,
    capabilities: Capabilities,
    wakes: bool,
}

fn invalid<T>(why: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(why.into()))
}

/// The link to a peer that has `flag`.
fn link(node: &mut Node, peer: Peer, flag: u8) -> Result<&mut Link> {
    match node.links.get_mut(peer as usize) {
        Some(link) if link.has(flag) => Ok(link),
        _ if flag == Link::REACHED => invalid(format!("rank {peer} has not been reached")),
        _ => invalid(format!("rank {peer} is not connected")),
    }
}

impl Fabric {
    /// Opens a rank. Each can be opened once.
    pub fn open(&self, config: &Config) -> Result<Box<dyn Transport>> {
        let (rank, size, ranks) = (config.rank, config.size, self.size);
        if size != ranks || rank >= ranks {
            return Err(Error::Unavailable(format!(
                "a fabric of {ranks} has no rank {rank} of {size}"
            )));
        }
        let mut network = self.lock();
        let capabilities = Capabilities {
            mapped: false,
            ..network.settings.capabilities
        };
        let wakes = network.settings.wakes;
        let node = network.node(rank);
        if node.is_open || node.end.is_some() {
            return Err(Error::Unavailable(format!(
                "rank {rank} has been opened or killed before"
            )));
        }
        node.is_open = true;
        node.links = vec![Link::default(); ranks as usize];
        Ok(Box::new(Endpoint {
            fabric: self.clone(),
            rank,
            capabilities,
            wakes,
        }))
    }
}

impl Endpoint {
    /// The number that names a rank of this fabric in its keys.
    fn owner(&self, rank: Peer) -> u64 {
        self.fabric.seed.rotate_left(32) ^ u64::from(rank)
    }

    /// Checks a transfer, and says whether its remote end is registered memory.
    fn plan(
        &self,
        node: &Node,
        peer: Peer,
        t: Transfer,
        [here, there]: [Protection; 2],
    ) -> Result<(Movement, bool)> {
        t.check_within(self.capabilities.max_transfer)?;
        let (key, local) = (
            node.imports.of(peer, t.remote)?,
            Location::new(t.local.id, t.local_offset),
        );
        node.regions.resolve(local, t.len, here)?;
        let movement = Movement {
            local,
            remote: key.check(t.remote_offset, t.len, there)?,
            left: 0..t.len,
            ..Movement::default()
        };
        Ok((movement, key.origin != Origin::Allocated))
    }

    fn post(
        &self,
        network: &mut Network,
        op: Op,
        mut content: Content,
        is_registered: bool,
    ) -> Result<Outcome> {
        let link = *link(network.node(self.rank), op.peer, Link::CONNECTED)?;
        let obstacle = network.obstacle(self.rank, op.peer);
        if let (true, Some(error)) = (link.has(Link::REPORTED), &obstacle) {
            return Err(error.clone());
        }
        let is_full = link.queued >= network.settings.queue_depth.max(1);
        if is_full || network.chance(network.settings.refuse_chance) {
            // Nothing else would bring a caller that is about to sleep back to post again.
            network.node(self.rank).has_news |= !is_full;
            return Ok(Outcome::Retry);
        }
        if is_registered && network.settings.deny_registered {
            let denied = Error::Denied("the fabric denies access to registered memory".into());
            if network.chance(50) {
                return Err(denied);
            }
            network.complete(self.rank, op.token, Err(denied));
            return Ok(Outcome::Pending);
        }
        let mut token = Some(op.token);
        if let Content::Put(put) = &mut content
            && put.left.len() <= self.capabilities.inline_size
            && obstacle.is_none()
            && network.chance(network.settings.buffer_chance)
        {
            network.buffer(self.rank, put)?;
            token = None;
        }
        network.totals.accepted += 1;
        network.node(self.rank).links[op.peer as usize].queued += 1;
        network.send(self.rank, op.peer, token, content);
        Ok(token.map_or(Outcome::Done, |_| Outcome::Pending))
    }

    fn alarm<'a>(&self, node: &'a mut Node) -> Option<&'a Flag> {
        if self.wakes && node.alarm.is_none() {
            node.alarm = Flag::new().ok();
        }
        node.alarm.as_ref()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let mut network = self.fabric.lock();
        network.end(self.rank, Error::Left);
        let node = network.node(self.rank);
        *node = Node {
            end: node.end.take(),
            ..Node::default()
        };
    }
}

impl Transport for Endpoint {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn describe(&self) -> String {
        format!("simulated fabric, seed {}", self.fabric.seed)
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn address(&self) -> Vec<u8> {
        self.fabric.address(self.rank)
    }

    fn reach(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        if peer >= self.fabric.size || address != self.fabric.address(peer) {
            return invalid(format!(
                "the address is not that of rank {peer} on this fabric"
            ));
        }
        let mut network = self.fabric.lock();
        network.node(self.rank).links[peer as usize].set(Link::REACHED);
        network.report_end(self.rank, peer);
        Ok(())
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        link(self.fabric.lock().node(self.rank), peer, Link::REACHED)?;
        self.reach(peer, address)?;
        let mut network = self.fabric.lock();
        let node = network.node(self.rank);
        if !node.links[peer as usize].set(Link::CONNECTED) {
            return invalid(format!("rank {peer} is connected already"));
        }
        node.connections += 1;
        network.report_end(self.rank, peer);
        Ok(())
    }

    fn greet(&mut self, peer: Peer, note: &[u8]) -> Result<()> {
        if note.len() > Key::BYTES + 32 {
            return invalid(format!("a greeting of {} bytes is too long", note.len()));
        }
        let mut network = self.fabric.lock();
        if !link(network.node(self.rank), peer, Link::CONNECTED)?.set(Link::GREETED) {
            return invalid(format!("rank {peer} has been greeted already"));
        }
        network.send(self.rank, peer, None, Content::Greeting(note.into()));
        Ok(())
    }

    fn notify(&mut self, peer: Peer) {
        let mut network = self.fabric.lock();
        match link(network.node(self.rank), peer, Link::CONNECTED)
            .map(|link| link.set(Link::NOTIFYING))
        {
            Ok(true) => network.send(self.rank, peer, None, Content::Doorbell),
            Ok(false) => {}
            Err(_) => network.totals.violations += 1,
        }
    }

    fn allocate(&mut self, len: usize) -> Result<Region> {
        let mut network = self.fabric.lock();
        let limit = network.settings.allocation_limit;
        let node = network.node(self.rank);
        if len > limit.saturating_sub(node.allocated_bytes) {
            return Err(Error::Exhausted(format!(
                "{len} more bytes would pass the limit of {limit}"
            )));
        }
        let pages = Pages::new(len)?;
        node.allocated_bytes += len;
        (node.regions).add(pages.base(), len, Origin::Allocated, Some(pages))
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Protection) -> Result<Region> {
        let mut network = self.fabric.lock();
        let limit = network.settings.registration_limit;
        let node = network.node(self.rank);
        if node.registered >= limit {
            return Err(Error::Exhausted(format!(
                "all {limit} registrations are in use"
            )));
        }
        let region = (node.regions).add(base, len, Origin::Registered(access), None)?;
        node.registered += 1;
        Ok(region)
    }

    unsafe fn release(&mut self, region: Region) {
        let mut network = self.fabric.lock();
        let node = network.node(self.rank);
        match node.regions.remove(region.id) {
            Some(local) if local.backing.is_some() => node.allocated_bytes -= local.len,
            Some(_) => node.registered -= 1,
            None => network.totals.violations += 1,
        }
    }

    fn export(&mut self, region: Region, key: &mut Vec<u8>) -> Result<()> {
        let mut network = self.fabric.lock();
        let regions = &network.node(self.rank).regions;
        regions.export(region.id, self.owner(self.rank), key, |_, _| {})
    }

    /// Like a real device, this cannot tell that the region has been released.
    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        let (key, _) = Key::decode(key, self.owner(peer))?;
        let mut network = self.fabric.lock();
        let node = network.node(self.rank);
        link(node, peer, Link::CONNECTED)?;
        Ok(node.imports.import(peer, key.len, None, key))
    }

    unsafe fn forget(&mut self, remote: Remote) {
        let mut network = self.fabric.lock();
        if network.node(self.rank).imports.remove(remote.id).is_none() {
            network.totals.violations += 1;
        }
    }

    unsafe fn put(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        let mut network = self.fabric.lock();
        let (put, is_registered) = self.plan(
            network.node(self.rank),
            op.peer,
            transfer,
            [Read, ReadWrite],
        )?;
        self.post(&mut network, op, Content::Put(put), is_registered)
    }

    unsafe fn put_signal(
        &mut self,
        op: Op,
        transfer: Option<Transfer>,
        signal: Signal,
    ) -> Result<Outcome> {
        signal.check()?;
        let mut network = self.fabric.lock();
        let node = network.node(self.rank);
        let key = *node.imports.of(op.peer, signal.remote)?;
        if key.origin != Origin::Allocated {
            return invalid("a signal must lie in allocated memory");
        }
        let plan = transfer.map(|transfer| self.plan(node, op.peer, transfer, [Read, ReadWrite]));
        let (mut put, is_registered) = plan.transpose()?.unwrap_or_default();
        // A device that relied on `Signal::trailing` would not check it.
        if signal.trailing && !signal.trails(transfer, self.capabilities.line_size) {
            return invalid(
                "a trailing signal does not directly follow its transfer and end a line",
            );
        }
        if signal.trailing
            && node.source(put.local.after(put.left.end), 8)? != signal.value.to_ne_bytes()
        {
            return invalid("a trailing signal's value does not follow its source");
        }
        put.signal = Some((Location::new(key.region, signal.offset), signal.value));
        self.post(&mut network, op, Content::Put(put), is_registered)
    }

    unsafe fn get(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        let mut network = self.fabric.lock();
        let (get, is_registered) = self.plan(
            network.node(self.rank),
            op.peer,
            transfer,
            [ReadWrite, Read],
        )?;
        self.post(&mut network, op, Content::Get(get), is_registered)
    }

    unsafe fn atomic(&mut self, op: Op, atomic: Atomic, old: NonNull<u64>) -> Result<Outcome> {
        atomic.check(self.capabilities.atomics)?;
        let mut network = self.fabric.lock();
        let key = *network.node(self.rank).imports.of(op.peer, atomic.remote)?;
        let at = key.check(atomic.offset, atomic.width.bytes(), ReadWrite)?;
        let content = Content::Atomic(at, atomic, Old(old));
        self.post(&mut network, op, content, key.origin != Origin::Allocated)
    }

    fn flush(&mut self, peer: Peer, token: Token) -> Result<Outcome> {
        let rail = None;
        let op = Op { peer, token, rail };
        self.post(&mut self.fabric.lock(), op, Content::Flush, false)
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        self.fabric.lock().progress(self.rank, events);
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.alarm(self.fabric.lock().node(self.rank))
            .map(Flag::as_raw_fd)
    }

    fn arm(&mut self) -> Readiness {
        let mut network = self.fabric.lock();
        let node = network.node(self.rank);
        if node.has_work() {
            return Readiness::Busy;
        }
        let Some(alarm) = self.alarm(node) else {
            return Readiness::Unarmed;
        };
        alarm.clear();
        node.is_armed = true;
        Readiness::Armed
    }

    fn disarm(&mut self) {
        self.fabric.lock().node(self.rank).is_armed = false;
    }

    fn close(&mut self) -> Closed {
        let left = &mut self.fabric.lock().settings.unfinished_closes;
        match std::mem::replace(left, left.saturating_sub(1)) {
            0 => Closed::Released,
            _ => Closed::InUse("a put is still on its way".into()),
        }
    }
}
