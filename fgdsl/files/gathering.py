"""The data of a command line, which remembers where each name came from."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fgdsl.errors import DataError
from fgdsl.files.data import read_array, read_named
from fgdsl.files.tables import Columns


class Gathered(dict[str, Any]):
    """`--set` replaces what a file gives, but two files may not give one name."""

    def __init__(self, files: Sequence[str], settings: Sequence[str], labels: Sequence[str]) -> None:
        self._tables: dict[str, tuple[str, Sequence[int]]] = {}  # each column's file, and the line of each row
        for entry in files:
            name, equals, path = entry.partition("=")
            found = {name: read_array(path)} if equals and not Path(entry).exists() else read_named(entry, labels)
            if twice := sorted(self.keys() & found.keys()):
                raise DataError(f"{entry} gives {', '.join(twice)}, which an earlier --data gives too")
            self.update(found)
            if isinstance(found, Columns):
                self._tables |= dict.fromkeys(found, (entry, found.lines))
        if strangers := [name for name in labels if name not in self._tables]:
            raise DataError(f"--labels names {strangers[0]!r}, which is no column of a CSV or TSV file in --data")
        for entry in settings:
            name, equals, text = entry.partition("=")
            if not (name and equals):
                raise DataError(f"--set takes NAME=VALUE, not {entry!r}")
            self[name] = _literal(text, name)
            self._tables.pop(name, None)

    def located(self, message: str) -> str:
        """A refusal of the data in the shell's terms, with the file and line of the cell that it names."""
        message = re.sub(r"pass it as a dict or a Series by label", 'give it as JSON by label: {"a": 1, ...}', message)
        for name, row in re.findall(r"(?<![\w\]])(\w+)\[(\d+)\] (?:is|must)", message):
            path, lines = self._tables.get(name, ("", ()))
            if int(row) < len(lines):
                worded = "is missing" in message and self[name].dtype == object
                hint = f". If NA is a label there, add --labels {name}" * worded
                return f"{path}, line {lines[int(row)]}: {message}{hint}"
        return message


def _literal(text: str, name: str) -> Any:
    """A number, a JSON value, or else a label."""
    for convert in (json.loads, float):
        try:
            return convert(text)
        except (ValueError, RecursionError):
            continue
    if text.startswith(("[", "{")):
        raise DataError(f"--set {name}: {text[:60]} is not valid JSON")
    if re.fullmatch(r"[-+.\de ]*\d[ .]*(,[-+.\de ]+)+", text):
        raise DataError(
            f"--set {name}: write a list in brackets, as in {name}=[{text[:60]}], and decimals with a point"
        )
    return text
