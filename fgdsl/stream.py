"""Online inference, batch by batch."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import numpy as np

from fgdsl.compiler.semantics.continuation import growth_of
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.request import Request
from fgdsl.compiler.semantics.signature import signature_of
from fgdsl.errors import DataError, ModelError, OptionError
from fgdsl.files.text import PathLike
from fgdsl.fitting.mixing import leaves
from fgdsl.message_types import Mixture, Particles
from fgdsl.online import storage
from fgdsl.online.appending import as_rows, unused
from fgdsl.online.shortcuts.batches import Batch, arranged, bare
from fgdsl.online.shortcuts.plans import Shortcuts
from fgdsl.online.state import RECORDS, State, require_steps
from fgdsl.origins.run import following
from fgdsl.program import Program, program_for
from fgdsl.runtime.columns import Column, Data
from fgdsl.runtime.options import Options, query_of
from fgdsl.runtime.results import Posterior

_OPTIONS = ("tol", "max_iterations", "damping", "ep", "rng", "progress")
_KINDS = {kind.__name__: kind for kind in (Mixture, Particles)}
WHOLE_RUNS = 4  # the first batches, for so few of which no plan is worth keeping


class Stream:
    """Each batch goes on from the belief that the earlier ones left.

    `log_evidence`, `exact` and `converged` are those of them all.
    """

    def __init__(self, names: Names, constants: Data, request: Request, options: Mapping[str, Any]) -> None:
        for name in (name for name in options if name not in _OPTIONS):
            hint = "; learn with infer, and give its params as constants" * (name == "learn")
            raise OptionError(
                f"a stream takes factorize, messages, resume, {', '.join(_OPTIONS)}, and not {name}{hint}"
            )
        if not all(isinstance(kind, Mixture | Particles) for _, kind in request.messages):
            raise OptionError("a stream's messages can be only fgdsl.Mixture() or fgdsl.Particles()")
        Options().but(dict(options))
        self._names, self._request, self._options = names, request, dict(options)
        self._constants = {n: replace(constants[n], values=constants[n].values.copy()) for n in constants.names}
        self._held: State | Shortcuts | None = None
        self.log_evidence, self.batches = 0.0, 0
        self.exact = self.converged = True

    def update(self, batch: Any) -> Posterior:
        """The posterior given all batches so far. Along the appended axes it holds only the new elements."""
        held, small, posterior = self._held, None, None
        if isinstance(held, Shortcuts):
            small = bare(held.now, batch) or arranged(self._names, held.now, batch := Data.of(batch))
            posterior = held.update(small) if small else None
        if posterior is None:
            posterior = self._by_whole_run(Data.of(batch), small)
            self._inherit(posterior)
            self.exact, self.converged = posterior.exact, posterior.converged
        elif not (self.exact and self.converged):
            self._inherit(posterior)
        if small and type(batch) is Data:
            posterior.ignored = unused(self._names, small.before.setting.state, batch)
        self.log_evidence, self.batches = self.log_evidence + posterior.log_evidence, self.batches + 1
        return posterior

    def _inherit(self, posterior: Posterior) -> Posterior:
        """It is no better than the belief from which it went on."""
        posterior.converged &= self.converged
        if posterior.exact and not self.exact:
            posterior.approximations = ["The belief that earlier batches left is approximate."]
        return posterior

    def _by_whole_run(self, batch: Data, small: Batch | None) -> Posterior:
        posterior, state = self._run(self._state, batch)
        if isinstance(self._held, Shortcuts) and posterior.exact:
            followed = self._held.follow(batch, small, posterior, state)
            if followed is not None:
                return followed
        self._hold(state, self.batches + 1 >= WHOLE_RUNS and posterior.exact)
        return posterior

    def _hold(self, state: State | None, with_shortcuts: bool) -> None:
        self._held = state
        if state and with_shortcuts and Shortcuts.suit(state):
            self._held = Shortcuts(state, partial(self._following, constrains=True))

    @property
    def _state(self) -> State | None:
        return self._held.now.state() if isinstance(self._held, Shortcuts) else self._held

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes plans of its own."""
        return vars(self) | {"_held": self._state}

    def _run(self, before: State | None, batch: Data) -> tuple[Posterior, State]:
        posterior = self._first(batch) if before is None else self._following(before, batch, True)
        if not math.isfinite(posterior.log_evidence):
            raise DataError(
                f"this batch has log evidence {posterior.log_evidence}; look for values too large to square"
            )
        origin: Any = posterior.origin
        state = origin.states(posterior)[0]
        if posterior.parts:
            _refuse_parts(list(next(leaves(posterior))[1].node), state.growth.time is not None)
        for name in self._constants.keys() & state.along.keys():
            is_observed_again = before is None and name in batch and name in self._names.definitions
            if is_observed_again or not state.growth.axes.isdisjoint(state.along[name]):
                raise DataError(f"{name} comes batch by batch, so it cannot be a constant; pass it to update")
        return posterior, state

    def predict(self, data: Any, *, query: Any = None, **options: Any) -> Posterior:
        """As `Posterior.predict`; before the first batch, from the prior. The stream stays as it is."""
        Options().but(options)
        twin = copy.copy(self)
        twin._request, twin._options = replace(self._request, query=query_of(query)), self._options | options
        if (state := self._state) is not None:
            return self._inherit(twin._following(state, Data.of(data), False))
        if any(statement.kind == "constrain" for statement in self._names.statements):
            raise DataError("a stream of a model with constrain can predict only after its first batch")
        return twin._first(Data.of(data))

    def _first(self, batch: Data) -> Posterior:
        """By the program of `infer`, so that a stream never falls back on a poorer one."""
        constants = {name: column for name, column in self._constants.items() if name not in batch}
        data = as_rows(self._names, batch).overlaid(constants)
        signature = signature_of(self._names, data)
        program = program_for(self._names, signature, self._request).suited_to(data)
        if listed := program.request.enumerated:  # where states come with the rows, they are few only at the start
            model = program.compiled.model
            if all(growth_of(model).axes & {dim.root.name for dim in model.variables[name].dims} for name in listed):
                program = program_for(self._names, signature, replace(self._request, online=True))
        if program.compiled.is_stepwise:
            program = program_for(self._names, signature, replace(self._request, task="filter", stepwise=True))
        try:
            return program.run(data, **self._options)
        except DataError:
            _require_window(program, data)
            raise

    def _following(self, state: State, new: Data, constrains: bool) -> Posterior:
        request = replace(self._request, online=True)
        return following(program_for, self._names, request, state, new, constrains, self._options)

    def save(self, path: PathLike) -> None:
        """All or nothing is written. `model.stream(resume=path)` goes on from there."""
        parts: dict[str, Any] = {"model": self._text(), "constants": self._constants, "state": self._state}
        parts |= {"log_evidence": self.log_evidence, "batches": self.batches}
        messages = [(name, type(kind).__name__, *astuple(kind)) for name, kind in self._request.messages]
        storage.save(path, "stream", parts, exact=self.exact, converged=self.converged, messages=messages)

    def resume(self, path: PathLike) -> Stream:
        parts = storage.load(path, "stream", RECORDS)
        if parts["model"] != self._text():
            raise DataError(f"{path} was saved by a stream of another model")
        state, constants, asked = parts["state"], parts["constants"], self._request.messages
        messages = (
            tuple((n, _KINDS[kind](size)) for n, kind, size in parts["messages"]) if "messages" in parts else asked
        )
        if state and asked and dict(asked) != dict(messages):
            raise OptionError(f"{path} was saved with messages={dict(messages)}, which a stream cannot change")
        for name, given in self._constants.items() if state else ():
            if not any(_are_equal(given, own[name]) for own in (constants, state.columns) if name in own):
                raise DataError(f"{path} was not saved with this {name}; to replace a constant, pass it to update")
        self._constants = constants if state else constants | self._constants
        self._request = replace(self._request, messages=asked or messages)
        self.log_evidence, self.batches = parts["log_evidence"], parts["batches"]
        self.exact, self.converged = parts.get("exact", True), parts.get("converged", True)
        self._hold(state, self.batches >= WHOLE_RUNS)
        return self

    def _text(self) -> list[str]:
        return sorted("".join(statement.text.split()) for statement in self._names.statements)


