"""Losses that were written for DDP, and gather from the other ranks by themselves."""

import torch.distributed as dist
from fastai.vision.all import *
from torch.distributed.nn.functional import all_gather

from tests.harness import assert_close, job, oracle, same_as_one, values
from tests.losses.regression import regression, table, trained


def contrastive(pred, y):
    return F.cross_entropy(pred @ y.T, torch.arange(len(pred)))


def test_a_loss_with_its_own_all_gather_on_uneven_and_empty_slices(n):
    def scenario(w):
        calls = []

        def differentiable(pred, y):
            calls.append(1)
            return contrastive(*(torch.cat(all_gather(t)) if w.size > 1 else t for t in (pred, y)))

        def with_raw_targets(pred, y):
            if w.size > 1:
                parts = [torch.empty_like(y) for _ in range(w.size)]
                dist.all_gather(parts, y)
                pred, y = w.fd.gather_tensors(pred), torch.cat(parts)
            return contrastive(pred, y)

        def well_hidden(pred, y):
            gather = getattr(w.fd, "gather_" + "tensors".lower()) if w.size > 1 else noop
            return contrastive(gather(pred), gather(y))

        def named_and_unused(pred, y):
            return contrastive(pred if w.size < 9 else all_gather(pred), y)

        losses = differentiable, with_raw_targets, well_hidden, named_and_unused
        return {**{loss.__name__: trained(w, regression(w, loss)) for loss in losses}, "calls": len(calls)}

    same_as_one(scenario, n)


def test_a_loss_that_finds_its_rows_by_rank_is_right_on_even_batches_and_warned_of_on_others():
    def scenario(w):
        def loss(pred, y):
            everyone = torch.cat(all_gather(y)) if w.size > 1 else y
            return F.cross_entropy(pred @ everyone.T, torch.arange(len(pred)) + w.rank * len(pred))

        even = lambda bs: DataLoaders(DataLoader(table(18, 0), bs=bs), DataLoader(table(6, 1), bs=bs))
        result = trained(w, regression(w, loss, dls=even))
        learn = regression(w, loss)
        with w.ctx(learn):
            learn.validate()
        return result

    outcomes = job(scenario)
    assert_close(values(outcomes), [oracle(scenario, 2)] * 2)
    assert outcomes[0].err.count("did not divide evenly") == 1
