"""Hugging Face's `metadata.jsonl`, `.csv` and `.parquet`: a line for each image, which its `file_name` names."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..extend import DataError, SourceFile, read_table
from .folder_names import Roots, extension, name_of, parent

_TABLE_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_OWN_NAMES = ("file_name", "image_file_name")
_OF_ANOTHER = "_file_name"  # as in mask_file_name, which gives the column mask


class Metadata(NamedTuple):
    rows: dict[str, dict[str, Any]]  # by the name of the image
    others: dict[str, dict[str, int]]  # for each further column of images and by that name, the file's number


def is_metadata(path: str) -> bool:
    return name_of(path).rpartition("/")[2].lower() in _TABLE_NAMES


def read_metadata(
    tables: Sequence[SourceFile],
    images: Mapping[str, int],
    roots: Roots,
    encoding: str | None,
    note: Callable[..., None],
) -> Metadata:
    """`images` gives the number of each listed image by its name."""
    found, places = Metadata({}, {}), dict[str, tuple[str, int]]()
    for table in tables:
        folder, kind = parent(name_of(table.path)), extension(name_of(table.path))
        is_whole = roots.lists_all_of(folder)
        for line, row in read_table(table, kind, encoding, _noting(note, table.path)):
            where = f"{table.path}, line {line}"
            if (key := next((key for key in _OWN_NAMES if key in row), None)) is None:
                raise DataError(f"{where}: no column 'file_name' names an image; metadata=False leaves this file out")
            if "image" in row:
                raise DataError(f"{where}: the column 'image' would be lost to the image that {key!r} names")
            name = _resolved(folder, row.pop(key), key, where)
            if name not in images:
                if is_whole:
                    raise DataError(f"{where}: {name[len(folder) + 1 :]!r} is not among the images in this folder")
                note("unused_metadata_lines", table.path, line)  # a pattern may leave it out on purpose
                continue
            if name in places:
                first = "{}, line {}".format(*places[name])
                raise DataError(f"{where}: {name[len(folder) + 1 :]!r} has a line already, at {first}")
            places[name], found.rows[name] = (table.path, line), row
            for key in [key for key in row if key.endswith(_OF_ANOTHER)]:
                column = found.others.setdefault(key.removesuffix(_OF_ANOTHER), {})
                if (value := row.pop(key)) is None or value == "":
                    continue
                if (other := _resolved(folder, value, key, where)) not in images:
                    raise DataError(f"{where}: {key} is {value!r}, which is not among the images that the paths give")
                column[name] = images[other]
    return found


def _noting(note: Callable[..., None], path: str) -> Callable[[str, str], None]:
    lines: dict[str, int] = {}  # a place for each message, so that each counts once
    return lambda kind, message: note(kind, path, lines.setdefault(message, len(lines)), message)


def _resolved(folder: str, value: Any, key: str, where: str) -> str:
    if not isinstance(value, str):
        raise DataError(f"{where}: {key} must be text, found {value!r:.80}")
    relative = posixpath.normpath(value.replace("\\", "/"))
    if relative.startswith(("/", "../")) or "://" in value:
        raise DataError(f"{where}: {key} must be a path below the folder of this file, found {value!r:.200}")
    return f"{folder}/{relative}"
