"""`pack` chooses its columns by the first rows. A per-token column that only later rows have must not vanish unsaid."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.column import is_sequence, to_values
from ...core.columns import Columns, Reader
from ...core.counts import Counts
from ...core.indexed import Indexed, Link
from ...core.ragged import Array
from ...core.role import check_none_left_out
from .groups import Grouping, sequence_names

_ALL_WATCHED = 1 << 16  # documents
_THEN_ONE_IN = 32  # plans


def check_late_columns(rows: Columns, names: Sequence[str], grouping: Grouping, counts: Counts) -> None:
    """Labels and masks that are not among the packed `names` are an error, and other per-token columns a warning."""
    check_none_left_out(rows, names)
    for name in () if grouping.chosen else sequence_names(rows):
        if name in names or name in ("position_ids", "segment_ids", "attention_mask") or grouping.has_arrays(name):
            continue
        beside = zip(to_values(rows.stored[name]), rows.ragged(names[0]).lengths.tolist(), strict=True)
        lined_up = [len(value) == tokens for value, tokens in beside if is_sequence(value) and tokens]
        if lined_up and all(lined_up):
            warning = f"pack() drops {name!r}, which the first rows lack: give it to those too, or select() without it"
            counts.add(f"dropped column {name}", place=(name, 0), warning=warning)


class Watched(Indexed):
    """The documents of an indexed `pack`, read whole so that late columns show."""

    keeps_columns = True

    def __init__(self, child: Indexed, names: Sequence[str], grouping: Grouping, counts: Counts) -> None:
        self.child, self.traits, self.names, self.grouping, self.counts = child, child.traits, names, grouping, counts
        known, sample = child.column_names(), grouping.sample
        self.is_needed = not grouping.chosen and (known is None or any(_is_unseen(sample, name) for name in known))
        self.documents = self.plans = 0

    def is_due(self) -> bool:
        """Whole rows are slower to read than their tokens, so a long run looks only now and then."""
        self.plans += 1
        return self.is_needed and (self.documents < _ALL_WATCHED or self.plans % _THEN_ONE_IN == 0)

    def plan(self, rows: Array, epoch: int) -> Reader:
        read_child = self.child.plan(rows, epoch)
        self.documents += len(rows)

        def read(start: int, stop: int) -> Columns:
            columns = read_child(start, stop)
            with self.naming_faults(rows[start:stop], epoch):
                check_late_columns(columns, self.names, self.grouping, self.counts)
            return columns

        return read

    def links(self, row: int, epoch: int) -> list[Link]:
        return [Link(self.child, row, epoch)]


def _is_unseen(sample: Columns, name: str) -> bool:
    return name not in sample or all(value is None for value in to_values(sample.stored[name]))
