import json
import pickle
import random

import h5py
import numpy as np
import pytest

import torch_loaders as tl
from tests.inspection.corpus import raw_row, write_documents
from tests.ranks import run_ranks
from tests.support import GPT2, plain, write_jsonl


@pytest.fixture
def docs(tmp_path):
    return tl.read_jsonl(write_documents(tmp_path / "a")).cache()


@pytest.fixture
def others(tmp_path):
    return tl.read_jsonl(write_documents(tmp_path / "b", 30, seed=1, first_token=10_000)).cache()


def stored_tokens(each):
    return raw_row(each.file, each.line)["input_ids"]


def assert_explains(trace, item, read=stored_tokens, pad=0):
    """The ranges, read from the raw files and put in their places, are the whole item but for its padding."""
    ids = plain(item["input_ids"])
    rows = ids if ids and isinstance(ids[0], list) else [ids]
    rebuilt = [[pad] * len(row) for row in rows]
    for each in trace:
        tokens = read(each)[each.start : each.stop]
        assert len(tokens) == each.stop - each.start
        rebuilt[each.slot][each.at : each.at + len(tokens)] = tokens
    assert rebuilt == rows


def assert_all_explained(pipe, most=12):
    items = list(pipe.take(most))
    assert items
    for step, item in enumerate(items):
        assert_explains(pipe.trace(step), item)


def mixed(a, b):
    return tl.mix({"a": a, "b": b}, [(0, {"a": 2, "b": 1}), (9, {"a": 1, "b": 3})])


PIPES = {
    "documents": lambda a, b: a,
    "pack, shuffle": lambda a, b: a.pack(16).shuffle(seed=1).shard(1, 3).batch(2).prefetch().to_torch(),
    "shuffle, pack": lambda a, b: a.shuffle(seed=1).pack(16, boundaries=True, drop_last=False).batch(4).with_labels(),
    "window": lambda a, b: a.shuffle(window=16).repeat().pack(50).batch(2),
    "crop": lambda a, b: a.shuffle().crop(5, seed=2).pad(5).batch(4),
    "crop after shard": lambda a, b: a.shard(1, 2).crop(5).batch(3, pad="longest").repeat(),
    "crop after batch": lambda a, b: a.pack(20).batch(3).crop(7),
    "two crops": lambda a, b: a.pack(30).crop(17).crop(6).batch(2),
    "crop of padding": lambda a, b: a.pad(14).crop(6).batch(5),
    "pack of padding": lambda a, b: a.pad(12).cache().pack(20).batch(2),
    "pack of packs": lambda a, b: a.pack(7).shuffle().pack(16).batch(2),
    "cached packs": lambda a, b: a.pack(16).cache().shuffle().batch(2),
    "filtered packs": lambda a, b: a.pack(16).filter(lambda row: row["input_ids"][0] % 2).cache().batch(2),
    "filtered twice": lambda a, b: a.filter(lambda row: row["id"] % 2).cache().pack(9).batch(2),
    "fit": lambda a, b: a.pack(10, method="fit").shuffle().shard(0, 2).batch(3),
    "fit, truncate": lambda a, b: a.pack(8, method="fit", overflow="truncate").batch(8),
    "bucket": lambda a, b: a.bucket(40).shuffle().shard(1, 2, tail="wrap"),
    "mix of packs": lambda a, b: mixed(a.pack(16).shuffle(), b.pack(16, method="fit", boundaries=False)).skip(3),
    "pack of mix": lambda a, b: mixed(a.shuffle(), b).pack(24).shard(2, 3).batch(2),
    "concat": lambda a, b: tl.concat([b, a]).pack(40).batch(2),
    "split": lambda a, b: a.split(train=0.7, test=0.3)["test"].pack(8).batch(2),
    "reorder": lambda a, b: a.reorder([5, 5, 1, 40]).batch(2, pad="longest"),
    "harmless map": lambda a, b: a.pack(16).map(lambda row: {**row, "n": 1}).crop(5).batch(2),
}


@pytest.mark.parametrize("name", PIPES)
def test_ranges_read_back_from_the_files_equal_the_batch(name, docs, others):
    pipe = PIPES[name](docs, others)
    pipe.set_epoch(2)
    assert_all_explained(pipe)
    assert pipe.trace(0).notes == []


