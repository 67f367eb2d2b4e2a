"""Synced batch norm: its cost on a GPU, its second derivative, torch.compile, and what it leaves alone."""

import threading

import pytest
from fastai.vision.all import *

from tests.harness import assert_close, job, ranks, same_as_one
from tests.learners import at, fitted, learner, mlp
from tests.simulated_cuda import counting

SMOOTH = partial(SGD, mom=0.9)
DEVICES = [{"machines": 1}, pytest.param({"gpus": True}, marks=pytest.mark.gpu)]


class Energy(nn.Module):
    """Predicts the gradient of its output, as force fields and gradient penalties do."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8, eps=0.1), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            [force] = torch.autograd.grad(self.net(x).square().sum(), x, create_graph=self.training)
        return force[:, :3]


@pytest.mark.parametrize("options", DEVICES, ids=str)
def test_a_second_derivative(options):
    same_as_one(lambda w: fitted(w, learner(w, train=50, model=Energy, opt_func=SMOOTH)), 3, **options)


class Functional(nn.BatchNorm1d):
    """Calls the function itself, as timm's layers do."""

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training).relu()


@pytest.mark.parametrize("options", DEVICES, ids=str)
def test_layers_with_no_weights_no_statistics_or_their_own_forward(options):
    def scenario(w):
        layers = {
            "no weights": partial(nn.BatchNorm1d, affine=False),
            "bare": partial(nn.BatchNorm1d, affine=False, track_running_stats=False),
            "functional": Functional,
        }
        model = lambda layer: lambda: nn.Sequential(nn.Linear(5, 8, bias=False), layer(8), nn.Linear(8, 3))
        return {k: fitted(w, learner(w, 4, 53, 17, model(layer), opt_func=SMOOTH), 1) for k, layer in layers.items()}

    same_as_one(scenario, 3, **options)


@pytest.mark.parametrize("options", DEVICES, ids=str)
def test_statistics_stay_in_fp32_under_half_precision_input(options):
    class Loud(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head = nn.BatchNorm1d(5, affine=False), nn.Linear(5, 3)

        def forward(self, x):
            self.normalised = self.norm((400 * x).half()).float()
            return self.head(self.normalised)

    def scenario(w):
        learn = learner(w, train=8, model=Loud)
        seen = []
        fitted(w, learn, 1, cbs=at("after_pred", lambda learn: seen.append(learn.model.normalised)))
        return seen[0], learn.model.norm.running_var

    (first, running_var), (second, _) = ranks(scenario, **options)
    assert_close(torch.cat([first, second]).std(0, unbiased=False), torch.ones(5), 1e-2)
    assert running_var.isfinite().all() and running_var.min() > 1000


@pytest.mark.gpu(cards=2)
def test_in_half_precision_a_step_takes_no_more_kernels_bytes_or_waits_than_with_torchs_layer():
    def scenario(w):
        def step(convert):
            images = [(torch.randn(3, 16, 16), tensor(index % 3)) for index in range(32)]
            dls = lambda: DataLoaders.from_dsets(images, images[:8], bs=4, num_workers=0, device=default_device())
            model = lambda: convert(nn.Sequential(ConvLayer(3, 8), ConvLayer(8, 8), PoolFlatten(), nn.Linear(8, 3)))
            learn = learner(w, dls=dls, model=model).to_fp16(init_scale=16)
            with counting() as counts:
                fitted(w, learn, 1, cbs=at("before_batch", lambda _: counts.mark("batch")))
            third = counts.between("batch", "batch")[2]
            return len(third.kernels), third.bytes, len(third.waits)

        return step(noop), step(nn.SyncBatchNorm.convert_sync_batchnorm)

    for (kernels, moved, waits), (torch_kernels, torch_moved, torch_waits) in ranks(scenario, gpus=True):
        assert kernels <= torch_kernels and moved <= torch_moved and waits < torch_waits


def test_a_compiled_model_is_one_graph_is_not_recompiled_and_gives_the_same_answer(n):
    def scenario(w):
        from torch._dynamo.backends.debugging import aot_eager

        training_graphs = []

        def backend(graph, inputs):
            training_graphs.extend([graph] * torch.is_grad_enabled())
            return aot_eager(graph, inputs)

        learn = learner(w, train=w.bs(4) * w.size * 3, valid=24, norm=True, opt_func=SMOOTH)
        if not w.is_oracle:
            learn.model.compile(backend=backend, fullgraph=True)
        result = fitted(w, learn, 3)
        assert len(training_graphs) == (not w.is_oracle)
        learn.dls = learner(w, train=50, valid=24).dls  # on three ranks, this ends with a dummy batch
        return deepcopy(result), fitted(w, learn, 1)

    # Rows cannot be counted in compiled code, and torch 2.9 would make a graph of each counter.
    same_as_one(scenario, n, machines=1, divides=False)


def test_other_models_and_other_threads_are_left_alone():
    def scenario(w):
        other = mlp(norm=True)

        def use_other_model(_=None):
            other(torch.ones(4, 5).cumsum(0)).sum().backward()

        def in_a_thread(_):
            thread = threading.Thread(target=use_other_model)
            thread.start()
            thread.join()

        cbs = [at("after_backward", action, lambda _: w.on(0)) for action in (use_other_model, in_a_thread)]
        result = fitted(w, learner(w, train=50, norm=True, opt_func=SMOOTH), 1, cbs=cbs)
        assert not w.on(0) or other[1].num_batches_tracked == 14
        return result

    same_as_one(scenario, 2)


@pytest.mark.parametrize("machines", [1, 2])
def test_a_layer_that_only_one_rank_runs_ends_the_job_with_the_cause(machines):
    def scenario(w):
        learn = learner(w, train=48, norm=True)
        fitted(w, learn, cbs=at("before_train", lambda learn: learn.model[1].train(w.rank == 0)))

    outcomes = job(scenario, machines=machines, limit=60)
    assert all(outcome.code for outcome in outcomes) and "same batch-norm layers" in outcomes[0].err


def test_cuda_graphs_may_not_capture_the_sum_over_ranks():
    def scenario(w):
        return torch.Tag.cudagraph_unsafe in attrgetter("ops.fastai_dist.sum_over_ranks.default.tags")(torch)

    assert ranks(scenario, 1) == [True]
