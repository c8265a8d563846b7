//! Puts that wait until the peer asks for them, and then go out during any call into the engine.
#![allow(unsafe_code)]

use taglane_request::{Buffer, Gauge, Id, Stores};
use taglane_transports::Peer;

use super::access::{Access, Mark, Stage, Ticket};
use super::area::Area;
use crate::engine::Engine;
use crate::engine::word::Word;
use crate::{Error, Result};

/// Equally spaced runs of an area, and their places in the data of a bond's partner.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub bond: Id,
    /// An area that `bond` shows, and so holds.
    pub area: Area,
    pub count: usize,
    pub len: usize,
    /// The offset of the first run and the distance between runs, here and there.
    pub from: (usize, usize),
    pub to: (usize, usize),
}

#[derive(Default)]
pub(super) struct Gate {
    /// The word of this bond that opens it, and the mark that follows the puts.
    marks: Option<(Mark, Mark)>,
    /// It keeps its room, so that a warm loop allocates nothing.
    puts: Vec<Rows>,
    gauge: Gauge,
    /// How the last opening went.
    outcome: Option<Result<Ticket>>,
}

impl Engine {
    /// Makes `puts` once this bond's own word at `ready.offset` holds `ready.value`, and stores
    /// `done` in its partner's words after they have landed. They must all go to the same peer.
    ///
    /// # Safety
    /// Their sources must not change, nor their bonds be closed, until the gate's ticket has
    /// retired or this bond is closed.
    pub(crate) unsafe fn shut_gate(
        &mut self,
        id: Id,
        (ready, done): (Mark, Mark),
        puts: impl Iterator<Item = Rows>,
    ) -> Result<()> {
        self.check_bond(id)?;
        let bond = &mut self.memories.bonds[id];
        assert!(bond.words.is_some_and(|area| ready.offset + 8 <= area.len));
        (bond.gate.marks, bond.gate.outcome) = (Some((ready, done)), None);
        bond.gate.puts.clear();
        bond.gate.puts.extend(puts);
        let peer = bond.peer;
        self.link(peer).remote.gated.push(id);
        self.note_backlog(peer);
        Ok(())
    }

    /// That a gate's puts have ended and their sources are free again, or else why not. After an
    /// error the device may still be reading them, until the bond is closed.
    pub(crate) fn gate_outcome(&mut self, id: Id) -> Option<Result<()>> {
        let bond = &self.memories.bonds[id];
        match (bond.peer, &bond.gate.outcome) {
            (peer, &Some(Ok(ticket))) => self.has_retired(peer, ticket).then_some(Ok(())),
            (_, Some(Err(error))) => Some(Err(error.clone())),
            (_, None) => self.check_bond(id).err().map(Err),
        }
    }

    /// Says whether any opened.
    pub(super) fn open_gates(&mut self, peer: Peer) -> bool {
        let (mut index, mut opened) = (0, false);
        while let Some(&id) = self.link(peer).remote.gated.get(index) {
            let bond = &mut self.memories.bonds[id];
            let (Some((ready, done)), Some(words)) = (bond.gate.marks, bond.words) else {
                unreachable!("a shut gate has its marks and words")
            };
            // SAFETY: the word was checked against the area, which the bond holds.
            if unsafe { Word::at(words.base, ready.offset) }.read() != ready.value {
                index += 1;
                continue;
            }
            let puts = std::mem::take(&mut bond.gate.puts);
            self.link(peer).remote.gated.remove(index);
            let outcome = self.put_rows(id, &puts, done);
            let gate = &mut self.memories.bonds[id].gate;
            (gate.puts, gate.outcome, opened) = (puts, Some(outcome), true);
        }
        opened
    }

    /// Copies the rows if their target is mapped, or else queues them. Says whether any is queued.
    fn put_each(&mut self, rows: &Rows, stores: Stores) -> Result<bool> {
        let Rows {
            bond,
            area,
            count,
            len,
            from,
            to,
        } = *rows;
        let Some(last) = count.checked_sub(1) else {
            return Ok(false);
        };
        if from.0 + last * from.1 + len > area.len {
            return Err(Error::Invalid("a row is outside its field".into()));
        }
        // The peer's spacing came from the peer. No row lies beyond the last.
        self.check_access(bond, to.0.saturating_add(last.saturating_mul(to.1)), len)?;
        let partner = self.memories.bonds[bond].partner.as_ref();
        if let Some(data) = partner.and_then(|partner| partner.data.mapped()) {
            // SAFETY: the rows were just checked against the area and the mapping, which last as
            // long as the bond. Their sources are unchanged by `shut_gate`'s contract.
            unsafe {
                stores.copy_runs(
                    (area.base.add(from.0), from.1),
                    (data.add(to.0), to.1),
                    len,
                    count,
                )
            };
            return Ok(false);
        }
        (0..count).try_fold(false, |queued, row| {
            // SAFETY: as above.
            let source = unsafe { Buffer::contiguous(area.base.add(from.0 + row * from.1), len) };
            let put = Access::put(source, Some(area), to.0 + row * to.1);
            Ok(self.queue_access(bond, &put)?.is_some() || queued)
        })
    }

    fn put_rows(&mut self, id: Id, puts: &[Rows], done: Mark) -> Result<Ticket> {
        let mut gauge = self.memories.bonds[id].gate.gauge;
        let mut queued: Result<bool> = Ok(false);
        gauge.copy(
            puts.iter().map(|rows| rows.count * rows.len).sum(),
            |stores| {
                queued = (puts.iter())
                    .try_fold(false, |any, rows| Ok(self.put_each(rows, stores)? || any));
            },
        );
        self.memories.bonds[id].gate.gauge = gauge;
        if !queued? {
            let ticket = self.queue_access(id, &Access::signal(done))?;
            return Ok(ticket.unwrap_or_default());
        }
        // One flush covers the puts of every bond to this peer.
        self.memories.bonds[id].unflushed = true;
        self.queue_flush(id);
        Ok(self.enqueue_access(id, &Access::signal(done), Stage::Ordered))
    }
}
