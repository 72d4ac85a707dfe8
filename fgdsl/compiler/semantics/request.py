"""What a program is to compute."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from fgdsl.errors import OptionError
from fgdsl.message_types import MessageType

Kind = TypeVar("Kind", bound=MessageType)


@dataclass(frozen=True)
class Sequel:
    """How a run goes on from an earlier one."""

    rows: tuple[str, ...]
    time: str | None
    window: int
    blocks: tuple[tuple[str, ...], ...]  # the variables that are carried together
    grown: tuple[tuple[str, int, int], ...]  # the kept axes that gain elements, with their old and new lengths
    given: frozenset[str]  # the variables that the new data observes
    constrains: bool  # constraints count, as they do in an update and not in a prediction
    curved: frozenset[frozenset[str]] = frozenset()  # as in `Compiled`
    not_conjugate: frozenset[str] = frozenset()  # the parameters whose beliefs have left their priors' families

    @property
    def axes(self) -> set[str]:
        return {*self.rows, *filter(None, [self.time])}


@dataclass(frozen=True)
class Request:
    task: str = "infer"
    query: tuple[str, ...] | None = None  # by default every variable that is not wholly observed
    factorize: tuple[str, ...] = ()
    learn: tuple[str, ...] = ()
    messages: tuple[tuple[str, MessageType], ...] = ()
    method: str = "messages"
    online: bool = False  # the posterior is to be carried on, so a grid is a last resort
    sequel: Sequel | None = None
    rows: str | None = None  # the axis along which the data is partitioned
    stepwise: bool = False  # the chain is to run step by step, and to hold all that a later run needs
    enumerated: tuple[str, ...] = ()  # discrete unknowns that have few joint states in the data at hand

    def having(self, kind: type[Kind]) -> dict[str, Kind]:
        """The variables for which this message type is asked."""
        return {name: each for name, each in self.messages if isinstance(each, kind)}

    def __post_init__(self) -> None:
        if self.task not in ("infer", "filter", "most_probable"):
            raise OptionError(f'task must be "infer", "filter" or "most_probable", not {self.task!r}')
        if self.method not in ("messages", "gibbs") or (self.method == "gibbs" and self.task != "infer"):
            raise OptionError(f'method must be "messages", or "gibbs" for infer, not {self.method!r}')
