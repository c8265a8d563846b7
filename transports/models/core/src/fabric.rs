//! One node's ports and wires, and the origin's half of a command.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;

use bytemuck::Zeroable;

use crate::arrival::Arrival;
use crate::memory::{self, Regions, Shuffle, can_pin};
use crate::wire::{self, Header, Wire};
use crate::{Address, Command, Failure, Fault, Local, Place, Port, Region, Settings};

/// Registered sources stay unread while this many bytes wait on their wire.
const WINDOW: usize = 1 << 20;

pub(crate) struct PortState<P> {
    pub model: P,
    pub regions: Regions,
    /// It has closed, but the hardware queue behind it has not.
    pub is_closed: bool,
}

/// One process's part of the network.
pub struct Fabric<P> {
    network: &'static str,
    pub(crate) settings: Settings,
    pub(crate) rng: fastrand::Rng,
    trace: Option<File>,
    node: u32,
    listener: UnixListener,
    pub(crate) ports: HashMap<u32, PortState<P>>,
    pub(crate) wires: BTreeMap<u64, Wire>,
    /// The wire that carries our commands to each node.
    routes: HashMap<u32, u64>,
    wires_made: u64,
    pub(crate) posted: u64,
    /// Commands whose sources have not been read, with their numbers.
    waiting: VecDeque<(u64, Command)>,
    /// Commands that have left, by number, with their wires.
    flying: BTreeMap<u64, (u64, Command)>,
    pub(crate) arrivals: Vec<Arrival>,
    /// The set of descriptors to wait for has changed.
    pub(crate) rewired: bool,
}

impl<P: Port> Fabric<P> {
    pub(crate) fn new(network: &'static str, settings: Settings) -> io::Result<Self> {
        let (node, listener) = wire::listen(network)?;
        let append = |path| File::options().create(true).append(true).open(path);
        Ok(Self {
            network,
            trace: settings.trace.as_ref().map(append).transpose()?,
            rng: fastrand::Rng::with_seed(settings.seed),
            settings,
            node,
            listener,
            ports: HashMap::new(),
            wires: BTreeMap::new(),
            routes: HashMap::new(),
            wires_made: 0,
            posted: 0,
            waiting: VecDeque::new(),
            flying: BTreeMap::new(),
            arrivals: Vec::new(),
            rewired: false,
        })
    }

    /// This process's node number.
    pub fn node(&self) -> u32 {
        self.node
    }

    /// Opens a port, unless its number is taken.
    pub fn open(&mut self, port: u32, model: P) -> bool {
        let vacant = self.ports.get(&port).is_none_or(|state| state.is_closed);
        if vacant {
            let (regions, is_closed) = Default::default();
            self.ports.insert(
                port,
                PortState {
                    model,
                    regions,
                    is_closed,
                },
            );
        }
        vacant
    }

    /// Closes a port and drops its commands.
    pub fn close(&mut self, port: u32) {
        self.cancel(|command| command.port == port);
        match self
            .ports
            .get_mut(&port)
            .filter(|_| self.settings.stale > 0)
        {
            Some(state) => {
                state.is_closed = true;
                for key in state.regions.live.keys().copied().collect::<Vec<_>>() {
                    state.regions.end(key, self.settings.stale);
                }
            }
            None => drop(self.ports.remove(&port)),
        }
    }

    /// Drops commands with no word to their ports. Those that have left may still land.
    pub fn cancel(&mut self, chosen: impl Fn(&Command) -> bool) {
        self.waiting.retain(|(_, command)| !chosen(command));
        self.flying.retain(|_, (_, command)| !chosen(command));
    }

    /// The model's state for a port.
    pub fn port(&mut self, port: u32) -> Option<&mut P> {
        self.ports.get_mut(&port).map(|state| &mut state.model)
    }

    /// Adds a region to a port, unless it has as many as it may.
    ///
    /// # Safety
    /// The memory must stay mapped, and writable if the region is, until it is deregistered.
    pub unsafe fn register(&mut self, port: u32, key: u64, region: Region) -> bool {
        let counted = self
            .ports
            .iter()
            .filter(|(other, _)| P::POOLS_REGISTRATIONS || **other == port);
        let used: usize = counted.map(|(_, state)| state.regions.live.len()).sum();
        let state = self.ports.get_mut(&port);
        (state.filter(|_| used < self.settings.registrations))
            .is_some_and(|state| state.regions.live.insert(key, region).is_none())
    }

    /// A region of a port.
    pub fn region(&self, port: u32, key: u64) -> Option<Region> {
        self.ports.get(&port)?.regions.live.get(&key).copied()
    }

