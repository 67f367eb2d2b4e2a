"""Match the top half of a handwritten digit with its bottom half, as CLIP matches images with captions.

fastai-dist launch -n 2 contrastive.py

The loss and the metric are written for one process. On any number of ranks they are given the global batch, so each
half has the same 127 negatives, and the result is the same.
"""

from fastai.vision.all import *
from sklearn.datasets import load_digits

from fastai_dist import *


class TwoTowers(Module):
    def __init__(self):
        tower = lambda: nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
        self.top, self.bottom = tower(), tower()
        self.log_scale = nn.Parameter(torch.tensor(2.0))  # a learned temperature

    def forward(self, images):
        top, bottom = images.chunk(2, dim=1)
        return F.normalize(self.top(top)), F.normalize(self.bottom(bottom)), self.log_scale.exp()


def similarities(pred):
    top, bottom, scale = pred
    return scale * top @ bottom.T


def clip_loss(pred, _):
    logits = similarities(pred)
    partners = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, partners) + F.cross_entropy(logits.T, partners)) / 2


def recall_at_5(pred, _):
    logits = similarities(pred)
    return ((logits > logits.diagonal()[:, None]).sum(1) < 5).float().mean()


set_seed(1)
digits = load_digits()
items = list(zip(tensor(digits.data / 16).float(), tensor(digits.target)))
dls = DataLoaders.from_dsets(items[:1400], items[1400:], bs=128, num_workers=0, device=default_device())
learn = Learner(dls, TwoTowers(), loss_func=clip_loss, metrics=recall_at_5)

with learn.distrib_ctx(split_batches=True):
    learn.fit_one_cycle(10, 3e-3)
    loss, recall = learn.validate()

process_state().print(f"loss {loss:.3f} and recall {recall:.1%} on {process_state().world_size} rank(s)")
