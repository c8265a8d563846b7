//! The timeline: Chrome's JSON trace events, one to a line, in a file for each rank.
//!
//! Both ends of a pair count its messages, so an arrow needs nothing on the wire. Times are the
//! host's monotonic clock. Each write ends the array and the next overwrites that end, so the file
//! is whole JSON whenever the process stops.

use std::fmt::{self, Write};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use taglane_request::{Flags, Id};
use taglane_transports::Peer;

use super::Engine;
use super::request::{ANY_PEER, Role};
use crate::{Result, SettingsError};

/// Events are written when this many bytes have gathered, and at every tick.
const BUFFER: usize = 64 << 10;

const END: &str = "\n]\n";

/// Which message of which peer a receive has: the count, the peer in 24 bits, and one bit that
/// says whether its arrow has been drawn. Those of one peer are ordered as they were sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Stamp(u64);

impl Stamp {
    /// Messages count from one.
    #[inline(always)]
    pub fn new(peer: Peer, count: u64) -> Self {
        Self(count << 25 | u64::from(peer) << 1)
    }

    fn peer(self) -> Peer {
        (self.0 >> 1) as Peer & 0xff_ffff
    }

    fn count(self) -> u64 {
        self.0 >> 25
    }

    /// Says whether there is a message whose arrow was not drawn before. One that is given back
    /// reaches a second receive.
    fn draw(&mut self) -> bool {
        let first = self.count() != 0 && self.0 & 1 == 0;
        self.0 |= 1;
        first
    }
}

/// Nanoseconds, shown as microseconds.
#[derive(Clone, Copy)]
struct Time(u64);

