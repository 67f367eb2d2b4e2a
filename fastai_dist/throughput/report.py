"""From the ranks' timings to a table, and to the sentence that names the bottleneck. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import pandas as pd

from ..process.timing import COMPUTING, DATA
from ..watchdog.stalls import name_ranks

WAITING = "waiting"
ACTIVITIES = [DATA, COMPUTING, WAITING]
_WORTH_NAMING = 0.15  # the share of the time that a bottleneck costs, at least
_MOSTLY = 0.5

# For a slow link, by what the ranks wait for most.
_FEWER_WAITS = {
    "batch norm": "most of it in batch norm, so try sync_bn=False or a larger bs",
    "the other ranks' callbacks": "most of it after your callbacks' batch events, so handle fewer, or raise bs",
}
_FEWER_STEPS = "raise bs, use GradientAccumulation, or try a faster link"


@dataclass(frozen=True)
class RankTimes:
    """What one rank has measured in the training passes of a fit. Times are in seconds."""

    rank: int
    items: int
    data: float
    computing: float
    waits: dict[str, float]  # for the other ranks, by what was waited for
    waits_by_step: list[float]  # in each of the latest steps
    whole_fit: float
    peak_bytes: int

    @property
    def waiting(self) -> float:
        return sum(self.waits.values())

    @property
    def busy(self) -> float:
        return self.data + self.computing

    @property
    def training(self) -> float:
        return self.busy + self.waiting


def to_frame(ranks: Sequence[RankTimes]) -> pd.DataFrame:
    """Return a DataFrame with a row for each rank."""
    rows = [
        (r.rank, r.items, r.items / r.training, r.data, r.computing, r.waiting, r.peak_bytes / 2**20) for r in ranks
    ]
    return pd.DataFrame(rows, columns=["rank", "items", "items/s", *ACTIVITIES, "peak MiB"]).set_index("rank")


def items_per_second(ranks: Sequence[RankTimes]) -> float:
    """Return the items that the job trains on in a second."""
    return sum(r.items for r in ranks) / max(r.training for r in ranks)


def headline(ranks: Sequence[RankTimes]) -> str:
    """Format the rate, and the time that it was measured in."""
    training = max(r.training for r in ranks)
    whole_fit = max(r.whole_fit for r in ranks)
    rate = items_per_second(ranks)
    return f"{rate:,.{0 if rate >= 100 else 1}f} items/s in training, which took {training:.1f} s of {whole_fit:.1f} s"


def table(ranks: Sequence[RankTimes]) -> str:
    """Format the figures as a table, with times as shares of each rank's total."""
    frame = to_frame(ranks).drop(columns="items")
    frame[ACTIVITIES] = frame[ACTIVITIES].div(frame[ACTIVITIES].sum(axis=1), axis=0)
    formats = {"items/s": "{:,.1f}".format, "peak MiB": "{:,.0f}".format, **dict.fromkeys(ACTIVITIES, "{:.0%}".format)}
    return str(frame.reset_index().to_string(index=False, formatters=formats, col_space=9))


def bottleneck(ranks: Sequence[RankTimes], sharded: bool = False) -> str:
    """Return a sentence that says what costs the most time, and what to try. A `sharded` model's waits are not seen."""
    training = fmean(r.training for r in ranks)
    outside = 1 - training / fmean(r.whole_fit for r in ranks)
    if outside > _MOSTLY:
        return (
            f"{outside:.0%} of the fit is not training, but validation and what is done between epochs: "
            "raise the validation loader's bs, or validate and save less often."
        )
    slow, others = _split_by_speed(ranks)
    lag = fmean(r.busy for r in slow) - fmean(r.busy for r in others) if others else 0.0
    data = fmean(r.data for r in others or ranks)
    link = _time_in_communication(ranks)
    uneven = min(r.waiting for r in ranks) - link
    worst = max(lag, data, link, uneven)
    if worst < _WORTH_NAMING * training:
        computing = fmean(r.computing for r in ranks) / training
        if sharded:
            return (
                f"{computing:.0%} of the time goes to computing and to the waits of shard='model', which can hide a "
                "slow rank or link: torch.profiler tells them apart."
            )
        return f"{computing:.0%} of the time goes to computing: to go faster, try mixed precision or more devices."
    if worst == lag:
        return _slow_ranks(slow, others)
    if worst == data:
        share = fmean(r.data for r in ranks) / training
        return f"{share:.0%} of the time goes to waiting for data: raise num_workers, or make the transforms cheaper."
    if worst == link:
        longest = max(ranks[0].waits, key=lambda what: min(r.waits.get(what, 0.0) for r in ranks))
        return f"{link / training:.0%} of the time goes to communication: {_FEWER_WAITS.get(longest, _FEWER_STEPS)}."
    return (
        f"{uneven / training:.0%} of the time goes to waiting for a different rank in each step: raise num_workers "
        "if a loader stalls now and then, and batch items of similar size."
    )


def _split_by_speed(ranks: Sequence[RankTimes]) -> tuple[list[RankTimes], list[RankTimes]]:
    """Return the ranks that are nearer to the slowest than to the fastest, and the others, if there are any."""
    middle = (min(r.busy for r in ranks) + max(r.busy for r in ranks)) / 2
    return [r for r in ranks if r.busy >= middle], [r for r in ranks if r.busy < middle]


def _time_in_communication(ranks: Sequence[RankTimes]) -> float:
    """Estimate the time spent on the link from the latest steps: in each, the last rank waits for nothing else."""
    steps = list(zip(*(r.waits_by_step for r in ranks)))
    waited = sum(map(fmean, steps))
    if not waited:
        return 0.0
    return min(sum(map(min, steps)) / waited * fmean(r.waiting for r in ranks), *(r.waiting for r in ranks))


def _slow_ranks(slow: list[RankTimes], others: list[RankTimes]) -> str:
    ratio = fmean(r.busy for r in slow) / fmean(r.busy for r in others)
    more_data = fmean(r.data for r in slow) - fmean(r.data for r in others)
    more_computing = fmean(r.computing for r in slow) - fmean(r.computing for r in others)
    if more_data > more_computing:
        advice = "in loading data: check the disk and the free cores there"
    elif [r.rank for r in slow] == [0]:
        advice = "in computing: look at what only it does (progress, logging, checkpoints), and at its device"
    else:
        advice = "in computing: look for another program on the device, or for throttling"
    verb = "is" if len(slow) == 1 else "are"
    finding = f"{name_ranks(r.rank for r in slow)} {verb} {ratio:.1f} times slower than the others, {advice}."
    return finding + _suggest_shares([*slow, *others])


def _suggest_shares(ranks: list[RankTimes]) -> str:
    """Return advice on the `shares` with which all ranks would be busy for equally long."""
    if not all(r.items and r.busy for r in ranks):
        return ""
    speeds = [r.items / r.busy for r in sorted(ranks, key=lambda r: r.rank)]
    shares = ", ".join(f"{round(speed / min(speeds), 1):g}" for speed in speeds)
    return f" If the hardware differs, pass shares=[{shares}] to distrib_ctx."
