"""JSON files that carry their own checksum, so that damage is never mistaken for content."""

from __future__ import annotations

import json
import os
import uuid
from pathlib import Path
from typing import Any

import xxhash

_HEAD = b'{"xxh3":"%s","content":'
_HEAD_BYTES = len(_HEAD % bytes(16))


def seal(content: Any) -> bytes:
    text = json.dumps(content, separators=(",", ":")).encode()
    return _HEAD % xxhash.xxh3_64_hexdigest(text).encode() + text + b"}"


def unseal(data: bytes) -> Any:
    """None if the data is damaged."""
    text = data.rstrip()[_HEAD_BYTES:-1]
    return json.loads(text) if data.startswith(_HEAD % xxhash.xxh3_64_hexdigest(text).encode()) else None


def read_sealed(path: Path) -> Any:
    """None if the file is absent or damaged: all that a cache holds can be made again."""
    try:
        return unseal(path.read_bytes())
    except OSError:
        return None


def write_sealed(path: Path, content: Any) -> None:
    write_atomically(path, seal(content))


def write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.stem}.{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
