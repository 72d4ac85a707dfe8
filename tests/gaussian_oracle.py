"""An independent answer for any Gaussian form: one joint covariance in 200-digit arithmetic, conditioned row by row.

Flat priors are variances of 1e40, which at this precision is the limit itself.
"""

import decimal
import math
from dataclasses import replace
from decimal import Decimal

import numpy as np

from fgdsl.errors import InferenceError
from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.factors import Form, define, observe, port, query
from fgdsl.regions.gaussian.linear import variable
from fgdsl.rules import normal
from fgdsl.rules.messages import Marginal, Moments, Site

FLAT = Decimal("1e40")
UNBOUNDED = Decimal("1e30")
ZERO = Decimal("1e-90")
LOG_TWO_PI = Decimal(math.log(2 * math.pi))


def precisely():
    return decimal.localcontext(prec=200)


def exact(array):
    return np.array([Decimal(float(x)) for x in np.ravel(array)], dtype=object).reshape(np.shape(array))


def zeros(*shape):
    return np.full(shape, Decimal(0), dtype=object)


def noise_matrix(noise, shape):
    """The covariance of all entries of an array, in C order."""
    if not noise.full:
        return exact(np.diag(np.broadcast_to(noise.spread, shape).ravel()))
    width = shape[-1]
    matrix = zeros(math.prod(shape), math.prod(shape))
    for n, block in enumerate(np.broadcast_to(noise.spread, (*shape, width)).reshape(-1, width, width)):
        matrix[n * width : (n + 1) * width, n * width : (n + 1) * width] = exact(block)
    return matrix


