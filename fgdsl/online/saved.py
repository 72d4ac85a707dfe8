"""What is stored of a result: its beliefs or values, and the account of how they were reached."""

from __future__ import annotations

from typing import Any

from fgdsl.files.text import PathLike
from fgdsl.online import storage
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
    storage.save(path, "result", content)


def _plain(belief: Real | Discrete) -> dict[str, Any]:
    own = (
        {"arrays": belief.plain(), "vector": belief.vector}
        if isinstance(belief, Real)
        else {"probs": belief.probs, "states": belief.states}
    )
    return own | {"along": belief.along, "r_hat": belief.r_hat, "ess": belief.ess}


def load_result(path: PathLike) -> Posterior | Mode:
    """A result that `save` wrote. It holds each variable's belief, and cannot draw or predict."""
    content = storage.load(path, "result")
    result: Posterior | Mode
    if "values" in content:
        axes: dict[str, Any] = {name: [Along(*each) for each in along] for name, along in content["axes"].items()}
        result = Mode(content["values"], content["log_joint"], {}, axes)
        result.max_marginals = content["max_marginals"]
    else:
        result = Posterior({name: _belief(own) for name, own in content["beliefs"].items()}, 0.0)
        result.log_evidence, result.draws = content["log_evidence"], content["draws"]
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
