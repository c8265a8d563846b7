//! Operations in flight: cutting them into commands, retrying, completing and flushing.
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};

use super::Nic;
use super::device::{Bytes, Device, Place, Step, Word, Work};
use super::mail::Errand;
use crate::{Error, Event, Op, Outcome, Peer, Rail, Result, Signal, Token, Transfer};

/// Who hears of a task's end.
#[derive(Clone, Copy)]
pub(super) enum Owner {
    Caller(Token),
    Mail(Errand),
    /// Its failure has been reported, and it only waits for the device to finish its commands.
    Abandoned,
}

/// One put, signal or get, from its post until all its commands have finished.
pub(super) struct Task {
    pub peer: Peer,
    pub owner: Owner,
    pub rail: Option<Rail>,
    pub get: bool,
    pub transfer: Option<Transfer>,
    pub signal: Option<Signal>,
    /// The target has yet to be sent a notice.
    pub bell: bool,
    /// Its place among the link's tasks, for flushes.
    number: u64,
    /// It was the caller's.
    callers: bool,
    sent: usize,
    signalled: bool,
    posted: usize,
    in_flight: usize,
    /// It is in the backlog, which alone may end it.
    queued: bool,
    failed: bool,
}

impl Task {
    pub fn new(peer: Peer, owner: Owner) -> Self {
        Self {
            peer,
            owner,
            rail: None,
            get: false,
            transfer: None,
            signal: None,
            bell: false,
            number: 0,
            callers: matches!(owner, Owner::Caller(_)),
            sent: 0,
            signalled: false,
            posted: 0,
            in_flight: 0,
            queued: false,
            failed: false,
        }
    }

    fn all_posted(&self) -> bool {
        self.sent == self.transfer.map_or(0, |t| t.len)
            && self.signalled == self.signal.is_some()
            && !self.bell
    }

    fn remotes(&self) -> impl Iterator<Item = crate::Remote> {
        let (bytes, word) = (self.transfer, self.signal);
        (bytes.map(|t| t.remote).into_iter()).chain(word.map(|s| s.remote))
    }

    pub fn is_callers_get(&self) -> bool {
        self.get && self.callers
    }

    /// Whether it is the read that learns if a failed peer has stopped writing.
    fn is_last_probe(&self) -> bool {
        matches!(self.owner, Owner::Mail(Errand::Probe { failed: true }))
    }

    fn is_flushed(&self) -> bool {
        !self.get && matches!(self.owner, Owner::Caller(_))
    }
}

/// A flush that waits for the writes numbered below `before`.
pub(super) struct Flush {
    token: Token,
    before: u64,
    remaining: usize,
}

impl<D: Device> Nic<D> {
    /// Checks and starts an operation of the caller's.
    ///
    /// # Safety
    /// The handles must be live, and the local range left alone until completion.
    pub(super) unsafe fn submit(
        &mut self,
        op: Op,
        get: bool,
        transfer: Option<Transfer>,
        mut signal: Option<Signal>,
    ) -> Result<Outcome> {
        if let Some(transfer) = &transfer {
            transfer.check()?;
            if !(1..=self.capabilities.max_transfer).contains(&transfer.len) {
                let len = transfer.len;
                return Err(Error::Invalid(format!("cannot transfer {len} bytes")));
            }
        }
        if let Some(signal) = &mut signal {
            signal.check()?;
            signal.trailing &= transfer.is_some_and(|t| {
                t.remote.id == signal.remote.id
                    && t.remote_offset + t.len == signal.offset
                    && t.local.len - t.local_offset - t.len >= 8
                    && (signal.offset + 8).is_multiple_of(self.capabilities.line_size)
            });
        }
        let mut task = Task::new(op.peer, Owner::Caller(op.token));
        (task.rail, task.get, task.transfer, task.signal) = (op.rail, get, transfer, signal);
        if task.remotes().any(|r| self.imports[r.id].peer != op.peer) {
            return Err(Error::Invalid("the region is another peer's".into()));
        }
        self.links.working(op.peer)?.watch.used();
        // If the peer has left since the last poll, its keys may name another's memory by now.
        self.read_mailbox(op.peer);
        let link = &self.links[op.peer];
        // SAFETY: the caller's promise is the one that `start` needs.
        if link.failure.is_none() && link.queued == 0 && unsafe { self.start(task) } {
            Ok(Outcome::Pending)
        } else {
            Ok(Outcome::Retry)
        }
    }

    /// Posts as much of a task as fits, or nothing at all and returns false.
    ///
    /// # Safety
    /// The handles must be live, and the local range left alone until the task ends.
    pub(super) unsafe fn start(&mut self, mut task: Task) -> bool {
        let link = &mut self.links[task.peer];
        task.number = link.started;
        let id = self.tasks.insert(task);
        // The device reads the source by itself, so the CPU's stores have to come first.
        fence(Ordering::Release);
        let busy = self.advance(id);
        let task = &mut self.tasks[id];
        if busy && task.posted == 0 {
            self.tasks.remove(id);
            return false;
        }
        let link = &mut self.links[task.peer];
        link.started += 1;
        link.tasks += 1;
        link.writes += usize::from(task.is_flushed());
        task.remotes().for_each(|remote| self.imports.hold(remote));
        if busy || task.failed {
            self.enqueue(id);
        }
        true
    }

    fn enqueue(&mut self, id: usize) {
        let task = &mut self.tasks[id];
        task.queued = true;
        self.links[task.peer].queued += 1;
        self.backlog.push_back(id);
    }

