"""An account of a program and one run of it, for people."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from fgdsl.compiler.driver import Compiled
from fgdsl.compiler.semantics.expressions import Dim
from fgdsl.compiler.semantics.model import Input, Variable
from fgdsl.errors import ConvergenceWarning, element
from fgdsl.runtime.axes import Lengths
from fgdsl.runtime.interface import Interface
from fgdsl.runtime.report import printable


def describe(compiled: Compiled, interface: Interface, data: Any, options: Mapping[str, Any]) -> str:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = interface(data, **options)
    model, lengths = compiled.model, result.lengths
    progress = f"{'converged' if result.converged else 'did NOT converge'} in {result.iterations} iterations"
    sources: list[Input | Variable] = [*model.inputs.values(), *model.variables.values()]
    sections = {
        "Names": [_entry(source, lengths) for source in sources],
        "Ranges": [f"{name} < {_length(dim, lengths)}" for name, dim in model.indices.items()],
        "Schedule": str(compiled.schedule).splitlines(),
        "Back ends": result.back_ends or ["none: node rules give every message"],
        "Approximations": (result.approximations or ["none: the result is exact"])
        + [progress] * bool(result.iterations),
    }
    return "\n\n".join("\n".join(_section(title, lines)) for title, lines in sections.items() if lines)


def _section(title: str, lines: list[str]) -> Iterator[str]:
    yield title
    yield from (f"  {printable(line)}" for line in lines)


def _length(dim: Dim, lengths: Lengths) -> int | None:
    return lengths.of(dim.root.name) if dim.root.name in lengths else dim.literal


def _entry(source: Input | Variable, lengths: Lengths) -> str:
    name = element(source.name, (_length(dim, lengths) for dim in source.dims))
    if isinstance(source, Input):
        return f"{name}: input" + (f", subscripts {source.into.root.name}" if source.into else "")
    values = f"one of {_length(source.states, lengths)} states" if source.states else source.values
    return f"{name}: {values}, {'partly missing' if source.gaps else 'observed' if source.observed else 'unknown'}"
