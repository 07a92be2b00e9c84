"""Columns in the names of folders, as Hive, Spark and pandas write them: `year=2024/lang=en/part-0.parquet`."""

from __future__ import annotations

import dataclasses
import re
from typing import Any
from urllib.parse import unquote

from .source_file import Partition, SourceFile

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def partition_of(relative: str) -> Partition:
    """What the folders say of a file at this path below the one that was given. Values are text or None."""
    found: dict[str, Any] = {}
    for folder in relative.split("/")[:-1]:
        name, equals, value = folder.partition("=")
        if name and equals:
            found[_unescaped(name)] = None if value == _NULL else _unescaped(value)
    return tuple(found.items())


def _unescaped(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:  # no writer's escape, so the per cent sign is meant
        return text


def with_types(files: list[SourceFile]) -> list[SourceFile]:
    """With integers in each column that holds nothing else in any folder. 007 is text."""
    pairs = {pair for file in files for pair in file.partition}
    texts = {name for name, value in pairs if value is not None and not _is_int64(value)}
    typed = {(name, value): (name, value if value is None or name in texts else int(value)) for name, value in pairs}
    return [
        dataclasses.replace(file, partition=tuple(typed[pair] for pair in file.partition)) if file.partition else file
        for file in files
    ]


def _is_int64(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text)) and -(2**63) <= int(text) < 2**63
