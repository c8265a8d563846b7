#!/usr/bin/env python3
"""Runs check-imports.py on small crates with and without faults."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().with_name("check-imports.py")
LAYERED = {
    "lib.rs": "mod high;\nmod low;\npub use high::High;\npub use low::*;",
    "high/mod.rs": "mod inner;\npub use self::inner::Inner as High;",
    "high/inner.rs": "use crate::{Low, low::{self}};\npub struct Inner(Low);",
    "low.rs": "pub struct Low;",
}


def check(files: dict[str, str]) -> tuple[int, str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            file = Path(folder, "pml/src", name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        command = [sys.executable, str(SCRIPT), "pml"]
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return run.returncode, run.stdout + run.stderr


class CheckImports(unittest.TestCase):
    def test_a_cycle_is_shown_with_its_lines(self) -> None:
        for line in (
            "use crate::High;",
            "use super::{high::{High as Other}};",
            "use crate::high; fn f(_: high::High) {}",
            "use crate::*; impl High {}",
            "fn f() { crate::high::inner::Inner::new(); }",
        ):
            with self.subTest(line):
                status, output = check(LAYERED | {"low.rs": f"pub struct Low;\n{line}"})
                self.assertEqual(status, 1)
                self.assertIn(f"pml/src/low.rs:2: {line}", output)
                self.assertIn("pml/src/high/inner.rs:1: use crate::{Low", output)

    def test_a_cycle_of_three_is_shown_once(self) -> None:
        files = {f"{a}.rs": f"pub fn f() {{ super::{b}::f() }}" for a, b in ("ab", "bc", "ca")}
        status, output = check(files | {"lib.rs": "mod a; mod b; mod c;"})
        self.assertEqual((status, output.count("import cycle")), (1, 1))

    def test_comments_literals_and_tests_import_nothing(self) -> None:
        low = """/// See [`crate::High`].
            pub struct Low;
            const TEXT: (char, &str) = ('"', "crate::High");
            #[cfg(test)]
            mod checks { use crate::High; }"""
        self.assertEqual(check(LAYERED | {"low.rs": low}), (0, ""))

    def test_impl_engine_stays_at_home(self) -> None:
        files = {"lib.rs": "mod engine;", "engine/mod.rs": "mod progress; mod send; struct Engine;"}
        files |= {f"engine/{name}.rs": "impl super::Engine {}" for name in ("progress", "send")}
        status, output = check(files)
        self.assertEqual((status, output.count("impl Engine")), (1, 1))
        self.assertIn("send.rs", output)


if __name__ == "__main__":
    unittest.main()
