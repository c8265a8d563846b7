//! Ranks that one thread drives in turn.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use model_core::harness::{isolated, wait_until};
use taglane_transports::*;

/// The report of a process that left nothing open and broke no rule.
pub const CLEAN: &str = "registrations=0 queues=0 handles=0 rejected=0";

pub struct Vendor {
    pub name: &'static str,
    pub setting: &'static str,
    pub prefix: &'static str,
    pub library: fn() -> PathBuf,
    /// How many mailboxes a rank starts with, if not the default.
    pub mailboxes: Option<u32>,
}

pub const UTOFU: Vendor = Vendor {
    name: "utofu",
    setting: "TAGLANE_UTOFU_LIB",
    prefix: tofucom::PREFIX,
    library: tofucom::library,
    mailboxes: None,
};

pub const UGNI: Vendor = Vendor {
    name: "ugni",
    setting: "TAGLANE_UGNI_LIB",
    prefix: ugni::PREFIX,
    library: ugni::library,
    mailboxes: None,
};

/// Each as it is in a small job, and with mailboxes that are claimed as in a large one.
pub const EVERY_KIND: [Vendor; 4] = [UTOFU, UGNI, UTOFU.starting_with(1), UGNI.starting_with(1)];

impl Vendor {
    pub const fn starting_with(self, mailboxes: u32) -> Self {
        let mailboxes = Some(mailboxes);
        Self { mailboxes, ..self }
    }

    /// It tells the kinds apart.
    pub fn label(&self) -> String {
        format!("{} {:?}", self.name, self.mailboxes)
    }

    pub fn config(&self, rank: Peer, size: u32) -> Config {
        let mut config = Config::new(rank, size);
        let library = (self.library)().display().to_string();
        config.options.insert(self.setting.into(), library);
        let setting = self.setting.replace("LIB", "MAILBOXES");
        (config.options).extend(self.mailboxes.map(|count| (setting, count.to_string())));
        config
    }

    pub fn open(&self, config: &Config) -> Result<Box<dyn Transport>> {
        (driver(self.name).unwrap().open)(config)
    }

    /// Runs `body` in a process with these settings of the model, which must end clean.
    pub fn with(&self, settings: &[(&str, &str)], body: impl FnOnce()) {
        // The model ignores this setting.
        let label = self.label();
        let settings = [settings, &[("KIND", &label)]].concat();
        if let Some(report) = isolated(self.prefix, &settings, body) {
            assert_eq!(report, CLEAN, "{} with {settings:?}", self.name);
        }
    }

    /// Two ranks that are connected to each other.
    pub fn pair(&self, peer_timeout: Duration) -> [Rank; 2] {
        let [mut a, mut b] = [0, 1].map(|rank| {
            let mut config = self.config(rank, 2);
            config.peer_timeout = peer_timeout;
            Rank::new(self.open(&config).unwrap())
        });
        a.net.connect(1, &b.net.address()).unwrap();
        b.net.connect(0, &a.net.address()).unwrap();
        [a, b]
    }
}

pub const PATIENT: Duration = Duration::from_secs(50);

pub struct Rank {
    pub net: Box<dyn Transport>,
    events: Vec<Event>,
    pub pending: usize,
    pub failed: usize,
    pub greetings: HashMap<Peer, Vec<u8>>,
    pub doorbells: Vec<Peer>,
    pub gone: Option<Error>,
}

impl Rank {
    pub fn new(net: Box<dyn Transport>) -> Self {
        Self {
            net,
            events: Vec::with_capacity(1024),
            pending: 0,
            failed: 0,
            greetings: HashMap::new(),
            doorbells: Vec::new(),
            gone: None,
        }
    }

