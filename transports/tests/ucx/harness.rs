//! UCX reads the environment and changes the process, so every test runs in a child of its own.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use taglane_transports::{
    Config, Error, Event, Op, Outcome, Peer, Region, Remote, Result, Signal, Token, Transfer,
    Transport, driver,
};

use crate::stand_in::STAND_IN;

const ROLE: &str = "TAGLANE_TEST_ROLE";
const DEADLINE: Duration = Duration::from_secs(60);

pub type Env<'a> = &'a [(&'a str, &'a str)];

pub const TCP: Env = &[("UCX_TLS", "tcp")];
pub const TCP_PUT: Env = &[("UCX_TLS", "tcp"), ("TAGLANE_UCX_WRITES", "put")];
/// The route of an RDMA device, over `stand_in.c`. TCP's own puts may land in parts.
pub const AS_RDMA: Env = &[
    TCP_PUT[0],
    TCP_PUT[1],
    ("UCX_TCP_PUT_ENABLE", "n"),
    ("TAGLANE_TEST_AS_RDMA", ""),
];
pub const SM: Env = &[("UCX_TLS", "sm")];
pub const SM_PUT: Env = &[("UCX_TLS", "sm"), ("TAGLANE_UCX_WRITES", "put")];
pub const SM_MESSAGE: Env = &[("UCX_TLS", "sm"), ("TAGLANE_UCX_WRITES", "message")];
pub const EVERY_ROUTE: &[Env] = &[TCP, TCP_PUT, AS_RDMA, SM, SM_PUT, SM_MESSAGE];

/// The command that runs the current test again, behind the words of `wrapper`.
fn again(wrapper: &[&str], role: &str) -> Command {
    let test = thread::current().name().unwrap().to_owned();
    let mut command = Command::new("timeout");
    command.args(["--foreground", "--signal=KILL", "300"]);
    if role == "peer" {
        // The test kills this one by its id, and it ends by itself when its socket closes.
        command = Command::new("env");
    }
    command.args(wrapper).arg(env::current_exe().unwrap());
    command.args([
        "--exact",
        &test,
        "--nocapture",
        "--include-ignored",
        "--test-threads=2",
    ]);
    command.env(ROLE, role);
    command
}

/// Whether UCX has logged a line that it should have had no cause to.
///
/// One race in UCX is beyond any caller. A rank that waits for its peer's goodbye still sends
/// keep-alives. If the peer reads one after it has closed its endpoint, UCX connects again to say
/// so, and on shared memory logs two errors if the rank has gone by then.
fn is_complaint(line: &str) -> bool {
    let late_keepalive = ["shmat(shmid=", "mm ep failed to connect"];
    line.contains(" UCX  ") && !late_keepalive.iter().any(|text| line.contains(text))
}

/// Runs `body` in a new process for each environment, and checks that UCX had no complaints.
pub fn isolated(environments: &[Env], body: impl FnOnce()) {
    isolated_behind(&[], environments, body);
}

