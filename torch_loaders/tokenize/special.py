"""`Special`: the tokens of a vocabulary that are not text, as the objectives need them."""

from __future__ import annotations

import re
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
import orjson

from ..core.ragged import Array
from .definition import Vocabulary, is_transformers
from .encoders import RowForm, make_encoder
from .forking import process
from .source import TokenizerSource

_SENTINEL = re.compile(r"▁?<extra_id_(\d+)>")


class Special(NamedTuple):
    flags: Array  # for each id of the vocabulary, whether it is special
    mask_id: int | None
    eos_id: int | None
    pad_id: int | None
    sentinels: Array  # in the order of use
    opening: list[int]  # what the tokenizer puts before a text
    ending: list[int]

    @classmethod
    def of(cls, source: TokenizerSource) -> Special:
        definition, tokenizer = source.definition(), source.object()
        if is_transformers(tokenizer):
            with process.own_call:
                ids, mask_id = tokenizer.get_vocab(), tokenizer.mask_token_id
                added = getattr(tokenizer, "added_tokens_decoder", {})  # from transformers 4.34 on
                flagged = [id for id, token in added.items() if token.special]
                special = [*tokenizer.all_special_ids, *flagged]
        elif definition.json is not None:  # a tokenizer.json does not say which token is the mask
            spec = orjson.loads(definition.json)
            listed, special = spec["model"]["vocab"], special_ids(spec)
            vocabulary = Vocabulary.of(spec)
            ids = listed if isinstance(listed, dict) else {token: id for id, token in enumerate(vocabulary.tokens)}
            ids = ids | vocabulary.added
            mask_id = ids.get("[MASK]", ids.get("<mask>"))
        else:
            raise TypeError(f"the tokenizer {source.name} does not say which tokens are special: use transformers' own")
        encoder = make_encoder(source, RowForm(1, None, None), reference=False)
        named = [id for id in (mask_id, definition.eos_id, definition.pad_id) if id is not None]
        named += [*encoder.opening, *encoder.ending]
        numbered = {int(found[1]): id for token, id in ids.items() if (found := _SENTINEL.fullmatch(token))}
        sentinels = [numbered[number] for number in takewhile(numbered.__contains__, count())]
        flags = np.ones(max(ids.values()) + 1, bool)  # an id that no token has is no text either
        flags[list(ids.values())] = False
        flags[[*special, *named, *sentinels]] = True
        spare = set(special) - set(named)
        sentinels = sentinels or list(takewhile(spare.__contains__, reversed(range(len(flags)))))
        ends = encoder.opening, encoder.ending
        eos_id = next(iter(encoder.ending), None) if definition.eos_id is None else definition.eos_id
        return cls(flags, mask_id, eos_id, definition.pad_id, np.array(sentinels, np.int32), *ends)


def special_ids(spec: Any) -> list[int]:
    """Of a parsed tokenizer.json."""
    return [token["id"] for token in spec.get("added_tokens") or () if token["special"]]
