"""Parity checks as tables, for the exact back ends."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fgdsl.regions.discrete.form import NEVER, SHARED, Block, Checks, Form, Run


def without_checks(form: Form) -> Form:
    """An equivalent form with nodes and tables added after its own: a wide check becomes a chain of partial xors."""
    starts, nodes, odd = form.checks
    if not len(nodes):
        return form
    lengths = np.diff(starts)
    extra = np.maximum(lengths - 3, 0)
    check = np.repeat(np.arange(len(lengths)), extra)  # of each new node
    within = np.arange(len(check)) - (np.cumsum(extra) - extra)[check]
    new, at = form.node_count + np.arange(len(check)), starts[check] + within
    before = np.where(within == 0, nodes[at], new - 1)
    head = np.where(extra > 0, form.node_count + np.cumsum(extra) - 1, nodes[starts[:-1]])

    steps = [(Block((before, nodes[at + 1], new), _xor_tables(3), SHARED), check)]
    for arity in (1, 2, 3):
        rows = np.flatnonzero(np.minimum(lengths, 3) == arity)
        scope = (head[rows], *(nodes[starts[rows + 1] - back] for back in range(1, arity)))
        steps.append((Block(scope, _xor_tables(arity), odd[:, rows]), rows))
    steps = [(block, checks) for block, checks in steps if len(checks)]

    times = form.times and form.times._replace(
        nodes=np.append(form.times.nodes, np.full(len(new), NEVER)),
        tables=form.times.tables + [form.times.checks[checks] for _, checks in steps],
    )
    return replace(
        form,
        runs=[*form.runs, Run(form.node_count, len(new), 2)],
        tables=form.tables + [block for block, _ in steps],
        checks=Checks(starts[:1], nodes[:0], odd[:, :0]),
        clamps=None if form.clamps is None else np.pad(form.clamps, ((0, 0), (0, len(new))), constant_values=-1),
        times=times,
    )


def _xor_tables(arity: int) -> np.ndarray:
    """Table 0 allows an even number of ones, and table 1 an odd number."""
    return np.where(np.indices((2,) * (arity + 1)).sum(axis=0) % 2, -np.inf, 0.0)