def test_random_compositions(docs, others):
    for seed in range(40):
        rng = random.Random(seed)
        pipe = rng.choice([docs, tl.concat([docs, others]), docs.pack(9, method="fit")])
        pipe = pipe.shuffle(seed=seed) if rng.random() < 0.5 else pipe
        pipe = pipe.pack(rng.randint(3, 30), drop_last=False) if rng.random() < 0.7 else pipe
        pipe = pipe.crop(rng.randint(2, 9), seed) if rng.random() < 0.4 else pipe
        ranks = rng.randint(1, 4)
        pipe = pipe.shard(rng.randrange(ranks), ranks, tail=rng.choice(["drop", "wrap", "mask", "uneven"]))
        assert_all_explained(pipe.batch(rng.randint(2, 9), pad="longest").repeat(3), most=8)


def test_text_traced_through_a_real_tokenizer(tmp_path):
    from tests.tokenize.tokenizers_under_test import odd_texts, reference

    write_jsonl(tmp_path / "a.jsonl.gz", [{"text": text} for text in odd_texts(30)])
    pipe = tl.read_jsonl(tmp_path).tokenize(GPT2).cache().pack(64).shuffle().batch(4)
    tokenizer = reference(GPT2)

    def tokens(each):
        ids = tokenizer(raw_row(each.file, each.line)["text"])["input_ids"]
        return ids if ids[-1:] == [50256] else [*ids, 50256]

    for step, batch in enumerate(pipe):
        trace = pipe.trace(step)
        assert_explains(trace, batch, tokens)
        assert trace[0].excerpt.startswith(
            tokenizer.decode(batch["input_ids"][0][: min(trace[0].stop - trace[0].start, 32)])
        )


def test_rows_of_files_without_lines(tmp_path):
    table = np.arange(1, 121).reshape(2, 6, 10)
    for number, rows in enumerate(table):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["input_ids"] = rows
    source = tl.read_hdf5(tmp_path)
    for pipe in (source, source.cache(), source.filter(lambda row: row["input_ids"][0] % 20 != 1).cache()):
        pipe = pipe.shuffle().pack(7).batch(2)
        for step, batch in enumerate(pipe):
            assert_explains(pipe.trace(step), batch, lambda each: table[int(each.file[-4]), each.row].tolist())


def test_a_rank_of_a_past_run_from_one_process(docs):
    def pipe(*rank):
        return docs.shuffle().crop(4).pad(4).shard(*rank, tail="mask").batch(2)

    last = len(pipe(0, 7)) - 1
    everyone = pipe().trace(last, world_size=7)
    assert everyone == pipe(2, 7).trace(last, rank="all")
    for rank in range(7):
        own = pipe().trace(last, rank=rank, world_size=7)
        assert own == pipe(rank, 7).trace(last) == [each for each in everyone if each.rank == rank]
        assert_explains(own, pipe(rank, 7)[last])
        assert [not each.filler for each in own] == pipe(rank, 7)[last]["valid"].tolist()
    assert sum(each.filler for each in everyone) == 3


def test_each_real_rank_traces_its_own_batch(tmp_path):
    def run(rank, folder):
        pipe = tl.read_jsonl(folder).cache().pack(8).shuffle().shard().batch(2)
        return list(pipe)[3], pipe.trace(3), pipe.trace(3, rank="all")

    (first, own, everyone), (second, other, same) = run_ranks(run, 2, write_documents(tmp_path))
    assert_explains(own, first)
    assert_explains(other, second)
    assert everyone == same == own + other


def test_only_some_ranks_take_an_uneven_last_step():
    assert [each.rank for each in tl.from_iterable(range(6)).shard(tail="uneven").trace(1, world_size=4)] == [0, 1]


def test_a_far_step_reads_only_its_own_rows():
    read = []
    rows = tl.from_iterable([{"input_ids": [n, n]} for n in range(50)]).map(lambda row: read.append(row) or row)
    pipe = tl.mix({"a": rows.shuffle(), "b": rows}, {"a": 1, "b": 1}).batch(4)
    trace = pipe.trace(10**9)
    assert len(read) == 4
    assert [each.row for each in trace] == pipe[10**9]["input_ids"][:, 0].tolist()
    assert sorted(each.source for each in trace) == ["a", "a", "b", "b"]


def test_a_mix_names_the_source(docs, others):
    for each in mixed(docs, others).pack(30).batch(4).trace(range(3)):
        assert each.source == each.file.split("/")[-2]


