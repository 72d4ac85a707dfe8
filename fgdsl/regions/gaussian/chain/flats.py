"""A noisy observation can define a flat element that it reads. The quicker passes serve only defined elements."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fgdsl.arrays import Mask, broadcast
from fgdsl.regions.gaussian.factors import Definition, Form, Observation, define
from fgdsl.regions.gaussian.linear import Linear, Term
from fgdsl.rules import normal


def defined(form: Form) -> tuple[Form, float]:
    """A form with the same posterior, and the log of the factor that its weight lacks."""
    if not form.has_flat:
        return form, 0.0
    flat, log_scale = form.flat_unknowns(), 0.0
    definitions, kept = list(form.definitions), dict(enumerate(form.observations))
    ordered = {each.target.terms[0].variable for each in form.definitions}  # in ways that links might turn into cycles
    for number, observation in sorted(kept.items(), key=lambda item: -item[1].mean.reads):
        last = _last_term(observation)
        if last is None or (observation.mean.reads > 1 and last.variable in ordered):
            continue
        places = last.positions[..., 0] + form.starts[last.variable]
        rows = flat[places] & ~np.isnan(observation.value)
        chosen = places[rows]
        if not len(chosen) or (chosen[1:] <= chosen[:-1]).any():
            continue
        flat[chosen] = False
        definitions.append(_solved(observation, last, rows))
        log_scale -= len(chosen) * np.log(abs(last.coefficients.item()))
        kept[number] = replace(observation, value=np.where(rows, np.nan, observation.value))
        if len(chosen) == rows.size:
            del kept[number]
    return replace(form, definitions=tuple(definitions), observations=tuple(kept.values())), log_scale


def _last_term(observation: Observation) -> Term | None:
    """The term that reads a later element than the others do, if all read single elements of one flat variable."""
    mean, (spread, full) = observation.mean, observation.noise
    if full or not (mean.shape and mean.size and mean.terms and mean.reads == len(mean.terms) and spread.all()):
        return None
    last = max(mean.terms, key=lambda term: term.positions.item(0))
    if not last.variable.flat or last.positions.size != mean.size or last.coefficients.size != 1:
        return None
    others = [term for term in mean.terms if term is not last]
    is_last = all(term.variable is last.variable and (term.positions < last.positions).all() for term in others)
    return last if is_last and len(others) == len(mean.terms) - 1 and last.coefficients.item() else None


def _solved(observation: Observation, last: Term, rows: Mask) -> Definition:
    mean, slope = observation.mean, last.coefficients.item()
    target = Linear(mean.shape, (last._replace(coefficients=last.coefficients / slope),), np.zeros((1,) * rows.ndim))
    rest = Linear(mean.shape, tuple(term for term in mean.terms if term is not last), mean.offset)
    value, variance = observation.value, observation.noise.spread
    if not rows.all():
        at = rows.nonzero()
        target, rest, value, variance = target[at], rest[at], value[at], broadcast(variance, rows.shape)[at]
    return define(target, (rest - value) / -slope, normal.variance(variance / slope**2))
