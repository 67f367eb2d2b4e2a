"""What `make gpu-check` times: the same network, batches and optimizer in half precision, trained in three ways.

Each contender is one rank. It trains for two epochs, and returns the seconds that a step of the second took.
The images stay on the card, so that loading is not what is measured.
"""

import os
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from fastai.vision.all import (
    SGD,
    Callback,
    CancelValidException,
    CrossEntropyLossFlat,
    DataLoader,
    DataLoaders,
    Learner,
    set_seed,
)
from torch import nn
from torch.utils import data

from .application_speed import bare_epoch, learner_epoch

CLASSES = 10
LR = 1e-3
MOMENTUM = 0.9


@dataclass(frozen=True)
class Workload:
    """A network and its batches."""

    name: str = "resnet50"
    image_size: int = 224
    bs: int = 64  # of each rank
    steps: int = 15  # in an epoch
    compiler: str = "inductor"

    def model(self, compiled, device, convert=lambda model: model):
        if self.name == "resnet50":
            model = torchvision.models.resnet50(num_classes=CLASSES)
        else:
            block = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
            model = nn.Sequential(*block, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, CLASSES))
        model = convert(model.to(device))
        return torch.compile(model, backend=self.compiler) if compiled else model

    def images(self, device):
        return torch.randn(self.bs, 3, self.image_size, self.image_size, device=device)

    def items(self, world_size):
        """Pairs of an index into `images` and a label."""
        numbers = torch.arange(self.bs * self.steps * world_size)
        return list(zip(numbers % self.bs, numbers % CLASSES))


def now():
    torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch(Callback):
    """Times the training part of each epoch, and skips validation."""

    def before_train(self):
        self.began = now()

    def after_train(self):
        self.seconds = now() - self.began

    def before_validate(self):
        raise CancelValidException


def with_learner(w, workload, compiled):
    images = workload.images(w.device)
    items = workload.items(w.size)
    options = {"bs": workload.bs, "after_batch": lambda batch: (images[batch[0]], batch[1])}
    dls = DataLoaders(DataLoader(items, shuffle=True, **options), DataLoader(items, **options), device=w.device)
    learn = Learner(dls, workload.model(compiled, w.device), CrossEntropyLossFlat(), sgd_with_momentum).to_fp16()
    stopwatch = Stopwatch()
    with learn.no_bar(), learn.no_logging(), learn.distrib_ctx():
        learn.fit(2, LR, cbs=stopwatch)
    assert len(learn.recorder.losses) == 2 * workload.steps and learn.recorder.losses[-1].isfinite()
    return stopwatch.seconds / workload.steps


def sgd_with_momentum(params, lr):
    return SGD(params, lr, mom=MOMENTUM)


def join(w):
    """Take the rank's card and make the process group, unless the harness has made a gloo one."""
    torch.cuda.set_device(w.device)
    if not dist.is_initialized():
        dist.init_process_group("nccl", device_id=torch.device(w.device))


def ours(w, workload, compiled):
    import fastai_dist  # noqa: F401

    return with_learner(w, workload, compiled)


def import_fastai_distributed(w):
    join(w)
    os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())  # accelerate takes it for the card's number
    os.environ["USE_TORCH_XLA"] = "0"  # or it would prefer torch-xla, wherever that is installed
    import fastai.distributed  # noqa: F401


def fastai_distributed(w, workload, compiled):
    import_fastai_distributed(w)
    return with_learner(w, workload, compiled)


def bare_ddp(w, workload, compiled):
    join(w)
    model = workload.model(compiled, w.device, nn.SyncBatchNorm.convert_sync_batchnorm)
    ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    opt = torch.optim.SGD(model.parameters(), LR, MOMENTUM)
    scaler = torch.amp.GradScaler()
    images = workload.images(w.device)
    items = workload.items(w.size)
    dl = data.DataLoader(items, workload.bs, sampler=data.DistributedSampler(items))
    for _ in range(2):
        began = now()
        for batch in dl:
            indices, labels = (tensor.to(w.device, non_blocking=True) for tensor in batch)
            with torch.autocast("cuda", torch.float16):
                loss = F.cross_entropy(ddp(images[indices]), labels)
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
        seconds = now() - began
    return seconds / workload.steps


def application(w, contender, app):
    """The seconds of a training batch of one of fastai's applications, in fp32 and with its own loader."""
    if CONTENDERS[contender] is bare_ddp:
        join(w)
        return bare_epoch(app, w, nn.SyncBatchNorm.convert_sync_batchnorm) / app.batches
    if CONTENDERS[contender] is ours:
        import fastai_dist  # noqa: F401
    else:
        import_fastai_distributed(w)
    set_seed(0)
    learn = app.learner(w.size)
    learn.dls.to(w.device)
    with learn.no_bar(), learn.no_logging(), learn.distrib_ctx():
        return learner_epoch(learn) / app.batches


CONTENDERS = {"fastai_dist": ours, "fastai.distributed": fastai_distributed, "bare DDP, SyncBatchNorm": bare_ddp}
