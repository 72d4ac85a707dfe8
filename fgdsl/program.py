"""A model compiled for one kind of data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib import import_module
from typing import Any

import networkx as nx
import numpy as np
from scipy.special import logsumexp, softmax

from fgdsl import draws
from fgdsl.arrays import Array
from fgdsl.compiler.driver import compile_model
from fgdsl.compiler.explain import describe
from fgdsl.compiler.graph.partitioning import Partitioning
from fgdsl.compiler.graph.unknowns import FAMILIES
from fgdsl.compiler.loading import load
from fgdsl.compiler.schedule.steps import Schedule
from fgdsl.compiler.semantics.continuation import growth_of
from fgdsl.compiler.semantics.expressions import Dim
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.request import Request
from fgdsl.compiler.semantics.signature import Signature
from fgdsl.errors import Error, ModelError
from fgdsl.files.text import PathLike, write_text
from fgdsl.fitting.mixing import leaves, mixture
from fgdsl.online import sequel
from fgdsl.online.forecast import forecast
from fgdsl.online.state import Legacy, State, state_after
from fgdsl.partitions import pools
from fgdsl.runtime.columns import Data
from fgdsl.runtime.options import Options
from fgdsl.runtime.results import Posterior

_WITH_GAPS = "to forecast, append missing observations to the data"
CACHED_PROGRAMS = 256
MOST_STATES, FEWEST_STATES = 1024, 16  # the limit on an enumeration falls from one to the other as its sweeps cost more
BUDGET = 1 << 22  # of its states times the numbers in the data


class Program:
    """`source` is the module that runs, `schedule` its numbered messages, and `graph` the Forney graph."""

    def __init__(self, names: Names, signature: Signature, request: Request, options: Mapping[str, Any]) -> None:
        self.names, self.request, self._made_from = names, request, (names, signature, request, options)
        self.compiled = compile_model(names, signature, request, options)
        self.source: str = self.compiled.source
        self.schedule: Schedule = self.compiled.schedule
        self.graph: nx.MultiGraph = self.compiled.graph
        self.interface = load(self.source)

    def run(self, data: Any = None, /, **options: Any) -> Any:
        """Run on data of the kind for which it was compiled, and of any length."""
        data = Data.of(data)
        program = self.suited_to(data)
        if program.request.rows:
            return _run_partitioned(program, data, options)
        result = program.interface(data, **options)
        if isinstance(result, Posterior):
            result.origin = Origin(program, data)
        return result

    def suited_to(self, data: Data) -> Program:
        """Itself, or a twin: one that runs on partitions, or enumerates the states that it cuts from a region."""
        if values := pools.spread(data):
            return self._partitioned(values)
        if self.request.rows:
            return self._twin(rows=None).suited_to(data)
        wanted = self.request.enumerated or self.compiled.unknowns.enumerable
        if not wanted:
            return self
        with suppress(ModelError):
            if self._has_few_states(wanted, data):
                return self._twin(enumerated=wanted)
        return self._twin(enumerated=())

    def _twin(self, **changes: Any) -> Program:
        names, signature, request, options = self._made_from
        return program_for(names, signature, replace(request, **changes), tuple(options.items()))

    def _partitioned(self, values: Mapping[str, Any]) -> Program:
        """Along the first axis that the model allows. Memory maps that it cannot cut are arrays like any other."""
        refusals = []
        axes = {field.name: field.axes for field in self.interface.fields if field.name in values}
        for rows in pools.cut_axes(values, axes):
            try:
                return self._twin(rows=rows, enumerated=())
            except ModelError as error:
                refusals.append(error)
        if refusals and any(map(pools.is_dask, values.values())):
            raise refusals[0]
        return self

    def _has_few_states(self, wanted: tuple[str, ...], data: Data) -> bool:
        arrays, lengths = self.interface.bind(data)

        def length(dim: Dim | None) -> float:
            assert dim
            if dim.root.from_data or dim.literal is not None or not dim.root.sizes:
                return lengths.of(dim.root.name) if dim.root.name in lengths else dim.literal or dim.root.at_least
            size = dim.root.sizes[0][0]
            size = size.args[0] if size.op == "integer" else size
            return float(data[size.value].values) if size.op == "input" and size.value in data else math.inf

        variables = [self.compiled.model.variables[name] for name in wanted]
        bits = sum(math.prod(map(length, v.dims)) * math.log2(max(length(v.states), 1)) for v in variables)
        most = min(MOST_STATES, BUDGET // (1 + sum(np.size(a) for a in arrays if isinstance(a, np.ndarray))))
        is_nested = self.request.learn or any(
            v.values in FAMILIES and not v.observed for v in self.compiled.model.variables.values()
        )
        return bits <= math.log2(max(most // (8 if is_nested else 1), FEWEST_STATES))

    def save(self, path: PathLike) -> None:
        """Write the module. Import it and call its `infer(data)`."""
        write_text(path, self.source)

    def explain(self, data: Any = None, /, **options: Any) -> str:
        """Run on this data, and tell the types, ranges, schedule, back ends and approximations."""
        return describe(self.compiled, self.interface, data, options)

    def draw(self, path: PathLike | None = None, style: str = "forney") -> Any:
        return import_module("fgdsl.display.drawing").draw(self.names, path, style, self.compiled)

    def _repr_html_(self) -> str:
        return import_module("fgdsl.display.notebook").program_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._made_from


@lru_cache(CACHED_PROGRAMS)
def program_for(
    names: Names, signature: Signature, request: Request, options: tuple[tuple[str, Any], ...] = ()
) -> Program:
    with within_limits():
        return Program(names, signature, request, dict(options))


@contextmanager
def within_limits() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        hint = "Use sum or dot on vectors in place of a long chain of terms."
        raise ModelError("an expression is nested too deeply", hint=hint) from None


@dataclass
class Origin:
    """What a posterior needs in order to draw and to go on. `before` is the state from which it went on itself."""

    program: Program
    data: Data
    before: State | None = None
    _states: list[State] | None = None

    def sample(self, posterior: Posterior, count: int, rng: Any, query: Any) -> dict[str, Array]:
        wanted = list(posterior) if query is None else [query] if isinstance(query, str) else list(query)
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
            self._states = states
        return self._states

    def legacy(self, posterior: Posterior) -> Legacy:
        statements = tuple(statement.text for statement in self.program.names.statements)
        weights = tuple(float(weight) for weight, _ in leaves(posterior))
        return Legacy(statements, self.program.request.factorize, weights, tuple(self.states(posterior)))

    def predict(self, posterior: Posterior, data: Any, options: dict[str, Any]) -> Posterior:
        return prediction(self.program.names, self.legacy(posterior), posterior, data, options)


def prediction(names: Names, legacy: Legacy, posterior: Posterior, data: Any, options: dict[str, Any]) -> Posterior:
    query = options.pop("query", None)
    query = query if query is None else (query,) if isinstance(query, str) else tuple(query)
    request, data = Request(query=query, factorize=legacy.factorize, online=True), Data.of(data)
    if is_mixed := len(legacy.states) > 1:  # each part draws numbers of its own
        options["rng"] = np.random.default_rng(Options().but(options).rng)
    pairs = zip(legacy.states, legacy.weights, strict=True)
    parts = [following(names, request, state, data, False, options, weight) for state, weight in pairs]
    predicted = _mixed(legacy.weights, parts) if is_mixed else parts[0]
    predicted.approximations = list(dict.fromkeys([*posterior.approximations, *predicted.approximations]))
    predicted.converged &= posterior.converged
    return predicted


def _run_partitioned(program: Program, data: Data, options: dict[str, Any]) -> Any:
    interface: Any = program.interface
    result, none = interface.solve(data, options)
    if isinstance(result, Posterior):
        result.origin = SharedOrigin(program, none)
    return result


class SharedOrigin(Origin):
    """That of a run on partitions. It has their shared unknowns, and none of their rows."""

    def sample(self, posterior: Posterior, count: int, rng: Any, query: Any) -> dict[str, Array]:
        local = self._partitioning("sample").local
        shared = [name for name in posterior if name not in local]
        if asked := local.intersection([query] if isinstance(query, str) else query or ()):
            raise Error(f"sample draws what the partitions share, and {min(asked)} stays with them")
        return super().sample(posterior, count, rng, shared if query is None else query)

    def legacy(self, posterior: Posterior) -> Legacy:
        rows, growth = self._partitioning("predict").rows, growth_of(self.program.compiled.model)
        if growth.axes != {rows}:
            raise Error(f"predict can only add rows along {rows} after a run on partitions; {_WITH_GAPS}")
        return super().legacy(posterior)

    def _partitioning(self, call: str) -> Partitioning:
        cut = self.program.compiled.partitioning
        assert cut
        if cut.apart:
            raise Error(f"{call} needs the rows, which stay with their partitions; {_WITH_GAPS}")
        return cut


class MixedOrigin:
    """That of a prediction from a grid, whose parts have origins of their own."""

    def sample(self, posterior: Posterior, count: int, rng: Any, query: Any) -> dict[str, Array]:
        assert posterior.parts
        draws.require_count(count)
        (weights, parts), rng = posterior.parts, np.random.default_rng(Options().but({"rng": rng}).rng)
        shares, order = rng.multinomial(count, weights), rng.permutation(count)
        found = [part.sample(share, rng, query) for part, share in zip(parts, shares, strict=True) if share]
        return {name: np.concatenate([each[name] for each in found])[order] for name in found[0]}

    def predict(self, posterior: Posterior, data: Any, options: dict[str, Any]) -> Posterior:
        assert posterior.parts
        predicted = _mixed(posterior.parts[0], [part.predict(data, **options) for part in posterior.parts[1]])
        predicted.approximations = list(dict.fromkeys([*posterior.approximations, *predicted.approximations]))
        return predicted


def _mixed(weights: Any, parts: Sequence[Posterior]) -> Posterior:
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights) + [part.log_evidence for part in parts]
    mixed = mixture(softmax(log_weights), parts)
    mixed.log_evidence, mixed.origin = float(logsumexp(log_weights)), MixedOrigin()
    return mixed


def following(
    names: Names,
    request: Request,
    state: State,
    new: Data,
    constrains: bool,
    options: Mapping[str, Any],
    share: float = 1.0,
) -> Posterior:
    """The posterior of new data, given a state, which may be a `share` of a mixture."""
    if not constrains and (drawn := forecast(names, state, new, request.query, options, share)) is not None:
        return drawn
    posterior, program, data, state = sequel.go_on(names, state, new, request, constrains, options, program_for)
    posterior.origin = Origin(program, data, state)
    return posterior
