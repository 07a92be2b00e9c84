"""BERT's and T5's objectives. tests/compositions also compares them, token by token, with a plain model."""

import functools
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

import torch_loaders as tl
from tests.support import items, write_files
from tests.tokenize.tokenizers_under_test import BERT, GPT2, T5, reference
from tests.transforms.references import check_resumes
from torch_loaders.tokenize.source import TokenizerSource
from torch_loaders.tokenize.special import Special

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLS, SEP, MASK, EOS, SENTINEL = 101, 102, 103, 1, 32099
WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "runs", "home"]


source_of, special_of = functools.cache(TokenizerSource), functools.cache(Special.of)


@pytest.fixture(autouse=True)
def tokenizers_load_once(monkeypatch):
    monkeypatch.setattr("torch_loaders.tokenize.objective.TokenizerSource", source_of)
    monkeypatch.setattr(Special, "of", special_of)


def texts(count, longest=60):
    rng = random.Random(0)
    return [{"id": n, "text": " ".join(rng.choices(WORDS, k=rng.randint(2, longest)))} for n in range(count)]


def bert_rows(count, lengths):
    rng = np.random.default_rng(0)
    body = (rng.integers(1000, 30000, rng.choice(lengths)) for _ in range(count))
    return tl.from_iterable([{"id": n, "input_ids": np.array([CLS, *ids, SEP])} for n, ids in enumerate(body)])


def whole(pipe):
    return pipe.batch(len(pipe))[0]


def restored(row):
    """The text of a corrupted row, and the sizes of its spans."""
    inputs, labels = (np.array(row[name]) for name in ("input_ids", "labels"))
    inputs, labels = inputs[inputs != 0], labels[labels != -100]
    assert inputs[-1] == labels[-1] == EOS
    spans = {span[0]: span[1:].tolist() for span in np.split(labels[:-1], np.flatnonzero(labels >= 32000))[1:]}
    assert list(spans) == inputs[inputs >= 32000].tolist() == list(range(SENTINEL, SENTINEL - len(spans), -1))
    return [id for token in inputs[:-1].tolist() for id in spans.get(token, [token])], list(map(len, spans.values()))


def test_masking_has_the_statistics_of_berts_paper():
    rows = bert_rows(2000, [510])
    before, batch = whole(rows)["input_ids"], whole(rows.mask_tokens(BERT))
    ids, chosen = batch["input_ids"], batch["labels"] != -100
    assert ids.dtype == batch["labels"].dtype == np.int64
    assert np.array_equal(np.where(chosen, batch["labels"], ids), before)
    assert not chosen[:, [0, -1]].any()
    body = chosen[:, 1:-1]
    assert body.mean() == pytest.approx(0.15, abs=0.002)
    masked, kept = ids[chosen] == MASK, ids[chosen] == before[chosen]
    assert (masked.mean(), kept.mean()) == pytest.approx((0.8, 0.1), abs=0.005)
    swapped = ids[chosen][~masked & ~kept]
    assert not set(swapped.tolist()) & set(reference(BERT).all_special_ids)
    assert np.histogram(swapped, 5, (0, 30522))[0] / len(swapped) == pytest.approx([0.2] * 5, abs=0.02)
    for lag in range(1, 6):  # four tokens share a hash, but not their fate
        assert (body[:, lag:] & body[:, :-lag]).mean() == pytest.approx(0.15**2, abs=0.001)
    assert body.sum(1).var() == pytest.approx(510 * 0.15 * 0.85, rel=0.15)
    assert body.sum(0).var() == pytest.approx(2000 * 0.15 * 0.85, rel=0.2)


def test_spans_have_the_statistics_of_t5s_paper():
    before = np.random.default_rng(0).integers(3, 32000, (600, 568))
    rows = items(tl.from_arrays({"input_ids": before}).corrupt_spans(T5))
    assert {(len(row["input_ids"]), len(row["labels"])) for row in rows} == {(512, 114)}
    found, sizes = zip(*map(restored, rows), strict=True)
    assert list(found) == before.tolist()
    assert {(len(each), sum(each)) for each in sizes} == {(28, 85)}
    assert all(row["input_ids"][0] < 32000 <= row["input_ids"][-2] for row in rows)
    shares = Counter(size for each in sizes for size in each)
    for size in range(1, 8):  # as if every way to cut 85 tokens into 28 spans were equally likely
        assert shares[size] / shares.total() == pytest.approx(math.comb(84 - size, 26) / math.comb(84, 27), abs=0.012)


