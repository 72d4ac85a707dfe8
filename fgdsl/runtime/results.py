"""What a program returns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from fgdsl.arrays import Array, Floats, Integers, largest
from fgdsl.errors import Error, InferenceError, OptionError, closest
from fgdsl.runtime import report
from fgdsl.runtime.axes import Along, Lengths
from fgdsl.runtime.beliefs import Discrete, Real
from fgdsl.runtime.options import query_of

__all__ = ["Discrete", "Mode", "Posterior", "Real", "chosen"]

T = TypeVar("T")


class Run(Protocol):
    """A solved region, or a loop."""

    @property
    def converged(self) -> bool: ...
    @property
    def iterations(self) -> int: ...
    @property
    def approximations(self) -> Sequence[str]: ...


class Origin(Protocol):
    """The program and data behind a posterior."""

    def sample(self, posterior: Posterior, count: int, rng: Any, query: Sequence[str] | None) -> dict[str, Array]: ...
    def predict(self, posterior: Posterior, data: Any, options: dict[str, Any]) -> Posterior: ...
    def legacy(self, posterior: Posterior) -> Any:
        """What a saved result keeps in order to predict. An Error tells why there is none."""


class Result(Mapping[str, T], Generic[T]):
    """Answers by variable, with an account of how they were reached."""

    def __init__(
        self,
        answers: dict[str, T],
        runs: Sequence[Run] = (),
        plans: Sequence[Any] = (),
        notes: Sequence[str] = (),
        normalised: bool = True,
    ) -> None:
        self.answers = answers
        self.converged = all(run.converged for run in runs)
        self.iterations = max((run.iterations for run in runs), default=0)
        self.approximations = list(dict.fromkeys([*(note for run in runs for note in run.approximations), *notes]))
        self.back_ends: list[str] = [plan.summary for plan in plans]
        self.regions: list[tuple[Any, Any]] = list(zip(plans, runs, strict=False))
        self.normalised = normalised  # if not, `factor` or a bare `in` leaves the model's total weight unknown
        self.lengths = Lengths()
        self.observed: list[str] = []
        self.observations: dict[str, Array] = {}  # or, with constraints alone, who met whom
        self.ignored: list[str] = []
        self.params: dict[str, Any] = {}  # the learned inputs
        self.history: list[float] = []  # the objective of a fit, at the start and after each iteration
        # What a fit left collapsed, unused or in doubt.
        self.remarks: list[str] = [remark for run in runs for remark in getattr(run, "remarks", ())]
        self.effective_sample_size: Array | None = None  # of a particle filter, at each step

    @property
    def exact(self) -> bool:
        return not self.approximations

    def __getitem__(self, name: str) -> T:
        name = str(name)
        if name not in self.answers:
            match = closest(name, self.answers)
            hint = (
                f"did you mean {match!r}?" if match else f"it holds {', '.join(list(self.answers)[:20]) or 'nothing'}"
            )
            raise KeyError(f"{name!r} is {'wholly observed' if name in self.observed else 'not in the result'}; {hint}")
        return self.answers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.answers)

    def __len__(self) -> int:
        return len(self.answers)

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __copy__(self) -> Any:
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        return other

    def __getstate__(self) -> dict[str, Any]:
        """Without the solved regions."""
        return self.__dict__ | {"regions": [], "parts": None, "origin": None, "beliefs": {}}

    def to_frame(self, name: str | None = None, level: float = 0.95) -> Any:
        """A pandas DataFrame with a row for each element."""
        return self._display("frames").to_frame(self, name, level)

    def save(self, path: Any) -> None:
        """Write it whole or not at all. `fgdsl.load_result` opens it."""
        import_module("fgdsl.saved").save_result(self, path)

    def plot(self, name: str | None = None, ax: Any = None) -> Any:
        return self._display("plots").plot(self, name, ax)

    def _repr_html_(self) -> str:
        return self._display("notebook").result_html(self)

    @staticmethod
    def _display(part: str) -> Any:
        return import_module(f"fgdsl.display.{part}")

    def _learned(self) -> list[str]:
        return ["learned:", *report.values(self.params)] if self.params else []

    def _account(self, quantity: str, value: float | None) -> list[str]:
        progress = f", {'converged' if self.converged else 'NOT converged'} after {self.iterations} iterations"
        total = (
            ""
            if value is None
            else f"{quantity} {round(value, 12) + 0:.6g}{' (not normalised)' * (not self.normalised)}; "
        )
        return [
            f"{total}{'exact' if self.exact else 'approximate'}{progress * bool(self.iterations)}",
            *self.approximations,
            *self.remarks,
            *[f"observed: {report.listed(self.observed)}"] * bool(self.observed),
            *[f"ignored: {report.listed(self.ignored)}"] * bool(self.ignored),
        ]


class Posterior(Result[Any]):
    """A `Real` or a `Discrete` belief for each variable of the query."""

    def __init__(self, beliefs: dict[str, Real | Discrete], log_evidence: float, **account: Any) -> None:
        super().__init__(beliefs, **account)
        self.log_evidence = float(log_evidence)
        self.parts: tuple[Floats, Sequence[Posterior]] | None = None  # of a mixture: the weights, and the posteriors
        self.gridded: list[str] = []
        self.node: dict[str, Any] = {}  # of a part: the values of what is gridded or enumerated
        self.codes: dict[str, Integers] = {}  # and the latter's state numbers
        self.beliefs: dict[str, Any] = {}  # in the conjugate parameters
        self.origin: Origin | None = None
        self.draws: dict[str, Array] = {}  # after Gibbs sampling: (chains, draws, ...)
        for name, belief in beliefs.items():
            if isinstance(belief, Real) and (math.isnan(largest(belief.mean)) or math.isnan(largest(belief.var))):
                raise InferenceError(f"{name} has no defined mean and variance; look for values too large to square")
        if math.isnan(self.log_evidence):
            raise InferenceError("the evidence is undefined; look for values too large to square")

    def sample(self, count: int, rng: Any = 0, query: str | Sequence[str] | None = None) -> dict[str, Array]:
        """Joint draws of each variable, along a first axis."""
        query = query_of(query)
        for name in query or ():
            try:
                self[name]
            except KeyError as error:
                raise OptionError(f"sample cannot draw it: {error.args[0]}") from None
        return self._origin("sample").sample(self, count, rng, query)

    def predict(self, data: Any, **options: Any) -> Posterior:
        """The beliefs in new rows, or in a chain's next steps, with no refit."""
        return self._origin("predict").predict(self, data, options)

    def _origin(self, call: str) -> Origin:
        if self.origin is None:
            raise Error(f"{call} needs the model, so it is only for the results of model.infer and program.run")
        return self.origin

    def coded_draws(self, name: str) -> Array:
        """The draws of all chains together, with numbers for states."""
        pooled, belief = np.concatenate(self.draws[name]), self[name]
        return (
            (pooled[..., None] == np.array(belief.states)).argmax(axis=-1) if isinstance(belief, Discrete) else pooled
        )

    def to_arviz(self, draws: int = 1000, rng: Any = 0) -> Any:
        return self._display("frames").to_arviz(self, draws, rng)

    def __repr__(self) -> str:
        return "\n".join(
            [*report.beliefs(self.answers), *self._learned(), *self._account("log evidence", self.log_evidence)]
        )


