"""Refusals, in the model's own terms."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fgdsl.errors import InferenceError, element
from fgdsl.regions.discrete.factors import Clamp, Factor, Site, Table, Variable
from fgdsl.regions.discrete.form import Impossible
from fgdsl.regions.discrete.lowering import Lowered

LISTED = 20


def names(lowered: Lowered) -> str:
    return _listed(variable.name for variable in lowered.place if not variable.definition)


def impossible(lowered: Lowered, failure: Impossible) -> InferenceError:
    """Names all that rules something out: the clamps first, then what bears on the place where nothing was left."""
    variable, where = _place(lowered, failure)
    suspects = [factor for factor in lowered.declared if factor.label and _excludes(factor)]
    suspects.sort(key=lambda f: (not isinstance(f, Clamp), all(port.variable is not variable for port in f.ports)))
    labels = _listed(factor.label for factor in suspects) or "the constraints"
    return InferenceError(f"the evidence is impossible: nothing agrees with all of {labels}{where}")


def _excludes(factor: Factor) -> bool:
    if isinstance(factor, Clamp):
        return bool((factor.codes >= 0).any())
    return isinstance(factor, Site) or (isinstance(factor, Table) and bool(np.isneginf(factor.log_weights).any()))


def _place(lowered: Lowered, failure: Impossible) -> tuple[Variable | None, str]:
    for variable, run, split in zip(lowered.place, lowered.form.runs, lowered.layout.variables, strict=True):
        copy = np.unravel_index(failure.copy, [split.shape[axis] for axis in split.batch] or 1)
        position: dict[int, object] = dict(zip(split.batch, copy, strict=False))
        if failure.node is None and position:
            subscripts = [position.get(axis, ":") for axis in range(len(split.shape))]
            return None, f"; no state is left for {element(variable.name, subscripts)} and the unknowns beside it"
        if failure.node is not None and 0 <= failure.node - run.first < run.length:
            position.update(zip(split.others, np.unravel_index(failure.node - run.first, split.row_shape), strict=True))
            return variable, f"; no state is left at {element(variable.name, map(position.get, sorted(position)))}"
    return None, ""


def _listed(words: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(words))
    more = f" and {len(distinct) - LISTED} more" if len(distinct) > LISTED else ""
    return ", ".join(distinct[:LISTED]) + more
