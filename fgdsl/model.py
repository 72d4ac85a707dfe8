"""A parsed model, and the ways to run it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from fgdsl.compiler.semantics.coverage import check_definitions
from fgdsl.compiler.semantics.names import Names, resolve
from fgdsl.compiler.semantics.request import Request
from fgdsl.compiler.semantics.signature import signature_of
from fgdsl.compiler.syntax import networks, parser
from fgdsl.compiler.syntax.tree import Statement
from fgdsl.draws import simulate
from fgdsl.errors import DataError, ModelError, OptionError
from fgdsl.files import bif, uai
from fgdsl.files.networks import Network
from fgdsl.files.text import PathLike, read_text
from fgdsl.message_types import MessageType
from fgdsl.partitions import pools
from fgdsl.program import Program, program_for, within_limits
from fgdsl.runtime.binding import refuse_slips
from fgdsl.runtime.columns import Data
from fgdsl.runtime.options import Options
from fgdsl.runtime.results import Mode, Posterior
from fgdsl.stream import Stream

_SHAPING = ("query", "factorize", "learn", "messages", "method")  # the options on which the source depends

Selection = str | Iterable[str] | None


class Model:
    """Every method takes the data, and these keywords:

    query           the variables to return; by default all that are not wholly observed
    factorize       variables whose elements are treated as independent, in place of a joint treatment
    learn           inputs to fit by maximum evidence, from their values in the data
    messages        a message type for some variables, such as {"tau": fgdsl.Grid()}
    method          "gibbs" to sample, with so many `chains` (4) and `draws` (1000)
    tol             the error at which a loop stops, in posterior standard deviations (1e-6)
    max_iterations  the most sweeps of a loop (200), or of a fit (2000)
    damping         the share of an old message that is kept; by default it adapts
    ep              "auto", "robust" or "plain": how far EP sites may widen a belief
    rng             the seed of a fit's starts (0)
    progress        whether to count sweeps on the screen; by default on long runs in a terminal or notebook
    """

    def __init__(self, statements: Sequence[Statement]) -> None:
        with within_limits():
            self._names = resolve(statements)
            check_definitions(self._names, None)

    def infer(self, data: Any = None, **options: Any) -> Posterior:
        """The posterior of each variable, and the evidence."""
        return self._run("infer", data, options)

    def filter(self, data: Any = None, **options: Any) -> Posterior:
        """A chain's states, each given only the observations up to its own step."""
        return self._run("filter", data, options)

    def most_probable(self, data: Any = None, **options: Any) -> Mode:
        """The jointly most probable values."""
        return self._run("most_probable", data, options)

    def compile(
        self,
        data: Any = None,
        *,
        task: str = "infer",
        query: Selection = None,
        factorize: Selection = None,
        learn: Selection = None,
        messages: Mapping[str, MessageType] | None = None,
        method: str = "messages",
        **options: Any,
    ) -> Program:
        """The program of `infer`, `filter` or `most_probable` for data of this kind. Options become its defaults."""
        data, settings = Data.of(data), Options().but(options)
        if isinstance(settings.rng, np.random.Generator):
            raise OptionError("a program keeps its options as text, so compile takes a seed as rng")
        defaults = tuple((name, _plain(getattr(settings, name))) for name in sorted(options))
        names, wanted = self._names_for(data), None if query is None else _names(query)
        request = Request(task, wanted, _names(factorize), _names(learn), _types(messages), method)
        if unset := [name for name in request.learn if name in names.inputs and name not in data]:
            raise DataError(f"learn needs a starting value for {', '.join(unset)} in the data")
        signature = signature_of(names, pools.outlined(data, names.definitions))
        try:
            program = program_for(names, signature, request, defaults)
        except ModelError:  # a misspelled name is the likelier cause
            known = {entry.name for entry in signature}
            refuse_slips(
                [name for name in data.names if name not in known], list(names.definitions.keys() - known), True
            )
            raise
        program.interface.ignored(data)
        return program.suited_to(data)

    def simulate(
        self, data: Any = None, *, query: Selection = None, rng: Any = 0, draws: int | None = None
    ) -> dict[str, Any]:
        """One draw of each variable from the model, or so many along a first axis. What the data gives stays."""
        data, settings = Data.of(data), Options().but({"rng": rng})
        names, wanted = self._names_for(data), None if query is None else _names(query)
        with within_limits():
            found = simulate(names, data, wanted, 1 if draws is None else draws, np.random.default_rng(settings.rng))
        return found if draws is not None else {name: values[0] for name, values in found.items()}

    def stream(
        self,
        constants: Any = None,
        *,
        factorize: Selection = None,
        messages: Mapping[str, MessageType] | None = None,
        resume: PathLike | None = None,
        **options: Any,
    ) -> Stream:
        """Online inference. `constants` holds what no batch changes; or `resume` names a stream's saved file."""
        request = Request(factorize=_names(factorize), messages=_types(messages))
        stream = Stream(self._names, Data.of(constants), request, options)
        return stream if resume is None else stream.resume(resume)

    def draw(self, path: PathLike | None = None, style: str = "forney", data: Any = None) -> Any:
        """A picture of the graph. With data, it shows what is observed and the order of the messages."""
        if data is not None:
            return self.compile(data).draw(path, style)
        return import_module("fgdsl.display.drawing").draw(self._names, path, style)

    def _repr_html_(self) -> str:
        return import_module("fgdsl.display.notebook").model_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._names.statements,)

    def _run(self, task: str, data: Any, options: dict[str, Any]) -> Any:
        data = Data.of(data)
        if options.get("learn") and (task != "infer" or options.get("method") == "gibbs"):
            fitted = self.infer(data, **(options | {"query": (), "method": "messages"}))
            result = self._run(task, data.including(fitted.params), options | {"learn": None})
            result.params, result.history, result.remarks = fitted.params, fitted.history, fitted.remarks
            result.converged &= fitted.converged
            return result
        shaping = {name: options.pop(name) for name in _SHAPING if name in options}
        Options().but(options)
        return self.compile(data, task=task, **shaping).run(data, **options)

    def _names_for(self, data: Data) -> Names:
        return self._names

    def __repr__(self) -> str:
        return "\n".join(statement.text for statement in self._names.statements)


