"""N ranks at bs give what one plain fastai process gives at bs x N."""

import pytest
from fastai.vision.all import *
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.harness import assert_close, job, oracle, ranks, same_as_one, values
from tests.learners import Note, at, fitted, halves, learner, loaders, mlp, per_rank, report, throw


def test_weights_losses_and_metrics_are_those_of_one_process(n):
    def scenario(w):
        learn = learner(w)
        start = learn.model[0].weight.clone()
        return {**fitted(w, learn, 3), "moved": float((learn.model[0].weight - start).abs().max())}

    assert same_as_one(scenario, n)["moved"] > 0.05


def test_a_world_of_one_is_plain_fastai_to_the_bit_with_dropout_too():
    def scenario(w):
        return fitted(w, learner(w, dropout=0.5))

    same_as_one(scenario, 1, tol=0)


def test_split_batches_gives_one_result_on_any_number_of_ranks():
    def scenario(w):
        return fitted(w, learner(w, bs=7), options={"split_batches": True}, cbs=GradientAccumulation(14))

    expected = oracle(scenario)
    for count in (1, 2, 3):
        assert_close(ranks(scenario, count)[-1], expected)


@pytest.mark.parametrize("form", ["callback", "class", "to_distributed"])
def test_the_callback_and_to_distributed_are_the_same_mechanism(form):
    def scenario(w):
        learn, cbs = learner(w), None
        if not w.is_oracle and form == "to_distributed":
            learn.to_distributed().to_distributed()
        elif not w.is_oracle:
            cbs = w.fd.DistributedTrainer if form == "class" else w.fd.DistributedTrainer()
        learn.fit(2, cbs=cbs)
        return report(learn), learn.validate(cbs=cbs)

    same_as_one(scenario, 2)


def test_fits_and_random_numbers_follow_one_another_as_in_one_process(n):
    def scenario(w):
        learn = learner(w, splitter=halves, train=50, norm=True)
        with w.ctx(learn):
            learn.fine_tune(2)
            scores = learn.validate(), learn.get_preds()
            learn.fit_flat_cos(1)
        return report(learn), scores, torch.rand(1), random.random(), np.random.rand()

    same_as_one(scenario, n)


def test_batch_norm_has_the_statistics_of_the_global_batch(n):
    def scenario(w):
        def model():
            convolution = nn.Unflatten(1, (1, 5, 1)), nn.Conv2d(1, 4, 1, bias=False), nn.BatchNorm2d(4, momentum=None)
            return nn.Sequential(
                *convolution, nn.Tanh(), Flatten(), nn.Linear(20, 6, False), BatchNorm(6, 1), nn.Linear(6, 3)
            )

        learn = learner(w, train=50, model=model, opt_func=partial(SGD, mom=0.9))  # the last batch has two items
        return fitted(w, learn), [type(layer).__name__ for layer in learn.model]

    same_as_one(scenario, n)


def test_without_sync_bn_the_ranks_still_end_with_one_model():
    def scenario(w):
        return fitted(w, learner(w, train=48, norm=True), options={"sync_bn": False})

    first, second = ranks(scenario)
    assert_close(first, second, 0)
    assert not torch.allclose(first["weights"]["1.running_var"], oracle(scenario, 2)["weights"]["1.running_var"])


def masked_mean(pred, y):
    mask = (y != 0).float()
    return (F.cross_entropy(pred, y, reduction="none") * mask).sum() / mask.sum()


LOSSES = {
    "class weights": lambda: CrossEntropyLossFlat(weight=tensor([0.2, 1.0, 5.0])),
    "ignore_index": lambda: nn.CrossEntropyLoss(ignore_index=1),
    "sum": lambda: CrossEntropyLossFlat(reduction="sum"),
    "own sum": lambda: lambda pred, y: (pred[:, 0] - y).square().sum(),
    "own mask": lambda: masked_mean,
    "two parts": lambda: lambda pred, y: 2 * F.cross_entropy(pred, y, tensor([3.0, 1, 2])) + 0.1 * pred.abs().sum(),
    "label smoothing": lambda: LabelSmoothingCrossEntropy(weight=tensor([0.2, 1.0, 5.0])),
}


