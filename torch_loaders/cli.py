"""The `torch-loaders` command."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import functools
import importlib
import io
import logging
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from . import __version__
from .api import from_dataset
from .cache.build import stored_counts, workers_for
from .cache.folder import cache_directory
from .cache.node import caches_of
from .cache.save import Saving
from .cache.saved_folder import saved_folder
from .cache.upkeep import CacheInfo, list_caches, prune
from .core.columns import Columns
from .core.errors import DataError, LoaderError, import_extra
from .core.node import Node
from .detect import READERS, open_paths
from .distributed.launcher import from_environment
from .inspection.display import Line, Table, as_text, counted, in_bytes, shortened, visible
from .inspection.summary import Survey, Test, check_source, without_text
from .inspection.tree import chunks_of
from .media.headers import IMAGE_EXTENSIONS
from .pipe import Pipe

logger = logging.getLogger("torch_loaders")

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


class _Refused(Exception):
    """The arguments make no sense together."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if the data is bad or cannot be read, and 2 if the arguments are."""
    options = _parser().parse_args(arguments)
    try:
        with _terminal():
            return int(options.run(options))
    except BrokenPipeError:  # as under `| head`; without this, Python would complain at its exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except (_Refused, LoaderError, OSError, ImportError) as error:
        _say(f"torch-loaders: {error}", sys.stderr)
        return 2 if isinstance(error, _Refused) else 1


def _say(text: str, file: Any = None) -> None:
    (file or sys.stdout).write(visible(text) + "\n")  # one write, so that ranks' lines do not mingle


def _with_flags(advice: str) -> str:
    return re.sub(r"\b(overwrite|append)=True", r"--\1", advice)


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(f"warning: {_with_flags(record.getMessage())}", sys.stderr)


@contextlib.contextmanager
def _terminal() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = _Log(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
        sys.stdout.flush()
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except LoaderError:
        raise
    except (ValueError, TypeError) as error:
        raise _Refused(error) from None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(visible(message))  # it quotes the arguments, and a shell's glob may have made them


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torch-loaders", description="Look at data, and build and manage caches.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(group: Any, name: str, run: Callable[[argparse.Namespace], int]) -> Any:
        command = group.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        return command

    inspect, check, prepare = (add(commands, run.__name__[1:], run) for run in (_inspect, _check, _prepare))
    for command in (inspect, check, prepare):
        command.add_argument("paths", nargs="*", help="files, folders, globs or URLs")
        command.add_argument("--format", choices=READERS, help="by default, as the files' names say")
        command.add_argument("--encoding", help="of text files that are not Unicode")
        command.add_argument(
            "--pipe", metavar="FILE.py:NAME", help="in place of paths: your own pipe, or a function that returns it"
        )
    for command in (inspect, prepare):
        command.add_argument("--tokenizer", help="a model's name or a folder")
        command.add_argument("--column", help="the column of text (default: text)")
    inspect.add_argument("--rows", type=_positive, metavar="N", help="read only the first N rows")
    check.add_argument("--column", help="a column that must hold text in every row")
    prepare.add_argument("--save", metavar="FOLDER", help="in place of a cache: a folder or URL that load() opens")
    prepare.add_argument("--scheduler", metavar="ADDRESS", help="save on this Dask cluster, as in tcp://host:8786")
    prepare.add_argument("--processes", action="store_true", help="save with your functions in several processes")
    again = prepare.add_mutually_exclusive_group()
    again.add_argument("--append", action="store_true", help="add the files that the saved folder lacks")
    again.add_argument("--overwrite", action="store_true", help="replace the rows that it has")
    group = commands.add_parser("cache", help="List or remove caches.").add_subparsers(required=True, metavar="COMMAND")
    listing, pruning = add(group, "list", _list), add(group, "prune", _prune)
    for command in (prepare, listing, pruning):
        command.add_argument(
            "--directory", help="of the caches (default: $TORCH_LOADERS_CACHE, else your cache folder)"
        )
    pruning.add_argument("names", nargs="*", help="caches to remove, as `cache list` names them")
    pruning.add_argument("--older-than", type=_duration, metavar="TIME", help="those unused for, say, 12h or 30d")
    pruning.add_argument("--max-size", type=_size, metavar="SIZE", help="the least recently used, down to, say, 500GB")
    pruning.add_argument("--all", action="store_true", help="all that are not in use")
    pruning.add_argument("--dry-run", action="store_true", help="only say what would go")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"needs a whole number from 1, not {text!r}")
    return int(text)


def _duration(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text)):
        raise argparse.ArgumentTypeError(f"needs a number and one of s, m, h, d and w, as in 30d, not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]b?|b)", text.lower())):
        raise argparse.ArgumentTypeError(f"needs a number and one of B, kB, MB, GB and TB, as in 500GB, not {text!r}")
    return int(float(match[1]) * _BYTES[match[2].removesuffix("b")])


