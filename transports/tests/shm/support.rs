//! Child processes, and short ways to drive a transport.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use taglane_sys::event::Poller;
use taglane_transports::{
    Config, Error, Event, Op, Outcome, Peer, Protection, Region, Remote, Result, Transfer,
    Transport, driver,
};

const PATIENCE: Duration = Duration::from_secs(60);
const ALONE: &str = "SHM_TEST_ALONE";

/// Runs the calling test's body in a process of its own, started through `launcher`. There it may
/// fork and change limits, since no other test's thread holds a lock or needs a descriptor.
pub fn alone_under(launcher: &[&str], body: impl FnOnce()) {
    if env::var_os(ALONE).is_some() {
        body();
        let proof = io::stdin().as_fd().try_clone_to_owned().unwrap();
        return Line::new(proof.into()).send(b"ran");
    }
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut child = Command::new("env")
        .args(launcher)
        .arg(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(ALONE, "1")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let proof = Line::new(ours).try_receive();
    if proof.is_err() {
        child.kill().unwrap();
    }
    let status = child.wait().unwrap();
    assert!(
        proof.is_ok() && status.success(),
        "the test's own process failed: {status}"
    );
}

pub fn alone(body: impl FnOnce()) {
    alone_under(&[], body);
}

/// Messages to and from another process.
pub struct Line(UnixStream);

impl Line {
    fn new(stream: UnixStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }

    pub fn send(&self, bytes: &[u8]) {
        (&self.0)
            .write_all(&[&bytes.len().to_le_bytes(), bytes].concat())
            .unwrap();
    }

    fn try_receive(&self) -> io::Result<Vec<u8>> {
        let mut len = [0; 8];
        (&self.0).read_exact(&mut len)?;
        let mut bytes = vec![0; usize::from_le_bytes(len)];
        (&self.0).read_exact(&mut bytes).map(|()| bytes)
    }

    pub fn receive(&self) -> Vec<u8> {
        self.try_receive().unwrap()
    }

    pub fn swap(&self, bytes: &[u8]) -> Vec<u8> {
        self.send(bytes);
        self.receive()
    }

    pub fn meet(&self) {
        self.swap(&[]);
    }

    /// Waits to be killed, or for the other end to go.
    pub fn hang(&self) {
        let _ = self.try_receive();
    }
}

/// A forked process. It is killed and reaped on drop.
pub struct Child {
    pub pid: i32,
    pub line: Line,
    status: Option<i32>,
}

/// Forks. Call it only inside [`alone`].
pub fn fork(body: impl FnOnce(Line)) -> Child {
    let (ours, theirs) = UnixStream::pair().unwrap();
    // SAFETY: the only other thread is the test harness, which is waiting and holds no lock.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    if pid == 0 {
        drop(ours);
        exit(
            catch_unwind(AssertUnwindSafe(|| body(Line::new(theirs))))
                .is_err()
                .into(),
        );
    }
    Child {
        pid,
        line: Line::new(ours),
        status: None,
    }
}

pub fn exit(code: i32) -> ! {
    // SAFETY: ending the process is always sound.
    unsafe { libc::_exit(code) }
}

impl Child {
    /// Leaves a zombie.
    pub fn kill(&self) {
        // SAFETY: the call takes no pointer, and the id is that of our unreaped child.
        unsafe { libc::kill(self.pid, libc::SIGKILL) };
    }

    /// Waits until it has stopped.
    pub fn await_stop(&self) {
        let stat = format!("/proc/{}/stat", self.pid);
        eventually("a stop", || {
            std::fs::read_to_string(&stat).unwrap().find(") T ")
        });
    }

    pub fn resume(&self) {
        // SAFETY: as in `kill`.
        unsafe { libc::kill(self.pid, libc::SIGCONT) };
    }

    pub fn reap(&mut self) -> i32 {
        eventually("a child to end", || {
            let mut status = 0;
            // SAFETY: `status` is valid for the write.
            if unsafe { libc::waitpid(self.pid, &mut status, libc::WNOHANG) } == self.pid {
                self.status = Some(status);
            }
            self.status
        })
    }

    pub fn succeed(mut self) {
        assert_eq!(self.reap(), 0, "the wait status of a child");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.status.is_none() {
            self.kill();
            self.reap();
        }
    }
}

pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(began.elapsed() < PATIENCE, "waited too long for {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn open_with(config: &Config) -> Result<Box<dyn Transport>> {
    (driver("shm").unwrap().open)(config)
}

pub fn open(rank: Peer, size: u32) -> Box<dyn Transport> {
    open_with(&Config::new(rank, size)).unwrap()
}

/// One rank of two.
pub struct End {
    pub transport: Box<dyn Transport>,
    pub peer: Peer,
    pub address: Vec<u8>,
}

impl End {
    fn new(mut transport: Box<dyn Transport>, peer: Peer, address: Vec<u8>) -> Self {
        transport.reach(peer, &address).unwrap();
        Self {
            transport,
            peer,
            address,
        }
    }

    pub fn reached(rank: Peer, line: &Line) -> Self {
        let transport = open(rank, 2);
        let address = line.swap(&transport.address());
        Self::new(transport, 1 - rank, address)
    }

    /// Returns when both ends are connected.
    pub fn connected(rank: Peer, line: &Line) -> Self {
        let mut end = Self::reached(rank, line);
        end.connect().unwrap();
        line.meet();
        end
    }

