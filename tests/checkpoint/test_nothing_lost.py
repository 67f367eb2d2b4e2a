"""Signals during validation, the files of callbacks, and disks that fail."""

import errno
import signal
import subprocess

import pytest
from fastai.vision.all import *

from tests.checkpoint.runs import new_run
from tests.harness import assert_close, job, ranks, values
from tests.learners import at, fitted, learner, report, throw


class Swap(Callback):
    """Validates with other weights than it trains, as an EMA does."""

    def before_validate(self):
        self.model[0].weight.data.mul_(2)

    def after_validate(self):
        self.model[0].weight.data.div_(2)


VALIDATIONS = {
    "free": (2, None, lambda: [GradientAccumulation(12)]),
    "alone": (1, None, lambda: [Swap(), ShortEpochCallback(0.5, short_valid=False)]),
    "lockstep": (3, "model", lambda: [Swap()]),
    "copied": (2, "optimizer", lambda: [Swap()]),
}


@pytest.mark.parametrize(
    "case", ["alone", *(pytest.param(c, marks=pytest.mark.slow) for c in ("free", "lockstep", "copied"))]
)
def test_a_signal_ends_validation_and_no_training_is_lost(tmp_path, case):
    count, shard, callbacks = VALIDATIONS[case]

    def scenario(w, signalled=False, folder="checkpoints"):
        def endless(learn):
            if w.on(1):
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.6)
            assert learn.iter < 8, "validation goes on"

        learn = learner(w, valid=130, dropout=0.3, norm=True)
        slow = at("after_pred", endless, lambda learn: signalled and learn.epoch == 1 and not learn.training)
        trained = set()
        note = at("after_step", lambda learn: trained.add(learn.epoch))
        fitted(w, learn, 3, {"shard": shard}, cbs=[w.fd.CheckpointCallback(folder, 1000), slow, note, *callbacks()])
        return report(learn), torch.rand(1), sorted(trained)

    stopped = job(partial(scenario, signalled=True), count, folder=tmp_path)
    assert [(o.code, o.err) for o in stopped] == [(128 + signal.SIGTERM, "")] * count
    for resumed, unbroken in ranks(lambda w: (scenario(w), scenario(w, folder="other")), count, folder=tmp_path):
        assert_close(resumed[:2], unbroken[:2], 0)
        assert resumed[2] == [2]


def test_the_best_model_and_the_header_of_the_log_survive_the_loss_of_the_machine():
    def scenario(w):
        def attempt(folder, stop=None):
            new_run()
            w.fd.rank0_first(shutil.rmtree, "models", ignore_errors=True)
            w.fd.rank0_first(Path("history.csv").unlink, missing_ok=True)
            learn = learner(w, cbs=CSVLogger())
            crash = at("before_batch", throw(KeyError(0)), lambda learn: learn.train_iter == stop)
            result = fitted(
                w, learn, 3, cbs=[w.fd.CheckpointCallback(folder, 2, 1), SaveModelCallback(min_delta=9), crash]
            )
            best = w.fd.rank0_first(torch.load, "models/model.pth")
            return result, best, list(w.fd.rank0_first(pd.read_csv, "history.csv").epoch)

        for stop in (3, 12, 17):
            with pytest.raises(KeyError):
                attempt("broken", stop)
        return attempt("broken"), attempt("broken"), attempt("whole"), sorted(os.listdir("broken"))

    resumed, skipped, unbroken, files = ranks(scenario)[0]
    assert_close([resumed, skipped], [unbroken, unbroken], 0)
    assert unbroken[2] == [0, 1, 2] and [Path(name).suffix for name in files] == [".best1", ".pt"]


@pytest.mark.parametrize("shard", [None, pytest.param("optimizer", marks=pytest.mark.slow)])
def test_a_write_that_fails_on_one_rank_is_raised_on_all_and_the_last_checkpoint_stays(shard):
    def scenario(w):
        from fastai_dist.checkpoint.files import storage

        class FullDisk(io.BytesIO):
            def write(self, data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        original = storage.ChecksumWriter

        def fill_disk(learn):
            while not list(Path("checkpoints").glob("fit*.pt")):
                time.sleep(0.01)
            if w.on(1 if shard else 0):
                storage.ChecksumWriter = lambda file, checksum: original(FullDisk(), checksum)

        cbs = [w.fd.CheckpointCallback("checkpoints", 4, keep=1), at("before_epoch", fill_disk, lambda x: x.epoch)]
        with pytest.raises(OSError, match="written to .*checkpoints .its disk is full") as raised:
            fitted(w, learner(w), 3, {"shard": shard}, cbs=cbs)
        assert raised.value.errno == errno.ENOSPC
        storage.ChecksumWriter = original
        return fitted(w, learner(w), 3, {"shard": shard}, cbs=cbs[:1])

    outcomes = job(scenario)
    values(outcomes)
    assert "after step 4," in outcomes[0].out and outcomes[0].err == ""


def test_a_folder_that_cannot_be_written_is_refused_before_training():
    def scenario(w):
        Path("file").touch()
        with pytest.raises(OSError, match="No checkpoint can be written to .*file/checkpoints"):
            fitted(
                w, learner(w), cbs=[w.fd.CheckpointCallback("file/checkpoints"), at("before_fit", throw(KeyError()))]
            )

    ranks(scenario)


@pytest.mark.system
def test_a_disk_that_is_full_or_read_only(tmp_path):
    def scenario(w):
        import ctypes

        assert ctypes.CDLL(None).unshare(0x20000) == 0  # a mount namespace of this process's own
        subprocess.run(
            "mount --make-rprivate / && mkdir d && mount -t tmpfs -o size=1m tmpfs d", shell=True, check=True
        )
        wide = lambda: nn.Sequential(nn.Linear(5, 50_000), nn.Linear(50_000, 3))
        with pytest.raises(OSError, match=r"written to .*d/big \(its disk is full\)"):
            fitted(w, learner(w, model=wide), cbs=w.fd.CheckpointCallback("d/big"))
        assert os.listdir("d/big") == []
        trained = fitted(w, learner(w), cbs=w.fd.CheckpointCallback("d/small"))
        subprocess.run(["mount", "-o", "remount,ro", "d"], check=True)
        with pytest.raises(OSError, match="Read-only file system"):
            fitted(w, learner(w), cbs=[w.fd.CheckpointCallback("d/new"), at("before_fit", throw(KeyError()))])
        new_run()
        return trained, fitted(w, learner(w), cbs=w.fd.CheckpointCallback("d/small"))

    assert_close(*ranks(scenario, 1)[0], 0)
