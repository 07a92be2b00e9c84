"""`Stage`: a one-to-one transform, written once from `Columns` to `Columns`, that serves both kinds of node."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from .columns import Columns
from .counts import Counts
from .node import Node, Step, Traits
from .ragged import Array
from .role import Role, if_shifted


class Stage(Step):
    """Row i of the result depends on row i of the input alone. A bad row is reported by raising `RowError`."""

    seed: int | None = None  # set by a random stage, which then gets one key for each row
    sees_batches = False  # after `batch`: true to get whole batches as items, false to be run on each batch's rows
    rows_at_once: int | None = None  # a stream hands over no more rows than this in one call
    rows_together: int | None = None  # it wants just so many rows in each call
    spreadable = False  # it calls a user's function, which `prefetch` may run in its workers
    pad_id: Any = None  # known to a tokenizer alone

    counts: Counts | None = None  # set by a stage that drops, cuts or repairs

    def __call__(self, columns: Columns, keys: Array | None) -> Columns:
        """The transformed rows. `keys` are uint64, derived from the seed, the epoch and the global row."""
        raise NotImplementedError

    def traits(self, upstream: Traits) -> Traits:
        return upstream if self.is_ours else upstream.but(user_code=True)

    def bind(self, upstream: Node) -> Stage:
        """This stage as it runs after `upstream`, from which it may learn the pad id."""
        return self

    def prepare(self) -> None:
        """Load what is slow to load, before threads and workers start."""

    def order(self) -> str | None:
        """What a saved state must agree on, or None. See `Node.order`."""
        return None

    def source_of(self, name: str) -> str | None:
        """The input column of which output column `name` is an unchanged copy, if any. `pack` reads through it."""
        return None

    def inputs_for(self, names: Sequence[str], upstream: Node) -> Collection[str] | None:
        """The input columns that are enough to make the output columns `names`. None is all."""
        return None

    def windows(self, columns: Columns, keys: Any) -> list[tuple[int, int]]:
        """For a stage whose `reshapes` has "cut": the start and stop of the tokens that it keeps of each row."""
        raise NotImplementedError

    def declared(self, name: str, upstream: Node, guess: bool) -> Role | None:
        """The role of output column `name`, or None to leave it to the rule. See `Node.declared`."""
        if self.runs_user_code and self.source_of(name) != name:
            return if_shifted(upstream.declared(name, False))
        return upstream.declared(name, guess) if self.source_of(name) == name else None

    def column_names(self, upstream: Node) -> Collection[str] | None:
        """See `Node.column_names`."""
        return upstream.column_names() if self.keeps_columns else None

    def for_sample(self) -> Stage:
        """See `Node.for_sample`."""
        return self
