"""A checkpoint belongs to one experiment: a changed one is refused, and an unchanged one never is."""

import subprocess
import textwrap

import pytest
from fastai.vision.all import *

from tests.checkpoint.runs import edited, new_run, run_script
from tests.harness import assert_close, job, ranks, values
from tests.learners import at, fitted, learner, throw

SCRIPT = """
set_seed(0)
class CFG: alpha = 0.5
class Net(Module):
    def __init__(self, temperature, gains={"head": 1.0}):
        self.gains, self.skip = gains, False
        self.body, self.t, self.calls = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.1)), temperature, 0
        self.head, self.made = nn.Linear(8, 1), time.time()
    def forward(self, x):
        self.calls += 1
        h = F.silu(self.body(x))
        if self.skip: h = h + 1
        return self.head(h) * self.gains["head"] / self.t
def loss(pred, y):
    return CFG.alpha * (pred - y).abs().mean()
def double(item): return item[0] * 2, item[1]
class Own(Callback):
    def before_fit(self): self.average = [p.detach().clone() for p in self.model.parameters()]
    def after_loss(self):
        if self.pct_train > 0.5: self.learn.loss_grad *= 1.5
    def after_step(self):
        for mean, p in zip(self.average, self.model.parameters()): mean.lerp_(p.detach(), 0.1)
    def after_epoch(self): self.opt.set_hyper("eps", 1e-6)
x = torch.randn(32, 6, generator=torch.Generator().manual_seed(0)); y = x.sum(1, keepdim=True)
data = torch.utils.data.TensorDataset(x, y)
dls = DataLoaders(*(TfmdDL(data, bs=8, shuffle=True, after_item=ItemTransform(double), num_workers=0) for _ in "tv"))
learn = Learner(dls, Net(2.0), loss, opt_func=Adam, wd=0.01)
with learn.distrib_ctx(), learn.no_bar(), learn.no_logging():
    learn.fit_one_cycle(2, 0.01, cbs=[CheckpointCallback("checkpoints"), CSVLogger(), GradientClip(1.0), Own()])
"""
OUTPUT, LOSS, START = (
    "the model's training output|the output of the model's layer",
    "the training loss",
    "the starting weights",
)
CHANGES = [
    ("(2, 0.01", "(2, 0.3", "the schedule of lr: it has a peak of 0.01, and this run has a peak of 0.3"),
    ("(2, 0.01", "(2, 0.01, pct_start=0.5", "the schedule of lr"),
    ("(2, 0.01", "(3, 0.01", "the number of epochs: it has 2, and this run has 3"),
    ("fit_one_cycle", "fit", "the hyperparameters that have a schedule: it has lr, mom, and this run has none"),
    ("wd=0.01", "wd=0.1", "the hyperparameter wd: it has 0.01, and this run has 0.1"),
    ("=Adam", "=RAdam", "the optimizer: .*adam_step.*radam_step"),
    ("=Adam", "=partial(Adam, eps=1e-3)", "the hyperparameter eps"),
    ("=Adam", "=partial(Adam, decouple_wd=False)", "the optimizer: .*weight_decay.*l2_reg"),
    ("set_seed(0)", "set_seed(1)", "the seed: it has 0, and this run has 1"),
    ("\nwith", "; nn.init.normal_(learn.model.head.weight)\nwith", START + r" \(head.weight\)"),
    ("\nwith", "; learn.model.body[0].reset_parameters()\nwith", START),
    ("nn.ReLU", "nn.LeakyReLU", "the output of the model's layer head"),
    ("Dropout(0.1)", "Dropout(0.2)", OUTPUT),
    ("F.silu", "F.gelu", OUTPUT),
    ("if self.skip", "if not self.skip", OUTPUT),
    ('"head": 1.0', '"head": 2.0', OUTPUT),
    ("Net(2.0)", "Net(2.01)", OUTPUT),
    ("self.body(x))", "self.body(x)).detach()", "the gradients"),
    ("Net(2.0), loss", "Net(2.0), MSELossFlat()", LOSS),
    (".abs()", ".square()", LOSS),
    ("alpha = 0.5", "alpha = 0.501", LOSS),
    ("\ndata =", "; x[:, 1] *= 100\ndata =", r"the items of the training set \(dataset.tensors\[0\]\)"),
    ("\ndata =", "; y[7] += 1\ndata =", r"the items of the training set \(dataset.tensors\[1\]\)"),
    ("\ndata =", "; y = y.flip(0)\ndata =", "the order of the items of the training set"),
    ("item[0] * 2", "item[0] * 3", "the items that the training set loads"),
    ("bs=8", "bs=4", "the global batch size: it has 16, and this run has 8"),
    ("GradientClip(1.0)", "GradientClip(2.0)", "max_norm of GradientClip"),
    ("GradientClip(1.0)", "GradientAccumulation(16)", "the callbacks that change what is learnt"),
    ("CSVLogger()", "SaveModelCallback()", "the best model that SaveModelCallback"),
    ("*= 1.5", "*= 1.6", LOSS),
    (", Own()", "", LOSS),
    ("detach(), 0.1", "detach(), 0.2", "the copies of the weights"),
    ("1e-6", "1e-4", "what the callbacks do to the hyperparameters"),
    ("\nwith", "; learn.create_opt(); learn.model.head.bias.requires_grad_(False)\nwith", "what is frozen"),
]
SAME = [
    ("class Net", "# a comment\n\n\nclass Net"),
    ("alpha", "weight_of_the_loss"),
    ("double", "twice"),
    ("    return CFG.alpha", "    assert pred.ndim == 2\n    print(pred)\n    return CFG.alpha"),
    ("CSVLogger(), ", "CSVLogger(), Callback(after_batch=lambda cb: print(cb.loss)), "),
    ("wd=0.01", "wd=0.01, metrics=mae"),
    ("learn.fit_one", "dls.one_batch(); learn.to_bf16().fit_one"),
    ("distrib_ctx()", "distrib_ctx(shard='optimizer')"),
    ("\ndata =", "; x = x * 3 / 3\ndata ="),  # rounded otherwise
]


