"""The dense back end against one joint Gaussian in many digits."""

import numpy as np
import pytest
from gaussian_oracle import Oracle, assert_agrees, random_form, random_sites

from fgdsl.errors import InferenceError
from fgdsl.regions import gaussian
from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.dense import kernels as dense_kernels
from fgdsl.regions.gaussian.dense import rows as dense_rows
from fgdsl.regions.gaussian.dense import solver as dense
from fgdsl.rules import normal
from fgdsl.rules.messages import Site


def solve(form, sites=None):
    return dense.prepare(form, np.inf).solve(sites or {})


def form_of(*parts):
    return gaussian.plan(*parts, backend="dense").form


def assert_same_outcome(form, sites):
    try:
        oracle = Oracle(form, sites)
    except (Improper, InferenceError) as refusal:
        with pytest.raises(type(refusal)):
            solve(form, sites)
    else:
        assert_agrees(solve(form, sites), oracle, tol=1e-8)


@pytest.mark.parametrize("seed", range(40))
def test_random_forms(seed):
    form = random_form(seed)
    assert_same_outcome(form, random_sites(form, seed))


@pytest.mark.parametrize("seed", range(40, 52))
def test_random_forms_in_several_blocks_on_two_threads_or_scattered(seed, monkeypatch):
    for module in dense, dense_rows:
        monkeypatch.setattr(module, "BLOCK_ROWS", 3)
    monkeypatch.setattr(dense_rows, "HEAVY", 1)
    monkeypatch.setattr(dense_rows, "PANEL", 4)
    monkeypatch.setattr(dense_rows, "cost_of", lambda *_: (1.0, seed % 2 == 1))
    form = random_form(seed)
    assert_same_outcome(form, random_sites(form, seed))


@pytest.mark.parametrize(("count", "size", "rank"), [(1, 1, 1), (128, 4, 4), (1000, 7, 5), (8191, 21, 21), (5, 3, 0)])
@pytest.mark.parametrize("triangular", [False, True])
def test_tiles_agree_with_matrix_products(count, size, rank, triangular):
    rng, tiles = np.random.default_rng(count), dense_kernels.Tiles()
    root, mean = np.triu(rng.normal(size=(size, rank)), 0 if triangular else -size), rng.normal(size=size)
    for length, order, aside in (count + 200, "F", False), (count, "C", True):  # the second finds the memory used
        rows, (slopes, weights) = np.array(rng.normal(size=(length, size)), order=order), rng.normal(size=(2, length))
        loadings = rows @ root
        got = *tiles.fill(rows, mean, root, aside)(), *tiles.sums(slopes, weights, aside)()
        wanted = rows @ mean, (loadings**2).sum(axis=1), slopes @ loadings, (loadings.T * weights) @ loadings
        for one, other in zip(got, wanted, strict=True):
            np.testing.assert_allclose(one, other, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("flat", [False, True])
def test_the_shortcut_agrees_with_the_oracle_and_declines_what_needs_care(flat):
    rng, w = np.random.default_rng(0), gaussian.variable("w", (3,), flat=flat)
    port = gaussian.port(np.vecdot(rng.normal(size=(12, 3)), w) + rng.normal(size=12), "z")
    form = form_of(*[gaussian.define(w, 1.0, normal.variance(2.0))] * (not flat), port)
    shortcut, site = dense.prepare(form, np.inf).shortcut(), Site(rng.uniform(-0.05, 1, 12), rng.normal(size=12))
    (belief, cavity, _), oracle = shortcut(site), Oracle(form, {port: site})
    np.testing.assert_allclose(cavity, oracle.cavity(port), rtol=1e-10)
    assert belief.log_normaliser == pytest.approx(oracle.log_normaliser, abs=1e-10)
    for first in -1e3, 1e12:
        assert shortcut(Site(np.append(first, site.precision[1:]), site.weighted_mean)) is None


@pytest.mark.parametrize("rows", [2, 3, 12])
@pytest.mark.parametrize("flat", [False, True])
def test_a_vague_prior_beside_tiny_noise(rows, flat):
    rng = np.random.default_rng(rows)
    x, w = rng.normal(size=(rows, 3)), gaussian.variable("w", (3,), flat=flat)
    form = form_of(
        *[gaussian.define(w, 0, normal.variance(1e12))] * (not flat),
        gaussian.observe(x @ [1, 2, 3] + 1e-3 * rng.normal(size=rows), np.vecdot(x, w), normal.variance(1e-6), "y"),
        gaussian.query(w),
        gaussian.query(np.vecdot(x, w)),
    )
    if flat and rows < 3:
        with pytest.raises(Improper):
            solve(form)
        return
    belief, oracle = solve(form), Oracle(form)
    assert belief.log_normaliser == pytest.approx(oracle.log_normaliser, abs=1e-6)
    for query in form.queries:
        got, want = belief.marginal(query), oracle.marginal(query)
        np.testing.assert_allclose(got.var, want.var, rtol=1e-6)
        assert (abs(got.mean - want.mean) < 1e-6 * np.sqrt(want.var)).all()


@pytest.mark.parametrize("noise", [1.0, 1e-6])
def test_a_kernel_that_is_singular_to_rounding(noise):
    place, f = np.repeat(np.linspace(0, 2, 15), 2), gaussian.variable("f", (30,))
    kernel = np.exp(-0.5 * np.subtract.outer(place, place) ** 2)
    form = form_of(
        gaussian.define(f, 0, normal.covariance(kernel)),
        gaussian.observe(np.where(place < 1.5, np.sin(place), np.nan), f, normal.variance(noise), "y"),
        gaussian.query(f, vector=True),
    )
    assert_agrees(solve(form), Oracle(form), tol=1e-7)


def test_a_site_that_dominates_its_marginal_leaves_an_accurate_cavity():
    u = gaussian.variable("u", (3,))
    port = gaussian.port(u, "z")
    form = form_of(gaussian.define(u, 1.0, normal.covariance(np.eye(3) + 0.5)), port)
    sites = {port: Site(np.array([1e12, 1.0, 0.0]), np.array([2e12, -1.0, 0.3]))}
    np.testing.assert_allclose(solve(form, sites).cavity(port), Oracle(form, sites).cavity(port), rtol=1e-7)


@pytest.mark.parametrize("flat", [False, True])
def test_redundant_constraints_count_once_and_contradictory_ones_are_named(flat):
    x, matrix = gaussian.variable("x", (3,), flat=flat), np.array([[1.0, 1, 0], [0, 1, -1], [1, 2, -1]])

    def form(values):
        return form_of(
            *[gaussian.define(x, 0, normal.variance(2.0))] * (not flat),
            gaussian.observe(np.array(values), np.matvec(matrix, x), normal.NO_NOISE, "c"),
            gaussian.observe(0.5, x[0], normal.variance(1.0), "y"),
            gaussian.query(x, vector=True),
        )

    consistent = form([1.0, 2.0, 3.0])
    assert_agrees(solve(consistent), Oracle(consistent))
    with pytest.raises(InferenceError, match=r"c\[2\] is impossible"):
        solve(form([1.0, 2.0, 3.001]))
