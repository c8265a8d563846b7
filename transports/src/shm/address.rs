//! A rank's address, and the rule that says whether and how two ranks can share memory.

use std::fs;
use std::os::unix::fs::MetadataExt;

use taglane_sys::process;

use super::os;
use super::process::{Handle, Process};
use crate::common::wire::{digest, words};
use crate::{Config, Error, Peer, Result};

/// Opens every address and header. The last byte is the version of both, and of keys.
pub const MAGIC: u64 = u64::from_le_bytes(*b"tl-shm\0\x05");

/// What two ranks must have in common, in the order of [`Address::setting`]. The kernel demands
/// some. The rest keep apart containers that their owner meant to be separate hosts.
const SETTING: [&str; 9] = [
    "boot id",
    "hostname",
    "pid namespace",
    "ipc namespace",
    "time namespace",
    "/dev/shm device",
    "cache line size",
    "job size",
    "inbox size",
];
const JOB_SIZE: usize = 7;
const WORDS: usize = 15 + SETTING.len();
pub const ADDRESS_BYTES: usize = 8 * WORDS;

/// How two ranks come by each other's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Each opens the other's through `/proc`, and writes to a ring in it.
    Proc,
    /// Each [hands over](super::handover) its own, and writes to a ring in that.
    Socket,
}

/// Where a rank's segment is, and how to know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Locator {
    pub process: Process,
    pub file: Handle,
    pub token: u64,
    /// The name of its listener, or zero if it has none.
    pub socket: u64,
}

#[derive(Clone, Debug)]
pub struct Address {
    pub rank: Peer,
    pub locator: Locator,
    /// Whether other processes of the user may open its descriptors, if they are as capable.
    dumpable: bool,
    /// The masks of its effective and permitted capabilities.
    capabilities: [u64; 2],
    /// Its user and group, as numbered in its user namespace.
    ids: [u64; 2],
    user_namespace: u64,
    /// Sockets are found only within this.
    net_namespace: u64,
    setting: [u64; SETTING.len()],
}

impl Address {
    /// The address of a rank in this process.
    pub fn new(config: &Config, locator: Locator, line_size: usize) -> Result<Self> {
        let read = |path: &str| {
            fs::read(path).map_err(|e| os::failure(&format!("read {path}"), &e, Error::Unavailable))
        };
        // A kernel without some kind of namespace has every process in the same one.
        let namespace =
            |kind| fs::metadata(format!("/proc/thread-self/ns/{kind}")).map_or(0, |m| m.ino());
        let (user, group) = process::credentials();
        let status = read("/proc/thread-self/status")?;
        let status = String::from_utf8_lossy(&status);
        Ok(Self {
            rank: config.rank,
            locator,
            dumpable: process::is_dumpable(),
            capabilities: ["CapEff:", "CapPrm:"].map(|name| mask(&status, name)),
            ids: [user.into(), group.into()],
            user_namespace: namespace("user"),
            net_namespace: namespace("net"),
            setting: [
                digest(&read("/proc/sys/kernel/random/boot_id")?),
                digest(&read("/proc/sys/kernel/hostname")?),
                namespace("pid"),
                namespace("ipc"),
                namespace("time"),
                fs::metadata("/dev/shm").map_or(0, |m| m.dev()),
                line_size as u64,
                config.size.into(),
                config.inbox_bytes as u64,
            ],
        })
    }

    /// A digest of what two processes must have in common, whichever jobs they are in.
    pub fn host(&self) -> u64 {
        let setting = self.in_job_of(0).setting;
        digest(setting.map(u64::to_le_bytes).as_flattened())
    }

    pub fn job_size(&self) -> u32 {
        self.setting[JOB_SIZE] as u32
    }

    fn in_job_of(&self, size: u32) -> Self {
        let mut address = self.clone();
        address.setting[JOB_SIZE] = size.into();
        address
    }

