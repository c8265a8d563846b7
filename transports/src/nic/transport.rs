//! How the transport opens, connects and closes, and its face to the engine.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use taglane_sys::float::Untrapped;

use super::device::{Completion, Device, Handle, KEY_WORDS};
use super::failure::DRAIN;
use super::mailbox::{Mail, Outbox, STAMP};
use super::regions::Locals;
use super::slots::{Layout, first_slots};
use super::state::{Link, Nic};
use crate::atomic::Old;
use crate::common::peers::PeerTable;
use crate::common::regions::{Key, Table};
use crate::common::wire::{digest, malformed, push_words, seal, unseal};
use crate::{
    Atomic, AtomicOp, Capabilities, Closed, Config, DriverOption, Error, Event, Op, Outcome, Peer,
    Protection, Region, Remote, Result, Signal, Token, Transfer, Transport, Width,
};

fn all_words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|word| u64::from_le_bytes(*word))
}

fn handle(bytes: &[u8]) -> Handle {
    let mut words = all_words(bytes);
    std::array::from_fn(|_| words.next().unwrap_or(0))
}

fn can_claim(capabilities: &Capabilities) -> bool {
    (capabilities.atomics).has(Width::Bits64, AtomicOp::CompareSwap)
}

impl<D: Device + 'static> Nic<D> {
    pub fn open(
        mut device: D,
        config: &Config,
        mailboxes: &DriverOption,
    ) -> Result<Box<dyn Transport>> {
        let (capabilities, slots) = (device.capabilities(), first_slots(config, mailboxes)?);
        let layout = Layout {
            ranks: config.size,
            slots: if can_claim(&capabilities) {
                slots
            } else {
                config.size
            },
            // A greeting may be 32 bytes longer than a key.
            note: Key::BYTES + 8 * device.max_key_words() + 32,
        };
        let mut locals = Locals::default();
        let mail = Mail::new(&mut locals, &mut device, layout)
            .map_err(|error| Error::Unavailable(error.to_string()))?;
        Ok(Box::new(Self {
            capabilities,
            device,
            rank: config.rank,
            peer_timeout: config.peer_timeout,
            locals,
            imports: Table::default(),
            mail,
            links: PeerTable::new(config.size),
            tasks: Table::default(),
            backlog: VecDeque::new(),
            departing: Vec::new(),
            found: Vec::new(),
            events: Vec::new(),
            checked: Instant::now(),
            closing: false,
        }))
    }
}

impl<D: Device> Nic<D> {
    /// The number that names a rank in the checksums of its address and keys.
    fn owner(rank: Peer) -> u64 {
        digest(D::NAME.as_bytes()) ^ u64::from(rank)
    }

    /// Reads an address: the layout of its first table, its stamp, the length of a key, its key,
    /// and the device's part. It gives the link with no path yet, and that part.
    fn parse(&self, peer: Peer, address: &[u8]) -> Result<(Link<D::Link>, Vec<u64>)> {
        self.links.check_rank(peer)?;
        let ([ranks, note, slots, stamp, words], rest) =
            unseal(("address", Self::owner(peer)), address)?;
        let key_words = KEY_WORDS.min(words as usize);
        let (key, device) = rest.split_at(rest.len().min(8 * key_words));
        let (device, layout): (Vec<u64>, _) =
            (all_words(device).collect(), self.mail.first().layout);
        let is_sound = stamp != 0 && stamp & !STAMP == 0 && (1..=ranks).contains(&slots);
        if !is_sound || self.device.reach(&device)? as u64 != words {
            return Err(malformed("address"));
        }
        if (ranks, note) != (layout.ranks.into(), layout.note as u64) {
            let cause = "it belongs to another job, or its node has another number of NICs";
            return Err(Error::Unreachable(cause.into()));
        }
        let layout = Layout {
            slots: slots as u32,
            ..layout
        };
        if !layout.is_direct() && !can_claim(&self.capabilities) {
            let cause =
                "its mailboxes are claimed by compare-and-swap, which this rank's NIC lacks";
            return Err(Error::Unreachable(cause.into()));
        }
        let outbox = Outbox::new(handle(key), layout, stamp);
        Ok((
            Link {
                key_words,
                outbox,
                ..Link::default()
            },
            device,
        ))
    }

    /// Drives everything once. What happened collects in `self.events`.
    pub(super) fn drive(&mut self) {
        self.device.poll(&mut self.found);
        if !self.found.is_empty() {
            // What the device wrote before a completion is read only after it.
            fence(Ordering::Acquire);
            let mut found = std::mem::take(&mut self.found);
            for completion in found.drain(..) {
                match completion {
                    Completion::Finished(task, result) => self.handle_finished(task, result),
                    Completion::Fetched(task, value) => self.handle_fetched(task, value),
                    Completion::Mail { first, step } => self.read_mailboxes(first, step),
                }
            }
            self.found = found;
        }
        (self.mail.slots).serve_request(&mut self.locals, &mut self.device);
        self.retry_backlog();
        self.retry_mail();
        self.report_departures();
    }

