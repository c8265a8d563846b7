//! Puts, gets and flushes through a bond: by a copy, by the device, or carried through the ring.
//!
//! The accesses to one peer run at once and retire in order. A flush begins only when all before
//! it have retired, because a put may be denied late and must then be carried first. Notices
//! leave as their accesses retire, and so keep their order too.
#![allow(unsafe_code)]

use taglane_request::{Buffer, Bytes, Flags, Id, Space, Table};
use taglane_tag::{Context, Tag};
use taglane_transports::{Peer, Rail, Signal, Transfer};

use super::Queues;
use super::area::Area;
use super::bond::{Bond, Partner, Purpose};
use super::order;
use crate::engine::device::Pinned;
use crate::engine::link::link_of;
use crate::engine::operation::{Owner, Work};
use crate::engine::request::{Place, Role};
use crate::engine::wire::Envelope;
use crate::engine::word::Word;
use crate::engine::{Engine, Mode};
use crate::{Error, Result};

/// With this many accesses to a peer under way, resources are short. No device queue is deeper.
pub(crate) const MOST_ACCESSES: usize = 1024;

/// A word to store in the partner's words once an access's bytes are there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark {
    pub offset: usize,
    pub value: u64,
    /// As [`Signal::trailing`].
    pub trailing: bool,
}

impl Mark {
    #[inline]
    pub fn new(offset: usize, value: u64) -> Self {
        Self {
            offset,
            value,
            trailing: false,
        }
    }
}

/// A put or get, as a front describes it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub is_get: bool,
    /// The local bytes, which are in use until the access is done. There may be none.
    pub buffer: Buffer,
    /// The area that holds them. Otherwise they are registered for this access alone.
    pub area: Option<Area>,
    /// Where they go or come from in the partner's data.
    pub offset: usize,
    pub mark: Option<Mark>,
    pub rail: Option<Rail>,
    /// It is done only when its bytes are visible at the peer.
    pub remote: bool,
    /// An empty message to send after that.
    pub notice: Option<(Context, u32, Tag)>,
}

impl Access {
    #[inline]
    pub fn put(buffer: Buffer, area: Option<Area>, offset: usize) -> Self {
        Self {
            is_get: false,
            buffer,
            area,
            offset,
            mark: None,
            rail: None,
            remote: false,
            notice: None,
        }
    }

    #[inline]
    pub fn signal(mark: Mark) -> Self {
        Self {
            mark: Some(mark),
            ..Self::put(Buffer::EMPTY, None, 0)
        }
    }
}

/// The number of an access among those to its peer. The default one has always retired.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ticket(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// These wait for their turn, to flush the bond, to begin, or to say `Quiet`.
    Flush,
    Ordered,
    Quiet,
    Device,
    /// So many of its bytes have gone through the ring.
    Carried(usize),
    Done,
    /// This send has its notice.
    Noticing(Id),
}

pub(super) struct Entry {
    pub bond: Id,
    pub access: Access,
    pub stage: Stage,
    /// Completed when the access is done, and its notice sent.
    pub request: Option<Id>,
    notice: Option<Envelope>,
    pinned: Option<Pinned>,
    error: Option<Error>,
    /// A request that somebody holds has been told how it ended.
    reported: bool,
    /// It is a flush that alone can show whether earlier puts have landed.
    covers_puts: bool,
}

impl Entry {
    /// Whether it stands for data of the user's that has not arrived, and the user does not know.
    pub fn is_undelivered(&self, bonds: &Table<Bond>) -> bool {
        let Access {
            is_get,
            buffer,
            mark,
            ..
        } = self.access;
        let is_put = !is_get && (!buffer.is_empty() || mark.is_some());
        let landed = self.error.is_none() && matches!(self.stage, Stage::Done | Stage::Noticing(_));
        let is_users = match bonds[self.bond].wanted.purpose() {
            Purpose::Window => is_put || self.covers_puts,
            // A slot's put lands by itself once it has completed, so it needs no flush.
            Purpose::Receiving(0) => is_put,
            _ => false,
        };
        is_users && !landed && !self.reported
    }
}

