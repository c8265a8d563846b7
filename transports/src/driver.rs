//! How a transport is named, configured and opened.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Error, Peer, Result, Transport};

/// A transport that can be opened by name.
#[derive(Debug)]
pub struct Driver {
    /// The name in `TAGLANE_TRANSPORTS`.
    pub name: &'static str,
    /// How far it reaches.
    pub span: Span,
    /// The settings that it reads from [`Config::options`].
    pub options: &'static [DriverOption],
    /// Opens it for one rank, without waiting for any other.
    pub open: fn(&Config) -> Result<Box<dyn Transport>>,
}

/// How far a transport reaches. A job on one host opens no network unless it is asked to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    /// Ranks on this host.
    Host,
    /// Ranks anywhere.
    Network,
}

/// One setting of a driver, for `taglane info` and for checking the environment.
#[derive(Debug)]
pub struct DriverOption {
    /// The whole name of the variable, such as `TAGLANE_UCX_LIB`.
    pub name: &'static str,
    /// The lower-case words that it accepts, the default first. Empty for free text.
    pub choices: &'static [&'static str],
    /// What it does, in one line.
    pub help: &'static str,
}

/// What a transport is told when it opens.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// This rank.
    pub rank: Peer,
    /// How many ranks the job has.
    pub size: u32,
    /// The job's number, if it may meet processes of other jobs. It is the same on every rank.
    pub job: Option<u32>,
    /// The length of each region from [`Transport::inboxes`]. It is the same on every rank.
    pub inbox_bytes: usize,
    /// How long a network path may stay dead before its peer counts as failed. A peer that is
    /// alive and merely makes no calls must never count as failed.
    pub peer_timeout: Duration,
    /// The driver options that were set, by variable name, checked against their choices.
    pub options: BTreeMap<String, String>,
}

impl Config {
    /// The defaults for one rank of a job.
    pub fn new(rank: Peer, size: u32) -> Self {
        Self {
            rank,
            size,
            job: None,
            inbox_bytes: 64 << 10,
            peer_timeout: Duration::from_secs(30),
            options: BTreeMap::new(),
        }
    }

    /// The value of an option: the one set, or else its first choice.
    pub fn option(&self, option: &DriverOption) -> Option<&str> {
        let set = self.options.get(option.name).map(String::as_str);
        set.or(option.choices.first().copied())
    }

    /// Which of an option's choices holds. `values` has one for each.
    pub(crate) fn choose<T: Copy>(&self, option: &DriverOption, values: &[T]) -> Result<T> {
        let (name, set) = (option.name, self.option(option).unwrap_or_default());
        let choices = option.choices.join(", ");
        let found = option.choices.iter().position(|choice| *choice == set);
        let wrong = || Error::Unavailable(format!("{name} is `{set}`, not one of {choices}"));
        found.map(|index| values[index]).ok_or_else(wrong)
    }
}
