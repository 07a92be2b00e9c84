"""JPEGs to shuffled `uint8` batches: the middle square of each, resized with an antialiased bilinear filter."""

from __future__ import annotations

import functools
import io
import os
import subprocess
import tarfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .environments import peer_python
from .harness import Run, Target, Workload

BATCH, SHARDS, DISTINCT = 32, 8, 16
CORES = os.cpu_count() or 1


class Job(NamedTuple):
    width: int
    height: int
    side: int
    count: int

    def folder(self, run: Run) -> Path:
        return run.kept / f"jpegs-{self.width}-{self.count}"

    def files(self, run: Run, extension: str) -> list[str]:
        return sorted(map(str, self.folder(run).glob(f"*.{extension}")))


LARGE, SMALL = Job(1600, 1200, 256, 256), Job(500, 375, 224, 1024)


def photo(width: int, height: int, seed: int) -> bytes:
    """Sharp shapes under texture at every scale, at about 2 bits a pixel, as photographs on the web have."""
    from PIL import Image, ImageDraw

    rng = np.random.default_rng(seed)
    scene = Image.new("RGB", (width, height), "grey")
    for _ in range(40):
        corners = rng.random((3, 2)) * (width, height)
        ImageDraw.Draw(scene).polygon(corners.ravel().tolist(), tuple(rng.integers(30, 226, 3).tolist()))
    light = np.zeros((height, width), np.float32)
    for cell in (1, 3, 9, 27, 81):
        noise = rng.normal(0, 4 if cell == 1 else 7, (-(-height // cell), -(-width // cell))).astype(np.float32)
        light += np.asarray(Image.fromarray(noise).resize((width, height)))
    pixels = (np.asarray(scene) + light[..., None]).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=88)
    return file.getvalue()


def prepare(job: Job, run: Run) -> None:
    """The same images as files and as tar shards."""
    folder = job.folder(run)
    if (folder / "ready").exists():
        return
    folder.mkdir(exist_ok=True)
    photos = [photo(job.width, job.height, seed) for seed in range(DISTINCT)]
    for shard, numbers in enumerate(np.array_split(np.arange(job.count), SHARDS)):
        with tarfile.open(folder / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in numbers:
                (path := folder / f"{number:05}.jpg").write_bytes(photos[number % DISTINCT])
                tar.add(path, path.name)
    (folder / "ready").touch()


def measure(job: Job, run: Run, batches: Callable[[], Iterable[Any]]) -> None:
    run.measure(batches, lambda batch: batch["image"])
    run.result["value"] *= 1e6 / (3 * job.side**2)


def ours(job: Job, processes: bool, run: Run) -> None:
    import torch_loaders as tl

    samples = tl.read_webdataset(job.files(run, "tar"), indexed=True)
    len(samples)  # builds the index, which later runs would find in the cache folder
    pipe = samples.shuffle(0).decode_images(size=job.side).batch(BATCH)
    measure(job, run, lambda: pipe.prefetch(workers=CORES, processes=processes).to_torch())


def with_pillow(side: int, draft: bool, source: str | bytes) -> dict[str, Any]:
    from PIL import Image

    with Image.open(source if isinstance(source, str) else io.BytesIO(source)) as image:
        if draft:
            image.draft("RGB", (side, side))
        left, top = (image.width - min(image.size)) / 2, (image.height - min(image.size)) / 2
        box = left, top, image.width - left, image.height - top
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        return {"image": np.array(rgb.resize((side, side), Image.Resampling.BILINEAR, box))}


class Files:
    def __init__(self, paths: list[str], decode: Callable[[str], Any]) -> None:
        self.paths, self.decode = paths, decode

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self.decode(self.paths[index])


def data_loader(job: Job, draft: bool, run: Run) -> None:
    from torch.utils.data import DataLoader

    files = Files(job.files(run, "jpg"), functools.partial(with_pillow, job.side, draft))
    files[0]  # loads Pillow's plugins before the workers start
    measure(job, run, lambda: DataLoader(files, BATCH, shuffle=True, num_workers=CORES))


def webdataset(job: Job, draft: bool, run: Run) -> None:
    import webdataset as wds

    with_pillow(job.side, draft, job.files(run, "jpg")[0])
    samples = wds.WebDataset(job.files(run, "tar"), shardshuffle=SHARDS, empty_check=False).shuffle(100)
    decoded = samples.map(lambda sample: with_pillow(job.side, draft, sample["jpg"]))
    measure(job, run, lambda: wds.WebLoader(decoded, batch_size=BATCH, num_workers=CORES))


def spdl(job: Job, run: Run) -> None:
    """FFmpeg's `lowres` is its `draft`, set here for images whose size is known."""
    import spdl.io
    import torch
    from spdl.pipeline import PipelineBuilder

    paths, halvings = job.files(run, "jpg"), (job.height // job.side).bit_length() - 1
    width, height = job.width >> halvings, job.height >> halvings
    crop = f"crop={height}:{height}:{(width - height) // 2}:0"  # in numbers: the filter is not told of the halvings
    decode = functools.partial(
        spdl.io.load_image_batch,
        width=None,
        height=None,
        decode_config=spdl.io.decode_config(decoder_options={"lowres": str(halvings)}),
        filter_desc=f"{crop},scale={job.side}:{job.side}:flags=bilinear,format=pix_fmts=rgb24",
    )
    decode(paths[:1])

    def batches() -> Iterable[Any]:
        builder = PipelineBuilder().add_source(np.random.default_rng(0).permutation(paths).tolist()).aggregate(BATCH)
        pipeline = builder.pipe(decode, concurrency=CORES).add_sink(4).build(num_threads=CORES)
        with pipeline.auto_stop():
            yield from ({"image": torch.from_numpy(spdl.io.to_numpy(buffer))} for buffer in pipeline)

    measure(job, run, batches)


def spdl_python(data: Path) -> str | None:
    """SPDL also needs FFmpeg's libraries, which come from the system's packages."""
    python = peer_python("spdl", data)
    check = "from spdl.io.utils import get_ffmpeg_versions; get_ffmpeg_versions()"
    return python if python and not subprocess.run([python, "-c", check], capture_output=True).returncode else None


def workload(name: str, job: Job, times: float, drafts: tuple[bool, ...]) -> Workload:
    contenders = {
        "torch_loaders, threads": functools.partial(ours, job, False),
        "torch_loaders, processes": functools.partial(ours, job, True),
    }
    for peer, contender in {"DataLoader with Pillow": data_loader, "webdataset": webdataset}.items():
        contenders |= {peer + ", draft" * draft: functools.partial(contender, job, draft) for draft in drafts}
    return Workload(
        name,
        f"JPEGs of {job.width} × {job.height} to batches of {job.side} × {job.side}",
        contenders | {"SPDL": functools.partial(spdl, job)},
        [Target("torch_loaders, threads", ("DataLoader with Pillow", "webdataset"), at_least=times)],
        unit="images/s",
        prepare=functools.partial(prepare, job),
        heading=f"{job.width} × {job.height} to {job.side}",
        pythons={"SPDL": spdl_python},
    )


WORKLOADS = [workload("large_jpegs", LARGE, 3, (False, True)), workload("small_jpegs", SMALL, 1, (False,))]
