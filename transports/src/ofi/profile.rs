//! Chooses a provider, and works out once how to use it.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::ptr::{self, NonNull};

use ofi_sys::{self as sys, Library, fi_info};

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
    help: "The provider's device or interface, such as mlx5_0 or eth0; unset, its first",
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

/// How many operations one peer may have in the provider. More would keep a long pipe fuller, and
/// a stalled peer would hold more than the 1 to 4 MiB of frames that it does.
pub(super) const WINDOW: usize = 64;

/// The longest message: what rxm sends as one packet by default.
const FRAME: usize = 16 << 10;

/// The longest message on TCP without rxm. Two copies of 64 KiB cost less than a second send.
const TCP_FRAME: usize = HEADER + (64 << 10);

/// The longest message on the shm provider, which needs the target's help for anything longer.
const SHM_FRAME: usize = 4 << 10;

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
    /// A peer's own process carries out our reads, even after we have closed.
    pub cross_memory: bool,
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
    pub fn plan(&self) -> Plan {
        let piece = self.frame - HEADER;
        Plan {
            piece,
            copy_limit: if self.packs { piece } else { 0 },
            order: self.order,
        }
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

/// An owned `fi_info`, with those linked behind it.
pub(super) struct Info {
    api: Library,
    first: NonNull<fi_info>,
}

impl Info {
    /// # Safety
    /// `entry` must be null, for an empty one, or a live entry of this library.
    unsafe fn duplicate(api: &Library, entry: *const fi_info) -> Result<Self> {
        // SAFETY: the caller's promise.
        let first = NonNull::new(unsafe { (api.fi_dupinfo)(entry) });
        let first = first.ok_or_else(|| Error::Exhausted("libfabric is out of memory".into()))?;
        Ok(Self { api: *api, first })
    }

    pub fn as_ptr(&self) -> *mut fi_info {
        self.first.as_ptr()
    }

    /// The entries that fit these hints, if any do.
    fn query(&self) -> Option<Self> {
        let (api, none, mut list) = (self.api, ptr::null(), ptr::null_mut());
        let version = api.version.min(sys::HEADER_VERSION);
        // SAFETY: the hints are live, and node and service may be null.
        let code = unsafe { (api.fi_getinfo)(version, none, none, 0, self.as_ptr(), &mut list) };
        let first = NonNull::new(list).filter(|_| code == 0)?;
        Some(Self { api, first })
    }

    fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        // SAFETY: each link is null or an entry that lives as long as the list.
        let follow = |entry: *mut fi_info| unsafe { entry.as_ref() }.map(Entry);
        std::iter::successors(follow(self.as_ptr()), move |entry| follow(entry.0.next))
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: this library made the list, and we own it.
        unsafe { (self.api.fi_freeinfo)(self.as_ptr()) };
    }
}

/// One entry of an [`Info`]. libfabric gives each all of its attribute structures.
#[derive(Clone, Copy)]
struct Entry<'a>(&'a fi_info);

impl Entry<'_> {
    fn provider(self) -> String {
        // SAFETY: the attributes live with the entry, and their names are null or terminated.
        unsafe { text((*self.0.fabric_attr).prov_name) }
    }

    fn domain(self) -> String {
        // SAFETY: as in `provider`.
        unsafe { text((*self.0.domain_attr).name) }
    }
}

/// # Safety
/// `name` must be null or terminated.
unsafe fn text(name: *const c_char) -> String {
    if name.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into()
}

/// Makes libfabric start its providers, by a query that none of them answers.
pub(super) fn start(api: &Library) {
    if let Ok(hints) = hints(api, Some("none"), Order::Delivery) {
        hints.query();
    }
}

fn hints(api: &Library, provider: Option<&str>, order: Order) -> Result<Info> {
    let provider = provider.map(CString::new).transpose();
    let provider =
        provider.map_err(|_| Error::Unavailable("the provider's name holds a NUL".into()))?;
    // SAFETY: null asks for an empty entry.
    let info = unsafe { Info::duplicate(api, ptr::null()) }?;
    // SAFETY: the entry and its attributes are ours alone. `fi_freeinfo` frees the name with
    // `free`, so it comes from `strdup`.
    unsafe {
        let hints = &mut *info.as_ptr();
        let (transmit, domain) = (&mut *hints.tx_attr, &mut *hints.domain_attr);
        hints.caps = u64::from(sys::FI_MSG | sys::FI_RMA);
        // Every operation has a context. None carries completion data, so none uses up a receive.
        hints.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2 | sys::FI_RX_CQ_DATA;
        (*hints.ep_attr).type_ = sys::FI_EP_RDM;
        domain.threading = sys::FI_THREAD_DOMAIN;
        domain.resource_mgmt = sys::FI_RM_ENABLED;
        domain.mr_mode = (sys::FI_MR_LOCAL
            | sys::FI_MR_VIRT_ADDR
            | sys::FI_MR_ALLOCATED
            | sys::FI_MR_PROV_KEY
            | sys::FI_MR_ENDPOINT) as _;
        match order {
            Order::SendAfterWrite => {
                transmit.msg_order = sys::FI_ORDER_SAW.into();
                (*hints.rx_attr).msg_order = sys::FI_ORDER_SAW.into();
            }
            _ => transmit.op_flags = sys::FI_DELIVERY_COMPLETE.into(),
        }
        if let Some(name) = provider {
            (*hints.fabric_attr).prov_name = libc::strdup(name.as_ptr());
        }
    }
    Ok(info)
}

