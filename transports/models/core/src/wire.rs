//! Sockets between nodes, and the packets on them.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use bytemuck::{Pod, Zeroable};
use rustix::net::sockopt::socket_peercred;
use rustix::net::{SendFlags, send};

use crate::{Address, Place};

pub(crate) const PUT: u8 = 0;
pub(crate) const GET: u8 = 1;
pub(crate) const ANSWER: u8 = 2;
pub(crate) const ATOMIC: u8 = 3;

/// The head of a packet. `payload` bytes follow it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Header {
    pub id: u64,
    pub from: Address,
    pub remote: Place,
    pub len: u64,
    pub payload: u64,
    pub flag_at: u64,
    pub flag_value: u64,
    pub operand: u64,
    pub compare: u64,
    pub notice: u64,
    pub port: u32,
    pub kind: u8,
    pub path: u8,
    pub ordered: u8,
    pub has_flag: u8,
    pub has_notice: u8,
    /// In an answer, its outcome. In a command, a fault to answer it with.
    pub fault: u8,
    pub change: u8,
    pub padding: [u8; 5],
}

const HEADER: usize = size_of::<Header>();

fn name(network: &str, node: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("taglane/{network}/{}/{node:06x}", user()))
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Takes a node number that no other process has. It is random, so that the address of a dead
/// process is all but never that of a new one.
pub(crate) fn listen(network: &str) -> io::Result<(u32, UnixListener)> {
    let mut rng = fastrand::Rng::with_seed(fastrand::u64(..) ^ u64::from(std::process::id()));
    loop {
        let node = rng.u32(1..1 << 24);
        match UnixListener::bind_addr(&name(network, node)?) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            bound => {
                let listener = bound?;
                listener.set_nonblocking(true)?;
                return Ok((node, listener));
            }
        }
    }
}

/// A stream of packets that never blocks.
pub(crate) struct Wire {
    socket: UnixStream,
    outgoing: VecDeque<Vec<u8>>,
    /// How much of the first outgoing buffer has been sent.
    sent: usize,
    /// How many bytes wait to be sent.
    pub backlog: usize,
    incoming: Vec<u8>,
    pub closed: bool,
}

impl Wire {
    pub fn connect(network: &str, node: u32) -> io::Result<Self> {
        Self::new(UnixStream::connect_addr(&name(network, node)?)?)
    }

    /// Abstract sockets have no permissions, so each end checks that the other is the same user.
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        if socket_peercred(&socket)?.uid.as_raw() != user() {
            return Err(ErrorKind::PermissionDenied.into());
        }
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            outgoing: VecDeque::new(),
            sent: 0,
            backlog: 0,
            incoming: Vec::new(),
            closed: false,
        })
    }

    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Queues a packet, whose payload `fill` appends.
    pub fn push(&mut self, header: &Header, fill: impl FnOnce(&mut Vec<u8>)) {
        if self.outgoing.back().is_none_or(|b| b.len() > 64 << 10) {
            self.outgoing.push_back(Vec::new());
        }
        if let Some(buffer) = self.outgoing.back_mut() {
            buffer.extend_from_slice(bytemuck::bytes_of(header));
            fill(buffer);
            self.backlog += HEADER + header.payload as usize;
        }
    }

    pub fn flush(&mut self) {
        while let Some(buffer) = self.outgoing.front() {
            let rest = &buffer[self.sent..];
            // The flag keeps a dead peer from raising SIGPIPE.
            let count = send(&self.socket, rest, SendFlags::NOSIGNAL);
            // A broken socket is closed by `receive`, once its last answers have been read.
            let Ok(count) = count else {
                return;
            };
            self.backlog -= count;
            self.sent += count;
            if self.sent == buffer.len() {
                self.outgoing.pop_front();
                self.sent = 0;
            }
        }
    }

    /// Reads what has come, and appends the packets that are whole.
    pub fn receive(&mut self, packets: &mut Vec<(Header, Vec<u8>)>) {
        let end = self.socket.read_to_end(&mut self.incoming);
        self.closed = !end.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let mut rest = &self.incoming[..];
        while let Some((head, tail)) = rest.split_at_checked(HEADER) {
            let header: Header = bytemuck::pod_read_unaligned(head);
            let Some((payload, tail)) = tail.split_at_checked(header.payload as usize) else {
                break;
            };
            packets.push((header, payload.to_vec()));
            rest = tail;
        }
        let used = self.incoming.len() - rest.len();
        self.incoming.drain(..used);
    }
}
