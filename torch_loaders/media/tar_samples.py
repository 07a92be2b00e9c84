"""WebDataset's rules: which members of a tar make a sample, and what becomes of each field."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gzip
import io
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..extend import DamagedFile, DataError, SourceFile
from .headers import IMAGE_EXTENSIONS
from .tar import FILE, SPARSE, SPECIAL, Member, Tar, open_tar

KEY = "__key__"
SIZES = ("width", "height")


@dataclasses.dataclass(slots=True)
class Sample:
    key: str
    number: int  # in its shard, from 1
    begin: int  # the offset of its first header
    fields: dict[str, Any]  # what was taken of each; None if there is a fault
    faults: dict[str, str]  # why a field cannot be read; under KEY, why none can

    def fault(self, columns: Iterable[str] | None) -> str | None:
        """Why it gives no row of these fields, before any is decoded."""
        for name in (KEY, *(self.faults if columns is None else columns)):
            if name in self.faults:
                return self.faults[name]
            if name not in self.fields and name != KEY:
                return lacks(name, self.fields)
        return None


def lacks(name: str, fields: Iterable[str]) -> str:
    return f"no field {name!r} (it has {list(fields)})"


def at_sample(path: str, number: int, key: str, cause: str) -> str:
    return f"{path}, sample {number} ({key!r}): {cause}"


def samples_of(
    tar: Tar,
    take: Callable[[str, Member], Any] = lambda field, member: None,
    on_ignored: Callable[[int, list[Member]], None] = lambda number, members: None,
    number: int = 1,
) -> Iterator[Sample]:
    """The runs of members with one key. A sample is given once it is known to be whole: so not the last before damage.

    `take` is called while its member can be read. `on_ignored` hears of those that are no field, sample by sample.
    """
    sample: Sample | None = None
    ignored: list[Member] = []
    for member in tar.members():
        key, field = _key_and_field(member.name)
        if not field or member.kind == SPECIAL:
            ignored.append(member)
            continue
        if sample is None or key != sample.key:
            if sample:
                if ignored:
                    on_ignored(number, ignored)
                yield sample
                number, ignored = number + 1, []
            sample = Sample(key, number, member.begin, {}, {})
        if field in sample.fields or field == KEY:
            sample.faults.setdefault(KEY, f"the field {field!r} is repeated, by {member.name!r}")
        elif content := member if member.kind == FILE else _content_of(tar, member):
            sample.fields[field] = take(field, content)
        else:
            sample.fields[field], sample.faults[field] = None, _unreadable(tar, member)
    if ignored:
        on_ignored(number, ignored)
    if sample:
        yield sample


def _key_and_field(name: str) -> tuple[str, str]:
    """The field is what follows the first dot of the last part. It is empty for a member that is no field."""
    folder, slash, last = name.rpartition("/")
    stem, _, field = last.partition(".")
    if not stem or ("__" in name and _is_metadata(name)):
        return name, ""
    return folder + slash + stem, field.lower()


def _is_metadata(name: str) -> bool:
    first, *rest = name.split("/")
    return (len(first) >= 4 and first.startswith("__") and first.endswith("__")) or "__MACOSX" in rest


def about_ignored(path: str, members: list[Member]) -> str:
    """A line for the log, unless all are hidden files or metadata, which nobody misses."""
    for name, kind, *_ in members:
        if not name.rpartition("/")[2].startswith(".") and not _is_metadata(name):
            return f"{path}: left out the {kind} {name!r}, since only a file with an extension is a field"
    return ""


def _content_of(tar: Tar, member: Member) -> Member | None:
    linked = tar.linked(member) if tar.is_plain and member.kind != SPARSE else None
    return linked if linked and linked.kind == FILE else None


def _unreadable(tar: Tar, member: Member) -> str:
    if member.kind == SPARSE:
        return f"{member.name!r} is a sparse file: write the tar again without --sparse (or with --no-read-sparse)"
    cause = "which is no plain file in this tar" if tar.is_plain else "and links are followed only in plain tars"
    remedy = "write the tar again with --dereference --hard-dereference"
    return f"{member.name!r} is a {member.kind} to {member.target!r}, {cause}: {remedy}"


class Keys:
    """Finds a key that comes again with other fields: the members of one sample then lie apart."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._fields: dict[str, frozenset[str]] = {}
        self._sets: dict[frozenset[str], frozenset[str]] = {}  # so that samples share them

    def add(self, sample: Sample) -> None:
        own = frozenset(sample.fields)
        if (earlier := self._fields.setdefault(sample.key, self._sets.setdefault(own, own))) != own:
            raise DataError(
                f"{self.path}: the members of sample {sample.key!r} lie apart: {sorted(own)} came later than "
                f"{sorted(earlier)}, after other samples. Write the tar again in order, as tar --sort=name does"
            )


def check_keys(file: SourceFile) -> None:
    """Raise if any sample's members lie apart. Damage is left to the reader that reaches it."""
    keys = Keys(file.path)
    with open_tar(file) as tar, contextlib.suppress(DamagedFile):
        for sample in samples_of(tar):
            keys.add(sample)


def is_image(field: str) -> bool:
    return field.rpartition(".")[2] in IMAGE_EXTENSIONS


def image_field(fields: Iterable[str]) -> str | None:
    """The first, but `jpg` before such as `mask.png`."""
    return min(filter(is_image, fields), key=lambda field: "." in field, default=None)


def _text(data: bytes) -> str:
    return data.decode()


def _array(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _text_if_possible(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


_Decoder = tuple[str, Callable[[bytes], Any]]
INTEGER: _Decoder = "an integer", int
_DECODERS: dict[str, _Decoder] = {
    **dict.fromkeys(("txt", "text", "transcript"), ("UTF-8 text", _text)),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), INTEGER),
    **dict.fromkeys(("json", "jsn"), ("JSON", json.loads)),
    "npy": ("an array that can be read without pickle", _array),
}


@functools.lru_cache(1024)
def decoder_of(field: str) -> _Decoder | None:
    """What the field must hold, and how to read that. None if it stays bytes."""
    if field.startswith("__"):
        return "text", _text_if_possible
    inner, _, extension = field.rpartition(".")
    if extension != "gz":
        return _DECODERS.get(extension)
    what, decode = _DECODERS.get(inner.rpartition(".")[2], ("data", bytes))
    return f"gzip of {what}", lambda data: decode(gzip.decompress(data))


class BadField(Exception):
    pass


def decoded(field: str, data: bytes) -> Any:
    if (decoder := decoder_of(field)) is None:
        return data
    try:
        return decoder[1](data)
    except Exception as error:  # gzip, JSON and numpy have many classes
        raise BadField(f"the field {field!r} is not {decoder[0]} ({str(error) or repr(error):.200})") from None
