"""`read_images`: image files, with labels from their folders, captions beside them, or a table of metadata."""

from __future__ import annotations

import codecs
import json
import re
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..extend import DataError, PathsLike, Pipe, RowError, Source, SourceFile, check_paths, files_in, lazy, read_ranges
from .folder_metadata import is_metadata, read_metadata
from .folder_names import NO_DATA, Roots, composed, extension, find_classes, folder_of, name_of, parent
from .folder_sizes import Sizes
from .headers import IMAGE_EXTENSIONS, image_size

_CAPTIONS = ("txt", "caption")  # the first wins
_OTHER_IMAGES = re.compile("hei[cf]|hif|jxl|jp2|j2k|svg|psd|exr|hdr|tga|ico|dds|qoi|apng|dcm|dng|cr[23]|nef|arw")
_SIZES = ("width", "height")
_QUICK_METADATA_BYTES = 4 << 20

Numbers = np.ndarray[Any, np.dtype[np.int64]]


def read_images(
    paths: PathsLike,
    *,
    sizes: bool = False,
    names: bool = False,
    classes: Sequence[str] | bool | None = None,
    metadata: bool = True,
    encoding: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Pipe:
    """An indexed pipe with a row for each image, in natural order. It decodes none: that is for `decode_images`.

    `image` is the path of a local file, and the bytes of a remote one. Class folders give `label`, numbered by their
    sorted names or by the list `classes`; `a.txt` or `a.caption` beside `a.jpg` gives `text`; and `metadata.jsonl`
    gives its columns in place of both. `sizes` adds `width` and `height`, from the headers, and `names` adds `name`,
    the path below the given folder.

    >>> for name in ("dog", "cat"):
    ...     Path("pets", name).mkdir(parents=True)
    ...     Path("pets", name, "1.jpg").touch()
    >>> [(Path(row["image"]).parent.name, row["label"]) for row in tl.read_images("pets")]
    [('cat', 0), ('dog', 1)]
    """
    options = bool(sizes), _check_classes(classes), bool(metadata), encoding, storage_options, bool(names)
    return Pipe(ImageFolder(paths, *options))


def image_classes(paths: PathsLike, *, storage_options: dict[str, Any] | None = None) -> list[str]:
    """The names of the class folders, each at the place of its label. Give them to `read_images` for every split.

    >>> for name in ("train/dog", "train/cat", "val/dog"):
    ...     Path("animals", name).mkdir(parents=True)
    ...     Path("animals", name, "1.jpg").touch()
    >>> tl.read_images("animals/val", classes=tl.image_classes("animals/train"))[0]["label"]
    1
    """
    source = ImageFolder(paths, False, None, False, None, storage_options)
    if not source.layout.classes:
        raise DataError(f"{source.listed_paths[0]}: the images do not lie in two or more class folders")
    return source.layout.classes


def _check_classes(classes: Any) -> list[str] | bool | None:
    if classes is None or classes is False:
        return classes
    is_list = isinstance(classes, Iterable) and not isinstance(classes, str | set | frozenset | Mapping)
    classes = list(classes) if is_list else classes
    if not is_list or not all(isinstance(name, str) for name in classes):
        raise TypeError(f"classes must be a list of folders' names, in the order of their labels, not {classes!r:.80}")
    if not classes or len(set(classes)) < len(classes):
        raise ValueError("classes must name at least one folder, and each only once; False gives no labels")
    return list(map(str, classes))


class Layout(NamedTuple):
    """An entry for each row. Files are numbers in the listing, or -1."""

    files: dict[str, Numbers]  # by column
    captions: Numbers | None
    values: dict[str, Any]  # by column, an array or a list
    classes: list[str]


class ImageFolder(Source):
    keyed_by_name = is_pure = True
    fixed: Layout | None = None  # of a part

    def __init__(
        self,
        paths: PathsLike,
        sizes: bool,
        classes: list[str] | bool | None,
        metadata: bool,
        encoding: str | None,
        storage_options: dict[str, Any] | None,
        names: bool = False,
    ) -> None:
        self.files, self.names = check_paths(paths), names
        self.sizes, self.classes, self.metadata, self.storage_options = sizes, classes, metadata, storage_options
        self.encoding = encoding and codecs.lookup(encoding).name

    def label(self, paths: str) -> str:
        return f"read_images({paths}{', sizes=True' * self.sizes})"

    def state_settings(self) -> dict[str, Any]:
        names = self.layout.classes
        return {"classes": f"{len(names)}, names {zlib.crc32(json.dumps(names).encode()):08x}"} if names else {}

    # Which files count

    def choose_files(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """The images, then what describes them."""
        files = self._without_thumbnails(files)
        images = [file for file in files if extension(name_of(file.path)) in IMAGE_EXTENSIONS]
        rest = {file.path: file for file in files if extension(name_of(file.path)) not in IMAGE_EXTENSIONS}
        if not images:
            raise DataError(
                f"{self.listed_paths[0]}: none of the files is an image, such as {files[0].path}; "
                f"an image's name ends in one of {', '.join(sorted(IMAGE_EXTENSIONS))}"
            )
        beside = {name_of(file.path): file for file in [*self._unlisted_beside(images), *rest.values()]}
        used = [file for file in beside.values() if self.metadata and is_metadata(file.path)]
        if not used and (texts := _by_stem(beside)):
            used = list(filter(None, dict.fromkeys(_caption_of(name_of(file.path), texts) for file in images)))
        unused = rest.keys() - {file.path for file in used}
        kinds = {path: extension(name_of(path)) for path in rest if path in unused}
        others = [path for path, kind in kinds.items() if _OTHER_IMAGES.fullmatch(kind)]
        self._note_all("unsupported_images", others, "left out, since its format is not read")
        self._note_all("other_files", [path for path, kind in kinds.items() if not _OTHER_IMAGES.fullmatch(kind)])
        return images + used

    def _without_thumbnails(self, files: Sequence[SourceFile]) -> Sequence[SourceFile]:
        """Unless such a folder was asked for, or there is nothing else."""
        unwanted = NO_DATA.difference(part for path in self.listed_paths for part in name_of(path).split("/"))
        folders = {parent(name_of(file.path)) for file in files}
        if not (bad := {folder for folder in folders if not unwanted.isdisjoint(folder.split("/"))}) or bad == folders:
            return files
        left_out = [file.path for file in files if parent(name_of(file.path)) in bad]
        self._note_all("other_files", left_out, "left out, since its folder is for thumbnails or deleted files")
        return [file for file in files if parent(name_of(file.path)) not in bad]

    def _unlisted_beside(self, images: list[SourceFile]) -> list[SourceFile]:
        """The captions and metadata that a pattern such as *.jpg does not match."""
        folders = {parent(name_of(file.path)): file.path for file in images}
        roots, wanted = Roots(self.listed_paths, folders), dict[str, None]()
        for folder, path in folders.items():
            for _ in range(0 if roots.lists_all_of(folder) else folder[len(roots.of(folder)) :].count("/") + 1):
                wanted[path := folder_of(path)] = None
        return files_in(
            list(wanted), lambda name: extension(name) in _CAPTIONS or is_metadata(name), self.storage_options
        )

    def _note_all(self, kind: str, paths: list[str], cause: str = "") -> None:
        """In two notes, since there may be millions."""
        if paths:
            more = f"; so are {len(paths) - 1:,} more" * (len(paths) > 1)
            self.note(kind, paths[0], 0, cause and f"{paths[0]} is {cause}{more}")
            self.note(kind, paths[0], 1, count=len(paths) - 1)

    # What the rows hold

    @lazy
    def layout(self) -> Layout:
        if self.fixed:
            return self.fixed
        files = self.listed_files
        names = [name_of(file.path) for file in files]
        rows = [number for number, name in enumerate(names) if extension(name) in IMAGE_EXTENSIONS]
        beside = {names[number]: number for number in range(len(rows), len(files))}
        roots = Roots(self.listed_paths, {parent(names[row]) for row in rows})
        tables = [files[number] for name, number in beside.items() if extension(name) not in _CAPTIONS]
        others: dict[str, Numbers] = {}
        values: dict[str, Any] = {}
        captions = None
        if tables:
            rows, others, values = self._described(tables, names[: len(rows)], roots)
        elif texts := _by_stem(beside):
            captions = np.array([_caption_of(names[row], texts, -1) for row in rows], np.int64)
            without = [files[row].path for row in np.flatnonzero(captions < 0).tolist()]
            self._note_all("missing_captions", without, "without a caption file, and its text is empty")
        if self.classes and "label" in values:
            raise DataError(f"{tables[0].path} has a column 'label' of its own: leave out classes=, or the metadata")
        folders = [parent(names[row]) for row in rows]
        examples = {folder: files[row].path for folder, row in zip(folders[::-1], rows[::-1], strict=True)}
        given = False if tables and not self.classes else self.classes
        found = find_classes(sorted(examples), roots, given, examples.__getitem__)
        if found.names:
            values["label"] = np.array([found.labels[folder] for folder in folders], np.int64)
        if self.names:
            if "name" in values:
                raise DataError(f"{tables[0].path} has a column 'name' of its own: leave out names=True")
            starts = {folder: len(roots.of(folder)) + 1 for folder in examples}
            values["name"] = [composed(names[row][starts[parent(names[row])] :]) for row in rows]
        if not self.classes and (empty := set(range(len(found.names))) - set(found.labels.values())):
            names = [f"the folder {found.names[label]!r}" for label in sorted(empty)]
            self._note_all("empty_classes", names, "numbered as a class, though it holds no image")
        if found.splits:
            values.setdefault("split", [found.splits[folder] for folder in folders])
        return Layout({"image": np.array(rows, np.int64), **others}, captions, values, found.names)

    def _described(
        self, tables: list[SourceFile], names: list[str], roots: Roots
    ) -> tuple[list[int], dict[str, Numbers], dict[str, Any]]:
        """The images that have a line, the further images of each, and the other columns."""
        numbers = {name: number for number, name in enumerate(names)}
        lines, others = read_metadata(tables, numbers, roots, self.encoding, self.note)
        rows = [number for number, name in enumerate(names) if name in lines]
        if not rows:
            raise DataError(f"{tables[0].path}: no line names any of the images; metadata=False leaves this file out")
        used = {names[number] for column in others.values() for number in column.values()}
        lost = [self.listed_files[at].path for at, name in enumerate(names) if name not in lines and name not in used]
        self._note_all("images_without_metadata", lost, "left out, since no line of the metadata names it")
        columns = {key: None for line in lines.values() for key in line}
        if clash := next((key for key in others if key in columns or key == "image"), None):
            raise DataError(f"{tables[0].path}: the column {clash!r} would be lost to {clash}_file_name")
        return (
            rows,
            {key: np.array([of.get(names[row], -1) for row in rows], np.int64) for key, of in others.items()},
            {key: [lines[names[row]].get(key) for row in rows] for key in columns},
        )

    def __len__(self) -> int:
        return len(self.layout.files["image"])

    def opens_slowly(self) -> bool:
        return sum(file.size for file in self.listed_files if is_metadata(file.path)) > _QUICK_METADATA_BYTES

    def column_names(self) -> list[str]:
        files, captions, values, _ = self.layout
        return list(dict.fromkeys([*files, *["text"] * (captions is not None), *values, *_SIZES * self.sizes]))

    # Reading

    def read(self, rows: Numbers) -> dict[str, Any]:
        return self.take_columns(rows, self.column_names())

    def take_columns(self, rows: Numbers, names: Collection[str]) -> Any:
        files, captions, values, _ = self.layout
        found: dict[str, Any] = {name: self._images(files[name][rows]) for name in files if name in names}
        if captions is not None and "text" in names:
            found["text"] = self._texts(captions[rows])
        found |= {name: _taken(column, rows) for name, column in values.items() if name in names}
        if self.sizes and any(name in names for name in _SIZES):
            found["width"], found["height"] = self._sizes_of(rows, found.get("image")).T
        return found or [{}] * len(rows)

    def _images(self, numbers: Numbers) -> list[str | bytes | None]:
        files = [self.listed_files[number] if number >= 0 else None for number in numbers.tolist()]
        fetched = iter(read_ranges([(file, 0, file.size) for file in files if file and not file.is_local]))
        return [file and (file.path if file.is_local else next(fetched)) for file in files]

    def _texts(self, numbers: Numbers) -> list[str]:
        places = np.flatnonzero(numbers >= 0).tolist()
        files, texts = [self.listed_files[numbers[place]] for place in places], [""] * len(numbers)
        for place, file, data in zip(places, files, read_ranges([(file, 0, file.size) for file in files]), strict=True):
            try:
                found = json.detect_encoding(data)  # by a byte-order mark, which wins
                text = data.decode(self.encoding if self.encoding and found == "utf-8" else found)
            except UnicodeDecodeError as error:
                cause = f"the caption {file.path} is not {error.encoding} at byte {error.start}"
                raise RowError(f"{cause}: save it as UTF-8, or give encoding=, such as 'cp1252'", place) from None
            texts[place] = text.replace("\r\n", "\n").replace("\r", "\n").strip()
        return texts

    def _sizes_of(self, rows: Numbers, images: list[Any] | None) -> Numbers:
        for row, image in zip(rows.tolist(), images or (), strict=False):
            if isinstance(image, bytes) and self._sizes.known[row, 0] < 0:  # no second request
                self._sizes.known[row] = image_size(image) or 0
        return self._sizes.of(rows)

    @lazy
    def _sizes(self) -> Sizes:
        images = [self.listed_files[number] for number in self.layout.files["image"].tolist()]
        return Sizes(images, None if self.fixed else self.listed_paths[0], self.note)

    def row_bytes(self, rows: Numbers) -> Numbers:
        files = (self.listed_files[number] for number in self.layout.files["image"][rows].tolist())
        return np.array([len(file.path) if file.is_local else file.size for file in files], np.int64)

    def locate(self, row: int) -> tuple[str, int]:
        return self.listed_files[self.layout.files["image"][row]].path, 1

    def rows_at(self, path: str, line: int) -> list[int]:
        numbers = [number for number, file in enumerate(self.listed_files) if file.path == path and line == 1]
        return np.flatnonzero(np.isin(self.layout.files["image"], numbers)).tolist()

    def part(self, rows: Numbers) -> tuple[Source, list[SourceFile]]:
        files, captions, values, _ = self.layout
        columns = [column[rows] for column in [*files.values(), *[captions] * (captions is not None)]]  # type: ignore[index]
        used = np.setdiff1d(np.concatenate(columns), [-1])
        columns = [np.where(column < 0, -1, used.searchsorted(column)) for column in columns]
        own = dict(zip(files, columns, strict=False))
        chosen = {name: _taken(column, rows) for name, column in values.items()}
        fixed = Layout(own, None if captions is None else columns[-1], chosen, [])
        return self.replaced(fixed=fixed, classes=None), [self.listed_files[number] for number in used.tolist()]


def _taken(column: Any, rows: Numbers) -> Any:
    return [column[row] for row in rows.tolist()] if isinstance(column, list) else column[rows]


def _by_stem(beside: Mapping[str, Any]) -> dict[str, Any]:
    """The captions among these files, by their names without the extension."""
    return {
        name.rpartition(".")[0]: file
        for kind in reversed(_CAPTIONS)
        for name, file in beside.items()
        if extension(name) == kind
    }


def _caption_of(image: str, texts: Mapping[str, Any], default: Any = None) -> Any:
    """a.jpg.txt, else a.txt."""
    return texts.get(image, texts.get(image.rpartition(".")[0], default))
