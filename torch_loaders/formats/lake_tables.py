"""Noticing that Parquet files belong to a Delta or Iceberg table, whose log says which of them still count."""

from __future__ import annotations

import contextlib
import glob
import os
import posixpath
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from ..io.source_file import SourceFile
from ..sources.files import evenly

_MOST_ASKED = 16  # folders of a remote listing: each costs a request or two
_READERS = {
    "a Delta": "deltalake.DeltaTable(path).to_pyarrow_table()",
    "an Iceberg": "pyiceberg's table.scan().to_arrow()",
}


def warn_of_tables(found: Sequence[SourceFile]) -> None:
    folders = {_above_partitions(file.path.replace(os.sep, "/")): file for file in found}
    local = [file for file in folders.values() if file.is_local]
    remote = [file for file in folders.values() if not file.is_local]
    for file in [*local, *(remote[index] for index in evenly(len(remote), _MOST_ASKED))]:
        kind = None
        with contextlib.suppress(Exception):  # one may be allowed to read the data and nothing beside it
            kind = _table_of(file)
        if kind:
            warnings.warn(
                f"{file.path} is part of {kind} table, whose files also hold deleted rows and earlier versions of "
                f"rows. read_parquet() reads them all: write the current rows, from {_READERS[kind]}, to a new "
                "folder, or give it a list of the current files",
                stacklevel=2,
            )
            return


def _above_partitions(path: str) -> str:
    folder = posixpath.dirname(path)
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    return folder


def _table_of(file: SourceFile) -> str | None:
    if file.is_local:
        return _kind(file.path.replace(os.sep, "/"), os.path.isdir, lambda at, end: glob.glob(glob.escape(at) + end))
    from ..io.remote import filesystem

    fs, name = filesystem(file.path, file.options)  # type: ignore[attr-defined]
    if "http" in fs.protocol:
        return None
    if "hf" in fs.protocol:  # requests are scarce there, so only the folders that were just listed are asked
        return _kind(name, lambda at: posixpath.dirname(at) in fs.dircache and fs.isdir(at), lambda at, end: None)
    return _kind(name, fs.isdir, lambda at, end: fs.glob(at + end))


def _kind(path: str, is_folder: Callable[[str], bool], matches: Callable[[str, str], Any]) -> str | None:
    folder = _above_partitions(path)
    parent, name = posixpath.split(folder)
    # Delta may spread its files over folders with random names of two letters.
    if is_folder(f"{folder}/_delta_log") or (len(name) == 2 and is_folder(f"{parent}/_delta_log")):
        return "a Delta"
    table, is_in_data, _ = f"{folder}/".rpartition("/data/")
    return "an Iceberg" if is_in_data and matches(table, "/metadata/*.metadata.json*") else None