@pytest.fixture(params=["mask_tokens", "corrupt_spans"])
def objective(request):
    name = BERT if request.param == "mask_tokens" else T5
    return lambda pipe, **options: getattr(pipe, request.param)(name, **options)


def by_id(*pipes, epoch=0):
    """Each valid row without its padding."""
    found = {}
    for pipe in pipes:
        pipe.set_epoch(epoch)
        for item in items(pipe):
            rows = (
                [dict(zip(item, row, strict=True)) for row in zip(*item.values(), strict=True)]
                if isinstance(item["id"], list)
                else [item]
            )
            for row in rows:
                labels = [label for label in row["labels"] if label != -100]
                if row.get("valid", True):
                    assert found.setdefault(row["id"], kept := ([id for id in row["input_ids"] if id], labels)) is kept
                else:
                    assert not labels
    return found


@pytest.mark.timeout(120)
@pytest.mark.parametrize("stream", [False, True])
def test_the_draws_are_the_same_on_any_layout(objective, stream, tmp_path):
    rows = bert_rows(23, range(30, 60))
    rows = tl.read_jsonl(write_files(tmp_path, items(rows), [9, 14])) if stream else rows.shuffle(1)
    expected = by_id(objective(rows), epoch=2)
    shards = [rows.shard(rank, 3, tail="mask") for rank in range(3)]
    layouts = [
        [objective(rows.pad(70))],
        [objective(rows.pad(64, side="left"))],
        [objective(rows).batch(4, pad="longest")],
        [objective(rows.batch(5, pad="longest", pad_side="left").to_torch())],
        [objective(rows.pad(64).batch(7).repeat(1))],
        [objective(shard) for shard in shards],
        [objective(shard.batch(2, pad="longest")) for shard in shards],
        [objective(rows.batch(2, pad="longest").shard(rank, 5, tail="mask")) for rank in range(5)],
        [objective(rows).loader(num_workers=2)],
    ]
    assert len(expected) == 23
    for number, pipes in enumerate(layouts):
        assert by_id(*pipes, epoch=2) == expected, number
    for other in (by_id(objective(rows), epoch=3), by_id(objective(rows, seed=1), epoch=2)):
        assert sum(other[id] != row for id, row in expected.items()) > 18


def test_each_lap_draws_anew_and_a_resume_is_exact(objective):
    first, second = items(objective(bert_rows(1, [80]).batch(1).repeat(2)))
    assert first != second
    check_resumes(lambda: objective(bert_rows(8, [40]).shuffle().batch(2)))


def test_what_would_go_wrong_is_refused(objective):
    rows = bert_rows(4, [9])
    with pytest.raises(ValueError, match="overwrite `labels`"):
        list(objective(rows.with_labels()))
    with pytest.raises(ValueError, match="move it before batch"):
        objective(rows.batch(2).map(dict))
    with pytest.raises(tl.DataError, match=r"row 1: .* holds the id 50000"):
        list(objective(tl.from_iterable([{"input_ids": [CLS, 5]}, {"input_ids": [CLS, 50000]}])))
    with pytest.raises(ValueError, match="rate must be"):
        objective(rows, rate=15)


def test_building_the_step_opens_no_file(objective, tmp_path):
    objective(tl.read_jsonl(tmp_path / "later.jsonl").cache().pack(8).with_special_tokens(BERT).batch(2))


def test_a_tokenizer_that_lacks_the_tokens_is_refused():
    with pytest.raises(ValueError, match="no mask token"):
        list(bert_rows(1, [9]).mask_tokens(GPT2))
    with pytest.raises(ValueError, match="sentinels"):
        list(bert_rows(1, [9]).corrupt_spans(GPT2))


