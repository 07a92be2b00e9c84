"""Each source as a pipe and as a model."""

import functools
import io
import json
import random
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers

import torch_loaders as tl
from tests.compositions.model import Model, is_list, named, numbered, only_if
from tests.compositions.orders import permuted
from tests.compositions.rows import FIRST_WORD, LONGEST, WORDS, Data, make_rows
from tests.media.shards import tar_of
from tests.transforms.references import files_in_turn
from torch_loaders.core.permutation import derive

KINDS = ["list", "arrays", "generator", "jsonl", "parquet", "saved"]
FILES = ("jsonl", "parquet")
INDEXED = ("list", "arrays", "saved")


class Source(NamedTuple):
    kind: str
    data: Data
    pad_id: int | None = None  # with one, the source holds text, and a tokenizer follows it
    bad_row: int | None = None  # cannot be read
    answers: tuple[str, ...] = ()  # with a pad id: the prefixes of `tokenize_completion` or `tokenize_preference`

    def rows(self):
        rows = make_rows(self.data)
        if self.pad_id is not None:
            rows = [
                {name: row[name] for name in row if name in ("input_ids", *self.kept, *self.targets)} for row in rows
            ]
        if self.pad_id is not None and self.answers:
            rows = list(map(self._answered, rows))
        if self.kind in ("arrays", "parquet"):  # tables have nulls for the keys that a row lacks
            names = {name: None for row in rows for name in row}
            rows = [{name: row.get(name) for name in names} for row in rows]
        return rows

    def _answered(self, row):
        """The first half of the tokens is the prompt. Each answer is the rest, and one or two words more."""
        ids, made = row.get("input_ids") or [], {name: row[name] for name in self.kept if name in row}
        for extra, prefix in enumerate(self.answers, 1):
            made[f"{prefix}input_ids"] = whole = [*ids[: LONGEST - 2], *[FIRST_WORD] * extra]
            made[f"{prefix}loss_mask"] = [int(at >= len(ids) // 2) for at in range(len(whole))]
        return made

    def _as_texts(self, row):
        texts = {name: row[name] for name in self.kept if name in row}
        for prefix in self.answers:
            words, cut = [f" {id}" for id in row[f"{prefix}input_ids"]], row[f"{prefix}loss_mask"].index(1)
            texts |= {"prompt": "".join(words[:cut]), prefix[:-1] or "completion": "".join(words[cut:])}
        return texts

    @property
    def kept(self):
        return ["id", *(name for name in ("embedding", "note") if name in self.data.extras)]

    @property
    def is_in_tars(self):
        """A third of the tables lie in tar shards, which have the same model: as a stream, or indexed."""
        return self.kind in ("arrays", "parquet") and self.data.seed % 3 == 0

    @property
    def targets(self):
        return ["labels"] * (self.data.labels == "targets")

    def files(self, rows):
        """Up to four, perhaps empty."""
        rng = random.Random(self.data.seed)
        cuts = sorted(rng.randint(0, len(rows)) for _ in range(rng.randrange(4)))
        return [rows[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(rows)], strict=True)]

    def model(self):
        rows = self.rows()
        only_if(rows or self.kind not in ("arrays", "parquet"))

        def read(at):
            if self.kind in INDEXED:
                return numbered(rows, at.epoch)
            if self.kind == "generator":
                return (named(row, derive("iterable"), line) for line, row in enumerate(rows))
            files = [
                [named(row, derive("file", file), line) for line, row in enumerate(some)]
                for file, some in enumerate(self.files(rows))
            ]
            if at.files_at_once:
                return files_in_turn(files, at.files_at_once, at.file_order)
            return (item for some in permuted(files, at.file_order) for item in some)

        if self.pad_id is None:
            return Model(read, self.kind in INDEXED, of_files=self.kind in FILES)
        only_if(self.data.tokens == ("",) and not self.data.padded and not self.data.gaps)
        roles = {"input_ids": ("tokens", "input_ids")} | {name: ("targets", name) for name in self.targets}
        if self.answers:
            kinds = {"input_ids": "tokens", "loss_mask": "loss_mask"}
            roles = {each + name: (kinds[name], f"{each}input_ids") for each in self.answers for name in kinds}
        return Model(read, self.kind in INDEXED, roles, self.pad_id, known_lengths=False, of_files=self.kind in FILES)

    def pipe(self, folder):
        folder, rows = folder / f"{self.kind}-{self.data.first_id}", self.rows()
        if self.pad_id is None:
            return getattr(self, f"_{self.kind}")(rows, folder)
        if self.answers:
            pipe = getattr(self, f"_{self.kind}")(list(map(self._as_texts, rows)), folder)
            step = pipe.tokenize_preference if len(self.answers) == 2 else pipe.tokenize_completion
            return step(_tokenizer(self.pad_id), keep=self.kept)
        names = {"input_ids": "text", "labels": "answer"}
        texts = [{names.get(k, k): " ".join(map(str, v)) if k in names else v for k, v in row.items()} for row in rows]
        pipe = getattr(self, f"_{self.kind}")(texts, folder)
        return pipe.tokenize(_tokenizer(self.pad_id), keep=self.kept, target="answer" if self.targets else None)

    def _typed(self, name, value):
        """Some sources hold narrow arrays in place of lists."""
        narrow = {"image": np.uint8, "embedding": np.float32, "input_ids": np.uint16, "loss_mask": np.bool_}
        if is_list(value) and name in narrow and (name == "image" or self.data.seed % 2):
            return np.array(value, narrow[name])
        return value

    def _list(self, rows, _):
        return tl.from_iterable([{name: self._typed(name, value) for name, value in row.items()} for row in rows])

    def _arrays(self, rows, folder):
        if self.is_in_tars:
            return self._tars(rows, folder, indexed=True)
        if self.data.seed % 6 == 1:
            return self._images(rows, folder)
        columns = {name: [self._typed(name, row[name]) for row in rows] for name in rows[0]}
        for name, values in columns.items():
            if len({np.shape(value) for value in values}) == 1 and not any(isinstance(x, str | None) for x in values):
                columns[name] = np.array(values) if np.size(values) else values
        return tl.from_arrays(columns)

    def _generator(self, rows, _):
        bad_row = self.bad_row

        def generate():
            reused = {}
            for number, row in enumerate(rows):
                if number == bad_row:
                    raise ZeroDivisionError("a bad row")
                reused.clear()
                reused.update(row)
                yield reused

        return tl.from_iterable(generate)

    def _jsonl(self, rows, folder):
        lines = [
            "{a bad row\n" if number == self.bad_row else json.dumps(row) + "\n" for number, row in enumerate(rows)
        ]
        return tl.read_jsonl(_written(folder, "jsonl", ["".join(some).encode() for some in self.files(lines)]))

    def _parquet(self, rows, folder):
        if self.is_in_tars:
            return self._tars(rows, folder, indexed=False)
        return tl.read_parquet(_written(folder, "parquet", _as_parquet(json.dumps(self.files(rows)))))

    def _tars(self, rows, folder, indexed):
        samples = [
            [(f"{number}.{name}.json", json.dumps(value).encode()) for name, value in row.items()]
            for number, row in enumerate(rows)
        ]
        shards = [tar_of(member for sample in some for member in sample) for some in self.files(samples)]
        names = {f"{name}.json": name for name in rows[0]}
        return tl.read_webdataset(_written(folder, "tar", shards), indexed, columns=list(names)).rename(**names)

    def _images(self, rows, folder):
        """A table as the metadata of image files, which has the model of arrays."""
        images = _written(folder / "images", "png", [b""] * len(rows))
        table = [
            {"file_name": image.name} | {f"its {name}": value for name, value in row.items()}
            for image, row in zip(images, rows, strict=True)
        ]
        path, text = folder / "images" / "metadata.jsonl", "".join(json.dumps(line) + "\n" for line in table)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
        names = {f"its {name}": name for name in rows[0]}
        return tl.read_images(images).select(*names).rename(**names)

    def _saved(self, rows, folder):
        stamp = folder.with_suffix(".json")
        if not stamp.exists() or stamp.read_text() != json.dumps(rows):
            self._list(rows, folder).save(folder, overwrite=True)
            stamp.write_text(json.dumps(rows))
        return tl.load(folder)


@functools.lru_cache(16)
def _as_parquet(text):
    files, contents = json.loads(text), []
    schema = pa.Table.from_pylist([row for rows in files for row in rows]).schema
    for rows in files:
        pq.write_table(pa.Table.from_pylist(rows, schema), content := io.BytesIO(), row_group_size=5)
        contents.append(content.getvalue())
    return contents


def _written(folder, suffix, contents):
    """Other rows replace the files in place, and the same rows leave them untouched."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.{suffix}" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        if not path.exists() or path.read_bytes() != content:
            path.write_bytes(content)
    return paths


@functools.cache
def _tokenizer(pad_id):
    """The word "17" has the id 17."""
    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(FIRST_WORD + WORDS)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_padding(pad_id=pad_id, pad_token=str(pad_id))
    return tokenizer
