"""Element by element: nothing is defined twice, what is needed is defined, and no definition depends on itself."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Integers, Mask, Shape, first, with_rank
from fgdsl.errors import ModelError, Span, element


class Use(NamedTuple):
    """The elements `name[key]` that a statement defines or reads, with its plate's axes first."""

    name: str
    key: Any
    span: Span

    @classmethod
    def of(cls, name: str, positions: Sequence[Any], span: Span, rank: int) -> Use:
        """From positions that broadcast to `rank` axes."""
        return cls(name, tuple(with_rank(np.asarray(p), rank) for p in positions) or (None,) * rank, span)


class Definition(NamedTuple):
    target: Use
    reads: Sequence[Use]
    plate_rank: int


def check(
    shapes: Mapping[str, Shape],
    definitions: Sequence[Definition],
    needed: Sequence[Use],
    given: Mapping[str, Mask | bool],
) -> None:
    """Elements that are `needed` must be defined, unless they are `given` by the data."""
    numbers, total = {}, 0
    for name, shape in shapes.items():
        numbers[name] = np.arange(total, total + math.prod(shape)).reshape(shape)
        total += math.prod(shape)

    def named(number: int) -> str:
        name = next(name for name, block in numbers.items() if (block == number).any())
        return element(name, first(numbers[name] == number))

    counts = np.zeros(total, np.intp)
    for target, _, _ in definitions:
        counts += np.bincount(np.ravel(numbers[target.name][target.key]), minlength=total)
        if counts.max(initial=0) > 1:
            hint = "A statement holds for every value of its indices that keeps its subscripts in range."
            raise ModelError(f"{named(int(counts.argmax()))} is defined twice", target.span, hint)
    for name, key, span in needed:
        undefined = np.asarray(((counts[numbers[name]] == 0) & np.logical_not(given.get(name, False)))[key])
        if undefined.any():
            place = named(int(np.asarray(numbers[name][key])[first(undefined)]))
            raise ModelError(f"{place} is never defined", span, f"Give it a statement, such as {place} ~ ...")

    links = [(_links(numbers, target, read, rank), read) for target, reads, rank in definitions for read in reads]
    if links:
        on_cycle = _on_cycle(np.concatenate([pairs for pairs, _ in links], axis=1), total)
        for (parents, children), read in links:
            if (inside := on_cycle[parents] & on_cycle[children]).any():
                raise ModelError(f"{named(int(children[inside.argmax()]))} is defined in terms of itself", read.span)


def _links(numbers: Mapping[str, Integers], target: Use, read: Use, plate_rank: int) -> Integers:
    """(parent, child) pairs: within one turn of the plate, every element defined depends on every element read."""
    children, parents = (np.asarray(numbers[use.name][use.key]) for use in (target, read))
    children = children.reshape(*children.shape[:plate_rank], math.prod(children.shape[plate_rank:]), 1)
    parents = parents.reshape(*parents.shape[:plate_rank], 1, math.prod(parents.shape[plate_rank:]))
    return np.stack(np.broadcast_arrays(parents, children)).reshape(2, -1)


def _on_cycle(links: Integers, total: int) -> Mask:
    parents, children = links
    if (parents < children).all() or (parents > children).all():
        return np.zeros(total, bool)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(parents), bool), (parents, children)), shape=(total, total))
    _, component = connected_components(graph, connection="strong")
    on_cycle = np.bincount(component)[component] > 1
    on_cycle[parents[parents == children]] = True
    return on_cycle


def outside(shape: Shape, key: Any) -> Integers:
    """Codes for `discrete.clamp` that pin the elements outside `key`, which no statement defines or reads."""
    codes = np.zeros(shape, np.intp)
    codes[key] = -1
    return codes
