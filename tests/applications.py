"""fastai's applications, through their own constructors, on data that is small and does not divide."""

from fastai.tabular.all import *
from fastai.text.all import *
from fastai.vision.all import *


def small_resnet(pretrained=False, **kwargs):
    layers = ConvLayer(3, 8), nn.MaxPool2d(2), ResBlock(1, 8, 8)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Linear(8, 2))


def vision(bs, workers=0, transforms=None, **kwargs):
    pixels = np.random.default_rng(0).integers(0, 255, (60, 20, 24, 3), dtype=np.uint8)
    getters = {"get_x": lambda i: pixels[i], "get_y": lambda i: "abc"[i % 3]}
    block = DataBlock((ImageBlock, CategoryBlock), **getters, **(transforms or {}))
    dls = block.dataloaders(range(60), bs=bs, num_workers=workers)
    return vision_learner(dls, small_resnet, pretrained=False, metrics=[accuracy, RocAuc()], path=".", **kwargs)


def text(bs, is_lm=True, **kwargs):
    """The texts' lengths have a long tail, so that the classifier's last chunks are not its top rows'."""
    random = np.random.default_rng(0)
    words = lambda: " ".join(f"w{word}" for word in random.integers(0, 20, 2 + int(random.lognormal(2.3, 0.7))))
    frame = pd.DataFrame([(words(), "ab"[index % 2]) for index in range(53)], columns=["text", "label"])
    block = TextBlock(Tokenizer(BaseTokenizer(), rules=[]), is_lm=is_lm, seq_len=7, min_freq=1)
    blocks, getters = ((block,), {}) if is_lm else ((block, CategoryBlock), {"get_y": ColReader("label")})
    data = DataBlock(blocks, get_x=ColReader("text"), splitter=RandomSplitter(0.25), **getters)
    dls = data.dataloaders(frame, bs=bs, num_workers=0)
    config = {**(awd_lstm_lm_config if is_lm else awd_lstm_clas_config), "emb_sz": 8, "n_hid": 8, "n_layers": 2}
    if is_lm:
        metrics = [accuracy, Perplexity()]
        return language_model_learner(dls, AWD_LSTM, config, pretrained=False, metrics=metrics, **kwargs)
    return text_classifier_learner(dls, AWD_LSTM, 7, config, pretrained=False, metrics=accuracy, **kwargs)


def ratings():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"user": random.integers(0, 9, 103), "item": random.integers(0, 7, 103)})
    frame["rating"] = (frame["user"] % 3 + random.normal(size=103)).astype("float32")
    return frame.assign(size=random.normal(size=103), good=np.where(frame["rating"] > 1, "yes", "no"))


def tabular(bs, **kwargs):
    columns = {"cat_names": ["user", "item"], "cont_names": ["size"], "y_names": "good"}
    dls = TabularDataLoaders.from_df(ratings(), procs=[Categorify, Normalize], bs=bs, **columns)
    config = {"ps": 0.2, "embed_p": 0.1}
    return tabular_learner(dls, layers=[8], config=config, metrics=[accuracy, RocAucBinary()], **kwargs)
