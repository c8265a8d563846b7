//! What a user can tune, in code or through `TAGLANE_*` variables.

mod syntax;
mod table;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

use crate::bootstrap::LAUNCH_VARIABLES;
use table::Entry;

const PREFIX: &str = "TAGLANE_";
/// Names that begin like this are left to test harnesses, and draw no warning.
const TEST_PREFIX: &str = "TAGLANE_TEST_";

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
    /// `TAGLANE_RING_SIZE`: the bytes in the ring from each peer, a power of two from 16 KiB to
    /// 4 MiB. `None` chooses by the size of the job.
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
    /// `TAGLANE_STATS`: whether each rank prints its counters on standard error at exit.
    pub stats: bool,
    /// `TAGLANE_STALL_REPORT`: how long a wait lasts before the rank prints what it waits for.
    pub stall_report: Option<Duration>,
    /// `TAGLANE_TRACE`: the directory into which each rank writes a timeline.
    pub trace: Option<PathBuf>,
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
            stats: false,
            stall_report: None,
            trace: None,
            driver_options: BTreeMap::new(),
        }
    }
}

/// A setting has a value that it does not accept.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{name}={value:?} is not valid: expected {accepts}")]
#[non_exhaustive]
pub struct SettingsError {
    /// The name of the variable.
    pub name: String,
    /// The value refused.
    pub value: String,
    /// What would have been accepted.
    pub accepts: String,
}

impl std::fmt::Debug for SettingsError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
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

impl Settings {
    /// Reads the `TAGLANE_*` variables of this process.
    ///
    /// A name that is no setting gets a warning on standard error, once per process.
    pub fn from_env() -> Result<Self, SettingsError> {
        static WARNED: Once = Once::new();
        let (settings, warnings) = Self::from_vars(std::env::vars_os())?;
        WARNED.call_once(|| {
            for warning in warnings {
                // One write, so that the lines of several ranks do not mix. A closed standard
                // error is no reason to fail.
                let line = format!("taglane: warning: {warning}\n");
                let _ = std::io::stderr().write_all(line.as_bytes());
            }
        });
        Ok(settings)
    }

    /// Reads settings from names and values, and returns a warning for each `TAGLANE_*` name that
    /// is no setting. Other names are ignored, and an empty value counts as unset.
    ///
    /// ```
    /// let vars = [("TAGLANE_EAGER_LIMIT", "64k"), ("TAGLANE_STAT", "1")];
    /// let (settings, warnings) = taglane::Settings::from_vars(vars)?;
    /// assert_eq!(settings.eager_limit, Some(65536));
    /// assert!(warnings[0].contains("did you mean TAGLANE_STATS?"));
    /// # Ok::<(), taglane::SettingsError>(())
    /// ```
    pub fn from_vars(
        vars: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Result<(Self, Vec<String>), SettingsError> {
        let mut settings = Self::default();
        let mut warnings = Vec::new();
        for (name, value) in vars {
            let name = name.as_ref().to_string_lossy();
            match Entry::named(&name) {
                Some(entry) => entry.set(&mut settings, value.as_ref())?,
                None => warnings.extend(warning(&name)),
            }
        }
        Ok((settings, warnings))
    }

    /// Every setting, the transports' included, with the value that it has here.
    pub fn list(&self) -> Vec<Setting> {
        Entry::all().map(|entry| entry.describe(self)).collect()
    }

    /// Holds values that were set in code to the rules for variables.
    pub(crate) fn check(&self) -> Result<(), SettingsError> {
        for (name, value) in &self.driver_options {
            if !matches!(Entry::named(name), Some(Entry::Driver(_))) {
                return Err(SettingsError {
                    name: name.clone(),
                    value: value.clone(),
                    accepts: "the name of a transport's setting; `taglane info` lists them".into(),
                });
            }
        }
        Entry::all().try_for_each(|entry| entry.check(self))
    }
}

/// What to say about a variable that is no setting, if it looks meant for us.
fn warning(name: &str) -> Option<String> {
    /// More edits than this, and a suggestion is likelier to mislead than to help.
    const MAX_EDITS: usize = 3;

    let upper = name.to_ascii_uppercase();
    let stem = upper.strip_prefix(PREFIX)?;
    if LAUNCH_VARIABLES.contains(&name) || name.starts_with(TEST_PREFIX) {
        return None;
    }
    let nearest = Entry::all()
        .map(|entry| (strsim::osa_distance(&upper, entry.name()), entry.name()))
        .filter(|&(edits, known)| edits <= MAX_EDITS || known[PREFIX.len()..].contains(stem))
        .min();
    let advice = match nearest {
        Some((_, known)) => format!("did you mean {known}?"),
        None => "`taglane info` lists the settings".into(),
    };
    Some(format!("{name} is not a setting and is ignored; {advice}"))
}

#[cfg(test)]
mod tests;
