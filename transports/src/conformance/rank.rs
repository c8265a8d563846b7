//! One rank's side of one check: its transport, its memory and its waits.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::thread;
use std::time::{Duration, Instant};

use super::books::Books;
use super::buffer::Buffer;
use super::verdict::{Step, during, ensure};
use crate::{
    Atomic, Capabilities, Config, Op, Outcome, Pages, Peer, Protection, Rail, Region, Remote,
    Result, Signal, Token, Transfer, Transport,
};

/// Opens the transport under test.
pub type Open<'a> = dyn FnMut(&Config) -> Result<Box<dyn Transport>> + 'a;

/// Blocks until every rank has called it, and gives what each passed, by rank. Lengths differ.
pub type AllGather<'a> = dyn FnMut(&[u8]) -> std::result::Result<Vec<Vec<u8>>, String> + 'a;

/// An operation, to be posted.
#[derive(Clone, Copy, Debug)]
pub enum Post {
    Put(Transfer),
    Get(Transfer),
    Signal(Option<Transfer>, Signal),
    /// The old value goes to memory from [`Rank::pages`].
    Atomic(Atomic, NonNull<u64>),
    Flush,
}

pub struct Rank<'a> {
    pub me: Peer,
    pub size: u32,
    /// Ranks form a ring: each acts on the next, and is acted on by the previous.
    pub next: Peer,
    pub previous: Peer,
    pub config: Config,
    pub patience: Duration,
    pub books: Books,
    pub addresses: Vec<Vec<u8>>,
    pub transport: Option<Box<dyn Transport>>,
    /// Memory lent to the transport. It is declared after it, so that it is dropped after it.
    pages: Vec<Pages>,
    connected: BTreeSet<Peer>,
    next_token: Token,
    open: &'a mut Open<'a>,
    pub all_gather: &'a mut AllGather<'a>,
}

impl<'a> Rank<'a> {
    pub fn new(
        config: Config,
        patience: Duration,
        open: &'a mut Open<'a>,
        all_gather: &'a mut AllGather<'a>,
    ) -> Self {
        let (me, size) = (config.rank, config.size.max(1));
        Self {
            me,
            size,
            next: (me + 1) % size,
            previous: (me + size - 1) % size,
            config,
            patience,
            books: Books::default(),
            addresses: Vec::new(),
            transport: None,
            pages: Vec::new(),
            connected: BTreeSet::new(),
            next_token: 1,
            open,
            all_gather,
        }
    }

    pub fn transport(&mut self) -> &mut dyn Transport {
        self.transport
            .as_deref_mut()
            .expect("the check has an open transport")
    }

    /// Opens the transport and swaps addresses.
    pub fn open(&mut self) -> Step<Capabilities> {
        self.transport = Some(during("open", (self.open)(&self.config))?);
        let address = self.transport().address();
        self.addresses = self.gather(&address)?;
        Ok(self.transport().capabilities())
    }

    /// The other ranks, or this one if it is alone.
    pub fn peers(&self) -> Vec<Peer> {
        (0..self.size)
            .filter(|&peer| peer != self.me || self.size == 1)
            .collect()
    }

    /// Opens the transport and reaches every peer, but connects to none.
    pub fn open_and_reach(&mut self) -> Step<Capabilities> {
        let capabilities = self.open()?;
        self.peers()
            .into_iter()
            .try_for_each(|peer| self.reach(peer))?;
        Ok(capabilities)
    }

    /// Opens the transport and connects to both neighbours.
    pub fn start(&mut self) -> Step<Capabilities> {
        let capabilities = self.open_and_reach()?;
        self.connect(self.next)?;
        self.connect(self.previous)?;
        Ok(capabilities)
    }

    pub fn reach(&mut self, peer: Peer) -> Step {
        let address = self.addresses[peer as usize].clone();
        during("reach", self.transport().reach(peer, &address))
    }

    pub fn connect(&mut self, peer: Peer) -> Step {
        if !self.connected.insert(peer) {
            return Ok(());
        }
        let address = self.addresses[peer as usize].clone();
        during("connect", self.transport().connect(peer, &address))
    }

    /// Drops the transport, and with it every allocated buffer.
    pub fn close(&mut self) -> Step {
        let began = Instant::now();
        self.books.pending.clear();
        self.transport = None;
        ensure!(
            began.elapsed() < self.patience,
            "closing took {:?}",
            began.elapsed()
        );
        Ok(())
    }

    pub fn allocate(&mut self, len: usize) -> Step<Buffer> {
        let region = during("allocate", self.transport().allocate(len))?;
        ensure!(
            region.len == len,
            "asked for {len} bytes and got {}",
            region.len
        );
        Ok(Buffer(region))
    }

    /// Plain memory that outlives the transport.
    pub fn pages(&mut self, len: usize) -> Step<Buffer> {
        let pages = during("mmap", Pages::new(len))?;
        let base = pages.base();
        self.pages.push(pages);
        Ok(Buffer(Region { id: 0, base, len }))
    }

    /// Registers a range of what [`Self::pages`] gave.
    pub fn register(
        &mut self,
        pages: Buffer,
        offset: usize,
        len: usize,
        access: Protection,
    ) -> Step<Buffer> {
        assert!(
            offset + len <= pages.0.len,
            "a check went outside its pages"
        );
        let base = pages.0.base.wrapping_add(offset);
        // SAFETY: the range is inside pages that stay mapped until the transport is dropped.
        let region = during("register", unsafe {
            self.transport().register(base, len, access)
        })?;
        ensure!(
            (region.base, region.len) == (base, len),
            "register changed the range"
        );
        Ok(Buffer(region))
    }

