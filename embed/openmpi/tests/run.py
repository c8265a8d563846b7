"""Run MPI programs over the component: run.py TAGLANE [TEST-PREFIX...]

TAGLANE is the command's executable. `make test-openmpi` builds what this needs and runs it, and
`make test-openmpi5` does so for Open MPI 5.0.
"""

import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import joining
import version5
from jobs import (
    CASES,
    COMPONENT,
    COMPONENTS,
    HERE,
    JOB,
    NO_BTL,
    OPENMPI5,
    PYTHON,
    TAGLANE,
    TRANSPORTS,
    WINDOW_BTLS,
    assert_carried,
    by_hand,
    cases,
    execute,
    mpi4py_tests,
    packaged,
    refused,
)

NO_COLL = [*NO_BTL, "--mca", "coll", "^taglane"]

MESSAGES = [
    "send_modes",
    "synchronous_sends_wait",
    "persistent_modes",
    "bsend_accounting",
    "probes",
    "cancel_sends",
    "cancel_buffered_sends",
    "cancel_receives",
    "null_process",
    "completion_calls",
    "fortran_handles",
    "to_itself",
]
ERRORS = ["truncation", "truncated_persistent_receives_restart", "error_handlers", "largest_tag"]
DATATYPES = ["resized_type", "scattered_types", "random_types", "bottom", "freed_while_pending"]
DATATYPES += ["shaped_types"]
FREED_TOGETHER = "requests_freed_together_release_their_communicators"
SHORTCUTS = [
    "sends_that_have_ended",
    "started_sends_keep_their_order",
    "failed_start_strands_no_send",
    "cancel_to_itself",
    "some_reports_the_receive_of_a_send_to_itself",
    "messages_taken_from_the_ring_keep_their_order",
    FREED_TOGETHER,
]
PAIRS = MESSAGES + ERRORS + DATATYPES + SHORTCUTS
RUNTIME = [
    "wildcard_beside_neighbors",
    "blocking_calls_drive_collectives",
    "collectives",
    "intercommunicators",
    "contexts_are_reused",
    "files",
    "ports_within_a_job",
]
COLLECTIVES = [
    "predefined_reductions",
    "user_reductions",
    "sums_are_reproducible",
    "members_differ_in_datatypes",
    "long_collectives",
    "scatter_leaves_its_input_alone",
    "gathered_blocks_may_overlap",
    "barriers_wait_for_all",
    "collectives_overlap",
    "collectives_during_a_duplication",
]
ATOMICS = [
    "fetches_between_fences",
    "many_swaps_in_one_epoch",
    "accumulates_with_long_datatypes",
    "short_accumulates_follow_a_long_one",
]
OVERLAP = [
    "unconnected_bsends_free_their_room",
    "short_sends_arrive_alone",
    "one_face_arrives_alone",
    "tests_at_both_ends_move_a_message",
    "both_send_before_receiving",
    "a_throttle_ends_with_the_flood",
]
# These need gets that their target takes no part in, which TCP lacks.
FETCHED = ["faces_arrive_alone", "faces_with_gaps_arrive_alone"]
NEVER_BUSY = {"UTOFU_MODEL_BUSY": "0"}
ON_SHM = [*OVERLAP, *FETCHED, "one_test_fetches_a_message", "a_long_burst_arrives_alone"]
ALLOCATIONS = ["allocations_carry_messages", "allocations_serve_windows", "allocations_and_fork"]
THREADS = ["threads_exchange", "pollers_starve_no_sender", FREED_TOGETHER]


windowed = partial(cases, flags=WINDOW_BTLS)


def random_programs(ranks, transport):
    ours = cases(ranks, ["random_programs"], transport)
    code, theirs = execute(["mpirun", "-n", ranks, "--mca", "pml", "ob1", CASES, "random_programs"])
    assert code == 0 and "taglane stats" not in theirs, theirs
    digests = [re.findall(r"seed \d+ digest \w+", output) for output in (ours, theirs)]
    assert len(digests[0]) == 25 and digests[0] == digests[1], f"{ours}\n{theirs}"


def mpi4py(ranks, transport, pattern="p2p_|request|status|threads|cco_|comm", least=614):
    command = [*NO_BTL, PYTHON, mpi4py_tests(), "--no-builddir", "-i", f"^test_({pattern})"]
    output = packaged(ranks, command, transport)
    counts = [int(count) for count in re.findall(r"Ran (\d+) tests", output)]
    assert len(counts) == ranks and min(counts) >= least, output


