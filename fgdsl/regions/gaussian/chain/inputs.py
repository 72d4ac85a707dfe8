"""Inputs that only drive a chain, as u does in x[t] = A @ x[t-1] + B @ u[t], become its noise and take no room."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from fgdsl.regions.gaussian.chain.batches import DEFINE, Driven, Elements, reads_as_one, rows_of, runs_along_time
from fgdsl.regions.gaussian.chain.noise import roots
from fgdsl.regions.gaussian.factors import Definition, Form, projection_of
from fgdsl.regions.gaussian.linear import Linear, Term


def absorb(form: Form) -> Form:
    """The form without the inputs that one noiseless definition alone reads, and nobody asks for."""
    if len(form.variables) < 2:
        return form
    readers = Counter(term.variable for factor in form.factors for term in projection_of(factor).terms)
    inputs = {each.target.terms[0].variable: each for each in form.definitions if _is_white(each)}
    definitions, absorbed = list(form.definitions), set()
    for n, definition in enumerate(form.definitions):
        term = next((t for t in definition.mean.terms if t.variable in inputs and readers[t.variable] == 1), None)
        if term is not None and (driven := _driven(definition, term, inputs[term.variable])):
            definitions[n] = driven
            absorbed.add(term.variable)
    return replace(
        form,
        variables=tuple(variable for variable in form.variables if variable not in absorbed),
        definitions=tuple(each for each in definitions if each.target.terms[0].variable not in absorbed),
    )


def _is_white(definition: Definition) -> bool:
    """Whether it gives a whole variable independent entries or vectors, all with one distribution."""
    mean, spread = definition.mean, definition.noise.spread
    is_shared = mean.offset.size == 1 and spread.size == (spread.shape[-1] ** 2 if definition.noise.full else 1)
    return is_shared and not mean.terms and mean.size == definition.target.terms[0].variable.size > 0


def _driven(definition: Definition, term: Term, source: Definition) -> Driven | None:
    """None unless each step has entries of the input to itself."""
    mean, target, spread = definition.mean, definition.target.terms[0], source.noise.spread
    if target.variable.time_axis is None or not (mean.shape and mean.size) or definition.noise.spread.any():
        return None
    grouped = source.noise.full or reads_as_one(mean)
    if grouped and runs_along_time(target):
        return None
    if source.noise.full and term.positions.shape[-2] * term.positions.shape[-1] != spread.shape[-1]:
        return None
    alone = Linear(mean.shape, (term,), np.zeros((1,) * len(mean.shape)))
    batch = rows_of(DEFINE, None, alone, grouped, Elements((term.variable,)))
    reads = batch.reads
    if not (reads.flat[0] and (reads.ravel()[1:] > reads.ravel()[:-1]).all()):
        return None
    if source.noise.full:
        length = spread.shape[-1]
        if (reads[:, -1] - reads[:, 0] != length - 1).any() or (reads[:, -1] % length).any():
            return None
        root = batch.weights @ roots(spread.reshape(1, length, length))
    else:
        root = batch.weights * np.sqrt(spread.item())
    if root.shape[2] > batch.rows:
        root = np.linalg.qr(root.mT).R.mT
    rest = Linear(mean.shape, tuple(other for other in mean.terms if other is not term), mean.offset)
    if shift := source.mean.offset.item():
        rest = rest + shift * np.broadcast_to(term.coefficients, np.broadcast(*term[1:]).shape).sum(axis=-1)
    return Driven(definition.target, rest, definition.noise, root)
