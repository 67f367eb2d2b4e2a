"""Loaders that know of ranks or of batch sizes themselves give every item once, or the job says why not."""

import pytest
import torch.distributed as dist
import torch.utils.data as td
from fastai.vision.all import *

from tests.harness import ranks, same_as_one
from tests.learners import Note, at, fitted, learner, points


class SlicingLoader(TfmdDL):
    """A batch is one contiguous read of `bs` rows, and the loader notes which."""

    def do_item(self, index):
        return index or 0

    def create_batch(self, indices):
        self.rows = slice(indices[0], indices[0] + self.bs) if self.is_by_bs else slice(indices[0], indices[-1] + 1)
        return self.dataset[self.rows]

    is_by_bs = True


def tensors(count, seed=0):
    return td.TensorDataset(*td.default_collate(points(count, seed)))


@pytest.mark.parametrize("split_batches", [False, True])
def test_a_batch_has_the_rows_that_were_asked_for(n, split_batches):
    def scenario(w):
        bs = 7 if split_batches else w.bs(4)
        make = lambda count: SlicingLoader(tensors(count), bs=bs, num_workers=0)
        learn = learner(w, dls=lambda: DataLoaders(make(53), make(19)))
        result = fitted(w, learn, options={"split_batches": split_batches})
        with w.ctx(learn, split_batches=split_batches):
            return result, learn.get_preds(reorder=False)

    same_as_one(scenario, n, machines=1)


def test_what_a_loader_records_of_a_batch_is_of_the_batch_being_run(n):
    def scenario(w):
        dl = SlicingLoader(tensors(53), bs=w.bs(4), num_workers=0)
        dl.is_by_bs = False
        note = Note(lambda learn: torch.equal(dl.dataset[learn.dls.train.rows][0], learn.x))
        note.per_rank = False
        fitted(w, learner(w, dls=lambda: DataLoaders(dl, dl)), cbs=[note, GradientAccumulation(8)])
        return set(note.notes)

    assert ranks(scenario, n) == [{True}] * n


class Stream(td.IterableDataset):
    def __init__(self, choose):
        self.choose = choose

    def __iter__(self):
        return iter(self.choose(points(49)))

    def __len__(self):
        return len(self.choose(points(49)))


def on_stream(w, choose, workers=0, cbs=None, **options):
    loader = td.DataLoader(Stream(choose), w.bs(4), num_workers=workers)
    return fitted(
        w, learner(w, dls=lambda: DataLoaders(loader, td.DataLoader(points(13), 4))), options=options, cbs=cbs
    )


def test_a_stream_that_asks_for_its_rank_gives_everything(n):
    def scenario(w):
        by_variables = lambda items: items[int(os.getenv("RANK", 0)) :: int(os.getenv("WORLD_SIZE", 1))]
        by_group = lambda items: items[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else items
        return on_stream(w, by_variables), on_stream(w, by_group), on_stream(w, by_group, workers=1)

    same_as_one(scenario, n, machines=1)


def test_streams_that_differ_between_ranks(n):
    def scenario(w):
        with pytest.raises(RuntimeError, match="gives each rank other items.*presharded"):
            on_stream(w, lambda items: items[:48][w.rank :: w.size])
        on_stream(w, lambda items: items[:48][w.rank :: w.size], checks=False)
        own = np.random.default_rng()
        on_stream(w, lambda items: [(x + own.normal(), tensor(i % 3 + (i == 0))) for i, (x, _) in enumerate(items)])
        seen = []
        note = at("after_step", lambda learn: seen.extend(learn.x[:, 0].tolist()), lambda learn: learn.epoch == 0)
        shuffled = lambda items: [items[index] for index in own.permutation(49)]
        on_stream(w, shuffled, cbs=note)
        return sorted(seen)

    assert ranks(scenario, n) == [sorted(x[0].item() for x, _ in points(49))] * n


def test_an_exception_in_the_first_batch_of_a_stream_is_raised_where_one_process_raises_it():
    def scenario(w):
        class Cancelling(Stream):
            def __iter__(self):
                raise CancelFitException
                yield

        cancelled = []
        loader = td.DataLoader(Cancelling(noop), w.bs(4))
        note = at("after_cancel_fit", lambda _: cancelled.append(True))
        return fitted(w, learner(w, dls=lambda: DataLoaders(loader, loader), cbs=note)), cancelled

    same_as_one(scenario, 2, machines=1)


class EveryNth(td.Sampler):
    def __init__(self, count, first, step):
        self.indices = [index % count for index in range(first, -(-count // step) * step, step)]

    def __iter__(self):
        return iter(self.indices)

    def __len__(self):
        return len(self.indices)


def test_a_sampler_that_splits_by_rank_is_followed_if_it_says_so_and_refused_if_not(n):
    def scenario(w):
        def make(count, **attributes):
            sampler = EveryNth(count, w.rank, w.size)
            vars(sampler).update(attributes)
            return td.DataLoader(points(count), w.bs(4), sampler=sampler)

        if not w.is_oracle:
            with pytest.raises(RuntimeError, match="its own part of the dataset.*presharded"):
                fitted(w, learner(w, dls=lambda: DataLoaders(make(49), make(13))))
        named = partial(make, rank=w.rank, num_replicas=w.size)
        return fitted(w, learner(w, dls=lambda: DataLoaders(named(54), named(13))))

    same_as_one(scenario, n, machines=1)
