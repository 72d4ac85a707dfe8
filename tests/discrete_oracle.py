"""Discrete regions by enumeration, from the declared factors alone, and seeded random regions to compare on."""

from math import prod
from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from fgdsl.regions import discrete
from fgdsl.regions.discrete.factors import Clamp, Elements, Parity, Query, Site, Total

OPTIONS = SimpleNamespace(tol=1e-10, max_iterations=500, damping=None)


class Enumeration:
    """Every configuration of the declared variables with its log weight. Methods are named as a belief's are."""

    def __init__(self, items, sites=None):
        self.variables, self.factors, self.sites = [], [], sites or {}
        for item in items:
            self._add(item)
        free = [v for v in self.variables if not v.definition]
        sizes = [len(v.states) for v in free for _ in range(prod(v.shape))]
        self.count = prod(sizes)
        columns = iter(np.indices(sizes).reshape(len(sizes), self.count))
        self.values = {}  # state numbers, (*shape, configurations)
        for v in free:
            self.values[v] = np.array([next(columns) for _ in range(prod(v.shape))], int).reshape(*v.shape, self.count)
        for v in self.variables:
            if v.definition:
                self.values[v] = self._derived(v)
        self.terms = {factor: self._terms(factor) for factor in self.factors if not isinstance(factor, Query)}
        self.log_weights = self.weigh()
        self.log_evidence, self.log_joint = logsumexp(self.log_weights), self.log_weights.max()
        self.possible = self.log_joint > -np.inf

    def _add(self, item):
        for port in [item] if isinstance(item, Elements) else item.ports:
            if port.variable not in self.variables:
                for factor in port.variable.definition:
                    for argument in factor.ports[:-1]:
                        self._add(argument)
                self.variables.append(port.variable)
        if not isinstance(item, Elements):
            self.factors.append(item)

    def _derived(self, variable):
        values = np.zeros((*variable.shape, self.count), int)
        for factor in variable.definition:
            if isinstance(factor, Parity):
                mask = 1 if factor.mask is None else factor.mask[..., None]
                values += (self.states(factor.ports[0]) * mask).sum(axis=-2) % 2
            elif isinstance(factor, Total):
                terms = factor.ports[0].states[self.states(factor.ports[0])]
                mask = 1 if factor.mask is None else factor.mask[..., None]
                values += np.searchsorted(variable.states, (terms * mask).sum(axis=-2))
            else:
                values += factor.log_weights.argmax(axis=-1)[tuple(map(self.states, factor.ports[:-1]))]
        return values

    def states(self, port):
        values = self.values[port.variable]
        return (values if port.variable.shape else values[None])[port.maps]

    def entries(self, factor):
        """The flat number of the ports' joint state: (*plate, configurations)."""
        entry = np.zeros((*factor.plate, self.count), int)
        for port in factor.ports:
            entry = entry * len(port.states) + self.states(port)
        return entry

    def _choice(self, factor, weights):
        own = weights.shape[len(factor.sizes) :]
        which = getattr(factor, "which", None)
        return (np.arange(prod(own)).reshape(own) if which is None else which)[..., None], prod(own)

    def _terms(self, factor):
        if isinstance(factor, Clamp):
            codes = factor.codes[..., None]
            return np.where((codes < 0) | (codes == self.entries(factor)), 0.0, -np.inf)
        weights = self.sites.get(factor, np.zeros(factor.sizes)) if isinstance(factor, Site) else factor.log_weights
        choice, distinct = self._choice(factor, weights)
        terms = weights.reshape(prod(factor.sizes), distinct)[self.entries(factor), choice]
        return terms if factor.rows is None else np.where(factor.rows[..., None], terms, 0.0)

    def weigh(self, without=None, until=None):
        """Log weights, leaving out one (factor, row), or the rows later than `until`."""
        total = np.zeros(self.count)
        for factor, terms in self.terms.items():
            for row in np.ndindex(factor.plate):
                if (factor, row) != without and (until is None or self.time(factor)[row] <= until):
                    total += terms[row]
        return total

    def time(self, factor):
        timed = [p.maps[p.variable.time_axis] for p in factor.ports if p.variable.time_axis is not None]
        times = [-1, *timed] if factor.time is None else [factor.time]
        return np.max([np.broadcast_to(time, factor.plate) for time in times], axis=0)

    def _beliefs(self, entries, size, weights_of):
        beliefs = np.zeros((*entries.shape[:-1], size))
        for row in np.ndindex(entries.shape[:-1]):
            log_weights = weights_of(row)
            beliefs[row] = np.bincount(entries[row], np.exp(log_weights - logsumexp(log_weights)), size)
        return beliefs

    def marginal(self, elements):
        return self._beliefs(self.states(elements), len(elements.states), lambda row: self.log_weights)

    def joint(self, query):
        beliefs = self._beliefs(self.entries(query), prod(query.sizes), lambda row: self.log_weights)
        return _states_first(
            beliefs if query.rows is None else beliefs[np.broadcast_to(query.rows, query.plate)], query
        )

    def cavity(self, site):
        """As probabilities."""
        beliefs = self._beliefs(self.entries(site), prod(site.sizes), lambda row: self.weigh(without=(site, row)))
        return _states_first(beliefs, site)

    def filtered(self, factor, cavity=False):
        """The joint or cavity of a query or site given the rows up to its ports' latest time, as probabilities."""
        latest = self.time(Query(factor.ports, factor.sizes, factor.plate))

        def weights_of(row):
            return self.weigh((factor, row) if cavity else None, None if latest[row] < 0 else latest[row])

        return _states_first(self._beliefs(self.entries(factor), prod(factor.sizes), weights_of), factor)

    def counts(self, table):
        choice, distinct = self._choice(table, table.log_weights)
        counts = np.zeros((prod(table.sizes), distinct))
        weights = np.exp(self.log_weights - self.log_evidence) * (1 if table.rows is None else table.rows[..., None])
        entries, choice, weights = np.broadcast_arrays(self.entries(table), choice, weights)
        np.add.at(counts, (entries, choice), weights)
        return counts.reshape(table.log_weights.shape)

    def max_marginal(self, elements):
        matches = self.states(elements)[..., None, :] == np.arange(len(elements.states))[:, None]
        return np.where(matches, self.log_weights, -np.inf).max(axis=-1)

    def check_draws(self, draws):
        """Draws {whole Elements: (count, *shape)} of all declared variables fall on configurations as they should."""
        drawn, listed = np.zeros(len(next(iter(draws.values()))), int), np.zeros(self.count, int)
        for elements, states in draws.items():
            for position in np.ndindex(elements.shape):
                drawn = drawn * len(elements.states) + states[(slice(None), *position)]
                listed = listed * len(elements.states) + self.states(elements)[position]
        weights = np.exp(self.log_weights - self.log_evidence)[np.argsort(listed)]
        assert (weights[drawn] > 0).all()
        gaps = np.cumsum(np.bincount(drawn, minlength=self.count) / len(drawn) - weights)
        assert abs(gaps).max() < 2.4 / len(drawn) ** 0.5  # Kolmogorov's bound, passed with chance 1 - 2e-5

    def log_weight_of(self, best):
        """Of the configuration {whole Elements: state numbers}."""
        chosen = np.ones(self.count, bool)
        for elements, states in best.items():
            chosen &= (self.states(elements) == np.asarray(states)[..., None]).reshape(-1, self.count).all(axis=0)
        return self.log_weights[chosen].max(initial=-np.inf)


