"""Joining a job on import, and leaving it in silence."""

import multiprocessing
import subprocess
from datetime import timedelta

import pytest
import torch.distributed as dist
from fastai.vision.all import *

from tests.faults import own_job
from tests.harness import assert_close, job, oracle, ranks, values
from tests.learners import Note, fitted, learner


@pytest.mark.parametrize("count", [1, 3])
def test_the_state_of_each_rank(count):
    def scenario(w):
        state = w.fd.process_state()
        state.print("once")
        state.barrier()
        return [
            getattr(state, name)
            for name in ["rank", "local_rank", "node_rank", "world_size", "device", "backend", "is_main"]
        ]

    outcomes = job(scenario, count)
    assert values(outcomes) == [[r, r, 0, count, torch.device("cpu"), "gloo", r == 0] for r in range(count)]
    assert "".join(o.out for o in outcomes) == "once\n"


def test_a_seed_set_before_the_import_holds_and_is_rank_0s():
    def scenario(w):
        set_seed(7 + w.rank)
        w.is_oracle or __import__("fastai_dist")
        return random.random(), np.random.rand(), torch.rand(1)

    assert_close(ranks(scenario, imports=False)[1], oracle(scenario), 0)


def test_a_ranks_children_never_join():
    def scenario(w):
        code = "import fastai_dist; print(fastai_dist.process_state().world_size)"
        spawned = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=90) if w.rank else "1\n"
        queue = multiprocessing.Queue()
        child = multiprocessing.Process(target=lambda: queue.put(w.fd.gather_objects("child")))
        child.start()
        forked = queue.get(timeout=30)
        child.join()
        return spawned, forked, w.fd.gather_objects(w.rank)

    assert ranks(scenario) == [["1\n", ["child"], [0, 1]]] * 2


@pytest.mark.parametrize("before_import", [False, True])
def test_a_script_may_make_and_destroy_the_process_group_itself(before_import):
    def scenario(w):
        if before_import:
            dist.init_process_group("gloo")
        import fastai_dist as fd

        if not before_import:
            dist.init_process_group("gloo", rank=w.rank, world_size=2)
        assert fd.setup_distrib(w.rank) == w.rank and fd.setup_distrib() is None
        first = fitted(w, learner(w))
        dist.destroy_process_group()
        second = fitted(w, learner(w))
        fd.teardown_distrib()
        fd.teardown_distrib()
        assert not dist.is_initialized()
        assert_close(first, second, 0)
        return first

    outcomes = job(scenario, imports=False)
    assert_close(*values(outcomes), 0)
    assert [o.err for o in outcomes] == ["", ""]


def test_the_users_variables_are_kept_even_if_they_differ_only_in_case():
    def scenario(w):
        before = dict(os.environ)
        fitted(w, learner(w))
        w.fd.rank0_first(time.time)
        assert dict(os.environ) == before
        return os.environ["myvar"], os.environ["MYVAR"], os.environ["RANK"]

    assert ranks(scenario, env={"myvar": "low", "MYVAR": "high"}) == [["low", "high", "0"], ["low", "high", "1"]]


@pytest.mark.parametrize(
    "env, message",
    [
        ({"RANK": 2, "WORLD_SIZE": 2}, "RANK=2 does not fit WORLD_SIZE=2"),
        ({"RANK": "one", "WORLD_SIZE": 2}, "RANK='one' is not a whole number"),
        ({"WORLD_SIZE": 2}, "RANK is not"),
        ({"FASTAI_DIST_DEVICE": "gpu"}, "one of cpu, cuda, xla"),
        ({"RANK": 0, "WORLD_SIZE": 2, "FASTAI_DIST_TIMEOUT": "soon"}, "not a positive number"),
    ],
)
def test_inconsistent_variables_get_a_clear_error(env, message):
    [outcome] = job(lambda w: None, 1, env=env)
    assert outcome.code == 1 and message in outcome.err


def test_more_ranks_than_gpus_is_an_error_that_names_the_fix(monkeypatch):
    from fastai_dist.backends.base import DeviceRequest
    from fastai_dist.backends.cuda import CudaBackend

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(RuntimeError, match="3 ranks were started on a machine with 2 GPU.*--device cpu"):
        CudaBackend().claim(DeviceRequest(0, 3, 3))


@pytest.mark.parametrize("order", ["fastai.distributed fastai_dist", "fastai_dist fastai.distributed"])
def test_fastai_distributed_may_be_imported_too_in_either_order(order):
    def scenario(w):
        script = sys.modules["script"] = types.ModuleType("script")
        for name in order.split() * (not w.is_oracle):
            exec(f"from {name} import *", vars(script))
        if not w.is_oracle:
            assert script.rank0_first(os.getpid) == w.fd.gather_objects(os.getpid())[0]
            assert script.DistributedTrainer is w.fd.DistributedTrainer
        return fitted(w, learner(w))

    assert_close(ranks(scenario, imports=False)[1], oracle(scenario, 2))


def test_parallel_ctx_trains_and_unwraps():
    def scenario(w):
        learn = learner(w)
        model = learn.model
        wrapped = Note(lambda learn: isinstance(learn.model, nn.DataParallel) and learn.model.module is model)
        with ContextManagers([] if w.is_oracle else [learn.parallel_ctx()]):
            learn.fit(1, cbs=wrapped)
        assert wrapped.notes == [not w.is_oracle] * 13 and learn.model is model
        return learn.model.state_dict(), len(learn.cbs)

    assert_close(ranks(scenario, 1)[0], oracle(scenario), 0)


def test_the_scripts_timeout_holds_for_its_own_collectives_before_and_after_a_fit():
    def scenario(w):
        def hours():
            return dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout / timedelta(hours=1)

        dist.init_process_group("gloo", None, timedelta(hours=4))
        before = hours()
        fitted(w, learner(w))
        return before, hours(), own_job().monitor.timeout / 3600

    assert ranks(scenario) == [[4, 4, 4]] * 2
