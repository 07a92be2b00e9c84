"""The model of the steps that make batches and undo them."""

from typing import NamedTuple

from tests.compositions.maps import keeping_fillers
from tests.compositions.model import (
    Item,
    Model,
    batch_of,
    fail_if,
    numbered,
    only_if,
    part_of,
    refuse_if,
    rows_of,
    runs,
)
from tests.compositions.roles import chosen_roles, roles_of
from tests.compositions.tokens import padded_together, required_groups
from tests.support import plain


class Batching(NamedTuple):
    rows: Model
    size: int
    drop_last: bool
    padded: bool = False

    def made_by(self, make, **changes):
        def read(at):
            for run in runs(self.rows.read(at), self.size):
                if len(run) == self.size or not self.drop_last:
                    yield Item(make([item.value for item in run]), run[0].key)

        stride = self.rows.stride and self.rows.stride * self.size
        return self.rows.then(read, batched=True, divisible=False, stride=stride, **changes)

    def collated(self, fn):
        def make(rows):
            before = {"valid": [row.get("valid", True) for row in rows]}
            return keeping_fillers(self.rows.but(batched=True), before, plain(fn(plain(rows))), {})

        return self.made_by(make, roles={}, clean=False)


def batch(model, size, drop_last, pad=None, columns=None, pad_side=None):
    only_if(not model.batched)
    batching = Batching(model, size, drop_last, bool(pad))
    if not pad:
        return batching.made_by(batch_of, batch=batching)
    roles = roles_of(model)

    def make(rows):
        return batch_of(padded_together(rows, roles, columns, model.pad_id, side=pad_side))

    return batching.made_by(make, batch=batching, roles=roles, clean=not columns)


def batch_and_collate(model, size, fn):
    only_if(not model.batched)
    return Batching(model, size, False).collated(fn)


def unbatch(model):
    only_if(model.batched)
    unsharded = model.unsharded()
    if model.batch and not model.batch.padded and not model.batch.drop_last:
        return model.batch.rows  # the two steps cancel

    def read(at):
        for item in model.read(at):
            yield from (part_of(item, number, row) for number, row in enumerate(rows_of(item.value)))

    return unsharded.then(read, indexed=False, batched=False)


def plannable(model):
    """For the steps that plan from the lengths of all rows."""
    refuse_if(model.batched or model.random)
    model = model.unsharded()
    refuse_if(model.indexed and (model.endless or not model.known_lengths))
    only_if(not model.endless)  # 10,000 rows at a time would be slow
    return model


def bucket(model, max_tokens):
    model = plannable(model)
    roles = roles_of(model)

    def length(item):
        groups = required_groups(item.value, chosen_roles(roles, None))
        return max(len(item.value[head]) for head, group in groups.items() if group[head] != "sequence")

    def batches(at):
        groups = []
        for item in sorted(model.read(at), key=lambda item: -length(item)):
            fail_if(length(item) > max_tokens, "a row is over the budget")
            if not groups or (len(groups[-1]) + 1) * max(length(groups[-1][0]), 1) > max_tokens:
                groups.append([])
            groups[-1].append(item)
        for group in groups:
            yield Item(
                batch_of(padded_together([item.value for item in group], roles, None, model.pad_id)), group[0].key
            )

    def read(at):
        return numbered((item.value for item in batches(at)), at.epoch) if model.indexed else batches(at)

    return model.then(read, batched=True, divisible=False, roles=roles, clean=True)
