"""A SageMaker training job's input channels, and the loader's state among its checkpoints."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..cache.disk import write_atomically
from ..core.errors import DataError, LoaderError, StateError
from ..core.node import Node
from ..distributed import launcher
from ..distributed.messages import exchange
from ..distributed.topology import Topology
from ..io.paths import check_paths, expand_paths

CHECKPOINTS = "/opt/ml/checkpoints"
"""The folder that SageMaker keeps in step with the estimator's `checkpoint_s3_uri`."""

_INPUT_CONFIG = Path("/opt/ml/input/config/inputdataconfig.json")
logger = logging.getLogger("torch_loaders")


@dataclasses.dataclass(frozen=True)
class Channel:
    """An input channel, which any reader takes as its `paths`. If `divided`, each host holds other files."""

    name: str
    path: str
    divided: bool = False

    def __fspath__(self) -> str:
        return self.path

    def files(self, pattern: str = "") -> list[str]:
        """The files on this host, or those that match a glob such as "*.json.gz", in natural order."""
        return [file.path for file in expand_paths(check_paths(os.path.join(self.path, pattern)))]

    def shard(self, pipe: Any) -> Any:
        """This rank's rows of a pipe over the channel, in place of `pipe.shard()`. Every rank calls it.

        A divided channel is sharded within each host, and all ranks stop with the one that has the fewest rows.
        """
        if not self.divided:
            return pipe.shard()
        what, here = f"shard() of the channel {self.name!r}", Topology.current()

        def place() -> tuple[str, int]:
            for source in pipe._feed.node.walk():
                source.source_files()  # a host may have got no file at all
            return launcher.host_name(), here.data_rank

        places = dict.fromkeys(exchange(what, place))
        if len(places) > here.data_size:
            raise ValueError(
                f"the channel {self.name!r} is divided among hosts, but ranks that must see the same rows are on "
                "different hosts: keep each model replica on one host, or use distribution='FullyReplicated'"
            )
        local = sorted(data_rank for host, data_rank in places if host == launcher.host_name())
        if not pipe._feed.node.traits.endless:
            shares = exchange(what, lambda: len(pipe) // len(local))
            if not min(shares):
                raise DataError(f"the channel {self.name!r} has too few rows for rank {shares.index(0)} to get one")
            if min(shares) < shares[here.rank] and here.data_rank == local[0]:
                left = len(pipe) - min(shares) * len(local)
                logger.warning("for equal steps, this host leaves out %d of its %d rows each epoch", left, len(pipe))
            pipe = pipe.take(min(shares) * len(local))
        return pipe.shard(local.index(here.data_rank), len(local))


def channel(name: str) -> Channel:
    """The input channel `name` of the job that this process belongs to."""
    if not (path := _path_of(name)):
        known = os.environ.get("SM_CHANNELS")
        hint = f"it has {known}" if known else f"outside SageMaker, set SM_CHANNEL_{name.upper()} to a folder"
        raise ValueError(f"this job has no channel {name!r}: {hint}")
    settings = _channel_settings().get(name, {})
    if settings.get("TrainingInputMode") == "Pipe":
        raise ValueError(f"the channel {name!r} is in Pipe mode, which can be read only once: use File or FastFile")
    return Channel(name, path, _is_divided(settings))


def check_not_divided(node: Node) -> None:
    """Refuse to shard over all ranks what SageMaker has already divided among the hosts."""
    if len(launcher.sagemaker_hosts()) < 2:
        return
    paths = [Path(path) for step in node.walk() for path in step.paths]
    for name, settings in _channel_settings().items():
        folder = _path_of(name)
        if folder and _is_divided(settings) and any(path.is_relative_to(os.path.abspath(folder)) for path in paths):
            raise ValueError(
                f"the channel {name!r} is divided among the hosts already (ShardedByS3Key), so shard() would lose "
                f"rows: use torch_loaders.sagemaker.channel({name!r}).shard(pipe)"
            )


def _path_of(name: str) -> str | None:
    variable = f"SM_CHANNEL_{name.upper()}"
    return os.environ.get(variable) or os.environ.get(re.sub(r"\W", "_", variable))


def _is_divided(settings: Mapping[str, Any]) -> bool:
    return settings.get("S3DistributionType") == "ShardedByS3Key" and len(launcher.sagemaker_hosts()) > 1


def _channel_settings() -> dict[str, dict[str, Any]]:
    source, text = "SM_INPUT_DATA_CONFIG", os.environ.get("SM_INPUT_DATA_CONFIG")
    if not text and _INPUT_CONFIG.exists():
        source, text = str(_INPUT_CONFIG), _INPUT_CONFIG.read_text()
    try:
        return {name: dict(settings) for name, settings in json.loads(text or "{}").items()}
    except (ValueError, TypeError, AttributeError):
        raise LoaderError(f"{source} must be a JSON object with an object for each channel, not {text!r}") from None


def save_state(pipe: Any, tag: str | int, directory: str | os.PathLike[str] = CHECKPOINTS) -> None:
    """Write this rank's `pipe.state_dict()` under the `tag` of the model's checkpoint. Every rank calls it.

    Each rank has a file of its own, as all hosts upload to one place. It does not communicate.
    """
    here = Topology.current()
    saved = json.dumps({"world_size": here.world_size, "state": pipe.state_dict()})
    write_atomically(_state_path(directory, tag, here.rank), saved.encode())


def load_state(pipe: Any, tag: str | int, directory: str | os.PathLike[str] = CHECKPOINTS) -> None:
    """Load what `save_state` wrote under `tag`. If all ranks had the same state, any number of ranks can load it."""
    here = Topology.current()
    size, state = _read_state(_state_path(directory, tag, 0))  # files beyond `size` are left from a larger job
    if size == here.world_size:
        state = _read_state(_state_path(directory, tag, here.rank))[1]
    elif any(_read_state(_state_path(directory, tag, rank)) != (size, state) for rank in range(1, size)):
        raise StateError(
            f"{_state_path(directory, tag, 0).parent}: the {size} ranks that saved it each had a state of their own, "
            f"as with streams and divided channels, so {here.world_size} ranks cannot go on from it"
        )
    pipe.load_state_dict(state)


def _state_path(directory: str | os.PathLike[str], tag: str | int, rank: int) -> Path:
    if not re.fullmatch(r"[\w.=-]+", str(tag)):
        raise ValueError(f"a tag is a step number or a short name such as 'step-100', not {tag!r}")
    return Path(directory, f"loader-{tag}", f"rank-{rank}.json")


def _read_state(path: Path) -> tuple[int, Any]:
    try:
        saved = json.loads(path.read_bytes())
        return int(saved["world_size"]), saved["state"]
    except FileNotFoundError:
        raise StateError(f"{path}: no such file; every rank must call save_state() with this tag") from None
    except (ValueError, KeyError, TypeError) as error:
        raise StateError(f"{path}: the state is damaged: {error!r}") from error
