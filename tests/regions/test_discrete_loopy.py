from math import prod
from types import SimpleNamespace

import numpy as np
import pytest
from discrete_oracle import Enumeration as Oracle
from discrete_oracle import random_region
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from fgdsl.errors import InferenceError
from fgdsl.regions import discrete
from fgdsl.regions.discrete.form import Block, Checks, Form, Impossible, Run
from fgdsl.regions.discrete.loopy import solver as loopy
from fgdsl.regions.discrete.loopy.logs import Logs
from fgdsl.regions.discrete.loopy.odds import Odds
from fgdsl.regions.discrete.lowering import Lowered

NO = -np.inf


def options(tol=1e-11, max_iterations=1000, damping=None):
    return SimpleNamespace(tol=tol, max_iterations=max_iterations, damping=damping)


def lower(*items, task="sum"):
    return Lowered(items, task, counting=True).form


def solve(form, sites=(), logs=False, **settings):
    solver = loopy.Solver(form)
    if logs:
        solver.layers = None
    return solver.solve(options(**settings), sites)


def engines(solution):
    return {type(run.messages) for runs in solution.runs.values() for run in runs}


class Enumeration:
    """One copy of a form, with each row's log weight in every configuration."""

    def __init__(self, form, sites=(), copy=0):
        self.form, self.states = form, np.indices(form.sizes).reshape(form.node_count, -1)
        self.terms = {}
        for number, (nodes, log_weights, which) in enumerate([*form.tables, *sites]):
            choices = np.broadcast_to(which, (form.batch, len(nodes[0])))[copy]
            for row, choice in enumerate(choices):
                self.terms[number, row] = log_weights[(*(self.states[port[row]] for port in nodes), choice)]
        starts, nodes, odd = form.checks
        for check, target in enumerate(odd[copy % len(odd)]):
            ones = self.states[nodes[starts[check] : starts[check + 1]]].sum(axis=0)
            self.terms["check", check] = np.where(ones % 2 == target, 0, NO)
        if form.clamps is not None:
            codes = form.clamps[copy][:, None]
            self.terms["clamps"] = np.where(((codes < 0) | (codes == self.states)).all(axis=0), 0, NO)
        self.logs = self.without(None)

    def without(self, key):
        return sum(term for other, term in self.terms.items() if other != key)

    def belief(self, nodes, without=None):
        shape = self.form.sizes[nodes]
        entries = np.ravel_multi_index(self.states[nodes], shape)
        return np.bincount(entries, softmax(self.without(without)), prod(shape)).reshape(shape)

    def marginals(self):
        return np.concatenate([self.belief([node]) for node in range(self.form.node_count)])

    def max_marginals(self):
        return [
            self.logs[row == k].max()
            for row, size in zip(self.states, self.form.sizes, strict=True)
            for k in range(size)
        ]

    def log_weight_of(self, states):
        return self.logs[np.ravel_multi_index(states, self.form.sizes)]


def random_form(seed, task, scale=1.0, cycles=0):
    """Tables and checks that each join new nodes to one old one, tables that repeat nodes of these, and sites."""
    rng, batch = np.random.default_rng(seed), 1 + seed % 2
    sizes, scopes, checks = [2], [], []
    while len(sizes) < 6:
        old, count = int(rng.integers(len(sizes))), int(rng.integers(1, 3))
        check = sizes[old] == 2 and rng.random() < 0.4
        (checks if check else scopes).append(rng.permutation([old, *range(len(sizes), len(sizes) + count)]))
        sizes += [2] * count if check else rng.choice([1, 2, 2, 3, 3], count).tolist()
    sizes.append(2)
    repeats = [rng.permutation(scope)[:2] for scope in scopes[:2]]
    scopes += [rng.permutation(len(sizes))[:2] for _ in range(cycles)]

    def block(scope):
        shape = (*(sizes[node] for node in scope), 2)
        weights = rng.integers(-1, 2, shape) if seed % 3 == 0 else rng.normal(size=shape)
        weights = np.where(rng.random(shape) < 0.07, NO, scale * weights)
        return Block(tuple(np.array([node]) for node in scope), weights, rng.integers(2, size=(batch, 1)))

    tables = [block(scope) for scope in [*scopes, *repeats[1:], *np.arange(len(sizes))[:, None]]]
    sites = [block(scope) for scope in [[0], [0], *repeats[:1]]]
    starts, members = np.cumsum([0, *map(len, checks)]), np.concatenate([np.zeros(0, int), *checks])
    parities = Checks(starts, members, rng.integers(2, size=(batch, len(checks))))
    clamps = np.where(rng.random((batch, len(sizes))) < 0.1, 0, -1)
    runs = [Run(node, 1, size) for node, size in enumerate(sizes)]
    queries = [tables[0].nodes[::-1], (np.array([1]),)]
    return Form(task, batch, runs, tables, parities, clamps, [site.nodes for site in sites], queries), sites