class Oracle:
    """A `Belief` for `form` under `sites`. Of redundant noiseless rows, the first counts."""

    def __init__(self, form, sites=None):
        self.form, self.sites = form, sites or {}
        with precisely():
            self.log_total = Decimal(0)
            self._start_from_prior()
            for observation in form.observations:
                self._observe(observation)
            self._apply_sites()
            if any(variance > UNBOUNDED for variance in self.cov.diagonal()):
                raise Improper
        self.log_normaliser = float(self.log_total)

    def cavity(self, port):
        with precisely():
            mean, cov = self._project(port.projection)
            precision, weighted_mean = map(exact, self.sites.get(port, np.zeros((2, len(mean)))))
            var = cov.diagonal()
            kept = 1 - precision * var
            return Moments(((mean - var * weighted_mean) / kept).astype(float), (var / kept).astype(float))

    def marginal(self, query):
        shape = query.projection.shape
        with precisely():
            mean, cov = (array.astype(float) for array in self._project(query.projection))

        def blocks():
            width = shape[-1]
            starts = range(0, len(mean), width)
            return np.array([cov[n : n + width, n : n + width] for n in starts]).reshape(*shape, width)

        return Marginal(mean.reshape(shape), np.abs(cov.diagonal()).reshape(shape), blocks)

    def _rows(self, linear):
        matrix = zeros(linear.size, self.form.size)
        for unknown, coefficients, positions in linear.terms:
            shape = (*linear.shape, np.broadcast_shapes(coefficients.shape, positions.shape)[-1])
            values, columns = (
                np.broadcast_to(a, shape).reshape(linear.size, shape[-1]) for a in (coefficients, positions)
            )
            for row, k in np.ndindex(values.shape):
                matrix[row, self.form.starts[unknown] + columns[row, k]] += Decimal(float(values[row, k]))
        return matrix, exact(np.broadcast_to(linear.offset, linear.shape).ravel())

    def _project(self, linear):
        matrix, offset = self._rows(linear)
        return matrix @ self.mean + offset, matrix @ self.cov @ matrix.T

    def _start_from_prior(self):
        size = self.form.size
        gains, offsets, shocks = zeros(size, size), zeros(size), zeros(size, size)
        defined = np.zeros(size, dtype=bool)
        for definition in self.form.definitions:
            targets = np.nonzero(self._rows(definition.target)[0])[1]
            defined[targets] = True
            gains[targets], offsets[targets] = self._rows(definition.mean)
            shocks[np.ix_(targets, targets)] = noise_matrix(definition.noise, definition.target.shape)
        for unknown, start in self.form.starts.items():
            for element in range(start, start + unknown.size):
                if unknown.flat and not defined[element]:
                    shocks[element, element] = FLAT
                    self.log_total += (LOG_TWO_PI + FLAT.ln()) / 2
        response, pending = exact(np.eye(size)), list(range(size))
        while pending:
            element = next(e for e in pending if not gains[e, pending].any())
            for parent in np.flatnonzero(gains[element]):
                response[element] += gains[element, parent] * response[parent]
            pending.remove(element)
        self.mean, self.cov = response @ offsets, response @ shocks @ response.T

    def _observe(self, observation):
        """The noise joins the unknowns, so that every entry is a noiseless observation."""
        matrix, offset = self._rows(observation.mean)
        count, size = matrix.shape
        matrix = np.hstack([matrix, exact(np.eye(count))])
        mean = np.concatenate([self.mean, zeros(count)])
        noise = noise_matrix(observation.noise, observation.mean.shape)
        cov = np.block([[self.cov, zeros(size, count)], [zeros(count, size), noise]])
        for row, shift, value in zip(matrix, offset, observation.value.ravel(), strict=True):
            if np.isnan(value):
                continue
            link = cov @ row
            variance, surprise = row @ link, Decimal(float(value)) - shift - row @ mean
            if variance > ZERO:
                self.log_total -= (LOG_TWO_PI + variance.ln() + surprise * surprise / variance) / 2
                mean, cov = mean + link * (surprise / variance), cov - np.outer(link, link / variance)
            elif abs(surprise) > 1e-9:
                raise InferenceError(f"{observation.label} is impossible")
        self.mean, self.cov = mean[:size], cov[:size, :size]

    def _apply_sites(self):
        """Largest precision first: then the whole is proper only if every step is."""
        rows = [
            row
            for port, site in self.sites.items()
            for row in zip(exact(site.precision), exact(site.weighted_mean), *self._rows(port.projection), strict=True)
        ]
        for precision, weighted_mean, row, shift in sorted(rows, key=lambda row: -row[0]):
            link = self.cov @ row
            mean, variance = row @ self.mean + shift, row @ link
            growth, pull = 1 + precision * variance, weighted_mean - precision * mean
            if growth <= 0:
                raise Improper
            self.log_total += mean * (weighted_mean + pull) / 2 + (pull * pull * variance / growth - growth.ln()) / 2
            self.mean = self.mean + link * (pull / growth)
            self.cov = self.cov - np.outer(link, link * (precision / growth))


def assert_agrees(belief, oracle, tol=1e-9):
    """The normaliser, every query and every cavity."""
    close = {"rtol": tol, "atol": tol}
    np.testing.assert_allclose(belief.log_normaliser, oracle.log_normaliser, **close)
    for asked in oracle.form.queries:
        got, want = belief.marginal(asked), oracle.marginal(asked)
        np.testing.assert_allclose(got.mean, want.mean, strict=True, **close)
        np.testing.assert_allclose(got.var, want.var, strict=True, **close)
        assert (got.var >= 0).all()
        if asked.vector:
            np.testing.assert_allclose(got.cov(), want.cov(), strict=True, **close)
    for each in oracle.form.ports:
        got, want = belief.cavity(each), oracle.cavity(each)
        bounded = np.abs(want.var) < 1e20
        np.testing.assert_allclose(np.array(got)[:, bounded], np.array(want)[:, bounded], **close)


