"""One pass over a source: its columns and their lengths, or all its faults."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..core.column import MISSING, Column, is_sequence, to_values, values_of
from ..core.columns import Columns
from ..core.errors import DataError
from ..core.mapped import as_stream, describe_row
from ..core.node import Node
from ..core.ragged import Ragged
from ..core.stream import Context
from ..io.file_format import FileFormat
from .display import Block, Line, Report, Table, shortened
from .lengths import Lengths

_PRINTED_COLUMNS = 100


def chunks_of(node: Node, most: int | None = None) -> Iterator[Columns]:
    """The rows of epoch 0, or the first `most`."""
    chunks: Any = as_stream(node).read(Context())
    with contextlib.closing(chunks):
        for chunk in chunks:
            columns = chunk.columns if most is None else chunk.columns.slice(0, most)
            yield columns
            if most is not None and not (most := most - len(columns)):
                return


@dataclasses.dataclass
class ColumnSurvey:
    types: Counter[str] = dataclasses.field(default_factory=Counter)
    lengths: Lengths = dataclasses.field(default_factory=Lengths)

    def add(self, column: Column, dtype: Any) -> None:
        if isinstance(column, list):
            values = [value for value in column if value is not MISSING]
            self.types.update(map(_type_name, values))
            self.lengths.add([len(x) for x in values if isinstance(x, str | bytes | list) or is_sequence(x)])
        elif isinstance(column, Ragged) or column.ndim > 1:
            self.types[f"list of {dtype}"] += len(column)
            self.lengths.add(column.lengths if isinstance(column, Ragged) else [column.shape[1]] * len(column))
        else:
            self.types[_type_name(to_values(values_of(column)[:1].astype(dtype))[0])] += len(column)

    @property
    def unit(self) -> str:
        return "characters" if "str" in self.types else "bytes" if "bytes" in self.types else "values"


def _type_name(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"list of {value.dtype}"
    return "null" if value is None else type(value).__name__


class Survey(Report):
    def __init__(self) -> None:
        self.rows = 0
        self.columns: dict[str, ColumnSurvey] = {}

    def add(self, columns: Columns) -> None:
        self.rows += len(columns)
        for name, column in columns.stored.items() if len(columns) else ():
            self.columns.setdefault(name, ColumnSurvey()).add(column, columns.dtype(name))

    def longest(self) -> str | None:
        """The column that holds the most text or numbers."""
        sized = [name for name, column in self.columns.items() if column.lengths]
        return max(sized, key=lambda name: self.columns[name].lengths.sum, default=None)

    def _blocks(self) -> Iterator[Block]:
        rows = []
        for name, column in list(self.columns.items())[:_PRINTED_COLUMNS]:
            kinds = [kind + f" ({count:,})" * (len(column.types) > 1) for kind, count in column.types.most_common()]
            sizes = [f"{column.lengths.quantile(share):,}" if column.lengths else "" for share in (0, 0.5, 1)]
            rows.append([shortened(name, 40), ", ".join(kinds), f"{self.rows - column.types.total():,}", *sizes])
        if rows:
            yield Table(["column", "type", ">missing", ">shortest", ">median", ">longest"], rows)
        if len(self.columns) > _PRINTED_COLUMNS:
            yield Line(f"… and {len(self.columns) - _PRINTED_COLUMNS:,} more columns")


def check_source(node: Node, text_column: str | None, fault: Callable[[str], None], warn: Callable[[str], None]) -> int:
    """Read all of a source, call `fault` for each bad line or file, and return the number of good rows.

    `warn` hears of what a reader repairs. With `text_column`, a row that holds no text there is bad too.
    """
    good = 0
    for part in node.partitions():
        if isinstance(file_format := getattr(part, "format", None), FileFormat):
            part = part.replaced(format=_reporting(file_format, fault, warn))
        try:
            for columns in chunks_of(part):
                bad = list(_without_text(columns, text_column)) if text_column else []
                good += len(columns) - len(bad)
                for index, cause in bad:
                    fault(f"{describe_row(columns, index)}: {cause}")
        except DataError as error:
            fault(str(error))
    return good


def _reporting(file_format: FileFormat, fault: Callable[[str], None], warn: Callable[[str], None]) -> Any:
    said: tuple[str, int] | None = None

    def bad_row(path: str, line: int, cause: str) -> None:
        nonlocal said
        if said != (path, line):  # an overlong line is met once for each piece of it
            said = path, line
            fault(f"{path}, line {line}: {cause}")

    return file_format.replaced(
        on_error="skip",
        bad_row=bad_row,
        bad_file=lambda path, cause, where="": fault(f"{path}{where}: {cause}"),
        note=lambda kind, path, line, message: warn(message),
    )


def _without_text(columns: Columns, name: str) -> Iterator[tuple[int, str]]:
    for index, value in enumerate(to_values(columns[name]) if name in columns else [MISSING] * len(columns)):
        if value is MISSING:
            yield index, f"no column {name!r}"
        elif not isinstance(value, str):
            yield index, f"column {name!r} must hold text, found {_type_name(value)}"
