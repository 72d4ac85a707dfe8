import math

import numpy as np
import pytest
from gaussian_oracle import Oracle, assert_agrees, random_form, random_sites, renumbered

from fgdsl.errors import InferenceError
from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.factors import Form, define, observe, port, query
from fgdsl.regions.gaussian.linear import stack, variable
from fgdsl.regions.gaussian.sparse import equalities as sparse_equalities
from fgdsl.regions.gaussian.sparse import order as sparse_order
from fgdsl.regions.gaussian.sparse import solver as sparse
from fgdsl.rules.messages import Site
from fgdsl.rules.normal import NO_NOISE, covariance, variance


@pytest.fixture(params=["tail", "mixed", "head", "constraints"])
def layout(request, monkeypatch):
    """Small forms would be all dense tail, with every equality substituted: send them down the other paths too."""
    if request.param != "tail":
        monkeypatch.setattr(sparse_order, "ROUND", 0.0)
        monkeypatch.setattr(sparse_order, "EDGE", 0.0)
        monkeypatch.setattr(sparse_order, "COLUMN", 0.01 if request.param == "head" else 12.0)
    if request.param == "constraints":
        monkeypatch.setattr(sparse_equalities, "LONG", 1)


def form_of(unknowns, definitions=(), observations=(), ports=(), queries=()):
    variables = tuple(unknown.terms[0].variable for unknown in unknowns)
    asked = (*(query(unknown, bool(unknown.shape)) for unknown in unknowns), *queries)
    return Form(variables, tuple(definitions), tuple(observations), tuple(ports), asked)


def solved(form, sites=None):
    return sparse.prepare(form, math.inf).solve(sites or {})


def assert_relatively_close(form, sites=None, tol=1e-7):
    """Variances and cavities to a relative error, and means in standard deviations."""
    belief, oracle = solved(form, sites), Oracle(form, sites)
    pairs = [(belief.marginal(asked), oracle.marginal(asked)) for asked in form.queries]
    for got, want in pairs + [(belief.cavity(each), oracle.cavity(each)) for each in form.ports]:
        np.testing.assert_allclose(got.var, want.var, rtol=tol)
        assert np.all(np.abs(got.mean - want.mean) <= 10 * tol * np.sqrt(want.var))
    assert belief.log_normaliser == pytest.approx(oracle.log_normaliser, abs=10 * tol)


def grid(side):
    cells = np.arange(side * side).reshape(side, side)
    return np.append(cells[:-1], cells[:, :-1]), np.append(cells[1:], cells[:, 1:])


@pytest.mark.parametrize("seed", range(30))
def test_random_forms_agree_with_the_oracle(seed, layout):
    form = random_form(seed)
    solver = sparse.prepare(form, math.inf)
    for sites in ({}, random_sites(form, seed), random_sites(form, seed + 1000)):
        try:
            oracle = Oracle(form, sites)
        except Improper:
            with pytest.raises(Improper):
                solver.solve(sites)
        else:
            assert_agrees(solver.solve(sites), oracle)


def test_crossed_vector_effects_agree_with_dense_algebra():
    rng = np.random.default_rng(0)
    rows, people, items = 4000, 400, 30
    person, item, days = rng.integers(people, size=rows), rng.integers(items, size=rows), rng.normal(size=rows)
    spread, y = np.array([[2.0, 0.5], [0.5, 1.0]]), rng.normal(size=rows)
    u, v, beta = variable("u", (people, 2)), variable("v", (items,)), variable("beta", (2,))
    features = np.column_stack([np.ones(rows), days])
    form = form_of(
        [u, v, beta],
        [define(u, 0.0, covariance(spread)), define(v, 0.0, variance(0.5)), define(beta, 0.0, variance(100.0))],
        [observe(y, np.vecdot(features, beta + u[person]) + v[item], variance(0.3), "y")],
        queries=[query(u[1:, 0] - u[:-1, 1])],
    )
    design = np.zeros((rows, form.size))
    design[np.arange(rows)[:, None], 2 * person[:, None] + [0, 1]] = design[:, -2:] = features
    design[np.arange(rows), 2 * people + item] = 1
    prior = np.diag([0.0] * 2 * people + [2.0] * items + [0.01] * 2)
    prior[: 2 * people, : 2 * people] = np.kron(np.eye(people), np.linalg.inv(spread))
    cov = np.linalg.inv(prior + design.T @ design / 0.3)
    mean = cov @ design.T @ y / 0.3
    misfit = y @ (y - design @ mean) / 0.3 + rows * math.log(2 * math.pi * 0.3)

    belief = solved(form)
    effects, pairs = belief.marginal(form.queries[0]), np.arange(2 * people).reshape(-1, 2)
    np.testing.assert_allclose(effects.mean.ravel(), mean[: 2 * people], atol=1e-9)
    np.testing.assert_allclose(effects.cov(), cov[pairs[:, :, None], pairs[:, None, :]], atol=1e-10)
    a, b = pairs[1:, 0], pairs[:-1, 1]
    np.testing.assert_allclose(belief.marginal(form.queries[-1]).var, cov[a, a] + cov[b, b] - 2 * cov[a, b], rtol=1e-9)
    assert belief.log_normaliser == pytest.approx((np.linalg.slogdet(cov @ prior)[1] - misfit) / 2, rel=1e-11)


