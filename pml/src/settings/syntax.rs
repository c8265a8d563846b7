//! How sizes, times and switches are written. Parsers take trimmed, lower-case text.

use std::time::Duration;

const SIZE_UNITS: [(&str, u128); 4] = [
    ("TiB", 1 << 40),
    ("GiB", 1 << 30),
    ("MiB", 1 << 20),
    ("KiB", 1 << 10),
];

const SECOND: u128 = 1_000_000_000;

/// Splits `1.5 k` into its number and its unit.
fn split(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != '_');
    let (number, unit) = text.split_at(end.unwrap_or(text.len()));
    (number, unit.trim_start())
}

/// A decimal number times `unit`, exactly, rounded down.
fn scale(number: &str, unit: u128) -> Option<u128> {
    let number = number.replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    Some(digits.checked_mul(unit)? / divisor)
}

/// Every multiple is binary: `64k`, `64kb` and `64kib` are all 65,536.
pub(super) fn parse_size(text: &str) -> Option<usize> {
    let (number, unit) = split(text);
    let shift = match unit.strip_suffix('b').unwrap_or(unit) {
        "" => 0,
        "k" | "ki" => 10,
        "m" | "mi" => 20,
        "g" | "gi" => 30,
        "t" | "ti" => 40,
        _ => return None,
    };
    scale(number, 1 << shift)?.try_into().ok()
}

pub(super) fn show_size(bytes: usize) -> String {
    show_in(&SIZE_UNITS, bytes as u128, "")
}

/// Only zero may go without a unit: `50` could as well mean microseconds as seconds.
pub(super) fn parse_time(text: &str) -> Option<Duration> {
    let (number, unit) = split(text);
    let unit = match unit {
        "" if scale(number, SECOND)? == 0 => 0,
        "ns" => 1,
        "us" | "µs" | "μs" | "usec" => 1_000,
        "ms" | "msec" => 1_000_000,
        "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
        "m" | "min" | "mins" | "minute" | "minutes" => 60 * SECOND,
        "h" | "hour" | "hours" => 3600 * SECOND,
        _ => return None,
    };
    // 64 bits hold 584 years, which can be added to an `Instant` without overflow.
    Some(Duration::from_nanos(scale(number, unit)?.try_into().ok()?))
}

pub(super) fn show_time(time: Duration) -> String {
    let units = [("s", SECOND), ("ms", 1_000_000), ("us", 1_000)];
    show_in(&units, time.as_nanos(), "ns")
}

/// Writes `amount` in the first unit that divides it.
fn show_in(units: &[(&str, u128)], amount: u128, smallest: &str) -> String {
    match units.iter().find(|(_, unit)| amount.is_multiple_of(*unit)) {
        _ if amount == 0 => "0".into(),
        Some((name, unit)) => format!("{}{name}", amount / unit),
        None => format!("{amount}{smallest}"),
    }
}

pub(super) fn parse_switch(text: &str) -> Option<bool> {
    match text {
        "1" | "on" | "y" | "yes" | "true" => Some(true),
        "0" | "off" | "n" | "no" | "false" => Some(false),
        _ => None,
    }
}
