"""`Columns`: a chunk of rows, stored by column. It is all that travels between nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from .column import (
    MISSING,
    Column,
    cast,
    join_columns,
    slice_column,
    take_column,
    to_column,
    to_ragged,
    to_values,
    values_of,
    writable,
)
from .errors import MissingColumn
from .permutation import hash_rows
from .ragged import Array, Ragged

ITEM = "<item>"
"""The column that holds whole items: rows that are not dicts, and batches."""


class Span(NamedTuple):
    """A source row, or the tokens `start:stop` of it. The later fields say where it stands in the traced item."""

    file: str | None
    line: int | None  # from 1
    row: int  # from 0, in the file, or in the source if there is no file
    start: int | None = None
    stop: int | None = None
    slot: int = 0  # the row of the batch
    at: int | None = 0  # the position in that row; None once the tokens were changed in a way that cannot be followed
    source: str | None = None  # the name of its input in a mix or zip
    filler: bool = False  # `shard` used the row again to fill the last step
    ids: Array | None = None  # the tokens, if they were read
    decoder: Any = None  # see `Step.decoder`
    replaces: str | None = None  # where the failed row was for which this one stands in

    def __str__(self) -> str:
        where = f"row {self.row}" if self.line is None else f"line {self.line}"
        return where if self.file is None else f"{self.file}, {where}"


class Origin(NamedTuple):
    """Where the rows of a stream's chunk came from, one entry a row."""

    ids: Array  # uint64: names the row in the whole stream, whichever reader meets it; seeds random maps
    files: Array  # object: the path; None for rows from memory; or a function from a row number to its `Link`
    lines: Array  # int64, from 1

    def take(self, rows: Array | slice) -> Origin:
        return Origin(self.ids[rows], self.files[rows], self.lines[rows])

    def locate(self, index: int) -> Any:
        """The row's `Span`; or, if the stream read it from an indexed node, its `Link` to that."""
        file, line = self.files[index], int(self.lines[index])
        return file(line - 1) if callable(file) else Span(file, None if file is None else line, line - 1)

    def describe(self, index: int) -> str:
        return str(self.locate(index))


