"""Hugging Face datasets and webdataset."""

import pytest
import torch.utils.data as td
from fastai.vision.all import *

from tests.harness import ranks, same_as_one
from tests.learners import Note, fitted, learner, points

pytestmark = pytest.mark.neighbours


def table(count=49):
    import datasets

    x, y = td.default_collate(points(count))
    return datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()})


def as_pair(rows):
    return tensor([row["x"] for row in rows]), tensor([row["y"] for row in rows])


def shards(w, **options):
    import webdataset as wds

    folder = tempfile.mkdtemp(dir=".")
    for shard, part in enumerate(chunked(enumerate(points(49)), 7)):
        with wds.TarWriter(f"{folder}/{shard}.tar") as out:
            for index, (x, y) in part:
                out.write({"__key__": str(index), "json": {"x": x.tolist(), "y": int(y)}})
    stream = wds.WebDataset(folder + "/{0..6}.tar", shardshuffle=False, **options)
    return stream.decode().map(lambda sample: sample["json"])


class Sized(td.IterableDataset):
    """For the oracle: plain fastai cannot train without a length."""

    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return iter(self.stream)

    def __len__(self):
        return 49


def learner_on(w, dataset, **options):
    if w.is_oracle and isinstance(dataset, td.IterableDataset):
        dataset = Sized(dataset)
    train = td.DataLoader(dataset, w.bs(4), collate_fn=as_pair, **options)
    return learner(w, dls=lambda: DataLoaders(train, td.DataLoader(points(13, 1), w.bs(4))))


def test_tables_and_streams_give_one_processs_answer(n):
    def scenario(w):
        import webdataset as wds

        return {
            "table": fitted(w, learner_on(w, table(), shuffle=True)),
            "stream": fitted(w, learner_on(w, table().to_iterable_dataset(num_shards=7).shuffle(0, buffer_size=8))),
            "tars": fitted(w, learner_on(w, shards(w))),
            "tars split by node": fitted(w, learner_on(w, shards(w, nodesplitter=wds.split_by_node))),
        }

    same_as_one(scenario, n, machines=1)


def test_streams_that_are_split_by_rank_train_on_every_item_when_marked(n):
    def scenario(w):
        import webdataset as wds
        from datasets.distributed import split_dataset_by_node

        split = split_dataset_by_node(table().to_iterable_dataset(num_shards=6), w.rank, w.size)
        with pytest.raises(RuntimeError, match="presharded = True"):
            fitted(w, learner_on(w, split))
        seen = []
        for stream in (split, shards(w, nodesplitter=wds.split_by_node).shuffle(10)):
            stream.presharded = True
            note = Note(lambda learn: learn.x[:, 0].tolist())
            fitted(w, learner_on(w, stream), 1, cbs=note)
            seen.append(sum(note.notes, []))
        return seen

    for parts in zip(*ranks(scenario, n)):
        assert sorted(sum(parts, [])) == sorted(x[0].item() for x, _ in points(49))
