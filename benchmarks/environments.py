"""Environments for peers whose requirements do not fit beside ours."""

from __future__ import annotations

import subprocess
import sysconfig
import venv
from pathlib import Path

# Each peer, and what it needs that the main environment lacks. torchvision is left out: tokens do not need it.
PEERS = {
    "zephon": ("zephon==0.2.0", "msgpack optree tenacity wrapt"),
    "datatrove": ("datatrove==0.10.1", "dill humanize loguru multiprocess regex"),
    "litdata": ("litdata==0.2.76", "lightning-utilities boto3 requests tifffile obstore"),
    "mosaicml-streaming": ("mosaicml-streaming==0.13.0", "numpy<2.2 Brotli python-snappy zstd catalogue pillow"),
    "spdl": ("spdl==0.8.0", "spdl-core==0.8.0 spdl-io==0.8.0"),
}


def peer_python(name: str, data: Path) -> str | None:
    """An interpreter that sees the peer first and this environment, torch included, behind it."""
    folder = data / "environments" / name
    python = str(folder / "bin/python")
    if not (folder / "ready").exists():
        venv.create(folder, with_pip=True, clear=True)
        package, needs = PEERS[name]
        for arguments in (needs.split(), ["--no-deps", package]):
            if subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments]).returncode:
                return None
        own_packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        (own_packages / "main.pth").write_text(sysconfig.get_path("purelib"))
        (folder / "ready").touch()
    return python
