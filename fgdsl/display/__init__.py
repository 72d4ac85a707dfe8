"""Models and results for people and for other programs: frames, files, plots, drawings and highlighted text.

Each module is imported on first use, and the libraries that it needs with it.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from fgdsl.errors import Error


def optional(module: str, purpose: str) -> Any:
    """A library that fgdsl does not install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(f"{purpose} needs a library ({error}); run: pip install {module.partition('.')[0]}") from None
