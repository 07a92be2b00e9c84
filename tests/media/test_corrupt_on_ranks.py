"""With 1% of the images corrupt, real ranks take equal steps, see the same rows and resume exactly."""

import zlib
from itertools import islice

import pytest
import torch
import torch.distributed as dist

import torch_loaders as tl
from tests.media.photos import encoded, photo
from tests.media.shards import write_tar
from tests.ranks import run_ranks
from tests.support import through_json

COUNT, GLOBAL_BATCH, SAVED_AT = 600, 12, 240
DAMAGE = {7: b"", 130: b"<html>404</html>", 222: slice(700), 301: slice(-40), 468: slice(20), 599: slice(700)}
SHAPES = [(48, 32), (32, 48), (40, 40)]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")

    def members(number):
        jpeg, damage = encoded(photo(*SHAPES[number % 3], number % 5), "JPEG"), DAMAGE.get(number, slice(None))
        yield f"{number}.jpg", damage if isinstance(damage, bytes) else jpeg[damage]
        yield f"{number}.cls", b"%d" % number

    for shard in range(3):
        write_tar(folder / f"{shard}.tar", [each for n in range(200 * shard, 200 * shard + 200) for each in members(n)])
    return str(folder / "{0..2}.tar")


def of_one_size(shards, ranks):
    rows = tl.read_webdataset(shards, indexed=True).shuffle(1).shard()
    return rows.decode_images(size=16, crop="random", flip=True, on_error="replace").batch(GLOBAL_BATCH // ranks)


def in_buckets(shards, ranks):
    rows = tl.read_webdataset(shards, indexed=True, sizes=True).aspect_buckets([(16, 24), (24, 16), (16, 16)])
    batches = rows.shuffle(1).bucket(size=4, by="size").take(150).shard()
    return batches.decode_images(size="size", flip=True, on_error="replace")


def rows_of_all_ranks(batches, by_row):
    """A rank with a step more or less would fail in the collective."""
    for batch in batches:
        own = [
            (int(number), zlib.crc32(image.numpy())) for number, image in zip(batch["cls"], batch["image"], strict=True)
        ]
        dist.all_gather_object(each := [None] * dist.get_world_size(), own)
        yield [row for some in (zip(*each, strict=True) if by_row else each) for row in some]
    dist.all_reduce(torch.zeros(1))


def train(rank, shards, states):
    ranks, results = dist.get_world_size(), {}
    for build in (of_one_size, in_buckets):
        by_row, pipe = build is of_one_size, build(shards, ranks)
        loader = pipe.loader(num_workers=ranks - 1)
        steps = rows_of_all_ranks(loader, by_row)
        first = [row for step in islice(steps, SAVED_AT // (GLOBAL_BATCH if by_row else 4 * ranks)) for row in step]
        state = through_json(loader.state_dict())
        rest = [row for step in steps for row in step]
        resumed = build(shards, ranks).to_torch()
        resumed.load_state_dict(states.get(build.__name__, [state])[0])
        again = [row for step in rows_of_all_ranks(resumed, by_row) for row in step]
        results[build.__name__] = first + rest, again, (state, len(first)), pipe.counts.get("replaced_rows", 0)
    return results


def test_one_two_and_three_ranks_agree(shards):
    expected, states = {}, {}
    for ranks in (1, 2, 3):
        results = run_ranks(train, ranks, shards, states, group_timeout=60)
        for name, (rows, resumed, state, _) in results[0].items():
            assert rows == expected.setdefault(name, rows)
            seen = {number for number, _ in rows}
            assert len(seen) == len(rows) - len(DAMAGE) >= COUNT - 4 - len(DAMAGE) and not seen & DAMAGE.keys()
            assert resumed == rows[states.get(name, state)[1] :]
            assert sum(each[name][3] for each in results) == len(DAMAGE)
            states[name] = state  # the next job goes on from this one's
