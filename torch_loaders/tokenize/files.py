"""Finding a tokenizer's files, in a folder or on the Hugging Face hub. A warm cache makes no network call."""

from __future__ import annotations

import codecs
import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import orjson

from ..core.errors import DataError
from .definition import digest

TOKENIZER = "tokenizer.json"
CONFIG = "tokenizer_config.json"
MODEL_CONFIG = "config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
_SETTINGS = (CONFIG, MODEL_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS)
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_VOCABULARIES = (TOKENIZER, "vocab.*", "*.model", "*.spm", "tekken.json")


@dataclasses.dataclass(frozen=True)
class Files:
    """The contents of a tokenizer's files, read at one moment."""

    folder: Path  # or a tokenizer.json that was named by itself
    json: bytes | None = dataclasses.field(repr=False)
    settings: dict[str, dict[str, Any]] = dataclasses.field(repr=False)  # by file name; empty for a missing file
    templates: list[bytes] = dataclasses.field(repr=False)
    whole: bool = True  # no file that decides the ids is still to be downloaded
    just_downloaded: bool = False

    @classmethod
    def read(cls, folder: Path, whole: bool = True, just_downloaded: bool = False) -> Files:
        settings = {name: parse(folder / name, _content(folder / name, b"{}")) for name in _SETTINGS}
        # The model's other settings change with every fine-tuning, and have no bearing on ids.
        settings[MODEL_CONFIG] = {key: settings[MODEL_CONFIG].get(key) for key in ("model_type", "tokenizer_class")}
        templates = [path.read_bytes() for pattern in _TEMPLATES for path in sorted(folder.glob(pattern))]
        return cls(folder, _content(folder / TOKENIZER), settings, templates, whole, just_downloaded)

    @property
    def is_bare(self) -> bool:
        """Whether this is a tokenizer.json by itself, with nothing that tells transformers what class to build."""
        classified = self.settings and (self.settings[CONFIG] or any(self.settings[MODEL_CONFIG].values()))
        return self.json is not None and self.whole and not classified

    def digest(self) -> str:
        return digest(self.json, repr(self.settings), *self.templates)


def _content(path: Path, default: Any = None) -> Any:
    return path.read_bytes().removeprefix(codecs.BOM_UTF8) if path.is_file() else default


def parse(path: Path, text: bytes) -> dict[str, Any]:
    for loads in (orjson.loads, json.loads):  # the slower also reads NaN and Infinity, which model configs hold
        try:
            if isinstance(value := loads(text), dict):
                return value
            raise DataError(f"{path} must hold a JSON object")
        except (json.JSONDecodeError, UnicodeError) as error:
            fault = error
    raise DataError(f"{path} is not valid JSON: {fault}")


def find(name: str, path: Path) -> Files:
    """`path` is where `name` lies if it is local."""
    if path.is_file():
        return Files(path, _content(path), {}, [])
    if path.is_dir():
        if not _has_vocabulary(path) and not (path / CONFIG).is_file():
            raise FileNotFoundError(f"the folder {path} holds no tokenizer: it has neither {TOKENIZER} nor {CONFIG}")
        return Files.read(path)
    if name.startswith((".", "~", os.sep)) or name.count("/") > 1 or name.endswith(".json"):
        raise FileNotFoundError(f"the tokenizer {name} does not exist")
    return in_hub_cache(name) or _download(name)


def in_hub_cache(name: str) -> Files | None:
    """The files of a model that was downloaded before, or None if some may be missing."""
    # The client's own look-up would import its HTTP stack, which takes most of the time allowed for a warm start.
    from huggingface_hub import constants

    root = getattr(constants, "HF_HUB_CACHE", None) or constants.HUGGINGFACE_HUB_CACHE  # its name before 0.19
    repository = Path(root) / f"models--{name.replace('/', '--')}"
    try:
        commit = (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None
    folder = repository / "snapshots" / commit

    def settled(file: str) -> bool:
        return (folder / file).is_file() or (repository / ".no_exist" / commit / file).exists()

    whole = _has_vocabulary(folder) and all(map(settled, (TOKENIZER, CONFIG, MODEL_CONFIG)))
    return Files.read(folder) if whole else None


def _download(name: str) -> Files:
    from huggingface_hub import hf_hub_download

    def fetch(file: str) -> Any:
        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:  # most models lack some of these files
            return error

    with ThreadPoolExecutor(len(_SETTINGS) + 1) as pool:
        results = list(pool.map(fetch, (*_SETTINGS, _TEMPLATES[0])))
    results.append(fetch(TOKENIZER))  # last, since other ranks take it to mean that the download is done
    if not (found := [result for result in results if isinstance(result, Path)]):
        message = f"the tokenizer {name!r} is not a folder, and the Hugging Face hub did not provide it: {results[-1]}"
        raise FileNotFoundError(message) from results[-1]
    return Files.read(found[-1].parent, whole=in_hub_cache(name) is not None, just_downloaded=True)


def _has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)
