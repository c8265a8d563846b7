//! One rank with one region, and safe ways to drive it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use taglane_transports::{
    Config, Error, Event, Op, Outcome, Peer, Region, Remote, Result, Signal, Token, Transfer,
    Transport,
};

pub const DEADLINE: Duration = Duration::from_secs(90);
pub const PEER_TIMEOUT: Duration = Duration::from_secs(2);

/// A region's length. Its first word is the signal, and bytes go from `DATA` on.
pub const LEN: usize = 32 << 20;
pub const DATA: usize = 64;

pub fn options(provider: &str) -> Vec<(String, String)> {
    let mut options = vec![("TAGLANE_OFI_PROVIDER".into(), provider.into())];
    if provider == "tcp" {
        options.push(("TAGLANE_OFI_DOMAIN".into(), "lo".into()));
    }
    let library = std::env::var("TAGLANE_OFI_LIB");
    options.extend(library.map(|path| ("TAGLANE_OFI_LIB".into(), path)));
    options
}

pub fn config(provider: &str, rank: Peer) -> Config {
    let mut config = Config::new(rank, 3);
    config.peer_timeout = PEER_TIMEOUT;
    config.options.extend(options(provider));
    config
}

pub fn open(config: &Config) -> Result<Box<dyn Transport>> {
    (taglane_transports::driver("ofi").unwrap().open)(config)
}

pub fn wait(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < DEADLINE, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_micros(20));
    }
}

pub struct Rank {
    pub transport: Box<dyn Transport>,
    pub region: Region,
    pub remotes: [Option<Remote>; 3],
    pub events: Vec<Event>,
}

impl Rank {
    pub fn new(provider: &str, rank: Peer) -> Self {
        Self::with(&config(provider, rank))
    }

    pub fn with(config: &Config) -> Self {
        let mut transport = open(config).unwrap();
        Self {
            region: transport.allocate(LEN).unwrap(),
            transport,
            remotes: [None; 3],
            events: Vec::new(),
        }
    }

    /// Ranks 0 and 1, connected, in this process.
    pub fn pair(provider: &str) -> [Self; 2] {
        let mut ranks = [0, 1].map(|rank| Self::new(provider, rank));
        Self::introduce(&mut ranks);
        ranks
    }

    pub fn introduce([a, b]: &mut [Self; 2]) {
        a.connect(1, &b.card());
        b.connect(0, &a.card());
    }

    /// Its address and its region's key.
    pub fn card(&mut self) -> [Vec<u8>; 2] {
        let mut key = Vec::new();
        self.transport.export(self.region, &mut key).unwrap();
        [self.transport.address(), key]
    }

    pub fn connect(&mut self, peer: Peer, [address, key]: &[Vec<u8>; 2]) {
        self.transport.reach(peer, address).unwrap();
        self.transport.connect(peer, address).unwrap();
        self.remotes[peer as usize] = Some(self.transport.import(peer, key).unwrap());
    }

    pub fn step(&mut self) {
        self.transport.check_peers();
        self.transport.progress(&mut self.events);
    }

    pub fn until(&mut self, what: &str, done: impl Fn(&Self) -> bool) {
        wait(what, || {
            self.step();
            done(self)
        });
    }

    pub fn transfer(&self, peer: Peer, offset: usize, len: usize) -> Transfer {
        Transfer {
            local: self.region,
            local_offset: DATA + offset,
            remote: self.remotes[peer as usize].unwrap(),
            remote_offset: DATA + offset,
            len,
        }
    }

    /// Puts a range, if it is not empty, to the same place at a peer. The value is the token too.
    pub fn send(&mut self, peer: Peer, offset: usize, len: usize, value: u64) -> Result<Outcome> {
        let transfer = self.transfer(peer, offset, len);
        let signal = Signal {
            remote: transfer.remote,
            offset: 0,
            value,
            trailing: false,
            verified: false,
        };
        let transfer = Some(transfer).filter(|_| len > 0);
        // SAFETY: both regions last as long as their transports, and tests fill before they send.
        unsafe { self.transport.put_signal(op(peer, value), transfer, signal) }
    }

    pub fn get(&mut self, peer: Peer, len: usize, token: Token) -> Result<Outcome> {
        let transfer = self.transfer(peer, 0, len);
        // SAFETY: both regions last as long as their transports, and tests read after completion.
        unsafe { self.transport.get(op(peer, token), transfer) }
    }

    pub fn signal(&self) -> u64 {
        // SAFETY: the region is live and aligned.
        unsafe { AtomicU64::from_ptr(self.region.base.cast()) }.load(Ordering::Acquire)
    }

    pub fn data(&mut self) -> &mut [u8] {
        // SAFETY: the region is live, and these providers touch it only during our own calls.
        unsafe { std::slice::from_raw_parts_mut(self.region.base.add(DATA), LEN - DATA) }
    }

    pub fn completed(&self, wanted: Token) -> Option<&Result<()>> {
        self.events.iter().find_map(|event| match event {
            Event::Completed(token, result) if *token == wanted => Some(result),
            _ => None,
        })
    }

    pub fn gone(&self) -> Option<&Error> {
        self.events.iter().find_map(|event| match event {
            Event::PeerGone(_, error) => Some(error),
            _ => None,
        })
    }
}

fn op(peer: Peer, token: Token) -> Op {
    let rail = None;
    Op { peer, token, rail }
}

/// Sends from rank 0 to rank 1, and drives both until it has landed and completed.
pub fn deliver([a, b]: &mut [Rank; 2], len: usize, value: u64) {
    let mut posted = false;
    wait("a signal", || {
        posted = posted || a.send(1, 0, len, value).unwrap() == Outcome::Pending;
        a.step();
        b.step();
        b.signal() == value
    });
    assert!(a.data()[..len] == b.data()[..len], "{len} bytes were late");
    wait("its completion", || {
        a.step();
        b.step();
        a.completed(value).is_some()
    });
    assert_eq!(a.completed(value), Some(&Ok(())));
}
