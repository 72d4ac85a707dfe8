"""What the parameters of distributions must satisfy. Each check returns the value to use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, Mask, first, largest, smallest
from fgdsl.errors import DataError, Place
from fgdsl.tracing import Traced

ROUNDING = 2.5e-3  # how far the probabilities of a published table may miss a sum of 1
_SYMMETRY = 1e-6  # relative to the standard deviations; covers matrices held in single precision
AXES = {"simplex": 1, "covariance": 2, "definite": 2}  # the checks that take in whole vectors or matrices

# For each check on single numbers: the test, and what it expects.
_RANGES: dict[str, tuple[Callable[[Any], Mask], str]] = {
    "finite": (np.isfinite, "a finite number"),
    "non_negative": (lambda x: (x >= 0) & (x < np.inf), "a finite number that is not negative"),
    "positive": (lambda x: (x > 0) & (x < np.inf), "a finite, positive number"),
    "probability": (lambda x: (x >= 0) & (x <= 1), "a probability, from 0 to 1"),
    "binary": (lambda x: (x == 0) | (x == 1), "0 or 1"),
    "count": (lambda x: (x >= 0) & (x % 1 == 0), "a whole number from 0 up"),
    "integer": (lambda x: (x % 1 == 0) & (abs(x) <= 1e9), "a whole number of at most 10^9"),
}


def refuse(bad: Mask, values: Any, name: str, expected: str) -> None:
    """Raise for the first bad entry, if there is one."""
    if np.count_nonzero(bad):
        position = first(bad)
        value = np.asarray(values)[position]
        shown = f"{value:g}" if isinstance(value, np.number) else repr(value)
        raise DataError(Place(name, position), f" is {shown}, but it must be {expected}")


def require(check: str, value: Any, name: str) -> Any:
    if isinstance(value, Traced):
        require(check, value.value, name)
        return value
    if check in _RANGES:
        test, expected = _RANGES[check]
        if (good := test(value)) is not np.True_:
            refuse(np.logical_not(good), value, name, expected)
        return value
    return _ARRAYS[check](value, name)


def or_nan(check: str, value: Floats) -> Floats:
    """NaN wherever the check fails: for parameters that depend on a real unknown."""
    return np.where(_RANGES[check][0](value), value, np.nan) if check in _RANGES else value


def integer(value: Any, name: str) -> int:
    """A size or a shift."""
    return int(require("integer", value, name))


def label(text: str, labels: Array, name: str) -> str:
    """A label with which an input is compared. It need not occur, but must not occur in another spelling only."""
    found = set(labels.ravel().tolist())
    for other in found if text not in found else ():
        if str(other).strip().casefold() == text.casefold():
            raise DataError(f"the model compares {name} with {text!r}, but the data spells it {other!r}")
    return text


def subscript(value: Any, length: int, name: str) -> Integers:
    """A computed subscript."""
    refuse((value < 0) | (value >= length) | (value % 1 != 0), value, name, f"a position from 0 to {length - 1}")
    return np.asarray(value).astype(np.intp)[()]


def defined(log_weights: Any, name: str) -> Floats:
    """A table of log weights."""
    log_weights = np.asarray(log_weights, dtype=float)
    if not np.max(log_weights, initial=-np.inf) < np.inf:
        raise DataError(f"the weight of `{name}` is negative, infinite or undefined for some states")
    return log_weights


def _simplex(value: Floats, name: str) -> Floats:
    if not (smallest(value) >= 0 and largest(value) <= 1):
        require("probability", value, name)
    totals = np.add.reduce(value, -1, keepdims=True)
    if max(largest(totals) - 1, 1 - smallest(totals)) > ROUNDING and totals.size:
        place = first(np.abs(totals[..., 0] - 1) > ROUNDING)
        raise DataError("the probabilities in ", Place(name, place), f" sum to {totals[place][0]:g}, not to 1")
    return value / totals


def _covariance(value: Floats, name: str, definite: bool = False) -> Floats:
    require("finite", value, name)
    variances = np.diagonal(value, axis1=-2, axis2=-1)
    require("positive" if definite else "non_negative", variances, f"diag({name})")
    scales = np.sqrt(np.where(variances > 0, variances, 1))
    correlation = value / scales[..., None, :]
    correlation /= scales[..., :, None]
    skew = np.abs(correlation - correlation.mT)
    if skew.max(initial=0) > _SYMMETRY:
        *batch, row, column = position = first(skew > _SYMMETRY)
        mirror = (*batch, column, row)
        raise DataError(
            *(f"{name} is not symmetric: ", Place(name, position), f" is {value[position]:g} "),
            *("but ", Place(name, mirror), f" is {value[mirror]:g}"),
        )
    diagonal = np.arange(value.shape[-1])
    correlation[..., diagonal, diagonal] += np.where(variances > 0, 0 if definite else 1e-9 * len(diagonal), 1e-300)
    try:
        np.linalg.cholesky(correlation)
    except np.linalg.LinAlgError:
        least = np.linalg.eigvalsh(correlation)[..., 0]
        place = Place(name, first(least == least.min()))
        raise DataError(place, f" is not positive {'definite' if definite else 'semi-definite'}") from None
    return (value + value.mT) / 2 if skew.any() else value


_ARRAYS: dict[str, Callable[[Array, str], Floats]] = {
    "simplex": _simplex,
    "covariance": _covariance,
    "definite": lambda value, name: _covariance(value, name, definite=True),
}
