"""Each of fastai's applications, end to end, against one process."""

import pytest
from fastai.collab import *
from fastai.tabular.all import *
from fastai.text.all import *
from fastai.vision.all import *
from fastai.vision.gan import *

from tests.harness import assert_close, ranks, same_as_one
from tests.learners import fitted, report

SMOOTH = partial(SGD, mom=0.9)  # Adam turns the rounding of a gradient that should be zero into a full step


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for index in range(43):
        for name in ("images", "masks"):
            (folder / name / "abc"[index % 3]).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 150, (16, 16, 3), dtype=np.uint8)
        pixels[..., index % 3] += 100
        Image.fromarray(pixels).save(folder / "images" / "abc"[index % 3] / f"{index}.png")
        Image.fromarray((pixels[..., 0] > 120).astype(np.uint8)).save(
            folder / "masks" / "abc"[index % 3] / f"{index}.png"
        )
    return folder


def tiny_body(pretrained=False, **kwargs):
    convs = [ConvLayer(a, b, stride=2, act_cls=nn.Tanh) for a, b in ((3, 8), (8, 8), (8, 8))]
    return nn.Sequential(*convs, nn.AdaptiveAvgPool2d(1), nn.Linear(8, 2))


def test_vision(n, pictures):
    def scenario(w):
        set_seed(0)
        normalize = Normalize.from_stats(*imagenet_stats)
        options = {"bs": w.bs(4), "num_workers": 0, "item_tfms": Resize(16), "batch_tfms": normalize}
        dls = ImageDataLoaders.from_folder(pictures / "images", valid_pct=0.31, **options)
        learn = vision_learner(dls, tiny_body, pretrained=False, ps=0, opt_func=SMOOTH, metrics=accuracy, path=".")
        files = sorted(get_image_files(pictures / "images"))[:7]
        with w.ctx(learn):
            learn.fine_tune(1)
            result = deepcopy(report(learn))
            interpretation = ClassificationInterpretation.from_learner(learn)
            found = [
                learn.get_preds(dl=dls.test_dl(files), with_decoded=True),
                learn.tta(n=2),
                interpretation.top_losses(5),
                interpretation.confusion_matrix(),
                learn.predict(files[0]),
                "Total trainable params" in learn.summary(),
            ]
            interpretation.plot_top_losses(2)
            learn.show_results(max_n=2)
            if w.on(0):
                learn.predict(files[1])
        return result, found

    same_as_one(scenario, n)


def test_tensorboard_may_show_predictions_on_rank_0_alone(pictures):
    def scenario(w):
        from fastai.callback.tensorboard import TensorBoardCallback

        set_seed(0)
        dls = ImageDataLoaders.from_folder(pictures / "images", valid_pct=0.31, bs=w.bs(4), num_workers=0)
        learn = vision_learner(dls, tiny_body, pretrained=False, ps=0, opt_func=SMOOTH, path=".")
        return fitted(w, learn, cbs=TensorBoardCallback("board", trace_model=False, n_preds=1))

    same_as_one(scenario, 2)


def test_segmentation(n, pictures):
    def scenario(w):
        set_seed(0)
        files = sorted(get_image_files(pictures / "images"))
        mask = lambda file: pictures / "masks" / file.parent.name / file.name
        dls = SegmentationDataLoaders.from_label_func(".", files, mask, codes=["no", "yes"], bs=w.bs(4), num_workers=0)
        learn = unet_learner(dls, tiny_body, pretrained=False, opt_func=SMOOTH, metrics=[Dice(), foreground_acc])
        result = fitted(w, learn, 1)
        with w.ctx(learn):
            return result, learn.get_preds()

    same_as_one(scenario, n)


def table():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"user": random.integers(0, 9, 103), "item": random.integers(0, 7, 103)})
    frame["size"] = random.normal(size=103)
    frame["rating"] = (frame["user"] % 3 + frame["size"]).astype("float32")
    return frame.assign(good=np.where(frame["rating"] > 1, "yes", "no"))


def test_tabular(n):
    def scenario(w):
        set_seed(0)
        columns = {"cat_names": ["user", "item"], "cont_names": ["size"], "y_names": "good"}
        dls = TabularDataLoaders.from_df(table(), procs=[Categorify, Normalize], bs=w.bs(6), **columns)
        learn = tabular_learner(dls, layers=[8], opt_func=SMOOTH, metrics=[accuracy, RocAucBinary()])
        result = fitted(w, learn)
        with w.ctx(learn):
            if w.on(0):
                assert learn.predict(table().iloc[1])[2].shape == (2,)
            return result, learn.get_preds(dl=dls.test_dl(table()[:11])), learn.predict(table().iloc[0])[1:]

    same_as_one(scenario, n)


