"""Writing frozen weights once, to a file that later checkpoints refer to.

`requires_grad=False` does not make a tensor constant: a momentum teacher is changed through `.data`, and fastai's
optimizers move a frozen weight that has a gradient of zeros. So at each save a digest says which are unchanged.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ...common.digest import digest
from .group import RankGroup
from .staging import nbytes

_MIN_FILE_BYTES = 1 << 20
DigestsByName = dict[str, list[bytes]]  # by a tensor's name, those of its parts in the order of the ranks


class FrozenFile(NamedTuple):
    """A file of frozen weights, and the tensors that one checkpoint takes from it."""

    file: str
    names: list[str]
    is_new: bool  # the file has yet to be written
    digests: DigestsByName  # of the tensors in the file

    def contains(self, name: str, whole: Tensor) -> bool:
        """Return whether the file has exactly these values under `name`."""
        if name not in self.digests:
            return False
        count = len(self.digests[name])
        rows = -(-len(whole) // count) if count > 1 else 0  # as FSDP2 cuts a tensor up
        parts = [whole[rank * rows : (rank + 1) * rows] for rank in range(count)] if rows else [whole]
        return [digest([part]) for part in parts] == self.digests[name]


class FrozenWeightsTracker:
    """Tracks which tensors are unchanged, and which are stored. `group` is the ranks that write tensors."""

    def __init__(self) -> None:
        self.file = ""
        self._in_file: DigestsByName = {}
        self._last_seen: DigestsByName = {}
        self._last_step = -1

    def begin(self, tensors: dict[str, Tensor], group: RankGroup, loaded: dict[str, Any] | None) -> None:
        """Record the untrained tensors as a fit begins. `loaded` is the resumed checkpoint's `frozen` entry, if any."""
        self._last_seen, _ = _gather(tensors, group)
        self._last_step = -1
        if loaded:
            self.file = loaded["file"]
            self._in_file = {name: seen for name, seen in self._last_seen.items() if name in loaded["names"]}

    def choose(self, tensors: dict[str, Tensor], group: RankGroup, new_file: str, step: int) -> FrozenFile | None:
        """Choose which of the tensors that are not trained to leave out of the checkpoint after `step`.

        A new file is begun if enough of them are not in the current one, and have stayed as they were while training.
        """
        digests, sizes = _gather(tensors, group)
        in_file = [name for name, now in digests.items() if self._in_file.get(name) == now]
        stable = [name for name, now in digests.items() if self._last_seen.get(name) == now != self._in_file.get(name)]
        is_new = step != self._last_step and sum(sizes[name] for name in stable) >= _MIN_FILE_BYTES
        self._last_seen = digests
        self._last_step = step
        if is_new:
            return FrozenFile(new_file, in_file + stable, True, {name: digests[name] for name in in_file + stable})
        return FrozenFile(self.file, in_file, False, self._in_file) if in_file else None

    def set_current(self, current: FrozenFile | None) -> None:
        """Record the file that the newest checkpoint refers to. Any other may be deleted from now on."""
        self.file = current.file if current else ""
        self._in_file = current.digests if current else {}


def _gather(tensors: dict[str, Tensor], group: RankGroup) -> tuple[DigestsByName, dict[str, int]]:
    """All-gather the digests and the total size of each tensor's shards. Every rank must call this."""
    digests: DigestsByName = {}
    sizes: dict[str, int] = {}
    own = {name: (digest([tensor]), nbytes([tensor])) for name, tensor in tensors.items()}
    for of_rank in group.all_gather("the frozen weights", own):
        for name, (of_part, size) in of_rank.items():
            digests.setdefault(name, []).append(of_part)
            sizes[name] = sizes.get(name, 0) + size
    return digests, sizes
