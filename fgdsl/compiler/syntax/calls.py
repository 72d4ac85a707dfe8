"""Matching the arguments of a distribution or function to its parameters."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fgdsl.compiler.syntax.tree import Name, Node, Subscript, split
from fgdsl.compiler.syntax.vocabulary import DISTRIBUTIONS, FUNCTIONS, SPREADS
from fgdsl.errors import ModelError, Span, closest


class Argument(NamedTuple):
    keyword: str | None
    value: Node
    span: Span


_DEVIATION = re.compile(r"(sigma|sd|σ)(_(?!sq|2)\w+)?")
_RESPELLINGS = {
    "max": "Write ifelse(a > b, a, b).",
    "min": "Write ifelse(a < b, a, b).",
    "Exponential": "Write Gamma(shape=1, rate=...).",
    "Uniform": "Write Beta(1, 1) for the numbers from 0 to 1, or v in 0:K for whole numbers.",
}


def _suggestion(word: str, choices: Iterable[str]) -> str:
    if word in _RESPELLINGS:
        return _RESPELLINGS[word]
    match = closest(word, choices)
    return f"Did you mean {match}?" if match else f"Choose from {', '.join(sorted(choices))}."


def function_arguments(name: str, arguments: Sequence[Argument], span: Span) -> tuple[Node, ...]:
    if name in DISTRIBUTIONS:
        hint = f"Give it a statement of its own, such as v ~ {name}(...), and use v here."
        raise ModelError(f"{name} is a distribution, not a function", span, hint)
    if name not in FUNCTIONS:
        raise ModelError(f"there is no function {name}", span, _suggestion(name, FUNCTIONS))
    least, most = FUNCTIONS[name]
    if not least <= len(arguments) <= most:
        expected = least if len(arguments) < least else most
        raise ModelError(f"{name} takes {expected} argument{'s' * (expected > 1)}, not {len(arguments)}", span)
    for argument in arguments:
        if argument.keyword:
            raise ModelError(f"{name} takes no named arguments", argument.span)
    return tuple(argument.value for argument in arguments)


def distribution_arguments(name: str, arguments: Sequence[Argument], span: Span) -> dict[str, Node]:
    """The arguments by parameter name, in the parameters' order."""
    if name not in DISTRIBUTIONS:
        hint = "Write = for a deterministic relation." if name in FUNCTIONS else _suggestion(name, DISTRIBUTIONS)
        raise ModelError(f"there is no distribution {name}", span, hint)
    distribution = DISTRIBUTIONS[name]
    parameters = list(distribution.parameters)
    usage = f"Write {name}({', '.join(p + '=...' * distribution.by_name for p in parameters)})."
    if name == "Normal":
        usage = "Write Normal(mean, var=...), with sd= or precision= as alternatives to var=."
        parameters[1] = next((a.keyword for a in arguments if a.keyword and a.keyword in SPREADS), "var")

    given: dict[str, Node] = {}
    for position, argument in enumerate(arguments):
        if argument.keyword is None and distribution.by_name:
            raise ModelError(f"name the parameters of {name}, since conventions differ", argument.span, usage)
        if argument.keyword is None and position >= len(parameters):
            raise ModelError(f"too many arguments for {name}", argument.span, usage)
        parameter = argument.keyword or parameters[position]
        if parameter in given or (name == "Normal" and parameter in SPREADS and parameter not in parameters):
            raise ModelError(f"{parameter} repeats an earlier argument of {name}", argument.span, usage)
        if parameter not in parameters:
            raise ModelError(f"{name} has no parameter {parameter}", argument.span, usage)
        if parameter == "var" and argument.keyword is None:
            _refuse_deviation(argument)
        given[parameter] = argument.value
    for parameter in parameters:
        if parameter not in given:
            raise ModelError(f"{name} needs its parameter {parameter}", span, usage)
    return {parameter: given[parameter] for parameter in parameters}


def _refuse_deviation(argument: Argument) -> None:
    if isinstance(argument.value, Name | Subscript) and _DEVIATION.fullmatch(split(argument.value)[0]):
        text = argument.span.excerpt
        raise ModelError(
            f"the second argument of Normal is a variance, but {text} sounds like a standard deviation",
            argument.span,
            f"Write sd={text} for a standard deviation, or var={text} for a variance.",
        )
