"""How dense work uses threads. On thin matrices BLAS is fastest on one, so two blocks of rows run side by side."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")
Later = Callable[[], T]  # waits for a result, once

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


def in_pairs(job: Callable[[T], U], items: Iterable[T], is_heavy: Callable[[T], bool]) -> Iterator[U]:
    """`map`, in which a heavy item and the next one run at once."""
    items = iter(items)
    for item in items:
        if is_heavy(item) and (partner := next(items, None)) is not None:
            pending = in_background(job, partner)
            yield job(item)
            yield pending()
        else:
            yield job(item)


def in_background(job: Callable[..., T], *arguments: Any) -> Later[T]:
    """Offer a job to the second thread. If that has not begun it when the result is wanted, the caller does it.

    An executor would hold the interpreter for so long that the first thread fell asleep.
    """
    offer, outcome = [partial(job, *arguments)], SimpleQueue[Any]()
    _offers(os.getpid()).put((offer, outcome))

    def result() -> T:
        _take(offer, outcome)
        value, error = outcome.get()
        if error:
            raise error
        return value

    return result


def _take(offer: list[Any], outcome: SimpleQueue[Any]) -> None:
    try:
        job = offer.pop()
    except IndexError:  # the other thread was first
        return
    try:
        outcome.put((job(), None))
    except Exception as error:
        outcome.put((None, error))


@cache
def _offers(process: int) -> SimpleQueue[Any]:
    """One queue and thread per process, since threads do not survive a fork. The kernels' pool would import Numba."""
    offers = SimpleQueue[Any]()

    def serve() -> None:
        while True:
            _take(*offers.get())

    Thread(target=serve, daemon=True).start()
    return offers


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers
