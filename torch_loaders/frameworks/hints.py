"""What to write here for the methods and arguments that people know from Hugging Face's datasets and torchdata."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])

_METHODS = {
    "sharding_filter apply_sharding sharding_round_robin_dispatch split_by_node": "shard()",
    "mux mux_longest interleave interleave_datasets sample_multiplexer": "tl.mix({name: pipe}, weights)",
    "concat concatenate chain": "tl.concat([pipe, other])",
    "zip zip_longest zip_with_iter add_column": "tl.zip([pipe, other])",
    "demux fork": "split(), or one filter() for each part: a pipe can be read any number of times",
    "train_test_split random_split": "split(train=0.9, test=0.1)",
    "cycle": "repeat()",
    "header limit": "take(n)",
    "slice": "pipe[a:b], or select(*columns)",
    "flatmap flatten": "flat_map(fn)",
    "select_columns remove_columns drop": "select(*columns), with the columns to keep",
    "rename_column rename_columns": 'rename(old="new")',
    "with_format set_format": "to_torch(), to_numpy() or to_jax()",
    "with_transform set_transform cast cast_column": "map(fn)",
    "column_names features": "schema()",
    "num_rows": "len(pipe)",
    "iter": "batch(size)",
    "bucketbatch max_token_bucketize sort": "bucket(max_tokens), or reorder(indices)",
    "in_memory_cache on_disk_cache flatten_indices to_map_datapipe": "cache()",
    "save_to_disk": "save(directory), and tl.load(directory)",
    "to_iterable_dataset to_iter_datapipe": "the pipe itself, which is an IterableDataset, or as_datapipe()",
    "pin_memory": "loader(pin_memory=True)",
    "set_seed": "shuffle(seed), and set_epoch(epoch)",
}
_ARGUMENTS = {
    "num_proc num_workers": "workers=n, with processes=True for pure Python; for a filter, prefetch(workers=n)",
    "batched batch_size": "batch(size) for batches, or map_batches(fn) for a function of many rows",
    "remove_columns": "select(*columns) afterwards, or return only the columns to keep",
    "input_columns input_col output_col fn_kwargs with_indices": "a function that takes the whole row",
    "load_from_cache_file cache_file_name keep_in_memory": "cache() afterwards",
    "function filter_fn collate_fn": "the function as the first argument",
    "buffer_size": "shuffle(buffer=n), or prefetch(depth=n)",
    "generator": "seed=",
    "num_shards index contiguous": "shard(rank, world_size)",
    "drop_last_batch": "drop_last=",
    "truncation padding": "max_length= to cut, and pad(length) or batch(size, pad='longest') to pad",
    "num_times": "repeat(times)",
}


def _remedy(table: dict[str, str], name: str) -> str | None:
    return next((f"use {remedy}" for names, remedy in table.items() if name in names.split()), None)


def no_such_method(name: str) -> AttributeError:
    remedy = _remedy(_METHODS, name)
    return AttributeError(f"a Pipe has no {name!r}" + (f": {remedy}" if remedy else ""))


def explains_arguments(method: Method) -> Method:
    """The same method, whose error for another library's argument names ours."""
    known = inspect.signature(method).parameters

    @functools.wraps(method)
    def explaining(*arguments: Any, **options: Any) -> Any:
        for name in options:
            if name not in known and (remedy := _remedy(_ARGUMENTS, name)):
                raise TypeError(f"{method.__name__}() takes no {name}=: {remedy}")
        return method(*arguments, **options)

    return cast(Method, explaining)
