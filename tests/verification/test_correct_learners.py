"""`verify_distributed` passes on Learners that are right, and compares all that it says it does."""

import pytest
from fastai.collab import *
from fastai.tabular.all import *
from fastai.text.all import *
from fastai.vision.all import *
from fastai.vision.gan import *
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import DistributedSampler, IterableDataset

from tests.applications import ratings, tabular, text, vision
from tests.harness import ranks
from tests.learners import at, halves, learner, loaders, mlp, points
from tests.verification.checking import assert_all_pass, lines, verdict


def test_the_usual_learner_passes_inside_and_outside_the_context():
    def scenario(w):
        learn = learner(w, norm=True, dropout=0.3, seed=None)
        outside = verdict(learn)
        with learn.distrib_ctx():
            learn.fit(1)
            return {"outside": outside, "inside, after a fit": verdict(learn)}

    results = ranks(scenario, 2)
    assert_all_pass(results)
    table, _ = results[0]["outside"]
    assert "2 ranks against one process, on batches of 4 + 3 rows" in table
    assert list(lines(table)) == ["training loss", "gradients", "buffers", "valid_loss", "accuracy"]
    assert results[1]["outside"][0] == ""


def test_in_a_world_of_one_it_says_that_there_is_nothing_to_compare():
    def scenario(w):
        with pytest.raises(TypeError, match="Did you mean sync_bn"):
            learner(w).verify_distributed(syncbn=False)
        return verdict(learner(w), in_notebook=True)

    [(table, error)] = ranks(scenario, 1)
    assert "nothing to compare" in table and error is None


def augmented(**kwargs):
    augment = [*aug_transforms(size=16), Normalize.from_stats(*imagenet_stats), RandomErasing(p=1)]
    return vision(8, transforms={"item_tfms": RandomResizedCrop(18), "batch_tfms": augment}, **kwargs)


def gan():
    pairs = [(torch.randn(6), torch.randn(3) + 1) for _ in range(50)]
    dls = DataLoaders(TfmdDL(pairs, bs=4, shuffle=True, num_workers=0), TfmdDL(pairs[:7], bs=4, num_workers=0))
    generator = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 3))
    critic = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    return GANLearner.wgan(dls, generator, critic, FixedGANSwitcher(1, 1))


@pytest.mark.slow
def test_fastais_applications_pass():
    def scenario(w):
        set_seed(0)
        frozen = augmented(cbs=[CutMix(), BnFreeze()])
        frozen.freeze()
        rated = CollabDataLoaders.from_df(ratings(), rating_name="rating", bs=16)
        learners = {
            "vision": augmented(workers=2, cbs=MixUp()),
            "frozen": frozen,
            "language model": text(4),
            "text classifier": text(4, is_lm=False),
            "tabular": tabular(16),
            "collab": collab_learner(rated, n_factors=4, y_range=(-3, 6), metrics=rmse),
            "GAN": gan(),
        }
        return {case: verdict(learn) for case, learn in learners.items()}

    assert_all_pass(ranks(scenario, 2, limit=300))


class Stream(IterableDataset):
    def __iter__(self):
        items = points(40)
        random.shuffle(items)
        return ((x + torch.randn(5), y) for x, y in items)


class Jittered(list):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + random.random() + np.random.rand() + torch.rand(5), y


class OwnGenerator(list):
    """As albumentations augments."""

    def __init__(self, items):
        super().__init__(items)
        self.generator = np.random.default_rng()

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.generator.random(), y


def pad(items):
    rows = [x[: 1 + int(x.abs().argmax())] for x, _ in items]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)[..., None], torch.stack([y for _, y in items])


class Sequences(Module):
    """Sequence-first inside, with every kind of dropout that torch's layers have."""

    def __init__(self):
        self.rnn = nn.LSTM(1, 4, 2, dropout=0.3)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.attention(self.rnn(x.transpose(0, 1))[0]).mean(0))


class Variational(Module):
    def __init__(self):
        self.encoder, self.decoder = nn.Linear(5, 8), nn.Linear(4, 3)

    def forward(self, x):
        mean, log_std = self.encoder(x).chunk(2, 1)
        self.divergence = (mean.square() + log_std.exp() - log_std).mean()
        return self.decoder(mean + log_std.exp() * torch.randn_like(mean))


class Centred(Module):
    def forward(self, x):
        return x - sys.modules["fastai_dist"].gather_tensors(x).mean(0)