    /// Posts commands until none can go, and says whether a full queue was the reason.
    fn advance(&mut self, id: usize) -> bool {
        let task = &mut self.tasks[id];
        let link = &mut self.links[task.peer];
        while !task.all_posted() {
            if link.failure.is_some() && !task.is_last_probe() {
                task.failed = true;
                break;
            }
            let place = |remote: crate::Remote, offset| Place {
                key: &self.imports[remote.id].key,
                offset,
            };
            let rest = task.transfer.filter(|t| task.sent < t.len);
            let work = Work {
                task: id,
                get: task.get,
                rail: task.rail,
                bytes: rest.map(|t| Bytes {
                    local: Place {
                        key: &self.locals.table[t.local.id].key,
                        offset: t.local_offset + task.sent,
                    },
                    pointer: t.local.base.wrapping_add(t.local_offset + task.sent),
                    remote: place(t.remote, t.remote_offset + task.sent),
                    len: t.len - task.sent,
                }),
                word: task.signal.filter(|_| !task.signalled).map(|s| Word {
                    remote: place(s.remote, s.offset),
                    value: s.value,
                    trailing: s.trailing,
                }),
                bell: (task.signal.filter(|_| task.bell))
                    .map(|s| place(s.remote, self.mail.layout.sink())),
                total: task.transfer.map_or(0, |t| t.len),
                posted: task.posted,
                in_flight: task.in_flight,
            };
            // SAFETY: whoever started the task leaves its local range alone until it ends.
            match unsafe { self.device.post(&mut link.path, &work) } {
                Ok(Step::Posted { len, word, bell }) => {
                    task.sent += len;
                    task.signalled |= word;
                    task.bell &= !bell;
                    task.posted += 1;
                    task.in_flight += 1;
                    link.in_flight += 1;
                    link.unfinished += usize::from(task.callers);
                }
                Ok(Step::Busy) => return true,
                Ok(Step::Wait) => break,
                Err(error) => {
                    task.failed = true;
                    let peer = task.peer;
                    self.fail(peer, error);
                    break;
                }
            }
        }
        false
    }

    /// Gives each task in the backlog one more try.
    pub(super) fn retry_backlog(&mut self) {
        for _ in 0..self.backlog.len() {
            if let Some(id) = self.backlog.pop_front() {
                let task = &mut self.tasks[id];
                task.queued = false;
                self.links[task.peer].queued -= 1;
                self.resume(id);
            }
        }
    }

    fn resume(&mut self, id: usize) {
        if self.advance(id) {
            self.enqueue(id);
        } else if self.tasks[id].in_flight == 0 {
            let task = self.tasks.remove(id);
            self.end(task);
        }
    }

    pub(super) fn handle_finished(&mut self, id: usize, result: Result<()>) {
        let task = &mut self.tasks[id];
        let (peer, queued) = (task.peer, task.queued);
        task.in_flight -= 1;
        task.failed |= result.is_err();
        let link = &mut self.links[peer];
        link.unfinished -= usize::from(task.callers);
        if let Owner::Abandoned = task.owner {
            if task.in_flight == 0 {
                self.tasks.remove(id);
            }
            if link.unfinished == 0 {
                self.mail.declare_quiet(peer);
            }
            return;
        }
        link.in_flight -= 1;
        link.watch.answered();
        if let Err(error) = result {
            self.fail(peer, error);
        }
        if !queued {
            self.resume(id);
        }
    }

    /// Fails a silent peer's puts without waiting for the device. A get could still land, so only
    /// the device can end it.
    pub(super) fn abandon(&mut self, peer: Peer) {
        self.retry_backlog();
        let silent = self.tasks.iter().filter(|(_, task)| {
            let lands = task.is_callers_get() || task.is_last_probe();
            task.peer == peer && !lands && !matches!(task.owner, Owner::Abandoned)
        });
        for id in silent.map(|(id, _)| id).collect::<Vec<_>>() {
            let task = &mut self.tasks[id];
            self.links[peer].in_flight -= task.in_flight;
            let failed = Task {
                failed: true,
                ..*task
            };
            task.owner = Owner::Abandoned;
            self.end(failed);
        }
    }

    fn end(&mut self, task: Task) {
        task.remotes().for_each(|r| self.imports.forget(r));
        let link = &mut self.links[task.peer];
        link.tasks -= 1;
        link.lost_write |= task.failed && task.is_flushed();
        match task.owner {
            Owner::Caller(token) => {
                let result = link.verdict(task.failed);
                self.events.push(Event::Completed(token, result));
            }
            Owner::Mail(errand) => return self.handle_errand(task.peer, errand, task.failed),
            Owner::Abandoned => {}
        }
        if task.is_flushed() {
            link.writes -= 1;
            for flush in link.flushes.iter_mut().filter(|f| task.number < f.before) {
                flush.remaining -= 1;
            }
            while let Some(&Flush {
                token,
                remaining: 0,
                ..
            }) = link.flushes.front()
            {
                link.flushes.pop_front();
                let result = link.verdict(link.lost_write);
                self.events.push(Event::Completed(token, result));
            }
        }
    }

    /// A write ends only once it has arrived, so a flush just waits for the earlier ones.
    pub(super) fn start_flush(&mut self, peer: Peer, token: Token) -> Result<Outcome> {
        let link = self.links.working(peer)?;
        if link.writes == 0 {
            return Ok(Outcome::Done);
        }
        link.flushes.push_back(Flush {
            token,
            before: link.started,
            remaining: link.writes,
        });
        Ok(Outcome::Pending)
    }
}
