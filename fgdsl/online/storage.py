"""Results and streams on disk: a zip archive of one JSON document and the arrays that it names. Nothing is pickled."""

from __future__ import annotations

import datetime
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from fgdsl.errors import DataError
from fgdsl.files.text import PathLike, write_bytes

VERSION = 1
_TIMES = {"datetime": datetime.datetime, "date": datetime.date}
_PANDAS = ("Period", "Timedelta", "Timestamp")
_CONTAINERS = {"tuple": tuple, "frozenset": frozenset}


def save(path: PathLike, kind: str, content: Mapping[str, Any], **additions: Any) -> None:
    """Dataclasses in `content` are stored by their class's name, without the fields that have their defaults.

    `additions` are loaded as part of the content, and lie where the first readers of this version do not look.
    """
    arrays: dict[str, Any] = {}

    def plain(value: Any) -> Any:
        value = np.asarray(value) if hasattr(value, "compute") else value  # of Dask
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            arrays[name := f"array{len(arrays)}"] = value
            return {"array" if isinstance(value, np.ndarray) else "scalar": name}
        if isinstance(value, np.ndarray):
            return {"objects": plain(value.ravel().tolist()), "shape": value.shape}
        if is_dataclass(value):
            entries = ((field.name, getattr(value, field.name), field.default) for field in fields(value))
            kept = {
                name: plain(item)
                for name, item, default in entries
                if type(item) is not type(default) or item != default
            }
            return {"record": type(value).__name__, "fields": kept}
        if isinstance(value, Mapping):
            return {"dict": [[plain(key), plain(item)] for key, item in value.items()]}
        for name, own in _TIMES.items():
            if isinstance(value, own) and not getattr(value, "nanosecond", 0):
                return {name: value.isoformat()}
        if type(value).__name__ in _PANDAS:
            return {"pandas": [type(value).__name__, str(value), getattr(value, "freqstr", None)]}
        if value is None or isinstance(value, str | int | float):
            return value
        items = [plain(item) for item in value]
        return next(({name: items} for name, own in _CONTAINERS.items() if isinstance(value, own)), items)

    document = json.dumps(
        {"format": f"fgdsl {kind}", "version": VERSION, "content": plain(content), "additions": plain(additions)}
    )
    buffer = io.BytesIO()
    np.savez(buffer, document=np.frombuffer(document.encode(), np.uint8), **arrays)
    write_bytes(path, buffer.getvalue())


def load(path: PathLike, kind: str, records: tuple[type, ...] = ()) -> Any:
    classes = {record.__name__: record for record in records}

    def restored(value: Any) -> Any:
        match value:
            case list():
                return [restored(item) for item in value]
            case {"array": name} | {"scalar": name}:
                return archive[name] if "array" in value else archive[name][()]
            case {"objects": items, "shape": shape}:
                return np.array(restored(items), object).reshape(shape)
            case {"record": name, "fields": own}:
                return classes[name](**{key: restored(item) for key, item in own.items()})
            case {"pandas": [name, text, frequency]} if name in _PANDAS:
                return getattr(import_module("pandas"), name)(text, frequency)
            case {"dict": pairs}:
                return dict(restored(pairs))
            case dict():
                ((name, item),) = value.items()
                return _TIMES[name].fromisoformat(item) if name in _TIMES else _CONTAINERS[name](restored(item))
        return value

    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            document = json.loads(archive["document"].tobytes())
            if document["format"] != f"fgdsl {kind}":
                raise DataError(f"{path} holds an {document['format']}, not a {kind}")
            if document["version"] > VERSION:
                raise DataError(f"{path} has format version {document['version']}; open it with a newer fgdsl")
            return restored(document["content"]) | restored(document.get("additions", {"dict": []}))
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, EOFError):
        raise DataError(f"{path} is no saved {kind}, or is damaged") from None
