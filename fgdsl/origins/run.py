"""The origin of a posterior that a program gave, and the predictions that go on from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from scipy.special import logsumexp, softmax

from fgdsl import draws
from fgdsl.arrays import Array
from fgdsl.compiler.driver import Compiled
from fgdsl.compiler.semantics.continuation import growth_of
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.request import Request
from fgdsl.errors import Error
from fgdsl.fitting.mixing import leaves, mixture
from fgdsl.online.appending import unused
from fgdsl.online.sequel import Compile, go_on
from fgdsl.online.state import Legacy, State, state_after
from fgdsl.origins.forecast import forecast
from fgdsl.runtime.columns import Data
from fgdsl.runtime.interface import Interface
from fgdsl.runtime.options import generator, query_of
from fgdsl.runtime.results import Posterior


class Runnable(Protocol):
    """A program, with the means to compile another."""

    names: Names
    request: Request
    compiled: Compiled
    interface: Interface
    compiler: Compile


@dataclass
class RunOrigin:
    """What a posterior needs in order to draw and to go on. `before` is the state from which it went on itself."""

    program: Runnable
    data: Data
    before: State | None = None
    _states: list[State] | None = None

    def sample(self, posterior: Posterior, count: int, rng: Any, query: Sequence[str] | None) -> dict[str, Array]:
        wanted = list(posterior if query is None else query)
        self.data.require_unchanged(self.data.names)
        found = draws.sample(self.program.names, self.program.request, self.data, posterior, wanted, count, rng)
        return {name: draws.without_window(values, posterior[name].shape) for name, values in found.items()}

    def states(self, posterior: Posterior) -> list[State]:
        """One for each node of its grid, or just one."""
        if self._states is None:
            model, interface, states = self.program.compiled.model, self.program.interface, []
            growth = self.before.growth if self.before else growth_of(model)
            listed = {name: replace(model.variables[name], observed=True) for name in self.program.request.enumerated}
            model = replace(model, variables=model.variables | listed)
            for _, part in leaves(posterior):
                part.lengths = posterior.lengths
                known = posterior.params | part.node
                state = state_after(part, self.program.names, model, interface, self.data, growth, self.before, known)
                states.append(replace(state, curved=self.program.compiled.curved))
            self.data.require_unchanged(name for name, kept in states[0].columns.items() if kept.values.size)
            self._states = states
        return self._states

    def legacy(self, posterior: Posterior) -> Legacy:
        statements = tuple(statement.text for statement in self.program.names.statements)
        weights = tuple(float(weight) for weight, _ in leaves(posterior))
        return Legacy(statements, self.program.request.factorize, weights, tuple(self.states(posterior)))

    def predict(self, posterior: Posterior, data: Any, options: dict[str, Any]) -> Posterior:
        return prediction(self.program.compiler, self.program.names, self.legacy(posterior), posterior, data, options)


def prediction(
    compiler: Compile, names: Names, legacy: Legacy, posterior: Posterior, data: Any, options: dict[str, Any]
) -> Posterior:
    request = Request(query=query_of(options.pop("query", None)), factorize=legacy.factorize, online=True)
    data = Data.of(data)
    if is_mixed := len(legacy.states) > 1:  # each part draws numbers of its own
        options["rng"] = generator(options)
    pairs = zip(legacy.states, legacy.weights, strict=True)
    parts = [following(compiler, names, request, state, data, False, options, weight) for state, weight in pairs]
    predicted = _mixed(legacy.weights, parts) if is_mixed else parts[0]
    predicted.approximations = list(dict.fromkeys([*posterior.approximations, *predicted.approximations]))
    predicted.converged &= posterior.converged
    return predicted


class MixedOrigin:
    """That of a prediction from a grid, whose parts have origins of their own."""

    def sample(self, posterior: Posterior, count: int, rng: Any, query: Sequence[str] | None) -> dict[str, Array]:
        assert posterior.parts
        draws.require_count(count)
        (weights, parts), rng = posterior.parts, generator({"rng": rng})
        shares, order = rng.multinomial(count, weights), rng.permutation(count)
        found = [part.sample(share, rng, query) for part, share in zip(parts, shares, strict=True) if share]
        return {name: np.concatenate([each[name] for each in found])[order] for name in found[0]}

    def predict(self, posterior: Posterior, data: Any, options: dict[str, Any]) -> Posterior:
        assert posterior.parts
        predicted = _mixed(posterior.parts[0], [part.predict(data, **options) for part in posterior.parts[1]])
        predicted.approximations = list(dict.fromkeys([*posterior.approximations, *predicted.approximations]))
        return predicted

    def legacy(self, posterior: Posterior) -> Legacy:
        raise Error("it is a prediction from a grid")


def _mixed(weights: Any, parts: Sequence[Posterior]) -> Posterior:
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights) + [part.log_evidence for part in parts]
    mixed = mixture(softmax(log_weights), parts)
    mixed.log_evidence, mixed.origin = float(logsumexp(log_weights)), MixedOrigin()
    return mixed


def following(
    compiler: Compile,
    names: Names,
    request: Request,
    state: State,
    new: Data,
    constrains: bool,
    options: Mapping[str, Any],
    share: float = 1.0,
) -> Posterior:
    """The posterior of new data, given a state, which may be a `share` of a mixture."""
    posterior = None if constrains else forecast(names, state, new, request.query, options, share)
    if posterior is None:
        posterior, program, data, after = go_on(names, state, new, request, constrains, options, compiler)
        posterior.origin = RunOrigin(program, data, after)
    posterior.ignored = unused(names, state, new)
    return posterior
