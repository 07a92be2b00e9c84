import functools
import http.server
import os
import random
import threading
import zipfile
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import torch_loaders as tl
from tests.s3 import HOST, FaultyProxy, bucket  # noqa: F401
from torch_loaders.core.errors import DataError
from torch_loaders.io.braces import expand_braces
from torch_loaders.io.paths import check_paths, expand_paths

# ruff: noqa: F811 (the fixture is imported)


def forms(text):
    return [form for entry in expand_braces(text) for form in entry]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x{008..010}", "x008 x009 x010"),
        ("{8..10}", "8 9 10"),
        ("{0..010..5}", "000 005 010"),
        ("{10..08}", "10 09 08"),
        ("{3..3}", "3"),
        ("{-1..1}", "-1 0 1"),
        ("a{a..c}", "aa ab ac"),
        ("{b,a}{1..2}", "b1 b2 a1 a2"),
        ("{a,b{1..2},{c,d}e}.x", "a.x b1.x b2.x ce.x de.x"),
        ("a{,.gz}", "a a.gz"),
        ("{x}{}{1..}{1..b}{1..3..0}", "{x}{}{1..}{1..b}{1..3..0}"),
        ("{x{1,2}}", "{x1} {x2}"),
        ("}a,b{c,{1,2}", "}a,b{c,1 }a,b{c,2"),
    ],
)
def test_braces_stand_for_names(text, expected):
    assert forms(text) == expected.split()


def test_braces_expand_as_webdatasets_do():
    peer, draw = pytest.importorskip("braceexpand"), random.Random(0)

    def text(depth):
        low, high = (str(draw.randrange(12)).zfill(draw.randrange(4)) for _ in range(2))
        options = ",".join(text(depth - 1) for _ in range(2 if depth else 0))
        return draw.choice(["", "a", "b/"]) + draw.choice(["c", f"{{{low}..{high}}}", f"{{x,{options}}}"])

    for path in (text(2) + text(1) for _ in range(200)):
        assert forms(path) == list(peer.braceexpand(path)), path


@pytest.mark.parametrize("braces", ["{0..99999999999999999999999}", "{0..999}{0..999}{a,b}", "{a," * 2000 + "}" * 2000])
def test_too_many_names_are_refused_before_any_is_made(braces):
    with pytest.raises(DataError, match=r"the most is 1,000,000|nested over"):
        len(tl.list_files(f"x-{braces}"))


@pytest.fixture(params=["local", "memory", "s3"])
def store(request, tmp_path):
    """Puts files, each of which holds its name, in a folder whose own name looks like a pattern; and lists them."""
    bucket = request.getfixturevalue("bucket") if request.param == "s3" else None
    top = bucket.url if bucket else f"memory://{tmp_path}" if request.param == "memory" else tmp_path
    options = bucket.options if bucket else {}

    def listed(path, names=(), root="v{1,2}"):
        fs = bucket.fs if bucket else fsspec.filesystem(request.param, auto_mkdir=True)
        for name in names:
            fs.pipe_file(f"{top}/{root}/{name}", name.encode())
        files = expand_paths(check_paths(f"{top}/{root}/{path}"), options)
        assert [file.refreshed() for file in files] == files
        listed.partitions = [dict(file.partition) for file in files]
        return [file.read_range(0, 99).decode() for file in files]

    return listed


def test_files_come_in_the_order_of_the_braces_and_once(store):
    shards = [f"s-{number:03}.tar" for number in range(12)]
    assert store("s-{000..011}.tar", [*shards, "s-012.tar", "a/10", "a/2", "b/1"]) == shards
    assert store("s-{011..000}.tar") == shards[::-1]
    assert store("s-{002..000}.*") == store("*-{002..000}.tar") == shards[2::-1]
    assert store("{b,a}") == store("{b,a}/") == store("{b,a}/*") == store("{b/1,a/{2,10}}") == ["b/1", "a/2", "a/10"]
    assert store("{a/10,a,a/*,a/2}") == ["a/10", "a/2"]
    assert store("s-{{001..002},{000..002}}.tar") == [shards[1], shards[2], shards[0]]


def test_a_choice_after_a_star_is_part_of_the_glob(store):
    names = ["a/1.png", "a/2.jpg", "a/10.png", "b/c/3.jpg"]
    assert store("a/*.{jpg,png,webp}", [*names, "a/4.txt", "a/._1.png", "a/_SUCCESS"]) == names[:3]
    assert store("**/*.{jpg,png,*g}") == store("{a,b}/**/*.{png,jpg}") == names
    assert store("*/{c,d,1.png}") == ["a/1.png", "b/c/3.jpg"]
    assert store("*/{_SUCCESS,x}") == ["a/_SUCCESS"]
    with pytest.raises(DataError, match=r"a/\*\.gif or .*a/\*\.bmp: no file matches"):
        store("a/*.{gif,bmp}")


