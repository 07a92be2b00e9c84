"""Rows that only fill a step, and so are not `valid`, carry no loss, whichever step made their labels."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from .column import copy_row, is_sequence, is_tensor
from .columns import ITEM, Columns
from .ragged import Array, Ragged
from .role import IGNORED, SHIFTED, Role
from .roles import Roles

CLASSES = ("label", "label_ids")
"""Other names for `labels`, which transformers' collators rename."""


def fillers_of(item: Any) -> Array | None:
    """Which rows of a chunk or a batch are not `valid`, if it says."""
    fields = item.stored if isinstance(item, Columns) else item
    valid: Any = fields.get("valid") if isinstance(fields, Mapping) else None
    flags = np.array(valid.tolist() if hasattr(valid, "tolist") else valid)
    return ~flags if flags.dtype == bool and flags.ndim == 1 else None


def without_loss(item: Any, fillers: Array | None, roles: Roles) -> Any:
    """A chunk or a batch in which the rows `fillers` have labels of -100 and loss masks of 0."""
    if fillers is None or not isinstance(item, Columns | MutableMapping):
        return item
    if isinstance(item, Columns) and ITEM in item:  # dicts may be among other values
        rows = zip(item.rows(), fillers[:, None], strict=True)
        return Columns.of_items([_row_without_loss(row, filler, roles) for row, filler in rows], item.origin)
    changed = {}
    for name in item:
        role = roles.of(name, guess=False) if isinstance(name, str) else None
        role = Role("labels") if name in CLASSES else role
        if role and role.kind in ("labels", SHIFTED, "targets", "loss_mask"):
            value = item[name]
            if (isinstance(value, list | Ragged) or is_sequence(value)) and len(value) == len(fillers):
                changed[name] = _filled(value, fillers, 0 if role.kind == "loss_mask" else IGNORED)
    if isinstance(item, Columns):
        return item.updated(changed)
    item = copy.copy(item)  # keeps a collator's own class
    item.update(changed)
    return item


def _row_without_loss(row: Any, filler: Array, roles: Roles) -> Any:
    columns = Columns.from_rows([row])
    return row if ITEM in columns else without_loss(columns, filler, roles).rows()[0]


def _filled(value: Any, where: Any, fill: int) -> Any:
    """Labels that are floats stay: a regression has no value that means "ignore"."""
    if isinstance(value, Ragged):
        return value.with_values(_filled(value.values, np.repeat(where, value.lengths), fill))
    if isinstance(value, list):
        flags = np.broadcast_to(where, len(value))
        return [_filled(each, flag, fill) for each, flag in zip(value, flags, strict=True)]
    if type(value) is int:
        return fill if where else value
    if not isinstance(value, np.ndarray | np.generic) and not is_tensor(value):
        return value
    if fill and "int" not in str(value.dtype):
        return value
    copied: Any = np.array(value) if isinstance(value, np.generic) else copy_row(value)
    if fill and "uint" in str(value.dtype):
        copied = copied.long() if is_tensor(copied) else copied.astype(np.int64)
    if where.any():
        copied[where.tolist() if where.ndim else ...] = fill
    return copied[()] if isinstance(value, np.generic) else copied
