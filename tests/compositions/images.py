"""The models of `decode_images` and `aspect_buckets`. A map first gives each row a small PNG."""

import io
import math

import numpy as np
from PIL import Image

from tests.compositions import maps
from tests.compositions.model import only_if
from tests.compositions.roles import OTHER
from torch_loaders.media.crops import DRAWS, random_box

SIZES = ([(2, 4), (3, 3), (4, 2)], [(3, 5), (5, 4)])


def add_photo(row):
    id = int(row["id"])
    pixels = np.random.default_rng(id).integers(0, 256, (4 + 2 * (id % 3), 4 + 2 * (id % 4), 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return row | {"photo": file.getvalue()}


def with_photos(step):
    options = {"draft": False} if step == "decode_images" else {}
    return lambda pipe, _, **given: getattr(pipe.map(add_photo), step)(column="photo", **given, **options)


def _with_photos(model):
    only_if(not model.batched and all("id" in row for row in model.some_rows()))
    return maps.map(model, add_photo)


def decode_images(model, size, crop, flip, seed, **_):
    only_if(crop or size != 2)  # rows of several shapes have tests of their own
    model, (height, width) = _with_photos(model), (size, size) if size == 2 else size

    def change(row, key):
        image = Image.open(io.BytesIO(row["photo"]))
        draws = [] if key is None else np.random.Generator(np.random.PCG64(key)).random(1 + DRAWS).tolist()
        zoom = min(image.width / width, image.height / height)
        left, top = (image.width - zoom * width) / 2, (image.height - zoom * height) / 2
        box = (left, top, image.width - left, image.height - top) if crop else None
        if crop == "random":
            box = random_box(image.size, (width, height), (0.08, 1), (3 / 4, 4 / 3), draws[1:])
        pixels = np.asarray(image.resize((width, height), Image.BILINEAR, box))
        return row | {"photo": (pixels[:, ::-1] if flip and draws[0] < 0.5 else pixels).tolist()}

    roles = model.roles | {"photo": OTHER}
    return maps.each_item(model, change, seed if flip or crop == "random" else None, roles=roles, images=True)


def aspect_buckets(model, sizes):
    def change(row):
        width, height = Image.open(io.BytesIO(row["photo"])).size
        nearest = min(sizes, key=lambda size: round(abs(math.log(width / height * size[0] / size[1])), 9))
        return row | {"size": list(nearest)}

    model = _with_photos(model)
    return maps.each_row(model, change, roles=model.roles | {"size": OTHER})
