"""Reading and writing text files."""

from __future__ import annotations

import os
from pathlib import Path

from fgdsl.errors import Error

PathLike = str | os.PathLike[str]


def read_text(path: PathLike, error_class: type[Error]) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise error_class(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise error_class(f"{path} is not UTF-8 text (line {line}); save it as UTF-8") from None


def write_text(path: PathLike, text: str) -> None:
    """Replace the file in one step, so that it is never half-written."""
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", newline="")
        draft.replace(target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()
