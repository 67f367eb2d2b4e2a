"""The name under which a Learner that was pickled with 0.1.0 holds its `Options`."""

from ..options import Options

__all__ = ["Options"]
