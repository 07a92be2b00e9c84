"""The model of `padding_free`. A map then makes its batch one of a single row, on which other steps can go on."""

from itertools import accumulate

import numpy as np

from tests.compositions.maps import each_item
from tests.compositions.model import fail_if, only_if, rows_of
from tests.compositions.roles import IGNORED, roles_of
from tests.compositions.tokens import check_aligned, has_boundaries, padding_of, required_groups

_KEPT = ("input_ids", "labels", "loss_mask", "position_ids", "seq_idx")


def as_one_row(batch):
    row = {name: batch[name] for name in _KEPT if np.shape(batch.get(name)) == batch["position_ids"].shape}
    return row | {"bounds": batch["cu_seq_lens_q"][None], "longest": np.array([batch["max_length_q"]])}


def _documents(row, roles):
    main, *others = (groups := required_groups(row, roles)).values()
    only_if(next(iter(groups)) == "input_ids" and all(name in main or name not in row for name in _KEPT))
    fail_if(any(next(iter(group.values())) != "sequence" for group in others), "there are two runs of tokens")
    check_aligned(row, main)
    only_if("position_ids" not in row or has_boundaries(row))
    documents = []
    for at in (at for at, pad in enumerate(padding_of(row, main)) if not pad):
        token = {name: row[name][at] for name in _KEPT if name in row}
        if not documents or token.get("position_ids", 1) != documents[-1][-1].get("position_ids", 0) + 1:
            documents.append([])
        documents[-1].append(token)
    return documents


def model(model):
    only_if(model.batched and model.tail != "mask")
    roles = roles_of(model)

    def flattened(batch, _):
        documents = [document for row in rows_of(batch) for document in _documents(row, roles)]
        tokens = [(number, at, token) for number, each in enumerate(documents) for at, token in enumerate(each)]
        first = min((token.get("position_ids", 0) for *_, token in tokens), default=0)
        row = {name: [token[name] for *_, token in tokens] for name in _KEPT if name in batch}
        if "labels" in row:
            row["labels"] = [token["labels"] if at else IGNORED for _, at, token in tokens]
        row |= {"position_ids": [first + at for _, at, _ in tokens], "seq_idx": [number for number, *_ in tokens]}
        row |= {"bounds": [0, *accumulate(map(len, documents))], "longest": max(map(len, documents), default=0)}
        return {name: [value] for name, value in row.items()}

    return each_item(model, flattened, roles={}, known_lengths=False, clean=False)
