//! A rank's transport on the fabric. It holds its caller to the letter of the contract.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, RawFd};

use super::fabric::Fabric;
use super::network::Network;
use super::node::{Alarm, Cargo, Import, Link, Memory, Movement, Node, Place};
use crate::{
    Capabilities, Closed, Config, Error, Event, Op, Outcome, Pages, Peer, Protection, Readiness,
    Region, Remote, Result, Signal, Token, Transfer, Transport,
};

/// A key is five words: owner, region, length, flags, and a seal over those.
const KEY_BYTES: usize = 40;
const ALLOCATED: u64 = 1;
const WRITABLE: u64 = 2;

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

fn imported(node: &Node, peer: Peer, remote: Remote) -> Result<Import> {
    match node.imports.get(remote.id) {
        Some(import) if import.owner == peer => Ok(*import),
        _ => invalid(format!("the region is not a live import from rank {peer}")),
    }
}

impl Fabric {
    /// Opens a rank. Each can be opened once.
    pub fn open(&self, config: &Config) -> Result<Box<dyn Transport>> {
        let (Config { rank, size, .. }, ranks) = (config, self.size);
        if *size != ranks || *rank >= ranks {
            return Err(Error::Unavailable(format!(
                "a fabric of {ranks} has no rank {rank} of {size}"
            )));
        }
        Ok(Box::new(Endpoint::open(self.clone(), *rank)?))
    }
}

impl Endpoint {
    fn open(fabric: Fabric, rank: Peer) -> Result<Self> {
        let mut network = fabric.lock();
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
        node.links = vec![Link::default(); fabric.size as usize];
        drop(network);
        Ok(Self {
            fabric,
            rank,
            capabilities,
            wakes,
        })
    }

    fn seal(&self, words: [u64; 4]) -> u64 {
        let mix = |seal: u64, word| fastrand::Rng::with_seed(seal ^ word).u64(..);
        words.into_iter().fold(self.fabric.seed, mix)
    }

    /// Checks a transfer, and says whether its remote end is registered memory.
    fn plan(
        &self,
        node: &Node,
        peer: Peer,
        transfer: Transfer,
        is_put: bool,
    ) -> Result<(Movement, bool)> {
        transfer.check()?;
        let (len, limit) = (transfer.len, self.capabilities.max_transfer);
        if !(1..=limit).contains(&len) {
            return invalid(format!("a transfer has 1 to {limit} bytes, not {len}"));
        }
        let import = imported(node, peer, transfer.remote)?;
        if is_put && !import.writable {
            return invalid("the remote region is read-only");
        }
        let local = Place {
            region: transfer.local.id,
            offset: transfer.local_offset,
        };
        node.resolve(
            local,
            len,
            if is_put {
                Protection::Read
            } else {
                Protection::ReadWrite
            },
        )?;
        let remote = Place {
            region: import.region,
            offset: transfer.remote_offset,
        };
        Ok((
            Movement {
                local,
                remote,
                left: 0..len,
                ..Movement::default()
            },
            !import.allocated,
        ))
    }

    /// Checks all that [`Signal::trailing`] claims, as a device that relied on it would not.
    fn check_trailing(
        &self,
        node: &Node,
        transfer: Option<Transfer>,
        signal: Signal,
    ) -> Result<()> {
        let Some(Transfer {
            local,
            local_offset,
            remote,
            remote_offset,
            len,
        }) = transfer
        else {
            return invalid("a trailing signal has no transfer to trail");
        };
        if remote.id != signal.remote.id || remote_offset + len != signal.offset {
            return invalid("a trailing signal does not directly follow its transfer");
        }
        if !(signal.offset + 8).is_multiple_of(self.capabilities.line_size) {
            return invalid("a trailing signal does not end a line");
        }
        let after = Place {
            region: local.id,
            offset: local_offset + len,
        };
        if node.source(after, 8)? != signal.value.to_ne_bytes() {
            return invalid("a trailing signal's value does not follow its source");
        }
        Ok(())
    }

    fn post(
        &self,
        network: &mut Network,
        op: Op,
        mut cargo: Cargo,
        is_registered: bool,
    ) -> Result<Outcome> {
        let link = *link(network.node(self.rank), op.peer, Link::CONNECTED)?;
        let breach = network.breach(self.rank, op.peer);
        if let (true, Some(error)) = (link.has(Link::REPORTED), &breach) {
            return Err(error.clone());
        }
        let is_full = link.queued >= network.settings.queue_depth.max(1);
        if is_full || network.chance(network.settings.refuse_chance) {
            network.totals.refused += 1;
            // Nothing else would bring a caller that is about to sleep back to post again.
            network.node(self.rank).is_stirred |= !is_full;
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
        if let Cargo::Put(put) = &mut cargo
            && put.left.len() <= self.capabilities.inline_size
            && breach.is_none()
            && network.chance(network.settings.buffer_chance)
        {
            network.buffer(self.rank, put)?;
            token = None;
        }
        network.totals.accepted += 1;
        network.node(self.rank).links[op.peer as usize].queued += 1;
        network.send(self.rank, op.peer, token, cargo);
        Ok(token.map_or(Outcome::Done, |_| Outcome::Pending))
    }

    fn alarm<'a>(&self, node: &'a mut Node) -> Option<&'a mut Alarm> {
        if self.wakes && node.alarm.is_none() {
            node.alarm = Alarm::new().ok();
        }
        node.alarm.as_mut()
    }
}

