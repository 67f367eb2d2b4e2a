"""fastai's own callbacks do what they do in one process."""

import pytest
from fastai.vision.all import *

from tests.harness import assert_close, job, ranks, same_as_one, values
from tests.learners import Note, at, fitted, halves, learner, loaders, per_rank, report


def test_lr_find_gives_one_suggestion_and_restores_the_weights(n):
    def scenario(w):
        learn = learner(w, train=120)
        before = deepcopy(learn.model.state_dict())
        with w.ctx(learn):
            found = learn.lr_find(num_it=40, end_lr=1, show_plot=False)
            assert_close(learn.model.state_dict(), before, 0)
            curve = learn.recorder.losses
            learn.fit(1)
        return found.valley, curve, report(learn)

    same_as_one(scenario, n)


def test_trackers_decide_as_in_one_process(n):
    def scenario(w):
        learn = learner(w, lr=0.5)
        cbs = [SaveModelCallback(), ReduceLROnPlateau(factor=2), EarlyStoppingCallback(patience=3)]
        with w.ctx(learn):
            learn.fit(30, cbs=cbs)
        return report(learn), cbs[0].best, sorted(os.listdir("models"))

    result, _, files = same_as_one(scenario, n, 1e-4)
    assert len(result["log"]) < 30 and len(set(result["lrs"])) > 1 and files == ["model.pth"]


def test_a_tracker_follows_rank_0_if_a_value_differs_between_ranks():
    def scenario(w):
        learn = learner(w, metrics=ValueMetric(lambda: 1.0 + w.rank * learn.epoch, "own"))
        return fitted(w, learn, 5, cbs=EarlyStoppingCallback("own"))

    assert len(same_as_one(scenario, 2)["log"]) == 2


def test_a_value_worked_out_from_the_last_batch_is_one_processs_and_one_from_slices_gets_a_warning():
    def scenario(w, of_slices):
        means = per_rank(at("after_pred", lambda learn: setattr(learn, "own_mean", learn.pred.mean().item())))
        values = [ValueMetric(lambda: learn.pred.mean().item(), "last"), ValueMetric(lambda: math.nan, "unknown")]
        values += [ValueMetric(lambda: learn.own_mean, "sliced")] * of_slices
        learn = learner(w, valid=38, metrics=[accuracy, *values], cbs=[means] * of_slices)
        return fitted(w, learn)

    same_as_one(partial(scenario, of_slices=False), 2, machines=1, equal_nan=True)
    outcomes = job(partial(scenario, of_slices=True))
    assert_close(*values(outcomes), 0, equal_nan=True)
    assert re.findall(r"The metric (\w+) differs", "".join(o.err for o in outcomes)) == ["sliced"]


def test_nan_on_one_rank_stops_all(n):
    def scenario(w):
        def poison(learn):
            learn.xb = (learn.x * float("nan"),)

        spoil = at("before_batch", poison, lambda learn: learn.train_iter == 2 and w.on(1))
        learn = learner(w)
        fitted(w, learn, cbs=[spoil, TerminateOnNaNCallback()])
        return learn.train_iter, learn.recorder.losses

    assert same_as_one(scenario, n)[0] == 3


def test_csv_logger_writes_each_row_once(n):
    def scenario(w):
        learn = learner(w, cbs=CSVLogger(append=True))
        fitted(w, learn, 3)
        return learn.csv_logger.read_log().drop(columns="time").values

    assert len(same_as_one(scenario, n)) == 3


def test_gradient_accumulation_clipping_and_short_epochs(n):
    def scenario(w):
        cases = [
            [GradientAccumulation(w.bs(10))],
            [GradientAccumulation(w.bs(8)), GradientClip(0.1)],
            [ShortEpochCallback(0.3)],
        ]
        return [fitted(w, learner(w, train=61, opt_func=SGD, lr=0.5), 3, cbs=cbs) for cbs in cases]

    same_as_one(scenario, n)


def test_bn_freeze_and_train_bn_still_know_the_layers(n):
    def scenario(w):
        results = []
        for cbs, train_bn in (([BnFreeze()], False), ([], True)):
            splitter = lambda model: [params(model[:2]), params(model[2:])]
            learn = learner(w, train=50, norm=True, splitter=splitter, train_bn=train_bn, wd=0.3)
            learn.freeze()
            results.append(fitted(w, learn, cbs=cbs))
        return results

    frozen, trained = same_as_one(scenario, n)
    assert not frozen["weights"]["1.running_mean"].any() and trained["weights"]["1.bias"].any()


