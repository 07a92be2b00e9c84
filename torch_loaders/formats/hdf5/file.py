"""Rows of one HDF5 file. No handle outlives a call, so forks, threads and pickles have none to share."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from ...core.column import NUMERIC_KINDS, Column, join_columns, take_column
from ...core.columns import Columns
from ...core.errors import DataError, LoaderError, import_extra
from ...core.ragged import Array, Ragged
from ...io.source_file import SourceFile

_SMALLEST_BLOCK = 1 << 16  # bytes, as are the next four
_SMALLEST_IN_ORDER = 1 << 22
_TWO_THREADS_FROM = 1 << 20
_LARGEST_BLOCK = 1 << 24
_KEPT = 64 << 20
_WIDENED = ("int8", "int16", "int32", "uint16", "uint32")
_DEFLATE = 1  # HDF5's number for the gzip filter


class Field(NamedTuple):
    """How one dataset is stored."""

    kind: str  # "dense", "ragged", "text" or "bytes"
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    block_rows: int  # rows that are read together: whole chunks where possible, as HDF5 inflates no less
    offset: int | None  # where the values lie in the file, if they can be mapped as they are


class _RecentBlocks:
    """The blocks that this process read last. It has no lock, which a fork could inherit: a race only costs a read."""

    def __init__(self) -> None:
        self.blocks: OrderedDict[Any, Column] = OrderedDict()
        self.sizes: dict[Any, int] = {}
        self.size = 0

    def add(self, key: Any, block: Column) -> None:
        self.sizes[key] = size = max(Columns({"": block}, len(block)).nbytes, _SMALLEST_BLOCK)
        self.blocks[key] = block
        self.size += size  # an upper bound, as `drop` and races do not lower it
        if self.size > _KEPT:
            self.size = sum(list(self.sizes.values()))
            with contextlib.suppress(KeyError):
                while self.size > _KEPT:
                    self.size -= self.sizes.pop(self.blocks.popitem(last=False)[0], 0)

    def drop(self, key: Any) -> None:
        self.blocks.pop(key, None)
        self.sizes.pop(key, None)


_recent = _RecentBlocks()


class Hdf5File:
    """The datasets `names`, or all that have rows. Building one reads only the file's table of contents.

    `in_order` says that the rows will be read from first to last, which larger blocks do faster.
    """

    def __init__(self, file: SourceFile, names: list[str] | None = None, in_order: bool = False) -> None:
        self.file, self.in_order = file, in_order
        with open_hdf5(self.file) as handle:
            self.fields = {name: self._describe(handle, name) for name in names or dataset_names(handle)}
        counts = {name: field.shape[0] for name, field in self.fields.items()}
        if not counts:
            raise DataError(f"{file.path}: the file holds no dataset with rows")
        if len(set(counts.values())) > 1:
            raise DataError(f"{file.path}: its datasets differ in rows, {counts}: choose among them with columns=")
        self.count = next(iter(counts.values()))
        # Integers read as int64, as in the other formats, but for bytes of images and what int64 cannot hold.
        narrow = [name for name, field in self.fields.items() if field.dtype.name in _WIDENED]
        self.widened = dict.fromkeys(narrow, np.dtype(np.int64))

    def _describe(self, handle: Any, name: str) -> Field:
        h5py = import_extra("h5py", "hdf5")
        dataset = handle.get(name)
        if not isinstance(dataset, h5py.Dataset) or not dataset.shape:
            raise DataError(f"{self.file.path}: no dataset {name!r} with rows (it has {dataset_names(handle)})")
        dtype, shape = dataset.dtype.base, dataset.shape + dataset.dtype.shape
        kind, row_bytes = "dense", max(dtype.itemsize * math.prod(shape[1:]), 1)
        if string := h5py.check_string_dtype(dtype):
            kind = "text" if string.encoding == "utf-8" else "bytes"
        elif element := h5py.check_vlen_dtype(dtype):
            kind, dtype = "ragged", np.dtype(element)
        if (kind != "dense" and len(shape) > 1) or (not string and dtype.kind not in NUMERIC_KINDS):
            raise DataError(
                f"{self.file.path}: dataset {name!r} has type {dataset.dtype} and shape {dataset.shape}, but a row "
                "must be a number, an array of numbers or one string: leave it out with columns="
            )
        if dataset.dtype.hasobject:  # such values lie elsewhere in the file, so only its size hints at theirs
            row_bytes = self.file.size // max(shape[0], 1) + 1
        chunk_rows = dataset.chunks[0] if dataset.chunks and not dataset.dtype.hasobject else 1
        chunks = math.ceil((_SMALLEST_IN_ORDER if self.in_order else _SMALLEST_BLOCK) / (chunk_rows * row_bytes))
        block_rows = min(chunks * chunk_rows, _LARGEST_BLOCK // row_bytes)
        here = self.file.is_local and dataset.file == handle  # not through a link to another file
        offset = dataset.id.get_offset() if here and kind == "dense" and _is_plain(dataset) else None
        return Field(kind, dtype, shape, max(block_rows, 1), offset if dataset.id.get_storage_size() else None)

    def take(self, rows: Array) -> Columns:
        """A copy of `rows`, which may come in any order and repeat."""
        if self.file.is_local and self.file.refreshed().stamp != self.file.stamp:
            self._check_unchanged()
        columns: dict[str, Column] = {}
        with contextlib.ExitStack() as stack:
            handles: list[Any] = []

            def dataset(name: str) -> Any:
                if not handles:
                    handles.append(stack.enter_context(open_hdf5(self.file)))
                return handles[0][name]

            for name, field in self.fields.items():
                columns[name] = self._blocks(name, rows, dataset) if field.offset is None else self._mapped(field, rows)
        return Columns(columns, len(rows), self.widened)

    def _check_unchanged(self) -> None:
        now = Hdf5File(self.file.refreshed(), list(self.fields), self.in_order)
        if now.fields != self.fields or now.file.size != self.file.size:
            raise DataError(f"{self.file.path}: the file has changed since the pipe first read it")
        self.file = now.file

    def _mapped(self, field: Field, rows: Array) -> Array:
        with self.file.open() as raw:
            view = mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ)
        return _native(np.ndarray(field.shape, field.dtype, view, field.offset or 0)[rows])

    def _blocks(self, name: str, rows: Array, dataset: Any) -> Column:
        field = self.fields[name]
        if not len(rows):
            return _read(dataset(name), field, 0, 0)
        order = None if (rows[1:] >= rows[:-1]).all() else np.argsort(rows, kind="stable")
        numbers, within = np.divmod(rows if order is None else rows[order], field.block_rows)
        bounds = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(rows)]
        pieces: list[Any] = []
        opened = None
        for first, last in itertools.pairwise(bounds):
            start = int(numbers[first]) * field.block_rows
            key = (self.file.path, self.file.stamp, name, field.block_rows, start)
            if (block := _recent.blocks.get(key)) is None:
                opened = dataset(name) if opened is None else opened
                stop = min(start + field.block_rows, self.count)
                try:
                    block = _read(opened, field, start, stop)
                except (OSError, ValueError, RuntimeError) as error:
                    raise DataError(f"{self.file.path}, rows {start} to {stop - 1} of {name!r}: {error}") from error
                _recent.add(key, block)
            pieces.append(take_column(block, within[first:last]))
            if self.in_order and within[last - 1] == len(block) - 1:
                _recent.drop(key)
        column: Any = pieces[0]
        if len(pieces) > 1:
            column = list(itertools.chain(*pieces)) if isinstance(column, list) else join_columns(pieces)
        return column if order is None else take_column(column, np.argsort(order))


@contextlib.contextmanager
def open_hdf5(file: SourceFile) -> Iterator[Any]:
    h5py = import_extra("h5py", "hdf5")
    with contextlib.ExitStack() as stack:
        try:
            handle = _open_local(h5py, file.path) if file.is_local else h5py.File(stack.enter_context(file.open()), "r")
            yield stack.enter_context(handle)
        except LoaderError:
            raise
        except (OSError, RuntimeError, KeyError) as error:
            raise DataError(f"{file.path}: cannot be read as HDF5: {error}") from error


def _open_local(h5py: Any, path: str) -> Any:
    try:
        return h5py.File(path, "r", locking=False)  # network and read-only mounts often refuse locks
    except OSError:
        return h5py.File(path, "r")  # HDF5 wants the same setting as any handle that this process already has


def dataset_names(handle: Any) -> list[str]:
    """The datasets that have rows, with those in groups as "group/name"."""
    names = list(handle)  # with links, which `visit` passes over
    handle.visit(names.append)
    return [name for name in dict.fromkeys(names) if getattr(handle.get(name), "shape", None)]


def _is_plain(dataset: Any) -> bool:
    """Whether the stored bytes are numpy's own."""
    h5py = import_extra("h5py", "hdf5")
    return dataset.dtype.kind in NUMERIC_KINDS and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)