impl Queues {
    pub(super) fn entry(&mut self, number: u64) -> Option<&mut Entry> {
        let place = number.checked_sub(self.retired)?;
        self.accesses.get_mut(usize::try_from(place).ok()?)
    }
}

/// Does an access by plain copies and stores, if all that it touches is mapped.
#[inline(always)]
fn copy_mapped(partner: &Partner, access: &Access) -> bool {
    let len = access.buffer.len();
    let (data, words) = (partner.data.mapped(), partner.words.mapped());
    if len > 0 && data.is_none() || access.mark.is_some() && words.is_none() {
        return false;
    }
    if let Some(data) = data {
        // SAFETY: the range was checked against the mapping, which lasts as long as the bond.
        unsafe {
            let there = data.add(access.offset);
            match (access.is_get, access.buffer.as_ptr().filter(|_| len == 8)) {
                (true, Some(word)) => order::load(there, word, 8),
                (false, Some(word)) => order::store(word, there, 8),
                (true, None) => {
                    access.buffer.write(0, Bytes::new(there, len));
                    order::after_load();
                }
                (false, None) => access.buffer.read(0, Space::new(there, len)),
            }
        }
    }
    if let (Some(mark), Some(words)) = (access.mark, words) {
        // SAFETY: as above, and fronts align their words. It publishes the bytes just copied.
        unsafe { Word::at(words, mark.offset) }.publish(mark.value);
    }
    true
}

#[cold]
fn out_of_bounds(rank: Peer, offset: usize, len: usize, size: usize) -> Error {
    Error::Invalid(format!(
        "{len} bytes at byte {offset} are outside the {size} bytes of rank {rank}"
    ))
}

impl Engine {
    /// Checks that a paired bond is open, and that a range lies inside its partner's data.
    #[inline(always)]
    pub(crate) fn check_access(&self, id: Id, offset: usize, len: usize) -> Result<()> {
        self.check_bond(id)?;
        let bond = &self.memories.bonds[id];
        let size = bond.partner.as_ref().map_or(0, |partner| partner.data.len);
        match offset <= size && len <= size - offset {
            true => Ok(()),
            false => Err(out_of_bounds(bond.peer, offset, len, size)),
        }
    }

    /// Starts an access through a paired bond. Gives `None` if it is done already.
    #[inline(always)]
    pub(crate) fn access(&mut self, id: Id, access: &Access) -> Result<Option<Ticket>> {
        let ticket = self.queue_access(id, access)?;
        if ticket.is_some() {
            self.settle();
        }
        Ok(ticket)
    }

    /// As [`access`](Self::access), for a window. One in mapped memory never waits, so this is
    /// where it learns that its target has died or dropped the window.
    #[inline(always)]
    pub(crate) fn access_window(&mut self, id: Id, access: &Access) -> Result<Option<Ticket>> {
        self.keep_time();
        let ticket = self.access(id, access)?;
        let traffic = self.traffic(self.memories.bonds[id].peer);
        traffic.count_access(access.is_get, access.buffer.len());
        Ok(ticket)
    }

    #[inline(always)]
    pub(super) fn queue_access(&mut self, id: Id, access: &Access) -> Result<Option<Ticket>> {
        self.check_access(id, access.offset, access.buffer.len())?;
        let bond = &self.memories.bonds[id];
        let Some(partner) = &bond.partner else {
            return Err(Error::Stale);
        };
        let peer = bond.peer;
        if let Some(Mark { offset, .. }) = access.mark
            && offset + 8 > partner.words.len
        {
            return Err(out_of_bounds(peer, offset, 8, partner.words.len));
        }
        if !copy_mapped(partner, access) {
            let ticket = self.enqueue_access(id, access, Stage::Device);
            self.begin_access(peer, ticket.0 - 1);
            return Ok(Some(ticket));
        }
        let first = bond.pending == 0;
        match access.notice {
            None => self.nudge(peer),
            Some((context, to, tag))
                if first && self.try_send(context, to, tag, &Buffer::EMPTY) => {}
            Some(_) => return Ok(Some(self.enqueue_access(id, access, Stage::Done))),
        }
        Ok(None)
    }