def test_only_text_that_may_carry_loss_is_masked():
    row = {"input_ids": [CLS, 2000, 100, 2001, SEP, 2002, 2003, 0], "loss_mask": [1, 1, 1, 0, 1, 1, 1, 1]}
    row["attention_mask"] = [1, 1, 1, 1, 1, 1, 0, 0]
    masked = tl.from_iterable([row]).mask_tokens(BERT, rate=1).with_labels()
    assert masked[0]["labels"].tolist() == [-100, 2000, -100, -100, -100, 2002, -100, -100]


def test_a_random_id_need_not_fit_the_type_of_the_rows():
    rows = tl.from_arrays({"input_ids": np.array([[CLS, *range(110, 250), SEP]], np.uint8)})
    assert rows.mask_tokens(BERT, rate=1)[0]["input_ids"].max() > 255


def test_packed_and_cropped_text_gets_cls_and_sep():
    documents = tl.from_iterable(texts(80)).tokenize(BERT, add_special_tokens=False).cache()
    for cut, width in ((documents.pack(510, drop_last=False), 512), (documents.crop(14).pad(14, side="left"), 16)):
        before, batch = whole(cut), whole(cut.with_special_tokens(BERT).mask_tokens(BERT))
        ids = np.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])
        assert ids.shape[1] == width
        for row, mask, old in zip(ids, batch["attention_mask"], before["input_ids"], strict=True):
            assert row[mask == 1].tolist() == [CLS, *old[old != 0], SEP]
    with pytest.warns(UserWarning, match="with_special_tokens"):
        list(documents.pack(64).mask_tokens(BERT))
    with pytest.warns(UserWarning, match="add_special_tokens=False"):
        list(bert_rows(2, [3]).with_special_tokens(BERT))


@pytest.mark.parametrize("longest", [12, 300])
def test_packed_text_keeps_its_shape_and_no_span_holds_an_eos(longest):
    packed = tl.from_iterable(texts(40_000 // longest, longest)).tokenize(T5).cache().pack(568)
    before = [row["input_ids"] for row in items(packed)]
    assert longest > 12 or any(row[-1] == EOS for row in before)
    rows = items(packed.corrupt_spans(T5))
    assert {(len(row["input_ids"]), len(row["labels"]), row["labels"].count(EOS)) for row in rows} == {(512, 114, 1)}
    assert [restored(row)[0] for row in rows] == before


def test_a_documents_own_eos_is_not_doubled():
    documents = tl.from_iterable([*texts(20), {"text": ""}, {"text": "the"}]).tokenize(T5, max_length=500)
    for rows in (documents, tl.from_iterable(items(documents)), documents.pad(90).select("input_ids")):
        found = [restored(row)[0] for row in rows.corrupt_spans(T5)]
        assert found == [row["input_ids"][:-1] for row in items(documents)]


def test_rows_that_spans_do_not_suit():
    with pytest.raises(tl.DataError, match="only 100 sentinels"):
        list(tl.from_iterable([{"input_ids": [7] * 3000}]).corrupt_spans(T5))
    with pytest.raises(tl.DataError, match="boundaries=False"):
        list(bert_rows(4, [9]).pack(16, method="fit").corrupt_spans(T5))
    crowded = tl.from_iterable([{"input_ids": [2] * 40}]).corrupt_spans(T5)
    with pytest.warns(UserWarning, match="too little text"):
        assert restored(crowded[0])[0] == [2] * 40
    assert crowded.counts == {"crowded_rows": 1}


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("name", [BERT, T5])
def test_a_real_model_learns_from_the_batches(name):
    import transformers

    torch.manual_seed(0)
    documents = tl.from_iterable(texts(60))
    if name == BERT:
        rows = documents.tokenize(BERT, add_special_tokens=False).cache().pack(30).with_special_tokens(BERT)
        rows, sizes = rows.mask_tokens(BERT), {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
        model = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=1, **sizes))
    else:
        rows, sizes = documents.tokenize(T5).corrupt_spans(T5), {"d_model": 16, "d_ff": 16, "d_kv": 16, "num_heads": 1}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(num_layers=1, decoder_start_token_id=0, **sizes)
        )
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.05), []
    for batch in rows.batch(4, pad="longest").take(8).to_torch():
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]
