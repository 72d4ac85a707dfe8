"""Every exact back end against enumeration, on seeded random regions with zeros and ties."""

import numpy as np
import pytest
from discrete_oracle import OPTIONS, Enumeration, random_region, random_table, random_weights
from numpy.testing import assert_allclose
from scipy.special import softmax

from fgdsl.errors import InferenceError
from fgdsl.regions import discrete
from fgdsl.regions.discrete.factors import Elements, Query, Site, Table

DRAWS = 10_000
SCALES = [1.0, 900.0]  # the second underflows, and is done in logs


def close(actual, expected):
    assert actual.shape == expected.shape
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-11)


def normalised(cavity, site):
    return softmax(cavity, axis=tuple(range(len(site.sizes))))


def compare(items, backend, weights=None, tasks=("sum", "max")):
    oracle = Enumeration(items, weights)
    variables, tables, sites, queries = (
        [x for x in items if type(x) is kind] for kind in (Elements, Table, Site, Query)
    )
    for task in tasks:
        plan = discrete.plan(*items, task=task, backend=backend)
        if not oracle.possible:
            with pytest.raises(InferenceError, match="impossible"):
                plan.solve(OPTIONS, weights)
            continue
        belief = plan.solve(OPTIONS, weights)
        assert belief.converged and belief.iterations == 0 and not belief.approximations
        if task == "max":
            assert belief.log_joint == pytest.approx(oracle.log_joint, abs=1e-9)
            assert oracle.log_weight_of({v: belief.best(v) for v in variables}) == pytest.approx(
                oracle.log_joint, abs=1e-9
            )
            for v in variables:
                close(belief.max_marginal(v), oracle.max_marginal(v))
            continue
        assert belief.log_evidence == pytest.approx(oracle.log_evidence, abs=1e-9)
        draws = belief.sample(DRAWS, np.random.default_rng(0))
        oracle.check_draws({v: draws[v.variable.name] for v in variables})
        filtering = task == "filter"
        for v in variables:
            expected = np.moveaxis(oracle.filtered(discrete.query(v)), 0, -1) if filtering else oracle.marginal(v)
            close(belief.marginal(v), expected)
        for query in queries:
            close(belief.joint(query), oracle.filtered(query) if filtering else oracle.joint(query))
        for site in sites:
            close(
                normalised(belief.cavity(site), site), oracle.filtered(site, True) if filtering else oracle.cavity(site)
            )
        for table in tables:
            close(belief.counts(table), oracle.counts(table))


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("seed", range(50))
def test_junction_tree(seed, scale):
    region = random_region(seed, tree=seed % 5 == 0, scale=scale)
    compare(region.items, "junction", region.weights)


@pytest.mark.parametrize("seed", range(30))
def test_enumeration(seed):
    region = random_region(seed, tree=seed % 5 == 0, scale=SCALES[seed % 2])
    if discrete.plan(*region.items).lowered.form.node_count <= 14:
        compare(region.items, "enumeration", region.weights)


def random_chain(rng, **kinds):
    """Paths in any node order and direction, perhaps with a batch axis, which may be the last."""
    size, batch = rng.choice([2, 3, 5]), rng.random() < 0.4
    n = rng.integers(1, {2: 5, 3: 4, 5: 3}[size] + 1) * (1 if batch else 2) - (size == 5 and batch)
    last = batch and rng.random() < 0.5
    s = discrete.variable(
        "s", ((n, 2) if last else (2, n)) if batch else (n,), np.arange(size), int(batch and not last)
    )

    def at(nodes):
        return s[nodes] if last else s[..., nodes]

    order = [np.arange(n), np.arange(n)[::-1], rng.permutation(n)][rng.integers(3)]
    edges = np.array([order[:-1], order[1:]])[:, rng.random(max(n - 1, 0)) < 0.85]
    edges = np.where(rng.random(edges.shape[1]) < 0.2, edges[::-1], edges)
    scopes = [(at(a), at(b)) for a, b in np.array_split(edges, 2, axis=1)] + [
        (s,),
        (at(rng.integers(max(n, 1), size=3 * (n > 0))),),
    ]
    codes = np.where(rng.random(s.shape) < 0.15, rng.integers(size, size=s.shape), -1)
    queries = [discrete.query(s), discrete.query(at(edges[1]), at(edges[0]))]
    return [s, *(random_table(rng, *ports, **kinds) for ports in scopes), discrete.clamp(s, codes), *queries]


