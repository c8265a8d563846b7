#!/usr/bin/env python3
"""Run one MPI benchmark over taglane's Open MPI component and over its peers, and print ratios.

The contenders take turns. A figure is the median of a contender's rounds in the run's usual core
placement (see bare.h), and launches are added until every contender has enough such rounds.

Programs:
    yardstick   point to point, on contiguous buffers
    workloads   exchanges, polling, datatypes, overlap and collectives
    sizes       ping-pong from 8 bytes to 16 MiB
    threads     two threads of a rank send at once
    ring        a token round eight ranks

Newer peers come from conda-forge:
    micromamba create -y -p DIR/ompi5 -c conda-forge openmpi=5 ucx
    micromamba create -y -p DIR/mpich -c conda-forge mpich
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import chart
from jobs import ENV, Command, build, over_taglane
from placement import Contender, Table, measure, native, self_probing

OURS, NATIVE, FLOOR = "taglane", "native", "floor"
UNDER_5 = "taglane-5.0"
BASES = {OURS: "base", NATIVE: "base-native"}
UCX = "--mca pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any"

# Every peer searches a list here, so this one ratio would outweigh all the others in a mean.
OUTSIDE_THE_MEAN = "anysource-16k"


def placing(args: argparse.Namespace) -> Command:
    """The flags that tell Open MPI's mpirun how many ranks to start, and where."""
    if args.program == "ring":
        return ["-n", "8", "--oversubscribe", "--bind-to", "core:overload-allowed"]
    if args.ranks == 2 and not args.idle:
        return ["-n", "2", "--bind-to", "core"]
    # Idle ranks sleep, so the busy two have their cores and need not yield.
    spinning = ["--mca", "mpi_yield_when_idle", "0"] if args.idle else []
    return ["-n", str(args.ranks + args.idle), "--oversubscribe", "--bind-to", "none", *spinning]


def peers(scratch: Path, system: str, args: argparse.Namespace) -> dict[str, Command]:
    def open_mpi(prefix: str, mpirun: str, btl: str, binary: str) -> dict[str, Command]:
        ob1 = ["--mca", "pml", "ob1", "--mca", "btl", f"self,{btl}"]
        # With more busy ranks than cores, pml/ucx and MPICH spin for minutes.
        pmls = {"ob1": ob1, "ucx": UCX.split()} if args.ranks == 2 else {"ob1": ob1}
        return {prefix + pml: [mpirun, *placing(args), *pmls[pml], binary] for pml in pmls}

    found = open_mpi("", "mpirun", "tcp" if args.tcp else "vader", system)
    if args.peers:
        ompi, mpich = args.peers.resolve() / "ompi5", args.peers.resolve() / "mpich"
        binary = build("cc", args.program, scratch / "ompi5", ompi)
        found |= open_mpi("ompi5-", f"{ompi}/bin/mpirun", "sm", binary)
        if args.ranks == 2 and not args.idle:
            found["mpich"] = [
                *(f"{mpich}/bin/mpiexec", "-localhost", "127.0.0.1", "-bind-to", "core"),
                *("-n", "8" if args.program == "ring" else "2"),
                build("cc", args.program, scratch / "mpich", mpich),
            ]
    return found


def contenders(scratch: Path, args: argparse.Namespace) -> dict[str, Contender]:
    system = build("mpicc", args.program, scratch / "system")
    floor = build("cc", "floor", scratch / "floor") if args.program == "yardstick" else None
    commands = {FLOOR: [floor]} if floor and not args.tcp else {}
    commands |= {} if args.no_peers else peers(scratch, system, args)
    if args.plugin:
        plugins = {BASES[OURS]: args.base / "openmpi"} if args.base else {}
        for name, plugin in (plugins | {OURS: args.plugin}).items():
            commands[name] = ["mpirun", *placing(args), *over_taglane(plugin), system]
    if args.openmpi5:
        mpi = args.openmpi5.resolve() / "mpi"
        binary = build("cc", args.program, scratch / "under5", mpi)
        launch = [f"{mpi}/bin/mpirun", *placing(args), *over_taglane(args.openmpi5, mpi)]
        commands[UNDER_5] = [*launch, binary]
    found = {name: self_probing(name, command) for name, command in commands.items()}
    if args.native:
        programs = {BASES[NATIVE]: args.base / "taglane"} if args.base else {}
        for name, program in (programs | {NATIVE: args.native}).items():
            found[name] = native(name, str(program.resolve()), floor)
    return found


