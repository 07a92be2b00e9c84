import random
import re
from collections import Counter

import numpy as np
import pytest

import torch_loaders as tl
from tests.inspection.corpus import Page, write_documents
from tests.support import documents
from torch_loaders.inspection.summary import Lengths

LENGTHS = Counter(len(row["input_ids"]) for row in documents(60))
TOKENS = sum(length * count for length, count in LENGTHS.items())


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(
    "finish",
    [
        lambda pipe: pipe.pack(16, method="fit").shuffle().batch(4).to_torch(),
        lambda pipe: pipe.pack(50, drop_last=False),
        lambda pipe: pipe.pad(12).shard(0, 1).batch(7),
        lambda pipe: pipe.bucket(40),
    ],
)
def test_lengths_are_the_documents_and_padding_is_the_batches(cached, finish, tmp_path):
    source = tl.read_jsonl(write_documents(tmp_path))
    pipe = finish(source.cache() if cached else source)
    summary = pipe.summary()
    assert summary.documents == {"": ("input_ids", "tokens", LENGTHS, True)}
    positions = sum(np.prod(item["input_ids"].shape) for item in pipe)
    assert summary.padding == pytest.approx(1 - TOKENS / positions) and summary.padding > 0
    assert f"{summary.padding:.2%}" in repr(summary) and f"{TOKENS} tokens" in Page(summary._repr_html_()).text


def test_a_mix_shows_each_source_and_each_phase():
    short, long = (tl.from_iterable([{"input_ids": [1] * length}] * 9) for length in (2, 30))
    weights = [(0, {"short": 3, "long": 1}), (1000, {"long": 1})]
    summary = tl.mix({"short": short.shuffle(), "long": long}, weights).pack(8).shard(1, 2).batch(2).summary()
    assert {name: found.lengths for name, found in summary.documents.items()} == {"short": {2: 9}, "long": {30: 9}}
    assert summary.mixture == [(0, {"short": 0.75, "long": 0.25}), (1000, {"long": 1.0})]
    assert summary.padding == 0
    assert "75.0%  " + "█" * 22 in repr(summary) and "width:180px" in summary._repr_html_()


def test_large_data_is_sampled_and_says_so():
    texts = ({"id": "a", "text": "x" * (5 + number % 2)} for number in range(4000))
    rows = list(texts)
    for pipe in (tl.from_iterable(rows), tl.from_iterable(lambda: iter(rows)).repeat()):
        summary = pipe.summary()
        column, unit, lengths, complete = summary.documents[""]
        assert (column, unit, complete, summary.padding) == ("text", "characters", False, None)
        assert 900 < lengths[5] < 1100 and "a sample of 2,000 rows" in repr(summary)


def test_a_rare_length_gets_a_thin_bar():
    summary = tl.from_iterable([{"text": "a"}] * 1000 + [{"text": "abc"}]).summary()
    assert re.findall(r"width:(\w+)px", summary._repr_html_()) == ["240", "0", "1"]


def test_rows_without_lengths():
    for rows in ([], range(5)):
        assert "no text and no tokens" in repr(tl.from_iterable(rows).batch(2).summary())


def test_the_histogram_and_quantiles_agree_with_counting():
    for seed in range(200):
        rng = random.Random(seed)
        low = rng.choice([0, 1, 3, 16, 500])
        values = [low + int(2 ** rng.uniform(0, seed % 20)) - 1 for _ in range(rng.randint(1, 30))]
        lengths = Lengths()
        lengths.add(values)
        bins = lengths.histogram()
        assert [count for _, count in bins] == [sum(value in span for value in values) for span, _ in bins]
        assert sum(count for _, count in bins) == len(values) and all(span for span, _ in bins)
        for share in (0, 0.5, 0.99, 1):
            assert lengths.quantile(share) == np.quantile(values, share, method="inverted_cdf")