def _require_window(program: Program, data: Data) -> None:
    with suppress(ModelError):
        growth = growth_of(program.compiled.model)
        for field in (f for f in program.interface.fields if growth.time in f.axes and f.name in data):
            if data[field.name].rank == len(field.axes):
                require_steps(growth, data[field.name].values.shape[field.axes.index(str(growth.time))])


def _are_equal(one: Column, other: Column) -> bool:
    has_floats = one.values.dtype.kind == other.values.dtype.kind == "f"
    return np.array_equal(one.values, other.values, equal_nan=has_floats)


def _refuse_parts(names: list[str], has_chain: bool) -> None:
    """A grid that suits the first batch is too coarse for later ones, and to refine it takes the old data."""
    listed, drawn = " and ".join(names), ", ".join(f'"{name}": fgdsl.Particles()' for name in names)
    ways = [
        f"Give {listed} in the constants, for example as infer finds on a first stretch of the data.",
        *[f"Or carry it as particles, by messages={{{drawn}}}."] * has_chain,
        f"Or try factorize={names}: variational messages can be carried, but are too certain.",
        "Or keep the data, and call infer on all of it.",
    ]
    message = f"this model needs a run for each value of {listed}, which a stream cannot carry"
    raise ModelError(message, hint="\n".join(ways))
