use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use taglane_transports::DRIVERS;

use super::*;

fn read(name: &str, value: &str) -> Result<Settings, SettingsError> {
    Settings::from_vars([(name, value)]).map(|(settings, _)| settings)
}

fn warnings(name: &str) -> Vec<String> {
    Settings::from_vars([(name, "1")]).unwrap().1
}

#[test]
fn sizes_are_forgiving() {
    let spellings = [
        "65536",
        "65_536",
        "65536B",
        "64k",
        "64K",
        "64KiB",
        "64kb",
        " 64 KIB\n",
        "0.0625M",
    ];
    for text in spellings {
        let settings = read("TAGLANE_EAGER_LIMIT", text).unwrap();
        assert_eq!(settings.eager_limit, Some(65536), "{text:?}");
    }
}

#[test]
fn times_are_forgiving() {
    for text in ["1500ms", "1.5s", " 1.5 S ", "1500000µs", "0.025min"] {
        let settings = read("TAGLANE_LINGER", text).unwrap();
        assert_eq!(settings.linger, Duration::from_millis(1500), "{text:?}");
    }
    assert_eq!(read("TAGLANE_SPIN", "0").unwrap().spin, Duration::ZERO);
    for text in ["off", "0", "0s"] {
        assert_eq!(
            read("TAGLANE_STALL_REPORT", text).unwrap().stall_report,
            None
        );
    }
}

#[test]
fn transports_keep_their_order() {
    let settings = read("TAGLANE_TRANSPORTS", " UCX , self,shm,ucx,").unwrap();
    assert_eq!(settings.transports.unwrap(), ["ucx", "shm"]);
}

#[test]
fn a_path_keeps_its_case_and_its_bytes() {
    let path = OsStr::from_bytes(b"/Traces/\xff");
    let (settings, _) = Settings::from_vars([("TAGLANE_TRACE", path)]).unwrap();
    assert_eq!(settings.trace.as_ref().unwrap(), path);
    settings.check().unwrap();
}

#[test]
fn an_empty_value_is_unset() {
    for setting in Settings::default().list() {
        assert_eq!(read(setting.name, " "), Ok(Settings::default()));
    }
}

#[test]
fn a_bad_value_names_the_variable_and_what_it_accepts() {
    let cases = [
        ("TAGLANE_EAGER_LIMIT", "-1", "64k"),
        ("TAGLANE_EAGER_LIMIT", "k", "64k"),
        ("TAGLANE_EAGER_LIMIT", "1.2.3", "64k"),
        ("TAGLANE_UNEXPECTED_BUDGET", "99999999999T", "a size"),
        ("TAGLANE_RING_SIZE", "48k", "power of two"),
        ("TAGLANE_RING_SIZE", "8k", "16KiB to 4MiB"),
        ("TAGLANE_RING_SIZE", "8m", "16KiB to 4MiB"),
        ("TAGLANE_SPIN", "50", "unit"),
        ("TAGLANE_LINGER", "99999999999h", "a time"),
        ("TAGLANE_PEER_TIMEOUT", "0s", "above zero"),
        ("TAGLANE_STALL_REPORT", "1", "unit"),
        ("TAGLANE_STATS", "maybe", "on"),
        ("TAGLANE_TRANSPORTS", "shm,tcp", "ucx"),
        ("TAGLANE_TRANSPORTS", ",", "ucx"),
    ];
    for (name, value, accepts) in cases {
        let error = read(name, value).unwrap_err().to_string();
        assert!(
            [name, value, accepts]
                .iter()
                .all(|part| error.contains(part)),
            "{error}"
        );
    }
}

#[test]
fn driver_options_are_held_to_their_choices() {
    for option in DRIVERS.iter().flat_map(|driver| driver.options) {
        for choice in option.choices {
            let settings = read(option.name, &choice.to_uppercase()).unwrap();
            assert_eq!(settings.driver_options[option.name], *choice);
        }
        match read(option.name, "/Free/Text") {
            Ok(settings) => {
                assert!(option.choices.is_empty());
                assert_eq!(settings.driver_options[option.name], "/Free/Text");
            }
            Err(error) => assert!(error.accepts.contains(option.choices[0])),
        }
    }
}

#[test]
fn a_misspelt_name_gets_the_nearest() {
    for (name, meant) in [
        ("TAGLANE_TRANSPORT", "TAGLANE_TRANSPORTS"),
        ("TAGLANE_EAGRE_LIMIT", "TAGLANE_EAGER_LIMIT"),
        ("TAGLANE_BUDGET", "TAGLANE_UNEXPECTED_BUDGET"),
        ("taglane_stats", "TAGLANE_STATS"),
    ] {
        let warning = warnings(name).concat();
        assert!(warning.starts_with(name), "{warning}");
        assert!(
            warning.ends_with(&format!("did you mean {meant}?")),
            "{warning}"
        );
    }
    assert!(warnings("TAGLANE_COLOUR_SCHEME")[0].contains("taglane info"));
    for name in ["PATH", "TAGLANE_RANK", "TAGLANE_SIZE", "TAGLANE_TEST_ROLE"] {
        assert_eq!(warnings(name), [""; 0]);
    }
}

#[test]
fn the_listing_reads_back() {
    let settings = Settings {
        transports: Some(vec!["ofi".into(), "shm".into()]),
        eager_limit: Some(1000),
        ring_size: Some(4 << 20),
        unexpected_budget: 3 << 30,
        spin: Duration::from_nanos(1),
        linger: Duration::ZERO,
        peer_timeout: Duration::from_millis(1500),
        device_atomics: false,
        stats: true,
        stall_report: Some(Duration::from_secs(7)),
        trace: Some("Traces".into()),
        pmix_library: Some("/Opt/libpmix.so.2".into()),
        driver_options: BTreeMap::new(),
    };
    settings.check().unwrap();
    let vars = settings
        .list()
        .into_iter()
        .filter_map(|s| Some((s.name, s.value?)));
    let (mut read, warnings) = Settings::from_vars(vars).unwrap();
    read.driver_options.clear();
    assert_eq!((read, warnings), (settings, vec![]));
}

#[test]
fn values_set_in_code_are_checked() {
    let refused = |change: fn(&mut Settings)| {
        let mut settings = Settings::default();
        change(&mut settings);
        settings.check().unwrap_err().name
    };
    Settings::default().check().unwrap();
    assert_eq!(refused(|s| s.ring_size = Some(1000)), "TAGLANE_RING_SIZE");
    assert_eq!(refused(|s| s.linger = Duration::MAX), "TAGLANE_LINGER");
    assert_eq!(
        refused(|s| s.stall_report = Some(Duration::ZERO)),
        "TAGLANE_STALL_REPORT"
    );
    assert_eq!(
        refused(|s| s.transports = Some(vec!["SHM".into()])),
        "TAGLANE_TRANSPORTS"
    );
    assert_eq!(
        refused(|s| s.transports = Some(vec!["shm,ucx".into()])),
        "TAGLANE_TRANSPORTS"
    );
    assert_eq!(
        refused(|s| s.driver_options = [("LIB".into(), "x".into())].into()),
        "LIB"
    );
}
