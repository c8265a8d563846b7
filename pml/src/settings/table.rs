//! The one table of settings, which drives parsing, checking and listing.

use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use taglane_transports::{DRIVERS, DriverOption, LOOPBACK};

use super::syntax::{parse_size, parse_switch, parse_time, show_size, show_time};
use super::values::{Setting, Settings};
use crate::bootstrap::PMIX_LIBRARY_VARIABLE;
use crate::error::SettingsError;

const RING_SIZES: RangeInclusive<usize> = 16 << 10..=4 << 20;

const SIZE: &str = "a size, such as 4096, 64k or 1MiB";
const TIME: &str = "a time with its unit, such as 50us, 200ms or 10s";

/// A setting that has a field of its own in [`Settings`].
pub(super) struct Field {
    name: &'static str,
    help: &'static str,
    accepts: fn() -> String,
    /// Stores a value, or returns `None` if it is not accepted.
    set: fn(&mut Settings, &Value<'_>) -> Option<()>,
    get: fn(&Settings) -> Option<String>,
}

/// The value of a variable, without the spaces around it.
struct Value<'a> {
    raw: &'a OsStr,
    lower: String,
}

const FIELDS: &[Field] = &[
    Field {
        name: "TAGLANE_TRANSPORTS",
        help: "Which transports may be used, in order of preference. Unset: the best that reaches each peer",
        accepts: || {
            let names: Vec<_> = DRIVERS.iter().map(|driver| driver.name).collect();
            format!("a comma-separated list of {}", names.join(", "))
        },
        set: |s, v| parse_transports(&v.lower).map(|names| s.transports = Some(names)),
        get: |s| match s.transports.as_deref()? {
            [] => Some(LOOPBACK.name.into()),
            names => Some(names.join(",")),
        },
    },
    Field {
        name: "TAGLANE_EAGER_LIMIT",
        help: "The longest message sent before its receive is known to be posted. Unset: the transport's own limit",
        accepts: || SIZE.into(),
        set: |s, v| parse_size(&v.lower).map(|size| s.eager_limit = Some(size)),
        get: |s| s.eager_limit.map(show_size),
    },
    Field {
        name: "TAGLANE_RING_SIZE",
        help: "A fixed size for the ring to each peer. Unset: it follows the traffic and the job",
        accepts: || {
            let (min, max) = RING_SIZES.into_inner();
            format!(
                "a power of two from {} to {}",
                show_size(min),
                show_size(max)
            )
        },
        set: |s, v| {
            let size = parse_size(&v.lower)?;
            (size.is_power_of_two() && RING_SIZES.contains(&size)).then(|| s.ring_size = Some(size))
        },
        get: |s| s.ring_size.map(show_size),
    },
    Field {
        name: "TAGLANE_UNEXPECTED_BUDGET",
        help: "The memory a rank may hold for messages that no receive has asked for yet",
        accepts: || SIZE.into(),
        set: |s, v| parse_size(&v.lower).map(|size| s.unexpected_budget = size),
        get: |s| Some(show_size(s.unexpected_budget)),
    },
    Field {
        name: "TAGLANE_SPIN",
        help: "How long a wait polls before it gives up the core",
        accepts: || TIME.into(),
        set: |s, v| parse_time(&v.lower).map(|time| s.spin = time),
        get: |s| Some(show_time(s.spin)),
    },
    Field {
        name: "TAGLANE_LINGER",
        help: "How long shutdown waits for peers",
        accepts: || TIME.into(),
        set: |s, v| parse_time(&v.lower).map(|time| s.linger = time),
        get: |s| Some(show_time(s.linger)),
    },
    Field {
        name: "TAGLANE_PEER_TIMEOUT",
        help: "How long a network path may stay dead before its peer counts as failed",
        accepts: || "a time above zero with its unit, such as 500ms or 30s".into(),
        set: |s, v| parse_period(&v.lower).map(|time| s.peer_timeout = time),
        get: |s| Some(show_time(s.peer_timeout)),
    },
    Field {
        name: "TAGLANE_DEVICE_ATOMICS",
        help: "Use the network's atomics for a window that spans hosts. Off: its targets' CPUs do them",
        accepts: || "1, on, yes or true; 0, off, no or false".into(),
        set: |s, v| parse_switch(&v.lower).map(|on| s.device_atomics = on),
        get: |s| Some(if s.device_atomics { "on" } else { "off" }.into()),
    },
    Field {
        name: "TAGLANE_STATS",
        help: "Print each rank's counters on standard error at exit",
        accepts: || "1, on, yes or true; 0, off, no or false".into(),
        set: |s, v| parse_switch(&v.lower).map(|on| s.stats = on),
        get: |s| Some(if s.stats { "on" } else { "off" }.into()),
    },
    Field {
        name: "TAGLANE_STALL_REPORT",
        help: "How long a wait lasts before the rank prints what it waits for. Unset: never",
        accepts: || "a time above zero with its unit, such as 10s, or off".into(),
        set: |s, v| {
            s.stall_report = match parse_switch(&v.lower) {
                Some(false) => None,
                _ => Some(parse_time(&v.lower)?).filter(|time| !time.is_zero()),
            };
            Some(())
        },
        get: |s| s.stall_report.map(show_time),
    },
    Field {
        name: "TAGLANE_TRACE",
        help: "Where each rank writes a timeline that Perfetto opens. Unset: no trace",
        accepts: || "the path of a directory".into(),
        set: |s, v| (!v.raw.is_empty()).then(|| s.trace = Some(v.raw.into())),
        get: |s| s.trace.as_ref().map(|path| path.display().to_string()),
    },
    Field {
        name: PMIX_LIBRARY_VARIABLE,
        help: "Path of libpmix, for joining a launcher's job. Unset: the launcher's own, or the loader's choice",
        accepts: || "the path of a library".into(),
        set: |s, v| (!v.raw.is_empty()).then(|| s.pmix_library = Some(v.raw.into())),
        get: |s| (s.pmix_library.as_ref()).map(|path| path.display().to_string()),
    },
];

