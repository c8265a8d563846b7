#!/usr/bin/env python3
"""Puts the code blocks of the manual into the programs that run them.

Usage: splice.py DIRECTORY [CARGO-MESSAGES]

Each `pages.*.in` beside this file is written to DIRECTORY, with these comments replaced or checked:

    @run PAGE#HEADING            becomes the block under that heading. `:2` names its second block.
    @excerpt PAGE#HEADING FILE   each paragraph of the block must be in FILE, which a test runs.
    @skip PAGE#HEADING REASON    the block cannot run here.

It fails if a block of code has none of them. Given the JSON messages of a cargo build, it also writes
the arguments with which rustc finds that build's crates.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent.parent
CODE = {"c", "cmake", "fortran", "rust", "sh"}
CRATES = {"bytemuck", "taglane", "tokio"}
MARKER = re.compile(r"^ *(?://|!|#) @(run|excerpt|skip) (\S+) ?(.*)\n", re.MULTILINE)


def anchor(heading: str) -> str:
    return re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-"))


def read_blocks() -> dict[str, str]:
    blocks = {}
    for page in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]:
        heading = ""
        seen: Counter[str] = Counter()
        for title, language, code in re.findall(
            r"(?ms)^#+ ([^\n]+)$|^```(\w*)\n(.*?)^```$", page.read_text()
        ):
            if title:
                heading = anchor(title)
            elif language in CODE:
                seen[heading] += 1
                place = f":{seen[heading]}" if seen[heading] > 1 else ""
                blocks[f"{page.name}#{heading}{place}"] = code
    return blocks


def without_indents(text: str) -> str:
    return "\n".join(line.strip() for line in text.strip().splitlines())


def splice(harness: Path, blocks: dict[str, str], used: set[str], faults: list[str]) -> str:
    def replace(marker: re.Match[str]) -> str:
        kind, name, rest = marker.groups()
        used.add(name)
        if name not in blocks:
            faults.append(f"{harness.name} names {name}, which is no block of the manual")
        elif kind == "run":
            return marker[0] + blocks[name]
        elif kind == "skip":
            print(f"skipped: {name}: {rest}")
        else:
            source = without_indents((CHECKOUT / rest).read_text())
            if any(without_indents(part) not in source for part in blocks[name].split("\n\n")):
                faults.append(f"{name} differs from {rest}")
        return marker[0]

    return MARKER.sub(replace, harness.read_text())


def rustc_arguments(messages: Path) -> str:
    arguments = set()
    for line in messages.read_text().splitlines():
        message = json.loads(line)
        for name in message.get("filenames", []):
            crate = message["target"]["name"]
            if crate in CRATES and name.endswith(".rlib"):
                folder = Path(name).parent
                folder = folder if folder.name == "deps" else folder / "deps"
                arguments |= {f"--extern={crate}={name}", f"-Ldependency={folder}"}
    return "".join(f"{argument}\n" for argument in sorted(arguments))


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    directory, blocks = Path(sys.argv[1]), read_blocks()
    used: set[str] = set()
    faults: list[str] = []
    directory.mkdir(parents=True, exist_ok=True)
    for harness in sorted(HERE.glob("pages.*.in")):
        (directory / harness.stem).write_text(splice(harness, blocks, used, faults))
    for name in sorted(blocks.keys() - used):
        faults.append(f"nothing runs {name}: add `@run {name}` to a pages.*.in in {HERE}")
    if len(sys.argv) == 3:
        (directory / "rustc-arguments").write_text(rustc_arguments(Path(sys.argv[2])))
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
