"""Object stores that fail for a while, odd URLs, and intact files that cannot be read."""

import pytest
from fastai.vision.all import *
from fsspec import register_implementation
from fsspec.implementations.memory import MemoryFileSystem

from tests.checkpoint.runs import new_run
from tests.harness import assert_close, job, values
from tests.learners import at, fitted, learner


def flaky_store():
    class Flaky(MemoryFileSystem):
        """Answers 503 to the calls for which `refuses(call, path)` is true."""

        protocol = "flaky"
        refuses = staticmethod(lambda call, path: False)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("flaky://"))

        def _ask(self, call, path):
            if Flaky.refuses(call, path):
                raise ConnectionError("503 Service Unavailable")

        def _open(self, path, mode="rb", **kwargs):
            self._ask(mode, path)
            return super()._open(path, mode, **kwargs)

        def rm_file(self, path):
            self._ask("delete", path)
            return super().rm_file(path)

    register_implementation("flaky", Flaky)
    return Flaky


def test_training_outlasts_a_store_that_fails_for_a_while_and_ends_on_one_that_stays_down():
    def scenario(w):
        from fastai_dist.checkpoint.files import retrying, writing

        store = flaky_store()

        def fit(name, refuses):
            new_run()
            store.refuses = refuses
            learn = fit.learn = learner(w, train=24, valid=4)
            return fitted(w, learn, 2, cbs=w.fd.CheckpointCallback(f"flaky://bucket/{name}=[200,100]", 2))

        def once(call):
            left = [True]
            return lambda asked, path: (
                asked == call and ".pt" in path and fit.learn.train_iter > 11 and left and left.pop()
            )

        expected = fit("calm", lambda call, path: False)
        fit("last", once("wb"))
        fit("undeleted", lambda call, path: call == "delete" and path.endswith(".pt"))
        with pytest.warns(UserWarning, match="503 Service Unavailable.*Training goes on") as warned:
            fit("outage", lambda call, path: call == "wb" and ".pt" in path and fit.learn.train_iter < 9)
        assert len(warned) == 1
        loaded = [fit(name, lambda call, path: False) for name in ("last", "undeleted", "outage")]
        retrying.PATIENCE_SECONDS = 0.5
        for writing.OUTAGE_SECONDS, steps in ((900, 12), (0, 6)):
            with pytest.raises(OSError, match="No checkpoint can be written.*503"), pytest.warns(UserWarning):
                fit(f"down{steps}", lambda call, path: call == "wb" and ".pt" in path)
            assert fit.learn.train_iter == steps
        return loaded, [expected] * 3

    [outcome] = job(scenario, 1)
    assert_close(*values([outcome])[0], 0)
    assert outcome.out.count("skipping fit 1") == 3


def test_an_intact_file_is_never_called_damaged_or_deleted():
    def scenario(w):
        def fit():
            new_run()
            return fitted(w, learner(w, train=8, valid=4), cbs=w.fd.CheckpointCallback("checkpoints"))["weights"]

        def load_unless(is_refused):
            def refusing(*args, **kwargs):
                if is_refused(kwargs):
                    raise RuntimeError("unable to mmap 1000 bytes: Cannot allocate memory (12)")
                return load(*args, **kwargs)

            return refusing

        trained, load, files = fit(), torch.load, sorted(Path("checkpoints").iterdir())
        torch.load = load_unless(lambda options: options.get("mmap"))
        assert_close(fit(), trained, 0)
        torch.load = load_unless(lambda options: True)
        with pytest.raises(RuntimeError, match="is intact, but.*ulimit -v"):
            fit()
        torch.load = load
        torch.save({key: value for key, value in load(files[-1]).items() if key in ("format", "weights")}, files[-1])
        with pytest.raises(RuntimeError, match=f"{files[-1].name} is no whole checkpoint"):
            fit()
        assert sorted(Path("checkpoints").iterdir()) == files
        return learner(w, seed=1).load_checkpoint("checkpoints").model.state_dict(), trained

    [outcome] = job(scenario, 1)
    assert_close(*values([outcome])[0], 0)
    assert outcome.err == ""


def test_a_bucket_that_is_mounted_without_renaming_or_deleting_takes_checkpoints():
    def scenario(w):
        def refuse(number):
            def call(*args, **kwargs):
                raise OSError(number, os.strerror(number))

            return call

        def fit(stop=None):
            learn = learner(w, train=8, valid=4)
            crash = at("before_epoch", lambda _: 1 / 0, lambda learn: learn.epoch == stop)
            return fitted(w, learn, 4, cbs=[w.fd.CheckpointCallback("checkpoints"), SaveModelCallback(), crash])

        import errno

        os.replace, os.unlink, os.remove = refuse(errno.ENOSYS), refuse(errno.EPERM), refuse(errno.EPERM)
        with pytest.raises(ZeroDivisionError):
            fit(3)
        fit()

    [outcome] = job(scenario, 1)
    values([outcome])
    assert "resuming fit 1 in epoch 3" in outcome.out and "Old checkpoints cannot be deleted" in outcome.err