@pytest.mark.parametrize("backend", ["chain", "junction"])
@pytest.mark.parametrize("seed", range(60))
def test_chains(seed, backend):
    compare(random_chain(np.random.default_rng(seed), scale=SCALES[seed % 2]), backend)


@pytest.mark.parametrize("seed", range(20))
def test_chains_with_two_tables_on_a_link(seed):
    rng = np.random.default_rng(seed)
    s = discrete.variable("s", (5,), np.arange(3), time_axis=0)
    shared = discrete.table(random_weights(rng, (3, 3)), s[:-1], s[1:])
    other = random_table(rng, *(s[:-1], s[1:])[:: rng.choice([-1, 1])])
    compare([s, *[shared, other][:: rng.choice([-1, 1])]], "chain", tasks=["sum", "max", "filter"])


@pytest.mark.parametrize("seed", range(60))
def test_filtered_chains(seed):
    compare(random_chain(np.random.default_rng(seed), scale=SCALES[seed % 2]), None, tasks=["filter"])


@pytest.mark.parametrize("seed", range(24))
def test_filter_with_coupled_chains_a_shared_variable_sites_and_late_evidence(seed):
    rng, kinds = np.random.default_rng(seed), {"zeros": 0.04, "scale": SCALES[seed % 2]}
    s = discrete.variable("s", (2, 4), [0, 1], time_axis=1)
    g = discrete.variable("g", (), np.arange(3))
    scopes = [
        (s[:, :-1], s[:, 1:]),
        (s[0, :-2], s[1, 2:], g),
        (g,),
        (discrete.together(s[[[0, 1]], np.arange(4)[:, None]]),),
    ]
    late = discrete.table(random_weights(rng, (2, 3), **kinds), s[0, :-1], time=np.arange(1, 4))
    seen = discrete.clamp(s[1, :2], [-1, seed % 2], time=[0, 3])
    sites = [discrete.site(s), discrete.site(g), discrete.site(s[0, 1:], s[0, :-1])]
    weights = {site: random_weights(rng, site.sizes + site.plate, **kinds) for site in sites}
    queries = [discrete.query(g), discrete.query(s[:, 1:], g)]
    tables = [random_table(rng, *ports, **kinds) for ports in scopes]
    compare([s, g, *tables, late, seen, *sites, *queries], None, weights, tasks=["filter"])


@pytest.mark.parametrize("backend", ["independent", "enumeration", "junction"])
@pytest.mark.parametrize("seed", range(10))
def test_independent_elements(seed, backend):
    rng = np.random.default_rng(seed)
    z = discrete.variable("z", (2, 3), np.arange(3))
    site = discrete.site(z[:, ::-1])
    labels = random_table(rng, z[:, rng.integers(3, size=5)], scale=SCALES[seed % 2])
    items = [z, labels, site, discrete.clamp(z[0, 1], seed % 3 - 1), discrete.query(z, rows=[True, False, True])]
    compare(items, backend, {site: random_weights(rng, (3, 2, 3))})


@pytest.mark.parametrize("seed", range(16))
def test_sparse_tables(seed):
    rng, kinds = np.random.default_rng(seed), {"zeros": 0.0, "scale": SCALES[seed % 2]}
    s = discrete.variable("s", (4,), np.arange(6), time_axis=0)
    u = discrete.variable("u", (3,), [0, 1], time_axis=0)
    successor = rng.integers(6, size=(6, 2, 1))
    step = discrete.table(np.where(successor == np.arange(6), rng.normal(size=(6, 2, 6)), -np.inf), s[:-1], u, s[1:])
    scopes = [(s[:-1], u), (s,), (u[0], u[2])]
    items = [s, u, step, *(random_table(rng, *ports, **kinds) for ports in scopes), discrete.query(s[:-1], u)]
    compare([*items, discrete.clamp(u[1], seed % 3 - 1)], "junction", tasks=["sum", "max", "filter"])
