"""The README's table: which libraries give, on two CPU ranks, what a plain PyTorch loop gives in one process.

Each has its defaults, and is used as its documentation says. An epoch of training is one global batch, so the order of
the items plays no part. The first row is a control that all should pass. For dropout, every loop seeds torch at the
start of each training batch, so that what its loader draws plays no part either.
"""

import logging
import os
from functools import partial
from typing import NamedTuple

import torch
from fastai.vision.all import SGD, Callback, DataLoaders, Learner, TfmdDL
from torch import nn
from torch.utils import data

from tests.harness import ranks

BS, EPOCHS, LR = 4, 3, 0.5


class Result(NamedTuple):
    """What rank 0 ends with."""

    weights: torch.Tensor
    valid_loss: float
    predictions: torch.Tensor


def items(count):
    generator = torch.Generator().manual_seed(count)
    return list(zip(torch.randn(count, 5, generator=generator), torch.randint(3, (count,), generator=generator)))


def one_process(model, loss_func, train, valid):
    opt = torch.optim.SGD(model.parameters(), LR)
    x, y = data.default_collate(train)
    for epoch in range(EPOCHS):
        torch.manual_seed(epoch)
        loss_func(model(x), y).backward()
        opt.step()
        opt.zero_grad()
    x, y = data.default_collate(valid)
    return Result(model[1].weight, loss_func(model(x), y).item(), model(x))


class Seeding(Callback):
    run_valid = False

    def before_batch(self):
        torch.manual_seed(self.epoch)


def with_learner(model, loss_func, train, valid, **options):
    dls = DataLoaders(*(TfmdDL(part, bs=BS, num_workers=0) for part in (train, valid)), device="cpu")
    learn = Learner(dls, model, loss_func, opt_func=SGD)
    with learn.no_bar(), learn.no_logging(), learn.distrib_ctx(**options):
        learn.fit(EPOCHS, LR, cbs=Seeding())
        return Result(model[1].weight, learn.validate()[0], learn.get_preds()[0])


def ours(*task):
    import fastai_dist  # noqa: F401

    return with_learner(*task)


def stock(*task):
    """It cannot run on the CPU without this shim."""
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    os.environ["ACCELERATE_USE_CPU"] = "true"
    import fastai.distributed  # noqa: F401

    return with_learner(*task, sync_bn=False)


def accelerate_loop(model, loss_func, train, valid):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    wrapped, opt, train_dl, valid_dl = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), LR), data.DataLoader(train, BS), data.DataLoader(valid, BS)
    )
    for epoch in range(EPOCHS):
        for x, y in train_dl:
            torch.manual_seed(epoch)
            accelerator.backward(loss_func(wrapped(x), y))
            opt.step()
            opt.zero_grad()
    with torch.no_grad():
        gathered = [accelerator.gather_for_metrics((wrapped(x), y)) for x, y in valid_dl]
    predictions, targets = map(torch.cat, zip(*gathered))
    return Result(model[1].weight, loss_func(predictions, targets).item(), predictions)


def lightning_trainer(model, loss_func, train, valid):
    import lightning

    class Task(lightning.LightningModule):
        def training_step(self, batch):
            return loss_func(self.model(batch[0]), batch[1])

        def on_train_batch_start(self, batch, index):
            torch.manual_seed(self.current_epoch)

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch), sync_dist=True)

        def predict_step(self, batch):
            return self.model(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), LR)

    logging.disable(logging.WARNING)
    os.environ.update(TORCHELASTIC_RUN_ID="comparison", LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], GROUP_RANK="0")
    task = Task()
    task.model = model
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(max_epochs=EPOCHS, accelerator="cpu", devices=2, strategy="ddp", **quiet)
    trainer.fit(task, data.DataLoader(train, BS))
    valid_loss = trainer.validate(task, data.DataLoader(valid, BS))[0]["loss"]
    return Result(model[1].weight, valid_loss, torch.cat(trainer.predict(task, data.DataLoader(valid, BS))))


CONTENDERS = {
    "fastai_dist": ours,
    "fastai.distributed": stock,
    "Accelerate": accelerate_loop,
    "Lightning": lightning_trainer,
}
# The number of items to train on, the weights of the classes, and the rate of dropout.
TASKS = {
    "even": (2 * BS, None, 0.0),
    "uneven": (2 * BS - 1, None, 0.0),
    "weighted": (2 * BS, torch.tensor([0.2, 1.0, 5.0]), 0.0),
    "dropout": (2 * BS, None, 0.5),
}
ROWS = {
    "Weights, after batches that divide evenly": ("even", "weights"),
    "Weights, after a batch that does not": ("uneven", "weights"),
    "Weights, with class weights in the loss": ("weighted", "weights"),
    "Weights, with dropout": ("dropout", "weights"),
    "Validation loss of 13 items": ("even", "valid_loss"),
    "All their predictions, in order": ("even", "predictions"),
}


def _result(contender, task, w=None):
    count, class_weights, dropout = TASKS[task]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(dropout), nn.Linear(5, 3))
    return contender(model, nn.CrossEntropyLoss(class_weights), items(count), items(13))._asdict()


def _cell(got, expected):
    got, expected = torch.as_tensor(got), torch.as_tensor(expected)
    if got.shape != expected.shape:
        return f"no: {len(got)} rows"
    return "yes" if torch.allclose(got, expected, atol=1e-5) else f"no: off by {(got - expected).abs().max():.2g}"


def run():
    env = lambda rank: {"LOCAL_RANK": rank}
    results = {
        (name, task): ranks(partial(_result, contender, task), imports=False, env=env)[0]
        for name, contender in CONTENDERS.items()
        for task in TASKS
    }
    print(f"\n| The same as in one process | {' | '.join(CONTENDERS)} |\n|---|{'---|' * len(CONTENDERS)}")
    for row, (task, field) in ROWS.items():
        expected = _result(one_process, task)[field]
        cells = (_cell(results[name, task][field], expected) for name in CONTENDERS)
        print(f"| {row} | {' | '.join(cells)} |")
