"""With `nprocs`, the caller's own Learner gets the answer of one process, whatever has changed between calls."""

import signal
import threading

import psutil
import pytest
import torch.distributed as dist
from fastai.vision.all import *

from tests.checkpoint.runs import new_run
from tests.harness import Gpus, job, ranks, values
from tests.learners import halves, learner, loaders, points, report
from tests.live.callers import ctx, pool, same_as_one, workers


def process_state():
    """All that a call could leave changed in the caller."""
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    functions = dist.init_process_group, dist.destroy_process_group, sys.excepthook, warnings.showwarning
    return dict(os.environ), handlers, functions, dist.is_initialized(), torch.get_num_threads(), dict(vars(defaults))


@pytest.mark.parametrize("n", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_session_of_many_calls(n):
    class Writes(Callback):
        def __init__(self):
            self.file = open("own.log", "a")  # noqa: SIM115

        def after_epoch(self):
            print(self.epoch, file=self.file, flush=True)

    def scenario(w):
        found = {}
        learn = learner(w, norm=True, splitter=halves, train=50, cbs=[CSVLogger(append=True), Writes()])
        model = learn.model

        def fit(name, **options):
            with ctx(w, learn, n):
                learn.fit_one_cycle(options.pop("epochs", 1), **options)
            found[name] = deepcopy(report(learn))

        fit("first", epochs=2, cbs=SaveModelCallback())
        if not w.is_oracle:
            before, first_workers, descriptors = process_state(), workers(), psutil.Process().num_fds()
        with torch.no_grad():
            model[0].weight.mul_(0.5)
        learn.freeze()  # the frozen layer still has gradients, of zero, so its momentum moves it
        fit("edited and frozen")
        learn.unfreeze()
        learn.dls = loaders(w.bs(5), train=38, valid=7)
        learn.loss_func = LabelSmoothingCrossEntropy()
        model[0].weight.register_hook(lambda grad: grad * 0.25)
        fit("new loaders, loss and hook", cbs=GradientAccumulation(w.bs(10)))

        cell = {"__name__": "__main__", "patch": patch, "nn": nn}
        for factor in (2, 3):
            exec(f"@patch\ndef forward(self: nn.Tanh, x): return x.tanh() * {factor}", cell)
            fit(f"patched with {factor}")
        nn.Tanh.forward = nn.Tanh._orig_forward
        del nn.Tanh._orig_forward
        fit("patch removed")

        with ctx(w, learn, n):
            found["validate"] = learn.validate()
            found["get_preds"] = learn.get_preds(dl=learn.dls.valid.new(points(11, 5)), with_loss=True)
            learn.remove_cb(CSVLogger)
            learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
            found["lr_find"] = report(learn)
        found["files"] = Path("own.log").read_text(), len(Path("history.csv").read_text().splitlines())
        found["next draws"] = random.random(), torch.rand(1)
        if not w.is_oracle:
            assert learn.model is model and workers() == first_workers and len(first_workers) == n - 1
            assert process_state() == before
            time.sleep(0.5)  # the last watchdog's thread closes its sockets as it ends
            assert psutil.Process().num_fds() <= descriptors
            assert [thread.name for thread in threading.enumerate() if "fastai_dist" in thread.name] == []
        return found

    outcome = same_as_one(scenario, n)
    assert outcome.out.count(f"{n} ranks on 1 machine") == 1 and outcome.err == ""


@pytest.mark.slow
def test_checkpoints_throughput_verifying_compiling_and_what_is_sent():
    class Meddles(Callback):
        def __init__(self):
            self.mutex = threading.Lock()

        def before_batch(self):
            self.opt.set_hyper("lr", 0.5)

    def scenario(w):
        learn = learner(w)
        extras = [] if w.is_oracle else [w.fd.CheckpointCallback("run"), w.fd.ThroughputCallback()]
        with ctx(w, learn):
            w.is_oracle or learn.verify_distributed()
            learn.fit(1, cbs=extras)
            learn.fit(1, cbs=extras)
        found = {"trained": deepcopy(report(learn))}
        if not w.is_oracle:  # as after a restart of the kernel
            new_run()
            learn = learner(w)
            with ctx(w, learn):
                learn.fit(1, cbs=w.fd.CheckpointCallback("run"))
                learn.fit(1, cbs=w.fd.CheckpointCallback("run"))
        found["resumed"] = deepcopy(learn.model.state_dict())

        learn = learner(w)
        learn.dls.train.it = (item for item in ())  # as a pass over fastai's Datasets leaves it, if it is cut short
        learn.model = torch.compile(learn.model, backend="eager")
        with ctx(w, learn):
            learn.fit(1)
        found["compiled"] = report(learn)
        if w.is_oracle:
            return found

        x, y = torch.randn(64, 1 << 15), torch.zeros(64, 1)
        dl = DataLoader(list(zip(x, y)), bs=8)
        learn = Learner(DataLoaders(dl, dl), nn.Linear(1 << 15, 1), loss_func=MSELossFlat()).to_distributed(nprocs=2)
        sent = []
        for edit in (noop, noop, x.neg_):
            edit()
            before = pool().bytes_sent
            torch.testing.assert_close(learn.get_preds()[0], learn.model(x), atol=1e-4, rtol=0)
            sent.append((pool().bytes_sent - before) // x.nbytes)
        assert sent == [1, 0, 1]

        with pytest.raises(RuntimeError, match=r"Meddles.before_batch changed a hyperparameter.*self.mutex cannot"):
            learn.fit(1, cbs=Meddles())
        return found

    outcome = same_as_one(scenario, 2)
    assert outcome.out.count("skipping fit") == 2 and outcome.out.count("2 ranks against one process") == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_loader_workers_get_the_callers_definitions(jobs, tmp_path, method):
    (tmp_path / "train.py").write_text(f"""
import multiprocessing
from fastai.basics import *
from fastai_dist import *

@patch
def doubled(self: Tensor): return self * 2
def double(row): return row[0].doubled(), row[1]

def predict(**options):
    rows = [(torch.ones(1) * i, torch.ones(1)) for i in range(5)]
    dl = DataLoader(rows, bs=2, after_item=double, num_workers=1)
    learn = Learner(DataLoaders(dl, dl), nn.Linear(1, 1), loss_func=MSELossFlat())
    with learn.distrib_ctx(**options), learn.no_bar():
        return learn.get_preds(with_input=True)[0].flatten().tolist()

if __name__ == "__main__":
    multiprocessing.set_start_method("{method}")
    print("got", predict(nprocs=2) if "{method}" == "spawn" else launch(predict))
""")
    assert jobs.start(sys.executable, "train.py").ends().said("got") == [[0, 2, 4, 6, 8]]


def test_what_cannot_work_is_refused_before_any_worker_starts():
    def scenario(w):
        learn = learner(w)
        for bad in (0, 1.5, True, "2"):
            with pytest.raises(ValueError, match="whole number from 1 up, or 'all'"):
                learn.to_distributed(nprocs=bad)
        with pytest.raises(RuntimeError, match=r"shard='model' does not work with nprocs.*launch"):
            learn.to_distributed(nprocs=2, shard="model")
        learn.model[0].mutex = threading.Lock()
        with pytest.raises(RuntimeError, match=r"cannot be sent learn.model.0.mutex \(TypeError"), ctx(w, learn):
            learn.fit(1)
        with ctx(w, learn, 1):
            learn.fit(1)
        with ctx(w, learn):
            learn.get_preds(dl=[learn.dls.one_batch()])  # as show_results does
        return workers()

    assert ranks(scenario, 1) == [[]]


def test_under_a_launcher_its_ranks_are_used():
    def scenario(w):
        learn = learner(w)
        with pytest.raises(RuntimeError, match="nprocs=3 was given in a job for which the launcher has started 2"):
            learn.to_distributed(nprocs=3)
        for nprocs in (2, "all"):
            with ctx(w, learn, nprocs):
                learn.fit(1)
        return learn.train_iter, workers()

    assert ranks(scenario, 2) == [[7, []]] * 2


@pytest.mark.parametrize("cards, times", [(2, 1), (1, 0)])
def test_one_process_says_once_that_it_leaves_cards_idle(cards, times):
    def scenario(w):
        learn = learner(w).to_distributed()
        learn.fit(1)
        learn.fit(1)
        with pytest.raises(RuntimeError, match=f"nprocs=3 needs a GPU for each rank, and torch sees {cards}"):
            learn.to_distributed(nprocs=3)

    outcomes = job(scenario, 1, gpus=Gpus(cards=cards, simulated=True))
    values(outcomes)
    assert outcomes[0].out.count("GPUs. To use them all: learn.distrib_ctx(nprocs='all')") == times
