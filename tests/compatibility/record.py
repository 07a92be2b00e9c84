"""Writes tests/data/ca2664e. `python -m tests.compatibility.record` runs only against the package of that commit."""

import contextlib
import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

import torch_loaders as tl
from tests.compatibility import extension, keys, orders, recipes, signatures
from tests.compatibility.common import (
    FILES,
    FROZEN,
    WORDS,
    chat_rows,
    digests,
    masked_rows,
    sentence,
    text_rows,
    token_rows,
)
from tests.support import items

TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {% if message.role == 'assistant' %}{% generation %}"
    "{{ message.content }} </s>{% endgeneration %}{% else %}{{ message.content }} </s>{% endif %} {% endfor %}"
)


def check_release():
    git = ["git", "-C", str(Path(tl.__file__).parent), "diff", "--quiet", FROZEN.name, "--", "."]
    if subprocess.run(git, timeout=60).returncode:
        sys.exit(f"The package is not that of commit {FROZEN.name}, so nothing was recorded.")


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def new(name):
    (FILES / name).parent.mkdir(parents=True, exist_ok=True)
    return FILES / name


def write_hdf5(name, **columns):
    with h5py.File(new(name), "w") as file:
        for column, values in columns.items():
            file.create_dataset(column, data=np.asarray(values, np.int32))


def write_files():
    for number, part in enumerate([slice(0, 11), slice(11, 25), slice(25, 36)]):
        rows, texts = token_rows()[part], text_rows()[part]
        ids = np.array([row["id"] for row in rows])
        new(f"jsonl/{number}.jsonl").write_bytes(lines(rows))
        new(f"gz/{number}.jsonl.gz").write_bytes(gzip.compress(lines(rows), mtime=0))
        new(f"array/{number}.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
        new(f"texts/{number}.jsonl").write_bytes(lines(texts))
        new(f"text/{number}.txt").write_text("".join(f"{n} {sentence(n)}\n" + "\n" * int(n % 3 == 0) for n in ids))
        new(f"csv/{number}.csv").write_text("id,text\n" + "".join(f'{n},"{sentence(n)}, {n}"\n' for n in ids))
        pq.write_table(pa.Table.from_pylist(rows), new(f"parquet/{number}.parquet"), row_group_size=5)
        full = [{"input_ids": row["input_ids"], "attention_mask": [1] * len(row["input_ids"])} for row in rows]
        new(f"gpt/{number}.json").write_bytes(lines(full))
        block = ids[:, None] * 10 + np.arange(10, 16)
        write_hdf5(f"hdf5/{number}.h5", id=ids, input_ids=block)
        write_hdf5(
            f"bert/{number}.h5",
            input_ids=block,
            input_mask=np.ones_like(block),
            segment_ids=block % 10 > 2,
            masked_lm_positions=[[1 + n % 2, 4 * (n % 3 > 0)] for n in ids],
            masked_lm_ids=[[500 + n, 600 * (n % 3 > 0)] for n in ids],
            next_sentence_labels=ids % 2,
        )
    new("masked.jsonl").write_bytes(lines(masked_rows()))
    new("chats.jsonl").write_bytes(lines(chat_rows()))
    np.save(new("tokens.npy"), np.arange(10, 90, dtype=np.uint16).reshape(20, 4))
    moments = (np.full(4, number, np.float16).tobytes() for number in range(14))
    records = (
        {"moments": data, "shape": [2, 2], "caption": f"Clip {n}. It is short.", "flow": n / 2}
        for n, data in enumerate(moments)
    )
    tl.write_records(FILES / "features", records, rows_per_file=8)

    special = ["<unk>", "</s>", "<pad>"]
    vocabulary = {word: number for number, word in enumerate([*special, "user", "assistant", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(new("tokenizer/tokenizer.json")))
    config = dict(zip(["unk_token", "eos_token", "pad_token"], special, strict=True))
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    new("tokenizer/tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


def write_saved():
    for number in range(2):
        fsspec.filesystem("memory").pipe(f"/chats/{number}.jsonl", lines(chat_rows()[6 * number : 6 * number + 6]))
    with contextlib.chdir(FILES):  # the manifest names the tokenizer's folder
        tl.read_jsonl("memory://chats").tokenize_chat("./tokenizer", keep=["id"]).with_labels().save(FROZEN / "saved")
    (FROZEN / "saved/.lock").unlink(missing_ok=True)


def write(name, entries):
    """An entry a line."""
    body = ",\n".join(f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in entries.items())
    (FROZEN / f"{name}.json").write_text("{\n" + body + "\n}\n")


def saved():
    pipe = tl.load(FROZEN / "saved")
    uses = {"rows": pipe, "padded": pipe.batch(5, pad="longest"), "packed": pipe.pack(32, method="fit")}
    return {name: {"items": items(each), "digests": digests(each)} for name, each in uses.items()}


def with_rests(name, make):
    seen = orders.observe(make)
    rests = {when: orders.resume(make, state) for when, state in seen["states"].items()}
    epoch = seen["epochs"][1].split()
    for when, start in {"start": 0, "middle": seen["steps"], "steps": seen["steps"]}.items():
        assert rests[when].split()[: orders.MOST - start] == epoch[start:] != [], f"{name} resumes wrongly: {when}"
    return seen | {"rests": rests}


def changed(before, steps, after):
    state = orders.state_after(before, steps)
    return {"state": state, "rest": orders.resume(after, state)}


def signatures_of(name):
    holder = signatures.owner(name)
    values = {dotted: signatures.find(holder, dotted) for dotted in signatures.public_names(name)}
    return {f"{name}:{dotted}": signatures.describe(value, dotted) for dotted, value in values.items()}


def main(scratch):
    os.environ["TORCH_LOADERS_CACHE"] = str(scratch / "cache")
    if not FILES.exists():  # other versions of the libraries would write other bytes
        write_files()
    if not (FROZEN / "saved").exists():
        write_saved()
    write("saved", saved())
    write("orders", {name: with_rests(name, make) for name, make in orders.PIPES.items()})
    write("extension", {name: with_rests(name, make) for name, make in extension.PIPES.items()})
    write("changes", {name: changed(*change) for name, change in orders.CHANGES.items()})

    seen = {name: recipes.observe_loader(make) for name, make in recipes.FEATURES.items()}
    seen |= {name: recipes.observe_pretraining(make) for name, make in recipes.PRETRAINING.items()}
    seen |= recipes.observe_causal_lm({})
    assert all(each["rest"] == each["resumed"] != "" for each in seen.values())
    write("recipes", seen)

    caches = enumerate((keys.KEPT | keys.RETIRED).items())
    write("keys", {name: keys.part_names(make, scratch / str(number)) for number, (name, make) in caches})
    write("versions", {name: keys.version_of(name) for needs in keys.NEEDS.values() for name in needs})

    write("signatures", {key: value for name in signatures.OWNERS for key, value in signatures_of(name).items()})
    write("commands", signatures.command_line())


if __name__ == "__main__":
    check_release()
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
