"""What would go wrong in silence is refused or reported by name, and correct code is never refused."""

import pytest
from fastai.vision.all import *

from tests.harness import assert_close, ranks, same_as_one
from tests.learners import at, fitted, learner, loaders, mlp, per_rank, points


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(warning.message) for warning in caught if "fastai_dist" in warning.filename]


def test_hyperparameters_that_differ_are_refused_by_name_before_any_step(n):
    def scenario(w):
        odd = w.rank == w.size - 1
        cases = {
            f"the learning rate: rank 0 has 0.0004 and rank {w.size - 1} has 0.004": (
                {},
                {"lr_max": 0.1 if odd else 0.01},
            ),
            "the weight decay": ({"wd": 0.1 * odd}, {}),
            "the optimizer:": ({"opt_func": SGD if odd else Adam}, {}),
            "label_smoothing of the loss": ({"loss_func": CrossEntropyLossFlat(label_smoothing=0.1 * odd)}, {}),
            "label_smoothing of the loss f": ({"loss_func": partial(F.cross_entropy, label_smoothing=0.1 * odd)}, {}),
            "weight of the loss": ({"loss_func": nn.CrossEntropyLoss(tensor([1.0, 2.0, 3.0 + odd]))}, {}),
            "p of the layer 2": ({"dropout": 0.1 + 0.1 * odd}, {}),
            "kind of the layer 1": ({"model": lambda: nn.Sequential(mlp(), nn.ELU() if odd else nn.GELU())}, {}),
            "max_norm of GradientClip": ({"cbs": GradientClip(1.0 + odd)}, {}),
        }
        for message, (made_with, fitted_with) in cases.items():
            learn = learner(w, **made_with)
            before = deepcopy(learn.model.state_dict())
            with pytest.raises(RuntimeError, match=f"{message}.*Optuna"):
                fitted(w, learn, **fitted_with)
            assert_close(learn.model.state_dict(), before, 0)
        lower = at("after_batch", lambda learn: learn.opt.set_hyper("eps", 1e-3), lambda learn: odd and learn.iter > 1)
        with pytest.raises(RuntimeError, match="the optimizer's eps"):
            fitted(w, learner(w, cbs=lower))
        return fitted(w, learner(w, wd=0.1 * odd), options={"checks": False})["weights"]

    first, *others = ranks(scenario, n)
    assert_close(others, [first] * (n - 1), 0)


def test_a_setting_of_the_user_s_layer_that_differs_between_the_ranks_is_reported(n):
    def scenario(w):
        def warnings_with(slope):
            model = lambda: nn.Sequential(mlp(norm=True, dropout=0.3), Lambda(lambda x: F.leaky_relu(x, slope)))
            return warnings_of(lambda: fitted(w, learner(w, model=model)))

        return warnings_with(0.1), warnings_with(0.1 + 0.2 * (w.rank == w.size - 1))

    alike, different = ranks(scenario, n)[0]
    assert alike == []
    assert len(different) == 1 and "a setting of one of your layers differs" in different[0]


def test_the_models_are_not_compared_without_checks_nor_after_their_weights_may_have_drifted():
    def scenario(w):
        def drift(learn):
            learn.model[-1].bias.data += w.rank
            learn.model[-1].note = "a new setting, so the model is probed again"

        model = lambda: nn.Sequential(mlp(), Lambda(lambda x: x * (1 + w.rank)))
        drifting = learner(w, cbs=at("after_step", drift, lambda learn: learn.iter == 0))
        unchecked = warnings_of(lambda: fitted(w, learner(w, model=model), 1, {"checks": False}))
        return unchecked, [text.partition(",")[0] for text in warnings_of(lambda: fitted(w, drifting, 1))]

    assert ranks(scenario)[0] == [[], ["The ranks' weights differed"]]


def test_what_is_particular_to_a_rank_is_not_taken_for_a_hyperparameter():
    class Loss(nn.Module):
        def __init__(self, rank, temperature):
            super().__init__()
            self.rank, self.temperature, self.last = rank, temperature, 0.0

        def forward(self, pred, y):
            self.last = float(self.rank)
            return F.cross_entropy(pred / self.temperature, y)

    def scenario(w):
        learn = learner(w, loss_func=Loss(w.rank, 2.0), cbs=[CSVLogger(f"{w.rank}.csv", append=w.rank == 0)])
        quiet = warnings_of(lambda: [fitted(w, learn, 1), fitted(w, learn, 1)])
        with pytest.raises(RuntimeError, match="computed it on the same global batch"):
            fitted(w, learner(w, loss_func=Loss(0, 1.0 / (1 + 9 * w.rank))), 1)
        return quiet

    assert ranks(scenario) == [[], []]


