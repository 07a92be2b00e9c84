# ruff: noqa: F811 (fixtures are imported)
import csv
import gzip
import io
import random

import pytest

import torch_loaders as tl
from tests.formats.reading import numbered, read_with_resumes, rows_of, small_blocks, typed, until_error, write  # noqa: F401
from torch_loaders.formats.csv.format import Csv
from torch_loaders.io import text_file

TEXTS = ["Hello, world", 'two\nlines "q"', "a;b|c\td", "é\u2028😀", "12", " padded ", "NA", ""]
ROWS = [
    {"id": n, "text": TEXTS[n % 8], "score": n - 1.25, "zip": f"{n:03}", "date": "2024-01-02", "ok": n % 2 == 0}
    for n in range(40)
]


def table(rows=ROWS, **dialect):
    out = io.StringIO()
    writer = csv.writer(out, **{"lineterminator": "\n", **dialect})
    writer.writerows([list(rows[0]), *(row.values() for row in rows)])
    return out.getvalue()


FORMS = {
    "clean": table(),
    **{f"separator {mark!r}": table(delimiter=mark) for mark in "\t;|"},
    "declared separator": "sep=:\n" + table(delimiter=":"),
    "decimal comma": table([{**row, "score": str(row["score"]).replace(".", ",")} for row in ROWS], delimiter=";"),
    "true minus sign": table().replace(",-", ",\u2212"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "byte-order mark and CRLF": "\ufeff" + table().replace("\n", "\r\n"),
    "CR with LF in cells": table().replace("two\n", "two\0").replace("\n", "\r").replace("\0", "\n"),
    "UTF-16": table(delimiter="\t").encode("utf-16"),
    "gzip": gzip.compress(table().encode()),
    "no last newline": table()[:-1],
    "blank and empty rows": "\n" + table().replace("True\n", "True\n\n,,,,,\n  \n"),
    "title": "Results of March\n" + table(),
    "title with a comma": "Results, March\nBy team\n\n" + table(),
    "padded title": "Results;;;;;\n;;;;;\n" + table(delimiter=";"),
    "comments": "# one, two\n# three\n" + table(),
    "empty columns": table().replace("ok\n", "ok,,\n").replace("True\n", "True,,\n").replace("False\n", "False,,\n"),
    "spaces in the header": table().replace("id,text,", " id ,text ,"),
    "joined files": table(ROWS[:20]) + "\ufeff" + table(ROWS[20:]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_rows_and_resumes(form, write, small_blocks):
    assert typed([row for _, row in read_with_resumes(Csv(), write(FORMS[form]))]) == typed(ROWS)


def test_any_text_survives_with_its_true_line(write, small_blocks):
    for seed in range(20):
        rng = random.Random(seed)
        cells = ["x" + "".join(rng.choices('a,;"\n \té', k=rng.choice([0, 3, 9, 700]))) for _ in range(30)]
        rows = [{"a": a, "b": b} for a, b in zip(cells[::2], cells[1::2], strict=True)]
        lines = [1 + table(rows[:index]).count("\n") if index else 2 for index in range(len(rows))]
        assert read_with_resumes(Csv(), write(table(rows))) == list(zip(lines, rows, strict=True))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2", " 3 ", str(2**63 - 1)], [1, -2, 3, 2**63 - 1]),
        (["1", "2.5", "1e3", ".5"], [1.0, 2.5, 1000.0, 0.5]),
        (["1", "", "N/A"], [1, None, None]),
        (["1", "NaN", "-inf"], [1.0, float("nan"), float("-inf")]),
        (["TRUE", "false", ""], [True, False, None]),
        *((cells, cells) for cells in (["1", "007"], ["+4912", "5"], ["1_0"], ["1", str(2**63)], ["NaN"], ["NA", ""])),
        (["0.5", str(2**53 + 1)],) * 2,
    ],
)
def test_a_column_is_numeric_only_if_nothing_is_lost(cells, values, write):
    reader = Csv(["v"])
    assert typed(rows_of(reader, write("k,v\n" + "".join(f"k,{cell}\n" for cell in cells)))) == typed(
        [{"v": value} for value in values]
    )


@pytest.mark.parametrize("cell", ["1,200", "(3.5)", "#DIV/0!", "kg", "５"])
def test_a_cell_that_turns_numbers_into_text_is_reported(cell, write, caplog):
    file = write(f'k,v\na,1\nb,"{cell}"\n')
    assert [row["v"] for row in rows_of(Csv(), file)] == ["1", cell]
    assert f"line 3: {cell!r} is no plain number" in caplog.text
    caplog.clear()
    assert rows_of(Csv(types={"v": str}), file) == rows_of(Csv(types=str), file) and not caplog.text


def test_late_floats_are_kept_and_late_text_is_named(write, small_blocks):
    file = write("k,v\n" + "k,1\n" * 200 + "k,2.5\nk,\nk,3\nk,007\n")
    rows, message = until_error(Csv(), file)
    assert typed([row["v"] for row in rows]) == typed([1] * 200 + [2.5, None, 3])
    assert message.startswith(", line 205: column 'v' holds '007'") and "types={'v': str}" in message
    assert typed(rows_of(Csv(types={"v": float}), file)[-2:]) == typed([{"k": "k", "v": 3.0}, {"k": "k", "v": 7.0}])


@pytest.mark.parametrize(
    ("content", "cause", "remedy", "rows"),
    [
        ("a;b\nx;1,200\n", "decimal or thousands", {"types": {"b": float}}, [{"a": "x", "b": 1.2}]),
        ("a;b\nx;1.200\n", "decimal or thousands", {"types": {"b": str}}, [{"a": "x", "b": "1.200"}]),
        ("a;b, in kg\nx;1,5\n", "delimiter=", {"delimiter": ";"}, [{"a": "x", "b, in kg": 1.5}]),
        ("x,1\ny,0\n", "names=", {"names": ["a", "b"]}, [{"a": "x", "b": 1}, {"a": "y", "b": 0}]),
        ("a,2020\nx,y\n", "header_line=1", {"header_line": 1}, [{"a": "x", "2020": "y"}]),
        ("a,a\nx,y\n", "'a' twice", {"names": ["a", "b"], "header_line": 1}, [{"a": "x", "b": "y"}]),
        ('a\tb\n"Hi" he said\tx\n', "quoted=False", {"quoted": False}, [{"a": '"Hi" he said', "b": "x"}]),
        (b"caf\xe9,b\nx,y\n", "encoding=", {"encoding": "cp1252"}, [{"café": "x", "b": "y"}]),
        (
            "text\nyes, sir\nno\nmaybe\n",
            "found 2",
            {"delimiter": "\t"},
            [{"text": t} for t in ("yes, sir", "no", "maybe")],
        ),
    ],
)
def test_ambiguous_files_are_refused_and_the_remedy_works(content, cause, remedy, rows, write):
    assert cause in until_error(Csv(), write(content))[1]
    assert rows_of(Csv(**remedy), write(content)) == rows


@pytest.mark.parametrize(
    ("content", "options", "texts"),
    [
        ("text,label,\nfoo,pos,\nbar,neg,\n\nbaz,pos,checked\nqux,neg,\nzap,pos,\n", {}, "foo|bar|baz|qux|zap"),
        ("text,label,\n\nfoo,a,x\nbar,b,y\nbaz,c,z\n", {}, "foo|bar|baz"),
        ("text,\nfoo,\nbar,checked\nbaz,\nqux,\n", {}, "foo|bar|baz|qux"),
        ("text,\nfoo,pos\nbar,neg\nbaz,pos\n", {}, "foo|bar|baz"),
        ("text,\nfoo,x\nbar,y\nbaz,z\n", {}, "foo|bar|baz"),
        ("text,\n\nfoo,NA\nbar,1\nbaz,2\n", {}, "foo|bar|baz"),
        ("text\na;b\nc;d\ne;f\n", {"delimiter": ","}, "a;b|c;d|e;f"),
        ("text,label\nfoo,a\n\nbar,b,x\nbaz,c,y\nqux,d,z\n", {"on_error": "skip"}, "foo"),
        ("#tag,text\na,foo,\nb,bar,\nc,baz,\n", {}, "foo|bar|baz"),
        ("text\nI came; I saw\nRed; blue\nUp; down\n", {"delimiter": ","}, "I came; I saw|Red; blue|Up; down"),
    ],
)
def test_rows_that_may_be_data_are_not_taken_for_a_title(content, options, texts, write):
    rows, message = until_error(Csv(), write(content))
    assert rows == [] and "else header_line=1" in message
    assert [row["text"] for row in rows_of(Csv(header_line=1, **options), write(content))] == texts.split("|")


def test_notes_that_look_like_a_table_are_passed_over_on_request(write):
    file = write("author,Ann\nteam,Blue\n\n" + table())
    assert "a title, pass header_line=4" in until_error(Csv(), file)[1]
    assert typed(rows_of(Csv(header_line=4), file)) == typed(ROWS)


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (",text\n0,a\n1,b\n", [{"column_1": 0, "text": "a"}, {"column_1": 1, "text": "b"}]),
        ("0,1,2\n4,5,6\n", [{"0": 4, "1": 5, "2": 6}]),
        ('a, b\nx, "y, z"\n', [{"a": "x", "b": "y, z"}]),
        ('text\n"a, b"\n""\nc; d\ntext\n', [{"text": text} for text in ("a, b", "", "c; d", "text")]),
        ("text\na; b\n", [{"text": "a; b"}]),
        ("a,b\nx,y,\n", [{"a": "x", "b": "y"}]),
        ("text,\nx,\ny,\n", [{"text": "x"}, {"text": "y"}]),
        ("Notes\ntext,note\nx,\ny,\n", [{"text": "x", "note": ""}, {"text": "y", "note": ""}]),
        ("Notes,\na,b\nx,1\nz,2\n", [{"a": "x", "b": 1}, {"a": "z", "b": 2}]),
        ("a,b\n", []),
        ("", []),
    ],
)
def test_small_tables(content, rows, write):
    assert rows_of(Csv(), write(content)) == rows


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"x", "expected 2 cells separated by ',', found 1"),
        (b"x,y,z", "expected 2 cells separated by ',', found 3"),
        (b'"x"y,z', "a quote is out of place"),
        (b"caf\xe9,y", "not valid UTF-8"),
        (b"x\ry,z", "carriage return"),
        (b"x" * 2000, "longer than the limit"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("before", [1, 74, 100])
def test_a_bad_row_is_named_after_the_good_ones_or_skipped(bad, cause, before, write, small_blocks, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_LINE_BYTES", 1000)
    file = write(b"a,b\n" + b"x,y\n" * before + bad + b"\n" + b"x,y\n" * 400)
    rows, message = until_error(Csv(), file)
    assert len(rows) == before and message.startswith(f", line {before + 2}: ") and cause in message
    skipping = Csv(on_error="skip")
    lines = [line for line, _ in read_with_resumes(skipping, file)]
    assert lines == [line for line in range(2, before + 403) if line != before + 2]
    assert skipping.counts == {"skipped_rows": 1}


def test_an_open_quote_is_named_and_reads_no_further_than_the_limit(write, small_blocks, monkeypatch):
    file = write('a,b\nx,y\nx,"open\n' + "x,y\n" * 1000)
    rows, message = until_error(Csv(), file)
    assert len(rows) == 1 and message.startswith(", line 3: a quote is never closed (the row runs to line 1003)")
    skipping = Csv(on_error="skip")
    assert rows_of(skipping, file) == rows and skipping.counts == {"damaged_files": 1}
    monkeypatch.setattr(text_file, "MAX_LINE_BYTES", 1000)
    assert "line 3 is longer than the limit" in until_error(Csv(), file)[1]


def test_long_cells_are_read_without_touching_the_global_limit(write):
    limit = csv.field_size_limit()
    assert numbered(Csv().read(write("a,b\nx," + "y" * 3_000_000))) == [(2, {"a": "x", "b": "y" * 3_000_000})]
    assert csv.field_size_limit() == limit < 3_000_000


@pytest.mark.parametrize("mark", ",;\t|")
@pytest.mark.parametrize("before", [0, 100])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_quotes_that_may_swallow_rows_need_an_option(mark, before, on_error, write, small_blocks):
    file = write(("id,text\n" + "0,x\n" * before + '1,"We left\n2,It rained\n3,and came home."\n').replace(",", mark))
    rows, message = until_error(Csv(on_error=on_error), file)
    assert len(rows) == before and message.startswith(f", line {before + 2}: ")
    assert "quoted=False" in message and "multiline=True" in message
    assert [row["id"] for row in rows_of(Csv(quoted=False), file)[before:]] == [1, 2, 3]
    assert [row["text"].count("\n") for row in rows_of(Csv(multiline=True), file)[before:]] == [2]


@pytest.mark.parametrize("mark", ",;\t|")
def test_prose_of_several_lines_needs_no_option(mark, write):
    rows = [{"text": text, "label": 1} for text in ("Dear Ann,\nthanks", "Yes, well; so\nno, sir; no", "a\n\nb")]
    assert rows_of(Csv(), write(table(rows, delimiter=mark))) == rows


@pytest.mark.parametrize(
    ("second", "cause", "remedy", "values"),
    [
        ("k,v\ny,\n", "types={'v': int}", {"types": {"v": int}}, [1, None]),
        ("k,v\ny,007\n", "types={'v': str}", {"types": {"v": str}}, ["1", "007"]),
        ("k,v\ny,true\n", "as true or false, but as numbers", {"types": {"v": bool}}, [True, True]),
        ("y,z\n", "names=", {"names": ["k", "v"], "types": str}, ["1", "z"]),
    ],
)
def test_files_that_disagree_are_refused_by_every_reader(second, cause, remedy, values, write, tmp_path):
    paths = [write(text, f"{n}.csv").path for n, text in enumerate(["k,v\n", "k,v\nx,1\n", second])]
    assert len(tl.read_csv(paths[2]).cache()) == second.count("\n") - 1  # a part that must not be used again
    pipe = tl.read_csv(paths, on_error="skip")
    for reading in (pipe, pipe.shard(2, 3, by="file", tail="uneven"), tl.read_csv(paths).cache()):
        with pytest.raises(tl.DataError, match=r"2\.csv: .*1\.csv") as caught:
            list(reading)
        assert cause in str(caught.value)
    assert [row["v"] for row in tl.read_csv(paths, **remedy)] == values


def test_files_may_differ_where_nothing_is_lost(write):
    paths = [write(text, f"{n}.csv").path for n, text in enumerate(["k,v\nx,1\n", "k,v\n", "v;k;w\n2,5;;a\n"])]
    assert list(tl.read_csv(paths)) == [{"k": "x", "v": 1}, {"v": 2.5, "k": "", "w": "a"}]


def test_rows_of_empty_cells_are_counted(write):
    pipe = tl.read_csv(write("a,b\n1,2\n,\n3,4\n").path)
    assert len(list(pipe)) == 2 and pipe.counts == {"blank_rows": 1}


def test_a_missing_column_is_named(write):
    assert until_error(Csv(["c"]), write("a,b\nx,y\n"))[1] == ": no column 'c' (the header has ['a', 'b'])"
