"""A checkpoint belongs to one experiment: a changed one is refused, and an unchanged one never is."""

import subprocess
import textwrap

import pytest
from fastai.vision.all import *

from tests.harness import assert_close, job, ranks, values
from tests.learners import at, fitted, learner, throw

SCRIPT = """
ALPHA = 0.5
class Net(Module):
    def __init__(self, temperature, gains={"head": 1.0}):
        self.gains = gains
        self.body, self.t, self.calls = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.1)), temperature, 0
        self.head, self.made = nn.Linear(8, 1), time.time()
    def forward(self, x):
        self.calls += 1
        return self.head(F.silu(self.body(x))) * self.gains["head"] / self.t
def loss(pred, y):
    return ALPHA * (pred - y).abs().mean()
def double(item): return item[0] * 2, item[1]
x = torch.randn(64, 6, generator=torch.Generator().manual_seed(0)); y = x.sum(1, keepdim=True)
data = torch.utils.data.TensorDataset(x, y)
dls = DataLoaders(*(TfmdDL(data, bs=8, shuffle=True, after_item=ItemTransform(double), num_workers=0) for _ in "tv"))
learn = Learner(dls, Net(2.0), loss, opt_func=Adam, wd=0.01)
with learn.distrib_ctx(), learn.no_bar(), learn.no_logging():
    learn.fit_one_cycle(1, 0.01, cbs=[CheckpointCallback("checkpoints"), CSVLogger(), GradientClip(1.0)])
"""
CHANGES = [
    ("(1, 0.01", "(1, 0.3", "the schedule of lr: it has a peak of 0.01, and this run has a peak of 0.3"),
    ("(1, 0.01", "(1, 0.01, pct_start=0.5", "the schedule of lr"),
    ("(1, 0.01", "(2, 0.01", "the number of epochs: it has 1, and this run has 2"),
    ("fit_one_cycle", "fit", "the hyperparameters that have a schedule: it has lr, mom, and this run has none"),
    ("wd=0.01", "wd=0.1", "the hyperparameter wd: it has 0.01, and this run has 0.1"),
    ("=Adam", "=RAdam", "the optimizer: .*adam_step.*radam_step"),
    ("=Adam", "=partial(Adam, eps=1e-3)", "the hyperparameter eps"),
    ("=Adam", "=partial(Adam, decouple_wd=False)", "the optimizer: .*weight_decay.*l2_reg"),
    ("nn.ReLU", "nn.Tanh", "the model's layer body.1: it has ReLU, and this run has Tanh"),
    ("Dropout(0.1)", "Dropout(0.2)", "p of the model's layer body.2: it has 0.1, and this run has 0.2"),
    ("F.silu", "F.gelu", "the code of the model"),
    ('"head": 1.0', '"head": 2.0', "head of gains of the model: it has 1, and this run has 2"),
    ("Net(2.0)", "Net(3.0)", "t of the model: it has 2, and this run has 3"),
    (
        "Net(2.0), loss",
        "Net(2.0), MSELossFlat()",
        "the loss function: it has loss, and this run has FlattenedLoss|Base",
    ),
    (".abs()", ".square()", "the code of the loss function"),
    ("ALPHA = 0.5", "ALPHA = 0.6", "ALPHA of the loss function: it has 0.5, and this run has 0.6"),
    ("\ndata =", "; x[:, 1] *= 100\ndata =", r"the items of the training set \(dataset.tensors\[0\]\)"),
    ("\ndata =", "; y[7] += 1\ndata =", r"the items of the training set \(dataset.tensors\[1\]\)"),
    ("\ndata =", "; y = y.flip(0)\ndata =", "the order of the items of the training set"),
    ("item[0] * 2", "item[0] * 3", "the code of the function of transform 0"),
    ("bs=8", "bs=4", "the global batch size: it has 16, and this run has 8"),
    ("GradientClip(1.0)", "GradientClip(2.0)", "max_norm of GradientClip"),
    ("GradientClip(1.0)", "GradientAccumulation(16)", "the callbacks that change what is learnt"),
    ("\nwith", "; learn.create_opt(); learn.model.head.bias.requires_grad_(False)\nwith", "what is frozen"),
]
SAME = [
    ("class Net", "# a comment\n\n\nclass Net"),
    ("    return ALPHA * (pred - y)", '    "A docstring."\n    # why\n    return ALPHA * (\n        pred - y\n    )'),
    ("(pred, y):\n    return ALPHA * (pred - y)", "(out, y):\n    return ALPHA * (out - y)"),
    ("CSVLogger(), ", "CSVLogger(), Callback(after_epoch=lambda cb: None), "),
    ("distrib_ctx()", "distrib_ctx(shard='model')"),
    ("\ndata =", "; x = x * 3 / 3\ndata ="),  # rounded otherwise
]


