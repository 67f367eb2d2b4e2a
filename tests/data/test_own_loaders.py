"""Samplers and loader subclasses that go their own way."""

import pytest
from fastai.vision.all import *
from torch.utils import data as td

from tests.harness import assert_close, job, oracle, same_as_one, values
from tests.learners import fitted, learner, points


class OwnShuffle(td.Sampler):
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __len__(self):
        return 49

    def __iter__(self):
        return iter(self.random.permutation(49).tolist())


@pytest.mark.parametrize("kind", ["fastai", "torch"])
def test_a_generator_that_differs_between_ranks_gives_rank_0s_order(kind):
    def scenario(w):
        sampler = OwnShuffle(w.rank)
        if kind == "torch":
            train = td.DataLoader(points(49), w.bs(4), sampler=sampler)
        else:
            train = TfmdDL(points(49), bs=w.bs(4), num_workers=0, get_idxs=lambda: list(sampler))
        return fitted(w, learner(w, dls=lambda: DataLoaders(train, td.DataLoader(points(9), w.bs(4)))))

    outcomes = job(scenario)
    assert_close(values(outcomes), [oracle(scenario, 2)] * 2)
    assert [outcome.err for outcome in outcomes] == ["", ""]  # the result is exact, so there is nothing to say


class Short(td.DataLoader):
    def __len__(self):
        return 3

    def __iter__(self):
        return itertools.islice(super().__iter__(), 3)


class Repeat:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return itertools.chain.from_iterable(itertools.repeat(self.sampler, 100))


class KeepsItsIterator(td.DataLoader):
    def __init__(self, *args):
        super().__init__(*args)
        vars(self)["batch_sampler"] = Repeat(self.batch_sampler)
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return itertools.islice(self.iterator, len(self))


def test_torch_loaders_with_a_length_of_their_own(n):
    def scenario(w):
        def dls(kind):
            return lambda: DataLoaders(kind(points(49), w.bs(4), True), kind(points(13), w.bs(4)))

        return [fitted(w, learner(w, dls=dls(kind))) for kind in (Short, KeepsItsIterator)]

    same_as_one(scenario, n)
