"""In-memory arrays with look-ahead, for graph executors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from ..api import from_arrays
from ..core.errors import check_callable, check_int
from ..core.ragged import Array
from ..pipe import Pipe

__all__ = ["Dataloader", "DataloaderOp", "GNNDataLoaderOp", "dataloader_op"]

_RING = 3  # the batch in use, the one looked at ahead, and the one before, which may still be on its way to a device


class Dataloader:
    """Endless float32 batches of `func(raw_data)`, in order.

    A batch lies in one of three buffers that are used again: it stays valid through the next call, and no longer.
    `wrap` turns it into the executor's own array type, once for each batch.
    """

    def __init__(
        self,
        raw_data: Any,
        batch_size: int,
        name: str = "default",
        func: Callable[[Any], Any] | None = None,
        drop_last: bool = True,
        *,
        wrap: Callable[[Array], Any] | None = None,
    ) -> None:
        if wrap is not None:
            check_callable("wrap", wrap)
        self.wrap = wrap
        self.batch_size = check_int("batch_size", batch_size, 1)
        self.name, self.drop_last = str(name), drop_last
        self.func = (lambda data: data) if func is None else func
        check_callable("func", self.func)
        self._whole = self.raw_data = np.asarray(self.func(raw_data), np.float32)
        if not self._whole.ndim:
            raise TypeError(f"the data of {self.name!r} must have one entry a row, not be {raw_data!r:.60}")
        self._buffers: list[Array] = []

    def init_states(self, rank: int | None = None, nrank: int | None = None) -> None:
        """Keep this rank's `len // nrank` consecutive rows of the whole data, and go to the first batch."""
        if rank is not None and nrank is None:
            raise ValueError("init_states() needs nrank beside rank")
        rank, nrank = (0, 1) if rank is None else (check_int("rank", rank), check_int("nrank", nrank, 1))
        if rank >= nrank:
            raise ValueError(f"rank must be less than nrank, not {rank} of {nrank}")
        count = len(self._whole) // nrank
        full, rest = divmod(count, self.batch_size)
        short = 0 if self.drop_last else rest
        if not full and not short:
            raise ValueError(
                f"{self.name!r} has {count} rows for each of {nrank} ranks, too few for a batch of {self.batch_size}: "
                "lower batch_size, or pass drop_last=False"
            )
        self.raw_data = self._whole[rank * count : (rank + 1) * count]
        self.samples_num, self.batch_num = count, full + bool(short)
        self.shape = (self.batch_size, *self._whole.shape[1:])
        self.last_batch_size = self.batch_size
        self.batch_index = self._turn = 0
        self._buffers = [np.empty(self.shape, np.float32) for _ in range(_RING)]
        self._short = np.empty((short, *self.shape[1:]), np.float32)
        self._next: Any = None

    def _started(self) -> Dataloader:
        if not self._buffers:
            self.init_states()
        return self

    @property
    def pipe(self) -> Pipe:
        """The same batches, from the first, as `{name: array}` in arrays that belong to the caller."""
        rows = from_arrays({self.name: self._started().raw_data})
        return rows.shard(0, 1).batch(self.batch_size, self.drop_last).repeat()

    def get_next_arr(self) -> Any:
        """The batch that `get_arr` will return."""
        self._started()
        if self._next is None:
            start = self.batch_index * self.batch_size
            rows = self.raw_data[start : start + self.batch_size]
            buffer = self._buffers[self._turn] if len(rows) == self.batch_size else self._short
            buffer[...] = rows
            self._next = buffer if self.wrap is None else self.wrap(buffer)
            if self._next is None:
                raise TypeError(f"the wrap function of {self.name!r} must return the wrapped batch, not None")
        return self._next

    def get_arr(self) -> Any:
        """The next batch; after the last comes the first."""
        batch, self._next = self.get_next_arr(), None
        self.last_batch_size = self.get_cur_shape()[0]
        self.batch_index = (self.batch_index + 1) % self.batch_num
        self._turn = (self._turn + (self.last_batch_size == self.batch_size)) % _RING
        return batch

    def get_cur_shape(self) -> tuple[int, ...]:
        """The shape of the batch that `get_arr` will return."""
        remaining = self._started().samples_num - self.batch_index * self.batch_size
        return (min(remaining, self.batch_size), *self.shape[1:])