def mpi4py_windows_and_files():
    """Without threads, so that osc/pt2pt makes the windows. The suite skips them if it cannot."""
    command = [*WINDOW_BTLS, PYTHON, mpi4py_tests(), "--no-builddir", "--no-threads", "-v"]
    output = packaged(2, [*command, "-i", "^test_(rma|win|io|file|grequest)"])
    assert "TestRMAWorld" in output and "skipped 'mpi-rma" not in output, output


def netpipe(*flags):
    output = packaged(2, [*NO_BTL, "NPopenmpi", "-i", "-n", "5", "-u", "4194304", *flags])
    assert output.count("Integrity check passed") > 30 and "failed" not in output, output


def singleton():
    code, output = execute([CASES, "to_itself", "null_process", "collectives"], by_hand())
    assert code == 0 and "finished collectives" in output, output
    assert_carried(output, 1, "self")


def two_hosts():
    """Each host is a set of namespaces that shared memory cannot cross. No transport is named.

    Each runs a program of its own, and both programs must get the settings.
    """
    program = [CASES, "collectives", *COLLECTIVES, "windows"]
    first = ["--host", "first:2", "-n", 2, *program]
    second = ["--host", "second", "-n", 1, *program]
    flags = ["--leave-session-attached", *WINDOW_BTLS]
    env = {
        "OMPI_MCA_plm_rsh_agent": str(HERE / "enter-host.sh"),
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "OMPI_MCA_if_base_do_not_resolve": "1",
        "UCX_TLS": "tcp,self",
        "TAGLANE_OFI_PROVIDER": "tcp",
    }
    if OPENMPI5:
        env = {name.replace("OMPI_MCA_plm_rsh", "PRTE_MCA_plm_ssh"): env[name] for name in env}
        del env["OMPI_MCA_if_base_do_not_resolve"]
    code, output = execute([TAGLANE, "mpirun", *flags, *first, ":", *second], env)
    assert code == 0 and "finished windows" in output, output
    assert_carried(output, 2, "shm")
    assert_carried(output, 3, "ucx")


def containers() -> None:
    """Ranks of one host that cannot share memory fall to a network. No transport is named."""
    command = [*NO_BTL, "unshare", "--user", "--map-root-user", "--ipc", CASES, "collectives"]
    env = {"UCX_TLS": "tcp,self", "TAGLANE_OFI_PROVIDER": "tcp"}
    code, output = execute([TAGLANE, "mpirun", "-n", 3, *command], env)
    assert code == 0 and "finished collectives" in output, output
    assert_carried(output, 3, "ucx")


def messages_of(output: str) -> int:
    """How many messages rank 0 received over shared memory."""
    return int(re.findall(r"rank=0 transport=shm .*received_messages=(\d+)", output)[0])


def coll_selection() -> None:
    """The coll component is on with our PML unless it is excluded, and stays out of ob1's way."""
    assert messages_of(cases(2, ["thousands_of_collectives"])) < 300
    assert messages_of(cases(2, ["thousands_of_collectives"], flags=NO_COLL)) > 2000
    command = ["mpirun", "-n", 2, CASES, "thousands_of_collectives"]
    code, output = execute(command, by_hand() | {"OMPI_MCA_pml": "ob1"})
    assert code == 0 and "finished" in output and "taglane" not in output, output


def coll_mismatch() -> None:
    output = cases(2, ["members_disagree"])
    assert "(16 bytes, sum of i64)" in output and "must give the same length" in output, output


def stall_report(*flags):
    output = cases(2, [*flags, "late_message"], env={"TAGLANE_STALL_REPORT": "300ms"})
    assert re.search(r"waiting for.*tag 7", output) and "tag 8" in output, output


def trace(*flags: str) -> None:
    """Every message of the job has both ends of its arrow, on the right ranks."""
    with tempfile.TemporaryDirectory() as folder:
        cases(2, [*flags, "sends_that_have_ended", "send_modes"], env={"TAGLANE_TRACE": folder})
        code, output = execute([TAGLANE, "trace", folder])
        assert code == 0, output
        events = json.loads(Path(folder, "trace.json").read_text())
    starts = {event["bind_id"]: event for event in events if event.get("flow_out")}
    ends = {event["bind_id"]: event for event in events if event.get("flow_in")}
    assert starts.keys() == ends.keys(), starts.keys() ^ ends.keys()
    for arrow, start in starts.items():
        assert start["args"] == ends[arrow]["args"] and start["pid"] != ends[arrow]["pid"], start
    largest = [start for start in starts.values() if start["args"]["bytes"] == 3 << 20]
    assert sorted(start["args"]["tag"] for start in largest) == sorted([*range(8)] * 2), largest


