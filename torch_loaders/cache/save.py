"""`save`: a pipe's rows as a folder that needs no source files, and can be moved or put in a bucket."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..core.errors import DataError
from ..core.node import Node, reshaped
from ..transforms.rules import check_finite, unsharded
from ..transforms.tokens.pad import pad_id_of
from .build import PartMaker, build_threads, step_labels
from .folder import run_all
from .layout import Record
from .node import Cache
from .saved_folder import MANIFEST, SavedFolder, part_name, saved_folder

_COPYING_THREADS = 4


def save(
    node: Node,
    directory: Any,
    *,
    epoch: int = 0,
    overwrite: bool = False,
    workers: int | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """The manifest is written last, so the folder is either whole or not a saved folder at all."""
    check_finite(node, "save()")
    unsharded(node, "save()")
    folder, threads = saved_folder(directory, storage_options), build_threads(node, workers)
    with folder.saving() as scratch:
        present = {} if overwrite else folder.sizes()
        if MANIFEST in present and not _holds(folder, node):
            raise FileExistsError(
                f"{folder.path} holds saved rows already: pass overwrite=True to replace them. "
                "In a job of many ranks, save from one"
            )
        if isinstance(node, Cache):
            records = _copy_parts(node, folder, present)
        else:
            records = _write_parts(node, folder, scratch, epoch, threads)
        manifest = {
            "steps": step_labels(node),
            "pad_id": node.pad_id,
            "reshaped": sorted(reshaped(node)),
            "roles": _declared_roles(node, records),
            "parts": records,
        }
        folder.finish(scratch, manifest)


def _declared_roles(node: Node, records: list[Record]) -> dict[str, list[Any]]:
    """The roles that steps gave, which the rows alone may no longer show. The rule finds the others again."""
    names = {
        name: None
        for record in records
        for name, layout in record["columns"].items()
        if layout[0] in ("sequence", "value")
    }
    roles = {name: role for name in names if (role := node.declared(name, guess=True))}
    return {
        name: [role.kind, role.group, pad_id_of(role, node) if role.kind == "tokens" else None]
        for name, role in roles.items()
    }


def _holds(folder: SavedFolder, node: Node) -> bool:
    """Whether the folder is known to hold these very rows, as when a script is run again."""
    if not isinstance(node, Cache):
        return False
    try:
        saved = folder.read_manifest()["parts"]
    except DataError:
        return False
    return [record["checksum"] for record in saved] == [record["checksum"] for record in node.records]


def _copy_parts(cache: Cache, folder: SavedFolder, present: dict[str, int]) -> list[Record]:
    def copy(part: int, record: Record) -> Record:
        name = part_name(part, record["checksum"])
        if present.get(name) != record["bytes"]:  # else a save that was interrupted has copied it
            cache.map_part(part)  # which checks it
            folder.copy_in(cache.folder.part_path(record["key"]), name)
        portable = {field: value for field, value in record.items() if field not in ("key", "stamp")}
        return portable | {"name": name, "files": list(cache.line_files(part))}

    return run_all(copy, list(enumerate(cache.records)), _COPYING_THREADS)


def _write_parts(node: Node, folder: SavedFolder, scratch: Path, epoch: int, threads: int) -> list[Record]:
    def write(part: int) -> Record:
        with folder.draft(scratch) as draft:
            record = maker.write(part, draft)
            record["name"] = part_name(part, record["checksum"])
            folder.move_in(draft, record["name"])
        return record

    partitions = [node] if node.traits.random else node.partitions()  # a row's random draws depend on its place
    with PartMaker(partitions, "Saving", epoch) as maker:
        return run_all(write, [(part,) for part in range(len(partitions))], threads)
