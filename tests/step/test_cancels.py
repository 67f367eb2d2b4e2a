"""A Cancel exception on one rank is followed by all."""

import pytest
from fastai.vision.all import *

from tests.harness import assert_close, ranks, same_as_one
from tests.learners import at, learner, report, throw

IN_BATCH = [
    "before_batch",
    "after_pred",
    "after_loss",
    "before_backward",
    "after_backward",
    "before_step",
    "after_step",
]
WIDE = [CancelTrainException, CancelEpochException, CancelFitException]
TRAINING = [
    *((event, kind) for event in IN_BATCH for kind in (CancelBatchException, *WIDE)),
    *(("after_batch", kind) for kind in WIDE),
    ("before_backward", CancelBackwardException),
    ("before_step", CancelStepException),
]
BETWEEN = [
    ("before_fit", CancelFitException),
    ("before_epoch", CancelEpochException),
    ("before_train", CancelTrainException),
    ("after_train", CancelEpochException),
    ("before_validate", CancelValidException),
    ("after_validate", CancelFitException),
    ("after_epoch", CancelFitException),
]


def cancelled_fit(w, cancel, *more, **options):
    learn = learner(w, train=50, norm=True, opt_func=partial(SGD, mom=0.9), **options)
    with w.ctx(learn):
        learn.fit_one_cycle(3, cbs=[cancel, *more])
    return report(learn), learn.train_iter


def in_batch(index, training=True):
    return lambda learn: (learn.epoch, learn.iter, learn.training) == (1, index, training)


@pytest.mark.parametrize("who, n, machines", [(0, 2, 2), (1, 3, 1), ("all", 2, 1)])
@pytest.mark.slow
def test_a_cancel_in_a_training_batch_has_the_effect_that_it_has_in_one_process(who, n, machines):
    def scenario(w):
        when = lambda learn: in_batch(2)(learn) and (who == "all" or w.on(who))
        cancels = {f"{kind.__name__} in {event}": at(event, throw(kind()), when, 70) for event, kind in TRAINING}
        return {name: cancelled_fit(w, cancel) for name, cancel in cancels.items()}

    same_as_one(scenario, n, machines=machines)


def test_a_cancel_between_batches_has_the_effect_that_it_has_in_one_process(n):
    def scenario(w):
        when = lambda event: lambda learn: w.on(1) and (event == "before_fit" or learn.epoch == 1)
        return {event: cancelled_fit(w, at(event, throw(kind()), when(event), 70)) for event, kind in BETWEEN}

    same_as_one(scenario, n)


def test_a_cancel_in_the_last_batch_and_by_a_callback_that_only_one_rank_has():
    def scenario(w):
        def case(event, kind):
            last = lambda learn: in_batch(learn.n_iter - 1)(learn)
            return cancelled_fit(w, at(event, throw(kind()), last, 70) if w.on(1) else Callback())

        return case("after_batch", CancelFitException), case("before_step", CancelStepException)

    same_as_one(scenario, 2)


@pytest.mark.slow
def test_a_cancel_in_validation_is_followed_whether_the_ranks_run_free_or_in_step(n):
    def scenario(w):
        own = lambda pred, y: pred.max()
        when = lambda learn: in_batch(1, False)(learn) and w.on(1)
        return [
            cancelled_fit(w, at(event, throw(kind()), when, 70), valid=41, metrics=metric)
            for metric in (accuracy, AvgMetric(own))
            for event in ("before_batch", "after_loss", "after_batch")
            for kind in (CancelValidException, CancelFitException)
        ]

    same_as_one(scenario, n)


def test_a_cancel_before_the_recorder_leaves_all_ranks_with_one_record():
    def scenario(w):
        cancels = [
            at("after_batch", throw(CancelTrainException()), lambda learn: in_batch(1)(learn) and w.on(1), -20),
            at("after_epoch", throw(CancelFitException()), lambda learn: learn.epoch == 1 and w.on(0), -20),
            at("after_validate", throw(CancelEpochException()), lambda learn: w.on(1), -20),
        ]
        return [cancelled_fit(w, cancel, FetchPredsCallback()) for cancel in cancels]

    first, *others = ranks(scenario, 3)
    for other in others:
        assert_close(other, first, 0)
    assert len(first[1][0]["log"]) == 2


def test_a_cancel_that_the_model_the_loss_or_the_dataset_raises_on_one_rank(n):
    def scenario(w):
        def run(attach):
            learn = learner(w, train=48, norm=True, opt_func=partial(SGD, mom=0.9))
            attach(learn, lambda: in_batch(2)(learn) and w.on(1))
            with w.ctx(learn):
                learn.fit_one_cycle(3)
            return report(learn)

        def in_layer(index):
            def attach(learn, is_time):
                def hook(*_):
                    if is_time():
                        raise CancelBatchException

                learn.model[index].register_forward_hook(hook)

            return attach

        def in_loss(learn, is_time):
            def loss(pred, y):
                if is_time():
                    raise CancelTrainException
                return F.cross_entropy(pred, y)

            learn.loss_func = loss

        def in_dataset(learn, _):
            def check(item):
                if item[0].equal(learn.dls.train.dataset[7][0]):
                    raise CancelTrainException
                return item

            learn.dls.train.after_item = check

        results = {"before batch norm": run(in_layer(0)), "after batch norm": run(in_layer(2))}
        del results["before batch norm"]["weights"]["1.num_batches_tracked"]  # torch counts before it normalises
        return {**results, "loss": run(in_loss), "dataset": run(in_dataset)}

    same_as_one(scenario, n)


def test_a_callback_that_is_added_in_mid_pass_may_cancel_on_one_rank():
    def scenario(w):
        late = at("after_loss", throw(CancelBatchException()), lambda learn: in_batch(3)(learn) and w.on(1), 70)
        return cancelled_fit(w, at("after_batch", lambda learn: learn.add_cb(late), in_batch(1)))

    same_as_one(scenario, 2)


def test_of_two_cancels_the_wider_is_followed():
    def scenario(w):
        kind = CancelFitException if w.on(1) else CancelBatchException
        return cancelled_fit(w, at("after_loss", throw(kind()), in_batch(2), 70))

    same_as_one(scenario, 2)
