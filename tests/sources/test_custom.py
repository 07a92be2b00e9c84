"""What a `Source` or a `Format` may add to the little that it must define."""

import gzip

import numpy as np
import pytest

import torch_loaders as tl
from tests.support import ids, through_json
from torch_loaders.extend import DamagedFile, Format, Source, SourceFile, open_content, read_ranges, stored_indexes
from torch_loaders.testing import check_pipe


class Files(Source):
    def __init__(self, paths, storage_options=None):
        self.files, self.storage_options = paths, storage_options

    def choose_files(self, files):
        for file in files:
            self.note("empty_files", file.path, message=f"{file.path} is empty", count=int(not file.size))
        return [file for file in files if file.size]

    def __len__(self):
        return len(self.listed_files)

    def read(self, rows):
        files = [self.listed_files[row] for row in rows]
        contents = read_ranges([(file, 0, file.size) for file in files])
        return {"id": list(map(int, contents)), "name": [file.path.rpartition("/")[2] for file in files]}


class Named(Files):
    keyed_by_name = True


class Lines(Format):
    def read_from(self, file, mark):
        offset, first = mark or (0, 1)
        with open_content(file, offset) as lines:
            for number, line in enumerate(lines, first):
                if line.strip():
                    yield {"id": int(line)}, number, [offset, number]
                else:
                    self.note("blank_lines", file.path, number)
                offset += len(line)


@pytest.fixture
def folder(tmp_path):
    for name, text in {"a": "1", "b": "", "c": "2"}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_a_source_chooses_its_files_and_counts_the_others(folder, caplog):
    pipe = tl.Pipe(Files(folder))
    assert ids(pipe) == ids(pipe) == [1, 2] and len(Files(folder)) == 2
    assert pipe.counts == {"empty_files": 1} and caplog.text.count("b is empty") == 1
    (folder / "d").write_text("3")
    assert ids(pipe) == [1, 2, 3]


def test_rows_that_depend_on_names_are_keyed_by_them(folder):
    state = tl.Pipe(Named(folder)).state_dict(steps=1)
    assert tl.Pipe(Named(folder)).cache()[1]["name"] == "c"
    (folder / "c").rename(folder / "d")
    assert tl.Pipe(Named(folder)).cache()[1]["name"] == "d"
    with pytest.raises(tl.StateError):
        tl.Pipe(Named(folder)).load_state_dict(state)


def test_credentials_are_not_in_the_key(tmp_path, cache_folder):
    (tmp_path / "a").write_text("1")
    for token in ("old", "new"):
        assert ids(tl.Pipe(Files(f"local://{tmp_path}", {"token": token})).cache()) == [1]
    assert len(list(cache_folder.rglob("*.arrow"))) == 1


def test_what_reading_changes_in_a_source_is_not_in_its_state(folder):
    class Counting(Files):
        def read(self, rows):
            self.reads = getattr(self, "reads", 0) + 1
            return super().read(rows)

    pipe = tl.Pipe(Counting(folder))
    assert pipe[0]["id"] == 1
    (resumed := tl.Pipe(Counting(folder))).load_state_dict(pipe.state_dict(steps=1))
    assert ids(resumed) == [2]


def test_data_may_have_the_name_of_an_optional_method(folder):
    source = Files(folder)
    source.label, source.column_names = "cats", ["id"]
    assert "Files()" in repr(tl.Pipe(source)) and ids(tl.Pipe(source).where(lambda some: some["id"] > 1, "id")) == [2]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_format_with_marks(pack, tmp_path):
    (tmp_path / "a").write_bytes(pack(b"".join(b"%d\n\n" % number for number in range(30))))
    rows = iter(pipe := Lines().pipe(tmp_path))
    assert ids(next(rows) for _ in range(20)) == list(range(20))
    (resumed := Lines().pipe(tmp_path)).load_state_dict(through_json(pipe.state_dict()))
    assert ids(resumed) == list(range(20, 30)) and 10 <= resumed.counts["blank_lines"] < 20
    assert pipe.cache().trace(4)[0].line == 9


def test_a_format_with_marks_keeps_the_promises_and_names_its_faults(tmp_path):
    (tmp_path / "a").write_text("1\n\n2\n3\n4\n")
    check_pipe(lambda: Lines().pipe(tmp_path))
    (tmp_path / "b").write_text("5\n\n6\nseven\n")
    with pytest.raises(ValueError, match=r"in Lines, at .*b, after line 3"):
        list(Lines().pipe(tmp_path))


def test_damage_does_not_turn_into_an_end(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(b"words")[:-1])
    with open_content(SourceFile.local(str(tmp_path / "a"))) as content:
        for _ in range(2):
            with pytest.raises(DamagedFile, match="cut off"):
                content.read()


def test_an_index_is_kept_for_its_kind_version_and_files(folder):
    files, calls = [SourceFile.local(str(folder / name)) for name in "abc"], []

    def build(group):
        calls.append(len(group))
        return {"sizes": np.array([file.size for file in group], np.uint8), "none": np.zeros((0, 2))}

    for kind, version in (("one", 1), ("one", 1), ("two", 1), ("one", 2)):
        first, second = stored_indexes(kind, [files[:2], files[2:]], build, version=version)
        assert (first["sizes"].tolist(), second["sizes"].tolist(), first["none"].shape) == ([1, 0], [1], (0, 2))
    assert calls == [2, 1] * 3
    with pytest.raises(TypeError, match="arrays of numbers"):
        stored_indexes("three", [files], lambda group: {"objects": np.array([None])})
