//! The cases on futures. Each message is sent from a new vector, and received into another by a
//! call that does not know its length.

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use taglane::bootstrap::Bootstrap;
use taglane::{Communicator, ProgressThread, Settings, SharedCommunicator, SharedMessages, Worker};

use super::case::{Case, pair};
use super::executor::Executor;
use super::stage::{Result, Stage, check};

#[rustfmt::skip]
pub const CASES: &[Case] = &[
    pair("async-pingpong-8", "one-way trip", Some(8), |s| pingpong(s, OwnThread::new(s))),
    pair("shared-pingpong-8", "one-way trip", Some(8), |s| pingpong(s, AnyThread::new(s)?)),
    pair("shared-stream-8", "message", Some(8), |s| stream(s, AnyThread::new(s)?)),
    pair("async-idle", "second of waiting, in CPU time", None, |s| idle(s, OwnThread::new(s))),
    pair("shared-idle", "second of waiting, in CPU time", None, |s| idle(s, AnyThread::new(s)?)),
];

const LIMIT: usize = 1 << 20;

/// One end of a connection that carries messages of one word.
pub trait Pipe {
    /// Sends a word, which needs no further call to arrive.
    async fn send(&mut self, word: u64) -> Result<()>;

    async fn receive(&mut self) -> Result<u64>;

    /// As `send`, in a run that goes on.
    async fn feed(&mut self, word: u64) -> Result<()> {
        self.send(word).await
    }
}

pub fn one_word(bytes: &[u8]) -> Result<u64> {
    Ok(u64::from_ne_bytes(bytes.try_into()?))
}

struct OwnThread<'a>(&'a Communicator, u32);

impl<'a> OwnThread<'a> {
    fn new(stage: &Stage<'a>) -> Self {
        Self(stage.world, stage.peer)
    }
}

impl Pipe for OwnThread<'_> {
    async fn send(&mut self, word: u64) -> Result<()> {
        self.0.isend(vec![word], self.1, 1)?.await?;
        Ok(())
    }

    async fn receive(&mut self) -> Result<u64> {
        one_word(&self.0.recv_vec_async(self.1, 1, LIMIT).await?.0)
    }
}

/// A second worker for each rank, on a progress thread.
struct AnyThread {
    world: SharedCommunicator,
    peer: u32,
    messages: SharedMessages<u8>,
    _progress: ProgressThread,
}

/// Lets that thread join through the first worker, which stays on this one.
struct Relay(u32, Sender<Vec<u8>>, Receiver<Vec<Vec<u8>>>);

impl Bootstrap for Relay {
    fn rank(&self) -> u32 {
        self.0
    }

    fn size(&self) -> u32 {
        2
    }

    fn all_gather(&mut self, mine: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.1.send(mine.to_vec()).map_err(io::Error::other)?;
        self.2.recv().map_err(io::Error::other)
    }
}

impl AnyThread {
    fn new(stage: &Stage<'_>) -> Result<Self> {
        let ((ask, asked), (answer, answered)) = (channel(), channel());
        let (mut relay, peer) = (Relay(stage.rank, ask, answered), stage.peer);
        let join = move || Worker::new(&mut relay, Settings::from_env()?);
        let spawning = std::thread::spawn(|| ProgressThread::spawn(join));
        for mine in asked {
            let send = stage.world.isend(mine, peer, 1)?;
            let mut all = vec![stage.world.recv_vec(peer, 1, LIMIT)?.0];
            all.insert(stage.rank as usize, send.finish()?.0);
            answer.send(all)?;
        }
        let progress = spawning.join().or(Err("joining has panicked"))??;
        Ok(Self {
            world: progress.world().clone(),
            peer,
            messages: progress.world().messages(peer, 1, LIMIT),
            _progress: progress,
        })
    }
}

impl Pipe for AnyThread {
    async fn send(&mut self, word: u64) -> Result<()> {
        self.world.isend(vec![word], self.peer, 1).await?;
        Ok(())
    }

    async fn receive(&mut self) -> Result<u64> {
        one_word(&self.messages.next().await.ok_or("the peer has left")??.0)
    }
}

pub fn pingpong(stage: &Stage<'_>, mut pipe: impl Pipe) -> Result<f64> {
    const TRIPS: usize = 4000;
    let (executor, mut serial) = (Executor::new()?, 0);
    stage.measure(|| {
        executor.block_on(async {
            for sender in (0..TRIPS as u32).map(|trip| trip % 2) {
                serial += 1;
                match stage.rank == sender {
                    true => pipe.send(serial).await?,
                    false => check(&[pipe.receive().await?], serial)?,
                }
            }
            Ok(TRIPS)
        })
    })
}

pub fn stream(stage: &Stage<'_>, mut pipe: impl Pipe) -> Result<f64> {
    const MESSAGES: u64 = 100_000;
    let (executor, mut serial) = (Executor::new()?, 0);
    stage.measure(|| {
        executor.block_on(async {
            let (first, last) = (serial + 1, serial + MESSAGES);
            serial = last;
            if stage.rank == 0 {
                for word in first..last {
                    pipe.feed(word).await?;
                }
                pipe.send(last).await?;
                check(&[pipe.receive().await?], last)?;
            } else {
                for word in first..=last {
                    check(&[pipe.receive().await?], word)?;
                }
                pipe.send(last).await?;
            }
            Ok(MESSAGES as usize)
        })
    })
}

/// The CPU time of all of rank 0's threads, while it awaits a message that is long in coming.
pub fn idle(stage: &Stage<'_>, mut pipe: impl Pipe) -> Result<f64> {
    // The rank goes to sleep within this time, and is measured for ten times as long.
    const MARGIN: Duration = Duration::from_millis(50);
    let executor = Executor::new()?;
    executor.block_on(pipe.send(0))?;
    check(&[executor.block_on(pipe.receive())?], 0)?;
    let sampler = std::thread::spawn(|| {
        let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
        std::thread::sleep(MARGIN);
        let (start, used) = (Instant::now(), cpu()?);
        std::thread::sleep(10 * MARGIN);
        cpu().map(|now| (now - used).div_duration_f64(start.elapsed()) * 1e9)
    });
    if stage.rank != 0 {
        std::thread::sleep(12 * MARGIN);
    }
    for sender in [1, 0] {
        match stage.rank == sender {
            true => executor.block_on(pipe.send(1))?,
            false => check(&[executor.block_on(pipe.receive())?], 1)?,
        }
    }
    Ok(sampler.join().or(Err("the sampler has panicked"))??)
}
