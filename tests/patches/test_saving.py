"""Files are whole, current and ordinary."""

import resource
import signal

import pytest
from fastai.vision.all import *

from tests.harness import assert_close, job, oracle, ranks, same_as_one
from tests.learners import at, fitted, learner, points


@pytest.mark.parametrize("inside", [False, True])
def test_save_then_load_never_reads_a_missing_or_older_file(n, inside):
    def scenario(w):
        learn, read = learner(w), []
        with w.ctx(learn) if inside else ContextManagers([]):
            for version in range(12):
                learn.model[0].bias.data.fill_(version if w.rank == 0 else -1)
                time.sleep(0.03 * (w.rank == version // 4))  # each rank is the slow one for a while
                learn.save("model")
                learn.load("model", with_opt=False)
                read.append(int(learn.model[0].bias[0]))
        return read

    assert ranks(scenario, n) == [list(range(12))] * n


@pytest.mark.parametrize("machines", [1, 2])
def test_ranks_without_a_shared_disk_load_what_rank_0_saved(machines):
    def scenario(w):
        os.mkdir(f"disk{w.rank}")
        os.chdir(f"disk{w.rank}")
        learn = learner(w, lr=0.5)
        with w.ctx(learn):
            learn.lr_find(num_it=30, show_plot=False, suggest_funcs=None)
        return fitted(w, learn, 4, cbs=SaveModelCallback())

    same_as_one(scenario, 2, 1e-4, machines=machines)


def exportable(w):
    sets = Datasets(points(49), [ItemGetter(0), ItemGetter(1)], splits=[list(range(40)), list(range(40, 49))])
    return learner(w, dls=lambda: sets.dataloaders(bs=w.bs(4), num_workers=0))


def test_rank_0_alone_can_save_load_and_load_a_learner():
    def scenario(w):
        learn = exportable(w)
        fitted(w, learn)
        if w.rank == 0:
            learn.save("model")
            learn.load("model")
            learn.export()
            load_learner("export.pkl").predict(points(1)[0])
        w.fd.process_state().barrier()
        learn.export("again.pkl")
        return load_learner("again.pkl").model.state_dict()

    assert_close(*ranks(scenario), 0)


@pytest.mark.parametrize("machines", [1, 2])
def test_an_export_from_anywhere_predicts_without_us_and_the_fit_goes_on(tmp_path, machines):
    def scenario(w):
        learn = exportable(w)
        middle = at("after_step", lambda learn: learn.export("middle.pkl"), lambda learn: learn.train_iter == 2)
        with w.ctx(learn):
            extra = [] if w.is_oracle else [middle, CSVLogger(), w.fd.CheckpointCallback("checkpoints")]
            learn.fit_one_cycle(2, cbs=extra)
            w.is_oracle or learn.export("inside.pkl")
            learn.fit(1)
        learn.export("after.pkl")
        return learn.model.state_dict(), learn.predict(points(1)[0])[2]

    def elsewhere(w):
        sys.modules["fastai_dist"] = None  # importing it fails
        predictions = {
            name: load_learner(f"{name}.pkl").predict(points(1)[0])[2] for name in ("middle", "inside", "after")
        }
        del sys.modules["fastai_dist"]
        return predictions

    expected = same_as_one(scenario, 2, folder=tmp_path, machines=machines)
    assert_close(oracle(elsewhere, folder=tmp_path)["after"], expected[1])


@pytest.mark.gpu(cards=2)
def test_a_learner_loaded_with_cpu_false_predicts_on_each_ranks_own_card():
    def scenario(w):
        exportable(w).export()
        learn = load_learner("export.pkl", cpu=False)
        predictions, _ = learn.get_preds(dl=learn.dls.test_dl(points(5)))
        return predictions, str(learn.model[0].weight.device), str(load_learner("export.pkl").dls.device)

    first, second = ranks(scenario, gpus=True)
    assert (first[1:], second[1:]) == (["cuda:0", "cpu"], ["cuda:1", "cpu"])
    assert_close(first[0], second[0])


@pytest.mark.parametrize("method", ["save", "export"])
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_while_writing_leaves_the_older_file_whole(tmp_path, method, fault):
    file = tmp_path / ("models/file.pth" if method == "save" else "file")

    def scenario(w):
        learn = exportable(w)
        getattr(learn, method)("file")
        (tmp_path / "copy").write_bytes(file.read_bytes())
        learn.model[0].bias.data.zero_()
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "kill" else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size // 2, -1))
        getattr(learn, method)("file")

    assert job(scenario, 1, folder=tmp_path)[0].code == (-signal.SIGXFSZ if fault == "kill" else 1)
    assert file.read_bytes() == (tmp_path / "copy").read_bytes()
    assert fault == "kill" or not list(file.parent.glob(".*"))


@pytest.mark.slow
def test_a_compiled_model_trains_and_saves_under_its_ordinary_names():
    def scenario(w):
        learn = learner(w, train=48, norm=True)
        if not w.is_oracle:
            learn.model = torch.compile(learn.model, backend="aot_eager")
        with w.ctx(learn):
            learn.fit(1)
            learn.save("model", with_opt=False)
            learn.load("model", with_opt=False)
        return torch.load("models/model.pth"), learn.recorder.values

    same_as_one(scenario, 2)
