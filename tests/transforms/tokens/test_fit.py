import random
import tracemalloc

import numpy as np
import pytest
import torch

import torch_loaders as tl
from tests.cache.helpers import node_of
from tests.support import documents, items, write_files
from tests.transforms.references import best_fit, check_resumes, streamed
from torch_loaders.extend import Transform
from torch_loaders.transforms.tokens import by_length

KINDS = {"memory": lambda pipe: pipe, "cache": lambda pipe: pipe.cache(), "stream": streamed}
all_kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def of_lengths(*lengths):
    return tl.from_iterable([{"input_ids": [number] * length} for number, length in enumerate(lengths, 1)])


def test_the_order_never_changes():
    assert by_length.STREAM_RUN == 10_000
    golden = [[2, 2, 2, 2, 2, 4], [3, 3, 3, 3, 3, 3], [3, 3, 9, 9, 0, 0], [5, 5, 5, 6, 6, 6], [1, 1, 8, 8, 8, 8]]
    assert [row["input_ids"] for row in items(of_lengths(2, 5, 8, 1, 3, 3, 0, 4, 2).pack(6, method="fit"))] == golden


@all_kinds
@pytest.mark.parametrize("seed", range(12))
def test_fit_equals_the_reference(kind, seed):
    rng = random.Random(seed)
    width, overflow = rng.choice([1, 5, 16, 40, 300]), rng.choice(["split", "truncate"])
    tokens = [row["input_ids"] for row in documents(rng.randint(1, 90), seed, rng.choice([3, 12, 50]))]
    rows = [{"input_ids": each, "weights": [token / 2 for token in each], "name": "x"} for each in tokens]
    expected = []
    for pieces in best_fit(tokens, width, overflow == "truncate"):
        joined = [token for number, start, stop in pieces for token in tokens[number][start:stop]]
        columns = {
            "input_ids": joined,
            "weights": [token / 2 for token in joined],
            "position_ids": [place for _, start, stop in pieces for place in range(stop - start)],
            "segment_ids": [number for number, (_, start, stop) in enumerate(pieces, 1) for _ in range(start, stop)],
        }
        expected.append({name: values + [0] * (width - len(joined)) for name, values in columns.items()})
    assert items(kind(tl.from_iterable(rows)).pack(width, method="fit", overflow=overflow)) == expected


@all_kinds
def test_longer_documents_are_split_or_truncated_and_counted(kind):
    for overflow, kept, counts in [
        ("split", 11, {"split_documents": 1}),
        ("truncate", 10, {"truncated_documents": 1, "truncated_tokens": 1}),
    ]:
        pipe = kind(of_lengths(5, 2, 3, 1)).pack(4, method="fit", overflow=overflow)
        assert sum(np.count_nonzero(row["segment_ids"]) for row in pipe) == kept
        assert pipe.counts == counts


@all_kinds
@pytest.mark.parametrize("overflow", ["raise", "error"])
def test_a_longer_document_can_be_an_error_that_names_its_line(kind, overflow, tmp_path):
    source = tl.read_jsonl(write_files(tmp_path, [{"input_ids": [1] * size} for size in (4, 2, 3, 5)], [2, 2]))
    with pytest.raises(tl.DataError, match=r"1\.jsonl, line 2: this document has 5 tokens"):
        list(kind(source).pack(4, method="fit", overflow=overflow))


@all_kinds
def test_a_column_out_of_step_is_an_error(kind):
    rows = [{"input_ids": [1, 2], "loss_mask": [1] * size} for size in (2, 2, 1)]
    with pytest.raises(tl.DataError, match=r"row 2.*'loss_mask' has 1 values"):
        list(kind(tl.from_iterable(rows)).pack(4, method="fit"))


def test_a_mask_that_only_later_rows_have_is_not_dropped():
    rows = [{"input_ids": [1, 2]}] * 300 + [{"input_ids": [1, 2], "loss_mask": [0, 1]}] * 20
    with pytest.raises(tl.DataError, match="row 0: no column 'loss_mask'"):
        list(tl.from_iterable(rows).pack(4, method="fit"))


class WithoutLabels(Transform):
    writes = ("labels",)

    def __call__(self, columns):
        return {name: values for name, values in columns.items() if name != "labels"}


@pytest.mark.parametrize("method", ["concat", "fit"])
@pytest.mark.parametrize("without", [lambda pipe: pipe.rename(labels="old"), lambda pipe: pipe.then(WithoutLabels())])
def test_labels_that_a_step_took_away_are_not_missed(without, method):
    tokens = np.arange(8).reshape(4, 2)
    rows = tl.zip([tl.from_arrays({"input_ids": tokens, "labels": tokens}), tl.from_arrays({"score": range(4)})])
    packed = items(without(rows).pack(4, method=method, boundaries=False, columns=["input_ids"]))
    assert [row["input_ids"] for row in packed] == [[0, 1, 2, 3], [4, 5, 6, 7]] and "labels" not in packed[0]


