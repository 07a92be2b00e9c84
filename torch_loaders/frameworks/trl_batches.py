"""A pipe's rows in the columns that TRL's collators read, which know no masks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..core.role import IGNORED, LOSS_MASKS, TOKENS
from ..transforms.tokens.padding_free import starts_in
from .arrays import to_numpy
from .model_inputs import ModelInputs, is_packed, masks_in_labels, real_tokens

REFERENCES = ("ref_chosen_logps", "ref_rejected_logps")
_SIDES = ("chosen", "rejected")


def _without_padding(row: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The per-token columns of one group, by their plain names, with its masks inside `labels`."""
    names = (TOKENS, "labels", "attention_mask", "position_ids", "segment_ids", *LOSS_MASKS)
    arrays = to_numpy({name: row[prefix + name] for name in names if row.get(prefix + name) is not None})
    arrays = masks_in_labels({"labels": arrays[TOKENS].astype(np.int64)} | arrays)
    real = real_tokens(arrays)
    return {name: values[real] for name, values in arrays.items()}


def language_batch(collator: Any, inputs: ModelInputs, rows: list[Any]) -> Any:
    packed, examples = any(map(is_packed, rows)), []
    if packed or collator.padding_free:
        inputs.warn()
    for row in map(_without_padding, rows):
        examples.append({name: row[name].tolist() for name in (TOKENS, "labels")})
        if packed:
            starts = starts_in(row.get("position_ids", np.arange(len(row[TOKENS]))))
            examples[-1]["seq_lengths"] = np.diff(np.flatnonzero(starts), append=len(starts)).tolist()
    return collator(examples)


def with_whole_sides(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row of TRL's own tokenized columns, as `tokenize_preference` would give it."""
    whole = {name: row[name] for name in REFERENCES if name in row}
    for side in _SIDES:
        whole[f"{side}_{TOKENS}"] = tokens = np.concatenate([row["prompt_ids"], row[f"{side}_ids"]]).astype(np.int64)
        whole[f"{side}_loss_mask"] = (np.arange(len(tokens)) >= len(row["prompt_ids"])).astype(np.int64)
    return whole


def preference_batch(collator: Any, rows: list[Any]) -> Any:
    """TRL trains on all that follows the prompt, so what a mask leaves out further on is taken out afterwards."""
    examples, masks = [], []
    for row in rows:
        sides = [_without_padding(row, f"{side}_") for side in _SIDES]
        masks.append([side["labels"] != IGNORED for side in sides])
        shortest = min(map(len, masks[-1]))
        differs = sides[0][TOKENS][:shortest] != sides[1][TOKENS][:shortest]
        prompt = int(np.append(differs | masks[-1][0][:shortest] | masks[-1][1][:shortest], True).argmax())
        example = {f"{name}_ids": side[TOKENS][prompt:].tolist() for name, side in zip(_SIDES, sides, strict=True)}
        example["prompt_ids"] = sides[0][TOKENS][:prompt].tolist()
        examples.append(example | {name: row[name] for name in REFERENCES if name in row})
    batch = collator(examples)
    in_order = [pair[side] for side in range(2) for pair in masks]
    for trained, real, mask in zip(batch["completion_mask"], batch["attention_mask"], in_order, strict=True):
        trained[real != 0] = torch.from_numpy(mask).to(trained.dtype)
    return batch
