import random
from fractions import Fraction
from itertools import accumulate, islice

import numpy as np
import pytest

import torch_loaders as tl
from tests.support import documents, ids, items, plain, write_files
from tests.transforms.references import check_resumes, mixed, numbered, owner, streamed
from torch_loaders.core.permutation import derive

CURRICULUM = [(0, {"a": 3, "b": 1}), (17, {"a": 1, "b": 1, "c": 5}), (18, {"c": 1}), (25, {"a": 2, "b": 0, "c": 1})]


def three():
    return {"a": numbered(0, 11).shuffle(), "b": numbered(100, 3).shuffle(seed=1), "c": numbered(200, 7)}


def test_the_order_never_changes():
    golden = [5, 200, 2, 102, 4, 100, 201, 3, 101, 6, 202, 8, 100, 0, 101, 1, 203, 10, 7, 102]
    assert ids(tl.mix(three(), {"a": 0.5, "b": 0.3, "c": 0.2}).take(20)) == golden
    golden = [100, 7, 9, 5, 4, 200, 201, 202, 203, 204, 205, 206, 200, 10, 201, 3, 1, 202, 0, 203]
    assert ids(tl.mix(three(), CURRICULUM, seed=7).skip(12).take(20)) == golden
    golden = [204, 9, 101, 7, 3, 205, 1, 8, 100, 206]
    assert ids(tl.mix(three(), {"a": 0.61, "b": 0.1234567, "c": 1 / 3}).skip(10**12).take(10)) == golden


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_curriculum_equals_the_reference(as_stream):
    sources = three() | ({"c": streamed(three()["c"])} if as_stream else {})
    assert items(islice(tl.mix(sources, CURRICULUM, seed=3), 150)) == mixed(three(), CURRICULUM, 3, 150)


def test_far_rows_equal_the_reference_in_exact_integers():
    weights = {"a": 123456789, "b": 987654321987, "c": 55555555555}
    sizes = {"a": 11, "b": 13, "c": 17}
    pipe = tl.mix({name: numbered(100 * size, size) for name, size in sizes.items()}, weights)
    for row in [random.Random(bits).getrandbits(bits) for bits in range(1, 62)]:
        name, number = owner(row, sorted(weights.items()), derive("mix", 0, 0))
        assert pipe[row]["id"] == 100 * sizes[name] + number % sizes[name]


@pytest.mark.parametrize("seed", range(8))
def test_weights_hold_at_every_point(seed):
    rng = random.Random(seed)
    weights = {f"s{number}": rng.random() ** 4 for number in range(rng.randint(2, 12))}
    slack, total = (len(weights) - 1).bit_length(), sum(map(Fraction, map(str, weights.values())))
    pipe = tl.mix({name: numbered(10**4 * number, 10**4) for number, name in enumerate(weights)}, weights, seed)
    owners = np.array(ids(pipe.take(5000).batch(500))) // 10**4
    far = pipe.mix_report(10**15)
    for number, (name, weight) in enumerate(weights.items()):
        share = Fraction(str(weight)) / total
        assert np.abs(np.cumsum(owners == number) - np.arange(1, 5001) * float(share)).max() <= slack
        assert abs(far[name]["rows"] - share * 10**15) <= slack


def test_only_shares_and_names_decide_the_order():
    expected = ids(tl.mix(three(), {"a": 7, "b": 2, "c": 1}).take(60))
    backwards = dict(reversed(three().items())) | {"unread": numbered(0, 0)}
    weights = {"unread": 0, "c": np.float32(0.1), "b": 0.2, "a": Fraction(7, 10)}
    assert ids(tl.mix(backwards, [(0, weights), (9, weights)]).take(60)) == expected
    assert ids(tl.mix(three(), {"a": 7, "b": 2, "c": 1}, seed=1).take(60)) != expected


def test_no_rank_is_stuck_with_one_source():
    pipe = tl.mix({"a": numbered(0, 10), "b": numbered(100, 10)}, {"a": 1, "b": 1})
    assert 400 < np.count_nonzero(np.array(ids(pipe.shard(0, 2).take(1000))) < 100) < 600


def test_random_maps_differ_between_sources_and_epochs():
    for source in numbered(0, 4), streamed(numbered(0, 4)):
        pipe = tl.mix({"a": source, "b": source}, {"a": 1, "b": 1}).random_map(lambda row, rng: rng.random())
        assert len(set(islice(pipe, 40))) == 40


def test_sources_of_other_widths_and_columns_lose_nothing():
    narrow = tl.from_iterable([{"input_ids": [1, 2]}] * 3).cache().pack(2)
    wide = tl.from_iterable([{"input_ids": [70_000, -1]}] * 3).cache().pack(2)
    batch = tl.mix({"n": narrow, "w": wide}, {"n": 1, "w": 1}).batch(4)[0]["input_ids"]
    assert batch.dtype == np.int64 and sorted(batch.tolist()) == [[1, 2]] * 2 + [[70_000, -1]] * 2
    odd = {"a": numbered(0, 3), "b": tl.from_iterable(documents(4)), "c": tl.from_iterable(["x", "y"])}
    weights = dict.fromkeys(odd, 1)
    assert items(tl.mix(odd, weights).take(50)) == mixed(odd, [(0, weights)], 0, 50)


@pytest.mark.filterwarnings("ignore:this shuffled pipe")
def test_workers_give_the_same_batches():
    pipe = tl.mix(three(), CURRICULUM).shard(1, 2).batch(3).take(30)
    assert items(pipe.loader(num_workers=2, timeout=60)) == items(pipe.prefetch(workers=3)) == items(pipe)


