"""The name under which a Learner that was pickled with 0.1.0 holds its `PendingWeights`."""

from .meta.materialize import PendingWeights

__all__ = ["PendingWeights"]
