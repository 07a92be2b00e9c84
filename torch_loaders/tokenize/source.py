"""What a tokenizer is: its identity, special ids and definition, each found with as little loading as will do."""

from __future__ import annotations

import codecs
import contextlib
import functools
import gc
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import orjson

from ..core.errors import DataError, import_extra
from . import exact, families, files, objects
from .definition import Definition, added_tokens, by_id, digest, model_tokens, vocabulary_digest
from .forking import process

T = TypeVar("T")


def _once(method: Callable[[Any], T]) -> Callable[[Any], T]:
    """Computes the result once, whatever the threads. It travels to workers, so they see what their parent saw."""

    @functools.wraps(method)
    def remembered(self: Source) -> T:
        if method.__qualname__ not in self._known:
            with process.loading:
                if method.__qualname__ not in self._known:
                    self._known[method.__qualname__] = method(self)
        return self._known[method.__qualname__]

    return remembered


class Source:
    def __init__(self, name: str) -> None:
        self.name = name
        self._known: dict[str, Any] = {}
        self._object: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known": dict(self._known), "_object": None}

    def object(self) -> Any:
        """A tokenizer object that is ours alone. Call it under `process.own_call`."""
        if self._object is None:
            with process.loading:
                if self._object is None:
                    self._object = self._load()
        return self._object

    def copy_of_object(self) -> Any:
        """A tokenizer object that the caller may change."""
        with process.loading:
            return self._load()

    def _load(self) -> Any:
        raise NotImplementedError

    def definition(self) -> Definition:
        raise NotImplementedError

    def pad_id(self) -> int | None:
        return self.definition().pad_id

    @_once
    def key(self) -> Any:
        """All that the ids depend on."""
        definition = self.definition()
        return [definition.digest(), None if definition.json else objects.code_and_data(self.object())]

    def chat_key(self) -> Any:
        """What conversations depend on besides: the templates, and the special tokens that these can name."""
        tokenizer = self.object()
        return [repr(getattr(tokenizer, name, None)) for name in ("chat_template", "special_tokens_map")]

    @_once
    def identity(self) -> str:
        """A hash of the vocabulary: the same for a name, a folder and an object, in every release."""
        if json := self.definition().json:
            with _collector_paused():
                spec = orjson.loads(json)
                return vocabulary_digest(model_tokens(spec), added_tokens(spec))
        return vocabulary_digest(by_id(getattr(self.object(), "get_vocab", dict)()), {})


class _Snapshot(Source):
    """An object as it was when the pipe was built. The user's own is never called, and may change freely."""

    def __init__(self, tokenizer: Any) -> None:
        if not callable(tokenizer) and not objects.is_bare(tokenizer):
            raise TypeError(f"tokenizer must be a model's name, a folder or a tokenizer object, not {tokenizer!r:.80}")
        super().__init__(f"<{type(tokenizer).__name__}>")
        try:
            self._pickled = exact.pickled(tokenizer)
        except Exception as error:
            raise TypeError(f"the tokenizer cannot be copied ({error}): call it in a function given to map") from error
        self._definition = objects.describe(tokenizer)

    def _load(self) -> Any:
        return pickle.loads(self._pickled)

    def definition(self) -> Definition:
        return self._definition


class _Stored(Source):
    """A model on the hub, a folder, or a tokenizer.json by itself."""

    def __init__(self, name: str) -> None:
        if not name:
            raise ValueError("tokenizer must be a model's name, a folder or a tokenizer object, not ''")
        super().__init__(name)
        self._path = Path(os.path.abspath(os.path.expanduser(name)))
        self._downloaded = False

    @_once
    def _files(self) -> files.Files:
        if self._path.is_dir():
            return files.in_folder(self._path)
        if self._path.is_file():
            return files.Files(self._path, self._path.read_bytes().removeprefix(codecs.BOM_UTF8), {}, [], whole=True)
        if self.name.startswith((".", "~", os.sep)) or self.name.count("/") > 1 or self.name.endswith(".json"):
            raise FileNotFoundError(f"the tokenizer {self.name} does not exist")
        cached = files.in_hub_cache(self.name)
        self._downloaded = cached is None
        return cached or files.download(self.name)

    @_once
    def _survey(self) -> _Survey:
        with _collector_paused():
            return _survey(self._files())

    def _load(self) -> Any:
        found = self._files()
        if found.is_bare:
            return exact.from_json(found.json or b"", exact_scores=False)
        try:
            auto = import_extra("transformers", "huggingface").AutoTokenizer
        except ImportError as error:
            remedy = f", or pass {found.folder / files.TOKENIZER} to use that file just as it is" if found.json else ""
            raise ImportError(f"{error}{remedy}") from error
        if found.folder == self._path:
            tokenizer = auto.from_pretrained(self._path)
        else:
            offline = found.whole and not self._downloaded
            tokenizer = auto.from_pretrained(self.name, revision=found.folder.name, local_files_only=offline)
        if found.folder == self._path and files.Files.read(found.folder).digest() != found.digest():
            raise DataError(f"the tokenizer in {found.folder} changed after this pipe read it: build the pipe again")
        return tokenizer

    @_once
    def definition(self) -> Definition:
        return self._survey().definition or objects.describe(self.object())

    def pad_id(self) -> int | None:
        survey = self._survey()
        return survey.pad_id if survey.knows_pad_id else super().pad_id()

    @_once
    def key(self) -> Any:
        found = self._files()
        if self._survey().definition or found.json is None or not found.whole:
            return super().key()
        return digest(found.digest(), objects.transformers_version())

    def chat_key(self) -> Any:
        found = self._files()
        settled = found.whole and (found.templates or "chat_template" in found.settings.get(files.CONFIG, {}))
        return found.digest() if settled else super().chat_key()

    def identity(self) -> str:
        return self._survey().identity or super().identity()


class _Survey(NamedTuple):
    """What a tokenizer's files tell for certain, without transformers."""

    definition: Definition | None = None
    identity: str | None = None
    pad_id: int | None = None
    knows_pad_id: bool = False


def _survey(found: files.Files) -> _Survey:
    if found.json is None:
        return _Survey()
    path = found.folder / files.TOKENIZER if found.settings else found.folder
    spec = files.parse(path, found.json)
    try:
        tokens, added = model_tokens(spec), added_tokens(spec)
    except (LookupError, TypeError):
        raise DataError(f"{path} is not a tokenizer: it has no vocabulary") from None
    if found.is_bare:
        pad_id = (spec.get("padding") or {}).get("pad_id")
        definition: Definition | None = Definition(found.json, None, pad_id, has_type_ids=True, exact_scores=False)
    else:
        definition = families.read_directly(found, spec, tokens)
    if definition:
        return _Survey(definition, vocabulary_digest(tokens, added), definition.pad_id, True)
    settings = families.settings_of(found)
    added |= {token["content"]: int(id) for id, token in settings.get("added_tokens_decoder", {}).items()}
    pad = families.content_of(settings.get("pad_token", ...))
    return _Survey(None, vocabulary_digest(tokens, added), added.get(pad), pad is None or pad in added)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Parsing a vocabulary makes a list for each token, and so sets off collections that triple its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def source_of(tokenizer: Any) -> Source:
    """Opens no file."""
    return _Stored(os.fspath(tokenizer)) if isinstance(tokenizer, str | os.PathLike) else _Snapshot(tokenizer)
