"""`read_webdataset`: tar shards as a stream, or in place through an index."""

from __future__ import annotations

import re
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from ..extend import (
    Columns,
    DamagedFile,
    DataError,
    Format,
    PathsLike,
    Pipe,
    Source,
    SourceFile,
    check_choice,
    check_columns,
    check_paths,
    lazy,
    read_ranges,
    stored_indexes,
)
from .headers import image_size, pillow
from .tar import Member, as_text, open_tar
from .tar_index import VERSION, Shard, build_index
from .tar_samples import (
    KEY,
    SIZES,
    BadField,
    Keys,
    Sample,
    about_ignored,
    at_sample,
    check_keys,
    decoded,
    image_field,
    is_image,
    samples_of,
)

Rows = np.ndarray[Any, Any]

# Named one by one, so that any other file is read, and fails if it is no tar.
_SIDE_FILE = re.compile(
    r"/(?:README|LICEN[CS]E|\w+SUMS)$|\.(?:parquet|jsonl?|csv|tsv|txt|md|log|ya?ml|idx|index|sqlite|md5|sha\d*|py)"
    r"(?:\.gz)?$",
    re.IGNORECASE,
)
_HELD_BYTES, _HELD_SAMPLES = 8 << 20, 256
_MIXED, _CHECKED = "mixed", "checked"
_QUICKLY_INDEXED = 32 << 20  # bytes
_SHARDS_AT_ONCE = 8


def read_webdataset(
    paths: PathsLike,
    indexed: bool = False,
    *,
    columns: Sequence[str] | None = None,
    sizes: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
    storage_options: dict[str, Any] | None = None,
) -> Pipe:
    """The samples of tar shards, by WebDataset's rules: each row has `__key__`, and a column for each field.

    Text, JSON, class and `.npy` fields are decoded, and all others stay bytes. Nothing is unpickled. The pipe is a
    stream; with `indexed`, plain tars are read in place, in any order, through an index in the cache folder.

    Only `columns` are read, and every sample must have them. `sizes` adds the `width` and `height` of a sample's image.
    `on_error="skip"` counts and logs bad samples and damaged shards in place of raising `DataError`.

    >>> import tarfile
    >>> with tarfile.open("shard.tar", "w") as tar:
    ...     tar.add("notes.txt")
    >>> tl.read_webdataset("shard.tar", indexed=True)[0]
    {'__key__': 'notes', 'txt': 'one two\\nthree\\n'}
    """
    for name, flag in (("indexed", indexed), ("sizes", sizes)):
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {flag!r:.60}")
    check_choice("on_error", on_error, ("raise", "skip"))
    if sizes:
        pillow()
    options = check_columns(columns), bool(sizes), on_error
    if indexed:
        return Pipe(IndexedTarShards(paths, storage_options, *options))
    return TarShards(*options).pipe(paths, storage_options=storage_options)


class _Shards:
    """What the stream and the indexed source share."""

    is_pure = True
    note: Any

    def __init__(self, columns: list[str] | None, sizes: bool, on_error: str) -> None:
        self.columns, self.sizes, self.on_error = columns, sizes, on_error

    def choose_files(self, files: Sequence[SourceFile]) -> Sequence[SourceFile]:
        if not (shards := [file for file in files if not _SIDE_FILE.search(file.path.replace("\\", "/"))]):
            raise DataError(f"{files[0].path}: not a tar by its name, and nor is any other file of these paths")
        return shards

    def column_names(self) -> list[str] | None:
        return self.columns and list(dict.fromkeys([*self.columns, *SIZES * self.sizes]))

    def state_settings(self) -> dict[str, Any]:
        """Not `on_error`, so that a run which a bad sample has ended can go on with "skip"."""
        return {"columns": self.columns} if self.columns else {}

    def label(self, paths: str) -> str:
        options = {"indexed": isinstance(self, Source), "columns": self.columns, "sizes": self.sizes}
        shown = "".join(f", {name}={value!r}" for name, value in options.items() if value)
        return f"read_webdataset({paths}{shown}" + ", on_error='skip'" * (self.on_error == "skip") + ")"

    @lazy
    def wanted(self) -> list[str] | None:
        """The fields among `columns`."""
        return self.columns and [name for name in self.columns if name not in (KEY, *SIZES * self.sizes)]

    def bad_sample(self, path: str, number: int, message: str) -> None:
        if self.on_error == "raise":
            raise DataError(message) from None
        self.note("skipped_rows", path, number, f"skipped {message}")

    def bad_shard(self, path: str, message: str) -> None:
        if self.on_error == "raise":
            raise DataError(message) from None
        self.note("damaged_files", path, 0, f"skipped the rest of {message}")

    def no_size(self, path: str, number: int, key: str) -> None:
        cause = "no image with a header that can be read, so width and height are 0"
        self.note("unreadable_headers", path, number, at_sample(path, number, key, cause))

    def check_present(self, path: str, fields: Collection[str]) -> None:
        """Of a whole shard. A misspelt column must not skip every sample."""
        if fields and (absent := [name for name in self.wanted or () if name not in fields]):
            raise DataError(f"{path}: no sample has the field {absent[0]!r} (they have {sorted(fields)[:20]})")

    def check_names(self, path: str, fields: Any) -> None:
        if self.sizes and (taken := [name for name in SIZES if name in fields]):
            raise DataError(f"{path}: sizes=True would overwrite the field {taken[0]!r}")


