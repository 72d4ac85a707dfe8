"""Results as plain-text tables."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from fgdsl.arrays import Array
from fgdsl.runtime.beliefs import Discrete, Real

MOST_ROWS = 24  # of one variable; a longer one shows only its first few
FIRST_ROWS = 6
MOST_STATES = 5


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(printable, names[:20])) + f" and {len(names) - 20} more" * (len(names) > 20)


def beliefs(answers: Mapping[str, Real | Discrete]) -> Iterator[str]:
    """One table of means and deviations, and one of probabilities."""
    for kind, header in ((Real, ["", "mean", "sd"]), (Discrete, ["", "probabilities"])):
        rows = [row for name, belief in answers.items() if isinstance(belief, kind) for row in _rows(name, belief)]
        if rows:
            yield from _aligned([header, *rows], right=kind is Real)
            yield ""


def values(answers: Mapping[str, Array]) -> Iterator[str]:
    for name, value in answers.items():
        yield f"{printable(name)} = {np.array2string(np.asarray(value), threshold=100, precision=4)}"
    yield ""


def _rows(name: str, belief: Real | Discrete) -> Iterator[list[str]]:
    count = math.prod(belief.shape)
    shown = count if count <= MOST_ROWS else FIRST_ROWS
    for label, position in islice(belief.elements(name), shown):
        if isinstance(belief, Real):
            yield [printable(label), *_rounded(belief.mean[position], math.sqrt(belief.var[position]))]
        else:
            probs = belief.probs[position]
            likeliest = sorted(np.argsort(-probs, kind="stable")[:MOST_STATES])
            cells = "  ".join(f"{printable(belief.states[k])}: {probs[k]:.4f}" for k in likeliest)
            yield [printable(label), cells + "  ..." * (len(probs) > MOST_STATES)]
    if shown < count:
        yield [f"... {count - shown:,} more"]


def _rounded(mean: float, sd: float) -> list[str]:
    """Four digits of the mean, and more where the deviation is small beside it."""
    extra = math.log10(abs(mean) / sd) if 0 < sd < abs(mean) < math.inf else 0
    return [f"{mean:.{min(max(4, 3 + int(extra)), 15) if sd else 10}g}", f"{sd:.4g}"]


def _aligned(rows: list[list[str]], right: bool) -> Iterator[str]:
    widths = [max(len(row[n]) for row in rows if len(row) > n) for n in range(len(rows[0]))]
    for name, *cells in rows:
        padded = (cell.rjust(width) if right else cell for cell, width in zip(cells, widths[1:], strict=False))
        yield "  ".join([name.ljust(widths[0]), *padded]).rstrip()