    /// Starts a flush of a bond, which ends when all its earlier accesses are visible at the peer
    /// and their notices are sent. Then it sends `notice`. Gives `None` if there is nothing to do.
    pub(crate) fn flush_bond(
        &mut self,
        id: Id,
        notice: Option<(Context, u32, Tag)>,
    ) -> Result<Option<Ticket>> {
        let bond = &self.memories.bonds[id];
        if !bond.unflushed && bond.pending == 0 && notice.is_none() {
            return Ok(None);
        }
        if self.closing {
            return Err(Error::Closed);
        }
        let nothing = Access::put(Buffer::EMPTY, None, 0);
        let ticket = self.enqueue_access(id, &Access { notice, ..nothing }, Stage::Flush);
        self.settle();
        Ok(Some(ticket))
    }

    /// Once a bond has no access under way, whether any has failed.
    pub(crate) fn bond_outcome(&self, id: Id) -> Option<Result<()>> {
        let bond = &self.memories.bonds[id];
        let failure = (bond.pending == 0).then(|| bond.failure.clone())?;
        Some(
            failure
                .inspect(|_| bond.reported.set(true))
                .map_or(Ok(()), Err),
        )
    }

    pub(super) fn queue_flush(&mut self, id: Id) -> Ticket {
        self.enqueue_access(id, &Access::put(Buffer::EMPTY, None, 0), Stage::Flush)
    }

    pub(super) fn queue_quiet(&mut self, id: Id) {
        self.queue_flush(id);
        self.enqueue_access(id, &Access::put(Buffer::EMPTY, None, 0), Stage::Quiet);
    }

    #[inline(never)]
    pub(super) fn enqueue_access(&mut self, id: Id, access: &Access, stage: Stage) -> Ticket {
        let bond = &mut self.memories.bonds[id];
        bond.pending += 1;
        let peer = bond.peer;
        if let Some(area) = access.area {
            self.hold_area(area);
        }
        let address = |(context, to, tag)| Some(self.address_to(context, to, tag)?.1);
        let notice = access.notice.and_then(address);
        let queues = &mut self.link(peer).remote;
        queues.accesses.push_back(Entry {
            bond: id,
            access: *access,
            stage,
            request: None,
            notice,
            pinned: None,
            error: None,
            reported: false,
            covers_puts: false,
        });
        let ticket = Ticket(queues.retired + queues.accesses.len() as u64);
        self.note_backlog(peer);
        ticket
    }

    /// Whether an access, and every earlier one to its peer, has ended.
    #[inline]
    pub(crate) fn has_retired(&mut self, peer: Peer, ticket: Ticket) -> bool {
        ticket.0 <= self.link(peer).remote.retired
    }

    /// The error of a link on which an access may have failed.
    pub(super) fn link_failure(&mut self, peer: Peer) -> Option<Error> {
        let broken = self.link(peer).staged.broken.clone();
        self.gone.get(&peer).cloned().or(broken)
    }

    /// Whether another access to a peer would have to wait for resources. With `strictly`, a full
    /// device queue or ring counts too.
    #[inline]
    pub(crate) fn is_congested(&mut self, peer: Peer, strictly: bool) -> bool {
        let link = self.link(peer);
        let stalled = || !(link.staged.stalled.is_empty() && link.remote.carrying.is_empty());
        link.remote.accesses.len() >= MOST_ACCESSES || strictly && stalled()
    }

    /// Makes a request for [`follow`](Self::follow), before there is anything to undo.
    pub(crate) fn access_request(&mut self, peer: Peer) -> Result<Id> {
        self.create(Flags::ACTIVE, peer, Role::Other, Buffer::EMPTY)
    }

    /// Has a request complete with an access, or at once if that has ended or there is none.
    pub(crate) fn follow(&mut self, id: Id, ticket: Option<Ticket>, request: Id) {
        let bond = &self.memories.bonds[id];
        let queues = &mut link_of(&mut self.links, bond.peer).remote;
        match ticket.and_then(|ticket| queues.entry(ticket.0 - 1)) {
            Some(entry) => entry.request = Some(request),
            None => {
                let error = ticket.and_then(|_| bond.failure.clone());
                self.end_request(Some(request), error);
            }
        }
    }