def _states_first(beliefs, factor):
    return np.moveaxis(beliefs, -1, 0).reshape(factor.sizes + beliefs.shape[:-1])


def random_weights(rng, shape, zeros=0.1, scale=1.0):
    """Log weights with zeros; half the time they are whole numbers, which gives ties."""
    weights = rng.integers(-1, 2, shape) * 1.0 if rng.random() < 0.5 else rng.normal(size=shape)
    return np.where(rng.random(shape) < zeros, -np.inf, scale * weights)


def random_table(rng, *ports, **kinds):
    """Shared, one per row, partly shared, or chosen by `which`."""
    scope = discrete.query(*ports)
    plate = tuple(n if rng.random() < 0.7 else 1 for n in scope.plate)
    style = rng.integers(3)
    weights = random_weights(rng, scope.sizes + [(), plate, (3,)][style], **kinds)
    return discrete.table(weights, *ports, which=rng.integers(3, size=plate) if style == 2 else None, label="table")


def random_region(seed, tree=False, **kinds):
    """A small region: `.items` for `plan`, `.weights` of the sites, `.variables`, `.tables`, `.sites`, `.queries`.

    Some have a batch axis, and some are impossible. With `tree` the factor graph has no cycle, and each query has
    the ports of a table.
    """
    rng = np.random.default_rng(seed)
    batch = (2,) if rng.random() < 0.4 else ()
    bits = discrete.variable("bit", (*batch, 3 if batch else 6), [0, 1])
    wide = discrete.variable("s", (*batch, 2 if batch else 3), np.arange(3))
    n = bits.shape[-1]

    def some(elements, *shape):
        return elements[..., rng.integers(elements.shape[-1], size=shape)]

    if tree:
        parents = np.array([rng.integers(child) for child in range(1, n - 1)])
        scopes = [(bits[..., parents], bits[..., 1 : n - 1]), (wide[..., 0], bits[..., 0], wide[..., 1])]
        check = discrete.parity(bits[..., n - 2 :])
    else:
        scopes = [(some(bits, 3), some(bits, 3)), (some(wide, 2), some(bits, 2), some(wide, 2))]
        scopes += [(discrete.together(some(bits, 2)), wide[..., 0])] * rng.integers(2)
        scopes += [(discrete.total(some(wide, 2, 3), rng.random((2, 3)) < 0.7),)] * rng.integers(2)
        check = discrete.parity(some(bits, 2, 5), rng.random((2, 5)) < 0.8)
    tables = [random_table(rng, *ports, **kinds) for ports in [*scopes, (bits,), (some(wide, 3),)]]
    tables.append(discrete.table([0, -np.inf], check) if rng.random() < 0.5 else random_table(rng, check, **kinds))
    codes = np.where(rng.random(wide.shape) < 0.2, rng.integers(3, size=wide.shape), -1)
    clamps = [discrete.clamp(wide, codes, label="s")] * rng.integers(2)
    sites = [discrete.site(some(bits, 2), label="site")]
    queries = [discrete.query(*scopes[0])]
    if not tree:
        sites.append(discrete.site(some(wide, 2), some(wide, 2), label="pair"))
        queries.append(
            discrete.query(some(bits, 3), some(wide, 3), rows=rng.random((*batch, 3)[-rng.integers(1, 3) :]) < 0.7)
        )
    weights = {site: random_weights(rng, site.sizes + site.plate, **kinds) for site in sites}
    items = [bits, wide, *tables, *clamps, *sites, *queries]
    return SimpleNamespace(
        items=items, weights=weights, variables=[bits, wide], tables=tables, sites=sites, queries=queries
    )