class NumpyNoise(Callback):
    def before_batch(self):
        self.learn.xb = (self.x + tensor(np.random.rand(len(self.x), 5)),)


class ReadsRuns(DataLoader):
    """As tsai loads an unshuffled batch."""

    def do_item(self, index):
        return index

    def create_batch(self, indices):
        return fa_collate(self.dataset[indices[0] : indices[0] + self.bs])


def add_a_random_row(learn):
    learn.xb = (learn.x + learn.x[torch.randperm(len(learn.x))[0]],)


def contrastive(pred, _):
    every = torch.cat(torch.distributed.nn.functional.all_gather(pred))
    return F.cross_entropy(every @ every.T, torch.arange(len(every)))


def picky(pred, y):
    raise ValueError("too few items")


@pytest.mark.slow
def test_other_loaders_models_and_options_pass():
    def scenario(w):
        def on_torch(make, **options):
            return learner(w, dls=lambda: DataLoaders(*(TorchLoader(make(), **options) for _ in range(2))), norm=True)

        data = points(49)
        variational = Variational()
        with_divergence = lambda pred, y: F.cross_entropy(pred, y) + variational.divergence
        buckets = [list(range(start, start + 4 + start % 3)) for start in range(0, 42, 7)]
        own_part = DistributedSampler(data, w.size, w.rank)
        metrics = [AccumMetric(picky, flatten=False), accuracy, ValueMetric(time.time, "clock")]
        learners = {
            "torch": on_torch(lambda: Jittered(data), batch_size=4, shuffle=True, num_workers=2),
            "batch sampler": on_torch(lambda: data, batch_sampler=buckets),
            "DistributedSampler": on_torch(lambda: data, batch_size=4, sampler=own_part),
            "own generator": on_torch(lambda: OwnGenerator(data), batch_size=4),
            "stream": on_torch(Stream, batch_size=4),
            "fastai stream": learner(w, dls=lambda: DataLoaders(*(DataLoader(Stream(), bs=4) for _ in range(2)))),
            "accumulation": learner(w, norm=True, cbs=[GradientAccumulation(64), GradientClip(0.1)]),
            "class weights": learner(w, loss_func=CrossEntropyLossFlat(weight=tensor([1.0, 2, 5]))),
            "closure": learner(w, model=lambda: variational, loss_func=with_divergence),
            "gather_tensors": learner(w, model=lambda: nn.Sequential(mlp(), Centred())),
            "compiled": learner(w, model=lambda: torch.compile(mlp(True), backend="eager")),
            "random callback": learner(w, cbs=NumpyNoise()),
            "consecutive rows": learner(w, dls=lambda: DataLoaders(*(ReadsRuns(data, bs=4) for _ in range(2)))),
            "a random row": learner(w, norm=True, cbs=at("before_batch", add_a_random_row)),
            "all_gather": learner(w, loss_func=contrastive),
            "no validation set": learner(w, valid=0, metrics=None),
            "odd metrics": learner(w, metrics=metrics),
        }
        results = {case: verdict(learn) for case, learn in learners.items()}
        for options in ({"split_batches": True}, {"shard": "optimizer"}):
            learn = learner(w, dls=lambda: loaders(12), norm=True, dropout=0.2, splitter=halves)
            results[str(options)] = verdict(learn, **options)
        return results

    results = ranks(scenario, 2, limit=300, machines=2)
    assert_all_pass(results)


@pytest.mark.slow
def test_padding_and_single_rows_pass_on_three_ranks():
    def scenario(w):
        padded = lambda: DataLoaders(*(TorchLoader(points(49), 4, collate_fn=pad) for _ in range(2)))
        return {"padding": verdict(learner(w, dls=padded, model=Sequences)), "one row": verdict(learner(w, bs=1))}

    assert_all_pass(ranks(scenario, 3))


@pytest.mark.slow
@pytest.mark.gpu(cards=2)
def test_half_precision_passes_on_gpus_and_still_shows_a_fault():
    def scenario(w):
        set_seed(0)
        results = {
            "fp32": verdict(learner(w, norm=True, dropout=0.2), shard="model"),
            "bf16": verdict(tabular(16).to_bf16()),
            "fp16": verdict(learner(w, norm=True, cbs=GradientAccumulation(16)).to_fp16()),
        }
        return results, verdict(learner(w, norm=True).to_bf16(), sync_bn=False)[1]

    results, errors = zip(*ranks(scenario, 2, gpus=True, limit=200))
    assert_all_pass(results)
    assert "sync_bn=False" in errors[0]
