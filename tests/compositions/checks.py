"""The promises, as checks of one composition that should run."""

import contextlib
import random
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import torch_loaders as tl
from tests.compositions.composition import Composition
from tests.compositions.model import MOST_ITEMS, Fails, Model, Pass, Refused, Unclear, is_list, only_if, rows_of
from tests.compositions.roles import IGNORED, by_name
from tests.support import plain, through_json


class Case(NamedTuple):
    composition: Composition
    model: Model
    folder: Path
    rng: random.Random
    rank: int
    may_warn: set

    @property
    def ranks(self):
        return range(self.composition.ranks if self.model.tail else 1)

    def pipe(self, rank=None):
        return self.composition.pipe(self.folder, self.rank if rank is None else rank)

    def expected(self, **changes):
        return list(
            self.model.values(Pass(self.composition.epoch, self.rank, self.composition.ranks)._replace(**changes))
        )

    def read(self, pipe, done=0):
        """The rest of a pass."""
        return list(islice(pipe, MOST_ITEMS - done if self.model.endless else None))


def typed(value):
    """Like `plain`, with the types. An empty list has none of its own."""
    if isinstance(value, dict):
        return {name: typed(field) for name, field in value.items()}
    if isinstance(value, np.ndarray):
        return f"{value.dtype if value.size else 'empty'} {value.tolist()}"
    return [typed(each) for each in value] if is_list(value) else f"{type(value).__name__} {value}"


def assert_same(found, expected, form=plain):
    for number, (ours, theirs) in enumerate(zip(map(form, found), map(form, expected), strict=False)):
        if ours != theirs:
            names = [name for name in ours | theirs if ours.get(name, ...) != theirs.get(name, ...)]
            lines = [f"{name}: {ours.get(name, 'absent')}, not {theirs.get(name, 'absent')}" for name in names]
            raise AssertionError("\n".join([f"item {number} differs", *lines]))
    assert len(found) == len(expected), f"{len(found)} items, not {len(expected)}"


def equals_the_model_on_every_rank(case):
    steps = set()
    for rank in case.ranks:
        with case.pipe(rank) as pipe:
            assert_same(found := case.read(pipe), case.expected(rank=rank))
            steps.add(len(found))
            if case.model.indexed and not case.model.endless:
                assert len(pipe) == len(found)
            else:
                with pytest.raises(TypeError):
                    len(pipe)
    assert len(steps) == 1 or case.model.tail == "uneven"


def is_pure(case):
    before = random.getstate(), plain(np.random.get_state())
    with case.pipe() as pipe:
        first = case.read(pipe)
        pipe.set_epoch(0)
        assert_same(case.read(pipe), case.expected(epoch=0))
        pipe.set_epoch(case.composition.epoch)
        assert_same(case.read(pipe), first, typed)
    assert (random.getstate(), plain(np.random.get_state())) == before


def has_no_loss_on_padding(case):
    """By the rows alone, so that the model cannot hide it."""
    with case.pipe(case.ranks[-1]) as pipe:
        values = plain(case.read(pipe))
    for row in [row for batch in values for row in rows_of(batch)] if case.model.batched else values:
        for name, value in row.items():
            kind, head = by_name(name) or (None, None)
            if kind not in ("labels", "loss_mask") or value is None:
                continue
            counted = np.array(value) != (IGNORED if kind == "labels" else 0)
            assert row.get("valid", True) or not counted.any(), f"{name} of a row that is not valid"
            mask = row.get(head.replace("input_ids", "attention_mask") or "attention_mask")
            is_aligned = is_list(value) and case.model.roles.get(name, (kind,))[0] == kind
            if case.model.clean and is_aligned and mask and case.composition.source.data.labels != "targets":
                assert not counted[np.array(mask) == 0].any(), f"{name} on padding"


def _scribble(found, expected):
    """Overwrite each container, once it is seen to be intact."""
    if isinstance(found, np.ndarray):
        assert found.tolist() == expected, "two arrays share memory"
        found[...] = 111
    elif isinstance(found, dict | list):
        assert len(found) == len(expected), "an object is shared"
        for key in found if isinstance(found, dict) else range(len(found)):
            _scribble(found[key], expected[key])
        found.clear()


def items_belong_to_the_caller(case):
    with case.pipe() as pipe:
        _scribble(case.read(pipe), expected := case.expected())
        pipe.set_epoch(case.composition.epoch)
        for item, values in zip(pipe, expected, strict=False):
            _scribble(item, values)
        pipe.set_epoch(case.composition.epoch)
        assert_same(case.read(pipe), expected)


