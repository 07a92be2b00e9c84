"""A pass to a GPU in three parts that overlap: making items on the host, copying them, and the steps after the copy.

A pipe keeps its steps in the order in which they were written, so its states, cache keys and `head()` know nothing of
this. Only the feed for a pass is rearranged.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...core.columns import Columns
from ...core.indexed import Indexed
from ...core.mapped import Mapped, MappedStream, blaming
from ...core.node import Node
from ...core.state.feed import Converted, Feed, Items, Start, started
from ...core.stream import Lane
from ...workers.parallel_map import Unchanged
from ...workers.prefetch import InThreads
from ..arrays import ToDevice
from .streams import from_default_stream, receive, send

_COPIES_AHEAD = 2


def copying_ahead(feed: Feed) -> Feed:
    """The feed for a pass that the calling thread begins now: `feed` itself, unless it copies to a GPU."""
    node, steps = feed.node, feed.steps()
    nodes = node.running() if node.traits.on_device else ()
    movers = [each for each in (*map(_function_of, nodes), *(step.convert for step in steps)) if _is_to_cuda(each)]
    if not movers:
        return feed
    device = movers[0].current_device()
    if node.traits.on_device:
        host, stages = _without_stages(node)
        inner, mover = Feed(host), _function_of(stages[0]) if stages else None
        user_code = bool(stages) and stages[0].child.traits.user_code
    else:
        first = next(number for number, step in enumerate(steps) if step.on_device)
        inner, mover, user_code = steps[first].inner or feed, steps[first].convert, node.traits.user_code
        steps, stages = steps[first + 1 :], []
    if mover is not movers[0] or not all(step.convert or step.reads_ahead for step in steps):
        return Converted(feed, from_default_stream, "")  # the copy stays where it was written
    for step in steps:
        inner = step.around(inner) if step.reads_ahead else inner
    # A user's function leaves the caller's thread only when asked to: it may draw from a global generator.
    in_thread = not user_code or any(step.reads_ahead for step in inner.steps())
    inner = InThreads(_Sending(inner, device), _COPIES_AHEAD, 1) if in_thread else _Sending(inner, device)
    return _Receiving(inner, node, device, stages[1:], [step.convert for step in steps if step.convert])


def _function_of(node: Node) -> Any:
    return getattr(getattr(node, "stage", None), "fn", None)


def _is_to_cuda(function: Any) -> bool:
    return isinstance(function, ToDevice) and function.device.type == "cuda"


def _without_stages(node: Any) -> tuple[Node, list[Any]]:
    """`node` without the copy and the stages after it, and those. None are taken out unless all can be.

    What is left has the same positions and traits, so workers divide it as they would have divided `node`.
    """
    is_copy = not (node.child and node.child.traits.on_device)
    if type(node) in (Mapped, MappedStream) and node.seed is None and (is_copy or node.child.traits.batched):
        child, stages = (node.child, []) if is_copy else _without_stages(node.child)
        if is_copy or stages:
            return node.replaced(child=child, stage=Unchanged(), spreadable=False), [*stages, node]
    elif node.keeps_items and not is_copy:
        child, stages = _without_stages(node.child)
        return node.with_children(lambda _: child), stages
    return node, []


class _Sending(Feed):
    inner: Feed

    def __init__(self, inner: Feed, device: torch.device) -> None:
        self.inner, self.node, self.device = inner, inner.node, device

    def open(self, start: Start, lane: Lane) -> Items:
        return started(self._sent(self.inner.open(start, lane)))

    def _sent(self, items: Items) -> Items:
        with contextlib.closing(items):
            yield None, None
            for item, receipt in items:
                sent = send(item, self.device)
                done = sent.done
                yield sent, receipt
                del sent
                done.synchronize()  # a collator may have pinned the item itself, and fill that memory again


class _Receiving(Feed):
    """Runs in the consumer's thread, and so on its stream, as do the `stages` and `conversions` after the copy."""

    inner: Feed

    def __init__(
        self,
        inner: Feed,
        node: Node,
        device: torch.device,
        stages: Sequence[Any],
        conversions: Sequence[Callable[[Any], Any]],
    ) -> None:
        self.inner, self.node, self.device, self.stages, self.conversions = inner, node, device, stages, conversions

    def open(self, start: Start, lane: Lane) -> Items:
        return started(self._received(self.inner.open(start, lane), start))

    def _received(self, items: Items, start: Start) -> Items:
        with contextlib.closing(items):
            yield None, None
            for step, (sent, receipt) in enumerate(items):
                item = receive(sent, self.device)
                for node in self.stages:
                    with blaming(node, functools.partial(self._describe, step, start)):
                        (item,) = node.run(Columns.of_items([item]), None).rows()
                for convert in self.conversions:
                    item = convert(item)
                yield item, receipt

    def _describe(self, step: int, start: Start, _: int) -> str:
        if not isinstance(self.node, Indexed):
            return f"step {step}"
        return self.node.resumed(start.position, start.epoch).describe(step, start.epoch)
