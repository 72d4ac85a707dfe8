"""What is stored of a result: its beliefs or values, the account of how they were reached, and what predicts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fgdsl.compiler.semantics.names import Names, resolve
from fgdsl.compiler.syntax import parser
from fgdsl.errors import Error
from fgdsl.files.text import PathLike
from fgdsl.online import storage
from fgdsl.online.state import RECORDS, Legacy
from fgdsl.origins.run import prediction
from fgdsl.program import program_for
from fgdsl.runtime.axes import Along
from fgdsl.runtime.beliefs import restored
from fgdsl.runtime.results import Discrete, Mode, Posterior, Real

_ACCOUNT = (
    "converged",
    "iterations",
    "approximations",
    "back_ends",
    "normalised",
    "observed",
    "ignored",
    "history",
    "remarks",
)


def save_result(result: Posterior | Mode, path: PathLike) -> None:
    content = {name: getattr(result, name) for name in _ACCOUNT}
    content["params"] = {
        name: value.to_dict()
        if hasattr(value, "to_dict") and value.ndim == 1
        else value.to_dict("index")
        if hasattr(value, "to_dict")
        else value
        for name, value in result.params.items()
    }
    if isinstance(result, Mode):
        content |= {
            "values": result.answers,
            "axes": result.axes,
            "log_joint": result.log_joint,
            "max_marginals": result.max_marginals,
        }
    else:
        content |= {
            "beliefs": {name: _plain(belief) for name, belief in result.items()},
            "log_evidence": result.log_evidence,
            "draws": result.draws,
        }
    storage.save(path, "result", content, legacy=_legacy(result))


def _legacy(result: Any) -> Legacy | str:
    """Or else why there is none."""
    if getattr(result, "origin", None) is None:
        return "it could not go on when it was saved"
    try:
        legacy: Legacy = result.origin.legacy(result)
    except Error as error:
        return str(error)
    try:
        _names(legacy.statements)
    except Error:
        return "its model is a network from a file, which is not saved with it"
    return legacy


@dataclass
class _Loaded:
    """The origin of a loaded posterior."""

    stored: Legacy | str

    def legacy(self, posterior: Posterior) -> Legacy:
        if isinstance(self.stored, str):
            raise Error(f"this loaded result cannot predict, since {self.stored}")
        return self.stored

    def sample(self, posterior: Posterior, count: int, rng: Any, query: Any) -> Any:
        raise Error("a loaded result has no joint draws; sample needs the result of model.infer or program.run")

    def predict(self, posterior: Posterior, data: Any, options: dict[str, Any]) -> Posterior:
        legacy = self.legacy(posterior)
        return prediction(program_for, _names(legacy.statements), legacy, posterior, data, options)


@lru_cache(16)
def _names(statements: tuple[str, ...]) -> Names:
    return resolve(parser.parse("\n".join(statements), "<saved model>"))


def _plain(belief: Real | Discrete) -> dict[str, Any]:
    own = (
        {"arrays": belief.plain(), "vector": belief.vector}
        if isinstance(belief, Real)
        else {"probs": belief.probs, "states": belief.states}
    )
    return own | {"along": belief.along, "r_hat": belief.r_hat, "ess": belief.ess}


def load_result(path: PathLike) -> Posterior | Mode:
    """A result that `save` wrote. It holds each variable's belief, and can predict, but not draw."""
    content = storage.load(path, "result", (Legacy, *RECORDS))
    result: Posterior | Mode
    if "values" in content:
        axes: dict[str, Any] = {name: [Along(*each) for each in along] for name, along in content["axes"].items()}
        result = Mode(content["values"], content["log_joint"], {}, axes)
        result.max_marginals = content["max_marginals"]
    else:
        result = Posterior({name: _belief(own) for name, own in content["beliefs"].items()}, 0.0)
        result.log_evidence, result.draws = content["log_evidence"], content["draws"]
        result.origin = _Loaded(content.get("legacy", "an earlier release saved it"))
    for name in (*_ACCOUNT, "params"):
        setattr(result, name, content[name])
    return result


def _belief(own: dict[str, Any]) -> Real | Discrete:
    along = [Along(*each) for each in own["along"]]
    belief = (
        restored(own["arrays"], along, own["vector"])
        if "arrays" in own
        else Discrete(own["probs"], own["states"], along)
    )
    belief.r_hat, belief.ess = own["r_hat"], own["ess"]
    return belief
