"""Once means once."""

import pytest
from fastai.vision.all import *

from tests.harness import assert_close, job, ranks, same_as_one, values
from tests.learners import fitted, learner


def count_calls(name="calls"):
    with open(name, "a") as file:
        file.write("x")
    return Path(name).absolute()


@pytest.mark.parametrize("count", [1, 3])
def test_the_function_runs_once_and_every_rank_gets_the_result(count):
    def scenario(w):
        once = w.fd.rank0_first
        path = once(count_calls)
        keywords = once(lambda *args, **kwargs: (args, kwargs), 1, func=2, local=3)
        learn = once(lambda: learner(w, seed=None, loss_func=lambda pred, y: F.cross_entropy(pred, y)))
        return path.read_text(), keywords, once(lambda: None), fitted(w, learn), torch.rand(2)

    first, *others = ranks(scenario, count)
    assert first[:3] == ["x", [[1], {"func": 2, "local": 3}], None]
    for other in others:
        assert_close(other, first, 0)


def test_a_result_of_200_mb():
    def scenario(w):
        big = w.fd.rank0_first(torch.arange, 50_000_000, dtype=torch.int32)
        return big.nbytes, int(big[-1]), int(big[::1000].sum())

    assert ranks(scenario) == [[200_000_000, 49_999_999, sum(range(0, 50_000_000, 1000))]] * 2


def test_an_exception_reaches_every_rank_and_can_be_caught(n):
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")
            self.lock = threading.Lock()

    def scenario(w):
        def download():
            raise FileNotFoundError(2, "no such data")

        with pytest.raises(FileNotFoundError, match="no such data") as caught:
            w.fd.rank0_first(download)
        assert caught.value.errno == 2 and "in download" in "".join(traceback.format_exception(caught.value))
        with pytest.raises(Awkward, match="1 and 2"):
            w.fd.rank0_first(lambda: (_ for _ in ()).throw(Awkward(1, 2)))
        return w.fd.gather_objects(w.rank)

    import traceback

    assert ranks(scenario, n) == [list(range(n))] * n


def test_inside_the_function_is_alone():
    def scenario(w):
        def pretrain():
            learn = learner(w, bs=8 // w.scale)
            fitted(w, learn, cbs=SaveModelCallback())
            learn.save("inner")
            inner = None if w.is_oracle else w.fd.rank0_first(lambda: w.fd.process_state().world_size)
            assert inner in (None, 1) and num_distrib() <= 1
            return learn.load("inner").model.state_dict()

        return pretrain() if w.is_oracle else w.fd.rank0_first(pretrain), torch.rand(1)

    same_as_one(scenario, 2, 0)


def test_a_result_that_cannot_be_sent_is_made_again_with_one_warning():
    def scenario(w):
        lock, path = w.fd.rank0_first(lambda: (threading.Lock(), count_calls()))
        w.fd.process_state().barrier()
        return lock.acquire(), path.read_text()

    outcomes = job(scenario, 3)
    assert values(outcomes) == [[True, "xxx"]] * 3
    assert [o.err.count("cannot be sent") for o in outcomes] == [1, 0, 0]


def test_once_per_node_and_the_warning_about_a_path_that_a_machine_lacks():
    def scenario(w):
        state = w.fd.process_state()
        os.makedirs(f"disk{state.node_rank}", exist_ok=True)
        os.chdir(f"disk{state.node_rank}")
        w.fd.once_per_node(count_calls)
        w.fd.rank0_first(lambda: Path(count_calls("data").name))
        return state.node_rank, state.local_rank, Path("calls").read_text()

    outcomes = job(scenario, 3, env=lambda rank: {"LOCAL_RANK": rank % 2})
    assert values(outcomes) == [[0, 0, "x"], [0, 1, "x"], [1, 0, "x"]]
    assert "does not exist for rank 2" in outcomes[0].err and "once_per_node" in outcomes[0].err


def test_main_process_first_orders_the_ranks_and_passes_an_error_on(n):
    def scenario(w):
        with w.fd.main_process_first():
            if w.rank == 0:
                time.sleep(0.3)
                Path("file").write_text("whole")
            text = Path("file").read_text()
        entered = False
        with pytest.raises(KeyError, match="broken"), w.fd.main_process_first():
            entered = True
            raise KeyError("broken")
        return text, w.fd.gather_objects(entered)

    assert ranks(scenario, n) == [["whole", [True] + [False] * (n - 1)]] * n


def test_random_states_that_the_user_set_apart_stay_apart():
    def scenario(w):
        np.random.seed(w.rank)
        w.fd.rank0_first(lambda: (random.random(), np.random.rand()))
        fitted(w, learner(w, seed=None))
        return random.random(), np.random.rand()

    first, second = ranks(scenario)
    assert first[0] == second[0] and first[1] != second[1]
