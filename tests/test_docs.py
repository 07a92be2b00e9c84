"""The manual's samples run as they stand, and its links lead somewhere."""

import gzip
import json
import os
import random
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

from tests.media.shards import picture, write_tar
from tests.ranks import run_ranks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^( *)```(?P<info>[^\n`]*)\n(?P<code>.*?)^\1```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\(([^)\s]+)\)|\b(?:src|srcset|href)=\"([^\"]+)\"")
WORDS = ["the", "a", "of", "and", "in", "river", "stone", "town", "old", "new", "boat", "road", "runs", "sees"]
NO_LAUNCHER = dict.fromkeys(["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])


def name_of(page):
    return str(page.relative_to(ROOT))


def samples(page):
    """(code, whether to run it) for each Python block, behind blank lines so that errors give the page's line."""
    text = page.read_text(encoding="utf-8")
    return [
        ("\n" * text.count("\n", 0, block.start("code")) + textwrap.dedent(block["code"]), "no-run" not in info)
        for block in FENCE.finditer(text)
        if (info := block["info"].split())[:1] == ["python"]
    ]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def corpus():
    """Four files of 50 rows: about 400,000 tokens, which is two dozen batches of 8 x 2048."""
    rng = random.Random(0)

    def line():
        text = " ".join(rng.choices(WORDS, k=rng.randint(20, 4000)))
        return json.dumps({"text": text, "source": rng.choice(["web", "books", "code"])}) + "\n"

    return {f"{n:02}.jsonl.gz": gzip.compress("".join(line() for _ in range(50)).encode(), 1) for n in range(4)}


def write_image_shards(folder):
    """Four tars of 20 JPEGs with captions, classes and scores. One image is cut off."""
    for shard in range(4):
        members = []
        for number in range(20 * shard, 20 * shard + 20):
            jpeg = picture(*[(320, 240), (240, 320)][number % 2])[: 700 if number == 33 else None]
            fields = {"jpg": jpeg, "txt": b"A dark night", "cls": b"%d" % (number % 5 == 0)}
            fields["json"] = b'{"score": %d}' % (number % 4 + 5)
            members += [(f"{number:06}.{name}", data) for name, data in fields.items()]
        write_tar(folder / f"{shard:03}.tar", members)


def run_as_script(rank, folder, filename, blocks):
    os.chdir(folder)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    for code in blocks:
        exec(compile(code, filename, "exec"), vars(main))


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=name_of)
def test_samples_run(page, corpus, tmp_path):
    for code, _ in samples(page):
        compile(code, str(page), "exec")
    (tmp_path / "data").mkdir()
    for name, content in corpus.items():
        (tmp_path / "data" / name).write_bytes(content)
    if "shards/" in page.read_text(encoding="utf-8"):
        write_image_shards(tmp_path / "shards")
    blocks = [code for code, runs in samples(page) if runs]
    run_ranks(run_as_script, 1, tmp_path, str(page), blocks, init=False, env=NO_LAUNCHER, timeout=180)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    broken = []
    for match in LINK.finditer(re.sub(r"`[^`\n]*`", "", prose(page))):
        link = match[1] or match[2]
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
