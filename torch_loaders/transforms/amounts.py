"""Costs and weights: one number a row, finite and not negative."""

from __future__ import annotations

from decimal import Decimal
from numbers import Real

import numpy as np

from ..core.column import Column, to_values
from ..core.errors import RowError
from ..core.ragged import Array


def amounts(column: Column, what: str) -> Array:
    """A new array of float64. `what` names a value, for the error."""
    if not (isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "biuf"):
        column = [value.item() if getattr(value, "ndim", None) == 0 else value for value in to_values(column)]
        for row, value in enumerate(column):
            if not isinstance(value, Real | Decimal):
                raise RowError(f"{what} must be a number, not {value!r:.60}", row)
    values = np.array(column, np.float64)
    if (bad := np.flatnonzero(~np.isfinite(values) | (values < 0))).size:
        raise RowError(f"{what} must be finite and at least 0, not {values[bad[0]]}", int(bad[0]))
    return np.abs(values, out=values)  # -0.0 has other bytes than 0.0
