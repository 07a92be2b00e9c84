# ruff: noqa: F811 (fixtures are imported)
import gzip
import json
import random

import numpy as np
import pytest

from tests.formats.reading import numbered, read_with_resumes, rows_of, small_blocks, typed, until_error, write  # noqa: F401
from torch_loaders.core.ragged import Ragged
from torch_loaders.formats import jsonl as json_rows
from torch_loaders.formats.jsonl import JsonLines

ROWS = [
    {"id": index, "text": f"é\u2028😀 {index}\u0085\x0c", "date": "2024-01-02", "zip": "007"} for index in range(40)
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "\n".join(LINES) + "\n"

FORMS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "joined files with marks": "".join(f"\ufeff{line}\n" for line in LINES),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank lines": "\n \r\n" + CLEAN.replace("\n", "\n\t\n") + "\n" * 900,
    "no last newline": CLEAN[:-1],
    "Ctrl-Z": CLEAN + "\x1a",
    "keys in another order": "\n".join(json.dumps(dict(sorted(r.items(), reverse=r["id"] % 2))) for r in ROWS),
    "array on one line": json.dumps(ROWS, ensure_ascii=False),
    "indented array": "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n") + "\n",
    "indented objects": "\n".join(json.dumps(row, indent=2, ensure_ascii=False) for row in ROWS),
    "gzipped UTF-16 array": gzip.compress(json.dumps(ROWS, ensure_ascii=False).encode("utf-16")),
    **{name: ("\ufeff" + CLEAN).encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")},
    **{f"{name} with no mark": CLEAN.encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32-le")},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_rows_and_resumes(form, write, small_blocks):
    found = read_with_resumes(JsonLines(), write(FORMS[form]))
    assert typed([row for _, row in found]) == typed(ROWS)


def test_line_numbers_are_true(write):
    file = write('\ufeff{"a": "x\u2028y"}\r\n\r\n{"a": "b"}\r\n{"a": "c"}')
    assert numbered(JsonLines().read(file)) == [(1, {"a": "x\u2028y"}), (3, {"a": "b"}), (4, {"a": "c"})]
    assert numbered(JsonLines().read(write('[\n{"a":\n1},\n\n{"a": 2}]'))) == [(2, {"a": 1}), (5, {"a": 2})]


@pytest.mark.parametrize("content", ["", "\n\n", "\ufeff", "[]", "[\n]\n", gzip.compress(b"")])
def test_empty_files_have_no_rows(content, write):
    assert rows_of(JsonLines(), write(content)) == []


SCALARS = [
    *("0", "-0", "7", "1.0", "-0.0", "2.5e-3", "1E400", "NaN", "-Infinity", "true", "false", "null", "1e19", "0.1"),
    *(str(number) for number in (2**53 + 1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 2**64, 10**30)),
    *('"12"', '"[[1]]"', '"a\\u0000b"', '"\\u005b"', '"é \\ud83d\\ude00"', '"\\": [1"'),
]
KEYS = ['"a"', '"b"', '"ids"', '"\\u0061"', '"a\\u0000"', '""', '"é/~"']


def random_json(rng, depth=0):
    choice = rng.random()
    if depth == 0 or (choice < 0.1 and depth < 3):
        return (
            "{" + ", ".join(f"{rng.choice(KEYS)}: {random_json(rng, depth + 1)}" for _ in range(rng.randrange(4))) + "}"
        )
    if choice < 0.4:
        return json.dumps([rng.randrange(-5, 70_000) for _ in range(rng.randint(1, 4))])
    if choice < 0.7 and depth < 3:
        items = [random_json(rng, depth + 1) if rng.random() < 0.6 else "3" for _ in range(rng.randint(depth == 1, 3))]
        return "[" + rng.choice([",", " , "]).join(items) + "]"
    return rng.choice(SCALARS)


def expected_value(value):
    kinds = set(map(type, value)) if type(value) is list else None
    if kinds == {int} and all(-(2**63) <= number < 2**63 for number in value):
        return np.array(value, np.int64)
    if kinds in ({float}, {int, float}) and all(type(x) is float or abs(x) <= 2**53 for x in value):
        return np.array(value, np.float64)
    return np.array(value) if kinds == {bool} else value


@pytest.mark.parametrize("names", [None, ["a"]])
@pytest.mark.parametrize("with_simdjson", [False, True])
def test_rows_equal_json_loads_under_either_parser(with_simdjson, names, write, small_blocks, monkeypatch):
    monkeypatch.setattr(json_rows, "_NUMBER_LIST", json_rows.re.compile(b"" if with_simdjson else b"never"))
    rng = random.Random(0)
    lines = [random_json(rng) for _ in range(4000)]
    rows = [row for row in map(json.loads, lines) if not names or "a" in row]
    expected = [{key: expected_value(row[key]) for key in names or row} for row in rows]
    found = rows_of(JsonLines(names, "skip" if names else "raise"), write("\n".join(lines)))
    for row, wanted in zip(found, expected, strict=True):
        assert typed(row) == typed(wanted)


def test_token_rows_arrive_as_one_ragged_column(write):
    (block,) = JsonLines().read(write('{"ids": [1, 70000], "text": "a [b]"}\n{"ids": [], "text": ""}\n'))
    column = block.columns["ids"]
    assert isinstance(column, Ragged) and column.values.dtype == np.int64
    assert (column.values.tolist(), column.offsets.tolist()) == ([1, 70000], [0, 2, 2])


def test_late_missing_and_changing_keys_keep_their_own_values(write, small_blocks):
    rows = [{"n": 1}] * 100 + [{"n": 1.5}, {"n": None}, {}, {"n": 2, "late": "x"}]
    assert typed(rows_of(JsonLines(), write("\n".join(map(json.dumps, rows))))) == typed(rows)


@pytest.mark.parametrize("template", ["{}\n", "[{}]"])
def test_lone_surrogates_are_replaced_and_counted(template, write):
    reader = JsonLines()
    file = write(template.format('{"x": NaN, "text": "a\\ud800b \\ud83d\\ude00", "m": [{"\\udc00": "\\\\ud800"}]}'))
    expected = {"x": float("nan"), "text": "a\ufffdb 😀", "m": [{"\ufffd": "\\ud800"}]}
    assert typed(rows_of(reader, file)) == typed([expected])
    assert reader.counts == {"repaired_rows": 1}
    assert len(rows_of(reader, write(template.format('{"x": NaN, "text": "\\ud83d\\ude00"}'), "sound"))) == 1
    assert reader.counts == {"repaired_rows": 1}


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"id": 1, "text": "cut', "invalid JSON"),
        (b'{"id": 1} {"id": 2}', "Extra data"),
        (b"[1, 2]", "must be a JSON object, found a list"),
        (b"null", "must be a JSON object, found null"),
        (b'{"id": "caf\xe9"}', "not valid UTF-8 (byte e9)"),
        (b'{"text": "x"}', "no column 'id' (the row has ['text'])"),
        (b'{"id": ' + b"9" * 5000 + b"}", "invalid JSON"),
        (b'{"id": ' + b"[" * 100 + b"]" * 100 + b"}", "limit of 100 levels"),
        (b'{"id": ' + b"[" * 100_000, "limit of 100 levels"),
        (b"\x1b[2J\0", "\\x1b[2J\\x00"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named_after_the_good_rows_or_skipped_and_counted_once(bad, cause, write, small_blocks, caplog):
    file = write(CLEAN.encode() + bad + b"\n" + CLEAN.encode())
    ids = [{"id": row["id"]} for row in ROWS]
    rows, message = until_error(JsonLines(["id"]), file)
    assert rows == ids and message.startswith(", line 41: ") and cause in message
    skipping = JsonLines(["id"], "skip")
    assert [row for _, row in read_with_resumes(skipping, file)] == ids * 2
    assert skipping.counts == {"skipped_rows": 1}
    assert [record.name for record in caplog.records] == ["torch_loaders"] and "line 41" in caplog.text


def test_nesting_up_to_the_limit_is_read(write):
    line = '{"a": ' + "[" * 99 + '"x"' + "]" * 99 + "}"
    assert rows_of(JsonLines(), write(line)) == [json.loads(line)]


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (b"", ", line 41: the JSON array is cut off"),
        (b',\n{"id": ', ", line 42: invalid JSON"),
        (b',\n{"id":\n oops}]', ", line 43: invalid JSON"),
        (b'\n{"id": 1}]', ", line 42: invalid JSON: expected ','"),
        (b",\n12345]", ", line 42: a row must be a JSON object"),
        (b',\n{"id": "\xe9"}]', ", line 42: the text is not valid UTF-8"),
        (b']\n[{"id": 1}]', ", line 42: more follows the JSON array"),
    ],
)
def test_faults_in_an_array_are_named(ending, message, write, small_blocks):
    file = write(("[\n" + ",\n".join(LINES)).encode() + ending)
    rows, found = until_error(JsonLines(), file)
    assert rows == ROWS and found.startswith(message)
    skipping = JsonLines(on_error="skip")
    assert rows_of(skipping, file) == ROWS and skipping.counts.total() == 1


def test_an_array_reads_the_same_wherever_its_pieces_end(write, small_blocks):
    row = '{"a": -Infinity, "b": "\\ud83d\\ude00😀", "c": false, "d": 1.5e+10}'
    for shift in range(80):
        rows = rows_of(JsonLines(), write("[" + " " * shift + ",".join([row] * 6) + "]"))
        assert rows == [json.loads(row)] * 6


def test_another_encoding_is_read_when_named(write):
    assert rows_of(JsonLines(encoding="cp1252"), write('{"a": "é€"}'.encode("cp1252"))) == [{"a": "é€"}]
    assert rows_of(JsonLines(encoding="cp1252"), write('{"a": "é€"}'.encode("utf-8-sig"))) == [{"a": "é€"}]
    rows, message = until_error(JsonLines(encoding="cp1252"), write(b'{"a": 1}\n{"a": "\x81"}'))
    assert (rows, message) == ([{"a": 1}], ", line 2: the text is not valid cp1252")


def test_a_line_of_100_megabytes(write):
    rows = rows_of(JsonLines(), write(b'{"text": "a"}\n{"text": "' + b"x" * 100_000_000 + b'"}\n{"text": "b"}'))
    assert [len(row["text"]) for row in rows] == [1, 100_000_000, 1]


@pytest.mark.parametrize(
    "arguments", [{"columns": []}, {"columns": ["a", "a"]}, {"columns": [1]}, {"on_error": "x"}, {"encoding": "hex"}]
)
def test_bad_arguments_are_refused_by_name(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        JsonLines(**arguments)