impl Time {
    fn now() -> Self {
        Self(taglane_sys::clock::now().as_nanos() as u64)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

pub(super) struct Trace {
    /// `None` once a write has failed.
    file: Option<File>,
    path: PathBuf,
    /// Where the end of the array begins.
    offset: u64,
    buffer: String,
    rank: Peer,
    size: u32,
    /// A forked copy must not write over its parent.
    process: u32,
}

impl Trace {
    pub fn open(directory: &Path, rank: Peer, size: u32) -> Result<Box<Self>> {
        let path = directory.join(format!("rank-{rank}.json"));
        // Perfetto keeps process 0 for the idle task, so ranks are numbered from 1 there.
        let head = format!(
            "[\n{{\"ph\":\"M\",\"pid\":{0},\"tid\":{0},\"name\":\"process_name\",\
             \"args\":{{\"name\":\"rank {rank}\",\"ranks\":{size}}}}}",
            rank + 1
        );
        let file = fs::create_dir_all(directory)
            .and_then(|()| File::create(&path))
            .and_then(|file| (file.write_all_at([&head, END].concat().as_bytes(), 0)).and(Ok(file)))
            .map_err(|cause| SettingsError {
                name: "TAGLANE_TRACE".into(),
                value: directory.display().to_string(),
                accepts: format!("a directory in which files can be written ({cause})"),
            })?;
        Ok(Box::new(Self {
            file: Some(file),
            path,
            offset: head.len() as u64,
            buffer: String::with_capacity(BUFFER + 1024),
            rank,
            size,
            process: std::process::id(),
        }))
    }

    fn event(&mut self, time: Time, fields: fmt::Arguments<'_>) {
        let pid = self.rank + 1;
        // Writing to a string cannot fail.
        let _ = write!(
            self.buffer,
            ",\n{{{fields},\"cat\":\"taglane\",\"pid\":{pid},\"tid\":{pid},\"ts\":{time}}}"
        );
        if self.buffer.len() >= BUFFER {
            self.flush();
        }
    }

    /// Begins or ends the bar of a request.
    fn bar(&mut self, phase: char, id: Id, role: Role, args: fmt::Arguments<'_>) {
        let name = match role {
            Role::Send(..) => "sending",
            _ => "receiving",
        };
        let id = id.bits();
        self.event(
            Time::now(),
            format_args!(
                r#""ph":"{phase}","name":"{name}","id2":{{"local":"{id:#x}"}},"args":{{{args}}}"#
            ),
        );
    }

    /// A slice from `start` until now, at one end of the arrow of a pair's `count`th message.
    fn arrow_end(&mut self, start: Time, (from, to): (Peer, Peer), count: u64, end: End) {
        let size = u64::from(self.size);
        let id = (count.wrapping_mul(size).wrapping_add(from.into()))
            .wrapping_mul(size)
            .wrapping_add(to.into());
        let (name, flow) = match end.leaves {
            true => ("send", "flow_out"),
            false => ("receive", "flow_in"),
        };
        let (duration, End { tag, bytes, .. }) = (Time((Time::now().0 - start.0).max(1)), end);
        self.event(
            start,
            format_args!(
                "\"ph\":\"X\",\"name\":\"{name}\",\"dur\":{duration},\"bind_id\":\"{id:#x}\",\
                 \"{flow}\":true,\"args\":{{\"from\":{from},\"to\":{to},\"tag\":{tag},\
                 \"bytes\":{bytes}}}"
            ),
        );
    }

    pub fn flush(&mut self) {
        let len = self.buffer.len() as u64;
        if let Some(file) = &self.file
            && len != 0
            && self.process == std::process::id()
        {
            self.buffer.push_str(END);
            match file.write_all_at(self.buffer.as_bytes(), self.offset) {
                Ok(()) => self.offset += len,
                Err(cause) => {
                    // What was written before stays usable, if the file can be changed at all.
                    let _ = file.set_len(self.offset);
                    let _ = file.write_all_at(END.as_bytes(), self.offset);
                    let path = self.path.display();
                    crate::error::warn(format_args!("TAGLANE_TRACE stops: {path}: {cause}"));
                    self.file = None;
                }
            }
        }
        self.buffer.clear();
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.flush();
    }
}

#[derive(Clone, Copy)]
struct End {
    leaves: bool,
    tag: i32,
    bytes: usize,
}

impl Engine {
    /// Begins the bar of a request that has started.
    #[inline(always)]
    pub(super) fn trace_start(&mut self, id: Id) {
        if self.trace.is_some() {
            self.record_start(id);
        }
    }

    #[cold]
    fn record_start(&mut self, id: Id) {
        let request = &mut self.requests[id];
        let (Some(trace), false) = (&mut self.trace, request.flags.contains(Flags::TRACED)) else {
            return;
        };
        request.flags.insert(Flags::TRACED);
        request.stamp = Stamp::default();
        let (tag, context) = match request.role {
            Role::Send(envelope, _) => (Some(envelope.tag.tag()), envelope.tag.context()),
            Role::Receive(pattern) => (pattern.tag(), pattern.context()),
            role => return trace.bar('b', id, role, format_args!("")),
        };
        let or_any = |number: Option<i64>| number.map_or("\"any\"".into(), |n| n.to_string());
        let peer = or_any((request.peer != ANY_PEER).then_some(request.peer.into()));
        let (tag, context) = (or_any(tag.map(|tag| tag.get().into())), context.get());
        let args =
            format_args!(r#""peer":{peer},"tag":{tag},"communicator":{context}"#).to_string();
        trace.bar('b', id, request.role, format_args!("{args}"));
    }

    /// Ends the bar of a request, and the arrow of the message that it received.
    #[cold]
    pub(super) fn trace_completion(&mut self, id: Id) {
        let request = &mut self.requests[id];
        request.flags.remove(Flags::TRACED);
        let Some(trace) = &mut self.trace else {
            return;
        };
        let outcome = match request.rare.as_ref().and_then(|rare| rare.error.as_ref()) {
            Some(_) => "failed",
            None if request.status.is_cancelled() => "cancelled",
            None if request.flags.contains(Flags::RETURNED) => "given back",
            None => "done",
        };
        if outcome == "done" && request.stamp.draw() {
            let end = End {
                leaves: false,
                tag: request.status.tag(),
                bytes: request.status.len(),
            };
            let pair = (request.stamp.peer(), self.rank);
            trace.arrow_end(Time::now(), pair, request.stamp.count(), end);
        }
        let role = request.role;
        trace.bar('e', id, role, format_args!(r#""outcome":"{outcome}""#));
    }

    /// As `write_send`, and begins an arrow if the message's first packet was written.
    #[inline(always)]
    pub(super) fn write_traced_send(&mut self, peer: Peer, id: Id) -> bool {
        match self.trace {
            None => self.write_send(peer, id),
            Some(_) => self.record_send(peer, id),
        }
    }

    #[cold]
    fn record_send(&mut self, peer: Peer, id: Id) -> bool {
        // A message in pieces is counted only after its last.
        let begun = |engine: &mut Self| {
            let link = engine.link(peer);
            let counted = link.traffic.eager_messages + link.traffic.rendezvous_messages;
            counted + u64::from(link.sending.is_some())
        };
        let (role, bytes) = (self.requests[id].role, self.requests[id].buffer.len());
        let (before, start) = (begun(self), Time::now());
        let written = self.write_send(peer, id);
        let count = begun(self);
        if let (true, Role::Send(envelope, _), Some(trace)) =
            (count > before, role, &mut self.trace)
        {
            let end = End {
                leaves: true,
                tag: envelope.tag.tag().get(),
                bytes,
            };
            trace.arrow_end(start, (self.rank, peer), count, end);
        }
        written
    }

    pub(super) fn flush_trace(&mut self) {
        if let Some(trace) = &mut self.trace {
            trace.flush();
        }
    }
}