    /// Both ranks in this thread, reached but not connected.
    pub fn pair() -> [Self; 2] {
        let (a, b) = (open(0, 2), open(1, 2));
        let addresses = (a.address(), b.address());
        [Self::new(a, 1, addresses.1), Self::new(b, 0, addresses.0)]
    }

    pub fn connect(&mut self) -> Result<()> {
        self.transport.connect(self.peer, &self.address)
    }

    pub fn inboxes(&mut self) -> (Region, Remote) {
        self.transport.inboxes(self.peer).unwrap().unwrap()
    }

    pub fn allocate(&mut self, len: usize, byte: u8) -> Region {
        let region = self.transport.allocate(len).unwrap();
        fill(region.base, len, byte);
        region
    }

    pub fn register(&mut self, len: usize, byte: u8) -> Region {
        let base = vec![byte; len].leak().as_mut_ptr();
        // SAFETY: the memory is leaked, so it stays valid.
        unsafe { self.transport.register(base, len, Protection::ReadWrite) }.unwrap()
    }

    pub fn key(&mut self, region: Region) -> Vec<u8> {
        let mut key = Vec::new();
        self.transport.export(region, &mut key).unwrap();
        key
    }

    pub fn import(&mut self, key: &[u8]) -> Result<Remote> {
        self.transport.import(self.peer, key)
    }

    fn whole(&self, local: Region, remote: Remote) -> (Op, Transfer) {
        let transfer = Transfer {
            local,
            local_offset: 0,
            remote,
            remote_offset: 0,
            len: local.len,
        };
        (
            Op {
                peer: self.peer,
                token: 0,
                rail: None,
            },
            transfer,
        )
    }

    pub fn put(&mut self, local: Region, remote: Remote) -> Result<Outcome> {
        let (op, transfer) = self.whole(local, remote);
        // SAFETY: tests pass live handles, and the operation is over when the call returns.
        unsafe { self.transport.put(op, transfer) }
    }

    pub fn get(&mut self, local: Region, remote: Remote) -> Result<Outcome> {
        let (op, transfer) = self.whole(local, remote);
        // SAFETY: as in `put`.
        unsafe { self.transport.get(op, transfer) }
    }

    /// What enough checks to include a thorough one turn up.
    pub fn events(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        for _ in 0..32 {
            self.transport.check_peers();
            self.transport.progress(&mut events);
        }
        events
    }

    /// Waits for the peer's end, which must be the last event and come once.
    pub fn await_end(&mut self) -> Error {
        let error = eventually("the peer's end", || match self.events().pop() {
            Some(Event::PeerGone(peer, error)) if peer == self.peer => Some(error),
            _ => None,
        });
        assert_eq!(self.events(), []);
        error
    }

    pub fn is_woken(&self) -> bool {
        let descriptors = [self.transport.descriptor(), self.transport.listener()];
        Poller::default().sleep(descriptors.into_iter().flatten(), Duration::ZERO)
    }
}

pub fn set_dumpable(dumpable: bool) {
    // SAFETY: this option takes no pointer.
    let result = unsafe { libc::prctl(libc::PR_SET_DUMPABLE, u64::from(dumpable)) };
    assert_eq!(result, 0);
}

pub fn limit(resource: i32, value: u64) {
    let limit = libc::rlimit {
        rlim_cur: value,
        rlim_max: value,
    };
    // SAFETY: `limit` is valid for the read.
    assert_eq!(unsafe { libc::setrlimit(resource as _, &limit) }, 0);
}

/// Lowers the limit on descriptors, and takes all that are free.
pub fn hoard_descriptors() -> Vec<File> {
    limit(libc::RLIMIT_NOFILE as i32, 64);
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

pub fn fill(base: *mut u8, len: usize, byte: u8) {
    // SAFETY: tests pass live regions that nobody else is using.
    unsafe { base.write_bytes(byte, len) };
}

pub fn holds(region: Region, byte: u8) -> bool {
    // SAFETY: as in `fill`.
    unsafe { std::slice::from_raw_parts(region.base, region.len) }
        .iter()
        .all(|&found| found == byte)
}

/// Installs a seccomp filter: `listed` is the action for these calls, and `other` for the rest.
pub fn filter(calls: &[libc::c_long], listed: u32, other: u32) {
    let step = |code: u32, k, jt| libc::sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    };
    let mut program = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for (index, &call) in calls.iter().enumerate() {
        program.push(step(
            libc::BPF_JMP | libc::BPF_JEQ,
            call as u32,
            (calls.len() - index) as u8,
        ));
    }
    program.extend([
        step(libc::BPF_RET, other, 0),
        step(libc::BPF_RET, listed, 0),
    ]);
    let program = program.leak();
    let header = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_mut_ptr(),
    };
    // SAFETY: `header` describes a live program, which the kernel copies.
    unsafe {
        assert_eq!(
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64),
            0
        );
        assert_eq!(
            libc::prctl(
                libc::PR_SET_SECCOMP,
                libc::SECCOMP_MODE_FILTER as u64,
                &header
            ),
            0
        );
    }
}

/// Makes these calls fail with `errno` from now on.
pub fn refuse(calls: &[libc::c_long], errno: i32) {
    filter(
        calls,
        libc::SECCOMP_RET_ERRNO | errno as u32,
        libc::SECCOMP_RET_ALLOW,
    );
}