    /// Waits briefly for every peer to stop writing, and gives one that has not. A peer stops once
    /// it has read this rank's goodbye, or has died.
    fn await_quiet(&mut self) -> Option<Peer> {
        let deadline = Instant::now() + DRAIN;
        loop {
            let writers = self.links.select(|link| !link.quiet);
            if writers.is_empty() || Instant::now() > deadline {
                return writers.first().copied();
            }
            for peer in writers {
                self.fail(peer, Error::Failed("this rank has closed".into()));
                self.links[peer].outbox.probe = true;
                self.send_mail(peer);
            }
            std::thread::sleep(Duration::from_millis(1));
            self.drive();
        }
    }

    /// Says goodbye to each peer whose operations have ended, and whether all is done.
    fn say_goodbyes(&mut self) -> bool {
        let mut done = true;
        for peer in self.links.select(|_| true) {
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
        let (first, stamp) = (self.mail.first(), self.mail.slots.stamp);
        let Layout { ranks, slots, note } = first.layout;
        let key = &self.locals.regions[first.region.id].backing.handle[..self.device.key_words()];
        let head = [
            ranks.into(),
            note as u64,
            slots.into(),
            stamp,
            key.len() as u64,
        ];
        let (words, mut address) = ([&head, key, &self.device.address()].concat(), Vec::new());
        seal(
            ("address", Self::owner(self.rank)),
            &words,
            &mut address,
            |_| {},
        );
        address
    }

    fn reach(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        self.parse(peer, address).map(drop)
    }

    fn connect(&mut self, peer: Peer, address: &[u8]) -> Result<()> {
        let (mut link, device) = self.parse(peer, address)?;
        if self.links.get(peer).is_some() {
            return Ok(());
        }
        let gone = self.mail.is_closed(peer);
        let _untrapped = Untrapped::new();
        link.outbox.landing = self.mail.landing(&mut self.locals, &mut self.device)?;
        link.path = self.device.connect(peer, &device)?;
        (link.failure, link.quiet) = (gone.then_some(Error::Left), gone);
        self.links.entry(peer, || link);
        self.aim(peer, 0);
        Ok(())
    }

    fn greet(&mut self, peer: Peer, note: &[u8]) -> Result<()> {
        self.send_greeting(peer, note)
    }

    fn notify(&mut self, peer: Peer) {
        if let Some(link) = self.links.get_mut(peer) {
            link.outbox.notify();
            self.send_callers_mail(peer);
        }
    }

    fn allocate(&mut self, len: usize) -> Result<Region> {
        self.locals.allocate(&mut self.device, len)
    }

    unsafe fn register(&mut self, base: *mut u8, len: usize, access: Protection) -> Result<Region> {
        // SAFETY: the caller keeps the memory valid until it is released.
        unsafe { self.locals.register(&mut self.device, base, len, access) }
    }

    unsafe fn release(&mut self, region: Region) {
        self.locals.release(&mut self.device, region.id);
    }

    fn export(&mut self, region: Region, key: &mut Vec<u8>) -> Result<()> {
        let (owner, words) = (Self::owner(self.rank), self.device.key_words());
        self.locals.expose(region.id);
        (self.locals.regions).export(region.id, owner, key, |local, key| {
            push_words(&local.backing.handle[..words], key);
        })
    }

    fn import(&mut self, peer: Peer, key: &[u8]) -> Result<Remote> {
        let (key, device) = Key::decode(key, Self::owner(peer))?;
        match device.len() == 8 * self.links.connected(peer)?.key_words {
            true => Ok(self.imports.import(peer, key.len, None, handle(device))),
            false => Err(malformed("key")),
        }
    }

    unsafe fn forget(&mut self, remote: Remote) {
        self.imports.remove(remote.id);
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

    unsafe fn atomic(&mut self, op: Op, atomic: Atomic, old: NonNull<u64>) -> Result<Outcome> {
        // SAFETY: the contracts are the same.
        unsafe { self.submit_atomic(op, atomic, Old(old)) }
    }

    fn flush(&mut self, peer: Peer, token: Token) -> Result<Outcome> {
        self.start_flush(peer, token)
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        self.drive();
        events.append(&mut self.events);
    }

    fn check_peers(&mut self) {
        self.mail.slots.refused = false;
        // Answers that are waiting in the queues must not count as silence.
        self.drive();
        self.sweep_mailboxes();
        self.serve_resignation();
        self.watch_links();
    }

    fn close(&mut self) -> Closed {
        if !std::mem::replace(&mut self.closing, true) {
            let deadline = Instant::now() + 2 * DRAIN;
            while !self.say_goodbyes() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_micros(20));
                self.drive();
            }
        }
        self.drive();
        let may_be_written = !D::REVOKES && self.locals.is_exposed();
        let writer = may_be_written.then(|| self.await_quiet()).flatten();
        self.events.clear();
        match (
            self.tasks.iter().find(|(_, task)| task.is_callers_get()),
            writer,
        ) {
            (Some((_, task)), _) => {
                Closed::InUse(format!("rank {} has not answered a get", task.peer))
            }
            (None, Some(peer)) => Closed::InUse(format!("rank {peer} may still write to a buffer")),
            (None, None) => Closed::Released,
        }
    }
}