def test_collab(n):
    def scenario(w):
        set_seed(0)
        dls = CollabDataLoaders.from_df(table(), rating_name="rating", bs=w.bs(6))
        return fitted(w, collab_learner(dls, n_factors=4, y_range=(-3, 6), metrics=rmse), wd=0.1)

    same_as_one(scenario, n)


def texts():
    random = np.random.default_rng(0)
    words = lambda index: " ".join(f"w{word}" for word in random.integers(index % 2 * 5, 20, random.integers(3, 30)))
    return pd.DataFrame([(words(index), "ab"[index % 2]) for index in range(53)], columns=["text", "label"])


def text_loaders(bs, is_lm):
    block = TextBlock(Tokenizer(BaseTokenizer(), rules=[]), is_lm=is_lm, seq_len=7, min_freq=1)
    blocks, getters = ((block,), {}) if is_lm else ((block, CategoryBlock), {"get_y": ColReader("label")})
    data = DataBlock(blocks, get_x=ColReader("text"), splitter=RandomSplitter(0.25), **getters)
    return data.dataloaders(texts(), bs=bs, num_workers=0)


def small(config):
    """With no dropout to speak of: fastai's WeightDropout fails at exactly 0."""
    return {"config": {**config, "emb_sz": 8, "n_hid": 8, "n_layers": 2}, "pretrained": False, "drop_mult": 1e-30}


def test_language_model(n):
    def scenario(w):
        set_seed(0)
        metrics = [accuracy, Perplexity()]
        learn = language_model_learner(
            text_loaders(w.bs(2), True), AWD_LSTM, metrics=metrics, **small(awd_lstm_lm_config)
        )
        result = deepcopy(fitted(w, learn, lr_max=0.01))
        with w.ctx(learn):
            learn.save_encoder("encoder")
            learn.load_encoder("encoder")
            learn.save("whole")
            learn.load("whole")
            return result, learn.get_preds(reorder=False), learn.validate()

    same_as_one(scenario, n)


def test_text_classifier(n):
    def scenario(w):
        set_seed(0)
        options = {**small(awd_lstm_clas_config), "lin_ftrs": [6], "ps": [0], "seq_len": 7, "opt_func": SMOOTH}
        learn = text_classifier_learner(text_loaders(w.bs(4), False), AWD_LSTM, metrics=accuracy, **options)
        result = fitted(w, learn)
        with w.ctx(learn):
            return result, learn.get_preds(with_input=True)

    same_as_one(scenario, n)


def test_gan(n):
    def scenario(w):
        set_seed(0)
        pairs = [(torch.randn(6), torch.randn(3) + 1) for _ in range(50)]  # the noise is fixed, to be compared
        dls = DataLoaders(TfmdDL(pairs, bs=w.bs(4), shuffle=True, num_workers=0), TfmdDL(pairs[:7], bs=w.bs(4)))
        generator = nn.Sequential(nn.Linear(6, 5, False), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))
        critic = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1, False))
        learn = GANLearner.wgan(dls, generator, critic, FixedGANSwitcher(2, 1), clip=0.5, opt_func=SMOOTH)
        learn.recorder.train_metrics, learn.recorder.valid_metrics = False, True
        with w.ctx(learn):
            learn.fit(3, 0.02)
        return report(learn), learn.gan_trainer.gen_losses

    same_as_one(scenario, n)


def test_with_no_seed_splits_vocabs_and_statistics_are_the_same_on_every_rank(n, pictures):
    def scenario(w):
        images = ImageDataLoaders.from_folder(pictures / "images", valid_pct=0.3, bs=4, batch_tfms=Normalize())
        words, ratings = text_loaders(2, True), CollabDataLoaders.from_df(table(), rating_name="rating", bs=4)
        return {
            "split": [file.name for file in images.valid_ds.items],
            "mean": images.after_batch.normalize.mean,
            "words": list(words.vocab),
            "users": list(ratings.classes["user"]),
            "python": random.random(),
        }

    first, *others = ranks(scenario, n)
    for other in others:
        assert_close(other, first, 0)
    assert first["split"] != ranks(scenario, 1)[0]["split"]
