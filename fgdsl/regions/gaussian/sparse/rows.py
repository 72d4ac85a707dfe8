"""A form as sparse rows with independent noise, over the unknowns that its equalities leave free."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fgdsl.arrays import Array, Floats, Integers, Mask, origins
from fgdsl.caching import cached_property
from fgdsl.regions.gaussian.belief import Sites
from fgdsl.regions.gaussian.factors import Definition, Form, Observation, Port
from fgdsl.regions.gaussian.linear import Linear
from fgdsl.regions.gaussian.sparse.equalities import Affine, Equalities, Matrix, eliminate, exact_product, stacked
from fgdsl.rules.messages import Site
from fgdsl.rules.normal import LOG_TWO_PI

NO_SITE = Site(np.zeros(0), np.zeros(0))
SINGULAR = 1e-14  # a conditional variance below this share of the variance, per dimension, is rounding


@dataclass(frozen=True, eq=False)
class Rows:
    """The weight exp(log_scale) · N(noisy; 0, variances) · δ(constraints) · sites(ports)."""

    form: Form
    noisy: Affine
    variances: Floats
    defined: int  # how many of the noisy rows, which come first, are definitions
    constraints: Affine  # independent of each other, and too long to substitute
    ports: Affine
    log_scale: float
    free: Integers  # the number in the form of each unknown
    basis: Affine | None  # the form's unknowns in terms of the free ones, unless they are the same

    @property
    def size(self) -> int:
        return len(self.free)

    def project(self, linear: Linear) -> Affine:
        return lowered(linear, self.form).after(self.basis)

    def joined(self, sites: Sites, before: Site = NO_SITE) -> Site:
        """`before` and the sites of all ports, end to end. A port that has none is flat."""
        parts = [sites[port] if port in sites else np.zeros((2, port.projection.size)) for port in self.form.ports]
        return Site(*(np.concatenate(halves) for halves in zip(before, *parts, strict=True)))

    @cached_property
    def port_slices(self) -> dict[Port, slice]:
        ends = np.cumsum([port.projection.size for port in self.form.ports])
        return {
            port: slice(int(end) - port.projection.size, int(end))
            for port, end in zip(self.form.ports, ends, strict=True)
        }

    def log_weight(self, point: Floats, site: Site) -> float:
        """The log weight at a point that meets the constraints, leaving out their deltas."""
        misfit, u = self.noisy.at(point), self.ports.at(point)
        noise = np.sum(misfit**2 / self.variances + np.log(self.variances) + LOG_TWO_PI)
        return float(self.log_scale - noise / 2 + np.sum(u * (site.weighted_mean - site.precision * u / 2)))


class _Block(NamedTuple):
    """The rows of one definition or observation, each zero but for independent noise."""

    noisy: Affine
    variances: Floats
    exact: Equalities


def lower(form: Form) -> Rows:
    """Raises `InferenceError` if noiseless observations contradict each other."""
    blocks = [_block(factor, form) for factor in form.normals]
    reduced = eliminate([block.exact for block in blocks], _present(form))
    ports = [lowered(port.projection, form) for port in form.ports]
    return Rows(
        form,
        noisy=stacked([block.noisy for block in blocks], form.size).after(reduced.basis),
        variances=np.concatenate([np.zeros(0), *(block.variances for block in blocks)]),
        defined=sum(len(block.variances) for block in blocks[: len(form.definitions)]),
        constraints=reduced.constraints,
        ports=stacked(ports, form.size).after(reduced.basis),
        log_scale=reduced.log_scale,
        free=reduced.free,
        basis=reduced.basis,
    )


def gram(matrix: Matrix, weights: Floats) -> Matrix:
    """matrixᵀ · diag(weights) · matrix. A last transposition sorts its rows, in linear time."""
    data = matrix.data * np.repeat(weights, np.diff(matrix.indptr))
    return (matrix.T.tocsr() @ sparse.csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)).T.tocsr()


def unpacked(matrix: Matrix) -> tuple[Array, Array, Floats]:
    """Row starts, columns and values, in the one set of types that kernels are compiled for."""
    starts, columns = (array.astype(np.int32, copy=False).view(np.uint32) for array in (matrix.indptr, matrix.indices))
    return starts, columns, matrix.data


def _present(form: Form) -> Mask:
    """Which unknowns exist: the flat ones and those with a definition."""
    present = form.flat_unknowns()
    for definition in form.definitions:
        present[form.targets(definition)] = True
    return present


def lowered(linear: Linear, form: Form) -> Affine:
    """One row per entry, in C order, with repeated unknowns merged."""
    widths = [max(term.coefficients.shape[-1], term.positions.shape[-1]) for term in linear.terms]
    width = sum(widths)
    index = np.int32 if max(linear.size * width, form.size) < 2**31 else np.int64
    values, columns = np.empty((*linear.shape, width)), np.empty((*linear.shape, width), index)
    for (variable, coefficients, positions), end, count in zip(linear.terms, np.cumsum(widths), widths, strict=True):
        values[..., end - count : end] = coefficients
        columns[..., end - count : end] = positions + form.starts[variable]
    starts = np.arange(linear.size + 1, dtype=index) * width
    matrix = sparse.csr_array((values.ravel(), columns.ravel(), starts), shape=(linear.size, form.size))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return Affine(matrix, np.broadcast_to(linear.offset, linear.shape).flatten())


def _block(factor: Definition | Observation, form: Form) -> _Block:
    shape = factor.mean.shape
    if isinstance(factor, Definition):
        misfit, value = lowered(factor.mean - factor.target, form), np.zeros(factor.mean.size)
        targets, label = form.targets(factor), factor.target.terms[0].variable.name
    else:
        misfit, value = lowered(factor.mean, form), factor.value.ravel()
        targets, label = np.full(len(value), -1), factor.label
    seen = ~np.isnan(value)
    magnitude = np.where(seen, np.abs(misfit.offset) + np.abs(value), 0.0)
    misfit = Affine(misfit.matrix, np.where(seen, misfit.offset - value, 0.0))
    if factor.noise.full and seen.any():
        mixing, variances = _decorrelated(factor.noise.spread, seen.reshape(shape))
        product = mixing @ misfit.matrix if variances[seen].all() else exact_product(mixing, misfit.matrix)
        misfit, magnitude = Affine(product, mixing @ misfit.offset), abs(mixing) @ magnitude
    else:
        variances = np.broadcast_to(0.0 if factor.noise.full else factor.noise.spread, shape).ravel()
    noisy, exact = seen & (variances > 0), seen & (variances == 0)
    labels = np.full(np.count_nonzero(exact), label, dtype=object)
    equalities = Equalities(misfit.take(exact), magnitude[exact], targets[exact], labels)
    return _Block(misfit.take(noisy), variances[noisy], equalities)


def _decorrelated(covariances: Floats, seen: Mask) -> tuple[Matrix, Floats]:
    """A block-diagonal matrix of determinant 1 that makes the seen entries' noise independent, and its variances."""
    length = seen.shape[-1]
    which = origins(covariances.shape[:-2], seen.shape[:-1])
    covariances, seen = covariances.reshape(-1, length, length), seen.reshape(-1, length)
    if not seen.all():
        examples, kinds = _distinct([which, *np.packbits(seen, axis=-1).T])
        covariances = covariances[which[examples]] * (seen[examples, :, None] & seen[examples, None, :])
        which = kinds
    mixing, variances = _innovations(covariances)
    blocks = np.arange(len(which) + 1, dtype=np.int32)
    matrix = sparse.bsr_array((mixing[which], blocks[:-1], blocks), shape=(seen.size, seen.size)).tocsr()
    matrix.eliminate_zeros()
    return matrix, variances[which].ravel()


