"""`on_error="replace"`: a row on which a map fails gives way to another, so that steps stay equal."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from ..core.batches import batch_to_columns
from ..core.columns import ITEM, Columns, Reader
from ..core.counts import Counts, Listener
from ..core.errors import DataError, RowError
from ..core.indexed import Indexed, Link
from ..core.mapped import Mapped, blaming, rows_as_batch
from ..core.node import Node
from ..core.permutation import derive, hash_rows
from ..core.ragged import Array
from .failures import FOR_A_TRACEBACK, Failed, Forgiving, Tolerance, failures_in, place_of
from .item_rows import rows_in
from .stand_ins import Makeup, with_pools

_MOST_TRIES = 32  # for one row


class Swap(NamedTuple):
    slot: int
    bad: Link
    cause: str
    stand_in: Link


class Mended(NamedTuple):
    item: Any
    link: Link  # to the item that went into the stage
    swaps: list[Swap]


class Replace(Mapped, stored_as="Replace"):
    """Its positions and signature are those of the plain map, so it can be added to a run that has a state."""

    stage: Forgiving
    replaces_rows = True
    tolerance: Tolerance | None = None  # of a pass
    is_quiet = False

    def __init__(self, child: Indexed, stage: Forgiving, max_failed: float) -> None:
        super().__init__(with_pools(child), stage)
        self.max_failed, self.counts, self.by_row = max_failed, Counts(), False
        self.traits = self.traits.but(random=True, known_lengths=False)
        self.draws = derive("stand-in", stage.seed or 0)
        # A function of whole batches may reorder their rows, or mix them.
        on_batches = (step for step in child.running() if step.traits.batched and step.runs_user_code)
        self.keeps_slots = self.runs_on_rows_of_batches and all(
            getattr(step, "runs_on_rows_of_batches", False) for step in on_batches
        )

    def counters(self) -> Sequence[Counts]:
        return [self.counts]

    def uncounted(self, listener: Listener, skip_faults: bool = False) -> Self:
        return self.replaced(counts=Counts(), is_quiet=True)

    def for_sample(self) -> Node:
        return super().for_sample().replaced(counts=Counts(), is_quiet=True)

    def for_pass(self, resources: contextlib.ExitStack) -> Self:
        return super().for_pass(resources).replaced(tolerance=Tolerance(self.max_failed, self.label()))

    def plan(self, rows: Array, epoch: int) -> Reader:
        read_made = super().plan(rows, epoch)

        def read(start: int, stop: int) -> Columns:
            columns = read_made(start, stop)
            if ITEM not in columns:
                self._note(len(columns), [])
                return columns
            items = columns.rows()
            for index, item in enumerate(items):
                swaps: list[Swap] = []
                if failures_in(item):
                    items[index], _, swaps = self._mended(int(rows[start + index]), epoch, item)
                self._note(rows_in(items[index], self), swaps)
            return self.stage.gather(items)

        return read

    def links_as_read(self, row: int, epoch: int) -> list[Link]:
        with contextlib.suppress(Exception):  # the row that cannot be read is the one to name
            if failures_in(item := self._made(Link(self.child, row, epoch))):
                mended = self._mended(row, epoch, item)
                return [mended.link._replace(replaces={swap.slot: str(swap.bad) for swap in mended.swaps})]
        return self.links(row, epoch)

    def _note(self, rows: int, swaps: list[Swap]) -> None:
        if self.tolerance:
            self.tolerance.passed(max(rows - len(swaps), 0))
        for _, bad, cause, stand_in in swaps:
            log = "" if self.is_quiet else f"replaced {bad} by {stand_in}: {cause}, in {self.label()}"
            self.counts.add("replaced_rows", place=place_of(bad), log=log)
            if self.tolerance:
                self.tolerance.failed(str(bad), cause)

    def _made(self, link: Link, inputs: Columns | None = None) -> Any:
        """What the stage makes of an item, with a `Failed` for what fails."""
        at = np.array([link.row])
        inputs = link.node.take(at, link.epoch) if inputs is None else inputs
        return self.replaced(child=link.node).made_of(inputs, at, link.epoch).rows()[0]

    def _mended(self, row: int, epoch: int, made: Any) -> Mended:
        due = Link(self.child, row, epoch)
        makeup = Makeup(due)
        failures = self._failures(makeup, made)
        if mended := self._with_stand_ins(makeup, failures, made):
            return mended
        for other in islice(makeup.other_batches(self.draws), _MOST_TRIES):
            link = other.path[0]
            made = self._made(link)
            if found := self._with_stand_ins(other, self._failures(other, made), made):
                swaps = [Swap(slot, makeup.members[slot], each.cause, link) for slot, each in failures.items()]
                return found._replace(swaps=swaps)
        slot, failure = next(iter(failures.items()))
        raise self._no_stand_in(makeup.members[slot], failure)

    def _failures(self, makeup: Makeup, made: Any) -> dict[int, Failed]:
        """By member. Where a batch does not tell, each row is tried in a batch of its own."""
        failures = failures_in(made)
        if not makeup.is_batch:
            return {0: next(iter(failures.values()))}
        if self.keeps_slots or not failures:
            return failures
        alone = (self._made(makeup.item_of({slot: member})) for slot, member in enumerate(makeup.members))
        if found := {slot: each[0] for slot, each in enumerate(map(failures_in, alone)) if each}:
            return found
        raise DataError(
            f"{makeup.path[0]}: {next(iter(failures.values())).cause}, in {self.label()}, "
            f"but no row of the batch fails alone, so none can be replaced; {FOR_A_TRACEBACK}"
        )

    def _with_stand_ins(self, makeup: Makeup, failures: dict[int, Failed], made: Any) -> Mended | None:
        """None if there is no good row to draw."""
        members, swaps = dict(enumerate(makeup.members)), []
        for slot, failure in failures.items():
            for tries, other in enumerate(makeup.stand_ins(slot, self.draws, self.stage.alike, list(members.values()))):
                if tries == _MOST_TRIES:
                    raise self._no_stand_in(members[slot], failure)
                link = makeup.item_of({slot: other})
                if not failures_in(alone := self._made(link, self._inputs_of(link, makeup.path[0]))):
                    break
            else:
                return None
            swaps.append(Swap(slot, members[slot], failure.cause, other))
            members[slot] = other
        link = makeup.item_of(members)
        if not failures or not makeup.is_batch:
            return Mended(alone if failures else made, link, swaps)
        item = self._completed(link, made) or self._made(link)
        if again := failures_in(item):
            raise DataError(
                f"{link}: {next(iter(again.values())).cause}, in {self.label()}, although each row of the batch "
                f"passed alone; {FOR_A_TRACEBACK}"
            )
        return Mended(item, link, swaps)

    def _inputs_of(self, link: Link, due: Link) -> Columns:
        """A row that is alone in its bucket gets a stand-in from another, which is treated as it would have been."""
        inputs = link.node.take(np.array([link.row]), link.epoch)
        if not self.stage.alike or self.traits.batched:
            return inputs
        settings = due.node.take_columns(np.array([due.row]), due.epoch, list(self.stage.alike))
        return inputs.updated({name: settings[name] for name in settings})

    def _completed(self, link: Link, made: Any) -> dict[str, Any] | None:
        """The batch, without making its good rows again. None if they do not fit now, as when its padding changed."""
        if not self.keeps_slots:
            return None
        slots, at = np.array(list(failures_in(made))), np.array([link.row])
        (batch,) = link.node.take(at, link.epoch).rows()
        keys = None if self.seed is None else hash_rows(link.node.row_keys(at, link.epoch, self.seed)[0], slots)
        with blaming(self, lambda _: str(link)):
            rows = self.run_on_rows(batch_to_columns(batch).take(slots), keys).rows()
        new = dict(zip(slots.tolist(), rows, strict=True))
        try:
            return rows_as_batch(Columns.from_rows([new.get(slot, row) for slot, row in enumerate(made[ITEM])]))
        except RowError:
            return None

    def _no_stand_in(self, member: Link, failure: Failed) -> DataError:
        return DataError(
            f"too many rows fail in {self.label()}: {member}: {failure.cause}, and so did every row that was tried in "
            f"its place; {FOR_A_TRACEBACK}"
        )