def solved_and_enumerated(form, sites):
    copies = [Enumeration(form, sites, copy) for copy in range(form.batch)]
    if any(copy.logs.max() == NO for copy in copies):
        with pytest.raises(Impossible):
            solve(form, sites)
        return None, []
    return solve(form, sites), copies


@pytest.mark.parametrize("scale", [1, 150, 1e4])
def test_sums_are_exact_on_trees(scale):
    for seed in range(60):
        form, sites = random_form(seed, "sum", scale)
        solution, copies = solved_and_enumerated(form, sites)
        if not solution:
            continue
        assert solution.converged and solution.approximations
        assert solution.log_weight == pytest.approx(sum(logsumexp(copy.logs) for copy in copies), rel=1e-11, abs=1e-9)
        counts = np.zeros(form.tables[0].log_weights.shape)
        for c, copy in enumerate(copies):
            assert_allclose(solution.marginals()[c], copy.marginals(), rtol=1e-8, atol=1e-250)
            counts[..., form.tables[0].which[c, 0]] += copy.belief(np.ravel(form.tables[0].nodes))
            for number, query in enumerate(form.queries):
                assert_allclose(solution.joint(number)[..., c, 0], copy.belief(np.ravel(query)), atol=1e-9)
            for number, site in enumerate(form.sites):
                expected = copy.belief(np.ravel(site), without=(len(form.tables) + number, 0))
                assert_allclose(softmax(solution.cavity(number)[..., c, 0]), expected, atol=1e-9)
        assert_allclose(solution.counts(0), counts, atol=1e-9)


@pytest.mark.parametrize("scale", [1, 1e4])
def test_maxima_are_exact_on_trees(scale):
    for seed in range(90):
        solution, copies = solved_and_enumerated(*random_form(seed, "max", scale))
        for c, copy in enumerate(copies):
            assert solution.log_weight == pytest.approx(sum(copy.logs.max() for copy in copies))
            assert copy.log_weight_of(solution.best()[c]) == pytest.approx(copy.logs.max())
            others = sum(other.logs.max() for other in copies if other is not copy)
            assert_allclose(solution.marginals()[c], np.add(copy.max_marginals(), others), atol=1e-8)


def test_a_decoded_configuration_is_possible_and_has_the_stated_weight():
    for seed in range(90):
        solution, copies = solved_and_enumerated(*random_form(seed, "max", cycles=5))
        if solution:
            weight = sum(copy.log_weight_of(states) for copy, states in zip(copies, solution.best(), strict=True))
            assert NO < solution.log_weight == pytest.approx(weight)


def code(checks, llr, task="sum", odd=0):
    bits = discrete.variable("bit", np.shape(llr), [0, 1])
    evidence = discrete.table([np.minimum(llr, 0), np.minimum(np.negative(llr), 0)], bits)
    return lower(evidence, discrete.clamp(discrete.parity(bits[..., np.array(checks)]), odd), task=task)


@pytest.mark.parametrize(
    "llr", [[50, 50, -45], [5000, 5001, -4999], [1, 2000, -2001], [np.inf, 900, -901], [np.inf, -np.inf, 3], [0, 0, 9]]
)
def test_saturated_parity(llr):
    form = code([[0, 1, 2]], llr)
    solution, exact = solve(form), Enumeration(form)
    assert_allclose(solution.marginals()[0], exact.marginals(), rtol=1e-9)
    assert solution.log_weight == pytest.approx(logsumexp(exact.logs))


def test_a_wide_check():
    llr = np.random.default_rng(0).normal(9, 3, 20_000)
    bias = np.tanh(llr / 2)
    others = bias.prod() / bias
    solution = solve(code([np.arange(len(llr))], llr))
    assert_allclose(solution.marginals()[0, 1::2], 1 / (1 + np.exp(llr) * (1 + others) / (1 - others)), rtol=1e-9)


