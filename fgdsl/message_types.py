"""The message types that `messages=` can ask for."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

from fgdsl.errors import OptionError


@dataclass(frozen=True)
class MessageType:
    def _require_count(self, value: int, what: str, least: int, most: int) -> None:
        if not isinstance(value, Integral) or not least <= int(value) <= most:
            raise OptionError(
                f"{type(self).__name__} takes a whole number of {what}, {least} to {most:,}, not {value!r}"
            )


@dataclass(frozen=True)
class Grid(MessageType):
    """Integrate a scalar on a grid, whose range and step find themselves. It has at least `points` nodes."""

    points: int = 0

    def __post_init__(self) -> None:
        self._require_count(self.points, "points", 0, 2000)


@dataclass(frozen=True)
class Point(MessageType):
    """Maximise over a variable in place of integrating it."""


@dataclass(frozen=True)
class Mixture(MessageType):
    """Keep a chain's state as at most this many Gaussians for each value of its discrete part."""

    components: int = 8

    def __post_init__(self) -> None:
        self._require_count(self.components, "components", 1, 100_000)


@dataclass(frozen=True)
class Particles(MessageType):
    """Keep this variable of a chain as so many weighted draws. The others stay Gaussian where they can."""

    count: int = 10_000

    def __post_init__(self) -> None:
        self._require_count(self.count, "particles", 1, 100_000_000)