def _pipes(options: argparse.Namespace) -> list[Pipe]:
    """The user's own pipes, or the one over the paths."""
    if bool(options.pipe) == bool(options.paths):
        raise _Refused("give paths or --pipe, and not both")
    if not options.pipe:
        with _refusing():
            pipe = open_paths(options.paths, options.format, options.encoding)
            tokenizer = getattr(options, "tokenizer", None)
            return [pipe.tokenize(tokenizer, options.column or "text") if tokenizer else pipe]
    own = ["format", "encoding", "tokenizer", "directory", *["column"] * (options.run is not _check)]
    if given := [name for name in own if getattr(options, name, None)]:
        raise _Refused(f"--{given[0]} goes with paths: with --pipe, your code decides")
    found = _named(options.pipe)
    found = found() if callable(found) else found
    pipes = list(
        found.values() if isinstance(found, Mapping) else found if isinstance(found, list | tuple) else [found]
    )
    pipes = [getattr(pipe, "dataset", pipe) for pipe in pipes]  # of a DataLoader
    if not pipes or not all(isinstance(pipe, Pipe) for pipe in pipes):
        raise _Refused(f"{options.pipe} must be or return a pipe, or a list or dict of pipes, not {found!r:.80}")
    return pipes


def _named(spec: str) -> Any:
    """The object `NAME` of `FILE.py:NAME` or `module:NAME`, which can import its neighbours as a script could."""
    where, _, name = spec.rpartition(":")
    if not where or not name.isidentifier():
        raise _Refused(f"--pipe needs FILE.py:NAME or module:NAME, such as train.py:make_pipe, not {spec!r}")
    is_file = where.endswith(".py")
    sys.path.insert(0, str(Path(where).resolve().parent) if is_file else os.getcwd())
    names = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
    if name not in names:
        raise _Refused(f"{where} has no {name}; what stands under `if __name__ == '__main__'` is not run")
    return names[name]


def _inspect(options: argparse.Namespace) -> int:
    """Show the columns, the number of rows, the lengths and the first rows."""
    if options.pipe:
        if options.rows:
            raise _Refused("--rows goes with paths: of a pipe, only a sample is read")
        for pipe in _pipes(options):
            summary = pipe.summary()  # first: with its caches open, a pipe tells more of itself
            print(f"{pipe!r}\n{summary!r}")
        return 0
    (pipe,), survey = _pipes(options), Survey()
    node = pipe._feed.node
    try:
        for columns in chunks_of(node, options.rows):
            survey.add(columns)
    except DataError as error:
        raise DataError(f"{error} (`torch-loaders check` lists every fault)") from None
    files = [file for step in node.walk() for file in step.source_files()]
    size = f" of {counted(len(files), 'file')}, {in_bytes(sum(file.size for file in files))}" if files else ""
    _say(f"{'The first ' * (survey.rows == options.rows)}{counted(survey.rows, 'row')}{size}")
    if not survey.rows:
        return 0
    print(survey)
    for column, sizes in survey.images().items():
        print(as_text([Line(f"Sizes of {column}: {counted(sizes.total(), 'image')} looked at"), *sizes.blocks()]))
    asked = None if options.tokenizer else options.column  # tokenizing drops the text
    if asked and asked not in survey.columns:
        raise _Refused(f"there is no column {asked!r}")
    if (name := asked or survey.longest()) and survey.columns[name].lengths:
        lengths, unit = survey.columns[name].lengths, "tokens" if options.tokenizer else survey.columns[name].unit
        print(as_text([Line(f"Lengths of {name}: {lengths.sum:,} {unit}"), *lengths.blocks(unit)]))
    print(as_text(pipe.head(min(survey.rows, 3))._row_blocks()))
    return 0


def _check(options: argparse.Namespace) -> int:
    """Read everything, and name every bad line and image."""
    faults = 0

    def fault(message: str) -> None:
        nonlocal faults
        faults += 1
        _say(message)

    sources = {node: None for pipe in _pipes(options) for node in pipe._feed.node.walk() if not node.children}
    readers = [source for source in sources if not (source.traits.user_code or source.runs_user_code)]
    for source in sources:
        if source not in readers:
            _say(f"Not checked, because it runs your own code: {source.label()}", sys.stderr)
    good = sum(check_source(source, _tests(source, options.column), fault, logger.warning) for source in readers)
    _say(f"{counted(good, 'good row')}, {counted(faults, 'fault')}", sys.stderr)
    return int(faults > 0 or not good)


def _tests(source: Node, text_column: str | None) -> list[Test]:
    tests: list[Test] = [functools.partial(without_text, text_column)] if text_column else []
    if source.label().startswith(("read_images(", "read_webdataset(")):
        tests.append(_undecodable)
    return tests


