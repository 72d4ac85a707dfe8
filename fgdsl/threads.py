"""Jobs on several threads. They gain only where they release the interpreter, as kernels and BLAS do."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import pairwise
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")
Later = Callable[[], T]  # waits for a result, once

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def both(one: Callable[[], T], other: Callable[[], U]) -> tuple[T, U]:
    """Run two jobs at once."""
    pending = in_background(other)
    return one(), pending()


def split(job: Callable[[int, int], T], count: int) -> list[T]:
    """Run `job(start, stop)` over `range(count)`, one stretch per core."""
    parts = max(1, min(CORES, count))
    own, *others = pairwise(count * part // parts for part in range(parts + 1))
    pending = [in_background(job, *stretch, threads=CORES - 1) for stretch in others]
    return [job(*own), *(result() for result in pending)]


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


def in_background(job: Callable[..., T], *arguments: Any, threads: int = 1) -> Later[T]:
    """Offer a job to a team of threads. If none has begun it when the result is wanted, the caller does it.

    An executor would hold the interpreter for so long that the caller's thread fell asleep.
    """
    offer, outcome = [partial(job, *arguments)], SimpleQueue[Any]()
    _offers(os.getpid(), threads).put((offer, outcome))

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
    except IndexError:  # another thread was first
        return
    try:
        outcome.put((job(), None))
    except Exception as error:
        outcome.put((None, error))


@cache
def _offers(process: int, threads: int) -> SimpleQueue[Any]:
    """The queue of a team. Each process has its own, since threads do not survive a fork."""
    offers = SimpleQueue[Any]()

    def serve() -> None:
        while True:
            _take(*offers.get())

    for _ in range(threads):
        Thread(target=serve, daemon=True).start()
    return offers
