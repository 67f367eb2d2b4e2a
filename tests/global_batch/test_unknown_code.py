"""Code that the package does not know sees the global batch, and the model's row-wise parts are still divided."""

from collections import deque
from dataclasses import dataclass

import pytest
import torch.distributed as dist
from fastai.vision.all import *
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils import data as td
from torch.utils.checkpoint import checkpoint

from tests.global_batch.parts import MIXING_LAYERS, Between
from tests.harness import job, ranks, rows_seen, same_as_one, values
from tests.learners import at, fitted, learner, loaders, mlp, per_rank, points


def test_a_layer_that_mixes_rows_runs_whole_between_divided_ones(n):
    def scenario(w):
        results = {}
        for name, layer in MIXING_LAYERS.items():
            for how, model in (("in a Sequential", nn.Sequential), ("in a module", Between)):
                with rows_seen() as seen:
                    learn = learner(w, train=50, model=lambda: model(nn.Linear(5, 8), layer(), nn.Linear(8, 3)))  # noqa: B023
                    results[f"{name} {how}"] = fitted(w, learn, 1)
                first, *_, last = (part for part in learn.model.modules() if isinstance(part, nn.Linear))
                assert max(seen[first]) == max(seen[last]) == w.bs(4), (name, how, seen[first], seen[last])
        return results

    same_as_one(scenario, n, machines=1)


class TwoViews(Callback):
    def before_batch(self):
        self.learn.xb = (torch.cat([self.x, 0.8 * self.x.roll(1, 1)]),)


def consistency(pred, y):
    first, second = pred.log_softmax(1).chunk(2)
    return F.nll_loss(first, y) + F.kl_div(second, first, reduction="batchmean", log_target=True)


class Teacher(Callback):
    """Has a copy of the model with batch norm, a queue, and a head with an optimizer of its own."""

    def before_fit(self):
        self.copy, self.queue, self.head = deepcopy(self.model), torch.zeros(20, 3), nn.Linear(3, 3)
        self.head_opt = torch.optim.SGD(self.head.parameters(), 0.1)

    def after_loss(self):
        keys = torch.cat([self.copy.train(self.training)(self.x * 0.9).detach(), self.queue])
        self.learn.loss_grad += 0.1 * F.cross_entropy(self.head(self.pred) @ keys.T, torch.arange(len(self.y)))
        self.queue = keys[:20]

    def after_step(self):
        self.head_opt.step()
        self.head_opt.zero_grad()


class Swa(Callback):
    def before_fit(self):
        self.mean = AveragedModel(self.model)

    def after_epoch(self):
        self.mean.update_parameters(self.model)

    def after_fit(self):
        update_bn(self.dls.train, self.mean)


class Blend(Callback):
    """MixUp of the user's own, with NumPy's numbers and with a generator that has no seed."""

    def __init__(self, generator):
        self.generator = generator

    def before_batch(self):
        order, share = self.generator.permutation(len(self.x)), np.random.beta(2, 2)
        self.learn.xb = (share * self.x + (1 - share) * self.x[order],)


def test_callbacks_that_stack_views_keep_state_or_loop_over_the_data(n):
    def scenario(w):
        teacher, swa = Teacher(), Swa()
        results = {"views": fitted(w, learner(w, loss_func=consistency, metrics=None), cbs=TwoViews())}
        results["teacher"] = fitted(w, learner(w, train=51, valid=15, norm=True), cbs=teacher)
        results["its state"] = teacher.copy.state_dict(), teacher.queue, teacher.head.state_dict()
        results["swa"] = fitted(w, learner(w, train=51, norm=True), cbs=swa), swa.mean.state_dict()
        results["blend"] = fitted(w, learner(w), cbs=Blend(np.random.default_rng(0 if w.on(0) else None)))
        return results

    same_as_one(scenario, n, divides=False)


