"""Finding the parts of one cache, and making those that are missing."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..core.columns import Columns
from ..core.errors import check_int
from ..core.mapped import as_stream
from ..core.node import Node
from ..core.stream import Context
from ..io.source_file import SourceFile
from .build_progress import BuildProgress
from .checked_json import read_sealed, write_sealed
from .folder import CacheFolder, check_unchanged
from .keys import Fingerprint, Fingerprints
from .layout import Record
from .leases import Lease
from .part_writer import write_part
from .parts import OnePart
from .segments import Segments

_MOST_THREADS = 4  # each holds a segment, and tokenizers bring threads of their own
_PROBED_ROWS = 3

Manifest = dict[str, Any]


def build_threads(node: Node, workers: int | None) -> int:
    if workers is not None:
        return check_int("workers", workers, 1)
    # The user's functions are not known to be safe in threads.
    return 1 if node.traits.user_code else min(os.cpu_count() or 1, _MOST_THREADS)


def source_files(node: Node) -> list[SourceFile]:
    return [file for step in node.running() for file in step.source_files()]


def step_labels(node: Node) -> list[str]:
    return [label for step in node.walk() if (label := step.label())]


class PartMaker:
    """Runs partitions into parts, from several threads, under one progress bar."""

    def __init__(self, partitions: Sequence[Node], title: str, epoch: int = 0) -> None:
        self.partitions, self.epoch = partitions, epoch
        sizes = [sum(file.size for file in source_files(partition)) for partition in partitions]
        self.progress = BuildProgress(title, sizes)
        self.ready, self.cancelled = threading.Lock(), threading.Event()

    def __enter__(self) -> PartMaker:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancelled.set()
        self.progress.close()

    def write(self, part: int, draft: Path) -> Record:
        partition = self.partitions[part]
        with self.ready:  # one thread loads the tokenizer; the others wait for it
            self.progress.show()
            partition.prepare()
        try:
            record = write_part(self._chunks(partition), draft)
        except Exception:
            self._check_sources(partition)  # a file that is being written is the better explanation of a broken line
            raise
        self._check_sources(partition)
        self.progress.done(part)
        return record

    def _check_sources(self, partition: Node) -> None:
        for file in source_files(partition):
            check_unchanged(file)

    def _chunks(self, partition: Node) -> Iterator[Columns]:
        source = next(partition.walk())
        for chunk in as_stream(partition).read(Context(self.epoch)):
            if self.cancelled.is_set():
                raise InterruptedError("the build was interrupted")
            columns, origin = chunk.columns, chunk.columns.origin
            self.progress.add_rows(len(columns))
            if isinstance(source, OnePart) and origin:  # its rows are counted from 1; it knows their lines
                files, lines = source.whole.origins(origin.lines - 1 + source.start)
                columns = columns.with_origin(origin._replace(files=files, lines=lines))
            yield columns


class Build:
    """There are three kinds of key: of the steps alone (the recipe); of the steps and every file's name and stamp,
    which finds the manifest without reading a file; and of the steps and one partition's content, which names a part.
    """

    def __init__(self, node: Node, folder: CacheFolder, version: Any, workers: int) -> None:
        self.node, self.folder, self.workers = node, folder, workers
        self.partitions = node.partitions()
        # Before the user's functions run, which may change the values that they capture.
        fingerprint = Fingerprints()
        self.prints = [fingerprint((version, partition)) for partition in self.partitions]
        self.files = list({file: None for each in self.prints for file in each.files})
        self.recipe = Fingerprint("", []).filled(sorted({each.digest for each in self.prints}))
        stamped = (each.filled(f"{file.path}\0{file.stamp}" for file in each.files) for each in self.prints)
        self.listing = Fingerprint("", []).filled(stamped)
        self.generation = folder.generation(self.recipe)
        self.hashes: dict[SourceFile, str] = {}
        self.lease: Lease | None = None

    @property
    def manifest_path(self) -> Path:
        return self.folder.manifest_path(f"{self.listing}-{self.generation}")

    def open(self) -> Manifest:
        manifest: Manifest | None = read_sealed(self.manifest_path)
        if manifest:
            self.lease = Lease(self.folder.root, [record["key"] for record in manifest["parts"]])
            whole = all(map(self.folder.is_untouched, manifest["parts"]))
            if whole and not self.retire_if_stale(manifest["parts"]):
                with contextlib.suppress(OSError):
                    os.utime(self.manifest_path)  # the time of last use
                return manifest
        return self.finish(self.make(self.current_keys(), slice(None)))

    def share(self, rank: int, ranks: int) -> None:
        keys = self.current_keys()
        self.make(keys, slice(rank, None, ranks))
        if all(self.folder.part_path(key).exists() for key in keys):  # the last rank to finish writes the manifest
            records = [record for record in map(self.folder.record, keys) if record]
            if len(records) == len(keys):
                self.finish(records)

    def is_done(self) -> bool:
        if manifest := read_sealed(self.manifest_path):
            return all(map(self.folder.is_present, manifest["parts"]))
        for file in self.files:
            if (known := self.folder.known_hash(file)) is None:
                return False
            self.hashes[file] = known
        return all(record and self.folder.is_present(record) for record in map(self.folder.stored_record, self.keys()))

    def keys(self) -> list[str]:
        return [f"{each.filled(map(self.hashes.__getitem__, each.files))}-{self.generation}" for each in self.prints]

    def current_keys(self) -> list[str]:
        """The keys of the parts, leased, in a generation that is not stale."""
        self.hashes = dict(zip(self.files, self.folder.content_hashes(self.files, _MOST_THREADS), strict=True))
        self.lease = Lease(self.folder.root, self.keys())
        if self.node.traits.user_code and self.retire_if_stale(list(map(self.folder.record, self.lease.keys))):
            self.lease = Lease(self.folder.root, self.keys())
        return self.lease.keys

    def make(self, keys: list[str], share: slice) -> list[Record]:
        keys = keys[share]

        def find(part: int) -> Record | None:
            if record := self.folder.record(keys[part]):
                maker.progress.done(part)
            return record

        def make(part: int) -> Record:
            return self.folder.add_part(keys[part], lambda draft: maker.write(part, draft))

        with PartMaker(self.partitions[share], "Building the cache") as maker:
            return self.folder.each_once(keys, find, make, self.workers)

    def finish(self, records: list[Record]) -> Manifest:
        sources = list(map(source_files, self.partitions))
        hashes = [self.hashes[file] for files in sources for file in files if file in self.hashes]
        manifest = {
            "steps": step_labels(self.node),
            "created": time.time(),
            "content": Fingerprint("", []).filled(hashes),
            "sources": [[file.path for file in files] for files in sources],
            "parts": records,
        }
        with contextlib.suppress(OSError):  # only a short cut for the next start
            write_sealed(self.manifest_path, manifest)
        return manifest

    def retire_if_stale(self, records: Sequence[Record | None]) -> bool:
        if not self.node.traits.user_code or not self.is_stale(records):
            return False
        self.folder.retire(self.recipe, self.generation)
        self.generation = self.folder.generation(self.recipe)
        return True

    def is_stale(self, records: Sequence[Record | None]) -> bool:
        """No key sees all that a function depends on, so the first rows of two parts are made again and compared."""
        built = {part: record for part, record in enumerate(records) if record and record["rows"]}
        for part in sorted({min(built), max(built)} if built else ()):
            count = min(_PROBED_ROWS, built[part]["rows"][0])
            fresh = self.first_rows(part, count)
            if fresh != self.stored_rows(built[part], count):
                if fresh == self.first_rows(part, count):
                    return True
                warnings.warn(
                    "a function before cache() gives another result each time, so the cache keeps those of its first "
                    "run and cannot tell when it is out of date: move random steps after cache(), into random_map()",
                    stacklevel=2,
                )
                return False
        return False

    def first_rows(self, part: int, count: int) -> str:
        rows: list[Any] = []
        for chunk in as_stream(self.partitions[part]).read(Context()):
            rows += chunk.columns.slice(0, count - len(rows)).rows()
            if len(rows) == count:
                break
        return _digest(rows)

    def stored_rows(self, record: Record, count: int) -> str:
        segments = Segments([record], lambda _: self.folder.map_part(record))
        return _digest(segments.read(0, np.arange(count), segments.names).rows())


def _digest(rows: list[Any]) -> str:
    """Without what depends on a row's neighbours: the order of its keys, and the type of an empty list."""
    plain = [{name: _plain(row[name]) for name in sorted(row, key=str)} if type(row) is dict else row for row in rows]
    return Fingerprints()(plain).digest


def _plain(value: Any) -> Any:
    if isinstance(value, np.int64 | np.float64 | np.bool_):
        return value.item()
    return [] if isinstance(value, np.ndarray) and value.shape[:1] == (0,) else value
