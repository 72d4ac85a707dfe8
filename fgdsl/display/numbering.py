"""Which steps of a schedule are messages, and where in the graph each one travels."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from fgdsl.compiler.driver import Compiled
from fgdsl.display.sketch import Factor

_MEANINGS = {  # by the last word of a step's name
    "given": "the factor that defines {}",
    "log_weights": "the prior of {}",
    "seen": "the likelihood of {}",
    "table": "the factor as a table of weights",
    "from": "the message to {}",
    "cavity": "the belief without this factor",
    "tilted": "the cavity times the factor, matched by a Gaussian",
    "mean": "the belief that the factor reads",
    "message": "the variational message",
    "forward": "the message to {}",
    "belief": "the prediction of {}",
}
_MESSAGE = re.compile(rf"(.+?)_({'|'.join(_MEANINGS)})(?:(?<=from)_.+|_\d+)?")
_SOLUTION = re.compile(r"\w*plan\w*\.\w+\(options|\w*loop\w*\.belief$")


@dataclass(frozen=True)
class Message:
    """With no `factor`, it is all the messages within a region, which is solved jointly."""

    number: int
    legend: str
    repeated: bool
    factor: Factor | None = None
    on_target: bool = False
    parents: Collection[str] = ()  # or else it is on the edges of these variables, which the factor reads
    forward: bool = False  # from what is read to what is defined


def messages(compiled: Compiled, factors: Sequence[Factor]) -> Iterator[Message]:
    """Numbered as `fgdsl explain` numbers them. Steps that only check or arrange data are left out."""
    schedule, variables = compiled.schedule, compiled.model.variables
    by_statement: dict[object, Factor] = {factor.statement.span: factor for factor in factors}
    by_name = {factor.statement.name: factor for factor in factors}
    steps = (entry for item in (*schedule.constants, *schedule.body) for entry in item.flat(0))
    for number, (step, depth) in enumerate(steps, 1):
        if step.names and _SOLUTION.match(step.code):
            yield Message(number, f"{step.names[0]}: all messages within the region, solved jointly", depth > 0)
        elif step.names and (match := _MESSAGE.fullmatch(step.names[0])):
            name, role = match[1], match[2]
            factor = by_name.get(name) if role == "forward" else by_statement.get(getattr(step.heading, "span", None))
            if factor is None:
                continue
            legend = f"{step.names[0]}: {_MEANINGS[role].format(name)}"
            message = partial(Message, number, legend, depth > 0, factor)
            defines = factor.target is not None and not variables[factor.target.name].observed
            parents = {variable.name for variable, _ in factor.parents if not variables[variable.name].observed}
            if role in ("given", "forward", "belief") or (defines and role in ("table", "log_weights")):
                yield message(on_target=True, forward=True)
            elif role in ("cavity", "mean", "tilted", "message"):
                reals = {parent for parent in parents if variables[parent].values == "real"}
                yield message(parents=reals or parents, forward=role in ("cavity", "mean"))
            elif role != "log_weights" and (reached := parents & {name} if role == "from" else parents):
                yield message(parents=reached)
