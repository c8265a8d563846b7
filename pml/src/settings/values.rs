//! The settings, and their defaults.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

/// The settings of a worker. Each field names the variable that sets it.
///
/// ```
/// let mut settings = taglane::Settings::from_env()?;
/// settings.unexpected_budget = 256 << 20;
/// # Ok::<(), taglane::SettingsError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// `TAGLANE_TRANSPORTS`: the transports that may be used between ranks, in order of
    /// preference. `None` takes the best that reaches each peer.
    pub transports: Option<Vec<String>>,
    /// `TAGLANE_EAGER_LIMIT`: the longest message, in bytes, that is sent before its receive is
    /// known to be posted. `None` takes the transport's own limit.
    pub eager_limit: Option<usize>,
    /// `TAGLANE_RING_SIZE`: a fixed size for the ring to each peer, a power of two from 16 KiB to
    /// 4 MiB. With `None` it follows the traffic on one host, and the job's size on a network.
    pub ring_size: Option<usize>,
    /// `TAGLANE_UNEXPECTED_BUDGET`: the bytes that a rank may hold for messages that no receive
    /// has asked for yet. 64 MiB by default.
    pub unexpected_budget: usize,
    /// `TAGLANE_SPIN`: how long a wait polls before it gives up the core. 50 µs by default.
    pub spin: Duration,
    /// `TAGLANE_LINGER`: how long shutdown waits for peers. 10 s by default.
    pub linger: Duration,
    /// `TAGLANE_PEER_TIMEOUT`: how long a network path may stay dead before its peer counts as
    /// failed. 30 s by default.
    pub peer_timeout: Duration,
    /// `TAGLANE_DEVICE_ATOMICS`: whether a window that spans hosts uses its network's atomics, if
    /// there are any. On by default.
    pub device_atomics: bool,
    /// `TAGLANE_STATS`: whether each rank prints its counters on standard error at exit.
    pub stats: bool,
    /// `TAGLANE_STALL_REPORT`: how long a wait lasts before the rank prints what it waits for.
    pub stall_report: Option<Duration>,
    /// `TAGLANE_TRACE`: the directory into which each rank writes a timeline.
    pub trace: Option<PathBuf>,
    /// `TAGLANE_PMIX_LIB`: the PMIx library through which to join a launcher's job. `None` takes
    /// the one that this process or its launcher has loaded, or else `libpmix.so.2`.
    pub pmix_library: Option<PathBuf>,
    /// The transports' own settings, by the whole name of the variable, such as `TAGLANE_UCX_LIB`.
    pub driver_options: BTreeMap<String, String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            transports: None,
            eager_limit: None,
            ring_size: None,
            unexpected_budget: 64 << 20,
            spin: Duration::from_micros(50),
            linger: Duration::from_secs(10),
            peer_timeout: Duration::from_secs(30),
            device_atomics: true,
            stats: false,
            stall_report: None,
            trace: None,
            pmix_library: None,
            driver_options: BTreeMap::new(),
        }
    }
}

/// One line of [`Settings::list`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// The name of the variable.
    pub name: &'static str,
    /// The value in force, written as the variable accepts it. `None` if it is unset.
    pub value: Option<String>,
    /// The values that it accepts.
    pub accepts: String,
    /// What it does, in one line.
    pub help: &'static str,
}
