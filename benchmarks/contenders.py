"""Each contender runs two epochs of a workload as one rank, and returns the seconds that the second took."""

import logging
import os
import time
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from fastai.vision.all import (
    Callback,
    CrossEntropyLossFlat,
    DataLoader,
    DataLoaders,
    GradientAccumulation,
    Learner,
    accuracy,
    error_rate,
    top_k_accuracy,
)
from torch.utils import data


class Stopwatch(Callback):
    def before_train(self):
        self.began = time.perf_counter()

    def after_train(self):
        self.seconds = time.perf_counter() - self.began


def with_learner(load, model, items, context):
    train = DataLoader(items, bs=load.bs, shuffle=True, device="cpu")
    valid = DataLoader(items if not load.trains else items[: 2 * load.bs], bs=load.bs, device="cpu")
    metrics = None if load.trains else [accuracy, error_rate, top_k_accuracy]
    learn = Learner(DataLoaders(train, valid, device="cpu"), model, CrossEntropyLossFlat(), metrics=metrics)
    watch, cbs = Stopwatch(), [GradientAccumulation(load.bs * load.accumulate)] * (load.accumulate > 1)
    with learn.no_bar(), learn.no_logging(), context(learn):
        if load.trains:
            learn.fit(2, cbs=[watch, *cbs])
            return watch.seconds
        learn.validate()
        began = time.perf_counter()
        learn.validate()
        return time.perf_counter() - began


def ours(load, model, items, **options):
    import fastai_dist  # noqa: F401

    return with_learner(load, model, items, lambda learn: learn.distrib_ctx(**options))


def over_gloo(load, model, items, **options):
    """As between machines: without the shared memory of one."""
    os.environ["LOCAL_RANK"] = "0"
    return ours(load, model, items, **options)


def import_fastai_distributed():
    """It cannot run on the CPU without this shim, and has no synchronised batch norm there."""
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    os.environ["ACCELERATE_USE_CPU"] = "true"
    import fastai.distributed  # noqa: F401


def stock(load, model, items):
    import_fastai_distributed()
    return with_learner(load, model, items, lambda learn: learn.distrib_ctx(sync_bn=False))


def silent(load, model, items):
    """Plain Learners, each with its part of the items: perfect scaling."""
    rank, size = int(os.environ.pop("RANK", 0)), int(os.environ.pop("WORLD_SIZE", 1))
    return with_learner(load, model, items[rank::size], nullcontext)


def second_epoch(epoch):
    epoch()
    began = time.perf_counter()
    epoch()
    return time.perf_counter() - began


def accelerate_loop(load, model, items):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=load.accumulate)
    opt = torch.optim.AdamW(model.parameters())
    model, opt, dl = accelerator.prepare(model, opt, data.DataLoader(items, load.bs, shuffle=True))

    def epoch():
        for x, y in dl:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), y))
                opt.step()
                opt.zero_grad()

    return second_epoch(epoch)


def bare_ddp(load, model, items):
    dist.init_process_group("gloo")
    ddp = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    opt = torch.optim.AdamW(model.parameters(), fused=True)
    dl = data.DataLoader(items, load.bs, sampler=data.DistributedSampler(items))

    def epoch():
        for index, (x, y) in enumerate(dl, 1):
            with ddp.no_sync() if index % load.accumulate else nullcontext():
                (F.cross_entropy(ddp(x), y) / load.accumulate).backward()
            if index % load.accumulate == 0:
                opt.step()
                opt.zero_grad(set_to_none=False)

    return second_epoch(epoch)


def lightning_trainer(load, model, items):
    import lightning

    class Task(lightning.LightningModule):
        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_epoch_start(self):
            self.began = time.perf_counter()

        def on_train_epoch_end(self):
            self.seconds = time.perf_counter() - self.began

    logging.disable(logging.WARNING)
    os.environ.update(TORCHELASTIC_RUN_ID="benchmark", LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], GROUP_RANK="0")
    task = Task()
    task.model = model
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "accumulate_grad_batches": load.accumulate}
    lightning.Trainer(max_epochs=2, **options, **quiet).fit(task, data.DataLoader(items, load.bs, shuffle=True))
    return task.seconds


CONTENDERS = {
    "fastai_dist": ours,
    "fastai_dist over gloo": over_gloo,
    "fastai_dist over gloo, sync_bn=False": partial(over_gloo, sync_bn=False),
    "fastai.distributed": stock,
    "Lightning Trainer": lightning_trainer,
    "Accelerate loop": accelerate_loop,
    "bare DDP loop": bare_ddp,
    "Learners that never communicate": silent,
}
VALIDATORS = ("fastai_dist", "fastai_dist over gloo", "fastai.distributed", "Learners that never communicate")