def _native(values: Array) -> Array:
    return values.astype(values.dtype.newbyteorder("=").str, copy=False)


def _read(dataset: Any, field: Field, start: int, stop: int) -> Column:
    if field.kind == "dense":
        inflated = _inflate(dataset, start, stop)
        return _native(dataset[start:stop] if inflated is None else inflated)
    values = dataset[start:stop].tolist()
    if field.kind == "ragged":
        ragged = Ragged.from_arrays(values)
        return ragged.with_values(_native(ragged.values if len(ragged.values) else np.zeros(0, field.dtype)))
    return [value.decode() for value in values] if field.kind == "text" else values


def _inflate(dataset: Any, start: int, stop: int) -> Array | None:
    """Gzipped chunks through isal, which is twice as fast as HDF5's zlib and frees the GIL. None leaves it to HDF5."""
    options = dataset.id.get_create_plist()
    if options.get_nfilters() != 1 or options.get_filter(0)[0] != _DEFLATE or not _is_plain(dataset):
        return None
    chunk, dtype, shape = dataset.chunks, dataset.dtype, dataset.shape
    rows, chunk_bytes = np.empty((stop - start, *shape[1:]), dtype), dtype.itemsize * math.prod(chunk)
    across = [range(0, size, step) for size, step in zip(shape[1:], chunk[1:], strict=True)]
    corners = list(itertools.product(range(start - start % chunk[0], stop, chunk[0]), *across))

    def fill(some: list[tuple[int, ...]]) -> None:
        for corner in some:
            skipped, data = dataset.id.read_direct_chunk(corner)
            data = data if skipped else isal_zlib.decompress(data, bufsize=chunk_bytes)
            values = np.frombuffer(data, dtype).reshape(chunk)[max(start - corner[0], 0) :]
            at = (max(corner[0] - start, 0), *corner[1:])
            target = rows[tuple(slice(first, first + size) for first, size in zip(at, values.shape, strict=True))]
            target[...] = values[tuple(map(slice, target.shape))]

    half = len(corners) // 2
    try:
        if half and rows.nbytes >= _TWO_THREADS_FROM:
            with ThreadPoolExecutor(1) as pool:
                other = pool.submit(fill, corners[half:])
                fill(corners[:half])
            other.result()
        else:
            fill(corners)
    except Exception:  # a chunk that was never written, or a damaged one, which HDF5 then reports
        return None
    return rows