class Columns:
    """`count` rows as named columns.

    An integer column may be stored narrower than it is: `dtypes` then holds its true type, to which `columns[name]`
    widens it. Token ids so stay at two bytes until a batch is cut. No stage writes into the arrays it is given.
    """

    __slots__ = ("count", "dtypes", "origin", "stored")

    def __init__(
        self,
        stored: dict[str, Column],
        count: int,
        dtypes: Mapping[str, np.dtype[Any]] | None = None,
        origin: Origin | None = None,
    ) -> None:
        self.stored = stored
        self.count = count
        self.dtypes = dtypes or {}
        self.origin = origin

    @classmethod
    def of_items(cls, items: list[Any], origin: Origin | None = None) -> Columns:
        """Items that pass through untouched."""
        return cls({ITEM: items}, len(items), None, origin)

    @classmethod
    def from_rows(cls, rows: list[Any], origin: Origin | None = None) -> Columns:
        kinds = set(map(type, rows)) - {dict}
        if not all(issubclass(kind, Mapping) for kind in kinds):
            return cls._of_mixed(rows, origin)
        names = list(rows[0]) if rows else []
        try:
            if kinds or set(map(len, rows)) - {len(names)}:
                raise KeyError
            values = {name: [row[name] for row in rows] for name in names}
        except KeyError:
            names = list({name: None for row in rows for name in row})
            values = {name: [row.get(name, MISSING) for row in rows] for name in names}
        if not all(isinstance(name, str) for name in names):
            return cls._of_mixed(rows, origin)
        return cls({name: to_column(column) for name, column in values.items()}, len(rows), None, origin)

    @classmethod
    def _of_mixed(cls, rows: list[Any], origin: Origin | None) -> Columns:
        """A dict among other values reads back as it would among dicts."""
        if len(rows) > 1:
            rows = [cls.from_rows([row]).rows()[0] if isinstance(row, Mapping) else row for row in rows]
        return cls.of_items(rows, origin)

    def rows(self) -> list[Any]:
        if ITEM in self.stored:
            return to_values(self[ITEM])
        if not self.stored:
            return [{} for _ in range(self.count)]
        names = list(self.stored)
        values = [to_values(writable(self[name])) for name in names]
        if any(self.gaps(name) for name in names):
            pairs = map(zip, repeat(names), zip(*values, strict=True))
            return [{name: value for name, value in row if value is not MISSING} for row in pairs]
        first = names[0]
        rows = [{first: value} for value in values[0]]
        for name, column in zip(names[1:], values[1:], strict=True):  # faster than a dict(zip()) for each row
            for row, value in zip(rows, column, strict=True):
                row[name] = value
        return rows

    def each(self) -> Iterable[Any]:
        """The rows, for a reader that takes them once and in order."""
        return self.rows()

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __getitem__(self, name: str) -> Column:
        if name not in self.stored:
            raise MissingColumn(name, 0, self.stored)
        return cast(self.stored[name], self.dtypes[name]) if name in self.dtypes else self.stored[name]

    def gaps(self, name: str) -> list[int]:
        """The rows that lack column `name`."""
        column = self.stored[name]
        return [row for row, value in enumerate(column) if value is MISSING] if isinstance(column, list) else []

    def require(self, name: str) -> Column:
        """The column as stored, perhaps narrow. A row without it is an error."""
        if name not in self.stored:
            raise MissingColumn(name, 0, self.stored)
        if gaps := self.gaps(name):
            raise MissingColumn(name, gaps[0])
        return self.stored[name]

    def ragged(self, name: str) -> Ragged:
        """A column of sequences as stored, perhaps narrow."""
        return to_ragged(self.require(name), name)

    def dtype(self, name: str) -> np.dtype[Any] | None:
        column = self.stored[name]
        return None if isinstance(column, list) else self.dtypes.get(name, values_of(column).dtype)

    def keep(self, names: Iterable[str]) -> Columns:
        return self.renamed({name: name for name in names})

    def renamed(self, sources: Mapping[str, str]) -> Columns:
        """Only the columns `sources.values()`, each under its key."""
        dtypes = {new: self.dtypes[old] for new, old in sources.items() if old in self.dtypes}
        return Columns({new: self.stored[old] for new, old in sources.items()}, self.count, dtypes, self.origin)

    def updated(self, columns: Mapping[str, Column], dtypes: Mapping[str, np.dtype[Any]] | None = None) -> Columns:
        """With `columns` added or replaced; `dtypes` names those among them that are stored narrow."""
        kept = {name: dtype for name, dtype in self.dtypes.items() if name not in columns}
        return Columns({**self.stored, **columns}, self.count, {**kept, **(dtypes or {})}, self.origin)

    @property
    def source(self) -> Origin:
        """`origin`, which the chunks of a stream always have."""
        assert self.origin
        return self.origin

    def rekeyed(self, key: int | Array) -> Columns:
        """With new row ids, so that a random map treats these rows unlike others that had the same."""
        return self.with_origin(self.source._replace(ids=hash_rows(key, self.source.ids)))

    def with_origin(self, origin: Origin | None) -> Columns:
        return Columns(self.stored, self.count, self.dtypes, origin)

    def slice(self, start: int, stop: int) -> Columns:
        stop = min(stop, self.count)
        if start == 0 and stop == self.count:
            return self
        stored = {name: slice_column(column, start, stop) for name, column in self.stored.items()}
        return Columns(stored, stop - start, self.dtypes, self.origin and self.origin.take(slice(start, stop)))

    def take(self, rows: Array) -> Columns:
        """A copy of the given rows."""
        stored = {name: take_column(column, rows) for name, column in self.stored.items()}
        return Columns(stored, len(rows), self.dtypes, self.origin and self.origin.take(rows))

    @classmethod
    def concat(cls, chunks: Sequence[Columns]) -> Columns:
        chunks = [chunk for chunk in chunks if chunk.count] or chunks[:1] or [cls({}, 0)]
        if len(chunks) == 1:
            return chunks[0]
        origins = [chunk.origin for chunk in chunks if chunk.origin]
        origin = Origin(*map(np.concatenate, zip(*origins, strict=True))) if len(origins) == len(chunks) else None
        if any(ITEM in chunk for chunk in chunks):
            return cls.of_items([row for chunk in chunks for row in chunk.rows()], origin)
        stored: dict[str, Column] = {}
        dtypes = {}
        for name in {name: None for chunk in chunks for name in chunk.stored}:
            kinds = [chunk.dtype(name) if name in chunk.stored else None for chunk in chunks]
            joined = None
            if kinds[0] is not None and len(set(kinds)) == 1:
                joined = join_columns([chunk.stored[name] for chunk in chunks])
                if joined is not None and values_of(joined).dtype != kinds[0]:
                    dtypes[name] = kinds[0]
            if joined is None:
                lists = (to_values(writable(c[name])) if name in c else [MISSING] * c.count for c in chunks)
                stored[name] = [value for values in lists for value in values]
            else:
                stored[name] = joined
        return cls(stored, sum(chunk.count for chunk in chunks), dtypes, origin)

    @classmethod
    def merge(cls, chunks: Sequence[Columns], places: Array) -> Columns:
        """The rows of `chunks`, one chunk after another, sorted by their `places`."""
        if (places[1:] >= places[:-1]).all():
            return cls.concat(chunks)
        order, first = np.argsort(places), chunks[0]
        forms = {
            tuple((name, each.dtype(name), getattr(x, "shape", ())[1:], type(x)) for name, x in each.stored.items())
            for each in chunks
        }
        if first.origin or len(forms) > 1 or any(kind is not np.ndarray for *_, kind in forms.pop()):
            return cls.concat(chunks).take(order)
        # Dense rows, as packed ones are, need only one copy.
        targets, stored = np.split(np.argsort(order), np.cumsum(list(map(len, chunks)))[:-1]), {}
        for name in first:
            arrays: list[Any] = [each.stored[name] for each in chunks]
            stored[name] = dense = np.empty(
                (len(places), *arrays[0].shape[1:]), np.result_type(*{x.dtype for x in arrays})
            )
            for array, target in zip(arrays, targets, strict=True):
                dense[target] = array
        return cls(dict(stored), len(places), {name: dtype for each in chunks for name, dtype in each.dtypes.items()})

    @property
    def nbytes(self) -> int:
        """Roughly the memory that the rows hold."""
        return sum(size_of(column) for column in self.stored.values())


def size_of(value: Any) -> int:
    """Roughly the memory that a value holds. A list is judged by its first and last values."""
    if isinstance(value, Ragged):
        return value.values.nbytes + value.offsets.nbytes
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, tuple):
        return sum(map(size_of, value))
    if isinstance(value, list):
        return len(value) * (size_of(value[0]) + size_of(value[-1])) // 2 if value else 0
    size = len(value) + 32 if isinstance(value, str | bytes) else getattr(value, "nbytes", None)
    return size if isinstance(size, int) else 32


Reader = Callable[[int, int], Columns]
"""Reads `start:stop` of the rows that were planned."""
