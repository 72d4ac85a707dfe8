from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from gaussian_oracle import Oracle, assert_agrees, random_form, random_sites, renumbered

from fgdsl.errors import InferenceError
from fgdsl.regions.gaussian.belief import Improper
from fgdsl.regions.gaussian.chain import continuation as chain_continuation
from fgdsl.regions.gaussian.chain import inputs as chain_inputs
from fgdsl.regions.gaussian.chain import scalar as chain_scalar
from fgdsl.regions.gaussian.chain import solver as chain
from fgdsl.regions.gaussian.factors import Definition, Form, Observation, Port, Query, define, observe, port, query
from fgdsl.regions.gaussian.linear import stack, variable
from fgdsl.rules.messages import Site
from fgdsl.rules.normal import NO_NOISE, covariance, variance


def form_of(*parts):
    """A form from its variables and factors, in any order."""
    kinds = Definition, Observation, Port, Query
    variables = tuple(part.terms[0].variable for part in parts if not isinstance(part, kinds))
    return Form(variables, *(tuple(part for part in parts if isinstance(part, kind)) for kind in kinds))


def solve(form, sites=None, filtering=False):
    return chain.prepare(form, np.inf, filtering).solve(sites or {})


def check(form, sites=None, tol=1e-9):
    try:
        oracle = Oracle(form, sites)
    except Improper:
        with pytest.raises(Improper):
            solve(form, sites)
    else:
        assert_agrees(solve(form, sites), oracle, tol)


def data(rng, *shape):
    return np.where(rng.random(shape) < 0.2, np.nan, rng.normal(size=shape))


def definite(rng, *shape):
    root = rng.normal(size=(*shape, shape[-1] + 1))
    return root @ root.swapaxes(-1, -2)


def walk(name, *shape, flat=False):
    """Random walks along the last axis, then their definitions."""
    x = variable(name, shape, flat=flat, time_axis=len(shape) - 1)
    start = [] if flat else [define(x[..., 0], 0.5, variance(2.0))]
    return x, *start, define(x[..., 1:], 0.9 * x[..., :-1] + 0.1, variance(0.3))


def seen(rng, mean):
    return observe(data(rng, *mean.shape), mean, variance(0.5), "y")


def local_level(rng, n):
    x, *prior = walk("x", n)
    return x, *prior, seen(rng, 2 * x - 1), port(1 - 0.5 * x, "z"), query(x), query(3 * x[::2] + 1)


def differences(rng, n):
    x, *prior = walk("x", n, flat=True)
    return x, *prior, seen(rng, x), port(x, "z"), query(x[1:] - x[:-1]), query(stack([x[1:], x[:-1]]), True)


def time_varying(rng, n):
    x = variable("x", (n, 3), time_axis=0)
    moved = np.matvec(rng.normal(size=(n - 1, 3, 3)) / 2, x[:-1]) + rng.normal(size=(n - 1, 3))
    mean = np.matvec(rng.normal(size=(n, 2, 3)), x)
    start, step = define(x[0], 1.0, variance(1.0)), define(x[1:], moved, covariance(definite(rng, n - 1, 3)))
    y = observe(data(rng, n, 2), mean, covariance(definite(rng, n, 2)), "y")
    return x, start, step, y, query(x, True), query(mean[::3], True)


def with_input(rng, n, time_axis=0):
    x, u = variable("x", (n, 2), time_axis=0), variable("u", (n, 1), time_axis=time_axis)
    moved = np.matvec(np.array([[1, 1], [0, 0.5]]), x[:-1]) + np.matvec(np.array([[0.5], [1]]), u[1:])
    prior = define(x[0], 0.0, variance(1.0)), define(u, 0.0, variance(0.3)), define(x[1:], moved, NO_NOISE)
    return x, u, *prior, seen(rng, x[:, 0]), query(x, True), query(u)


def with_untimed_input(rng, n):
    return with_input(rng, n, None)


