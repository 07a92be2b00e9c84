"""Parts from before `tokenize` stopped doubling the EOS that ends a text.

Few corpora have such texts, so the step kept its key. An older part is looked at once, and built again only if it
may hold a doubled EOS.
"""

from __future__ import annotations

import numpy as np

from ..core.columns import ITEM
from ..core.node import Node
from ..core.role import by_name
from .disk import write_if_possible
from .folder import CacheFolder
from .layout import Record
from .segments import Segments

CURRENT = {"single_eos": True}
"""In the record of a part that was built since, or found to be right."""


def is_current(record: Record) -> bool:
    return CURRENT.items() <= record.items()


def may_be_outdated(node: Node, records: list[Record]) -> bool:
    return not all(map(is_current, records)) and bool(_appended_ids(node))


def is_outdated(partition: Node, folder: CacheFolder, key: str) -> bool:
    """Whether there is a part of this key whose rows `partition` may no longer give."""
    if not (record := folder.stored_record(key)) or is_current(record) or not (ids := _appended_ids(partition)):
        return False
    if not (record := folder.record(key)):
        return False
    if not _shows_all_tokens(partition) or _holds_doubled(partition, record, folder, ids):
        return True
    write_if_possible(folder.json_path("parts", key), record | CURRENT)
    return False


def _appended_ids(node: Node) -> set[int]:
    return {id for step in node.running() if (stage := step.decoder()) for id in stage.once_doubled()}


def _tokenizes(node: Node) -> bool:
    return any(step.decoder() for step in node.running())


def _shows_all_tokens(top: Node) -> bool:
    """Whether no later step can have hidden a doubled EOS, or acted on it. Packing end to end hides none."""
    later = [step for step in top.running() if not step.stores_rows and any(map(_tokenizes, step.children))]
    packs = {*top.reshapes} == {"joined"} and not top.traits.batched
    return all(_hands_tokens_on(step) or (step is top and packs) for step in later)


def _hands_tokens_on(step: Node) -> bool:
    one_to_one = step.keeps_items or step.keeps_positions
    return one_to_one and not step.runs_user_code and {*step.reshapes} <= {"padded"}


def _holds_doubled(partition: Node, record: Record, folder: CacheFolder, ids: set[int]) -> bool:
    segments = Segments([record], folder.map_part)
    if any(name == ITEM or partition.declared(name, False) for name in {*segments.names} - segments.sequences):
        return True  # tokens that are not stored as numbers
    for name in segments.sequences:
        role, last = by_name(name), None
        for segment in range(len(record["rows"])) if not role or role.kind in ("tokens", "labels") else ():
            if (values := segments.view(segment, name).values.reshape(-1)).size:
                repeated = values[1:][values[1:] == values[:-1]]
                if np.isin(repeated, list(ids)).any() or (values[0] == last and last in ids):
                    return True
                last = values[-1].item()
    return False