    /// Removes a region. Commands that have not finished with it fail, unless it stays
    /// [stale](Settings::stale).
    pub fn deregister(&mut self, port: u32, key: u64) -> Option<Region> {
        self.ports
            .get_mut(&port)?
            .regions
            .end(key, self.settings.stale)
    }

    /// Finds the address of a range of a port's memory.
    pub fn resolve(&self, port: u32, at: Place, len: usize, write: bool) -> Result<usize, Fault> {
        let state = self.ports.get(&port).ok_or(Fault::Peer)?;
        state.regions.resolve(at, len, write)
    }

    /// Whether to refuse this post although there is room.
    pub fn refuses(&mut self) -> bool {
        self.rng.u64(..100) < self.settings.busy
    }

    /// Appends a line to the trace, if the settings ask for one.
    pub fn trace(&self, line: impl FnOnce() -> String) {
        if let Some(Err(error)) =
            (self.trace.as_ref()).map(|mut to| to.write_all((line() + "\n").as_bytes()))
        {
            eprintln!("device model: cannot write the trace: {error}");
        }
    }

    /// Tosses a coin.
    pub fn toss(&mut self) -> bool {
        self.rng.bool()
    }

    /// Accepts a command. Its source is read now or some time later.
    ///
    /// # Safety
    /// An unregistered source must stay mapped until the command is sent or cancelled.
    pub unsafe fn post(&mut self, command: Command) {
        self.posted += 1;
        self.waiting.push_back((self.posted, command));
        if self.rng.bool() {
            self.launch();
            self.flush();
        }
    }

    /// Whether there is work that no descriptor will announce.
    pub(crate) fn has_work(&self) -> bool {
        !self.waiting.is_empty() || !self.arrivals.is_empty()
    }

    /// What to wait for: the listener, and then each wire.
    pub(crate) fn descriptors(&self) -> Vec<libc::pollfd> {
        let watch = |fd, write: bool| libc::pollfd {
            fd,
            events: libc::POLLIN | if write { libc::POLLOUT } else { 0 },
            revents: 0,
        };
        let wires = self.wires.values().map(|w| watch(w.fd(), w.backlog > 0));
        let listener = watch(self.listener.as_raw_fd(), false);
        [listener].into_iter().chain(wires).collect()
    }

    /// Does one round of the device's work.
    pub(crate) fn step(&mut self) {
        let mut ready = self.descriptors();
        // SAFETY: the pointer and the count describe `ready`.
        unsafe { libc::poll(ready.as_mut_ptr(), ready.len() as _, 0) };
        let wires = self.wires.keys().zip(&ready[1..]);
        let readable = wires.filter(|(_, fd)| fd.revents & !libc::POLLOUT != 0);
        for wire in readable.map(|(&wire, _)| wire).collect::<Vec<_>>() {
            self.receive(wire);
        }
        if ready[0].revents != 0 {
            while let Ok((socket, _)) = self.listener.accept() {
                Wire::new(socket).map(|wire| self.add_wire(wire)).ok();
            }
        }
        self.launch();
        self.land();
        self.flush();
    }

    fn flush(&mut self) {
        for wire in self.wires.values_mut() {
            wire.flush();
            self.rewired |= wire.backlog > 0;
        }
    }

    fn add_wire(&mut self, wire: Wire) -> u64 {
        self.rewired = true;
        self.wires_made += 1;
        self.wires.insert(self.wires_made, wire);
        self.wires_made
    }

    fn route(&mut self, node: u32) -> Option<u64> {
        if let Some(&wire) = self.routes.get(&node) {
            return Some(wire);
        }
        let wire = self.add_wire(Wire::connect(self.network, node).ok()?);
        self.routes.insert(node, wire);
        Some(wire)
    }

    /// Sends the waiting commands, each node's in order.
    fn launch(&mut self) {
        let mut full = Vec::new();
        for (id, command) in std::mem::take(&mut self.waiting) {
            let node = command.target.node;
            let wire = self.route(node);
            if wire.is_some_and(|wire| self.wires[&wire].backlog > WINDOW) && !full.contains(&node)
            {
                full.push(node);
            }
            // The CPU itself copies an unregistered source, so nothing holds that up for long.
            if full.contains(&node) && !matches!(command.local, Local::Unregistered(_)) {
                self.waiting.push_back((id, command));
            } else {
                self.send(id, command, wire);
            }
        }
    }