def test_a_wide_star():
    rng = np.random.default_rng(0)
    pair, evidence = rng.normal(size=(3, 2)), rng.normal(size=(2, 50_000))
    hub, leaves = discrete.variable("hub", (), range(3)), discrete.variable("leaf", (50_000,), [0, 1])
    solution = solve(lower(discrete.table(pair, hub, leaves), discrete.table(evidence, leaves)))
    assert solution.converged
    assert solution.log_weight == pytest.approx(logsumexp(logsumexp(pair[..., None] + evidence, 1).sum(1)), rel=1e-12)


def test_a_huge_finite_weight_acts_as_a_zero():
    form, sites = random_form(4, "sum")
    exact = Enumeration(form, sites)
    form.tables = [table._replace(log_weights=np.maximum(table.log_weights, -1e30)) for table in form.tables]
    assert_allclose(solve(form, sites).marginals()[0], exact.marginals(), atol=1e-12)


def grid(side):
    cells = np.arange(side * side).reshape(side, side)
    return np.r_[cells[:, :-1].ravel(), cells[:-1].ravel()], np.r_[cells[:, 1:].ravel(), cells[1:].ravel()]


def field(evidence, pairs, left, right, task="sum"):
    spins = discrete.variable("s", evidence.shape[1:], range(len(evidence)))
    return lower(discrete.table(evidence, spins), discrete.table(pairs, spins[..., left], spins[..., right]), task=task)


def flooding(evidence, pairs, left, right):
    """Textbook damped belief propagation: the marginals, and the Bethe free energy as energy and entropies."""
    to_left, to_right = np.zeros((2, len(evidence), len(left)))
    for _ in range(400):
        beliefs = evidence.copy()
        np.add.at(beliefs.T, left, to_left.T)
        np.add.at(beliefs.T, right, to_right.T)
        joint = pairs + (beliefs[:, left] - to_left)[:, None] + (beliefs[:, right] - to_right)
        joint, nodes = softmax(joint, axis=(0, 1)), softmax(beliefs, axis=0)
        to_left = to_left + np.log(joint.sum(1) / nodes[:, left]) / 2
        to_right = to_right + np.log(joint.sum(0) / nodes[:, right]) / 2
    degrees = np.bincount(np.r_[left, right])
    return nodes.T.ravel(), (joint * (pairs - np.log(joint))).sum() + (
        nodes * (evidence + (degrees - 1) * np.log(nodes))
    ).sum()


@pytest.mark.parametrize(("states", "logs"), [(2, False), (2, True), (4, True)])
@pytest.mark.parametrize("damping", [None, 0.3, 0.8])
def test_fixed_point_of_a_grid(states, logs, damping):
    rng, (left, right) = np.random.default_rng(1), grid(6)
    model = rng.normal(size=(states, 36)), 0.7 * rng.normal(size=(states, states, len(left))), left, right
    solution, (marginals, bethe) = solve(field(*model), logs=logs, damping=damping), flooding(*model)
    assert solution.converged and engines(solution) == {Logs if logs else Odds}
    assert_allclose(solution.marginals()[0], marginals, rtol=1e-8)
    assert solution.log_weight == pytest.approx(bethe, rel=1e-10)


@pytest.mark.parametrize("task", ["sum", "max"])
def test_odds_agree_with_logs_under_observations_and_overflow(task):
    rng, (left, right) = np.random.default_rng(2), grid(5)
    evidence = rng.normal(size=(2, 3, 25))
    evidence[0, 1, :4], evidence[1, 1, 7], evidence[1, 2, 3] = NO, NO, 900
    form = field(evidence, 0.4 * rng.normal(size=(2, 2, 3, len(left))), left, right, task)
    form.checks = Checks(np.array([0, 3, 7]), np.array([0, 12, 24, 4, 9, 16, 20]), rng.integers(2, size=(3, 2)))
    mixed, logs = solve(form), solve(form, logs=True)
    assert mixed.converged and [len(run.valid) for run in mixed.runs[0]] == [2, 1]
    assert_allclose(mixed.marginals(), logs.marginals(), rtol=1e-8)
    assert mixed.log_weight == pytest.approx(logs.log_weight, rel=1e-10)
    if task == "sum":
        assert_allclose(mixed.counts(1), logs.counts(1), rtol=1e-8)


