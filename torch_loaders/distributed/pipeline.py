"""`for_pipeline`: real data on the stages that need it, a dummy of the same length on the others."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..core.errors import DataError, check_choice
from ..core.indexed import Indexed
from ..core.node import Node
from ..core.state.feed import Feed
from ..core.stream import Lane
from .dummy import dummy_of
from .exchange import exchange
from .topology import Topology

_CALL = "for_pipeline()"


class _Report(NamedTuple):
    """What a rank that reads data tells the others."""

    topology: Topology
    steps: int | None  # None if endless or unknown
    signature: list[Any]
    lanes: list[Lane]
    whole: list[Any] | None  # the data and order that all ranks divide among them, unless each has its own
    dummy: Node | None


def for_pipeline(feed: Feed, stages: str, topology: Topology | None = None) -> Feed:
    """Every rank calls this. It returns once all that read data have prepared it, and agree."""
    check_choice("stages", stages, ("first", "ends"))
    if not isinstance(topology, Topology | None):
        raise TypeError(f"topology must be a torch_loaders.Topology, not {topology!r}")
    here, node = topology or Topology.current(), feed.node
    readers = {0} if stages == "first" else {0, here.pipeline_size - 1}
    reads, has_dummies = here.pipeline_rank in readers, here.pipeline_size > len(readers)

    def look() -> None:
        if reads and has_dummies and not isinstance(node, Indexed) and not node.traits.endless:
            raise TypeError(
                f"{_CALL} must tell the other stages how many steps there are, which a stream does not know: "
                "add .cache(), or make it endless with repeat() and call take(n) after for_pipeline()"
            )
        for source in node.walk() if reads else ():
            source.source_files()

    def prepare() -> _Report | None:
        return _report(node, here, has_dummies and here.pipeline_rank == 0) if reads else None

    # Two rounds, so that a file missing on one host is reported before another host spends an hour on its cache.
    exchange(_CALL, look)
    reports = [report for report in exchange(_CALL, prepare) if report]
    _check_agreement(reports, equal_steps=node.traits.tail != "uneven")
    if reads:
        return feed
    for report in reports:
        if report.dummy and report.topology.data_rank == here.data_rank:
            return feed.over(report.dummy)
    raise ValueError(f"no rank is the first stage of data_rank {here.data_rank}: the ranks' topologies do not fit")


def _report(node: Node, topology: Topology, with_dummy: bool) -> _Report:
    node.prepare()
    shards: list[Any] = [step for step in node.walk() if isinstance(getattr(step, "lane", None), Lane)]
    divides_job = shards and all(shard.lane.total == topology.data_size for shard in shards)
    return _Report(
        topology,
        node.length if isinstance(node, Indexed) and not node.traits.endless else None,
        node.resume_signature(),
        [shard.lane for shard in shards],
        [step for shard in shards for step in shard.child.signature()] if divides_job else None,
        dummy_of(node) if with_dummy else None,
    )


def _check_agreement(reports: list[_Report], equal_steps: bool) -> None:
    """Every rank has the same reports, so all raise the same error."""
    first_of_group: dict[int, _Report] = {}
    for report in reports:
        first, peer = reports[0], first_of_group.setdefault(report.topology.data_rank, report)
        if report.lanes != peer.lanes:
            raise ValueError(
                f"ranks {peer.topology.rank} and {report.topology.rank} are peers that must see the same rows, but "
                f"take the shards {list(map(tuple, peer.lanes))} and {list(map(tuple, report.lanes))}: "
                "call shard() with no arguments, or with the data-parallel rank and size"
            )
        _check_same(peer, report, peer.signature, report.signature)
        if first.whole is not None and report.whole is not None:
            _check_same(first, report, first.whole, report.whole)
        if equal_steps and first.steps != report.steps:
            raise DataError(
                f"ranks see different data: rank {first.topology.rank} would take {first.steps} steps and "
                f"rank {report.topology.rank} {report.steps}, which would leave one waiting for the other"
            )


def _check_same(one: _Report, other: _Report, ones: list[Any], others: list[Any]) -> None:
    if ones != others:
        here = " and ".join(map(str, [step for step in ones if step not in others] or ones))
        there = " and ".join(map(str, [step for step in others if step not in ones] or others))
        raise DataError(
            f"ranks see different data or another order: rank {one.topology.rank} has {here}, "
            f"but rank {other.topology.rank} has {there}. Give all ranks the same files and seeds"
        )
