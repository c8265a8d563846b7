"""The tests that only Open MPI 5.0 has, and which of the others are run under it."""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from jobs import (
    CASES,
    COMMON,
    COMPONENT,
    HERE,
    JOB,
    OPENMPI5,
    TAGLANE,
    TARGET,
    UNDER_4,
    WINDOW_BTLS,
    assert_carried,
    by_hand,
    cases,
    execute,
    refused,
)
from joining import UNCONNECTED

OF_4 = TARGET / "openmpi"


def sessions(transport: str) -> None:
    """The program never calls MPI_Init."""
    names = [
        "groups_agree_on_contexts",
        "intercommunicators",
        "collectives",
        "freed_sends_outlive_finalize",
    ]
    output = cases(3, ["--session", *names], transport, env={"TAGLANE_LINGER": "200ms"})
    assert "taglane: " not in output, output


def sessions_beside_the_world() -> None:
    names = ["groups_agree_on_contexts", "a_later_session_has_threads"]
    output = cases(2, names, env={"OMPI_MCA_pml_base_verbose": "10"})
    assert output.count("calls take no lock") == output.count("calls take a lock") == 2, output
    aside = "another_thread_opens_a_session"
    output = cases(2, ["--session", aside], env={"OMPI_MCA_pml_base_verbose": "10"})
    assert "calls take no lock" not in output, output
    refused([*JOB, aside], "ask MPI_Init_thread for MPI_THREAD_MULTIPLE")


def sessions_in_turn(transport: str) -> None:
    """Every session has addresses of its own, and so have the BTLs that its window uses."""
    turn = ["fetches_between_fences", "sessions_follow_each_other"]
    # Open MPI's osc/ucx crashes in a second session.
    flags = [*WINDOW_BTLS, "--mca", "osc", "^ucx"]
    cases(2, ["--session", *turn, *turn, turn[0]], transport, flags)


def late_receiver_beside_a_session() -> None:
    """Calls take no lock, and the waits for the launcher must poll all the same."""
    names = ["unconnected_session_asks_for_threads", "a_port_reaches_a_late_receiver"]
    output = cases(3, ["--serialized", *names], "ucx", UNCONNECTED)
    assert "taglane: " not in output, output


def accelerator(transport: str) -> None:
    """No GPU is used. The stand-in's memory crashes a rank that touches it."""
    stand_in = CASES.parent / "mca_accelerator_standin.so"
    env = {
        "OMPI_MCA_mca_base_component_path": str(stand_in.parent),
        "OMPI_MCA_accelerator": "standin",
        "STAND_IN_ACCELERATOR": str(stand_in),
    }
    cases(2, ["device_messages", "device_collectives"], transport, env=env)


def other_release() -> None:
    """Each Open MPI loads the other's components, which then say so."""
    env = by_hand() | {"OMPI_MCA_mca_base_component_path": str(OF_4)}
    refused(
        ["mpirun", "-n", 1, CASES], "components for Open MPI 4.1", "this is Open MPI 5.0", env=env
    )
    env = UNDER_4 | {"PATH": COMMON["PATH"]}
    folder = execute(["ompi_info", "--parsable", "--path", "pkglibdir"], env)[1].split(":")[-1]
    path = ["--mca", "mca_base_component_path", f"{COMPONENT.parent}:{folder.strip()}"]
    command = ["mpirun", *path, "--mca", "pml", "taglane", "-n", 1, TARGET / "openmpi-tests/cases"]
    refused(command, "components for Open MPI 5.0", "this is Open MPI 4.1", env=env)


def installed_beside_4() -> None:
    with tempfile.TemporaryDirectory() as prefix:
        folder = Path(prefix, "lib/taglane/openmpi-5.0.7")
        folder.mkdir(parents=True)
        Path(prefix, "bin").mkdir()
        command = [shutil.copy(TAGLANE, f"{prefix}/bin"), "mpirun", "-n", 2, CASES, "collectives"]
        shutil.copy(OF_4 / COMPONENT.name, folder.parent)
        refused(command, "Open MPI 5.0.7 is first on the PATH", "is for 4.1")
        shutil.copy(COMPONENT, folder)
        code, output = execute(command)
        assert code == 0 and "bad prefix" not in output, output
        assert_carried(output, 2, "shm")


def missing_headers() -> None:
    mpicc = f"{OPENMPI5}/bin/mpicc"
    refused([HERE.parent / "check-version.sh", mpicc], "openmpi-5.0.7.tar", "OPENMPI_SOURCE=")
    with tempfile.TemporaryDirectory() as folder:
        command = [HERE.parent / "make-headers.sh", mpicc, __file__, f"{folder}/headers"]
        refused(command, "cannot be unpacked")


TESTS: dict[str, Callable[[], object]] = {
    "sessions-shm": partial(sessions, "shm"),
    "sessions-ucx": partial(sessions, "ucx"),
    "sessions-beside-the-world": sessions_beside_the_world,
    "sessions-in-turn": partial(sessions_in_turn, "shm"),
    "sessions-in-turn-ucx": partial(sessions_in_turn, "ucx"),
    "sessions-late-receiver": late_receiver_beside_a_session,
    "partitioned": partial(cases, 2, ["partitioned_messages"]),
    "accelerator-shm": partial(accelerator, "shm"),
    "accelerator-ucx": partial(accelerator, "ucx"),
    # `--with-ft ulfm` sets this too. It also has prterun outlive its ranks, which can deadlock it.
    "ulfm": partial(refused, JOB, "ULFM is not supported", env={"OMPI_MCA_mpi_ft_enable": "1"}),
    "other-release": other_release,
    "installed-beside-4": installed_beside_4,
    "missing-headers": missing_headers,
}

# Those that `make test-openmpi5` runs. It leaves out the longest, and most that only repeat another
# on a further transport.
CHOSEN = (
    *TESTS,
    *("pairs-shm", "pairs-ucx", "pairs-ofi", "pairs-locked", "pairs-small", "cancel", "unchecked"),
    *("runtime", "coll-5", "coll-ucx", "coll-locked", "coll-mismatch", "callbacks"),
    *("first-sends", "overlap-2-shm", "overlap-2-ucx", "overlap-windows", "allocations"),
    *("threads-shm", "random-2", "netpipe", "mpi4py-pool"),
    *("singleton", "two-hosts", "containers", "stall-report", "trace", "finalize-f"),
    *("blame", "fatal", "bad-setting", "installed-copy", "other-layouts", "one-export"),
    *("spawn", "meet-shm", "late-receiver", "two-launchers"),
)