    fn send(&mut self, id: u64, command: Command, wire: Option<u64>) {
        let Settings {
            fail_at,
            fail_count,
            failure,
            ..
        } = self.settings;
        let failure =
            (fail_at > 0 && (fail_at..fail_at + fail_count).contains(&id)).then_some(failure);
        let source = match command.local {
            _ if failure == Some(Failure::Origin) => Err(Fault::Broken),
            Local::Inline(ref bytes) => Ok(bytes.as_ptr().expose_provenance()),
            Local::Unregistered(at) if command.len == 0 || can_pin(at, command.len, false) => {
                Ok(at)
            }
            Local::Unregistered(_) => Err(Fault::Unregistered),
            Local::Fetched(_) => Ok(0),
            Local::Source(at) => self.resolve(command.port, at, command.len, false),
            Local::Destination(at) => self.resolve(command.port, at, command.len, true),
        };
        let Some(state) = self.ports.get_mut(&command.port) else {
            return;
        };
        // A command that is to fail travels empty. Those behind it land all the same.
        let doomed = source.is_err() || failure.is_some();
        let payload = if doomed || command.is_get() {
            0
        } else {
            command.len
        };
        let header = Header {
            id,
            from: Address {
                node: self.node,
                port: command.port,
            },
            remote: command.remote,
            len: command.len as u64,
            payload: payload as u64,
            flag_at: command.flag.map_or(0, |flag| flag.0),
            flag_value: command.flag.map_or(0, |flag| flag.1),
            notice: command.notice.unwrap_or(0),
            port: command.target.port,
            kind: match (command.update, command.is_get()) {
                (Some(_), _) => wire::ATOMIC,
                (None, true) => wire::GET,
                (None, false) => wire::PUT,
            },
            change: command.update.map_or(0, |update| update.change as u8),
            operand: command.update.map_or(0, |update| update.operand),
            compare: command.update.map_or(0, |update| update.compare),
            path: command.path,
            ordered: command.ordered.into(),
            has_flag: command.flag.is_some().into(),
            has_notice: command.notice.is_some().into(),
            fault: match failure {
                Some(Failure::Transient) => Fault::Transient as u8,
                _ if doomed => Fault::Broken as u8,
                _ => 0,
            },
            ..Header::zeroed()
        };
        if let Some(wire) = wire.and_then(|wire| self.wires.get_mut(&wire)) {
            // SAFETY: the source is the command's own, registered, or vouched for by `post`'s
            // caller. With no source the payload is empty.
            wire.push(&header, |bytes| unsafe {
                memory::read(source.unwrap_or(0), payload, bytes);
            });
        }
        state.model.sent(&command, source.map(drop));
        match wire {
            _ if source.is_err() || failure == Some(Failure::Silence) => {}
            Some(wire) => drop(self.flying.insert(id, (wire, command))),
            None => state.model.finished(&command, Err(Fault::Peer)),
        }
    }

    fn receive(&mut self, id: u64) {
        let Some(wire) = self.wires.get_mut(&id) else {
            return;
        };
        let mut packets = Vec::new();
        wire.receive(&mut packets);
        let closed = wire.closed;
        for (header, payload) in packets {
            match header.kind {
                wire::ANSWER => self.finish(header.id, Fault::from_code(header.fault), &payload),
                _ => self.arrive(id, header, payload),
            }
        }
        if closed {
            self.wires.remove(&id);
            self.routes.retain(|_, wire| *wire != id);
            self.rewired = true;
            let lost = self.flying.iter().filter(|(_, (wire, _))| *wire == id);
            for command in lost.map(|(&command, _)| command).collect::<Vec<_>>() {
                self.finish(command, Err(Fault::Peer), &[]);
            }
        }
    }

    fn finish(&mut self, id: u64, mut result: Result<(), Fault>, bytes: &[u8]) {
        let Some((_, mut command)) = self.flying.remove(&id) else {
            return;
        };
        if let Local::Fetched(value) = &mut command.local {
            // Nothing is known of the high half of a 32-bit result.
            let mut word = [0xa5; 8];
            word[..bytes.len()].copy_from_slice(bytes);
            *value = u64::from_le_bytes(word);
        }
        let Some(state) = self.ports.get_mut(&command.port) else {
            return;
        };
        if let (Local::Destination(at), Ok(())) = (&command.local, result) {
            result = state
                .regions
                .resolve(*at, bytes.len(), true)
                .map(|address| {
                    let (len, line) = (bytes.len(), state.model.line());
                    let mut shuffle = Shuffle::new(address, len, line, false, &mut self.rng);
                    // SAFETY: the range was just found in a writable region.
                    unsafe { shuffle.write(address, bytes, usize::MAX) };
                });
        }
        state.model.finished(&command, result);
    }
}
