"""Reads taglane.h, which cbindgen writes in a small and regular subset of C."""

from __future__ import annotations

import re
from dataclasses import dataclass, field


class Unsupported(Exception):
    """The header has something that the generator cannot put into Fortran."""


@dataclass(frozen=True)
class Variable:
    """A parameter of a function, or a field of a struct."""

    name: str
    base: str
    pointers: int = 0
    is_const: bool = False
    extent: str = ""
    comment: str = ""


@dataclass(frozen=True)
class Constant:
    name: str
    value: int
    comment: str


@dataclass(frozen=True)
class Struct:
    name: str
    fields: list[Variable]
    comment: str

    @property
    def is_handle(self) -> bool:
        return [member.name for member in self.fields] == ["id"]


@dataclass(frozen=True)
class Function:
    name: str
    parameters: list[Variable]


@dataclass
class Header:
    constants: dict[str, Constant] = field(default_factory=dict)
    structs: dict[str, Struct] = field(default_factory=dict)
    callbacks: set[str] = field(default_factory=lambda: {FUNCTION_POINTER})
    functions: dict[str, Function] = field(default_factory=dict)


FUNCTION_POINTER = "function pointer"
COMMENT = r"((?:^ *//.*\n)*)"


def prose(comment: str) -> str:
    return " ".join(comment.replace("//", " ").split())


def variable(text: str, comment: str = "") -> Variable:
    if callback := re.search(r"\(\*(\w+)\)", text):
        return Variable(callback[1], FUNCTION_POINTER, comment=prose(comment))
    found = re.fullmatch(r"\s*(const )?(\w+) ((?:\*(?:const )?)*)(\w+)(?:\[(\w+)\])?\s*", text)
    if not found:
        raise Unsupported(f"the declaration `{text.strip()}`")
    const, base, stars, name, extent = found.groups(default="")
    return Variable(name, base, stars.count("*"), bool(const), extent, prose(comment))


def integer(name: str, text: str) -> int:
    if not re.fullmatch(r"\(?-?\d+( - \d+)?\)?", text):
        raise Unsupported(f"the value `{text}` of {name}")
    return sum(int(term) for term in re.findall(r"-?\d+", text.replace("- ", "-")))


def parse(text: str) -> Header:
    header = Header()
    for comment, name, value in re.findall(
        COMMENT + r"#define (\w+) ([^\"\n]+)$", text, re.MULTILINE
    ):
        header.constants[name] = Constant(name, integer(name, value), prose(comment))
    struct = COMMENT + r"typedef struct \{\n((?: .*\n)*)\} (\w+);"
    for comment, body, name in re.findall(struct, text, re.MULTILINE):
        members = re.findall(COMMENT + r"^ +([^/; ][^;]*);", body, re.MULTILINE)
        fields = [variable(member, remark) for remark, member in members]
        header.structs[name] = Struct(name, fields, prose(comment))
    header.callbacks.update(re.findall(r"^typedef .*?\(\*(\w+)\)", text, re.MULTILINE))
    for name, listed in re.findall(r"^\w[\w *]*\b(taglane_\w+)\(([^;]*)\);", text, re.MULTILINE):
        parameters = [] if listed == "void" else [variable(each) for each in listed.split(",")]
        header.functions[name] = Function(name, parameters)
    return header