def coupled(rng, n):
    (a, *prior), b = walk("a", n), variable("b", (n,), time_axis=0)
    follows = define(b[0], a[0], variance(1.0)), define(b[1:], 0.5 * b[:-1] + a[1:], variance(0.2))
    return b, a, *follows, *prior, seen(rng, a - b), port(b, "z"), query(a), query(b)


def partly_observed_autoregression(rng, n):
    x = variable("x", (n,), time_axis=0)
    past = x[np.arange(n - 3)[:, None] + np.arange(3)]
    prior = define(x[:3], 0.0, variance(1.0)), define(x[3:], np.vecdot(np.array([0.2, -0.3, 0.6]), past), variance(1.0))
    return x, *prior, observe(data(rng, n), x, NO_NOISE, "x"), query(x)


def moving_average(rng, n):
    e = variable("e", (n,), time_axis=0)
    y = observe(rng.normal(size=n - 1), e[1:] + 0.1 * e[:-1], NO_NOISE, "y")
    return e, define(e, 0.0, variance(1.0)), y, query(e)


def level_season_regression(rng, n):
    (level, *prior), g, w = walk("level", n), variable("g", (n,), time_axis=0), variable("w", (), flat=True)
    season = -np.vecdot(np.ones(3), g[np.arange(n - 3)[:, None] + np.arange(3)])
    seasons = define(g[:3], 0.0, variance(1e4)), define(g[3:], season, variance(0.1))
    mean = level + g + w * rng.normal(size=n)
    return level, g, w, *prior, *seasons, seen(rng, mean), query(mean), query(level), query(w)


def many_series(rng, n):
    x, *prior = walk("x", n // 4, 4)
    return x, *prior, seen(rng, x), port(x, "z"), query(x)


def series_in_columns(rng, n):
    x, w = variable("x", (4, n // 4), flat=True, time_axis=0), variable("w", (n // 4,))
    prior = define(x[1:], x[:-1] + w, variance(0.3)), define(w, 0.0, variance(1.0))
    return x, w, *prior, observe(rng.normal(size=x.shape), x, variance(0.5), "y"), query(x), query(w)


def long_table(rng, n):
    (x, *prior), w = walk("x", n // 4, 4), variable("w", (2,))
    mean = x[rng.integers(n // 4, size=n), rng.integers(4, size=n)] + np.vecdot(rng.normal(size=(n, 2)), w)
    return x, w, *prior, define(w, 0.0, variance(1.0)), seen(rng, mean), query(x), query(w, True)


def derived_rows(rng, n):
    (x, *prior), d, e = walk("x", 4), variable("d", (n,)), variable("e", (n,))
    derived = define(d, x[rng.integers(4, size=n)], variance(1.0)), define(e, d, variance(1.0))
    return x, d, e, *prior, *derived, port(e, "z"), query(d), query(x)


def linked_by_data(rng, n):
    x, u, path = variable("x", (n,)), variable("u", (n,)), rng.permutation(n)
    prior = define(x[path[:2]], 0.0, variance(1.0)), define(x[path[2:]], x[path[:-2]] + u[path[2:]], variance(0.1))
    return x, u, *prior, define(u, 0.0, variance(1.0)), seen(rng, x), query(x), query(u)


def backwards(rng, n):
    x, z = variable("x", (n,), time_axis=0), variable("z", (n,), time_axis=0)
    prior = define(x[-1], 0.0, variance(1.0)), define(x[:-1], x[1:], variance(0.5)), define(z, x, variance(1.0))
    return x, z, *prior, seen(rng, z), query(x), query(z)


def far_reaching(rng, n):
    (x, *prior), total = walk("x", n), variable("total", ())
    constraints = observe(0.0, np.vecdot(np.ones(n), x), NO_NOISE, "sum"), observe(0.0, x[0] - x[-1], NO_NOISE, "ends")
    summed = define(total, np.vecdot(rng.normal(size=n), x), variance(1.0))
    asked = query(x), query(x[0] + x[-1]), query(np.matvec(rng.normal(size=(2, n)), x), True), query(total)
    return x, total, *prior, summed, seen(rng, x), *constraints, *asked


def independent_problems(rng, n):
    x = variable("x", (n // 2, 2))
    prior = define(x, 0.0, covariance(definite(rng, 2)))
    return x, prior, seen(rng, np.vecdot(rng.normal(size=x.shape), x)), query(x, True)


def nested_effects(rng, n):
    pupil, school, w = variable("pupil", (n,)), variable("school", (n // 6,)), variable("w", (2,))
    prior = [define(each, 0.0, variance(1.0)) for each in (pupil, school, w)]
    who, where = rng.integers(n, size=3 * n), rng.integers(n // 6, size=n)
    mean = pupil[who] + school[where[who]] + np.vecdot(rng.normal(size=(3 * n, 2)), w)
    return pupil, school, w, *prior, seen(rng, mean), query(pupil), query(school), query(w, True)


WIDTHS = {
    local_level: 1,
    differences: 2,
    time_varying: 3,
    with_input: 3,
    with_untimed_input: 3,
    coupled: 2,
    partly_observed_autoregression: 3,
    moving_average: 2,
    level_season_regression: 5,
    many_series: 1,
    series_in_columns: 2,
    long_table: 3,
    derived_rows: 3,
    linked_by_data: 2,
    backwards: 2,
    far_reaching: 7,
    independent_problems: 2,
    nested_effects: 4,
}


@pytest.mark.parametrize("seed", range(80))
def test_random_forms_agree_with_the_oracle(seed):
    form = random_form(seed)
    check(form, random_sites(form, seed))


@pytest.mark.parametrize("model", WIDTHS)
def test_models_agree_with_the_oracle(model):
    form = form_of(*model(np.random.default_rng(0), 20))
    check(form, random_sites(form, 0))


@pytest.mark.parametrize("model", WIDTHS)
def test_the_width_does_not_grow_with_the_length(model):
    form = form_of(*model(np.random.default_rng(0), 2000))
    solver = chain.prepare(form, 1e9)
    assert solver.slots.width <= WIDTHS[model]
    belief = solver.solve(random_sites(form, 0, negative=False))
    assert np.isfinite(belief.log_normaliser)
    assert all((belief.marginal(each).var >= 0).all() for each in form.queries)


@pytest.mark.parametrize("model", [local_level, differences, coupled, many_series])
def test_strongly_negative_sites_are_refused_only_when_the_whole_is_improper(model):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        form = form_of(*model(rng, 8))
        check(form, {form.ports[0]: Site(rng.normal(size=8) * 5 + 2, rng.normal(size=8))}, tol=1e-8)


@pytest.mark.parametrize("model", [local_level, coupled])
def test_cavities_keep_their_digits_under_dominant_sites(model):
    rng = np.random.default_rng(0)
    form = form_of(*model(rng, 8))
    precision = np.array([1e12, 1e-9, 1, 1e10, 0, 1e14, 1e-3, 1])
    check(form, {form.ports[0]: Site(precision, rng.normal(size=8))})


def flat_and_smooth(y, *slopes):
    """A flat chain whose neighbours, so weighted, are seen to sum to about 0.3."""
    x, order = variable("x", y.shape, flat=True, time_axis=y.ndim - 1), len(slopes) - 1
    sums = sum(slope * x[..., lag : y.shape[-1] - order + lag] for lag, slope in enumerate(slopes))
    links = observe(np.full(sums.shape, 0.3), sums, variance(0.4), "links")
    return form_of(x, observe(y, 1 - 2 * x, variance(0.5), "y"), links, port(x, "z"), query(x))


@pytest.mark.parametrize("slopes", [(-1, 1), (2, -3), (1, -2, 1), (1, 0)])
@pytest.mark.parametrize("shape", [(9,), (2, 5)])
@pytest.mark.parametrize("gap", [0, 3])
def test_observations_define_flat_elements(slopes, shape, gap):
    y = np.random.default_rng(0).normal(size=shape)
    y[..., gap] = np.nan
    form = flat_and_smooth(y, *slopes)
    check(form, random_sites(form, 0))
    if slopes[-1]:
        assert chain.prepare(form, np.inf).is_scalar == (len(slopes) == 2 and gap > 0)


def test_a_site_with_no_precision_tilts_a_flat_state():
    x, *prior = walk("x", 2, 4, flat=True)
    sited = port(x, "z")
    site = Site(np.array([0, 0, 1, 2, 0, 0, 0, 0.5]), np.linspace(-1, 2, 8))
    check(form_of(x, *prior, sited, query(x)), {sited: site})


def trend(prior, y):
    x = variable("x", (len(y), 2), flat=prior is None, time_axis=0)
    start = [] if prior is None else [define(x[0], 0.0, covariance(prior * np.eye(2)))]
    step = define(x[1:], np.matvec(np.array([[1.0, 1], [0, 1]]), x[:-1]), variance(np.array([1e-4, 1e-6])))
    return form_of(x, *start, step, observe(np.array(y), x[:, 0], variance(1e-6), "y"), query(x, True))


@pytest.mark.parametrize("prior", [1e12, None])
def test_a_wide_prior_beside_tiny_noise(prior):
    form = trend(prior, [np.nan, np.nan, 5.0, np.nan, 6.0, 6.52, 7.01])
    got, want = solve(form), Oracle(form)
    assert got.log_normaliser == pytest.approx(want.log_normaliser, rel=1e-10)
    got, want = got.marginal(form.queries[0]), want.marginal(form.queries[0])
    np.testing.assert_allclose(got.mean, want.mean, rtol=1e-10)
    np.testing.assert_allclose(got.cov(), want.cov(), rtol=1e-9)


@pytest.mark.parametrize("seed", range(10))
def test_wide_and_narrow_sources_in_any_units(seed):
    rng = np.random.default_rng(seed)
    x, units = variable("x", (8, 3), time_axis=0), 10.0 ** rng.integers(-4, 5, size=3)
    move = np.eye(3) + np.triu(rng.normal(size=(3, 3)), 1) * 10.0 ** rng.integers(-3, 1, size=(3, 3))
    start = define(x[0], 0.0, variance(1e12))
    step = define(x[1:], np.matvec(move * units[:, None] / units, x[:-1]), variance(1e-5 * units**2))
    y = data(rng, 8, 2)
    y[0] = np.nan
    mean = np.matvec(rng.normal(size=(2, 3)) / units, x)
    form = form_of(x, start, step, observe(y, mean, variance(1e-6), "y"), query(x))
    got, want = solve(form).marginal(form.queries[0]), Oracle(form).marginal(form.queries[0])
    np.testing.assert_allclose(got.var, want.var, rtol=1e-7)


def test_noiseless_observations_pin_the_state():
    x, *prior = walk("x", 5)
    form = form_of(x, *prior, observe(np.array([1, np.nan, np.nan, 2.5, 2]), x, NO_NOISE, "y"), query(x))
    check(form)
    assert not solve(form).marginal(form.queries[0]).var[[0, 3, 4]].any()


def rotation_seen_exactly(slip):
    x, turn = variable("x", (200, 2), time_axis=0), np.array([[0.6, 0.8], [-0.8, 0.6]])
    y = np.array([np.linalg.matrix_power(turn, t) @ [1.0, 2.0] for t in range(200)]) @ [0.3, 0.7]
    y[150] += slip
    prior = define(x[0], 0.0, variance(1.0)), define(x[1:], np.matvec(turn, x[:-1]), NO_NOISE)
    return form_of(x, *prior, observe(y, np.vecdot(np.array([0.3, 0.7]), x), NO_NOISE, "angle"))


def test_redundant_noiseless_observations_count_once():
    jacobian = np.linalg.det([[0.3, 0.7], [0.3 * 0.6 - 0.7 * 0.8, 0.3 * 0.8 + 0.7 * 0.6]])
    assert solve(rotation_seen_exactly(0)).log_normaliser == pytest.approx(-np.log(2 * np.pi * jacobian) - 2.5)


def test_contradictory_noiseless_observations_are_named():
    with pytest.raises(InferenceError, match="angle"):
        solve(rotation_seen_exactly(1e-5))


def test_an_unidentified_flat_direction_is_improper():
    rng = np.random.default_rng(0)
    x, w = variable("x", (50,), flat=True, time_axis=0), variable("w", (), flat=True)
    with pytest.raises(Improper):
        solve(form_of(x, w, define(x[1:], x[:-1], variance(0.3)), seen(rng, (0.1 * x + 0.7 * w) * rng.random(50))))


def times_of(linear):
    times = np.full(linear.shape, -1)
    for unknown, _, positions in linear.terms:
        if unknown.time_axis is not None:
            times = np.maximum(times, np.unravel_index(positions, unknown.shape)[unknown.time_axis].max(axis=-1))
    return times


def known_at(form, sites, now):
    """The oracle for what has been seen by `now`."""

    def is_past(factor, linear):
        return np.broadcast_to(times_of(linear) if factor.time is None else factor.time, linear.shape) <= now

    observations = tuple(
        observe(np.where(is_past(each, each.mean), each.value, np.nan), each.mean, each.noise, each.label)
        for each in form.observations
    )
    sites = {each: Site(*np.array(site) * is_past(each, each.projection).ravel()) for each, site in sites.items()}
    return Oracle(Form(form.variables, form.definitions, observations, form.ports, form.queries), sites)


def seen_late(rng, n):
    (x, *prior), d = walk("x", n), variable("d", (2 * n,))
    step = rng.integers(n, size=2 * n)
    y = observe(data(rng, n), x, variance(0.5), "y", np.arange(n) + 2)
    return x, d, *prior, define(d, x[step], variance(1.0)), y, port(d, "z", step), query(x), query(d)


@pytest.mark.parametrize(
    "model",
    [local_level, time_varying, with_untimed_input, coupled, many_series, long_table, backwards, seen_late],
)
def test_filtering_conditions_on_the_past(model):
    form = form_of(*model(np.random.default_rng(1), 8))
    sites = random_sites(form, 1, negative=False)
    belief, whole = solve(form, sites, filtering=True), Oracle(form, sites)
    assert belief.log_normaliser == pytest.approx(whole.log_normaliser, rel=1e-10)
    for now in range(-1, 8):
        oracle = known_at(form, sites, now) if now >= 0 else whole
        for each in form.queries:
            got, want, due = belief.marginal(each), oracle.marginal(each), times_of(each.projection) == now
            np.testing.assert_allclose(np.array(got[:2])[:, due], np.array(want[:2])[:, due], atol=1e-10)
        for each in form.ports:
            due = (times_of(each.projection) if each.time is None else each.time).ravel() == now
            got, want = np.array(belief.cavity(each)), np.array(oracle.cavity(each))
            np.testing.assert_allclose(got[:, due], want[:, due], atol=1e-10)


@pytest.mark.parametrize("model", [time_varying, many_series, series_in_columns, level_season_regression, far_reaching])
def test_filtering_stays_narrow(model):
    form = form_of(*model(np.random.default_rng(0), 2000))
    assert chain.prepare(form, 1e9, filtering=True).slots.width <= WIDTHS[model] + 1


def test_a_filtered_vector_waits_for_its_last_step_unless_it_is_the_whole_chain():
    x, *prior = walk("x", 5)
    parts, pairs = (x, *prior, seen(np.random.default_rng(0), x)), query(stack([x[1:], x[:-1]]), True)
    form = form_of(*parts, pairs)
    got = solve(form, filtering=True).marginal(pairs)
    for now in range(1, 5):
        want = known_at(form, {}, now).marginal(pairs)
        np.testing.assert_allclose(got.mean[now - 1], want.mean[now - 1])
        np.testing.assert_allclose(got.cov()[now - 1], want.cov()[now - 1])
    assert chain.prepare(form_of(*parts, query(x, True)), np.inf, filtering=True) is None


@pytest.mark.parametrize(("prior", "unknown"), [(1e12, 1e12), (None, np.inf)])
def test_filtering_from_a_wide_or_flat_start(prior, unknown):
    form = trend(prior, [5.0, 5.5, 6.0])
    mean, var, cov = solve(form, filtering=True).marginal(form.queries[0])
    np.testing.assert_allclose(var[:2], [[1e-6, unknown], [1e-6, 1.03e-4]], rtol=1e-9)
    np.testing.assert_allclose(mean[:2], [[5, 0], [5.5, 0.5]], atol=1e-9)
    assert not np.isnan(cov()).any()


def test_a_solver_is_reused_without_disturbing_earlier_beliefs():
    form = form_of(*coupled(np.random.default_rng(0), 6))
    solver, both = chain.prepare(form, np.inf), [random_sites(form, seed, negative=False) for seed in range(2)]
    for belief, sites in [(solver.solve(sites), sites) for sites in both]:
        assert_agrees(belief, Oracle(form, sites))


def test_a_short_tape_grows(monkeypatch):
    monkeypatch.setattr(chain.ChainSolver, "_tape_length", lambda *_: 8)
    check(form_of(*time_varying(np.random.default_rng(0), 6)))


@pytest.mark.parametrize("shape", [(1,), (0, 3), (2, 1)])
@pytest.mark.parametrize("filtering", [False, True])
def test_one_step_and_empty_plates(shape, filtering):
    x, *prior = walk("x", *shape)
    form = form_of(x, *prior, observe(np.ones(shape), x, variance(1.0), "y"), port(x, "z"), query(x), query(x[:0]))
    assert_agrees(solve(form, filtering=filtering), Oracle(form))


def test_an_element_with_no_definition_is_absent():
    x = variable("x", (4,), time_axis=0)
    prior = define(x[1], 0.0, variance(1.0)), define(x[2:], x[1:-1], variance(1.0))
    check(form_of(x, *prior, observe(np.array([np.nan, 1, 2, 3]), x, variance(1.0), "y"), query(x)))


def test_a_vector_may_depend_on_its_own_earlier_entries():
    x = variable("x", (3,))
    check(form_of(x, define(x, np.matvec(np.tril(np.ones((3, 3)), -1), x) + 1, variance(1.0)), query(x, True)))


def test_a_wide_form_is_declined():
    x, rng = variable("x", (3000,)), np.random.default_rng(0)
    games = seen(rng, x[rng.integers(3000, size=20_000)] - x[rng.integers(3000, size=20_000)])
    assert chain.prepare(form_of(x, define(x, 0.0, variance(1.0)), games), 1e10) is None
    assert chain.prepare(form_of(x, define(x, 0.0, variance(1.0)), query(x, True)), 1e10) is None


def without_ports(parts):
    return form_of(*(part for part in parts if not isinstance(part, Port)))


def unstable(rng, n):
    x = variable("x", (n, 3), time_axis=0)
    transition = 1.3 * np.linalg.qr(rng.normal(size=(3, 3)))[0]
    step = define(x[1:], np.matvec(transition, x[:-1]), covariance(definite(rng, 3)))
    return x, define(x[0], 0.0, variance(1e12)), step, seen(rng, np.matvec(rng.normal(size=(2, 3)), x)), query(x, True)


def from_flat(rng, n):
    (a, *flat), (b, *prior) = walk("a", n, flat=True), walk("b", n)
    return a, b, *flat, *prior, seen(rng, a + b), query(stack([a[1:], a[:-1], b[1:]]), True)


def by_both_forms(form, monkeypatch):
    """The belief when covariances may take over, whether they did, and the belief by square roots alone."""
    monkeypatch.setattr(chain, "LONG", np.inf)
    reference = solve(form)
    monkeypatch.setattr(chain, "LONG", 0)
    solver = chain.prepare(form, np.inf)
    return solver.solve({}), solver._by_covariances(np.zeros((2, 0))) is not None, reference


@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize("model", [*WIDTHS, unstable, from_flat])
def test_covariances_agree_with_square_roots(model, halves, monkeypatch):
    monkeypatch.setattr(chain_continuation, "LONG", 0 if halves else np.inf)
    monkeypatch.setattr(chain_continuation, "RUN_UP", 4)
    form = without_ports(model(np.random.default_rng(0), 1000))
    belief, taken_over, reference = by_both_forms(form, monkeypatch)
    assert taken_over or model not in (with_input, coupled, level_season_regression, unstable, from_flat)
    assert_agrees(
        belief, SimpleNamespace(form=form, log_normaliser=reference.log_normaliser, marginal=reference.marginal)
    )


def asking_noises(form, marked=True):
    """With a query for the noise of each definition."""
    noises = [query(each.mean - each.target, each.noise.full, each if marked else None) for each in form.definitions]
    return replace(form, queries=(*noises, *form.queries))


@pytest.mark.parametrize("model", WIDTHS)
def test_a_definition_tells_its_noise(model):
    form = asking_noises(form_of(*model(np.random.default_rng(0), 12)))
    check(form, random_sites(form, 0))


@pytest.mark.parametrize("model", [local_level, time_varying, coupled, level_season_regression, unstable, from_flat])
def test_noises_take_no_room_and_agree_in_every_form(model, monkeypatch):
    monkeypatch.setattr(chain_continuation, "LONG", 0)
    monkeypatch.setattr(chain_continuation, "RUN_UP", 4)
    plain = without_ports(model(np.random.default_rng(0), 1000))
    form, spelled_out = asking_noises(plain), asking_noises(plain, marked=False)
    assert chain.prepare(form, np.inf).slots.width == chain.prepare(plain, np.inf).slots.width
    belief, reference = by_both_forms(form, monkeypatch)[0], by_both_forms(spelled_out, monkeypatch)[2]
    for own, other in zip(form.queries, spelled_out.queries, strict=True):
        got, want = belief.marginal(own), reference.marginal(other)
        np.testing.assert_allclose(got[:2], want[:2], atol=1e-8)
        if own.vector:
            np.testing.assert_allclose(got.cov(), want.cov(), atol=1e-8)


@pytest.mark.parametrize("seed", range(40))
def test_covariances_give_up_before_they_lose_digits(seed, monkeypatch):
    rng, size = np.random.default_rng(seed), 2 + seed % 5
    x, spread = variable("x", (400, size), time_axis=0), seed % 4 * 2

    def scales(*shape):
        return 10 ** rng.uniform(-spread, spread, shape)

    transition = np.eye(size) + np.eye(size, k=1) if seed % 3 else np.linalg.qr(rng.normal(size=(size, size)))[0]
    step = define(x[1:], np.matvec(transition, x[:-1]), variance(scales(size) * (rng.random(size) < 0.7)))
    y = data(rng, 400, 2)
    y[200 : 200 + rng.integers(50)] = np.nan
    readings = observe(y, np.matvec(rng.normal(size=(2, size)), x), variance(scales(2)), "y")
    form = form_of(x, define(x[0], 0.0, variance(1e6)), step, readings, query(x), query(x[1:] - x[:-1]))
    belief, _, reference = by_both_forms(form, monkeypatch)
    assert belief.log_normaliser == pytest.approx(reference.log_normaliser, rel=1e-8)
    for asked in form.queries:
        got, want = belief.marginal(asked), reference.marginal(asked)
        np.testing.assert_allclose(got.var, want.var, rtol=1e-7)
        assert (abs(got.mean - want.mean) <= 1e-7 * (np.sqrt(want.var) + abs(want.mean))).all()


@pytest.mark.parametrize("growth", [1.0, 1.01])
def test_single_rows_keep_their_digits_in_a_wide_chain_that_is_slow_to_forget(growth, monkeypatch):
    rng, n = np.random.default_rng(0), 20_000
    level, slope, season = (variable(name, (n,), time_axis=0) for name in ("level", "slope", "season"))
    lagged = np.vecdot(season[np.arange(n - 6)[:, None] + np.arange(6)], -(growth ** np.arange(6, 0, -1)))
    starts = [define(start, 0.0, variance(100.0)) for start in (level[0], slope[0], season[:6])]
    steps = [define(x[1:], x[:-1], variance(1e-6)) for x in (level, slope)] + [
        define(season[6:], lagged, variance(1e-4))
    ]
    readings = observe(data(rng, n), level + rng.normal(size=n) * slope + season, variance(1.0), "y")
    form = form_of(level, slope, season, *starts, *steps, readings, query(level), query(slope), query(season))
    belief, taken_over, reference = by_both_forms(form, monkeypatch)
    assert taken_over
    assert belief.log_normaliser == pytest.approx(reference.log_normaliser, rel=1e-12)
    for asked in form.queries:
        got, want = belief.marginal(asked), reference.marginal(asked)
        np.testing.assert_allclose(got.var, want.var, rtol=1e-9)
        assert (abs(got.mean - want.mean) <= 1e-9 * np.sqrt(want.var)).all()


@pytest.mark.parametrize("refused", [0, 1, 2])
def test_a_guess_is_used_only_if_it_is_confirmed(refused, monkeypatch):
    """A chain that forgets confirms both guesses. Refusing either must not change the answer."""
    agree, verdicts = chain_continuation._agree, []

    def judged(guess, truth):
        verdicts.append(agree(guess, truth))
        return len(verdicts) != refused

    form = form_of(*unstable(np.random.default_rng(0), 10_000))
    monkeypatch.setattr(chain_continuation, "_agree", judged)
    belief, asked = solve(form), form.queries[0]
    assert verdicts == [True] * (refused or 2)
    monkeypatch.setattr(chain, "LONG", np.inf)
    np.testing.assert_allclose(belief.marginal(asked)[:2], solve(form).marginal(asked)[:2], atol=1e-9)


def test_two_threads_meet_in_the_middle(monkeypatch):
    monkeypatch.setattr(chain_scalar, "LONG", 0)
    form = form_of(*local_level(np.random.default_rng(0), 15))
    assert chain.prepare(form, np.inf).is_scalar
    check(form, random_sites(form, 0))


@pytest.mark.parametrize("inputs", [1, 2, 3])
@pytest.mark.parametrize("kind", ["full", "independent", "own", "shared"])
def test_an_input_that_nobody_asks_for_takes_no_room(kind, inputs):
    rng, inputs = np.random.default_rng(0), 2 if kind == "own" else inputs
    x, u = variable("x", (6, 2), time_axis=0), variable("u", (6, inputs), time_axis=0)
    noise = covariance(definite(rng, inputs)) if kind == "full" else variance(0.7)
    drive = (
        -2 * u[1:] if kind == "own" else np.matvec(rng.normal(size=(2, inputs)), u[:1] if kind == "shared" else u[1:])
    )
    step = define(x[1:], np.matvec(rng.normal(size=(2, 2)), x[:-1]) + drive + 1, NO_NOISE)
    form = form_of(x, u, define(x[0], 0.0, variance(1.0)), define(u, 0.5, noise), step, seen(rng, x), query(x, True))
    assert (len(chain_inputs.absorb(form).variables) == 1) == (kind != "shared")
    check(form)


@pytest.mark.parametrize("model", [local_level, time_varying, with_input, coupled, level_season_regression])
def test_a_renewed_solver_takes_the_new_numbers(model):
    old = form_of(*model(np.random.default_rng(0), 14))
    solver, new = chain.prepare(old, np.inf), renumbered(form_of(*model(np.random.default_rng(1), 14)))
    sites, renewed = random_sites(new, 0, negative=False), solver.renewed(new)
    assert renewed.sequence is solver.sequence
    assert_agrees(renewed.solve(sites), Oracle(new, sites))
    assert_agrees(solver.solve({}), Oracle(old))


def test_renewal_follows_a_noise_to_zero_but_not_a_weight_from_it():
    def level(weight, noise):
        x, *prior = walk("x", 5)
        return form_of(x, *prior, observe(np.arange(5.0), weight * x, variance(noise), "y"), query(x))

    form = level(2.0, 0.0)
    assert_agrees(chain.prepare(level(1.0, 1.0), np.inf).renewed(form).solve({}), Oracle(form))
    assert chain.prepare(level(0.0, 1.0), np.inf).renewed(level(1.0, 1.0)) is None
