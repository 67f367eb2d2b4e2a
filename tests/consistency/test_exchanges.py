"""The checks run at every call, so ranks that agree wait for each other as seldom as can be."""

import pytest
import torch.utils.data as td
from fastai.vision.all import *

from tests.harness import ranks
from tests.learners import fitted, learner, points


def test_ranks_that_agree_need_one_exchange_and_a_second_if_they_load_items(n):
    def scenario(w):
        from fastai_dist.consistency.agreement import agree_on_evaluation, agree_on_learner
        from fastai_dist.process.state import current_job

        job = current_job()

        def exchanges(check, *args):
            before = job.sequence_number
            check(job, *args)
            return job.sequence_number - before

        datasets = lambda: Datasets(points(40), [ItemGetter(0), ItemGetter(1)], splits=[range(30), range(30, 40)])
        of_lists, of_fastai = learner(w), learner(w, dls=lambda: datasets().dataloaders(bs=4))
        counts = [exchanges(agree_on_learner, x, "fit", {"checks": True}) for x in (of_lists, of_fastai, of_fastai)]
        return [*counts, exchanges(agree_on_evaluation, of_fastai.dls.valid, "validate", True)]

    assert ranks(scenario, n) == [[1, 2, 1, 1]] * n


def test_a_difference_on_the_last_rank_alone_is_raised_on_every_rank(n):
    def scenario(w):
        is_odd = w.rank == w.size - 1
        images = torch.randn(40, 3, 224, 224, generator=torch.Generator().manual_seed(0))
        offset = 1000 + images[:, 0, 0, :5]
        swapped = [0, 2, 1, *range(3, 40)] if is_odd else slice(None)
        for tensor in (images, offset):  # with no labels to show the order
            dl = td.DataLoader(td.TensorDataset(tensor[swapped]), 4)
            with pytest.raises(RuntimeError, match=f"the items of the training set.* and rank {w.size - 1} has"):
                fitted(w, learner(w, dls=lambda: DataLoaders(dl, dl)))  # noqa: B023

    ranks(scenario, n)


def test_a_list_that_cannot_be_summarised_is_compared_by_its_items():
    def scenario(w):
        dl = td.DataLoader([[x, y, *[tensor(0)] * 8] for x, y in points(40, w.rank)], 4)
        with pytest.raises(RuntimeError, match="the items of the training set.*they load other ones"):
            fitted(w, learner(w, dls=lambda: DataLoaders(dl, dl)))

    ranks(scenario)
