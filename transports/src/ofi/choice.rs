//! Chooses a provider and a device, by the settings or else by what is best.

use ofi_sys::{self as sys, Library};

use super::info::{Entry, Info, hints};
use super::nearest;
use super::profile::{Loaded, Profile, core, is_tcp, profile};
use crate::common::messaging::Order;
use crate::{Config, DriverOption, Error, Result};

pub(super) const PROVIDER: DriverOption = DriverOption {
    name: "TAGLANE_OFI_PROVIDER",
    choices: &[],
    help: "The libfabric provider, such as tcp or verbs. Unset: FI_PROVIDER or the first that fits",
};

pub(super) const DOMAIN: DriverOption = DriverOption {
    name: "TAGLANE_OFI_DOMAIN",
    choices: &[],
    help: "The provider's device or interface, such as mlx5_0 or eth0. Unset: the nearest",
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

/// Providers that are used only when asked for: they stay on the host, or exist for debugging.
const LAST_RESORTS: &[&str] = &["shm", "sm2", "sockets", "udp"];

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
