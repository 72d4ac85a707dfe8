"""Reading and writing text files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from fgdsl.errors import Error, OptionError

PathLike = str | os.PathLike[str]


def read_text(path: PathLike, error_class: type[Error]) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise error_class(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise error_class(f"{path} is not UTF-8 text (line {line}); save it as UTF-8") from None


def extension_among(formats: Sequence[str], path: PathLike) -> str:
    """The extension of a file that is about to be written."""
    extension = Path(path).suffix.lower()
    if extension not in formats:
        raise OptionError(f"cannot write {path}: its name must end in one of {', '.join(formats)}")
    if not Path(path).parent.is_dir():
        raise OptionError(f"cannot write {path}: there is no folder {Path(path).parent}")
    return extension


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: PathLike, content: bytes) -> None:
    """Replace the file in one step, so that it is never half-written."""
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()
