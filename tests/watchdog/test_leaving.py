"""A rank that leaves the others' path ends the job within seconds, whatever the script catches, and leaves no file."""

import contextlib
import runpy

import pytest
import torch.distributed as dist
from fastai.vision.all import *

from tests.faults import (
    LIMIT,
    fault_in_fit,
    nap,
    note_time,
    seconds_to_end,
    set_timeout,
    tidy_up_as_python_does,
    until,
)
from tests.harness import Gpus, job
from tests.learners import at, fitted, learner, loaders, throw


def out_of_memory():
    raise RuntimeError("out of memory")


@pytest.mark.slow
@pytest.mark.parametrize(
    "rank, fault, event, options",
    [
        (1, lambda: sys.exit(0), "after_batch", {"n": 3}),
        (0, out_of_memory, "after_pred", {"machines": 2}),
        (1, out_of_memory, "before_step", {"n": 3, "machines": 2}),
        (1, lambda: sys.exit(0), "after_loss", {"gpus": Gpus(lazy_nccl=True)}),
    ],
    ids=["shared memory", "rank 0, gloo", "gloo", "nccl"],
)
def test_a_rank_that_ends_in_mid_fit_with_code_0_is_named(tmp_path, rank, fault, event, options):
    def scenario(w):
        try:
            fault_in_fit(rank, fault, event)(w)
        except Exception as error:
            print("caught", error)

    outcomes = job(scenario, folder=tmp_path, limit=LIMIT, **options)
    others = [o for other, o in enumerate(outcomes) if other != rank]
    assert all(o.code and "caught" not in o.out for o in others)
    report = "".join(o.err for o in outcomes)
    assert re.search(f"rank {rank} has ended, but rank . still needs it", report) and f"in {fault.__name__}" in report
    assert seconds_to_end(outcomes, tmp_path) < 10


@pytest.mark.slow
def test_a_rank_that_catches_its_error_and_fits_again_is_named(tmp_path):
    def scenario(w):
        for _ in range(3):
            with contextlib.suppress(RuntimeError):
                return fault_in_fit(1, out_of_memory, "after_train")(w)

    outcomes = job(scenario, folder=tmp_path, limit=LIMIT)
    assert all(o.code for o in outcomes) and "rank 1 raised" in outcomes[0].err and "out of memory" in outcomes[0].err
    assert seconds_to_end(outcomes, tmp_path) < 10


@pytest.mark.slow
def test_a_rank_that_ends_in_a_long_validation_is_not_waited_out(tmp_path):
    def scenario(w):
        def step(learn):
            if w.rank == 1:
                note_time()
                sys.exit(0)
            time.sleep(0.2)

        learn = learner(w, valid=8000)
        with w.ctx(learn):
            learn.validate(cbs=at("after_batch", step))

    outcomes = job(scenario, folder=tmp_path, limit=LIMIT)
    assert outcomes[0].code and "rank 1 has ended" in outcomes[0].err and seconds_to_end(outcomes, tmp_path) < 10


def test_an_error_that_all_ranks_catch_ends_nothing():
    def scenario(w):
        with contextlib.suppress(RuntimeError):
            fitted(w, learner(w), cbs=at("after_pred", throw(RuntimeError("out of memory"))))
        learn = learner(w)
        with contextlib.suppress(RuntimeError), w.ctx(learn):  # so that the ranks have begun different numbers of runs
            w.fd.process_state().barrier() if w.rank else learn.validate()
        return fitted(w, learner(w), 1)["log"]

    first, second = job(scenario, limit=LIMIT)
    assert (first.code, second.code, first.err) == (0, 0, "") and first.value == second.value


def predicts_alone(w):
    def predict(learn):
        note_time()
        with learn.removed_cbs([learn.recorder, learn.at]):
            learn.get_preds(inner=True)

    fitted(w, learner(w), cbs=at("after_batch", predict, lambda learn: w.rank == 0 and learn.iter == 2))


