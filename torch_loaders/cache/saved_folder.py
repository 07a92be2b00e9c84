"""A saved folder, local or in a bucket: parts, and the manifest whose arrival makes them a data set."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import filelock

from ..core.errors import DataError
from ..io.paths import check_paths, is_url
from ..io.source_file import SourceFile
from .checked_json import seal, unseal
from .folder import writing
from .layout import SAVED_FORMAT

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

    def read_manifest(self) -> dict[str, Any]:
        try:
            file = self.file(MANIFEST)
        except DataError as error:
            if not isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
                raise
            raise DataError(
                f"{self.path}: not a folder that save() has finished writing: it has no {MANIFEST}"
            ) from None
        manifest: dict[str, Any] | None = unseal(file.read_range(0, file.size))
        if manifest is None:
            raise DataError(f"{file.path}: the file is damaged or was edited: copy or save the folder again")
        if manifest["format"] not in (1, SAVED_FORMAT):
            raise DataError(
                f"{file.path}: it has format {manifest['format']!r}, and this release reads up to {SAVED_FORMAT}: "
                "upgrade it"
            )
        if not all(_PART.fullmatch(record["name"]) for record in manifest["parts"]):
            raise DataError(f"{file.path}: it lists a part that save() cannot have written")
        return manifest

    def sizes(self) -> dict[str, int]:
        """Of the files in the folder, by name."""
        with os.scandir(self.path) as listing:
            return {entry.name: entry.stat().st_size for entry in listing if entry.is_file()}

    @contextlib.contextmanager
    def saving(self) -> Iterator[Path]:
        """Gives a local folder for drafts."""
        with writing(f"to {self.path}", "Make room, or choose another folder"):
            os.makedirs(self.path, exist_ok=True)
            with filelock.FileLock(os.path.join(self.path, ".lock")):
                self.remove([name for name in self.sizes() if _DRAFT.fullmatch(name)])  # of a save that was killed
                yield Path(self.path)

    @contextlib.contextmanager
    def draft(self, scratch: Path) -> Iterator[Path]:
        path = scratch / f".draft-{uuid.uuid4().hex}"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def move_in(self, draft: Path, name: str) -> None:
        """The file appears whole or not at all."""
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(draft, os.path.join(self.path, name))

    def copy_in(self, source: Path, name: str) -> None:
        with self.draft(Path(self.path)) as draft:
            shutil.copyfile(source, draft)
            self.move_in(draft, name)

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            Path(self.path, name).unlink(missing_ok=True)

    def finish(self, scratch: Path, manifest: dict[str, Any]) -> None:
        """Write the manifest, then remove the parts that an earlier save left and that it does not list."""
        with self.draft(scratch) as draft:
            draft.write_bytes(seal({"format": SAVED_FORMAT, **manifest}))
            self.move_in(draft, MANIFEST)
        listed = {record["name"] for record in manifest["parts"]}
        self.remove([name for name in self.sizes() if _PART.fullmatch(name) and name not in listed])


class _Bucket(SavedFolder):
    is_local = False

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        self.path, self.options = path, options

    def _url(self, name: str) -> str:
        inner, chained, outer = self.path.partition("::")
        return f"{inner}/{name}{chained}{outer}"

    def _call(self, action: Any) -> Any:
        from ..io.remote import filesystem, retrying

        fs, root = filesystem(self.path, self.options)
        return retrying(self.path, lambda: action(fs, root))

    def file(self, name: str) -> SourceFile:
        from ..io.remote import RemoteFile

        return RemoteFile(self._url(name), 0, "", self.options).refreshed()

    def sizes(self) -> dict[str, int]:
        def listing(fs: Any, root: str) -> list[dict[str, Any]]:
            fs.invalidate_cache()
            try:
                return list(fs.ls(root, detail=True))
            except FileNotFoundError:
                return []

        return {info["name"].rpartition("/")[2]: info["size"] for info in self._call(listing) if info["type"] == "file"}

    @contextlib.contextmanager
    def saving(self) -> Iterator[Path]:
        remedy = "Make room, or choose another folder with $TMPDIR"
        with writing(f"to {tempfile.gettempdir()}", remedy), tempfile.TemporaryDirectory() as scratch:
            try:
                yield Path(scratch)
            except DataError as error:  # `retrying` speaks of reading
                if not str(error).startswith(f"{self.path}: "):
                    raise
                cause = error.__cause__
                raise DataError(f"{self.path}: cannot be written: {cause} ({type(cause).__name__})") from cause

    def move_in(self, draft: Path, name: str) -> None:
        self.copy_in(draft, name)

    def copy_in(self, source: Path, name: str) -> None:
        def put(fs: Any, root: str) -> None:
            if not fs.async_impl:  # an object store has no folders, and making one would make a bucket
                fs.makedirs(root, exist_ok=True)
            fs.put_file(str(source), f"{root}/{name}")

        self._call(put)

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            self._call(lambda fs, root, name=name: fs.rm_file(f"{root}/{name}"))
