//! A model's environment variables.

/// How an injected error shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The command fails before it leaves.
    Origin,
    /// The command leaves, and its target refuses it.
    Target,
    /// The command leaves and is never heard of again.
    Silence,
    /// The command is damaged on its way, and its target says so.
    Transient,
}

/// The settings that both models have. The documentation of each transport lists them.
#[derive(Clone, Debug)]
pub struct Settings {
    prefix: &'static str,
    /// The seed of every random choice.
    pub seed: u64,
    /// The percentage of posts that are refused for no reason.
    pub busy: u64,
    /// The number of the process's command that fails, counted from 1; 0 for none.
    pub fail_at: u64,
    /// How many commands fail, from that one on.
    pub fail_count: u64,
    /// How they fail.
    pub failure: Failure,
    /// The most registrations that one port, or the node, may have.
    pub registrations: usize,
    /// How many of a port's ended registrations peers can still use. Unless it is zero, a port that
    /// has closed goes on taking their commands too.
    pub stale: usize,
    /// The file that the counters are appended to at exit.
    pub report: Option<String>,
    /// The file that gets a line for each command.
    pub trace: Option<String>,
}

impl Settings {
    /// Reads the variables whose names start with `prefix`.
    pub fn read(prefix: &'static str, registrations: u64) -> Result<Self, String> {
        let mut settings = Self {
            prefix,
            seed: 0,
            busy: 0,
            fail_at: 0,
            fail_count: 0,
            failure: Failure::Target,
            registrations: 0,
            stale: 0,
            report: None,
            trace: None,
        };
        settings.seed = settings.number("SEED", 1)?;
        settings.busy = settings.number("BUSY", 5)?;
        settings.fail_at = settings.number("FAIL_AT", 0)?;
        settings.fail_count = settings.number("FAIL_COUNT", 1)?;
        settings.registrations = settings.number("REGISTRATIONS", registrations)? as usize;
        settings.report = settings.text("REPORT");
        settings.trace = settings.text("TRACE");
        settings.failure = match settings.text("FAILURE").as_deref() {
            None | Some("target") => Failure::Target,
            Some("origin") => Failure::Origin,
            Some("silence") => Failure::Silence,
            Some("transient") => Failure::Transient,
            Some(other) => {
                return Err(format!(
                    "{prefix}FAILURE is {other:?}, not origin, target, silence or transient"
                ));
            }
        };
        Ok(settings)
    }

    /// One variable, named without the prefix.
    pub fn text(&self, name: &str) -> Option<String> {
        std::env::var(format!("{}{name}", self.prefix)).ok()
    }

    /// One numeric variable, named without the prefix.
    pub fn number(&self, name: &str, default: u64) -> Result<u64, String> {
        self.text(name).map_or(Ok(default), |text| {
            let wrong = |_| format!("{}{name} is {text:?}, not a number", self.prefix);
            text.parse().map_err(wrong)
        })
    }
}