class TarShards(_Shards, Format):
    """A mark is a sample's offset and number, and what is known of the fields of those before it.

    Members that lie apart show only when the later one is reached. So samples are held back a little, and a plain local
    tar is looked through once a sample might be a part. While all samples have the same fields, which the mark says by
    their checksum, none that follows with these can be the rest of one.
    """

    def read_from(self, file: SourceFile, mark: Any) -> Iterator[tuple[Any, int, Any]]:
        for sample, at in self._held_back(file, mark):
            try:
                if cause := sample.fault(self.wanted):
                    raise BadField(cause)
                row = self._row(file.path, sample)
            except BadField as error:
                self.bad_sample(file.path, sample.number, at_sample(file.path, sample.number, sample.key, str(error)))
            else:
                yield row, sample.number, at

    def _row(self, path: str, sample: Sample) -> dict[str, Any]:
        fields = sample.fields
        row: dict[str, Any] = {KEY: sample.key}
        for name in fields if self.wanted is None else self.wanted:
            row[name] = decoded(name, fields[name])
        if self.sizes:
            self.check_names(path, fields)
            image = fields.get(image_field(fields) or "")
            if not (size := image and image_size(image)):
                self.no_size(path, sample.number, sample.key)
            row |= zip(SIZES, size or (0, 0), strict=True)
        return {name: row[name] for name in self.column_names() or ()} if self.columns else row

    def _held_back(self, file: SourceFile, mark: Any) -> Iterator[tuple[Sample, Any]]:
        held: deque[tuple[Sample, Any]] = deque()
        most, damage, fields = _HELD_BYTES // file.at_once, None, set[str]()
        try:
            for sample, at in self._checked(file, mark):
                held.append((sample, at))
                fields.update(sample.fields)
                while len(held) > _HELD_SAMPLES or sample.begin - held[0][0].begin > most:
                    yield held.popleft()
        except DamagedFile as error:
            damage = str(error)
        if not (mark or damage):
            self.check_present(file.path, fields)
        yield from held
        if damage:
            self.bad_shard(file.path, damage)

    def _checked(self, file: SourceFile, mark: Any) -> Iterator[tuple[Sample, Any]]:
        offset, number, known = mark or (0, 1, None)
        keys, wanted, names = Keys(file.path), self.wanted, None

        def take(field: str, member: Member) -> bytes | None:
            is_read = wanted is None or field in wanted or (self.sizes and is_image(field))
            return tar.data(member) if is_read else None

        def on_ignored(number: int, members: list[Member]) -> None:
            self.note("ignored_members", file.path, number, about_ignored(file.path, members), len(members))

        with open_tar(file, offset) as tar:
            can_look = tar.is_plain and not file.by_request
            for sample in samples_of(tar, take, on_ignored, number):
                at = [sample.begin, sample.number, known]
                if known not in (_MIXED, _CHECKED) and sample.fields.keys() != names:
                    names = sample.fields.keys()
                    checksum = zlib.crc32(ascii(sorted(names)).encode())
                    known = checksum if known in (None, checksum) else _MIXED
                if can_look and known != _CHECKED and (known == _MIXED or (len(sample.fields) == 1 and not wanted)):
                    check_keys(file)
                    known = _CHECKED
                if known != _CHECKED:
                    keys.add(sample)
                yield sample, at
        if offset and known == _MIXED:  # the keys before the mark were not seen
            check_keys(file)


