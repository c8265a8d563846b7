//! What a user can tune, in code or through `TAGLANE_*` variables.

mod syntax;
mod table;
mod values;

use std::ffi::OsStr;
use std::sync::Once;

use taglane_transports::Config;

use crate::bootstrap::LAUNCH_VARIABLES;
use crate::error::{SettingsError, warn};
use table::Entry;
pub use values::{Setting, Settings};

const PREFIX: &str = "TAGLANE_";
/// Names that begin like this are left to test harnesses, and draw no warning.
const TEST_PREFIX: &str = "TAGLANE_TEST_";

impl Settings {
    /// Reads the `TAGLANE_*` variables of this process.
    ///
    /// A name that is no setting gets a warning on standard error, once per process.
    pub fn from_env() -> Result<Self, SettingsError> {
        static WARNED: Once = Once::new();
        let (settings, warnings) = Self::from_vars(std::env::vars_os())?;
        WARNED.call_once(|| {
            for warning in warnings {
                warn(format_args!("warning: {warning}"));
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

    /// What these settings tell the transports of one rank.
    #[doc(hidden)]
    pub fn transport_config(&self, rank: u32, size: u32) -> Config {
        let mut config = Config::new(rank, size);
        config.peer_timeout = self.peer_timeout;
        config.options = self.driver_options.clone();
        config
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
