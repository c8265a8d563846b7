//! `taglane bench`: its cases run and are named. Their figures are not judged here.

mod common;

use common::{finish, taglane};
use serde_json::Value;

fn names(json: &str) -> Vec<String> {
    let figures: Value = serde_json::from_str(json).unwrap();
    let figures = figures.as_object().unwrap();
    assert!(figures.values().all(|ns| ns.as_f64().unwrap() > 0.0));
    figures.keys().cloned().collect()
}

#[test]
fn prefixes_choose_cases_and_json_is_one_object() {
    let args = ["bench", "--json", "stream", "persistent-64", "any", "ring"];
    let run = finish(&mut taglane(&args));
    assert_eq!((run.code, &*run.stderr), (Some(0), ""));
    let expected = [
        "stream-8",
        "stream-4k",
        "persistent-64",
        "anysource-16k",
        "ring-8ranks",
    ];
    assert_eq!(names(&run.stdout), expected);
}

#[test]
fn the_cases_on_futures_run_with_no_runtime() {
    let args = ["bench", "--json", "async-pingpong", "shared-stream"];
    let run = finish(&mut taglane(&args));
    assert_eq!((run.code, &*run.stderr), (Some(0), ""));
    assert_eq!(names(&run.stdout), ["async-pingpong-8", "shared-stream-8"]);
}

#[test]
fn it_joins_the_job_that_launched_it() {
    let this = env!("CARGO_BIN_EXE_taglane");
    let run = finish(&mut taglane(&[
        "run",
        "-n",
        "3",
        "--",
        this,
        "bench",
        "pingpong-64k",
    ]));
    assert_eq!(run.code, Some(0), "{run:?}");
    let lines: Vec<_> = run.stdout.lines().collect();
    assert!(
        lines.len() == 2 && lines[1].starts_with("pingpong-64k"),
        "{run:?}"
    );

    let run = finish(&mut taglane(&["run", "-n", "1", "--", this, "bench"]));
    assert!(
        run.code == Some(1) && run.stderr.contains("needs 2 ranks"),
        "{run:?}"
    );
}

#[test]
fn an_unknown_prefix_lists_the_cases() {
    let run = finish(&mut taglane(&["bench", "pong"]));
    assert!(
        run.code == Some(1) && run.stderr.contains("pingpong-8, "),
        "{run:?}"
    );
}
