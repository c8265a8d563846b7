//! What the chosen provider needs and allows, worked out once.

use ofi_sys::{self as sys, Library};

use super::info::{Attributes, Entry};
use crate::common::messaging::{HEADER, Order, Plan};
use crate::{Error, Result};

/// How many operations one peer may have in the provider. More would keep a long pipe fuller, and
/// a stalled peer would hold more than the 1 to 4 MiB of frames that it does.
pub(super) const WINDOW: usize = 64;

/// The longest message: what rxm sends as one packet by default.
const FRAME: usize = 16 << 10;

/// The longest message on TCP without rxm. Two copies of 64 KiB cost less than a second send.
const TCP_FRAME: usize = HEADER + (64 << 10);

/// The longest message on the shm provider, which needs the target's help for anything longer.
const SHM_FRAME: usize = 4 << 10;

/// The longest message where messages carry every write up to the copy limit. It fits one packet
/// of EFA, which may take nothing longer, and is below the length at which cxi and PSM wait for
/// their sender.
const UNORDERED_FRAME: usize = HEADER + (8 << 10);

/// The shortest limit on a message that leaves room for any address, key or greeting.
const SHORTEST_FRAME: usize = 2 << 10;

/// The least [`max_transfer`](crate::Capabilities::max_transfer) that the contract allows.
const SHORTEST_TRANSFER: usize = 4 << 10;

/// A libfabric in this process.
#[derive(Clone, Copy, Debug)]
pub(super) struct Loaded {
    pub api: Library,
    /// It started under our settings, so a TCP send completes only once the kernel has it.
    pub unstaged: bool,
    /// It did not, so on the shm provider a peer may write straight into our buffers.
    pub cross_memory: bool,
}

/// What the chosen provider needs and allows.
#[derive(Clone, Debug)]
pub(super) struct Profile {
    /// The provider's whole name, such as `tcp;ofi_rxm`.
    pub name: String,
    /// The name with the wire protocol and its version, which both ends must share.
    pub protocol: String,
    pub domain: String,
    pub address_format: u32,
    pub order: Order,
    /// The longest message, header included.
    pub frame: usize,
    /// Whether short puts travel inside their signals' messages.
    packs: bool,
    /// It neither orders writes nor confirms their delivery.
    avoids_puts: bool,
    /// A peer's own process carries out our reads, even after we have closed.
    pub cross_memory: bool,
    /// A read is served by the target's NIC, and so needs no call there.
    pub nic_reads: bool,
    /// The endpoint is opened with atomics.
    pub has_atomics: bool,
    pub inject_size: usize,
    pub max_transfer: usize,
    /// The completion level after which an operation lands with no more calls of ours.
    pub completion: u64,
    pub mr_mode: u32,
    /// The keys that we may choose from, where the provider does not.
    pub key_mask: u64,
    /// How many receives to keep posted.
    pub receives: usize,
    /// How many completions can be outstanding.
    pub completions: usize,
}

impl Profile {
    /// How to use the connection to a peer whose longest message is `frame`.
    pub fn plan(&self, frame: usize) -> Plan {
        let piece = self.frame.min(frame).max(SHORTEST_FRAME) - HEADER;
        Plan {
            piece,
            copy_limit: match self.order {
                Order::Pull => Plan::COPY_LIMIT,
                _ if self.packs => piece,
                _ => 0,
            },
            order: self.order,
            avoids_puts: self.avoids_puts,
        }
    }

    /// See [`Capabilities::unattended_limit`](crate::Capabilities::unattended_limit).
    pub fn unattended_limit(&self) -> usize {
        match self.order {
            Order::Delivery => 0,
            // Its writes are copied in turns by the two ends.
            _ if self.is_shm() => self.plan(self.frame).copy_limit,
            _ => Plan::COPY_LIMIT,
        }
    }

