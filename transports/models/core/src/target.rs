//! The target's half of a command: holding it back, tearing it, and answering.
#![allow(unsafe_code)]

use std::collections::HashSet;

use crate::arrival::Arrival;
use crate::memory::{self, Shuffle};
use crate::wire::{self, Header};
use crate::{Change, Fabric, Fault, Place, Port, Update};

/// Carries out an atomic, and gives the old value's bytes. It is a read and then a write, so it is
/// atomic among the commands of this node, and not with the CPU.
///
/// # Safety
/// The command's range must be mapped and writable at `address`.
unsafe fn update(header: &Header, address: usize) -> Result<[u8; 8], Fault> {
    let (len, mut old) = (header.len as usize, Vec::new());
    let change = Change::ALL.get(usize::from(header.change));
    let is_valid = matches!(len, 4 | 8) && address.is_multiple_of(len);
    let update = Update {
        change: *change.filter(|_| is_valid).ok_or(Fault::Range)?,
        operand: header.operand,
        compare: header.compare,
    };
    // SAFETY: the caller vouches for the range.
    unsafe { memory::read(address, len, &mut old) };
    let old = std::array::from_fn(|at| old.get(at).copied().unwrap_or(0));
    let new = update.apply(u64::from_le_bytes(old), len).to_le_bytes();
    // SAFETY: as above.
    unsafe { memory::write_line(address, &new[..len]) };
    Ok(old)
}

impl<P: Port> Fabric<P> {
    pub(crate) fn arrive(&mut self, wire: u64, header: Header, payload: Vec<u8>) {
        // A torn ordered command holds up its whole path, so that is rarer.
        let odds = if header.ordered == 0 { 2 } else { 8 };
        self.arrivals.push(Arrival {
            wire,
            header,
            payload,
            hold: self.rng.u8(..12).saturating_sub(8),
            tear: self.rng.u8(..odds) == 0,
            word_landed: false,
            notified: header.has_notice == 0,
            shuffle: None,
        });
    }

    /// Lands part of what has arrived.
    pub(crate) fn land(&mut self) {
        let mut unfinished = HashSet::new();
        let mut arrivals = std::mem::take(&mut self.arrivals);
        arrivals.retain_mut(|arrival| {
            let header = arrival.header;
            // The origin, the target port and the route are the unit of ordering.
            let path = (header.from, header.port, header.path);
            let ordered = header.ordered != 0;
            let outcome = if arrival.hold > 0 || (ordered && unfinished.contains(&path)) {
                arrival.hold = arrival.hold.saturating_sub(1);
                Ok(false)
            } else {
                self.advance(arrival)
            };
            match outcome {
                Ok(false) => drop(unfinished.insert(path)),
                Ok(true) => {}
                Err(fault) => self.answer(arrival, fault as u8, 0, 0),
            }
            outcome == Ok(false)
        });
        self.arrivals = arrivals;
    }

    /// Takes a command one step on, and says whether it is done.
    fn advance(&mut self, arrival: &mut Arrival) -> Result<bool, Fault> {
        let header = arrival.header;
        let (get, len) = (header.kind == wire::GET, header.len as usize);
        let state = self.ports.get_mut(&header.port).ok_or(Fault::Peer)?;
        // A transient error may be the loss of an answer, so an atomic takes effect before it.
        let is_atomic = header.kind == wire::ATOMIC;
        let injected = Fault::from_code(header.fault);
        if !(is_atomic && injected == Err(Fault::Transient)) {
            injected?;
        }
        // The region is looked up at every step, since it may have been deregistered meanwhile.
        let region = state.regions.reach(header.remote, len, !get)?;
        let address = region.resolve(header.remote.at, len, !get)?;
        if is_atomic {
            // SAFETY: the range was just found in a writable region.
            let old = unsafe { update(&header, address) }?;
            injected?;
            self.answer(arrival, 0, (&raw const old).expose_provenance(), len);
            return Ok(true);
        }
        let place = |at| Place {
            at,
            ..header.remote
        };
        let flag = (header.has_flag != 0)
            .then(|| region.resolve(header.flag_at, 8, true))
            .transpose()?;
        let line = state.model.line();
        let mut notify = |arrival: &mut Arrival| {
            let end = place(header.remote.at + header.len);
            let done = std::mem::replace(&mut arrival.notified, true)
                || state.is_closed
                || state.model.notify(header.from, get, end, header.notice);
            if done { Ok(()) } else { Err(Fault::Broken) }
        };
        if get {
            notify(arrival)?;
            self.answer(arrival, 0, address, len);
            return Ok(true);
        }

        let bytes = arrival.payload.get(..len).ok_or(Fault::Range)?;
        let ordered = header.ordered != 0;
        let shuffle = (arrival.shuffle)
            .get_or_insert_with(|| Shuffle::new(address, len, line, ordered, &mut self.rng));
        let tear = std::mem::take(&mut arrival.tear);
        // A put with a flag may stop with all its lines written.
        let stops = shuffle.remaining() + usize::from(flag.is_some());
        // Order is promised between lines, and not within the last one.
        let word_first =
            tear && ordered && len > 8 && (address + len).is_multiple_of(8) && self.rng.bool();
        let count = match (tear, word_first) {
            (true, true) => shuffle.remaining() - 1,
            (true, false) => self.rng.usize(..stops.max(1)),
            (false, _) => usize::MAX,
        };
        let unwritten = &bytes[..len - 8 * usize::from(arrival.word_landed)];
        // SAFETY: the range was just found in a writable region.
        unsafe { shuffle.write(address, unwritten, count) };
        if word_first {
            arrival.word_landed = true;
            // SAFETY: the word is the end of that range.
            unsafe { memory::write_line(address + len - 8, &bytes[len - 8..]) };
        }
        if let Some(flag) = flag.filter(|_| !tear || region.relaxed) {
            // SAFETY: the word was just found in a writable region.
            unsafe { memory::write_line(flag, &header.flag_value.to_ne_bytes()) };
        }
        if tear {
            if P::EARLY_NOTICES {
                notify(arrival)?;
            }
            return Ok(false);
        }
        notify(arrival)?;
        self.answer(arrival, 0, 0, 0);
        Ok(true)
    }

    /// Answers a command, with the `len` bytes at `address` that `advance` found for a get
    /// or an atomic.
    fn answer(&mut self, arrival: &Arrival, fault: u8, address: usize, len: usize) {
        let header = Header {
            kind: wire::ANSWER,
            payload: len as u64,
            fault,
            ..arrival.header
        };
        if let Some(wire) = self.wires.get_mut(&arrival.wire) {
            // SAFETY: the range is empty, is the caller's, or was found in a region under the lock.
            wire.push(&header, |bytes| unsafe {
                memory::read(address, len, bytes)
            });
        }
    }
}
