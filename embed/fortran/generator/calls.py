"""How each C function becomes a Fortran subroutine, and the C glue that lies between the two.

The rules go by a parameter's type and name, so a new function needs no entry here unless its
parameters mean something new. A pointer that no rule knows is passed as a `type(c_ptr)`.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from header import Function, Header, Unsupported, Variable

# The functions that src/ gives a form of its own.
BY_HAND = {
    "taglane_error_departure",
    "taglane_error_message",
    "taglane_error_rank",
    "taglane_error_set",
    "taglane_halo_open",
    "taglane_halo_open_mesh",
    "taglane_halo_open_subdomain",
    "taglane_settings_list",
    "taglane_version",
}
# Those that it wraps. Their generated forms are private, and begin with `raw_`.
WRAPPED = {
    "taglane_allocation_is_shared",
    "taglane_thread_open",
    "taglane_worker_counters",
    "taglane_worker_open",
    "taglane_worker_progress",
    "taglane_worker_report",
    "taglane_worker_transports",
}
# Those to which it adds forms, so that they must be generic.
EXTENDED = {"taglane_lane_acquire", "taglane_recv_alloc"}

# Those that C has twice, the second time with `_timeout`. In Fortran that is an optional argument.
TIMED = {"taglane_lane_flush"}

# The callbacks that src/ has abstract interfaces for. Others are passed as a `type(c_funptr)`.
PROCEDURES = {"taglane_allocator", "taglane_task"}

BUFFERS = {"buffer", "data", "input", "output", "payload"}
# The numbers of an atomic operation, whose type Fortran can tell.
OPERANDS = {"expected", "operand", "result"}
# The lengths of the array that comes before them.
COUNTS = {"argument_count", "capacity", "count"}
# Places in an array, which Fortran counts from 1.
POSITIONS = {"axis", "first", "index"}
# Sizes that always fit a default integer.
SMALL = {"axis", "completed", "count", "index"}

# What an argument stands for when it is left out. A key is `parameter` or `function.parameter`.
DEFAULTS = {
    "timeout_ns": "TAGLANE_FOREVER",
    "context": "NULL",
    "recv_alloc.limit": "SIZE_MAX",
    "recv_alloc.if_longer": "TAGLANE_KEEP_LONGER",
    "recv_alloc_with.limit": "SIZE_MAX",
    "recv_alloc_with.if_longer": "TAGLANE_KEEP_LONGER",
    "put.tag": "TAGLANE_NO_TAG",
    "get.tag": "TAGLANE_NO_TAG",
    "iput.tag": "TAGLANE_NO_TAG",
    "iget.tag": "TAGLANE_NO_TAG",
    "iput_split.tag": "TAGLANE_NO_TAG",
    "active_open.window": "(taglane_window){0}",
    "active_request.offset": "TAGLANE_NO_OFFSET",
    "active_reply.offset": "TAGLANE_NO_OFFSET",
    "halo_start.first": "0",
    "halo_start.count": "fields_from(&call, *halo, first_value)",
    "halo_start_sum.first": "0",
    "halo_start_sum.count": "fields_from(&call, *halo, first_value)",
}
# The pointers that may be left out, and are then null.
OPTIONAL = {
    *("arguments", "options", "payload", "status", "statuses"),
    *("window_access.local", "window_access.remote"),
    *("allreduce.input", "reduce.input", "scan.input", "exclusive_scan.input", "alltoall.input"),
    *("reduce.output", "gather.output", "gatherv.output", "scatter.input", "scatterv.input"),
    *("gatherv.lens", "scatterv.lens"),
}
# The arrays that have no count of their own, and the entries that they need.
ENTRIES = {
    "coordinates": "cartesian->axis_count",
    "neighbours": "2",
    "indices": "requests_count",
    "statuses": "requests_count",
}
# The `len` of each collective call that has two buffers, which also checks their sizes.
LENGTHS = {
    "allreduce": "alike(&call, &input_span, &output_span)",
    "scan": "alike(&call, &input_span, &output_span)",
    "exclusive_scan": "alike(&call, &input_span, &output_span)",
    "reduce": "alike(&call, &input_span, is_root(&call, *comm, root) ? &output_span : NULL)",
    "gather": "block_of(&call, *comm, root, &input_span, &output_span)",
    "allgather": "block_of(&call, *comm, NULL, &input_span, &output_span)",
    "scatter": "block_of(&call, *comm, root, &output_span, &input_span)",
    "alltoall": "share_of(&call, *comm, alike(&call, &input_span, &output_span))",
}

KINDS = {
    "int": "c_int",
    "uint32_t": "c_int32_t",
    "int64_t": "c_int64_t",
    "uint64_t": "c_int64_t",
    "size_t": "c_size_t",
}
# Without `target`, a compiler may assume that a call neither writes through the pointers in an
# argument nor keeps them, and so go on using what it has cached of a program's array.
ADDRESS = "type(c_ptr), target"
ANY_ARRAY = "type(*), dimension(..)"
DESCRIPTOR = "const CFI_cdesc_t"


@dataclass(frozen=True)
class Dummy:
    """A dummy argument. C gets each by reference."""

    name: str
    declaration: str
    c_type: str
    is_optional: bool = False
    # An optional one that comes after `ierror`, and is given by keyword.
    is_keyword: bool = False


@dataclass
class Call:
    """One specific subroutine: a C function with some arguments fixed, for one kind of sizes."""

    name: str
    function: Function
    header: Header
    fixed: dict[str, str]
    size_type: str
    has_sizes: bool = False
    dummies: list[Dummy] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    last_buffer: Variable | None = None
    last_array: str = ""

    def __post_init__(self) -> None:
        parameters = self.function.parameters
        for given, following in zip(parameters, [*parameters[1:], Variable("", "")]):
            self.arguments.append(self.fixed.get(given.name) or self.argument(given, following))
        leading = [dummy for dummy in self.dummies if not dummy.is_keyword]
        ierror = Dummy("ierror", "integer(c_int), intent(out)", "int", is_optional=True)
        self.dummies = [*leading, ierror, *(each for each in self.dummies if each.is_keyword)]

    @property
    def stem(self) -> str:
        return self.function.name.removeprefix("taglane_")

    def has(self, name: str) -> bool:
        return any(given.name == name for given in self.function.parameters)

    def is_handle(self, given: Variable) -> bool:
        return given.base in self.header.structs and self.header.structs[given.base].is_handle

    def is_optional(self, given: Variable) -> bool:
        return not OPTIONAL.isdisjoint([given.name, f"{self.stem}.{given.name}"])

    def default(self, given: Variable) -> str | None:
        return DEFAULTS.get(f"{self.stem}.{given.name}", DEFAULTS.get(given.name))

    def keeps_buffers(self) -> bool:
        """Whether the library may use the buffers after the call has returned."""
        made = (each for each in self.function.parameters if each.name not in self.fixed)
        return any(
            each.pointers and (each.base == "taglane_request" or each.name == "memory")
            for each in made
        )

    def fortran_type(self, given: Variable) -> str:
        if given.base in self.header.callbacks:
            return "type(c_funptr)"
        if given.base in self.header.structs:
            members = self.header.structs[given.base].fields
            # The reason is that of ADDRESS.
            target = ", target" if any(member.pointers for member in members) else ""
            return f"type({given.base}){target}"
        if given.base in KINDS:
            return f"integer({KINDS[given.base]})"
        raise Unsupported(f"the type of `{given.name}` in {self.function.name}")

    def keyword(self, name: str, declaration: str, c_type: str) -> None:
        self.dummies.append(Dummy(name, f"{declaration}, intent(in)", c_type, True, True))

    def argument(self, given: Variable, following: Variable) -> str:
        """Adds what a parameter needs, and gives the C expression that is passed for it."""
        name = given.name
        if not given.pointers:
            return self.value(given)
        if given.pointers == 1 and given.base == "void":
            if name in BUFFERS or (name == "memory" and following.name == "len"):
                return self.buffer(given)
            if name in OPERANDS:
                return self.operand(given)
        if given.pointers > 1 or given.base in ("void", "char"):
            return self.address(given)
        if given.base == "taglane_options" and self.last_buffer:
            return self.options(given, self.last_buffer)
        if given.base == "taglane_reduction":
            return self.reduction()
        if given.base == "size_t" and name.endswith(("lens", "offsets")):
            return self.blocks(given)
        if name in ENTRIES or (following.name in COUNTS and not following.pointers):
            return self.array(given)
        return self.size_result(given) if given.base == "size_t" else self.reference(given)

    def value(self, given: Variable) -> str:
        name, default = given.name, self.default(given)
        if name in COUNTS and self.last_array:
            array, self.last_array = self.last_array, ""
            return f"{array}_count"
        if name.endswith("len") and self.last_buffer:
            length = LENGTHS.get(self.stem, f"{self.last_buffer.name}_span.len")
            self.before.append(f"size_t {name} = {length};")
            return name
        if name == "number" and self.has("operand"):
            self.before.append("int number = atomic_type(&call, operand, expected, result);")
            return name
        if given.base in PROCEDURES:
            self.dummies.append(Dummy(name, f"procedure({given.base})", "void"))
            return f"({given.base}){name}"
        c_type, expression = given.base, f"*{name}"
        if given.base in ("size_t", "uint32_t") or name == "offset":
            is_small = name in SMALL or name in POSITIONS
            c_type = "int" if is_small else "int64_t" if default else self.size()
        if given.base in ("size_t", "uint32_t"):
            expression = f'from_fortran(&call, *{name}, {int(name in POSITIONS)}, "{name}")'
        declaration = self.fortran_type(Variable(name, c_type))
        if default:
            self.keyword(name, declaration, f"const {c_type}")
            expression = f"{name} ? {expression} : {default}"
        else:
            self.dummies.append(Dummy(name, f"{declaration}, intent(in)", f"const {c_type}"))
        self.before.append(f"{given.base} {name}_value = {expression};")
        return f"{name}_value"

    def size(self) -> str:
        self.has_sizes = True
        return self.size_type

    def size_result(self, given: Variable) -> str:
        name = given.name
        c_type = "int" if name in SMALL else self.size()
        declaration = f"integer({KINDS[c_type]}), intent(out)"
        self.dummies.append(Dummy(name, declaration, c_type))
        result = f"{name}_result + 1" if name in POSITIONS else f"{name}_result"
        start = "0"
        if name == "index":
            # C says "none" by the count, and Fortran by zero.
            result, start = f"({result}) % (requests_count + 1)", "requests_count"
        self.before.append(f"size_t {name}_result = {start};")
        limit = "INT_MAX" if c_type == "int" else "INT64_MAX"
        self.after.append(f'*{name} = ({c_type})to_fortran(&call, {result}, {limit}, "{name}");')
        return f"&{name}_result"

    def reference(self, given: Variable) -> str:
        name, intent = given.name, "in" if given.is_const else "out"
        if given.base in self.header.structs and not given.is_const:
            # A handle that comes first is one that the call uses up. Any other is one that it makes.
            if self.is_handle(given) and given != self.function.parameters[0]:
                self.before.append(f"if ({name}) {name}->id = 0;")
            else:
                intent = "inout"
        c_type = f"const {given.base}" if given.is_const else given.base
        declaration = f"{self.fortran_type(given)}, intent({intent})"
        is_optional = self.is_optional(given)
        is_keyword = is_optional and name != "status"
        self.dummies.append(Dummy(name, declaration, c_type, is_optional, is_keyword))
        return name

    def address(self, given: Variable) -> str:
        name = given.name
        if given.pointers > 1:
            c_type = f"{'const ' * given.is_const}{given.base} *"
            self.dummies.append(Dummy(name, "type(c_ptr), intent(out)", c_type))
            self.before.append(f"*{name} = NULL;")
            return name
        if default := self.default(given):
            self.keyword(name, ADDRESS, "void *const")
            return f"{name} ? *{name} : {default}"
        self.dummies.append(Dummy(name, f"{ADDRESS}, intent(in)", "void *const"))
        return f"*{name}"

    def array(self, given: Variable) -> str:
        name, is_optional = given.name, self.is_optional(given)
        intent = "in" if given.is_const else "inout"
        is_positions = name == "indices"
        kind = "integer(c_int)" if is_positions else self.fortran_type(given)
        declaration = f"{kind}, dimension(:), contiguous, intent({intent})"
        self.dummies.append(Dummy(name, declaration, DESCRIPTOR, is_optional))
        needed = ENTRIES.get(name, "0")
        self.before.append(f'void *{name}_start = entries(&call, {name}, {needed}, "{name}");')
        if name not in ENTRIES:
            self.before.append(f"size_t {name}_count = elements({name});")
            self.last_array = name
        if given.base == "taglane_access":
            self.before.append(f"check_accesses(&call, {name}_start, {name}_count);")
        if not is_positions:
            return f"{name}_start"
        self.before.append(f"size_t *{name}_found = scratch(&call, {needed});")
        self.after.append(f"count_from_one({name}_start, {name}_found, completed_result);")
        return f"{name}_found"

    def buffer(self, given: Variable) -> str:
        name, self.last_buffer = given.name, given
        # Only a variable may be given for `inout`. An expression or an array with a vector
        # subscript would be a temporary, which is gone by the time that the library uses it.
        attributes = "intent(in)" if given.is_const else "intent(inout)"
        if self.keeps_buffers():
            attributes = "intent(inout), asynchronous, target"
        self.dummies.append(
            Dummy(name, f"{ANY_ARRAY}, {attributes}", DESCRIPTOR, self.is_optional(given))
        )
        takes_gaps = any(each.base == "taglane_options" for each in self.function.parameters)
        describe = "with_gaps" if takes_gaps else "without_gaps"
        self.before.append(f"span {name}_span;")
        self.before.append(f'{describe}(&call, &{name}_span, {name}, "{name}");')
        return f"{name}_span.start"

    def operand(self, given: Variable) -> str:
        intent = "in" if given.is_const else "inout"
        self.dummies.append(Dummy(given.name, f"{ANY_ARRAY}, intent({intent})", DESCRIPTOR, True))
        return f"{given.name} ? {given.name}->base_addr : NULL"

    def options(self, given: Variable, buffer: Variable) -> str:
        has_modes = given.name == "options" and (buffer.is_const or self.has("window"))
        if has_modes:
            self.keyword("mode", "integer(c_int)", "const int")
        return f"options_of(&{buffer.name}_span, {'mode' if has_modes else 'NULL'})"

    def reduction(self) -> str:
        self.dummies.append(Dummy("operation", "integer(c_int), intent(in)", "const int"))
        self.dummies.append(
            Dummy("callback", "procedure(taglane_combiner)", "combiner", True, True)
        )
        self.keyword("context", ADDRESS, "void *const")
        self.before.append(
            "taglane_reduction reduction =\n"
            "        reduction_of(&call, input ? input : output, *operation, callback, context);"
        )
        return "&reduction"

    def blocks(self, given: Variable) -> str:
        """The counts and displacements of a call with blocks of any lengths, in elements."""
        prefix = given.name.removesuffix("lens").removesuffix("offsets")
        counts, places = f"{prefix}counts", f"{prefix}displacements"
        declaration = "integer(c_int), dimension(:), contiguous"
        if given.name.endswith("lens"):
            is_optional = self.is_optional(given)
            self.dummies.append(
                Dummy(counts, f"{declaration}, intent(in)", DESCRIPTOR, is_optional)
            )
            self.keyword(places, declaration, DESCRIPTOR)
            assert self.last_buffer, "the lengths follow their buffer"
            root = "root" if self.has("root") else "NULL"
            self.before.append(
                f"blocks {prefix}listed =\n        "
                f"blocks_of(&call, *comm, {root}, &{self.last_buffer.name}_span, {counts}, {places});"
            )
        return f"{prefix}listed.{given.name.removeprefix(prefix)}"


def forms(function: Function) -> dict[str, dict[str, str]]:
    """The subroutines that a function becomes, each with the arguments that it fixes."""
    name, stem = function.name, function.name.removeprefix("taglane_")
    if name in BY_HAND or name in TIMED:
        return {}
    if name.removesuffix("_timeout") in TIMED:
        return {name.removesuffix("_timeout"): {}}
    if name in WRAPPED:
        return {f"raw_{stem}": {}}
    if name == "taglane_window_open":
        return {name: {}, "taglane_window_allocate": {"memory": "NULL"}}
    if any(given.name == "form" for given in function.parameters):
        return {
            name: {"form": "TAGLANE_BLOCKING", "request": "NULL"},
            f"taglane_i{stem}": {"form": "TAGLANE_NONBLOCKING"},
            f"{name}_init": {"form": "TAGLANE_PERSISTENT"},
        }
    return {name: {}}


def subroutines(header: Header) -> dict[str, list[Call]]:
    """Each subroutine by name, with its specific forms: two if it takes sizes of either kind."""
    found = {}
    for function in header.functions.values():
        for name, fixed in forms(function).items():
            stem = name.removeprefix("taglane_")
            calls = [
                Call(f"{stem}_{kind}", function, header, fixed, kind) for kind in ("int", "int64_t")
            ]
            if not calls[0].has_sizes:
                calls = [
                    Call(f"{stem}_c" if name in EXTENDED else name, function, header, fixed, "")
                ]
            found[name] = calls
    return found