def test_gradients_that_are_taken_by_hand_hooked_or_clipped_while_they_accumulate(n):
    def scenario(w):
        def adaptive(pred, y):
            terms = F.cross_entropy(pred, y), pred.square().mean()
            if not pred.requires_grad:
                return sum(terms)
            a, b = (torch.autograd.grad(term, learn.model[0].weight, retain_graph=True)[0].norm() for term in terms)
            return terms[0] + a / b * terms[1]

        def penalty(learn):
            wrt = learn.x, learn.model[2].weight
            slopes = torch.autograd.grad(learn.pred.square().sum(), wrt, create_graph=True)
            learn.loss_grad += 0.01 * sum(slope.square().mean().sqrt() for slope in slopes)

        learn = learner(w, loss_func=adaptive)
        results = {"adaptive weight": fitted(w, learn)}
        training = lambda learn: learn.training
        cbs = at("before_batch", lambda learn: learn.x.requires_grad_(), training), at("after_loss", penalty, training)
        results["penalty"] = fitted(w, learner(w), cbs=cbs)
        hooked = learner(w)
        hooked.model[2].weight.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
        results["hook"] = fitted(w, hooked)
        clip = at("before_step", lambda learn: nn.utils.clip_grad_norm_(learn.model.parameters(), 0.1))
        results["clip"] = fitted(w, learner(w, lr=0.3), cbs=[clip, GradientAccumulation(w.bs(12))])
        return results

    same_as_one(scenario, n)


class Stateful(Module):
    def __init__(self, rows):
        self.embed, self.rnn, self.head = nn.Linear(5, 6), nn.GRU(6, 6, batch_first=True), nn.Linear(6, 3)
        self.state = torch.zeros(1, rows, 6)

    def forward(self, x):
        out, state = self.rnn(self.embed(x)[:, None], self.state)
        self.state = state.detach()
        return self.head(out[:, 0])


class Recomputed(Module):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


def test_stateful_lazy_scripted_compiled_and_recomputed_layers(n):
    def scenario(w):
        mixing = MIXING_LAYERS["batch statistics"]
        normed = lambda: nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2))
        models = {
            "stateful": lambda: Stateful(12),
            "lazy": lambda: nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(3)),
            "scripted": lambda: nn.Sequential(torch.jit.script(normed()), nn.Linear(8, 3)),
            "compiled": lambda: nn.Sequential(
                nn.Linear(5, 8), torch.compile(mixing(), backend="eager"), nn.Linear(8, 3)
            ),
            "recomputed": lambda: Recomputed(nn.Sequential(normed(), mixing(), nn.Linear(8, 3))),
            "recomputed on slices": lambda: nn.Sequential(Recomputed(normed()), nn.Linear(8, 3)),
        }
        dls = lambda: loaders(12, 48, 24)
        options = {"split_batches": True}
        return {name: fitted(w, learner(w, dls=dls, model=model), options=options) for name, model in models.items()}

    same_as_one(scenario, n, machines=1)


class Remembering(nn.Linear):
    def forward(self, x, cache):
        cache.entries.append(super().forward(x))
        return cache.entries[-1].tanh()


