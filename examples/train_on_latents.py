"""From tar shards of images to cached latents, and a small flow model trained on them. Run it again to resume.

    python examples/train_on_latents.py                   # on shards that it draws itself, a few images corrupt
    python examples/train_on_latents.py "shards/{000..127}.tar" --resolution 256
    torchrun --nproc-per-node 2 examples/train_on_latents.py

The ranks encode the images between them, once. Each batch holds latents of one shape, and the sequence of batches
depends only on the data and the seed, so a run may go on with another number of ranks. It needs the extra `images`.
"""

import argparse
import io
import os
import tarfile
import tempfile
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image, ImageDraw
from torch import nn

import torch_loaders as tl

CHANNELS = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*", help="WebDataset shards: files, folders, globs or braces")
    parser.add_argument("--resolution", type=int, default=64, help="each bucket has about its square in pixels")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=8, help="rows in a step on each rank")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoints/train_on_latents.pt"))
    parser.add_argument("--checkpoint-every", type=int, default=10)
    return parser.parse_args()


def draw_shards(folder: Path) -> None:
    """Four shards of 100 ellipses with captions, in three shapes. Every hundredth JPEG is cut off."""
    rng, colours = np.random.default_rng(0), ["red", "green", "blue", "orange", "purple"]
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    for shard in range(4):
        with tarfile.open(draft / f"{shard:03}.tar", "w") as tar:
            for number in range(100 * shard, 100 * shard + 100):
                size, colour = [(160, 120), (120, 160), (128, 128)][rng.integers(3)], rng.choice(colours)
                image, jpeg = Image.new("RGB", size, "white"), io.BytesIO()
                ImageDraw.Draw(image).ellipse([*rng.integers(0, 40, 2), *rng.integers(80, 120, 2)], colour)
                image.save(jpeg, "JPEG")
                pixels = jpeg.getvalue()[: 900 if number % 100 == 42 else None]
                for field, data in {"jpg": pixels, "txt": f"an ellipse in {colour}".encode()}.items():
                    member = tarfile.TarInfo(f"{number:06}.{field}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    draft.rename(folder)


class Encoder(nn.Module):
    """Stands in for a pretrained VAE: frozen, and an eighth of the size on each side."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, CHANNELS, 8, stride=8)

    @torch.no_grad()
    def forward(self, columns: dict) -> dict:
        """Images of one size go through the model together."""
        by_size, latents = defaultdict(list), {}
        for row, image in enumerate(columns["image"]):
            by_size[image.shape].append(row)
        for rows in by_size.values():
            pixels = torch.from_numpy(np.stack([columns["image"][row] for row in rows])).to(self.patches.weight.device)
            encoded = self.patches(pixels.permute(0, 3, 1, 2) / 127.5 - 1)
            latents |= zip(rows, encoded.to("cpu", torch.bfloat16), strict=True)
        kept = {name: columns[name] for name in ("__key__", "size")}
        return kept | {"latents": [latents[row] for row in range(len(latents))]}


def add_noise(batch: dict, rng: np.random.Generator) -> dict:
    """Drawn from the seed, the epoch and the batch, so a checkpoint needs no random state."""
    shape = batch["latents"].shape
    return batch | {"noise": rng.standard_normal(shape, np.float32), "time": rng.random(shape[0], np.float32)}


def flow_loss(model: nn.Module, batch: dict) -> torch.Tensor:
    """The model learns the way from a latent to its noise, from a point between them."""
    latents, noise, time = batch["latents"].float(), batch["noise"], batch["time"].view(-1, 1, 1, 1)
    inputs = torch.cat([torch.lerp(latents, noise, time), time.expand_as(latents[:, :1])], dim=1)
    return nn.functional.mse_loss(model(inputs), noise - latents)


def main() -> None:
    args = parse_arguments()
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    drawn = args.checkpoint.parent / "ellipses"
    if not args.paths and rank == 0 and not drawn.exists():
        draw_shards(drawn)
    if ranks > 1:
        dist.barrier()

    torch.manual_seed(0)
    latents = (
        tl.read_webdataset(args.paths or drawn)
        .aspect_buckets(args.resolution)
        .decode_images(size="size", on_error="skip")
        .map_batches(Encoder().to(device).eval(), batch_size=64)
        .cache()
    )
    batches = (
        latents.shuffle(args.seed)
        .bucket(size=args.batch_size, by="size", drop_last=True)
        .repeat()
        .shard()
        .random_map(add_noise, args.seed)
        .prefetch()
        .to_torch(device)
    )
    count = len(latents)  # every rank asks, so that all of them build
    if rank == 0:
        print(f"{count:,} latents, {latents.counts.get('skipped_rows', 0):,} bad images left out", flush=True)

    layers = nn.Conv2d(CHANNELS + 1, 32, 3, padding=1), nn.SiLU(), nn.Conv2d(32, CHANNELS, 3, padding=1)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    done = 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location=device, weights_only=True)
        batches.load_state_dict(saved["data"])
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
        if rank == 0:
            print(f"resumed after step {done}" + "; raise --steps to go on" * (done >= args.steps), flush=True)
    trained = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

    with batches:
        for step, batch in zip(range(done + 1, args.steps + 1), batches, strict=False):
            loss = flow_loss(trained, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            height, width = batch["size"][0].tolist()
            reports = [(loss.item(), f"{height}x{width}:{zlib.crc32(' '.join(batch['__key__']).encode()):08x}")] * ranks
            if ranks > 1:
                dist.all_gather_object(reports, reports[0])
            if rank == 0:
                losses, names = zip(*reports, strict=True)
                print(f"step {step:4}  loss {sum(losses) / ranks:.6f}  batches {' '.join(names)}", flush=True)
                if step % args.checkpoint_every == 0 or step == args.steps:
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                    torch.save(state | {"data": batches.state_dict()}, draft := args.checkpoint.with_suffix(".tmp"))
                    draft.replace(args.checkpoint)  # a kill in mid-write leaves the last checkpoint whole
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except tl.LoaderError as error:
        raise SystemExit(f"error: {error}") from None
