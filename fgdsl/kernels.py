"""How Numba kernels are compiled and run on several threads. Importing this module imports Numba."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import numba
from numba.core import event

T = TypeVar("T")
U = TypeVar("U")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Notice(event.Listener):
    """Says once, in a terminal or a notebook, why a first run is slow."""

    is_due = True

    def on_start(self, started: Any) -> None:
        if self.is_due and started.data["dispatcher"].py_func.__module__.startswith("fgdsl."):
            self.is_due = False
            if "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()):
                print("fgdsl: compiling kernels, which takes a few seconds; later runs reuse them", file=sys.stderr)

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Notice())


def kernel(function: Callable[..., Any], *, inline: bool = False) -> Any:
    """Compile on first use. Sums may be reordered and fused, which lets loops vectorise; NaN and infinity are kept."""
    options: dict[str, Any] = {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": {"reassoc", "contract", "nsz"},
        "inline": "always" if inline else "never",
        "no_cfunc_wrapper": True,
    }
    try:
        compiled: Any = numba.njit(function, cache=True, **options)
    except RuntimeError:  # neither the package's folder nor the user's cache folder is writable
        compiled = numba.njit(function, **options)
    if compiled is not function:  # as it is under NUMBA_DISABLE_JIT
        compiled.compile = _collector_paused()(compiled.compile)
    return compiled


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Numba's compiler makes so many objects that searching them for garbage would take a tenth of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def inlined(function: Callable[..., Any]) -> Any:
    """A small kernel that is compiled into its callers."""
    return kernel(function, inline=True)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process, since threads do not survive a fork."""
    return ThreadPoolExecutor(CORES)


def both(one: Callable[[], T], other: Callable[[], U]) -> tuple[T, U]:
    """Run two jobs at once."""
    pending = _pool(os.getpid()).submit(other)
    return one(), pending.result()


def split(job: Callable[[int, int], T], count: int) -> list[T]:
    """Run `job(start, stop)` over `range(count)`, one stretch per core."""
    parts = max(1, min(CORES, count))
    own, *others = pairwise(count * part // parts for part in range(parts + 1))
    pending = [_pool(os.getpid()).submit(job, *stretch) for stretch in others]
    return [job(*own), *(future.result() for future in pending)]
