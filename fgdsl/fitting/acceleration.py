"""Anderson's extrapolation of a fixed-point iteration."""

from __future__ import annotations

from collections import deque

import numpy as np

from fgdsl.arrays import Floats

FEWEST_STEPS, MOST_STEPS, MOST_ENTRIES = 3, 20, 1 << 23  # of the history


class Anderson:
    """Mixes the ends of recent steps so that their lengths nearly cancel.

    That would lead back to a saddle which the iteration is leaving. There it lengthens the plain step instead.
    """

    def __init__(self) -> None:
        self._steps: deque[tuple[Floats, Floats]] = deque()
        self._stretch = 1.0

    def leap(self, start: Floats, end: Floats, scale: Floats) -> Floats | None:
        """A better guess than the step's end, if there is one. A change times `scale` is of comparable size."""
        step, steps = end - start, self._steps
        depth = min(max(MOST_ENTRIES // max(len(end), 1), FEWEST_STEPS), MOST_STEPS, len(end))
        while steps and (len(steps) > depth or len(steps[0][0]) != len(end)):
            steps.popleft()
        steps.append((end, step))
        if len(steps) == 1:
            return None
        ends, lengths = (np.diff(part, axis=0) for part in zip(*steps, strict=True))
        lengths *= scale
        sizes = np.linalg.norm(lengths, axis=1) + 1e-300
        lengths /= sizes[:, None]
        if not np.isfinite(lengths).all():
            return None
        shares = np.linalg.lstsq(lengths @ lengths.T, lengths @ (step * scale), rcond=1e-12)[0] / sizes
        leap = end - shares @ ends
        if (leap - start) @ (step * scale**2) > 0:
            return leap
        self._stretch *= 2
        return start + self._stretch * step

    def retreat(self) -> None:
        """The last leap lost."""
        self._steps, self._stretch = deque([self._steps[-1]]), 1.0
