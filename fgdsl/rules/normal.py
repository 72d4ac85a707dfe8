"""Normal(mean, noise): value = mean + noise."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Array, Floats, contracted, folded, summed_to, unfolded
from fgdsl.errors import DataError
from fgdsl.rules.messages import Marginal
from fgdsl.tracing import INVERSE, LOG, LOG_DET, RECIPROCAL, Flow, Traced, floats, joint_node, plain, statistic, times

LOG_TWO_PI = math.log(2 * math.pi)
LARGE_TABLE = 1 << 17  # entries, from which on loops are quicker than arrays of errors


class Noise(NamedTuple):
    """Zero-mean Gaussian noise, which broadcasts against what it is added to. It may be zero or singular."""

    spread: Floats  # variances, or covariance matrices (..., d, d) along the last axis
    full: bool  # which of the two


def variance(value: Array | float) -> Noise:
    return Noise(floats(value), full=False)


def covariance(value: Array) -> Noise:
    return Noise(floats(value), full=True)


NO_NOISE = variance(0.0)


def matrices(noise: Noise, length: int) -> Floats:
    return noise.spread if noise.full else noise.spread[..., None] * np.eye(length)


def forward(mean: Marginal, noise: Noise, seen: Floats | None = None) -> Marginal:
    """The belief in mean + noise. Where entries of a vector are `seen`, correlated noise tells of the others."""
    if seen is None or np.isnan(seen).all():
        variances = np.diagonal(noise.spread, axis1=-2, axis2=-1) if noise.full else noise.spread
        return Marginal(mean.mean, mean.var + variances, lambda: mean.cov() + matrices(noise, mean.mean.shape[-1]))
    present, length = ~np.isnan(seen), seen.shape[-1]
    spread = matrices(noise, length)
    gain = present[..., None] * np.eye(length)
    if noise.full:
        regression = spread @ np.linalg.pinv(spread * (present[..., None] & present[..., None, :]), hermitian=True)
        gain = np.where(present[..., None], gain, regression * present[..., None, :])
    rest = np.eye(length) - gain
    cov = rest @ (mean.cov() + spread) @ rest.mT
    centre = np.matvec(rest, mean.mean) + np.matvec(gain, np.where(present, seen, 0.0))
    return Marginal(centre, np.maximum(np.diagonal(cov, axis1=-2, axis2=-1), 0), lambda: cov)


def log_density(value: Floats, mean: Any, noise: Noise, axes: int, doubt: Floats | None = None) -> Any:
    """Summed over the last `axes` axes, leaving out NaN values. A variance of zero makes the mean certain.

    `doubt` is the variance of the mean, or its covariance if the noise is full; the result is then the expected log
    density. The mean and the noise may be traced.
    """
    if noise.full:
        terms, axes = _of_vectors(value, mean, noise.spread, doubt), axes - 1
    else:
        terms = _of_scalars(value, mean, noise.spread, doubt)
    return terms.sum(axis=tuple(range(-axes, 0))) if axes else terms


def _of_scalars(value: Floats, mean: Any, variance: Any, doubt: Floats | None) -> Any:
    precision, log_variance = statistic(variance, RECIPROCAL), statistic(variance, LOG)
    missing = np.isnan(value)
    gaps, certain = missing.any(), np.isinf(plain(precision))
    is_traced = isinstance(mean, Traced) or isinstance(variance, Traced)
    if is_traced and doubt is None and _is_large_table(value, mean, variance) and not (gaps or certain.any()):
        return _of_table(value, mean, precision, log_variance)
    error = np.subtract(value, plain(mean), dtype=float)
    error = np.where(missing, 0.0, error) if gaps else error
    spare = None if is_traced or certain.any() or not np.ndim(error) else error  # nothing reads it again
    squares = np.square(error, spare) if doubt is None else np.square(error) + doubt
    fits = spare is not None and np.broadcast_shapes(squares.shape, np.shape(precision)) == squares.shape
    terms = np.multiply(squares, -0.5 * plain(precision), squares if fits else None)
    terms -= 0.5 * (plain(log_variance) + LOG_TWO_PI)
    if certain.any():
        terms = np.where(certain, np.log(squares == 0), terms)
    terms = np.where(missing, 0.0, terms) if gaps else terms
    if not is_traced:
        return terms
    full, own = np.shape(terms), np.broadcast_shapes(np.shape(mean), np.shape(variance))

    def messages(flow: Flow) -> tuple[Flow, Flow, Flow]:
        weights = np.where(missing | certain, 0.0, flow.slope) if gaps or certain.any() else flow.slope
        sums = contracted(weights, error, full, own), contracted(weights, squares, full, np.shape(precision))
        return _scalar_messages(summed_to(weights, own), *sums, plain(precision))

    return joint_node(terms, (mean, precision, log_variance), messages)


def _scalar_messages(counts: Floats, errors: Floats, squares: Floats, precision: Floats) -> tuple[Flow, Flow, Flow]:
    """To the mean, the precision and the log variance, from weighted sums."""
    slope = times(errors, precision)
    return Flow(slope, slope, times(counts, precision)), Flow(-0.5 * squares), Flow(-0.5 * counts)


def _is_large_table(value: Floats, mean: Any, variance: Any) -> bool:
    """Whether one long row of values meets each of several Normals."""
    rows, own = np.size(value), np.broadcast_shapes(np.shape(mean), np.shape(variance))
    is_table = np.shape(value)[-1:] == (rows,) and own[-1:] == (1,) and 1 < math.prod(own) < rows
    return is_table and math.prod(own) * rows >= LARGE_TABLE


def _of_table(value: Floats, mean: Any, precision: Any, log_variance: Any) -> Any:
    """By the loops for vectors, here of length 1."""
    from fgdsl.rules import normal_kernels

    parts = plain(mean), np.sqrt(plain(precision)), -0.5 * (plain(log_variance) + LOG_TWO_PI)
    own, values = np.broadcast_shapes(*map(np.shape, parts)), value.reshape(1, 1, -1)
    centres, roots, constants = (np.broadcast_to(part, own).reshape(-1, 1, 1) for part in parts)
    full = np.broadcast_shapes(own, value.shape)

    def messages(flow: Flow) -> tuple[Flow, Flow, Flow]:
        weights = np.broadcast_to(flow.slope, full).reshape(len(roots), -1)
        errors, squares = (sums.reshape(own) for sums in normal_kernels.moments(values, centres, weights, len(roots)))
        counts = weights.sum(axis=1).reshape(own)
        return _scalar_messages(counts, errors, summed_to(squares, np.shape(precision)), plain(precision))

    terms = normal_kernels.log_densities(values, centres, roots, constants.ravel())
    return joint_node(terms.reshape(full), (mean, precision, log_variance), messages)


def _of_vectors(value: Floats, mean: Any, covariance: Any, doubt: Floats | None) -> Any:
    from fgdsl.rules import normal_kernels

    if np.isnan(value).any():
        return _of_parts(value, mean, covariance, doubt)
    (precision, root), log_det, length = _whitening(covariance), statistic(covariance, LOG_DET), covariance.shape[-1]
    groups, constant = root.shape[:-2], plain(log_det) + length * LOG_TWO_PI
    if doubt is not None:
        constant = constant + np.sum(plain(precision) * doubt, axis=(-2, -1))
    full = np.broadcast_shapes(value.shape[:-1], np.shape(mean)[:-1], groups, np.shape(constant))
    groups = np.broadcast_shapes(groups, np.shape(constant))
    values, centres = (
        np.ascontiguousarray(folded(np.broadcast_to(part, (*np.shape(part)[:-1], length)), groups, full), float)
        for part in (value, plain(mean))
    )
    if values.shape[2] == 1:  # the rows may still be many
        values = np.repeat(values, math.prod(full) // max(math.prod(groups), 1), axis=2)
    roots = np.broadcast_to(root, (*groups, length, length)).reshape(-1, length, length)
    terms = normal_kernels.log_densities(values, centres, roots, np.broadcast_to(-0.5 * constant, groups).ravel())

    def messages(flow: Flow) -> tuple[Flow, Flow, Flow]:
        weights = folded(flow.slope[..., None], groups, full)[:, 0]
        sums, squares = normal_kernels.moments(values, centres, weights, len(roots))
        counts, to_mean = summed_to(flow.slope, groups), Flow(None)
        squares = squares.reshape(*groups, length, length) + (0 if doubt is None else counts[..., None, None] * doubt)
        if isinstance(mean, Traced):
            shape = np.broadcast_shapes(mean.shape[:-1], groups)
            sums, diagonal = (
                summed_to(unfolded(sums, groups, full), (*shape, length)),
                plain(precision).diagonal(0, -2, -1),
            )
            own = counts if shape == groups else summed_to(flow.slope, shape)
            to_mean = Flow(np.matvec(plain(precision), sums), diagonal * sums, diagonal * own[..., None])
        return to_mean, Flow(-0.5 * squares), Flow(-0.5 * counts)

    return joint_node(unfolded(terms[:, None], groups, full)[..., 0], (mean, precision, log_det), messages)


def _of_parts(value: Floats, mean: Any, covariance: Any, doubt: Floats | None) -> Any:
    """Vectors with gaps are filled in given their other entries, so that their messages are those of whole ones."""
    length = covariance.shape[-1]
    missing = np.broadcast_to(np.isnan(value), (*value.shape[:-1], length))
    empty = np.asarray(missing.all(axis=-1))
    value, missing, entropy = np.where(missing, 0.0, value), missing & ~empty[..., None], 0.0
    if missing.any():
        precision, lost = plain(_whitening(covariance)[0]), missing[..., None] & missing[..., None, :]
        within = np.linalg.inv(np.where(lost, precision, np.eye(length)))
        entropy = (np.linalg.slogdet(within)[1] + missing.sum(axis=-1) * (LOG_TWO_PI + 1)) / 2
        value = value - np.matvec(within * lost, np.matvec(precision, value - plain(mean)))
        doubt = within * lost + (0 if doubt is None else doubt)
    return np.where(empty, 0.0, _of_vectors(value, mean, covariance, doubt) + entropy)


def _whitening(covariance: Any) -> tuple[Any, Floats]:
    """The precision, and its lower Cholesky factor."""
    try:
        precision = statistic(covariance, INVERSE)
        return precision, np.linalg.cholesky(plain(precision))
    except np.linalg.LinAlgError:
        raise DataError("a singular covariance gives no density, which is needed here") from None


def root(covariance: Floats) -> Floats:
    """R with R Rᵀ = covariance, which may be singular."""
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(np.maximum(values, 0))[..., None, :]
