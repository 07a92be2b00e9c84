"""What the names in a folder of images say: which files are images and captions, and each image's class and split."""

from __future__ import annotations

import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from ..extend import DataError

_URL = re.compile(r"((?:[\w+.-]+::)*([\w+.-]+)://)(.*?)(::.*)?", re.DOTALL)
_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)([-_ ]?(\d+|set|images))?", re.I)
NO_DATA = frozenset({"@eaDir", "@__thumb", "#recycle", "@Recycle", "$RECYCLE.BIN"})
"""Folders in which file servers and Windows keep thumbnails and deleted files."""


def name_of(path: str) -> str:
    """A path or URL as folders and a file's name, whichever way its protocol is spelled."""
    if not (found := "://" in path and _URL.fullmatch(path)):
        return path.replace(os.sep, "/")
    inner = found[3].partition("?")[0] if found[2] in ("http", "https") else found[3]
    archive = (found[4] or "").replace("/", "|")
    return f"url{archive}/{inner.strip('/')}".removesuffix("/")


def folder_of(path: str) -> str:
    """The path or URL of the folder that holds `path`."""
    if not (found := "://" in path and _URL.fullmatch(path)):
        return os.path.dirname(path)
    return found[1] + parent(found[3]) + (found[4] or "")


def parent(name: str) -> str:
    return name.rpartition("/")[0]


def extension(name: str) -> str:
    return end.lower() if "/" not in (end := name.rpartition(".")[2]) else ""


def upwards(folder: str) -> list[str]:
    """`folder`, and each above it."""
    parts = folder.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts), 0, -1)]


class Roots:
    """The folders that were given, and of a pattern the start that is none."""

    def __init__(self, entries: Iterable[str], folders: Collection[str]) -> None:
        known = {above for folder in folders for above in upwards(folder)}
        names = {name_of(entry).rstrip("/") for entry in entries}
        self.whole = names & known
        self.all = {next((above for above in upwards(name) if above in known), "") for name in names}

    def of(self, folder: str) -> str:
        return next((above for above in reversed(upwards(folder)) if above in self.all), folder)

    def lists_all_of(self, folder: str) -> bool:
        return any(above in self.whole for above in upwards(folder))


class Classes(NamedTuple):
    names: list[str]  # empty if the images have no labels
    labels: dict[str, int]  # by folder
    splits: dict[str, str]  # by folder; empty unless there are several


def find_classes(
    folders: Collection[str], roots: Roots, given: Sequence[str] | bool | None, example: Callable[[str], str]
) -> Classes:
    """The class is the first folder below the root and any split. `example` names an image in a folder."""
    tops = {folder: roots.of(folder) for folder in folders}
    if all(folder == top for folder, top in tops.items()):  # as from a list of files, or of class folders
        tops = {folder: parent(folder) for folder in folders}
    ways = {folder: composed(folder[len(top) :]).split("/")[1:] for folder, top in tops.items()}
    given = list(map(composed, given)) if isinstance(given, Sequence) else given
    splits = {folder: top.rpartition("/")[2] for folder, top in tops.items()}
    if _begin_with_splits(list(ways.values()), given or ()):  # type: ignore[arg-type]
        splits = {folder: way.pop(0) if way else "" for folder, way in ways.items()}
        tops = {folder: f"{top}/{splits[folder]}".removesuffix("/") for folder, top in tops.items()}
    elif not all(map(_SPLIT.fullmatch, splits.values())):  # else the splits were given one by one
        splits = {}
    splits = splits if len(set(splits.values())) > 1 else {}
    if given is False:
        return Classes([], {}, splits)
    if given:
        return Classes(list(given), _given_labels(ways, given, example), splits)  # type: ignore[arg-type]
    with_images = {way[0] for way in ways.values() if way}
    if len(with_images) > 1 and (stray := next((folder for folder, way in ways.items() if not way), None)) is not None:
        warnings.warn(
            f"{example(stray)} lies in no class folder, so no row has a label: move it, or give a glob that leaves "
            "it out. classes=False says that you want no labels",
            stacklevel=2,
        )
    if not all(ways.values()):
        return Classes([], {}, splits)
    # An empty class folder keeps its number, as in torchvision.
    names = sorted(with_images.union(*(_subfolders(top) for top in set(tops.values()) if roots.lists_all_of(top))))
    if len(names) < 2:
        return Classes([], {}, splits)
    _warn_of_doubts(names, set(tops.values()), ways.values(), roots)
    numbers = {name: number for number, name in enumerate(names)}
    return Classes(names, {folder: numbers[way[0]] for folder, way in ways.items()}, splits)


def composed(name: str) -> str:
    """macOS keeps a letter and its accent apart, so one name has two spellings."""
    return unicodedata.normalize("NFC", name)


def _begin_with_splits(ways: list[list[str]], given: Collection[str]) -> bool:
    """A class may be called train, as in CIFAR-100. A split of that name has classes below it."""
    firsts = {way[0] for way in ways if way}
    above_classes = {way[0] for way in ways if any(name in given for name in way[1:])}
    named = {name for name in firsts if _SPLIT.fullmatch(name) and (name not in given or name in above_classes)}
    return bool(named) and (named == firsts or len(named) > 1)


def _given_labels(ways: dict[str, list[str]], given: Sequence[str], example: Callable[[str], str]) -> dict[str, int]:
    numbers, labels = {name: number for number, name in enumerate(given)}, {}
    for folder, way in ways.items():
        if (name := next((name for name in way if name in numbers), None)) is None:
            where = f"the folder {way[0]!r}, which is not" if way else "no folder that is"
            raise DataError(f"{example(folder)} lies in {where} among the {len(given)} classes")
        labels[folder] = numbers[name]
    return labels


def _subfolders(folder: str) -> set[str]:
    """Of a local folder, without those that listings leave out."""
    if not os.path.isabs(folder) or not os.access(folder, os.R_OK):
        return set()
    with os.scandir(folder) as entries:
        names = {composed(entry.name) for entry in entries if entry.is_dir()}
    return {name for name in names if not name.startswith(".") and name not in ("__MACOSX", "__pycache__", *NO_DATA)}


def _warn_of_doubts(names: list[str], tops: set[str], ways: Iterable[list[str]], roots: Roots) -> None:
    below: dict[str, set[str]] = {}
    for way in ways:
        below.setdefault(way[0], set()).update(way[1:2])
    if len(below) > 1 and len(shared := sorted(set.intersection(*below.values()))) > 1:
        warnings.warn(
            f"the labels stand for the folders {names[:3]!r:.200}, though each of them holds folders "
            f"{shared[:3]!r:.200}: say which are meant with classes=[...]",
            stacklevel=2,
        )
    for top in (top for top in tops if roots.lists_all_of(top) and _SPLIT.fullmatch(os.path.basename(top))):
        for other in (f"{parent(top)}/{name}" for name in sorted(_subfolders(parent(top))) if _SPLIT.fullmatch(name)):
            theirs = set() if other in tops else _subfolders(other)
            if not theirs.isdisjoint(names) and (lacking := sorted(theirs.difference(names))):
                warnings.warn(
                    f"{top} has no class {lacking[0]!r}, which {other} has, so their labels disagree: give both the "
                    "same classes=, such as image_classes() of the folder that holds them",
                    stacklevel=2,
                )
                return
