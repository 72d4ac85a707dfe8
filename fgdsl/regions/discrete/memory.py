"""What is kept from one plan to the next: whatever does not depend on the weights.

What the structure alone decides is kept between runs, if it is small. A fit keeps all of it, and also the indices that
its data decide.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from fgdsl.arrays import Array

T = TypeVar("T")

REMEMBERED_PLANS = 16
REMEMBERED_ELEMENTS = 20_000  # in any one array; a larger structure would hold too much memory between runs


class Memory:
    """For the forms of one structure. What it gives out is shared, and must not be changed."""

    def __init__(self, structure: dict[Hashable, Any] | None = None, *, in_fit: bool = False) -> None:
        self.structure = {} if structure is None else structure
        self._by_data: dict[Hashable, Any] | None = {} if in_fit else None

    def structural(self, key: Hashable, make: Callable[..., T], *arguments: Any) -> T:
        """`make(*arguments)`, which depends on the structure and `key` alone."""
        if key not in self.structure:
            self.structure[key] = make(*arguments)
        found: T = self.structure[key]
        return found

    def per_fit(self, key: Hashable, make: Callable[[], T], *data: Array) -> T:
        """`make()`, which depends on `data` as well."""
        if self._by_data is None:
            return make()
        marks = [Contents(array) for array in data]
        if key not in self._by_data or self._by_data[key][0] != marks:
            self._by_data[key] = marks, make()
        found: T = self._by_data[key][1]
        return found


class Contents:
    """Compares an array by value, without copying it. It serves within a fit, where no array is written to."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Contents):
            return False
        one, two = self.array, other.array
        return one is two or one.__array_interface__ == two.__array_interface__ or np.array_equal(one, two)


def recall(signature: tuple[Any, ...], fit: dict[str, Any] | None, slot: str) -> Memory:
    """The memory of this structure. Its large arrays are `Contents`, which have no hash and so last only for a fit."""
    memory: Memory
    if fit is not None and slot in fit:
        earlier, memory = fit[slot]
        if earlier == signature:
            return memory
    try:
        structure = _between_runs(signature)
    except TypeError:
        structure = {}
    memory = Memory(structure, in_fit=fit is not None)
    if fit is not None:
        fit[slot] = signature, memory
    return memory


@lru_cache(REMEMBERED_PLANS)
def _between_runs(signature: Hashable) -> dict[Hashable, Any]:
    return {}