def finalize(case: str, transport: str) -> None:
    """Also when Open MPI is asked to leave out the barrier of MPI_Finalize."""
    for skip in "01":
        env = {"OMPI_MCA_async_mpi_finalize": skip, "TAGLANE_LINGER": "200ms"}
        output = cases(3, [case], transport, env=env)
        assert "taglane: " not in output, output


def thread_levels() -> None:
    """Only MPI_THREAD_MULTIPLE pays for the lock."""
    verbose = {"OMPI_MCA_pml_base_verbose": "10"}
    names = ["--serialized", "threads_take_turns", *RUNTIME, "windows"]
    output = windowed(2, names, env=verbose)
    assert output.count("calls take no lock") == 2, output
    output = cases(2, ["--threads", "threads_take_turns"], env=verbose)
    assert output.count("calls take a lock") == 2, output


def peer_dies() -> None:
    """Without --enable-recovery, mpirun would end the survivors itself."""
    command = [TAGLANE, "mpirun", "--enable-recovery", "-n", 3, *NO_BTL, CASES, "peer_dies"]
    output = execute(command)[1]
    for line in ("taglane: rank 0: rank 1 is gone", "rank 0 carried on", "rank 2 carried on"):
        assert line in output, output


def blames_the_dead(case: str, transport: str) -> None:
    """A shell holds back the news of the death, so that the survivors learn of it first."""
    late = ["sh", "-c", '"$0" "$1"; sleep 0.7; kill -KILL $$', CASES, case]
    command = [TAGLANE, "mpirun", *NO_BTL, "-n", 2, CASES, case, ":", "-n", 1, *late]
    code, output = execute(command, TRANSPORTS[transport])
    assert code == 128 + signal.SIGKILL, f"exit code {code}\n{output}"
    assert re.search(r"process rank 2 .*\s+on\s+signal 9", output), output


def fatal_truncation() -> None:
    sizes = "with tag 1 does not fit a buffer of 4 bytes"
    error = 'fatal error in MPI_Sendrecv on communicator "MPI_COMM_WORLD": MPI_ERR_TRUNCATE'
    refused([*JOB, "fatal_truncation"], "a message of 8 bytes from rank", sizes, error)


def other_layouts() -> None:
    for name in ("opal_convertor_t", "ompi_communicator_t"):
        env = {"GROWN_CLASS": f"{name}_class"}
        refused([*JOB, "scattered_types"], "built for another Open MPI", name, env=env)


def bad_setting():
    env = by_hand() | {"TAGLANE_RING_SIZE": "3k"}
    complaint = 'TAGLANE_RING_SIZE="3k" is not valid'
    refused(["mpirun", "-n", 2, CASES], "cannot start", complaint, env=env)
    refused([TAGLANE, "mpirun", "-n", 2, CASES], complaint, env={"TAGLANE_RING_SIZE": "3k"})


def installed_copy():
    with tempfile.TemporaryDirectory() as prefix:
        for folder in ("bin", "lib/taglane"):
            Path(prefix, folder).mkdir(parents=True)
        command = [shutil.copy(TAGLANE, f"{prefix}/bin"), "mpirun", "-n", 2, CASES, "collectives"]
        refused(command, f"{prefix}/lib/taglane", "make openmpi")
        for file in COMPONENTS:
            shutil.copy(file, f"{prefix}/lib/taglane", follow_symlinks=False)
        code, output = execute([*command, "allocations_are_shared"])
        assert code == 0, output
        assert_carried(output, 2, "shm")


def other_versions():
    with tempfile.TemporaryDirectory() as folder:
        mpicc, ompi_info = Path(folder, "mpicc"), Path(folder, "ompi_info")
        for version in ("4.1.0", "4.1.1", "6.0.0"):
            mpicc.write_text(f"#!/bin/sh\necho 'mpicc: Open MPI {version} (Language: C)'\n")
            ompi_info.write_text(f"#!/bin/sh\necho 'Open MPI v{version}'\n")
            mpicc.chmod(0o755)
            ompi_info.chmod(0o755)
            complaint = f"Open MPI {version} is not supported"
            refused([HERE.parent / "check-version.sh", mpicc], complaint)
            refused(["env", f"PATH={folder}", *JOB], f"Open MPI {version} is first on the PATH")


def one_export():
    symbols = execute(["nm", "--dynamic", "--defined-only", COMPONENT])[1].split()[2::3]
    assert symbols == sorted(f"{file.stem}_component" for file in COMPONENTS), symbols


