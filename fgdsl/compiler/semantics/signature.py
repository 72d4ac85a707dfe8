"""All that the compiler knows of the data."""

from __future__ import annotations

from typing import NamedTuple

from fgdsl.compiler.semantics.names import Names
from fgdsl.runtime import binding
from fgdsl.runtime.columns import Data


class Entry(NamedTuple):
    name: str
    rank: int
    gaps: bool  # it is observed, and some entries are missing


Signature = tuple[Entry, ...]


def signature_of(names: Names, data: Data) -> Signature:
    bounds = {getattr(s.arguments["bound"], "name", None) for s in names.statements if s.kind == "index"}
    binding.require(data, (name for name in names.inputs if name not in bounds))  # a bound may come from a length
    return tuple(
        Entry(name, data[name].rank, name in names.definitions and bool(data[name].missing.any()))
        for name in (*names.inputs, *names.defaults, *names.indices, *names.definitions)
        if name in data
    )
