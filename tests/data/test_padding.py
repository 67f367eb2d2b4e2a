"""A collate function that pads to the longest item gives each rank the rows of one process's batch."""

from fastai.vision.all import *
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as td

from tests.harness import job, same_as_one, values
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


def test_shapes_that_differ_by_something_else_than_padding_get_one_warning():
    def scenario(w):
        def cropping(rows):
            cropped = torch.stack([row[: min(map(len, rows))] for row in rows])
            return {"ids": cropped}, cropped

        return fitted(w, learner(w, dls=sentences(w, cropping), model=Averaging, metrics=None))

    outcomes = job(scenario)
    values(outcomes)
    assert [outcome.err.count("not by padding with a constant") for outcome in outcomes] == [1, 0]