    pub fn poll(&mut self) {
        self.net.progress(&mut self.events);
        for event in self.events.drain(..) {
            match event {
                Event::Completed(_, result) => {
                    self.pending -= 1;
                    self.failed += usize::from(result.is_err());
                }
                Event::Greeting(peer, note) => assert!(self.greetings.insert(peer, note).is_none()),
                Event::Doorbell(peer) => self.doorbells.push(peer),
                Event::PeerGone(_, error) => assert!(self.gone.replace(error).is_none()),
            }
        }
    }

    /// Posts until the transport accepts or refuses for good.
    pub fn post(
        &mut self,
        mut post: impl FnMut(&mut dyn Transport) -> Result<Outcome>,
    ) -> Result<()> {
        let mut outcome = Ok(Outcome::Retry);
        wait_until("room", || {
            outcome = post(&mut *self.net);
            if outcome == Ok(Outcome::Retry) {
                self.poll();
            }
            outcome != Ok(Outcome::Retry)
        });
        self.pending += usize::from(outcome? == Outcome::Pending);
        Ok(())
    }

    /// Sends a range of `local` to the same place in `remote`, and then a word.
    pub fn send(
        &mut self,
        peer: Peer,
        (local, remote): (Region, Remote),
        (offset, len): (usize, usize),
        (word, value): (usize, u64),
    ) -> Result<()> {
        let transfer = transfer((local, offset), (remote, offset), len);
        let signal = Signal {
            remote,
            offset: word,
            value,
            trailing: false,
            verified: false,
        };
        // SAFETY: tests keep their handles live, and do not write to a source in flight.
        self.post(|net| unsafe { net.put_signal(op(peer), Some(transfer), signal) })
    }

    pub fn drain(&mut self) {
        wait_until("completions", || {
            self.poll();
            self.pending == 0
        });
    }

    pub fn await_gone(&mut self) -> Error {
        wait_until("PeerGone", || {
            self.net.check_peers();
            self.poll();
            self.gone.is_some()
        });
        assert_eq!(self.pending, 0, "tokens outlived their peer");
        self.gone.clone().unwrap()
    }

    /// As `await_gone`, for a peer that has given up on this rank. If this rank had yet to claim
    /// its mailbox there, that shows only once the peer has made a call.
    pub fn await_cut(&mut self, peer: &mut Self, vendor: &Vendor) -> Error {
        wait_until("the cut", || {
            if vendor.mailboxes.is_some() {
                peer.net.check_peers();
            }
            self.net.check_peers();
            self.poll();
            self.gone.is_some()
        });
        self.await_gone()
    }

    pub fn key(&mut self, region: Region) -> Vec<u8> {
        let mut key = Vec::new();
        self.net.export(region, &mut key).unwrap();
        key
    }

    /// Allocates a region in which no byte is zero.
    pub fn patterned(&mut self, len: usize) -> Region {
        let region = self.net.allocate(len).unwrap();
        // SAFETY: the offsets are inside the new region.
        (0..len).for_each(|at| unsafe { region.base.add(at).write((at % 251) as u8 + 1) });
        region
    }
}

pub fn op(peer: Peer) -> Op {
    Op {
        peer,
        token: 0,
        rail: None,
    }
}

pub fn transfer(local: (Region, usize), remote: (Remote, usize), len: usize) -> Transfer {
    Transfer {
        local: local.0,
        local_offset: local.1,
        remote: remote.0,
        remote_offset: remote.1,
        len,
    }
}

pub fn bytes(region: Region, offset: usize, len: usize) -> Vec<u8> {
    assert!(offset + len <= region.len);
    // SAFETY: the range is inside a live region, and tests read only what has landed.
    unsafe { std::slice::from_raw_parts(region.base.add(offset), len) }.to_vec()
}

pub fn word(region: Region, offset: usize) -> u64 {
    assert!(offset + 8 <= region.len && offset.is_multiple_of(8));
    // SAFETY: the word is aligned and inside a live region.
    unsafe { AtomicU64::from_ptr(region.base.add(offset).cast()) }.load(Ordering::Acquire)
}
