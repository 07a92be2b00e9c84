"""A pipe as one of torch's own datapipes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe


class _Iterates:
    """Holds `__iter__`, which torch's metaclass would wrap, and slow down, in the body of an `IterDataPipe`."""

    pipe: Any

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pipe)


class PipeDataPipe(_Iterates, IterDataPipe[Any]):
    """It divides itself among workers, so it needs no `sharding_filter()`."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe

    def __len__(self) -> int:
        return len(self.pipe)

    def __getstate__(self) -> dict[str, Any]:
        # torch looks for child datapipes by pickling, several times for each iter(). There are none to find.
        return {} if IterDataPipe.getstate_hook is not None else dict(vars(self))

    def set_epoch(self, epoch: int) -> None:
        self.pipe.set_epoch(epoch)
