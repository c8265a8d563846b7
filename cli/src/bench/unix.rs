//! The peer of the cases on futures: tokio's `UnixStream`, with length-delimited frames.

use std::future::poll_fn;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::pin::Pin;

use futures_core::Stream;
use futures_sink::Sink;
use tokio_util::bytes::Bytes;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::case::{Case, pair};
use super::stage::{Result, Stage};
use super::tasks::{Pipe, idle, one_word, pingpong, stream};

#[rustfmt::skip]
pub const CASES: &[Case] = &[
    pair("unix-pingpong-8", "one-way trip", Some(8), |s| pingpong(s, Socket::new(s, false)?)),
    pair("unix-stream-8", "message", Some(8), |s| stream(s, Socket::new(s, false)?)),
    pair("unix-buffered-8", "message, written 8 KiB at a time", Some(8), |s| stream(s, Socket::new(s, true)?)),
    pair("unix-idle", "second of waiting, in CPU time", None, |s| idle(s, Socket::new(s, false)?)),
];

type Frames = Framed<tokio::net::UnixStream, LengthDelimitedCodec>;

struct Socket {
    stream: UnixStream,
    /// It is made on first use, inside the case's runtime.
    frames: Option<Frames>,
    /// A run of frames stays in the sender's buffer until that is full or flushed.
    is_buffered: bool,
}

impl Socket {
    fn new(stage: &Stage<'_>, is_buffered: bool) -> Result<Self> {
        let address = |id| SocketAddr::from_abstract_name(format!("taglane-bench-{id}"));
        let mut id = std::process::id();
        let stream = if stage.rank == 0 {
            let listener = UnixListener::bind_addr(&address(id)?)?;
            stage.world.send(&id, stage.peer, 1)?;
            // This fails if the peer cannot connect, where accepting would wait for ever.
            stage.world.barrier()?;
            listener.accept()?.0
        } else {
            stage.world.recv(&mut id, stage.peer, 1)?;
            let stream = UnixStream::connect_addr(&address(id)?)?;
            stage.world.barrier()?;
            stream
        };
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            frames: None,
            is_buffered,
        })
    }

    fn frames(&mut self) -> Result<Pin<&mut Frames>> {
        if self.frames.is_none() {
            let stream = tokio::net::UnixStream::from_std(self.stream.try_clone()?)?;
            self.frames = Some(Framed::new(stream, LengthDelimitedCodec::new()));
        }
        Ok(Pin::new(self.frames.as_mut().expect("it was just made")))
    }

    async fn write(&mut self, word: u64, flushes: bool) -> Result<()> {
        let mut frames = self.frames()?;
        poll_fn(|task| Sink::<Bytes>::poll_ready(frames.as_mut(), task)).await?;
        (frames.as_mut()).start_send(Bytes::from(word.to_ne_bytes().to_vec()))?;
        if flushes {
            poll_fn(|task| Sink::<Bytes>::poll_flush(frames.as_mut(), task)).await?;
        }
        Ok(())
    }
}

impl Pipe for Socket {
    async fn send(&mut self, word: u64) -> Result<()> {
        self.write(word, true).await
    }

    async fn feed(&mut self, word: u64) -> Result<()> {
        self.write(word, !self.is_buffered).await
    }

    async fn receive(&mut self) -> Result<u64> {
        let mut frames = self.frames()?;
        let frame = poll_fn(|task| frames.as_mut().poll_next(task)).await;
        one_word(&frame.ok_or("the peer has left")??)
    }
}
