"""Every kind of loader gives the batches of one process, shared out."""

import multiprocessing

import pytest
from fastai.vision.all import *
from torch.utils import data as td

from tests.harness import assert_close, ranks, same_as_one
from tests.learners import Counting, Note, fitted, learner, loaders, mlp, points


def trained_on(w, make, epochs=2, **options):
    """`make(items, shuffle)` gives a loader."""
    dls = lambda: DataLoaders(make(points(49), True), make(points(13, 1), False))
    return fitted(w, learner(w, dls=dls, **options), epochs)


@pytest.mark.parametrize("kind", ["fastai", "torch"])
def test_with_no_seed_24_items_on_8_ranks_are_each_seen_once_in_a_new_order(kind):
    def scenario(w):
        items = [(torch.full((5,), float(index)), tensor(0)) for index in range(24)]
        dl = TfmdDL(items, bs=1, shuffle=True, num_workers=0) if kind == "fastai" else td.DataLoader(items, 1, True)
        seen = Note(lambda learn: int(learn.x[0, 0]))
        fitted(w, learner(w, dls=lambda: DataLoaders(dl, dl), seed=None), cbs=seen)
        return seen.notes

    order = np.array(ranks(scenario, 8)).T.reshape(2, 24)
    assert (np.sort(order) == np.arange(24)).all() and (order[0] != order[1]).any()


def test_fastai_loaders_with_drop_last_workers_and_whole_batches(n):
    def scenario(w):
        bs = w.bs(4)
        return [
            trained_on(w, lambda items, shuffle, options=options: TfmdDL(items, bs=bs, shuffle=shuffle, **options))
            for options in (
                {"drop_last": True, "num_workers": 0},
                {"num_workers": 2},
                {"num_workers": 1, "persistent_workers": True},
            )
        ]

    same_as_one(scenario, n)


def test_len_is_true_and_the_schedule_reaches_its_end():
    def scenario(w):
        learn = learner(w, dls=lambda: loaders(w.bs(16), 80, drop_last=True))
        lengths = Note(lambda learn: (len(learn.dl), len(learn.dls.train), learn.n_iter))
        return fitted(w, learn, cbs=lengths), lengths.notes, learn.pct_train

    _, lengths, done = same_as_one(scenario, 2)
    assert lengths == [[2, 2, 2]] * 4 and done == 1


def test_weighted_and_partial_loaders(n):
    def scenario(w):
        sets = lambda: Datasets(
            points(60), [ItemGetter(0), ItemGetter(1)], splits=[list(range(47)), list(range(47, 60))]
        )
        options = {"bs": w.bs(4), "num_workers": 0}
        weighted = lambda: sets().weighted_dataloaders(np.arange(47.0), **options)
        partly = lambda: sets().partial_dataloaders(29, **options)
        return [fitted(w, learner(w, dls=dls)) for dls in (weighted, partly)]

    same_as_one(scenario, n)


def test_torch_loaders_keep_their_collate_fn_and_samplers(n):
    def doubling(items):
        x, y = td.default_collate(items)
        return 2 * x, y

    def scenario(w):
        bs = w.bs(4)
        weighted = lambda items: td.WeightedRandomSampler(range(1, len(items) + 1), 37)
        makers = [
            lambda items, shuffle: td.DataLoader(items, bs, shuffle, collate_fn=doubling),
            lambda items, shuffle: td.DataLoader(items, bs, shuffle, drop_last=shuffle),
            lambda items, shuffle: td.DataLoader(items, bs, shuffle, generator=torch.Generator().manual_seed(3)),
            lambda items, _: td.DataLoader(items, bs, sampler=weighted(items)),
            lambda items, _: td.DataLoader(items, batch_sampler=td.BatchSampler(td.RandomSampler(items), bs, False)),
            lambda items, shuffle: td.DataLoader(items, bs, shuffle, num_workers=1, persistent_workers=True),
        ]
        return [trained_on(w, make, 3) for make in makers]

    same_as_one(scenario, n)


def test_batches_of_the_users_own_making_go_whole_to_the_ranks_in_turn(n):
    def scenario(w):
        def own_sampler(items, _):
            batches = [list(range(len(items)))[start : start + w.bs(5)] for start in range(0, len(items), w.bs(5))]
            return td.DataLoader(items, batch_sampler=batches)

        def prebatched(items, _):
            return DataLoader([td.default_collate(part) for part in chunked(items, w.bs(5))], bs=None)

        return trained_on(w, own_sampler), trained_on(w, prebatched)

    same_as_one(scenario, n)


def test_learn_dl_keeps_the_attributes_of_its_loader():
    def scenario(w):
        dl = td.DataLoader(points(20), 4, True)
        dl.vocab = ["a"]
        names = "batch_sampler", "sampler", "dataset", "batch_size", "vocab"
        same = Note(lambda learn: all(getattr(learn.dl, name) is getattr(dl, name) for name in names))
        fitted(w, learner(w, dls=lambda: DataLoaders(dl, dl)), 1, cbs=same)
        return same.notes

    assert ranks(scenario) == [[True] * 3] * 2