def no_setenv() -> None:
    """These calls race with getenv in Open MPI's own threads, which then crash."""
    imports = execute(["nm", "--dynamic", "--undefined-only", COMPONENT])[1]
    assert " getenv" in imports and not re.search(r" (set|unset|put|clear)env", imports), imports


ADAPT = [*NO_BTL, "--mca", "coll_adapt_priority", "100"]
UNCHECKED = [*NO_BTL, "--mca", "mpi_param_check", "0"]
TIGHT = {"TAGLANE_EAGER_LIMIT": "100", "TAGLANE_RING_SIZE": "16k"}
NO_EAGER = {"TAGLANE_EAGER_LIMIT": "0"}
ONE_CORE = [*WINDOW_BTLS, "taskset", "-c", min(os.sched_getaffinity(0))]
NO_MPOOL = [*NO_BTL, "--mca", "mpool", "^taglane"]
OSC_UCX = [*NO_BTL, "--mca", "osc", "ucx", "-x", "UCX_TLS=tcp,self"]
# 5.0 would take UCX only for a fast network.
OSC_UCX += ["--mca", "opal_common_ucx_tls", "any", "--mca", "opal_common_ucx_devices", "any"]

TESTS = {
    **{f"pairs-{name}": partial(cases, 2, [*PAIRS, "leftovers"], name) for name in TRANSPORTS},
    "pairs-locked": partial(cases, 2, ["--threads", *PAIRS, "leftovers"]),
    "pairs-small-rings": partial(cases, 2, ["send_modes", "truncation", *DATATYPES], env=TIGHT),
    "cancel-short-sends": partial(cases, 2, ["cancel_short_sends"], env=NO_EAGER),
    "unchecked-arguments": partial(cases, 2, ["largest_tag"], flags=UNCHECKED),
    "runtime-no-btl": partial(windowed, 3, [*RUNTIME, "windows"]),
    "runtime-default-btls": partial(cases, 4, [*RUNTIME, "windows"], flags=[]),
    "runtime-ucx": partial(windowed, 3, [*RUNTIME, "windows"], "ucx"),
    "runtime-no-coll": partial(cases, 3, RUNTIME, flags=NO_COLL),
    "coll-2": partial(cases, 2, [*COLLECTIVES, "many_communicators"]),
    "coll-5": partial(cases, 5, COLLECTIVES),
    "coll-ucx": partial(cases, 3, COLLECTIVES, "ucx"),
    "coll-locked": partial(cases, 3, ["--threads", *COLLECTIVES, "threads_call_collectives"]),
    "coll-selection": coll_selection,
    "coll-mismatch": coll_mismatch,
    "runtime-locked": partial(cases, 3, ["--threads", *RUNTIME]),
    **{f"atomics-{name}": partial(windowed, 2, ATOMICS, name) for name in ("shm", "ucx", "ofi")},
    "atomics-no-eager": partial(windowed, 2, ATOMICS, env=NO_EAGER),
    "atomics-freed-windows": partial(
        cases, 2, ["windows_end_with_their_acks"], flags=ONE_CORE, env=NO_EAGER
    ),
    "first-sends-ucx": partial(cases, 3, ["first_sends_end_locally"], "ucx", joining.UNCONNECTED),
    "first-sends-ofi": partial(cases, 3, ["first_sends_end_locally"], "ofi", joining.UNCONNECTED),
    **{
        f"overlap-{ranks}-{name}": partial(cases, ranks, names, name)
        for ranks in (2, 34)
        for name, names in (("shm", ON_SHM), ("ucx", OVERLAP), ("ofi", OVERLAP))
    },
    "overlap-2-utofu-model": partial(cases, 2, FETCHED[1:], "utofu", env=NEVER_BUSY),
    "allocations": partial(
        cases,
        2,
        ["allocations_are_shared", *ALLOCATIONS, "allocations_outlive_finalize"],
        flags=[],
        env={"TAGLANE_SHM_CMA": "off"},
    ),
    "allocations-locked": partial(cases, 2, ["--threads", "threads_allocate"]),
    "allocations-ucx": partial(windowed, 2, ["allocations_are_private", *ALLOCATIONS], "ucx"),
    "allocations-off": partial(cases, 2, ["allocations_are_private"], flags=NO_MPOOL),
    "overlap-windows": partial(windowed, 2, ["calls_that_never_wait_serve_windows"]),
    "passive-target": partial(cases, 2, ["passive_target_stays_awake"], flags=OSC_UCX),
    "callbacks": partial(cases, 3, ["collectives"], flags=ADAPT),
    "callbacks-locked": partial(cases, 3, ["--threads", "collectives"], flags=ADAPT),
    "rolling-tags": partial(cases, 2, ["wildcard_beside_rolling_tags"], flags=NO_COLL),
    "contexts-run-out": partial(cases, 2, ["contexts_run_out"]),
    "threads-shm": partial(cases, 2, ["--threads", *THREADS]),
    "threads-levels": thread_levels,
    "threads-ucx": partial(cases, 2, ["--threads", *THREADS], "ucx"),
    "sleep": partial(cases, 2, ["duplication_stays_awake", "blocked_calls_sleep"], flags=[]),
    "sleep-locked": partial(cases, 2, ["--threads", "blocked_calls_sleep"], flags=[]),
    "wake-shm": partial(cases, 2, ["--threads", "threads_wake_each_other"]),
    "wake-ucx": partial(cases, 2, ["--threads", "threads_wake_each_other"], "ucx"),
    "random-2-shm": partial(random_programs, 2, "shm"),
    "random-5-shm": partial(random_programs, 5, "shm"),
    "random-3-ofi": partial(random_programs, 3, "ofi"),
    "netpipe": netpipe,
    "netpipe-preposted-any-source": partial(netpipe, "-a", "-z"),
    "mpi4py-2-shm": partial(mpi4py, 2, "shm"),
    "mpi4py-3-shm": partial(mpi4py, 3, "shm"),
    "mpi4py-2-ucx": partial(mpi4py, 2, "ucx"),
    "mpi4py-2-ofi": partial(mpi4py, 2, "ofi"),
    "mpi4py-2-utofu-model": partial(mpi4py, 2, "utofu", "p2p_", 100),
    "mpi4py-2-ugni-model": partial(mpi4py, 2, "ugni", "p2p_", 100),
    "mpi4py-windows-and-files": mpi4py_windows_and_files,
    "singleton": singleton,
    "two-hosts": two_hosts,
    "containers": containers,
    "stall-report": stall_report,
    "stall-report-locked": partial(stall_report, "--threads"),
    "trace": trace,
    "trace-locked": partial(trace, "--threads"),
    "finalize-first-shm": partial(finalize, "others_finalize_first", "shm"),
    "finalize-first-ucx": partial(finalize, "others_finalize_first", "ucx"),
    "finalize-freed-sends": partial(finalize, "freed_sends_outlive_finalize", "shm"),
    "peer-dies": peer_dies,
    "blame-fatal-shm": partial(blames_the_dead, "death_is_fatal", "shm"),
    "blame-handled-ofi": partial(blames_the_dead, "death_is_handled", "ofi"),
    "fatal-truncation": fatal_truncation,
    "fatal-window": partial(
        refused, [*JOB, "fatal_window_error"], 'MPI_Win_lock on window "cells"'
    ),
    "fatal-file": partial(refused, [*JOB, "fatal_file_error"], 'MPI_File_set_size on file "data"'),
    **joining.TESTS,
    "bad-setting": bad_setting,
    "installed-copy": installed_copy,
    "other-versions": other_versions,
    "other-layouts": other_layouts,
    "one-export": one_export,
    "no-setenv": no_setenv,
}


