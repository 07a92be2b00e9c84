"""The tape of a mix: the tokens before a row are the sum of those that each source has given by then."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.indexed import ENDLESS, Indexed
from ...core.ragged import Array
from ...core.tape import Tape

_GUESSES = 4


class MixTape(Tape):
    """`node` is the mix."""

    def __init__(self, node: Any, epoch: int, names: Sequence[str]) -> None:
        super().__init__(node, epoch, names, ENDLESS)
        self.schedule = node.schedule
        self.tapes = {name: node.sources[name].tape(epoch, names) for name in self.schedule.names}
        means = {
            name: _mean_length(given, self.tapes[name], names)
            for name, given in zip(node.names, node.inputs, strict=True)
            if name in self.tapes
        }
        self.phase_rows = np.array(self.schedule.firsts)
        self.phase_means = np.array([sum(w * means[n] for n, w in each.items()) for _, each in self.schedule.phases])
        self.phase_tokens = np.append(0, np.cumsum(np.diff(self.phase_rows) * self.phase_means[:-1]))

    def start_of(self, rows: Array) -> Array:
        starts = np.zeros_like(rows)
        for name, counts in self.schedule.counts(rows).items():
            distinct, which = np.unique(counts, return_inverse=True)
            starts += self.tapes[name].start_of(distinct)[which]
        return starts

    def row_at(self, tokens: Array) -> Array:
        """An exact search. It starts from a guess so that it stays in nearby epochs, whose tapes are costly to make."""
        phases = np.searchsorted(self.phase_tokens, tokens, "right") - 1
        means = self.phase_means[phases]
        rows, starts = self.phase_rows[phases], self.phase_tokens[phases]
        for _ in range(_GUESSES):
            rows = np.maximum(rows + ((tokens - starts) / means).astype(np.int64), 0)
            starts = self.start_of(rows)
        # The answer lies in low:high, where -1 is an end that is not known yet.
        low, high = np.where(starts <= tokens, rows, -1), np.where(starts <= tokens, -1, rows)
        stride = 1
        while (pending := np.flatnonzero((low < 0) | (high != low + 1))).size:
            below, above = low[pending], high[pending]
            middle = np.where(above < 0, below + stride, (below + above) // 2)
            middle = np.where(below < 0, np.maximum(above - stride, 0), middle)
            reached = self.start_of(middle) <= tokens[pending]
            low[pending[reached]], high[pending[~reached]] = middle[reached], middle[~reached]
            stride *= 2
        return low


def _mean_length(node: Indexed, tape: Tape, names: Sequence[str]) -> float:
    if isinstance(tape, MixTape):
        return float(tape.phase_means[-1])
    finite = node.child if node.traits.endless else node  # the only other endless tape is that of repeat()
    return finite.total_tokens(names) / finite.length
