"""`verify_distributed` passes on Learners that are right, and compares all that it says it does."""

import pytest
from fastai.collab import *
from fastai.tabular.all import *
from fastai.text.all import *
from fastai.vision.all import *
from fastai.vision.gan import *
from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import DistributedSampler, IterableDataset

from tests.harness import ranks
from tests.learners import at, halves, learner, loaders, mlp, points
from tests.verification.checking import assert_all_pass, lines, verdict

BATCHES = ["training batches", "validation batches"]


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
    assert list(lines(table)) == [
        *BATCHES,
        *("predictions", "training loss", "gradients", "buffers", "weights after a step", "valid_loss", "accuracy"),
    ]
    assert results[1]["outside"][0] == ""


def test_in_a_world_of_one_it_says_that_there_is_nothing_to_compare():
    def scenario(w):
        with pytest.raises(TypeError, match="Did you mean sync_bn"):
            learner(w).verify_distributed(syncbn=False)
        return verdict(learner(w), in_notebook=True)

    [(table, error)] = ranks(scenario, 1)
    assert "nothing to compare" in table and error is None


def pictures(bs, workers, **transforms):
    pixels = np.random.default_rng(0).integers(0, 255, (60, 20, 24, 3), dtype=np.uint8)
    block = DataBlock(
        (ImageBlock, CategoryBlock), get_x=lambda i: pixels[i], get_y=lambda i: "abc"[i % 3], **transforms
    )
    return block.dataloaders(range(60), bs=bs, num_workers=workers)


def small_resnet(pretrained=False, **kwargs):
    return nn.Sequential(ConvLayer(3, 8), nn.MaxPool2d(2), ResBlock(1, 8, 8), nn.AdaptiveAvgPool2d(1), nn.Linear(8, 2))


def vision(workers=0, **kwargs):
    augment = [*aug_transforms(size=16), Normalize.from_stats(*imagenet_stats), RandomErasing(p=1)]
    dls = pictures(8, workers, item_tfms=RandomResizedCrop(18), batch_tfms=augment)
    return vision_learner(dls, small_resnet, pretrained=False, metrics=[accuracy, RocAuc()], path=".", **kwargs)


def text(is_lm):
    random = np.random.default_rng(0)
    words = lambda: " ".join(f"w{word}" for word in random.integers(0, 20, random.integers(3, 30)))
    frame = pd.DataFrame([(words(), "ab"[index % 2]) for index in range(53)], columns=["text", "label"])
    block = TextBlock(Tokenizer(BaseTokenizer(), rules=[]), is_lm=is_lm, seq_len=7, min_freq=1)
    blocks, getters = ((block,), {}) if is_lm else ((block, CategoryBlock), {"get_y": ColReader("label")})
    data = DataBlock(blocks, get_x=ColReader("text"), splitter=RandomSplitter(0.25), **getters)
    dls = data.dataloaders(frame, bs=4, num_workers=0)
    config = {**(awd_lstm_lm_config if is_lm else awd_lstm_clas_config), "emb_sz": 8, "n_hid": 8, "n_layers": 2}
    if is_lm:
        return language_model_learner(dls, AWD_LSTM, config, pretrained=False, metrics=[accuracy, Perplexity()])
    return text_classifier_learner(dls, AWD_LSTM, 7, config, pretrained=False, metrics=accuracy)


def table():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"user": random.integers(0, 9, 103), "item": random.integers(0, 7, 103)})
    frame["rating"] = (frame["user"] % 3 + random.normal(size=103)).astype("float32")
    return frame.assign(size=random.normal(size=103), good=np.where(frame["rating"] > 1, "yes", "no"))


def tabular():
    columns = {"cat_names": ["user", "item"], "cont_names": ["size"], "y_names": "good"}
    dls = TabularDataLoaders.from_df(table(), procs=[Categorify, Normalize], bs=16, **columns)
    return tabular_learner(dls, layers=[8], config={"ps": 0.2, "embed_p": 0.1}, metrics=[accuracy, RocAucBinary()])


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
        frozen = vision(cbs=[CutMix(), BnFreeze()])
        frozen.freeze()
        ratings = CollabDataLoaders.from_df(table(), rating_name="rating", bs=16)
        learners = {
            "vision": vision(workers=2, cbs=MixUp()),
            "frozen": frozen,
            "language model": text(True),
            "text classifier": text(False),
            "tabular": tabular(),
            "collab": collab_learner(ratings, n_factors=4, y_range=(-3, 6), metrics=rmse),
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
    gaps = {"no validation set": ["validation batches"], "odd metrics": ["picky"]}
    assert_all_pass(results, {**gaps, "DistributedSampler": BATCHES, "own generator": BATCHES})
    assert "took no part: NumpyNoise" in results[0]["random callback"][0]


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
            "bf16": verdict(tabular().to_bf16()),
            "fp16": verdict(learner(w, norm=True, cbs=GradientAccumulation(16)).to_fp16()),
        }
        return results, verdict(learner(w, norm=True).to_bf16(), sync_bn=False)[1]

    results, errors = zip(*ranks(scenario, 2, gpus=True, limit=200))
    assert_all_pass(results)
    assert "the layer 1 (BatchNorm1d)" in errors[0]
