"""`decode_images`: a column of files, bytes or pixels becomes one of RGB arrays."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ..extend import Role, RowError, Transform, check_choice, check_int
from .crops import DRAWS, Box, Size, center_box, random_box, with_shorter_side
from .headers import displayed_size, readable_formats
from .image_column import BadImage, as_image, image_columns, open_bytes, path_of, places_of, read_local, unwrapped
from .pixels import INTERPOLATIONS, render


class DecodeImages(Transform):
    makes_images = True

    def __init__(
        self,
        column: str,
        size: int | Sequence[int] | str | None,
        crop: str | None,
        flip: bool,
        seed: int,
        scale: Sequence[float],
        ratio: Sequence[float],
        interpolation: str,
        draft: bool,
        max_pixels: int,
    ) -> None:
        if not isinstance(column, str):
            raise TypeError(f"column must be a column's name, not {column!r}; for a size write size={column!r}")
        check_choice("crop", crop, ("center", "random", None))
        check_choice("flip", flip, (False, True))
        check_choice("draft", draft, (False, True))
        check_choice("interpolation", interpolation, INTERPOLATIONS)
        if crop == "random" and size is None:
            raise ValueError('crop="random" needs a size')
        self.column, self.crop, self.flip, self.interpolation = column, crop, bool(flip), interpolation
        self.size = size if size is None or isinstance(size, str) else _checked_size("size", size)
        self.scale, self.ratio = _checked_range("scale", scale, 1), _checked_range("ratio", ratio, math.inf)
        self.draft, self.max_pixels = bool(draft), check_int("max_pixels", max_pixels, 1)
        seed = check_int("seed", seed, None)
        self.seed = seed if crop == "random" or flip else None
        readable_formats()  # says at once if Pillow is missing, and loads its plugins before any fork

    @property
    def roles(self) -> dict[str, Role]:  # type: ignore[override]
        return {self.column: Role("other")}

    @property
    def writes(self) -> tuple[str, ...]:  # type: ignore[override]
        return places_of(self.column)

    @property
    def alike(self) -> tuple[str, ...]:  # type: ignore[override]
        return (self.size,) if isinstance(self.size, str) else ()

    def reads(self, present: Collection[str]) -> tuple[str, ...]:
        return (*self.writes, *self.alike, "__key__")

    def label(self) -> str:
        options = [repr(self.column)] if self.column != "image" else []
        options += [f"size={self.size!r}", f"crop={self.crop!r}"] if self.size else []
        options += ["flip=True"] if self.flip else []
        return f"decode_images({', '.join(options)})"

    def __call__(self, columns: dict[str, Any], *rngs: Any) -> dict[str, Any]:
        return self.with_draws(columns, _draws_of(*rngs))

    def with_draws(self, columns: dict[str, Any], draws: list[list[float]]) -> dict[str, Any]:
        places = image_columns(columns, self.column)
        images: list[np.ndarray] = []
        for row, (place, size) in enumerate(zip(places, self._sizes(columns, len(places)), strict=True)):
            value = None if place is None else columns[place][row]
            try:
                images.append(self._decode(unwrapped(value), size, draws[row] if draws else []))
            except BadImage as error:
                name = path_of(value) or (columns["__key__"][row] if "__key__" in columns else None)
                message = f"cannot decode the image{f' {name!r:.300}' if name else ''}: {error}"
                finished = self._result({name: values[:row] for name, values in columns.items()}, places, images)
                raise RowError(message, row, finished=finished) from None
        return self._result(columns, places, images)

    def _sizes(self, columns: dict[str, Any], count: int) -> list[Any]:
        if not isinstance(self.size, str):
            return [self.size] * count
        if self.size not in columns:
            raise ValueError(
                f"no column {self.size!r} (it has {list(columns)}); aspect_buckets() adds one named 'size'"
            )
        return [_checked_size(f"column {self.size!r}", size) for size in columns[self.size]]

    def _result(self, columns: dict[str, Any], places: list[str | None], images: list[np.ndarray]) -> dict[str, Any]:
        """The rows with their pixels, and without the fields that those came from."""
        result = columns | {self.column: images}
        for field in columns.keys() & places_of(self.column)[1:]:
            result[field] = [None if at == field else value for value, at in zip(columns[field], places, strict=False)]
            if all(value is None for value in result[field]):
                del result[field]
        return result

    def _decode(self, value: Any, size: Any, draws: list[float]) -> np.ndarray:
        if value is None:
            raise BadImage("the row has none")
        if isinstance(value, str | os.PathLike):
            value = read_local(value)
        encoded = isinstance(value, bytes | bytearray | memoryview)
        decoded = None if encoded else as_image(value)
        try:
            image = open_bytes(value) if decoded is None else decoded
            self._check_limit(upright := displayed_size(image), "has")
            box, target = self._geometry(upright, size, draws[1:])
            flip = self.flip and draws[0] < 0.5
            self._check_limit(target, "would have")
            return render(image, box, target, flip, self.interpolation, self.draft, own=encoded)
        except (BadImage, MemoryError):
            raise
        except Exception as error:  # Pillow reports damage with errors of many classes
            raise BadImage(str(error) or type(error).__name__) from error

    def _check_limit(self, size: Size, verb: str) -> None:
        if size[0] * size[1] > self.max_pixels:
            raise BadImage(f"it {verb} {size[0]} x {size[1]} pixels, more than max_pixels={self.max_pixels}")

    def _geometry(self, upright: Size, size: Any, draws: list[float]) -> tuple[Box, Size]:
        if size is None:
            return (0, 0, *upright), upright
        target = (size, size) if isinstance(size, int) else (size[1], size[0])
        if self.crop is None:
            return (0, 0, *upright), with_shorter_side(upright, size) if isinstance(size, int) else target
        if self.crop == "center":
            return center_box(upright, target), target
        return random_box(upright, target, self.scale, self.ratio, draws), target


class DecodeTogether(Transform):
    """Several images of a row, such as a picture and its edit, with one crop and one flip."""

    makes_images = True

    def __init__(self, decoders: Sequence[DecodeImages]) -> None:
        names = [each.column for each in decoders]
        if not names or len(set(names)) < len(names):
            raise ValueError(f"column must name at least one column, and each only once, not {names}")
        self.decoders, self.seed, self.alike = list(decoders), decoders[0].seed, decoders[0].alike
        self.roles = {name: Role("other") for name in names}
        self.writes = tuple(name for each in decoders for name in each.writes)

    def label(self) -> str:
        return self.decoders[0].replaced(column=[each.column for each in self.decoders]).label()

    def __call__(self, columns: dict[str, Any], *rngs: Any) -> dict[str, Any]:
        draws = _draws_of(*rngs)
        for decoder in self.decoders:
            try:
                columns = decoder.with_draws(columns, draws)
            except RowError as error:
                raise RowError(f"column {decoder.column!r}: {error}", error.index) from None
        return columns


def _draws_of(rngs: Sequence[np.random.Generator] = ()) -> list[list[float]]:
    return [rng.random(1 + DRAWS).tolist() for rng in rngs]


def _checked_size(name: str, size: Any) -> int | tuple[int, int]:
    if np.ndim(size) == 0:
        return check_int(name, size, 1)
    if np.shape(size) != (2,):
        raise ValueError(f"{name} must be a number or (height, width), not {size!r}")
    return check_int(name, size[0], 1), check_int(name, size[1], 1)


def _checked_range(name: str, bounds: Any, most: float) -> tuple[float, float]:
    if np.shape(bounds) != (2,) or not 0 < bounds[0] <= bounds[1] <= most or math.isinf(bounds[1]):
        limit = "" if math.isinf(most) else f" <= {most}"
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high{limit}, not {bounds!r}")
    return float(bounds[0]), float(bounds[1])
