"""Waits and collectives are expensive, so their number and their place in the step are pinned."""

from collections import Counter

import pytest
from fastai.vision.all import *

from tests.harness import oracle, ranks
from tests.learners import learner, loaders, mlp, per_rank
from tests.simulated_cuda import counting

WEIGHTED = lambda: CrossEntropyLossFlat(weight=tensor([0.2, 1.0, 5.0]), ignore_index=1)


def cost_of_8_more_batches(w, make, work):
    """The collectives over gloo, and the exchanges through the store."""
    job = sys.modules["fastai_dist.process.state"].current_job()
    totals = []
    for batches in (8, 16):
        learn = make(8 * batches)
        before = job.sequence_number
        with counting() as counts, learn.distrib_ctx():
            work(learn)
        totals.append(Counter(collectives=len(counts.collectives), exchanges=job.sequence_number - before))
    return dict(totals[1] - totals[0])


def test_the_collectives_of_a_batch_on_the_cpu():
    def scenario(w):
        def training(cbs=None, **options):
            make = lambda size: learner(w, train=size, **options)
            return cost_of_8_more_batches(w, make, lambda learn: learn.fit_one_cycle(1, cbs=cbs))

        training()  # a job probes a model of stock layers once, which is no cost of a batch
        training(norm=True)
        usual = [accuracy, error_rate, partial(top_k_accuracy, k=2), F1Score(average="macro"), Perplexity()]
        return {
            "a step": training(),
            "class weights": training(loss_func=WEIGHTED()),
            "four batches a step": training(GradientAccumulation(16), loss_func=WEIGHTED()),
            "batch norm": training(norm=True),
            "a callback of the user's": training(Callback(after_batch=lambda self: self.loss)),
            "a loss of the user's": training(loss_func=lambda pred, y: F.cross_entropy(pred, y).sqrt()),
            "validation": cost_of_8_more_batches(
                w, lambda size: learner(w, valid=size, metrics=usual), Learner.validate
            ),
        }

    assert ranks(scenario, machines=2)[0] == {
        "a step": {"collectives": 8},
        "class weights": {"collectives": 8},
        "four batches a step": {"collectives": 2},
        "batch norm": {"collectives": 8 * 3},
        "a callback of the user's": {"collectives": 8 * 2},
        "a loss of the user's": {"collectives": 8 * 4},  # the shapes, the gather, its cancels, the step,
        "validation": {},
    }


@pytest.mark.parametrize("machines", [1, 2])
def test_a_rank_runs_up_to_the_end_of_the_backward_pass_that_steps_without_the_others(machines):
    """Rank 1 begins no forward pass of an optimizer step until rank 0 has done all the step's backward passes.

    The very first is the exception: the ranks probe the model in it.
    """

    def scenario(w):
        for name, batches_a_step in (("plain", 1), ("accumulating", 4)):
            learn = learner(w, train=64, loss_func=WEIGHTED())
            done = []

            def note(_, name=name, done=done):
                done.append(1)
                Path(f"{name} {len(done)}").touch()

            def hold_back(*_, name=name, batches_a_step=batches_a_step, learn=learn):
                last = (learn.iter // batches_a_step + 1) * batches_a_step
                while learn.training and learn.iter and not Path(f"{name} {last}").exists():
                    time.sleep(0.005)

            if w.rank == 0:
                learn.model[0].weight.register_hook(per_rank(note))
            else:
                learn.model.register_forward_pre_hook(per_rank(hold_back))
            with w.ctx(learn):
                learn.fit_one_cycle(1, cbs=[GradientAccumulation(4 * batches_a_step), GradientClip()])
        return len(learn.recorder.losses)

    assert ranks(scenario, machines=machines, limit=60) == [8, 8]


def test_only_rank_0_sends_a_plan_or_a_random_state():
    def scenario(w):
        job = sys.modules["fastai_dist.process.state"].current_job()
        sizes = []
        all_gather = job.all_gather_object

        def measured(what, value=None, **kwargs):
            sizes.append(len(pickle.dumps(value)))
            return all_gather(what, value, **kwargs)

        job.all_gather_object = measured
        learn = learner(w, train=2000, bs=200)
        with w.ctx(learn):
            learn.fit(1)
            learn.validate()
        return max(sizes)

    first, second = ranks(scenario)
    assert first > 10_000 and second < 2000  # one generator's state is 2,500 bytes


class Doubling(Transform):
    """A batch transform of the user's. It might change the targets, so their denominator cannot be counted early."""

    def encodes(self, x: Tensor):
        return x * 2 if x.is_floating_point() else x


def third_step_on_a_gpu(w, fp16=False, cbs=None, after_batch=None, **options):
    """The waits of a whole step; and the waits and collectives from the start of forward to the end of backward."""
    dls = lambda: loaders(w.bs(4), 48, after_batch=after_batch)
    learn = learner(w, dls=dls, model=lambda: mlp(norm=True), **options)
    if fp16:
        learn.to_fp16(init_scale=16)
    with counting() as counts, w.ctx(learn):
        learn.model.register_forward_pre_hook(per_rank(lambda *_: counts.mark("forward")))
        learn.model[0].weight.register_hook(per_rank(lambda _: counts.mark("last gradient")))
        learn.fit_one_cycle(1, cbs=cbs)
    step = counts.between("forward", "forward")[2]
    inside = counts.between("forward", "last gradient")[2]
    assert w.is_oracle or not inside.waits, inside.waits
    assert all(entry.device == "cuda" for entry in inside.collectives), inside.collectives
    return len(step.waits), sum(entry.device == "cuda" for entry in step.collectives)


@pytest.mark.gpu(cards=2)
def test_on_a_gpu_a_step_has_no_more_waits_than_plain_fastai_and_none_before_the_end_of_backward():
    def scenario(w):
        return {
            "fp32": third_step_on_a_gpu(w),
            "fp16": third_step_on_a_gpu(w, fp16=True),
            "class weights": third_step_on_a_gpu(w, loss_func=WEIGHTED()),
            "a batch transform": third_step_on_a_gpu(w, loss_func=WEIGHTED(), after_batch=Doubling()),
            "only accumulating": third_step_on_a_gpu(w, cbs=GradientAccumulation(w.bs(16))),
        }

    plain = oracle(scenario, 2, gpus=True)
    assert (plain["fp32"][0], plain["fp16"][0]) == (3, 5)
    for ours in ranks(scenario, gpus=True, machines=2):
        # Batch norm's two collectives, the gradients and the loss.
        assert ours == {
            "fp32": [3, 4],
            "fp16": [5, 4],
            "class weights": [3, 4],
            "a batch transform": [3, 5],
            "only accumulating": [2, 2],
        }
