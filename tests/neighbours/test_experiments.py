"""Optuna and wandb."""

import subprocess
from contextlib import suppress

import pytest
from fastai.vision.all import *

from tests.harness import ranks, same_as_one
from tests.learners import fitted, learner

pytestmark = pytest.mark.neighbours


def test_optuna(n):
    def scenario(w):
        import optuna

        once = (lambda func, *args: func(*args)) if w.is_oracle else w.fd.rank0_first

        def search(seed, choose):
            def objective(trial):
                lr = choose(trial.suggest_float, "lr", 1e-3, 0.1)
                return fitted(w, learner(w), 1, lr_max=lr)["log"][-1][1]

            study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
            study.optimize(objective, n_trials=3)
            return [trial.value for trial in study.trials]

        directly = lambda func, *args: func(*args)
        if not w.is_oracle:
            with pytest.raises(RuntimeError, match="disagree on the learning rate.*Optuna"):
                search(None, directly)
        return search(0, directly), search(w.rank, once)

    same_as_one(scenario, n, machines=1)


def test_wandb_logs_once_what_one_process_logs(n):
    def scenario(w):
        import fastai.callback.wandb
        import wandb
        from fastai.callback.wandb import WandbCallback

        if w.is_oracle:  # fastcore 2.3 breaks the callback, and only the ranks have our repairs
            vars(fastai.callback.wandb).update(init_args=lambda _: {}, ignore_exceptions=lambda: suppress(Exception))
        logged, callbacks = [], []
        if w.rank == 0:
            os.environ.update(WANDB_CONFIG_DIR=".", WANDB_CACHE_DIR=".", WANDB_DATA_DIR=".")
            wandb.init(dir=".")
            log = wandb.log
            wandb.log = lambda values, **options: (logged.append(values), log(values, **options))
            callbacks = [WandbCallback(log_preds=False)]
        result = fitted(w, learner(w), cbs=callbacks)
        wandb.finish()
        wandb.teardown()
        names = "epoch", "train_loss", "raw_loss", "lr_0", "valid_loss", "accuracy"
        logged = [{name: float(values[name]) for name in names if name in values} for values in logged]
        assert w.rank or len(list(filter(None, logged))) > 10
        return result, logged if w.is_oracle else w.fd.gather_objects(logged)[0]

    same_as_one(scenario, n, machines=1)


def test_with_nprocs_a_plain_wandb_log_logs_once_and_a_run_stays_in_the_caller():
    def scenario(w):
        import wandb

        os.environ.update(WANDB_CONFIG_DIR=".", WANDB_CACHE_DIR=".", WANDB_DATA_DIR=".")
        run = wandb.init(dir=".", config={"factor": 2})

        class Plain(Callback):
            def after_epoch(self):
                wandb.log({"plain": self.epoch * wandb.config.factor})

        class HoldsTheRun(Callback):
            def after_epoch(self):
                run.log({"own": self.epoch})

        fitted(w, learner(w), options={"nprocs": 2}, cbs=[Plain(), HoldsTheRun()])
        steps = run.step
        wandb.finish()
        wandb.teardown()
        return steps, len(list(Path("wandb").glob("offline-*")))

    assert ranks(scenario, 1) == [[4, 1]]


SCRIPT = """
import time
import timm, wandb
from fastai.vision.all import *
from fastai_dist import *

rows = list(zip(torch.randn(49, 5), torch.randint(3, (49,))))
learn = Learner(DataLoaders.from_dsets(rows, rows, bs=4, num_workers=0), nn.Linear(5, 3), loss_func=F.cross_entropy)
if process_state().is_main:
    wandb.init(dir=".")
with learn.distrib_ctx():
    learn.fit(1)
if process_state().is_main:
    time.sleep(5)  # the other rank has nothing left to do, and cleans up
    wandb.log({"plot": wandb.Image(np.zeros((8, 8, 3), "uint8"))})
    wandb.finish()
    print("logged")
"""


def test_wandb_keeps_its_temporary_folder_when_another_rank_ends(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    folders = {name: str(tmp_path) for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")}
    command = [sys.executable, "-m", "fastai_dist", "launch", "-n", "2", "--device", "cpu", "train.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, **folders}, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0 and "logged" in done.stdout, done.stderr
