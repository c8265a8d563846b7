//! What a model posts, and how it hears of the outcome.

use bytemuck::{Pod, Zeroable};

/// A port anywhere on the host.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Address {
    /// Its process: a number of 24 bits.
    pub node: u32,
    /// Its number in that process.
    pub port: u32,
}

/// A byte of registered memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Place {
    /// Which region of its port.
    pub key: u64,
    /// Where, counted as in [`Region::origin`](crate::Region::origin).
    pub at: u64,
}

/// The origin's side of a command.
#[derive(Debug)]
pub enum Local {
    /// A put of these bytes.
    Inline(Vec<u8>),
    /// A put from this address, which need not be registered.
    Unregistered(usize),
    /// A put from registered memory.
    Source(Place),
    /// A get, or an atomic's old value, into registered memory.
    Destination(Place),
    /// An atomic's old value, of which [`Port::finished`] is told.
    Fetched(u64),
}

/// What an atomic makes of an integer and its operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Change {
    Swap,
    CompareSwap,
    Add,
    And,
    Or,
    Xor,
    SignedMin,
    SignedMax,
}

/// An atomic on an integer of its command's length, which is 4 or 8.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// What it does.
    pub change: Change,
    /// What it swaps in, or combines with the integer.
    pub operand: u64,
    /// What [`Change::CompareSwap`] expects.
    pub compare: u64,
}

impl Change {
    pub(crate) const ALL: [Self; 8] = {
        use Change::*;
        [Swap, CompareSwap, Add, And, Or, Xor, SignedMin, SignedMax]
    };
}

impl Update {
    /// The value that replaces `old`. Only its low `len` bytes count.
    pub(crate) fn apply(self, old: u64, len: usize) -> u64 {
        let signed = |value: u64| (value << (64 - 8 * len)) as i64;
        let chosen = |is_replaced| if is_replaced { self.operand } else { old };
        match self.change {
            Change::Swap => self.operand,
            Change::CompareSwap => chosen(signed(old) == signed(self.compare)),
            Change::Add => old.wrapping_add(self.operand),
            Change::And => old & self.operand,
            Change::Or => old | self.operand,
            Change::Xor => old ^ self.operand,
            Change::SignedMin => chosen(signed(self.operand) < signed(old)),
            Change::SignedMax => chosen(signed(self.operand) > signed(old)),
        }
    }
}

/// A put, a get or an atomic.
#[derive(Debug)]
pub struct Command {
    /// The port that posts it.
    pub port: u32,
    /// The port that it goes to.
    pub target: Address,
    /// Its route. Nothing is ordered between routes.
    pub path: u8,
    /// The origin's memory.
    pub local: Local,
    /// The target's memory.
    pub remote: Place,
    /// How many bytes.
    pub len: usize,
    /// What it does to the remote bytes, if it is an atomic.
    pub update: Option<Update>,
    /// Where in the remote region to write a word after the bytes, and the word.
    pub flag: Option<(u64, u64)>,
    /// It lands after the earlier commands of its ports and path, and its last line lands last.
    pub ordered: bool,
    /// What to hand to [`Port::notify`] at the target.
    pub notice: Option<u64>,
    /// The model's own.
    pub context: [u64; 3],
}

impl Command {
    /// Whether it brings bytes back, as a get or an atomic does.
    pub fn is_get(&self) -> bool {
        matches!(self.local, Local::Destination(_) | Local::Fetched(_))
    }
}

/// Why a command failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The target port does not exist, or no longer does.
    Peer = 1,
    /// No region has that key.
    Unregistered,
    /// The range leaves its region.
    Range,
    /// The region may not be written.
    ReadOnly,
    /// The settings asked for it, or the target had no room for its notice.
    Broken,
    /// The settings asked for it, and the same command may succeed if it is sent again.
    Transient,
}

impl Fault {
    pub(crate) fn from_code(code: u8) -> Result<(), Self> {
        match code {
            0 => Ok(()),
            1 => Err(Self::Peer),
            2 => Err(Self::Unregistered),
            3 => Err(Self::Range),
            4 => Err(Self::ReadOnly),
            6 => Err(Self::Transient),
            _ => Err(Self::Broken),
        }
    }
}

/// A model's state for one port. Its methods run under the fabric's lock, on any thread.
pub trait Port: Send + 'static {
    /// Whether a notice may show before the bytes that it announces.
    const EARLY_NOTICES: bool;
    /// Whether the limit on registrations is for all ports of the node together.
    const POOLS_REGISTRATIONS: bool;

    /// The unit in which the device writes memory.
    fn line(&self) -> usize;

    /// A command has left, or has failed for good on this side.
    fn sent(&mut self, command: &Command, result: Result<(), Fault>);

    /// A command that left has taken effect, or has failed.
    fn finished(&mut self, command: &Command, result: Result<(), Fault>);

    /// Another port's command has used this port's memory, up to `end`. Returning false fails it.
    fn notify(&mut self, from: Address, get: bool, end: Place, notice: u64) -> bool;
}
