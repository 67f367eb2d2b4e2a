"""Damaged and foreign checkpoints, pruning, and the stored format."""

import shutil

import pytest
from fastai.vision.all import *

from tests.harness import assert_close, job, oracle, ranks, values
from tests.learners import at, fitted, learner, points, throw

FIXTURES = Path(__file__).parents[1] / "fixtures"


def fit(w, stop=None, epochs=2, keep=2, **changes):
    """The script that wrote the fixtures: with stop=9, on 2 ranks."""
    learn = learner(w, bs=8, **{"opt_func": Adam, **changes})
    cbs = [] if w.is_oracle else [w.fd.CheckpointCallback("checkpoints", 2, keep)]
    cbs.append(at("before_batch", throw(SystemExit(0)), lambda learn: learn.train_iter == stop))
    return fitted(w, learn, epochs, {"split_batches": True}, cbs=cbs)


def contents(folder):
    return {file.name: file.read_bytes() for file in sorted((folder / "checkpoints").iterdir())}


@pytest.fixture
def stopped(tmp_path):
    shutil.copytree(FIXTURES / "format-1", tmp_path / "checkpoints")
    return tmp_path


@pytest.fixture(scope="module")
def unbroken():
    return oracle(fit)


def test_a_checkpoint_of_format_1_resumes(stopped, unbroken):
    outcomes = job(fit, folder=stopped)
    assert "resuming fit 1 in epoch 1, after step 8" in outcomes[0].out and outcomes[0].err == ""
    assert_close(values(outcomes)[1], unbroken)


def test_it_loads_without_running_pickled_code(stopped):
    ranks(fit, folder=stopped)
    files = list((stopped / "checkpoints").iterdir())
    assert [torch.load(file, weights_only=True)["format"] for file in files] == [3, 3]


def flip_a_weight(data):
    weight = torch.load(io.BytesIO(data))["weights"]["model/0.weight"].numpy().tobytes()
    return data.replace(weight, weight[::-1])


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", flip_a_weight])
def test_a_damaged_newest_one_is_passed_over_with_a_warning(stopped, unbroken, damage):
    newest = max((stopped / "checkpoints").iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    outcomes = job(fit, folder=stopped)
    assert f"{newest.name} is damaged" in outcomes[0].err and "after step 6" in outcomes[0].out
    assert_close(values(outcomes)[1], unbroken)


def test_if_all_are_damaged_or_too_new_nothing_is_overwritten(stopped):
    older, newest = sorted((stopped / "checkpoints").iterdir())
    torch.save({"format": 99}, newest)
    assert "has format 99" in job(fit, 1, folder=stopped)[0].err
    older.write_bytes(b""), newest.write_bytes(b"")
    assert "Every checkpoint of fit 1" in job(fit, 1, folder=stopped)[0].err
    assert contents(stopped) == {older.name: b"", newest.name: b""}


def test_one_from_another_run_is_refused_with_the_difference_and_kept(stopped):
    def scenario(w):
        for changes, message in [
            ({"norm": True}, "the model's layers"),
            ({"train": 50}, "the size of the training set: it has 49, and this run has 50"),
            ({"dls": lambda: DataLoaders.from_dsets(points(49, 7), points(13, 1))}, "the items of the training set"),
            ({"epochs": 3}, "the number of epochs"),
        ]:
            with pytest.raises(RuntimeError, match=message):
                fit(w, **changes)

    before = contents(stopped)
    ranks(scenario, folder=stopped)
    assert contents(stopped) == before


def test_pruning_deletes_only_our_own_files(stopped):
    others = {"fit1-000001.pt": b"a", "notes.txt": b"b", "fit1-000001.fastai_dist.pt.bak": b"c"}
    for name, data in others.items():
        (stopped / "checkpoints" / name).write_bytes(data)
    ranks(partial(fit, keep=3), folder=stopped)
    left = contents(stopped)
    assert len(left) == 6 and others.items() <= left.items()


def test_bad_arguments_are_refused_at_once(tmp_path):
    from fastai_dist import CheckpointCallback

    (tmp_path / "file").touch()
    for options in ({"every": 0}, {"every": 1.5}, {"keep": 0}):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be a whole number"):
            CheckpointCallback(tmp_path, **options)
    with pytest.raises(ValueError, match="is a file"):
        CheckpointCallback(tmp_path / "file")
