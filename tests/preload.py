"""What the parent of all test processes imports once. It never imports fastai_dist."""

import gc

import fastai.collab
import fastai.tabular.all
import fastai.text.all
import fastai.vision.all
import fastai.vision.gan  # noqa: F401
import fsspec  # noqa: F401
import torch.distributed.checkpoint  # noqa: F401

gc.freeze()
