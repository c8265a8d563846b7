#!/usr/bin/env python3
"""Fail if the modules of a crate import each other in a cycle, or if the engine has lost
its shape: its parts import in one order, and `impl Engine` stays at home.

A file imports another when a `use` or a path in it names an item that the other defines.
Re-exports are followed, so a file that only declares and re-exports is never part of a cycle.
An `impl T` names T like any other path. Test modules are left out.
"""

import argparse
import re
import sys
import tomllib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

ENGINE_HOMES = re.compile(r"pml/src/engine/(mod\.rs$|progress)")
# Each of these may import only those before it. The counters and the trace are leaves.
ENGINE_PARTS = ["requests", "matching", "peers", "proto", "rma", "coll", "progress", "wait", "diag"]
ENGINE_PART = re.compile(rf"pml/src/engine/(?!diag/(?:counters|trace))({'|'.join(ENGINE_PARTS)})\b")
NOT_CODE = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\b[bc]?r(\#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.[^']*|[^'\\])'"""
    r"|\bpub\s*\(in [^)]*\)",
    re.DOTALL,
)
TEST_ONLY = re.compile(r"# \[ cfg \( (all \( )?test\b[^;{}]*$")
DEFINES = {"struct", "enum", "union", "trait", "type", "fn", "const", "static"}

Names = tuple[str, ...]
Tokens = deque[tuple[str, int]]
Graph = dict[Path, dict[Path, list[int]]]  # importer, imported, the importer's lines


@dataclass(eq=False)
class Module:
    file: Path
    parent: "Module | None"
    children: dict[str, "Module"] = field(default_factory=dict)
    defined: set[str] = field(default_factory=set)
    aliases: dict[str, Names] = field(default_factory=dict)
    globs: list[Names] = field(default_factory=list)
    paths: list[tuple[Names, int]] = field(default_factory=list)


def code(file: Path) -> str:
    """The file without its comments and literals, with every line in its place."""
    return NOT_CODE.sub(lambda found: " " + "\n" * found[0].count("\n"), file.read_text())


def tokenize(file: Path) -> Tokens:
    lines = enumerate(code(file).split("\n"), 1)
    return deque((word, n) for n, line in lines for word in re.findall(r"\w+|::|\S", line))


def parse_use(module: Module, tokens: Tokens, path: Names = ()) -> None:
    """Reads one branch of a `use` tree, and leaves the token that ends it."""
    alias, line = None, 0
    while tokens[0][0] not in ",};":
        word, line = tokens.popleft()
        if word == "{":
            while word != "}":
                parse_use(module, tokens, path)
                word, _ = tokens.popleft()
            return
        if word == "*":
            module.globs.append(path)
            return
        if word == "as":
            alias, _ = tokens.popleft()
        elif word != "::" and not (word == "self" and path):
            path += (word,)
    if line:
        module.aliases[alias or path[-1]] = path
        module.paths.append((path, line))


def parse(module: Module, tokens: Tokens, folder: Path) -> Iterator[Module]:
    """Reads a module to its end, and yields it with its descendants, whose files are in `folder`."""
    before: deque[str] = deque([";", ";"], maxlen=40)
    depth = 0
    while tokens and depth >= 0:
        word, line = tokens.popleft()
        depth += (word == "{") - (word == "}")
        if word == "use" and tokens[0][0] != "<":
            is_test = TEST_ONLY.search(" ".join(before))
            parse_use(Module(module.file, None) if is_test else module, tokens)
        elif word == "mod":
            name, word = tokens.popleft()[0], tokens.popleft()[0]
            found: list[Module] = []
            if word == "{":
                found += parse(Module(module.file, module), tokens, folder / name)
            for file in (folder / f"{name}.rs", folder / name / "mod.rs"):
                if word == ";" and file.exists():
                    found += parse(Module(file, module), tokenize(file), folder / name)
            if found and name != "tests" and not TEST_ONLY.search(" ".join(before)):
                module.children[name] = found[-1]
                yield from found
        elif word.isidentifier() and before[-1] != ".":
            path: Names = (word,)
            while tokens[0][0] == "::" and tokens[1][0].isidentifier():
                tokens.popleft()
                path += (tokens.popleft()[0],)
            if len(path) == 1 and before[-1] in DEFINES and before[-2] not in "*'":
                module.defined.add(word)
            elif len(path) > 1 or (word[0].isupper() and word not in module.aliases):
                module.paths.append((path, line))
        before.append(word)
    yield module


