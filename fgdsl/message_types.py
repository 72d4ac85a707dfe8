"""The message types that `messages=` can ask for."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

from fgdsl.errors import OptionError


@dataclass(frozen=True)
class Grid:
    """Integrate a scalar on a grid, whose range and step find themselves. It has at least `points` nodes."""

    points: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.points, Integral) or not 0 <= self.points <= 2000:
            raise OptionError(f"a grid takes a whole number of points, up to 2000, not {self.points!r}")