class Exhaustive:
    """A model's answers from its formula. Each unknown is given as (shape, number of states).

    `log_weight` takes the unknowns by name, each with a last axis over all the configurations.
    """

    def __init__(self, log_weight, **unknowns):
        sizes = [size for shape, size in unknowns.values() for _ in range(prod(shape))]
        columns = iter(np.indices(sizes).reshape(len(sizes), -1))
        self.sizes = {name: size for name, (_, size) in unknowns.items()}
        self.values = {
            name: np.array([next(columns) for _ in range(prod(shape))]).reshape(*shape, -1)
            for name, (shape, _) in unknowns.items()
        }
        with np.errstate(divide="ignore"):
            self.log_weights = log_weight(**self.values)
        self.log_evidence, self.log_joint = logsumexp(self.log_weights), self.log_weights.max()
        self.weights = np.exp(self.log_weights - self.log_evidence)

    def _matches(self, name):
        return self.values[name][..., None, :] == np.arange(self.sizes[name])[:, None]

    def probs(self, name):
        return self._matches(name) @ self.weights

    def check(self, model, data):
        """Compare `infer` and `most_probable`, and give the posterior."""
        post, best = model.infer(data), model.most_probable(data)
        assert post.exact and best.exact
        assert_allclose([post.log_evidence, best.log_joint], [self.log_evidence, self.log_joint], atol=1e-9)
        chosen = np.ones(len(self.weights), bool)
        for name, values in self.values.items():
            assert_allclose(post[name].probs, self.probs(name), atol=1e-10)
            max_marginals = np.where(self._matches(name), self.log_weights, -np.inf).max(axis=-1)
            assert_allclose(best.max_marginals[name], max_marginals, atol=1e-9)
            codes = [post[name].states.index(state) for state in np.ravel(best[name]).tolist()]
            chosen &= (codes == values.reshape(len(codes), -1).T).all(axis=1)
        assert_allclose(self.log_weights[chosen], [self.log_joint], atol=1e-9)
        return post
