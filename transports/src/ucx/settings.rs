//! Which devices UCX has, and the UCX settings that we change for them.

use std::time::Duration;

use super::library::{Library, is_off};
use crate::{DriverOption, Medium};

pub(super) const WRITES: DriverOption = DriverOption {
    name: "TAGLANE_UCX_WRITES",
    choices: &["auto", "message", "put"],
    help: "Whether writes travel as active messages or as UCP puts; auto uses puts on RDMA devices",
};

/// The value of [`WRITES`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Writes {
    Auto,
    Message,
    Put,
}

/// The largest message that UCX's TCP sends in one piece. Its default, 8 KiB, costs a system
/// call at each end per 8 KiB. On loopback, 16 MiB took 17 ms in such pieces, and 4 ms in any
/// from 128 to 512 KiB.
const TCP_SEGMENT: usize = (256 << 10) + HEADROOM;

/// Room in a segment for the headers of UCX and ours.
pub(super) const HEADROOM: usize = 192;

/// A family of UCX transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Tcp,
    Shared,
    Rdma,
    /// An RDMA device's unreliable datagrams, which have no puts.
    Datagram,
}

impl Family {
    /// The family of a `transport/device` pair; none if it cannot carry messages between ranks.
    fn of(resource: &str) -> Option<Self> {
        let (transport, _) = resource.split_once('/')?;
        let local = ["self", "cma", "knem", "cuda", "gdr", "rocm", "ze_"];
        match transport {
            "tcp" => Some(Self::Tcp),
            "sysv" | "posix" | "xpmem" => Some(Self::Shared),
            "ud_verbs" | "ud_mlx5" => Some(Self::Datagram),
            _ if local.iter().any(|name| transport.starts_with(name)) => None,
            _ => Some(Self::Rdma),
        }
    }

    /// The family of an endpoint's messages, from `ucp_ep_print_info`. UCX 1.13 has no query.
    pub fn of_endpoint(info: &str) -> Option<Self> {
        let mut lanes = info.lines().filter_map(|line| line.split_once("lane["));
        let (_, lane) = lanes.find(|(_, lane)| lane.split(' ').any(|word| word == "am"))?;
        Self::of(lane.split(':').nth(2)?)
    }
}

/// Whether a NIC does a worker's atomics, from `ucp_worker_print_info`. Otherwise its CPU does, which
/// over a network takes a call by the target.
pub(super) fn has_nic_atomics(info: &str) -> bool {
    let lists = info
        .lines()
        .filter_map(|line| line.split_once(" atomics: "));
    let mut resources = lists.flat_map(|(_, list)| list.split(", "));
    resources.any(|entry| entry.split(':').nth(1).and_then(Family::of) == Some(Family::Rdma))
}

/// The `transport/device` pairs of a context.
#[derive(Debug)]
pub(super) struct Devices {
    names: Vec<String>,
    families: Vec<Family>,
}

impl Devices {
    /// Reads the output of `ucp_context_print_info`.
    pub fn parse(info: &str) -> Self {
        let resources = info.lines().filter(|line| line.contains(" resource "));
        let names = resources.filter_map(|line| line.split(' ').find(|word| word.contains('/')));
        let names: Vec<_> = names.map(str::to_owned).collect();
        let families = names.iter().filter_map(|name| Family::of(name)).collect();
        Self { names, families }
    }

    pub fn has(&self, family: Family) -> bool {
        self.families.contains(&family)
    }

    /// The best that any of its devices offers between hosts.
    pub fn medium(&self) -> Medium {
        match (self.has(Family::Rdma), self.has(Family::Datagram)) {
            (true, _) => Medium::Direct,
            (false, true) => Medium::Datagrams,
            (false, false) => Medium::Sockets,
        }
    }

    /// Whether TCP has an interface that leads out of this network namespace.
    pub fn has_external_tcp(&self) -> bool {
        let mut names = self.names.iter();
        names.any(|name| name.starts_with("tcp/") && name != "tcp/lo")
    }

    pub fn list(&self) -> String {
        self.names.join(" ")
    }
}

/// A UCX variable, `UCX_<prefix><name>`.
pub(super) struct Setting {
    prefix: &'static str,
    name: &'static str,
    pub value: String,
}

impl Setting {
    /// Its name for `ucp_config_modify`, which wants a device's prefix only from UCX 1.17 on.
    pub fn key(&self, version: [u32; 3]) -> String {
        let bare = version < [1, 17, 0] && self.prefix == "TCP_";
        format!("{}{}", if bare { "" } else { self.prefix }, self.name)
    }
}

/// The length of TCP's segments, if the user has a say in it.
fn chosen_tcp_segment() -> Option<usize> {
    const UCX_DEFAULT: usize = 8 << 10;
    let send =
        user_value("TCP_", "TX_SEG_SIZE").map(|text| parse_size(&text).unwrap_or(UCX_DEFAULT));
    send.or(set_by_user("TCP_", "RX_SEG_SIZE").then_some(UCX_DEFAULT))
}

pub(super) fn tcp_segment() -> usize {
    chosen_tcp_segment().unwrap_or(TCP_SEGMENT)
}

/// Reads UCX's sizes, such as `64k` or `1MB`.
fn parse_size(text: &str) -> Option<usize> {
    let text = text.to_ascii_lowercase();
    let number = text.trim_end_matches(['k', 'm', 'b']);
    let shift = match text[number.len()..].chars().next() {
        Some('k') => 10,
        Some('m') => 20,
        _ => 0,
    };
    number.parse::<usize>().ok()?.checked_mul(1 << shift)
}

fn user_value(prefix: &str, name: &str) -> Option<String> {
    let names = [format!("UCX_{prefix}{name}"), format!("UCX_{name}")];
    names.iter().find_map(|name| std::env::var(name).ok())
}