def intrinsic_field(side, *constraints):
    left, right = grid(side)
    x = variable("x", (side * side,), flat=True)
    steps = np.random.default_rng(0).normal(size=len(left))
    sums = [
        observe(value, np.vecdot(np.full(side * side, weight), x), NO_NOISE, label)
        for weight, value, label in constraints
    ]
    return form_of([x], [], [observe(steps, x[left] - x[right], variance(0.7), "steps"), *sums])


def test_a_constraint_makes_an_intrinsic_field_proper():
    side = 24
    form = intrinsic_field(side, (1.0, 0.0, "sum"), (3.0, 0.0, "again"))
    left, right = grid(side)
    differences, steps = np.eye(side * side)[left] - np.eye(side * side)[right], form.observations[0].value
    values, vectors = np.linalg.eigh(differences.T @ differences / 0.7)
    cov = vectors[:, 1:] / values[1:] @ vectors[:, 1:].T
    mean = cov @ differences.T @ steps / 0.7
    misfit = np.sum((steps - differences @ mean) ** 2 / 0.7 + math.log(2 * math.pi * 0.7))

    belief = solved(form)
    field = belief.marginal(form.queries[0])
    np.testing.assert_allclose(field.mean, mean, atol=1e-10)
    np.testing.assert_allclose(field.cov(), cov, atol=1e-10)
    volume = np.log(2 * math.pi / values[1:]).sum() / 2 - math.log(side)
    assert belief.log_normaliser == pytest.approx(volume - misfit / 2, rel=1e-11)


def test_an_intrinsic_field_alone_is_improper(layout):
    with pytest.raises(Improper):
        solved(intrinsic_field(12))


def test_a_contradiction_names_its_label(layout):
    with pytest.raises(InferenceError, match="second"):
        solved(intrinsic_field(10, (1.0, 0.0, "first"), (2.0, 1.0, "second")))


def test_many_noiseless_observations_leave_brownian_bridges():
    x, values = variable("x", (20_001,)), np.full(20_001, np.nan)
    values[::2] = np.random.default_rng(0).normal(size=10_001)
    definitions = [define(x[0], 0.0, variance(1.0)), define(x[1:], x[:-1], variance(0.5))]
    form = form_of([x], definitions, [observe(values, x, NO_NOISE, "y"), observe(values, x, NO_NOISE, "again")])
    belief = solved(form)
    mean, var, _ = belief.marginal(form.queries[0])
    np.testing.assert_allclose(mean[1::2], (values[:-1:2] + values[2::2]) / 2, atol=1e-12)
    np.testing.assert_allclose(var, np.isnan(values) / 4)
    steps = np.diff(values[::2], prepend=0.0)
    assert belief.log_normaliser == pytest.approx(-np.sum(steps**2 + math.log(2 * math.pi)) / 2)


def test_a_noiseless_running_sum_stays_sparse():
    steps = 5000
    x, u = variable("x", (steps,)), variable("u", (steps - 1,))
    definitions = [
        define(x[0], 0.0, variance(1.0)),
        define(u, 1.0, variance(4.0)),
        define(x[1:], x[:-1] + u / 2, NO_NOISE),
    ]
    form = form_of([x, u], definitions)
    belief = sparse.prepare(form, 1e9).solve({})
    np.testing.assert_allclose(belief.marginal(form.queries[0]).var, np.arange(steps) + 1, rtol=1e-8)
    assert belief.log_normaliser == pytest.approx(0.0, abs=1e-7)


def test_wide_priors_beside_tiny_noise_on_a_chain(layout):
    x = variable("x", (4, 2))
    moved = np.matvec(np.array([[1.0, 1.0], [0.0, 1.0]]), x[:-1])
    definitions = [define(x[0], 0.0, variance(1e12)), define(x[1:], moved, variance([1e-4, 1e-6]))]
    for values in ([5.0, 5.51, 6.0, 6.52], [np.nan, 5.51, np.nan, np.nan], [np.nan] * 4):
        seen = observe(np.array(values), x[:, 0], variance(1e-6), "y")
        assert_relatively_close(form_of([x], definitions, [seen], queries=[query(x[1:, 1] - x[:-1, 1])]))


def test_a_sharp_sum_of_wide_unknowns(layout):
    a, b = variable("a", (3,)), variable("b", (3,))
    definitions = [define(a, 0.0, variance(1e12)), define(b, 1.0, variance(3e12))]
    seen = observe(np.array([[1.0, 2.0, 3.0], [1.001, 2.002, 2.999]]), a + 0.3 * b, variance(1e-6), "y")
    assert_relatively_close(form_of([a, b], definitions, [seen], queries=[query(a + 0.3 * b), query(a - b)]))


