"""The name under which a Learner that was pickled with 0.1.0 holds its `CheckpointOptions`."""

from .manager import CheckpointOptions as Options

__all__ = ["Options"]
