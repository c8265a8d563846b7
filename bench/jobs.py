"""Build the MPI programs in this folder, and run jobs on loopback."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ENV = os.environ | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "FI_TCP_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "sm,self",
}
DEADLINE_SECONDS = 600

Command = list[str]


def build(compiler: str, program: str, binary: Path, prefix: Path | None = None) -> str:
    """Compiles `program`.c, against the MPI under `prefix` if there is one."""
    command = [compiler, "-O2", "-Wall", "-Wextra", "-Werror", "-o", binary, HERE / f"{program}.c"]
    if prefix:
        command += [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
    subprocess.run([str(word) for word in command], check=True)
    return str(binary)


def over_taglane(plugin: Path, prefix: Path | None = None) -> Command:
    """The flags that make mpirun use the component in the folder `plugin`."""
    if not (plugin / "mca_pml_taglane.so").exists():
        sys.exit(f"{plugin} holds no mca_pml_taglane.so")
    ompi_info = f"{prefix}/bin/ompi_info" if prefix else "ompi_info"
    info = subprocess.check_output([ompi_info, "--path", "pkglibdir", "--parsable"], text=True)
    path = f"{plugin.resolve()}:{info.strip().split(':')[-1]}"
    flags = ["--mca", "pml", "taglane", "--mca", "btl", "self"]
    return ["--mca", "mca_base_component_path", path, *flags]


def output_of(name: str, command: Command) -> str:
    """Runs a job to its end, and exits if it fails or hangs."""
    # Unlike subprocess, `timeout` ends a launcher with a signal that lets it end its ranks.
    run = subprocess.run(
        ["timeout", "--foreground", "--kill-after=10", str(DEADLINE_SECONDS), *command],
        env=ENV,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if run.returncode == 124:
        sys.exit(f"{run.stderr}\n{name} did not end within {DEADLINE_SECONDS} s")
    if run.returncode:
        sys.exit(f"{run.stderr}\n{name} failed with exit code {run.returncode}")
    return run.stdout
