"""The options that a run takes."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from fgdsl.errors import OptionError, closest


@dataclass(frozen=True)
class Options:
    tol: float = 1e-6  # the error left by a loop, in posterior standard deviations; 0 runs all iterations
    max_iterations: int = 200
    damping: float | None = None  # the share of the old message that is kept; by default it adapts
    ep: str = "auto"

    def __post_init__(self) -> None:
        for name, valid, expected in (
            ("tol", isinstance(self.tol, Real) and 0 <= self.tol < float("inf"), "a number from 0 up"),
            ("max_iterations", isinstance(self.max_iterations, Integral) and self.max_iterations > 0, "at least 1"),
            (
                "damping",
                self.damping is None or (isinstance(self.damping, Real) and 0 <= self.damping < 1),
                "in [0, 1)",
            ),
            ("ep", self.ep in ("auto", "robust", "plain"), '"auto", "robust" or "plain"'),
        ):
            if not valid:
                raise OptionError(f"{name} must be {expected}, not {getattr(self, name)!r}")

    def but(self, changes: dict[str, Any]) -> Options:
        names = [field.name for field in fields(self)]
        for name in changes.keys() - names:
            match = closest(name, [*names, "query", "factorize"])
            hint = f"did you mean {match}?" if match and match != name else f"a run takes {', '.join(names)}"
            raise OptionError(f"there is no option {name} here; {hint}")
        return replace(self, **changes) if changes else self
