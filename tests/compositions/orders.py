"""The model of the steps that order, divide, join and store rows."""

from itertools import chain, count, islice

import numpy as np
import xxhash

from tests.compositions.model import Item, Pass, batch_of, fail_if, numbered, only_if, refuse_if, rows_of, runs, salted
from tests.compositions.roles import without_loss
from tests.transforms.references import owner
from torch_loaders.core.permutation import derive, hash_rows, permute

WEAK_SHUFFLE, SHARDED_SHUFFLE = "after repeat() or mix()", "a stream's shard().shuffle()"
_MOST_ROWS = 3000


def permuted(things, key):
    return things if key is None else [things[at] for at in permute(np.arange(len(things)), len(things), key)]


def _renumbered(model, read, **changes):
    return model.then(lambda at: numbered((item.value for item in read(at)), at.epoch), **changes)


def shuffle(model, seed, buffer=None, window=None, files=None):
    refuse_if(files and model.indexed)
    only_if(not files or model.of_files)
    model, size = model.unsharded(), buffer or window
    only_if(size or not model.endless)  # 10,000 rows at a time would be slow
    warnings = {WEAK_SHUFFLE} if "repeat" in model.may_warn else set()
    warnings |= {SHARDED_SHUFFLE} if model.tail and not model.indexed else set()
    changes = {"shuffled": True, "random": True, "may_warn": model.may_warn | warnings}

    def buffered(at):
        items = model.read(at._replace(file_order=derive("files", seed, at.epoch), files_at_once=files))
        for number, run in enumerate(runs(items, size or 10_000)):
            yield from permuted(run, derive("buffer", seed, at.epoch, 0, 1, number))

    def windowed(at):
        block, items = max(size // 16, 1), model.read(at)
        if not model.endless:
            blocks = list(runs(items, block))
            short = [blocks.pop()] if blocks and len(blocks[-1]) < block else []
            items = chain(*permuted(blocks, derive("blocks", seed, at.epoch)), *short)
        for number, run in enumerate(runs(items, size // block * block)):
            yield from permuted(run, hash_rows(derive("windows", seed, at.epoch), np.array([number]))[0])

    if not model.indexed:
        return model.then(buffered, **changes)
    if window or model.endless:
        return _renumbered(model, windowed, **changes)
    return _renumbered(model, lambda at: permuted(list(model.read(at)), derive("shuffle", seed, at.epoch)), **changes)


def reorder(model, indices):
    model, varies = model.unsharded(), callable(indices)
    refuse_if(not model.indexed)

    def read(at):
        order = indices(at.epoch) if varies else indices
        items = list(islice(model.read(at), max(order) + 1))
        fail_if(len(items) <= max(order), "there is no such row")
        return [items[row] for row in order]

    changes = {"shuffled": True, "random": True} if varies else {}
    return _renumbered(model, read, endless=False, same_rows=not model.shuffled and not varies, **changes)


def repeat(model, times):
    refuse_if(model.endless)

    def read(at):
        given = 0
        for lap in count() if times is None else range(times):
            items = list(model.read(at._replace(epoch=at.epoch + lap * model.laps)))
            only_if(items or times or not model.random)
            fail_if(not items and times is None, "there is nothing to repeat")
            only_if(len(items) > 3 or times or model.indexed)  # a stream is opened for each lap, which is slow
            only_if((given := given + len(items)) < _MOST_ROWS)  # a later step is waiting for rows that never come
            yield from items if model.indexed else (salted(item, lap) for item in items)

    return model.then(
        read,
        endless=times is None,
        laps=model.laps * (times or 1),
        repeated=model.repeated or times != 1,
        packs_in_place=True,
        stride=None,
        may_warn=model.may_warn | {"repeat"},
    )


def _sliced(model, start, stop):
    return model.then(
        lambda at: islice(model.read(at._replace(file_order=None)), start, stop),
        endless=model.endless and stop is None,
        same_rows=model.same_rows and not model.shuffled,
        stride=None,
        may_warn=model.may_warn | {"repeat"},
    )


def take(model, n):
    return _sliced(model, 0, n)


def skip(model, n):
    return _sliced(model, n, None)


def split(model, seed, part):
    refuse_if(model.random or model.repeated)

    def read(at):
        for row, item in enumerate(model.read(at._replace(file_order=None))):
            if owner(row, [("test", 1), ("train", 3)], derive("split", seed))[0] == part:
                yield item

    return model.unsharded().then(read)


def _by_id(model, is_kept):
    refuse_if(model.batched)
    model = model.unsharded()
    refuse_if(model.indexed and (model.endless or model.random))
    only_if(not model.endless)

    def read(at):
        for item in model.read(at):
            only_if(isinstance(item.value.get("id"), int))
            if is_kept(item.value["id"]):
                yield item

    return model.then(read)


def where(model, fn, columns):
    return _by_id(model, lambda number: fn({"id": number}))


def split_by(model, seed, part):
    def is_kept(number):
        return (xxhash.xxh3_64_intdigest(f"split_by {seed} {number}".encode()) < 2**62) == (part == "test")

    only_if(f"split_by {seed}" not in model.may_warn)
    return _by_id(model.but(may_warn=model.may_warn | {f"split_by {seed}"}), is_kept)


def shard(model, tail):
    refuse_if(model.tail or (tail == "mask" and model.replaces))

    def marked(item, valid):
        if tail != "mask":
            return item
        rows = rows_of(item.value) if model.batched else [item.value]
        fail_if(any("valid" in row for row in rows), "the name is taken")
        rows = [(row if valid else without_loss(row, model.roles)) | {"valid": valid} for row in rows]
        return Item(batch_of(rows) if model.batched else rows[0], item.key)

    def read(at):
        whole = at._replace(start=0)
        for turn in runs(islice(model.read(whole), at.start, None), at.ranks):
            if len(turn) == at.ranks or (tail != "drop" and at.rank < len(turn)):
                yield marked(turn[at.rank], True)
            elif tail in ("wrap", "mask"):
                first = list(model.read(whole))
                yield marked(first[(at.rank - len(turn)) % len(first)], False)

    return model.then(read, tail=tail, same_rows=model.same_rows and not model.shuffled, stride=1, divisible=False)


def cache(model):
    refuse_if(model.endless or model.random)
    return _renumbered(model.unsharded(), lambda at: model.read(Pass(0, *at[1:3])), indexed=True, known_lengths=True)


def save_and_load(model):
    refuse_if(model.endless)
    only_if(not model.unsharded().tail)
    names = ("roles", "pad_id", "batched", "clean", "may_warn", "shifted", "images")
    kept = {name: getattr(model, name) for name in names}
    only_if(not model.batched)
    return _renumbered(type(model)(None, True, **kept), lambda _: model.read(Pass()))


def _joined(models):
    """What holds for rows that come from all of `models`."""
    models = [model.unsharded() for model in models]
    refuse_if(len({model.tail is None for model in models}) > 1 or len({model.batched for model in models}) > 1)
    most = ("endless", "shuffled", "random", "repeated", "replaces", "images", "laps", "random_steps")
    least = ("indexed", "same_rows", "known_lengths", "divisible", "clean")
    joined = models[0].but(
        **{name: max(getattr(model, name) for model in models) for name in most},
        **{name: min(getattr(model, name) for model in models) for name in least},
        roles={name: role for model in reversed(models) for name, role in model.roles.items()},
        may_warn=frozenset().union(*(model.may_warn for model in models)),
    )
    only_if(all(joined.roles[name] == role for model in models for name, role in model.roles.items()))
    return joined, [model.but(indexed=joined.indexed) for model in models]


def concat(model, twin):
    refuse_if(model.endless)
    joined, models = _joined([model, twin])
    if joined.indexed:
        return _renumbered(joined, lambda at: chain(model.read(at), twin.read(at)))

    def read(at):
        for number in permuted([0, 1], None if joined.endless else at.file_order):
            yield from (salted(item, number) for item in models[number].read(at))

    return joined.then(read)


def mix(model, twin, weights, seed):
    joined, _ = _joined([model, twin])
    models = [each.unsharded().but(indexed=joined.indexed) for each in (model, twin)]
    sources = {name: each if each.endless else repeat(each, None) for name, each in zip("ab", models, strict=True)}

    def read(at):
        taps = {name: source.read(at) for name, source in sources.items()}
        for row in count():
            first, shares = [phase for phase in weights if phase[0] <= row][-1]
            name, _ = owner(row - first, sorted(shares.items()), derive("mix", seed, first))
            yield salted(next(taps[name]), derive("source", name))

    in_place = all(source.packs_in_place and source.same_rows for source in sources.values())
    changes = {"endless": True, "repeated": True, "divisible": False, "may_warn": joined.may_warn | {"repeat"}}
    return joined.then(read, packs_in_place=in_place, **changes)


def zip_with_scores(model, scores):
    """With an endless pipe of so many scores."""
    model = model.unsharded()
    refuse_if(model.tail or model.batched)

    def read(at):
        for row, item in enumerate(model.read(at._replace(file_order=None))):
            fail_if("score" in item.value, "both have the column")
            yield Item(item.value | {"score": row % scores}, item.key)

    return _renumbered(model, read, repeated=True) if model.indexed else model.then(read, repeated=True)
