"""The algebra of scalar sites in expectation propagation."""

from __future__ import annotations

import math

import numpy as np

from fgdsl.arrays import Floats, smallest
from fgdsl.rules.messages import Moments, Site, Tilted

LEAST_PRECISION = 1e-12  # of a robust site, relative to its cavity's
CACHED_ROWS = 8192
NO_CAVITY = 1e-10  # a cavity with a smaller share of its site's precision counts as flat


def matched(cavity: Moments, tilted: Tilted, negative_share: float = 1.0) -> Site:
    """The site that gives the cavity the tilted moments.

    Only `negative_share` of a negative precision is kept, and the mean is matched all the same. At 0 this is the rule
    of Cox and de Vries: the site of every factor that is not flat has a positive precision.
    """
    precision = tilted.curvature / tilted.shrink
    if negative_share == 0:
        informative = (cavity.var > 0) & ((tilted.slope != 0) | (tilted.curvature != 0))
        least = np.divide(LEAST_PRECISION, cavity.var, out=np.zeros_like(precision), where=informative)
        precision = np.maximum(precision, least)
    elif negative_share < 1:
        precision = np.maximum(precision, negative_share * precision)
    weighted_mean = cavity.var * tilted.slope
    weighted_mean += cavity.mean
    weighted_mean *= precision
    weighted_mean += tilted.slope
    return Site(precision, weighted_mean)


def product(cavity: Moments, site: Site) -> Moments:
    growth = 1.0 + site.precision * cavity.var
    return Moments((cavity.mean + cavity.var * site.weighted_mean) / growth, cavity.var / growth)


def log_overlap(cavity: Moments, site: Site) -> float:
    """Σ log ∫ cavity·site, written about the product's mean."""
    if len(cavity.mean) > CACHED_ROWS:
        stretches = (slice(start, start + CACHED_ROWS) for start in range(0, len(cavity.mean), CACHED_ROWS))
        return sum(log_overlap(Moments(*(a[s] for a in cavity)), Site(*(a[s] for a in site))) for s in stretches)
    gain = site.precision * cavity.var
    slope = site.weighted_mean - site.precision * cavity.mean
    slope /= 1.0 + gain
    shift = cavity.var * slope
    mean = cavity.mean + shift
    quadratic = mean.dot(site.precision * mean) + shift.dot(slope) + np.add.reduce(np.log1p(gain, out=gain))
    return float(mean.dot(site.weighted_mean) - quadratic / 2)


def is_finite(cavity: Moments) -> bool:
    return math.isfinite(cavity.var.dot(cavity.mean))


def is_proper(cavity: Moments) -> bool:
    return smallest(cavity.var) >= 0 and is_finite(cavity)


def usable(cavity: Moments, site: Site) -> Moments | None:
    """The cavities for the rules, or None if one is improper.

    A site that alone holds a flat unknown has a flat cavity. The rules reach that limit with a very wide one.
    """
    if is_proper(cavity):
        return cavity
    with np.errstate(all="ignore"):
        flat = (site.precision > 0) & (NO_CAVITY * np.abs(cavity.var) * site.precision > 1)
        mean = np.where(flat, site.weighted_mean / site.precision, cavity.mean)
        cavity = Moments(mean, np.where(flat, 1 / (NO_CAVITY * site.precision), cavity.var))
    return cavity if is_proper(cavity) else None


def deviation(marginal: Moments) -> Floats:
    """The unit in which a change of the mean is measured. It stays above the mean's own rounding."""
    return np.sqrt(marginal.var) + 1e-8 * np.abs(marginal.mean) + 1e-150