@pytest.mark.parametrize("logs", [False, True])
def test_oscillation_is_damped(logs):
    rng, (left, right) = np.random.default_rng(25), np.triu_indices(8, 1)
    form = field(rng.normal(size=(2, 8)), np.eye(2)[..., None] * rng.normal(0, 2, len(left)), left, right)
    assert not solve(form, logs=logs, damping=0.0, tol=1e-6).converged
    assert solve(form, logs=logs, tol=1e-6).converged


def test_limits_on_iterations():
    form = field(np.random.default_rng(0).normal(size=(2, 16)), np.eye(2), *grid(4))
    assert solve(form, tol=0, max_iterations=77).iterations == 77
    short = solve(form, max_iterations=2)
    assert (short.iterations, short.converged) == (2, False)


@pytest.mark.parametrize("states", [2, 3])
def test_warm_start_is_quicker_and_forgets_zeros(states):
    rng, (left, right) = np.random.default_rng(0), grid(5)
    form = field(rng.normal(size=(states, 25)), np.eye(states), left, right)
    form.sites = [(np.arange(25),)]
    weights, which = rng.normal(size=(states, 25)), np.arange(25)[None]
    sites, solver = [Block(form.sites[0], weights, which)], loopy.Solver(form)
    solver.solve(options(), [Block(form.sites[0], np.where(weights == weights.max(0), 0, NO), which)])
    first, second = solver.solve(options(), sites), solver.solve(options(), sites)
    assert second.iterations <= 2 < first.iterations
    assert_allclose(second.marginals(), solve(form, sites).marginals(), rtol=1e-8)


def gallager(n, rng):
    return np.concatenate([rng.permutation(n).reshape(-1, 6) for _ in range(3)])


@pytest.mark.parametrize("logs", [False, True])
def test_frames_are_decoded_with_their_own_syndromes(logs):
    rng = np.random.default_rng(0)
    checks, words = gallager(600, rng), rng.integers(2, size=(150, 600))
    llr = (1 - 2 * words + rng.normal(0, 0.6, words.shape)) * 2 / 0.36
    solution = solve(code(checks, llr, odd=words[:, checks].sum(-1) % 2), logs=logs, tol=1e-6)
    assert solution.converged and solution.iterations < 10
    assert_allclose(solution.marginals()[:, 1::2], words, atol=0.01)
    assert solution.log_weight == pytest.approx(np.minimum(llr * (1 - 2 * words), 0).sum(), abs=0.05 * len(words))


def test_checks_that_hold_do_not_stop_unsure_beliefs():
    form = code(gallager(120, np.random.default_rng(0)), np.full(120, 0.8))
    assert_allclose(solve(form).marginals(), solve(form, tol=0, max_iterations=200).marginals(), rtol=1e-8)


def test_a_hopeless_frame_still_gives_a_codeword():
    rng = np.random.default_rng(0)
    checks, llr = gallager(240, rng), rng.normal(0.5, 1, (3, 240))
    solution = solve(code(checks, llr, "max"), max_iterations=20)
    assert not (solution.best()[:, checks].sum(-1) % 2).any()
    assert solution.log_weight == pytest.approx(np.minimum(llr * (1 - 2 * solution.best()), 0).sum())


def test_erasures_and_contradictions():
    rng = np.random.default_rng(0)
    checks, llr = gallager(240, rng), np.where(rng.random((2, 240)) < 0.25, 0, np.inf)
    solution = solve(code(checks, llr))
    assert (solution.marginals()[:, ::2] == 1).all() and solution.log_weight == 0
    llr[1, 5] = NO
    with pytest.raises(Impossible) as caught:
        solve(code(checks, llr))
    assert caught.value.copy == 1


def test_colouring_under_total_ties():
    left, right = grid(12)
    different = np.where(np.eye(3), NO, 0)
    (colours,) = solve(field(np.zeros((3, 144)), different, left, right, "max")).best()
    assert (colours[left] != colours[right]).all()
    with pytest.raises(Impossible):
        solve(field(np.zeros((3, 4)), different, *np.triu_indices(4, 1), "max"))