def random_form(seed, *, singular=True, flat=True, constraints=True, ports=True):
    """A chain of vectors, shared weights, gathered effects and a derived variable, observed in several ways.

    Coefficients are multiples of 1/4, so that what is singular or redundant is exactly so.
    """
    rng = np.random.default_rng(seed)
    steps, width, groups, rows = (int(rng.integers(low, high)) for low, high in [(2, 6), (1, 4), (2, 5), (4, 9)])

    def numbers(*shape):
        return rng.choice([-6, -4, -3, -2, -1, 1, 2, 3, 4, 5], size=shape) / 4

    def noise(*shape, may_be_singular=singular):
        deficient = may_be_singular and rng.random() < 0.4
        shape = shape[-1:] if rng.random() < 0.5 else shape
        if rng.random() < 0.5:
            return normal.variance(numbers(*shape) ** 2 * (rng.random(shape) < 0.6 if deficient else 1))
        root = numbers(*shape, shape[-1] - deficient)
        return normal.covariance(root @ root.swapaxes(-1, -2) + (0 if deficient else np.eye(shape[-1]) / 4))

    def with_gaps(*shape):
        return np.where(rng.random(shape) < 0.25, np.nan, numbers(*shape))

    is_flat = flat and rng.random() < 0.4
    x = variable("x", (steps, width), time_axis=0)
    w = variable("w", (2,), flat=is_flat)
    u = variable("u", (groups,))
    total = variable("total", ())
    definitions = [
        define(x[1:], np.matvec(numbers(width, width) / 2, x[:-1]) + numbers(steps - 1, 1), noise(steps - 1, width)),
        define(total, np.vecdot(numbers(groups), u) + w[0], normal.variance(0.0 if singular else 0.5)),
        define(x[0], numbers(width), noise(width)),
        define(u, numbers(), noise(groups, may_be_singular=False)),
    ]
    if not is_flat:
        definitions.append(define(w, numbers(2), noise(2, may_be_singular=False)))

    def group():
        return rng.integers(groups, size=rows)

    seen = np.matvec(numbers(steps, 2, width), x) + w[1] * numbers(steps, 1)
    regression = np.vecdot(rng.normal(size=(rows, 2)), w) + u[group()]
    observations = [
        observe(with_gaps(steps, 2), seen, noise(steps, 2, may_be_singular=False), "y"),
        observe(numbers(rows), regression, normal.variance(numbers(rows) ** 2), "r"),
    ]
    if constraints and rng.random() < 0.5:
        row, value, repeats = numbers(groups), numbers(), np.array([1.0, -2.0])
        observations.append(observe(repeats * value, np.vecdot(np.outer(repeats, row), u), normal.NO_NOISE, "c"))
    sited = [
        port(np.vecdot(numbers(width), x) + w[0] + numbers(steps), "z"),
        port(u[group()] - u[group()] + numbers(rows) * w[1], "d"),
    ]
    queries = [query(x, True), query(w, True), query(u), query(total), query(2 * x[-1] + w[0] + 1, True)]
    variables = tuple(linear.terms[0].variable for linear in (x, w, u, total))
    return Form(variables, tuple(definitions), tuple(observations), tuple(sited if ports else ()), tuple(queries))


def renumbered(form):
    """The same structure with other coefficients, offsets, variances and values."""

    def changed(factor):
        return replace(factor, mean=factor.mean * 0.5, noise=factor.noise._replace(spread=factor.noise.spread * 4))

    definitions = tuple(replace(each, mean=each.mean + 1) for each in map(changed, form.definitions))
    observations = tuple(replace(each, value=each.value * 2) for each in map(changed, form.observations))
    return replace(form, definitions=definitions, observations=observations)


def random_sites(form, seed, *, negative=True):
    """Some precisions are 0. Negative ones now and then make the whole improper."""
    rng = np.random.default_rng(seed)
    choices = [0.0, 0.5, 1.0, 2.0, 4.0] + [-0.2] * negative
    sizes = {each: each.projection.size for each in form.ports}
    return {each: Site(rng.choice(choices, n) * rng.random(n), rng.normal(size=n)) for each, n in sizes.items()}