class Centre(nn.Module):
    def __init__(self, whole=lambda x: x):
        super().__init__()
        self.whole = whole
        self.register_buffer("centre", torch.zeros(5))
        self.register_buffer("ones", torch.ones(0), persistent=False)

    def forward(self, x):
        self.ones = torch.ones(len(x), 1)  # a cache whose shape follows the slice
        if self.training:
            self.centre.lerp_(self.whole(x).mean(0), 0.1)
        return x - self.ones * self.centre


class KernelNorm(nn.BatchNorm1d):
    def forward(self, x):
        return torch.batch_norm(
            x, self.weight, self.bias, self.running_mean, self.running_var, self.training, 0.1, 1e-5, False
        )


def test_replicas_that_drift_are_reported_once_by_name_a_few_steps_in():
    def scenario(w):
        def warned(layer, cbs=(), **options):
            learn = learner(w, train=99, model=lambda: nn.Sequential(layer, mlp()), dls=lambda: loaders(4, 100))
            early = []
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                ours = lambda: [str(warning.message) for warning in caught if "fastai_dist" in warning.filename]
                note = at("after_batch", lambda _: early.append(len(ours())), lambda learn: learn.train_iter == 5)
                weights = fitted(w, learn, options=options, cbs=[note, *cbs])["weights"]
            return ours(), early[0], weights

        def shake(learn):
            learn.model[1][2].bias.data += 0.01 * torch.randn(3)

        return {
            "buffer": warned(per_rank(Centre())),
            "undeclared": warned(Centre()),
            "off": warned(nn.Sequential(per_rank(Centre())), checks=False),
            "kernel": warned(KernelNorm(5)),
            "script": warned(nn.Sequential(torch.jit.script(nn.BatchNorm1d(5, track_running_stats=False)))),
            "accepted": warned(nn.Sequential(nn.Identity(), nn.BatchNorm1d(5)), sync_bn=False),
            "weights": warned(nn.Identity(), [per_rank(at("after_step", shake))]),
        }

    first, second = ranks(scenario)
    expected = {
        "buffer": "buffers differed, in 0.centre. .*gather_tensors",
        "weights": r"weights differed, in 1.2.bias\.",
    }
    for case, (texts, early, weights) in first.items():
        assert len(texts) == early == (case in expected), (case, texts)
        assert case not in expected or re.search(expected[case], texts[0])
        assert second[case][0] == []
        assert_close(weights, second[case][2], 0)


def test_the_advice_for_a_buffer_gives_one_processs_answer(n):
    def scenario(w):
        whole = (lambda x: x) if w.is_oracle else w.fd.gather_tensors
        learn = learner(w, model=lambda: nn.Sequential(Centre(whole), mlp()), valid=14)
        assert warnings_of(lambda: fitted(w, learn)) == []
        return fitted(w, learn)

    same_as_one(scenario, n, machines=1)


class Caching:
    def __init__(self, items, change=lambda x: x):
        self.source, self.change, self.data = items, change, {}

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        x, y = self.source[index]
        return self.data.setdefault(index, (self.change(x), y))


class PerSample(Transform):
    mean = std = None

    def encodes(self, x: Tensor):
        if x.ndim < 2:
            return x
        self.mean, self.std = x.mean(1, keepdim=True), x.std(1, keepdim=True)
        return (x - self.mean) / self.std


def test_caches_and_the_last_batchs_statistics_are_not_refused(n):
    def scenario(w):
        make = lambda items: TfmdDL(Caching(items), bs=w.bs(4), after_batch=PerSample(), num_workers=0)
        learn = learner(w, dls=lambda: DataLoaders(make(points(49)), make(points(13, 1))))
        if w.rank == 1:
            learn.dls.train.dataset[7]
        fitted(w, learn, 1)
        result = fitted(w, learn, 1)
        with w.ctx(learn):
            return result, learn.get_preds()

    same_as_one(scenario, n, machines=1)


def test_a_dataset_or_a_transform_of_the_users_that_really_differs_is_still_refused():
    class Fixed(Transform):
        def encodes(self, x: Tensor):
            return x - self.mean if x.ndim == 2 else x

    def scenario(w):
        def with_data(dataset, **options):
            return learner(w, dls=lambda: DataLoaders(*[TfmdDL(dataset, bs=4, num_workers=0, **options) for _ in "tv"]))

        other = Caching(points(49, w.rank))
        other[0]
        with pytest.raises(RuntimeError, match="the items of the training set"):
            fitted(w, with_data(other))
        fitted(w, with_data(other), options={"checks": False})
        shift = Fixed()
        shift.mean = tensor([float(w.rank)])
        with pytest.raises(RuntimeError, match="the Normalize statistics of the training set"):
            fitted(w, with_data(points(49), after_batch=shift))
        augmented = with_data(Caching(points(49), lambda x: x + torch.randn(5)))
        return warnings_of(lambda: [fitted(w, augmented, 1), fitted(w, augmented, 1)])

    assert "keeps randomly augmented items" in ranks(scenario)[0][0]