def has_a_barrier_of_its_own(w):
    note_time()
    dist.barrier() if w.rank == 0 else w.fd.rank0_first(print)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario, place",
    [(predicts_alone, "get_preds"), (has_a_barrier_of_its_own, "torch.distributed.barrier")],
    ids=["ours", "torch's"],
)
def test_ranks_at_calls_that_cannot_meet_end_in_seconds(tmp_path, scenario, place):
    outcomes = job(scenario, 3, folder=tmp_path, limit=LIMIT)
    assert all(o.code for o in outcomes) and seconds_to_end(outcomes, tmp_path) < 15
    assert "The ranks have taken different paths" in outcomes[0].err and f"rank 0: waits for {place}" in outcomes[0].err
    assert re.search("Stack of rank 0:.*in (predict|has_a_barrier_of_its_own)\n", outcomes[0].err, re.DOTALL)


@pytest.mark.slow
def test_when_all_ranks_stall_the_stacks_come_at_the_timeout_and_the_end_at_twice_that():
    def scenario(w):
        import linecache

        def hang(learn):
            linecache.clearcache()
            linecache.updatecache = lambda *args: nap()  # the disk that hangs holds the source files too
            set_timeout(2)
            nap()

        fitted(w, learner(w), cbs=at("before_batch", hang, lambda learn: learn.iter == 2))

    outcomes = job(scenario, limit=LIMIT)
    warning, end = outcomes[0].err.split("fastai_dist: ")[1:]
    assert all(o.code for o in outcomes)
    assert warning.startswith("warning: no rank has finished a batch for ") and warning.count("in hang") == 2
    assert end.startswith("no rank has finished a batch for ") and "The job is ended" in end
    assert 2 <= int(re.search(r"(\d+) s", warning)[1]) < 4 <= int(re.search(r"(\d+) s", end)[1])


def test_our_own_error_points_at_the_scripts_line(tmp_path):
    (tmp_path / "a.py").write_text("with learn.distrib_ctx():\n    if rank == 0:\n        learn.validate()\n")
    scenario = lambda w: runpy.run_path("a.py", {"learn": learner(w), "rank": w.rank}) and None
    assert "line 3, in <module>\n    learn.validate()\n" in job(scenario, folder=tmp_path, limit=LIMIT)[0].err


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_ranks_that_the_watchdog_ends_leave_no_file(strategy):
    def scenario(w):
        tidy_up_as_python_does()
        import multiprocessing

        import fastai_dist  # noqa: F401

        torch.multiprocessing.set_sharing_strategy(strategy)
        own = tempfile.TemporaryDirectory()

        def strike(learn):
            pids = [child.pid for child in multiprocessing.active_children()]
            Path(scratch).with_name(f"workers{w.rank}").write_text(" ".join(map(str, pids)))
            w.fd.process_state().barrier()
            if w.rank == 1:
                sys.held = iter(torch.utils.data.DataLoader(torch.ones(99), num_workers=1))
                next(sys.held)  # its worker outlives the script, as when a traceback holds a loader that raised
                out_of_memory()

        learn = learner(w, dls=lambda: loaders(4, train=400, num_workers=2))
        fitted(w, learn, cbs=at("after_batch", strike, lambda learn: learn.iter == 4))
        return own

    with tempfile.TemporaryDirectory() as folder:  # a short path, since sockets go in it
        scratch = f"{folder}/tmp"
        os.mkdir(scratch)
        assert all(o.code for o in job(scenario, env={"TMPDIR": scratch}, imports=False, limit=LIMIT))
        workers = Path(folder, "workers0").read_text().split()
        assert len(workers) == 2 and not [file for pid in workers for file in Path("/dev/shm").glob(f"torch_{pid}_*")]
        # torch's manager of shared memory removes its own folder, half a second after its last client has gone.
        assert until(lambda: all("torchinductor" in name for name in os.listdir(scratch)), 10), os.listdir(scratch)
