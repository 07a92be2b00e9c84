"""Reading a file through its format alone, and comparing rows with their types."""

import json

import numpy as np
import pytest

from torch_loaders.core.errors import DataError
from torch_loaders.io import compression
from torch_loaders.io.source_file import SourceFile


@pytest.fixture
def write(tmp_path):
    def write(content, name="data"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return SourceFile.local(str(tmp_path / name))

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(compression, "PIECE_BYTES", 300)


def typed(value):
    """`value` in a form whose equality tells 1 from 1.0 and True, and an array from a list, and holds for NaN."""
    if isinstance(value, np.ndarray):
        return "array", str(value.dtype), repr(value.tolist())
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [typed(item) for item in value]
    return type(value).__name__, repr(value)


def numbered(blocks):
    return [pair for block in blocks for pair in zip(block.lines.tolist(), block.columns.rows(), strict=True)]


def rows_of(reader, file):
    return [row for _, row in numbered(reader.read(file))]


def until_error(reader, file):
    """The rows before the error that must come, and its message without the path, with which it must start."""
    blocks = []
    with pytest.raises(DataError) as caught:
        blocks.extend(reader.read(file))
    assert str(caught.value).startswith(file.path)
    return [row for _, row in numbered(blocks)], str(caught.value).removeprefix(file.path)


def read_with_resumes(reader, file):
    """The numbered rows, having checked that every block's mark leads to exactly the rest."""
    blocks = list(reader.read(file))
    for index, block in enumerate(blocks):
        again = reader.read(file, json.loads(json.dumps(block.mark)))
        assert typed(numbered(again)) == typed(numbered(blocks[index:])), f"from block {index}"
    return numbered(blocks)
