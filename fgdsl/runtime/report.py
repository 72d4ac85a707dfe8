"""Results as plain-text tables."""

from __future__ import annotations

import math
import unicodedata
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


def plain(state: object) -> object:
    """A state as the model wrote it: 3, not 3.0."""
    return int(state) if isinstance(state, float) and state.is_integer() and abs(state) < 2**53 else state


def array(value: Array) -> str:
    return np.array2string(np.asarray(value), threshold=100, precision=4)


def tables(answers: Mapping[str, Real | Discrete]) -> Iterator[list[list[str]]]:
    """One of means and deviations, and one of probabilities, each under its header."""
    for kind, header in ((Real, ["", "mean", "sd"]), (Discrete, ["", "probabilities"])):
        chosen = {name: belief for name, belief in answers.items() if isinstance(belief, kind)}
        sampled = any(belief.r_hat is not None for belief in chosen.values())
        if rows := [row for name, belief in chosen.items() for row in _rows(name, belief)]:
            yield [header + ["r_hat", "ess"] * sampled, *rows]


def beliefs(answers: Mapping[str, Real | Discrete]) -> Iterator[str]:
    for rows in tables(answers):
        yield from _aligned(rows)
        yield ""


def values(answers: Mapping[str, Array]) -> Iterator[str]:
    for name, value in answers.items():
        yield f"{printable(name)} = {array(value)}"
    yield ""


def _rows(name: str, belief: Real | Discrete) -> Iterator[list[str]]:
    count = math.prod(belief.shape)
    shown = count if count <= MOST_ROWS else FIRST_ROWS
    for label, position in islice(belief.elements(name), shown):
        if isinstance(belief, Real):
            cells = _rounded(float(belief.mean[position]), math.sqrt(belief.var[position]))
        else:
            probs = np.asarray(belief.probs[position])
            likeliest = sorted(np.argsort(-probs, kind="stable")[:MOST_STATES])
            shares = "  ".join(f"{printable(plain(belief.states[k]))}: {probs[k]:.4f}" for k in likeliest)
            cells = [shares + "  ..." * (len(probs) > MOST_STATES)]
        if belief.r_hat is not None and belief.ess is not None:
            cells += [f"{belief.r_hat[position]:.3f}", f"{belief.ess[position]:.0f}"]
        yield [printable(label), *cells]
    if shown < count:
        yield [f"... {count - shown:,} more"]


def _rounded(mean: float, sd: float) -> list[str]:
    """Four digits of the mean, and more where the deviation is small beside it."""
    extra = math.log10(abs(mean) / sd) if 0 < sd < abs(mean) < math.inf else 0
    return [f"{mean:.{min(max(4, 3 + int(extra)), 15) if sd else 10}g}", f"{sd:.4g}"]


def _width(text: str) -> int:
    """In a terminal's columns."""
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(_width(row[n]) for row in rows if len(row) > n) for n in range(len(rows[0]))]
    for row in rows:
        padded = (
            cell + " " * (width - _width(cell)) if title in ("", "probabilities") else cell.rjust(width)
            for title, cell, width in zip(rows[0], row, widths, strict=False)
        )
        yield "  ".join(padded).rstrip()
