//! Triggered puts, which wait until the peer signals that it is ready for them, and then go out
//! during any call into the engine.
#![allow(unsafe_code)]

use taglane_request::{Buffer, Id};
use taglane_sys::Stores;
use taglane_transports::Peer;

use super::state::{Rma, Stage};
use super::types::{Access, AccessNumber, Rows, Signal};
use crate::engine::peers::channel::word::Word;
use crate::error::{Error, Result};

impl Rma<'_> {
    /// Makes `puts` once this channel's own word at `ready.offset` holds `ready.value`, and stores
    /// `done` in its remote end's words after they have landed. They must all go to the same peer.
    ///
    /// # Safety
    /// Their sources must not change, nor their channels be closed, until
    /// [`trigger_outcome`](Self::trigger_outcome) says so or this channel is closed.
    pub unsafe fn set_trigger(
        &mut self,
        id: Id,
        (ready, done): (Signal, Signal),
        puts: impl Iterator<Item = Rows>,
    ) -> Result<()> {
        self.check_channel(id)?;
        let channel = &mut self.state.channels[id];
        assert!((channel.words).is_some_and(|words| ready.offset + 8 <= words.len));
        let (peer, trigger) = (channel.peer, &mut channel.trigger);
        (trigger.signals, trigger.outcome) = (Some((ready, done)), None);
        trigger.puts.clear();
        trigger.puts.extend(puts);
        self.state.of(peer).triggered.push(id);
        self.parts.peers.add_to_backlog(peer);
        Ok(())
    }

    /// That a channel's triggered puts have ended and their sources are free again, or else why
    /// not. After an error the device may still be reading them, until the channel is closed.
    pub fn trigger_outcome(&self, id: Id) -> Option<Result<()>> {
        let channel = &self.state.channels[id];
        match &channel.trigger.outcome {
            Some(Ok(last)) => self.has_retired(channel.peer, *last).then_some(Ok(())),
            Some(Err(error)) => Some(Err(error.clone())),
            None => self.check_channel(id).err().map(Err),
        }
    }

    /// Says whether any was set off.
    pub(super) fn fire_triggers(&mut self, peer: Peer) -> bool {
        let (mut index, mut fired) = (0, false);
        while let Some(&id) = self.state.of(peer).triggered.get(index) {
            let channel = &mut self.state.channels[id];
            let (Some((ready, done)), Some(words)) = (channel.trigger.signals, channel.words)
            else {
                unreachable!("a trigger that is set has its signals and words")
            };
            // SAFETY: the word was checked against the region, which the channel holds.
            if unsafe { Word::at(words.base, ready.offset) }.read() != ready.value {
                index += 1;
                continue;
            }
            let puts = std::mem::take(&mut channel.trigger.puts);
            self.state.of(peer).triggered.remove(index);
            let outcome = self.put_all(id, &puts, done);
            let trigger = &mut self.state.channels[id].trigger;
            (trigger.puts, trigger.outcome, fired) = (puts, Some(outcome), true);
        }
        fired
    }

    fn put_all(&mut self, id: Id, puts: &[Rows], done: Signal) -> Result<AccessNumber> {
        let (mut gauge, mut queued) =
            (self.state.channels[id].trigger.gauge, Ok::<_, Error>(false));
        let bytes = puts.iter().map(|rows| rows.count * rows.len).sum();
        gauge.copy(bytes, |stores| {
            let put = |any, rows| Ok(self.put_rows(rows, stores)? || any);
            queued = puts.iter().try_fold(false, put);
        });
        self.state.channels[id].trigger.gauge = gauge;
        if !queued? {
            return Ok(self.access(id, &Access::signal(done))?.unwrap_or_default());
        }
        // One flush covers the puts of every channel to this peer.
        self.state.channels[id].flow.unflushed = true;
        self.enqueue(id, &Access::EMPTY, Stage::Flush);
        Ok(self.enqueue(id, &Access::signal(done), Stage::Ordered))
    }

    /// Copies the rows if their target is mapped, or else queues them. Says whether any is queued.
    fn put_rows(&mut self, rows: &Rows, stores: Stores) -> Result<bool> {
        let (channel, region, len, from, to) =
            (rows.channel, rows.region, rows.len, rows.from, rows.to);
        let Some(last) = rows.count.checked_sub(1) else {
            return Ok(false);
        };
        if from.0 + last * from.1 + len > region.len {
            return Err(Error::Invalid("a row is outside its field".into()));
        }
        // The spacing there came from the peer. No row lies beyond the last.
        self.check_access(channel, to.0.saturating_add(last.saturating_mul(to.1)), len)?;
        let first = region.base.wrapping_add(from.0);
        if let Some(data) = (self.state.channels[channel].remote).and_then(|end| end.data.mapped())
        {
            // SAFETY: the rows were just checked against the region and the mapping, which last as
            // long as the channel. Their sources are unchanged by `set_trigger`'s contract.
            unsafe { stores.copy_runs((first, from.1), (data.add(to.0), to.1), len, rows.count) };
            return Ok(false);
        }
        (0..rows.count).try_fold(false, |queued, row| {
            // SAFETY: as above.
            let source = unsafe { Buffer::contiguous(first.add(row * from.1), len) };
            let mut put = Access::put(source, Some(region), to.0 + row * to.1);
            put.rail = rows.rail;
            Ok(self.access(channel, &put)?.is_some() || queued)
        })
    }
}
