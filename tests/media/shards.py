"""Small tars, written by `tarfile`."""

import io
import json
import tarfile

import numpy as np
from PIL import Image


def tar_of(members, **options):
    """Each member is `(name, bytes)`, or `(name, target, tarfile type)` for one without data."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w", errors="surrogateescape", **options) as tar:
        for name, data, *kind in members:
            info = tarfile.TarInfo(name)
            if kind:
                info.type, info.linkname, data = kind[0], data, b""
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return content.getvalue()


def write_tar(path, members, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_of(members, **options))
    return path


def sample(number, size=10):
    """A row, and its members."""
    row = {"__key__": f"s{number}", "bin": bytes([number % 256]) * size, "cls": number, "json": {"n": number}}
    fields = {"bin": row["bin"], "cls": b"%d" % number, "json": json.dumps(row["json"]).encode()}
    return row, [(f"s{number}.{field}", data) for field, data in fields.items()]


def rows_of(numbers, size=10):
    return [sample(number, size)[0] for number in numbers]


def members_of(numbers, size=10):
    return [member for number in numbers for member in sample(number, size)[1]]


def write_shards(folder, counts, size=10):
    """Samples that count up from 0."""
    for shard, count in enumerate(counts):
        first = sum(counts[:shard])
        write_tar(folder / f"{shard:03}.tar", members_of(range(first, first + count), size))
    return folder


def classes(pipe):
    return [int(number) for item in pipe for number in np.ravel(item["cls"])]


def picture(width, height, kind="JPEG", **options):
    Image.new("RGB", (width, height)).save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def npy(array, **options):
    np.save(content := io.BytesIO(), array, **options)
    return content.getvalue()
