import math

import numpy as np
import pytest
from gaussian_oracle import Oracle, assert_agrees, random_form, random_sites
from scipy.stats import norm

from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.factorised import solver as factorised
from fgdsl.regions.gaussian.factors import Form, define, observe, port, query
from fgdsl.regions.gaussian.linear import variable
from fgdsl.regions.gaussian.sparse import equalities as sparse_equalities
from fgdsl.rules.messages import Site
from fgdsl.rules.normal import NO_NOISE, covariance, variance


def form_of(unknowns, definitions=(), observations=(), ports=()):
    variables = tuple(unknown.terms[0].variable for unknown in unknowns)
    return Form(variables, tuple(definitions), tuple(observations), tuple(ports), tuple(map(query, unknowns)))


def prepared(form):
    solver = factorised.prepare(form, set())
    solver.tol = 1e-11
    return solver


def repeated(solver, sites):
    """The cavities settle only over several solves."""
    return [solver.solve(sites) for _ in range(15)][-1]


def win(mean, var):
    """log Z, and the site, for a cavity that beats noise of variance 2."""
    deviation = np.sqrt(var + 2)
    score = mean / deviation
    ratio = np.exp(norm.logpdf(score) - norm.logcdf(score))
    curvature = ratio * (ratio + score) / deviation**2
    shrink = 1 - var * curvature
    return norm.logcdf(score), Site(curvature / shrink, (ratio / deviation + mean * curvature) / shrink)


def rate(form, tol=1e-10):
    """Undamped parallel EP on wins: the belief, the evidence and the number of sweeps."""
    solver, (games,) = prepared(form), form.ports
    sites, previous = {}, np.inf
    for sweeps in range(1, 100):
        belief = solver.solve(sites)
        mean, var = cavity = np.array(belief.cavity(games))
        if np.abs(cavity - previous).max() < tol:
            precision, weighted_mean = sites[games]
            growth = 1 + precision * var
            overlap = ((mean + var * weighted_mean) ** 2 / growth - mean**2) / var - np.log(growth)
            return belief, belief.log_normaliser + np.sum(win(mean, var)[0] - overlap / 2), sweeps
        sites, previous = {games: win(mean, var)[1]}, cavity
    raise AssertionError("EP did not converge")


def classic_ratings(players, teams, signs):
    """Textbook sequential EP with one message per player and game: means, variances and evidence."""
    belief, sent = np.array([np.ones(players), np.zeros(players)]), np.zeros((len(teams), 2, len(signs)))

    def log_mass(precision, weighted_mean):
        return np.sum(weighted_mean**2 / precision - np.log(precision)) / 2

    for _ in range(150):
        evidence = log_mass(*belief)
        for team, message in zip(teams, sent, strict=True):
            cavity = belief[:, team] - message
            mean, var = cavity[1] / cavity[0], 1 / cavity[0]
            deviation = math.sqrt(var.sum() + 2)
            score = signs @ mean / deviation
            probability = math.erfc(-score / math.sqrt(2)) / 2
            ratio = math.exp(-(score**2) / 2) / math.sqrt(2 * math.pi) / probability
            mean, var = mean + signs * var * ratio / deviation, var - var**2 * ratio * (ratio + score) / deviation**2
            belief[:, team] = 1 / var, mean / var
            message[:] = belief[:, team] - cavity
            evidence += math.log(probability) + log_mass(*cavity) - log_mass(*belief[:, team])
    return belief[1] / belief[0], 1 / belief[0], evidence


@pytest.mark.parametrize("team_size", [1, 3])
def test_ratings_reach_the_classic_fixed_point(team_size):
    teams = np.random.default_rng(0).random((30, 9)).argsort()[:, : 2 * team_size]
    signs, skill = np.repeat([1.0, -1.0], team_size), variable("skill", (9,))
    form = form_of([skill], [define(skill, 0.0, variance(1.0))], ports=[port(np.vecdot(signs, skill[teams]), "d")])
    belief, evidence, _ = rate(form)
    mean, var, expected = classic_ratings(9, teams, signs)
    np.testing.assert_allclose(belief.marginal(form.queries[0])[:2], [mean, var], atol=1e-9)
    assert evidence == pytest.approx(expected, abs=1e-8)


def test_an_unknown_that_meets_a_row_twice_is_merged():
    skill = variable("skill", (3,))
    games = port(skill[np.array([0, 1])] - skill[np.array([0, 2])], "d")
    form = form_of([skill], [define(skill, np.array([0.5, -0.3, 1.0]), variance(1.0))], ports=[games])
    sites = {games: Site(np.array([0.4, 0.3]), np.array([1.0, 0.7]))}
    assert_agrees(repeated(prepared(form), sites), Oracle(form, sites))


