"""The model of `with_special_tokens`, `mask_tokens` and `corrupt_spans`, a token at a time."""

import functools
from itertools import accumulate, pairwise

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.compositions.maps import each_item, each_row
from tests.compositions.model import fail_if, hashed, is_list, only_if
from tests.compositions.roles import IGNORED, MAIN, roles_of
from tests.compositions.tokens import check_aligned, padding_of, required_groups
from torch_loaders.core.permutation import hash_counters

SIZE, OPEN, END, MASK = 300, 20, 30, 40  # the rows hold these ids too, here and there
SENTINELS = list(range(SIZE - 1, SIZE - 21, -1))
NAMES = {OPEN: "<s>", END: "</s>", MASK: "<mask>"} | {id: f"<extra_id_{n}>" for n, id in enumerate(SENTINELS)}
ORDINARY = [id for id in range(SIZE) if id not in NAMES]


@functools.cache
def tokenizer():
    made = Tokenizer(models.WordLevel({NAMES.get(id, str(id)): id for id in range(SIZE)}, unk_token="0"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.add_special_tokens(list(NAMES.values()))
    made.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", OPEN), ("</s>", END)])
    return made


def _main_group(row, roles):
    head, group = next(iter(required_groups(row, roles).items()))
    only_if(group[head] == "tokens" and all(0 <= id < SIZE for id in row[head]))
    return head, group


def _objective(model, change, seed, name, made):
    """After `batch` these steps move before it, which their own tests cover."""
    only_if(not model.batched and "labels" not in model.roles)
    roles = roles_of(model)

    def checked(row, key):
        fail_if(row.get("labels") is not None, "labels would be overwritten")
        return change(row, key, *_main_group(row, roles))

    return each_item(model, checked, seed, roles=roles | made, may_warn=model.may_warn | {name})


def with_special_tokens(model):
    roles = roles_of(model)

    def change(row):
        head, group = _main_group(row, roles)
        fail_if("position_ids" in group, "the positions would be wrong")
        check_aligned(row, group)
        real = [at for at, pad in enumerate(padding_of(row, group)) if not pad]
        start, stop = (real[0], real[-1] + 1) if real else (0, 0)
        row = dict(row)
        for name, kind in group.items():
            values, fill = row[name], {"labels": IGNORED, "loss_mask": 0, "attention_mask": 1}.get(kind)
            ends = (fill, fill) if fill is not None else (values[start], values[stop - 1]) if real else (0, 0)
            first, last = (OPEN, END) if name == head else ends
            row[name] = [*values[:start], first, *values[start:stop], last, *values[stop:]]
        return row

    return each_row(model, change, roles=roles, may_warn=model.may_warn | {"with_special_tokens("})


def mask_tokens(model, rate, seed):
    limit = round(rate * 2**16)

    def change(row, key, head, group):
        masks = [name for name, kind in group.items() if kind == "loss_mask"]
        check_aligned(row, [head, *masks])
        ids, labels = list(row[head]), [IGNORED] * len(row[head])
        for place, at in enumerate(at for at, pad in enumerate(padding_of(row, group)) if not pad):
            word = int(hash_counters(np.array([key], np.uint64), np.array([place // 4]))[0])
            draw = word >> 16 * (place % 4) & 0xFFFF
            if draw < limit and ids[at] not in NAMES and row.get("valid", True) and all(row[m][at] for m in masks):
                labels[at] = ids[at]
                if draw < round(0.9 * limit):
                    ids[at] = MASK if draw < round(0.8 * limit) else ORDINARY[hashed(key, place) % len(ORDINARY)]
        return row | {head: ids, "labels": labels}

    return _objective(model, change, seed, "mask_tokens(", {"labels": ("labels", MAIN)})


def _noise(length, rate, span):
    hidden = min(max(round(length * rate), 1), max(length - 1, 0))
    return hidden, min(max(round(hidden / span), 1), hidden, length - hidden)


def _parts(total, count, key):
    cuts = set()
    for turn in range(count - 1):
        top = total - count + turn
        pick = hashed(key, turn) % (top + 1)
        cuts.add(top if pick in cuts else pick)
    return [stop - start for start, stop in pairwise([-1, *sorted(cuts), total - 1])]


def _spans(ids, key, hidden, count):
    """Each span moves left until it holds no special token. If one finds no room, all are drawn again."""
    for attempt in range(16 if count else 0):
        salted = hashed(key, attempt)
        sizes, gaps = _parts(hidden, count, hashed(salted, 0)), _parts(len(ids) - hidden, count, hashed(salted, 1))
        drawn = [
            (stop - size, stop)
            for size, stop in zip(sizes, accumulate(map(sum, zip(sizes, gaps, strict=True))), strict=True)
        ]
        moved, limit = [], len(ids)
        for start, stop in reversed(drawn):
            size, start = stop - start, min(stop, limit) - (stop - start)
            while start > 0 and any(id in NAMES for id in ids[start : start + size]):
                start -= 1
            moved, limit = [(start, start + size), *moved], start - 1
        if moved[0][0] > 0:
            return moved
    return drawn if count else []


def corrupt_spans(model, rate, span, seed):
    def change(row, key, head, group):
        fail_if(set(group) - {head, "attention_mask"}, "a column would no longer line up")
        ids = [id for id, pad in zip(row[head], padding_of(row, group), strict=True) if not pad]
        only_if(ids[-1:] != [END])  # whether that one counts depends on the sample
        inputs, labels, done = [], [], 0
        for sentinel, (start, stop) in zip(SENTINELS, _spans(ids, key, *_noise(len(ids), rate, span)), strict=False):
            inputs, labels, done = [*inputs, *ids[done:start], sentinel], [*labels, sentinel, *ids[start:stop]], stop
        inputs, labels = [*inputs, *ids[done:], END], [*labels, END]
        if not is_list(row.get("attention_mask")):
            return row | {head: inputs, "labels": labels}
        hidden, count = _noise(len(row[head]), rate, span)
        rest, left = max(len(row[head]) - hidden + count + 1 - len(inputs), 0), max(hidden + count + 1 - len(labels), 0)
        masks = {
            "attention_mask": [1] * len(inputs) + [0] * rest,
            "decoder_attention_mask": [1] * len(labels) + [0] * left,
        }
        return row | {head: inputs + [0] * rest, "labels": labels + [IGNORED] * left} | masks

    made = {"labels": ("targets", "labels"), "decoder_attention_mask": ("attention_mask", "labels")}
    return _objective(model, change, seed, "corrupt_spans(", made)