def test_steps_after_a_checkpoint_under_new_weights_and_ranks(docs, others):
    def pipe(weight, *rank):
        return tl.mix({"a": docs.pack(8), "b": others.pack(8)}, {"a": weight, "b": 1}).shard(*rank).batch(2)

    state = pipe(1, 0, 2).state_dict(steps=5)
    resumed = pipe(4, 1, 3)
    resumed.load_state_dict(state)
    for step, batch in enumerate(resumed.head(6)):
        assert_explains(pipe(4).trace(step, state=state, rank=1, world_size=3), batch)
    assert "state=" in resumed.trace(0).notes[0]


def test_another_epoch(docs):
    pipe = docs.pack(8).shuffle().batch(4)
    trace = pipe.trace(1, epoch=3)
    assert pipe.epoch == 0
    pipe.set_epoch(3)
    assert_explains(trace, pipe[1])
    with pytest.raises(IndexError, match="it is step 1 of epoch=5"):
        pipe.trace(2 * len(pipe) + 1)


def test_row_counts_before_shard_and_batch(docs):
    rows = docs.pack(8).shuffle()
    assert_explains(rows.shard(1, 3).crop(5).batch(4).repeat().trace(row=7), rows.crop(5)[7])


def test_zip_traces_every_input(docs, others):
    pipe = tl.zip([docs.take(30).select("input_ids"), others.rename(input_ids="other", id="number")])
    first, second = pipe.trace(4)
    assert (first.source, stored_tokens(first)) == ("0", plain(pipe[4]["input_ids"]))
    assert (second.source, stored_tokens(second)) == ("1", plain(pipe[4]["other"]))


def test_no_position_is_claimed_after_the_tokens_were_changed(docs):
    def shifted(row):
        return {"input_ids": np.concatenate([[0], row["input_ids"]])}

    def left_padded(rows):
        return {"input_ids": np.array([shifted(row)["input_ids"] for row in rows])}

    packed = docs.pack(8)
    unplaced = [each._replace(at=None) for each in packed.batch(2).trace(1)]
    for pipe in (packed.map(shifted).crop(3).batch(2), packed.batch(2).collate(left_padded)):
        assert pipe.trace(1) == unplaced
        assert "changes the tokens" in pipe.trace(1).notes[0]


def test_no_range_is_claimed_for_a_stream_packed_before_its_cache(tmp_path):
    pipe = tl.read_jsonl(write_documents(tmp_path)).pack(16).cache()
    (each,) = trace = pipe.trace(3)
    assert each.start is None and pipe[3]["input_ids"][0] in stored_tokens(each)
    assert "cache() earlier" in trace.notes[0]


def test_a_saved_folder_knows_the_lines_of_its_documents(docs, tmp_path):
    docs.save(tmp_path / "documents")
    assert_all_explained(tl.load(tmp_path / "documents").pack(16).shuffle().batch(2))
    docs.pack(16).save(tmp_path / "packed")
    (each,) = trace = tl.load(tmp_path / "packed").trace(3)
    assert each.start is None and "save() earlier" in trace.notes[0]


def test_a_step_that_fails_can_be_traced(docs):
    trace = docs.pack(8).map(lambda row: 1 / 0).batch(2).trace(1)
    assert [each[4:10] for each in trace] == [each[4:10] for each in docs.pack(8).batch(2).trace(1)]
    assert "division by zero" in trace.notes[0]


def test_the_result_is_plain_data(docs):
    trace = docs.pack(8).shard().batch(2).trace(range(2, 4))
    assert {each.step for each in trace} == {2, 3}
    assert json.loads(json.dumps(trace)) == list(map(list, trace))
    assert pickle.loads(pickle.dumps(trace)) == trace
    first = trace[0]
    assert f"{first.line}  {first.start}:{first.stop}".split() == repr(trace).splitlines()[2].split()[5:7]


def test_a_stream_is_refused_with_the_remedy(docs):
    with pytest.raises(TypeError, match=r"stream from filter\(bool\) on.*add \.cache\(\)"):
        docs.filter(bool).batch(2).trace(0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, TypeError, "a step, or row="),
        ({"step": 1, "row": 1}, TypeError, "not both"),
        ({"step": -1}, ValueError, "at least 0"),
        ({"step": 0, "rank": 3}, ValueError, "world_size="),
        ({"step": 0, "rank": "any"}, TypeError, '"all"'),
        ({"row": 0, "rank": 0}, TypeError, "before shard"),
        ({"row": 9}, IndexError, "no row 9"),
        ({"step": 0, "state": {}}, tl.StateError, "not a state"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        tl.from_iterable(range(9)).shard().batch(2).trace(**arguments)
