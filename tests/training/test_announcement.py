"""The first fit of a job says what is training."""

from fastai.vision.all import *

from tests.harness import job, values
from tests.learners import learner, points


def test_the_first_fit_that_logs_says_it_once():
    def scenario(w):
        learn = learner(w, train=12, cbs=CSVLogger())
        with learn.distrib_ctx():
            learn.validate()
            with learn.no_logging():
                learn.fit(1)
            print("so far, nothing")
            learn.fit(1)
            history = Path("history.csv").read_text()
            learn.fit(1)
        return history

    outcomes = job(scenario, 3, machines=2)
    before, after = outcomes[0].out.split("so far, nothing\n")
    assert after.startswith("fastai_dist: 3 ranks on 2 machines, cpu; batch size 4 per rank, 12 global\n")
    assert "".join(o.out for o in outcomes).count("fastai_dist:") == 1
    assert "fastai_dist" not in before + values(outcomes)[0]


def test_the_batch_sizes_of_other_loaders_and_a_logger_for_numbers_only(capsys):
    from fastai_dist.training.announcement import _batch_sizes, log

    data = torch.utils.data
    presharded = DataLoader(points(9), bs=4)
    presharded.presharded = True
    assert _batch_sizes(DataLoader(points(9), bs=8), 3, True) == "batch size 2 or 3 per rank, 8 global"
    assert _batch_sizes(data.DataLoader(points(9), 4), 2, False) == "batch size 4 per rank, 8 global"
    assert _batch_sizes(DataLoader(points(9), bs=4), 2, False, (3, 1)) == "batch sizes [6, 2] by rank, 8 global"
    assert _batch_sizes(presharded, 2, False) == "batch size 4 per rank, 8 global"
    assert "whole batches" in _batch_sizes(data.DataLoader(points(9), batch_sampler=[[0], [1, 2]]), 2, False)

    log(SimpleNamespace(cbs=[], logger=lambda row: f"{row[1]:.3f}"), "a line")
    assert capsys.readouterr().out == "a line\n"
