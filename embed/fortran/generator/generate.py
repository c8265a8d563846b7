#!/usr/bin/env python3
"""Writes the Fortran module and its C glue, from taglane.h and the parts in src/.

Usage: generate.py HEADER DIRECTORY
"""

from __future__ import annotations

import re
import sys
import textwrap
from collections import Counter
from itertools import product
from pathlib import Path

from calls import KINDS, Call, subroutines
from header import Constant, Header, Struct, Unsupported, Variable, parse

SOURCE = Path(__file__).resolve().parent.parent / "src"
# The parts of the glue, each after those that it uses.
GLUE = ["errors", "arrays", "collectives", "halos", "windows"]
NOTICE = "Generated from taglane.h. Licence: MIT OR Apache-2.0."

# The glue fills these in from a program's arrays.
HIDDEN_STRUCTS = {
    f"taglane_{name}"
    for name in ("axis", "field", "grid", "mesh", "options", "reduction", "subdomain")
}
# The module has types of its own with these names. C's are private, and begin with `raw_`.
WRAPPED_STRUCTS = {"taglane_setting"}
# Fortran has a subroutine for each form of a collective call, and one order for its arrays.
HIDDEN_CONSTANTS = re.compile(r"TAGLANE_((NON)?BLOCKING|PERSISTENT|\w+_MAJOR(?<!VERSION_MAJOR))")
LONG_CONSTANTS = {"TAGLANE_FOREVER", "TAGLANE_NO_OFFSET", "TAGLANE_NOW"}

# The ranks and types for which the module gives typed pointers.
RANKS = range(1, 8)
POINTEES = {
    "int8": "integer(c_int8_t)",
    "int16": "integer(c_int16_t)",
    "int32": "integer(c_int32_t)",
    "int64": "integer(c_int64_t)",
    "real32": "real(c_float)",
    "real64": "real(c_double)",
    "complex32": "complex(c_float_complex)",
    "complex64": "complex(c_double_complex)",
}


def remark(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent=f"{indent}! ", subsequent_indent=f"{indent}! ")


def statement(text: str, indent: str) -> list[str]:
    lines = textwrap.wrap(text, 98, initial_indent=indent, subsequent_indent=indent + " " * 4)
    return [f"{line} &" for line in lines[:-1]] + lines[-1:]


def constant(given: Constant) -> list[str]:
    kind = "c_int64_t" if given.name in LONG_CONSTANTS else "c_int"
    # The standard's integers are symmetric, so the lowest one can only be given by its bits.
    value = "ibset(0_c_int, 31)" if given.value == -(2**31) else given.value
    declaration = f"  integer({kind}), parameter, public :: {given.name} = {value}"
    return [*remark(given.comment, "  "), declaration]


def measure(header: Header, member: Variable) -> tuple[int, int]:
    """The size and alignment of a field on a 64-bit system. The glue asserts the result."""
    size = alignment = 4 if member.base in ("int", "uint32_t") and not member.pointers else 8
    if member.base in header.structs and not member.pointers:
        size = size_of(header, header.structs[member.base])
    named = header.constants.get(member.extent)
    return size * (named.value if named else int(member.extent or 1)), alignment


def size_of(header: Header, struct: Struct) -> int:
    end = 0
    for member in struct.fields:
        size, alignment = measure(header, member)
        end += -end % alignment + size
    return end + -end % max(measure(header, member)[1] for member in struct.fields)


def derived_type(header: Header, struct: Struct) -> list[str]:
    name, access = struct.name, "public"
    if name in WRAPPED_STRUCTS:
        name, access = name.replace("taglane_", "raw_"), "private"
    lines = [*remark(struct.comment, "  "), f"  type, bind(c), {access} :: {name}"]
    for member in struct.fields:
        if member.pointers:
            kind, zero = "type(c_ptr)", "c_null_ptr"
        elif member.base in header.callbacks:
            kind, zero = "type(c_funptr)", "c_null_funptr"
        elif member.base in header.structs:
            kind, zero = f"type({member.base})", f"{member.base}()"
        elif member.base in KINDS:
            kind = f"integer({KINDS[member.base]})"
            zero = str(size_of(header, struct) if member.name == "struct_size" else 0)
        else:
            raise Unsupported(f"the type of `{member.name}` in {struct.name}")
        shape = f"({member.extent})" if member.extent else ""
        lines += [*remark(member.comment, "    "), f"    {kind} :: {member.name}{shape} = {zero}"]
    return [*lines, f"  end type {name}", ""]