fn insert(
    node: &mut Node,
    base: *mut u8,
    len: usize,
    access: Protection,
    pages: Option<Pages>,
) -> Region {
    let region = Region { id: 0, base, len };
    Region {
        id: node.regions.insert(Memory {
            region,
            access,
            pages,
        }),
        ..region
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let mut network = self.fabric.lock();
        network.end(self.rank, Error::Left);
        let node = network.node(self.rank);
        *node = Node {
            rank: self.rank,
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
        network.mourn(self.rank, peer);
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
        network.mourn(self.rank, peer);
        Ok(())
    }

    fn greet(&mut self, peer: Peer, note: &[u8]) -> Result<()> {
        if note.len() > KEY_BYTES + 32 {
            return invalid(format!("a greeting of {} bytes is too long", note.len()));
        }
        let mut network = self.fabric.lock();
        if !link(network.node(self.rank), peer, Link::CONNECTED)?.set(Link::GREETED) {
            return invalid(format!("rank {peer} has been greeted already"));
        }
        network.send(self.rank, peer, None, Cargo::Greeting(note.into()));
        Ok(())
    }

    fn notify(&mut self, peer: Peer) {
        let mut network = self.fabric.lock();
        match link(network.node(self.rank), peer, Link::CONNECTED)
            .map(|link| link.set(Link::RINGING))
        {
            Ok(true) => network.send(self.rank, peer, None, Cargo::Doorbell),
            Ok(false) => {}
            Err(_) => network.totals.violations += 1,
        }
    }

    fn allocate(&mut self, len: usize) -> Result<Region> {
        if len == 0 {
            return invalid("a region cannot be empty");
        }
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
        Ok(insert(
            node,
            pages.base(),
            len,
            Protection::ReadWrite,
            Some(pages),
        ))
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Protection) -> Result<Region> {
        if base.is_null() || len == 0 {
            return invalid("a region cannot be null or empty");
        }
        let mut network = self.fabric.lock();
        let limit = network.settings.registration_limit;
        let node = network.node(self.rank);
        if node.registered >= limit {
            return Err(Error::Exhausted(format!(
                "all {limit} registrations are in use"
            )));
        }
        node.registered += 1;
        Ok(insert(node, base, len, access, None))
    }

    unsafe fn release(&mut self, region: Region) {
        let mut network = self.fabric.lock();
        let node = network.node(self.rank);
        match node.regions.remove(region.id) {
            Some(Memory {
                pages: Some(_),
                region,
                ..
            }) => node.allocated_bytes -= region.len,
            Some(_) => node.registered -= 1,
            None => network.totals.violations += 1,
        }
    }

    fn export(&mut self, region: Region, key: &mut Vec<u8>) -> Result<()> {
        let mut network = self.fabric.lock();
        let Some(memory) = network.node(self.rank).regions.get(region.id) else {
            return invalid("the region has been released");
        };
        let flags = match (&memory.pages, memory.access) {
            (Some(_), _) => ALLOCATED | WRITABLE,
            (None, Protection::ReadWrite) => WRITABLE,
            (None, Protection::Read) => 0,
        };
        let words = [self.rank.into(), region.id, memory.region.len as u64, flags];
        key.extend(
            words
                .into_iter()
                .chain([self.seal(words)])
                .flat_map(u64::to_le_bytes),
        );
        Ok(())
    }

    /// Like a real device, this cannot tell that the region has been released.
    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        let (&[owner, region, len, flags, seal], []) = key.as_chunks() else {
            return invalid(format!("a key has {KEY_BYTES} bytes, not {}", key.len()));
        };
        let words @ [owner, region, len, flags] =
            [owner, region, len, flags].map(u64::from_le_bytes);
        if owner != u64::from(peer) || u64::from_le_bytes(seal) != self.seal(words) {
            return invalid(format!("the key is not one of rank {peer}"));
        }
        let mut network = self.fabric.lock();
        let node = network.node(self.rank);
        link(node, peer, Link::CONNECTED)?;
        let (allocated, writable) = (flags & ALLOCATED != 0, flags & WRITABLE != 0);
        let id = node.imports.insert(Import {
            owner: peer,
            region,
            allocated,
            writable,
        });
        Ok(Remote {
            id,
            len: len as usize,
            mapped: None,
        })
    }

    unsafe fn forget(&mut self, remote: Remote) {
        let mut network = self.fabric.lock();
        if network.node(self.rank).imports.remove(remote.id).is_none() {
            network.totals.violations += 1;
        }
    }

    unsafe fn put(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        let mut network = self.fabric.lock();
        let (put, is_registered) = self.plan(network.node(self.rank), op.peer, transfer, true)?;
        self.post(&mut network, op, Cargo::Put(put), is_registered)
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
        let import = imported(node, op.peer, signal.remote)?;
        if !import.allocated {
            return invalid("a signal must lie in allocated memory");
        }
        let plan = transfer.map(|transfer| self.plan(node, op.peer, transfer, true));
        let (mut put, is_registered) = plan.transpose()?.unwrap_or_default();
        if signal.trailing {
            self.check_trailing(node, transfer, signal)?;
        }
        put.signal = Some((
            Place {
                region: import.region,
                offset: signal.offset,
            },
            signal.value,
        ));
        self.post(&mut network, op, Cargo::Put(put), is_registered)
    }

    unsafe fn get(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        let mut network = self.fabric.lock();
        let (get, is_registered) = self.plan(network.node(self.rank), op.peer, transfer, false)?;
        self.post(&mut network, op, Cargo::Get(get), is_registered)
    }

    fn flush(&mut self, peer: Peer, token: Token) -> Result<Outcome> {
        self.post(
            &mut self.fabric.lock(),
            Op {
                peer,
                token,
                rail: None,
            },
            Cargo::Flush,
            false,
        )
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        self.fabric.lock().progress(self.rank, events);
    }

    fn descriptor(&self) -> Option<RawFd> {
        self.alarm(self.fabric.lock().node(self.rank))
            .map(|alarm| alarm.reader.as_raw_fd())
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
        alarm.set(false);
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
