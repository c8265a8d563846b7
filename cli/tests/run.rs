//! `taglane run` as a launcher of ordinary programs.
//!
//! Ranks that must be ended sleep for longer than the deadline while they hold the output open, so
//! a survivor fails the test.

mod common;

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use common::{eventually, finish, start, taglane};

fn shell(options: &[&str], script: &str) -> Command {
    let mut command = taglane(&["run"]);
    command.args(options).args(["--", "sh", "-c", script]);
    command
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

fn kill(signal: &str, pid: impl ToString) {
    let script = format!("kill -{signal} {}", pid.to_string());
    assert!(
        Command::new("sh")
            .args(["-c", &script])
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn ranks_know_their_place_and_their_output_is_passed_on() {
    let script = "echo $TAGLANE_RANK/$TAGLANE_SIZE; echo e$TAGLANE_RANK >&2";
    let job = finish(&mut shell(&["-n", "3"], script));
    assert_eq!(job.code, Some(0), "{job:?}");
    assert_eq!(sorted(&job.stdout), ["0/3", "1/3", "2/3"]);
    assert_eq!(sorted(&job.stderr), ["e0", "e1", "e2"]);
}

#[test]
fn options_after_the_program_are_its_own() {
    let job = finish(&mut taglane(&[
        "run", "-n", "1", "echo", "a", "--bind", "-n", "2",
    ]));
    assert_eq!(job.stdout, "a --bind -n 2\n");
}

#[test]
fn only_rank_zero_reads_the_input() {
    let mut job = start(&mut shell(&["-n", "2"], "echo $TAGLANE_RANK:$(cat)"));
    assert_eq!(job.line(), "1:");
    job.child
        .stdin
        .as_mut()
        .unwrap()
        .write_all(b"input")
        .unwrap();
    assert_eq!(job.finish().stdout, "0:input\n");
}

#[test]
fn a_failing_rank_is_named_and_the_rest_are_ended() {
    let script = "[ $TAGLANE_RANK = 1 ] && exit 7; sleep 100; true";
    let job = finish(&mut shell(&["-n", "3"], script));
    assert_eq!(job.code, Some(7));
    let expected = "taglane: rank 1 exited with code 7\n\
                    taglane: ending the 2 ranks that are still running\n";
    assert_eq!(job.stderr, expected);
}

#[test]
fn a_killed_rank_is_named_and_one_that_ignores_sigterm_is_ended_too() {
    let script = "trap '' TERM; echo $$; exec sleep 100";
    let job = start(&mut shell(&["-n", "2"], script));
    let pids = [job.line(), job.line()];
    kill("KILL", &pids[0]);
    let job = job.finish();
    assert_eq!(job.code, Some(137));
    assert_eq!(
        job.stderr
            .matches("was killed by signal 9 (SIGKILL)")
            .count(),
        1,
        "{job:?}"
    );
    assert!(!Path::new("/proc").join(&pids[1]).exists());
}

#[test]
fn keep_going_leaves_the_others_running() {
    let script = "[ $TAGLANE_RANK = 1 ] && exit 3; sleep 1; echo done";
    let job = finish(&mut shell(&["-n", "2", "--keep-going"], script));
    assert_eq!((job.code, &*job.stdout), (Some(3), "done\n"));
    assert_eq!(job.stderr, "taglane: rank 1 exited with code 3\n");
}

#[test]
fn signals_are_passed_on() {
    let script = "trap 'echo usr1' USR1; trap 'echo term; exit 0' TERM; echo ready
                  while true; do sleep 0.05 & wait; done";
    let job = start(&mut shell(&["-n", "2"], script));
    for (expected, next) in [
        ("ready", Some("USR1")),
        ("usr1", Some("TERM")),
        ("term", None),
    ] {
        assert_eq!([job.line(), job.line()], [expected; 2]);
        next.inspect(|signal| kill(signal, job.child.id()));
    }
    assert_eq!(job.finish().code, Some(0));
}

/// Each rank names the signals that it gets, and rank 1 leaves the process group. The SIGUSR2 after
/// each signal is passed on behind any copy of that.
#[test]
fn a_signal_arrives_once_whoever_it_was_sent_to() {
    let count = "
import os, signal
signals = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, signals | {signal.SIGUSR2})
if os.environ['TAGLANE_RANK'] == '1':
    os.setpgid(0, 0)
os.write(1, b'%d\\n' % os.getppid())
while True:
    number = signal.sigwait(signals | {signal.SIGUSR2})
    os.write(1, b'%s\\n' % signal.Signals(number).name.encode())
";
    let mut command = Command::new("env");
    command.args(["--default-signal", env!("CARGO_BIN_EXE_taglane")]);
    command.args(["run", "-n", "2", "--", "python3", "-c", count]);
    let job = start(command.process_group(0));
    let (launcher, [supervisor, _]) = (job.child.id(), [job.line(), job.line()]);
    let targets = [format!("-{launcher}"), format!("{launcher} {supervisor}")];
    for target in targets {
        for name in ["HUP", "INT", "QUIT", "TERM", "USR1"] {
            for (name, target) in [(name, &target), ("USR2", &launcher.to_string())] {
                kill(name, target);
                assert_eq!(
                    [job.line(), job.line()],
                    [0; 2].map(|_| format!("SIG{name}"))
                );
            }
        }
    }
}

#[test]
fn no_descendant_survives_a_killed_launcher() {
    let script = "trap '' TERM; setsid sleep 100 & echo $!; wait";
    let mut job = start(&mut shell(&["-n", "2"], script));
    let pids = [job.line(), job.line()];
    job.child.kill().unwrap();
    job.finish();
    for pid in pids {
        eventually("it is gone", || !Path::new("/proc").join(&pid).exists());
    }
}

#[test]
fn no_rank_survives_a_killed_supervisor() {
    let job = start(&mut shell(&["-n", "2"], "echo $PPID; exec sleep 100"));
    let supervisor = [job.line(), job.line()];
    kill("KILL", &supervisor[0]);
    let job = job.finish();
    assert_eq!(job.code, Some(137));
    assert!(job.stderr.contains("supervisor was killed"), "{job:?}");
}

#[test]
fn no_descendant_survives_a_killed_supervisor() {
    let job = start(&mut shell(
        &["-n", "1"],
        "setsid sleep 100 & echo $PPID; wait",
    ));
    kill("KILL", job.line());
    assert_eq!(job.finish().code, Some(137));
}

#[test]
fn what_ranks_leave_running_is_ended() {
    let job = finish(&mut shell(&["-n", "2"], "sleep 100 &"));
    assert_eq!((job.code, &*job.stderr), (Some(0), ""));
}

#[test]
fn bind_gives_each_rank_a_cpu_of_its_own() {
    let ranks = std::thread::available_parallelism().unwrap().get().min(4);
    let script = "sed -n 's/^Cpus_allowed_list:\\s*//p' /proc/self/status";
    let job = finish(&mut shell(&["-n", &ranks.to_string(), "--bind"], script));
    let mut cpus = sorted(&job.stdout);
    cpus.dedup();
    assert_eq!(cpus.len(), ranks, "{job:?}");
    assert!(cpus.iter().all(|cpu| cpu.parse::<u32>().is_ok()), "{job:?}");
}

#[test]
fn bad_requests_are_refused_once() {
    let job = finish(&mut taglane(&["run", "-n", "4", "/no/such/program"]));
    assert_eq!(
        (job.code, job.stderr.matches("/no/such/program").count()),
        (Some(127), 1)
    );

    let job = finish(shell(&["-n", "4"], "echo ran").env("TAGLANE_SPIN", "fast"));
    assert_eq!((job.code, &*job.stdout), (Some(1), ""));
    assert_eq!(job.stderr.matches("TAGLANE_SPIN").count(), 1);

    assert_eq!(finish(&mut shell(&["-n", "0"], "true")).code, Some(2));
}
