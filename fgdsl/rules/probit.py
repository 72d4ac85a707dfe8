"""Probit(u): true with probability Φ(u), which is a threshold behind unit noise."""

from __future__ import annotations

from fgdsl.arrays import Floats
from fgdsl.rules import noise, threshold
from fgdsl.rules.messages import Moments, Tilted


def forward(cavity: Moments) -> Floats:
    """Log probabilities of false and true: (2, n)."""
    return threshold.forward(noise.forward(cavity, 1.0))


def backward(cavity: Moments, log_weights: Floats) -> Tilted:
    """`log_weights` (2, n) is the message that weighs false and true."""
    return noise.backward(cavity, 1.0, threshold.tilt(noise.forward(cavity, 1.0), log_weights))
