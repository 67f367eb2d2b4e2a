"""The job that the chaos run attacks: two fits with dropout, batch norm, accumulation and a loader worker."""

import signal

from fastai.vision.all import *

from fastai_dist import *


def fail(number, frame):
    raise RuntimeError("injected")


def noisy(item):
    return item[0] + 0.1 * torch.randn(20), item[1]


set_seed(0)
items = [(x, x[:3].argmax()) for x in torch.randn(131, 20)]
train = TfmdDL(items[:103], bs=4, shuffle=True, num_workers=1, after_item=ItemTransform(noisy))
dls = DataLoaders(train, TfmdDL(items[103:], bs=4, num_workers=0))
model = nn.Sequential(LinBnDrop(20, 200, p=0.1, act=nn.ReLU()), LinBnDrop(200, 200, p=0.1), nn.Linear(200, 3))
learn = Learner(dls, model, CrossEntropyLossFlat(), metrics=accuracy, splitter=lambda m: [params(m[0]), params(m[1:])])

rank = process_state().rank
signal.signal(signal.SIGUSR2, fail)
Path(f"pid{rank}.draft").write_text(str(os.getpid()))
Path(f"pid{rank}.draft").rename(f"pid{rank}")
with learn.distrib_ctx():
    learn.fine_tune(2, cbs=[CheckpointCallback("checkpoints", every=2), GradientAccumulation(8), SaveModelCallback()])
signal.signal(signal.SIGUSR2, signal.SIG_IGN)
log = [[float(value) for value in row] for row in learn.recorder.values]
torch.save([learn.model.state_dict(), log, [float(loss) for loss in learn.recorder.losses]], f"result{rank}")
