"""The models that come with fgdsl, and the data files that their headers name."""

from __future__ import annotations

import re
from importlib import resources
from pathlib import Path

from fgdsl.errors import Error, closest
from fgdsl.files.text import write_text

_SHIPPED = resources.files("fgdsl.examples")


def names() -> list[str]:
    return sorted(file.name.removesuffix(".fg") for file in _SHIPPED.iterdir() if file.name.endswith(".fg"))


def text(name: str) -> str:
    if (name := name.removesuffix(".fg")) not in names():
        match = closest(name, names())
        raise Error(
            f"there is no example {name!r}; {f'did you mean {match}?' if match else 'fgdsl examples lists them'}"
        )
    return (_SHIPPED / f"{name}.fg").read_text("utf-8")


def title(name: str) -> str:
    """The first sentence of its header."""
    header = " ".join(line.lstrip("# ") for line in text(name).splitlines() if line.startswith("#"))
    return re.split(r"(?<=\.) (?=[A-Z])", header)[0]


def copy(chosen: list[str], folder: Path) -> list[Path]:
    """With their data and its credits. Nothing is copied if that would replace a file that differs."""
    files = {folder / f"{name.removesuffix('.fg')}.fg": text(name) for name in chosen}
    data = [file for file in (_SHIPPED / "data").iterdir() if any(f"data/{file.name}" in t for t in files.values())]
    data += [_SHIPPED / "data" / "README.md"] * bool(data)
    files |= {folder / "data" / file.name: file.read_text("utf-8") for file in data}
    try:
        for path, content in files.items():
            if path.exists() and path.read_bytes() != content.encode():
                raise Error(f"{path} exists and differs from the example; move it, or copy to another folder")
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, content)
    except OSError as error:
        raise Error(f"cannot copy to {folder}: {error.strerror}") from None
    return list(files)