class NetworkModel(Model):
    """A network from a file. Evidence given as columns repeats it over rows."""

    def __init__(self, network: Network) -> None:
        super().__init__(networks.statements(network, plated=False))
        self._network = network
        self._over_rows: Names | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._network,)

    def _names_for(self, data: Data) -> Names:
        columns = [data[name] for name in data.names if name in self._network.states and data[name].rank]
        if not columns:
            return self._names
        data.repeat(self._network.states, len(columns[0].values))
        self._over_rows = self._over_rows or resolve(networks.statements(self._network, plated=True))
        return self._over_rows


def parse(text: str, file: str = "<model>") -> Model:
    """A model from its text. `file` names it in errors."""
    if not isinstance(text, str):
        raise ModelError(f"parse takes a model's text, not a {type(text).__name__}", hint="To open a file, use load.")
    with within_limits():
        return Model(parser.parse(text, file))


def load(path: PathLike) -> Model:
    """A model from a `.fg` file, or a network from a `.bif` or `.uai` file."""
    text, reader = read_text(path, ModelError), {".bif": bif, ".uai": uai}.get(Path(path).suffix.lower())
    return NetworkModel(reader.parse(text, str(path))) if reader else parse(text, str(path))


def _names(selection: Selection) -> tuple[str, ...]:
    if not isinstance(selection, Iterable | None):
        raise OptionError(f"query, factorize and learn take names, not {selection!r}")
    names = [selection] if isinstance(selection, str) else () if selection is None else selection
    return tuple(dict.fromkeys(map(str, names)))


def _types(messages: Mapping[str, MessageType] | None) -> tuple[tuple[str, MessageType], ...]:
    if not isinstance(messages or {}, Mapping) or not all(
        isinstance(kind, MessageType) for kind in (messages or {}).values()
    ):
        raise OptionError('messages takes a message type for each name, as in {"tau": fgdsl.Grid()}')
    return tuple((messages or {}).items())


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value