class WithCache(Module):
    """Its layers write to an object that they are passed, as transformers' do to their cache."""

    def __init__(self):
        self.first, self.second, self.head = Remembering(5, 8), Remembering(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        cache = SimpleNamespace(entries=[])
        last = self.second(self.first(x - x.mean(0), cache), cache)
        return self.head(last + sum(cache.entries))


def test_a_layer_that_writes_to_its_argument_runs_whole_and_the_probe_leaves_nothing_there(n):
    same_as_one(lambda w: fitted(w, learner(w, model=WithCache)), n, machines=1, divides=False)


def test_what_a_model_adds_to_its_batch_is_the_global_batchs(n):
    class Annotates(nn.Linear):
        def forward(self, batch):
            batch["scores"] = super().forward(batch["x"])
            return batch["scores"].tanh()

    def penalty(learn):
        learn.loss_grad = learn.loss_grad + learn.x["scores"].std(0).nan_to_num().sum()

    def scenario(w):
        sets = ([({"x": x}, y) for x, y in points(count)] for count in (50, 14))
        dls = lambda: DataLoaders(*(td.DataLoader(items, w.bs(4)) for items in sets))
        return fitted(w, learner(w, dls=dls, model=lambda: Annotates(5, 3)), cbs=at("after_loss", penalty))

    same_as_one(scenario, n, machines=1, divides=False)


def test_a_model_for_a_ranks_rows_stops_before_the_first_step_with_the_fix():
    def scenario(w):
        learn = learner(w, model=lambda: Stateful(4))
        with pytest.raises(RuntimeError, match="(?s)Expected hidden size.*split_batches=True.*per_rank"):
            fitted(w, learn)
        return learn.train_iter

    assert ranks(scenario) == [0, 0]


def test_a_switch_that_a_callback_flips_is_noticed(n):
    class Switched(Module):
        mixes = False

        def __init__(self, settings):
            self.settings, self.strength = settings, 0.0

        def forward(self, x):
            return x - x.mean(0) if self.strength or self.settings["mixes"] else x

    def scenario(w):
        def result(event, flip):
            layer = Switched({"mixes": False})
            learn = learner(w, model=lambda: nn.Sequential(nn.Linear(5, 8), layer, nn.Linear(8, 3)))
            return fitted(w, learn, cbs=at(event, lambda _: flip(layer), lambda learn: learn.train_iter >= 3))

        in_mid_epoch = result("after_batch", lambda layer: setattr(layer, "strength", 1.0))
        return in_mid_epoch, result("before_epoch", lambda layer: layer.settings.update(mixes=True))

    same_as_one(scenario, n, machines=1)


def test_hooked_embeddings_line_up_with_the_predictions_with_or_without_a_gather(n):
    def scenario(w):
        learn = learner(w, valid=25)
        gather = noop if w.is_oracle else w.fd.gather_tensors
        rows, gathered = [], []
        with hook_output(learn.model[0]) as hook, w.ctx(learn):
            collect = at("after_batch", lambda _: (rows.append(hook.stored), gathered.append(gather(hook.stored))))
            preds, _ = learn.get_preds(cbs=[collect])
        return preds, torch.cat(rows), torch.cat(gathered)

    assert len(same_as_one(scenario, n)[1]) == 25


class Counter(Callback):
    """Adds up its slices, as a callback for DDP does."""

    def before_epoch(self):
        self.right = 0

    def after_pred(self):
        if not getattr(self.dl, "dummy", False):
            self.right += (self.pred.argmax(1) == self.y).sum().item()

    def after_epoch(self):
        package = sys.modules.get("fastai_dist")
        self.total = sum(package.gather_objects(self.right)) if package else self.right


def test_a_callback_that_adds_up_its_slices_is_right_declared_or_not_and_one_rank_alone_may_read(n):
    def scenario(w):
        counters, seen = [Counter(), per_rank(Counter())], []
        logger = at("after_batch", lambda learn: seen.append(learn.x + torch.rand(1)), lambda learn: learn.iter == 2)
        result = fitted(w, learner(w, dropout=0.3), cbs=[*counters, *[logger] * w.on(0)])
        return result, [counter.total for counter in counters], seen if w.is_oracle else w.fd.gather_objects(seen)[0]

    same_as_one(scenario, n)


def test_a_script_that_gathers_global_totals_is_told_once_and_a_raw_collective_is_refused():
    def scenario(w):
        counter = Counter()
        fitted(w, learner(w), 1, cbs=counter)
        w.fd.gather_objects(w.rank), w.fd.gather_objects(counter.right), w.fd.gather_objects(counter.right)
        summing = lambda: at("after_pred", lambda learn: dist.all_reduce(learn.pred.detach().sum()))
        fitted(w, learner(w), 1, cbs=per_rank(summing()))
        with pytest.raises(RuntimeError, match="At has been given the global batch.*per_rank = True"):
            fitted(w, learner(w), 1, cbs=summing())

    outcomes = job(scenario)
    values(outcomes)
    assert [len(re.findall("what Counter has collected.*per_rank", outcome.err)) for outcome in outcomes] == [1, 0]


def test_whole_code_that_differs_between_the_ranks_ends_the_fit():
    outcomes = job(lambda w: fitted(w, learner(w, loss_func=lambda pred, y: F.cross_entropy(pred, y) * (1 + w.rank))))
    assert all(outcome.code for outcome in outcomes)
    assert "computed it on the same global batch" in outcomes[0].err


class Centred(Module):
    """Written for DDP."""

    def forward(self, x):
        total = torch.cat([x.detach().sum(0), tensor([float(len(x))])])
        if self.is_distributed:
            dist.all_reduce(total)
        return x - total[:-1] / total[-1]


def test_declared_and_communicating_modules_and_transforms_get_slices():
    def scenario(w):
        lengths = []
        declared = per_rank(Lambda(lambda x: lengths.append(len(x)) or x.tanh()))
        Centred.is_distributed = w.size > 1
        model = lambda: Between(nn.Linear(5, 8), nn.Sequential(declared, Centred()), nn.Linear(8, 3))
        doubling = per_rank(ItemTransform(lambda batch: lengths.append(len(batch[0])) or (batch[0] * 2, batch[1])))
        learn = learner(w, dls=lambda: loaders(w.bs(4), 48, 16, after_batch=doubling), model=model)
        learn.dls.n_inp = 1
        result = fitted(w, learn)
        assert max(lengths) == w.bs(4)
        return result

    same_as_one(scenario, 2)


def test_batch_transforms_are_probed_and_a_time_first_stream_is_not_cut_in_time(n):
    class Stream(td.IterableDataset):
        def __iter__(self):
            return ((x.repeat(6, 1).cumsum(0), y) for x, y in points(26))

        def __len__(self):
            return 26

    class TimeFirst(Module):
        def __init__(self):
            self.rnn, self.head = nn.GRU(5, 4), nn.Linear(4, 3)

        def forward(self, x):
            return self.head(self.rnn(x)[1][-1])

    def scenario(w):
        def transformed(func):
            after_batch = ItemTransform(lambda batch: (func(batch[0]), batch[1]))
            return fitted(w, learner(w, dls=lambda: loaders(w.bs(4), 50, after_batch=after_batch)))

        collate = lambda items: (nn.utils.rnn.pad_sequence([x for x, _ in items]), torch.stack([y for _, y in items]))
        stream = lambda: DataLoaders(*[td.DataLoader(Stream(), w.bs(3), collate_fn=collate)] * 2)
        return {
            "standardised": transformed(lambda x: (x - x.mean()) / x.std()),
            "noise": transformed(lambda x: x + 0.1 * torch.randn_like(x) * random.random()),
            "NumPy's noise": transformed(lambda x: x + tensor(np.random.rand(*x.shape))),
            "time first": fitted(w, learner(w, dls=stream, model=TimeFirst)),
        }

    same_as_one(scenario, n, machines=1)


def test_the_first_fit_says_what_runs_whole_what_is_gathered_and_how_to_declare_it():
    def scenario(w):
        model = lambda: Between(
            nn.Linear(5, 8), MIXING_LAYERS["codebook"](), nn.Sequential(nn.Dropout(), nn.Linear(8, 3))
        )
        for _ in range(2):
            fitted(w, learner(w, model=model, loss_func=lambda pred, y: F.cross_entropy(pred, y)), 1, cbs=Counter())

    first, second = (outcome.out for outcome in job(scenario))
    [line] = re.findall("fastai_dist: .*slices.*", first)
    for said in ("Runs whole: middle (Codebook), since it", "Counter", "Each step gathers", "per_rank = True"):
        assert said in line
    assert "batch_reduction" in line and "Dropout is one process's" in line and "fastai_dist" not in second


def test_saved_predictions_reach_the_disk_batch_by_batch_and_none_is_kept(n):
    def scenario(w):
        learn, folder, seen = learner(w, valid=41), Path("saved"), []
        folder.mkdir(exist_ok=True)
        look = at("after_batch", lambda learn: seen.append((len(folder.ls()), len(learn.gather_preds.preds))), order=9)
        with w.ctx(learn):
            learn.get_preds(save_preds=folder, with_preds=False, with_targs=False, reorder=False, cbs=[look])
        assert not w.on(0) or seen == [(index + 1, 0) for index in range(len(seen))]
        return [torch.load(folder / str(index), weights_only=False) for index in range(len(seen))]

    assert sum(map(len, same_as_one(scenario, n, machines=1))) == 41


def test_a_plain_model_of_the_users_own_stays_on_slices_even_if_it_squeezes(n):
    class Squeezing(Module):
        def __init__(self):
            self.body = mlp(norm=True)

        def forward(self, x):
            return self.body(x)[..., None].squeeze()

    def scenario(w):
        with rows_seen() as seen:
            learn = learner(w, train=52, valid=40, model=Squeezing)
            result = fitted(w, learn)
        assert max(seen[learn.model.body[0]]) == w.bs(4)
        return result

    same_as_one(scenario, n, machines=1)


class Wrapping(nn.Sequential):
    def forward(self, x):
        return self.wrap(super().forward(x))


@pytest.mark.parametrize("kind", ["slots", "deque"])
def test_predictions_are_gathered_out_of_an_object_that_has_no_dict(kind):
    def loss(pred, y):
        return F.cross_entropy(pred[0] if kind == "deque" else pred.logits, y)

    def scenario(w):
        @dataclass(slots=True)
        class Output:  # made here, since cloudpickle would give it a __dict__ on its way to the ranks
            logits: object

        learn = learner(w, model=lambda: Wrapping(nn.Linear(5, 3)), loss_func=loss, metrics=[])
        learn.model.wrap = Output if kind == "slots" else lambda logits: deque([logits])
        return fitted(w, learn, 1)

    same_as_one(scenario, 2, machines=1)
