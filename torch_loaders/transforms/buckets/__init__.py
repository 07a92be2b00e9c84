"""`bucket`: batches of rows that are alike in some columns, or under a budget."""

from __future__ import annotations

from typing import Any

from ...core.indexed import Indexed
from ...core.node import Node
from ..rules import check_rows, unsharded
from ..tokens import bucket as of_tokens
from .indexed import KeyedBucket
from .rule import checked_rule
from .stream import StreamKeyedBucket


def bucket(node: Node, budget: Any, size: Any, by: Any, cost: Any, drop_last: bool, columns: Any) -> Node:
    if budget is not None and size is None and by is None and cost is None and not drop_last:
        return of_tokens.bucket(node, budget, columns)
    rule = checked_rule(budget, size, by, cost, drop_last)
    check_rows(node, "bucket()")
    node = unsharded(node, "bucket()")
    return (KeyedBucket if isinstance(node, Indexed) else StreamKeyedBucket)(node, rule, columns)