def _undecodable(columns: Columns) -> Iterator[tuple[int, str]]:
    names = [name for name in columns if name == "image" or name.rpartition(".")[2] in IMAGE_EXTENSIONS]
    for name in names:
        values = [row.get(name) for row in columns.keep([name]).rows()]
        decoded = from_dataset([{name: value} for value in values]).decode_images(name, size=32)
        for index in (index for index, value in enumerate(values) if value is not None):
            try:
                decoded[index]
            except DataError as error:
                cause = str(error).rpartition(": ")[2].partition(", in decode_images(")[0]  # without the places
                yield index, f"{name} cannot be decoded: {cause}"


def _prepare(options: argparse.Namespace) -> int:
    """Build the caches that a job will use, or save its rows. Under torchrun or srun, the ranks divide the work."""
    if options.paths and options.column and not options.tokenizer:
        raise _Refused("--column goes with --tokenizer")
    if options.save is not None:
        return _save(options)
    if given := [name for name in ("scheduler", "processes", "append", "overwrite") if getattr(options, name)]:
        raise _Refused(f"--{given[0]} goes with --save")
    pipes = _pipes(options)
    if options.paths:
        with _refusing():
            pipes = [pipes[0].cache(options.directory)]
    caches = {node: None for pipe in pipes for node in caches_of(pipe._feed.node)}
    if not caches:
        raise _Refused(f"{options.pipe} has no cache(), so there is nothing to build")
    launch = from_environment()
    if launch and launch.world_size > 1:
        for cache in caches:
            cache.build_share(launch.rank, launch.world_size)
    for cache in caches:
        cache.prepare()  # waits for the other ranks' parts, and builds those that nobody has
        if not (launch and launch.rank):
            steps = ".".join(label for step in cache.child.walk() if (label := step.label()))
            size = in_bytes(sum(record["bytes"] for record in cache.records))
            _say(f"Ready in {cache.folder.root.parent}: {counted(cache.length, 'row')}, {size}, of {steps}")
    return 0


def _save(options: argparse.Namespace) -> int:
    launch = launch if (launch := from_environment()) and launch.world_size > 1 else None
    if options.directory:
        raise _Refused("--directory is that of a cache, and --save builds none")
    if options.scheduler and (launch or options.processes):
        raise _Refused("with --scheduler the cluster does the work: start one process, without --processes")
    if len(pipes := _pipes(options)) > 1:
        raise _Refused(f"--save needs one pipe, and {options.pipe} gives {len(pipes)}")
    node = pipes[0]._node_for_transform()[0].current(relist=True)
    with contextlib.ExitStack() as stack:
        with _refusing():
            folder = saved_folder(options.save, None)
            executor = (
                stack.enter_context(_dask_client(options.scheduler)).get_executor() if options.scheduler else None
            )
            workers = workers_for(node, None, options.processes or None, executor)
            saving = Saving(
                node, folder, workers, epoch=pipes[0].epoch, overwrite=options.overwrite, append=options.append
            )
        try:
            manifest = saving.run(launch)
        except (FileExistsError, DataError) as error:
            error.args = (_with_flags(str(error)),)
            raise
    if manifest:
        parts = manifest["parts"]
        rows, size = sum(sum(record["rows"]) for record in parts), sum(record["bytes"] for record in parts)
        _say(f"Ready in {folder.path}: {counted(rows, 'row')}, {in_bytes(size)}, of {'.'.join(manifest['steps'])}")
        for kind, count in stored_counts(parts).items():
            _say(f"  {kind}: {count:,}")
    return 0


def _dask_client(address: str) -> Any:
    return import_extra("distributed", "dask", feature="--scheduler").Client(address, set_as_default=False)


def _list(options: argparse.Namespace) -> int:
    """List the caches, the last used first."""
    with _refusing():
        caches = list_caches(options.directory)
    _say(f"{counted(len(caches), 'cache')} in {cache_directory(options.directory)}")
    _print_caches(caches)
    return 0


def _prune(options: argparse.Namespace) -> int:
    """Remove what killed builds left behind, and the caches that you select. Those in use are spared."""
    with _refusing():
        pruned = prune(
            options.directory,
            older_than=0 if options.all else options.older_than,
            max_bytes=options.max_size,
            names=options.names,
            dry_run=options.dry_run,
        )
    what = f"{counted(len(pruned.removed), 'cache')} and {counted(pruned.leftovers, 'leftover file')}"
    _say(f"{'Would remove' if options.dry_run else 'Removed'} {what}: {in_bytes(pruned.bytes)}")
    _print_caches(pruned.removed)
    if pruned.spared:
        _say(f"Spared, because they are in use: {', '.join(cache.name for cache in pruned.spared)}")
    return 0


def _print_caches(caches: list[CacheInfo]) -> None:
    rows = [
        [
            cache.name,
            f"{cache.rows:,}",
            in_bytes(cache.bytes),
            f"{datetime.datetime.fromtimestamp(cache.last_used):%Y-%m-%d %H:%M}",
            "in use" if cache.in_use else "ready" if cache.complete else "incomplete",
            ".".join(shortened(step, 80) for step in cache.steps),
        ]
        for cache in caches
    ]
    if rows:
        print(Table(["name", ">rows", ">size", "last used", "state", "steps"], rows).text())
