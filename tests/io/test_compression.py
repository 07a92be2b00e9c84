# ruff: noqa: F811 (fixtures are imported)
import bz2
import gzip
import io
import lzma
import random
import subprocess
import sys

import pyarrow as pa
import pytest

from tests.formats.reading import read_with_resumes, rows_of, small_blocks, until_error, write  # noqa: F401
from torch_loaders.formats.text import PlainText
from torch_loaders.io import compression

LINES = [random.Random(number).randbytes(20).hex() for number in range(60)]
TEXT = "".join(line + "\n" for line in LINES).encode()
ROWS = [{"text": line} for line in LINES]


def named_gzip(data):
    out = io.BytesIO()
    with gzip.GzipFile("a name in the header.txt", "wb", fileobj=out) as file:
        file.write(data)
    return out.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def zstd_frame(window_log, blocks):
    """A frame of (type, size, content) blocks, where type 0 is raw and type 1 repeats one byte."""
    out = b"\x28\xb5\x2f\xfd\x00" + bytes([window_log - 10 << 3])
    headers = [(size << 3 | kind << 1).to_bytes(3, "little") + content for kind, size, content in blocks]
    return out + b"".join(headers) + b"\x01\0\0"


CODECS = {"gzip": named_gzip, "zstd": zstd, "bzip2": bz2.compress, "xz": lzma.compress}


@pytest.mark.parametrize("codec", CODECS)
def test_every_member_is_read_whatever_the_extension(codec, write, small_blocks):
    members = [CODECS[codec](part) for part in (TEXT[:1000], b"", TEXT[1000:1500], TEXT[1500:])]
    file = write(b"".join(members) + bytes(512), "data.txt")
    assert read_with_resumes(PlainText(), file) == list(enumerate(ROWS, 1))
    assert rows_of(PlainText(), write(TEXT, f"plain.{codec}")) == ROWS


@pytest.mark.parametrize("codec", CODECS)
def test_members_may_end_anywhere_in_the_input(codec, write, monkeypatch):
    file = write(b"".join(CODECS[codec](line.encode() + b"\n") for line in LINES[:5]))
    for size in range(1, 120):
        monkeypatch.setattr(compression, "_INPUT_BYTES", size)
        assert rows_of(PlainText(), file) == ROWS[:5]


@pytest.mark.parametrize("codec", CODECS)
def test_a_file_cut_anywhere_is_an_error_after_whole_lines(codec, write):
    first, second = CODECS[codec](TEXT), CODECS[codec](TEXT[:82])
    for missing in range(1, len(second)):
        rows, message = until_error(PlainText(), write(first + second[:-missing]))
        assert rows == (ROWS * 2)[: len(rows)] and len(rows) >= len(ROWS)
        assert message.startswith(f", after line {len(rows)}: ") and codec in message


def test_a_cut_off_file_is_skipped_only_on_request_and_counted(write, caplog):
    file = write(gzip.compress(TEXT)[:-20])
    rows, message = until_error(PlainText(), file)
    assert message == ", after line 59: the gzip data is cut off"
    skipping = PlainText(on_error="skip")
    assert rows_of(skipping, file) == rows_of(skipping, file) == rows == ROWS[:59]
    assert skipping.counts == {"damaged_files": 1} and "after line 59" in caplog.text


@pytest.mark.parametrize("codec", ["gzip", "bzip2", "xz"])
def test_a_flipped_bit_and_trailing_text_are_errors(codec, write):
    data = bytearray(CODECS[codec](TEXT))
    assert f"not {codec} follow" in until_error(PlainText(), write(data + b"appended\n"))[1]
    data[-6] ^= 1
    assert f"{codec} data is damaged" in until_error(PlainText(), write(data))[1]


def test_zstd_with_a_long_window_or_a_skippable_frame(write):
    skippable = b"\x50\x2a\x4d\x18\x02\0\0\0ab"
    assert rows_of(PlainText(), write(skippable + zstd_frame(31, [(0, len(TEXT), TEXT)]))) == ROWS
    assert "limit of 2 GiB" in until_error(PlainText(), write(zstd_frame(33, [(0, len(TEXT), TEXT)])))[1]


def test_text_that_starts_like_a_magic_number_is_text(write):
    assert rows_of(PlainText(), write("BZh9 is a word\n")) == [{"text": "BZh9 is a word"}]


def test_resuming_past_the_end_is_an_error(write):
    for content in (TEXT, gzip.compress(TEXT)):
        with pytest.raises(ValueError, match="shorter than the position"):
            list(PlainText().read(write(content), [len(TEXT) + 1, 61]))


UNDER_A_CAP = """
import resource, sys
from torch_loaders.core.errors import DataError
from torch_loaders.formats.csv.format import Csv
from torch_loaders.formats.jsonl import JsonLines
from torch_loaders.formats.text import PlainText
from torch_loaders.io.source_file import SourceFile

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (900 << 20),) * 2)
readers = {"jsonl": JsonLines(), "csv": Csv(), "file": PlainText("file"), "paragraph": PlainText("paragraph")}
for path in sys.argv[1:]:
    try:
        print(sum(len(block.columns) for block in readers[path.split(".")[-1]].read(SourceFile.local(path))))
    except DataError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_input_past_the_limits_is_refused_under_a_memory_cap(write):
    def endless(start, unit):  # 4 GiB
        return gzip.compress(start) + gzip.compress(unit * ((4 << 20) // len(unit)), 1) * 1024

    cases = {
        "line.jsonl": (endless(b'{"text": "', b"x"), "line 1: the line is longer than the limit of 256 MiB"),
        "value.jsonl": (endless(b'[{"text": "', b"x"), "line 1: the value is longer than the limit of 256 MiB"),
        "deep.jsonl": (b'{"a":' * 5_000_000, "line 1: the JSON is nested deeper than the limit of 100 levels"),
        "blank.jsonl": (zstd_frame(20, [(1, 1 << 17, b"\n")] * 100_000), "expands over 2000 times"),
        "lines.file": (endless(b"", b"x\n"), "the file is longer than the limit of 256 MiB"),
        "lines.paragraph": (endless(b"", b"x" * 63 + b"\n"), "the paragraph is longer than the limit of 256 MiB"),
        "quote.csv": (endless(b'a,b\nx,"', b"x" * 1023 + b"\n"), "line 2: a cell is longer than the limit"),
    }
    paths = [write(content, name).path for name, (content, _) in cases.items()]
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    for line, (_, cause) in zip(done.stdout.splitlines(), cases.values(), strict=True):
        assert cause in line
