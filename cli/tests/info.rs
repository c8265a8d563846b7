//! `taglane info`, and the manual's table of settings.

mod common;

use std::fmt::Write;

use common::{finish, taglane};
use serde_json::Value;
use taglane::Settings;
use taglane_transports::DRIVERS;

#[test]
fn json_has_every_transport_limit_and_setting() {
    let vars = [
        ("TAGLANE_EAGER_LIMIT", " 64k"),
        ("TAGLANE_TRANSPORTS", "SHM"),
    ];
    let info = finish(taglane(&["info", "--json"]).envs(vars));
    assert_eq!(info.code, Some(0), "{info:?}");
    let info: Value = serde_json::from_str(&info.stdout).unwrap();

    let transports = info["transports"].as_array().unwrap();
    assert_eq!(transports.len(), DRIVERS.len() + 1);
    for transport in transports {
        let built_in = transport["name"] == "self" || transport["name"] == "shm";
        assert_eq!(transport["allowed"], built_in);
        if built_in || transport["usable"] == true {
            assert!(
                transport["capabilities"]["rails"].as_u64() >= Some(1),
                "{transport}"
            );
        } else {
            assert!(!transport["reason"].as_str().unwrap().is_empty());
        }
    }
    assert_eq!(info["limits"]["max_tag"], 8_388_607);
    assert_eq!(info["limits"]["max_lane_depth"], 4096);
    assert_eq!(info["settings"]["TAGLANE_EAGER_LIMIT"]["value"], "64KiB");
    for setting in Settings::default().list() {
        assert_eq!(info["settings"][setting.name]["help"], setting.help);
    }
}

#[test]
fn text_says_why_not_and_warns_once_of_a_misspelt_name() {
    let vars = [
        ("TAGLANE_STAT", "1"),
        ("TAGLANE_UCX_LIB", "/no/such/libucp.so"),
    ];
    let info = finish(taglane(&["info"]).envs(vars));
    assert_eq!(info.code, Some(0), "{info:?}");
    let ucx = info
        .stdout
        .lines()
        .find(|line| line.starts_with("  ucx "))
        .unwrap();
    assert!(ucx.contains("not usable: "), "{ucx}");
    assert!(info.stdout.contains("TAGLANE_SPIN = 50us"));
    assert_eq!(
        info.stderr.matches("did you mean TAGLANE_STATS?").count(),
        1
    );
}

#[test]
fn a_bad_setting_is_an_error() {
    let info = finish(taglane(&["info"]).env("TAGLANE_RING_SIZE", "3k"));
    assert_eq!(info.code, Some(1));
    assert!(info.stderr.contains("TAGLANE_RING_SIZE") && info.stderr.contains("power of two"));
}

#[test]
fn the_manual_lists_every_setting() {
    const HEADER: &str = "| Variable | Default | Accepts | Meaning |\n|---|---|---|---|\n";
    let mut table = HEADER.to_owned();
    for setting in Settings::default().list() {
        let default = setting
            .value
            .map_or("unset".into(), |value| format!("`{value}`"));
        let (name, accepts, help) = (setting.name, setting.accepts, setting.help);
        writeln!(table, "| `{name}` | {default} | {accepts} | {help} |").unwrap();
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (before, rest) = page.split_once(HEADER).unwrap();
    let expected = format!("{before}{table}{}", &rest[rest.find("\n#").unwrap()..]);
    if std::env::var_os("TAGLANE_TEST_BLESS").is_some() {
        std::fs::write(path, expected).unwrap();
    } else {
        assert!(
            page == expected,
            "docs/settings.md is out of date: run `make settings-doc`"
        );
    }
}

#[test]
fn the_manual_gives_every_limit() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/limits.md");
    let page = std::fs::read_to_string(path).unwrap().replace(',', "");
    for (name, value) in taglane::raw::LIMITS {
        assert!(page.contains(&format!(" {value} ")), "{name} is {value}");
    }
}

#[test]
fn the_manual_page_and_the_completions_know_every_command_and_setting() {
    let page = finish(&mut taglane(&["manual"])).stdout;
    for setting in Settings::default().list() {
        assert!(page.contains(setting.name), "{} is missing", setting.name);
    }
    let dir = concat!(env!("CARGO_TARGET_TMPDIR"), "/manual");
    let _ = std::fs::remove_dir_all(dir);
    assert_eq!(
        finish(&mut taglane(&["manual", "--dir", dir])).code,
        Some(0)
    );
    let run = std::fs::read_to_string(format!("{dir}/taglane-run.1")).unwrap();
    assert!(run.contains("keep\\-going") && !run.contains("supervise"));
    for shell in ["bash", "ZSH", "fish"] {
        let script = finish(&mut taglane(&["completions", shell])).stdout;
        assert!(script.contains("mpirun") && script.contains("keep-going"));
    }
    let refused = finish(&mut taglane(&["manual", "--dir", "/dev/null/pages"]));
    assert!(refused.stderr.contains("cannot write /dev/null/pages"));
}
