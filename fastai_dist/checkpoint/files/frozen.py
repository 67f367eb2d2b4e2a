"""Frozen weights are written once, to a file that later checkpoints refer to.

`requires_grad=False` does not make a tensor constant: a momentum teacher is changed through `.data`, and fastai's
optimizers move a frozen weight that has a gradient of zeros. So at each save a digest says which are unchanged.
"""

from typing import NamedTuple

from torch import Tensor

from ...common.digest import digest
from .staging import nbytes
from .team import Team

_WORTH_A_FILE = 1 << 20  # bytes
Digests = dict[str, list[bytes]]  # by a tensor's name, those of its parts in the order of the ranks


class FrozenUse(NamedTuple):
    """The tensors that one checkpoint takes from a file of frozen weights."""

    file: str
    names: list[str]
    is_new: bool  # the file has yet to be written
    digests: Digests  # of the tensors in the file

    def holds(self, name: str, whole: Tensor) -> bool:
        """Whether the file has these very values under `name`."""
        if name not in self.digests:
            return False
        count = len(self.digests[name])
        rows = -(-len(whole) // count) if count > 1 else 0  # as FSDP2 cuts a tensor up
        parts = [whole[rank * rows : (rank + 1) * rows] for rank in range(count)] if rows else [whole]
        return [digest([part]) for part in parts] == self.digests[name]


class FrozenWeights:
    """Knows what the current file of frozen weights holds. `team` is the ranks that write tensors."""

    def __init__(self) -> None:
        self.file = ""
        self._in_file: Digests = {}
        self._last_seen: Digests = {}
        self._last_step = -1

    def note_start(self, tensors: dict[str, Tensor], team: Team, loaded: dict[str, object] | None) -> None:
        """Note the untrained tensors as a fit begins. `loaded` is what the checkpoint says of them, if it resumes."""
        self._last_seen, _ = _gather(tensors, team)
        self._last_step = -1
        if loaded:
            self.file = str(loaded["file"])
            self._in_file = {name: seen for name, seen in self._last_seen.items() if name in loaded["names"]}  # type: ignore[operator]

    def choose(self, tensors: dict[str, Tensor], team: Team, new_file: str, step: int) -> FrozenUse | None:
        """Choose which of the tensors that are not trained to leave out of the checkpoint after `step`.

        A new file is begun if enough of them are not in the current one, and have stayed as they were while training.
        """
        digests, sizes = _gather(tensors, team)
        in_file = [name for name, now in digests.items() if self._in_file.get(name) == now]
        settled = [name for name, now in digests.items() if self._last_seen.get(name) == now != self._in_file.get(name)]
        is_new = step != self._last_step and sum(sizes[name] for name in settled) >= _WORTH_A_FILE
        self._last_seen, self._last_step = digests, step
        if is_new:
            return FrozenUse(new_file, in_file + settled, True, {name: digests[name] for name in in_file + settled})
        return FrozenUse(self.file, in_file, False, self._in_file) if in_file else None

    def note_written(self, use: FrozenUse | None) -> None:
        """Note what the newest checkpoint refers to. Any other file may be deleted from now on."""
        self.file = use.file if use else ""
        self._in_file = use.digests if use else {}


def _gather(tensors: dict[str, Tensor], team: Team) -> tuple[Digests, dict[str, int]]:
    digests: Digests = {}
    sizes: dict[str, int] = {}
    own = {name: (digest([tensor]), nbytes([tensor])) for name, tensor in tensors.items()}
    for of_rank in team.all_gather("the frozen weights", own):
        for name, (of_part, size) in of_rank.items():
            digests.setdefault(name, []).append(of_part)
            sizes[name] = sizes.get(name, 0) + size
    return digests, sizes
