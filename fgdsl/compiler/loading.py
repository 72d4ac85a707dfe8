"""Executes a generated module."""

from __future__ import annotations

import hashlib
import linecache
from typing import Any

from fgdsl.errors import DataError, ModelError
from fgdsl.runtime.interface import Interface


def load(source: str) -> Interface:
    """It runs under a name that lets tracebacks show its lines."""
    name = f"<fgdsl program {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "fgdsl.generated"}
    try:
        exec(compile(source, name, "exec"), namespace)
    except DataError as error:  # what runs at this point reads only the model's own constants
        raise ModelError(str(error)) from None
    return namespace["infer"]