@pytest.mark.parametrize("drift", [0.1, 1e-5])
def test_ratings_through_time_with_home_advantage_converge_quickly(drift):
    rng = np.random.default_rng(0)
    (home, away), season = rng.integers(60, size=(2, 6000)), rng.integers(40, size=6000)
    truth = rng.normal(size=60)
    outcome = np.sign(truth[home] - truth[away] + 0.3 + rng.normal(size=6000) * math.sqrt(2))
    skill, edge = variable("skill", (60, 40)), variable("edge", ())
    definitions = [
        define(skill[:, 0], 0.0, variance(1.0)),
        define(skill[:, 1:], skill[:, :-1], variance(drift)),
        define(edge, 0.0, variance(1.0)),
    ]
    games = port(outcome * (skill[home, season] - skill[away, season] + edge), "d")
    form = form_of([skill, edge], definitions, ports=[games])
    belief, _, sweeps = rate(form, tol=1e-6)
    assert sweeps <= 25
    assert belief.marginal(form.queries[1]).mean == pytest.approx(0.3, abs=0.08)
    assert np.corrcoef(belief.marginal(form.queries[0]).mean.mean(axis=1), truth)[0, 1] > 0.95


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("long", [1, 64])
def test_a_tree_is_exact(flat, long, monkeypatch):
    monkeypatch.setattr(sparse_equalities, "LONG", long)
    rng = np.random.default_rng(0)
    x, z, total = variable("x", (12,), flat=flat), variable("z", (3,)), variable("total", ())
    parents = rng.integers(np.arange(1, 12))
    definitions = [define(x[1:], rng.normal(size=11) * x[parents] + 1, variance(0.5)), define(z, 1.0, variance(2.0))]
    definitions.append(
        define(total, np.vecdot(np.arange(1.0, 4.0), z) + x[3], NO_NOISE if long == 1 else variance(1.0))
    )
    if not flat:
        definitions.append(define(x[0], 0.0, variance(3.0)))
    seen = [observe(rng.normal(size=6), x[6:], variance(0.2), "y"), observe(0.5, 2 * x[5], NO_NOISE, "exact")]
    form = form_of([x, z, total], definitions, seen, [port(x[:3] + 2, "u"), port(total, "t")])
    sites = dict(zip(form.ports, [Site(np.array([1.0, 0.0, -0.1]), np.ones(3)), Site(*np.ones((2, 1)))], strict=True))
    assert_agrees(repeated(prepared(form), sites), Oracle(form, sites))


@pytest.mark.parametrize("seed", range(20))
def test_means_are_exact_on_any_form(seed):
    form = random_form(seed)
    sites = random_sites(form, seed, negative=False)
    belief, oracle = prepared(form).solve(sites), Oracle(form, sites)
    assert belief.converged
    assert math.isfinite(belief.log_normaliser)
    for asked in form.queries:
        got = belief.marginal(asked)
        np.testing.assert_allclose(got.mean, oracle.marginal(asked).mean, atol=1e-8)
        if asked.vector:
            np.testing.assert_allclose(np.einsum("...ii->...i", got.cov()), got.var)


def test_wide_priors_beside_tiny_noise():
    x = variable("x", (5,))
    definitions = [define(x[0], 0.0, variance(1e12)), define(x[1:], x[:-1], variance(1e-5))]
    seen = observe(np.array([np.nan, np.nan, 100.0, np.nan, np.nan]), x, variance(1e-6), "y")
    form = form_of([x], definitions, [seen])
    belief, oracle = prepared(form).solve({}), Oracle(form)
    np.testing.assert_allclose(belief.marginal(form.queries[0])[:2], oracle.marginal(form.queries[0])[:2], rtol=1e-9)
    assert belief.log_normaliser == pytest.approx(oracle.log_normaliser)


def field(constrained):
    cells = np.arange(100).reshape(10, 10)
    left, right = np.append(cells[:-1], cells[:, :-1]), np.append(cells[1:], cells[:, 1:])
    x, truth = variable("x", (100,), flat=True), np.random.default_rng(0).normal(size=100)
    steps = observe(truth[left] - truth[right], x[left] - x[right], variance(1.0), "steps")
    centre = observe(0.0, np.vecdot(np.ones(100), x), NO_NOISE, "sum")
    return form_of([x], [], [steps, centre][: 1 + constrained]), truth - truth.mean()


def test_an_intrinsic_field_needs_its_constraint():
    form, centred = field(constrained=True)
    belief = prepared(form).solve({})
    assert belief.converged
    np.testing.assert_allclose(belief.marginal(form.queries[0]).mean, centred, atol=1e-9)
    with pytest.raises(Improper):
        prepared(field(constrained=False)[0]).solve({})


def test_running_out_of_iterations_is_reported():
    solver = prepared(field(constrained=True)[0])
    solver.max_iterations = 3
    belief = solver.solve({})
    assert (belief.converged, belief.iterations) == (False, 3)


def test_an_improper_solve_leaves_the_messages_as_they_were():
    x = variable("x", (2,))
    form = form_of([x], [define(x, 0.0, variance(1.0))], ports=[port(x[0] - x[1], "d")])
    solver, mild = prepared(form), {form.ports[0]: Site(np.array([-0.2]), np.array([1.0]))}
    solver.solve({})
    with pytest.raises(Improper):
        solver.solve({form.ports[0]: Site(np.array([-0.6]), np.array([1.0]))})
    assert_agrees(solver.solve(mild), Oracle(form, mild))


def test_empty_plates():
    x = variable("x", (0, 2))
    form = form_of([x], [define(x, 0.0, covariance(np.eye(2)))], ports=[port(x[:, 0], "d")])
    belief = prepared(form).solve({})
    assert belief.log_normaliser == 0
    assert belief.cavity(form.ports[0]).var.shape == (0,)
    assert belief.marginal(query(x, True)).cov().shape == (0, 2, 2)
