"""ThroughputCallback finds what was planted, and costs a step no wait and no collective."""

import inspect

import pytest
from fastai.vision.all import *

from tests.harness import Gpus, assert_close, job, ranks, values
from tests.learners import at, fitted, learner, loaders, mlp, throw
from tests.simulated_cuda import counting

STEPS, DELAY = 8, 0.25


def measured(w, learn, **options):
    throughput = w.fd.ThroughputCallback()
    with learn.no_bar(), learn.no_logging(), learn.distrib_ctx(**options):
        learn.fit(1, cbs=throughput)
    return {"sentence": throughput.bottleneck, **throughput.df.to_dict("list")}


def short_learner(w, **options):
    return learner(w, train=4 * w.size * STEPS, **options)


def slow_link(state, bucket):
    """A communication hook whose result comes late."""
    future = torch.distributed.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda done: time.sleep(DELAY) or done.value()[0])


def is_planted(seconds):
    """Whether a figure holds the planted delays. A busy machine can add to it, and take a little from a wait."""
    return seconds > 0.8 * STEPS * DELAY


@pytest.mark.slow
def test_a_slow_rank_a_slow_loader_and_a_slow_link_are_named():
    def scenario(w):
        def slow_loader(batch):
            time.sleep(DELAY)
            return batch

        def with_slow_checkpoints():
            from fastai_dist.checkpoint.fit import FitCheckpoints

            FitCheckpoints.after_step = lambda *_: time.sleep(DELAY)
            return short_learner(w, cbs=w.fd.CheckpointCallback("checkpoints"))

        measured(w, learner(w, train=12))  # a process's first step is slow
        with_slow_rank = short_learner(w)
        if w.rank == 2:
            with_slow_rank.model[0].weight.register_hook(lambda _: time.sleep(DELAY))
        dls = lambda: loaders(4, 4 * w.size * STEPS, before_batch=slow_loader)
        return [
            measured(w, with_slow_rank),
            measured(w, learner(w, dls=dls)),
            measured(w, short_learner(w), comm_hook=slow_link),
            measured(w, with_slow_checkpoints()),
        ]

    first, *others = ranks(scenario, 3, machines=2)
    assert others == [first, first]
    rank, loader, link, checkpoints = first
    assert re.match(r"rank 2 is [\d.]+ times slower than the others, in computing", rank["sentence"])
    assert [*map(is_planted, rank["computing"])] == [False, False, True]
    assert [*map(is_planted, rank["waiting"])] == [True, True, False]
    assert "waiting for data: raise num_workers" in loader["sentence"]
    assert all(map(is_planted, loader["data"])) and not any(map(is_planted, loader["computing"]))
    assert "goes to communication" in link["sentence"]
    assert all(map(is_planted, link["waiting"])) and not any(map(is_planted, link["computing"]))
    assert all(map(is_planted, checkpoints["computing"])) and not any(map(is_planted, checkpoints["data"]))


@pytest.mark.slow
def test_on_a_gpu_the_time_is_the_cards_and_not_the_hosts():
    """Rank 1's card is slow. Its host queues the work at once, and is held up later, in a wait for the other rank."""

    def scenario(w):
        from tests.simulated_cuda.stream import work_queue

        measured(w, learner(w, train=8))
        learn = short_learner(w)
        if w.rank == 1:
            slow_kernel = partial(time.sleep, DELAY)
            learn.model.register_forward_hook(lambda *_: work_queue.put(slow_kernel) if learn.training else None)
        return measured(w, learn)

    found = ranks(scenario, gpus=Gpus(lazy_nccl=True), machines=2)[0]
    assert found["sentence"].startswith("rank 1 is")
    assert is_planted(found["computing"][1]) and not is_planted(found["waiting"][1])
    assert is_planted(found["waiting"][0])


@pytest.mark.slow
@pytest.mark.gpu(cards=2)
def test_it_adds_no_wait_no_collective_and_no_kernel_to_a_step():
    def scenario(w):
        def steps(*cbs):
            learn = learner(w, train=48, model=lambda: mlp(norm=True))
            with counting() as counts, learn.no_logging(), learn.distrib_ctx():
                learn.model.register_forward_pre_hook(lambda *_: counts.mark("forward") if learn.training else None)
                learn.fit(1, cbs=cbs)
            return [[entry[:2] for entry in step.entries] for step in counts.between("forward", "forward")]

        steps()
        accumulating = partial(GradientAccumulation, 12)  # a callback that may read the loss would add meetings here
        timed = w.fd.ThroughputCallback
        return [steps(), steps(timed())], [steps(accumulating()), steps(accumulating(), timed())]

    for pairs in ranks(scenario, gpus=True, machines=2):
        for without, with_callback in pairs:
            assert len(without) == 5 and {"wait", "collective", "kernel"} == {kind for kind, _ in without[2]}
            assert with_callback == without


def test_the_report_is_logged_once_for_each_fit_and_changes_nothing():
    def scenario(w):
        expected = fitted(w, learner(w))
        learn = learner(w, cbs=[w.fd.ThroughputCallback(), CSVLogger()])
        with pytest.raises(ValueError, match="nothing to plot"):
            learn.throughput.plot()
        assert_close(fitted(w, learn), expected, 0)
        df = learn.throughput.df
        with learn.distrib_ctx():
            learn.validate()
            learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
            with pytest.raises(ZeroDivisionError):
                learn.fit(1, cbs=at("after_train", throw(ZeroDivisionError("planted"))))
        assert learn.throughput.df is df
        assert (df[["data", "computing", "waiting", "peak MiB"]] > 0).all(axis=None)
        return list(df["items"]), len(learn.throughput.plot().patches)

    outcomes = job(scenario)
    assert values(outcomes) == [[[50, 48], 6]] * 2  # a dummy batch has no items
    assert outcomes[0].out.count("items/s in training") == 1 and outcomes[1].out == ""


def test_one_rank_by_itself_a_cancelled_fit_and_a_learner_with_its_own_loop():
    def scenario(w):
        OwnLoop = type("OwnLoop", (Learner,), {"_with_events": inspect.unwrap(Learner._with_events)})

        def report(learn, *cbs):
            lines = []
            learn.logger = lines.append
            learn.fit(2, cbs=[*cbs, at("after_epoch", throw(CancelFitException()), order=100)])
            return lines[-1] if lines else None

        on_rank0 = [w.fd.ThroughputCallback()] * (w.rank == 0)
        together = report(learner(w).to_distributed(), *on_rank0)
        alone = w.fd.ThroughputCallback()
        with w.fd.run_alone():
            report(OwnLoop(loaders(4), mlp(), CrossEntropyLossFlat()), alone)
        return together, alone.df[["items", "waiting"]].to_dict("list")

    (together, alone), (quiet, _) = ranks(scenario)
    assert "add ThroughputCallback on every rank" in together and quiet is None
    assert alone == {"items": [49], "waiting": [0]}


def test_our_work_has_names_in_the_profiler():
    def scenario(w):
        learn = learner(w, norm=True, train=16, loss_func=lambda pred, y: F.cross_entropy(pred, y).sqrt())
        with torch.profiler.profile() as profile, learn.distrib_ctx():
            learn.fit(1)
        return {event.name for event in profile.events()}

    ours = ["loading", "gathering the global batch", "probing", "averaging the gradients", "fused optimizer step"]
    ours += ["waiting for batch norm", "waiting for the gradients", "comparing the Learners"]
    assert {f"fastai_dist: {name}" for name in ours} <= ranks(scenario)[0]
