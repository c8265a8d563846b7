"""Starting MPI jobs for the tests, under Open MPI 4.1 or, with TAGLANE_TEST_OPENMPI5, under 5.0."""

import os
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

Command = Sequence[object]
Variables = dict[str, str]

HERE = Path(__file__).resolve().parent
TARGET = HERE.parents[2] / "target"
OPENMPI5 = os.environ.get("TAGLANE_TEST_OPENMPI5")
BUILD = "openmpi5" if OPENMPI5 else "openmpi"
COMPONENT = TARGET / BUILD / "mca_pml_taglane.so"
COMPONENTS = sorted(COMPONENT.parent.glob("mca_*_taglane.so"))
CASES = TARGET / f"{BUILD}-tests/cases"
TAGLANE = Path(sys.argv[1]).resolve()
# Debian's python3-mpi4py is installed for this interpreter only.
PYTHON = "/usr/bin/python3"
DEADLINE = int(os.environ.get("TAGLANE_TEST_DEADLINE", "400"))

# A cluster's own settings, or the job that this runs in, must not reach the tests.
FOREIGN = ("TAGLANE_", "FI_", "UCX_", "OMPI_", "PMI_", "PMIX_", "PRTE_", "SLURM_")
COMMON = {name: value for name, value in os.environ.items() if not name.startswith(FOREIGN)} | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "UCX_NET_DEVICES": "lo",
    "FI_TCP_IFACE": "lo",
    "TAGLANE_STATS": "1",
}
UNDER_4 = {
    # On epoll, 4.1.4's mpirun with PMIx 4 never answers one in some tens of spawned processes.
    "EVENT_NOEPOLL": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
}
UNDER_5 = {
    "PATH": f"{OPENMPI5}/bin:{os.environ['PATH']}",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
ENV = COMMON | (UNDER_5 if OPENMPI5 else UNDER_4)
ENTER = [HERE / "own-network.sh"] if OPENMPI5 else []
TRANSPORTS: dict[str, Variables] = {
    "shm": {},
    "ucx": {"TAGLANE_TRANSPORTS": "ucx", "UCX_TLS": "tcp,self"},
    "ofi": {"TAGLANE_TRANSPORTS": "ofi", "TAGLANE_OFI_PROVIDER": "tcp"},
    "utofu": {"TAGLANE_TRANSPORTS": "utofu", "TAGLANE_UTOFU_LIB": f"{TARGET}/models/libtofucom.so"},
    "ugni": {"TAGLANE_TRANSPORTS": "ugni", "TAGLANE_UGNI_LIB": f"{TARGET}/models/libugni.so"},
}
NO_BTL = ["--mca", "btl", "self"]
# A window needs osc/pt2pt or a BTL, and 5.0 lacks the first. Over TCP each access is a round trip,
# for which a rank that spins would take a whole time slice on a loaded machine.
OVER_TCP = ["--mca", "btl", "self,tcp", "--mca", "mpi_yield_when_idle", "1"]
WINDOW_BTLS = OVER_TCP if OPENMPI5 else NO_BTL
JOB = [TAGLANE, "mpirun", "-n", 2, CASES]


def execute(command: Command, env: Variables | None = None) -> tuple[int, str]:
    """The exit code and all output of a command, run in an empty folder.

    Open MPI's session folder goes there too. In the usual place, one mpirun can remove its parent
    just as another is about to use it.
    """
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(
            [str(word) for word in (*ENTER, *command)],
            env=ENV | {"TMPDIR": folder} | (env or {}),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        try:
            output = process.communicate(timeout=DEADLINE)[0]
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)
            try:
                output = process.communicate(timeout=10)[0]
            except subprocess.TimeoutExpired as stuck:
                process.kill()
                output = (stuck.output or b"").decode(errors="replace")
            raise AssertionError(f"timed out\n{output}") from None
    return process.returncode, output


def assert_carried(output: str, ranks: int, transport: str) -> None:
    for rank in range(ranks):
        line = rf"taglane stats: rank={rank} transport={transport} .*received_messages=[1-9]"
        assert re.search(line, output), f"rank {rank} received nothing over {transport}\n{output}"


def mpirun(
    ranks: int, command: Command, transport: str = "shm", env: Variables | None = None
) -> str:
    """The output of a job that must succeed, with its messages carried by the transport."""
    env = TRANSPORTS[transport] | (env or {})
    code, output = execute([TAGLANE, "mpirun", "-n", ranks, *command], env)
    assert code == 0, f"exit code {code}\n{output}"
    assert_carried(output, ranks, transport)
    return output


def packaged(ranks: int, command: Command, transport: str = "shm") -> str:
    """The same for a program that Debian has linked with 4.1, whose ABI 5.0 keeps."""
    env = {"LD_LIBRARY_PATH": f"{OPENMPI5}/lib"} if OPENMPI5 else None
    return mpirun(ranks, command, transport, env)


def cases(
    ranks: int,
    names: Sequence[str],
    transport: str = "shm",
    flags: Command = NO_BTL,
    env: Variables | None = None,
) -> str:
    output = mpirun(ranks, [*flags, CASES, *names], transport, env)
    assert "unable to reach" not in output, output
    for name in names:
        assert name.startswith("--") or f"finished {name}\n" in output, output
    return output


def refused(command: Command, *complaints: str, env: Variables | None = None) -> None:
    code, output = execute(command, env)
    assert code != 0 and all(complaint in output for complaint in complaints), output


def by_hand() -> Variables:
    """The variables that select the component without `taglane mpirun`."""
    folder = execute(["ompi_info", "--parsable", "--path", "pkglibdir"])[1].strip().split(":")[-1]
    path = f"{COMPONENT.parent}:{folder}"
    of_pmix = {"PMIX_MCA_mca_base_component_path": ":"} if OPENMPI5 else {}
    return {"OMPI_MCA_mca_base_component_path": path, "OMPI_MCA_pml": "taglane"} | of_pmix


def mpi4py_tests() -> Path:
    downloads = TARGET / "downloads"
    runner = downloads / "mpi4py-3.1.4/test/runtests.py"
    if not runner.exists():
        pip = [PYTHON, "-m", "pip", "download", "--no-deps", "--no-binary", ":all:"]
        command = [*pip, "--no-build-isolation", "-d", str(downloads), "mpi4py==3.1.4"]
        subprocess.run([*command, "--quiet"], env=COMMON | UNDER_4, timeout=DEADLINE, check=True)
        with tarfile.open(downloads / "mpi4py-3.1.4.tar.gz") as archive:
            archive.extractall(downloads)
    return runner
