"""The records of a codewithgpu folder: protobuf messages that map names to values. An absent value is zero or empty."""

from __future__ import annotations

import contextlib
import functools
import numbers
import operator
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Features = Any
"""A type's name, `[features]` for a list, or `{name: features}` for a map."""

Decoder = Callable[[memoryview], dict[str, Any]]

# The same on the wire as codewithgpu's record.proto, whose generated code loads only under protobuf 3.
_SCHEMA = """name: "torch_loaders/record.proto" package: "torch_loaders"
message_type {name: "Map" field {number: 1 name: "entries" type: TYPE_MESSAGE type_name: "Entry" label: LABEL_REPEATED}}
message_type {name: "List" field {number: 1 name: "values" type: TYPE_MESSAGE type_name: "Value" label: LABEL_REPEATED}}
message_type {name: "Entry" field {number: 1 name: "key" type: TYPE_BYTES}
                            field {number: 2 name: "value" type: TYPE_MESSAGE type_name: "Value"}}
message_type {name: "Value" field {number: 1 name: "bytes" type: TYPE_BYTES}
                            field {number: 2 name: "float32" type: TYPE_FLOAT}
                            field {number: 3 name: "int64" type: TYPE_INT64}
                            field {number: 4 name: "list" type: TYPE_MESSAGE type_name: "List"}
                            field {number: 5 name: "map" type: TYPE_MESSAGE type_name: "Map"}}
"""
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


@functools.cache
def _messages() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, message_factory, text_format

    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])


def record_decoder(features: Features, arrays: bool) -> Decoder:
    """A function from a record's bytes to its fields, which raises ValueError on damage.

    With `arrays`, lists of numbers become arrays and floats stay float32; without, all values are Python's own.
    """
    from google.protobuf.message import DecodeError

    parse, decode_map = _messages()["torch_loaders.Map"].FromString, _map_decoder(features, arrays)

    def decode(data: memoryview) -> dict[str, Any]:
        try:
            message = parse(data)
        except DecodeError:
            raise ValueError("it is cut off, or is no protobuf message") from None
        message.DiscardUnknownFields()
        if message.ByteSize() != len(data):  # protobuf passes over a damaged tag, and its value would read as zero
            raise ValueError("it holds bytes that belong to no field")
        return decode_map(message)

    return decode


def _map_decoder(features: dict[str, Features], arrays: bool) -> Callable[[Any], dict[str, Any]]:
    fields = [(name, name.encode(), _value_decoder(inner, arrays)) for name, inner in features.items()]
    absent = _messages()["torch_loaders.Value"]()

    def decode(message: Any) -> dict[str, Any]:
        values = {entry.key: entry.value for entry in message.entries}
        return {name: decode_value(values.get(key, absent)) for name, key, decode_value in fields}

    return decode


def _value_decoder(features: Features, arrays: bool) -> Callable[[Any], Any]:
    convert: Any = None
    if isinstance(features, dict):
        field, convert = "map", _map_decoder(features, arrays)
    elif isinstance(features, list):
        as_array = arrays and features[0] in ("INT64", "FLOAT32")
        each = _value_decoder(features[0], arrays and not as_array)
        collect: Any = functools.partial(np.fromiter, dtype=features[0].lower()) if as_array else list
        field, convert = "list", lambda message: collect(map(each, message.values))
    elif features == "STRING":
        field, convert = "bytes", bytes.decode
    else:
        field, convert = features.lower(), np.float32 if arrays and features == "FLOAT32" else None

    def decode(value: Any) -> Any:
        content = getattr(value, field)
        if not value.HasField(field) and (others := value.ListFields()):
            raise ValueError(f"found {others[0][0].name} where the features in METADATA call for {field}")
        return convert(content) if convert else content

    return decode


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


def encode_record(record: Any, features: Features) -> bytes:
    """Raises ValueError, naming the field, for what the features cannot hold."""
    return _messages()["torch_loaders.Map"](entries=_entries(record, features, "")).SerializeToString()


def _entries(record: Any, features: Features, prefix: str) -> list[dict[str, Any]]:
    if not isinstance(record, Mapping):
        raise ValueError(f"{prefix.rstrip('.') or 'a record'} must be a dict, not {record!r:.60}")
    if unknown := [f"{prefix}{name}" for name in record if name not in features]:
        raise ValueError(f"the field {unknown[0]!r} is not among the features {list(features)}")
    return [{"key": name.encode(), "value": _value(record[name], features[name], prefix + name)} for name in record]


def _value(value: Any, features: Features, name: str) -> dict[str, Any]:
    """The fields of a `Value` message. An empty list or map sets none, as in codewithgpu's files."""
    if isinstance(features, dict):
        entries = _entries(value, features, f"{name}.")
        return {"map": {"entries": entries}} if entries else {}
    value = _plain(value)
    if isinstance(features, list) and isinstance(value, list | tuple):
        return {"list": {"values": [_value(each, features[0], name) for each in value]}} if value else {}
    with contextlib.suppress(TypeError, OverflowError, UnicodeError, struct.error):
        if features == "STRING" and isinstance(value, str):
            return {"bytes": value.encode()}
        if features == "BYTES" and isinstance(value, bytes | bytearray | memoryview):
            return {"bytes": bytes(value)}
        if features == "FLOAT32" and struct.pack("<f", value):  # protobuf would store too large a number as inf
            return {"float32": float(value)}
        if features == "INT64" and -(2**63) <= operator.index(value) < 2**63:
            return {"int64": operator.index(value)}
    raise ValueError(f"the field {name!r} is {features}, which cannot hold {value!r:.60}")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "dtype") else value
