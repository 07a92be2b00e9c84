"""`split_by`: a row's part depends on one of its values, the seed and the fractions alone.

Users' held-out data rests on these exact values:

1. A value becomes bytes. Text is UTF-8, and bytes stay. A whole number, whether integer, float or boolean, is its
   decimal digits. Another float is the `repr` of its 64 bits. A list is its values, joined by `,` between `[` and `]`.
2. Its hash is the plain 64-bit XXH3 of `split_by`, a space, the seed's digits, a space, and those.
3. The parts, sorted by name, take consecutive ranges of the hashes: each ends before floor(2**64 times the sum of the
   shares so far), where a fraction counts as the decimal that it prints as.
"""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import xxhash

from ..core.column import is_sequence, to_values
from ..core.columns import Columns
from ..core.errors import RowError, check_int
from ..core.indexed import Indexed
from ..core.node import Node
from ..core.once import Once
from ..core.ragged import Array
from .kept import Judged, Kept, StreamKept, to_judge
from .mix.interleave import Weights, shares
from .split import checked_fractions


def split_by(node: Node, column: str, seed: int, fractions: Mapping[str, Any]) -> dict[str, Node]:
    if not isinstance(column, str):
        raise TypeError(f"split_by() needs the name of a column, not {column!r:.80}")
    seed, given = check_int("seed", seed, None), checked_fractions("split_by()", fractions)
    if any(isinstance(step, _Side) and (step.names, step.seed) == ([column], seed) for step in node.walk()):
        raise ValueError(
            f"these rows were split by {column!r} with seed={seed} already, so the same hash would give other "
            "fractions than you ask for: pass another seed, or make all parts in one split_by()"
        )
    node, once = to_judge(node, "split_by()"), Once()
    kind = Side if isinstance(node, Indexed) else StreamSide
    return {name: kind(node, column, seed, shares(given), name, once) for name in given}


def as_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")
    if isinstance(value, int):
        return b"%d" % value
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, list | tuple):
        return b"[%b]" % b",".join(map(as_bytes, value))
    if isinstance(value, np.number | np.bool_ | np.ndarray) or is_sequence(value):
        return as_bytes(float(value) if isinstance(value, np.floating) else value.tolist())
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise ValueError(f"holds {'null' if value is None else 'NaN'}, which belongs to no part: fill it in or filter")
    if isinstance(value, float):
        return b"%d" % value if value.is_integer() else repr(value).encode()
    raise ValueError(f"must hold text, bytes, numbers or lists of them, not {type(value).__name__}: map() it to text")


class _Side(Judged):
    def __init__(self, child: Any, column: str, seed: int, fractions: Weights, name: str, once: Once) -> None:
        self.child, self.names, self.seed, self.traits = child, [column], seed, child.traits
        self.fractions, self.name, self.once = fractions, name, once
        self.parts, self.part = len(fractions) + 1, [*fractions, name].index(name)  # the last is for a fraction of 0

    def judge(self, columns: Columns) -> Array:
        (name,), salt, hashes = self.names, b"split_by %d " % self.seed, []
        values = to_values(columns[name])
        if values and isinstance(values[0], str) and os.path.isabs(values[0]) and os.path.isfile(values[0]):
            warnings.warn(
                f"split_by({name!r}) hashes whole paths, so a copy in another folder is split differently: "
                'split by a part of the path, such as the column "name" of read_images(names=True)',
                stacklevel=2,
            )
        try:
            for value in values:
                hashes.append(xxhash.xxh3_64_intdigest(salt + as_bytes(value)))
        except ValueError as error:
            raise RowError(f"column {name!r} {error}", len(hashes)) from None
        ends = [math.floor(share * 2**64) for share in accumulate(self.fractions.values())][:-1]
        return np.array(ends, np.uint64).searchsorted(np.array(hashes, np.uint64), "right")

    def spec(self) -> str:
        fractions = ", ".join(f"{name}={float(fraction)}" for name, fraction in self.fractions.items())
        return f"split_by({self.names[0]!r}, seed={self.seed}, {fractions})[{self.name!r}]"

    label = order = key = spec


class Side(_Side, Kept, stored_as="Side"):
    def order(self) -> str:
        return f"{self.spec()} ({self.described_rows()})"


class StreamSide(_Side, StreamKept, stored_as="StreamSide"):
    spreadable = False

    def for_sample(self) -> Node:
        return self.replaced(child=self.child.for_sample())
