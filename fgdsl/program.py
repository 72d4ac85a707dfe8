"""A model compiled for one kind of data."""

from __future__ import annotations

import hashlib
import linecache
from typing import Any

import networkx as nx

from fgdsl.compiler.driver import Compiled
from fgdsl.compiler.explain import describe
from fgdsl.compiler.schedule.steps import Schedule
from fgdsl.errors import DataError, ModelError
from fgdsl.files.text import PathLike, write_text
from fgdsl.runtime.interface import Interface


class Program:
    """`source` is the module that runs, `schedule` its numbered messages, and `graph` the Forney graph."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self.source: str = compiled.source
        self.schedule: Schedule = compiled.schedule
        self.graph: nx.MultiGraph = compiled.graph
        self.interface = _load(self.source)

    def run(self, data: Any = None, /, **options: Any) -> Any:
        """Run on data of the kind for which it was compiled, and of any length."""
        return self.interface(data, **options)

    def save(self, path: PathLike) -> None:
        """Write the module. Import it and call its `infer(data)`."""
        write_text(path, self.source)

    def explain(self, data: Any = None, /, **options: Any) -> str:
        """Run on this data, and tell the types, ranges, schedule, back ends and approximations."""
        return describe(self._compiled, self.interface, data, options)


def _load(source: str) -> Interface:
    """Execute the module under a name that lets tracebacks show its lines."""
    name = f"<fgdsl program {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "fgdsl.generated"}
    try:
        exec(compile(source, name, "exec"), namespace)
    except DataError as error:  # what runs at this point reads only the model's own constants
        raise ModelError(str(error)) from None
    return namespace["infer"]
