//! `taglane info`: what can be used on this host, and with which settings.

use std::fmt::{self, Write as _};
use std::io;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use taglane::Settings;
use taglane::raw::{LIMITS, warn};
use taglane_transports::{Bulk, DRIVERS, Driver, LOOPBACK, Span};

/// Marks the result of a trial, since a vendor library may print on standard output too.
const MARKER: &str = "taglane-trial:";

/// The arguments of `taglane info`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Open this transport and print the result for the parent process
    #[arg(long, hide = true)]
    trial: Option<String>,
}

pub fn main(args: &Args) -> crate::Outcome {
    let text = match &args.trial {
        Some(name) => {
            let (settings, _) = Settings::from_vars(std::env::vars_os())?;
            let driver = taglane_transports::driver(name).ok_or("no such transport")?;
            format!("\n{MARKER}{}\n", trial(driver, &settings))
        }
        None if args.json => format!("{:#}\n", report(&Settings::from_env()?)),
        None => render(&report(&Settings::from_env()?))?,
    };
    crate::outcome::print(text.as_bytes())
}

fn report(settings: &Settings) -> Value {
    let drivers = [LOOPBACK].into_iter().chain(DRIVERS);
    let transports: Vec<_> = drivers.map(|driver| transport(driver, settings)).collect();
    let settings = settings.list().into_iter().map(|setting| {
        let about = json!({
            "value": setting.value,
            "accepts": setting.accepts,
            "help": setting.help,
        });
        (setting.name.to_owned(), about)
    });
    let limits = (LIMITS.iter()).map(|&(name, value)| (name.to_owned(), value.into()));
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "transports": transports,
        "limits": Value::Object(limits.collect()),
        "settings": Value::Object(settings.collect()),
    })
}

fn transport(driver: &Driver, settings: &Settings) -> Value {
    let named = |names: &Vec<String>| names.iter().any(|name| name == driver.name);
    let mut entry = json!({
        "name": driver.name,
        "span": match driver.span {
            _ if driver.name == LOOPBACK.name => "rank",
            Span::Host => "host",
            Span::Network => "network",
        },
        "allowed": driver.name == LOOPBACK.name || settings.transports.as_ref().is_none_or(named),
    });
    let found = isolated_trial(driver).unwrap_or_else(unusable);
    for (key, value) in found.as_object().into_iter().flatten() {
        entry[key] = value.clone();
    }
    entry
}

/// Runs the trial in a process of its own, so that a library that crashes is merely unusable.
fn isolated_trial(driver: &Driver) -> io::Result<Value> {
    let output = Command::new(std::env::current_exe()?)
        .args(["info", "--trial", driver.name])
        .stderr(Stdio::inherit())
        .output()?;
    let mut found = None;
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        match line.strip_prefix(MARKER) {
            Some(json) => found = Some(serde_json::from_str(json)?),
            None if line.is_empty() => {}
            None => warn(format_args!("{}: {line}", driver.name)),
        }
    }
    found.ok_or_else(|| io::Error::other(format!("opening it crashed ({})", output.status)))
}

fn trial(driver: &Driver, settings: &Settings) -> Value {
    let transport = match (driver.open)(&settings.transport_config(0, 2)) {
        Ok(transport) => transport,
        Err(error) => return unusable(error),
    };
    let capabilities = transport.capabilities();
    json!({
        "usable": true,
        "description": transport.describe(),
        "capabilities": {
            "eager_limit": capabilities.eager_limit,
            "inline_size": capabilities.inline_size,
            "max_transfer": capabilities.max_transfer,
            "line_size": capabilities.line_size,
            "rails": capabilities.rails,
            "mapped": capabilities.mapped,
            "bulk": match capabilities.bulk {
                Bulk::Copy => "copy",
                Bulk::Get => "get",
                Bulk::Put => "put",
            },
        },
    })
}

fn unusable(reason: impl fmt::Display) -> Value {
    json!({ "usable": false, "reason": reason.to_string() })
}

/// The report for people. It is made from the JSON, so the two cannot disagree.
fn render(report: &Value) -> Result<String, fmt::Error> {
    let mut out = format!("taglane {}\n\nTransports\n", plain(&report["version"]));
    for transport in report["transports"].as_array().into_iter().flatten() {
        let (state, detail) = match (transport["usable"] == true, transport["allowed"] == true) {
            (true, true) => ("usable", "description"),
            (true, false) => ("usable, but not in TAGLANE_TRANSPORTS", "description"),
            (false, _) => ("not usable", "reason"),
        };
        let (name, detail) = (plain(&transport["name"]), plain(&transport[detail]));
        writeln!(out, "  {name:<6} {state}: {detail}")?;
        let capabilities: Vec<_> = fields(&transport["capabilities"])
            .map(|(name, value)| format!("{name} {}", plain(value)))
            .collect();
        for line in capabilities.chunks(4) {
            writeln!(out, "{:9}{}", "", line.join(", "))?;
        }
    }
    writeln!(out, "\nLimits")?;
    for (name, value) in fields(&report["limits"]) {
        writeln!(out, "  {name:<22} {value}")?;
    }
    writeln!(out, "\nSettings")?;
    for (name, about) in report["settings"].as_object().into_iter().flatten() {
        writeln!(out, "  {name} = {}", plain(&about["value"]))?;
        writeln!(out, "      {}", plain(&about["help"]))?;
    }
    Ok(out)
}

/// The fields of an object, with their names as words.
fn fields(object: &Value) -> impl Iterator<Item = (String, &Value)> {
    let fields = object.as_object().into_iter().flatten();
    fields.map(|(name, value)| (name.replace('_', " "), value))
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => "(unset)".into(),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
