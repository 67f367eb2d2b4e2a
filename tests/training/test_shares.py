"""`shares=` gives the ranks rows in proportion, with the same global batch and the same result."""

import pytest
from fastai.text.all import AWD_LSTM, LMDataLoader, awd_lstm_lm_config, language_model_learner
from fastai.vision.all import *
from torch.utils import data

from tests.harness import ranks, rows_seen, same_as_one
from tests.learners import fitted, learner, mlp, points

SHARES = {2: [3, 1], 3: [1, 0.01, 2.5]}


class Centred(nn.Module):
    """Mixes the rows, so the layers around it are divided one by one."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 8), nn.Linear(8, 3)

    def forward(self, x):
        x = self.first(x).tanh()
        return self.last(x - x.mean(0) / 2)


class Skipping(list):
    def __getitem__(self, index):
        if index % 7 == 3:
            raise SkipItemException
        return super().__getitem__(index)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(points(37))

    def __len__(self):
        return 37


@pytest.mark.slow
def test_the_result_is_that_of_one_process(n):
    def scenario(w):
        options = {"shares": SHARES[n]}

        def everything(learn, **kwargs):
            result = deepcopy(fitted(w, learn, 1, options, **kwargs))
            with w.ctx(learn, **options):
                return result, learn.validate(), learn.get_preds(dl=learn.dls.valid, reorder=False)

        def with_loader(make):
            return everything(learner(w, dls=lambda: DataLoaders(make(), make(), device="cpu")))

        def language_model():
            texts = lambda: [torch.randint(20, (23,)) for _ in range(12)]
            set_seed(0)
            dls = DataLoaders(*(LMDataLoader(texts(), bs=w.bs(3), seq_len=8) for _ in range(2)), device="cpu")
            dls.vocab = list(map(str, range(20)))
            config = awd_lstm_lm_config | {"emb_sz": 6, "n_hid": 8, "n_layers": 2}
            return language_model_learner(dls, AWD_LSTM, config, pretrained=False, opt_func=SGD)

        weighted = CrossEntropyLossFlat(weight=tensor([0.2, 1.0, 5.0]))
        return {
            "batch norm and dropout": everything(learner(w, train=53, norm=True, dropout=0.2, opt_func=SGD)),
            "class weights": everything(learner(w, loss_func=weighted), cbs=GradientAccumulation(w.bs(8))),
            "a model that mixes rows": everything(learner(w, model=Centred)),
            "torch's loader": with_loader(lambda: data.DataLoader(points(37), w.bs(4))),
            "a stream": with_loader(lambda: data.DataLoader(Stream(), w.bs(4))),
            "skipped items": with_loader(lambda: DataLoader(Skipping(points(37)), bs=w.bs(4))),
            "a language model": everything(language_model()),
        }

    same_as_one(scenario, n, machines=n - 1, divides=False)


def test_each_rank_runs_its_share_of_the_rows():
    def scenario(w):
        found = []
        for model in (mlp, Centred):
            with rows_seen() as seen:
                fitted(w, learner(w, train=16, valid=8, model=model), 1, {"shares": [3, 1]})
            found.append(sorted({rows for calls in seen.values() for rows in calls}))
        return found

    assert ranks(scenario) == [[[6], [6]], [[2], [2]]]


def test_shares_that_cannot_be_used_are_said():
    def scenario(w):
        for shares in ([1, 0], [1, -1], [1, float("nan")], [], "31", 3, [1, "2"]):
            with pytest.raises(ValueError, match="a number above 0 for each rank"):
                learner(w).to_distributed(shares=shares)
        with pytest.raises(ValueError, match="shares has 3 numbers, and there are 2 ranks"):
            fitted(w, learner(w), 1, {"shares": np.ones(3)})
        batches = lambda: data.DataLoader(points(16), batch_sampler=[range(8), range(8, 16)])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fitted(w, learner(w, dls=lambda: DataLoaders(batches(), batches(), device="cpu")), 1, {"shares": [3, 1]})
        return sum("shares has no effect" in str(warning.message) for warning in caught)

    assert ranks(scenario) == [1, 0]