class _SourceOp:
    """A node of the executor's graph that has no inputs and no gradient."""

    def __init__(self, name: str, on_gpu: bool, ctx: Any = None) -> None:
        self.name = self.desc = name
        self.on_gpu, self.on_cpu, self.ctx = on_gpu, not on_gpu, ctx
        self.inputs: list[Any] = []

    def gradient(self, output_grad: Any = None) -> None:
        return None

    def infer_shape(self, input_shapes: Any = None) -> Any:
        raise NotImplementedError(f"the shape of {self.name} comes from its data: use get_cur_shape(name)")

    def forward_hook(self, config: Any = None) -> None:
        """Nothing needs to be done."""


class DataloaderOp(_SourceOp):
    """Loaders by name, such as "train" and "validate"."""

    def __init__(self, dataloaders: Iterable[Dataloader]) -> None:
        self.dataloaders: dict[str, Dataloader] = {}
        for loader in dataloaders:
            if not isinstance(loader, Dataloader):
                raise TypeError(f"DataloaderOp needs Dataloaders, not {loader!r:.60}: try dataloader_op()")
            if self.dataloaders.setdefault(loader.name, loader) is not loader:
                raise ValueError(f"two loaders are named {loader.name!r}: give each a name of its own")
        super().__init__(f"DataloaderOp({'_'.join(self.dataloaders)})", on_gpu=False)

    def _named(self, name: str) -> Dataloader:
        if name not in self.dataloaders:
            raise KeyError(f"no loader is named {name!r}; there are {list(self.dataloaders)}")
        return self.dataloaders[name]._started()

    def get_batch_num(self, name: str) -> int:
        return self._named(name).batch_num

    def get_arr(self, name: str) -> Any:
        return self._named(name).get_arr()

    def get_next_arr(self, name: str) -> Any:
        return self._named(name).get_next_arr()

    def get_cur_shape(self, name: str) -> tuple[int, ...]:
        return self._named(name).get_cur_shape()

    def backward_hook(self, config: Any) -> None:
        """Initialise the loaders, for `config.rank` of `config.nrank` if `config.context_launch`."""
        for loader in self.dataloaders.values():
            loader.init_states(*((config.rank, config.nrank) if config.context_launch else ()))


def dataloader_op(dataloaders: Iterable[Any], *, wrap: Callable[[Array], Any] | None = None) -> DataloaderOp:
    """A `DataloaderOp` from loaders, or from lists or dicts of their arguments. `wrap` is for those that have none."""
    loaders = list(map(_as_loader, dataloaders))
    if wrap is not None:
        check_callable("wrap", wrap)
        for loader in loaders:
            if loader.wrap is None:
                loader.wrap, loader._next = wrap, None
    return DataloaderOp(loaders)


def _as_loader(given: Any) -> Dataloader:
    if isinstance(given, Dataloader):
        return given
    if isinstance(given, Mapping):
        return Dataloader(**given)
    if isinstance(given, list | tuple):
        return Dataloader(*given)
    raise TypeError(f"dataloader_op() needs Dataloaders, or lists or dicts of their arguments, not {given!r:.60}")


class GNNDataLoaderOp(_SourceOp):
    """`handler`'s array for the current graph, or the next. All such ops share the graphs that `step` sets."""

    graph: ClassVar[Any] = None
    nxt_graph: ClassVar[Any] = None

    def __init__(self, handler: Callable[[Any], Any], ctx: Any = None) -> None:
        check_callable("GNNDataLoaderOp", handler)
        super().__init__("GNNDataloaderOp", on_gpu=True, ctx=ctx)
        self.handler = handler

    @classmethod
    def step(cls, graph: Any) -> None:
        """Make the next graph current, and `graph` next."""
        cls.graph, cls.nxt_graph = cls.nxt_graph, graph

    def get_batch_num(self, name: str) -> None:
        return None

    def get_arr(self, name: str) -> Any:
        return self.handler(type(self).graph)

    def get_next_arr(self, name: str) -> Any:
        return self.handler(type(self).nxt_graph)

    def get_cur_shape(self, name: str) -> Any:
        return self.get_arr(name).shape
