"""The records of a codewithgpu folder: protobuf messages of one small schema, coded without protobuf.

A record is a map: repeated field 1 of entries {1: key, 2: value}. A value holds one of 1: bytes, 2: float32, 3: int64,
4: a list (repeated field 1 of values), 5: a map. What is absent reads as zero or empty.
"""

from __future__ import annotations

import numbers
import operator
import struct
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

Features = Any
"""A type's name, `[features]` for a list, or `{name: features}` for a map."""

Decoder = Callable[[memoryview, int, int], Any]

_BYTES, _FLOAT, _INT, _LIST, _MAP = 0x0A, 0x15, 0x18, 0x22, 0x2A  # the tags of a value's fields
_FIRST, _SECOND = 0x0A, 0x12  # the tags of fields 1 and 2 where they hold a length
_FLOAT32 = struct.Struct("<f")
_DEEPEST = 32
_NAMES = {"BYTES": "BYTES", "STRING": "STRING"}
_NAMES |= dict.fromkeys(("FLOAT", "FLOAT32", "FLOAT64"), "FLOAT32") | dict.fromkeys(("INT", "INT32", "INT64"), "INT64")


def check_features(features: Features, where: str = "features", depth: int = 0) -> Features:
    """`features` as METADATA spells them. Raises ValueError."""
    if depth > _DEEPEST:
        raise ValueError(f"features are nested more than {_DEEPEST} deep")
    if isinstance(features, Mapping) and all(isinstance(name, str) for name in features):
        return {name: check_features(inner, f"{where}[{name!r}]", depth + 1) for name, inner in features.items()}
    if not depth:
        raise ValueError(f"features must be a dict from names to types, not {features!r:.60}")
    if isinstance(features, list) and len(features) == 1:
        return [check_features(features[0], where, depth + 1)]
    if isinstance(features, str) and features.upper() in _NAMES:
        return _NAMES[features.upper()]
    raise ValueError(f"{where} must be 'bytes', 'string', 'float32', 'int64', [type] or a dict, not {features!r:.60}")


# Decoding. Each function reads `data[at:end]`, and raises ValueError or IndexError on damage.


def record_decoder(features: Features, arrays: bool, in_place: Collection[str] = ()) -> Decoder:
    """With `arrays`, lists of numbers become arrays and floats stay float32; without, all values are Python's own.

    The fields `in_place`, where they hold bytes, come as views of the data.
    """
    fields = {
        name.encode(): (name, _view if name in in_place and inner == "BYTES" else _value_decoder(inner, arrays))
        for name, inner in features.items()
    }
    by_head = {_field(_FIRST, key) + bytes([_SECOND]): field for key, field in fields.items() if len(key) < 128}
    absent = dict.fromkeys(features)

    def decode(data: memoryview, at: int, end: int) -> dict[str, Any]:
        record = absent.copy()
        while at < end:
            at, stop = _delimited(data, at, end, _FIRST)
            start = at + data[at + 1] + 3
            if field := by_head.get(data[at:start].tobytes()):  # a short key, and then the value, to the entry's end
                while data[start] > 127:
                    start += 1
                record[field[0]] = field[1](data, start + 1, stop)
            else:
                start, at = _delimited(data, at, stop, _FIRST)
                if (field := fields.get(data[start:at].tobytes())) and at < stop:
                    record[field[0]] = field[1](data, *_delimited(data, at, stop, _SECOND))
            at = stop
        for name, decode_value in fields.values():
            if record[name] is None:
                record[name] = decode_value(data, 0, 0)
        return record

    return decode


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        number |= (byte & 127) << shift
        if byte < 128:
            return number, at
    raise ValueError("a number is longer than ten bytes")


def _delimited(data: memoryview, at: int, end: int, tag: int) -> tuple[int, int]:
    """Where the content of the field at `at` starts and stops."""
    if data[at] != tag:
        raise _unexpected(data[at], tag)
    size = data[at + 1]
    if size < 128:
        at += 2
    elif (second := data[at + 2]) < 128:
        size, at = size - 128 + (second << 7), at + 3
    else:
        size, at = _varint(data, at + 1)
    if at + size > end:
        raise ValueError("a field runs past its end")
    return at, at + size


def _unexpected(found: int, expected: int) -> ValueError:
    return ValueError(f"found the tag {found:#04x} where the features in METADATA call for {expected:#04x}")


def _view(data: memoryview, at: int, end: int) -> memoryview:
    if at != end:
        at, stop = _delimited(data, at, end, _BYTES)
        if stop != end:
            raise ValueError("a value is shorter than its field")
    return data[at:end]


def _bytes(data: memoryview, at: int, end: int) -> bytes:
    return _view(data, at, end).tobytes()


def _string(data: memoryview, at: int, end: int) -> str:
    return str(_view(data, at, end), "utf-8")