def run(source):
    exec("from fastai.vision.all import *\nfrom fastai_dist import *\n" + source, {"__name__": "__main__"})


def files():
    return {str(file): file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.mark.slow
def test_each_change_is_refused_by_name_and_nothing_is_overwritten():
    def scenario(w):
        run(SCRIPT)
        w.fd.process_state().barrier()
        before = files()
        for old, new, message in CHANGES:
            assert old in SCRIPT
            with pytest.raises(RuntimeError, match=f"(?s)another experiment.*({message}).*load_checkpoint"):
                run(SCRIPT.replace(old, new))
        w.fd.process_state().barrier()
        assert w.rank or files() == before
        for old, new in SAME:
            assert old in SCRIPT
            run(SCRIPT.replace(old, new))

    outcomes = job(scenario)
    values(outcomes)
    assert outcomes[0].out.count("skipping fit 1") == len(SAME) and outcomes[0].err == ""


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
        learn = learner(w, bs=12 // w.size, cbs=GradientAccumulation(24 // w.size))
        stop = at("before_epoch", throw(SystemExit(0)), lambda learn: learn.epoch == crash)
        with w.ctx(learn):
            learn.fit_one_cycle(2, lr * w.size, cbs=[w.fd.CheckpointCallback("checkpoints"), stop])

    def searching(w):
        for suggested, factor in ((0.01, 0.5), (0.02, 0.5), (0.02, 0.1)):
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


def test_one_label_of_many_counts_and_a_table_in_another_order_is_the_same_data():
    from fastai_dist.checkpoint.data_summary import summarise_loader
    from fastai_dist.checkpoint.experiment import Circumstances, compare

    class Scaled:
        def __init__(self, labels, scale=1):
            self.labels, self.scale = labels, scale

        def __len__(self):
            return len(self.labels)

        def __getitem__(self, index):
            return self.labels[index] * self.scale

    def verdict(one, other):
        summaries = (summarise_loader(DataLoader(data, bs=2), "data") for data in (one, other))
        return [[d.name for d in found] for found in compare(*summaries, *[Circumstances(1, [])] * 2)]

    labels = torch.arange(1_000_000) % 1000
    corrected = labels.index_fill(0, torch.tensor(123_456), 457)
    assert verdict(Scaled(labels), Scaled(labels.int().numpy())) == [[], []]
    assert verdict(Scaled(labels), Scaled(corrected)) == [["the items of the data (dataset.labels)"], []]
    assert verdict(Scaled(labels), Scaled(labels, 2)) == [["scale of the data"], []]
    table = pd.DataFrame({"file": list("abcd"), "label": [0, 1, 1, 1], "is_valid": False})
    refused, tolerated = verdict(table, table[::-1])
    assert not refused and len(tolerated) == 2
    assert verdict(table, table.assign(label=[1, 1, 1, 0]))[0]


@pytest.mark.parametrize(
    "name, saved, now, ranks_now, suggested, resumes",
    [
        ("the hyperparameter lr", [0.1], [0.2], 4, [1, 4], True),
        ("the hyperparameter lr", [0.1], [0.2], 2, [1, 4], False),
        ("the hyperparameter lr", [0.25], [0.45], 2, [1, 8], True),  # the mean of two suggestions
        ("the hyperparameter lr", [0.25], [0.9], 2, [1, 8], False),
        ("bs of the model", 32, 16, 4, [1, 4], True),
        ("p of the model's layer 2", 0.1, 0.2, 4, [1, 4], False),
        ("the number of epochs", 2, 4, 4, [1, 4], False),
        ("the size of the training set", 50, 100, 4, [1, 4], False),
    ],
)
def test_only_what_a_script_may_derive_is_tolerated(name, saved, now, ranks_now, suggested, resumes):
    from fastai_dist.checkpoint.experiment import Circumstances, compare

    verdict = compare({name: saved}, {name: now}, Circumstances(2, [1, 4]), Circumstances(ranks_now, suggested))
    assert [len(found) for found in verdict] == ([0, 1] if resumes else [1, 0])


def test_an_object_that_cannot_be_inspected_costs_a_warning_and_no_checkpoint():
    class Odd:
        def __call__(self, pred, y):
            return F.cross_entropy(pred, y)

        @property
        def __dict__(self):
            raise OSError("not now")

    def scenario(w):
        for _ in range(2):
            learner(w, loss_func=partial(lambda pred, y, odd: odd(pred, y), odd=Odd())).fit(
                1, cbs=w.fd.CheckpointCallback("checkpoints")
            )

    [outcome] = job(scenario, 1)
    assert "skipping fit 1" in outcome.out and "cannot inspect the loss function (OSError: not now)" in outcome.err


@pytest.mark.slow
def test_verifying_timing_and_sweeps_beside_checkpoints_refuse_nothing():
    def scenario(w):
        def script(has_extras, stop=None):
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