@all_kinds
def test_labels_stop_at_boundaries_and_padding(kind):
    rows = [{"input_ids": [5, 6, 0], "loss_mask": [1, 0, 1]}, {"input_ids": [7, 0], "loss_mask": [1, 1]}]
    source = kind(tl.from_iterable(rows))
    (before,), (after,) = source.with_labels().pack(6, method="fit"), source.pack(6, method="fit").with_labels()
    assert before["labels"].tolist() == after["labels"].tolist() == [-100, -100, 0, -100, 0, -100]
    assert "attention_mask" not in after and {column.dtype for column in after.values()} == {np.dtype(np.int64)}
    (bare,) = items(source.select("input_ids").pack(6, method="fit", boundaries=False))
    assert bare == {"input_ids": [5, 6, 0, 7, 0, 0], "attention_mask": [1, 1, 1, 1, 1, 0]}


@all_kinds
def test_nothing_to_pack_gives_no_rows(kind):
    assert items(kind(of_lengths()).pack(4, method="fit")) == items(kind(of_lengths(0, 0)).pack(4, method="fit")) == []


@all_kinds
def test_fit_resumes_at_every_step(kind, monkeypatch):
    monkeypatch.setattr(by_length, "STREAM_RUN", 7)
    source = kind(tl.from_iterable(documents(25)))
    check_resumes(lambda: source.pack(8, method="fit").shuffle(buffer=3).shard(1, 2).batch(2))
    found = [token for row in items(source.pack(8, method="fit")) for token in row["input_ids"] if token]
    assert sorted(found) == [token for row in documents(25) for token in row["input_ids"]]


def test_compositions_that_break_a_promise_are_refused():
    rows = of_lengths(1, 2, 3)
    for pipe, message in [
        (rows.shuffle(), "before shuffle"),
        (streamed(rows).shuffle(), "before shuffle"),
        (rows.crop(2), "before shuffle"),
        (rows.map(dict), "add .cache"),
        (rows.repeat(), "never end"),
        (tl.mix({"a": rows}, {"a": 1}), "before repeat.. or mix"),
        (rows.shard(0, 2), "before shard"),
        (rows.batch(2), "not batches"),
    ]:
        with pytest.raises(ValueError, match=message):
            pipe.pack(4, method="fit")
        with pytest.raises(ValueError, match=message):
            pipe.bucket(4)
    with pytest.raises(ValueError, match="overflow must be one of"):
        rows.pack(4, method="fit", overflow="skip")


def test_cumulative_lengths():
    pipe = of_lengths(3, 2, 6, 6).pack(6, method="fit")
    bounds, longest = tl.cumulative_lengths(pipe.batch(3)[0])
    assert (bounds.tolist(), bounds.dtype, longest) == ([0, 3, 5, 6, 12, 18], np.int32, 6)
    bounds, longest = tl.cumulative_lengths(pipe.to_torch()[0]["segment_ids"])
    assert (bounds.tolist(), bounds.dtype, longest) == ([0, 3, 5, 6], torch.int32, 3)
    with pytest.raises(ValueError, match="boundaries=True"):
        tl.cumulative_lengths(of_lengths(3, 2).pack(2)[0])


@pytest.fixture(scope="module")
def model():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


@torch.no_grad()
def losses(model, labels, **inputs):
    logits = model(**inputs, use_cache=False).logits[:, :-1].transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")[labels[:, 1:] != -100]


@pytest.mark.parametrize(
    "options", [{"method": "fit"}, {"boundaries": True, "drop_last": False}], ids=["fit", "concat"]
)
def test_packed_rows_give_the_loss_of_the_documents_one_by_one(model, options):
    rng = random.Random(0)
    tokens = [[rng.randrange(50) for _ in range(length)] for length in (5, 9, 2, 21, 7, 1, 12, 3, 14)]
    if "method" in options:
        pieces = [tokens[number][start:stop] for row in best_fit(tokens, 16) for number, start, stop in row]
    else:
        cuts = sorted({*np.cumsum([len(each) for each in tokens]).tolist(), *range(16, 74, 16)})
        pieces = [piece.tolist() for piece in np.split(np.concatenate(tokens), cuts[:-1])]
    alone = torch.cat([losses(model, ids, input_ids=ids) for ids in (torch.tensor([piece]) for piece in pieces)])

    source = tl.from_iterable([{"input_ids": each} for each in tokens])
    (batch,) = source.pack(16, **options).with_labels().batch(99).to_torch()
    assert (batch["segment_ids"] == 0).any()
    packed = losses(model, batch["labels"], input_ids=batch["input_ids"], position_ids=batch["position_ids"])
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model(**batch, use_cache=False).loss, alone.mean(), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(losses(model, batch["labels"], input_ids=batch["input_ids"]), alone, atol=0.1)


@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
@pytest.mark.parametrize("longest", [6, 600, 20_000])
def test_a_plan_takes_little_memory_for_a_document_of_any_length(longest, overflow):
    lengths = np.random.default_rng(0).integers(0, longest, 200_000)
    node = node_of(of_lengths(1).pack(512, method="fit", overflow=overflow))
    tracemalloc.start()
    try:
        plan = node.fitted(lengths.copy(), ["input_ids"], None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 48 * len(lengths)
    pieces = plan.pieces(np.arange(plan.count))
    kept = {"split": lengths, "truncate": np.minimum(lengths, 512), "drop": lengths * (lengths <= 512)}[overflow]
    assert np.array_equal(np.bincount(pieces.rows, pieces.stops - pieces.starts, len(lengths)), kept)
    assert np.add.reduceat(pieces.stops - pieces.starts, pieces.offsets[:-1]).max() <= 512