/// Like [`isolated`], behind a wrapper command.
pub fn isolated_behind(wrapper: &[&str], environments: &[Env], body: impl FnOnce()) {
    if env::var_os(ROLE).is_some() {
        return body();
    }
    let start = |environment: &Env| {
        let mut command = again(wrapper, "main");
        command.env("UCX_NET_DEVICES", "lo");
        command.envs(environment.iter().copied());
        command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let children: Vec<_> = environments.iter().map(start).collect();
    let mut failures = String::new();
    for (child, environment) in children.into_iter().zip(environments) {
        let output = child.wait_with_output().unwrap();
        let text = [output.stdout, output.stderr].concat();
        let text = String::from_utf8_lossy(&text);
        if !output.status.success() || !text.contains("1 passed") || text.lines().any(is_complaint)
        {
            failures += &format!("{environment:?}: {}\n{text}\n", output.status);
        } else {
            print!("{environment:?}: {text}");
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

pub fn config(rank: Peer, size: u32) -> Config {
    let mut config = Config::new(rank, size);
    for option in driver("ucx").unwrap().options {
        config
            .options
            .extend(env::var(option.name).map(|value| (option.name.to_owned(), value)));
    }
    if env::var_os("TAGLANE_TEST_AS_RDMA").is_some() {
        (config.options).insert("TAGLANE_UCX_LIB".into(), STAND_IN.clone());
    }
    config
}

pub fn open(config: &Config) -> Result<Box<dyn Transport>> {
    (driver("ucx").unwrap().open)(config)
}

pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < DEADLINE, "timed out waiting for {what}");
        thread::sleep(Duration::from_micros(50));
    }
}

/// One of two ranks, with a region of its own and one of its peer's.
pub struct Rank {
    pub transport: Box<dyn Transport>,
    pub peer: Peer,
    pub local: Region,
    remote: Option<Remote>,
    pub events: Vec<Event>,
    /// How many posts said `Pending`.
    pub pending: usize,
}

/// The length of each rank's region. Its last word takes signals.
pub const LEN: usize = 4 << 20;

impl Rank {
    pub fn new(rank: Peer, peer_timeout: Duration) -> Self {
        let mut config = config(rank, 2);
        config.peer_timeout = peer_timeout;
        let mut transport = open(&config).unwrap();
        let local = transport.allocate(LEN).unwrap();
        Self {
            transport,
            peer: 1 - rank,
            local,
            remote: None,
            events: Vec::new(),
            pending: 0,
        }
    }

    fn greet(&mut self, address: &[u8]) {
        let mut key = Vec::new();
        self.transport.export(self.local, &mut key).unwrap();
        self.transport.reach(self.peer, address).unwrap();
        self.transport.connect(self.peer, address).unwrap();
        self.transport.greet(self.peer, &key).unwrap();
    }

    fn is_greeted(&mut self) -> bool {
        self.progress();
        if let Some(Event::Greeting(_, key)) = self.events.first() {
            self.remote = Some(self.transport.import(self.peer, key).unwrap());
            self.events.remove(0);
        }
        self.remote.is_some()
    }

    /// Both ranks in this process.
    pub fn pair() -> [Self; 2] {
        let [mut a, mut b] = [0, 1].map(|rank| Self::new(rank, DEADLINE));
        a.greet(&b.transport.address());
        b.greet(&a.transport.address());
        wait_until("greetings", || a.is_greeted() & b.is_greeted());
        [a, b]
    }

    /// Connects to the rank at the other end of a socket.
    pub fn join(rank: Peer, peer_timeout: Duration, socket: &mut UnixStream) -> Self {
        let mut this = Self::new(rank, peer_timeout);
        let mut address = this.transport.address();
        socket.write_all(&address.len().to_ne_bytes()).unwrap();
        socket.write_all(&address).unwrap();
        let mut len = [0; size_of::<usize>()];
        socket.read_exact(&mut len).unwrap();
        address.resize(usize::from_ne_bytes(len), 0);
        socket.read_exact(&mut address).unwrap();
        this.greet(&address);
        wait_until("a greeting", || this.is_greeted());
        this.put_signal(0, 1, 0).unwrap();
        this.run_until("a signal", |this| {
            this.word() != 0 && this.events.len() == this.pending
        });
        (this.events, this.pending) = (Vec::new(), 0);
        this
    }

    pub fn remote(&self) -> Remote {
        self.remote.unwrap()
    }

    pub fn progress(&mut self) {
        self.transport.progress(&mut self.events);
    }

    pub fn run_until(&mut self, what: &str, done: impl Fn(&Self) -> bool) {
        wait_until(what, || {
            self.transport.check_peers();
            self.progress();
            done(self)
        });
    }

    /// Makes progress until the other process calls [`resume`].
    pub fn serve_until_resumed(&mut self, socket: &mut UnixStream) {
        socket.set_nonblocking(true).unwrap();
        wait_until("the peer", || {
            self.progress();
            socket.read(&mut [0]).is_ok()
        });
        socket.set_nonblocking(false).unwrap();
    }

    pub fn op(&self, token: Token) -> Op {
        Op {
            peer: self.peer,
            token,
            rail: None,
        }
    }

    pub fn transfer(&self, len: usize) -> Transfer {
        Transfer {
            local: self.local,
            local_offset: 0,
            remote: self.remote(),
            remote_offset: 0,
            len,
        }
    }

    fn count(&mut self, outcome: Result<Outcome>) -> Result<bool> {
        self.pending += usize::from(outcome == Ok(Outcome::Pending));
        outcome.map(|outcome| outcome != Outcome::Retry)
    }

    /// Says whether it was accepted.
    pub fn put_signal(&mut self, len: usize, value: u64, token: Token) -> Result<bool> {
        let signal = Signal {
            remote: self.remote(),
            offset: LEN - 8,
            value,
            trailing: false,
            verified: false,
        };
        let (op, transfer) = (self.op(token), (len > 0).then(|| self.transfer(len)));
        // SAFETY: both regions last as long as the transport, and tests fill theirs beforehand.
        let outcome = unsafe { self.transport.put_signal(op, transfer, signal) };
        self.count(outcome)
    }

    pub fn get(&mut self, len: usize, token: Token) -> Result<bool> {
        let (op, transfer) = (self.op(token), self.transfer(len));
        // SAFETY: both regions last as long as the transport.
        let outcome = unsafe { self.transport.get(op, transfer) };
        self.count(outcome)
    }

    pub fn flush(&mut self, token: Token) -> Result<bool> {
        let outcome = self.transport.flush(self.peer, token);
        self.count(outcome)
    }

    pub fn word(&self) -> u64 {
        // SAFETY: the word is the region's last, and aligned.
        let word =
            unsafe { std::sync::atomic::AtomicU64::from_ptr(self.local.base.add(LEN - 8).cast()) };
        word.load(std::sync::atomic::Ordering::Acquire)
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the region is live, and tests look at it only while nothing is in flight.
        unsafe { std::slice::from_raw_parts_mut(self.local.base, LEN - 8) }
    }

    pub fn gone(&self) -> Option<&Error> {
        self.events.iter().find_map(|event| match event {
            Event::PeerGone(_, error) => Some(error),
            _ => None,
        })
    }

    pub fn completed(&self) -> usize {
        self.events
            .iter()
            .filter(|event| matches!(event, Event::Completed(..)))
            .count()
    }
}

/// In the process that [`spawn_peer`] started, its socket to the test.
pub fn as_peer() -> Option<UnixStream> {
    let socket = || io::stdin().as_fd().try_clone_to_owned().unwrap().into();
    env::var(ROLE).is_ok_and(|role| role == "peer").then(socket)
}

/// Runs the current test once more, as the peer.
pub fn spawn_peer(wrapper: &[&str]) -> (Child, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_read_timeout(Some(DEADLINE)).unwrap();
    let child = again(wrapper, "peer")
        .stdin(OwnedFd::from(theirs))
        .spawn()
        .unwrap();
    (child, ours)
}

/// Waits for a byte from the other process, or for its end.
pub fn pause(socket: &mut UnixStream) {
    assert!(socket.read(&mut [0]).is_ok());
}

pub fn resume(socket: &mut UnixStream) {
    socket.write_all(&[0]).unwrap();
}
