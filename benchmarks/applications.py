"""fastai's applications, through their own constructors and loaders, on made-up data and with no pretrained weights."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.tabular.all import Categorify, FillMissing, Normalize, TabularDataLoaders, tabular_learner
from fastai.text.all import AWD_LSTM, DataLoaders, LMDataLoader, TensorText, awd_lstm_lm_config, language_model_learner
from fastai.vision.all import (
    ImageDataLoaders,
    Resize,
    SegmentationDataLoaders,
    accuracy,
    aug_transforms,
    resnet18,
    unet_learner,
    vision_learner,
)
from PIL import Image

CLASSES = 10
SEQ_LEN = 36


def _image_files(count, size):
    """JPEG files of smooth noise, each with a mask beside it. Each rank writes its own copy."""
    os.chdir(tempfile.mkdtemp(dir="."))
    folder = Path()
    generator = np.random.default_rng(0)
    for index in range(count):
        pixels = generator.integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((size, size)).save(folder / f"{index}.jpg")
        Image.fromarray(pixels[..., 0] % CLASSES).resize((size, size), Image.NEAREST).save(folder / f"{index}.png")
    return folder, [folder / f"{index}.jpg" for index in range(count)]


def _label(file):
    return str(int(file.stem) % CLASSES)


def _mask(file):
    return file.with_suffix(".png")


def vision(size, frozen, bs, rows):
    folder, files = _image_files(2 * rows, 3 * size // 2)
    transforms = {"item_tfms": Resize(size), "batch_tfms": aug_transforms()}
    dls = ImageDataLoaders.from_path_func(folder, files, _label, 0.5, seed=0, bs=bs, num_workers=0, **transforms)
    learn = vision_learner(dls, resnet18, pretrained=False, metrics=accuracy)
    if frozen:
        learn.freeze()
    return learn


def unet(size, bs, rows):
    folder, files = _image_files(2 * rows, size)
    options = {"codes": list(range(CLASSES)), "bs": bs, "num_workers": 0, "batch_tfms": aug_transforms()}
    dls = SegmentationDataLoaders.from_label_func(folder, files, _mask, 0.5, seed=0, **options)
    return unet_learner(dls, resnet18, pretrained=False)


def _column(categories, rows):
    """All the categories count, though so few rows do not show them all."""
    return pd.Categorical(np.random.randint(categories, size=rows), range(categories), ordered=True)


def tabular(categories, bs, rows):
    table = pd.DataFrame({f"category {i}": _column(count, 2 * rows) for i, count in enumerate((categories, 16, 7, 5))})
    table = table.assign(**{f"number {i}": np.random.randn(2 * rows) for i in range(6)})
    table["label"] = np.where(table["number 0"] > 0, "yes", "no")
    names = {"cat_names": list(table.columns[:4]), "cont_names": list(table.columns[4:-1]), "y_names": "label"}
    procs = [Categorify, FillMissing, Normalize]
    dls = TabularDataLoaders.from_df(table, procs=procs, valid_idx=list(range(rows)), bs=bs, **names)
    return tabular_learner(dls, metrics=accuracy)


def collab(users, titles, bs, rows):
    ratings = pd.DataFrame({"user": _column(users, 2 * rows), "title": _column(titles, 2 * rows)})
    ratings["rating"] = np.random.randint(1, 6, 2 * rows).astype("float32")
    return collab_learner(CollabDataLoaders.from_df(ratings, 0.5, seed=0, bs=bs), n_factors=50, y_range=(0, 5.5))


def language_model(words, config, bs, rows):
    texts = [TensorText(torch.randint(2, words, (SEQ_LEN,))) for _ in range(rows)] + [TensorText([2])]
    dls = DataLoaders(*(LMDataLoader(texts, bs=bs, seq_len=SEQ_LEN, shuffle=shuffle) for shuffle in (True, False)))
    dls.vocab = [str(word) for word in range(words)]
    return language_model_learner(dls, AWD_LSTM, awd_lstm_lm_config | config, pretrained=False)


@dataclass
class Application:
    make: Callable  # of `bs`, and the rows to train on. As many are for validation
    bs: int  # of each rank
    batches: int  # timed, on each rank
    is_table: bool = False  # a loop without fastai would index tensors, at next to no cost

    def learner(self, ranks):
        return self.make(self.bs, self.bs * self.batches * ranks)


APPLICATIONS = {
    "vision frozen": Application(partial(vision, 64, True), 16, 8),
    "vision": Application(partial(vision, 64, False), 16, 6),
    "vision large frozen": Application(partial(vision, 160, True), 16, 2),
    "vision large": Application(partial(vision, 160, False), 16, 2),
    "unet": Application(partial(unet, 32), 4, 3),
    "unet large": Application(partial(unet, 64), 4, 2),
    "tabular": Application(partial(tabular, 40), 256, 60, is_table=True),
    "tabular large": Application(partial(tabular, 20_000), 256, 16, is_table=True),
    "collab": Application(partial(collab, 943, 1682), 256, 100, is_table=True),
    "collab large": Application(partial(collab, 200_000, 30_000), 256, 16, is_table=True),
    "language": Application(partial(language_model, 2000, {"emb_sz": 64, "n_hid": 128}), 16, 12),
    "language large": Application(partial(language_model, 10_000, {}), 4, 2),
}
