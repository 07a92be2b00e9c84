import pytest

import torch_loaders as tl
from tests.support import documents, ids, items, write_files
from tests.transforms.references import check_resumes, streamed
from torch_loaders.transforms.tokens import by_length

KINDS = {"memory": lambda pipe: pipe, "cache": lambda pipe: pipe.cache(), "stream": streamed}
all_kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def test_the_order_never_changes():
    golden = [[1, 8], [12, 5], [6, 10, 0], [2, 7, 11, 4], [9, 13, 3]]
    assert [batch["id"] for batch in items(tl.from_iterable(documents(14)).bucket(24))] == golden


@all_kinds
@pytest.mark.parametrize(("size", "budget"), [(0, 12), (1, 12), (70, 12), (70, 13), (200, 50), (30, 10_000)])
def test_bucket_equals_the_reference(kind, size, budget):
    rows, groups = documents(size, budget), []
    for row in sorted(rows, key=lambda row: -len(row["input_ids"])):
        if groups and (len(groups[-1]) + 1) * max(len(groups[-1][0]["input_ids"]), 1) <= budget:
            groups[-1].append(row)
        else:
            groups.append([row])
    expected = [items(tl.from_iterable(group).batch(len(group), pad="longest"))[0] for group in groups]
    assert items(kind(tl.from_iterable(rows)).bucket(budget)) == expected


@all_kinds
def test_longer_targets_stay_under_the_budget_too(kind):
    rows = [{"input_ids": [1] * (1 + row % 3), "labels": [2] * (1 + row % 8)} for row in range(40)]
    batches = list(kind(tl.from_iterable(rows)).bucket(16))
    assert max(column.size for batch in batches for column in batch.values()) == 16
    assert {label for batch in batches for label in batch["labels"].ravel()} == {2, -100}


@all_kinds
@pytest.mark.parametrize("ranks", [2, 5])
def test_ranks_take_equal_steps_and_every_row_once(kind, ranks):
    buckets = kind(tl.from_iterable(documents(90))).bucket(40).with_labels().shuffle()
    by_rank = [list(buckets.shard(rank, ranks, tail="mask")) for rank in range(ranks)]
    assert len(set(map(len, by_rank))) == 1
    assert sorted(row for each in by_rank for batch in each for row in batch["id"][batch["valid"]]) == list(range(90))


@all_kinds
def test_bucket_resumes_at_every_step(kind, monkeypatch):
    monkeypatch.setattr(by_length, "STREAM_RUN", 9)
    source = kind(tl.from_iterable(documents(40)))
    check_resumes(lambda: source.bucket(30).shuffle(buffer=3).shard(0, 2))
    assert sorted(ids(source.bucket(30))) == list(range(40))


@all_kinds
def test_a_row_over_the_budget_names_its_line(kind, tmp_path):
    source = tl.read_jsonl(write_files(tmp_path, [{"input_ids": [1] * size} for size in (4, 2, 9)], [3]))
    with pytest.raises(tl.DataError, match=r"0\.jsonl, line 3: this row has 9 tokens, more than max_tokens=8"):
        list(kind(source).bucket(8))