class IndexedTarShards(_Shards, Source):
    file_by_file = True

    def __init__(self, paths: PathsLike, storage_options: dict[str, Any] | None, *options: Any) -> None:
        super().__init__(*options)
        self.files, self.storage_options = check_paths(paths), storage_options

    @lazy
    def shards(self) -> list[Shard]:
        files, decodes = self.listed_files, self.on_error == "skip"
        indexes = stored_indexes(
            "checked " * decodes + "tar index" + " with sizes" * self.sizes,
            [[file] for file in files],
            lambda group: build_index(group[0], self.sizes, decodes),
            version=VERSION,
            threads=_SHARDS_AT_ONCE if any(file.by_request for file in files) else 1,
        )
        return [self._opened(Shard(file, index, self.wanted)) for file, index in zip(files, indexes, strict=True)]

    def _opened(self, shard: Shard) -> Shard:
        path, about = shard.file.path, shard.about
        self.check_names(path, fields := {name for name, _ in shard.fields})
        if not about["damage"]:
            self.check_present(path, fields)
        shard.leave_out_bad(lambda sample, message: self.bad_sample(path, sample + 1, message))
        if about["damage"]:
            self.bad_shard(path, about["damage"])
        self.note("ignored_members", path, 0, about["about_ignored"], about["ignored"])
        for sample in np.flatnonzero(shard.sizes[:, 0] == 0).tolist():
            if shard.row_of(sample) is not None:
                self.no_size(path, sample + 1, shard.key(sample))
        return shard

    @lazy
    def firsts(self) -> Rows:
        """The first row of each shard, and then the length."""
        return np.cumsum([0, *map(len, self.shards)])

    @lazy
    def mean_bytes(self) -> Rows:
        return np.array([shard.mean_bytes() for shard in self.shards], np.int64)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def opens_slowly(self) -> bool:
        return sum(file.size for file in self.listed_files) > _QUICKLY_INDEXED

    def _shards_of(self, rows: Any) -> Any:
        return self.firsts.searchsorted(rows, "right") - 1

    def row_bytes(self, rows: Rows) -> Rows:
        return self.mean_bytes[self._shards_of(rows)]

    def locate(self, row: int) -> tuple[str, int]:
        shard = self.shards[number := self._shards_of(row)]
        return shard.file.path, int(shard.sample_of(row - self.firsts[number])) + 1

    def rows_at(self, path: str, line: int) -> list[int]:
        pairs = zip(self.shards, self.firsts.tolist(), strict=False)
        found = ((first, shard.row_of(line - 1)) for shard, first in pairs if shard.file.path == path)
        return [first + row for first, row in found if row is not None]

    def read(self, rows: Rows) -> Columns:
        return self._columns(rows, self.column_names())

    def take_columns(self, rows: Rows, names: Sequence[str]) -> Columns:
        return self._columns(rows, [name for name in names if name in (self.column_names() or names)])

    def _columns(self, rows: Rows, names: list[str] | None) -> Columns:
        numbers = self._shards_of(rows)
        inside = rows - self.firsts[numbers]
        if self.sizes and names is not None and set(names) <= set(SIZES):
            columns = Columns({}, len(rows))
        else:
            columns = Columns.from_rows(self._rows(numbers.tolist(), inside.tolist(), names))
        if self.sizes:
            columns = columns.updated(dict(zip(SIZES, self._sizes(numbers, inside), strict=True)))
        return columns if names is None else columns.keep(name for name in names if name in columns)

    def _sizes(self, numbers: Rows, inside: Rows) -> Rows:
        sizes, order = np.empty((2, len(numbers)), np.int64), np.argsort(numbers)
        for where in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else ():
            shard = self.shards[numbers[where[0]]]
            sizes[:, where] = shard.sizes[shard.sample_of(inside[where])].T
        return sizes

    def _rows(self, numbers: list[int], inside: list[int], names: list[str] | None) -> list[dict[str, Any]]:
        found, ranges = [], []
        for number, row in zip(numbers, inside, strict=True):
            shard = self.shards[number]
            sample = shard.sample_of(row)
            first, last, start, stop = shard.samples[sample].tolist()
            fields: dict[str, Any] = {KEY: as_text(shard.text[start:stop].tobytes())}
            for field, start, size in shard.members[first:last].tolist():
                name, is_held = shard.fields[field]
                if names is None or name in names:
                    fields[name] = shard.text[start : start + size].tobytes() if is_held else None
                    if not is_held:
                        ranges.append((shard.file, start, start + size))
            found.append((shard, sample, fields))
        contents = iter(read_ranges(ranges))
        for shard, sample, fields in found:
            try:
                for name, held in fields.items():
                    if name != KEY:
                        fields[name] = decoded(name, next(contents) if held is None else held)
            except BadField as error:
                raise DataError(shard.at(int(sample), str(error))) from None
        return [fields for _, _, fields in found]