def ratios(table: Table) -> Table:
    """Each of our columns over the best peer's, and over the base's."""
    own = (FLOOR, UNDER_5, *BASES, *BASES.values())
    rivals = [table[name] for name in table if name not in own]
    columns: Table = {}
    for name, base in BASES.items():
        for title, others in (("best", rivals), ("base", [table.get(base, {})])):
            for case, ns in table.get(name, {}).items():
                if times := [other[case] for other in others if case in other]:
                    columns.setdefault(f"{name}/{title}", {})[case] = ns / min(times)
    for case, ns in table.get(UNDER_5, {}).items():
        if case in table.get(OURS, {}):
            columns.setdefault("5.0/4.1", {})[case] = ns / table[OURS][case]
    return columns


def report(table: Table, usual: float) -> None:
    def row(title: str, cells: list[str]) -> None:
        print((f"{title:20}" + "".join(f"{cell:>13}" for cell in cells)).rstrip())

    def shown(ratio: float | None) -> str:
        return "" if ratio is None else f"{ratio:.2f}" if ratio >= 0.01 else f"{ratio:.4f}"

    columns = ratios(table)
    cases = dict.fromkeys(case for name in table if name != FLOOR for case in table[name])
    row("ns per operation", [*table, *columns])
    for case in cases:
        cells = [f"{times[case]:.0f}" if case in times else "" for times in table.values()]
        row(case, cells + [shown(column.get(case)) for column in columns.values()])
    if columns:
        kept = ([r for c, r in each.items() if c != OUTSIDE_THE_MEAN] for each in columns.values())
        means = [shown(geometric_mean(each) if each else None) for each in kept]
        row("geometric mean", [""] * len(table) + means)
        if OUTSIDE_THE_MEAN in cases:
            print(f"The means leave out {OUTSIDE_THE_MEAN}.")
    if usual:
        print(f"A bare cache line took {usual:.0f} ns in these rounds.")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--plugin", type=Path, help="the folder with mca_pml_taglane.so")
    add("--openmpi5", type=Path, help="the folder of `make openmpi5`, to run that component too")
    add("--native", type=Path, help="the taglane command, to run its bench too")
    add("--base", type=Path, help="a folder with another build's `taglane` and `openmpi/`")
    add("--peers", type=Path, help="the folder with the newer peers")
    add("--no-peers", action="store_true", help="run only taglane's builds")
    add("--tcp", action="store_true", help="loopback TCP in place of shared memory")
    programs = ["yardstick", "workloads", "sizes", "threads", "ring"]
    add("--program", choices=programs, default="yardstick")
    add("--ranks", type=int, default=2, help="busy ranks; more than 2 run unbound, beside ob1")
    add("--idle", type=int, default=0, help="add this many sleeping ranks, as on a large node")
    add("--threads", action="store_true", help="run under MPI_THREAD_MULTIPLE")
    add("--launches", type=int, default=4, help="how often each contender runs at least")
    add("--json", type=Path, help="write the figures here")
    add("--chart", type=Path, help="with --program sizes, write an SVG here")
    add("cases", nargs="*", metavar="CASE-PREFIX")
    args = parser.parse_args()
    if args.chart and args.program != "sizes":
        parser.error("--chart needs --program sizes")
    if args.peers and (args.tcp or args.no_peers):
        parser.error("--peers goes with neither --tcp nor --no-peers")
    if args.ranks != 2 and (args.program != "workloads" or args.idle):
        parser.error("--ranks needs --program workloads, and no --idle")
    if args.idle and args.program == "ring":
        parser.error("the ring has no idle ranks")
    if args.native and (args.program not in ("yardstick", "ring") or args.idle or args.threads):
        parser.error("--native runs only the yardstick and the ring, without --idle or --threads")
    return args


def main() -> None:
    args = arguments()
    if args.tcp:
        ENV.update(UCX_TLS="tcp,self", TAGLANE_TRANSPORTS="ucx")
    if args.idle:
        ENV["YARDSTICK_IDLE"] = "1"
    if args.threads:
        ENV["YARDSTICK_THREADS"] = "1"
    prefixes = ["ring"] if args.program == "ring" else args.cases
    with tempfile.TemporaryDirectory() as scratch:
        table, usual, missing = measure(contenders(Path(scratch), args), prefixes, args.launches)
    if not missing and not any(table.values()):
        sys.exit(f"No case of {args.program} ran; check the prefixes.")
    report(table, usual)
    if args.json:
        args.json.write_text(json.dumps(table, indent=1))
    if args.chart:
        args.chart.write_text(chart.latency_by_size(table, OURS))
    if missing:
        sys.exit(f"The machine was too unsteady to measure {', '.join(missing)}.")


if __name__ == "__main__":
    main()
