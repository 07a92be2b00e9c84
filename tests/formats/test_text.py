# ruff: noqa: F811 (fixtures are imported)
import gzip
import itertools
import random

import pytest

import torch_loaders as tl
from tests.formats.reading import read_with_resumes, rows_of, small_blocks, until_error, write  # noqa: F401
from torch_loaders.formats.text import PlainText
from torch_loaders.io import text_file

FORMS = {
    "clean": str.encode,
    "byte-order mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def reference(text, by):
    lines = list(enumerate(text.split("\n"), 1))
    if by == "file":
        return [(1, text)]
    if by == "line":
        return [(number, line) for number, line in lines if line.strip()]
    groups = [list(group) for filled, group in itertools.groupby(lines, lambda pair: bool(pair[1].strip())) if filled]
    return [(group[0][0], "\n".join(line for _, line in group)) for group in groups]


@pytest.mark.parametrize("by", ["line", "paragraph", "file"])
@pytest.mark.parametrize("form", FORMS)
def test_rows_match_a_plain_split_in_every_form(form, by, write, small_blocks):
    for seed in range(6):
        rng = random.Random(seed)
        choices = ["", "", " \t", "  indented ", "a\u2028b\x0cc\x85d 😀", "007", "long " * 150]
        text = "start\n" + "\n".join(rng.choice(choices) for _ in range(30))
        found = read_with_resumes(PlainText(by), write(FORMS[form](text)))
        assert [(number, row["text"]) for number, row in found] == reference(text, by)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ending", ["", "\n"])
def test_blank_lines_are_kept_or_counted_once(form, ending, write, small_blocks):
    lines = ["", *random.Random(0).choices(["", " \t", "word " * 9], k=100), *[""] * 700, "end", " "]
    file = write(FORMS[form]("\n".join(lines) + ending))
    keeping, dropping = PlainText(keep_blank=True), PlainText()
    assert read_with_resumes(keeping, file) == [(number, {"text": line}) for number, line in enumerate(lines, 1)]
    kept = read_with_resumes(dropping, file)
    assert not keeping.counts and dropping.counts == {"blank_lines": len(lines) - len(kept)}


def test_blank_lines_beside_undecodable_ones_and_blank_files(write):
    file = write(b"a\n\n\xff\n \n")
    keeping, dropping = PlainText(on_error="skip", keep_blank=True), PlainText(on_error="skip")
    assert [row["text"] for row in rows_of(keeping, file)] == ["a", "", " "]
    assert len(rows_of(dropping, file)) == 1 and dropping.counts == {"blank_lines": 2, "skipped_rows": 1}
    pipe = tl.read_text(write("").path, by="file")
    assert list(pipe) == [] and pipe.counts == {"blank_files": 1}
    assert list(tl.read_text(file.path, by="file", keep_blank=True)) == [{"text": ""}]
    with pytest.raises(ValueError, match="keep_blank"):
        tl.read_text(file.path, by="paragraph", keep_blank=True)


@pytest.mark.parametrize("text", ["\0abc\nd\n", "a\0b\nc\n", "a\0bc\n\0de\n", "\0é\x01 and\nmore", "a\0bcd", "\0\0a\n"])
def test_utf_8_may_start_with_a_nul(text, write):
    assert [row["text"] for row in rows_of(PlainText(), write(text))] == text.removesuffix("\n").split("\n")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["ab", "one\ntwo", "1. Привет", "1. 上海很大\n上", "a ਪੰਜਾਬੀ ਭਾਸ਼ਾ\nਹੈ"])
def test_wide_text_needs_no_byte_order_mark(text, encoding, write):
    assert [row["text"] for row in rows_of(PlainText(), write(text.encode(encoding)))] == text.split("\n")


def test_leading_zeros_are_not_taken_for_utf_32(write):
    assert rows_of(PlainText(), write(bytes(8) + b"a\nb\n")) == [{"text": "\0" * 8 + "a"}, {"text": "b"}]


def test_a_stray_carriage_return_does_not_split_a_line(write):
    assert rows_of(PlainText(), write("a\rb\nc\n")) == [{"text": "a\rb"}, {"text": "c"}]


@pytest.mark.parametrize("by", ["line", "paragraph", "file"])
def test_blank_files_have_no_rows(by, write):
    assert [rows_of(PlainText(by), write(content)) for content in ("", "\ufeff", " \n\n")] == [[], [], []]


@pytest.mark.parametrize(
    ("by", "before", "kept"),
    [("line", ["a", "b"], ["a", "b", "c"]), ("paragraph", ["a"], ["a", "c"]), ("file", [], [])],
)
def test_undecodable_text_is_named_or_skipped(by, before, kept, write):
    file = write(b"a\n\nb\ncaf\xe9\n\nc")
    rows, message = until_error(PlainText(by), file)
    assert [row["text"] for row in rows] == before
    assert message.startswith(", line 4: the text is not valid UTF-8") and "encoding=" in message
    skipping = PlainText(by, "skip")
    assert [row["text"] for row in rows_of(skipping, file)] == kept
    assert skipping.counts["skipped_rows"] == 1 and "damaged_files" not in skipping.counts
    assert "café" in str(rows_of(PlainText(by, encoding="latin-1"), file))


@pytest.mark.parametrize("ending", ["", "\n\nc\n"])
@pytest.mark.parametrize(
    ("by", "long"), [("line", "x" * 2000), ("paragraph", "x\n" * 1000), ("paragraph", "x\n" * 501)]
)
def test_a_row_past_the_limit_is_named_or_skipped(by, long, ending, write, small_blocks, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_LINE_BYTES", 1000)
    file = write("a\n\n" + long + ending)
    rows, message = until_error(PlainText(by), file)
    assert rows == [{"text": "a"}] and message.startswith(f", line 3: the {by} is longer than the limit")
    skipping = PlainText(by, "skip")
    last = [(5 + long.count("\n"), {"text": "c"})] if ending else []
    assert read_with_resumes(skipping, file) == [(1, {"text": "a"}), *last]
    assert skipping.counts["skipped_rows"] == 1 and "damaged_files" not in skipping.counts


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"PAR1\x15\x04", "read_parquet"),
        (b"PK\x03\x04", "zip archive"),
        (b"a".ljust(257, b"\0") + b"ustar\x0000", "tar archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (gzip.compress(gzip.compress(b"a")), "compressed twice"),
    ],
)
def test_files_that_are_not_text_say_what_they_are(content, advice, write):
    rows, message = until_error(PlainText(), write(content))
    assert rows == [] and advice in message
