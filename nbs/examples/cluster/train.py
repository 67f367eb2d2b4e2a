"""A training function that resumes, and whose result does not depend on the number of ranks. Nothing is downloaded.

fastai-dist launch train.py FOLDER
"""

from fastai.basics import *
from fastai.callback.all import *
from sklearn.datasets import load_digits

from fastai_dist import *


def make_learner():
    set_seed(1)  # a run that resumes must make the same split
    pixels, labels = load_digits(return_X_y=True)
    items = list(zip(tensor(pixels / 16).float(), tensor(labels)))
    sets = [[items[index] for index in split] for split in RandomSplitter()(items)]
    dls = DataLoaders.from_dsets(*sets, bs=64, num_workers=0)
    model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
    return Learner(dls, model, loss_func=CrossEntropyLossFlat(), metrics=accuracy)


def train(folder):
    """Train with checkpoints in `folder`, and leave the weights there as final.pth."""
    learn = make_learner()
    learn.model_dir = Path(folder).absolute()
    with learn.distrib_ctx(split_batches=True):
        learn.fit_one_cycle(4, 1e-2, cbs=CheckpointCallback(folder))
    learn.save("final", with_opt=False)


if __name__ == "__main__":
    train(sys.argv[1])
