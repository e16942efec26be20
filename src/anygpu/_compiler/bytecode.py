"""The names that a function's code uses."""

from __future__ import annotations

import dis
import enum
import functools
from types import CodeType
from typing import NamedTuple

_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}
_CELLS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "STORE_DEREF", "DELETE_DEREF"}
_LOADS_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_STORES_ATTRIBUTE = {"STORE_ATTR", "DELETE_ATTR"}
_MEASURES = {"shape", "dtype", "ndim", "size"}
_CONSTRUCTORS = ("__init__", "__post_init__")


class Use(enum.IntEnum):
    """The most that code does with a variable."""

    APPENDED = 0  # only `name.append(...)`
    MEASURED = 1  # only `name.shape`, `len(name)` and their like
    UPDATED = 2  # only assigned, or the target of `+=` and its like
    READ = 3


class Names(NamedTuple):
    globals: dict[str, Use]
    cells: dict[str, Use]
    attributes: set[str]
    modules: set[str]


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
    at = instruction.positions
    return None if at is None or at.col_offset is None else (at.lineno, at.col_offset)


@functools.lru_cache(4096)
def names_in(code: CodeType) -> Names:
    """Those of the functions and comprehensions within it too."""
    found = Names({}, {}, set(), set())
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    # An augmented assignment starts where its target does.
    updates = {_start(i) for i in instructions if i.opname == "BINARY_OP" and i.argrepr[-1] == "="}
    for before, this, following in zip(
        instructions, instructions[1:], instructions[2:], strict=False
    ):
        operation, name = this.opname, this.argval
        if operation in _GLOBALS or operation in _CELLS:
            use = Use.READ
            if not operation.startswith("LOAD") or _start(this) in updates - {None}:
                use = Use.UPDATED
            elif following.opname in _LOADS_ATTRIBUTE and following.argval == "append":
                use = Use.APPENDED
            elif (following.opname == "LOAD_ATTR" and following.argval in _MEASURES) or (
                (before.opname, before.argval) == ("LOAD_GLOBAL", "len")
                and "CALL" in following.opname
            ):
                use = Use.MEASURED
            _note(found.globals if operation in _GLOBALS else found.cells, name, use)
        elif operation in _LOADS_ATTRIBUTE or (
            operation in _STORES_ATTRIBUTE and code.co_name not in _CONSTRUCTORS
        ):
            found.attributes.add(name)
        elif operation == "IMPORT_NAME":
            found.modules.add(name)
        elif operation == "MATCH_CLASS":
            found.attributes.add("__dict__")  # a pattern may read any attribute
    for inner in (names_in(item) for item in code.co_consts if isinstance(item, CodeType)):
        for ours, theirs in ((found.globals, inner.globals), (found.cells, inner.cells)):
            for name, use in theirs.items():
                _note(ours, name, use)
        found.attributes.update(inner.attributes)
        found.modules.update(inner.modules)
    return found


def _note(uses: dict[str, Use], name: str, use: Use) -> None:
    uses[name] = max(use, uses.get(name, use))
