"""The README's job, whole, as a model-parallel script runs it. It gives the same batches under every version."""

import random
import traceback

import numpy as np
import pytest
import torch
import xxhash

import torch_loaders as tl
from tests.ranks import run_ranks
from tests.support import GPT2, items, through_json, write_jsonl
from torch_loaders import smp

WORDS = {" the": 262, " of": 286, " and": 290, " to": 284, " in": 287, " world": 995, "!": 0, " 2020": 12131}
EOS, LENGTH, BATCH = 50256, 16, 4
_rng = random.Random(0)
DOCUMENTS = [[*_rng.choices(list(WORDS)[:6], k=_rng.randrange(1, 30)), "!", " 2020"] for _ in range(60)]


def rows_of(folder):
    return tl.read_jsonl(folder / "*.jsonl.gz").map(lambda row: {"text": row["body"]}).tokenize(GPT2).cache()


def _stage(rank, folder):
    smp.install()
    import smdistributed.modelparallel.torch as library

    library.init({"pipeline_parallel_degree": 2, "ddp": True})

    def build(workers):
        rows = rows_of(folder / "absent" if library.pp_rank() else folder)
        batches = rows.pack(LENGTH).shuffle(seed=0).shard().batch(BATCH, drop_last=True)
        return batches.for_pipeline().loader(num_workers=workers)

    loader, seen = build(2), []
    for batch in loader:
        assert batch["input_ids"].dtype == torch.int64
        seen.append(batch["input_ids"].tolist())
        if len(seen) == 3:
            state = through_json(loader.state_dict())
    resumed = build(1)
    resumed.load_state_dict(state)
    assert [batch["input_ids"] for batch in items(resumed)] == seen[3:]
    library.barrier()
    library.shutdown()
    return seen


def test_from_text_to_resumed_batches_on_two_stages_of_two_replicas(tmp_path):
    for part in range(3):
        write_jsonl(tmp_path / f"{part}.jsonl.gz", [{"body": "".join(words)} for words in DOCUMENTS[part * 20 :][:20]])
    first, dummies, second, _ = np.array(run_ranks(_stage, 4, tmp_path, init=False))

    tokens = [token for words in DOCUMENTS for token in (*map(WORDS.get, words), EOS)]
    packed = np.reshape(tokens[: len(tokens) // LENGTH * LENGTH], (-1, LENGTH))
    ordered = np.stack([first, second], axis=2).reshape(-1, LENGTH)
    shuffled = [row["row"] for row in tl.from_arrays({"row": packed}).shuffle(seed=0)]
    assert len(ordered) == len(packed) // (2 * BATCH) * 2 * BATCH
    assert np.array_equal(ordered, shuffled[: len(ordered)])
    assert not dummies.any()
    assert xxhash.xxh3_64_hexdigest(ordered.astype("<i8").tobytes()) == "b6d999ce79bb0a2d"


def test_a_workers_traceback_and_the_row_are_printed(tmp_path):
    def broken_in_a_worker(row):
        return row["absent"]

    pipe = tl.read_jsonl(write_jsonl(tmp_path / "a.jsonl", [{"a": 1}])).map(broken_in_a_worker)
    with pytest.raises(KeyError) as caught:
        list(pipe.loader(num_workers=1))
    printed = "".join(traceback.format_exception(caught.value))
    assert "in broken_in_a_worker" in printed and "a.jsonl, line 1" in printed


def test_berts_objective():
    pytest.importorskip("transformers")
    bert = "google-bert/bert-base-uncased"
    text = tl.from_iterable([{"text": "the world"}]).tokenize(bert, add_special_tokens=False)
    assert text.with_special_tokens(bert).mask_tokens(bert, rate=1)[0]["labels"].tolist() == [-100, 1996, 2088, -100]
