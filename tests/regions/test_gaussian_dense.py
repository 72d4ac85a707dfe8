"""The dense back end against one joint Gaussian in many digits."""

import numpy as np
import pytest
from gaussian_oracle import Oracle, assert_agrees, random_form, random_sites

from fgdsl.errors import InferenceError
from fgdsl.regions import gaussian
from fgdsl.regions.gaussian import dense, dense_rows
from fgdsl.regions.gaussian.belief import Improper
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