@pytest.mark.parametrize("mixer", [MixUp, CutMix])
def test_mixing_trains_and_the_ranks_stay_equal_down_to_one_row(mixer):
    def scenario(w):
        def dls():
            images = [(torch.randn(1, 6, 6) + y, tensor(y)) for y in [0, 1, 2] * 21]
            return DataLoaders(TfmdDL(images[:50], bs=4, shuffle=True, num_workers=0), TfmdDL(images[50:], bs=4))

        model = lambda: nn.Sequential(ConvLayer(1, 4), PoolFlatten(), nn.Linear(4, 3))
        return fitted(w, learner(w, dls=dls, model=model, lr=0.1, opt_func=Adam), 12, cbs=mixer())

    first, *others = ranks(scenario, 3)
    for other in others:
        assert_close(other, first, 0)
    assert first["log"][-1][-1] > 0.8


def test_hooks_and_the_users_own_module():
    def scenario(w):
        learn = learner(w, splitter=halves)
        model, stats = learn.model, ActivationStats(with_hist=True)
        looks = Note(lambda learn: learn.model is model and learn.model[0].weight.shape[0] == 8)
        result = fitted(w, learn, cbs=[stats, looks])
        assert looks.notes and all(looks.notes)
        return result, stats.stats

    same_as_one(scenario, 3)


def test_a_loss_scaler_skips_a_step_on_all_ranks_when_one_overflows(n):
    def scenario(w):
        def real_scaler(learn):
            learn.scaler = torch.amp.GradScaler("cpu", growth_interval=3)

        def overflow(learn):
            learn.loss_grad = learn.loss_grad * float("inf")

        cbs = [at("before_fit", real_scaler, order=12), Note(lambda learn: learn.scaler.get_scale())]
        cbs.append(at("after_loss", overflow, lambda learn: learn.train_iter == 1 and w.on(1)))
        learn = learner(w, train=48).to_fp16()
        return fitted(w, learn, cbs=cbs), cbs[1].notes

    assert same_as_one(scenario, n)[1][:2] == [65536, 32768]


def test_graphs_and_tensorboard_come_from_rank_0():
    def scenario(w):
        from fastai.callback.tensorboard import TensorBoardCallback
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        learn = learner(w)
        result = fitted(w, learn, cbs=[ShowGraphCallback(), TensorBoardCallback("board", log_preds=False)])
        events = EventAccumulator("board").Reload()
        return result, len(os.listdir("board")), [event.value for event in events.Scalars("train_loss")]

    assert same_as_one(scenario, 2)[1] == 1


def test_a_callback_may_change_the_loaders_between_epochs(n):
    def scenario(w):
        def swap(learn):
            learn.dls = loaders(w.bs(3), 31, 7)

        learn = learner(w)
        result = fitted(w, learn, 3, cbs=at("before_epoch", swap, lambda learn: learn.epoch == 1))
        return result, [type(dl).__name__ for dl in learn.dls.loaders]

    same_as_one(scenario, n)


def test_weights_that_a_callback_sets_apart_are_brought_together_with_a_warning():
    def scenario(w, is_declared=True):
        jitter = at("after_batch", lambda learn: learn.model[0].bias.data.add_(torch.randn(8) * 0.01 * learn.training))
        return fitted(w, learner(w), 1, cbs=per_rank(jitter) if is_declared else jitter)

    same_as_one(partial(scenario, is_declared=False), 2, machines=1)
    outcomes = job(scenario)
    assert_close(*values(outcomes), 0)
    assert "weights differed" in outcomes[0].err


def test_a_callback_that_delegates_its_events_is_called():
    class Wrapper(Callback):
        _default = "inner"

        def __init__(self, inner):
            self.inner = inner

    def scenario(w):
        calls = []
        inner = types.SimpleNamespace(after_step=lambda: calls.append("step"))
        fitted(w, learner(w), 1, cbs=Wrapper(inner))
        return calls

    assert same_as_one(scenario, 2) == ["step"] * 7
