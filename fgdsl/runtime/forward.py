"""Draws in the direction of the model's statements: each element given its parents."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, Mask, Shape
from fgdsl.errors import InferenceError
from fgdsl.rules.distributions import Certain, Dirichlet, Law, Normal
from fgdsl.runtime.axes import Along
from fgdsl.runtime.definitions import Definition, Use

SINGULAR = 1e-13  # a share of the largest eigenvalue of a correlation matrix


class Drawn(NamedTuple):
    """A variable's draws, (draws, *shape). With `states`, they are state numbers."""

    values: Array
    states: Sequence[Any] | None
    along: Sequence[Along]
    vector: bool = False

    def named(self) -> Array:
        return self.values if self.states is None else np.array(self.states)[self.values]


class Draws:
    """`given` holds the draws of some variables already, and `params` the inputs that were learned."""

    def __init__(
        self, count: int, rng: np.random.Generator, given: Mapping[str, Array], params: Mapping[str, Any]
    ) -> None:
        self.count, self.rng, self.given, self.params = count, rng, given, params
        self.arrays: dict[str, Array] = {}
        self._open: dict[str, Mask] = {}

    def variable(self, name: str, shape: Shape, whole: bool, seen: Array | None = None) -> Array:
        """Its draws, with an axis of length 1 for the rows of a statement. `whole` ones are counts or state numbers."""
        self.arrays[name] = array = np.zeros((self.count, *shape), np.intp if whole else float)
        self._open[name] = np.full(shape, name not in self.given)
        if name in self.given:
            array[...] = self.given[name]
        elif seen is not None:
            self._open[name] = np.asarray(seen < 0 if whole else np.isnan(seen))
            array[...] = np.where(self._open[name], 0, seen)
        return array[:, None]

    def turns(self, *statements: tuple[Definition, Shape]) -> Iterator[Turn]:
        """Each statement comes with its plate. A turn holds the rows whose parents have all been drawn."""
        numbers = {d.target.name: self._numbered(d.target.name) for d, _ in statements}

        def by_row(use: Use, plate: Shape) -> Integers:
            found = np.asarray(numbers[use.name][use.key])
            own = found.shape[len(plate) :]
            return np.broadcast_to(found, plate + own).reshape((math.prod(plate), *own))

        targets = [by_row(definition.target, plate) for definition, plate in statements]
        edges = np.cumsum([0, *map(len, targets)])
        owners = {name: np.full(block.size, -1) for name, block in numbers.items()}
        is_open = np.zeros(edges[-1], bool)
        for (definition, _), target, first in zip(statements, targets, edges, strict=False):
            name, rows = definition.target.name, first + np.arange(len(target))
            is_open[rows] = self._open[name].ravel()[target].any(axis=tuple(range(1, target.ndim)))
            owners[name][target.T] = np.where(is_open[rows], rows, -1)
        links = [np.zeros((2, 0), np.intp)]
        for (definition, plate), first in zip(statements, edges, strict=False):
            for read in definition.reads:
                parents = owners[read.name][by_row(read, plate)].T
                links.append(
                    np.stack(np.broadcast_arrays(parents, first + np.arange(parents.shape[-1]))).reshape(2, -1)
                )
        for ready in _levels(np.concatenate(links, axis=1), is_open):
            own = np.split(ready, np.searchsorted(ready, edges[1:-1]))
            yield Turn(self, statements, targets, [rows - first for rows, first in zip(own, edges, strict=False)])

    def _numbered(self, name: str) -> Integers:
        return np.arange(self._open[name].size).reshape(self._open[name].shape)

    def given_seen(self, name: str, elements: Integers, values: Array, law: Law) -> Array:
        """Draws of whole vectors or matrices, made to follow from those of their entries that were seen."""
        is_seen = ~self._open[name].ravel()[elements]
        if not is_seen.any():
            return values
        seen = self.arrays[name].reshape(self.count, -1)[:, elements] * is_seen
        if isinstance(law, Normal):
            return _regressed(values, seen, is_seen, law.noise.spread) if law.noise.full else values
        if isinstance(law, Dirichlet):
            if (rest := 1 - seen.sum(axis=-1, keepdims=True)).min() < -1e-9:
                raise InferenceError(f"the given entries of {name} add up to more than 1")
            return values * rest.clip(0) / np.sum(values * ~is_seen, axis=-1, keepdims=True)
        if isinstance(law, Certain):
            return values
        raise InferenceError(f"{name} cannot be drawn given only some entries of a {type(law).__name__}")

    def write(self, name: str, elements: Integers, values: Array) -> None:
        flat, is_open = self.arrays[name].reshape(self.count, -1), self._open[name].ravel()[elements]
        if not np.isfinite(values).all():
            raise InferenceError(f"some draws of {name} are infinite or undefined")
        flat[:, elements] = values if is_open.all() else np.where(is_open, values, flat[:, elements])


class Turn(NamedTuple):
    draws: Draws
    statements: Sequence[tuple[Definition, Shape]]
    targets: Sequence[Integers]
    ready: Sequence[Integers]

    def rows(self, number: int, *starts: int) -> list[Integers]:
        """The values of a statement's indices."""
        plate = self.statements[number][1]
        found = (
            np.unravel_index(self.ready[number], plate)
            if len(self.ready[number])
            else [self.ready[number]] * len(plate)
        )
        return [own + start for own, start in zip(found, starts, strict=True)]

    def is_due(self, number: int) -> bool:
        return bool(len(self.ready[number]))

    def draw(self, number: int, law: Any, states: Array | None = None) -> None:
        """`law()` is the statement's distribution. If it gives the values of `states`, their numbers are kept."""
        if not self.is_due(number):
            return
        name, elements = self.statements[number][0].target.name, self.targets[number][self.ready[number]]
        made: Law = law()
        values = made.draw(self.draws.rng, (self.draws.count, *elements.shape))
        values = self.draws.given_seen(name, elements, values, made)
        if states is not None:
            matches = values[..., None] == states
            if not matches.any(axis=-1).all():
                raise InferenceError(f"a draw of {name} is none of its declared states")
            values = matches.argmax(axis=-1)
        self.draws.write(name, elements, values)


def _regressed(values: Floats, seen: Floats, is_seen: Mask, covariance: Floats) -> Floats:
    """Normal vectors, moved by their regression on the seen entries. The covariance may be singular."""
    scales = np.sqrt(covariance.diagonal(0, -2, -1))
    units = np.divide(is_seen, np.where(scales > 0, scales, np.inf))  # so that no entry's units decide the rank
    inverse = np.linalg.pinv(covariance * units[..., None] * units[..., None, :], SINGULAR, hermitian=True)
    return values + np.matvec(covariance, units * np.matvec(inverse, units * (seen - values)))


def _levels(links: Integers, is_open: Mask) -> Iterator[Integers]:
    """The open rows, parents before children."""
    parents, children = links[:, (links[0] >= 0) & is_open[links[1]]]
    order = np.argsort(parents, kind="stable")
    children, starts = children[order], np.searchsorted(parents[order], np.arange(len(is_open) + 1))
    waiting = np.bincount(children, minlength=len(is_open))
    ready = np.flatnonzero(is_open & (waiting == 0))
    while len(ready):
        yield ready
        counts = starts[ready + 1] - starts[ready]
        reached = children[np.repeat(starts[ready + 1] - np.cumsum(counts), counts) + np.arange(counts.sum())]
        np.subtract.at(waiting, reached, 1)
        ready = np.unique(reached[waiting[reached] == 0])
