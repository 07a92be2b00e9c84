"""Shuffles, and orders that come from outside."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from ..core.columns import Columns, Reader
from ..core.errors import DataError, check_int
from ..core.indexed import Indexed, Route, Routed
from ..core.node import Node, lazy
from ..core.pace import READ_BYTES
from ..core.permutation import derive, hash_rows, permute, unpermute
from ..core.ragged import Array, offsets_of
from ..core.search import Search, all_of
from ..core.stream import Chunk, Context, Stream, in_runs
from ..core.tape import BlockTape, Offsets, Tape
from .apply import WithFunction
from .files_at_once import check_reads_files
from .rules import unsharded, warn_of_stand_ins

DEFAULT_BUFFER = 10_000
_BLOCKS_IN_WINDOW = 16
_SAMPLES_IN_BLOCK = 33
_OTHER_MEMBERS = (
    "a function before shuffle() keeps other rows than when the state was saved, so of the next {:,} rows many will "
    "repeat, in place of others that are lost: resume with the function as it was, and change it between epochs"
)


def shuffle(node: Node, seed: int, buffer: int | None, window: int | None, files: int | None = None) -> Node:
    seed = check_int("seed", seed, None)
    buffer = buffer if buffer is None else check_int("buffer", buffer, 1)
    window = window if window is None else check_int("window", window, 1)
    if buffer and window:
        raise ValueError("shuffle() takes buffer= (for a stream) or window= (for an indexed pipe), not both")
    node = unsharded(node, "shuffle()")
    if files is not None:
        files = check_int("files", files, 1)
        check_reads_files(node)
    if isinstance(node, Stream):
        return BufferShuffle(node, seed, buffer or window or DEFAULT_BUFFER, files or 0)
    assert isinstance(node, Indexed)
    if node.traits.endless:
        window = window or buffer or DEFAULT_BUFFER
    return WindowShuffle(node, seed, window) if window else Shuffle(node, seed)


def before_shuffle(node: Node) -> tuple[Node, int | None]:
    """The rows before a last `shuffle` of a finite pipe, and its seed. Any other node as it is, and None.

    A shuffle with `files` stays where it is, next to the files.
    """
    if isinstance(node, Shuffled) and not node.traits.endless and not node.files_at_once:
        return node.child, node.seed
    return node, None


def _weakness_watch(buffer: int) -> Callable[[int], None]:
    """A function that warns, once, when it hears of more rows in a fixed order than the shuffle holds at a time."""
    warned = False

    def watch(rows: int) -> None:
        nonlocal warned
        if rows > buffer and not warned:
            warned = True
            warnings.warn(
                f"after repeat() or mix(), or a stream's skip() or take(), shuffle() only mixes {buffer:,} nearby "
                "rows at a time, in the same order of the data in every epoch: put shuffle() first, as in "
                "shuffle().repeat(). To keep the same rows from skip() or take(), add cache() before shuffle()",
                stacklevel=2,
            )

    return watch


class Shuffled(Node):
    files_at_once = 0  # the number given to `shuffle(files=)`

    def __init__(self, child: Any, seed: int) -> None:
        self.child, self.seed = child, seed
        self.traits = child.traits.but(shuffled=True, random=True)

    def draw(self, epoch: int) -> tuple[int, int]:
        """The numbers that an epoch's order is derived from."""
        return self.seed, epoch


class Shuffle(Shuffled, Routed, stored_as="Shuffle"):
    child: Indexed

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        return [Route(self.child, epoch, permute(rows, self.length, derive("shuffle", *self.draw(epoch))))]

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        found = search.within(self.child, range(self.length), epoch)
        return unpermute(found, self.length, derive("shuffle", *self.draw(epoch)))

    def child_position(self, position: Any, epoch: int) -> Any:
        return self.child.advance(None, position["rows"], epoch)  # exact at the end of each window

    def total_tokens(self, names: Sequence[str]) -> int:
        return self.child.total_tokens(names)

    def spec(self) -> str:
        return f"shuffle(seed={self.seed})"

    def order(self) -> str:
        return self.spec() if self.traits.endless else f"{self.spec()} of {self.length} rows"