    /// Checks that this rank and a guest can share memory. The guest comes to the same answer.
    pub fn check_guest(&self, guest: &Self) -> Result<()> {
        match self.route_to(&guest.in_job_of(self.job_size()))? {
            Route::Proc => Ok(()),
            Route::Socket => Err(Error::Unreachable(
                "it is of another job, and the two cannot open each other's files in /proc".into(),
            )),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let Locator {
            process,
            file,
            token,
            socket,
        } = self.locator;
        let head = [
            MAGIC,
            token,
            self.rank.into(),
            process.pid.into(),
            process.started,
            file.fd.into(),
            file.inode,
            socket,
            self.dumpable.into(),
            self.user_namespace,
            self.net_namespace,
        ];
        head.into_iter()
            .chain(self.capabilities)
            .chain(self.ids)
            .chain(self.setting)
            .flat_map(u64::to_le_bytes)
            .collect()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Self::parse(bytes).ok_or_else(|| {
            Error::Invalid("the address is not a shared-memory address of this version".into())
        })
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let words: [u64; WORDS] = words(bytes)?;
        let [
            MAGIC,
            token,
            rank,
            pid,
            started,
            fd,
            inode,
            socket,
            dumpable,
            user_namespace,
            net_namespace,
            effective,
            permitted,
            user,
            group,
            setting @ ..,
        ] = words
        else {
            return None;
        };
        // To the kernel, zero and negative ids mean groups of processes.
        let pid = i32::try_from(pid).ok().filter(|&pid| pid > 0)? as u32;
        Some(Self {
            rank: rank.try_into().ok()?,
            locator: Locator {
                process: Process { pid, started },
                file: Handle {
                    fd: fd.try_into().ok()?,
                    inode,
                },
                token,
                socket,
            },
            dumpable: dumpable != 0,
            capabilities: [effective, permitted],
            ids: [user, group],
            user_namespace,
            net_namespace,
            setting,
        })
    }

    /// Says how this rank and another share memory. The other comes to the same answer.
    pub fn route_to(&self, other: &Self) -> Result<Route> {
        let differs = |what| Err(Error::Unreachable(format!("its {what} differs")));
        if let Some(at) = (0..SETTING.len()).find(|&at| self.setting[at] != other.setting[at]) {
            return differs(SETTING[at]);
        }
        // Numbers from another user namespace mean nothing here, but `/proc` translates them.
        let apart = self.user_namespace != other.user_namespace;
        match apart {
            true if !other.locator.process.may_be_ours() => return differs("user or group"),
            false if self.ids != other.ids => return differs("user or group"),
            _ => {}
        }
        let obstacle = if self.locator.process == other.locator.process {
            return Ok(Route::Proc);
        } else if apart {
            "the two are in different user namespaces"
        } else if !(self.dumpable && other.dumpable) {
            "one of the two processes is not dumpable"
        } else if !(self.is_as_capable_as(other) && other.is_as_capable_as(self)) {
            "the two processes have different capabilities"
        } else {
            return Ok(Route::Proc);
        };
        let no_socket = if self.net_namespace != other.net_namespace {
            "they are in different network namespaces"
        } else if self.locator.socket == 0 || other.locator.socket == 0 {
            "one of them could not open one"
        } else {
            return Ok(Route::Socket);
        };
        Err(Error::Unreachable(format!(
            "{obstacle}, so memory must be passed over a Unix socket, but {no_socket}"
        )))
    }

    /// The kernel's condition for one process to look into another.
    fn is_as_capable_as(&self, other: &Self) -> bool {
        let ([effective, _], [_, permitted]) = (self.capabilities, other.capabilities);
        permitted & !effective == 0
    }
}

/// A hexadecimal field of a `status` file.
fn mask(status: &str, name: &str) -> u64 {
    let field = status.lines().find_map(|line| line.strip_prefix(name));
    field.map_or(0, |field| {
        u64::from_str_radix(field.trim(), 16).unwrap_or(0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(pid: u32) -> Address {
        let process = Process { pid, started: 1 };
        let locator = Locator {
            process,
            file: Handle { fd: 3, inode: 4 },
            token: 5,
            socket: 6,
        };
        Address::new(&Config::new(pid, 4), locator, 64).unwrap()
    }

    #[test]
    fn both_ends_name_what_differs() {
        for (at, name) in SETTING.iter().enumerate() {
            let (a, mut b) = (address(1), address(2));
            b.setting[at] ^= 1;
            let b = Address::decode(&b.encode()).unwrap();
            let expected = Err(Error::Unreachable(format!("its {name} differs")));
            assert_eq!(a.route_to(&b), expected);
            assert_eq!(b.route_to(&a), expected);
        }
    }

    #[test]
    fn both_ends_take_the_socket_where_proc_is_closed_to_either() {
        let open = Address {
            dumpable: true,
            capabilities: [0; 2],
            ..address(1)
        };
        let mut other = open.clone();
        other.locator.process.pid = 2;
        let route = |other: &Address| {
            let other = Address::decode(&other.encode()).unwrap();
            assert_eq!(open.route_to(&other), other.route_to(&open));
            open.route_to(&other).map_err(|error| error.to_string())
        };
        assert_eq!(route(&other), Ok(Route::Proc));
        other.capabilities = [1; 2];
        assert_eq!(route(&other), Ok(Route::Socket));
        (other.capabilities, other.dumpable) = ([0; 2], false);
        assert_eq!(route(&other), Ok(Route::Socket));
        other.net_namespace ^= 1;
        let why = route(&other).unwrap_err();
        assert!(why.contains("not dumpable") && why.contains("network namespaces"));
        other.ids[0] ^= 1;
        assert_eq!(route(&other), Err("its user or group differs".into()));
    }
}
