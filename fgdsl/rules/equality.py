"""The equality node of a discrete variable, where its messages meet. They are log weights, states first."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from fgdsl.arrays import Floats, Integers, Shape, first
from fgdsl.errors import InferenceError, element
from fgdsl.rules import plates
from fgdsl.threads import split

CACHED_ENTRIES, THREADED_STRETCHES = 1 << 16, 4


def observed(codes: Integers, states: int) -> Floats:
    """The message from an observation. A missing one, with code -1, weighs all states alike."""
    return _certainties(states).take(codes, axis=1)


@lru_cache(8)
def _certainties(states: int) -> Floats:
    columns = np.where(np.eye(states, states + 1, dtype=bool), 0.0, -np.inf)
    columns[:, -1] = 0
    return columns


def collect(messages: Floats, plate: Shape, shape: Shape, key: tuple[Any, ...]) -> Floats:
    """The product, for each element of a variable, of the messages from the turns of a plate that read it."""
    messages = plates.spread(messages, 1, plate).reshape(len(messages), -1)
    if not shape:
        return messages.sum(axis=1)
    targets = np.broadcast_to(np.ravel_multi_index(key, shape), plate).ravel()
    sums = [np.bincount(targets, weights, minlength=math.prod(shape)) for weights in messages]
    return np.reshape(sums, (len(messages), *shape))


def product(states: int, shape: Shape, *messages: Floats) -> Floats:
    return np.broadcast_to(sum(messages[1:], messages[0]) if messages else 0.0, (states, *shape))


def unless_idle(prior: Floats, *messages: Floats) -> tuple[Floats, Floats]:
    """Which elements hear more than their `prior`, and the prior normalised at the others.

    Those then add nothing to the evidence, and must not count as data for the prior's parameters.
    """
    heard = np.any(sum(messages[1:], messages[0]), axis=0)
    return heard, np.where(heard, prior, prior - np.logaddexp.reduce(prior, axis=0))


def normalise(message: Floats, name: str, sources: str) -> tuple[Floats, float]:
    """Probabilities with the states last, and the log of the total weight."""
    logs = message.reshape(len(message), math.prod(message.shape[1:]))
    weights, step = np.empty(logs.shape), max(CACHED_ENTRIES // max(len(logs), 1), 256)

    @np.errstate(all="ignore")  # which each thread must say for itself
    def stretch(start: int, stop: int) -> float:
        log_weight = 0.0
        for columns in (slice(at, min(at + step, stop)) for at in range(start, stop, step)):
            top = logs[:, columns].max(axis=0)
            if top.min() == -np.inf:
                impossible = element(name, first(message.max(axis=0) == -np.inf))
                raise InferenceError(f"what is known of {sources} leaves {impossible} no possible state")
            own = np.subtract(logs[:, columns], top, out=weights[:, columns])
            totals = np.exp(own, out=own).sum(axis=0)
            own *= 1 / totals
            log_weight += float(top.sum() + np.log(totals).sum())
        return log_weight

    if logs.shape[1] > THREADED_STRETCHES * step:
        log_weight = sum(split(stretch, logs.shape[1]))
    else:
        log_weight = stretch(0, logs.shape[1])
    return np.moveaxis(weights.reshape(message.shape), 0, -1), log_weight


def gather(probabilities: Floats, plate: Shape, key: tuple[Any, ...]) -> Floats:
    """The probabilities of the elements that a plate reads, states first."""
    return plates.spread(np.moveaxis(probabilities[key], -1, 0), 1, plate)


def log_weight(log_weights: Floats, label: str) -> float:
    """The total of a factor that reads nothing unknown."""
    impossible = np.asarray(log_weights) == -np.inf
    if impossible.any():
        raise InferenceError(f"{element(label, first(impossible))} is impossible: the model gives it no weight")
    return float(np.sum(log_weights))
