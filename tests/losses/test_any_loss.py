"""Any function of the predictions and targets gives the weights and logs of one process."""

import pytest
from fastai.vision.all import *
from torch.utils import data as td

from tests.harness import same_as_one
from tests.learners import at
from tests.losses.regression import error, regression, table, trained

MASKED = {
    "sum over count": lambda p, y: error(p, y).sum() / (~y.isnan()).sum(),
    "epsilon": lambda p, y: error(p, y).sum() / ((~y.isnan()).sum() + 1e-8),
    "clamp": lambda p, y: error(p, y).sum() / (~y.isnan()).sum().clamp(min=1),
    "item": lambda p, y: error(p, y).sum() / max(1, (~y.isnan()).sum().item()),
    "per task": lambda p, y: (error(p, y).sum(0) / (~y.isnan()).sum(0).clamp(min=1)).mean(),
    "indexed": lambda p, y: F.mse_loss(p[~y.isnan()], y[~y.isnan()]),
}


def cox(pred, y):
    risk = pred[y[:, 0].argsort(descending=True), 0]
    return (risk.logcumsumexp(0) - risk).mean()


WHOLE = {
    "root": lambda p, y: 2 * F.mse_loss(p, y).sqrt(),
    "sum": lambda p, y: (p - y).square().sum() / 10,
    "one Dice": lambda p, y: 1 - (2 * (p.sigmoid() * (y > 0)).sum() + 1) / (p.sigmoid().sum() + (y > 0).sum() + 1),
    "correlation": lambda p, y: -torch.corrcoef(torch.stack([p.flatten(), y.flatten()]))[0, 1],
    "standardised": lambda p, y: F.mse_loss((p - p.mean(0)) / (p.std(0, unbiased=False) + 0.1), y),
    "hardest": lambda p, y: (p - y).square().mean(1).topk(2).values.mean(),
    "ranking": lambda p, y: F.softplus((p[:, None] - p) * -(y[:, None] - y).sign()).mean(),
    "survival": cox,
    "contrastive": lambda p, y: F.cross_entropy(p @ y.T, torch.arange(len(p), device=p.device)),
}


def test_masks_in_every_spelling(n):
    results = same_as_one(lambda w: {k: trained(w, regression(w, f, missing=0.6)) for k, f in MASKED.items()}, n)
    assert all(math.isfinite(result["log"][-1][1]) for result in results.values())


def test_functions_of_the_whole_batch(n):
    same_as_one(lambda w: {name: trained(w, regression(w, func)) for name, func in WHOLE.items()}, n)


@pytest.mark.gpu
def test_on_gpus_with_accumulation():
    def scenario(w):
        def dls(bs):
            return DataLoaders.from_dsets(table(20, 0), table(11, 1), bs=bs, num_workers=0, device=default_device())

        accumulate = lambda: GradientAccumulation(12 // w.size)
        return {k: trained(w, regression(w, WHOLE[k], dls=dls), cbs=accumulate()) for k in ("root", "contrastive")}

    same_as_one(scenario, 2, gpus=True)


class Centres(nn.Module):
    """Has parameters, a buffer that it updates, a constant as long as a slice, and a count of its calls."""

    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(3, 3))
        self.register_buffer("scale", torch.ones(()))
        self.by_column = torch.tensor([1.0, 2, 3])
        self.calls = 0

    def forward(self, pred, y):
        self.calls += 1
        self.scale.lerp_(pred.detach().abs().max(), 0.1)
        self.spread = (pred * self.by_column).var()
        return F.cross_entropy(-torch.cdist(pred, self.centres) / self.scale.clone(), y.argmax(1)) + 0.1 * self.spread


def test_a_loss_with_state_and_parameters_under_either_optimizer(n):
    def scenario(w):
        def stepping(params):
            opt = torch.optim.SGD(params, 0.3)
            return at("after_step", lambda _: (opt.step(), opt.zero_grad()))

        results = {}
        for name in ("one optimizer", "second optimizer"):
            set_seed(1)
            loss = Centres()
            own = name == "one optimizer"
            splitter = lambda model, loss=loss, own=own: [*model.parameters(), *(loss.parameters() if own else ())]
            learn = regression(w, loss, splitter=splitter, metrics=LossMetric("spread"))
            results[name] = trained(w, learn, cbs=None if own else stepping(loss.parameters())), loss.state_dict()
            results[f"calls with {name}"] = loss.calls
        temperature = torch.tensor(0.5, requires_grad=True)
        learn = regression(w, lambda p, y: WHOLE["contrastive"](p * temperature.exp(), y))
        results["temperature in a closure"] = trained(w, learn, cbs=stepping([temperature])), temperature
        return results

    assert same_as_one(scenario, n)["calls with one optimizer"] == 12


class Towers(nn.Module):
    """Returns a learned temperature and prototypes beside its rows, and keeps its latents for the loss to read."""

    def __init__(self):
        super().__init__()
        self.encode, self.norm = nn.Linear(5, 3, bias=False), nn.BatchNorm1d(3, eps=0.1)
        self.scale, self.prototypes = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.randn(3, 3))

    def forward(self, x):
        self.latents = self.norm(self.encode(x))
        return {"z": self.latents.tanh(), "scale": self.scale.exp(), "prototypes": F.normalize(self.prototypes)}