def test_losses_that_are_no_mean_over_items_give_the_same_gradient(n):
    def scenario(w):
        kinds = LOSSES.items()
        return {name: fitted(w, learner(w, 5, 56, 28, loss_func=make(), opt_func=SGD)) for name, make in kinds}

    results = same_as_one(scenario, n)
    assert all(result["weights"]["0.weight"].isfinite().all() for result in results.values())


OPTIMIZERS = {
    "SGD": SGD,
    "momentum, L2": partial(SGD, mom=0.9, decouple_wd=False),
    "RMSProp": RMSProp,
    "RMSProp, momentum": partial(RMSProp, mom=0.9),
    "Adam, L2": partial(Adam, decouple_wd=False),
    "Adam": Adam,
    "Lamb": Lamb,
    "ranger": ranger,
    "torch's AdamW": partial(OptimWrapper, opt=torch.optim.AdamW),
}


class Operations(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.names = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__)
        return func(*args, **(kwargs or {}))


def test_every_optimizer_has_the_same_weights_and_state():
    def scenario(w):
        results = {}
        for name, opt_func in OPTIMIZERS.items():
            learn = learner(w, opt_func=opt_func, splitter=halves, wd=0.1)
            with w.ctx(learn), Operations() as operations:
                learn.fit(2, slice(1e-3, 1e-2))
            is_fused = any(op.startswith(("_foreach_add", "_fused_adam")) for op in operations.names)
            assert is_fused == (not w.is_oracle and name not in ("Lamb", "ranger", "torch's AdamW")), name
            state = learn.opt.state_dict()["state"]
            results[name] = (
                report(learn),
                [dict(sorted(s.items())) for s in state] if isinstance(state, list) else state,
            )
        return results

    same_as_one(scenario, 2)


class Branches(Module):
    """One layer is never used, and one only by some items."""

    def __init__(self):
        self.trunk, self.rare, self.never = mlp(), nn.Linear(5, 3), nn.Linear(5, 3)

    def forward(self, x):
        out, rare = self.trunk(x), x[:, 0] > 1.2
        return out + rare[:, None] * self.rare(x) if rare.any() else out


def test_unused_parameters_need_no_flag(n):
    same_as_one(lambda w: fitted(w, learner(w, model=Branches, wd=0.1)), n)


def test_unfreezing_in_the_middle_of_a_fit_needs_no_flag(n):
    def scenario(w):
        learn = learner(w, splitter=halves)
        learn.freeze()
        return fitted(w, learn, 3, cbs=at("after_batch", Learner.unfreeze, lambda learn: learn.train_iter == 2))

    same_as_one(scenario, n)


def test_activation_checkpointing_and_tied_weights():
    class Tied(Module):
        def __init__(self):
            self.a, self.b, self.c, self.norm = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3), nn.BatchNorm1d(5)
            self.b.weight = self.a.weight

        def forward(self, x):
            block = lambda x: self.norm(self.b(x).tanh())
            return self.c(torch.utils.checkpoint.checkpoint(block, self.a(x), use_reentrant=True))

    same_as_one(lambda w: fitted(w, learner(w, train=53, model=Tied, opt_func=partial(SGD, mom=0.9))), 2)


@pytest.mark.parametrize("machines", [1, 2])
def test_the_bucket_size_and_a_comm_hook_are_used_and_change_no_result(machines):
    def scenario(w):
        buckets = []

        def hook(state, bucket):
            assert state == "state" and sum(g.numel() for g in bucket.gradients()) == len(bucket.buffer())
            buckets.append((bucket.index(), bucket.is_last(), len(bucket.parameters())))
            return allreduce_hook(None, bucket)

        choices = [
            {},
            {"comm_hook": ("state", hook)},
            {"comm_hook": ("state", hook), "bucket_cap_mb": 100 / 2**20},
        ]
        accumulate = lambda: GradientAccumulation(w.bs(8))
        results = [fitted(w, learner(w, train=48), options=options, cbs=accumulate()) for options in choices]
        assert w.is_oracle or buckets == [(0, True, 4)] * 6 + [(0, False, 2), (1, True, 2)] * 6
        return results

    same_as_one(scenario, 2, machines=machines)