class MaxMarginals(Mapping[str, Floats]):
    """Each is computed on first use."""

    def __init__(self, makers: Mapping[str, Callable[[], Floats]]) -> None:
        self._makers = makers
        self._made: dict[str, Floats] = {}

    def __getitem__(self, name: str) -> Floats:
        if name not in self._makers:
            raise KeyError(f"{name} has no max-marginals; only discrete variables that one region solves have them")
        if name not in self._made:
            self._made[name] = self._makers[name]()
        return self._made[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Mode(Result[Array]):
    """The most probable value of each variable. `max_marginals` are log weights, computed on first use."""

    def __init__(
        self,
        values: dict[str, Array],
        log_joint: float,
        max_marginals: dict[str, Callable[[], Floats]],
        axes: dict[str, Sequence[Along]],
        **account: Any,
    ) -> None:
        super().__init__({name: np.asarray(value)[()] for name, value in values.items()}, **account)
        self.log_joint, self.axes = float(log_joint), axes
        self.max_marginals: Mapping[str, Floats] = MaxMarginals(max_marginals)

    def __repr__(self) -> str:
        return "\n".join([*report.values(self.answers), *self._learned(), *self._account("log joint", self.log_joint)])


def chosen(codes: Integers, states: Sequence[Any]) -> Array:
    """The states with these numbers."""
    return codes if list(states) == list(range(len(states))) else np.array(states)[codes]
