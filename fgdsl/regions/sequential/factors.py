"""What generated code builds: arrays of unknowns, and statements about them with one row for each turn of a plate."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, Mask, Shape
from fgdsl.errors import InferenceError
from fgdsl.regions.ending import Part
from fgdsl.rules import plates


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    shape: Shape
    is_gaussian: bool
    states: int | None  # how many, if it is discrete
    time_axis: int | None = None
    seen: Array | None = None  # where it is partly observed
    declared: bool = False  # elements with no definition have weight 1
    hidden: bool = False  # the compiler added it
    held: int = 0  # how many of its last steps a later run needs; 1 for all of a static unknown
    moves: str = ""  # where a filter may move its particles: "real", "positive" or "probability"

    def times(self) -> Integers:
        """The step of each element, or -1."""
        along = -1 if self.time_axis is None else np.indices(self.shape, sparse=True)[self.time_axis]
        return np.broadcast_to(along, self.shape).ravel()

    def held_elements(self) -> Mask:
        is_held = self.times() >= (-1 if self.time_axis is None else self.shape[self.time_axis] - self.held)
        return is_held & bool(self.held) & (self.seen is None or np.isnan(with_gaps(self.seen)).ravel())

    def whole(self) -> Elements:
        return Elements(self, np.arange(math.prod(self.shape)).reshape(self.shape))


@dataclass(frozen=True)
class Elements:
    """Some elements of a variable, by number."""

    variable: Variable
    numbers: Integers

    def __getitem__(self, key: Any) -> Elements:
        return replace(self, numbers=np.asarray(self.numbers[key]))

    def rows(self, plate: Shape, axes: int = 0) -> Elements:
        return replace(self, numbers=plates.rows(self.numbers, plate, axes))


def gaussian(name: str, shape: Shape, **details: Any) -> Elements:
    return Variable(name, shape, True, None, **details).whole()


def points(name: str, shape: Shape, **details: Any) -> Elements:
    return Variable(name, shape, False, None, **details).whole()


def states(name: str, shape: Shape, count: int, **details: Any) -> Elements:
    return Variable(name, shape, False, count, **details).whole()


def total(label: str, plate: Shape, log_weights: Any) -> float:
    """The log weight of a statement that reads no unknown."""
    if not math.isfinite(log_weight := float(np.broadcast_to(log_weights, plate).sum())):
        raise InferenceError(f"`{label}` gives the data {'no' if log_weight < 0 else 'an undefined'} weight")
    return log_weight


def with_gaps(seen: Array) -> Floats:
    """Observations as numbers, with NaN for a missing one."""
    seen = np.asarray(seen)
    return seen if seen.dtype.kind == "f" else np.where(seen < 0, np.nan, seen)


def flat(rows: Array) -> Array:
    return rows.reshape(len(rows), math.prod(rows.shape[1:]))


class Factor:
    """`function` takes one row of each argument. An unknown comes with the components along its leading axes.

    The factor defines `target`, or else is about the data `seen`. `time` is the earliest step of each row.
    """

    phase = 0  # within a step, definitions come first, then evidence, then questions

    def __init__(
        self,
        label: str,
        plate: Shape,
        function: Callable[..., Any],
        *arguments: Elements | Array,
        target: Elements | None = None,
        seen: Array | None = None,
        time: Any = -1,
    ) -> None:
        self.label, self.plate, self.function, self.arguments, self.target = label, plate, function, arguments, target
        self.time = plates.rows(time, plate)
        self.targets: Sequence[Elements] = [target] if target else []
        self.ports = [argument for argument in arguments if isinstance(argument, Elements)]
        if target is not None and target.variable.seen is not None:
            seen = np.ravel(target.variable.seen)[target.numbers]
        self.seen = None if seen is None else with_gaps(seen)
        self.own: Shape = target.numbers.shape[1:] if target else () if seen is None else seen.shape[1:]
        self.phase = self.phase or int(target is None)

    def rows(self) -> Integers:
        """Those that matter."""
        if self.target is not None or self.seen is None:
            return np.arange(len(self.time))
        return np.flatnonzero(~np.isnan(flat(self.seen)).all(axis=1))


class Weigh(Factor):
    """The function gives a log weight."""


class Draw(Factor):
    """The function gives the law of the target, which is a point."""


class Choose(Factor):
    """The function takes states of the target first, and gives their log weights."""


class Normal(Factor):
    """The function gives a mean and a variance; if `full`, a covariance along the last axis."""

    def __init__(self, *arguments: Any, full: bool = False, bent: bool = False, **details: Any) -> None:
        """If it is `bent`, its mean is not linear."""
        super().__init__(*arguments, **details)
        self.is_bent = bent
        self.size, self.width = math.prod(self.own), self.own[-1] if full else 1
        self.noise_shape = self.own + self.own[-1:] * full


class Resume(Normal):
    """Defines the elements that an earlier run left. If they are one Gaussian, it serves as a Normal."""

    def __init__(self, part: Part, variables: Sequence[Elements]) -> None:
        super().__init__("the past", (), lambda mean, cov: (mean, cov), part.values[:1], part.cov[:1])
        named = {each.variable.name: each for each in variables}
        self.targets = [
            replace(named[name], numbers=np.reshape(named[name].numbers[tuple(places)], (1, -1)))
            for name, places in part.places.items()
        ]
        self.part, self.phase, self.size = part, 0, len(part.is_gaussian)
        self.width, self.own, self.noise_shape = self.size, (self.size,), (self.size, self.size)


class Predict(Factor):
    """The function gives the law of something that nothing reads; with `states` it is as for `Choose`."""

    phase = 2

    def __init__(
        self, *arguments: Any, own: Shape = (), states: int | None = None, lists_values: bool = False, **details: Any
    ) -> None:
        """With `lists_values` it is a whole number, and the answer is the probability of each that occurs."""
        super().__init__(*arguments, **details)
        self.own, self.states, self.lists_values = own, states, lists_values

    def rows(self) -> Integers:
        return super().rows() if self.seen is None else np.flatnonzero(np.isnan(flat(self.seen)).any(axis=1))


class Query(Predict):
    """Asks for the belief in each element, or with `vector` in each vector."""

    def __init__(self, elements: Elements, vector: bool = False) -> None:
        shape, variable = elements.numbers.shape, elements.variable
        plate, own = shape[: len(shape) - vector], shape[len(shape) - vector :]
        rows = elements.rows(plate, int(vector))
        super().__init__(variable.name, plate, lambda value: value, rows, own=own, states=variable.states)
