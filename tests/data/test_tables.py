"""A table is read many batches at a time, and gives the batches that fastai reads one by one."""

from fastai.tabular.all import *

from tests.applications import ratings, tabular
from tests.harness import ranks, same_as_one
from tests.learners import at, fitted, learner


def test_an_epoch_that_takes_several_reads_gives_one_process_s_answer(n):
    def scenario(w):
        if tables := sys.modules.get("fastai_dist.data.tables"):
            tables._CELLS_AHEAD = 300  # a few batches
        set_seed(0)
        learn = tabular(w.bs(4), opt_func=SGD)
        trained = fitted(w, learn)
        unlabelled = learn.dls.test_dl(ratings()[:49].drop(columns="good"))
        with w.ctx(learn):
            return trained, learn.get_preds(dl=unlabelled, with_input=True)

    same_as_one(scenario, n)


def test_a_table_is_not_read_ahead_of_a_callback_that_could_change_it():
    def scenario(w):
        learn = tabular(4)
        take, reads = pd.DataFrame.take, []

        def counted(frame, indices, axis=0, **kwargs):
            reads.append(axis == 0)
            return take(frame, indices, axis, **kwargs)

        def count_reads(*cbs):
            reads.clear()
            with w.ctx(learn, checks=False):
                learn.validate(0, cbs=cbs)
            return sum(reads)

        pd.DataFrame.take = counted
        return count_reads(), count_reads(at("after_batch", noop))

    assert ranks(scenario) == [[1, 10]] * 2


def test_a_tabular_loader_may_have_a_dataset_of_another_kind():
    def scenario(w):
        def read(rows):
            return tensor(rows[["size"]]).float(), tensor(rows[["size"]] * 2).float()

        def dls():
            return DataLoaders(*(TabDataLoader(ratings(), w.bs(4), after_batch=read) for _ in range(2)))

        return fitted(w, learner(w, dls=dls, model=lambda: nn.Linear(1, 1), loss_func=MSELossFlat(), metrics=[]), 1)

    same_as_one(scenario, 2)
