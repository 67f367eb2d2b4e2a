"""Holds all that a fit or an evaluation knows of which code runs on slices, and which on the global batch."""

from fastai.learner import Learner

from ..model.placement import Placement
from ..process.collectives import Collectives
from .divider import Divider
from .fields import Fields
from .summary import Summary
from .verdicts import Verdicts


class GlobalBatchState:
    """Lasts for one session. With `divides` off nothing gets a slice, which `verify_distributed` compares against."""

    def __init__(self, learn: Learner, collectives: Collectives, placement: Placement) -> None:
        self.divides = True
        self.summary = Summary()
        self.verdicts = Verdicts(learn, collectives, placement)
        self.divider = Divider(learn, collectives, self.verdicts, self.summary)
        self.fields = Fields(learn, collectives, self.summary)
        self.communicating_losses: dict[int, bool] = {}  # by id, for those that have been called
        self.has_begun = False
