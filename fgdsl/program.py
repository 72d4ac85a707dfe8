"""A model compiled for one kind of data."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

import networkx as nx

from fgdsl import draws
from fgdsl.arrays import Array
from fgdsl.compiler.driver import compile_model
from fgdsl.compiler.explain import describe
from fgdsl.compiler.loading import load
from fgdsl.compiler.schedule.steps import Schedule
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.request import Request
from fgdsl.compiler.semantics.signature import Signature
from fgdsl.files.text import PathLike, write_text
from fgdsl.runtime.columns import Data
from fgdsl.runtime.results import Posterior


class Program:
    """`source` is the module that runs, `schedule` its numbered messages, and `graph` the Forney graph."""

    def __init__(self, names: Names, signature: Signature, request: Request, options: Mapping[str, Any]) -> None:
        self.names, self.request, self._made_from = names, request, (names, signature, request, options)
        self.compiled = compile_model(names, signature, request, options)
        self.source: str = self.compiled.source
        self.schedule: Schedule = self.compiled.schedule
        self.graph: nx.MultiGraph = self.compiled.graph
        self.interface = load(self.source)

    def run(self, data: Any = None, /, **options: Any) -> Any:
        """Run on data of the kind for which it was compiled, and of any length."""
        data = Data.of(data)
        result = self.interface(data, **options)
        if isinstance(result, Posterior):
            result.origin = Origin(self, data)
        return result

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


class Origin(NamedTuple):
    """What a posterior needs in order to draw and to predict."""

    program: Program
    data: Data

    def sample(self, posterior: Posterior, count: int, rng: Any, query: Any) -> dict[str, Array]:
        wanted = list(posterior) if query is None else [query] if isinstance(query, str) else list(query)
        return draws.sample(self.program.names, self.program.request, self.data, posterior, wanted, count, rng)
