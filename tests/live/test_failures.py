"""The caller outlives whatever happens in a call, and no worker outlives the caller."""

import signal
import traceback

import psutil
import pytest
from fastai.vision.all import *

from tests.harness import Gpus, assert_close, job, values
from tests.learners import learner
from tests.live.callers import On, ctx, pool, same_as_one, workers

pytestmark = pytest.mark.slow


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ZeroDivisionError("a bad batch")


def cancel():
    raise CancelFitException


def fit(w, learn, callback, raises, match=None):
    """One process ends its fit after batch 3, or before the step of batch 2, as the caller's is to end."""
    if w.is_oracle:
        learn.fit(2, cbs=On(0, cancel, 4 if callback.action is interrupt else 2, "before_batch"))
    else:
        with pytest.raises(raises, match=match) as caught, ctx(w, learn):
            learn.fit(2, cbs=callback)
        fit.error = caught.value
    return deepcopy(learn.model.state_dict())


def in_order(w, **options):
    """A fit that ends early leaves the random state where it likes, so these batches are not shuffled."""
    learn = learner(w, **options)
    learn.dls.train.shuffle = False
    return learn


def test_interrupts_exceptions_deaths_and_hangs_cost_one_call_each():
    def scenario(w):
        learn = in_order(w)
        found = {"interrupt": fit(w, learn, On(0, interrupt), KeyboardInterrupt)}
        first = w.is_oracle or workers()
        found["worker raises"] = fit(w, learn, On(1, fail), ZeroDivisionError, "a bad batch")
        assert w.is_oracle or re.search(r"raised on rank 1.*in fail\n", str(fit.error.__cause__), re.DOTALL)
        found["caller raises"] = fit(w, learn, On(0, fail), ZeroDivisionError)
        assert w.is_oracle or len(traceback.extract_tb(fit.error.__traceback__)) < 30
        found["both raise"] = fit(w, learn, On(None, fail), ZeroDivisionError)
        assert w.is_oracle or workers() == first
        found["death"] = fit(w, learn, On(1, die), RuntimeError, "worker of rank 1 was killed by SIGKILL")
        os.environ["FASTAI_DIST_TIMEOUT"] = "8"
        found["hang"] = fit(w, learn, On(1, partial(time.sleep, 600)), RuntimeError, r"waited \d+ s for rank 1")
        del os.environ["FASTAI_DIST_TIMEOUT"]
        noted = []
        signal.signal(signal.SIGINT, lambda *_: noted.append(1))  # the script's own handler decides
        with ctx(w, learn):
            learn.fit(1, cbs=On(0, interrupt))
        return found, noted, learn.model.state_dict()

    same_as_one(scenario, 2)


@pytest.mark.gpu(cards=2)
def test_on_gpus_nccl_is_aborted_only_for_a_dead_worker_and_idle_workers_hold_no_memory():
    def scenario(w):
        learn = in_order(w, norm=True, train=48)
        torch.cuda.set_device(0)
        found = {"interrupt": fit(w, learn, On(0, interrupt), KeyboardInterrupt)}
        with ctx(w, learn, "all"):
            found["predictions"] = learn.get_preds()
        if w.is_oracle:
            return found
        assert not pool().has_aborted_nccl

        class Measures(Callback):
            def before_fit(self):
                Path(f"held{os.environ['RANK']}").write_text(str(torch.cuda.memory_allocated()))

        large = learner(w, model=lambda: nn.Sequential(nn.Linear(5, 1 << 22), nn.Linear(1 << 22, 3)), train=2, valid=2)
        with ctx(w, large):
            large.validate()
        with ctx(w, learn.to_fp16()):
            learn.fit(1, cbs=Measures())
        assert int(Path("held1").read_text()) < large.model[0].weight.nbytes

        fit(w, learn.to_fp32(), On(1, die), RuntimeError, "worker of rank 1 was killed")
        assert pool().has_aborted_nccl and "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in os.environ
        make_group = sys.modules["fastai_dist.compat.pytorch.c10d_internals"].init_process_group

        def without_nccl(backend, **options):
            if "nccl" in backend:
                raise torch.distributed.DistBackendError("NCCL error: unhandled system error")
            make_group(backend, **options)

        sys.modules["fastai_dist.compat.pytorch.c10d_internals"].init_process_group = without_nccl
        with pytest.warns(UserWarning, match="now talk over gloo"), ctx(w, learn):
            together = learn.validate()
        assert_close(together, learn.validate())
        return found

    same_as_one(scenario, 2, tol=1e-4, gpus=Gpus(cards=2))


def test_a_caller_on_card_1_stays_there_and_outlives_a_worker_with_collectives_queued():
    def scenario(w):
        torch.cuda.set_device(1)
        learn = in_order(w, norm=True, train=48)
        fit(w, learn, On(0, interrupt), KeyboardInterrupt)
        fit(w, learn, On(1, fail), ZeroDivisionError, "a bad batch")
        fit(w, learn, On(1, die, when="before_backward"), RuntimeError, "worker of rank 1 was killed")
        learn.validate()
        return str(learn.model[0].weight.device), torch.cuda.current_device()

    assert values(job(scenario, 1, gpus=Gpus(cards=2, lazy_nccl=True, own_card_only=False))) == [["cuda:1", 1]]


def test_a_script_needs_no_main_guard_and_its_workers_sleep_and_die_with_it(jobs, tmp_path):
    folder = tmp_path / "run 12:30"
    folder.mkdir()
    (folder / "own.py").write_text("FACTOR = 1\ndef loss(pred, y): return FACTOR * (pred - y).abs().mean()")
    (folder / "train.py").write_text("""
import importlib
from fastai.basics import *
from fastai.test_utils import synth_learner
from fastai_dist import *
import own

learn = synth_learner(n_trn=2)
for change in ("pass", "own.FACTOR = 5", "reload"):
    if change == "reload":
        Path(own.__file__).write_text("def loss(pred, y): return (pred - y).pow(4).mean()")
        importlib.reload(own)
    else:
        exec(change)
    learn.loss_func = own.loss
    with learn.distrib_ctx(nprocs=2), learn.no_bar():
        learn.fit(1)
        together = learn.validate()[0]
    test_close(together, learn.validate()[0], eps=1e-3)
print("idle 1", flush=True)
time.sleep(600)
""")
    started = jobs.start(sys.executable, "train.py", folder=folder)
    started.wait_until_said("idle", 1)
    [worker] = psutil.Process(started.process.pid).children()
    time.sleep(2)  # it frees its copy first
    used = sum(worker.cpu_times()[:2])
    time.sleep(1)
    assert sum(worker.cpu_times()[:2]) - used < 0.02
    worker.suspend()
    started.process.kill()
    started.ends(-signal.SIGKILL)
