"""Large embedding tables: only the touched rows travel, and the result is one process's however they get gradients."""

import pytest
from fastai.vision.all import *

from tests.harness import ranks, same_as_one
from tests.learners import at, fitted, learner
from tests.simulated_cuda import counting

ROWS, WIDTH = 20_000, 8
TABLE_BYTES = 4 * ROWS * WIDTH


class Lookups(nn.Module):
    """Two tables, of which one is looked up twice. Rows repeat within a slice and between slices; row 0 is padding."""

    def __init__(self, extra=None, **options):
        super().__init__()
        self.first, self.second = nn.Embedding(ROWS, WIDTH, padding_idx=0, **options), nn.Embedding(ROWS, WIDTH)
        self.head = nn.Linear(WIDTH, 3)
        self.extra = extra

    def forward(self, x):
        ids = (x.abs() * 6).long() * 500
        hidden = self.first(ids).mul_(0.5).sum(1) + self.second(ids[:, 0].int()) * self.second(ids[:, 1])
        return self.head(hidden.tanh()) + (self.extra(self, hidden, ids) if self.extra else 0)


def trained(w, model=Lookups, cbs=None, options=None, **kwargs):
    kwargs = {"opt_func": partial(Adam, eps=1e-2), "wd": 0.1, "train": 41, **kwargs}
    return fitted(w, learner(w, model=model, **kwargs), 2, options, cbs=cbs)


def decoder(model, hidden, ids):
    return F.linear(hidden, model.first.weight[1:4])


def rare_rows(model, hidden, ids):
    """Only some slices give the table a gradient in another way."""
    is_rare = ids[:, :1] > 4000
    return is_rare * model.second.weight[7, :3] if is_rare.any() else 0


def checkpointed(model, hidden, ids):
    return torch.utils.checkpoint.checkpoint(lambda: model.second(ids[:, 2] + 1).sin()[:, :3], use_reentrant=False)


def penalty(learn):
    learn.loss_grad = learn.loss_grad + 0.01 * learn.model.second.weight.square().sum()


def decay_through_data(learn):
    for param in learn.model.parameters():
        param.grad.data.add_(param.data, alpha=0.01)


def test_the_result_is_that_of_one_process(n):
    def scenario(w):
        accumulating = lambda: [GradientAccumulation(w.bs(12)), GradientClip(0.1)]
        in_training = lambda learn: learn.training
        return {
            "plain": trained(w),
            "a rank with no rows": trained(w, train=49),
            "accumulation and clipping": trained(w, cbs=accumulating()),
            "gradients set to None": trained(w, opt_func=partial(OptimWrapper, opt=torch.optim.SGD, momentum=0.9)),
            "a tied decoder": trained(w, partial(Lookups, decoder), accumulating()),
            "another use on some ranks": trained(w, partial(Lookups, rare_rows), accumulating()),
            "checkpointed": trained(w, partial(Lookups, checkpointed)),
            "a penalty": trained(w, cbs=at("after_loss", penalty, in_training)),
            "a write that no version counts": trained(w, cbs=at("before_step", decay_through_data)),
            "decay in the gradient": trained(w, opt_func=partial(SGD, decouple_wd=False)),
            "accumulation alone": trained(w, cbs=GradientAccumulation(w.bs(12))),
            "a sharded optimizer": trained(w, options={"shard": "optimizer"}),
        }

    same_as_one(scenario, n, machines=n - 1)


def test_a_patched_callback_of_fastai_s_may_write_to_every_row():
    def scenario(w):
        @patch
        def before_step(self: GradientClip):
            decay_through_data(self.learn)

        return trained(w, cbs=GradientClip())

    same_as_one(scenario, 2)


def test_autograd_grad_and_hooks_are_given_the_dense_gradient():
    def scenario(w):
        seen = []

        def ask(learn):
            weight = learn.model.second.weight
            before = None if weight.grad is None else weight.grad.clone()
            loss = F.embedding(tensor([3, 3, 5]), weight).square().sum()
            (grad,) = torch.autograd.grad(loss, weight, create_graph=learn.iter % 2 == 0)
            seen.append(grad[:6].detach())
            assert before is None or torch.equal(before, weight.grad)

        def halve(learn):
            learn.model.first.weight.register_hook(lambda grad: grad / 2)

        return trained(w, cbs=[at("after_step", ask), at("before_epoch", halve, lambda learn: learn.epoch)]), seen

    same_as_one(scenario, 2, machines=1)


def test_a_whole_table_travels_only_if_it_has_to():
    def scenario(w):
        def whole_tables_a_step(**kwargs):
            sent = []
            for batches in (4, 8):
                with counting() as counts:
                    trained(w, train=8 * batches, **kwargs)
                sent.append(sum(entry.bytes for entry in counts.collectives))
            return round((sent[1] - sent[0]) / 8 / TABLE_BYTES)

        return {
            "Adam": whole_tables_a_step(),
            "ranger": whole_tables_a_step(opt_func=ranger),
            "torch's": whole_tables_a_step(opt_func=partial(OptimWrapper, opt=torch.optim.SGD)),
            "accumulating": whole_tables_a_step(cbs=[GradientAccumulation(8), GradientClip()]),
            "a tied decoder": whole_tables_a_step(model=partial(Lookups, decoder)),
        }

    expected = {"Adam": 0, "ranger": 0, "torch's": 0, "accumulating": 0, "a tied decoder": 1}
    assert ranks(scenario, machines=2)[0] == expected


def test_a_model_with_large_tables_runs_on_its_slice_as_one_piece():
    def scenario(w):
        collectives = []
        for batches in (4, 8):
            with counting() as counts:
                trained(w, train=8 * batches, cbs=Callback(before_epoch=noop))  # so that each epoch is probed
            collectives.append(len(counts.collectives))
        return (collectives[1] - collectives[0]) / 8

    assert ranks(scenario, machines=2) == [4, 4]  # a poll, the other gradients, the row numbers and the rows


@pytest.mark.gpu(cards=2)
def test_on_gpus_in_half_precision_the_rows_add_no_host_wait():
    def scenario(w):
        learn = learner(w, train=48, model=Lookups, opt_func=SGD).to_fp16(init_scale=16)
        with counting() as counts:
            result = fitted(w, learn, 1, cbs=at("before_batch", lambda _: counts.mark("batch")))
        step = counts.between("batch", "batch")[2]
        assert sum(entry.bytes for entry in step.collectives) < TABLE_BYTES / 10
        return result, len(step.waits)

    same_as_one(scenario, 2, tol=2e-3, gpus=True)
