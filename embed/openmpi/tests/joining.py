"""Tests of processes that join later: spawned jobs, and jobs that connect."""

import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from jobs import (
    CASES,
    ENV,
    NO_BTL,
    OPENMPI5,
    PYTHON,
    TAGLANE,
    assert_carried,
    cases,
    execute,
    mpi4py_tests,
    packaged,
)

# Opening these takes most of the time of each spawned process, and the tests use neither.
QUICK = [*NO_BTL, "--mca", "osc", "^ucx", "--mca", "mtl", "^ofi"]
# Unlike taglane's, the barrier of coll/basic leaves ranks 1 and 2 unconnected.
UNCONNECTED = [*QUICK, "--mca", "coll", "basic,libnbc,self,inter"]
# The children get an IPC namespace of their own, and no transport is named.
APART = {"APART": "1", "UCX_TLS": "tcp,self", "TAGLANE_OFI_PROVIDER": "tcp"}
ALONE = ["siblings_meet", "peers_meet_again", "sockets_join", "children_finalize_first"]


def spawning(ranks: int, names: list[str], transport: str = "shm") -> None:
    output = cases(ranks, names, transport, QUICK)
    complaints = re.findall(r"taglane: .*", output)
    assert "children_finalize_first" in names or not complaints, output


def networks_open_late() -> None:
    """The parents share memory and open no network, until their children turn out to be apart."""
    output = cases(2, ["spawned_jobs_talk"], flags=QUICK, env=APART)
    assert len(re.findall(r"transport=ucx .*received_messages=[1-9]", output)) == 5, output


def late_receiver() -> None:
    cases(3, ["a_port_reaches_a_late_receiver"], "ucx", UNCONNECTED)


def child_dies() -> None:
    """The dead child is rank 1 in its job, and the parent has that number for the other child."""
    command = [TAGLANE, "mpirun", "--enable-recovery", "-n", 1, *QUICK, CASES, "a_child_dies"]
    # Under 5.0 a spawned job does not inherit that option.
    output = execute(command, {"PRTE_MCA_state_base_recoverable": "1"})[1]
    assert "member 0 carried on" in output and "member 1 carried on" in output, output
    assert "rank 2 stands for rank 1 of job" in output, output
    assert "rank 1 stands for" not in output, output


def two_launchers_of_one_daemon() -> None:
    """5.0 has no ompi-server. Its jobs can meet if one `prte` runs them all."""
    script = """
        prte --allow-run-as-root --report-uri uri & daemon=$!
        until [ -s uri ]; do kill -0 $daemon || exit; sleep 0.05; done
        "$0" mpirun --dvm file:uri -n 1 "$@" & first=$!
        "$0" mpirun --dvm file:uri -n 2 "$@" && wait $first; status=$?
        pterm --dvm-uri file:uri; wait; exit $status"""
    command = ["sh", "-c", script, TAGLANE, *QUICK, CASES, "jobs_find_each_other"]
    code, output = execute(command, {"PORT_FILE": "port"})
    assert code == 0 and output.count("finished jobs_find_each_other") == 2, output
    assert_carried(output, 2, "shm")


def two_launchers() -> None:
    with tempfile.TemporaryDirectory() as folder:
        uri = Path(folder, "uri")
        command = ["ompi-server", "--no-daemonize", "--report-uri", str(uri)]
        server = subprocess.Popen(command, env=ENV | {"TMPDIR": folder})
        try:
            deadline = time.monotonic() + 60
            while not (uri.exists() and uri.read_text().endswith("\n")):
                assert time.monotonic() < deadline, "ompi-server did not start"
                time.sleep(0.02)
            flags = [*QUICK, "--ompi-server", f"file:{uri}"]
            env = {"PORT_FILE": f"{folder}/port"}
            job = partial(cases, names=["jobs_find_each_other"], flags=flags, env=env)
            with ThreadPoolExecutor() as pool:
                list(pool.map(job, (1, 2)))
        finally:
            server.terminate()
            server.wait()


def mpi4py_dynamic_processes() -> None:
    """The classes that are left out repeat these tests with a child for each rank."""
    command = [*QUICK, PYTHON, mpi4py_tests(), "--no-builddir", "-v"]
    classes = ["-k", "TestSpawnSelf.", "-k", "TestSpawnWorld.", "-k", "TestDPM."]
    output = packaged(2, [*command, "-i", "^test_(spawn|dynproc)", *classes])
    assert output.count("Ran 24 tests") == 2 and "skipped" not in output, output


def mpi4py_pool() -> None:
    program = """
from mpi4py.futures import MPIPoolExecutor
with MPIPoolExecutor(3, main=False) as pool:
    print("sum", sum(pool.map(pow, range(200), [2] * 200)))
"""
    output = packaged(1, [*QUICK, PYTHON, "-c", program])
    assert "sum 2646700" in output and "taglane: " not in output, output


TESTS: dict[str, Callable[[], object]] = {
    "spawn-shm": partial(spawning, 2, ["spawned_jobs_talk"]),
    "spawn-locked": partial(spawning, 2, ["--threads", "spawned_jobs_talk"]),
    "spawn-ofi": partial(spawning, 2, ["spawned_jobs_talk"], "ofi"),
    "spawn-apart": networks_open_late,
    **{f"meet-{name}": partial(spawning, 1, ALONE, name) for name in ("shm", "ucx", "ofi")},
    "rounds-shm": partial(spawning, 1, ["rounds_of_spawning"]),
    "rounds-ucx": partial(cases, 1, ["rounds_of_spawning"], "ucx", QUICK, {"ROUNDS": "10"}),
    "late-receiver": late_receiver,
    "child-dies": child_dies,
    "two-launchers": two_launchers_of_one_daemon if OPENMPI5 else two_launchers,
    "mpi4py-spawn": mpi4py_dynamic_processes,
    "mpi4py-pool": mpi4py_pool,
}
