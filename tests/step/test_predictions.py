"""Predictions come back once each, in the dataset's order, while each rank computes only its share."""

import pytest
from fastai.vision.all import *

from tests.harness import ranks, same_as_one
from tests.learners import at, fitted, learner, per_rank, points


def test_get_preds_with_every_option(n):
    def scenario(w):
        learn = learner(w, valid=101)
        shuffled = TfmdDL(points(17), bs=w.bs(4), shuffle=True, drop_last=True, num_workers=0)
        unlabelled = TfmdDL([(x,) for x, _ in points(1)], bs=w.bs(4), num_workers=0)
        torchs = torch.utils.data.DataLoader(points(10), batch_size=w.bs(4))
        learn.dls.n_inp = 1
        with w.ctx(learn):
            return [
                learn.get_preds(),
                learn.get_preds(0),
                learn.get_preds(with_input=True, with_decoded=True, with_loss=True),
                learn.get_preds(reorder=False, act=noop, with_targs=False),
                learn.get_preds(with_preds=False, with_loss=True),
                learn.get_preds(dl=shuffled),
                learn.get_preds(dl=shuffled.new(drop_last=False), reorder=False),
                learn.get_preds(dl=unlabelled),
                learn.get_preds(dl=torchs),
                learn.validate(0),
            ]

    assert len(same_as_one(scenario, n)[0][0]) == 101


def test_saved_predictions_are_whole_batches(n):
    def scenario(w):
        learn = learner(w, valid=29)
        for name in ("preds", "targs"):
            Path(name).mkdir(exist_ok=True)
        with w.ctx(learn):
            learn.get_preds(save_preds=Path("preds"), save_targs=Path("targs"))
        return {str(file): torch.load(file, weights_only=False) for file in sorted(Path().glob("*/[0-9]"))}

    assert len(same_as_one(scenario, n)) >= 6


def test_each_rank_computes_only_its_share():
    def scenario(w):
        learn, rows = learner(w, valid=101), []
        learn.model.register_forward_hook(per_rank(lambda _, x, __: rows.append(len(x[0]))))
        with w.ctx(learn):
            learn.get_preds()
        return sum(rows)

    assert ranks(scenario, 3) == [34, 34, 33]


def test_large_and_nested_outputs():
    class Two(Module):
        def __init__(self):
            self.layer = nn.Linear(5, 3)

        def forward(self, x):
            return self.layer(x), x[:, :1].expand(-1, 100_000)

    def scenario(w):
        learn = learner(w, valid=45, model=Two, loss_func=lambda pred, y: F.cross_entropy(pred[0], y), metrics=None)
        with w.ctx(learn):
            (scores, wide), targets = learn.get_preds()
        return scores, wide.shape, wide[:, -1], targets

    same_as_one(scenario, 2)


def test_fetch_preds_in_the_middle_of_a_fit(n):
    def scenario(w):
        fetch = FetchPredsCallback(with_input=True, with_decoded=True)
        return fitted(w, learner(w), cbs=fetch), fetch.preds

    same_as_one(scenario, n)


@pytest.mark.parametrize("rank", [0, 1])
def test_outside_the_context_one_rank_can_evaluate_alone(rank):
    def scenario(w):
        learn = learner(w)
        before = learn.validate()
        fitted(w, learn)
        alone = [learn.get_preds(), learn.validate()] if w.on(rank) else None
        return before, alone if w.is_oracle else w.fd.gather_objects(alone)[rank]

    same_as_one(scenario, 2)


def test_a_logger_may_fetch_predictions_on_rank_0_alone(n):
    def scenario(w):
        learn = learner(w)
        fetch = FetchPredsCallback(dl=learn.dls.valid.new(), with_input=True, with_decoded=True)
        result = fitted(w, learn, cbs=at("before_fit", lambda learn: learn.add_cb(fetch), lambda _: w.on(0)))
        return result, fetch.preds if w.is_oracle else w.fd.rank0_first(lambda: fetch.preds)

    same_as_one(scenario, n)


def test_a_local_learner_that_shares_the_loaders_of_a_fit_sees_all_of_them():
    def scenario(w):
        learn, teacher, seen = learner(w), learner(w, seed=1), []
        teacher.dls = learn.dls

        def ask(_):
            seen.append([teacher.validate(), teacher.get_preds(dl=learn.dls.valid, reorder=False)])

        return fitted(w, learn, cbs=at("after_epoch", ask)), seen

    same_as_one(scenario, 2)
