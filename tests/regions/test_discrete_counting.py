"""Counting factors, against enumeration and a plain dynamic program."""

import numpy as np
import pytest
from discrete_oracle import OPTIONS, Enumeration, random_table, random_weights
from numpy.testing import assert_allclose

from fgdsl.errors import InferenceError
from fgdsl.regions import discrete


def tree_of_counts(rng, scale):
    """Ragged counts that share one bit, with a table and perhaps a batch axis. The last row is empty."""
    batch = (2,) * rng.integers(2)
    bits = discrete.variable("bit", (*batch, 6 if batch else 10), [0, 1])
    rows = np.array([[0, 1, 2, 0], [2, 3, 4, 0], [0] * 4] if batch else [range(7), [6, 7, 8] + [0] * 4, [0] * 7])
    total = discrete.total(bits[..., rows], np.arange(rows.shape[1]) < np.array([[3 if batch else 7], [3], [0]]))
    scopes = [(total,), (total,), (bits,), (bits[..., -2], bits[..., -1])]
    return bits, [random_table(rng, *ports, scale=scale, zeros=0.07) for ports in scopes]


@pytest.mark.parametrize("backend", ["loopy", "junction"])
@pytest.mark.parametrize("seed", range(40))
def test_counts_on_a_tree_are_exact(seed, backend):
    bits, tables = tree_of_counts(np.random.default_rng(seed), [1, 1, 30, 1000][seed % 4])
    oracle = Enumeration([bits, *tables])
    plans = [discrete.plan(bits, *tables, task=task, backend=backend) for task in ("sum", "max")]
    if not oracle.possible:
        for plan in plans:
            with pytest.raises(InferenceError, match="impossible"):
                plan.solve(OPTIONS)
        return
    belief, best = (plan.solve(OPTIONS) for plan in plans)
    assert belief.log_evidence == pytest.approx(oracle.log_evidence)
    assert_allclose(belief.marginal(bits), oracle.marginal(bits), atol=1e-9)
    if backend == "loopy":
        assert_allclose(belief.counts(tables[0]), oracle.counts(tables[0]), atol=1e-9)
    assert best.log_joint == pytest.approx(oracle.log_joint)
    assert oracle.log_weight_of({bits: best.best(bits)}) == pytest.approx(oracle.log_joint)
    assert_allclose(best.max_marginal(bits), oracle.max_marginal(bits), atol=1e-8)


@pytest.mark.parametrize("scale", [0.1, 3, 100])
@pytest.mark.parametrize(("task", "plus"), [("sum", np.logaddexp), ("max", np.maximum)])
def test_a_wide_count_loses_nothing(task, plus, scale):
    rng, n = np.random.default_rng(0), 333
    odds, weights = scale * rng.normal(size=n), random_weights(rng, n + 1, zeros=0.9, scale=50)
    ahead, behind = np.full((2, n + 1, n + 2), -np.inf)
    ahead[0, 0], behind[n, :-1] = 0, weights
    for i in range(n):
        ahead[i + 1] = plus(ahead[i], np.roll(ahead[i], 1) + odds[i])
        behind[n - 1 - i] = plus(behind[n - i], np.roll(behind[n - i], -1) + odds[n - 1 - i])
    off, on = (plus.reduce(ahead[:-1] + np.roll(behind[1:], -k, axis=1), axis=1) + k * odds for k in (0, 1))
    bits = discrete.variable("bit", (n,), [0, 1])
    tables = discrete.table([0 * odds, odds], bits), discrete.table(weights, discrete.total(bits))
    belief = discrete.plan(*tables, task=task, factorize=True).solve(OPTIONS)
    assert belief.log_evidence == pytest.approx(behind[0, 0], abs=1e-9)
    if task == "sum":
        assert_allclose(belief.marginal(bits).T, np.exp([off, on] - behind[0, 0]), rtol=1e-9, atol=1e-250)
    else:
        assert_allclose(belief.max_marginal(bits).T, [off, on], atol=1e-9)


@pytest.mark.parametrize("seed", range(30))
def test_stars_give_a_true_weight_that_no_flip_of_a_hub_improves(seed):
    rng = np.random.default_rng(seed)
    hubs, leaves = discrete.variable("hub", (3,), [0, 1]), discrete.variable("leaf", (3, 3), [0, 1])
    pair = (leaves, hubs) if seed % 2 else (hubs, leaves)
    links, counts = random_weights(rng, (2, 2, 3, 3), zeros=0), random_weights(rng, (4, 3), zeros=0)
    links[0, 1], counts[3] = np.where(rng.random((3, 3)) < 0.3, -np.inf, links[0, 1]), -np.inf
    own = [random_table(rng, port, zeros=0) for port in (hubs, leaves)]
    items = [hubs, leaves, *own, discrete.table(links, *pair), discrete.table(counts, discrete.total(leaves))]
    oracle, best = Enumeration(items), discrete.plan(*items, task="max", backend="stars").solve(OPTIONS)
    chosen = best.best(hubs)
    assert oracle.log_weight_of({hubs: chosen, leaves: best.best(leaves)}) == pytest.approx(best.log_joint)
    flips = [chosen, *(chosen ^ np.eye(3, dtype=int))]
    assert max(oracle.log_weight_of({hubs: flipped}) for flipped in flips) == pytest.approx(best.log_joint)
