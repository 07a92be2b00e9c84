"""Finding a tokenizer's files, in a folder or on the Hugging Face hub. A warm cache makes no network call."""

from __future__ import annotations

import codecs
import dataclasses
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
_OTHER_VOCABULARIES = ("vocab.*", "*.model", "*.spm", "tekken.json")


@dataclasses.dataclass(frozen=True)
class Files:
    """The contents of a tokenizer's files, read at one moment."""

    folder: Path
    json: bytes | None = dataclasses.field(repr=False)
    settings: dict[str, dict[str, Any]] = dataclasses.field(repr=False)  # by file name; empty for a missing file
    templates: list[bytes] = dataclasses.field(repr=False)
    whole: bool  # no file that decides the ids is still to be downloaded

    @classmethod
    def read(cls, folder: Path, whole: bool = True) -> Files:
        settings = {
            name: parse(folder / name, (folder / name).read_bytes()) if (folder / name).is_file() else {}
            for name in _SETTINGS
        }
        # The model's other settings change with every fine-tuning, and have no bearing on ids.
        settings[MODEL_CONFIG] = {key: settings[MODEL_CONFIG].get(key) for key in ("model_type", "tokenizer_class")}
        json = (
            (folder / TOKENIZER).read_bytes().removeprefix(codecs.BOM_UTF8) if (folder / TOKENIZER).is_file() else None
        )
        templates = [path.read_bytes() for pattern in _TEMPLATES for path in sorted(folder.glob(pattern))]
        return cls(folder, json, settings, templates, whole)

    @property
    def is_bare(self) -> bool:
        """Whether this is a tokenizer.json by itself, with nothing that tells transformers what class to build."""
        classified = self.settings and (self.settings[CONFIG] or any(self.settings[MODEL_CONFIG].values()))
        return self.json is not None and self.whole and not classified

    def digest(self) -> str:
        return digest(self.json, repr(self.settings), *self.templates)


def parse(path: Path, text: bytes) -> dict[str, Any]:
    try:
        value = orjson.loads(text)
    except ValueError:
        import json  # reads NaN and Infinity, which model configs hold, and a byte order mark

        try:
            value = json.loads(text)
        except ValueError as error:
            raise DataError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise DataError(f"{path} must hold a JSON object")
    return value


def in_folder(folder: Path) -> Files:
    if not (folder / TOKENIZER).is_file() and not (folder / CONFIG).is_file() and not _has_vocabulary(folder):
        raise FileNotFoundError(f"the folder {folder} holds no tokenizer: it has neither {TOKENIZER} nor {CONFIG}")
    return Files.read(folder)


def in_hub_cache(name: str) -> Files | None:
    """The files of a model that was downloaded before, or None if some may be missing."""
    # The client's own look-up would import its HTTP stack, which takes most of the time allowed for a warm start.
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    try:
        commit = (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None
    folder = repository / "snapshots" / commit

    def settled(file: str) -> bool:
        return (folder / file).is_file() or (repository / ".no_exist" / commit / file).exists()

    usable = (folder / TOKENIZER).is_file() or _has_vocabulary(folder)
    return Files.read(folder) if usable and all(map(settled, (TOKENIZER, CONFIG, MODEL_CONFIG))) else None


def download(name: str) -> Files:
    from huggingface_hub import hf_hub_download

    def fetch(file: str) -> Path | Exception:
        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:  # most models lack some of these files
            return error

    with ThreadPoolExecutor(len(_SETTINGS) + 1) as pool:
        results = list(pool.map(fetch, (*_SETTINGS, _TEMPLATES[0])))
    results.append(fetch(TOKENIZER))  # last, since other ranks take it to mean that the download is done
    found = [result for result in results if isinstance(result, Path)]
    if not found:
        cause = results[-1]
        assert isinstance(cause, Exception)
        raise FileNotFoundError(
            f"the tokenizer {name!r} is not a folder, and the Hugging Face hub did not provide it: {cause}"
        ) from cause
    return Files.read(found[-1].parent, whole=in_hub_cache(name) is not None)


def _has_vocabulary(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _OTHER_VOCABULARIES)
