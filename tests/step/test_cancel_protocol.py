"""The cancel protocol and the step's metadata, with threads for ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastai.callback.core import CancelBatchException, CancelFitException, CancelStepException

from fastai_dist.errors import OutOfStepError
from fastai_dist.step.callbacks.cancels import OWN_BACKWARD, CancelProtocol, Handler, HandlerId
from fastai_dist.step.metadata import CheckpointRequest, SliceInfo, StepMetadata

AGREED, RUNNING = True, False  # whether all ranks are raising the same cancel


class Rank:
    """One rank's protocol. It records the handlers that ran, its polls, and what was raised in the end."""

    def __init__(self, index, messages, barrier, polled):
        self.index, self.ran, self.polls, self.raised = index, [], 0, None

        def all_gather(what, value):
            assert not self.protocol.is_agreed
            self.polls += 1
            messages[index] = value
            barrier.wait()
            result = list(messages)
            barrier.wait()
            return result

        self.protocol = CancelProtocol(all_gather, {"event": [HandlerId(order, name, 1) for order, name in polled]})

    def handler(self, order, name, raises=None):
        def call():
            self.ran.append(name)
            if raises:
                raise raises

        return Handler(HandlerId(order, name, 1), None, call)


def run(action, polled=(), count=3):
    messages, barrier = [None] * count, threading.Barrier(count, timeout=10)
    ranks = [Rank(index, messages, barrier, polled) for index in range(count)]

    def attempt(rank):
        try:
            action(rank)
        except Exception as error:
            rank.raised = error

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(attempt, ranks))
    return ranks


def summary(ranks):
    return {(tuple(rank.ran), rank.polls, type(rank.raised), rank.protocol.is_agreed) for rank in ranks}


def test_fastais_own_handlers_cost_no_poll_even_when_they_cancel():
    def action(rank):
        handlers = [rank.handler(0, "a", CancelBatchException()), rank.handler(1, "b")]
        rank.protocol.guard(lambda: rank.protocol.call("event", handlers))

    assert summary(run(action)) == {(("a",), 0, CancelBatchException, AGREED)}


def test_each_polled_handler_costs_one_poll():
    action = lambda rank: rank.protocol.call("event", [rank.handler(i, name) for i, name in enumerate("abc")])
    assert summary(run(action, [(0, "a"), (1, "b")])) == {(("a", "b", "c"), 2, type(None), RUNNING)}


@pytest.mark.parametrize("who", range(3))
def test_no_rank_runs_a_handler_after_the_one_that_cancelled_even_of_the_same_order(who):
    own = CancelStepException()

    def action(rank):
        cancelling = rank.handler(0, "b", own if rank.index == who else None)
        rank.protocol.call("event", [rank.handler(0, "a"), cancelling, rank.handler(0, "c")])

    ranks = run(action, [(0, "b")])
    assert summary(ranks) == {(("a", "b"), 1, CancelStepException, AGREED)}
    assert ranks[who].raised is own


def test_the_widest_cancel_wins():
    kinds = [CancelStepException(), None, CancelFitException()]
    ranks = run(lambda rank: rank.protocol.call("event", [rank.handler(0, "a", kinds[rank.index])]), [(0, "a")])
    assert {type(rank.raised) for rank in ranks} == {CancelFitException}


def test_ranks_that_lack_a_handler_stop_where_it_would_be():
    def action(rank):
        own = [rank.handler(5, "b", CancelBatchException())] if rank.index == 1 else []
        rank.protocol.call("event", [rank.handler(0, "a"), *own, rank.handler(9, "c")])

    ranks = run(action, [(5, "b")])
    assert [rank.ran for rank in ranks] == [["a"], ["a", "b"], ["a"]]
    assert {type(rank.raised) for rank in ranks} == {CancelBatchException}


def test_a_cancel_from_the_model_meets_the_others_at_their_next_poll():
    def action(rank):
        def batch():
            if rank.index == 2:
                raise CancelBatchException
            rank.protocol.poll("the end of the forward pass")

        rank.protocol.guard(batch)

    assert summary(run(action)) == {((), 1, CancelBatchException, AGREED)}


def test_ranks_at_different_polls_all_get_an_error():
    ranks = run(lambda rank: rank.protocol.poll("after_loss" if rank.index else OWN_BACKWARD))
    assert all(isinstance(rank.raised, OutOfStepError) and "backward pass" in str(rank.raised) for rank in ranks)


def test_metadata_comes_through_a_float32_sum_unchanged():
    records = [
        StepMetadata(CheckpointRequest(True, 0), [SliceInfo(True, 7, 2.5, 2**20 - 1), SliceInfo(cancel=0)]),
        StepMetadata(CheckpointRequest(False, 15), [SliceInfo(True, 0, 0.0, 0, True, True), SliceInfo()]),
    ]
    total = sum(record.to_vector(rank, 2).astype("float32") for rank, record in enumerate(records))
    assert StepMetadata.from_sum(total, 2) == records
