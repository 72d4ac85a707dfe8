"""What every benchmark shares: a race between fgdsl and a peer, and its line in the report."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

MODELS = Path(__file__).parent.parent / "models"


class Row(NamedTuple):
    job: str
    seconds: float
    peer: str = ""
    peer_seconds: float | None = None
    goal: float | None = None  # how many times as fast as the peer
    note: str = ""  # how closely the answers agree

    def __str__(self) -> str:
        cells = [self.job, _duration(self.seconds), self.peer, "", "", "", self.note]
        if self.peer_seconds is not None:
            ratio = float(self.peer_seconds / self.seconds)
            goal = "" if self.goal is None else f"{self.goal:g}{' (missed)' * (ratio < self.goal)}"
            cells[3:6] = _duration(self.peer_seconds), f"{ratio:.3g}", goal
        return f"| {' | '.join(cells)} |"


HEADER = "| job | fgdsl | peer | its time | ratio | goal | agreement |\n" + "| --- " * 7 + "|"


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def best(job: Callable[[], Any], budget: float = 2.0, warm: bool = True) -> tuple[float, Any]:
    """The least time of as many runs as fit in `budget` seconds, and the answer."""
    if warm:
        job()
    times, deadline = [], time.perf_counter() + budget
    while not times or (time.perf_counter() < deadline and len(times) < 200):
        start = time.perf_counter()
        answer = job()
        times.append(time.perf_counter() - start)
    return min(times), answer
