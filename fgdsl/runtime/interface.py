"""The outside of a generated function: it takes the user's data and options, and vouches for the result."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fgdsl.errors import ConvergenceWarning
from fgdsl.runtime import binding
from fgdsl.runtime.axes import Axis, Lengths
from fgdsl.runtime.columns import Data
from fgdsl.runtime.fields import Field, Observed, Positions
from fgdsl.runtime.options import Options
from fgdsl.runtime.results import Result


class Interface:
    """Call it with the data, and perhaps with `tol`, `max_iterations`, `damping` and `ep`."""

    def __init__(
        self,
        function: Callable[..., Result[Any]],
        fields: Sequence[Field],
        axes: Mapping[str, Axis],
        unobserved: Sequence[str],
        conditioned: bool = True,
        **options: Any,
    ) -> None:
        self.function, self.fields, self.axes, self.options = function, fields, axes, Options().but(options)
        self._used = {field.name for field in fields}
        self._observed = [field.name for field in fields if isinstance(field, Observed)]
        self._evidence = self._observed or [field.name for field in fields if isinstance(field, Positions)]
        self._refuse_slips = lru_cache(8)(partial(binding.refuse_slips, open_names=unobserved, conditioned=conditioned))

    def ignored(self, data: Data) -> tuple[str, ...]:
        """The names in the data that the model does not use, none of which looks like a mistake."""
        names = tuple(name for name in data.names if name not in self._used)
        self._refuse_slips(names)
        return names

    def bind(self, data: Any) -> tuple[list[Any], Lengths]:
        """Check the data, and bring it to the form that the function takes."""
        with np.errstate(all="ignore"):
            return binding.bind(self.fields, self.axes, Data.of(data))

    def __call__(self, data: Any = None, /, **options: Any) -> Any:
        data, settings = Data.of(data), self.options.but(options)
        (arrays, lengths), ignored = self.bind(data), self.ignored(data)
        with np.errstate(all="ignore"):  # log(0) is a weight like any other, and checks refuse what is undefined
            result = self.function(*arrays, lengths, settings)
        result.lengths, result.observed, result.ignored = lengths, list(self._observed), list(ignored)
        result.observations = {name: data[name].values for name in self._evidence}
        for field in (field for field in self.fields if field.name in result.params):
            labels = [each.labels for each in lengths.along(*field.axes)]
            result.params[field.name] = data.keyed_like(field.name, result.params[field.name], labels)
        if not result.converged:
            warnings.warn(_why_not_converged(result, settings), ConvergenceWarning, stacklevel=_depth_of_caller())
        return result


def interface(**description: Any) -> Callable[[Callable[..., Result[Any]]], Interface]:
    return lambda function: Interface(function, **description)


def _why_not_converged(result: Result[Any], options: Options) -> str:
    stopped = f"stopped after {result.iterations} iterations without converging"
    if getattr(result, "draws", None):
        return f"{stopped}; raise draws"
    if result.iterations >= (options.max_fit_iterations if len(result.history) > 1 else options.max_iterations):
        return f"{stopped}; raise max_iterations"
    return " ".join(["did not converge.", *result.remarks]) if result.remarks else stopped


def _depth_of_caller() -> int:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("fgdsl."):
        frame, depth = frame.f_back, depth + 1
    return depth