def test_dropout_augmentation_and_mixup_differ_between_ranks_even_with_a_seed():
    def scenario(w):
        noise = lambda item: (item[0] * 0 + torch.rand(1) + random.random() + np.random.rand(), item[1])
        learn = learner(w, dropout=0.5, dls=lambda: loaders(4, 48, after_item=ItemTransform(noise)))
        masks, inputs = (
            [],
            at("before_batch", lambda learn: seen.append(learn.x.clone()), lambda learn: learn.training, -5),
        )
        seen, lams = [], Note(lambda learn: learn.mix_up.lam)
        learn.model[2].register_forward_hook(per_rank(lambda _, __, out: masks.extend([out == 0] * learn.training)))
        fitted(w, learn, 2, cbs=[per_rank(inputs), MixUp(), lams])
        return masks, seen, lams.notes

    for first, second in zip(*ranks(scenario)):
        assert not any(torch.equal(a, b) for a, b in zip(first, second))
        assert not torch.equal(first[0], first[1]) and not torch.equal(first[0], first[6])  # nor in the next epoch


@pytest.mark.parametrize("event", [None, "before_fit", "after_pred", "after_loss", "after_validate"])
def test_the_learner_is_ordinary_afterwards_also_after_an_exception(event):
    def scenario(w):
        learn = learner(w, train=48, norm=True)
        look = lambda: [
            learn.model,
            *learn.model,
            *learn.dls.loaders,
            *learn.cbs,
            learn.logger,
            learn.loss_func,
            learn.progress,
        ]
        of_torch = lambda: (F.batch_norm, torch.autograd.backward, torch._C._len_torch_function_stack())
        before, environment, torch_before = look(), dict(os.environ), of_torch()
        failure = [at(event, throw(AssertionError()), order=70)] if event else []
        with pytest.raises(AssertionError) if event else contextlib.nullcontext(), w.ctx(learn, bucket_cap_mb=1e-4):
            learn.fit(1, cbs=[MixUp(), CSVLogger(), ActivationStats(), *failure])
        assert all(a is b for a, b in zip(look(), before, strict=True))
        assert dict(os.environ) == environment and of_torch() == torch_before
        assert not any(layer._forward_hooks for layer in learn.model)
        assert not any(p._post_accumulate_grad_hooks or p._backward_hooks for p in learn.model.parameters())
        if w.rank == 0:
            learn.fit(1)  # alone, so no hook of ours may be left
        with w.ctx(learn):
            learn.fit(1)
        return report(learn)

    import contextlib

    assert_close(*ranks(scenario), 0)


def test_a_global_batch_whose_labels_are_all_ignored_has_a_loss_of_nan_and_no_gradient():
    def scenario(w):
        result = fitted(w, learner(w, bs=1, loss_func=nn.CrossEntropyLoss(ignore_index=1)), 1)
        assert torch.stack(result["losses"]).isnan().any()
        assert all(weight.isfinite().all() for weight in result["weights"].values())
        return result

    same_as_one(scenario, 2, equal_nan=True)


def test_there_is_one_log_from_rank_0_and_nothing_on_stderr():
    def scenario(w):
        fitted(w, learner(w), cbs=SaveModelCallback())

    outcomes = job(scenario)
    values(outcomes)
    assert outcomes[0].out.count("train_loss") == 1 and "Better model found" in outcomes[0].out
    assert (outcomes[1].out, outcomes[0].err, outcomes[1].err) == ("", "", "")


def test_the_model_trains_on_the_ranks_device_whichever_the_loaders_name():
    def scenario(w):
        learn = learner(w)
        if not w.is_oracle:
            learn.dls._device = torch.device("meta")  # stands for another rank's GPU
        return fitted(w, learn)

    same_as_one(scenario, 2)


@pytest.mark.parametrize("machines", [1, 2])
def test_sparse_gradients(machines):
    class Lookup(Module):
        def __init__(self):
            self.table = nn.Embedding(5, 3, sparse=True)

        def forward(self, x):
            return self.table(x.argmax(1))

    sparse_sgd = partial(OptimWrapper, opt=torch.optim.SGD)
    same_as_one(lambda w: fitted(w, learner(w, model=Lookup, opt_func=sparse_sgd)), 2, machines=machines)