def resolve(module: Module, path: Names, depth: int = 0) -> tuple[Module, bool] | None:
    """The module that `path` names, or that defines the item it names, and whether it is an item."""
    if not path:
        return module, False
    if depth > 8:  # Globs can lead in a circle, and so does `use bitflags::bitflags`.
        return None
    name, rest = path[0], path[1:]
    if name in ("crate", "super") and module.parent:
        return resolve(module.parent, path if name == "crate" else rest, depth)
    if name in ("crate", "self"):
        return resolve(module, rest, depth)
    if name in module.children and (rest or name not in module.aliases):
        return resolve(module.children[name], rest, depth)
    if name in module.aliases:
        return resolve(module, module.aliases[name] + rest, depth + 1)
    if name in module.defined and (not rest or name[0].isupper()):
        return module, True
    globs = (glob for glob in module.globs if glob[0] != name)
    return next(filter(None, (resolve(module, glob + path, depth + 1) for glob in globs)), None)


def imports(root: Path) -> Graph:
    graph: Graph = {}
    for module in list(parse(Module(root, None), tokenize(root), root.parent)):
        edges = graph.setdefault(module.file, {})
        for path, line in module.paths:
            home, is_item = resolve(module, path) or (module, False)
            if is_item and home.file != module.file:
                edges.setdefault(home.file, []).append(line)
    return graph


def cycles(graph: Graph) -> Iterator[list[Path]]:
    """Every pair that import each other, and a shortest cycle through each other file in one."""
    found = []
    for start in sorted(graph):
        routes, seen = deque([[start]]), {start}
        while routes:
            route = routes.popleft()
            if start in graph[route[-1]]:
                found.append(route)
            routes += ([*route, file] for file in graph[route[-1]] if file not in seen)
            seen.update(graph[route[-1]])
    shown: set[Path] = set()
    for cycle in sorted(found, key=len):
        if cycle[0] < cycle[1] if len(cycle) == 2 else not shown.issuperset(cycle):
            shown.update(cycle)
            yield [*cycle, cycle[0]]


def place(file: Path) -> int | None:
    """Where a file's part stands in the engine's order, if it belongs to one."""
    found = ENGINE_PART.search(file.resolve().as_posix())
    return ENGINE_PARTS.index(found[1]) if found else None


def faults(crate: Path) -> Iterator[str]:
    roots = [root for root in (crate / "src/lib.rs", crate / "src/main.rs") if root.exists()]
    if not roots:
        yield f"{crate} has no src/lib.rs or src/main.rs"
    for graph in map(imports, roots):
        for cycle in cycles(graph):
            report = ["import cycle: " + " -> ".join(map(str, cycle))]
            for importer, imported in pairwise(cycle):
                text = importer.read_text().split("\n")
                lines = sorted(set(graph[importer][imported]))
                report += (f"    {importer}:{n}: {text[n - 1].strip()}" for n in lines[:3])
            yield "\n".join(report)
        for file in sorted(graph) if crate.resolve().name == "pml" else ():
            spread = re.search(r"\bimpl\s+(\w+::)*Engine\s*\{", code(file))
            if spread and not ENGINE_HOMES.search(file.resolve().as_posix()):
                yield f"{file}: `impl Engine` belongs in engine/mod.rs or engine/progress"
            for imported in graph[file]:
                here, there = place(file), place(imported)
                if here is not None and there is not None and there > here:
                    yield f"{file}: imports {imported}, which belongs to a later part"


def workspace() -> list[Path]:
    members = tomllib.loads(Path("Cargo.toml").read_text())["workspace"]["members"]
    return [found.parent for member in members for found in Path().glob(f"{member}/Cargo.toml")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crates", nargs="*", type=Path, help="folders; by default the workspace's")
    found = [
        fault for crate in parser.parse_args().crates or workspace() for fault in faults(crate)
    ]
    for fault in found:
        print(fault)
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