def label(call: Call) -> str:
    return f"taglane_fortran_{call.name.removeprefix('taglane_')}"


def interface(name: str, calls: list[Call]) -> list[str]:
    generic = "" if calls[0].name == name else f" {name}"
    lines = [f"  public :: {name}"] if name.startswith("taglane_") else []
    lines.append(f"  interface{generic}")
    for call in calls:
        names = ", ".join(dummy.name for dummy in call.dummies)
        lines += statement(f'subroutine {call.name}({names}) bind(c,name="{label(call)}")', " " * 4)
        lines += ["      import", "      implicit none (type, external)"]
        for dummy in call.dummies:
            optional = ", optional" if dummy.is_optional else ""
            lines.append(f"      {dummy.declaration}{optional} :: {dummy.name}")
        lines.append(f"    end subroutine {call.name}")
    return [*lines, f"  end interface{generic}", ""]


def glue(name: str, call: Call) -> list[str]:
    parameters = ",\n        ".join(f"{dummy.c_type} *{dummy.name}" for dummy in call.dummies)
    arguments = ",\n            ".join(call.arguments)
    shown = name.replace("raw_", "taglane_")
    body = [
        f'call_state call = {{.name = "{shown}"}};',
        *call.before,
        f"if (!call.code) call.code = {call.function.name}(\n            {arguments});",
        *call.after,
        "finish(&call, ierror);",
    ]
    return [
        f"void {label(call)}(\n        {parameters}) {{",
        *(f"    {it}" for it in body),
        "}",
        "",
    ]


def fill(template: str, parts: dict[str, list[str]]) -> str:
    """Replaces each `@part` line, and repeats what lies between `@each` and `@end`."""

    def repeat(found: re.Match[str]) -> str:
        copies = []
        for (kind, pointee), rank in product(POINTEES.items(), RANKS if found[1] else [1]):
            words = {
                "KIND": kind,
                "TYPE": pointee,
                "RANK": str(rank),
                "DEFERRED": ", ".join(":" * rank),
                "BOUNDS": ", &\n        ".join(f"lower({d}):upper({d})" for d in RANKS[:rank]),
            }
            copy = found[2]
            for word, meaning in words.items():
                copy = copy.replace(word, meaning)
            copies.append(copy)
        return "".join(copies)

    text = re.sub(r"(?ms)^ *! @each pointee( of each rank)?\n(.*?)^ *! @end\n", repeat, template)
    return re.sub(r"(?m)^ *! @(\w+)$", lambda found: "\n".join(parts[found[1]]), text)


def generate(header: Header) -> dict[str, str]:
    structs = [each for each in header.structs.values() if each.name not in HIDDEN_STRUCTS]
    constants = [it for it in header.constants.values() if not HIDDEN_CONSTANTS.fullmatch(it.name)]
    calls = subroutines(header)
    names = [*calls, *(each.name for each in structs), *(each.name for each in constants)]
    for name, times in Counter(name.lower() for name in names).items():
        if times > 1:
            raise Unsupported(f"two things named {name}, since Fortran ignores case")
    module = {
        "notice": [f"! {NOTICE}"],
        "constants": [line for each in constants for line in constant(each)],
        "types": [line for each in structs for line in derived_type(header, each)],
        "interfaces": [line for name in calls for line in interface(name, calls[name])],
    }
    sizes = [
        f'_Static_assert(sizeof({each.name}) == {size_of(header, each)}, "as in the module");'
        for each in structs
    ]
    functions = [line for name in calls for call in calls[name] for line in glue(name, call)]
    by_hand = "\n".join((SOURCE / f"{part}.c").read_text() for part in GLUE)
    return {
        "taglane.f90": fill((SOURCE / "taglane.f90.in").read_text(), module),
        "taglane_glue.c": "\n".join([f"// {NOTICE}", "", by_hand, *sizes, "", *functions]),
    }


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    header, directory = Path(sys.argv[1]), Path(sys.argv[2])
    try:
        files = generate(parse(header.read_text()))
    except Unsupported as what:
        rules = Path(__file__).parent
        sys.exit(
            f"{header} cannot be put into Fortran. Teach the generator in {rules} about {what}"
        )
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(text)


if __name__ == "__main__":
    main()