class WindowShuffle(Shuffle, stored_as="WindowShuffle"):
    """Permutes blocks of consecutive rows, then the rows within each window of blocks. A short block stays last.

    An endless child keeps its blocks in order.
    """

    def __init__(self, child: Indexed, seed: int, window: int) -> None:
        super().__init__(child, seed)
        self.asked_window = window
        self.block = max(window // _BLOCKS_IN_WINDOW, 1)
        self.window = window // self.block * self.block

    def spec(self) -> str:
        return f"shuffle(seed={self.seed}, window={self.asked_window})"

    def prepare(self) -> None:
        super().prepare()
        if self.traits.endless and not self.child.traits.shuffled:
            self.watch(self.child.lap_rows())

    @lazy
    def watch(self) -> Callable[[int], None]:
        return _weakness_watch(self.asked_window)

    def _source_blocks(self, blocks: Array, epoch: int) -> Array:
        if self.traits.endless:
            return blocks
        count = self.length // self.block
        whole, moved = blocks < count, blocks.copy()
        moved[whole] = permute(blocks[whole], count, derive("blocks", self.seed, epoch))
        return moved

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        windows, places = np.divmod(rows, self.window)
        keys = hash_rows(derive("windows", self.seed, epoch), windows)
        short = windows == self.length // self.window
        for where, size in ((~short, self.window), (short, self.length % self.window)):
            if where.any():
                places[where] = permute(places[where], size, keys[where])
        blocks, inside = np.divmod(windows * self.window + places, self.block)
        return [Route(self.child, epoch, self._source_blocks(blocks, epoch) * self.block + inside)]

    def holding(self, rows: range, epoch: int, search: Search) -> Array:
        if self.traits.endless:
            windows = range(rows.start - rows.start % self.window, rows.stop + -rows.stop % self.window)
            found = search.within(self.child, windows, epoch)
        else:
            blocks, inside = np.divmod(search.within(self.child, range(self.length), epoch), self.block)
            whole = blocks < (count := self.length // self.block)
            blocks[whole] = unpermute(blocks[whole], count, derive("blocks", self.seed, epoch))
            found = blocks * self.block + inside
        numbers, places = np.divmod(found, self.window)
        keys, short = hash_rows(derive("windows", self.seed, epoch), numbers), numbers == self.length // self.window
        return all_of(
            numbers[where] * self.window + unpermute(places[where], size, keys[where])
            for where, size in ((~short, self.window), (short, self.length % self.window))
        )

    def plan(self, rows: Array, epoch: int) -> Reader:
        return self._announcing(super().plan(rows, epoch), rows, epoch)

    def plan_spans(self, rows: Array, starts: Array, stops: Array, epoch: int, names: Sequence[str]) -> Reader:
        return self._announcing(super().plan_spans(rows, starts, stops, epoch, names), rows, epoch)

    def _announcing(self, read: Reader, rows: Array, epoch: int) -> Reader:
        """Plan, and never read, a sample of this window and the next, so that a source in a bucket fetches them."""
        if len(rows) and any(node.fetches_ahead for node in self.child.walk()):
            first = int(rows.max()) // self.window * self.window
            blocks = np.arange(first // self.block, -(-min(first + 2 * self.window, self.length) // self.block))
            inside = np.arange(_SAMPLES_IN_BLOCK) * (self.block - 1) // (_SAMPLES_IN_BLOCK - 1)
            sample = self._source_blocks(blocks, epoch)[:, None] * self.block + inside
            self.child.plan(np.minimum(sample, self.length - 1).ravel(), epoch)
        return read

    def make_tape(self, epoch: int, names: Sequence[str]) -> Tape:
        """Window totals come from the blocks' ends; the rows of a window are measured when it is reached."""
        bounds = np.append(np.arange(0, self.length, self.block), self.length)
        block_tokens = np.diff(self.child.tape(epoch, names).start_of(bounds))
        starts = offsets_of(block_tokens[self._source_blocks(np.arange(len(block_tokens)), epoch)])
        window_rows = np.append(np.arange(0, self.length, self.window), self.length)

        def offsets_in(window: int) -> Offsets:
            return Offsets(offsets_of(self.lengths(np.arange(*window_rows[window : window + 2]), epoch, names[0])))

        return BlockTape(self, epoch, names, window_rows, starts[-(-window_rows // self.block)], offsets_in)


class BufferShuffle(Shuffled, Stream, stored_as="BufferShuffle"):
    """Permutes the files, then each run of `buffer` rows. A resume reads one run again, so a state holds no rows.

    Where a user's function chooses the rows, a mark also has a digest of which ones the run held.
    """

    child: Stream
    keeps_columns = True
    orders_files = True

    def __init__(self, child: Stream, seed: int, buffer: int, files_at_once: int = 0) -> None:
        super().__init__(child, seed)
        self.buffer = self.rows_before_first = buffer
        self.files_at_once = files_at_once
        self.is_chosen = any(isinstance(step, WithFunction) and step.traits.user_code for step in child.running())
        self.wants_close_marks = bool(files_at_once) or self.is_chosen

    def spec(self) -> str:
        files = f", files={self.files_at_once}" if self.files_at_once else ""
        return f"shuffle(seed={self.seed}, buffer={self.buffer}{files})"

    def chunks(self, context: Context, mark: Any) -> Iterator[Chunk]:
        run, position, *saved = mark or (0, None)
        watch = None if self.child.traits.shuffled else _weakness_watch(self.buffer)
        files = derive("files", *self.draw(context.epoch))
        shuffled = dataclasses.replace(context, file_order=files, files_at_once=self.files_at_once, on_unshuffled=watch)
        for rows, at in in_runs(self.child.read(shuffled, position), self.buffer):
            key = derive("buffer", *self.draw(context.epoch), *context.reader, run)
            order = permute(np.arange(len(rows)), len(rows), key)
            step = max(READ_BYTES * len(rows) // max(rows.nbytes, 1), 1)
            members = [_members(rows)] if self.is_chosen else []
            if saved and members and saved != members:
                warnings.warn(_OTHER_MEMBERS.format(len(rows)), stacklevel=2)
            for start in range(0, len(rows), step):
                yield Chunk(rows.take(order[start : start + step]), [run, at, *members], start)
            run, saved = run + 1, []
            del rows  # before the next run is read

    def for_sample(self) -> Node:
        return self.child.for_sample()


def _members(rows: Columns) -> str:
    return xxhash.xxh32_hexdigest(rows.source.ids.astype("<u8").data)


class Reorder(Routed, stored_as="Reorder"):
    child: Indexed
    picks_by_number = True

    def __init__(self, child: Node, indices: Any) -> None:
        if not isinstance(child := unsharded(child, "reorder()"), Indexed):
            raise TypeError("reorder() needs an indexed pipe: add .cache() before it")
        warn_of_stand_ins(child, "reorder()")
        self.child = child
        self.indices: Array | Callable[[int], Any] = indices if callable(indices) else _as_indices(indices)
        self.traits = child.traits.but(endless=False, same_rows=not child.traits.shuffled and not callable(indices))
        if callable(indices):
            self.traits = self.traits.but(shuffled=True, random=True)

    def spec(self) -> str:
        return "reorder(...)"

    @property
    def runs_user_code(self) -> bool:
        return callable(self.indices)

    @lazy
    def _orders(self) -> dict[int, Array]:
        return {}

    @lazy
    def _first_order(self) -> Array:
        return self._checked(0)

    def _checked(self, epoch: int) -> Array:
        order = _as_indices(self.indices(epoch)) if callable(self.indices) else self.indices
        if len(order) and order.max() >= self.child.length:
            raise DataError(f"reorder() asks for row {order.max()}, but the pipe has {self.child.length} rows")
        return order

    def _order_in(self, epoch: int) -> Array:
        if epoch == 0 or not callable(self.indices):
            return self._first_order
        orders = self._orders
        if (order := orders.get(epoch)) is None:
            order = self._checked(epoch)
            if len(order) != self.length:
                raise DataError(f"reorder() got {len(order)} indices for epoch {epoch} but {self.length} for epoch 0")
            self._orders = dict([*orders.items(), (epoch, order)][-2:])
        return order

    @property
    def length(self) -> int:
        return len(self._first_order)

    def routes(self, rows: Array, epoch: int) -> list[Route]:
        return [Route(self.child, epoch, self._order_in(epoch)[rows])]

    def order(self) -> str:
        return f"reorder({self.length} indices, {xxhash.xxh3_64_hexdigest(self._first_order.astype('<i8').data)[:8]})"

    def key(self) -> Any:
        return "reorder", self.indices


def _as_indices(indices: Any) -> Array:
    order = np.asarray(indices if hasattr(indices, "__getitem__") else list(indices))
    if order.ndim != 1 or (len(order) and order.dtype.kind not in "iu"):
        raise TypeError(
            f"reorder() needs a list of row numbers, not an array of {order.dtype} with shape {order.shape}"
        )
    if len(order) and order.min() < 0:
        raise ValueError(f"reorder() needs row numbers from 0, not {order.min()}")
    return order.astype(np.int64)
