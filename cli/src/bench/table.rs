//! Showing the figures as they come.

use std::io::{self, IsTerminal, Write};

use serde_json::{Map, Value};

use super::case::Case;

/// Starts a row that a rank prints for the process that launched it.
pub const ROW_MARKER: &str = "taglane-bench: ";

pub fn bare_row(nanoseconds: f64) -> io::Result<()> {
    writeln!(io::stdout(), "{ROW_MARKER}{nanoseconds}")
}

pub struct Table {
    /// The figures so far, if they are to be printed as JSON at the end.
    json: Option<Map<String, Value>>,
    begun: usize,
    total: usize,
    /// Whether a line of progress stands on the terminal.
    showing: bool,
}

impl Table {
    pub fn new(json: bool, total: usize) -> Self {
        let json = json.then(Map::new);
        Self {
            json,
            begun: 0,
            total,
            showing: false,
        }
    }

    pub fn begin(&mut self, case: &Case) -> io::Result<()> {
        if self.begun == 0 && self.json.is_none() {
            writeln!(
                io::stdout(),
                "{:<18} {:>13} {:>8}  per",
                "case",
                "ns",
                "GB/s"
            )?;
        }
        self.begun += 1;
        self.showing = io::stderr().is_terminal();
        if self.showing {
            write!(
                io::stderr(),
                "[{}/{}] {} ...",
                self.begun,
                self.total,
                case.name
            )?;
        }
        Ok(())
    }

    fn clear_progress(&mut self) {
        if std::mem::take(&mut self.showing) {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }

    pub fn row(&mut self, case: &Case, nanoseconds: f64) -> io::Result<()> {
        self.clear_progress();
        if let Some(json) = &mut self.json {
            json.insert(
                case.name.into(),
                ((nanoseconds * 10.0).round() / 10.0).into(),
            );
            return Ok(());
        }
        let rate = case
            .moves
            .map(|bytes| format!("{:.2}", bytes as f64 / nanoseconds));
        let (name, rate, unit) = (case.name, rate.unwrap_or_default(), case.unit);
        writeln!(
            io::stdout(),
            "{name:<18} {nanoseconds:>13.1} {rate:>8}  {unit}"
        )
    }

    pub fn finish(mut self) -> io::Result<()> {
        match self.json.take() {
            Some(json) => writeln!(io::stdout(), "{}", Value::Object(json)),
            None => Ok(()),
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.clear_progress();
    }
}
