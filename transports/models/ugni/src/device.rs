//! The device's state: what handles and events mean, and how transactions end.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};

use model_core::{Address, Command, Fault, Model, Place, Port, Queue, Settings};
use ugni_sys::*;

/// An event is 56 bits of data, then a `Fault`, then this bit.
pub const OVERRUN: CqEntry = 1 << 63;
pub const FAULT_SHIFT: u32 = 56;

pub type Device = Model<Nic, State>;

pub type Outcome = Result<(), Code>;

pub fn require(condition: bool, code: Code) -> Outcome {
    if condition { Ok(()) } else { Err(code) }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Copy)]
pub struct Domain {
    pub instance: u32,
    pub cookie: u32,
    pub modes: u32,
}

impl Domain {
    /// The key of the region that a handle names, which is of no use under another cookie.
    pub fn key(self, [first, second]: MemHandle) -> u64 {
        if first == !second {
            first ^ u64::from(self.cookie)
        } else {
            0
        }
    }
}

/// A transaction that has not been collected with `GNI_GetCompleted`.
pub struct Transaction {
    pub endpoint: usize,
    pub address: usize,
    /// The descriptor as the post left it.
    pub descriptor: PostDescriptor,
    /// Events still to be collected.
    pub events: u32,
}

pub struct Cq {
    pub domain: Domain,
    pub capacity: usize,
    pub entries: Queue<CqEntry>,
    pub overrun: AtomicBool,
    /// How many endpoints, and how many registrations, use it. It serves one kind only.
    pub endpoints: AtomicUsize,
    pub regions: AtomicUsize,
    pub transactions: Mutex<HashMap<u64, Transaction>>,
}

pub struct Endpoint {
    pub domain: Domain,
    pub cq: Arc<Cq>,
    pub target: Mutex<Option<Address>>,
    pub remote_data: AtomicU64,
}

#[derive(Clone)]
pub enum Object {
    /// With its NIC's handle, or 0 before it is attached.
    Cdm(Domain, usize),
    Nic(Domain),
    Cq(Arc<Cq>),
    Endpoint(Arc<Endpoint>),
}

pub struct State {
    /// The only cookie that may attach, if there is one.
    pub cookie: Option<u64>,
    pub is_gemini: bool,
    pub posts: usize,
    pub events: usize,
    objects: RwLock<HashMap<usize, Object>>,
    serial: AtomicU64,
}

impl State {
    /// A number that was not given before.
    pub fn serial(&self) -> u64 {
        self.serial.fetch_add(1, Relaxed)
    }

    pub fn insert(&self, object: Object) -> usize {
        let handle = (self.serial() as usize) << 4;
        self.replace(handle, Some(object));
        handle
    }

    pub fn replace(&self, handle: usize, object: Option<Object>) {
        let mut objects = self.objects.write().unwrap_or_else(PoisonError::into_inner);
        match object {
            Some(object) => objects.insert(handle, object),
            None => objects.remove(&handle),
        };
    }

    pub fn object(&self, handle: Handle) -> Option<Object> {
        let objects = self.objects.read().unwrap_or_else(PoisonError::into_inner);
        objects.get(&handle.addr()).cloned()
    }

    pub fn nic(&self, handle: Handle) -> Result<Domain, Code> {
        match self.object(handle) {
            Some(Object::Nic(domain)) => Ok(domain),
            _ => Err(RC_INVALID_PARAM),
        }
    }

    pub fn cq(&self, handle: Handle) -> Result<Arc<Cq>, Code> {
        match self.object(handle) {
            Some(Object::Cq(cq)) => Ok(cq),
            _ => Err(RC_INVALID_PARAM),
        }
    }

    pub fn endpoint(&self, handle: Handle) -> Result<Arc<Endpoint>, Code> {
        match self.object(handle) {
            Some(Object::Endpoint(endpoint)) => Ok(endpoint),
            _ => Err(RC_INVALID_PARAM),
        }
    }
}

/// The device, started at the first call.
pub fn device() -> Result<&'static Device, Code> {
    static DEVICE: OnceLock<Option<&Device>> = OnceLock::new();
    extern "C" fn report() {
        device().map(Device::report).ok();
    }
    let start = || {
        let settings = Settings::read(crate::PREFIX, 4000)?;
        let state = State {
            cookie: Some(settings.number("COOKIE", u64::MAX)?).filter(|&n| n != u64::MAX),
            is_gemini: settings.number("GEMINI", 0)? != 0,
            posts: settings.number("POSTS", 96)? as usize,
            events: settings.number("EVENTS", u64::MAX)? as usize,
            objects: RwLock::default(),
            serial: AtomicU64::new(1),
        };
        Model::start("ugni-model", settings, state, report).map_err(|error| error.to_string())
    };
    let started = DEVICE.get_or_init(|| start().map_err(|e| eprintln!("uGNI model: {e}")).ok());
    started.ok_or(RC_ERROR_NOMEM)
}

/// An attached domain as the fabric sees it. A command's context is its transaction's number, its
/// `cq_mode` and its endpoint's handle.
pub struct Nic {
    pub device: &'static Device,
    /// By endpoint handle.
    pub source_queues: HashMap<u64, Arc<Cq>>,
    /// By region key.
    pub remote_queues: HashMap<u64, Arc<Cq>>,
}

impl Nic {
    /// Gives a transaction's event of one kind. A failure gives one whether or not it was asked
    /// for, and `last` says that no other will follow.
    fn complete(&self, command: &Command, kind: u16, result: Result<(), Fault>, last: bool) {
        let [id, mode, endpoint] = command.context;
        let Some(cq) = self.source_queues.get(&endpoint) else {
            return;
        };
        let mut transactions = lock(&cq.transactions);
        let Some(transaction) = transactions.get_mut(&id) else {
            return;
        };
        if mode as u16 & kind != 0 || result.is_err() {
            transaction.events += 1;
            let fault = result.err().map_or(0, |fault| fault as u64);
            cq.entries.push(fault << FAULT_SHIFT | id);
        }
        // The post itself counts as one event, which keeps the transaction until here.
        transaction.events -= u32::from(last);
        if transaction.events == 0 {
            transactions.remove(&id);
        }
    }
}

impl Port for Nic {
    const EARLY_NOTICES: bool = true;
    const POOLS_REGISTRATIONS: bool = true;

    fn line(&self) -> usize {
        64
    }

    fn sent(&mut self, command: &Command, result: Result<(), Fault>) {
        self.complete(command, CQMODE_LOCAL_EVENT, result, result.is_err());
    }

    fn finished(&mut self, command: &Command, result: Result<(), Fault>) {
        self.complete(command, CQMODE_GLOBAL_EVENT, result, true);
    }

    fn notify(&mut self, _from: Address, _get: bool, end: Place, data: u64) -> bool {
        if let Some(cq) = self.remote_queues.get(&end.key) {
            if cq.entries.unread() < cq.capacity.min(self.device.events) {
                cq.entries.push(data);
            } else {
                cq.overrun.store(true, Relaxed);
            }
        }
        true
    }
}
