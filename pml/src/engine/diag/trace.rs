//! The timeline: Chrome's JSON trace events, one to a line, in a file for each rank.
//!
//! Both ends of a pair count its messages, so an arrow needs nothing on the wire. Times are the
//! host's monotonic clock. Each write ends the array and the next overwrites that end, so the file
//! is whole JSON whenever the process stops.

use std::fmt::{self, Write};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use taglane_request::{Id, Status};
use taglane_tag::Pattern;
use taglane_transports::Peer;

use crate::error::Result;
use crate::error::SettingsError;

/// Events are written when this many bytes have gathered, and at every tick. More would save few
/// system calls, and lose more events if the process is killed.
const BUFFER: usize = 64 << 10;

const END: &str = "\n]\n";

/// Which message of which peer a receive has: the count, the peer in 24 bits, and one bit that
/// says whether its arrow has been drawn. Those of one peer are ordered as they were sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Serial(u64);

impl Serial {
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

    /// Says whether there is a message whose arrow was not drawn before. One that is requeued
    /// reaches a second receive.
    fn draw(&mut self) -> bool {
        let first = self.count() != 0 && self.0 & 1 == 0;
        self.0 |= 1;
        first
    }
}

/// Nanoseconds, shown as microseconds.
#[derive(Clone, Copy)]
pub struct Time(u64);

impl Time {
    pub fn now() -> Self {
        Self(taglane_sys::clock::now().as_nanos() as u64)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

pub struct Trace {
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

    /// Begins the bar of a request, with its peer or any, and its tag and communicator.
    pub fn begin_request(
        &mut self,
        id: Id,
        is_send: bool,
        selection: Option<(Option<Peer>, Pattern)>,
    ) {
        let or_any = |number: Option<i64>| number.map_or("\"any\"".into(), |n| n.to_string());
        let args = selection.map_or(String::new(), |(peer, pattern)| {
            let (peer, tag) = (
                peer.map(i64::from),
                pattern.tag().map(|tag| tag.get().into()),
            );
            let (peer, tag, context) = (or_any(peer), or_any(tag), pattern.context().get());
            format!(r#""peer":{peer},"tag":{tag},"communicator":{context}"#)
        });
        self.bar('b', id, is_send, format_args!("{args}"));
    }

    pub fn end_request(&mut self, id: Id, is_send: bool, outcome: &str) {
        self.bar('e', id, is_send, format_args!(r#""outcome":"{outcome}""#));
    }

    /// Begins the arrow of this rank's `count`th message to a peer.
    pub fn sent(&mut self, start: Time, (peer, count): (Peer, u64), tag: i32, bytes: usize) {
        self.arrow_end(start, (self.rank, peer), count, (true, tag, bytes));
    }

    /// Ends the arrow of a message, unless that has been done.
    pub fn received(&mut self, serial: &mut Serial, status: Status) {
        if serial.draw() {
            let (pair, end) = (
                (serial.peer(), self.rank),
                (false, status.tag(), status.len()),
            );
            self.arrow_end(Time::now(), pair, serial.count(), end);
        }
    }

    fn bar(&mut self, phase: char, id: Id, is_send: bool, args: fmt::Arguments<'_>) {
        let name = if is_send { "sending" } else { "receiving" };
        let id = id.bits();
        self.event(
            Time::now(),
            format_args!(
                r#""ph":"{phase}","name":"{name}","id2":{{"local":"{id:#x}"}},"args":{{{args}}}"#
            ),
        );
    }

    /// A slice from `start` until now, at one end of the arrow of a pair's `count`th message.
    fn arrow_end(
        &mut self,
        start: Time,
        (from, to): (Peer, Peer),
        count: u64,
        (leaves, tag, bytes): (bool, i32, usize),
    ) {
        let size = u64::from(self.size);
        let id = (count.wrapping_mul(size).wrapping_add(from.into()))
            .wrapping_mul(size)
            .wrapping_add(to.into());
        // A guest's end of the arrow is in another job's trace, and no rank's must be taken for it.
        let id = match from.max(to) < self.size {
            true => id,
            false => 1 << 63 | count << 48 | u64::from(from) << 24 | u64::from(to),
        };
        let (name, flow) = match leaves {
            true => ("send", "flow_out"),
            false => ("receive", "flow_in"),
        };
        let duration = Time((Time::now().0 - start.0).max(1));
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
