"""The sentence that names the bottleneck, from timings that are made up."""

import pytest

from fastai_dist.throughput.report import RankTimes, bottleneck, headline, table


def timed(*ranks, waiting_for="the gradients", outside=0.0):
    """Each rank is its seconds of data, of computing, and of waiting in each step."""
    return [
        RankTimes(rank, 500, data, work, {waiting_for: sum(waits)}, waits, data + work + sum(waits) + outside, 3 << 20)
        for rank, (data, work, waits) in enumerate(ranks)
    ]


FAST, SLOW = (0, 3, [3, 3]), (0, 9, [0, 0])


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (timed(FAST, FAST, SLOW), "rank 2 is 3.0 times slower than the others, in computing: look for another"),
        (timed(FAST, SLOW, (0, 4, [2, 3])), "pass shares=[3, 1, 2.2] to distrib_ctx"),
        (timed(FAST, SLOW, SLOW, SLOW), "ranks 1, 2, 3 are 3.0 times slower"),
        (timed(SLOW, FAST), "rank 0 is 3.0 times slower than the others, in computing: look at what only it does"),
        (timed(FAST, (6, 3, [0, 0])), "rank 1 is 3.0 times slower than the others, in loading data"),
        (timed((4, 6, [0]), (4, 6, [0])), "40% of the time goes to waiting for data: raise num_workers"),
        (timed((4, 6, [0])), "40% of the time goes to waiting for data"),
        (timed((0, 4, [3, 3]), (0, 4, [3, 3])), "60% of the time goes to communication: raise bs"),
        (timed((0, 4, [3, 3]), (0, 4, [3, 3]), waiting_for="batch norm"), "try sync_bn=False"),
        (timed((1, 5, [4, 0]), (1, 5, [0, 4])), "40% of the time goes to waiting for a different rank in each step"),
        (timed((0.2, 9, [0.8]), (0.2, 9.6, [0.2])), "93% of the time goes to computing"),
        (timed(FAST, SLOW, outside=27), "75% of the fit is not training"),
    ],
)
def test_the_bottleneck(ranks, words):
    assert words in bottleneck(ranks)


def test_a_sharded_models_waits_are_not_passed_off_as_computing():
    assert "can hide a slow rank or link" in bottleneck(timed(SLOW, SLOW), sharded=True)


def test_the_figures():
    ranks = timed((1, 3, [6]), (2, 8, [0]), outside=2)
    assert headline(ranks) == "100 items/s in training, which took 10.0 s of 12.0 s"
    assert [line.split() for line in table(ranks).splitlines()] == [
        ["rank", "items/s", "data", "computing", "waiting", "peak", "MiB"],
        ["0", "50.0", "10%", "30%", "60%", "3"],
        ["1", "50.0", "20%", "80%", "0%", "3"],
    ]