/// Finds the provider that the settings ask for, or else the best.
pub(super) fn choose(library: Loaded, config: &Config) -> Result<(Info, Profile)> {
    let api = &library.api;
    let setting = |option| config.option(option).filter(|value| !value.is_empty());
    let (provider, domain) = (setting(&PROVIDER), setting(&DOMAIN));
    let signal = setting(&SIGNAL).unwrap_or("auto");
    let filter = std::env::var("FI_PROVIDER").ok();
    let named = provider.is_some() || filter.as_ref().is_some_and(|list| !list.starts_with('^'));
    let fits = |entry: &Entry| {
        (named || !LAST_RESORTS.contains(&core(&entry.provider())))
            && domain.is_none_or(|domain| domain == entry.domain())
    };

    let query = |order, wanted: bool| match wanted {
        true => Ok(hints(api, provider, order)?.query()),
        false => Ok(None),
    };
    let ordered = query(Order::SendAfterWrite, signal != "delivered")?;
    let delivered = query(Order::Delivery, signal != "ordered")?;
    let [first_ordered, first_delivered] =
        [&ordered, &delivered].map(|list| list.iter().flat_map(Info::entries).find(fits));

    // libfabric lists the best device first. One that lacks the order, as EFA does, must not lose
    // to TCP for that.
    let (entry, order) = match (first_ordered, first_delivered) {
        (Some(fast), Some(best))
            if core(&fast.provider()) != core(&best.provider()) && !is_tcp(&best.provider()) =>
        {
            (best, Order::Delivery)
        }
        (Some(entry), _) => (entry, Order::SendAfterWrite),
        (None, Some(entry)) => (entry, Order::Delivery),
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

    let profile = profile(entry, order, library, signal == "auto")?;
    // SAFETY: the entry is live, and the copy and its attributes are ours alone.
    unsafe {
        let info = Info::duplicate(api, entry.0)?;
        // rxm sends messages at the endpoint's level, whatever each call asks for.
        (*(*info.as_ptr()).tx_attr).op_flags = profile.completion;
        Ok((info, profile))
    }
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

fn profile(entry: Entry, order: Order, library: Loaded, packs: bool) -> Result<Profile> {
    let (info, name) = (entry.0, entry.provider());
    // SAFETY: the attributes live with the entry.
    let (transmit, receive, endpoint, domain) = unsafe {
        let (transmit, receive) = (&*info.tx_attr, &*info.rx_attr);
        (transmit, receive, &*info.ep_attr, &*info.domain_attr)
    };
    let largest = endpoint.max_msg_size;
    if largest < SHM_FRAME {
        return Err(Error::Unavailable(format!(
            "the {name} provider moves at most {largest} bytes at a time, and {SHM_FRAME} are needed"
        )));
    }
    let shm = core(&name) == "shm";
    let frame = largest.min(match name.as_str() {
        "shm" => SHM_FRAME,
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
    Ok(Profile {
        protocol: format!("{name} {}.{}", endpoint.protocol, endpoint.protocol_version),
        domain: entry.domain(),
        address_format: info.addr_format,
        order,
        frame,
        packs,
        cross_memory: shm && library.cross_memory,
        inject_size: transmit.inject_size,
        // Several providers claim no limit and count in 32 bits inside.
        max_transfer: largest.min(1 << 30),
        completion: completion.into(),
        mr_mode: domain.mr_mode as u32,
        key_mask: key_mask(domain.mr_key_size),
        receives,
        completions: transmit.size.min(1 << 14) + receives,
        name,
    })
}

fn key_mask(bytes: usize) -> u64 {
    match bytes {
        1..8 => (1 << (8 * bytes)) - 1,
        // All ones means "no key".
        _ => u64::MAX >> 1,
    }
}
