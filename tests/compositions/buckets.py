"""The model of batches by key and by cost, and of draws by weight."""

from tests.compositions import maps
from tests.compositions.model import Item, batch_of, fail_if, numbered, only_if, refuse_if
from tests.compositions.roles import roles_of
from tests.compositions.tokens import padded_together
from tests.transforms.bucket_references import bucketed, drawn
from torch_loaders.core.permutation import derive


def with_key_and_cost(row):
    kept = {name: row[name] for name in ("id", "input_ids", "valid") if name in row}
    return kept | {"kind": "abc"[row["id"] % 3], "seconds": row["id"] % 7 + 0.5}


def call_bucket(pipe, _, budget=None, **options):
    return pipe.map(with_key_and_cost).bucket(budget, **options)


def bucket(model, size, by, drop_last, budget=None, cost=None):
    only_if(not model.batched and not model.endless)
    only_if(all(isinstance(row.get("id"), int) for row in model.some_rows()))
    model = model.unsharded()
    # The map after a random step or a stand-in could give other keys each time.
    refuse_if(model.indexed and (model.random_steps or model.replaces))
    only_if(not model.indexed or not model.random or (model.same_rows and not model.repeated))
    rows = maps.map(model, lambda row: only_if("id" in row) or with_key_and_cost(row))
    roles = roles_of(rows)

    def batches(at):
        items = list(rows.read(at))
        keys = [item.value["kind"] if by else "" for item in items]
        costs = cost and [item.value[cost] for item in items]
        fail_if(budget and max(costs, default=0) > budget, "a row is over the budget")
        key = derive("bucket", at.epoch, *[0] * (not model.indexed)) if model.shuffled else None
        for members in bucketed(keys, costs, budget, size, drop_last, key, turns=model.indexed):
            values = [items[member].value for member in members]
            if any("input_ids" in value for value in values):
                values = padded_together(values, roles, None, model.pad_id)
            yield Item(batch_of(values), items[members[0]].key)

    def read(at):
        return numbered((item.value for item in batches(at)), at.epoch) if model.indexed else batches(at)

    return rows.then(read, batched=True, divisible=False, roles=roles, clean=True)


def _weights(count):
    return [(row + 1) % 4 for row in range(count)]


def call_resample(pipe, _, size, seed):
    return pipe.resample(_weights(len(pipe)), size, seed=seed)


def resample(model, size, seed):
    only_if(model.indexed and not model.endless and not model.batched)
    refuse_if(model.shuffled)
    model = model.unsharded()
    only_if(not model.random)  # the draw would go beneath that step

    def read(at):
        values = [item.value for item in model.read(at)]
        only_if(values)
        rows = drawn(_weights(len(values)), size or len(values), seed, at.epoch)
        return numbered((values[row] for row in rows), at.epoch)

    return model.then(read, shuffled=True, random=True, same_rows=False)