    /// Releases a buffer with which every rank has finished.
    pub fn release(&mut self, buffer: Buffer) {
        // SAFETY: checks call this once, after all ranks' operations on the buffer have ended.
        unsafe { self.transport().release(buffer.0) };
    }

    pub fn forget(&mut self, remote: Remote) {
        // SAFETY: checks call this once, after their last use of the handle.
        unsafe { self.transport().forget(remote) };
    }

    pub fn export(&mut self, buffer: Buffer) -> Step<Vec<u8>> {
        let mut key = vec![0x5a];
        during("export", self.transport().export(buffer.0, &mut key))?;
        ensure!(key.first() == Some(&0x5a), "export did not append");
        ensure!(
            key.len() - 1 <= self.transport().capabilities().max_key,
            "a key has {} bytes",
            key.len() - 1
        );
        Ok(key.split_off(1))
    }

    pub fn import(&mut self, owner: Peer, key: &[u8]) -> Step<Remote> {
        during("import", self.transport().import(owner, key))
    }

    /// Offers a buffer to everybody and imports the one of `owner`, which is as long. Whatever any
    /// rank wrote to its buffer before is in place when this returns.
    pub fn share_with(&mut self, buffer: Buffer, owner: Peer) -> Step<Remote> {
        let key = self.export(buffer)?;
        let keys = self.gather(&key)?;
        let remote = self.import(owner, &keys[owner as usize])?;
        ensure!(
            remote.len == buffer.0.len,
            "{} bytes were imported as {}",
            buffer.0.len,
            remote.len
        );
        Ok(remote)
    }

    pub fn share(&mut self, buffer: Buffer) -> Step<Remote> {
        self.share_with(buffer, self.next)
    }

    /// An operation to the next rank, with a token of its own.
    pub fn op(&mut self, rail: Option<Rail>) -> Op {
        self.next_token += 1;
        Op {
            peer: self.next,
            token: self.next_token,
            rail,
        }
    }

    /// The same for any peer, on the transport's choice of rail.
    pub fn op_to(&mut self, peer: Peer) -> Op {
        let op = self.op(None);
        Op { peer, ..op }
    }

    /// Posts once.
    pub fn try_post(&mut self, op: Op, post: Post) -> Result<Outcome> {
        let transport = self.transport();
        // SAFETY: checks post live handles only, and leave the ranges alone until completion.
        let outcome = unsafe {
            match post {
                Post::Put(transfer) => transport.put(op, transfer),
                Post::Get(transfer) => transport.get(op, transfer),
                Post::Signal(transfer, signal) => transport.put_signal(op, transfer, signal),
                Post::Atomic(atomic, old) => transport.atomic(op, atomic, old),
                Post::Flush => transport.flush(op.peer, op.token),
            }
        }?;
        if outcome == Outcome::Pending {
            *self.books.pending.entry(op.token).or_default() += 1;
        }
        Ok(outcome)
    }

    /// Posts until the transport accepts or refuses for good.
    pub fn insist(&mut self, op: Op, post: Post) -> Step<Result<Outcome>> {
        let mut answer = Ok(Outcome::Retry);
        self.wait("room in the queue", |rank| {
            answer = rank.try_post(op, post);
            Ok(answer != Ok(Outcome::Retry))
        })?;
        Ok(answer)
    }

    pub fn post_as(&mut self, op: Op, post: Post) -> Step {
        let call = match post {
            Post::Put(_) => "put",
            Post::Get(_) => "get",
            Post::Signal(..) => "put_signal",
            Post::Atomic(..) => "atomic",
            Post::Flush => "flush",
        };
        during(call, self.insist(op, post)?).map(drop)
    }

    pub fn post(&mut self, post: Post) -> Step {
        let op = self.op(None);
        self.post_as(op, post)
    }

    pub fn progress(&mut self) -> Step {
        match self.transport.as_deref_mut() {
            Some(transport) => self.books.poll(transport),
            None => Ok(()),
        }
    }

    /// Tries something until it holds. Nothing else calls the transport meanwhile.
    pub fn repeat(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> Step<bool>) -> Step {
        let began = Instant::now();
        while !holds(self)? {
            let waited = began.elapsed();
            ensure!(
                waited < self.patience,
                "waited {:?} for {what}",
                self.patience
            );
            pause(waited);
        }
        Ok(())
    }

    /// Drives the transport until something holds.
    pub fn wait(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> Step<bool>) -> Step {
        self.repeat(what, |rank| {
            Ok(holds(rank)? || rank.progress().and_then(|()| holds(rank))?)
        })
    }

    /// Drives the transport until a word of a buffer has a value.
    pub fn await_word(&mut self, what: &str, buffer: Buffer, offset: usize, value: u64) -> Step {
        self.wait(what, |_| Ok(buffer.load(offset) == value))
    }

    /// Drives the transport for a while, looking for dead peers as a waiting caller does.
    pub fn linger(&mut self, time: Duration) -> Step {
        let began = Instant::now();
        while began.elapsed() < time {
            self.transport().check_peers();
            self.progress()?;
            thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    pub fn drain(&mut self) -> Step {
        self.wait("operations to complete", |rank| {
            Ok(rank.books.pending.is_empty())
        })
    }

    /// Returns when every rank's puts to its next have landed.
    pub fn flush_all(&mut self) -> Step {
        self.post(Post::Flush)?;
        self.drain()?;
        self.barrier()
    }
}

/// Lets other ranks run. A short wait stays alert, so as to catch a signal ahead of its bytes.
pub fn pause(waited: Duration) {
    if waited < Duration::from_millis(20) {
        thread::yield_now();
    } else {
        thread::sleep(Duration::from_micros(50));
    }
}