fn parse_period(text: &str) -> Option<Duration> {
    parse_time(text).filter(|time| !time.is_zero())
}

/// The transport from a rank to itself is always open, so naming it is allowed and adds nothing.
fn parse_transports(text: &str) -> Option<Vec<String>> {
    let separator = |c: char| c == ',' || c.is_whitespace();
    let mut words = text.split(separator).filter(|w| !w.is_empty()).peekable();
    words.peek()?;
    let mut names = Vec::new();
    for word in words.filter(|&word| word != LOOPBACK.name) {
        let name = DRIVERS.iter().find(|d| d.name == word)?.name.to_owned();
        if !names.contains(&name) {
            names.push(name);
        }
    }
    Some(names)
}

/// The choice that `word` means. Any spelling of a switch stands for the driver's own.
fn choose(option: &DriverOption, word: &str) -> Option<&'static str> {
    let choices = || option.choices.iter().copied();
    choices().find(|&choice| choice == word).or_else(|| {
        let on = parse_switch(word)?;
        choices().find(|choice| parse_switch(choice) == Some(on))
    })
}

/// Any setting.
#[derive(Clone, Copy)]
pub(super) enum Entry {
    Field(&'static Field),
    Driver(&'static DriverOption),
}

impl Entry {
    pub fn all() -> impl Iterator<Item = Self> {
        let options = DRIVERS.iter().flat_map(|driver| driver.options);
        FIELDS
            .iter()
            .map(Self::Field)
            .chain(options.map(Self::Driver))
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|entry| entry.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Field(field) => field.name,
            Self::Driver(option) => option.name,
        }
    }

    /// Stores the value of a variable. An empty one changes nothing.
    pub fn set(self, settings: &mut Settings, text: &OsStr) -> Result<(), SettingsError> {
        let value = Value::new(text);
        if value.raw.is_empty() {
            return Ok(());
        }
        let stored = match self {
            Self::Field(field) => (field.set)(settings, &value),
            Self::Driver(option) => {
                let accepted = match option.choices {
                    [] => value.raw.to_str(),
                    _ => choose(option, &value.lower),
                };
                accepted.map(|text| {
                    let options = &mut settings.driver_options;
                    options.insert(option.name.into(), text.into());
                })
            }
        };
        stored.ok_or_else(|| self.refuse(&text.to_string_lossy()))
    }

    /// A value is valid if it can be written as a variable and read back unchanged.
    pub fn check(self, settings: &Settings) -> Result<(), SettingsError> {
        let Some(text) = self.get(settings) else {
            return Ok(());
        };
        let valid = match self {
            Self::Field(field) => {
                let mut copy = Settings::default();
                (field.set)(&mut copy, &Value::new(text.as_ref())).is_some()
                    && (field.get)(&copy).is_some_and(|read| read == text)
                    // One name with a comma in it is written just as two names are.
                    && (copy.transports.is_none() || copy.transports == settings.transports)
            }
            Self::Driver(option) => option.choices.is_empty() || option.choices.contains(&&*text),
        };
        if valid {
            Ok(())
        } else {
            Err(self.refuse(&text))
        }
    }

    pub fn describe(self, settings: &Settings) -> Setting {
        Setting {
            name: self.name(),
            value: self.get(settings),
            accepts: self.accepts(),
            help: match self {
                Self::Field(field) => field.help,
                Self::Driver(option) => option.help,
            },
        }
    }

    fn get(self, settings: &Settings) -> Option<String> {
        match self {
            Self::Field(field) => (field.get)(settings),
            Self::Driver(option) => {
                let set = settings.driver_options.get(option.name).cloned();
                set.or_else(|| option.choices.first().map(|&choice| choice.into()))
            }
        }
    }

    fn accepts(self) -> String {
        match self {
            Self::Field(field) => (field.accepts)(),
            Self::Driver(option) if option.choices.is_empty() => "any UTF-8 text".into(),
            Self::Driver(option) => format!("one of {}", option.choices.join(", ")),
        }
    }

    fn refuse(self, value: &str) -> SettingsError {
        SettingsError {
            name: self.name().into(),
            value: value.into(),
            accepts: self.accepts(),
        }
    }
}

impl<'a> Value<'a> {
    fn new(text: &'a OsStr) -> Self {
        let raw = OsStr::from_bytes(text.as_bytes().trim_ascii());
        let lower = raw.to_string_lossy().to_lowercase();
        Self { raw, lower }
    }
}
