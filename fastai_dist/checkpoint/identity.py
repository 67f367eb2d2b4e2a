"""`Identity`: refuses a checkpoint of another experiment, and says what differs."""

import warnings
from typing import Any

from fastai.learner import Learner

from ..errors import DistributedError
from ..process import rng
from ..training import agreement
from ..training.session import Session
from . import experiment
from .describing import Description
from .experiment import Circumstances, Difference
from .reading import Checkpoint

_MAX_NAMED = 3
_suggested_lrs: list[float] = []


def lr_find(original: Any, learn: Learner, *args: Any, **kwargs: Any) -> Any:
    """`lr_find`, noting what it suggests. A script that trains at that rate may get another in its next run."""
    suggestions = original(learn, *args, **kwargs)
    _suggested_lrs[:] = map(float, suggestions or ())
    return suggestions


class Identity:
    """The experiment of one fit, as it is before the fit begins. Used on rank 0.

    `volatile` names what earlier fits have changed by running, such as a dropout rate that a callback sets. A run that
    skips those fits has other values there, so they are not compared. This fit adds to it.
    """

    def __init__(self, session: Session, volatile: set[str]) -> None:
        self._session = session
        self._volatile = volatile
        self._circumstances = Circumstances(session.job.world_size if session.job else 1, list(_suggested_lrs))
        self._description, failures = self._describe()
        for part, error in failures.items():
            warnings.warn(
                f"CheckpointCallback cannot inspect {part} ({type(error).__name__}: {error}), so it will not notice "
                "a change there. If you make one, give it another folder.",
                stacklevel=1,
            )

    def _describe(self) -> tuple[Description, dict[str, Exception]]:
        session = self._session
        random_state = rng.get_state(session.backend)  # a schedule may draw numbers
        try:
            return experiment.describe_fit(session.learn, self._circumstances.world_size, session.options.split_batches)
        finally:
            rng.set_state(random_state, session.backend)

    def note_changes(self) -> None:
        """Find out what the fit has changed."""
        before = self._description
        now, _ = self._describe()
        changed = {d.name for d in experiment.differences(before, now)} | (before.keys() ^ now.keys())
        self._volatile.update(name for name in changed if not experiment.is_hyperparameter(name))

    def to_state(self) -> dict[str, Any]:
        """What a checkpoint keeps of it."""
        circumstances = self._circumstances._asdict()
        return {"experiment": self._description, "circumstances": circumstances, "volatile": sorted(self._volatile)}

    def check(self, checkpoint: Checkpoint) -> None:
        """Raise if the checkpoint is of another experiment, and warn of a difference that does not make it one."""
        state = checkpoint.state
        if state["format"] == 1:
            refused, tolerated = self._compare_format_1(state["fingerprint"])
        else:
            saved = {name: value for name, value in state["experiment"].items() if name not in self._volatile}
            then = Circumstances(**state["circumstances"])
            refused, tolerated = experiment.compare(saved, self._description, then, self._circumstances)
            self._volatile.update(state["volatile"])
        if refused:
            is_data = any(" set" in difference.name for difference in refused)
            raise DistributedError(
                f"The checkpoint {checkpoint} is from another experiment, and is left as it is. It differs in "
                f"{_listed(refused)}.\nTo resume it, undo the change"
                f"{' (a random split or random data needs set_seed)' if is_data else ''}. To start afresh, give "
                "CheckpointCallback another folder, or delete this one. To train on from its weights, call "
                f"learn.load_checkpoint({str(checkpoint.storage)!r}) first, and use another folder."
            )
        if tolerated:
            warnings.warn(
                f"The checkpoint {checkpoint} differs in {_listed(tolerated)}. That can come from another machine, "
                "another number of ranks or a missing seed, so it is used, but the result is not that of an unbroken "
                "run. If you have changed the experiment, give CheckpointCallback another folder.",
                stacklevel=1,
            )

    def _compare_format_1(self, saved: dict[str, Any]) -> experiment.Verdict:
        """Format 1 holds the layers, the epochs, the groups, and the digests by which ranks compare their data."""
        now = {**self._description, **agreement.of_data(self._session.learn)}
        verdict = experiment.Verdict([], [])
        for difference in experiment.differences(saved, now):
            may_be_measured = difference.name.startswith("the Normalize statistics")
            (verdict.tolerated if may_be_measured else verdict.refused).append(difference)
        return verdict


def _listed(found: list[Difference]) -> str:
    more = f"; and in {len(found) - _MAX_NAMED} more" if len(found) > _MAX_NAMED else ""
    return "; in ".join(map(str, found[:_MAX_NAMED])) + more
