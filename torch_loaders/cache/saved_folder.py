"""A saved folder, local or in a bucket: parts, and the manifest whose arrival makes them a data set."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from ..core.errors import DataError
from ..io.paths import check_paths, is_url
from ..io.source_file import SourceFile, map_file
from .disk import drafting, dump_checked, load_checked, writing
from .layout import SAVED_FORMAT, Record

MANIFEST = "torch_loaders.json"
_PART = re.compile(r"part-\d{5,}-[0-9a-f]{16}\.arrow")
_DRAFT = re.compile(r"\.draft-[0-9a-f]{32}")


def part_name(part: int, checksum: str) -> str:
    """With the checksum in its name, a new part never takes the place of one that an older manifest lists."""
    return f"part-{part:05d}-{checksum[:16]}.arrow"


def saved_folder(directory: Any, storage_options: dict[str, Any] | None) -> SavedFolder:
    if not isinstance(directory, str | os.PathLike):
        raise TypeError(f"directory must be one folder or URL, not {directory!r:.80}")
    (path,) = check_paths(directory)
    return _Bucket(path.rstrip("/"), storage_options or {}) if is_url(path) else SavedFolder(path)


class SavedFolder:
    is_local = True

    def __init__(self, path: str) -> None:
        self.path = path

    def file(self, name: str) -> SourceFile:
        return SourceFile.local(os.path.join(self.path, name))

    def part_file(self, record: Record) -> SourceFile:
        if (file := self.file(record["name"])).size != record["bytes"]:
            raise DataError(f"{file.path}: it has {file.size} bytes, not {record['bytes']}: copy or save it again")
        return file

    def map_part(self, record: Record) -> Any:
        return map_file(self.part_file(record).path)

    def read_manifest(self) -> dict[str, Any]:
        try:
            file = self.file(MANIFEST)
        except DataError as error:
            if not isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
                raise
            message = f"{self.path}: not a folder that save() has finished writing: it has no {MANIFEST}"
            raise DataError(message) from None
        if (manifest := load_checked(file.read_range(0, file.size))) is None:
            raise DataError(f"{file.path}: the file is damaged or was edited: copy or save the folder again")
        if (found := manifest["format"]) not in (1, SAVED_FORMAT):
            message = f"it has format {found!r}, and this release reads up to {SAVED_FORMAT}: upgrade it"
            raise DataError(f"{file.path}: {message}")
        if not all(_PART.fullmatch(record["name"]) for record in manifest["parts"]):
            raise DataError(f"{file.path}: it lists a part that save() cannot have written")
        return manifest

    def sizes(self) -> dict[str, int]:
        """Of the files in the folder, by name."""
        with os.scandir(self.path) as listing:
            return {entry.name: entry.stat().st_size for entry in listing if entry.is_file()}

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        with writing(f"to {self.path}", "Make room, or choose another folder"):
            os.makedirs(self.path, exist_ok=True)
            with filelock.FileLock(os.path.join(self.path, ".lock")):
                for name in filter(_DRAFT.fullmatch, self.sizes()):  # of a save that was killed
                    self._remove(name)
                yield

    def _draft(self) -> contextlib.AbstractContextManager[Path]:
        return drafting(Path(self.path, f".draft-{uuid.uuid4().hex}"))

    def add_part(self, number: str, write: Callable[[Path], Record], wait: bool) -> Record:
        """Like `CacheFolder.add_part`, but there is one writer, so nothing to wait for."""
        with self._draft() as draft:
            record = write(draft)
            record["name"] = part_name(int(number), record["checksum"])
            self._move_in(draft, record["name"])
        return record

    def _move_in(self, source: Path, name: str) -> None:
        """The file appears whole or not at all."""
        with open(source, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(source, os.path.join(self.path, name))

    def copy_in(self, source: str | Path, name: str) -> None:
        with self._draft() as draft:
            self._move_in(Path(shutil.copyfile(source, draft)), name)

    def _remove(self, name: str) -> None:
        Path(self.path, name).unlink(missing_ok=True)

    def commit(self, manifest: dict[str, Any]) -> None:
        """Write the manifest, then remove the parts that an earlier save left and that it does not list."""
        with self._draft() as draft:
            draft.write_bytes(dump_checked({"format": SAVED_FORMAT, **manifest}))
            self._move_in(draft, MANIFEST)
        for name in set(filter(_PART.fullmatch, self.sizes())) - {record["name"] for record in manifest["parts"]}:
            self._remove(name)


class _Bucket(SavedFolder):
    is_local = False

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        self.path, self.options = path, options

    def _call(self, action: Any) -> Any:
        from ..io.remote import filesystem, retrying

        fs, root = filesystem(self.path, self.options)
        return retrying(self.path, lambda: action(fs, root))

    def file(self, name: str) -> SourceFile:
        from ..io.remote import RemoteFile, split_chain

        caches, inner, outer = split_chain(self.path)
        return RemoteFile(f"{caches}{inner}/{name}{outer}", 0, "", self.options).refreshed()

    def sizes(self) -> dict[str, int]:
        def listing(fs: Any, root: str) -> list[dict[str, Any]]:
            fs.invalidate_cache()
            try:
                return list(fs.ls(root, detail=True))
            except FileNotFoundError:
                return []

        return {info["name"].rpartition("/")[2]: info["size"] for info in self._call(listing) if info["type"] == "file"}

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        try:
            with writing(f"to {tempfile.gettempdir()}", "Make room, or choose another folder with $TMPDIR"):
                yield
        except DataError as error:  # `retrying` speaks of reading
            if not str(error).startswith(f"{self.path}: "):
                raise
            cause = error.__cause__
            raise DataError(f"{self.path}: cannot be written: {cause} ({type(cause).__name__})") from cause

    @contextlib.contextmanager
    def _draft(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch, "draft")

    def copy_in(self, source: str | Path, name: str) -> None:
        def put(fs: Any, root: str) -> None:
            if not fs.async_impl:  # an object store has no folders, and making one would make a bucket
                fs.makedirs(root, exist_ok=True)
            fs.put_file(str(source), f"{root}/{name}")

        self._call(put)

    _move_in = copy_in

    def _remove(self, name: str) -> None:
        self._call(lambda fs, root: fs.rm_file(f"{root}/{name}"))
