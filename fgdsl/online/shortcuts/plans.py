"""Updates of a stream by plans that are kept from batch to batch.

A whole run on one batch teaches the plan for all batches of its kind, if its program is one small, exact region.
Whatever is in doubt, and every error, is left to a whole run.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np

from fgdsl.arrays import Array, Integers
from fgdsl.compiler.semantics.model import TypedModel
from fgdsl.errors import Error
from fgdsl.online.blocks import DiscreteBlock, GaussianBlock
from fgdsl.online.shortcuts.batches import Batch, Moment, Setting
from fgdsl.online.shortcuts.residual import Residual, Unfit
from fgdsl.online.state import State
from fgdsl.runtime import fields
from fgdsl.runtime.axes import Extent, Lengths
from fgdsl.runtime.binding import bind
from fgdsl.runtime.columns import Column, Data
from fgdsl.runtime.results import Posterior

MOST_KINDS = 64  # of batch, that a stream remembers
_REGIONS = {GaussianBlock: "small_gaussian", DiscreteBlock: "small_discrete"}  # imported on first use, as Numba is slow
_REAL, _FLOAT = (fields.Input, fields.Observed), np.dtype(float)

Run = Callable[[State, Data], Posterior]


class Shortcuts:
    """A stream's state, and the plans by which it can go on. `run` makes a whole run."""

    def __init__(self, state: State, run: Run) -> None:
        self.now, self._run = Moment.of(Setting.of(state), state), run
        self._plans: dict[Hashable, Plan | None] = {}

    @staticmethod
    def suit(state: State) -> bool:
        axes, blocks = state.growth.axes, state.blocks
        is_appended_once = all(sum(axis in axes for axis in own) <= 1 for own in state.along.values())
        return len(axes) == len(blocks) == 1 and type(blocks[0]) in _REGIONS and blocks[0].is_exact and is_appended_once

    def update(self, batch: Batch) -> Posterior | None:
        """The posterior after this batch, or None and no change."""
        kind, before, _, columns, steps, clock, _ = batch
        if before.setting is not self.now.setting:  # the old plans hold a constant that it replaces
            self.now, self._plans = before, {}
        if (plan := self._plans.get(kind)) is None:
            return None
        try:
            log_evidence, belief, found = plan.advance(before, columns)
        except (Error, Unfit):
            return None
        if not math.isfinite(log_evidence):
            return None
        self.now = Moment(before.setting, columns, belief, before.elapsed + steps, clock)
        return Deferred(log_evidence, (plan, found, batch, self._run))

    def follow(self, data: Data, batch: Batch | None, posterior: Posterior, after: State) -> Posterior | None:
        """Go where a whole run on this data has gone, and give its posterior. None if the plans do not hold there.

        A new plan takes even this batch, so that no digit depends on when a stream was resumed.
        """
        setting = self.now.setting
        if not setting.holds_for(after) or setting.replaced_by(data):
            return None
        if batch and batch.kind not in self._plans and len(self._plans) < MOST_KINDS:
            self._plans[batch.kind] = None
            with suppress(Unfit), np.errstate(all="ignore"):
                self._plans[batch.kind] = Plan(batch, posterior)
            if (quick := self.update(batch)) is not None:
                return quick
        self.now = Moment.of(setting, after)
        return posterior


