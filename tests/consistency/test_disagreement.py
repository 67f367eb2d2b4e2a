"""Ranks that differ are stopped before they train."""

import pytest
from fastai.text.all import *

from tests.harness import assert_close, ranks
from tests.learners import fitted, learner, loaders, points


def by_split(w):
    items = points(40)
    splits = RandomSplitter(seed=w.rank)(items)
    return learner(w, dls=lambda: Datasets(items, [ItemGetter(0), ItemGetter(1)], splits=splits).dataloaders(bs=4))


def by_file_order(w):
    files = [Path(f"images/{index}.png") for index in range(20)][:: 1 - 2 * w.rank]
    return learner(w, dls=lambda: DataLoaders(TfmdDL(Datasets(files), bs=4), TfmdDL(Datasets(files), bs=4)))


def by_vocab(w):
    label = Categorize(vocab=["a", "b", "c"][:: 1 - 2 * w.rank], sort=False)
    return learner(w, dls=lambda: Datasets(list("abcabc"), [[noop], [label]]).dataloaders(bs=2))


def by_freezing(w):
    learn = learner(w)
    learn.model[0].bias.requires_grad_(w.rank == 0)
    return learn


CASES = {
    "the items of the training set, or their order.*one seed": by_split,
    "the items of the training set, or their order.*sort": by_file_order,
    "the vocab of the training set": by_vocab,
    "the size of the validation set: rank 0 has 13 and rank 1 has 14": lambda w: learner(w, valid=13 + w.rank),
    r"layers: rank 0 has weight \(3, 5\) and rank 1 has weight \(4, 5\)": lambda w: learner(
        w, model=lambda: nn.Linear(5, 3 + w.rank)
    ),
    "what is frozen": by_freezing,
    "different batch sizes": lambda w: learner(w, dls=lambda: loaders(4 + w.rank)),
}


def test_every_rank_is_told_what_differs_and_nothing_is_trained():
    def scenario(w):
        for message, make in CASES.items():
            learn = make(w)
            before = deepcopy(learn.model.state_dict())
            with pytest.raises(RuntimeError, match=message):
                fitted(w, learn)
            assert_close(learn.model.state_dict(), before, 0)
        learn = learner(w)
        with pytest.raises(RuntimeError, match="data given to get_preds"), w.ctx(learn):
            learn.get_preds(dl=TfmdDL(points(9, w.rank), bs=4))
        with pytest.raises(RuntimeError, match="number of epochs"):
            fitted(w, learn, 1 + w.rank)
        return fitted(w, learn)

    assert_close(*ranks(scenario), 0)


def test_different_initial_weights_become_those_of_rank_0():
    def scenario(w):
        return fitted(w, learner(w, seed=w.rank)), fitted(w, learner(w, seed=0))

    for own_seeds, one_seed in ranks(scenario):
        assert_close(own_seeds, one_seed, 0)
