//! The results, kept as the JSON that `--json` prints and shown to people as they come.
//!
//! Each result is an event: a transport's entry, a check of the latest transport, its speed, or the
//! news that its checks were cut short. A job passes its events to its parent, one a line.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;

use serde_json::{Value, json};
use taglane::raw::warn;
use taglane_transports::conformance::{Speed, Verdict};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Text,
    Json,
    Relay,
    Silent,
}

pub struct Report {
    style: Style,
    /// Whether the user named the transports, so that an unusable one is a failure.
    named: bool,
    out: File,
    transports: Vec<Value>,
}

impl Report {
    /// Takes standard output for itself. What libraries print there goes to standard error.
    #[allow(unsafe_code)]
    pub fn new(style: Style, named: bool) -> io::Result<Self> {
        let out = io::stdout().as_fd().try_clone_to_owned()?.into();
        // SAFETY: both descriptors stay open, and nothing owns them but the standard streams.
        if unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            style,
            named,
            out,
            transports: Vec::new(),
        })
    }

    pub fn silence(&mut self) {
        self.style = Style::Silent;
    }

    pub fn usable(
        &mut self,
        name: &str,
        ranks: u32,
        hosts: &BTreeSet<String>,
        descriptions: &BTreeSet<String>,
    ) {
        self.record(json!({
            "name": name,
            "usable": true,
            "descriptions": descriptions,
            "ranks": ranks,
            "hosts": hosts,
            "checks": [],
        }));
    }

    pub fn unusable(&mut self, name: &str, reason: &str) {
        self.record(json!({ "name": name, "usable": false, "reason": reason }));
    }

    pub fn verdict(&mut self, name: &str, verdict: &Verdict) {
        let (verdict, reason) = match verdict {
            Verdict::Passed => ("passed", None),
            Verdict::Skipped(why) => ("skipped", Some(why)),
            Verdict::Failed(why) => ("failed", Some(why)),
        };
        self.record(json!({ "name": name, "verdict": verdict, "reason": reason }));
    }

    pub fn speed(&mut self, name: &str, speed: &Speed) {
        let speed = json!({
            "latency_ns": speed.latency.as_nanos() as u64,
            "put_bytes_per_second": speed.put_bandwidth,
            "get_bytes_per_second": speed.get_bandwidth,
        });
        self.record(json!({ "name": name, "speed": speed }));
    }

    /// Says that a transport's checks did not run to their end.
    pub fn broken(&mut self, name: &str, error: &str) {
        self.record(json!({ "name": name, "error": error }));
    }

    pub fn record(&mut self, event: Value) {
        match self.style {
            Style::Text => self.print(&render(&event)),
            Style::Relay => self.print(&event.to_string()),
            Style::Json | Style::Silent => {}
        }
        match self.transports.last_mut() {
            Some(latest) if event["verdict"].is_string() => {
                if let Some(checks) = latest["checks"].as_array_mut() {
                    checks.push(event);
                }
            }
            Some(latest) if latest["name"] == event["name"] => {
                let field = if event["speed"].is_object() {
                    "speed"
                } else {
                    "error"
                };
                latest[field] = event[field].clone();
            }
            _ => self.transports.push(event),
        }
    }

    fn count(&self, verdict: &str) -> usize {
        let checks = self.transports.iter().flat_map(|t| list(&t["checks"]));
        checks.filter(|check| check["verdict"] == verdict).count()
    }

    /// Why the run has failed. Nothing, if it has passed.
    fn faults(&self) -> Vec<String> {
        let fault = |transport: &Value| {
            let name = text(&transport["name"]);
            let failed = list(&transport["checks"]).filter(|check| check["verdict"] == "failed");
            let failed: Vec<_> = failed.map(|check| text(&check["name"])).collect();
            if let Some(error) = transport["error"].as_str() {
                Some(format!("{name} could not be checked: {error}"))
            } else if self.named && transport["usable"] == false {
                let reason = text(&transport["reason"]);
                Some(format!("{name} is not usable: {reason}"))
            } else {
                (!failed.is_empty()).then(|| format!("{name} failed {}", failed.join(", ")))
            }
        };
        let mut faults: Vec<_> = self.transports.iter().filter_map(fault).collect();
        if faults.is_empty() && self.count("passed") == 0 {
            faults.push("no transport between ranks is usable, so nothing was checked".into());
        }
        faults
    }

    pub fn passed(&self) -> bool {
        self.faults().is_empty()
    }

    /// Prints the totals or the JSON, and the faults on standard error.
    pub fn finish(&mut self) {
        let last = match self.style {
            Style::Text => {
                let totals = ["passed", "skipped", "failed"];
                totals.map(|v| format!("{} {v}", self.count(v))).join(", ")
            }
            Style::Json => {
                let all = json!({ "passed": self.passed(), "transports": self.transports });
                format!("{all:#}")
            }
            Style::Relay | Style::Silent => return,
        };
        self.print(&last);
        self.faults().into_iter().for_each(warn);
    }

    /// The other ranks depend on this one, so it carries on when nobody is reading.
    fn print(&mut self, line: &str) {
        let _ = self.out.write_all(format!("{line}\n").as_bytes());
    }
}

fn render(event: &Value) -> String {
    let (name, reason) = (text(&event["name"]), text(&event["reason"]));
    match (event["verdict"].as_str(), event["usable"].as_bool()) {
        (Some("passed"), _) => format!("  {name:<20} passed"),
        (Some("skipped"), _) => format!("  {name:<20} skipped: {reason}"),
        (Some(_), _) => format!("  {name:<20} FAILED: {reason}"),
        (_, Some(true)) => {
            let (ranks, hosts) = (&event["ranks"], list(&event["hosts"]).count());
            let plural = if hosts == 1 { "" } else { "s" };
            let devices: Vec<_> = list(&event["descriptions"]).map(text).collect();
            let devices = devices.join(" | ");
            format!("{name}, {ranks} ranks on {hosts} host{plural}: {devices}")
        }
        (_, Some(false)) => format!("{name}, not usable: {reason}"),
        (_, None) if event["speed"].is_object() => {
            let figure = |name: &str| event["speed"][name].as_f64().unwrap_or_default();
            format!(
                "  latency {:.2} us, puts {:.0} MB/s, gets {:.0} MB/s",
                figure("latency_ns") / 1e3,
                figure("put_bytes_per_second") / 1e6,
                figure("get_bytes_per_second") / 1e6,
            )
        }
        (_, None) => format!("{name}, FAILED: {}", text(&event["error"])),
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
