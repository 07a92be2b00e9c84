"""Choosing the reader for some paths, as the command line must."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence

from .api import load, read_csv, read_hdf5, read_jsonl, read_megatron, read_parquet, read_records, read_text
from .cache.saved_folder import MANIFEST
from .formats.records.source import METADATA
from .io.paths import check_paths, expand_paths
from .media.folder_metadata import is_metadata
from .media.folder_names import name_of
from .media.headers import IMAGE_EXTENSIONS
from .media.image_folder import read_images
from .media.webdataset import read_webdataset
from .pipe import Pipe

# Each format's reader, and the endings of its files' names. A folder's format is told by a file in it instead.
READERS: dict[str, tuple[Callable[..., Pipe], tuple[str, ...]]] = {
    "jsonl": (read_jsonl, (".jsonl", ".json", ".ndjson")),
    "text": (read_text, (".txt", ".text", ".md")),
    "csv": (read_csv, (".csv", ".tsv")),
    "parquet": (read_parquet, (".parquet", ".pq")),
    "hdf5": (read_hdf5, (".hdf5", ".h5")),
    "megatron": (read_megatron, (".bin", ".idx")),
    "images": (read_images, tuple(f".{extension}" for extension in IMAGE_EXTENSIONS)),
    "webdataset": (read_webdataset, (".tar", ".tgz")),
    "records": (read_records, ()),
    "saved": (load, ()),
}
_OF_TEXT = ("jsonl", "text", "csv", "images")
_OF_ONE_PATH = ("megatron", "records", "saved")


def open_paths(paths: Sequence[str], kind: str | None = None, encoding: str | None = None) -> Pipe:
    """The pipe that `read_<kind>(paths)` gives. By default the files' names tell the kind."""
    kind = kind or _kind_of(paths)
    if encoding and kind not in _OF_TEXT:
        raise ValueError(f"{kind} files have no encoding")
    if kind in _OF_ONE_PATH and len(paths) > 1:
        raise ValueError(f"the format {kind} takes one path, not {len(paths)}")
    read, _ = READERS[kind]
    return read(paths[0] if len(paths) == 1 else paths, **({"encoding": encoding} if encoding else {}))


def _kind_of(paths: Sequence[str]) -> str:
    if not os.path.exists(paths[0]) and os.path.exists(f"{paths[0]}.idx"):
        return "megatron"
    files = [file.path for file in expand_paths(check_paths(paths))]
    for marker, kind in ((MANIFEST, "saved"), (METADATA, "records")):
        if marker in map(os.path.basename, files):
            return kind
    examples = {_kind_of_name(file): file for file in reversed(files)}
    if "images" in examples:
        examples = {_kind_of_name(file): file for file in reversed(_not_about_images(files))}
        examples.pop(None, None)
    if None in examples:
        raise ValueError(f"the name of {examples[None]} tells no format: give --format, or a glob that leaves it out")
    if len(examples) > 1:
        raise ValueError(
            f"the files are of several formats ({' and '.join(examples.values())}): give a glob for one, or --format"
        )
    return str(*examples)


def _not_about_images(files: list[str]) -> list[str]:
    """The images, and what is neither a caption, metadata nor a README."""
    images = {file for file in files if _kind_of_name(file) == "images"}
    stems = images | {os.path.splitext(file)[0] for file in images}

    def is_about(file: str) -> bool:
        name = os.path.basename(file)
        return os.path.splitext(file)[0] in stems or is_metadata(file) or name.upper().startswith("README")

    return [file for file in files if file in images or not is_about(file)]


def _kind_of_name(path: str) -> str | None:
    name = re.sub(r"\.(gz|zstd?|bz2|xz)$", "", name_of(path).lower())
    return next((kind for kind, (_, endings) in READERS.items() if name.endswith(endings)), None)
