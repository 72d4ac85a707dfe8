"""How many threads BLAS may use. On small and thin matrices a second one only slows it down."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

NEVER_THREADED = 3e5  # flops; BLAS keeps to one thread by itself
WORTH_THREADS = 1500  # unknowns in a dense matrix


def blas_threads(flops: float, dense_size: int) -> AbstractContextManager[Any]:
    if flops < NEVER_THREADED or dense_size >= WORTH_THREADS:
        return nullcontext()
    return _controller().limit(limits=1, user_api="blas")


@cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
