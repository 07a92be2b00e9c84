"""`Pipe`: the one public class. It holds the methods, and all that torch's DataLoader needs."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, NoReturn, cast

import cloudpickle
import numpy as np
import torch
from torch.utils.data import IterableDataset, IterDataPipe
from typing_extensions import Self

from .cache.build import workers_for
from .cache.node import Cache
from .cache.save import Saving
from .cache.saved_folder import saved_folder
from .core.column import is_sequence
from .core.errors import check_int
from .core.indexed import Indexed
from .core.mapped import with_stage
from .core.node import Node, all_counters
from .core.stage import Stage
from .core.state.cursor import Cursor, Worker
from .core.state.feed import Converted, Feed
from .core.state.shared_position import spawning
from .distributed.pipeline import for_pipeline
from .distributed.topology import Topology
from .frameworks.accelerate import divided_by_accelerate, note_reading_ahead
from .frameworks.arrays import ToDevice, to_numpy, to_tensors
from .frameworks.cuda.feed import copying_ahead
from .frameworks.dataloader import PipeDataPipe, before_workers_start
from .frameworks.datapipes import under_sharding_filter
from .frameworks.hints import explains_arguments, no_such_method
from .frameworks.lightning import lightning_pass
from .frameworks.loader import Loader
from .inspection.accounts import mix_report
from .inspection.display import as_html, as_text
from .inspection.find import find
from .inspection.head import Head, head
from .inspection.overview import overview
from .inspection.profile import Profile, profile
from .inspection.schema import Schema, schema
from .inspection.summary import Summary, summary
from .inspection.trace import Trace, trace
from .sagemaker.jobs import check_not_divided
from .sources.custom import CustomRows, Source
from .tokenize.chat import TokenizeAlpaca, TokenizeChat, TokenizeCompletion, TokenizePreference
from .tokenize.framing import WithSpecialTokens
from .tokenize.masking import MaskTokens
from .tokenize.spans import CorruptSpans
from .tokenize.stage import Tokenize
from .transforms import batch, limit, repeat, shard, shuffle
from .transforms.apply import Apply
from .transforms.buckets import bucket
from .transforms.custom import Transform
from .transforms.flat_map import Filter, FlatMap
from .transforms.map import Convert, MapBatches
from .transforms.resample import resample
from .transforms.select import Rename, Select
from .transforms.split import split
from .transforms.split_by import split_by
from .transforms.tokens import pack
from .transforms.tokens.crop import Crop
from .transforms.tokens.labels import DecoderInputs
from .transforms.tokens.pad import Pad
from .transforms.tokens.padding_free import padding_free, with_labels
from .transforms.tokens.shard_sequence import shard_sequence
from .transforms.where import where
from .workers.info import current_worker, topology_for_workers
from .workers.open_passes import OpenPasses
from .workers.parallel_map import parallel_map
from .workers.prefetch import prefetch
from .workers.user_steps import Options, user_map, user_random_map, user_transform

Folder = str | os.PathLike[str]


class Pipe(IterableDataset[Any]):
    """Rows or batches in an order that depends only on the data, the seed and the epoch.

    Get one from a source, such as `read_jsonl`. Each transform returns a new pipe and opens no file. A pipe is either
    indexed (it has `len` and `[i]`) or a stream; `cache()` turns a stream into an indexed pipe.

    >>> numbers = tl.from_iterable(range(5))
    >>> [batch.tolist() for batch in numbers.batch(2)]
    [[0, 1], [2, 3], [4]]
    >>> numbers[1], list(numbers[1:3])
    (1, [1, 2])
    """

    def __init__(
        self, source: Source | Node | Feed, cursor: Cursor | None = None, topology: Topology | None = None
    ) -> None:
        if not isinstance(source, Source | Node | Feed):
            raise TypeError(f"Pipe() needs an extend.Source, not {source!r:.60}; for a Format use its pipe(paths)")
        source = CustomRows(source) if isinstance(source, Source) else source
        self._feed = source if isinstance(source, Feed) else Feed(source)
        self._cursor = cursor or Cursor()
        self._parent_topology = topology
        self._warned_unsharded = self._has_listed = False
        self._passes = OpenPasses()

    # Transforms of rows

    @explains_arguments
    def map(
        self,
        fn: Callable[[Any], Any],
        on_error: str = "raise",
        *,
        max_failed: float = 0.25,
        workers: int = 0,
        processes: bool = False,
    ) -> Pipe:
        """Replace each item by `fn(item)`. With `workers`, that many threads or processes call it, in order.

        If `fn` raises, `on_error="replace"` gives it another row of an indexed pipe, chosen by seed, epoch and row, so
        that ranks keep equal steps. `"skip"` leaves the row out, goes before `shard`, and gives a stream. Both log and
        count the row, and raise once more than the share `max_failed` of the latest rows fail.

        >>> list(tl.from_iterable([1, 2]).map(lambda x: 10 * x))
        [10, 20]
        >>> list(tl.from_iterable([0, 2]).map(lambda x: 1 / x, on_error="replace"))
        [0.5, 0.5]
        """
        return self._then(user_map, fn, Options(on_error, max_failed, workers, processes))

    @explains_arguments
    def map_batches(
        self, fn: Callable[[Any], Any], *, batch_size: int | None = None, workers: int = 0, processes: bool = False
    ) -> Pipe:
        """Like `map`, for many rows at once: a dict of columns in, a dict of columns of the same length out.

        With `batch_size`, a pass gives `fn` that many rows, but at the end of the pipe or of a cache's part. Which rows
        come together is not fixed, so each result must depend on its own row alone.

        >>> tl.from_arrays({"x": [1, 2]}).map_batches(lambda columns: {"y": columns["x"] + 1})[1]
        {'y': 3}
        """
        return self._then(parallel_map, MapBatches(fn, batch_size), workers, processes)

    def random_map(
        self,
        fn: Callable[[Any, np.random.Generator], Any],
        seed: int = 0,
        *,
        on_error: str = "raise",
        max_failed: float = 0.25,
        workers: int = 0,
        processes: bool = False,
    ) -> Pipe:
        """Like `map`, by `fn(item, rng)`, with a generator derived from `seed`, the epoch and the global row.

        >>> noisy = tl.from_iterable([0.0]).random_map(lambda x, rng: x + rng.normal())
        >>> noisy[0] == noisy[0]
        True
        """
        return self._then(user_random_map, fn, seed, Options(on_error, max_failed, workers, processes))

    @explains_arguments
    def filter(self, fn: Callable[[Any], Any]) -> Pipe:
        """Keep the items for which `fn` is true. The result is a stream.

        >>> list(tl.from_iterable(range(5)).filter(lambda x: x % 2))
        [1, 3]
        """
        return self._then(Filter, fn)

    def where(self, fn: Callable[[dict[str, Any]], Any], columns: str | Iterable[str]) -> Pipe:
        """Keep the rows for which `fn`, given a dict of `columns` as arrays of many rows, returns true.

        An indexed pipe stays indexed and is not copied: those columns are read once, and a state holds a digest of the
        rows kept. How many rows come together is not fixed, so each result must depend on its own row alone.

        >>> len(tl.from_arrays({"score": [0.2, 0.9, 0.7]}).where(lambda rows: rows["score"] > 0.5, ["score"]))
        2
        """
        return self._then(where, fn, columns)

    @explains_arguments
    def flat_map(self, fn: Callable[[Any], Iterable[Any]]) -> Pipe:
        """Replace each item by the items of `fn(item)`, which are made as they are needed. The result is a stream.

        >>> list(tl.from_iterable(["a b", "c"]).flat_map(str.split))
        ['a', 'b', 'c']
        """
        return self._then(FlatMap, fn)

    def apply(self, fn: Callable[[Iterator[Any]], Iterable[Any]]) -> Pipe:
        """Your own stage: an iterator in, an iterator out. A resume runs it again from the start of the pass.

        >>> list(tl.from_iterable(["a", "c"]).apply(enumerate))
        [(0, 'a'), (1, 'c')]
        """
        return self._then(Apply, fn)

    def then(
        self,
        step: Transform | Stage | Callable[[Pipe], Pipe],
        *,
        on_error: str = "raise",
        max_failed: float = 0.25,
        workers: int = 0,
        processes: bool = False,
    ) -> Pipe:
        """Add a step of your own: an `extend.Transform`, or any function from a pipe to a pipe.

        The options are those of `map`, for a transform. Only its `RowError`s count as bad rows.

        >>> list(tl.from_iterable(range(9)).then(lambda pipe: pipe.skip(2).take(2)))
        [2, 3]
        """
        if isinstance(step, Transform):
            return self._then(user_transform, step, Options(on_error, max_failed, workers, processes))
        if on_error != "raise" or workers or processes:
            raise TypeError("then() takes on_error=, workers= and processes= only with a Transform()")
        if isinstance(step, Stage):
            return self._staged(step)
        if isinstance(step, type) or not callable(step) or not isinstance(result := step(self), Pipe):
            raise TypeError(
                f"then() needs a Transform() or a function from a pipe to a pipe, not {step!r}; for rows use map()"
            )
        return result

    def select(self, *columns: str) -> Pipe:
        """Keep these columns only.

        >>> tl.from_arrays({"x": [1], "y": [2]}).select("y")[0]
        {'y': 2}
        """
        return self._staged(Select(columns))

    def rename(self, /, **names: str) -> Pipe:
        """Rename columns. Each keeps its role, unless its new name is a conventional one such as `labels`.

        >>> tl.from_arrays({"x": [1]}).rename(x="y")[0]
        {'y': 1}
        """
        return self._staged(Rename(names))

    @explains_arguments
    def decode_images(
        self,
        column: str | list[str] = "image",
        size: int | Sequence[int] | str | None = None,
        crop: str | None = "center",
        flip: bool = False,
        seed: int = 0,
        on_error: str = "raise",
        *,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
        draft: bool = True,
        max_pixels: int = 80_000_000,
        max_failed: float = 0.25,
        workers: int = 0,
        processes: bool = False,
    ) -> Pipe:
        """Turn paths, bytes or pixels into upright RGB `uint8` arrays, height by width by 3.

        `size` is a side, (height, width), or a column that holds one. `crop` is "center", "random" (within `scale` and
        `ratio`) or None. Crops and flips depend on `seed`, the epoch and the row alone. `on_error` is as for `map`.
        With `draft`, a large image is decoded at a reduced size, which is quicker and changes the pixels slightly.
        A list of columns shares each row's crop and flip.

        >>> photos = tl.from_iterable([{"image": np.zeros((30, 40), np.uint8)}])
        >>> photos.decode_images(size=(6, 8))[0]["image"].shape
        (6, 8, 3)
        """
        from .media.decode import DecodeImages, DecodeTogether

        options = size, crop, flip, seed, scale, ratio, interpolation, draft, max_pixels
        if isinstance(column, list):
            step: Transform = DecodeTogether([DecodeImages(each, *options) for each in column])
        else:
            step = DecodeImages(column, *options)
        return self.then(step, on_error=on_error, max_failed=max_failed, workers=workers, processes=processes)

    def aspect_buckets(self, sizes: int | Iterable[Sequence[int]] | None = None, *, column: str = "image") -> Pipe:
        """Add the column `size`: the (height, width) among `sizes` whose shape is nearest to the image's.

        A number stands for sizes of about its square in area; the default is 512. The shape is taken from the columns
        `width` and `height`, or else from the image's header. Follow it with `bucket(size=n, by="size")`.

        >>> tl.from_arrays({"width": [1600], "height": [1200]}).aspect_buckets()[0]["size"].tolist()
        [448, 576]
        """
        from .media.aspect import AspectBuckets

        return self.then(AspectBuckets(sizes, column))

    @explains_arguments
    def tokenize(
        self,
        tokenizer: Any,
        column: str = "text",
        *,
        eos: str | bool | int | None = "auto",
        max_length: int | None = None,
        output: str = "input_ids",
        keep: str | Iterable[str] = (),
        pair: str | None = None,
        target: str | None = None,
        backend: str = "auto",
        add_special_tokens: bool = True,
    ) -> Pipe:
        """Turn text into exactly the ids that the transformers tokenizer (a name, a folder or an object) gives.

        `eos="auto"` appends the EOS id where the tokenizer has one and the row does not end in it. With
        `add_special_tokens=False` nothing is added to the text, unless `eos` insists. Columns not in `keep` are
        dropped. `pair` names a second text column, and `target` one that becomes `labels`. `backend="reference"`
        uses the tokenizer's own call in place of the fastest exact back end.

        >>> tl.from_iterable([{"text": "Hello"}]).tokenize("openai-community/gpt2")[0]
        {'input_ids': array([15496, 50256])}
        """
        options: dict[str, Any] = {"eos": eos, "max_length": max_length, "output": output, "keep": keep}
        options |= {"pair": pair, "target": target, "backend": backend, "add_special_tokens": add_special_tokens}
        return self._staged(Tokenize(tokenizer, column, **options))

    def tokenize_chat(
        self,
        tokenizer: Any,
        column: str = "messages",
        *,
        max_length: int | None = None,
        keep: str | Iterable[str] = (),
        chat_template: str | None = None,
        tools: str | None = "tools",
        train_on: str = "assistant",
        add_generation_prompt: bool = False,
        template_options: Mapping[str, Any] | None = None,
    ) -> Pipe:
        """Turn conversations into `input_ids`, by the chat template, and a `loss_mask` of the assistant's turns.

        Messages may be in transformers', OpenAI's or ShareGPT's spelling, and `tools` names the column of tool
        definitions. `train_on` is also `"last"` or `"all"`. A text that the template loses is an error.

        >>> chats = tl.from_iterable([{"messages": [{"role": "assistant", "content": "Hi"}]}])
        >>> template = "{% generation %}{{ messages[0].content }}{% endgeneration %}"
        >>> chats.tokenize_chat("openai-community/gpt2", chat_template=template)[0]
        {'input_ids': array([17250]), 'loss_mask': array([1])}
        """
        shared = (max_length, keep, chat_template, tools, template_options)
        return self._staged(TokenizeChat(tokenizer, column, *shared, train_on, add_generation_prompt))

    def tokenize_completion(
        self,
        tokenizer: Any,
        prompt: str = "prompt",
        completion: str = "completion",
        *,
        max_length: int | None = None,
        keep: str | Iterable[str] = (),
        chat_template: str | None = None,
        tools: str | None = "tools",
        template_options: Mapping[str, Any] | None = None,
    ) -> Pipe:
        """Turn a prompt and its completion, as text or messages, into `input_ids` and a `loss_mask` of the completion.

        The rows are those that TRL's `SFTTrainer` prepares: a text ends with the EOS token.

        >>> rows = tl.from_iterable([{"prompt": "Hello", "completion": " world"}])
        >>> rows.tokenize_completion("openai-community/gpt2")[0]
        {'input_ids': array([15496,   995, 50256]), 'loss_mask': array([0, 1, 1])}
        """
        shared = (max_length, keep, chat_template, tools, template_options)
        return self._staged(TokenizeCompletion(tokenizer, prompt, completion, *shared))

    def tokenize_alpaca(
        self,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        keep: str | Iterable[str] = (),
        chat_template: str | None = None,
        tools: str | None = "tools",
        template_options: Mapping[str, Any] | None = None,
    ) -> Pipe:
        """Turn `instruction`, `input` and `output` into `input_ids` and a `loss_mask` of the output.

        `system` and `history` join the prompt. A tokenizer without a chat template gets Alpaca's own prompt.

        >>> rows = tl.from_iterable([{"instruction": "Greet me.", "output": "Hello"}])
        >>> row = rows.tokenize_alpaca("openai-community/gpt2")[0]
        >>> row["input_ids"][row["loss_mask"] == 1]
        array([15496, 50256])
        """
        return self._staged(TokenizeAlpaca(tokenizer, max_length, keep, chat_template, tools, template_options))

    def tokenize_preference(
        self,
        tokenizer: Any,
        prompt: str = "prompt",
        chosen: str = "chosen",
        rejected: str = "rejected",
        *,
        max_length: int | None = None,
        keep: str | Iterable[str] = (),
        chat_template: str | None = None,
        tools: str | None = "tools",
        template_options: Mapping[str, Any] | None = None,
    ) -> Pipe:
        """Turn a pair into `chosen_input_ids` and `rejected_input_ids`, each with a loss mask of its answer.

        Both begin with the prompt, which without such a column is their common start, as in TRL's `DPOTrainer`.

        >>> rows = tl.from_iterable([{"chosen": "Say yes", "rejected": "Say no"}])
        >>> row = rows.tokenize_preference("openai-community/gpt2")[0]
        >>> row["rejected_input_ids"], row["rejected_loss_mask"]
        (array([25515,   645, 50256]), array([0, 1, 1]))
        """
        shared = (max_length, keep, chat_template, tools, template_options)
        return self._staged(TokenizePreference(tokenizer, prompt, chosen, rejected, *shared))

    def crop(self, length: int, seed: int = 0, *, columns: Sequence[str] | None = None) -> Pipe:
        """Cut longer tokens to a random window, new in each epoch, and the columns beside them to the same one.

        Other columns stay whole. `columns` names the tokens and what runs beside them, where the usual rule errs.

        >>> tl.from_iterable([{"input_ids": [1, 2, 3, 4]}]).crop(2)[0]["input_ids"].shape
        (2,)
        """
        return self._staged(Crop(length, seed, columns))

    def pad(
        self,
        length: int,
        values: float | Mapping[str, float] | None = None,
        *,
        columns: Sequence[str] | None = None,
        side: str = "right",
    ) -> Pipe:
        """Fill each sequence group (or just `columns`) up to `length`, and give each group of tokens a mask.

        Tokens get the tokenizer's pad id where it is known, labels -100, and all else 0; `values` is another pad id,
        or a value for each column. An image or an embedding is left as it is. A longer row is an error.
        `side="left"` suits generation; a decoder's targets are always padded on the right.

        >>> tl.from_iterable([{"input_ids": [7, 8]}]).pad(3)[0]
        {'input_ids': array([7, 8, 0]), 'attention_mask': array([1, 1, 0])}
        """
        return self._staged(Pad(length, values, columns, side))

    def with_labels(self, shift: bool = False, *, columns: Sequence[str] | None = None) -> Pipe:
        """Add `labels`: -100 on padding, where a loss mask is 0, on rows not `valid`, at segment starts.

        Labels that a row has already are kept, and masked in the same way. `columns` is as for `crop`.
        They are unshifted, as transformers expects. With `shift`, a row loses its last token and each label is the
        token after its input, for a loop that shifts nothing itself.

        >>> tl.from_iterable([{"input_ids": [7, 8], "loss_mask": [0, 1]}]).with_labels()[0]["labels"].tolist()
        [-100, 8]
        >>> tl.from_iterable([{"input_ids": [7, 8, 9]}]).with_labels(shift=True)[0]
        {'input_ids': array([7, 8]), 'labels': array([8, 9])}
        """
        return self._then(with_labels, columns, shift)

    def shard_sequence(self, *, topology: Topology | None = None, columns: Sequence[str] | None = None) -> Pipe:
        """This context rank's share of each row: of 2n equal chunks, rank r of n gets chunk r and the r-th from last.

        Labels must be shifted. `position_ids` are those of the whole row. After `padding_free`, each document is
        padded and divided by itself. The rank is that of `topology`, or of `Topology.current()` at the time of reading.

        >>> rows = tl.from_iterable([{"input_ids": list(range(9))}]).with_labels(shift=True)
        >>> rows.shard_sequence(topology=tl.Topology(context_rank=0, context_size=2))[0]["input_ids"]
        array([0, 1, 6, 7])
        """
        return self._then(shard_sequence, topology, columns)

    def with_decoder_inputs(self, start_id: int, pad_id: int | None = None) -> Pipe:
        """Add `decoder_input_ids`, the `labels` moved right behind `start_id`, and `decoder_attention_mask`.

        >>> tl.from_iterable([{"labels": [7, 8]}]).with_decoder_inputs(1)[0]["decoder_input_ids"].tolist()
        [1, 7]
        """
        return self._staged(DecoderInputs(start_id, pad_id))

    def with_special_tokens(self, tokenizer: Any) -> Pipe:
        """Put around each row what the tokenizer puts around a text, such as [CLS] and [SEP], after `pack` or `crop`.

        >>> tl.from_iterable([{"input_ids": [7, 8]}]).with_special_tokens("google-bert/bert-base-uncased")[0]
        {'input_ids': array([101,   7,   8, 102])}
        """
        return self._staged(WithSpecialTokens(tokenizer))

    def mask_tokens(self, tokenizer: Any, rate: float = 0.15, seed: int = 0) -> Pipe:
        """BERT's objective: each token is chosen with probability `rate`, and `labels` are -100 but for those.

        Of the chosen, 80% become the mask token and 10% a random one. Special tokens, padding and rows that are not
        `valid` are never chosen. The draws depend on the seed, the epoch and the row alone.

        >>> bert = "google-bert/bert-base-uncased"
        >>> tl.from_iterable([{"text": "a b"}]).tokenize(bert).mask_tokens(bert, rate=1)[0]["labels"].tolist()
        [-100, 1037, 1038, -100]
        """
        return self._then(batch.with_row_stage, MaskTokens(tokenizer, rate, seed))

    def corrupt_spans(self, tokenizer: Any, rate: float = 0.15, span: float = 3, seed: int = 0) -> Pipe:
        """T5's objective: `rate` of the tokens, in spans of mean length `span`, become sentinels, and `labels`.

        Rows of one length stay of one length. The draws depend on the seed, the epoch and the row alone.

        >>> row = tl.from_iterable([{"input_ids": [7] * 568}]).corrupt_spans("google-t5/t5-small")[0]
        >>> len(row["input_ids"]), len(row["labels"])
        (512, 114)
        """
        return self._then(batch.with_row_stage, CorruptSpans(tokenizer, rate, span, seed))

    # Transforms of the order

    @explains_arguments
    def cache(
        self,
        directory: Folder | None = None,
        version: Any = None,
        *,
        workers: int | None = None,
        processes: bool | None = None,
        rows_per_part: int | None = None,
    ) -> Pipe:
        """The same rows as an indexed pipe, built on first use and memory-mapped from then on.

        It is built again when the files, the steps or `version` change. `directory` defaults to
        `$TORCH_LOADERS_CACHE`, else your cache folder. The build uses all cores, or `workers`. Your own functions run
        on one, unless `processes=True` lets them run in other processes; False starts none.
        An indexed source is built in parts of at most `rows_per_part` of its rows, which outlast an interrupt.

        >>> len(tl.from_iterable(range(5)).filter(lambda x: x % 2).cache())
        2
        """
        return self._then(Cache, directory, version, workers, processes, rows_per_part)

    def save(
        self,
        directory: Folder,
        *,
        overwrite: bool = False,
        append: bool = False,
        workers: int | None = None,
        processes: bool | None = None,
        executor: Executor | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Write this epoch's rows, now, to a folder or URL that `load` opens and that needs no source files.

        `executor`, such as a Dask client's, builds the parts; else `workers` and `processes` are as for `cache`. After
        a failure, another run does only what is missing. `append` adds the rows of new files after the saved ones.

        >>> tl.from_iterable(range(3)).save("numbers")
        >>> list(tl.load("numbers"))
        [0, 1, 2]
        """
        node = self._node_for_transform()[0].current(relist=True)
        folder, builders = saved_folder(directory, storage_options), workers_for(node, workers, processes, executor)
        Saving(node, folder, builders, epoch=self.epoch, overwrite=overwrite, append=append).run()

    @explains_arguments
    def shuffle(
        self, seed: int = 0, *, buffer: int | None = None, window: int | None = None, files: int | None = None
    ) -> Pipe:
        """A new order in each epoch.

        An indexed pipe is permuted whole; with `window`, that many rows at a time, which keeps reads local. A stream
        permutes its files, then each run of `buffer` rows (10,000 by default). With `files`, it reads that many
        files at once, a row from each in turn, so that each run draws on all of them.

        >>> sorted(tl.from_iterable(range(4)).shuffle(42))
        [0, 1, 2, 3]
        """
        return self._then(shuffle.shuffle, seed, buffer, window, files)

    def reorder(self, indices: Sequence[int] | np.ndarray[Any, Any] | Callable[[int], Any]) -> Pipe:
        """The rows in an order from outside: an array of row numbers, or a function from the epoch to one.

        >>> list(tl.from_iterable([10, 11, 12]).reorder([2, 0]))
        [12, 10]
        """
        return self._then(shuffle.Reorder, indices)

    def resample(
        self, weights: str | Sequence[float] | np.ndarray[Any, Any], size: int | None = None, *, seed: int = 0
    ) -> Pipe:
        """`size` rows an epoch, by default as many as there are, drawn anew in each epoch, with replacement.

        `weights` is a number for each row, or the name of a column of them. A row drawn twice is augmented twice.

        >>> list(tl.from_iterable([10, 11, 12]).resample([0, 1, 0], size=2))
        [11, 11]
        """
        return self._then(resample, weights, size, seed)

    @explains_arguments
    def repeat(self, times: int | None = None) -> Pipe:
        """One epoch after another, `times` of them or without end.

        >>> list(tl.from_iterable([1, 2]).repeat(2))
        [1, 2, 1, 2]
        """
        return self._then(repeat.repeat, times)

    def take(self, n: int) -> Pipe:
        """The first `n` items.

        >>> list(tl.from_iterable(range(5)).take(2))
        [0, 1]
        """
        return self._then(limit.take, n)

    def skip(self, n: int) -> Pipe:
        """All but the first `n` items.

        >>> list(tl.from_iterable(range(5)).skip(3))
        [3, 4]
        """
        return self._then(limit.skip, n)

    def pack(
        self,
        length: int,
        overlap: int = 0,
        *,
        method: str = "concat",
        boundaries: bool | None = None,
        drop_last: bool = True,
        overflow: str = "split",
        columns: Sequence[str] | None = None,
    ) -> Pipe:
        """Rows of exactly `length` tokens, in every per-token column; other columns are dropped.

        `"concat"` cuts the documents, end to end, into rows; with `drop_last=False` the last one is padded.
        Each row begins with the last `overlap` tokens of the row before it.
        `"fit"` splits no document that fits a row, and pads the rows; a longer one is `"split"`, cut (`"truncate"`),
        left out (`"drop"`) or an error (`"raise"`), as `overflow` says, and counted in `counts`.
        `boundaries`, on by default for `"fit"`, adds `position_ids` and `segment_ids` (from 1; 0 is padding).

        Labels and masks are never dropped unasked. `columns` is as for `crop`.

        >>> [row["input_ids"].tolist() for row in tl.from_iterable([{"input_ids": [1, 2, 3]}] * 2).pack(2)]
        [[1, 2], [3, 1], [2, 3]]
        """
        return self._then(pack.pack, length, method, boundaries, drop_last, overflow, columns, overlap)

    def bucket(
        self,
        max_tokens: float | None = None,
        *,
        size: int | None = None,
        by: str | Sequence[str] | None = None,
        cost: str | None = None,
        drop_last: bool = False,
        columns: Sequence[str] | None = None,
    ) -> Pipe:
        """Batches of rows that are alike, with their sequences padded. Shard after it, which deals whole batches.

        `bucket(max_tokens)` joins rows of similar lengths, so that the longest times their number is within that
        budget; shuffle after it. `cost` names a column to count in place of tokens, `size` is the most rows of a
        batch, and all rows of a batch are equal in the columns `by`. With any of those a shuffle may come first, and
        gives the batches new members in each epoch. Each bucket's remainder is a short batch, unless `drop_last`.

        >>> rows = tl.from_iterable([{"input_ids": [1] * length} for length in (1, 4, 2)])
        >>> [batch["input_ids"].shape for batch in rows.bucket(4)]
        [(1, 4), (2, 2)]
        >>> [batch["x"].tolist() for batch in tl.from_arrays({"x": [7, 8, 7, 7]}).bucket(size=2, by="x")]
        [[7, 7], [8], [7]]
        """
        return self._then(bucket, max_tokens, size, by, cost, drop_last, columns)

    def split(self, *, seed: int = 0, **fractions: float) -> dict[str, Pipe]:
        """Parts that never overlap and together hold every row, in its order: `split(train=0.9, validation=0.1)`.

        >>> {name: len(part) for name, part in tl.from_iterable(range(10)).split(a=0.8, b=0.2).items()}
        {'a': 8, 'b': 2}
        """
        parts = split(self._node_for_transform()[0], seed, fractions)
        return {name: self._then(lambda _, part: part, part) for name, part in parts.items()}

    def split_by(self, column: str, *, seed: int = 0, **fractions: float) -> dict[str, Pipe]:
        """Like `split`, by a hash of `column`: a value keeps its part whatever the files, filters and order.

        The sizes are approximate. An indexed pipe stays indexed.

        >>> parts = tl.from_arrays({"url": ["a", "b", "a"]}).split_by("url", train=0.5, test=0.5)
        >>> sorted([row["url"] for row in part].count("a") for part in parts.values())
        [0, 2]
        """
        parts = split_by(self._node_for_transform()[0], column, seed, fractions)
        return {name: self._then(lambda _, part: part, part) for name, part in parts.items()}

    @explains_arguments
    def shard(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        tail: str = "drop",
        by: str = "row",
        topology: Topology | None = None,
    ) -> Pipe:
        """This rank's rows; with no arguments, as `Topology.current()` says at the time of reading.

        `tail` is what becomes of the rows that do not fill a last turn: `"drop"` them, `"wrap"` around to the first
        rows, `"mask"` (wrap, and add a boolean column `valid`), or let the ranks end `"uneven"`.

        >>> list(tl.from_iterable(range(5)).shard(1, 2))
        [1, 3]
        """
        if rank is None and world_size is None and topology is None:
            check_not_divided(self._feed.node)
        return self._then(shard.shard, rank, world_size, tail, by, topology)

    @explains_arguments
    def batch(
        self,
        size: int | Sequence[tuple[int, int]],
        drop_last: bool = False,
        *,
        pad: str | None = None,
        columns: Sequence[str] | None = None,
        pad_side: str = "right",
    ) -> Pipe:
        """Dicts of arrays with a leading axis of `size` rows.

        Rows of unequal length need `pad="longest"`, which pads as `pad` does: on `pad_side`, and all or `columns`.
        A list of `(first_row, size)` is a ramp: a step has the size that holds at its first row, counted over all ranks
        from the start of the pass. Put `repeat` and `shard` before it.

        >>> tl.from_arrays({"x": [1, 2, 3]}).batch(2)[0]
        {'x': array([1, 2])}
        """
        return self._then(batch.batch, size, drop_last, pad, columns, pad_side)

    @explains_arguments
    def collate(self, fn: Callable[[list[Any]], Any]) -> Pipe:
        """Make each batch by calling `fn` on its list of rows.

        >>> list(tl.from_iterable(range(4)).batch(2).collate(sum))
        [1, 5]
        """
        return self._then(batch.collate, fn)

    def padding_free(self, *, columns: Sequence[str] | None = None) -> Pipe:
        """Each batch as one row `[1, T]` of its documents, without padding, as transformers' flash attention takes it.

        It adds `position_ids`, `seq_idx`, `cu_seq_lens_q/k` and `max_length_q/k`, and sets each document's first label
        to -100. Packed rows keep their inner boundaries. `columns` is as for `crop`.

        >>> batch = tl.from_iterable([{"input_ids": [7, 8]}, {"input_ids": [9]}]).batch(2).padding_free()[0]
        >>> batch["position_ids"].tolist(), batch["cu_seq_lens_q"].tolist()
        ([[0, 1, 0]], [0, 2, 3])
        """
        return self._then(padding_free, columns)

    def unbatch(self) -> Pipe:
        """The rows of the batches.

        >>> list(tl.from_iterable(range(3)).batch(2).unbatch())
        [0, 1, 2]
        """
        return self._then(batch.unbatch)

    # Delivery: these share the epoch and the position of the pipe that they wrap

    @explains_arguments
    def prefetch(self, depth: int = 4, workers: int = 1, processes: bool = False) -> Pipe:
        """Make up to `depth` items ahead, in threads or processes. The order never depends on `workers`.

        >>> list(tl.from_iterable(range(3)).prefetch(workers=2))
        [0, 1, 2]
        """
        return self._delivered(prefetch(self._feed, depth, workers, processes))

    def loader(self, **options: Any) -> Loader:
        """A `DataLoader` with these options, and with `set_epoch` and an exact state under any number of workers.

        >>> list(tl.from_iterable(range(4)).batch(2).loader())
        [tensor([0, 1]), tensor([2, 3])]
        """
        return Loader(self, options)

    def to_numpy(self) -> Pipe:
        """Items whose tensors are numpy arrays."""
        return self._delivered(Converted(self._feed, to_numpy, "to_numpy()"))

    def to_torch(self, device: torch.device | str | int | None = None) -> Pipe:
        """Items whose arrays are tensors. Copies to a GPU are pinned, and run ahead of your loop on a side stream.

        `"cuda"` is the device that is current where a pass begins. An item is ready for the stream that asks for it.

        >>> tl.from_arrays({"x": [[1, 2]]}).to_torch()[0]
        {'x': tensor([1, 2])}
        """
        if device is None or torch.device(device).type == "cpu":
            return self._delivered(Converted(self._feed, to_tensors, "to_torch()"))
        return self._delivered(
            Converted(self._feed, ToDevice(torch.device(device)), f"to_torch({str(device)!r})", True)
        )

    def to_jax(self, sharding: Any = None) -> Pipe:
        """Items whose arrays are `jax.Array`s, transferred a step ahead.

        `sharding` is a `Sharding`, a device, or a dict of those by column. Across JAX processes, a bare `shard()`
        upstream reads the rows that it asks for.
        """
        from .frameworks.jax.feed import to_jax

        return self._delivered(to_jax(self._feed, sharding))

    def for_pipeline(self, stages: str = "first", *, topology: Topology | None = None) -> Pipe:
        """Every rank calls this. The first pipeline stage (with `"ends"`, the last too) keeps the data.

        The others get blank items of the same number, layout and state, and open no file. An error on any rank is
        raised on all.
        """
        return self._delivered(for_pipeline(self._current(), stages, topology))

    def as_datapipe(self) -> IterDataPipe[Any]:
        """A real `IterDataPipe`, for torch's own datapipe stages."""
        return PipeDataPipe(self)

    def to_huggingface(self, *, streaming: bool = False) -> Any:
        """For any trainer: this epoch's rows as a `datasets.Dataset`, in memory. Leave out `shard` and `batch`.

        A stream or an endless pipe, or with `streaming` any pipe, gives an `IterableDataset` that follows `set_epoch`.

        >>> tl.from_arrays({"x": [1, 2]}).to_huggingface()[1]
        {'x': 2}
        """
        from .frameworks.to_datasets import to_huggingface

        return to_huggingface(self._current(new_pass=True).node, self.epoch, streaming, Pipe(self._feed))

    # Epoch and position

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass, also in persistent workers. Another epoch drops a loaded state."""
        divided_by_accelerate(self._feed.node)  # accelerate calls this on every rank, so all of them raise
        self._cursor.set_epoch(self._feed.node, check_int("epoch", epoch))

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """As JSON, the position of the pass that last delivered an item, or that after its first `steps` items.

        It warns if an older pass is still open. It never communicates with other ranks.

        >>> pipe, resumed = (tl.from_iterable(range(3)) for _ in range(2))
        >>> next(iter(pipe))
        0
        >>> resumed.load_state_dict(pipe.state_dict())
        >>> list(resumed)
        [1, 2]
        """
        return self._cursor.state(
            self._current(), steps if steps is None else check_int("steps", steps), self._worker()
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set the epoch, and start at the saved position until a pass has delivered its last item."""
        self._cursor.load(self._current(new_pass=True).node, state)

    def advance(self, steps: int) -> None:
        """Move the position on by `steps` items, as if your loop had received them; past an epoch's end, into the next.

        An open pass goes on from there, as does the next one. An indexed pipe reads nothing; a stream reads them all.

        >>> pipe = tl.from_iterable(range(5))
        >>> pipe.advance(3)
        >>> list(pipe)
        [3, 4]
        """
        self._cursor.advance(self._current(), check_int("steps", steps))

    @property
    def counts(self) -> dict[str, int]:
        """What was skipped, dropped, repaired or cut so far, by kind. It includes what this pipe's own workers did."""
        return dict(sum(all_counters(self._feed.node), Counter[str]()))

    def mix_report(self, steps: int | None = None) -> dict[str, dict[str, Any]]:
        """For each source of a mix: the `rows`, `share` and `epochs` used up to `steps` items past the start.

        Rows of tokens add `tokens` and `token_share`. `estimated` is true if a figure rests on a sample.
        """
        return mix_report(self._current().node, self._cursor.start, steps)

    def close(self) -> None:
        """End this pipe's passes, with their threads and workers, and no other pipe's. It can be iterated again."""
        self._passes.close()
        self._feed.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Looking inside: none of these moves the position

    def head(self, n: int = 5) -> Head:
        """The first `n` items of the next pass, in a list that prints as decoded text."""
        return head(self._current(new_pass=True), self._cursor, n)

    def trace(
        self,
        step: int | range | None = None,
        *,
        row: int | None = None,
        rank: int | str | None = None,
        world_size: int | None = None,
        epoch: int | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> Trace:
        """The file, line and token range behind each row of item `step` (from 0), or of `row` before shard and batch.

        It is this rank's step, unless `rank` is another or `"all"`; `world_size` alone gives all ranks of such a run.
        Steps count from the start of `epoch`, by default this one, or from the checkpoint `state`.

        >>> tl.read_text("notes.txt").cache().trace(1)[0].line
        2
        """
        return trace(
            self._current(), self._cursor, step, row=row, rank=rank, world_size=world_size, epoch=epoch, state=state
        )

    def find(
        self,
        file: Folder | None,
        line: int,
        *,
        epoch: int | None = None,
        steps: int | range | None = None,
        world_size: int | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> Trace:
        """The inverse of `trace`: each step, rank and row that sees a part of the document on that line (from 1).

        It covers all ranks, and the whole epoch or its first `steps`, which an endless pipe needs. For a source
        without lines, give the `row` that `trace` names. The other arguments are as for `trace`.

        >>> tl.read_text("notes.txt").cache().find("notes.txt", 2)[0].step
        1
        """
        return find(self._current(), self._cursor, file, line, epoch, steps, world_size, state)

    def profile(self, steps: int | None = None) -> Profile:
        """The time and rows of each step over `steps` items, or about a second's worth."""
        return profile(self._current(), self._cursor, steps)

    def summary(self) -> Summary:
        """The documents' lengths, the mixture and the share of padding, drawn in a terminal or a notebook."""
        return summary(self._current(), self._cursor)

    def schema(self) -> Schema:
        """Each column's `dtype`, `shape`, `role` and `group`, from the steps and a sample of up to 256 rows.

        >>> tl.from_iterable([{"input_ids": [1, 2]}, {"input_ids": [3]}]).schema()["input_ids"]
        ColumnSchema(dtype='int64', shape=(None,), role='tokens', group='input_ids')
        """
        return schema(self._current().node)

    def __repr__(self) -> str:
        return as_text(overview(self._feed, self._cursor))

    def _repr_html_(self) -> str:
        return as_html(overview(self._feed, self._cursor))

    # Python's protocols

    def __iter__(self) -> Iterator[Any]:
        lightning = lightning_pass(self._cursor)
        worker, feed = self._worker(), self._current(new_pass=True)
        feed, filtered = under_sharding_filter(copying_ahead(feed), worker)
        sharded = divided_by_accelerate(feed.node) or filtered or feed.node.traits.tail is not None
        if not sharded and not self._warned_unsharded and not (worker and worker.lane.number):
            self._warn_if_distributed()
        self._passes.add(iterator := self._cursor.run(feed, worker))
        note_reading_ahead(self._cursor.passes[-1])
        return lightning.follow(iterator) if lightning else iterator

    def __len__(self) -> int:
        node = self._indexed("len()")
        if node.traits.endless:
            raise TypeError("an endless pipe has no len(): use take(n), or repeat(times)")
        return node.length

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._sliced(index)
        if isinstance(index, str) or is_sequence(index) or isinstance(index, list):
            raise TypeError(
                f"a pipe takes no index {index!r:.40}: for a column use select(), for rows reorder(indices)"
            )
        node, row = self._indexed("[i]"), check_int("an index", index, None)
        row += len(self) if row < 0 else 0
        if not 0 <= row < node.length:
            raise IndexError(f"there is no item {index} in a pipe of {node.length}")
        (item,) = node.take(np.array([row]), self.epoch).rows()
        return self._feed.converted(item)

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> NoReturn:
            raise no_such_method(name)

    def __reduce__(self) -> tuple[Any, ...]:
        if spawning():
            before_workers_start()
        return _rebuild, (cloudpickle.dumps(self._feed), self._cursor, topology_for_workers())

    # Inside

    def _cache_key(self) -> Any:
        return self._feed.node

    def _worker(self) -> Worker | None:
        return current_worker(self._parent_topology)

    def _current(self, new_pass: bool = False) -> Feed:
        """The feed for this rank, over the files that were there when this pipe's latest pass began, or are now.

        Workers keep their parent's list, and a loaded state keeps the one that it was checked against.
        """
        worker = self._worker()
        relist = (new_pass or not self._has_listed) and not worker and not self._cursor.loaded
        if (node := self._feed.node.current(relist)) is not self._feed.node:
            self._feed = self._feed.over(node)
        self._has_listed = True
        return self._feed

    def _indexed(self, what: str) -> Indexed:
        if not isinstance(self._feed.node, Indexed):
            raise TypeError(f"a stream has no {what}: add .cache() to make it an indexed pipe")
        return cast(Indexed, self._current().node)

    def _sliced(self, items: slice) -> Pipe:
        start, stop, step = items.start or 0, items.stop, 1 if items.step is None else items.step
        if step != 1:
            return self.reorder(np.arange(*items.indices(len(self))))
        if start < 0 or (stop or 0) < 0:
            start, stop, _ = items.indices(len(self))
        rest = self.skip(start) if start or stop is None else self
        return rest if stop is None else rest.take(max(stop - start, 0))

    def _warn_if_distributed(self) -> None:
        if any(step.checks_shard for step in self._feed.steps()):
            return
        if (topology := topology_for_workers()) and topology.data_size > 1:
            self._warned_unsharded = True
            warnings.warn(
                f"this pipe is not sharded, so all {topology.data_size} data-parallel ranks get the same rows: "
                "add .shard(), or .shard(0, 1) if that is what you want",
                stacklevel=3,
            )

    def _node_for_transform(self) -> tuple[Node, list[Feed]]:
        """The node that a further step reads, conversions included, and the prefetching that stays outermost."""
        node, kept = self._feed.node, []
        for feed in self._feed.steps():
            if feed.convert:
                node = with_stage(node, Convert(feed.convert, feed.label(), feed.on_device))
            else:
                kept.append(feed)
        return node, kept

    def _then(self, step: Callable[..., Node], *arguments: Any) -> Pipe:
        """A new pipe, in this one's epoch, whose node is `step(node, *arguments)`."""
        node, kept = self._node_for_transform()
        feed = Feed(step(node, *arguments))
        for delivery in kept:
            feed = delivery.replaced(inner=feed, node=feed.node)
        return Pipe(feed, self._cursor.derived(self._feed.node, feed.node))

    def _staged(self, stage: Stage) -> Pipe:
        return self._then(with_stage, stage)

    def _delivered(self, feed: Feed) -> Pipe:
        return Pipe(feed, self._cursor)


def _rebuild(feed: bytes, cursor: Cursor, topology: Topology | None) -> Pipe:
    """The other half of `Pipe.__reduce__`, by which a pipe reaches a spawned worker, lambdas and all."""
    return Pipe(cloudpickle.loads(feed), cursor, topology)
