"""A fit after `verify_distributed` is the fit that there would have been without it, bit for bit."""

import pytest
from fastai.vision.all import *
from torch.utils.data import DataLoader as TorchLoader

from tests.applications import text
from tests.harness import assert_close, job, ranks, values
from tests.learners import learner, mlp, per_rank, points, report
from tests.verification.checking import verdict
from tests.verification.test_faults import Block, Centres

pytestmark = pytest.mark.slow
history = []


class Annealed(Callback):
    """Takes part in the check, has state in itself, its class and a global, and writes at the end of an epoch."""

    shared = []

    def __init__(self):
        self.steps, self.seen, self.generator = 0, [], np.random.default_rng(0)

    def before_batch(self):
        self.steps += 1
        for kept in (self.seen, self.shared, history):
            kept.append(self.steps)
        self.learn.xb = (self.x + self.generator.random() / self.steps,)

    def after_epoch(self):
        self.learn.save("annealed")

    def after_fit(self):
        Path("annealed.txt").write_text("done")


class Logger(Callback):
    def before_batch(self):
        self.note()

    def note(self):
        with open("batches.txt", "a") as file:
            print(self.iter, file=file)


class Breaks(Module):
    """Raises in the second batch."""

    is_armed, calls = True, 0

    def forward(self, x):
        self.calls += 1
        if Breaks.is_armed and self.calls == 2:
            raise KeyError("broken")
        return x


def files():
    return {str(path): path.stat().st_mtime_ns for path in Path().rglob("*")}


def with_and_without(w, make, check):
    """The outcomes of two fits, without and with a check before each."""
    outcomes = []
    for checks in (False, True):
        set_seed(0)
        learn = make(f"checkpoints-{checks}")
        for _ in range(2):
            if checks:
                w.fd.process_state().barrier()
                before = files(), dict(vars(learn)), list(learn.cbs), list(learn.dls.loaders)
                check(learn)
                assert files() == before[0]
                assert vars(learn).keys() == before[1].keys()
                assert all(value is before[1][name] for name, value in vars(learn).items())
                assert (list(learn.cbs), learn.dls.loaders) == before[2:]
                w.fd.process_state().barrier()
            recorded = deepcopy(vars(learn.recorder).get("losses"))
            with learn.distrib_ctx():
                learn.fit(1, 0.01)
        draws = random.random(), np.random.rand(), torch.rand(1)
        outcomes.append(deepcopy([report(learn), recorded, draws, learn.opt.state_dict()["state"]]))
    assert_close(outcomes[1], outcomes[0], tol=0)


def passes(learn, **options):
    assert verdict(learn, **options)[1] is None


def test_a_check_that_passes_leaves_no_trace():
    def scenario(w):
        def make(folder):
            savers = [SaveModelCallback(), CSVLogger(), w.fd.CheckpointCallback(folder, every=1)]
            savers += [w.fd.ThroughputCallback(), Logger()]
            return learner(
                w, train=50, norm=True, dropout=0.2, cbs=[Annealed(), GradientAccumulation(12), MixUp(), *savers]
            )

        passes(make("unused"))
        assert (history, Annealed.shared, files()) == ([], [], {})
        with_and_without(w, make, passes)

    ranks(scenario, 2)


def test_it_uses_up_nothing_that_a_job_says_once():
    def scenario(w):
        learn = learner(w, model=lambda: Block(per_rank(Centres())))
        with warnings.catch_warnings(record=True) as caught:
            assert "the buffer mix.centre differs" in verdict(learn)[1]
        assert not caught
        learn.fit(1)
        with learn.distrib_ctx():
            learn.fit(1)

    outcomes = job(scenario, 2)
    values(outcomes)
    said = "".join(outcome.out + outcome.err for outcome in outcomes)
    for line in ("are each training alone", "2 ranks on 1 machine", "buffers differed"):
        assert said.count(line) == 1, said


def test_nor_does_one_that_fails_or_has_other_loaders_and_options():
    def scenario(w):
        def differs(learn):
            assert "sync_bn=False" in verdict(learn, sync_bn=False)[1]

        def raises(learn):
            learn.model[0].calls, Breaks.is_armed = 0, True
            with pytest.warns(match="raises KeyError: 'broken'") if w.on(0) else ContextManagers([]):
                learn.verify_distributed(shard="model")
            Breaks.is_armed = False

        def torch_loaders():
            options = {"shuffle": True, "num_workers": 1, "persistent_workers": True}
            train = TorchLoader(points(30), 4, generator=torch.Generator().manual_seed(1), **options)
            return DataLoaders(train, TorchLoader(points(9), 4))

        Breaks.is_armed = False
        with_and_without(w, lambda _: learner(w, train=17, norm=True, opt_func=ranger), differs)
        with_and_without(w, lambda _: learner(w, train=50, model=lambda: nn.Sequential(Breaks(), mlp(True))), raises)
        with_and_without(w, lambda _: learner(w, dls=torch_loaders), partial(passes, shard="optimizer"))
        with_and_without(w, lambda _: text(4), passes)

    ranks(scenario, 2, limit=300)