@pytest.mark.parametrize(
    ("path", "missing"),
    [
        ("d/s-{00..11}.tar", r"s-07\.tar: no such file, and .*s-\{00\.\.11\}\.tar asks for it"),
        ("d/s-{06..07}.tar", r"s-07\.tar: no such file"),
        ("d/s-{0..11}.tar", r"s-0\.tar: no such file"),
        ("d/*-{00..11}.{tar,tgz}", r"\*-07\.tar or .*: no file matches"),
        ("{d,e}/*.tar", r"e/\*\.tar: no file matches"),
        ("d/s-00.{tar,tgz}", r"s-00\.tgz: no such file"),
    ],
)
def test_a_missing_shard_is_an_error_that_names_it(store, path, missing):
    with pytest.raises(DataError, match=missing):
        store(path, [f"d/s-{number:02}.tar" for number in range(12) if number != 7])


def test_names_that_exist_are_never_patterns(store):
    names = ["x{1,2}", "x1", "x2", "{a,b}/1", "a/1", "b/1", "d/{0..1}.txt", "d/0.txt", "d/1.txt", "{0..9999999}"]
    assert store("x{1,2}", names) == store("x{1,2}*") == ["x{1,2}"]
    assert store("{a,b}") == store("{a,b}/*") == store("{a,b}/{1..1}") == ["{a,b}/1"]
    assert store("*/{0..1}.txt") == ["d/{0..1}.txt"]
    assert store("{0..9999999}") == ["{0..9999999}"]
    assert store("{p,q} [1]/*", ["p [1]/1", "q [1]/1", "q 1/1"]) == ["p [1]/1", "q [1]/1"]


def test_folders_in_braces_give_partition_columns(store):
    names = ["k=0/year=2023/lang=en/a", "k=0/year=2024/lang=de/a"]
    for path in ["k=0/year={2023..2024}", "k=0/year={2023,2024}/*/a", "k=0/{year=2023/lang=en,year=2024/lang=de}/a"]:
        assert store(path, names) == names
        assert store.partitions == [{"year": 2023, "lang": "en"}, {"year": 2024, "lang": "de"}]


def test_a_range_in_a_bucket_costs_one_listing(bucket):
    names = [f"s-{number:03}-of-300.tar" for number in range(300)]
    bucket.put(dict.fromkeys(names, b""))
    for path in ("s-{000..299}-of-300.tar", "s-{000..299}-*.{tar,tgz}"):
        with FaultyProxy(bucket.endpoint) as proxy:
            files = expand_paths([f"{bucket.url}/{path}"], proxy.options)
        assert [file.path for file in files] == [f"{bucket.url}/{name}" for name in names]
        assert len(proxy.methods) < 10


def test_a_server_that_cannot_list_is_asked_for_several_shards_at_once(tmp_path):
    together, asked = threading.Barrier(4), []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            asked.append(self.path)
            if self.command == "HEAD" and self.path.endswith("?wait") and "%7B" not in self.path:
                together.wait(20)
            return super().send_head()

        def list_directory(self, path):
            self.send_error(403)

        def log_message(self, *arguments):
            pass

    for number in range(4):
        (tmp_path / f"{number}.txt").write_text(str(number))
    (tmp_path / "{0,1}.txt").write_text("literal")
    with http.server.ThreadingHTTPServer((HOST, 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://{HOST}:{server.server_port}"
        try:
            assert len(tl.list_files(f"{url}/{{0..3}}.txt?wait")) == 4
            assert [row["text"] for row in tl.read_text(f"{url}/{{3..1}}.txt?v=1")] == ["3", "2", "1"]
            assert list(tl.read_text(f"{url}/{{0,1}}.txt")) == [{"text": "literal"}]
            asked.clear()
            with pytest.raises(DataError, match=r"/4\.txt: no such file"):
                len(tl.list_files(f"{url}/{{0..9999}}.txt"))
            assert len(asked) < 600
        finally:
            server.shutdown()


def test_braces_work_in_either_link_of_a_chain(tmp_path):
    for name in "ab":
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            for number in range(9):
                archive.writestr(f"{number}.txt", f"{name}{number}")
    for inner, outer, texts in [("{8..0}", "a", [f"a{8 - n}" for n in range(9)]), ("1*", "{b,a}", ["b1", "a1"])]:
        assert [row["text"] for row in tl.read_text(f"zip://{inner}.txt::file://{tmp_path}/{outer}.zip")] == texts


def test_readers_take_braces_and_list_them_anew(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(3):
        Path(f"{number}.jsonl").write_text(f'{{"n": {number}}}')
        pq.write_table(pa.table({"n": [number]}), f"{number}.parquet")
    pipe = tl.read_jsonl(["{2..1}.jsonl", Path("./{0,./0}.jsonl")])
    assert list(pipe) == list(pipe.cache("cache")) == list(tl.read_parquet("{2..0}.parquet"))
    assert [row["n"] for row in pipe] == [2, 1, 0]
    os.remove("1.jsonl")
    with pytest.raises(DataError, match=r"1\.jsonl: no such file"):
        list(pipe)
