//! The protocol engine: pointers and lengths in, completions out.
//!
//! The Rust API, the C API and the Open MPI component are fronts on this one type. No call blocks
//! except [`Engine::pause`] and [`Engine::close`], and none calls back into its front, so a front
//! owns its waiting loops:
//!
//! ```text
//! let mut idle = Idle::default();
//! loop {
//!     let busy = engine.advance();
//!     if !engine.is_active(id) { break }
//!     if busy { idle.reset() } else { engine.pause(&mut idle) }
//! }
//! ```

mod address;
mod alarm;
mod collective;
mod context;
mod counters;
mod device;
mod endpoint;
mod express;
mod failure;
mod idle;
mod inbound;
mod landing;
mod link;
mod operation;
mod outbound;
mod progress;
mod receive;
mod remote;
mod rendezvous;
mod report;
mod request;
mod returned;
mod ring;
mod send;
mod shutdown;
mod store;
mod trace;
mod turns;
mod wire;
pub(crate) mod word;

use std::collections::HashMap;
use std::sync::atomic;

use slab::Slab;
use taglane_request::{Id, Table};
use taglane_tag::{Posted, Unexpected};
use taglane_transports::{Event, Peer};

pub use address::{Addresses, Directory};
pub(crate) use alarm::{Alarm, Interrupt, Sleeper};
pub(crate) use collective::{Call, CollectiveWait};
pub use context::Members;
pub use counters::{Counters, Traffic};
pub use endpoint::Endpoint;
pub use idle::Idle;
pub(crate) use receive::MAX_COUNT;
pub use receive::MessageId;
pub(crate) use remote::{
    Access, Area, MOST_ACCESSES, Mark, Offer, Partner, Purpose, Rows, Ticket, WIDEST_LINE, order,
};
pub use request::Notice;
pub use send::Mode;
pub use wire::{WIRE_VERSION, decode_batch};

use crate::{Error, Result, Settings};

/// One rank's queues, links and transports. It may move between threads, and shares nothing.
pub struct Engine {
    requests: Table<request::Request>,
    posted: Posted<Id>,
    unexpected: Unexpected<store::Arrival>,
    /// Messages whose receive or matched probe was abandoned.
    returned: taglane_tag::Requeued<receive::Claimed>,
    withdrawable: returned::Withdrawable,
    undelivered: shutdown::Undelivered,
    local_early_sends: bool,
    /// How many messages have been matched or queued. A message that is given back finds its
    /// place by this number.
    arrivals: u64,
    /// The message whose packet is being handled.
    arriving: trace::Stamp,
    alarms: alarm::Alarms,
    trace: Option<Box<trace::Trace>>,
    contexts: Vec<context::ContextState>,
    /// By rank in the job. A peer that was never used costs only its empty entry.
    links: Vec<Option<Box<link::Link>>>,
    /// The peers that have a link.
    connected: Vec<Peer>,
    /// The peers whose rings are polled.
    active: Vec<Peer>,
    /// The peers for which something waits to be written.
    backlogged: Vec<Peer>,
    /// The peer whose mapped ring has an open batch.
    grouped: Option<Peer>,
    /// The completions of requests that asked for a notice.
    notices: Vec<Notice>,
    /// How many times [`Engine::advance`] has run.
    polls: u64,

    handshakes: Table<rendezvous::Handshake>,
    /// Cleared receives that could read from the sender's buffer if it stalls.
    stealable: Vec<Id>,
    /// Messages that a matched probe has taken.
    claimed: Table<receive::Claimed>,
    store: store::Store,
    memories: remote::Memories,
    collectives: collective::Collectives,
    operations: Slab<operation::Operation>,
    /// Operations that have ended, whose owners have not been told.
    ended: Vec<(operation::Owner, taglane_transports::Result<()>)>,
    events: Vec<Event>,
    /// Room for one key.
    key: Vec<u8>,

    /// The peers that are gone, and why.
    gone: HashMap<Peer, Error>,
    clock: progress::Clock,
    sleep: idle::Sleep,
    peaks: counters::Peaks,
    stall: report::Stall,
    closing: bool,
    /// The process that made the engine.
    process: u32,

    rank: Peer,
    settings: Settings,
    geometry: ring::Geometry,
    directory: Box<dyn Directory>,
    /// Loopback first, then in order of preference.
    devices: Vec<device::Device>,
    /// The transports that could not be opened, and why.
    unavailable: Vec<String>,
}

impl Engine {
    /// Starts the engine of an endpoint whose address the other ranks can look up.
    pub fn new(endpoint: Endpoint, directory: Box<dyn Directory>) -> Result<Self> {
        let mut links = Vec::new();
        let size = endpoint.size as usize;
        links.try_reserve_exact(size).map_err(Error::no_memory)?;
        links.resize_with(size, || None);
        Ok(Self {
            requests: Table::default(),
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            returned: Default::default(),
            withdrawable: Default::default(),
            undelivered: Default::default(),
            local_early_sends: false,
            arrivals: 0,
            arriving: trace::Stamp::default(),
            alarms: alarm::Alarms::default(),
            trace: (endpoint.settings.trace.as_deref())
                .map(|directory| trace::Trace::open(directory, endpoint.rank, endpoint.size))
                .transpose()?,
            stall: report::Stall::default(),
            contexts: Vec::new(),
            links,
            connected: Vec::new(),
            active: Vec::new(),
            backlogged: Vec::new(),
            grouped: None,
            notices: Vec::new(),
            polls: 0,
            handshakes: Table::default(),
            stealable: Vec::new(),
            claimed: Table::default(),
            store: store::Store::new(endpoint.settings.unexpected_budget),
            memories: remote::Memories::default(),
            collectives: collective::Collectives::default(),
            operations: Slab::new(),
            ended: Vec::new(),
            events: Vec::new(),
            key: Vec::with_capacity(taglane_transports::MAX_KEY),
            gone: HashMap::new(),
            clock: progress::Clock::default(),
            sleep: idle::Sleep::default(),
            peaks: counters::Peaks::default(),
            closing: false,
            process: std::process::id(),
            rank: endpoint.rank,
            settings: endpoint.settings,
            geometry: endpoint.geometry,
            directory,
            devices: endpoint.devices,
            unavailable: endpoint.unavailable,
        })
    }

    /// This rank's number in the job.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many ranks the job has.
    pub fn size(&self) -> u32 {
        self.links.len() as u32
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Whether this is a forked child's copy, in which what is dropped must tell no peer.
    fn is_forked(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // A transport that closes says goodbye, through queues that it shares with the parent.
        if self.is_forked() {
            std::mem::forget(std::mem::take(&mut self.devices));
        }
        self.release_memory();
    }
}
