//! Chooses a provider, and works out once how to use it.

use ofi_sys::{self as sys, Library};

use super::info::{Attributes, Entry, Info, hints};
use super::nearest;
use crate::common::messaging::{HEADER, Order, Plan};
use crate::{Config, DriverOption, Error, Result};

pub(super) const PROVIDER: DriverOption = DriverOption {
    name: "TAGLANE_OFI_PROVIDER",
    choices: &[],
    help: "The libfabric provider, such as tcp or verbs; unset, FI_PROVIDER or the first that fits",
};

pub(super) const DOMAIN: DriverOption = DriverOption {
    name: "TAGLANE_OFI_DOMAIN",
    choices: &[],
    help: "The provider's device or interface, such as mlx5_0 or eth0; unset, the nearest",
};

pub(super) const SIGNAL: DriverOption = DriverOption {
    name: "TAGLANE_OFI_SIGNAL",
    choices: &["auto", "ordered", "delivered"],
    help: "How a signal follows its bytes: the fastest way, by send-after-write order, or after \
           the write's delivery",
};

pub(super) const WATCH: DriverOption = DriverOption {
    name: "TAGLANE_OFI_WATCH",
    choices: &["auto", "probe"],
    help: "How dead peers are found: through their kernels where possible, or only by probes",
};

pub(super) const ATOMICS: DriverOption = DriverOption {
    name: "TAGLANE_OFI_ATOMICS",
    choices: &["auto", "provider"],
    help: "Which atomics are offered to windows: only a NIC's, or also those that a provider emulates",
};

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

/// Providers that are used only when asked for: they stay on the host, or exist for debugging.
const LAST_RESORTS: &[&str] = &["shm", "sm2", "sockets", "udp"];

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

fn core(name: &str) -> &str {
    name.split(';').next().unwrap_or(name)
}

fn is_tcp(name: &str) -> bool {
    matches!(core(name), "tcp" | "net") && !name.contains("rxd")
}

/// Finds the provider that the settings ask for, or else the best.
pub(super) fn choose(library: Loaded, config: &Config) -> Result<(Info, Profile)> {
    // Asking for atomics changes what libfabric lists, and costs rxm its order. So the provider is
    // chosen without them, and is then asked again if it has a NIC that does them.
    let (info, plain) = search(library, config, false)?;
    let is_forced = config.choose(&ATOMICS, &[false, true])? && !plain.is_shm();
    let is_wanted = is_forced || matches!(core(&plain.name), "cxi" | "gni");
    let is_same = |(_, other): &(_, Profile)| {
        (core(&other.name), &other.domain) == (core(&plain.name), &plain.domain)
    };
    let again = is_wanted.then(|| search(library, config, true).ok());
    Ok(again.flatten().filter(is_same).unwrap_or((info, plain)))
}

fn search(library: Loaded, config: &Config, atomics: bool) -> Result<(Info, Profile)> {
    let api = &library.api;
    let setting = |option| config.option(option).filter(|value| !value.is_empty());
    let (provider, domain) = (setting(&PROVIDER), setting(&DOMAIN));
    let signal = setting(&SIGNAL).unwrap_or("auto");
    let filter = std::env::var("FI_PROVIDER").ok();
    let named = provider.is_some() || filter.as_ref().is_some_and(|list| !list.starts_with('^'));
    let fits = |entry: &Entry| {
        (named || !LAST_RESORTS.contains(&core(&entry.provider())))
            && domain.is_none_or(|domain| domain == entry.domain())
            && entry.is_usable()
            && (entry.has_atomics() || !atomics)
    };

    let query = |ordered, wanted: bool| match wanted {
        true => Ok(hints(api, provider, ordered, atomics)?.query()),
        false => Ok(None),
    };
    let lists = [
        query(true, signal != "delivered")?,
        query(false, signal != "ordered")?,
    ];
    let [ordered, unordered] = lists
        .each_ref()
        .map(|list| list.iter().flat_map(Info::entries).filter(fits));
    let ordered: Vec<_> = ordered.filter(|entry| entry.is_ordered()).collect();
    let unordered: Vec<_> = unordered
        .filter(|entry| signal == "auto" || entry.confirms_delivery())
        .collect();
    let otherwise = if signal == "auto" {
        Order::Pull
    } else {
        Order::Delivery
    };

    // libfabric lists the best device first. One that lacks the order, as EFA does, must not lose
    // to TCP for that.
    let (entries, order) = match (ordered.first(), unordered.first()) {
        (Some(fast), Some(best))
            if core(&fast.provider()) != core(&best.provider()) && !is_tcp(&best.provider()) =>
        {
            (unordered, otherwise)
        }
        (Some(_), _) => (ordered, Order::SendAfterWrite),
        (None, Some(_)) => (unordered, otherwise),
        (None, None) => {
            let settings = [
                (PROVIDER.name, provider),
                ("FI_PROVIDER", filter.as_deref()),
                (DOMAIN.name, domain),
                (SIGNAL.name, Some(signal).filter(|&s| s != "auto")),
            ];
            return Err(no_provider(api, &settings));
        }
    };

    let entry = choose_device(&entries, config.rank);
    let mut profile = profile(entry, order, library, signal == "auto");
    profile.has_atomics = atomics;
    let mut info = Info::duplicate(api, Some(entry))?;
    // rxm sends messages at the endpoint's level, whatever each call asks for.
    info.set_completion(profile.completion);
    Ok((info, profile))
}

/// The nearest of the NICs that lead to the same network as the first entry.
fn choose_device<'a>(entries: &[Entry<'a>], rank: crate::Peer) -> Entry<'a> {
    let (first, mut devices) = (entries[0], Vec::<(String, Entry)>::new());
    // Each interface of a socket provider may be a network of its own.
    let is_alike = |entry: &&Entry| {
        (entry.provider(), entry.fabric()) == (first.provider(), first.fabric())
            && !is_tcp(&first.provider())
    };
    for &entry in entries.iter().filter(is_alike) {
        // A device is listed once for each address and mode, best first.
        let new = entry
            .device()
            .filter(|new| devices.iter().all(|(known, _)| known != new));
        devices.extend(new.map(|device| (device, entry)));
    }
    let names: Vec<_> = devices.iter().map(|(name, _)| name.as_str()).collect();
    nearest::choose(&names, rank).map_or(first, |index| devices[index].1)
}

fn no_provider(api: &Library, settings: &[(&str, Option<&str>)]) -> Error {
    let version = sys::version_text(api.version);
    let mut text = format!("libfabric {version} has no provider of reliable datagrams with RMA");
    let set = settings.iter().filter_map(|&(name, v)| Some((name, v?)));
    for (index, (name, value)) in set.enumerate() {
        text += &format!(" {} {name}={value}", ["for", "and"][index.min(1)]);
    }
    Error::Unavailable(text)
}

fn profile(entry: Entry, order: Order, library: Loaded, packs: bool) -> Profile {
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
