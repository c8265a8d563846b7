//! The transport over a bare RDMA NIC, which uTofu and uGNI share.
//!
//! Such a device has puts, gets and completion queues, but no connections, messages or news of a
//! peer's death. This module builds those on a [`Device`]. An operation completes only once it
//! has taken effect at its destination, so nothing here depends on the order of the network.
#![allow(unsafe_code)]

mod device;
#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod links;
mod mail;
mod regions;
mod tasks;

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use slab::Slab;

pub(crate) use self::device::{Bytes, Device, Notice, Place, Purpose, Step, Work};
use self::links::{DRAIN, Link, Links};
use self::mail::{Layout, Mail, Outbox, STAMP};
use self::regions::{Import, Locals, Table};
use self::tasks::Task;
use crate::common::float::Untrapped;
use crate::{
    Capabilities, Closed, Config, Error, Event, Op, Outcome, Peer, Protection, Region, Remote,
    Result, Signal, Token, Transfer, Transport,
};

/// The version of addresses, keys and mailboxes.
const VERSION: u8 = 3;
/// A key is its region's length, the device's words and a checksum.
const KEY_EXTRA: usize = 16;
/// How much longer than a key a greeting may be.
const NOTE_EXTRA: usize = 32;

/// One rank's transport over a device.
pub(crate) struct Nic<D: Device> {
    device: D,
    capabilities: Capabilities,
    rank: Peer,
    peer_timeout: Duration,
    locals: Locals,
    imports: Table<Import>,
    mail: Mail,
    links: Links<D::Link>,
    tasks: Slab<Task>,
    /// Tasks that met a full queue half way, or failed as they started.
    backlog: VecDeque<usize>,
    /// Failed peers that have not been reported.
    departing: Vec<Peer>,
    notices: Vec<Notice>,
    events: Vec<Event>,
    checked: Instant,
    closing: bool,
}

/// A peer's address: `[magic, ranks, longest note, stamp, key words]`, its mailboxes' key, and then
/// the device's part.
struct Address {
    stamp: u64,
    key: Vec<u64>,
    device: Vec<u64>,
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let (words, _) = bytes.as_chunks();
    words.iter().map(|word| u64::from_le_bytes(*word))
}

impl<D: Device + 'static> Nic<D> {
    pub fn open(mut device: D, config: &Config) -> Result<Box<dyn Transport>> {
        let layout = Layout {
            ranks: config.size,
            note: KEY_EXTRA + 8 * device.max_key_words() + NOTE_EXTRA,
        };
        let mut locals = Locals::default();
        let region = locals
            .allocate(&mut device, layout.len(), Purpose::Mailboxes)
            .map_err(|error| Error::Unavailable(error.to_string()))?;
        Ok(Box::new(Self {
            capabilities: device.capabilities(),
            device,
            rank: config.rank,
            peer_timeout: config.peer_timeout,
            locals,
            imports: Table::default(),
            mail: Mail::new(region, layout),
            links: Links::new(config.size),
            tasks: Slab::new(),
            backlog: VecDeque::new(),
            departing: Vec::new(),
            notices: Vec::new(),
            events: Vec::new(),
            checked: Instant::now(),
            closing: false,
        }))
    }
}

impl<D: Device> Nic<D> {
    fn magic() -> u64 {
        let bytes = D::NAME.bytes().chain([VERSION]);
        bytes.fold(0, |magic, byte| magic << 8 | u64::from(byte))
    }

    /// Any bytes could be a device's key, and a wrong one fails the link or hits a stranger's
    /// memory. This catches a damaged key, or another rank's, before it is used.
    fn checksum(owner: Peer, key: &[u8]) -> [u8; 8] {
        let mix =
            |sum: u64, word: u64| (sum.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let sum = words(key).fold(mix(Self::magic(), owner.into()), mix);
        sum.to_le_bytes()
    }

    fn parse(&self, peer: Peer, address: &[u8]) -> Result<Address> {
        let layout = self.mail.layout;
        if peer >= layout.ranks {
            return Err(Error::Invalid(format!("the job has no rank {peer}")));
        }
        let malformed = || Error::Invalid(format!("that is not a {} address", D::NAME));
        let all: Vec<u64> = words(address).collect();
        let [magic, ranks, note, stamp, key_words, rest @ ..] = &all[..] else {
            return Err(malformed());
        };
        let (key, device) = rest
            .split_at_checked(*key_words as usize)
            .ok_or_else(malformed)?;
        if *magic != Self::magic()
            || *stamp == 0
            || stamp & !STAMP != 0
            || !address.len().is_multiple_of(8)
            || self.device.reach(device)? != key.len()
        {
            return Err(malformed());
        }
        if (*ranks, *note) != (layout.ranks.into(), layout.note as u64) {
            let cause = "it belongs to another job, or its node has another number of NICs";
            return Err(Error::Unreachable(cause.into()));
        }
        let (stamp, key, device) = (*stamp, key.to_vec(), device.to_vec());
        Ok(Address { stamp, key, device })
    }

    /// Drives everything once. What happened collects in `self.events`.
    fn drive(&mut self) {
        self.device.poll(&mut self.notices);
        if !self.notices.is_empty() {
            // What the device wrote before a notice is read only after it.
            fence(Ordering::Acquire);
            let mut notices = std::mem::take(&mut self.notices);
            for notice in notices.drain(..) {
                match notice {
                    Notice::Finished(task, result) => self.handle_finished(task, result),
                    Notice::Mail { first, step } => (first..self.mail.layout.ranks)
                        .step_by(step)
                        .for_each(|peer| self.read_mailbox(peer)),
                }
            }
            self.notices = notices;
        }
        self.retry_backlog();
        self.retry_mail();
        self.report_departures();
    }

    /// Says farewell to each peer whose operations have ended, and whether all is done.
    fn say_farewells(&mut self) -> bool {
        let mut done = true;
        for position in 0..self.links.all.len() {
            let peer = self.links.all[position].peer;
            self.read_mailbox(peer);
            let link = &mut self.links[peer];
            if link.tasks == 0 && link.outbox.leave() {
                self.send_mail(peer);
            }
            let link = &self.links[peer];
            done &= link.tasks == 0 && (link.failure.is_some() || link.outbox.is_empty());
        }
        done
    }
}

impl<D: Device> Drop for Nic<D> {
    fn drop(&mut self) {
        let _ = self.close();
        self.locals.release_all(&mut self.device);
    }
}

impl<D: Device> Transport for Nic<D> {
    fn name(&self) -> &'static str {
        D::NAME
    }

