import glob
import os
import pickle
import random
import re
from pathlib import Path

import pytest

from torch_loaders.core.errors import DataError
from torch_loaders.io.paths import check_paths, expand_paths, natural_key


@pytest.fixture
def listed(tmp_path, monkeypatch):
    """Make files in a working folder whose own name looks like a glob, then expand `paths` there."""
    root = tmp_path / ".my data [v1]"
    root.mkdir()
    monkeypatch.chdir(root)

    def listed(paths, names=()):
        for name in names:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(name)
        return [os.path.relpath(file.path) for file in expand_paths(check_paths(paths))]

    return listed


def test_folders_and_globs_expand_in_natural_order_and_lists_in_their_own(listed):
    names = ["d/2/a", "d/10/a", "d/part-02", "d/part-2", "d/part-10"]
    assert listed("d", names[::-1]) == listed("d/*") == listed("d/**") == listed(Path("d")) == names
    assert listed("**/a") == names[:2]
    assert listed(["d/part-10", "d/2", "d/part-10"]) == ["d/part-10", "d/2/a", "d/part-10"]
    assert listed(set(names)) == names


@pytest.mark.parametrize(
    "pattern", ["*/*.x", "**/*.x", "a/**/b/*.x", "**/**/1.x", "*/b/../1.x", "?/[!2].x", ".*/*.x", "*/.*.x"]
)
def test_a_pattern_matches_what_glob_matches(pattern, listed):
    names = ["1.x", "a/1.x", "a/2.x", "a/.3.x", "a/b/1.x", "a/c/b/1.x", "a/c/1.y", ".h/1.x", "b/1.x"]
    assert set(listed(pattern, names)) == set(map(os.path.relpath, glob.glob(pattern, recursive=True)))


def test_a_pattern_does_not_follow_a_link_back_up(listed):
    listed("a", ["a/1.x"])
    os.symlink("..", "a/up")
    assert listed("**/*.x") == ["a/1.x"]


@pytest.mark.parametrize("pattern", ["d/*/*.x", "d/*/1.x", "d/**/*.x", "d/*", "d/b/*.x", "d/b/c/*.x"])
def test_a_folder_that_a_pattern_cannot_read_is_an_error(pattern, listed, monkeypatch):
    listed("d", ["d/a/1.x", "d/b/1.x", "d/b/c/1.x"])

    def guarded(call, suffix):  # permissions would not bind root
        def guard(path, **options):
            if "/d/b/" in f"{path}{suffix}":
                raise PermissionError(13, "Permission denied")
            return call(path, **options)

        return guard

    monkeypatch.setattr(os, "scandir", guarded(os.scandir, "/"))
    monkeypatch.setattr(os, "stat", guarded(os.stat, ""))
    with pytest.raises(DataError, match=r"d/b.*: cannot be read: Permission denied"):
        listed(pattern)
    assert listed("d/a*/*.x") == ["d/a/1.x"]


def test_hidden_and_marker_files_are_left_out_unless_named(listed):
    clutter = ["d/_SUCCESS", "d/.a.crc", "d/._a", "d/.git/a", "d/_temporary/0/a", "d/__MACOSX/a", "d/Thumbs.db"]
    data = ["d/__init__.py", "d/_part", "d/a"]
    assert listed("d", clutter + data) == listed("d/*") == listed("d/**/*") == data
    assert listed("d/_SUCCESS") == listed("*/_SUCCESS") == ["d/_SUCCESS"]
    assert listed("d/.*.crc") == ["d/.a.crc"]
    assert listed("d/.git") == ["d/.git/a"]


def test_brackets_and_spaces_are_literal_where_such_a_path_exists(listed):
    assert listed("a [1].txt", ["a [1].txt", "a 1.txt", "b [x]/c.txt"]) == ["a [1].txt"]
    assert listed("a [0-9].txt") == ["a 1.txt"]
    assert listed("b [x]/*.txt") == listed("b [x]") == ["b [x]/c.txt"]


def test_links_are_followed_but_not_in_circles(listed):
    listed("d", ["d/a", "e/b"])
    os.symlink("../e", "d/link")
    os.symlink("../d", "e/back")
    assert listed("d") == ["d/a", "d/link/b"]
    os.symlink("nowhere", "d/broken")
    with pytest.raises(DataError, match="d/broken: no such file"):
        listed("d")


@pytest.mark.parametrize(
    ("path", "cause"),
    [("d/b", "no such file"), ("d/*.csv", "no file matches"), ("e/*", "no file matches"), ("d", "the folder holds no")],
)
def test_finding_nothing_is_an_error_that_names_the_path(path, cause, listed):
    with pytest.raises(DataError) as caught:
        listed(["a", path], ["a", "d/_SUCCESS"])
    assert f"{path}: {cause}" in str(caught.value)


def test_a_pipe_is_refused_without_waiting_on_it(listed):
    os.mkfifo("fifo")
    with pytest.raises(DataError, match="not a regular file"):
        listed("fifo")


def test_checking_makes_paths_absolute_and_needs_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")
    given = ["a/*.gz", "~/b", "file:///c", "s3://bucket/d", "zip://*.txt::s3://bucket/e.zip"]
    assert check_paths(iter(given)) == [f"{tmp_path}/a/*.gz", "/home/me/b", "/c", *given[3:]]
    for wrong in ([], "", None, [3], b"a", [["a"]]):
        with pytest.raises((TypeError, ValueError), match="path"):
            check_paths(wrong)


def test_a_source_file_reads_ranges_and_notices_changes(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"0123456789")
    (file,) = expand_paths([str(path)])
    assert pickle.loads(pickle.dumps(file)) == file == file.refreshed() and file.is_local
    assert [file.read_range(2, 4), file.read_range(8, 99), file.read_range(20, 30)] == [b"23", b"89", b""]
    (tmp_path / "b").write_bytes(b"9876543210")
    os.utime(tmp_path / "b", ns=(0, path.stat().st_mtime_ns))
    (tmp_path / "b").replace(path)
    assert file.refreshed().stamp != file.stamp
    path.write_bytes(b"012")
    with pytest.raises(DataError, match="shrunk"):
        file.read_range(0, 10)


def test_natural_order_compares_folder_by_folder_and_numbers_by_value():
    def obvious(path):
        names = (re.split("([0-9]+)", name) for name in path.split("/"))
        return [[int(part) if at % 2 else part for at, part in enumerate(parts)] for parts in names], path

    draw = random.Random(0)
    paths = ["".join(draw.choices("/////00129 -.aZé\1", k=draw.randrange(8))) for _ in range(20_000)]
    paths += [f"a{'9' * length}{end}" for length in range(40, 55) for end in ("", "/1")]
    assert sorted(paths, key=natural_key) == sorted(paths, key=obvious)
