"""The index of one plain shard: where each field of each sample lies, at about 60 bytes a sample.

| Array | Holds |
|---|---|
| samples | for each: its range in `members`, and the range of its key in `text` |
| members | for each field of each sample: its number in the list of fields, its offset and its size |
| text | the keys, and the bytes of class fields, so that choosing rows by class reads no shard |
| sizes | the width and height of each sample's image, if they were asked for |
| about | JSON: the list of fields, and all that is wrong with the shard |
"""

from __future__ import annotations

import array
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..extend import DamagedFile, DataError, SourceFile
from .headers import image_size
from .tar import Member, Window, as_text, open_tar
from .tar_samples import (
    INTEGER,
    KEY,
    BadField,
    Keys,
    about_ignored,
    at_sample,
    decoded,
    decoder_of,
    image_field,
    is_image,
    lacks,
    samples_of,
)

VERSION = 1
_MOST_HELD = 24  # bytes of a class field

Arrays = Mapping[str, np.ndarray[Any, Any]]


def build_index(file: SourceFile, sizes: bool, decodes: bool) -> Arrays:
    """With `decodes`, the fields that cannot be decoded are among the faults."""
    samples, members, shapes, text = array.array("q"), array.array("q"), array.array("q"), bytearray()
    fields: dict[tuple[str, bool], int] = {}  # a name, and whether `text` holds the bytes
    about: dict[str, Any] = {"faults": [], "damage": "", "ignored": 0, "about_ignored": ""}
    keys = Keys(file.path)

    def on_ignored(number: int, ignored: list[Member]) -> None:
        about["ignored"] += len(ignored)
        about["about_ignored"] = about["about_ignored"] or about_ignored(file.path, ignored)

    def take(field: str, member: Member) -> tuple[Member, bytes | None, Any]:
        """Also the bytes that the index holds, and an image's size or another field's fault."""
        if (decoder := decoder_of(field)) is None:
            return member, None, image_size(Window(tar, member)) if sizes and is_image(field) else None  # type: ignore[arg-type]
        held = tar.data(member) if decoder is INTEGER and member.size <= _MOST_HELD else None
        try:
            if decodes:
                decoded(field, held or tar.data(member))
        except BadField as error:
            return member, held, str(error)
        return member, held, None

    with open_tar(file) as tar:
        if not tar.is_plain:
            raise DataError(
                f"{file.path}: a compressed tar cannot be read in place: decompress the shards, "
                "or leave out indexed=True and add .cache()"
            )
        try:
            for sample in samples_of(tar, take, on_ignored):
                keys.add(sample)
                first, key_start = len(members) // 3, len(text)
                text += sample.key.encode("utf-8", "surrogateescape")
                samples.extend((first, first + len(sample.fields), key_start, len(text)))
                for field, taken in sample.fields.items():
                    member, held, found = taken or (None, None, None)
                    number = fields.setdefault((field, held is not None), len(fields))
                    start = member.start if member and held is None else len(text)
                    members.extend((number, start, member.size if member else 0))
                    text += held or b""
                    if isinstance(found, str):
                        sample.faults[field] = found
                about["faults"] += [[sample.number - 1, *fault] for fault in sample.faults.items()]
                if sizes:
                    shape = (sample.fields.get(image_field(sample.fields) or "") or [None])[-1]
                    shapes.extend(shape if isinstance(shape, tuple) else (0, 0))
        except DamagedFile as error:
            about["damage"] = str(error)
    return {
        "samples": _narrow(samples, 4),
        "members": _narrow(members, 3),
        "text": np.frombuffer(bytes(text), np.uint8),
        "sizes": _narrow(shapes, 2),
        "about": np.frombuffer(json.dumps(about | {"fields": list(fields)}).encode(), np.uint8),
    }


def _narrow(numbers: array.array[int], width: int) -> np.ndarray[Any, Any]:
    table = np.array(numbers, np.int64).reshape(-1, width)
    return table.astype(np.uint32) if table.max(initial=0) < 2**32 else table


class Shard:
    """A shard's rows, which are its samples but for those that are skipped. Both count from 0 here."""

    def __init__(self, file: SourceFile, index: Arrays, wanted: Sequence[str] | None) -> None:
        self.file, self.index, self.wanted = file, index, wanted
        self.samples, self.members, self.sizes = index["samples"], index["members"], index["sizes"]
        self.text = index["text"].data
        self.about = json.loads(index["about"].tobytes())
        self.fields: list[tuple[str, bool]] = self.about["fields"]
        self.kept: np.ndarray[Any, Any] | None = None  # the sample of each row, unless all are rows

    def __len__(self) -> int:
        return len(self.samples if self.kept is None else self.kept)

    def sample_of(self, row: Any) -> Any:
        return row if self.kept is None else self.kept[row]

    def row_of(self, sample: int) -> int | None:
        row = sample if self.kept is None else int(self.kept.searchsorted(sample))
        return row if 0 <= row < len(self) and self.sample_of(row) == sample else None

    def key(self, sample: int) -> str:
        start, stop = self.samples[sample, 2:].tolist()
        return as_text(self.text[start:stop].tobytes())

    def at(self, sample: int, cause: str) -> str:
        return at_sample(self.file.path, sample + 1, self.key(sample), cause)

    def leave_out_bad(self, on_bad: Callable[[int, str], None]) -> None:
        """`on_bad` hears of each sample that gives no row, in order."""
        bad = dict(reversed(list(self._faults())))
        for sample in sorted(bad):
            on_bad(sample, self.at(sample, bad[sample]))
        if bad:
            self.kept = np.delete(np.arange(len(self.samples), dtype=self.samples.dtype), list(bad))

    def _faults(self) -> Iterator[tuple[int, str]]:
        for sample, field, cause in self.about["faults"]:
            if self.wanted is None or field == KEY or field in self.wanted:
                yield sample, cause
        for name in self.wanted or ():
            has = np.zeros(len(self.samples), bool)
            has[self.samples[:, 1].searchsorted(np.flatnonzero(self._are([name])), "right")] = True
            for sample in np.flatnonzero(~has).tolist():
                numbers = self.members[slice(*self.samples[sample, :2]), 0]
                yield sample, lacks(name, (self.fields[number][0] for number in numbers))

    def _are(self, names: Sequence[str]) -> np.ndarray[Any, Any]:
        """For each member, whether it is one of these fields."""
        return np.array([name in names for name, _ in self.fields], bool)[self.members[:, 0]]

    def mean_bytes(self) -> int:
        sizes = self.members[:, 2] if self.wanted is None else self.members[self._are(self.wanted), 2]
        return int(sizes.sum(dtype=np.int64)) // max(len(self.samples), 1)
