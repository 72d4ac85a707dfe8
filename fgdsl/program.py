"""A model compiled for one kind of data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from typing import Any

import networkx as nx
import numpy as np

from fgdsl.compiler.driver import compile_model
from fgdsl.compiler.explain import describe
from fgdsl.compiler.graph.unknowns import FAMILIES
from fgdsl.compiler.loading import load
from fgdsl.compiler.schedule.steps import Schedule
from fgdsl.compiler.semantics.expressions import Dim
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.request import Request
from fgdsl.compiler.semantics.signature import Signature
from fgdsl.errors import ModelError
from fgdsl.files.text import PathLike, write_text
from fgdsl.online.sequel import Compile
from fgdsl.origins.run import RunOrigin
from fgdsl.origins.shared import partitioned, run_partitioned
from fgdsl.partitions import pools
from fgdsl.runtime.columns import Data
from fgdsl.runtime.results import Posterior

CACHED_PROGRAMS = 256
MOST_STATES, FEWEST_STATES = 1024, 16  # the limit on an enumeration falls from one to the other as its sweeps cost more
BUDGET = 1 << 22  # of its states times the numbers in the data


class Program:
    """`source` is the module that runs, `schedule` its numbered messages, and `graph` the Forney graph."""

    def __init__(self, names: Names, signature: Signature, request: Request, options: Mapping[str, Any]) -> None:
        self.names, self.request, self._made_from = names, request, (names, signature, request, options)
        self.compiled = compile_model(names, signature, request, options)
        self.source: str = self.compiled.source
        self.schedule: Schedule = self.compiled.schedule
        self.graph: nx.MultiGraph = self.compiled.graph
        self.interface = load(self.source)
        self._taken = [field.name for field in self.interface.fields]
        self.compiler: Compile = program_for

    def run(self, data: Any = None, /, **options: Any) -> Any:
        """Run on data of the kind for which it was compiled, and of any length."""
        data = Data.of(data)
        program = self.suited_to(data)
        if program.request.rows:
            return run_partitioned(program, data, options)
        data.detach(program._taken)
        result = program.interface(data, **options)
        if isinstance(result, Posterior):
            result.origin = RunOrigin(program, data)
        return result

    def suited_to(self, data: Data) -> Program:
        """Itself, or a twin: one that runs on partitions, or enumerates the states that it cuts from a region."""
        if values := pools.spread(data):
            return partitioned(self, values, self._twin)
        if self.request.rows:
            return self._twin(rows=None).suited_to(data)
        wanted = self.request.enumerated or self.compiled.unknowns.enumerable
        if not wanted:
            return self
        with suppress(ModelError):
            if self._has_few_states(wanted, data):
                return self._twin(enumerated=wanted)
        return self._twin(enumerated=())

    def _twin(self, **changes: Any) -> Program:
        names, signature, request, options = self._made_from
        return program_for(names, signature, replace(request, **changes), tuple(options.items()))

    def _has_few_states(self, wanted: tuple[str, ...], data: Data) -> bool:
        arrays, lengths = self.interface.bind(data)

        def length(dim: Dim | None) -> float:
            assert dim
            if dim.root.from_data or dim.literal is not None or not dim.root.sizes:
                return lengths.of(dim.root.name) if dim.root.name in lengths else dim.literal or dim.root.at_least
            size = dim.root.sizes[0][0]
            size = size.args[0] if size.op == "integer" else size
            return float(data[size.value].values) if size.op == "input" and size.value in data else math.inf

        variables = [self.compiled.model.variables[name] for name in wanted]
        bits = sum(math.prod(map(length, v.dims)) * math.log2(max(length(v.states), 1)) for v in variables)
        most = min(MOST_STATES, BUDGET // (1 + sum(np.size(a) for a in arrays if isinstance(a, np.ndarray))))
        is_nested = self.request.learn or any(
            v.values in FAMILIES and not v.observed for v in self.compiled.model.variables.values()
        )
        return bits <= math.log2(max(most // (8 if is_nested else 1), FEWEST_STATES))

    def save(self, path: PathLike) -> None:
        """Write the module. Import it and call its `infer(data)`."""
        write_text(path, self.source)

    def explain(self, data: Any = None, /, **options: Any) -> str:
        """Run on this data, and tell the types, ranges, schedule, back ends and approximations."""
        return describe(self.compiled, self.interface, data, options)

    def draw(self, path: PathLike | None = None, style: str = "forney") -> Any:
        return import_module("fgdsl.display.drawing").draw(self.names, path, style, self.compiled)

    def _repr_html_(self) -> str:
        return import_module("fgdsl.display.notebook").program_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._made_from


@lru_cache(CACHED_PROGRAMS)
def program_for(
    names: Names, signature: Signature, request: Request, options: tuple[tuple[str, Any], ...] = ()
) -> Program:
    with within_limits():
        return Program(names, signature, request, dict(options))


@contextmanager
def within_limits() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        hint = "Use sum or dot on vectors in place of a long chain of terms."
        raise ModelError("an expression is nested too deeply", hint=hint) from None
