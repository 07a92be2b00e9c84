"""`load`: what `save` wrote, mapped where it lies or fetched from a bucket."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.columns import Reader
from ..core.errors import DataError
from ..core.node import lazy
from ..core.ragged import Array
from ..core.role import Role
from ..io.source_file import SourceFile
from .checked_json import write_sealed
from .downloads import damaged
from .fetched import FetchedSegments
from .folder import CacheFolder, cache_directory
from .layout import Record
from .leases import Lease, name_of_keys
from .part_writer import map_file, range_checksum
from .parts import Parts
from .saved_folder import SavedFolder
from .segments import Segments

_VERIFIED_UP_TO = 2 << 30
_FORMAT_1_STEPS = {"pack": "joined", "batch": "joined", "bucket": "joined", "crop": "cut", "pad": "padded"}


class Saved(Parts, stored_as="Saved"):
    prepared_in = "opened"

    def __init__(self, folder: SavedFolder, verify: bool | None = None) -> None:
        self.folder, self.verify, self.paths = folder, verify, [folder.path]
        self.opened: dict[str, Any] | None = None  # workers get it, whatever the folder holds by then

    def label(self) -> str:
        return f"load({self.folder.path!r})"

    def prepare(self) -> None:
        if self.opened is None:
            manifest = self.folder.read_manifest()
            self.check(manifest)
            self.opened = manifest

    @property
    def reshapes(self) -> Collection[str]:  # type: ignore[override]
        if self.manifest["format"] == 1:  # only the names of its steps tell
            return {kind for step in self.manifest["steps"] if (kind := _FORMAT_1_STEPS.get(step.partition("(")[0]))}
        return self.manifest.get("reshaped", ())

    def check(self, manifest: dict[str, Any]) -> None:
        """A copy that was left unfinished is found now, not hours into a run."""
        for record in manifest["parts"]:
            self.part_file(record)

    @property
    def manifest(self) -> dict[str, Any]:
        self.prepare()
        assert self.opened
        return self.opened

    @property
    def records(self) -> Sequence[Record]:
        return self.manifest["parts"]

    @property
    def pad_id(self) -> int | None:
        return self.manifest["pad_id"]

    def declared(self, name: str, guess: bool) -> Role | None:
        manifest = self.manifest if guess else self.opened or {}
        return Role(*fields) if (fields := manifest.get("roles", {}).get(name)) else None

    def part_file(self, record: Record) -> SourceFile:
        file = self.folder.file(record["name"])
        if file.size != record["bytes"]:
            raise DataError(f"{file.path}: it has {file.size} bytes, not {record['bytes']}: copy or save it again")
        return file

    def map_part(self, part: int) -> pa.Buffer:
        return map_file(self.part_file(self.records[part]).path)

    @lazy
    def segments(self) -> Segments:
        small = sum(record["bytes"] for record in self.records) <= _VERIFIED_UP_TO
        verify = small if self.verify is None else self.verify
        return _VerifiedSegments(self) if verify else Segments(self.records, self.map_part)

    def order(self) -> str:
        return f"load({self.length} rows, content {_content(self.records)[:8]})"


def _content(records: Sequence[Record]) -> str:
    return name_of_keys([record["checksum"] for record in records])


class _VerifiedSegments(Segments):
    def __init__(self, saved: Saved) -> None:
        super().__init__(saved.records, saved.map_part)
        self.folder = saved.folder
        self.verified: set[int] = set()

    def data(self, segment: int) -> pa.Buffer:
        data = super().data(segment)
        if segment not in self.verified:
            if range_checksum(data) != (piece := self.piece(segment)).checksum:
                raise damaged(os.path.join(self.folder.path, self.records[piece.part]["name"]), piece)
            self.verified.add(segment)
        return data


class Fetched(Saved, stored_as="Fetched"):
    """Planning rows fetches at most their offsets, so it may be used to say which rows come next."""

    fetches_ahead = True

    def __init__(self, folder: SavedFolder, budget: int) -> None:
        super().__init__(folder)
        self.budget, self.cache = budget, CacheFolder(cache_directory(None))
        self.lease: Lease | None = None

    def check(self, manifest: dict[str, Any]) -> None:
        sizes = (np.diff(record["starts"]).max(initial=0) for record in manifest["parts"])
        if self.budget < (least := 2 * int(max(sizes, default=0))):
            raise ValueError(f"disk_budget is in bytes, and {self.folder.path} needs {least:,}, not {self.budget:,}")
        content = _content(manifest["parts"])
        self.lease = Lease(self.cache.root, [content])
        entry = {
            "fetched": content,
            "steps": [self.label()],
            "created": time.time(),
            "sources": [[self.folder.path]],
            "parts": [{"rows": [sum(record["rows"])]} for record in manifest["parts"]],
        }
        with contextlib.suppress(OSError):  # only for listing and pruning
            write_sealed(self.cache.manifest_path(content), entry)

    @lazy
    def remote_files(self) -> dict[int, SourceFile]:
        return {}

    def remote_file(self, part: int) -> SourceFile:
        return self.remote_files.get(part) or self.remote_files.setdefault(part, self.part_file(self.records[part]))

    @lazy
    def segments(self) -> FetchedSegments:
        root = self.cache.root / "fetched" / _content(self.records)
        return FetchedSegments(self.records, root, self.budget, self.remote_file)

    def plan(self, rows: Array, epoch: int) -> Reader:
        plan_now = super().plan
        return self.segments.fetching(
            lambda start, stop: plan_now(rows[start:stop], epoch)(0, stop - start),
            self.segments.locate(rows)[0],
            np.arange(len(rows) + 1),
        )

    def joined_reader(self, pieces: dict[str, tuple[Array, Array, Array]], bounds: Array) -> Reader:
        segments = next(iter(pieces.values()))[0]
        return self.segments.fetching(super().joined_reader(pieces, bounds), segments, bounds)

    def close(self) -> None:
        if "segments" in vars(self):
            self.segments.want([])
