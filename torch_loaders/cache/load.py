"""`load`: what `save` wrote, mapped where it lies or fetched from a bucket."""

from __future__ import annotations

import functools
import socket
import time
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..core.columns import Columns, Reader
from ..core.errors import DataError
from ..core.node import lazy
from ..core.ragged import Array
from ..core.role import Role
from .disk import write_if_possible
from .downloads import Downloads, FetchedSegments
from .folder import CacheFolder
from .layout import Record
from .leases import Lease, name_of_keys
from .parts import Parts
from .saved_folder import SavedFolder
from .segments import Segments

_VERIFIED_UP_TO = 2 << 30
_FORMAT_1_STEPS = {"pack": "joined", "batch": "joined", "bucket": "joined", "crop": "cut", "pad": "padded"}


class Saved(Parts, stored_as="Saved"):
    prepared_in = "opened"
    state_advice = "if rows were appended to the folder since, give load() the earlier number as rows="

    def __init__(self, folder: SavedFolder, verify: bool | None = None, rows: int | None = None) -> None:
        self.folder, self.verify, self.paths = folder, verify, [folder.path]
        self.earlier_rows = rows
        self.opened: dict[str, Any] | None = None  # workers get it, whatever the folder holds by then

    def label(self) -> str:
        return f"load({self.folder.path!r}{'' if self.earlier_rows is None else f', rows={self.earlier_rows}'})"

    def prepare(self) -> None:
        if self.opened is None:
            manifest = self.folder.read_manifest()
            if self.earlier_rows is not None:
                manifest["parts"] = self._earlier_parts(manifest)
            self.check(manifest)
            self.opened = manifest

    def _earlier_parts(self, manifest: dict[str, Any]) -> list[Record]:
        parts = manifest["parts"]
        counts = [*manifest.get("appended_at", ()), len(parts)]
        by_rows = {sum(sum(record["rows"]) for record in parts[:count]): count for count in counts}
        if self.earlier_rows not in by_rows:
            had = ", ".join(map(str, by_rows))
            raise DataError(f"{self.folder.path} never had {self.earlier_rows} rows: its saves ended at {had}")
        return parts[: by_rows[self.earlier_rows]]

    @property
    def reshapes(self) -> Collection[str]:  # type: ignore[override]
        if self.manifest["format"] == 1:  # only the names of its steps tell
            return {kind for step in self.manifest["steps"] if (kind := _FORMAT_1_STEPS.get(step.partition("(")[0]))}
        return self.manifest.get("reshaped", ())

    @property
    def makes_images(self) -> bool:
        return bool(self.manifest.get("images"))

    def check(self, manifest: dict[str, Any]) -> None:
        """A copy that was left unfinished is found now, not hours into a run."""
        for record in manifest["parts"]:
            self.folder.part_file(record)

    @property
    def manifest(self) -> dict[str, Any]:
        self.prepare()
        return self.opened or {}

    @property
    def records(self) -> Sequence[Record]:
        return self.manifest["parts"]

    @property
    def pad_id(self) -> int | None:
        return self.manifest["pad_id"]

    def declared(self, name: str, guess: bool) -> Role | None:
        manifest = self.manifest if guess else self.opened or {}
        return Role(*fields) if (fields := manifest.get("roles", {}).get(name)) else None

    @lazy
    def segments(self) -> Segments:
        small = sum(record["bytes"] for record in self.records) <= _VERIFIED_UP_TO
        verify = small if self.verify is None else self.verify
        return Segments(self.records, self.folder.map_part, self.folder.path if verify else "")

    def order(self) -> str:
        return f"load({self.length} rows, content {_content(self.records)[:8]})"


def _content(records: Sequence[Record]) -> str:
    return name_of_keys([record["checksum"] for record in records])


class Fetched(Saved, stored_as="Fetched"):
    """Planning rows fetches at most their offsets, so it may be used to say which rows come next."""

    fetches_ahead = True

    def __init__(self, folder: SavedFolder, budget: int, rows: int | None = None) -> None:
        super().__init__(folder, rows=rows)
        self.budget, self.cache, self.host = budget, CacheFolder(None), socket.gethostname()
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
        write_if_possible(self.cache.json_path("manifests", content), entry)  # for listing and pruning

    @lazy
    def segments(self) -> FetchedSegments:
        cache = self.cache if self.host == socket.gethostname() else CacheFolder(None)  # on an executor's worker
        root = cache.root / "fetched" / _content(self.records)
        remote = functools.cache(lambda part: self.folder.part_file(self.records[part]))
        return FetchedSegments(self.records, Downloads(root, self.budget, remote))

    def plan(self, rows: Array, epoch: int) -> Reader:
        def read(start: int, stop: int) -> Columns:  # planned only now, since that reads columns of numbers
            return Parts.plan(self, rows[start:stop], epoch)(0, stop - start)

        return self.segments.fetching(read, self.segments.locate(rows)[0], np.arange(len(rows) + 1))

    def joined_reader(self, pieces: dict[str, tuple[Array, Array, Array]], bounds: Array) -> Reader:
        segments = next(iter(pieces.values()))[0]
        return self.segments.fetching(super().joined_reader(pieces, bounds), segments, bounds)

    def close(self) -> None:
        if "segments" in vars(self):
            self.segments.want([])