    fn describe(&self) -> String {
        self.device.describe()
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn address(&self) -> Vec<u8> {
        let Layout { ranks, note } = self.mail.layout;
        let key = &self.locals.table[self.mail.region.id].key;
        let (stamp, key_words) = (self.mail.stamp, key.len() as u64);
        let head = [Self::magic(), ranks.into(), note as u64, stamp, key_words];
        let all = [&head[..], key, &self.device.address()].concat();
        all.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    fn reach(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        self.parse(peer, address).map(drop)
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        let Address { stamp, key, device } = self.parse(peer, address)?;
        if self.links.get(peer).is_some() {
            return Ok(());
        }
        let gone = self.mail.is_closed(peer);
        let _untrapped = Untrapped::new();
        let (path, key_words) = (self.device.connect(peer, &device)?, key.len());
        let len = self.mail.region.len;
        let outbox = Outbox::new(self.imports.import(peer, len, key.into_iter()), stamp);
        let mut link = Link::new(peer, path, key_words, outbox);
        (link.failure, link.quiet) = (gone.then_some(Error::Left), gone);
        self.links.insert(link);
        Ok(())
    }

    fn greet(&mut self, peer: Peer, note: &[u8]) -> Result<()> {
        self.send_greeting(peer, note)
    }

    fn notify(&mut self, peer: Peer) {
        if let Some(link) = self.links.get(peer) {
            link.outbox.ring();
            self.send_mail(peer);
        }
    }

    fn allocate(&mut self, len: usize) -> Result<Region> {
        (self.locals).allocate(&mut self.device, len, Purpose::Allocation)
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Protection) -> Result<Region> {
        // SAFETY: the caller keeps the memory valid until it is released.
        unsafe { self.locals.register(&mut self.device, base, len, access) }
    }

    unsafe fn release(&mut self, region: Region) {
        self.locals.release(&mut self.device, region.id);
    }

    fn export(&mut self, region: Region, key: &mut Vec<u8>) -> Result<()> {
        let start = key.len();
        self.locals.export(region.id);
        key.extend((region.len as u64).to_le_bytes());
        let words = &self.locals.table[region.id].key;
        key.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        key.extend(Self::checksum(self.rank, &key[start..]));
        Ok(())
    }

    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        let expected = KEY_EXTRA + 8 * self.links.connected(peer)?.key_words;
        let checked = key.split_last_chunk().filter(|(body, checksum)| {
            key.len() == expected && Self::checksum(peer, body) == **checksum
        });
        let mut words = words(checked.map_or(&[], |(body, _)| body));
        match words.next() {
            Some(len) => Ok(self.imports.import(peer, len as usize, words)),
            None => Err(Error::Invalid(format!(
                "that is not a {} key of rank {peer}",
                D::NAME
            ))),
        }
    }

    unsafe fn forget(&mut self, remote: Remote) {
        self.imports.forget(remote);
    }

    unsafe fn put(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        // SAFETY: the caller keeps the handles live and the source unchanged.
        unsafe { self.submit(op, false, Some(transfer), None) }
    }

    unsafe fn put_signal(
        &mut self,
        op: Op,
        transfer: Option<Transfer>,
        signal: Signal,
    ) -> Result<Outcome> {
        // SAFETY: the caller keeps the handles live and the source unchanged.
        unsafe { self.submit(op, false, transfer, Some(signal)) }
    }

    unsafe fn get(&mut self, op: Op, transfer: Transfer) -> Result<Outcome> {
        // SAFETY: the caller keeps the handles live and leaves the destination alone.
        unsafe { self.submit(op, true, Some(transfer), None) }
    }

    fn flush(&mut self, peer: Peer, token: Token) -> Result<Outcome> {
        self.start_flush(peer, token)
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        self.drive();
        events.append(&mut self.events);
    }

    fn check_peers(&mut self) {
        // Answers that are waiting in the queues must not count as silence.
        self.drive();
        self.sweep_mailboxes();
        self.watch_links();
    }

    fn close(&mut self) -> Closed {
        if !std::mem::replace(&mut self.closing, true) {
            let deadline = Instant::now() + 2 * DRAIN;
            while !self.say_farewells() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_micros(20));
                self.drive();
            }
        }
        self.drive();
        self.events.clear();
        match self.tasks.iter().find(|(_, task)| task.is_callers_get()) {
            Some((_, task)) => Closed::InUse(format!("rank {} has not answered a get", task.peer)),
            None => Closed::Released,
        }
    }
}
