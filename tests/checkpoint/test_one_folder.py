"""One folder serves all the fits of a script or a notebook."""

import subprocess

import pytest
from fastai.vision.all import *

from tests.checkpoint.runs import new_run
from tests.harness import assert_close, job, values
from tests.learners import at, halves, learner, throw


def said(outcome):
    return " ".join(kind[0] + number for kind, number in re.findall(r"(skipping|resuming) fit (\d+)", outcome.out))


def test_each_member_of_an_ensemble_trains_once_and_a_second_run_loads_or_resumes_each(tmp_path):
    def script(w, crash=None, seeds=(0, 1, 1, 2), folder="checkpoints"):
        members = []
        for number, seed in enumerate(seeds):
            learn = learner(w, seed=seed, train=17, valid=5)
            stop = at("before_epoch", throw(SystemExit(0)), lambda x, n=number: (n, x.epoch) == crash)
            with w.ctx(learn):
                learn.fit(2, cbs=[w.fd.CheckpointCallback(folder), stop])
            members.append(learn.model.state_dict())
        return members

    def second_run(w):
        resumed, unbroken = script(w), script(w, folder="other")
        new_run()
        some = script(w, seeds=(2, 0))
        new_run()
        with pytest.raises(RuntimeError, match="fit2-.*the seed: it has 1, and this run has 5"):
            script(w, seeds=(0, 5))
        return [resumed, some], [unbroken, [unbroken[3], unbroken[0]]]

    first = job(partial(script, crash=(2, 1)), folder=tmp_path)
    second = job(second_run, folder=tmp_path)
    assert_close(*values(second)[1], 0)
    assert (said(first[0]), said(second[0])) == ("", "s1 s2 r3 s4 s1 s1") and second[0].err == ""


@pytest.mark.slow
def test_an_interrupted_cell_resumes_with_its_learner_or_a_new_one_and_a_finished_one_trains_on():
    class Centred(Module):
        def __init__(self):
            self.register_buffer("centre", torch.zeros(3))

        def forward(self, pred, y):
            if torch.is_grad_enabled():
                self.centre.lerp_(pred.detach().mean(0), 0.3)
            return F.cross_entropy(pred - self.centre, y)

    def scenario(w):
        def make():
            return learner(w, dropout=0.1, train=17, valid=5, splitter=halves, loss_func=Centred())

        def cell(learn, folder, stop=None, lr=0.02):
            more_dropout = at("after_epoch", lambda x: setattr(x.model[2], "p", x.model[2].p + 0.1))
            interrupt = at("after_pred", throw(KeyboardInterrupt()), lambda x: (x.epoch, x.iter) == stop)
            learn.fine_tune(3, lr, cbs=[w.fd.CheckpointCallback(folder, 1), more_dropout, interrupt])
            return deepcopy(learn.model.state_dict())

        unbroken = cell(make(), "whole")
        results = []
        for folder in ("same", "new"):
            learn = make()
            with pytest.raises(KeyboardInterrupt):
                cell(learn, folder, stop=(1, 2))
            with pytest.raises(RuntimeError, match="the schedule of lr"):
                cell(learn, folder, lr=0.5)
            learn = learn if folder == "same" else make()
            results.append(cell(learn, folder))
        stage = partial((stopped := make()).fit, 2, cbs=w.fd.CheckpointCallback("edited", 1))
        with pytest.raises(KeyError), stopped.added_cbs(at("after_epoch", throw(KeyError(0)))):
            stage()
        stopped.loss_func.centre += tensor([1.0, 0, 0])
        with pytest.raises(RuntimeError, match="another experiment"):
            stage()
        assert not torch.equal(cell(learn, "new")["0.weight"], unbroken["0.weight"])
        return results, [unbroken] * 2

    [outcome] = job(scenario, 1)
    assert_close(*values([outcome])[0], 0)
    assert said(outcome) == "s1 r2 s1 r2" and outcome.err == ""


@pytest.mark.slow
def test_stages_in_separate_launches_belong_to_the_callers_run(tmp_path):
    source = """
from fastai.basics import *
from fastai.test_utils import synth_learner
from fastai_dist import *

def stage(learn):
    with learn.distrib_ctx():
        learn.fit(1, 0.05, cbs=CheckpointCallback("checkpoints"))
    return learn

set_seed(0)
learn = synth_learner()
for _ in range(2):
    learn = launch(stage, learn, nprocs=2)
    print("slope", learn.model.a.item())
"""
    (tmp_path / "train.py").write_text(source)
    first, second = (
        subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True) for _ in range(2)
    )
    slopes = re.findall("slope (.*)", first.stdout)
    assert len(set(slopes)) == 2 and "skipping" not in first.stdout, first.stderr
    assert re.findall("slope (.*)", second.stdout) == slopes, second.stderr
    assert re.findall(r"skipping fit (\d)", second.stdout) == ["1", "2"]
