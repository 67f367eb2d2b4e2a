"""Records what has run whole and what was gathered, for the line that tells the user."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import nn

from ..common.wording import abbreviate
from .draws import Draws

_LARGE = 128 << 20  # bytes a step


@dataclass
class Summary:
    """The choices of a session's batches so far."""

    divided: set[nn.Module] = field(default_factory=set)
    whole: dict[object, str] = field(default_factory=dict)  # each module's or transform's name, and the reason
    readers: dict[str, str] = field(default_factory=dict)  # other code that has seen the batch, and its declaration
    gathered: dict[str, None] = field(default_factory=dict)  # the names of the fields and values, in order
    gathered_bytes: int = 0
    exact_draws: bool | None = None  # None if nothing draws for each row
    drawing: set[nn.Module] = field(default_factory=set)  # the modules that do

    def record_gather(self, names: Iterable[str], nbytes: int) -> None:
        """Count a gather."""
        self.gathered.update(dict.fromkeys(names))
        self.gathered_bytes += nbytes

    def record_draws(self, draws: Draws) -> None:
        """Count a divided call's random numbers."""
        if modules := draws.modules:
            self.drawing.update(module for module in modules if module is not None)
            self.exact_draws = draws.is_exact and self.exact_draws is not False

    def describe(self, model: nn.Module) -> str:
        """Return one line about one step. It is empty if everything ran on slices, and drew no random numbers."""
        sentences = []
        innermost = [text for code, text in self.whole.items() if not self._has_whole_part(code)]
        if innermost or not self.divided:
            weights = sum(param.numel() for param in model.parameters())
            divided = sum(param.numel() for param in {p for module in self.divided for p in module.parameters()})
            sentences.append(f"{divided / max(weights, 1):.0%} of the weights run on slices.")
        if innermost:
            named = abbreviate(innermost, separator="; ", before_count="; and ")
            sentences.append(f"Runs whole: {named}.")
        if self.readers:
            sentences.append(f"Sees the global batch: {', '.join(self.readers)}.")
        if total := self.gathered_bytes:
            cost = ", which is costly" if total > _LARGE else ""
            sentences.append(f"Each step gathers {_size(total)} ({', '.join(self.gathered)}){cost}.")
        if declarations := sorted({*self.readers.values(), *(["per_rank = True"] if innermost else [])} - {""}):
            sentences.append(f"If such code is right on a slice, declare so with {' or '.join(declarations)}.")
        if self.exact_draws is not None:
            sentences.append("Dropout is one process's." if self.exact_draws else "Each rank draws its own dropout.")
        return " ".join(sentences)

    def _has_whole_part(self, code: object) -> bool:
        return isinstance(code, nn.Module) and any(part in self.whole for part in code.modules() if part is not code)


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:.1f} KiB"