fn set_by_user(prefix: &str, name: &str) -> bool {
    user_value(prefix, name).is_some()
}

/// Whether UCX has atomics for an endpoint that reports failures. Its newer protocols, the default
/// from 1.16, have none, and break the connection at the first.
pub(super) fn has_old_protocols(library: &Library) -> bool {
    user_value("", "PROTO_ENABLE").map_or(library.version < [1, 16, 0], |value| is_off(&value))
}

/// What every context gets, so that even the one that only lists devices installs no hooks.
pub(super) fn basic(library: &Library) -> Vec<Setting> {
    let cached = library.has_hooks || set_by_user("", "RCACHE_ENABLE");
    let no_cache = Setting {
        prefix: "",
        name: "RCACHE_ENABLE",
        value: "n".into(),
    };
    Vec::from_iter((!cached).then_some(no_cache))
}

/// Our settings, less those that the user made. UCX warns of any that no device takes.
pub(super) fn tuned(library: &Library, devices: &Devices, peer_timeout: Duration) -> Vec<Setting> {
    let mut settings = basic(library);
    let mut set = |prefix, name, value: String| {
        if !set_by_user(prefix, name) {
            settings.push(Setting {
                prefix,
                name,
                value,
            });
        }
    };
    let interval = (peer_timeout / 4).as_millis().clamp(10, 2000);
    set("", "KEEPALIVE_INTERVAL", format!("{interval}ms"));
    if devices.has(Family::Rdma) && library.version >= [1, 14, 0] {
        // UCX's own rendezvous uses two devices, but its puts and gets only one. More than two
        // would help only the longest transfers, and register all memory with each.
        set("", "MAX_RMA_RAILS", "2".into());
    }
    if devices.has(Family::Shared) {
        // Otherwise an endpoint that reports failures may not use shared memory.
        set("MM_", "ERROR_HANDLING", "y".into());
    }
    if devices.has(Family::Tcp) {
        if chosen_tcp_segment().is_none() {
            set("TCP_", "TX_SEG_SIZE", TCP_SEGMENT.to_string());
            set("TCP_", "RX_SEG_SIZE", TCP_SEGMENT.to_string());
        }
        // The kernel answers these probes, so a rank that makes no calls does not look dead.
        // Linux takes whole seconds, up to 32,767.
        let quarter = (peer_timeout.as_secs() / 4).clamp(1, 32_767);
        set("TCP_", "KEEPIDLE", format!("{quarter}s"));
        set("TCP_", "KEEPINTVL", format!("{quarter}s"));
        set("TCP_", "KEEPCNT", "3".into());
        // `sockets` limits the time of each attempt. TCP_SYN_CNT would too, but breaks UCX 1.13.
        set("TCP_", "CONN_NB", "y".into());
        set("TCP_", "MAX_CONN_RETRIES", "2".into());
        if devices.medium() == Medium::Sockets {
            // A copied send completes while its tail may still wait in UCX for our next call. A
            // zero-copy one completes only when the kernel has all of it.
            set("", "ZCOPY_THRESH", "1".into());
        }
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_sorted_into_families() {
        let devices = Devices::parse(
            "#   md 0  :  component 1  tcp\n\
             #   resource 0  :  md 0  dev 0  flags -- tcp/lo\n\
             #   resource 1  :  md 1  dev 1  flags -- cuda_copy/cuda\n",
        );
        assert!(devices.has(Family::Tcp) && !devices.has_external_tcp());
        assert!(!devices.has(Family::Rdma) && !devices.has(Family::Shared));
    }

    #[test]
    fn datagrams_alone_rank_between_rdma_and_sockets() {
        let medium = |names: &[&str]| {
            let line = |name| format!("#   resource 0  :  md 0  dev 0  flags -- {name}\n");
            Devices::parse(&names.iter().map(line).collect::<String>()).medium()
        };
        let names = ["tcp/eth0", "ud_verbs/efa_0:1", "rc_mlx5/mlx5_0:1"];
        let media = [1, 2, 3].map(|count| medium(&names[..count]));
        assert_eq!(media, [Medium::Sockets, Medium::Datagrams, Medium::Direct]);
        assert!(media.is_sorted_by(|worse, better| worse > better));
    }

    #[test]
    fn only_a_nics_atomics_count() {
        let lists = [
            "2:rc_mlx5/mlx5_0:1, 3:dc_mlx5/mlx5_0:1",
            "0:self/memory, 1:sysv/memory",
            "",
        ];
        let found = lists.map(|list| has_nic_atomics(&format!("#\n#     atomics: {list}\n#\n")));
        assert_eq!(found, [true, false, false]);
    }

    #[test]
    fn sizes_are_read_as_ucx_writes_them() {
        let sizes = ["8192", "64k", "1MB", "auto"].map(parse_size);
        assert_eq!(sizes, [Some(8192), Some(64 << 10), Some(1 << 20), None]);
    }

    #[test]
    fn an_endpoint_has_the_family_of_its_message_lane() {
        let info = "#  lane[0]:  1:tcp/eth0.0 md[1]  -> md[1]/tcp/sysdev[255] am_bw#0 wireup\n\
                    #  lane[1]:  4:rc_mlx5/mlx5_0:1.0 md[4] -> md[4]/ib/sysdev[2] rma_bw#0 am\n";
        assert_eq!(Family::of_endpoint(info), Some(Family::Rdma));
        let datagrams = info.replace("rc_mlx5", "ud_verbs");
        assert_eq!(Family::of_endpoint(&datagrams), Some(Family::Datagram));
        assert_eq!(Family::of_endpoint("# UCP endpoint\n"), None);
    }
}