def turbo(frames, length, sd, task="sum"):
    """Two recursive (7, 5) encoders. Transitions and outputs are separate tables over the same state and input."""
    rng = np.random.default_rng(0)
    message, interleaver = rng.integers(2, size=(frames, length)), rng.permutation(length)
    state, bit = np.indices((4, 2))
    fed = bit ^ state >> 1 ^ state & 1
    following, output = 2 * fed + (state >> 1), fed ^ state & 1

    def channel(sent, hypotheses):
        received = 1 - 2 * sent + rng.normal(0, sd, sent.shape)
        return -((received - (1 - 2 * hypotheses)[..., None, None]) ** 2) / (2 * sd**2)

    u = discrete.variable("u", message.shape, [0, 1])
    factors = [discrete.table(channel(message, np.arange(2)), u)]
    for order in (np.arange(length), interleaver):
        s, now, sent = discrete.variable("s", (frames, length + 1), range(4)), np.zeros(frames, int), []
        for inputs in message[:, order].T:
            sent.append(output[now, inputs])
            now = following[now, inputs]
        factors += [
            discrete.table([0, NO, NO, NO], s[:, 0]),
            discrete.table(np.where(following[..., None] == np.arange(4), 0, NO), s[:, :-1], u[:, order], s[:, 1:]),
            discrete.table(channel(np.transpose(sent), output), s[:, :-1], u[:, order]),
        ]
    return lower(*factors, task=task), message


@pytest.mark.parametrize("task", ["sum", "max"])
def test_turbo_code(task):
    form, message = turbo(4, 400, 0.95, task)  # 2.2 dB, where one bit in seven is received wrong
    solution = solve(form, tol=1e-6)
    assert solution.converged and solution.iterations < 30
    assert (solution.marginals()[:, :800].reshape(4, 400, 2).argmax(-1) == message).all()


@pytest.mark.parametrize("task", ["sum", "max"])
@pytest.mark.parametrize("count", [0, 3])
def test_no_factors(task, count):
    solution = solve(lower(discrete.variable("s", (count,), range(3)), task=task))
    assert solution.log_weight == pytest.approx(count * np.log(3) if task == "sum" else 0)


@pytest.mark.parametrize("task", ["sum", "max"])
def test_a_fully_observed_codeword(task):
    checks = gallager(120, np.random.default_rng(0))
    solution = solve(code(checks, np.full(120, np.inf), task))
    assert solution.log_weight == 0 and not np.isnan(solution.marginals()).any()


def test_max_product_does_not_depend_on_scale():
    rng, (left, right) = np.random.default_rng(3), grid(12)
    evidence, pairs = rng.normal(size=(3, 144)), 0.6 * np.eye(3)
    plain, scaled = (solve(field(k * evidence, k * pairs, left, right, "max")) for k in (1, 1e6))
    assert plain.converged and scaled.converged
    assert_allclose(scaled.marginals(), 1e6 * plain.marginals(), rtol=1e-9)


def test_declared_trees_through_the_planner():
    for seed in range(40):
        region = random_region(seed, tree=True)
        plan, exact = discrete.plan(*region.items, factorize=True), Oracle(region.items, region.weights)
        if not exact.possible:
            with pytest.raises(InferenceError):
                plan.solve(options(), region.weights)
            continue
        belief, (site,), (query,) = plan.solve(options(), region.weights), region.sites, region.queries
        assert belief.log_evidence == pytest.approx(exact.log_evidence)
        assert_allclose(belief.joint(query), exact.joint(query), atol=1e-10)
        assert_allclose(softmax(belief.cavity(site), axis=0), exact.cavity(site), atol=1e-10)
        for table in region.tables:
            assert_allclose(belief.counts(table), exact.counts(table), atol=1e-10)


def test_shifted_subscripts_are_an_edge_list():
    evidence, same = np.random.default_rng(0).normal(size=(2, 30, 30)), 0.6 * np.eye(2)
    s = discrete.variable("s", (30, 30), [0, 1])
    tables = discrete.table(evidence, s), discrete.table(same, s[:, :-1], s[:, 1:]), discrete.table(same, s[:-1], s[1:])
    belief = discrete.plan(*tables, factorize=True).solve(options())
    marginals, bethe = flooding(evidence.reshape(2, -1), same[..., None], *grid(30))
    assert_allclose(belief.marginal(s).ravel(), marginals, rtol=1e-8)
    assert belief.log_evidence == pytest.approx(bethe, rel=1e-10)


def test_draws_follow_the_marginals():
    region = random_region(1, zeros=0.0)
    belief = discrete.plan(*region.items, backend="loopy").solve(options(), region.weights)
    draws = belief.sample(20_000, np.random.default_rng(0))
    assert list(draws) == ["bit", "s"]
    for v in region.variables:
        assert_allclose(np.eye(len(v.states))[draws[v.variable.name]].mean(axis=0), belief.marginal(v), atol=0.015)
