"""A message-passing compiler: from a small model language to fast, readable numpy.

The compiler is imported on first use, so that a saved module starts quickly.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fgdsl.errors import ConvergenceWarning, DataError, Error, InferenceError, ModelError, OptionError

if TYPE_CHECKING:
    from fgdsl.display.frames import compare
    from fgdsl.files.alist import read_alist
    from fgdsl.message_types import Grid, Mixture, Particles, Point
    from fgdsl.model import Model, load, parse
    from fgdsl.program import Program
    from fgdsl.rules.distributions import Law
    from fgdsl.rules.registry import node
    from fgdsl.runtime.results import Mode, Posterior
    from fgdsl.saved import load_result
    from fgdsl.stream import Stream

__all__ = [
    "ConvergenceWarning",
    "DataError",
    "Error",
    "Grid",
    "InferenceError",
    "Law",
    "Mixture",
    "Mode",
    "Model",
    "ModelError",
    "OptionError",
    "Particles",
    "Point",
    "Posterior",
    "Program",
    "Stream",
    "compare",
    "load",
    "load_result",
    "node",
    "parse",
    "read_alist",
]

_HOMES = {
    "Grid": "message_types",
    "Mixture": "message_types",
    "Particles": "message_types",
    "Point": "message_types",
    "Law": "rules.distributions",
    "node": "rules.registry",
    "Mode": "runtime.results",
    "Model": "model",
    "Posterior": "runtime.results",
    "Program": "program",
    "compare": "display.frames",
    "load": "model",
    "load_result": "saved",
    "Stream": "stream",
    "parse": "model",
    "read_alist": "files.alist",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fgdsl' has no attribute {name!r}")
    return getattr(import_module(f"fgdsl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