def _float(data: memoryview, at: int, end: int) -> float:
    if at == end:
        return 0.0
    if data[at] != _FLOAT or end - at != 5:
        raise _unexpected(data[at], _FLOAT)
    return _FLOAT32.unpack(data[at + 1 : end])[0]


def _int(data: memoryview, at: int, end: int) -> int:
    if at == end:
        return 0
    if data[at] != _INT:
        raise _unexpected(data[at], _INT)
    if end - at == 2 and (number := data[at + 1]) < 128:
        return number
    number, at = _varint(data, at + 1)
    if at != end or number >> 64:
        raise ValueError("an integer does not fit its field")
    return number - (number >> 63 << 64)


def _value_decoder(features: Features, arrays: bool) -> Decoder:
    if isinstance(features, dict):
        decode_map = record_decoder(features, arrays)
        return lambda data, at, end: decode_map(data, *(_delimited(data, at, end, _MAP) if at < end else (0, 0)))
    if isinstance(features, list):
        return _list_decoder(features[0], arrays)
    if arrays and features == "FLOAT32":
        return lambda data, at, end: np.float32(_float(data, at, end))
    return {"BYTES": _bytes, "STRING": _string, "FLOAT32": _float, "INT64": _int}[features]


def _list_decoder(features: Features, arrays: bool) -> Decoder:
    dtype = np.dtype(features.lower()) if arrays and features in ("INT64", "FLOAT32") else None
    decode_value = _value_decoder(features, arrays and dtype is None)
    small_int = bytes([_FIRST, 2, _INT]) if features == "INT64" else None  # how a number below 128 starts

    def decode(data: memoryview, at: int, end: int) -> Any:
        values = []
        if at < end:
            at, end = _delimited(data, at, end, _LIST)
        while at < end:
            if data[at : at + 3] == small_int and (number := data[at + 3]) < 128:
                values.append(number)
                at += 4
                continue
            start, at = _delimited(data, at, end, _FIRST)
            values.append(decode_value(data, start, at))
        return values if dtype is None else np.array(values, dtype)

    return decode


# Encoding


def features_of(value: Any, where: str = "the record") -> Features:
    """The types of a value. Raises ValueError."""
    value = _plain(value)
    if isinstance(value, Mapping):
        return {name: features_of(inner, repr(name)) for name, inner in value.items()}
    if isinstance(value, list | tuple) and value:
        mixed = all(isinstance(each, numbers.Real) for each in value) and any(isinstance(x, float) for x in value)
        return ["FLOAT32" if mixed else features_of(value[0], where)]
    for name, kinds in (("STRING", str), ("BYTES", bytes | bytearray | memoryview), ("INT64", int), ("FLOAT32", float)):
        if isinstance(value, kinds):
            return name
    raise ValueError(f"cannot tell the type of {where} from {value!r:.60}: pass features=")


def encode_record(record: Any, features: Features, prefix: str = "") -> bytes:
    """Raises ValueError, naming the field, for what the features cannot hold."""
    if not isinstance(record, Mapping):
        raise ValueError(f"{prefix.rstrip('.') or 'a record'} must be a dict, not {record!r:.60}")
    entries = []
    for name, value in record.items():
        if name not in features:
            raise ValueError(f"the field {f'{prefix}{name}'!r} is not among the features {list(features)}")
        encoded = _encode_value(_plain(value), features[name], f"{prefix}{name}")
        entries.append(_field(_FIRST, _field(_FIRST, name.encode()) + _field(_SECOND, encoded)))
    return b"".join(entries)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "dtype") else value


def _encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _field(tag: int, content: bytes) -> bytes:
    return bytes([tag]) + _encode_varint(len(content)) + content


def _encode_value(value: Any, features: Features, name: str) -> bytes:
    if isinstance(features, dict):
        content = encode_record(value, features, f"{name}.")
        return _field(_MAP, content) if content else b""
    if isinstance(features, list) and isinstance(value, list | tuple):
        content = b"".join(_field(_FIRST, _encode_value(_plain(each), features[0], name)) for each in value)
        return _field(_LIST, content) if content else b""
    try:
        if features == "STRING" and isinstance(value, str):
            return _field(_BYTES, value.encode())
        if features == "BYTES" and isinstance(value, bytes | bytearray | memoryview):
            return _field(_BYTES, bytes(value))
        if features == "FLOAT32":
            return bytes([_FLOAT]) + _FLOAT32.pack(value)
        if features == "INT64" and -(2**63) <= operator.index(value) < 2**63:
            return bytes([_INT]) + _encode_varint(value % 2**64)
    except (TypeError, OverflowError, UnicodeError, struct.error):
        pass
    raise ValueError(f"the field {name!r} is {features}, which cannot hold {value!r:.60}")
