"""The boundaries of packed rows, in the form that variable-length attention kernels take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..transforms.tokens.padding_free import bounds_of


def cumulative_lengths(batch: Any) -> tuple[Any, int]:
    """`cu_seqlens` and `max_seqlen` for a packed row or batch (or its `segment_ids`) once it is flattened.

    The first is int32, from 0 to the number of tokens: a tensor on the same device for a tensor, else a numpy array.
    A row's padding counts as one more sequence, so no token has to be taken out.
    """
    if isinstance(batch, Mapping) and "segment_ids" not in batch:
        raise ValueError(f"cumulative_lengths() needs 'segment_ids', not {list(batch)}: pack with boundaries=True")
    given = batch["segment_ids"] if isinstance(batch, Mapping) else batch
    segments = given.cpu().numpy() if isinstance(given, torch.Tensor) else np.asarray(given)
    if not segments.ndim or segments.dtype.kind not in "iu":
        raise TypeError(f"cumulative_lengths() needs a batch, or an array of integer segment ids, not {given!r:.60}")
    starts = np.ones(segments.shape, bool)
    starts[..., 1:] = segments[..., 1:] != segments[..., :-1]
    bounds, longest = bounds_of(starts)
    return (torch.from_numpy(bounds).to(given.device) if isinstance(given, torch.Tensor) else bounds), longest
