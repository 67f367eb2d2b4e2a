"""What the loss and the callbacks own is in a checkpoint, with or without a `state_dict`."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastai.vision.all import *
from torch.optim.swa_utils import AveragedModel

from tests.checkpoint.runs import new_run
from tests.harness import assert_close, job, values
from tests.learners import at, fitted, learner, throw


class Centred(Module):
    def __init__(self):
        self.register_buffer("centre", torch.zeros(3))
        self.calls, self.last = 0, None

    def forward(self, pred, y):
        if torch.is_grad_enabled():
            self.calls += 1
            self.centre.lerp_(torch.full_like(self.centre, self.calls) * tensor([1, 0, -1]).to(pred.device), 0.1)
        return F.cross_entropy(pred - self.centre, y)


class Shadow(Callback):
    """An average in a dict by parameter, which it swaps into the model at the end."""

    def before_fit(self):
        self.means = {param: param.detach().clone() for param in self.model.parameters()}

    def after_step(self):
        self.means = {param: mean.lerp(param.detach(), 0.2) for param, mean in self.means.items()}

    def after_fit(self):
        for param, mean in self.means.items():
            trained = param.detach().clone()
            param.data.copy_(mean), mean.copy_(trained)


class Teacher(Callback):
    """Makes one copy of the model at its first step, and has a queue, a generator and an optimizer of its own."""

    copy = None

    def __init__(self):
        self.recent, self.generator = deque(maxlen=3), np.random.default_rng(0)
        self.head = nn.Linear(3, 1)
        self.head_opt = torch.optim.Adam(self.head.parameters())

    def before_fit(self):
        self.learn.averaged = AveragedModel(self.model)

    def before_epoch(self):
        self.sums = np.zeros(2)

    def after_step(self):
        self.copy = self.copy or deepcopy(self.model)
        self.averaged.update_parameters(self.model)
        self.recent.append(self.model[-1].bias.detach().clone())
        self.sums += self.generator.random(2)
        self.head(self.recent[0]).backward()
        self.head_opt.step(), self.head_opt.zero_grad()

    def result(self, learn):
        modules = self.copy, learn.averaged, self.head
        return [module.state_dict() for module in modules], list(self.recent), self.sums


@pytest.mark.parametrize("count, shard", [(1, None), pytest.param(2, "model", marks=pytest.mark.slow)])
def test_a_resumed_fit_and_a_skipped_one_end_with_the_state_of_an_unbroken_one(count, shard):
    def scenario(w):
        def attempt(folder, stop=None):
            new_run()
            learn = learner(w, train=25, valid=5, loss_func=Centred())
            shadow, teacher = Shadow(), Teacher()
            crash = at("before_batch", throw(KeyError(0)), lambda learn: learn.train_iter == stop)
            own = [ListShadow()] if shard else [shadow, teacher]
            result = fitted(w, learn, 3, {"shard": shard}, cbs=[w.fd.CheckpointCallback(folder, 2), crash, *own])
            owned = [mean.full_tensor() for mean in own[0].means] if shard else teacher.result(learn)
            return result, owned, [] if shard else list(shadow.means.values())

        class ListShadow(Callback):
            def before_fit(self):
                self.means = [param.detach().clone() for param in self.model.parameters()]

            def after_step(self):
                for mean, param in zip(self.means, self.model.parameters()):
                    mean.lerp_(param.detach(), 0.2)

        for stop in (3, 9):
            with pytest.raises(KeyError):
                attempt("broken", stop)
        return [attempt("broken"), attempt("broken")], [attempt("whole")] * 2

    outcomes = job(scenario, count)
    for results in values(outcomes):
        assert_close(*results, 0)
    assert re.findall(r"(\w+) fit 1", outcomes[0].out) == ["resuming", "resuming", "skipping"]
    assert outcomes[0].err == ""


@pytest.mark.slow
def test_a_callback_that_is_declared_per_rank_gets_its_own_ranks_state_back():
    class Sums(Callback):
        per_rank, total = True, 0

        def after_step(self):
            self.total = self.total + self.x.sum(0)

    def scenario(w):
        def attempt(folder, stop=None):
            crash = at("before_batch", throw(KeyError(0)), lambda learn: learn.train_iter == stop)
            fitted(w, learner(w, train=48, valid=4), 1, cbs=[w.fd.CheckpointCallback(folder, 2), sums := Sums(), crash])
            return sums.total

        with pytest.raises(KeyError):
            attempt("broken", 5)
        return attempt("broken"), attempt("whole")

    for resumed, unbroken in values(job(scenario)):
        assert_close(resumed, unbroken, 0)


def test_state_follows_a_renamed_callback_or_attribute_and_settings_stay_the_runs_own():
    def scenario(w):
        def attempt(name, attribute, note, stop=None):
            def init(self):
                vars(self).update({attribute: torch.zeros(1), "note": note})

            callback = type(name, (Callback,), {"__init__": init, "after_step": lambda x: vars(x)[attribute].add_(1)})()
            crash = at("before_epoch", throw(KeyError(0)), lambda learn: learn.epoch == stop)
            fitted(w, learner(w, train=8, valid=4), 3, cbs=[w.fd.CheckpointCallback("checkpoints"), callback, crash])
            return vars(callback)[attribute].item(), callback.note

        for name, stop in (("Count", 1), ("Tally", 2)):
            with pytest.raises(KeyError):
                attempt(name, "steps", "old", stop)
        return attempt("Tally", "taken", "new")

    assert values(job(scenario, 1)) == [[6, "new"]]


@pytest.mark.parametrize("count, shard", [(1, None), pytest.param(2, "model", marks=pytest.mark.slow)])
def test_frozen_weights_are_stored_once_for_all_folds_and_their_best_models(count, shard):
    def with_frozen_body():
        model = nn.Sequential(nn.Linear(5, 60_001), nn.AdaptiveAvgPool1d(3), nn.Linear(3, 3))
        with no_random():
            model[0].reset_parameters()
        model[0].requires_grad_(False)
        return model

    def scenario(w):
        def script():
            new_run()
            best = []
            for seed in range(2):
                learn = learner(w, model=with_frozen_body, train=9, valid=4, seed=seed)
                cbs = [w.fd.CheckpointCallback("checkpoints"), SaveModelCallback(with_opt=bool(seed))]
                fitted(w, learn, 2, {"shard": shard}, cbs=cbs)
                saved = w.fd.rank0_first(torch.load, "models/model.pth", weights_only=False)
                best.append(saved.get("model", saved))
            return best

        trained = script()
        w.fd.rank0_first(shutil.rmtree, "models")
        return script(), trained, sum(file.stat().st_size for file in Path("checkpoints").rglob("*") if file.is_file())

    loaded, trained, size = values(job(scenario, count))[0]
    assert_close(loaded, trained, 0)
    assert 1.4e6 < size < 2e6


def test_a_callback_s_helper_that_has_a_thread_pool_gets_its_state_back():
    class Uploader:
        def __init__(self):
            self.pool, self.sent = ThreadPoolExecutor(1), 0

    class Uploads(Callback):
        def __init__(self):
            self.uploader = Uploader()

        def after_step(self):
            self.uploader.sent += 1

    def scenario(w):
        def attempt(stop=None):
            crash = at("before_epoch", throw(KeyError(0)), lambda learn: learn.epoch == stop)
            fitted(w, learner(w, train=8, valid=4), 3, cbs=[w.fd.CheckpointCallback("ck"), uploads := Uploads(), crash])
            return uploads.uploader.sent

        with pytest.raises(KeyError):
            attempt(stop=2)
        return attempt()

    assert values(job(scenario, 1)) == [6]
