"""How many threads BLAS may use. On thin matrices it is fastest on one, so two blocks of rows run side by side."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

NEVER_THREADED = 3e5  # flops; BLAS keeps to one thread by itself
WIDE = 2000  # unknowns, from which on BLAS gains by its own threads


def blas_threads(flops: float, dense_size: int) -> AbstractContextManager[Any]:
    if flops < NEVER_THREADED or dense_size >= WIDE:
        return nullcontext()
    return _one_blas_thread()


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """What threadpoolctl's `limit` does, without the report that takes it longer than a small solve."""
    before = [(library, library.num_threads) for library in _libraries()]
    try:
        for library, _ in before:
            library.set_num_threads(1)
        yield
    finally:
        for library, count in before:
            library.set_num_threads(count)


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers
