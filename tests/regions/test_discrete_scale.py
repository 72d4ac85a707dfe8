"""Long, wide and extreme regions, checked against recursions written out here, and how plans are chosen."""

import subprocess
import sys

import numpy as np
import pytest
from discrete_oracle import OPTIONS
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from scipy.stats import binom

from fgdsl.errors import InferenceError
from fgdsl.regions import discrete
from fgdsl.regions.discrete.junction import elimination

NO = -np.inf


def hmm(transitions, emissions):
    s = discrete.variable("s", emissions.shape[1:], np.arange(len(emissions)), time_axis=0)
    return s, discrete.table(transitions, s[:-1], s[1:], label="s"), discrete.table(emissions, s, label="y")


def forward_backward(transitions, emissions):
    ahead, behind = emissions.T.copy(), np.zeros(emissions.T.shape)
    for t in range(1, len(ahead)):
        ahead[t] += np.logaddexp.reduce(ahead[t - 1, :, None] + transitions)
        behind[-1 - t] = np.logaddexp.reduce(transitions + emissions[:, -t] + behind[-t], axis=1)
    return softmax(ahead + behind, axis=1), logsumexp(ahead[-1])


@pytest.mark.parametrize("backend", ["chain", "junction"])
@pytest.mark.parametrize(("size", "spread", "zeros"), [(9, 1, 0), (19, 400, 0), (9, 1, 0.5), (6, 400, 0.5)])
def test_chain_with_huge_tables_and_tiny_emissions(backend, size, spread, zeros):
    rng = np.random.default_rng(size)
    transitions = np.where(rng.random((size, size)) < zeros, NO, rng.normal(size=(size, size)))
    emissions = spread * rng.normal(size=(size, 4000))
    s, *tables = hmm(transitions + 700, emissions - 5e5)
    belief = discrete.plan(*tables, backend=backend).solve(OPTIONS)
    marginals, log_evidence = forward_backward(transitions, emissions)
    assert_allclose(belief.marginal(s), marginals, atol=1e-8)
    assert belief.log_evidence == pytest.approx(log_evidence + 3999 * 700 - 4000 * 5e5, rel=1e-12)


@pytest.mark.parametrize("backend", ["chain", "junction"])
def test_a_state_that_both_directions_leave_far_behind_still_wins(backend):
    lead = np.repeat([-1.0, 1.0, -1.0], [2000, 4001, 2000])
    s, *tables = hmm(np.array([[0, NO], [NO, 0]]), np.array([0 * lead, lead]))
    belief = discrete.plan(*tables, backend=backend).solve(OPTIONS)
    assert_allclose(belief.marginal(s)[:, 1], softmax([0, 1])[1])


def test_a_million_steps():
    rng, length = np.random.default_rng(0), 1_000_000
    step, emissions = np.log([0.3, 0.7]), rng.normal(size=(2, length)) - 3
    s, *tables = hmm(np.array([step, step]), emissions)
    alone = emissions + np.where(np.arange(length) > 0, step[:, None], 0)
    belief = discrete.plan(*tables).solve(OPTIONS)
    assert abs(belief.marginal(s) - softmax(alone, axis=0).T).max() < 1e-12
    assert belief.log_evidence == pytest.approx(np.logaddexp(*alone).sum(), rel=1e-11)
    best = discrete.plan(*tables, task="max").solve(OPTIONS)
    assert (best.best(s) == alone.argmax(axis=0)).all()
    assert best.log_joint == pytest.approx(alone.max(axis=0).sum(), rel=1e-11)


def test_coupled_chains_are_swept_and_agree_with_one_chain_over_their_product():
    rng, length, count = np.random.default_rng(1), 500, 5
    step, side, fields = rng.normal(size=(2, 2)), rng.normal(size=(2, 2)), rng.normal(size=(2, length, count))
    s = discrete.variable("s", (length, count), [0, 1])
    tables = discrete.table(step, s[:-1], s[1:]), discrete.table(side, s[:, :-1], s[:, 1:]), discrete.table(fields, s)
    plan, states = discrete.plan(*tables), discrete.together(s).states
    assert plan.solver.cliques.largest <= 2 ** (count + 2)
    emissions = side[states[:, :-1], states[:, 1:]].sum(axis=1)[:, None] + fields[states, :, range(count)].sum(axis=1)
    marginals, log_evidence = forward_backward(step[states[:, None], states].sum(axis=2), emissions)
    belief = plan.solve(OPTIONS)
    assert_allclose(belief.marginal(s)[..., 1], marginals @ states, atol=1e-10)
    assert belief.log_evidence == pytest.approx(log_evidence)


def test_a_star_of_many_leaves():
    rng = np.random.default_rng(2)
    pair, fields = rng.normal(size=(3, 2)), rng.normal(size=(2, 20_000))
    hub, leaf = discrete.variable("hub", (), np.arange(3)), discrete.variable("leaf", (20_000,), [0, 1])
    belief = discrete.plan(discrete.table(pair, hub, leaf), discrete.table(fields, leaf)).solve(OPTIONS)
    totals = logsumexp(pair[..., None] + fields, axis=1).sum(axis=1)
    assert belief.log_evidence == pytest.approx(logsumexp(totals))
    assert_allclose(
        belief.marginal(leaf), np.einsum("h,hkn->nk", softmax(totals), softmax(pair[..., None] + fields, 1))
    )


def test_wide_parity_and_total():
    bit = discrete.variable("bit", (3, 300), [0, 1])
    p = np.array([0.001, 0.01, 0.4])
    prior = discrete.table(np.log([1 - p, p])[..., None], bit)
    check, count = discrete.parity(bit), discrete.total(bit[:, :80])
    belief = discrete.plan(prior, discrete.table([0, NO], check)).solve(OPTIONS)
    assert belief.log_evidence == pytest.approx(np.log((1 + (1 - 2 * p) ** 300) / 2).sum())
    assert belief.marginal(check).tolist() == [[1, 0]] * 3
    assert_allclose(discrete.plan(prior, count).solve(OPTIONS).marginal(count), binom.pmf(count.states, 80, p[:, None]))


def grid(side, **options):
    s, pair = discrete.variable("s", (side, side), [0, 1], **options), np.eye(2) * 0.3
    return s, discrete.table(pair, s[1:], s[:-1]), discrete.table(pair, s[:, 1:], s[:, :-1])


def test_the_back_end_follows_the_cost():
    assert discrete.plan(*grid(2)).backend == "enumeration"
    assert discrete.plan(*grid(13)).backend == "junction"
    assert discrete.plan(*grid(13), factorize=True).backend == "loopy"
    s, *tables = grid(130)
    assert discrete.plan(*tables).backend == "loopy"
    assert discrete.plan(*tables, discrete.clamp(s[::4], 1)).backend == "junction"


def test_what_is_too_large_is_foreseen():
    with pytest.raises(InferenceError, match="filtering s needs a table too large"):
        discrete.plan(*grid(50, time_axis=0), task="filter")
    z = discrete.variable("z", (40,), [0, 1])
    with pytest.raises(InferenceError, match="too large for memory"):
        discrete.plan(discrete.query(discrete.together(z)))
    with pytest.raises(InferenceError, match="too large for memory"):
        discrete.plan(discrete.total(discrete.variable("z", (5000,), [0, 1])))


@pytest.mark.parametrize("task", ["sum", "max", "filter"])
def test_impossible_evidence_is_named_and_placed(task):
    s = discrete.variable("s", (3, 40), [0, 1], time_axis=1)
    codes = np.full((3, 40), -1)
    codes[1, [5, 30]] = 1, 0
    onward = discrete.table([[0, 0], [NO, 0]], s[:, :-1], s[:, 1:], label="step")
    with pytest.raises(InferenceError, match=r"all of y, step; no state is left at s\[1, 30\]"):
        discrete.plan(onward, discrete.clamp(s, codes, label="y"), task=task).solve(OPTIONS)


def test_clamps_that_disagree_and_numbers_out_of_range():
    s = discrete.variable("s", (3,), [0, 1])
    with pytest.raises(InferenceError, match=r"y; no state is left at s\[2\]"):
        discrete.plan(discrete.clamp(s[[2, 0, 2]], [0, 0, 1], label="y")).solve(OPTIONS)
    with pytest.raises(IndexError):
        discrete.plan(discrete.clamp(s, 2))
    with pytest.raises(IndexError):
        discrete.table(np.zeros((2, 4)), s, which=[0, -1, 3])


@pytest.mark.parametrize("backend", ["enumeration", "junction"])
def test_a_cavity_is_untouched_by_its_own_extreme_site(backend):
    z = discrete.variable("z", (3,), [0, 1])
    site = discrete.site(z)
    plan = discrete.plan(site, discrete.table(np.log([[1, 2], [3, 4]]), z[:-1], z[1:]), backend=backend)
    cavity = plan.solve(OPTIONS, {site: np.array([[0, -1e300, NO], [0, 0, 0]])}).cavity(site)
    assert_allclose(softmax(cavity, axis=0).T, [[1 / 3, 2 / 3], [1 / 4, 3 / 4], [3 / 7, 4 / 7]])


def test_remembered_structure_follows_changed_data():
    s, weights, right = discrete.variable("s", (20,), np.arange(3)), np.eye(3), np.arange(2, 20)
    for _ in range(2):
        belief = discrete.plan(discrete.table(weights, s[0], s[right]), backend="junction").solve(OPTIONS)
        expected = logsumexp(np.bincount(right)[2:, None, None] * weights, axis=2).sum(axis=0)
        assert belief.log_evidence == pytest.approx(logsumexp(expected) + np.log(3))
        weights[0, 1], right[0] = 2.0, 3


@pytest.mark.parametrize("task", ["sum", "max", "filter"])
def test_empty_plates(task):
    s, *tables = hmm(np.zeros((2, 2)), np.zeros((2, 0)))
    belief = discrete.plan(s, *tables, task=task).solve(OPTIONS)
    assert belief.log_evidence == 0
    assert (belief.best(s).shape == (0,)) if task == "max" else (belief.marginal(s).shape == (0, 2))


@pytest.mark.parametrize(
    "key",
    [
        (1, ...),
        (None, slice(None, None, -2), -1),
        ([1, 0], slice(1, 3), [[2], [0]]),
        (..., [True, False] * 2),
        (0, ..., [1]),
    ],
)
def test_elements_are_indexed_as_arrays_are(key):
    numbers, s = np.arange(24).reshape(2, 3, 4), discrete.variable("s", (2, 3, 4), [0, 1])
    for again in (..., (slice(None), None), [0, 0]):
        picked = s[key][again]
        assert picked.shape == numbers[key][again].shape
        assert (numbers[picked.maps] == numbers[key][again]).all()


def test_small_regions_do_not_import_numba():
    script = (
        "import sys; from fgdsl.regions import discrete as d; z = d.variable('z', (3,), [0, 1]);"
        "d.plan(d.table([[0, 1], [1, 0]], z[1:], z[:-1])).solve(None); sys.exit('numba' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("backend", ["chain", "junction"])
@pytest.mark.parametrize("size", [1, 3, 7, 13, 37, 300])
def test_best_path_at_every_vector_length(backend, size):
    rng = np.random.default_rng(size)
    transitions, emissions = rng.normal(size=(size, size)), rng.normal(size=(size, 20))
    s, *tables = hmm(transitions, emissions)
    belief, ahead = discrete.plan(*tables, task="max", backend=backend).solve(OPTIONS), emissions[:, 0]
    for column in emissions.T[1:]:
        ahead = (ahead[:, None] + transitions).max(axis=0) + column
    path = belief.best(s)
    weight = transitions[path[:-1], path[1:]].sum() + emissions[path, np.arange(20)].sum()
    assert_allclose([belief.log_joint, weight], ahead.max())
    assert_allclose(belief.max_marginal(s)[-1], ahead)


@pytest.mark.parametrize("size", [3, 7, 13, 37])
@pytest.mark.parametrize("length", [20, 10_000])
def test_marginals_at_every_vector_length(size, length):
    rng = np.random.default_rng(size)
    transitions, emissions = rng.normal(size=(size, size)), rng.normal(size=(size, length))
    s, *tables = hmm(transitions, emissions)
    belief = discrete.plan(*tables, backend="chain").solve(OPTIONS)
    step, weights, (ahead, behind) = np.exp(transitions), np.exp(emissions.T), np.ones((2, length, size))
    for t in range(1, length):
        ahead[t] = (ahead[t - 1] / ahead[t - 1].sum() * weights[t - 1]) @ step
        behind[-t - 1] = step @ (behind[-t] / behind[-t].sum() * weights[-t])
    expected = ahead * weights * behind
    assert_allclose(belief.marginal(s), expected / expected.sum(axis=1, keepdims=True), rtol=1e-12)


@pytest.mark.parametrize("backend", ["chain", "junction"])
def test_draws_of_a_long_chain_have_the_expected_counts(backend):
    rng = np.random.default_rng(0)
    s, step, emit = hmm(2 * rng.normal(size=(4, 4)), rng.normal(size=(4, 5000)))
    belief = discrete.plan(step, emit, backend=backend).solve(OPTIONS)
    paths = belief.sample(100, rng)["s"]
    counts = np.bincount((4 * paths[:, :-1] + paths[:, 1:]).ravel(), minlength=16).reshape(4, 4)
    assert_allclose(counts / 100, belief.counts(step), atol=15)
    assert belief.sample(0, rng)["s"].shape == (0, *s.shape)


def test_chains_tangled_by_a_shuffle_are_given_up_on_a_sample(monkeypatch):
    tried, order = [], elimination._order
    monkeypatch.setattr(elimination, "_order", lambda *given: tried.append(len(given[2])) or order(*given))
    rng, steps = np.random.default_rng(0), 30_000
    a, b = (discrete.variable(name, (steps,), np.arange(3)) for name in "ab")
    pairs = [(a[:-1], a[1:]), (b[:-1], b[1:]), (a, b[rng.permutation(steps)])]
    plan = discrete.plan(*(discrete.table(rng.normal(size=(3, 3, 1)), *pair, label="link") for pair in pairs))
    assert plan.backend == "loopy"
    assert max(tried) == 2 * steps // 8
