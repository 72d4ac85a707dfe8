"""Online inference, batch by batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fgdsl.compiler.semantics.continuation import Growth
from fgdsl.compiler.semantics.names import Names
from fgdsl.compiler.semantics.request import Request
from fgdsl.compiler.semantics.signature import signature_of
from fgdsl.errors import DataError, ModelError
from fgdsl.files.text import PathLike
from fgdsl.online import storage
from fgdsl.online.blocks import DiscreteBlock, GaussianBlock, ParameterBlock
from fgdsl.online.state import State
from fgdsl.program import following, program_for
from fgdsl.runtime.columns import Column, Data
from fgdsl.runtime.results import Posterior

_RECORDS = (State, Growth, Column, GaussianBlock, DiscreteBlock, ParameterBlock)


class Stream:
    """Each batch goes on from the belief that the earlier ones left. `log_evidence` is that of them all."""

    def __init__(self, names: Names, constants: Data, request: Request, options: Mapping[str, Any]) -> None:
        self._names, self._request, self._options = names, request, dict(options)
        self._constants = {name: constants[name] for name in constants.names}
        self._state: State | None = None
        self.log_evidence, self.batches = 0.0, 0

    def update(self, batch: Any) -> Posterior:
        """The posterior given all batches so far. Along the appended axes it holds only the new elements."""
        batch = Data.of(batch)
        if self._state is None:
            data = batch.overlaid({name: column for name, column in self._constants.items() if name not in batch})
            program = program_for(self._names, signature_of(self._names, data), self._request)
            posterior = program.run(data, **self._options)
        else:
            posterior = following(self._names, self._request, self._state, batch, True, self._options)
        if posterior.parts:
            hint = "Give it in the constants, or use it in a way that is conjugate to its prior."
            raise ModelError(f"a stream cannot carry the grid of {' and '.join(posterior.gridded)}", hint=hint)
        origin: Any = posterior.origin
        (self._state,) = origin.states(posterior)
        self.log_evidence, self.batches = self.log_evidence + posterior.log_evidence, self.batches + 1
        return posterior

    def predict(self, data: Any) -> Posterior:
        """As `Posterior.predict`. The stream stays as it is."""
        if self._state is None:
            raise DataError("a stream can predict only after its first batch")
        return following(self._names, self._request, self._state, Data.of(data), False, self._options)

    def save(self, path: PathLike) -> None:
        """All or nothing is written. `model.stream(resume=path)` goes on from there."""
        parts = {"model": self._text(), "constants": self._constants, "state": self._state}
        storage.save(path, "stream", parts | {"log_evidence": self.log_evidence, "batches": self.batches})

    def resume(self, path: PathLike) -> Stream:
        parts = storage.load(path, "stream", _RECORDS)
        if parts["model"] != self._text():
            raise DataError(f"{path} was saved by a stream of another model")
        self._constants, self._state = parts["constants"], parts["state"]
        self.log_evidence, self.batches = parts["log_evidence"], parts["batches"]
        return self

    def _text(self) -> list[str]:
        return sorted("".join(statement.text.split()) for statement in self._names.statements)
