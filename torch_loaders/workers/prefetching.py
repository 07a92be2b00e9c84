"""`prefetch`: in threads or in processes."""

from __future__ import annotations

from ..core.errors import check_int
from ..core.state.feed import Feed
from .in_processes import InWorkers
from .prefetch import Threaded


def prefetch(feed: Feed, depth: int = 4, workers: int = 1, processes: bool = False) -> Feed:
    depth, workers = check_int("depth", depth, 1), check_int("workers", workers)
    if not workers:
        return feed
    if not processes:
        return Threaded(feed, depth, workers)
    options = {"num_workers": workers, "prefetch_factor": -(-depth // workers)}
    return InWorkers(feed, options, divide=False, name=f"prefetch(depth={depth}, workers={workers}, processes=True)")
