//! The `Launched` bootstrap under `taglane run`. This test binary is its own rank program.

mod common;

use common::{Finished, finish, taglane};
use taglane::bootstrap::{Bootstrap, Launched};

/// Runs `script` as each rank. Its `"$@"` runs the `rank` test below.
fn job(ranks: &str, script: &str) -> Finished {
    let mut command = taglane(&[
        "run",
        "-n",
        ranks,
        "--keep-going",
        "bash",
        "-c",
        script,
        "bash",
    ]);
    command.arg(std::env::current_exe().unwrap());
    finish(command.args(["--exact", "rank", "--nocapture"]))
}

#[test]
fn rank() {
    if std::env::var_os("TAGLANE_RANK").is_none() {
        assert!(Launched::from_env().unwrap().is_none());
        return;
    }
    // The last pieces are larger than a socket's buffer.
    for unit in [0, 1, 100_000] {
        let mut launched = Launched::from_env().unwrap().unwrap();
        for round in 0..2 {
            let piece = |rank: u32| vec![rank as u8 + round; unit * (rank as usize % 4)];
            let pieces = launched.all_gather(&piece(launched.rank())).unwrap();
            assert!(pieces.into_iter().eq((0..launched.size()).map(piece)));
        }
    }
    println!("gathered");
}

#[test]
fn ranks_gather_through_a_wrapper_and_in_one_program_after_another() {
    let job = job(
        "5",
        r#"exec 3>&1 4>&1 5>&1 6>&1 7>&1 8>&1 9>&1; "$@" && "$@" && true"#,
    );
    assert_eq!(
        (job.code, job.stdout.matches("gathered").count()),
        (Some(0), 10),
        "{job:?}"
    );
}

#[test]
fn a_rank_that_exits_without_joining_fails_the_others() {
    // Its child keeps the socket open.
    let job = job(
        "3",
        r#"if [ $TAGLANE_RANK = 2 ]; then sleep 100 & else "$@"; fi"#,
    );
    assert_eq!(job.code, Some(101));
    assert_eq!(
        job.stderr.matches("rank 2 left without joining").count(),
        2,
        "{job:?}"
    );
}

#[test]
fn a_closed_or_replaced_descriptor_is_an_error() {
    for redirect in [">&-", ">/dev/null"] {
        let job = job(
            "1",
            &format!(r#"eval "exec ${{TAGLANE_BOOTSTRAP%%:*}}{redirect}"; "$@""#),
        );
        assert_eq!(job.code, Some(101));
        assert!(job.stderr.contains("did not inherit the socket"), "{job:?}");
    }
}