# These fill the machine, and those after them hardly use it. The others run one for each core.
ALONE = ("threads", "overlap-34")
ASIDE = ("meet-", "finalize-", "stall-", "blame-")


def fails(name: str) -> bool:
    start, verdict = time.monotonic(), "ok"
    try:
        TESTS[name]()
    except AssertionError as error:
        verdict = f"FAILED\n{str(error)[-4000:]}"
    print(f"openmpi {name} ({time.monotonic() - start:.1f} s) ... {verdict}\n", end="", flush=True)
    return verdict != "ok"


def main():
    if OPENMPI5:
        TESTS.update(version5.TESTS)
    prefixes = tuple(sys.argv[2:]) or (version5.CHOSEN if OPENMPI5 else "")
    chosen = [name for name in TESTS if name.startswith(prefixes)]
    if any(name.startswith("mpi4py") for name in chosen):
        mpi4py_tests()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool, ThreadPoolExecutor(1) as aside:
        runs = [
            (aside if name.startswith(ASIDE) else pool).submit(fails, name)
            for name in chosen
            if not name.startswith(ALONE)
        ]
    failed = sum(run.result() for run in runs)
    failed += sum(fails(name) for name in chosen if name.startswith(ALONE))
    print(f"{len(chosen) - failed} passed, {failed} failed")
    return 1 if failed or not chosen else 0


if __name__ == "__main__":
    sys.exit(main())
