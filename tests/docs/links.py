#!/usr/bin/env python3
"""Checks that each link in the manual leads to a file or heading, and that the README lists each page."""

import re
import sys
from pathlib import Path

from splice import CHECKOUT, anchor


def prose(page: Path) -> str:
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def main() -> None:
    faults, manual = [], sorted(CHECKOUT.glob("docs/*.md"))
    for page in [*sorted(CHECKOUT.glob("*.md")), *manual]:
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