class Plan:
    """What a run does for one kind of batch, with all that is fixed done already."""

    def __init__(self, batch: Batch, posterior: Posterior) -> None:
        if len(posterior.regions) != 1 or posterior.beliefs:
            raise Unfit
        origin: Any = posterior.origin
        setting, interface, model = batch.before.setting, origin.program.interface, origin.program.compiled.model
        parameters = list(inspect.signature(interface.function).parameters)
        taken = zip(parameters, (f for f in interface.fields if not isinstance(f, fields.Range)), strict=False)
        varying = {parameter: field for parameter, field in taken if field.name in setting.varying}
        read = set().union(*(relation.reads for relation in model.relations))  # there a gap is one more unknown
        if any(
            isinstance(f, fields.Ragged) or (getattr(f, "gaps", False) and f.name in read) for f in varying.values()
        ):
            raise Unfit
        if any(f.name in setting.tails and f.name not in batch.given for f in varying.values()):
            raise Unfit
        self._axes = {name: extent.as_axis() for name, extent in posterior.lengths.items()}
        arrays, lengths = bind(interface.fields, self._axes, origin.data)
        arguments = dict(zip(parameters, (*arrays, lengths), strict=False))
        residual = Residual(origin.program.source, interface.function, arguments, varying, setting.axis)
        self.along = {}  # of each answer, with the place of the appended axis
        for name in residual.asked:
            along = posterior[name].along
            place = next((number for number, each in enumerate(along) if each.name == setting.axis), None)
            if place is None or setting.state.clocks:
                self.along[name] = along, place
        block, asked = setting.state.blocks[0], {name: (residual.asked[name], posterior[name]) for name in self.along}
        region = import_module(f"fgdsl.online.shortcuts.{_REGIONS[type(block)]}").Region
        self.region = region(residual.factors, asked, block, _moved(model, setting, batch.steps))
        self._fill, self._fields = residual.function(self.region.fills), list(varying.values())

    @np.errstate(all="ignore")
    def advance(self, before: Moment, columns: dict[str, Array]) -> tuple[float, dict[str, Array], Array]:
        """The log evidence, which is not finite if a whole run is needed; the block's new arrays; and the answers'."""
        arguments = []
        for field in self._fields:
            values = columns[field.name]
            is_decoded = type(field) in _REAL and values.dtype is _FLOAT and values.ndim
            arguments.append(values if is_decoded else self._decoded(field, values))
        log_constant = self._fill(before.elapsed - before.setting.window, *arguments)
        log_evidence, belief, found = self.region.advance(before.belief)
        return float(log_evidence + log_constant), belief, found

    def _decoded(self, field: fields.Field, values: Array) -> Any:
        """Axes have their exact lengths here, so that what would lengthen one is refused."""
        into = getattr(field, "into", None)
        return field.decode(Column(values), Lengths({into: Extent(into, self._axes[into])} if into else {}))


def _moved(model: TypedModel, setting: Setting, steps: int) -> list[Integers]:
    """The places of the block's elements at the end of a run."""
    block = setting.state.blocks[0]
    moved = [places.copy() for places in block.places]
    for name, places in zip(block.names, moved, strict=True):
        places[[n for n, dim in enumerate(model.variables[name].dims) if dim.root.name == setting.axis]] += steps
    return moved


class Deferred(Posterior):
    """It has the evidence and the plan's answers. Anything else turns it into the posterior of a whole run."""

    converged, iterations = True, 0

    def __init__(self, log_evidence: float, source: tuple[Plan, Array, Batch, Run]) -> None:
        self.log_evidence, self._source = log_evidence, source
        self._made: dict[str, Any] = {}

    @property
    def exact(self) -> bool:
        return not vars(self).get("approximations")

    def __getitem__(self, name: str) -> Any:
        plan, found, batch, _ = self._source
        if name not in plan.along:
            return self._completed()[name]
        if name not in self._made:
            along, place = plan.along[name]
            along = along if place is None else (*along[:place], batch.along, *along[place + 1 :])
            self._made[name] = plan.region.answer(name, found, along)
        return self._made[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._completed(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._completed().__reduce_ex__(protocol)

    def _completed(self) -> Posterior:
        plan, _, batch, run = self._source
        whole = run(batch.before.state(), Data.of(batch.given))
        whole.answers |= {name: self[name] for name in plan.along}
        own = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        self.__dict__, self.__class__ = vars(whole) | own, Posterior  # type: ignore[assignment]
        return self