class Stream(td.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class SizedStream(Stream):
    def __len__(self):
        return len(self.items)


def test_iterable_datasets_with_and_without_a_length(n):
    def scenario(w):
        unsized = SizedStream if w.is_oracle else Stream  # plain fastai cannot train without a length
        return [
            trained_on(w, lambda items, _: td.DataLoader(SizedStream(items), w.bs(4))),
            trained_on(w, lambda items, _: td.DataLoader(unsized(items), w.bs(4))),
            trained_on(w, lambda items, _: DataLoader(SizedStream(items), bs=w.bs(4))),
        ]

    same_as_one(scenario, n)


@pytest.mark.parametrize("count", [1, 2])
def test_a_stream_without_a_length_is_read_once_an_epoch_if_no_schedule_needs_it(count):
    class Counted(Stream):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    def scenario(w):
        stream = (SizedStream if w.is_oracle else Counted)(points(49))
        learn = learner(w, dls=lambda: DataLoaders(td.DataLoader(stream, w.bs(4)), td.DataLoader(points(5), 4)))
        with w.ctx(learn):
            learn.fit(2)
        return learn.model.state_dict(), getattr(stream, "reads", 2)

    same_as_one(scenario, count)


class Holes(list):
    def __getitem__(self, index):
        if index % 5 == 1 or 20 < index < 31:
            raise SkipItemException
        return super().__getitem__(index)


@pytest.mark.parametrize("drop_last", [False, True])
def test_skipped_items_are_made_up_for_as_in_one_process(n, drop_last):
    def scenario(w):
        def make(items, train):
            return DataLoader(Holes(items), bs=w.bs(4), shuffle=train and drop_last, drop_last=train and drop_last)

        return trained_on(w, make, 3)

    same_as_one(scenario, n)


def test_a_rank_loads_only_its_own_items():
    def scenario(w):
        counts = []
        for make in (partial(DataLoader, bs=4, shuffle=True), partial(td.DataLoader, batch_size=4, shuffle=True)):
            learn = learner(w, dls=lambda make=make: DataLoaders(make(Counting(points(48))), make(points(4))))
            with w.ctx(learn):
                learn.fit(1, cbs=Callback(before_train=lambda _: Counting.loaded.clear()))
            counts.append(list(Counting.loaded))
        return counts

    for parts in zip(*ranks(scenario, 3)):
        assert sorted(sum(parts, [])) == list(range(48))


def test_dict_batches(n):
    class Reader(Module):
        def __init__(self):
            self.inner = mlp()

        def forward(self, batch):
            return self.inner(batch["x"] * batch["mask"])

    def scenario(w):
        as_dicts = lambda items: [({"x": x, "mask": x > -1}, y) for x, y in items]
        indexed = lambda items, shuffle: td.DataLoader(as_dicts(items), w.bs(4), shuffle)
        streamed = lambda items, _: td.DataLoader(SizedStream(as_dicts(items)), w.bs(4))
        return [trained_on(w, make, model=Reader) for make in (indexed, streamed)]

    same_as_one(scenario, n)


def numbered(indices):
    return [(torch.full((5,), float(index)), tensor(index % 3)) for index in indices]


def test_a_distributed_sampler_is_not_sharded_twice_and_its_padding_is_not_scored():
    def scenario(w):
        items = numbered(range(25))
        make = lambda items: td.DataLoader(items, 4, sampler=td.DistributedSampler(items))
        seen = Note(lambda learn: learn.x[:, 0].int().tolist())
        learn = learner(w, dls=lambda: DataLoaders(make(items[:24]), make(items)))
        result = fitted(w, learn, cbs=seen)
        return sum(seen.notes, []), result["log"][-1][1:], learn.validate(dl=td.DataLoader(items, 4))

    results = ranks(scenario, 3)
    epochs = [[index for seen, *_ in results for index in seen[start : start + 8]] for start in (0, 8)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(24)) and epochs[0] != epochs[1]
    assert_close(*results[1][1:])


@pytest.mark.parametrize("stream", [Stream, SizedStream])
def test_uneven_shards_of_a_presharded_stream_finish(stream):
    def scenario(w):
        shard = stream(numbered([range(3), range(3, 17), range(0)][w.rank]))
        shard.presharded = True
        seen = Note(lambda learn: learn.x[:, 0].int().tolist())
        learn = learner(w, dls=lambda: DataLoaders(td.DataLoader(shard, 4), td.DataLoader(shard, 4)), norm=True)
        result = fitted(w, learn, 1, cbs=seen)
        return sum(seen.notes, []), result, learn.validate(dl=td.DataLoader(numbered(range(17)), 4))

    results = ranks(scenario, 3)
    assert sum((seen for seen, *_ in results), []) == list(range(17))
    for _, result, whole in results:
        assert_close(result, results[0][1], 0)
        assert_close(result["log"][0][1:], whole)


def test_distributed_dl_by_itself_gives_each_item_once_and_a_true_len():
    def scenario(w):
        results = []
        for make in (partial(DataLoader, bs=4, shuffle=True), partial(td.DataLoader, batch_size=4, shuffle=True)):
            dl = w.fd.DistributedDL(make(list(range(25))))
            batches = list(dl)
            assert len(dl) == len(batches)
            results.append(torch.cat(batches).tolist())
        other = w.fd.DistributedDL(DataLoader(list(range(10)), bs=2), 1, 4)
        assert torch.cat(list(other)).tolist() == [2, 3, 9]
        return results

    for parts in zip(*ranks(scenario, 3)):
        assert sorted(sum(parts, [])) == list(range(25))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.slow
def test_workers_that_are_not_forked(method):
    def scenario(w):
        multiprocessing.set_start_method("fork" if w.is_oracle else method, force=True)
        dls = lambda: loaders(w.bs(4), 17, num_workers=1 if w.on(1) else 0)
        return fitted(w, learner(w, dls=dls), 1)

    same_as_one(scenario, 2, machines=1)