    /// Says whether that gave an error to a request that somebody holds.
    fn end_request(&mut self, request: Option<Id>, error: Option<Error>) -> bool {
        match (request, error) {
            (Some(request), Some(error)) => {
                let is_held = !self.requests[request].flags.contains(Flags::DETACHED);
                self.fail(request, error);
                return is_held;
            }
            (Some(request), None) => self.complete(request),
            (None, _) => {}
        }
        false
    }

    pub(super) fn entry(&mut self, peer: Peer, number: u64) -> &mut Entry {
        let entry = self.link(peer).remote.entry(number);
        entry.expect("the access has not retired")
    }

    /// Gives an access to the device, or else to the ring.
    #[inline(never)]
    fn begin_access(&mut self, peer: Peer, number: u64) {
        let Entry { bond, access, .. } = *self.entry(peer, number);
        if access.buffer.is_empty() && access.mark.is_none() {
            return self.end_access(peer, number, None);
        }
        let Some(mut work) = self.device_work(peer, number) else {
            return self.carry(peer, number);
        };
        if !access.is_get && (access.remote || access.notice.is_some()) {
            work = work.flushed();
        } else if !access.is_get {
            self.memories.bonds[bond].unflushed = true;
        }
        self.entry(peer, number).stage = Stage::Device;
        self.submit(work.on(access.rail), Owner::Access(peer, number));
    }

    fn device_work(&mut self, peer: Peer, number: u64) -> Option<Work> {
        let Entry { bond, access, .. } = *self.entry(peer, number);
        let bond = &self.memories.bonds[bond];
        let (partner, denied) = (bond.partner?, bond.denied);
        let signal = match access.mark {
            None => None,
            Some(mark) => Some(Signal {
                remote: partner.words.remote?,
                offset: mark.offset,
                value: mark.value,
                trailing: mark.trailing,
            }),
        };
        if access.buffer.is_empty() {
            return Some(Work::put(peer, None, signal));
        }
        let (remote, start) = (
            partner.data.remote.filter(|_| !denied)?,
            access.buffer.as_ptr()?,
        );
        let local = match access.area {
            Some(area) => self.area_region(area, peer)?,
            None => {
                use taglane_transports::Protection::{Read, ReadWrite};
                let device = self.link(peer).device;
                let needs = if access.is_get { ReadWrite } else { Read };
                let pinned = self.devices[device].pin(&access.buffer, needs)?;
                self.entry(peer, number).pinned.insert(pinned).region()
            }
        };
        let transfer = Transfer {
            local,
            local_offset: start.addr() - local.base.addr(),
            remote,
            remote_offset: access.offset,
            len: access.buffer.len(),
        };
        Some(match access.is_get {
            true => Work::get(peer, transfer),
            false => Work::put(peer, Some(transfer), signal),
        })
    }

    /// The device has finished with an access.
    pub(in crate::engine) fn handle_access(
        &mut self,
        peer: Peer,
        number: u64,
        result: taglane_transports::Result<()>,
    ) {
        use taglane_transports::Error::{Denied, Exhausted};
        let entry = self.entry(peer, number);
        let (bond, has_bytes) = (entry.bond, !entry.access.buffer.is_empty());
        if let Some(pinned) = entry.pinned.take() {
            let device = self.link(peer).device;
            self.devices[device].unpin(pinned);
        }
        match result {
            Ok(()) => self.end_access(peer, number, None),
            Err(cause @ (Denied(_) | Exhausted(_))) if has_bytes => {
                self.memories.bonds[bond].denied |= matches!(cause, Denied(_));
                self.carry(peer, number);
            }
            Err(cause) => {
                let error = self.break_link(peer, cause);
                self.end_access(peer, number, Some(error));
            }
        }
    }

    /// An access no longer uses its local bytes.
    pub(super) fn end_access(&mut self, peer: Peer, number: u64, error: Option<Error>) {
        let entry = self.entry(peer, number);
        (entry.stage, entry.error) = (Stage::Done, error.clone());
        let request = entry.request.take_if(|_| entry.notice.is_none());
        if self.end_request(request, error) {
            self.entry(peer, number).reported = true;
        }
    }

