//! A rank's address, and the rule that says whether two ranks can share memory.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::os;
use super::process::{Handle, Process};
use crate::{Config, Error, Peer, Result};

/// Opens every address and header. The last byte is the version of both, and of keys.
pub const MAGIC: u64 = u64::from_le_bytes(*b"tl-shm\0\x01");

/// What two ranks must have in common, in the order of [`Address::setting`]. The kernel demands
/// some. The rest keep apart containers that their owner meant to be separate hosts.
const SETTING: [&str; 12] = [
    "boot id",
    "hostname",
    "pid namespace",
    "ipc namespace",
    "user namespace",
    "time namespace",
    "/dev/shm device",
    "user id",
    "group id",
    "cache line size",
    "job size",
    "inbox size",
];
const WORDS: usize = 9 + SETTING.len();

/// Where a rank's segment is, and how to know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Locator {
    pub process: Process,
    pub file: Handle,
    pub token: u64,
}

#[derive(Clone, Debug)]
pub struct Address {
    pub rank: Peer,
    pub locator: Locator,
    /// Whether other processes of the user may open its descriptors.
    dumpable: bool,
    /// Whether it may open theirs regardless.
    privileged: bool,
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
        let (user, group) = os::credentials();
        Ok(Self {
            rank: config.rank,
            locator,
            dumpable: os::is_dumpable(),
            privileged: is_privileged(&String::from_utf8_lossy(&read("/proc/thread-self/status")?)),
            setting: [
                digest(&read("/proc/sys/kernel/random/boot_id")?),
                digest(&read("/proc/sys/kernel/hostname")?),
                namespace("pid"),
                namespace("ipc"),
                namespace("user"),
                namespace("time"),
                fs::metadata("/dev/shm").map_or(0, |m| m.dev()),
                user.into(),
                group.into(),
                line_size as u64,
                config.size.into(),
                config.inbox_bytes as u64,
            ],
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        let Locator {
            process,
            file,
            token,
        } = self.locator;
        let head = [
            MAGIC,
            token,
            self.rank.into(),
            process.pid.into(),
            process.started,
            file.fd.into(),
            file.inode,
            self.dumpable.into(),
            self.privileged.into(),
        ];
        head.into_iter()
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
            dumpable,
            privileged,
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
            },
            dumpable: dumpable != 0,
            privileged: privileged != 0,
            setting,
        })
    }

    /// Says whether each of two ranks can attach to the other. The order does not matter.
    pub fn check_path(&self, other: &Self) -> Result<()> {
        if let Some(at) = (0..SETTING.len()).find(|&at| self.setting[at] != other.setting[at]) {
            return Err(Error::Unreachable(format!("its {} differs", SETTING[at])));
        }
        for (owner, visitor) in [(self, other), (other, self)] {
            let together = owner.locator.process == visitor.locator.process;
            if !(together || owner.dumpable || visitor.privileged) {
                return Err(Error::Unreachable(format!(
                    "the process of rank {} is not dumpable (it is setuid, has file capabilities or cleared PR_SET_DUMPABLE), so its memory cannot be shared",
                    owner.rank
                )));
            }
        }
        Ok(())
    }
}

/// Reads exactly `N` little-endian words.
pub fn words<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    let (chunks, []) = bytes.as_chunks() else {
        return None;
    };
    Some(
        <[[u8; 8]; N]>::try_from(chunks)
            .ok()?
            .map(u64::from_le_bytes),
    )
}

/// Whether a `status` file shows the capabilities that open any process's descriptors.
fn is_privileged(status: &str) -> bool {
    const DAC_OVERRIDE_AND_SYS_PTRACE: u64 = 1 << 1 | 1 << 19;
    let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask & DAC_OVERRIDE_AND_SYS_PTRACE == DAC_OVERRIDE_AND_SYS_PTRACE)
}

/// FNV-1a. Unlike the standard hasher, it is the same in every build.
fn digest(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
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
            assert_eq!(a.check_path(&b), expected);
            assert_eq!(b.check_path(&a), expected);
        }
    }

    #[test]
    fn an_undumpable_process_is_refused_at_both_ends() {
        let mut open = Address {
            privileged: false,
            ..address(1)
        };
        let closed = Address {
            dumpable: false,
            privileged: false,
            ..address(2)
        };
        let error = open.check_path(&closed).unwrap_err();
        assert!(
            error.to_string().contains("rank 2 is not dumpable"),
            "{error}"
        );
        assert_eq!(closed.check_path(&open), Err(error));
        assert_eq!(closed.check_path(&closed), Ok(()));
        open.privileged = true;
        assert_eq!(closed.check_path(&open), Ok(()));
    }
}
