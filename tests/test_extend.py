"""Someone else's source, format and transform get what ours have, and `check_pipe` finds what they get wrong."""

import itertools
import json
import random

import numpy as np
import pytest

import torch_loaders as tl
from tests.support import ids, items
from torch_loaders.extend import Format, Role, RowError, Source, Stage, Transform, lazy
from torch_loaders.testing import check_pipe


class Lines(Source):
    def __init__(self, path, scale=1):
        self.files, self.scale = path, scale

    @lazy
    def lines(self):
        return self.files.read_text().split()

    def __len__(self):
        return len(self.lines)

    def read(self, rows):
        return [{"id": self.scale * int(self.lines[row])} for row in rows]

    def locate(self, row):
        return str(self.files), row + 1


class Numbers(Format):
    def read(self, file):
        return ({"id": int(line)} for line in file)


class Jitter(Transform):
    seed = 3

    def __call__(self, columns, rngs):
        return columns | {"noise": [int(rng.integers(1000)) for rng in rngs]}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{number}\n" for number in range(40)))
    return tmp_path / "a.txt"


@pytest.mark.parametrize("start", [lambda path: tl.Pipe(Lines(path)), lambda path: Numbers().pipe(path)])
def test_they_keep_the_promises(start, path):
    assert ids(start(path)) == list(range(40))
    check_pipe(lambda: start(path))
    check_pipe(lambda: start(path).shuffle(1).then(Jitter()).shard(1, 2).batch(3))
    assert start(path).cache().shuffle(1).trace(5)[0].line == start(path).cache().shuffle(1)[5]["id"] + 1


@pytest.mark.parametrize("start", [lambda path: tl.Pipe(Lines(path)), lambda path: Numbers().pipe(path)])
def test_an_edited_file_builds_the_cache_again_and_refuses_a_state(start, path):
    state = start(path).state_dict(steps=2)
    len(start(path).cache())
    path.write_text(path.read_text().replace("20", "99"))
    assert start(path).cache()[20] == {"id": 99}
    with pytest.raises(tl.StateError):
        start(path).load_state_dict(state)


def test_an_attribute_is_in_the_key_and_the_state(path):
    assert [tl.Pipe(Lines(path, scale)).cache()[1] for scale in (1, 2)] == [{"id": 1}, {"id": 2}]
    with pytest.raises(tl.StateError, match="scale"):
        tl.Pipe(Lines(path, 2)).load_state_dict(tl.Pipe(Lines(path)).state_dict())


@pytest.mark.parametrize(
    "code",
    [
        "class Edited(Transform):\n def __call__(self, c): return {'id': np.where(c['id'] == 30, VALUE, c['id'])}",
        "class Edited(Stage):\n def __call__(self, c, keys):"
        " return c.updated({'id': np.where(c['id'] == 30, VALUE, c['id'])})",
    ],
)
def test_editing_the_class_builds_the_cache_again(code, path):
    for value in (-1, -2):
        exec(code.replace("VALUE", str(value)), scope := {"Transform": Transform, "Stage": Stage, "np": np})
        assert Numbers().pipe(path).then(scope["Edited"]()).cache()[30] == {"id": value}


class Picky(Transform):
    def __init__(self, says_which):
        self.says_which = says_which

    def __call__(self, columns):
        if 21 in columns["id"]:
            raise RowError("bad", list(columns["id"]).index(21)) if self.says_which else ValueError("bad")
        return columns


@pytest.mark.parametrize("says_which", [False, True])
@pytest.mark.parametrize("start", [lambda path: tl.Pipe(Lines(path)), lambda path: Numbers().pipe(path)])
def test_an_error_names_the_file_and_line(start, says_which, path):
    found = []
    with pytest.raises(ValueError, match=r"a\.txt, line 22"):
        found.extend(start(path).then(Picky(says_which)))
    assert ids(found) == list(range(21))


def test_a_wrong_number_of_rows_is_an_error(path):
    class Short(Lines):
        def read(self, rows):
            return super().read(rows)[1:]

    with pytest.raises(tl.DataError, match="returned 0 rows for 1"):
        list(tl.Pipe(Short(path)))


def test_a_transform_declares_roles_and_keeps_the_others():
    class Answers(Transform):
        roles = {"answer": Role("loss_mask")}  # noqa: RUF012

        def __call__(self, columns):
            return columns | {"answer": [tokens > 1 for tokens in columns["input_ids"]]}

    pipe = tl.from_iterable([{"input_ids": [1, 2, 3]}]).batch(1).then(Answers()).with_labels()
    assert items(pipe)[0]["labels"] == [[-100, 2, 3]]


def test_then_refuses_what_is_no_step():
    for step in (Jitter, len, 3):
        with pytest.raises(TypeError, match="pipe to a pipe"):
            tl.from_iterable([1]).then(step)


class Centred(Transform):
    def __call__(self, columns):
        return {"id": columns["id"] - columns["id"].min()}


class Drifting(Stage):
    calls = itertools.count()

    def __call__(self, columns, keys):
        return columns.updated({"id": columns["id"] + next(self.calls)})


class Frozen(Stage):
    def __call__(self, columns, keys):
        blobs = [np.frombuffer(bytes(4), np.uint8) for _ in range(len(columns))]
        return columns.updated({"blob": blobs})


def padded_with_loss(row):
    return {"input_ids": [1, 0], "attention_mask": [1, 0], "labels": [1, 0]}


@pytest.mark.parametrize(
    ("step", "promise"),
    [
        (lambda pipe: pipe.map(lambda row: random.random()), "pure"),
        (Drifting(), "pure"),
        (Frozen(), "belong to the caller"),
        (Centred(), "at a distance"),
        (lambda pipe: pipe.map(padded_with_loss), "supervision"),
    ],
)
def test_check_pipe_names_the_broken_promise(step, promise):
    with pytest.raises(AssertionError, match=promise):
        check_pipe(lambda: tl.from_arrays({"id": np.arange(40)}).then(step))


def test_check_pipe_takes_endless_and_padded_pipes():
    rows = [{"input_ids": [1] * (1 + number % 3), "meta": json.dumps(number)} for number in range(9)]
    check_pipe(
        lambda: tl.from_iterable(rows).shuffle(0).repeat().shard().batch(2, pad="longest").with_labels(), items=20
    )
