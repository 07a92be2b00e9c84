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

from ..core.errors import check_int
from .checked_json import read_sealed
from .folder import CacheFolder, cache_directory, path_key, writing
from .leases import gate, leased, name_of_keys

Directory = str | os.PathLike[str] | None

_KEY = r"[0-9a-f]{32}(?:-\d+)?"
_OURS = re.compile(rf"({_KEY})\.(?:arrow|json|lock|piece|usage|[0-9a-f]{{32}}\.tmp|tmp)")


@dataclasses.dataclass(frozen=True)
class CacheInfo:
    """One cache, or what `load` has fetched of one saved folder. Times are seconds since 1970."""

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


@dataclasses.dataclass
class _Entry:
    info: CacheInfo
    keys: list[str]
    manifests: list[Path]


def list_caches(directory: Directory = None) -> list[CacheInfo]:
    """The caches in `directory` (by default the one that `cache()` uses), the last used first."""
    folder = CacheFolder(cache_directory(directory))
    return [entry.info for entry in _Survey(folder).entries]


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
    folder = CacheFolder(cache_directory(directory))
    gc.collect()  # pipes that this process has dropped give up their leases
    if not names and not folder.root.is_dir():
        return Pruned([], [], 0, 0)
    with writing(f"in {folder.root.parent}", "Nothing can be pruned there"), contextlib.ExitStack() as stack:
        if not dry_run and folder.root.is_dir():
            stack.enter_context(gate(folder.root, alone=True))
        survey = _Survey(folder)
        chosen = survey.choose({names} if isinstance(names, str) else set(names), older_than, max_bytes)
        removed = [entry for entry in chosen if not entry.info.in_use]
        gone = {entry.info.name for entry in removed}
        files = survey.unneeded([entry for entry in survey.entries if entry.info.name not in gone])
        if not dry_run:
            for path in files:
                path.unlink(missing_ok=True)
            survey.tidy()
    listed = {key for entry in survey.entries for key in entry.keys}
    return Pruned(
        removed=[entry.info for entry in removed],
        spared=[entry.info for entry in chosen if entry.info.in_use],
        leftovers=sum(path.suffix == ".tmp" or (path.suffix == ".arrow" and path.stem not in listed) for path in files),
        bytes=sum(files.values()),
    )


def _our_files(folder: Path) -> Iterator[tuple[str, Path, int]]:
    """The key, path and size of each file in `folder` that has one of our names."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
        for entry in listing:
            if (match := _OURS.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    yield match[1], Path(entry.path), entry.stat().st_size


class _Survey:
    """What a cache folder holds."""

    def __init__(self, folder: CacheFolder) -> None:
        self.folder, root = folder, folder.root
        leases = {path: leased(path) for _, path, _ in _our_files(root / "leases")}
        self.held = {path.stem for path, keys in leases.items() if keys is not None}
        self.leased = {key for keys in leases.values() for key in keys or ()}
        self.data = list(_our_files(root / "parts"))
        for pieces in (root / "fetched").glob("*"):
            if re.fullmatch(_KEY, pieces.name) and not pieces.is_symlink():
                self.data += [(pieces.name, path, size) for _, path, size in _our_files(pieces)]
        self.sizes: Counter[str] = Counter()
        for key, path, size in self.data:
            self.sizes[key] += size * (path.suffix != ".tmp")
        self.entries = self._entries()

    def _entries(self) -> list[_Entry]:
        """Files that were moved or fetched again leave several manifests of the same parts: they are one cache."""
        found = []
        for _, path, _ in _our_files(self.folder.root / "manifests"):
            with contextlib.suppress(FileNotFoundError):
                found.append((path.stat().st_mtime, path))
        entries: dict[str, _Entry] = {}
        for used, path in sorted(found, reverse=True):
            if path.suffix != ".json" or not (manifest := read_sealed(path)):
                continue
            parts, fetched = manifest["parts"], manifest.get("fetched")
            keys = [fetched] if fetched else [part["key"] for part in parts]
            if (name := name_of_keys(keys)) not in entries:
                info = CacheInfo(
                    name=name[:12],
                    steps=manifest["steps"],
                    sources=[source for sources in manifest["sources"] for source in sources],
                    rows=sum(sum(part["rows"]) for part in parts),
                    parts=len(parts),
                    bytes=sum(self.sizes[key] for key in set(keys)),
                    created=manifest["created"],
                    last_used=used,
                    in_use=name in self.held,
                    complete=bool(fetched) or all(map(self.folder.is_present, parts)),
                )
                entries[name] = _Entry(info, keys, [])
            entries[name].manifests.append(path)
        return list(entries.values())

    def choose(self, names: set[str], older_than: float | None, max_bytes: int | None) -> list[_Entry]:
        if unknown := names - {entry.info.name for entry in self.entries}:
            raise ValueError(f"{self.folder.root.parent} holds no cache named {', '.join(map(repr, sorted(unknown)))}")
        now = time.time()
        users = Counter(key for entry in self.entries for key in set(entry.keys)) + Counter(self.leased)
        total = sum(self.sizes[key] for key in users)

        def is_named(entry: _Entry) -> bool:
            return entry.info.name in names or (older_than is not None and now - entry.info.last_used >= older_than)

        chosen = []
        for entry in sorted(self.entries, key=lambda entry: (not is_named(entry), entry.info.last_used)):
            if is_named(entry) or (max_bytes is not None and total > max_bytes):
                chosen.append(entry)
                users.subtract(set(entry.keys))
                total -= sum(self.sizes[key] for key in set(entry.keys) if not users[key])
        return chosen

    def unneeded(self, kept: list[_Entry]) -> dict[Path, int]:
        """The size of each file that neither `kept` nor a running process needs. Manifests come first."""
        root = self.folder.root
        keys = {key for entry in kept for key in entry.keys}
        manifests = {path for entry in kept for path in entry.manifests}
        listed = {path for entry in self.entries for path in entry.manifests}
        # While something runs, a manifest that the survey did not see may be one that it has just written.
        files = {
            path: size
            for _, path, size in _our_files(root / "manifests")
            if path not in manifests and (path in listed or not self.held)
        }
        for key, path, size in self.data:
            if key not in self.leased and (key not in keys or path.suffix == ".tmp"):
                files[path] = size
        files |= {path: size for key, path, size in _our_files(root / "locks") if key not in self.leased}
        files |= {path: size for key, path, size in _our_files(root / "leases") if key not in self.held}
        if not self.held:
            sources = {path_key(source) for entry in kept for source in entry.info.sources}
            files |= {path: size for key, path, size in _our_files(root / "sources") if key not in sources}
            files |= {path: size for _, path, size in _our_files(root / "generations") if not kept}
        return files

    def tidy(self) -> None:
        """Remove emptied folders, and count a run that is still going as a use."""
        for pieces in {path.parent for key, path, _ in self.data if path.parent.name == key and key not in self.leased}:
            with contextlib.suppress(OSError):
                pieces.rmdir()
        for entry in self.entries:
            if entry.info.in_use:
                with contextlib.suppress(OSError):
                    os.utime(entry.manifests[0])