def test_workers_divide_streams_and_follow_the_curriculum(tmp_path):
    def files(name, first):
        return tl.read_jsonl(write_files(tmp_path / name, [{"id": first + row} for row in range(60)], [30, 30]))

    pipe = tl.mix({"a": files("a", 0), "b": files("b", 100)}, [(0, {"a": 1}), (21, {"b": 1}), (40, {"a": 1, "b": 1})])
    found = ids(islice(pipe.loader(num_workers=2, timeout=60), 80))
    assert len(set(found)) == 80
    assert max(found[:21]) < 100 <= min(found[21:40])
    assert sum(row < 100 for row in found[40:]) == 20


@pytest.mark.parametrize("shuffled", [False, True])
def test_packing_a_mix_of_documents_stays_indexed(shuffled):
    sources = {name: tl.from_iterable(documents(size, size)) for name, size in {"a": 30, "b": 4, "c": 9}.items()}
    sources = {name: pipe.shuffle() if shuffled else pipe for name, pipe in sources.items()}
    mix = tl.mix(sources | {"b": tl.mix(sources, {"a": 0, "b": 2, "c": 1})}, CURRICULUM)
    expected = items(islice(streamed(mix).pack(7, boundaries=True), 100))
    packed = mix.pack(7, boundaries=True)
    assert items(packed.take(100)) == expected
    assert plain(packed[83]) == expected[83]
    assert packed[10**12]["input_ids"].shape == (7,)


def test_shuffling_a_mix_permutes_windows():
    mix = tl.mix(three(), CURRICULUM)
    found, plainly = ids(mix.shuffle(window=16).take(32)), ids(mix.take(32))
    assert found != plainly and sorted(found[:16]) == sorted(plainly[:16])
    check_resumes(lambda: mix.shuffle(window=4), 10)


def test_the_report_counts_what_a_run_reads():
    pipe = tl.mix(three(), CURRICULUM).skip(1).shard(0, 4).batch(2).take(10)
    found = np.array(ids(tl.mix(three(), CURRICULUM).take(81))) // 100
    counts = np.bincount(found).tolist()
    assert pipe.mix_report() == {
        name: {"rows": rows, "share": rows / 81, "epochs": rows / size}
        for name, rows, size in zip("abc", counts, (11, 3, 7), strict=True)
    }
    assert sum(entry["rows"] for entry in pipe.mix_report(3).values()) == 25


def test_the_report_looks_through_pack():
    mix = tl.mix({"a": tl.from_iterable(documents(9)), "b": tl.from_iterable(documents(5, 1))}, {"a": 1, "b": 2})
    ends = accumulate(len(row["input_ids"]) for row in mix.take(200))
    started = 1 + sum(end < 5 * 4 * 16 for end in ends)
    report = mix.pack(16).shuffle(window=4).batch(4).mix_report(5)
    assert report == mix.mix_report(started)


@pytest.mark.parametrize("as_stream", [False, True])
def test_a_bad_row_fails_at_its_own_step(as_stream):
    bad = tl.from_iterable([{"id": row} for row in range(90)] + [{"other": 0}] * 9).select("id")
    sources = {"a": numbered(1000, 9), "b": streamed(bad) if as_stream else bad}
    found = []
    with pytest.raises(tl.DataError, match=r"row 90.*no column 'id'"):
        found.extend(row["id"] for row in tl.mix(sources, {"a": 1, "b": 1}))
    whole = ids(tl.mix(sources | {"b": numbered(0, 99)}, {"a": 1, "b": 1}).take(200))
    assert found == whole[: whole.index(90)]


@pytest.mark.parametrize("empty", [numbered(0, 0), streamed(numbered(0, 0))])
def test_an_empty_source_is_named(empty):
    with pytest.raises(tl.DataError, match="source 'b'"):
        items(islice(tl.mix({"a": numbered(0, 3), "b": empty}, {"a": 1, "b": 1}), 5))


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ({"a": 1, "b": 1}, ValueError, r"no weight for \['c'\]"),
        ({"a": 1, "b": 1, "c": 1, "d": 1}, ValueError, r"weights for \['d'\]"),
        ({"a": 1, "b": -1, "c": 1}, ValueError, "'b' must be finite and not negative"),
        ({"a": 1, "b": float("nan"), "c": 1}, ValueError, "'b' must be finite"),
        ({"a": 1, "b": "1", "c": 1}, TypeError, "'b' must be a number"),
        ({"a": 0, "b": 0, "c": 0}, ValueError, "all 0"),
        ([0.5, 0.3, 0.2], TypeError, "first_row"),
        (CURRICULUM[1:], ValueError, "start at 0 and rise"),
        (CURRICULUM + CURRICULUM[-1:], ValueError, "start at 0 and rise"),
    ],
)
def test_bad_weights_are_refused(weights, error, message):
    with pytest.raises(error, match=message):
        tl.mix(three(), weights)


def test_bad_compositions_are_refused():
    rows, weights = numbered(0, 8), {"a": 1, "b": 1}
    mix = tl.mix({"a": rows, "b": rows}, weights)
    for build, message in [
        (lambda: tl.mix({"a": rows.shard(0, 2), "b": rows.shard(0, 2)}, weights), "before shard"),
        (lambda: tl.mix({"a": rows.shard(0, 2, tail="uneven"), "b": rows}, weights), "only some"),
        (lambda: tl.mix({"a": rows.batch(2), "b": rows}, weights), "others batches"),
        (lambda: tl.mix([rows, rows], weights), "dict from names"),
        (lambda: tl.mix({"a": rows, "b": [1]}, weights), "from_iterable"),
        (lambda: len(mix), "endless"),
        (mix.cache, "never end"),
        (mix.mix_report, "number of steps"),
        (rows.mix_report, "made by mix"),
        (streamed(mix).mix_report, "cache"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            build()
