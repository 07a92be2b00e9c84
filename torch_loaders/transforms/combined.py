"""What `mix`, `concat` and `zip` share: several inputs, which must fit one another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from ..core.node import Node, merged_traits
from .rules import unsharded


def checked_inputs(nodes: Sequence[Node], step: str) -> list[Node]:
    inputs = [unsharded(node, step) for node in nodes]
    if len({node.traits.tail is None for node in inputs}) > 1:
        raise ValueError(f"only some pipes of {step} are sharded, so the ranks would repeat the others: shard after it")
    if len({node.traits.batched for node in inputs}) > 1:
        raise ValueError(f"some pipes of {step} hold rows and others batches: move batch() after it")
    return inputs


class Combined(Node):
    def __init__(self, inputs: Sequence[Any]) -> None:
        self.inputs = tuple(inputs)
        self.traits = merged_traits(inputs)

    @property
    def children(self) -> tuple[Node, ...]:
        return self.inputs

    def signature(self) -> list[Any]:
        return [[node.signature() for node in self.inputs], self.order()]

    def over(self, *children: Any) -> Self:
        return self.replaced(inputs=children)
