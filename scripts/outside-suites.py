#!/usr/bin/env python3
"""Run MPICH's `coll` and `datatype` tests and mpi4py's suite over the Open MPI components.

A test that fails is run again with ob1, and counts against us only if it passes there. The suites
are downloaded into target/downloads/. `make test-outside` builds what this needs and runs it.
"""

import argparse
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
DOWNLOADS, BUILT = ROOT / "target/downloads", ROOT / "target/mpich-tests"
MPICH = DOWNLOADS / "mpich-4.0.2/test/mpi"
MPICH_ARCHIVE = "mpich_4.0.2.orig.tar.xz"
MPICH_SHA256 = "b27039f964afeb6b8a3e009c56b441cbe368c26d6d6476ad3bb7190996875860"
MPI4PY = DOWNLOADS / "mpi4py-3.1.4/test"
# Debian's python3-mpi4py is installed for this interpreter only.
PYTHON = "/usr/bin/python3"
# On epoll, 4.1.4's mpirun with PMIx 4 never answers one in some tens of spawned processes.
NO_EPOLL = {"EVENT_NOEPOLL": "1"}

# What MPICH's configure would find on Linux.
FEATURES = """STDARG_H STDINT_H STDLIB_H STRING_H UNISTD_H SYS_TIME_H LONG_LONG LONG_DOUBLE _BOOL
    FLOAT__COMPLEX DOUBLE__COMPLEX LONG_DOUBLE__COMPLEX MPI_WIN_CREATE"""
CONFIGURATION = "".join(f"#define HAVE_{feature} 1\n" for feature in FEATURES.split())
CONFIGURATION += "#define THREAD_PACKAGE_NAME THREAD_PACKAGE_NONE\n#define POINTERINT_t long\n"

# MPICH generates these lines of its list: broadcasts between random datatypes of one signature.
GENERATED = [
    f"bcast 4 arg=-type={signature} arg=-count={count} arg=-seed={seed} arg=-testsize=8"
    for seed, (signature, count) in enumerate(
        [("MPI_INT", 1), ("MPI_INT", 512), ("MPI_INT:4+MPI_DOUBLE:8", 512), ("MPI_INT", 32768)], 1
    )
]

Word = str | int | Path


class Test(NamedTuple):
    name: str
    ranks: int
    prepare: Callable[[], list[Word] | None]  # Gives the command, unless it does not compile.
    success: str  # What its output must have.


