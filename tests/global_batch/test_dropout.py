"""The ranks draw the random numbers that one process would, or else no two draw the same for different rows."""

import pytest
from fastai.vision.all import *
from torch.utils import data as td
from torchvision.ops import StochasticDepth

from tests.applications import tabular, text, vision
from tests.harness import Gpus, assert_close, job, ranks, same_as_one, values
from tests.learners import Note, fitted, learner, loaders, per_rank, points


class Variational(Module):
    def __init__(self):
        self.encoder, self.decoder = nn.Linear(5, 8), nn.Linear(4, 3)

    def forward(self, x):
        mean, log_std = F.dropout(self.encoder(x), 0.1, self.training).chunk(2, 1)
        return self.decoder(torch.distributions.Normal(mean, log_std.exp()).rsample())


class LayerDrop(Module):
    def __init__(self, draw):
        self.draw, self.head = draw, nn.Linear(5, 3)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.3)) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = x if self.training and self.draw() < 0.5 else x + layer(x)
        return self.head(x)


class TimeFirst(Module):
    """Its dropouts have their rows in dimension 1, in memory at least."""

    def __init__(self):
        self.rnn, self.drop, self.head = nn.LSTM(1, 4, batch_first=True), nn.Dropout(0.3), nn.Linear(4, 3)

    def forward(self, x):
        states = self.drop(self.rnn(x[..., None])[0])
        return self.head(self.drop(states.transpose(0, 1)).mean(0))


def images():
    kinds = nn.Dropout2d(0.3), StochasticDepth(0.3, "row"), StochasticDepth(0.2, "batch"), nn.AlphaDropout(0.1)
    return nn.Sequential(nn.Unflatten(1, (5, 1, 1)), nn.Conv2d(5, 6, 1), *kinds, nn.Flatten(), nn.Linear(6, 3))


MODELS = {
    "kinds": images,
    "VAE": Variational,
    "LayerDrop by torch": partial(LayerDrop, partial(torch.rand, ())),
    "LayerDrop by Python": partial(LayerDrop, lambda: random.random()),
    "time first": TimeFirst,
}


def two_fits(w, learn):
    """With what the generators give afterwards."""
    with learn.no_bar():
        return deepcopy(fitted(w, learn)), fitted(w, learn, 1), torch.rand(1), random.random(), np.random.rand()


def test_dropout_and_its_kin_in_models_of_the_users_own(n):
    def scenario(w):
        shuffled = lambda: DataLoaders(td.DataLoader(points(49), w.bs(4), True), td.DataLoader(points(13, 1), w.bs(4)))
        return {name: two_fits(w, learner(w, dls=shuffled, model=model)) for name, model in MODELS.items()}

    same_as_one(scenario, n, machines=1)


@pytest.mark.gpu(cards=2)
def test_the_same_on_gpus():
    same_as_one(lambda w: {name: two_fits(w, learner(w, model=MODELS[name])) for name in MODELS}, 2, gpus=Gpus())


@pytest.mark.slow
def test_fastais_applications_with_their_stock_dropout(n):
    def scenario(w):
        makers = {
            "vision": vision,
            "tabular": tabular,
            "language model": text,
            "classifier": partial(text, is_lm=False),
        }
        results = {}
        for name, make in makers.items():
            set_seed(0)
            learn = make(w.bs(4), opt_func=SGD, lr=0.02)
            results[name] = two_fits(w, learn)
            with w.ctx(learn):
                results[f"{name}'s predictions"] = learn.get_preds() if name != "language model" else learn.validate()
        return results

    same_as_one(scenario, n, 1e-4, machines=1)


def test_with_attention_each_rank_draws_its_own_masks_and_the_same_layers():
    class Attending(Module):
        def __init__(self):
            self.layer, self.head = nn.TransformerEncoderLayer(5, 1, 16, 0.5, batch_first=True), nn.Linear(5, 3)

        def forward(self, x):
            return self.head(self.layer(x[:, None].expand(-1, 4, -1)).mean(1)) * (1 + torch.rand(()))

    def scenario(w):
        learn, masks = learner(w, train=48, model=Attending), []
        learn.model.layer.dropout.register_forward_hook(per_rank(lambda _, x, out: masks.append(out[x[0] > 0] == 0)))
        afterwards = Note(lambda learn: learn.pred.shape)
        return fitted(w, learn, 1, cbs=afterwards), torch.rand(1), [mask[:20] for mask in masks[:6]]

    outcomes = job(scenario)
    first, second = values(outcomes)
    assert_close(first[:2], second[:2], 0)
    assert not any(map(torch.equal, first[2], second[2])) and "Each rank draws its own dropout" in outcomes[0].out


@pytest.mark.parametrize("workers", [0, 1])
def test_no_two_ranks_draw_the_same_numbers_from_a_seeded_generator_of_the_users(workers):
    class Noisy(td.Dataset):
        def __init__(self):
            self.generator = np.random.default_rng(0)

        def __len__(self):
            return 24

        def __getitem__(self, index):
            return tensor([self.generator.random(), np.random.rand(), 0, 0, 0]), tensor(0)

    def scenario(w):
        generator = torch.Generator().manual_seed(0)

        def collate(items):
            x, y = td.default_collate(items)
            return x.index_add(1, tensor([2]), torch.rand(len(x), 1, generator=generator)), y

        options = {"collate_fn": collate, "num_workers": workers, "worker_init_fn": np.random.seed}
        dls = lambda: DataLoaders(td.DataLoader(Noisy(), 4, **options), td.DataLoader(points(4), 4))
        seen = Note(lambda learn: torch.cat([learn.x[:, :3], torch.rand(4, 1, generator=generator)], 1))
        fitted(w, learner(w, dls=dls), 1, cbs=seen)
        return torch.cat(seen.notes)

    assert [len(column.unique()) for column in torch.cat(ranks(scenario)).T] == [24] * 4


def test_a_job_with_dropout_that_resumes_on_other_ranks_ends_as_an_unbroken_one(tmp_path):
    def scenario(w, stop_at=None):
        learn = learner(w, dls=lambda: loaders(12), dropout=0.4)
        stop = Callback(before_batch=lambda self: self.train_iter == stop_at and os._exit(0))
        cbs = [] if w.is_oracle else [w.fd.CheckpointCallback("saved", every=1), stop]
        return fitted(w, learn, 3, options={"split_batches": True}, cbs=cbs)

    job(partial(scenario, stop_at=8), 3, folder=tmp_path)
    assert list((tmp_path / "saved").glob("*.pt"))
    same_as_one(scenario, 2, machines=1, folder=tmp_path)
