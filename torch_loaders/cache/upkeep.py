"""Listing the caches in a folder, and removing those that are no longer wanted."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import re
import time
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ..core.errors import check_int
from .disk import read_checked, writing
from .folder import CacheFolder, Directory
from .indexes import rows_in
from .keys import hash_texts
from .leases import gate, leased, name_of_keys

_KEY = r"[0-9a-f]{32}(?:-\d+)?"
_OURS = re.compile(rf"({_KEY})\.(?:arrow|index|json|lock|piece|usage|[0-9a-f]{{32}}\.tmp|tmp)")


@dataclasses.dataclass(frozen=True)
class CacheInfo:
    """One cache, what `load` has fetched of a saved folder, or a folder's indexes. Times are seconds since 1970."""

    name: str
    steps: list[str]
    sources: list[str]
    rows: int
    parts: int
    bytes: int  # caches of overlapping files share parts, which count in each
    created: float
    last_used: float
    in_use: bool  # by a running process
    complete: bool  # false if a part is missing, which the next use will build


@dataclasses.dataclass(frozen=True)
class Pruned:
    """What `prune` removed, or on a dry run would remove."""

    removed: list[CacheInfo]
    spared: list[CacheInfo]  # would have gone, but are in use
    leftovers: int  # parts and drafts that belonged to no cache, as after a killed build
    bytes: int


class _Entry(NamedTuple):
    info: CacheInfo
    keys: list[str]
    manifests: list[Path]


def list_caches(directory: Directory = None) -> list[CacheInfo]:
    """The caches in `directory` (by default the one that `cache()` uses), the last used first."""
    return [entry.info for entry in _Contents(CacheFolder(directory)).entries]


def prune(
    directory: Directory = None,
    *,
    older_than: float | None = None,
    max_bytes: int | None = None,
    names: Collection[str] = (),
    dry_run: bool = False,
) -> Pruned:
    """Remove what killed builds left behind, and the caches that the arguments select.

    These are the ones in `names`, those unused for `older_than` seconds, and then the least recently used until the
    rest fit in `max_bytes`. What a running process reads or builds is spared, and so is any file that is not ours.
    """
    if older_than is not None and not older_than >= 0:
        raise ValueError(f"older_than must be a number of seconds from 0, not {older_than!r}")
    max_bytes = None if max_bytes is None else check_int("max_bytes", max_bytes)
    folder = CacheFolder(directory)
    gc.collect()  # pipes that this process has dropped give up their leases
    with writing(f"in {folder.root.parent}", "Nothing can be pruned there"), contextlib.ExitStack() as stack:
        if not dry_run and folder.root.is_dir():
            stack.enter_context(gate(folder.root, alone=True))
        contents = _Contents(folder)
        chosen = contents.choose({names} if isinstance(names, str) else set(names), older_than, max_bytes)
        removed = [entry for entry in chosen if not entry.info.in_use]
        files = contents.unneeded([entry for entry in contents.entries if entry not in removed])
        if not dry_run:
            contents.remove(files)
    listed = {key for entry in contents.entries for key in entry.keys}
    return Pruned(
        removed=[entry.info for entry in removed],
        spared=[entry.info for entry in chosen if entry.info.in_use],
        leftovers=sum(path.suffix == ".tmp" or (path.suffix == ".arrow" and path.stem not in listed) for path in files),
        bytes=sum(files.values()),
    )


class _File(NamedTuple):
    key: str
    path: Path
    status: os.stat_result