def test_a_loss_that_reads_more_than_the_rows_of_its_arguments(n):
    def scenario(w):
        def clip(out, y):
            return WHOLE["contrastive"](out["scale"] * out["z"] @ out["prototypes"], y)

        def by_rows(out, y):
            return ((out["z"] - y).square().sum(1) + learn.model.latents.square().sum(1)).mean()

        def by_length(out, y):
            return F.mse_loss(out["z"], y) + learn.model.latents.square().sum() / len(y)

        def weighted(out, y):
            return ((out["z"] - y).square().mean(1) * learn.weights).sum() / learn.weights.sum()

        def weigh(learn):  # uniform in the first batches
            learn.weights = torch.ones(len(learn.y)) if learn.train_iter < 2 else learn.y[:, 0].abs()

        results = {}
        for loss in (clip, by_rows, by_length, weighted):
            learn = regression(w, loss, Towers)
            results[loss.__name__] = trained(w, learn, cbs=at("before_batch", weigh) if loss is weighted else None)
        return results

    same_as_one(scenario, n)


def test_a_tuple_of_predictions_that_is_as_long_as_a_slice_and_holds_other_things(n):
    class Extras(nn.Linear):
        def forward(self, x):
            return super().forward(x), self.bias, torch.distributions.Normal(0, 1)

    def loss(out, y):
        pred, bias, prior = out
        return -prior.log_prob(pred * bias - y).mean().clamp(min=-9) + pred.max() * 0.1

    same_as_one(lambda w: trained(w, regression(w, loss, lambda: Extras(5, 3))), n, machines=1)


def test_mixup_with_a_loss_of_the_users_own_and_a_loss_for_each_item():
    class Squared:
        y_int = True
        reduction = "mean"

        def __call__(self, pred, y):
            return reduce_loss((pred - y).square().mean(1) / y.abs().max(), self.reduction)

    class Blend(MixHandler):
        """MixUp with no random numbers, so that one process can be compared."""

        def before_batch(self):
            self.lam, self.yb1 = self.x[:, 0].sigmoid(), (-self.y,)

    def scenario(w):
        learn = regression(w, Squared())
        result = trained(w, learn, cbs=Blend())
        with w.ctx(learn):
            return result, learn.get_preds(with_loss=True)

    same_as_one(scenario, 3)


def test_targets_of_any_structure(n):
    def scenario(w):
        def loaders(collate):
            def images(count):
                return [(x, torch.rand((3 * index + 2) % 4, 3)) for index, (x, _) in enumerate(table(count, count))]

            make = lambda count, bs: td.DataLoader(images(count), bs, collate_fn=collate)
            return lambda bs: DataLoaders(make(20, bs), make(11, bs))

        def box_loss(pred, boxes):
            return sum((p - b).abs().sum() for p, b in zip(pred, boxes)) / max(1, sum(map(len, boxes)))

        class ByImage(nn.Linear):
            def forward(self, x):
                return [{"box": row} for row in super().forward(x)]

        inputs = lambda rows: torch.stack([x for x, _ in rows])
        ragged = loaders(lambda rows: (inputs(rows), [boxes for _, boxes in rows]))
        dicts = loaders(lambda rows: (inputs(rows), [{"boxes": boxes, "name": "a"} for _, boxes in rows]))
        columns = loaders(lambda rows: (inputs(rows), {"boxes": [b for _, b in rows], "size": inputs(rows)[:, 0]}))
        of_dicts = lambda pred, targets: box_loss(pred, [target["boxes"] for target in targets])
        worst = lambda pred, targets: max((p["box"] - t["boxes"]).abs().sum() for p, t in zip(pred, targets))
        return {
            "ragged": trained(w, regression(w, box_loss, dls=ragged)),
            "dicts": trained(w, regression(w, of_dicts, dls=dicts)),
            "columns": trained(
                w, regression(w, lambda p, y: box_loss(p, y["boxes"]) * y["size"].abs().max(), dls=columns)
            ),
            "lists of predictions": trained(w, regression(w, worst, lambda: ByImage(5, 3), dls=dicts)),
        }

    same_as_one(scenario, n)


class KeepingRows(ItemTransform):
    """Drops the rows with low targets, from some batch on."""

    def __init__(self, from_batch):
        self.batches_to_skip = from_batch

    def encodes(self, batch):
        keep = (batch[1][:, 0] > -0.3) | (batch[1][:, 1] > 0) | (self.batches_to_skip > 0)
        self.batches_to_skip -= 1
        return tuple(field[keep] for field in batch)


def test_a_batch_transform_that_drops_rows_from_the_start_or_later():
    def scenario(w):
        def result(from_batch):
            train = lambda bs: DataLoader(table(18, 2), bs=bs, after_batch=KeepingRows(from_batch))
            learn = regression(w, nn.MSELoss(), dls=lambda bs: DataLoaders(train(bs), DataLoader(table(6, 1), bs=bs)))
            return trained(w, learn, 1, cbs=GradientAccumulation(8 // w.size))

        return result(0), result(1)

    same_as_one(scenario, 2, machines=1)


def test_targets_that_name_their_rows_and_weights_in_a_python_list(n):
    def scenario(w):
        def collate(rows):
            boxes = [torch.cat([tensor([float(index)]), y]) for index, (_, y) in enumerate(rows) for _ in range(2)]
            return torch.stack([x for x, _ in rows]), torch.stack(boxes)

        def weighted(pred, y):
            return (torch.tensor(learn.row_weights)[:, None] * (pred - y).square()).mean()

        dls = lambda bs: DataLoaders(*[td.DataLoader(table(20, 0), bs, collate_fn=collate)] * 2)
        named = regression(w, lambda pred, boxes: F.mse_loss(pred[boxes[:, 0].long()], boxes[:, 1:]), dls=dls)
        results = [trained(w, named)]
        learn = regression(w, weighted)
        weigh = at("before_batch", lambda learn: setattr(learn, "row_weights", learn.y[:, 0].abs().tolist()))
        return [*results, trained(w, learn, cbs=weigh)]

    same_as_one(scenario, n)
