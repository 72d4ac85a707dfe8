"""How dense work uses threads. On thin matrices BLAS is fastest on one, so two blocks of rows run side by side."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

NEVER_THREADED = 3e5  # flops; BLAS keeps to one thread by itself
WIDE = 2000  # unknowns, from which on BLAS gains by its own threads


def blas_threads(flops: float, dense_size: int) -> AbstractContextManager[Any]:
    if flops < NEVER_THREADED or dense_size >= WIDE:
        return nullcontext()
    return _controller().limit(limits=1, user_api="blas")


def in_pairs(job: Callable[[T], U], items: Iterable[T], is_heavy: Callable[[T], bool]) -> Iterator[U]:
    """`map`, in which a heavy item and the next one run at once."""
    items = iter(items)
    for item in items:
        if is_heavy(item) and (partner := next(items, None)) is not None:
            pending = _worker(os.getpid()).submit(job, partner)
            yield job(item)
            yield pending.result()
        else:
            yield job(item)


@cache
def _worker(process: int) -> ThreadPoolExecutor:
    """One per process, since threads do not survive a fork. The kernels' pool would import Numba."""
    return ThreadPoolExecutor(1)


@cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
