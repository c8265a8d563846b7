#!/usr/bin/env python3
"""Run one MPI benchmark over taglane's Open MPI component and over its peers, and print ratios.

A virtual machine's cores drift between near and far placements, which moves every figure up to
fivefold. So the contenders take turns, and each keeps its best launch for each case.

Newer peers come from conda-forge:
    micromamba create -y -p DIR/ompi5 -c conda-forge openmpi=5 ucx
    micromamba create -y -p DIR/mpich -c conda-forge mpich
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import chart

HERE = Path(__file__).resolve().parent
OURS, NATIVE, FLOOR = "taglane", "native", "floor"
ENV = os.environ | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "FI_TCP_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "sm,self",
}
UCX = "--mca pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any"
DEEP_QUEUES = ("posted-16k", "unexpected-16k", "anysource-16k")

Command = list[str]
Timings = dict[str, float]


def build(compiler: str, program: str, binary: Path, prefix: Path | None = None) -> str:
    command = [compiler, "-O2", "-Wall", "-Wextra", "-Werror", "-o", binary, HERE / f"{program}.c"]
    if prefix:
        command += [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
    subprocess.run([str(word) for word in command], check=True)
    return str(binary)


def contenders(scratch: Path, args: argparse.Namespace) -> dict[str, Command]:
    ranks = "8" if args.program == "ring" else "2"
    binding = "--oversubscribe --bind-to core:overload-allowed"
    binding = binding if args.program == "ring" else "--bind-to core"

    def mpirun(launcher: str, flags: str, binary: str) -> Command:
        return [launcher, "-n", ranks, *binding.split(), *flags.split(), binary]

    system = build("mpicc", args.program, scratch / "system")
    found = {}
    if args.program == "yardstick" and not args.tcp:
        found[FLOOR] = [build("cc", "floor", scratch / "floor")]
    if not args.tcp:
        found["ob1"] = mpirun("mpirun", "--mca pml ob1 --mca btl self,vader", system)
    found["ucx"] = mpirun("mpirun", UCX, system)
    if args.peers:
        ompi, mpich = args.peers.resolve() / "ompi5", args.peers.resolve() / "mpich"
        binary = build("cc", args.program, scratch / "ompi5", ompi)
        found["ompi5-ob1"] = mpirun(f"{ompi}/bin/mpirun", "--mca pml ob1 --mca btl self,sm", binary)
        found["ompi5-ucx"] = mpirun(f"{ompi}/bin/mpirun", UCX, binary)
        found["mpich"] = [f"{mpich}/bin/mpiexec", "-localhost", "127.0.0.1", "-n", ranks]
        found["mpich"] += ["-bind-to", "core", build("cc", args.program, scratch / "mpich", mpich)]
    if args.plugin:
        info = subprocess.check_output(
            ["ompi_info", "--path", "pkglibdir", "--parsable"], text=True
        )
        path = f"{args.plugin.resolve()}:{info.strip().split(':')[-1]}"
        found[OURS] = mpirun("mpirun", "--mca pml taglane --mca btl self", system)
        found[OURS][1:1] = ["--mca", "mca_base_component_path", path]
    if args.native and args.program != "sizes":
        found[NATIVE] = [str(args.native), "bench", "--json"]
        found[NATIVE] += ["ring"] if args.program == "ring" else []
    return found


def launch(name: str, command: Command) -> Timings:
    run = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=600, check=False)
    if run.returncode:
        sys.exit(f"{run.stderr}\n{name} failed with exit code {run.returncode}")
    if name == NATIVE:
        return dict(json.loads(run.stdout))
    rows = (line.split() for line in run.stdout.splitlines())
    return {row[0]: float(row[1]) for row in rows if len(row) == 2}


def report(best: dict[str, Timings]) -> None:
    ours = [name for name in (OURS, NATIVE) if name in best]
    peers = [timings for name, timings in best.items() if name not in (*ours, FLOOR)]
    ratios: dict[str, list[float]] = {name: [] for name in ours}
    titles = [*best, *(f"{name}/best" for name in ours)]
    print(f"{'ns per operation':17}" + "".join(f"{title:>13}" for title in titles))
    for case in dict.fromkeys(case for name in ("ucx", *ours) for case in best[name]):
        cells = [f"{timings[case]:.0f}" if case in timings else "" for timings in best.values()]
        rival = min((timings[case] for timings in peers if case in timings), default=None)
        for name in ours if rival else ():
            ratio = best[name][case] / (rival or 1)
            cells.append(f"{ratio:.2f}" if ratio >= 0.01 else f"{ratio:.4f}")
            ratios[name] += [] if case in DEEP_QUEUES else [ratio]
        print(f"{case:17}" + "".join(f"{cell:>13}" for cell in cells))
    if ours and all(ratios.values()):
        cells = [""] * len(best) + [f"{statistics.geometric_mean(r):.2f}" for r in ratios.values()]
        print(f"{'geometric mean':17}" + "".join(f"{cell:>13}" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--plugin", type=Path, help="the folder with mca_pml_taglane.so")
    parser.add_argument("--native", type=Path, help="the taglane command, to run its bench too")
    fabric = parser.add_mutually_exclusive_group()
    fabric.add_argument("--peers", type=Path, help="the folder with the newer peers")
    fabric.add_argument("--tcp", action="store_true", help="UCX on loopback TCP, beside pml/ucx")
    parser.add_argument("--program", choices=["yardstick", "ring", "sizes"], default="yardstick")
    parser.add_argument("--launches", type=int, default=5)
    parser.add_argument("--json", type=Path, help="write the figures here")
    parser.add_argument("--chart", type=Path, help="with --program sizes, write an SVG here")
    parser.add_argument("cases", nargs="*", metavar="CASE-PREFIX")
    args = parser.parse_args()
    if args.chart and args.program != "sizes":
        parser.error("--chart needs --program sizes")
    if args.tcp:
        ENV.update(UCX_TLS="tcp,self", TAGLANE_TRANSPORTS="ucx")
    with tempfile.TemporaryDirectory() as scratch:
        commands = contenders(Path(scratch), args)
        best: dict[str, Timings] = {name: {} for name in commands}
        for _ in range(args.launches):
            for name, command in commands.items():
                for case, ns in launch(name, command + args.cases).items():
                    best[name][case] = min(ns, best[name].get(case, ns))
    report(best)
    if args.json:
        args.json.write_text(json.dumps(best, indent=1))
    if args.chart:
        args.chart.write_text(chart.latency_by_size(best, OURS))


if __name__ == "__main__":
    main()