def rows_do_not_depend_on_their_neighbours(case):
    with case.pipe() as pipe:
        whole = case.read(pipe)
        with pipe.prefetch(2, workers=2) as ahead:
            ahead.set_epoch(case.composition.epoch)
            assert_same(case.read(ahead), whole, typed)
        if case.model.indexed and whole:
            places = case.rng.choices(range(len(whole)), k=6)
            assert_same([pipe[place] for place in places], [whole[place] for place in places], typed)
            if case.model.tail in (None, "uneven"):
                assert_same(list(pipe.reorder(places)), [whole[place] for place in places], typed)


def resumes_exactly(case):
    with case.pipe() as pipe:
        whole = case.read(pipe)
    with case.pipe() as pipe:
        list(islice(pipe, step := case.rng.randint(0, len(whole))))
        state = pipe.state_dict(steps=case.rng.choice([None, step]))
    for more in (case.rng.randint(0, len(whole) - step), None):  # and again from the resumed run's own state
        with case.composition.pipes(case.folder, case.rank)[-1] as pipe:
            pipe.load_state_dict(through_json(state))
            found = case.read(pipe, step) if more is None else list(islice(pipe, more))
            assert_same(found, whole[step:][:more], typed)
            state, step = pipe.state_dict(), step + len(found)
        if more and step == len(whole):
            break