def _our_files(folder: Path) -> Iterator[_File]:
    """The files in `folder` that have one of our names."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
        for entry in listing:
            if (match := _OURS.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    yield _File(match[1], Path(entry.path), entry.stat())


class _Contents:
    """What a cache folder holds."""

    def __init__(self, folder: CacheFolder) -> None:
        self.folder, root = folder, folder.root
        leases = {path: leased(path) for _, path, _ in _our_files(root / "leases")}
        self.held = {path.stem for path, keys in leases.items() if keys is not None}
        self.leased = {key for keys in leases.values() for key in keys or ()}
        self.data = list(_our_files(root / "parts"))
        for fetched in (*root.glob("fetched/*"), *root.glob("indexes/*")):
            if re.fullmatch(_KEY, fetched.name) and not fetched.is_symlink():
                self.data += [file._replace(key=fetched.name) for file in _our_files(fetched)]
        self.sizes: Counter[str] = Counter()
        for key, path, status in self.data:
            self.sizes[key] += 0 if path.suffix == ".tmp" else status.st_size
        self.entries = self._entries()

    def _entries(self) -> list[_Entry]:
        """Files that were moved or fetched again leave several manifests of the same parts: they are one cache."""
        found = [(status.st_mtime, path) for _, path, status in _our_files(self.folder.root / "manifests")]
        entries: dict[str, _Entry] = {}
        for used, path in sorted(found, reverse=True):
            if path.suffix != ".json" or not (manifest := read_checked(path)):
                continue
            parts, fetched = manifest["parts"], manifest.get("fetched")
            keys = [fetched] if fetched else [part["key"] for part in parts]
            if (name := name_of_keys(keys)) not in entries:
                indexes = list((self.folder.root / "indexes" / fetched).glob("*.index")) if fetched else []
                info = CacheInfo(
                    name=name[:12],
                    steps=manifest["steps"],
                    sources=[source for sources in manifest["sources"] for source in sources],
                    rows=sum(sum(part["rows"]) for part in parts) + sum(map(rows_in, indexes)),
                    parts=len(parts) + len(indexes),
                    bytes=sum(self.sizes[key] for key in set(keys)),
                    created=manifest["created"],
                    last_used=used,
                    in_use=name in self.held,
                    complete=bool(fetched) or all(map(self.folder.stamp, parts)),
                )
                entries[name] = _Entry(info, keys, [])
            entries[name].manifests.append(path)
        return list(entries.values())

    def choose(self, names: set[str], older_than: float | None, max_bytes: int | None) -> list[_Entry]:
        if unknown := names - {entry.info.name for entry in self.entries}:
            raise ValueError(f"{self.folder.root.parent} holds no cache named {', '.join(map(repr, sorted(unknown)))}")
        users = Counter(key for entry in self.entries for key in set(entry.keys)) + Counter(self.leased)
        total = sum(self.sizes[key] for key in users)

        if older_than is not None:
            names |= {entry.info.name for entry in self.entries if time.time() - entry.info.last_used >= older_than}
        chosen = []
        for entry in sorted(self.entries, key=lambda entry: (entry.info.name not in names, entry.info.last_used)):
            if entry.info.name in names or (max_bytes is not None and total > max_bytes):
                chosen.append(entry)
                users.subtract(set(entry.keys))
                total -= sum(self.sizes[key] for key in set(entry.keys) if not users[key])
        return chosen

    def unneeded(self, kept: list[_Entry]) -> dict[Path, int]:
        """The size of each file that neither `kept` nor a running process needs. Manifests come first."""
        keys = {key for entry in kept for key in entry.keys}
        sources = {hash_texts(source) for entry in kept for source in entry.info.sources}
        manifests = {path for entry in kept for path in entry.manifests}
        dropped = {path for entry in self.entries for path in entry.manifests} - manifests
        root, idle = self.folder.root, not self.held  # a running process may just have written what was not listed
        files = [f for f in _our_files(root / "manifests") if f.path in dropped or (idle and f.path not in manifests)]
        files += [f for f in self.data if f.key not in self.leased and (f.key not in keys or f.path.suffix == ".tmp")]
        files += [f for f in _our_files(root / "locks") if f.key not in self.leased]
        files += [f for f in _our_files(root / "leases") if f.key not in self.held]
        for about_sources in (root / "sources", root / "reviews"):
            files += [f for f in _our_files(about_sources) if idle and f.key not in sources]
        files += [f for f in _our_files(root / "generations") if idle and not kept]
        return {file.path: file.status.st_size for file in files}

    def remove(self, files: Collection[Path]) -> None:
        """Also removes emptied folders, and counts a run that is still going as a use."""
        for path in files:
            path.unlink(missing_ok=True)
        for folder in {file.path.parent for file in self.data if file.path.parent.name == file.key}:
            if folder.name not in self.leased:
                with contextlib.suppress(OSError):
                    folder.rmdir()
        for manifest in (entry.manifests[0] for entry in self.entries if entry.info.in_use):
            with contextlib.suppress(OSError):
                os.utime(manifest)