def test_a_constraint_between_wide_and_narrow_unknowns(layout):
    x = variable("x", (4,))
    definition = define(x, 0.0, variance([1e-6, 1e12, 1e-6, 1.0]))
    rows = np.array([[1.0, 1.0, 1.0, 0.0], [2.0, 0.5, 0.0, 1.0]])
    assert_relatively_close(form_of([x], [definition], [observe(np.ones(2), np.matvec(rows, x), NO_NOISE, "c")]))


def test_the_cavity_of_a_dominant_site(layout):
    x = variable("x", (3,))
    sited = port(x + 1, "z")
    form = form_of([x], [define(x, 2.0, variance([1e12, 1.0, 1e4]))], ports=[sited])
    assert_relatively_close(form, {sited: Site(np.array([1e6, 1e12, 1.0]), np.array([3e6, 1e12, 0.5]))})


def test_flat_unknowns_lean_on_their_sites(layout):
    x = variable("x", (2,), flat=True)
    sited = port(stack([x[0], x[1], x[1]]), "z")
    solver = sparse.prepare(form_of([x], ports=[sited]), math.inf)
    with pytest.raises(Improper):
        solver.solve({})
    cavity = solver.solve({sited: Site(np.array([3.0, 2.0, -1.0]), np.ones(3))}).cavity(sited)
    np.testing.assert_allclose(cavity.var, [np.inf, -1.0, 0.5])


def test_too_many_lost_directions_are_declined():
    a, b = variable("a", (5000,)), variable("b", (5000,))
    definitions = [define(a, 0.0, variance(1e12)), define(b, 0.0, variance(1e12))]
    form = form_of([a, b], definitions, [observe(np.ones(5000), a + b, variance(1e-6), "y")])
    assert sparse.prepare(form, math.inf) is None


def test_heavy_fill_is_declined():
    left, right = np.random.default_rng(0).integers(30_000, size=(2, 150_000))
    x = variable("x", (30_000,))
    seen = observe(np.zeros(150_000), x[left] - x[right], variance(1.0), "y")
    assert sparse.prepare(form_of([x], [define(x, 0.0, variance(1.0))], [seen]), 1e11) is None


def test_undefined_elements_and_empty_plates_are_absent():
    x, none = variable("x", (3,)), variable("none", (0, 2))
    definitions = (define(x[1:], 1.0, variance(2.0)), define(none, 0.0, covariance(np.eye(2))))
    seen = observe(np.zeros((0, 2)), none + x[1], covariance(np.eye(2)), "y")
    asked = (query(x[1:], True), query(none, True))
    form = Form((x.terms[0].variable, none.terms[0].variable), definitions, (seen,), (port(none[:, 0], "z"),), asked)
    belief = solved(form)
    np.testing.assert_allclose(belief.marginal(asked[0]).cov(), 2 * np.eye(2))
    assert belief.marginal(asked[1]).cov().shape == (0, 2, 2)
    assert belief.cavity(form.ports[0]).var.shape == (0,)
    assert belief.log_normaliser == pytest.approx(0.0, abs=1e-12)


def test_nothing_left_to_solve():
    x = variable("x", (2,))
    form = form_of([x], [define(x, 0.0, variance(2.0))], [observe(np.ones(2), 2 * x, NO_NOISE, "y")], [port(x, "z")])
    sites = {form.ports[0]: Site(np.ones(2), np.ones(2))}
    assert_agrees(solved(form, sites), Oracle(form, sites))


@pytest.mark.parametrize("seed", range(6))
def test_a_renewed_solver_takes_the_new_numbers(seed, layout):
    old = random_form(seed, singular=False, flat=False)
    solver, new = sparse.prepare(old, math.inf), renumbered(old)
    sites, renewed = random_sites(new, seed, negative=False), solver.renewed(new)
    assert renewed.places is solver.places
    assert_agrees(renewed.solve(sites), Oracle(new, sites))
    assert_agrees(solver.solve({}), Oracle(old))


def test_a_new_link_or_equality_is_not_renewed():
    def pairs(weight, noise):
        x = variable("x", (4,))
        seen = observe(np.ones(2), x[:2] + weight * x[2:], variance(noise), "y")
        return form_of([x], [define(x, 0.0, variance(1.0))], [seen])

    unlinked, linked = (sparse.prepare(pairs(weight, 1.0), math.inf) for weight in (0.0, 1.0))
    assert unlinked.renewed(pairs(1.0, 1.0)) is None
    assert linked.renewed(pairs(1.0, 0.0)) is None
    assert_agrees(linked.renewed(form := pairs(0.0, 2.0)).solve({}), Oracle(form))