def files():
    return {str(file): file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.mark.slow
def test_each_change_is_refused_by_name_and_nothing_is_overwritten():
    def scenario(w):
        run_script(SCRIPT)
        w.fd.process_state().barrier()
        before = files()
        for old, new, message in CHANGES:
            with pytest.raises(RuntimeError, match=f"(?s)another experiment.*({message}).*load_checkpoint"):
                run_script(edited(SCRIPT, old, new))
        w.fd.process_state().barrier()
        assert w.rank or files() == before
        return ["skipping fit 1" in run_script(edited(SCRIPT, old, new))["printed"] for old, new in SAME]

    outcomes = job(scenario)
    assert values(outcomes)[0] == [True] * len(SAME) and "The checkpoint" not in outcomes[0].err


UNSEEDED = """
torch.seed()
body = nn.Sequential(nn.Linear(6, 64), nn.BatchNorm1d(64))
body[0].weight.data.normal_(0, 1, generator=torch.Generator().manual_seed(0))  # as if pretrained
model = nn.Sequential(body, nn.utils.spectral_norm(nn.Linear(64, 64)), nn.Dropout(), nn.Linear(64, 2))
x = torch.randn(32, 6, generator=torch.Generator().manual_seed(0))
splits = RandomSplitter(seed=1)(x)
dls = DataLoaders.from_dsets(*([(x[i], int(x[i, 0] > 0)) for i in split] for split in splits), bs=8, num_workers=0)
class Average(Callback):
    def __init__(self): self.copy, self.tensors = deepcopy(model), deepcopy(list(model.state_dict().values()))
    def after_loss(self): self.learn.loss_grad += self.copy(self.x).mean() + self.tensors[-2].sum()
learn = Learner(dls, model, nn.CrossEntropyLoss(tensor([1.0, 2.0])))
learn.fit(1, cbs=[CheckpointCallback("checkpoints"), Average()])
"""


def test_unseeded_starting_weights_resume_but_other_pretrained_ones_or_another_split_do_not():
    def scenario(w):
        run_script(UNSEEDED)
        for old, new, message in [
            ("normal_(0, 1", "normal_(0, 1.02", START),
            ("normal_(0, 1", "normal_(0, 5", START),
            ("[1.0, 2.0]", "[1.0, 3.0]", "loss/_buffers/weight"),
            ("RandomSplitter(seed=1)", "RandomSplitter()", "the items of the training set"),
        ]:
            with pytest.raises(RuntimeError, match=f"another experiment.*{message}"):
                run_script(edited(UNSEEDED, old, new))
        return ["skipping fit 1" in run_script(UNSEEDED)["printed"] for _ in range(3)]

    [outcome] = job(scenario, 1)
    assert values([outcome]) == [[True] * 3] and outcome.err == ""


def test_what_an_earlier_fit_has_changed_is_no_difference_but_what_the_script_changes_is():
    class Caching:
        def __init__(self, data):
            self.data, self.loaded = data, [None] * len(data)

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            self.loaded[index] = self.data[index]
            return self.loaded[index]

    def scenario(w):
        def script(crash=None, lr=0.01, learn=None):
            new_run()
            learn = learn or learner(w, dropout=0.1)
            learn.dls.train.dataset = Caching(learn.dls.train.dataset)
            more_dropout = at("after_epoch", lambda learn: setattr(learn.model[2], "p", learn.model[2].p + 0.1))
            cbs = [w.fd.CheckpointCallback("checkpoints"), more_dropout, ReduceLROnPlateau(min_delta=9)]
            learn.fit_one_cycle(2, cbs=cbs)
            learn.fit(3, lr, cbs=[*cbs, at("before_epoch", throw(KeyError(0)), lambda learn: learn.epoch == crash)])

        with pytest.raises(KeyError):
            script(crash=2)
        with pytest.raises(RuntimeError, match="fit2-.*the hyperparameter lr: it has 0.01, and this run has 0.02"):
            script(lr=0.02)
        script()

    [outcome] = job(scenario, 1)
    values([outcome])
    assert "resuming fit 2 in epoch 2" in outcome.out


@pytest.mark.slow
def test_settings_that_follow_from_the_number_of_ranks_or_from_lr_find_resume_with_a_warning(tmp_path):
    def scenario(w, crash=None, lr=0.01):
        loss = lambda pred, y: F.cross_entropy(pred, y) + penalty * pred.square().mean()
        penalty = 0.1 / w.size
        learn = learner(w, bs=12 // w.size, cbs=GradientAccumulation(24 // w.size), loss_func=loss)
        stop = at("before_epoch", throw(SystemExit(0)), lambda learn: learn.epoch == crash)
        with w.ctx(learn):
            learn.fit_one_cycle(2, lr * w.size, cbs=[w.fd.CheckpointCallback("checkpoints"), stop])

    def searching(w):
        for suggested, factor in ((0.01, 0.5), (0.02, 0.5), (0.02, 0.1)):
            new_run()
            learn = learner(w)

            def suggest(*_, lr=suggested):
                return lr, (lr, 0)

            [lr] = learn.lr_find(num_it=20, stop_div=False, show_plot=False, suggest_funcs=suggest)
            learn.fit(1, lr * factor, cbs=w.fd.CheckpointCallback("searched"))

    ranks(partial(scenario, crash=1), 2, folder=tmp_path)
    assert "another experiment" in job(partial(scenario, lr=0.05), 1, folder=tmp_path)[0].err
    [outcome] = job(scenario, 1, folder=tmp_path)
    assert outcome.code == 0 and "resuming" in outcome.out and "differs in the schedule of lr" in outcome.err
    [outcome] = job(searching, 1)
    assert outcome.out.count("skipping") == 1 and re.search("(?s)so it is used.*another experiment", outcome.err)


def test_what_a_skipped_fit_did_to_the_loaders_is_reported_and_no_reason_to_refuse_the_next():
    def scenario(w):
        for _ in range(2):
            new_run()
            learn = learner(w, train=8, valid=4)
            harder = at("after_epoch", lambda x: x.dls.train.after_batch.add(ItemTransform(lambda b: (b[0] * 2, b[1]))))
            for cbs in ([harder], []):
                learn.fit(1, cbs=[w.fd.CheckpointCallback("checkpoints"), *cbs])

    [outcome] = job(scenario, 1)
    values([outcome])
    assert "skipping fit 2" in outcome.out and re.search("training batches.*which this run has skipped", outcome.err)


@pytest.mark.parametrize(
    "key, saved, now, ranks_now, suggested, resumes",
    [
        ("hyper/lr", [0.1], [0.2], 4, [1, 4], True),
        ("hyper/lr", [0.1], [0.2], 2, [1, 4], False),
        ("hyper/lr", [0.25], [0.45], 2, [1, 8], True),  # the mean of two suggestions
        ("hyper/lr", [0.25], [0.9], 2, [1, 8], False),
        ("epochs", 2, 4, 4, [1, 4], False),
        ("size/training", 50, 100, 4, [1, 4], False),
    ],
)
def test_only_what_a_script_may_derive_is_tolerated(key, saved, now, ranks_now, suggested, resumes):
    from fastai_dist.identity.comparison import compare_facts

    then, today = {"world_size": 2, "suggested_lrs": [1, 4]}, {"world_size": ranks_now, "suggested_lrs": suggested}
    comparison = compare_facts({key: saved}, {key: now}, then, today)
    assert [len(found) for found in comparison] == ([0, 1] if resumes else [1, 0])


def test_what_cannot_be_sampled_or_never_repeats_costs_a_warning_and_no_checkpoint():
    def waiting(pred, y):
        time.sleep(0)
        return F.cross_entropy(pred, y)

    def random_loss(pred, y):
        return F.cross_entropy(pred, y) * np.random.default_rng().uniform(1, 2)

    def scenario(w):
        for loss in (waiting, waiting, random_loss, random_loss):
            new_run()
            learner(w, train=8, valid=4, loss_func=loss).fit(1, cbs=w.fd.CheckpointCallback(loss.__name__))

    [outcome] = job(scenario, 1)
    assert outcome.out.count("skipping fit 1") == 2, outcome.err
    assert re.search(r"(?s)cannot check the model and the loss \(it calls sleep.*depends on chance", outcome.err)


@pytest.mark.slow
def test_verifying_timing_and_sweeps_beside_checkpoints_refuse_nothing():
    def scenario(w):
        def script(has_extras, stop=None):
            new_run()
            learn = learner(w, norm=True, dropout=0.1, cbs=w.fd.CheckpointCallback("checkpoints", 2))
            if has_extras:
                with w.fd.run_alone():
                    learner(w).fit(1, 0.01 * (1 + w.rank), cbs=w.fd.CheckpointCallback(f"trial{w.rank}"))
                learn.verify_distributed()
                learn.add_cb(w.fd.ThroughputCallback())
            fitted(w, learn, 1)
            return fitted(w, learn, 1, cbs=at("before_batch", throw(KeyError(0)), lambda x: x.train_iter == stop))

        with pytest.raises(KeyError):
            script(has_extras=True, stop=3)
        return script(has_extras=True), script(has_extras=False)

    outcomes = job(scenario)
    assert_close(*values(outcomes)[1], 0)
    assert [o.err for o in outcomes] == ["", ""] and "resuming fit 2 in epoch 0, after step 2" in outcomes[0].out
    assert re.search("skipping fit 1.*trial1", outcomes[1].out)


@pytest.mark.slow
def test_unseeded_applications_resume_in_a_new_interpreter_with_their_data_elsewhere(tmp_path):
    """Addresses, hashes, the order of sets and of files, paths, weights and a batch's statistics all differ."""
    source = """
        from fastai.vision.all import *
        from fastai.tabular.all import *
        from fastai_dist import *
        root = Path(tempfile.mkdtemp(dir="."))
        for part, kind, number in itertools.product(("train", "valid"), "ab", range(6)):
            (root / part / kind).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (20, 24), (40 * number, ord(kind), 9 * number)).save(root / part / kind / f"{number}.png")
        block = DataBlock((ImageBlock, CategoryBlock), get_items=lambda p: list(set(get_image_files(p))),
                          get_y=lambda f: f.parent.name if f.parent.name in {"a", "b", "c"} else root,
                          splitter=GrandparentSplitter(), item_tfms=RandomResizedCrop(16),
                          batch_tfms=[*aug_transforms(), RandomErasing(), Normalize()])
        dls = block.dataloaders(root, bs=4, num_workers=0)
        model = nn.Sequential(ResBlock(1, 3, 4), create_head(4, 2, lin_ftrs=[4]))
        learn = Learner(dls, model, lambda pred, y: F.cross_entropy(pred, y), splitter=lambda m: L(*m).map(params))
        learn.fine_tune(1, cbs=CheckpointCallback("vision"))

        df = pd.DataFrame({"kind": list("xyz") * 8, "size": np.arange(24.0), "label": list("pq") * 12})
        dls = TabularDataLoaders.from_df(df, procs=[Categorify, FillMissing, Normalize], cat_names=["kind"],
                                         cont_names=["size"], y_names="label", valid_idx=[0, 1, 2, 3], bs=4)
        tabular_learner(dls, layers=[4], opt_func=ranger).fit_flat_cos(1, cbs=CheckpointCallback("tabular"))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    for seed, skipped in (("1", 0), ("2", 3)):
        env = {**os.environ, "PYTHONHASHSEED": seed}
        done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("skipping fit") == skipped
    assert "differs in the order of the items" in done.stderr
