"""The rows of one listed JSON, CSV or Parquet file, for a source that keeps a table beside its data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..io.source_file import SourceFile
from .csv.format import Csv
from .jsonl import JsonLines
from .parquet import Parquet


def read_table(
    file: SourceFile, kind: str, encoding: str | None = None, on_repair: Callable[[str, str], None] | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row after its line, as `read_jsonl`, `read_csv` or `read_parquet` gives it: `kind` is the name's end.

    `on_repair` is told the kind of each thing that the reader would count, and a message.
    """
    reader = Parquet() if kind == "parquet" else {"jsonl": JsonLines, "csv": Csv}[kind](encoding=encoding)
    for block in reader.replaced(listener=on_repair).read(file):
        file.check_unchanged()
        yield from zip(block.lines.tolist(), block.columns.rows(), strict=True)
