//! Operations in flight: cutting them into commands, retrying, completing and flushing.
#![allow(unsafe_code)]

use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use super::device::{Bytes, Device, Step, Target, Update, Word, Work};
use super::slots::SINK;
use super::state::{Nic, Owner, Task};
use crate::atomic::Old;
use crate::common::regions::Location;
use crate::{Atomic, Event, Op, Outcome, Peer, Protection, Result, Signal, Token, Transfer};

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
        signal: Option<Signal>,
    ) -> Result<Outcome> {
        let mut task = Task::new(op.peer, Owner::Caller(op.token));
        (task.rail, task.get) = (op.rail, get);
        if let Some(t) = transfer {
            t.check_within(self.capabilities.max_transfer)?;
            let local = Location::new(t.local.id, t.local_offset);
            self.locals
                .regions
                .resolve(local, t.len, Protection::Read)?;
            let remote = (*self.imports.of(op.peer, t.remote)?, t.remote_offset);
            task.transfer = Some((local, remote, t.len));
        }
        if let Some(signal) = signal {
            signal.check()?;
            let remote = (*self.imports.of(op.peer, signal.remote)?, signal.offset);
            task.signal = Some((remote, signal.value));
            task.verified = signal.verified;
            task.trailing = signal.trailing && signal.trails(transfer, self.capabilities.line_size);
        }
        // SAFETY: the caller's promise is the one that `admit` needs.
        unsafe { self.admit(task) }
    }

    /// Checks and starts an atomic. It has no rail, so all atomics on a rank's memory meet at one NIC.
    ///
    /// # Safety
    /// As for [`Transport::atomic`](crate::Transport::atomic).
    pub(super) unsafe fn submit_atomic(
        &mut self,
        op: Op,
        atomic: Atomic,
        old: Old,
    ) -> Result<Outcome> {
        atomic.check(self.capabilities.atomics)?;
        let mut task = Task::new(op.peer, Owner::Caller(op.token));
        let Atomic {
            remote,
            offset,
            width,
            op,
            operand,
            compare,
        } = atomic.without_read();
        task.signal = Some(((*self.imports.of(task.peer, remote)?, offset), operand));
        task.atomic = Some(Update {
            width,
            op,
            compare,
            repeatable: false,
        });
        task.old = Some(old);
        // SAFETY: it has no local range.
        unsafe { self.admit(task) }
    }

    /// Starts a task of the caller's, unless its link has failed or is backed up.
    ///
    /// A command holds its place in a queue until its end has been polled. So a refusal is followed
    /// by one poll, and nothing is left for the caller's next call unless there is still no room.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    unsafe fn admit(&mut self, task: Task) -> Result<Outcome> {
        let link = self.links.connected(task.peer)?;
        link.verdict(true)?;
        link.watch.unused = Duration::ZERO;
        let attempt = |nic: &mut Self| {
            // If the peer has left since the last poll, its keys may name another's memory by now.
            nic.read_mailbox(task.peer);
            let link = &nic.links[task.peer];
            // SAFETY: the caller's promise is the one that `start` needs.
            link.failure.is_none() && link.queued == 0 && unsafe { nic.start(task) }
        };
        let mut started = attempt(self);
        if !started || self.links[task.peer].queued > 0 {
            self.drive();
            started = started || attempt(self);
        }
        Ok(match started {
            true => Outcome::Pending,
            false => Outcome::Retry,
        })
    }

    /// Posts as much of a task as fits, or nothing at all and returns false.
    ///
    /// # Safety
    /// The handles must be live, and the local range left alone until the task ends.
    pub(super) unsafe fn start(&mut self, task: Task) -> bool {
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
        link.tasks += 1;
        task.write = (task.callers && !task.get).then(|| link.flushes.begin_write());
        if busy || task.failed {
            self.enqueue(id);
        }
        true
    }

    fn enqueue(&mut self, id: u64) {
        let task = &mut self.tasks[id];
        task.queued = true;
        self.links[task.peer].queued += 1;
        self.backlog.push_back(id);
    }

    /// Posts commands until none can go, and says whether a full queue was the reason.
    fn advance(&mut self, id: u64) -> bool {
        let task = &mut self.tasks[id];
        let link = &mut self.links[task.peer];
        while !task.all_posted() {
            if link.failure.is_some() && !task.is_last_probe() {
                task.failed = true;
                break;
            }
            let target = |key, offset| Target { key, offset };
            let rest = task.transfer.as_ref().filter(|_| task.sent < task.len());
            if task.rings_last && task.signal.is_none() && task.in_flight > 0 {
                break;
            }
            let mut work = Work {
                task: id,
                get: task.get,
                rail: task.rail,
                bytes: rest.map(|(local, (key, offset), len)| {
                    let (region, at) =
                        (&self.locals.regions[local.region], local.offset + task.sent);
                    Bytes {
                        local: target(&region.backing.handle, at),
                        pointer: region.base.wrapping_add(at),
                        remote: target(key, offset + task.sent),
                        len: len - task.sent,
                    }
                }),
                word: task.signal.as_ref().map(|((key, offset), value)| Word {
                    remote: target(key, *offset),
                    value: *value,
                    trailing: task.trailing,
                    verified: task.verified,
                    update: task.atomic,
                }),
                doorbell: (task.doorbell).then(|| target(&link.outbox.first, SINK)),
                total: task.len(),
                posted: task.posted,
                in_flight: task.in_flight,
            };
            let swapped = work.bytes.take_if(|_| task.atomic.is_some());
            if let Some(bytes) = swapped {
                work.word = Some(Word {
                    remote: bytes.remote,
                    // SAFETY: the source is whole words, which are left alone until the task ends.
                    value: unsafe { bytes.pointer.cast::<u64>().read_unaligned() },
                    trailing: false,
                    verified: false,
                    update: task.atomic,
                });
            }
            // SAFETY: whoever started the task leaves its local range alone until it ends.
            match unsafe { self.device.post(&mut link.path, &work) } {
                Ok(Step::Posted {
                    len,
                    word,
                    doorbell,
                }) => {
                    task.sent += if swapped.is_some() { 8 } else { len };
                    task.signal.take_if(|_| word);
                    task.doorbell &= !doorbell;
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

    fn resume(&mut self, id: u64) {
        if self.advance(id) {
            self.enqueue(id);
        } else if self.tasks[id].in_flight == 0
            && let Some(task) = self.tasks.remove(id)
        {
            self.end(task);
        }
    }

    pub(super) fn handle_fetched(&mut self, id: u64, value: u64) {
        let task = &self.tasks[id];
        match (task.owner, task.atomic, task.old) {
            // SAFETY: a task that still has its caller has not been reported.
            (Owner::Caller(_), Some(update), Some(old)) => unsafe {
                old.write(update.width, value)
            },
            (Owner::Mail(_), ..) => self.links[task.peer].outbox.fetched = value,
            _ => {}
        }
    }

    pub(super) fn handle_finished(&mut self, id: u64, result: Result<()>) {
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

    /// Fails a silent peer's puts and atomics without waiting for the device. A get could still land,
    /// so only the device can end it.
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
        let link = &mut self.links[task.peer];
        link.tasks -= 1;
        link.lost_write |= task.failed && task.write.is_some();
        match task.owner {
            Owner::Caller(token) => {
                let result = link.verdict(task.failed);
                self.events.push(Event::Completed(token, result));
            }
            Owner::Mail(control) => return self.handle_control(task.peer, control, task.failed),
            Owner::Abandoned => {}
        }
        task.write.inspect(|&number| link.flushes.end_write(number));
        while let Some(token) = link.flushes.pop_ready() {
            let result = link.verdict(link.lost_write);
            self.events.push(Event::Completed(token, result));
        }
    }

    pub(super) fn start_flush(&mut self, peer: Peer, token: Token) -> Result<Outcome> {
        let link = self.links.connected(peer)?;
        link.verdict(true)?;
        Ok(if link.flushes.wait(token) {
            Outcome::Pending
        } else {
            Outcome::Done
        })
    }
}