    /// Takes in the limits that an open endpoint states, which may be below its provider's.
    pub fn obey(&mut self, limit: impl Fn(std::ffi::c_int) -> usize) -> Result<()> {
        self.frame = self.frame.min(limit(sys::FI_OPT_MAX_MSG_SIZE));
        self.max_transfer = self.max_transfer.min(limit(sys::FI_OPT_MAX_RMA_SIZE));
        self.inject_size = self.inject_size.min(limit(sys::FI_OPT_INJECT_MSG_SIZE));
        if self.order == Order::SendAfterWrite {
            self.inject_size = self.inject_size.min(limit(sys::FI_OPT_INJECT_RMA_SIZE));
        }
        let limits = [
            (self.max_transfer, SHORTEST_TRANSFER),
            (self.frame, SHORTEST_FRAME),
        ];
        match limits.into_iter().find(|(has, needs)| has < needs) {
            Some((has, needs)) => Err(Error::Unavailable(format!(
                "the {} provider moves at most {has} bytes at a time, and {needs} are needed",
                self.name
            ))),
            None => Ok(()),
        }
    }

    /// Whether the provider has to pin the memory of each operation that comes with no descriptor.
    pub fn pins(&self) -> bool {
        self.mr_mode & sys::FI_MR_LOCAL != 0 || !(self.is_tcp() || self.is_shm())
    }

    /// Whether an arrival makes its queue's descriptor readable. A peer's store to shared memory
    /// does not, and PSM finds an arrival only when it is polled.
    pub fn wakes(&self) -> bool {
        !matches!(core(&self.name), "shm" | "psm" | "psm2" | "psm3")
    }

    /// Whether it goes through the kernel's sockets.
    pub fn uses_sockets(&self) -> bool {
        matches!(core(&self.name), "tcp" | "net" | "sockets" | "udp")
    }

    pub fn is_efa(&self) -> bool {
        core(&self.name) == "efa"
    }

    pub fn is_shm(&self) -> bool {
        core(&self.name) == "shm"
    }

    pub fn is_tcp(&self) -> bool {
        is_tcp(&self.name)
    }
}

pub(super) fn core(name: &str) -> &str {
    name.split(';').next().unwrap_or(name)
}

pub(super) fn is_tcp(name: &str) -> bool {
    matches!(core(name), "tcp" | "net") && !name.contains("rxd")
}

pub(super) fn profile(entry: Entry, order: Order, library: Loaded, packs: bool) -> Profile {
    let Attributes {
        transmit,
        receive,
        endpoint,
        domain,
        address_format,
    } = entry.attributes();
    let (name, largest) = (entry.provider(), endpoint.max_msg_size);
    let shm = core(&name) == "shm";
    let frame = largest.min(match name.as_str() {
        "shm" => SHM_FRAME,
        _ if order == Order::Pull => UNORDERED_FRAME,
        "tcp" | "net" => TCP_FRAME,
        _ => FRAME,
    });
    // A kernel or a shared queue finishes the job alone, which saves an acknowledgement.
    let completion = match shm || (is_tcp(&name) && library.unstaged) {
        true => sys::FI_INJECT_COMPLETE,
        false => sys::FI_TRANSMIT_COMPLETE,
    };
    // Enough for one peer's full window; the provider holds what arrives beyond them.
    let receives = receive.size.clamp(1, WINDOW);
    Profile {
        protocol: format!("{name} {}.{}", endpoint.protocol, endpoint.protocol_version),
        domain: entry.domain(),
        address_format,
        order,
        frame,
        packs,
        avoids_puts: order == Order::Pull && !entry.confirms_delivery(),
        cross_memory: shm && library.cross_memory,
        // PSM, opx and rxd answer a read in software. `efa` may, and its open endpoint says so.
        nic_reads: matches!(core(&name), "verbs" | "cxi" | "gni") && !name.contains("rxd"),
        has_atomics: false,
        inject_size: transmit.inject_size,
        // Several providers claim no limit and count in 32 bits inside.
        max_transfer: largest.min(1 << 30),
        completion: completion.into(),
        mr_mode: domain.mr_mode as u32,
        key_mask: key_mask(domain.mr_key_size),
        receives,
        completions: transmit.size.min(1 << 14) + receives,
        name,
    }
}

fn key_mask(bytes: usize) -> u64 {
    match bytes {
        1..8 => (1 << (8 * bytes)) - 1,
        // All ones means "no key".
        _ => u64::MAX >> 1,
    }
}
