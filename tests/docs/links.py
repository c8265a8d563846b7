#!/usr/bin/env python3
"""Checks that each link in the manual leads to a file or heading, that each target which it gives to
make exists, and that the README lists each page."""

import re
import sys
from pathlib import Path

from splice import CHECKOUT, anchor


def prose(page: Path) -> str:
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def make_targets() -> set[str]:
    files = [CHECKOUT / "Makefile", *CHECKOUT.glob("*/*.mk"), *CHECKOUT.glob("*/*/*.mk")]
    lists = (re.findall(r"(?m)^\.PHONY:(.*)$", file.read_text()) for file in files)
    return {target for found in lists for names in found for target in names.split()}


def main() -> None:
    faults, manual, targets = [], sorted(CHECKOUT.glob("docs/*.md")), make_targets()
    for page in [*sorted(CHECKOUT.glob("*.md")), *manual]:
        commands = re.findall(r"(?m)^make ([a-z][\w-]*)(?: +[A-Z#].*)?$", page.read_text())
        for target in {*commands, *re.findall(r"`make ([a-z][\w-]*)", prose(page))} - targets:
            faults.append(f"{page.name}: make has no target {target}")
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
            name, _, heading = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists():
                faults.append(f"{page.name}: there is no {name}")
            elif heading and heading not in map(
                anchor, re.findall(r"(?m)^#+ (.+)$", prose(target))
            ):
                faults.append(f"{page.name}: there is no heading {link}")
    index = prose(CHECKOUT / "README.md").partition("## Documentation")[2]
    faults += [
        f"the README omits {page.name}" for page in manual if f"(docs/{page.name})" not in index
    ]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
