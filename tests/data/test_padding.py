"""A collate function that uses the whole batch, as one that pads does, gives one process's batch."""

from fastai.vision.all import *
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as td

from tests.harness import same_as_one
from tests.learners import fitted, learner


class Averaging(nn.Module):
    """Takes no notice of a mask, so the amount of padding changes its output."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 5)

    def forward(self, batch):
        embedded = self.table(batch["ids"])
        return embedded + embedded.mean(1, keepdim=True)


def sentences(w, collate):
    make = lambda count: td.DataLoader(
        [torch.randint(5, (2 + i * 5 % 9,)) for i in range(count)], w.bs(3), collate_fn=collate
    )
    return lambda: DataLoaders(make(25), make(16))


def token_accuracy(pred, y):
    return (pred.argmax(-1) == y)[y != -100].float().mean()


def test_tokens_padded_at_either_end(n):
    def scenario(w):
        def collate(side):
            pad = partial(pad_sequence, batch_first=True, padding_side=side)
            return lambda rows: ({"ids": pad(rows, padding_value=5)}, pad(rows, padding_value=-100))

        cases = {"right": [token_accuracy], "left": [accuracy]}
        make = lambda side: learner(w, dls=sentences(w, collate(side)), model=Averaging, metrics=cases[side])
        return {side: fitted(w, make(side)) for side in cases}

    same_as_one(scenario, n)


def test_bounding_boxes(n):
    def scenario(w):
        def dls():
            def item(index):
                count = 1 + index * 3 % 4
                boxes = torch.cat([-torch.rand(count, 2), torch.rand(count, 2)], 1)
                return TensorImage(torch.rand(5)), TensorBBox(boxes), TensorMultiCategory(torch.ones(count).long())

            make = lambda count: TfmdDL([item(i) for i in range(count)], bs=w.bs(3), before_batch=bb_pad, num_workers=0)
            loaders = DataLoaders(make(19), make(14))
            loaders.n_inp = 1
            return loaders

        def distance(pred, boxes, labels):
            return (TensorBase(pred)[:, None] - TensorBase(boxes)).abs().mean()

        return fitted(w, learner(w, dls=dls, model=lambda: nn.Linear(5, 4), loss_func=distance, metrics=distance))

    same_as_one(scenario, n)


def test_collate_functions_that_crop_scale_sort_or_pad_only_at_times(n):
    def scenario(w):
        def cropping(rows):
            cropped = torch.stack([row[: min(map(len, rows))] for row in rows])
            return {"ids": cropped}, cropped

        def sorting(rows):
            return cropping(sorted((row[:2] for row in rows), key=lambda row: row.sum().item()))

        def padding(rows):
            return {"ids": pad_sequence(rows, True, 5)}, pad_sequence(rows, True, -100)

        def late():
            """The lengths differ only after the batches in which the collate function is probed."""
            rows = [torch.randint(5, (3 + (i == 40),)) for i in range(50)]
            return DataLoaders(*[td.DataLoader(rows, w.bs(3), collate_fn=padding)] * 2)

        cases = {"crop": sentences(w, cropping), "sort": sentences(w, sorting), "late": late}
        return {name: fitted(w, learner(w, dls=dls, model=Averaging, metrics=None)) for name, dls in cases.items()}

    same_as_one(scenario, n)
