"""A counter that appears once a run has taken a while."""

from __future__ import annotations

import sys
import time
from typing import Any

PATIENCE = 2.0  # seconds


class Progress:
    """With `wanted` None, it shows only in a terminal or a notebook."""

    def __init__(self, wanted: bool | None) -> None:
        interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._due = time.monotonic() + (0 if wanted else PATIENCE if wanted is None and interactive else float("inf"))
        self._count = 0
        self._bar: Any = None

    def tick(self, objective: float | None = None) -> None:
        self._count += 1
        if self._bar is None and time.monotonic() >= self._due:
            from tqdm import tqdm

            self._bar = tqdm(desc="fitting", unit=" sweeps", initial=self._count - 1, leave=False)
        if self._bar is not None:
            if objective is not None:
                self._bar.set_postfix_str(f"log evidence {objective:.8g}", refresh=False)
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
