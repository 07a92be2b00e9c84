"""Input channels and checkpoints of a SageMaker training job."""

from .jobs import CHECKPOINTS, Channel, channel, load_state, save_state

__all__ = ["CHECKPOINTS", "Channel", "channel", "load_state", "save_state"]
