//! Settings. Each line of the input is a byte that picks a variable, and then its value.
#![no_main]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use taglane::raw::Endpoint;
use taglane::{Setting, Settings};

static KNOWN: LazyLock<Vec<Setting>> = LazyLock::new(|| Settings::default().list());

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let lines = text.split(|&byte| byte == b'\n');
    let vars = lines.filter_map(<[u8]>::split_first).map(|(&pick, value)| {
        let name = match KNOWN.get(usize::from(pick) % (KNOWN.len() + 1)) {
            Some(setting) => setting.name.into(),
            None => [b"TAGLANE_", value].concat(),
        };
        (
            OsStr::from_bytes(&name).to_owned(),
            OsStr::from_bytes(value),
        )
    });
    let settings = match Settings::from_vars(vars) {
        Ok((settings, _warnings)) => settings,
        Err(error) => return assert!(error.to_string().contains("TAGLANE_")),
    };

    // What `taglane info` shows can be set again, and means the same.
    let shown = settings.list();
    let vars = shown
        .iter()
        .map(|s| (s.name, s.value.as_deref().unwrap_or("")));
    assert_eq!(Settings::from_vars(vars).unwrap().0.list(), shown);

    // A worker takes whatever the parser does. This opens no transport but the one to itself.
    Endpoint::new(settings, 0, 1).unwrap();
});