def resumes_on_other_ranks(case):
    only_if(case.model.tail)
    step = case.rng.randrange(max(min(len(case.expected(rank=rank)) for rank in case.ranks), 1))
    states, by_count = [], case.rng.random() < 0.3
    for rank in case.ranks:
        with case.pipe(rank) as pipe:
            list(islice(pipe, step))
            states.append(through_json(pipe.state_dict(steps=2 * step // 3 if by_count else None)))
    step = 2 * step // 3 if by_count else step
    assert all(state == states[0] for state in states) or ("steps" in states[0] and not case.model.stride)
    only_if(case.model.stride)
    ranks = case.rng.randint(1, 5)
    rank, start = case.rng.randrange(ranks), step * case.model.stride * case.composition.ranks
    expected = case.expected(rank=rank, ranks=ranks, start=start)
    with case.composition._replace(ranks=ranks).pipes(case.folder, rank)[-1] as pipe:
        pipe.load_state_dict(states[0])
        assert_same(case.read(pipe), expected)


def advance_passes_items(case):
    """Also over the end of an epoch."""
    whole, epoch = case.expected(), case.composition.epoch
    only_if(whole)
    later = [] if case.model.endless else case.expected(epoch=epoch + 1)
    stop = case.rng.randint(0, len(whole + later))
    with case.pipe() as pipe, case.composition.pipes(case.folder, case.rank)[-1] as resumed:
        list(islice(pipe, step := case.rng.randint(0, min(stop, len(whole)))))
        pipe.advance(stop - step)
        resumed.load_state_dict(through_json(pipe.state_dict()))
        for each in (pipe, resumed):
            assert each.epoch == epoch + (stop > len(whole))
            assert_same(case.read(each, stop), later[stop - len(whole) :] if stop > len(whole) else whole[stop:])


def a_ramp_regroups_the_rows(case):
    names = [name.partition(",")[0] for name, _ in case.composition.steps]
    only_if(not case.model.batched and not (case.model.tail and "cache" in names[names.index("shard") :]))
    ramp = [(first, case.rng.randint(1, 4)) for first in [0, *sorted(case.rng.sample(range(1, 25), 2))]]
    rows, ranks, expected = case.expected(), len(case.ranks), []
    while (used := sum(map(len, expected))) < len(rows):
        expected.append(rows[used:][: [size for first, size in ramp if first <= used * ranks][-1]])
    expected, state = expected[: -1 if case.model.endless else None], None
    for count in (case.rng.randint(0, len(expected)), len(expected)):
        with case.pipe().batch(ramp).collate(lambda rows: {"rows": rows}) as pipe:
            if state:
                pipe.load_state_dict(through_json(state))
            found = list(islice(pipe, min(count, len(expected)) if case.model.endless or not state else None))
            assert plain([batch["rows"] for batch in found]) == expected[:count]
            state, expected = pipe.state_dict(), expected[count:]


def find_inverts_trace(case):
    only_if(case.model.indexed)
    with case.pipe() as pipe:
        steps = min(max(len(case.expected(rank=rank)) for rank in case.ranks), 12)
        only_if(steps)
        seen = {}
        for each in pipe.trace(range(steps), rank="all"):
            seen.setdefault((each.file, each.row if each.line is None else each.line), []).append(each)
        for document in case.rng.sample(list(seen), min(len(seen), 4)):
            if not any(each.replaces for each in seen[document]):  # only reading every row could tell of those
                assert pipe.find(*document, steps=steps) == seen[document], document


def is_the_same_under_workers(case):
    """Workers each pack, shard and batch their own share of a stream, so there only the ranks' steps must agree."""
    only_if(case.rng.random() < 0.2 and not any("processes" in given for _, given in case.composition.steps))
    only_if(case.model.indexed or not case.model.endless)
    passes = {}
    for rank in [case.rank] if case.model.indexed else case.ranks[:2]:
        with case.pipe(rank) as pipe, contextlib.closing(pipe.loader(num_workers=2, timeout=60)) as loader:
            try:
                passes[rank] = plain(case.read(loader))
            except tl.DataError:  # other rows may meet in a batch, or a worker have none to repeat
                only_if(case.model.indexed or (case.model.divisible and not case.model.repeated))
                raise
    if case.model.indexed:
        assert_same(passes[case.rank], case.expected())
    elif case.model.divisible and not case.model.random:
        for value in case.expected():
            passes[0].remove(value)
        assert not passes[0]
    assert len(set(map(len, passes.values()))) == 1 or case.model.tail == "uneven"


def a_bad_row_fails_loudly(case):
    """A row that cannot be read is an error with its place, unless the pass does not need it."""
    source, expected = case.composition.source, case.expected()
    only_if(source.kind in ("jsonl", "generator") and source.data.count > 12)
    bad = case.composition._replace(source=source._replace(bad_row=case.rng.randrange(12, source.data.count)))
    found = []
    try:
        with bad.pipe(case.folder / "bad", case.rank) as pipe:
            found.extend(islice(pipe, MOST_ITEMS if case.model.endless else None))
    except (tl.DataError, ZeroDivisionError) as error:
        place = ".jsonl, line " if source.kind == "jsonl" else f"row {bad.source.bad_row}"
        assert place in " ".join([str(error), *getattr(error, "__notes__", ())])
        expected = expected[: len(found)]
    assert_same(found, expected)


def nothing_acts_at_a_distance(case):
    expected, pipes = case.expected(), case.composition.pipes(case.folder, case.rank)
    with pipes[-1] as pipe, contextlib.closing(iter(pipe.set_epoch(case.composition.epoch) or pipe)) as running:
        found = list(islice(running, case.rng.randint(0, len(expected))))
        state = pipe.state_dict()
        # A delivery step shares the position of the pipe before it.
        steps = [name for name, _ in case.composition.steps]
        earlier = pipes[: max((at + 1 for at, name in enumerate(steps) if name != "prefetch"), default=0)]
        for sibling in [pipe.skip(0), *case.rng.sample(earlier, min(len(earlier), 2))]:
            sibling.set_epoch(0)
            next(iter(sibling), None), sibling.head(2), repr(sibling)
            with contextlib.suppress(TypeError):
                len(sibling)
            with contextlib.suppress(ValueError):
                len(sibling.cache(case.folder / "cache"))
            sibling.close()
        pipe.head(1)
        assert pipe.state_dict() == state
        assert_same(found + case.read(running, len(found)), expected)


def the_cache_is_invisible(case):
    """Also in the same folder after a change."""
    case = case._replace(folder=case.folder / "changing")
    for turn in range(4):
        try:
            composition, model = case.composition.with_one_change(case.rng) if turn else case[:2]
        except (Unclear, Refused, Fails):
            continue
        changed = case._replace(composition=composition, model=model)
        case.may_warn.update(model.may_warn)
        with changed.pipe() as pipe:
            try:
                assert_same(whole := changed.read(pipe), changed.expected())
                if not model.endless and not model.random and model.tail in (None, "uneven"):
                    with pipe.cache(case.folder / "cache") as cached:
                        assert_same(list(cached), whole, typed)
            except Exception as error:
                error.add_note(f"after a change to {composition}" if turn else "before any change")
                raise


CHECKS = [
    equals_the_model_on_every_rank,
    is_pure,
    has_no_loss_on_padding,
    items_belong_to_the_caller,
    rows_do_not_depend_on_their_neighbours,
    resumes_exactly,
    resumes_on_other_ranks,
    is_the_same_under_workers,
    a_bad_row_fails_loudly,
    the_cache_is_invisible,
    nothing_acts_at_a_distance,
    find_inverts_trace,
    advance_passes_items,
    a_ramp_regroups_the_rows,
]
