"""Frozen weights are written once, to a file that later checkpoints refer to.

`requires_grad=False` does not make a tensor constant: a momentum teacher is changed through `.data`, and fastai's
optimizers move a frozen weight that has a gradient of zeros. So at each save a digest says which are unchanged.
"""

from typing import NamedTuple

from torch import Tensor

from ..digest import digest
from .staging import nbytes
from .team import Team

_WORTH_A_FILE = 1 << 20  # bytes


class FrozenUse(NamedTuple):
    """The tensors that one checkpoint takes from a file of frozen weights."""

    file: str
    names: list[str]
    is_new: bool  # the file has yet to be written
    digests: dict[str, bytes]  # of this rank's tensors in the file


class FrozenWeights:
    """Knows what the current file of frozen weights holds. Each rank knows that of the tensors which it writes."""

    def __init__(self) -> None:
        self.file = ""
        self._in_file: dict[str, bytes] = {}
        self._last_seen: dict[str, bytes] = {}

    def adopt(self, file: str, tensors: dict[str, Tensor]) -> None:
        """Note that these tensors have just been loaded from `file`."""
        self.file = file
        self._in_file = {name: digest([tensor]) for name, tensor in tensors.items()}

    def choose(self, tensors: dict[str, Tensor], team: Team, new_file: str) -> FrozenUse | None:
        """Choose which of the tensors that are not trained to leave out of a checkpoint. `team` is its writers.

        A new file is begun if enough of them are not in the current one, and are as they were at the last save.
        """
        digests = {name: digest([tensor]) for name, tensor in tensors.items()}
        own = {
            name: (nbytes([tensors[name]]), self._in_file.get(name) == now, self._last_seen.get(name, now) == now)
            for name, now in digests.items()
        }
        self._last_seen.update(digests)
        posts = team.all_gather("the frozen weights", own)
        names = list({name: None for post in posts for name in post})
        in_file = {name for name in names if all(post[name][1] for post in posts if name in post)}
        settled = {name for name in names if all(post[name][2] for post in posts if name in post)} - in_file
        is_new = sum(post[name][0] for post in posts for name in settled & post.keys()) >= _WORTH_A_FILE
        if is_new:
            names = [name for name in names if name in in_file or name in settled]
            return FrozenUse(new_file, names, True, {name: digests[name] for name in names if name in digests})
        names = [name for name in names if name in in_file]
        return FrozenUse(self.file, names, False, self._in_file) if names else None

    def note_written(self, use: FrozenUse | None) -> None:
        """Note what the newest checkpoint refers to. Any other file may be deleted from now on."""
        self.file = use.file if use else ""
        self._in_file = use.digests if use else {}