    /// Takes the oldest accesses through the steps that must be in order. Says whether any moved.
    pub(super) fn retire_accesses(&mut self, peer: Peer) -> bool {
        let mut moved = false;
        while self.step_oldest(peer) {
            moved = true;
        }
        moved
    }

    fn step_oldest(&mut self, peer: Peer) -> bool {
        let link = link_of(&mut self.links, peer);
        let (number, failed) = (
            link.remote.retired,
            link.gone || link.staged.broken.is_some(),
        );
        let offered = link.remote.offers.is_empty();
        let Some(entry) = link.remote.accesses.front_mut() else {
            return false;
        };
        match entry.stage {
            Stage::Device | Stage::Carried(_) => return false,
            Stage::Flush | Stage::Ordered | Stage::Quiet if failed => {
                let bond = &mut self.memories.bonds[entry.bond];
                entry.covers_puts = std::mem::take(&mut bond.unflushed);
                let error = self.link_failure(peer);
                self.end_access(peer, number, error);
            }
            Stage::Flush if std::mem::take(&mut self.memories.bonds[entry.bond].unflushed) => {
                (entry.stage, entry.covers_puts) = (Stage::Device, true);
                self.submit(Work::flush(peer), Owner::Access(peer, number));
            }
            Stage::Flush => {
                let error = self.memories.bonds[entry.bond].failure.clone();
                self.end_access(peer, number, error);
            }
            Stage::Ordered => self.begin_access(peer, number),
            Stage::Quiet => {
                let bond = entry.bond;
                if !(offered && self.write_quiet(bond)) {
                    return false;
                }
                self.end_access(peer, number, None);
            }
            Stage::Done => match entry.notice.take().filter(|_| entry.error.is_none()) {
                Some(envelope) => self.send_notice(peer, envelope),
                None => self.retire_oldest(peer),
            },
            Stage::Noticing(send) => {
                // One that a full receiver makes wait for its match has left all the same.
                let announced = matches!(self.requests[send].place, Place::Handshake(_));
                if self.is_active(send) && !announced {
                    return false;
                }
                let error = self.outcome(send).err().filter(|e| *e != Error::Active);
                self.free(send);
                self.end_access(peer, number, error);
            }
        }
        true
    }

    /// Queues the notice of the oldest access. The pump that called this then writes it.
    fn send_notice(&mut self, peer: Peer, envelope: Envelope) {
        let number = self.link(peer).remote.retired;
        if let Some(error) = self.link_failure(peer) {
            return self.end_access(peer, number, Some(error));
        }
        // Not by `create`, because a notice is owed even while the engine closes.
        let role = Role::Send(envelope, Mode::Standard);
        let request =
            crate::engine::request::Request::new(Flags::ACTIVE, peer, role, Buffer::EMPTY);
        match self.requests.insert(request) {
            Ok(send) => {
                self.entry(peer, number).stage = Stage::Noticing(send);
                self.enqueue_send(send, peer);
            }
            Err(cause) => self.end_access(peer, number, Some(Error::no_memory(cause))),
        }
    }

    fn retire_oldest(&mut self, peer: Peer) {
        let queues = &mut self.link(peer).remote;
        let Some(entry) = queues.accesses.pop_front() else {
            return;
        };
        queues.retired += 1;
        self.memories.bonds[entry.bond].pending -= 1;
        match entry.error {
            None => _ = self.end_request(entry.request, None),
            Some(_) => self.retire_failed(&entry),
        }
        if let Some(area) = entry.access.area {
            self.drop_area(area);
        }
        self.review_bond(entry.bond);
    }

    #[cold]
    fn retire_failed(&mut self, entry: &Entry) {
        let reported = self.end_request(entry.request, entry.error.clone()) || entry.reported;
        let is_lost = entry.is_undelivered(&self.memories.bonds);
        let bond = &mut self.memories.bonds[entry.bond];
        bond.failure = bond.failure.take().or(entry.error.clone());
        bond.lost_puts += usize::from(is_lost && !entry.covers_puts);
        bond.unconfirmed |= is_lost && entry.covers_puts;
        bond.reported.set(bond.reported.get() || reported);
    }
}
