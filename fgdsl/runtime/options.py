"""The options that a run takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fgdsl.errors import OptionError, closest

_WHOLE, _NUMBER = (int, np.integer), (int, float, np.integer, np.floating)

# For each option: the test, and what it expects.
_VALID: dict[str, tuple[Any, str]] = {
    "tol": (lambda x: isinstance(x, _NUMBER) and 0 <= x < float("inf"), "a number from 0 up"),
    "max_iterations": (lambda x: isinstance(x, _WHOLE) and x > 0, "a whole number from 1 up"),
    "damping": (lambda x: x is None or (isinstance(x, _NUMBER) and 0 <= x < 1), "in [0, 1)"),
    "ep": (lambda x: x in ("auto", "robust", "plain"), '"auto", "robust" or "plain"'),
    "rng": (
        lambda x: isinstance(x, np.random.Generator) or (isinstance(x, _WHOLE) and x >= 0),
        "a seed or Generator",
    ),
    "chains": (lambda x: isinstance(x, _WHOLE) and x > 0, "a whole number from 1 up"),
    "draws": (lambda x: isinstance(x, _WHOLE) and x >= 10, "a whole number from 10 up"),
    "progress": (lambda x: x in (None, True, False), "True or False"),
}


@dataclass(frozen=True)
class Options:
    tol: float = 1e-6  # the error left by a loop, in posterior standard deviations; 0 runs all iterations
    max_iterations: int = 200
    damping: float | None = None  # the share of the old message that is kept; by default it adapts
    ep: str = "auto"
    rng: Any = 0
    progress: bool | None = None  # by default a bar shows on long runs in a terminal or notebook
    chains: int = 4
    draws: int = 1000  # of each chain, after its warm-up
    past: Any = None  # the beliefs from which a run goes on; no user gives it
    max_fit_iterations: int = 2000  # of EM and variational fits; a given `max_iterations` sets it too

    def but(self, changes: dict[str, Any]) -> Options:
        for name, value in changes.items():
            if name not in _VALID:
                match = closest(name, [*_VALID, "query", "factorize", "learn", "messages", "method"])
                hint = f"did you mean {match}?" if match and match != name else f"a run takes {', '.join(_VALID)}"
                raise OptionError(f"there is no option {name} here; {hint}")
            if not _VALID[name][0](value):
                raise OptionError(f"{name} must be {_VALID[name][1]}, not {value!r}")
        if "max_iterations" in changes:
            changes = changes | {"max_fit_iterations": changes["max_iterations"]}
        return replace(self, **changes) if changes else self


def query_of(query: Any) -> tuple[str, ...] | None:
    """The names that a query gives, which may be a single one."""
    return query if query is None else (query,) if isinstance(query, str) else tuple(query)


def generator(options: Mapping[str, Any]) -> np.random.Generator:
    """The source of random numbers that these options ask for."""
    return np.random.default_rng(Options().but(dict(options)).rng)
