"""Parts of the loss that the model or a callback computes."""

from fastai.vision.all import *

from tests.harness import ranks, same_as_one
from tests.learners import at
from tests.losses.regression import error, regression, table, trained


def sentences(bs):
    """Rows with very different numbers of labels, and some with none."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(7, (31, 6), generator=generator)
    labels = ids.roll(1, 1).masked_fill(torch.rand(31, 6, generator=generator) < 0.6, -100)
    labels[torch.arange(31) % 6 > 2] = -100
    labels[::6, 0] = 1
    rows = [({"ids": i, "labels": label}, label) for i, label in zip(ids, labels)]
    return DataLoaders(DataLoader(rows[:20], bs=bs), DataLoader(rows[18:29], bs=bs))


def masked(logits, labels, denominator):
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return losses.sum() / denominator(labels != -100)


TOKEN_MEANS = {
    "cross_entropy": lambda logits, labels: nn.CrossEntropyLoss()(logits.flatten(0, 1), labels.flatten()),
    "clamped": partial(masked, denominator=lambda mask: mask.sum().clamp(min=1)),
    "smoothed": partial(masked, denominator=lambda mask: mask.float().sum() + 1),
    "by rows": partial(masked, denominator=len),
    "indexed": lambda logits, labels: logits[labels != -100].square().mean().sqrt() + 0.1 * logits.abs().mean(),
}


class LanguageModel(nn.Module):
    """Like a Hugging Face model that is given `labels`."""

    def __init__(self, token_mean):
        super().__init__()
        self.table, self.token_mean = nn.Embedding(7, 7), token_mean

    def forward(self, batch):
        logits = self.table(batch["ids"])
        return types.SimpleNamespace(loss=self.token_mean(logits, batch["labels"]), logits=logits)


class TakesTheModelsLoss(Callback):
    def after_pred(self):
        self.own_loss, self.learn.pred = self.pred.loss, self.pred.logits

    def after_loss(self):
        self.learn.loss_grad = self.own_loss
        self.learn.loss = self.own_loss.clone()


def test_a_token_mean_that_the_model_computes(n):
    def scenario(w):
        results = {}
        for name, token_mean in TOKEN_MEANS.items():
            model = partial(LanguageModel, token_mean)
            results[name] = trained(w, regression(w, lambda out, _: out.loss, model, dls=sentences, lr=0.5))
        model = partial(LanguageModel, TOKEN_MEANS["cross_entropy"])
        learn = regression(w, CrossEntropyLossFlat(), model, dls=sentences, cbs=TakesTheModelsLoss)
        results["taken by a callback"] = trained(w, learn)
        with_logits = lambda out, _: out.loss + 0.1 * out.logits.max()
        results["with its logits"] = trained(w, regression(w, with_logits, model, dls=sentences))
        return results

    results = same_as_one(scenario, n)
    assert all(math.isfinite(result["log"][-1][0]) for result in results.values())


def test_terms_that_a_callback_adds_and_callbacks_that_change_the_loss_or_the_rows(n):
    def scenario(w):
        def add_masked_mean(learn):
            mask = learn.y > 0.3
            term = (error(learn.pred, learn.y) * mask).sum() / (mask.sum() + 1)
            learn.loss_grad += term + 0.01 * learn.model.weight.square().sum()
            learn.loss = learn.loss + term

        def flood(learn):
            learn.loss_grad = (learn.loss_grad - 1.2).abs() + 1.2

        def drop_rows(learn):
            keep = learn.y[:, 0] > -0.8
            learn.pred, learn.yb = learn.pred[keep], (learn.y[keep],)

        cases = {
            "added": at("after_loss", add_masked_mean),
            "flooding": at("before_backward", flood),
            "dropped rows": at("after_pred", drop_rows),
        }
        losses = {"torch's": nn.MSELoss(), "own": lambda pred, y: 0.9 * F.mse_loss(pred, y).sqrt()}
        return {
            f"{a}, {b}": trained(w, regression(w, loss), cbs=cb)
            for a, cb in cases.items()
            for b, loss in losses.items()
        }

    same_as_one(scenario, n)


def test_a_long_loop_of_terms_and_a_callback_that_reduces_the_loss_of_each_item():
    class Unrolled(nn.Linear):
        def forward(self, x):
            pred = super().forward(x)
            return sum(pred[:, step % 3].square().mean() for step in range(1100)).log()

    def weigh(learn):
        weights = learn.y.abs()
        learn.loss_grad = (learn.loss_grad * weights).sum() / weights.sum()
        learn.loss = learn.loss_grad.clone()

    def scenario(w):
        one_batch = lambda bs: DataLoaders(DataLoader(table(5, 0), bs=bs), DataLoader([], bs=bs))
        return {
            "loop": trained(w, regression(w, lambda loss, _: loss, lambda: Unrolled(5, 3), dls=one_batch), 1),
            "reduced": trained(w, regression(w, nn.MSELoss(reduction="none")), cbs=at("after_loss", weigh)),
        }

    same_as_one(scenario, 2, machines=1, divides=False)


def test_a_sum_is_evaluated_rightly_beside_a_callback_that_only_training_calls():
    def scenario(w):
        own = lambda pred, y: pred.max()
        return trained(w, regression(w, nn.MSELoss(reduction="sum"), metrics=own), cbs=at("before_step", noop))

    same_as_one(scenario, 2, machines=1)


def test_a_second_backward_pass_through_the_loss_function_is_exact(n):
    def scenario(w):
        def again(learn):
            torch.autograd.backward([learn.loss_func(learn.model(learn.x * 1.1), learn.y)])

        return trained(w, regression(w, lambda pred, y: F.mse_loss(pred, y).sqrt()), cbs=at("before_step", again))

    same_as_one(scenario, n, divides=False)  # a callback's own call of the model runs whole


def test_a_loop_over_the_rows_in_the_model(n):
    class ByImage(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(5, 3)

        def forward(self, x):
            return sum(row.square().sum() / (row > 0).sum().clamp(min=1) for row in self.layer(x)) / len(x)

    same_as_one(lambda w: trained(w, regression(w, lambda loss, _: loss, ByImage)), n)


def test_a_loss_of_torchs_in_the_model_gathers_no_logits():
    def scenario(w):
        model = partial(LanguageModel, TOKEN_MEANS["cross_entropy"])
        gathered = []
        session_of = sys.modules["fastai_dist.training.session"].session_of
        note = at("after_fit", lambda learn: gathered.append(set(session_of(learn).state.summary.gathered)))
        for loss, cbs in (
            (lambda out, _: out.loss, None),
            (CrossEntropyLossFlat(), TakesTheModelsLoss),
            (lambda out, _: out.loss + out.logits.max(), None),
        ):
            trained(w, regression(w, loss, model, dls=sentences, cbs=cbs), cbs=note)
        return gathered

    assert ranks(scenario)[0] == [{"yb"}, set(), {"pred", "yb"}]
