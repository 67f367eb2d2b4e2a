"""Checkpoints at fsspec URLs: in memory, and on an S3 server that the test starts on loopback."""

import signal
import socket
import subprocess

import fsspec
import pytest
from fastai.vision.all import *

from tests.harness import assert_close, job, ranks, values
from tests.learners import at, fitted, learner, throw
from tests.ports import free_port


def test_a_url_is_no_local_folder():
    def scenario(w):
        def attempt(url, stop=None):
            crash = at("before_batch", throw(KeyError(0)), lambda learn: learn.train_iter == stop)
            return fitted(w, learner(w), cbs=[w.fd.CheckpointCallback(url, 2), crash])

        with pytest.raises(KeyError):
            attempt("memory://bucket/run", 9)
        resumed, unbroken = attempt("memory://bucket/run/"), attempt(f"file://{os.getcwd()}/local")
        with pytest.raises(RuntimeError, match="needs a disk that all machines share"):
            fitted(w, learner(w), 1, {"shard": "optimizer"}, cbs=w.fd.CheckpointCallback("memory://bucket/shards"))
        return resumed, unbroken, os.listdir(), len(fsspec.filesystem("memory").find("bucket"))

    outcomes = job(scenario)
    resumed, unbroken, local, stored = values(outcomes)[0]
    assert_close(resumed, unbroken, 0)
    assert (local, stored) == (["local"], 2) and "after step 8, from memory://bucket/run/fit1" in outcomes[0].out


def test_a_bad_url_is_refused_at_once_in_one_line(monkeypatch):
    from fastai_dist import CheckpointCallback

    monkeypatch.setitem(sys.modules, "gcsfs", None)  # as if it were not installed
    with pytest.raises(ImportError, match=r"^There is no driver for gs:// URLs: [^\n]*gcsfs[^\n]*$"):
        CheckpointCallback("gs://bucket/run")
    with pytest.raises(ValueError, match="not known: s4"):
        CheckpointCallback("s4://bucket/run")
    with pytest.raises(ValueError, match="Give a URL as a str"):
        CheckpointCallback(Path("s3://bucket/run"))


def test_messages_leave_out_the_password_of_a_url():
    from fastai_dist.checkpoint.files.storage import Storage

    assert str(Storage("memory://me:s3cr@t@host:22/run")) == "memory://me:***@host:22/run"


@pytest.fixture
def s3(tmp_path):
    """The options for moto's server, and the variables that keep a client from looking for other credentials."""
    port = free_port()
    env = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": os.devnull, "NO_PROXY": "127.0.0.1"}
    env.update(AWS_SHARED_CREDENTIALS_FILE=os.devnull, no_proxy="127.0.0.1")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with (tmp_path / "server.log").open("w") as log:
        server = subprocess.Popen(command, env={**os.environ, **env}, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert server.poll() is None and time.monotonic() < deadline, (tmp_path / "server.log").read_text()
            time.sleep(0.1)
        yield {"key": "dummy", "secret": "dummy", "endpoint_url": f"http://127.0.0.1:{port}"}, env
    finally:
        server.kill()
        server.wait()


@pytest.mark.system
def test_on_s3_a_cut_off_upload_loses_nothing_and_shards_resume_on_other_ranks(s3):
    options, env = s3

    def model():
        layers = nn.Sequential(nn.Linear(5, 60_001), nn.AdaptiveAvgPool1d(3), nn.Linear(3, 3))
        layers[0].requires_grad_(False)
        return layers

    def attempt(w, url="s3://bucket/run", shard=None, cut_off_at=None):
        from fastai_dist.checkpoint.files.storage import ChecksumWriter

        def cut_off(learn):
            write = ChecksumWriter.write

            def write_some(self, data):
                if self.tell() > 1000:
                    self._file.close()  # the worst case: the store takes what has come for a whole object
                    os.kill(os.getpid(), signal.SIGKILL)
                return write(self, data)

            while not fsspec.filesystem("s3", use_listings_cache=False, **options).glob(f"{url}/fit1-000001.*.pt"):
                time.sleep(0.05)
            ChecksumWriter.write = write_some

        cbs = [w.fd.CheckpointCallback(url, 4, storage_options=options), SaveModelCallback()]
        cbs.append(at("before_batch", cut_off, lambda learn: learn.train_iter == cut_off_at and w.on(0)))
        return fitted(w, learner(w, bs=12, model=model), 3, {"shard": shard, "split_batches": True}, cbs=cbs)

    def prepare(w):
        with pytest.raises(OSError, match="No checkpoint can be written to s3://bucket/run"):
            attempt(w)
        fsspec.filesystem("s3", **options).mkdir("bucket")
        return attempt(w, "local")

    def finish(w):
        result = attempt(w, shard="model")
        loaded = learner(w, model=model, seed=1).load_checkpoint("s3://bucket/run", storage_options=options)
        names = fsspec.filesystem("s3", use_listings_cache=False, **options).ls("bucket/run")
        return result, loaded.model.state_dict(), [Path(name).name for name in names if "-lock." not in name]

    [unbroken] = ranks(prepare, 1, env=env)
    assert job(partial(attempt, cut_off_at=6), 1, env=env)[0].code == -signal.SIGKILL
    cut_shards = job(partial(attempt, shard="optimizer", cut_off_at=9), 2, env=env)
    assert cut_shards[0].code == -signal.SIGKILL and "after step 4," in cut_shards[0].out
    outcomes = job(finish, 3, env=env)
    assert "resuming fit 1" in outcomes[0].out and outcomes[0].err == ""
    result, loaded, names = values(outcomes)[0]
    assert_close([result, loaded], [unbroken, unbroken["weights"]])
    assert sorted(Path(name).suffix for name in names if ".best" not in name) == [
        ".frozen",
        *[".pt"] * 2,
        *[".shards"] * 2,
    ]