def run(*command: Word, folder: Path | str | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [str(word) for word in command],
        cwd=folder,
        env=os.environ | NO_EPOLL | ({"TMPDIR": str(folder)} if folder else {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )


def output_of(*command: Word) -> str:
    ended = run(*command)
    if ended.returncode:
        sys.exit(f"{ended.stdout}\n{command[0]} failed with exit code {ended.returncode}")
    return ended.stdout


def download_mpich() -> None:
    """Debian keeps a package's source beside its binaries."""
    binary = output_of("apt-get", "--print-uris", "download", "mpich").split("'")[1]
    address, archive = f"{binary.rpartition('/')[0]}/{MPICH_ARCHIVE}", DOWNLOADS / MPICH_ARCHIVE
    DOWNLOADS.mkdir(parents=True, exist_ok=True)
    helper = "/usr/lib/apt/apt-helper"
    output_of(helper, "download-file", address, archive, f"SHA256:{MPICH_SHA256}")
    output_of("tar", "-xf", archive, "-C", DOWNLOADS, MPICH.relative_to(DOWNLOADS))


def download_mpi4py() -> None:
    pip = [PYTHON, "-m", "pip", "download", "--no-deps", "--no-binary", ":all:"]
    output_of(*pip, "--no-build-isolation", "-d", DOWNLOADS, "mpi4py==3.1.4")
    with tarfile.open(DOWNLOADS / "mpi4py-3.1.4.tar.gz") as archive:
        archive.extractall(DOWNLOADS)


def compiler() -> list[Word]:
    """The tests use calls that MPI 3.0 removed, which Open MPI has but hides."""
    folders = [BUILT, MPICH / "include", MPICH / "dtpools/include"]
    return [
        "mpicc",
        "-O0",
        "-w",
        "-DOMPI_OMIT_MPI1_COMPAT_DECLS=0",
        *(f"-I{folder}" for folder in folders),
    ]


@cache
def utilities() -> Path:
    """The library that MPICH's tests share."""
    library = BUILT / "libmtest.so"
    if not library.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        (BUILT / "mpitestconf.h").write_text(CONFIGURATION)
        (MPICH / "dtpools/dtpoolsconf.h").write_text("")
        names = ["mtest", "mtest_common", "mtest_single", "dtypes"]
        sources = [*(MPICH / f"util/{name}.c" for name in names), *MPICH.glob("dtpools/src/*.c")]
        output_of(*compiler(), "-shared", "-fPIC", "-o", library, *sources)
    return library


def mpich_command(folder: str, program: str, arguments: list[str]) -> list[Word] | None:
    """A program whose name begins with nb is another one, with its calls made nonblocking."""
    binary, source, flags = BUILT / f"{folder}-{program}", MPICH / folder / f"{program}.c", []
    if not source.exists():
        source, flags = source.with_name(source.name.removeprefix("nb")), ["-DUSE_MTEST_NBC"]
    if not binary.exists():
        run(*compiler(), *flags, "-o", binary, source, utilities(), "-lm")
    return [binary, *arguments] if binary.exists() else None


def mpich_tests(most_ranks: int) -> Iterator[Test]:
    """All but those that need gigabytes."""
    if not MPICH.exists():
        download_mpich()
    for folder, generated in (("coll", GENERATED), ("datatype", [])):
        for line in (MPICH / folder / "testlist.in").read_text().splitlines() + generated:
            if re.match(r"\w+ \d+", line) and "mem=" not in line:
                program, listed = line.split()[:2]
                ranks, arguments = min(int(listed), most_ranks), re.findall(r"arg=(\S+)", line)
                name = " ".join([f"{folder}/{program}", *arguments, f"on {ranks}"])
                command = partial(mpich_command, folder, program, arguments)
                yield Test(name, ranks, command, "No Errors")


def mpi4py_tests(most_ranks: int) -> Iterator[Test]:
    if not MPI4PY.exists():
        download_mpi4py()
    ranks = min(3, most_ranks)
    for file in sorted(MPI4PY.glob("test_*.py")):
        command: list[Word] = [PYTHON, MPI4PY / "runtests.py", "--no-builddir"]
        command += ["-i", f"^{file.stem}$"]
        yield Test(f"mpi4py/{file.stem} on {ranks}", ranks, command.copy, "\nOK")


def verdict_on(test: Test, taglane: Path, seconds: int) -> tuple[str, str]:
    """The verdict, and the output of a run that counts against us."""
    command = test.prepare()
    if not command:
        return "does not compile with Open MPI", ""

    def failure(*launcher: Word) -> str | None:
        placing: list[Word] = ["--oversubscribe", "--bind-to", "none", "-n", test.ranks]
        placing.append("--allow-run-as-root")
        with tempfile.TemporaryDirectory() as folder:
            job = run("timeout", "-k", 10, seconds, *launcher, *placing, *command, folder=folder)
        if job.returncode == 0 and test.success in job.stdout:
            return None
        return "timed out" if job.returncode == 124 else f"exit code {job.returncode}\n{job.stdout}"

    if not (ours := failure(taglane, "mpirun")):
        return "passes", ""
    if not (theirs := failure("mpirun", "--mca", "pml", "ob1")):
        return "FAILS, and passes with ob1", ours[-3000:] + "\n"
    return "times out with both" if ours == theirs == "timed out" else "fails with ob1 too", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("taglane", type=Path, help="the taglane command")
    parser.add_argument("prefixes", nargs="*", help="such as coll/allred, datatype or mpi4py")
    parser.add_argument("--ranks", type=int, default=4, help="the most ranks that a test gets")
    parser.add_argument("--seconds", type=int, default=120, help="how long a test may take")
    args = parser.parse_intermixed_args()
    tests = {test.name: test for test in (*mpich_tests(args.ranks), *mpi4py_tests(args.ranks))}
    counts: Counter[str] = Counter()
    for name, test in tests.items():
        if name.startswith(tuple(args.prefixes) or ""):
            verdict, output = verdict_on(test, args.taglane.resolve(), args.seconds)
            print(f"{name} ... {verdict}\n{output}", end="", flush=True)
            counts[verdict] += 1
    print("; ".join(f"{verdict}: {count}" for verdict, count in counts.items()) or "No test ran.")
    return int(not counts["passes"] or any(verdict.startswith("FAILS") for verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
