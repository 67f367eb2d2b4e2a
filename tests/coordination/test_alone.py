"""In `run_alone`, a rank is a plain process."""

import pytest
from fastai.vision.all import *

from tests.harness import assert_close, job, oracle, ranks, values
from tests.learners import fitted, learner, points, report


def exportable():
    items = [{"x": x, "y": y} for x, y in points(40)]
    datasets = Datasets(items, [[itemgetter("x")], [itemgetter("y")]], splits=RandomSplitter()(items))
    return datasets.dataloaders(bs=5, num_workers=0)


def fold(w, number):
    """Fits with callbacks that write and read files, and loads what was saved."""
    cbs = [SaveModelCallback(fname=f"best{number}"), CSVLogger(f"log{number}.csv")]
    if not w.is_oracle:
        cbs.append(w.fd.CheckpointCallback(f"checkpoints{number}"))
    learn = learner(w, dls=exportable, seed=number, norm=True, dropout=0.2, cbs=cbs)
    learn.fit(2)
    learn.remove_cbs(cbs)
    learn.save(f"fold{number}")
    learn.export(f"fold{number}.pkl")
    return report(learn), learn.get_preds(), len(Path(f"log{number}.csv").read_text().splitlines())


def saved(count):
    return [torch.load(f"models/fold{n}.pth", "cpu", weights_only=False)["model"] for n in range(count)]


@pytest.mark.parametrize(
    ("count", "gpus"), [(3, None), pytest.param(2, True, marks=[pytest.mark.slow, pytest.mark.gpu(cards=2)])]
)
def test_each_rank_trains_and_saves_its_folds_as_a_plain_process_would(count, gpus):
    def scenario(w):
        if w.is_oracle:
            return [fold(w, number) for number in range(4)], saved(4)
        mine = []
        for number in w.fd.split_between_processes(range(4)):
            with w.fd.run_alone():
                state = w.fd.process_state()
                assert (state.rank, state.world_size, str(state.device), rank_distrib()) == (0, 1, w.device, 0)
                mine.append(fold(w, number))
        folds = sum(w.fd.gather_objects(mine), [])
        assert len(list(Path().glob("fold*.pkl"))) == 4 and rank_distrib() == w.rank
        assert len({file.parent for file in Path().glob("checkpoints*/fit1-*.pt")}) == 4
        return folds, saved(4)

    expected = oracle(scenario, gpus=gpus)
    outcomes = job(scenario, count, gpus=gpus)
    for got in values(outcomes):
        assert_close(got, expected, 1e-5 if gpus else 0)
    assert not any("run_alone" in o.err for o in outcomes)


@pytest.mark.slow
def test_the_ranks_agree_again_afterwards_and_no_library_sees_a_group():
    def scenario(w):
        for _ in range(w.rank):
            with pytest.raises(ZeroDivisionError), w.fd.run_alone(), w.fd.run_alone():
                learn = learner(w, seed=None)
                with learn.distrib_ctx():
                    learn.fit(1)
                assert not torch.distributed.is_initialized() and len(learn.recorder.losses) == 13
                raise ZeroDivisionError
        assert not w.fd.rank0_first(lambda: torch.distributed.is_initialized()) and torch.distributed.is_initialized()
        return random.random(), np.random.rand(), torch.rand(1), fitted(w, learner(w, seed=None), 1)

    first, second = ranks(scenario)
    assert_close(second, first, 0)


@pytest.mark.slow
def test_ranks_may_stay_for_longer_than_the_timeout_but_not_hang_afterwards():
    def scenario(w):
        def wait_for(rank, meet):
            if w.rank == rank:
                with w.fd.run_alone():
                    time.sleep(6)
                time.sleep(1.5)  # as between two folds: the timeout starts anew
            return meet()

        print(wait_for(0, lambda: w.fd.gather_tensors(torch.ones(1)).tolist()), flush=True)
        print(wait_for(2, lambda: w.fd.gather_objects(w.rank)), file=sys.stderr, flush=True)
        if w.rank == 2:
            time.sleep(100)
        w.fd.process_state().barrier()

    outcomes = job(scenario, 3, machines=2, env={"FASTAI_DIST_TIMEOUT": 4})
    assert all(o.code and o.out == "[1.0, 1.0, 1.0]\n" and "[0, 1, 2]\n" in o.err for o in outcomes)
    assert "for rank 2" in outcomes[0].err


@pytest.mark.slow
def test_a_rank_may_outlast_the_others_and_its_failure_is_reported():
    def scenario(w):
        with w.fd.run_alone():
            if w.rank == 1:
                time.sleep(5)
                learner(w).save("late")
                print(Path("models/late.pth").exists())
                raise ValueError("a bad fold")

    outcomes = job(scenario, env={"FASTAI_DIST_TIMEOUT": 3})
    errors = "".join(o.err for o in outcomes)
    assert outcomes[1].code and outcomes[1].out == "True\n"
    assert "rank 1 failed" in errors and "a bad fold" in errors and "waited" not in errors


def test_what_would_lose_a_model_is_reported():
    def scenario(w):
        def warned(action):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                action()
            return "".join(str(warning.message) for warning in caught if "run_alone" in str(warning.message))

        found = {}
        learn = learner(w, dls=exportable)
        learn.fit(1)
        found["save"] = warned(lambda: learn.save(f"fold{w.rank}"))
        with learn.distrib_ctx():
            learn.fit(1)
        found["together"] = warned(lambda: learn.save("together"))
        with w.fd.run_alone():
            learn.fit(1)
            found["split"] = warned(lambda: w.fd.split_between_processes([1, 2]))
            found["one name"] = warned(lambda: [learn.save("model"), learn.save("model")])
        found["export"] = warned(learn.export)
        found["loaded"] = warned(lambda: learn.load("together").export())
        return found

    first, second = ranks(scenario)
    assert second["save"].startswith("save('fold1') writes nothing on rank 1") and not first["save"]
    assert second["export"].startswith("export() writes nothing on rank 1") and not first["export"]
    assert not second["together"] and not second["loaded"]
    assert "call it before entering" in first["split"]
    assert sorted("both write" in rank["one name"] for rank in (first, second)) == [False, True]