def _distinct(keys: Sequence[Array]) -> tuple[Integers, Integers]:
    """One example of each distinct combination of keys (all but the first are bytes), and each entry's combination."""
    kinds = keys[0]
    for key in keys[1:]:
        _, examples, kinds = np.unique(kinds * 256 + key, return_index=True, return_inverse=True)
    return examples, kinds


def _innovations(covariances: Floats) -> tuple[Floats, Floats]:
    """T and the diagonal T·covariance·Tᵀ: each entry less its regression on those before, the least explained first."""
    count, length, _ = covariances.shape
    each, left = np.arange(count), covariances.copy()
    mixing, variances = np.tile(np.eye(length), (count, 1, 1)), np.zeros((count, length))
    scale = np.einsum("kii->ki", covariances)
    for _ in range(length):
        share = np.divide(np.einsum("kii->ki", left), scale, out=np.zeros_like(variances), where=scale > 0)
        pivot = share.argmax(axis=1)
        random = share[each, pivot] > SINGULAR * length
        if not random.any():
            break
        row = left[each, pivot] * random[:, None]
        variances[each, pivot] += row[each, pivot]
        slopes = row / np.where(random, row[each, pivot], 1.0)[:, None]
        left -= slopes[:, :, None] * row[:, None, :]
        left[each, :, pivot] = slopes[each, pivot] = 0.0
        mixing -= slopes[:, :, None] * mixing[each, pivot][:, None, :]
    return mixing, variances
