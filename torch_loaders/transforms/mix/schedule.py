"""`Schedule`: which source of a mix owns each row, under weights that may change at given rows."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import xxhash

from ...core.errors import check_int
from ...core.node import Recipe, lazy
from ...core.permutation import derive
from ...core.ragged import Array, groups
from .interleave import Interleaving, Weights, exact, shares

Phase = tuple[int, Weights]


def parse_weights(weights: Any, names: Collection[str]) -> list[Phase]:
    """Check the user's weights. Neighbouring phases with the same shares become one."""
    given = [(0, weights)] if isinstance(weights, Mapping) else weights
    if not isinstance(given, Sequence) or not given or not all(map(_is_phase, given)):
        raise TypeError(f"weights must be {{name: weight}} or a list of (first_row, {{name: weight}}), not {weights!r}")
    firsts = [check_int("first_row", first) for first, _ in given]
    if firsts[0] != 0 or firsts != sorted(set(firsts)):
        raise ValueError(f"the first rows of the weights must start at 0 and rise, not {firsts}")
    named = {name: None for _, each in given for name in each}
    if unknown := [name for name in named if name not in names]:
        raise ValueError(f"there are weights for {unknown}, but the sources are {list(names)}")
    if missing := [name for name in names if name not in named]:
        raise ValueError(f"there is no weight for {missing}: give one, or 0 to leave a source unread")
    phases: list[Phase] = []
    for first, (_, each) in zip(firsts, given, strict=True):
        phase = shares({name: exact(f"the weight of {name!r}", weight) for name, weight in each.items()})
        if not phase:
            raise ValueError(f"the weights from row {first} on are all 0")
        if not phases or phase != phases[-1][1]:
            phases.append((first, phase))
    return phases


def _is_phase(phase: Any) -> bool:
    return isinstance(phase, Sequence) and len(phase) == 2 and isinstance(phase[1], Mapping)


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())


def _as_text(weights: Weights) -> dict[str, str]:
    return {name: str(share) for name, share in weights.items()}


class Schedule(Recipe):
    """Each phase is an interleaving that begins at its first row. Sources count their rows from the first phase."""

    def __init__(self, phases: list[Phase], seed: int) -> None:
        self.phases, self.seed = phases, seed
        self.firsts = [first for first, _ in phases]

    @lazy
    def names(self) -> list[str]:
        """The sources that have a weight at some time."""
        return sorted({name for _, weights in self.phases for name in weights})

    @lazy
    def _interleavings(self) -> list[Interleaving]:
        return [Interleaving(weights, derive("mix", self.seed, first)) for first, weights in self.phases]

    @lazy
    def _bases(self) -> list[dict[str, int]]:
        """The sources' counts at the start of each phase."""
        bases = [dict.fromkeys(self.names, 0)]
        for interleaving, size in zip(self._interleavings, np.diff(self.firsts), strict=False):
            counts = interleaving.counts(np.array([size]))
            bases.append(bases[-1] | {name: bases[-1][name] + int(count[0]) for name, count in counts.items()})
        return bases

    def _by_phase(self, rows: Array) -> list[tuple[int, Array]]:
        return groups(np.searchsorted(self.firsts, rows, "right") - 1)

    def locate(self, rows: Array) -> Iterator[tuple[str, Array, Array]]:
        """A source, the ascending places in `rows` that it owns, and those rows' numbers in it; once for each phase."""
        for phase, places in self._by_phase(rows):
            for name, where, numbers in self._interleavings[phase].locate(rows[places] - self.firsts[phase]):
                yield name, places[where], numbers + self._bases[phase][name]

    def counts(self, rows: Array) -> dict[str, Array]:
        """How many rows before each of `rows` each source owns."""
        counts = {name: np.empty_like(rows) for name in self.names}
        for phase, places in self._by_phase(rows):
            inside = self._interleavings[phase].counts(rows[places] - self.firsts[phase])
            for name, base in self._bases[phase].items():
                counts[name][places] = base + inside.get(name, 0)
        return counts

    def between(self, start: int, stop: int) -> dict[str, int]:
        """How many of the rows `start:stop` each source owns."""
        return {name: int(count[1] - count[0]) for name, count in self.counts(np.array([start, stop])).items()}

    def in_force(self, row: int) -> list[Any]:
        """As JSON, since which row the weights at `row` hold, and their digest."""
        first, weights = self.phases[bisect.bisect(self.firsts, row) - 1]
        return [first, _digest(_as_text(weights))]

    def from_row(self, row: int, in_force: list[Any]) -> Schedule:
        """The schedule for a run that reached `row` under `in_force`: the same weights go on, others begin here."""
        since, digest = in_force
        if not check_int("the row of the weights", since) <= row:
            raise ValueError(f"weights from row {since} cannot hold at row {row}")
        (_, weights), *later = self.phases[bisect.bisect(self.firsts, row) - 1 :]
        phases = [(since if digest == _digest(_as_text(weights)) else row, weights), *later]
        return self if phases == self.phases else Schedule(phases, self.seed)

    def to_json(self) -> list[Any]:
        return [[first, _as_text(weights)] for first, weights in self.phases]

    @classmethod
    def from_json(cls, phases: list[Any], seed: int) -> Schedule:
        return cls([(first, shares({n: Fraction(w) for n, w in each.items()})) for first, each in phases], seed)

    @lazy
    def digest(self) -> str:
        return _digest(self.to_json())[:8]

    def label(self) -> str:
        first = ", ".join(f"{name!r}: {float(share):.3g}" for name, share in self.phases[0][1].items())
        later = f", new weights from row {', '.join(map(str, self.firsts[1:4]))}" if self.firsts[1:] else ""
        return f"{{{first}}}{later}{', ...' * (len(self.firsts) > 4)}"
