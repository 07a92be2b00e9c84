"""Any value of a row as JSON text, for columns that no Arrow type holds exactly. Reading it runs no code.

JSON's own values stand for themselves, but for objects: each has one key, which names a type.
"""

from __future__ import annotations

import base64
import datetime
import decimal
import importlib
import json
import pathlib
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.column import MISSING, is_tensor

_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "Decimal": decimal.Decimal,
    "UUID": uuid.UUID,
    "complex": complex,
    "Path": pathlib.Path,
}
_AS_TEXT = (datetime.date, datetime.time, decimal.Decimal, uuid.UUID, complex)


def dump_value(value: Any) -> str:
    """Raises TypeError for a value that would not come back the same."""
    return json.dumps(_tagged(value), separators=(",", ":"))


def load_value(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _tagged(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return list(map(_tagged, value))
    if value is MISSING:
        return {"missing": None}
    if kind is dict:
        return {"dict": [[_tagged(key), _tagged(field)] for key, field in value.items()]}
    if kind in (tuple, set):
        return {kind.__name__: list(map(_tagged, value))}
    if kind is bytes:
        return {"bytes": _text(value)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OVT":
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        return {tag: [value.dtype.str, value.shape, _text(value.tobytes())]}
    if is_tensor(value):
        data = value.detach().cpu().contiguous().reshape(-1).view(importlib.import_module("torch").uint8).numpy()
        return {"tensor": [str(value.dtype).removeprefix("torch."), list(value.shape), _text(data.tobytes())]}
    if kind is datetime.datetime:
        return {"datetime": [value.isoformat(), getattr(value.tzinfo, "key", None)]}
    if kind is datetime.timedelta:
        return {"timedelta": [value.days, value.seconds, value.microseconds]}
    if kind in _AS_TEXT or isinstance(value, pathlib.Path):
        return {kind.__name__ if kind in _AS_TEXT else "Path": str(value)}
    raise TypeError(f"a {kind.__name__} cannot be stored: map() it to an array, text, bytes or numbers first")


def _untagged(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    if tag == "missing":
        return MISSING
    if tag in ("dict", "tuple", "set"):
        return {"dict": dict, "tuple": tuple, "set": set}[tag](content)
    if tag == "bytes":
        return base64.b64decode(content)
    if tag in ("array", "scalar"):
        dtype, shape, data = content
        array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy() if data else np.zeros(shape, dtype)
        return array if tag == "array" else array[()]
    if tag == "tensor":
        torch = importlib.import_module("torch")
        name, shape, data = content
        tensor = torch.empty(shape, dtype=getattr(torch, name))
        tensor.reshape(-1).view(torch.uint8).numpy()[:] = np.frombuffer(base64.b64decode(data), np.uint8)
        return tensor
    if tag == "datetime":
        moment = datetime.datetime.fromisoformat(content[0])
        return moment.astimezone(zoneinfo.ZoneInfo(content[1])) if content[1] else moment
    return datetime.timedelta(*content) if tag == "timedelta" else _FROM_TEXT[tag](content)
