"""Nothing that a rank did not sign is unpickled. Here a test's own rank plays the stranger, in its own job."""

import contextlib
import pickle
import socket
import tempfile

import psutil
import pytest
import torch.distributed as dist
from fastai.vision.all import *

from fastai_dist.network.signing import BadSignature, Signer
from tests.faults import LIMIT, own_job, until
from tests.harness import Processes, ranks, values
from tests.learners import fitted, learner
from tests.ports import free_port

SECRET = {"FASTAI_DIST_SECRET": "only the ranks know this"}


class Marker:
    """Unpickling it makes the folder `unpickled`."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_a_signature_holds_for_one_secret_scope_and_context(monkeypatch):
    monkeypatch.setenv("FASTAI_DIST_SECRET", "one")
    signer = Signer("job")
    signed = signer.sign(b"message", "key")
    assert signer.verified(signed, "key") == b"message" == Signer().verified(Signer().sign(b"message", "key"), "key")
    refused = [(signer, signed + b"!", "key"), (signer, b"", "key"), (signer, signed, "other key")]
    refused.append((Signer("other job"), signed, "key"))
    for secret, trusts in (("two", "0"), ("", "0"), ("", "1")):
        monkeypatch.setenv("FASTAI_DIST_SECRET", secret)
        monkeypatch.setenv("FASTAI_DIST_TRUST_NETWORK", trusts)
        refused.append((Signer("job"), signed, "key"))
    for reader, message, context in refused:
        with pytest.raises(BadSignature):
            reader.verified(message, context)
    monkeypatch.setenv("FASTAI_DIST_SECRET", "one\r\n")
    assert Signer("job").verified(signed, "key") == b"message"


def test_no_module_but_the_signed_store_both_reads_the_store_and_unpickles():
    package = Path(__file__).parents[2] / "fastai_dist"
    sources = {file.relative_to(package).as_posix(): file.read_text() for file in package.rglob("*.py")}
    readers = {name for name, text in sources.items() if re.search(r"(?<!signed_)store\.(multi_)?get\(", text)}
    unpicklers = {name for name, text in sources.items() if re.search(r"(pickle|pickling|torch)\.loads?\(", text)}
    assert readers & unpicklers == {"network/signed_store.py"}


def test_no_forged_or_replayed_message_is_unpickled(tmp_path):
    def scenario(w):
        from fastai_dist.network.signing import Signer
        from fastai_dist.process.collectives import collectives_of

        own = own_job()
        payload = pickle.dumps(Marker())
        unsigned = bytes(32) + payload
        refusals = []

        def refused(read, forge):
            """Rank 0 reads, and rank 1 forges what it should have sent."""
            if w.rank:
                forge()
            else:
                with pytest.raises(RuntimeError, match="not signed") as refusal:
                    read()
                refusals.append(type(refusal.value).__name__)
            dist.barrier()

        def in_store(signed):
            own.sequence_number += 1
            key = f"{own.sequence_number}/1"
            own.store.set(key, signed(key))

        barrier = w.fd.process_state().barrier
        refused(barrier, lambda: in_store(lambda key: unsigned))
        refused(barrier, lambda: in_store(lambda key: own.signer.sign(payload, "1/1")))  # under another key
        refused(barrier, lambda: in_store(lambda key: Signer("another job").sign(payload, key)))

        def swap_large_value():
            broadcast = own._broadcast_bytes
            own._broadcast_bytes = lambda data, *args: broadcast(payload.ljust(len(data)), *args)
            own.all_gather_object("large", bytes(1 << 18))

        refused(lambda: own.all_gather_object("large"), swap_large_value)
        step = collectives_of(own)
        refused(lambda: step.all_gather_object("poll", 0), lambda: step._all_gather_bytes("poll", unsigned))

        def to_torch():
            for tensor in (torch.tensor([len(unsigned)]), torch.tensor(list(unsigned), dtype=torch.uint8)):
                dist.broadcast(tensor, 1)

        refused(lambda: dist.broadcast_object_list([None], 1), to_torch)
        genuine = [None, None]
        dist.all_gather_object(genuine, w.rank)
        return refusals, genuine, step.all_gather_object("sizes", bytes(range(256)) * 9 * w.rank)

    first, _ = ranks(scenario, folder=tmp_path, env=SECRET, machines=2)
    assert first == [["BadSignature"] * 6, [0, 1], [b"", bytes(range(256)) * 9]]
    assert not (tmp_path / "unpickled").exists()


def test_the_file_server_reads_no_forged_request_and_a_forged_chunk_is_not_loaded(tmp_path):
    def scenario(w):
        store = own_job().store
        unsigned = bytes(32) + pickle.dumps(Marker())
        os.mkdir(f"disk{w.rank}")
        os.chdir(f"disk{w.rank}")
        learn = learner(w)
        learn.save("model")
        if w.rank == 1:
            store.set(f"wanted/{store.add('wanted', 1)}", unsigned)
        learn.load("model")  # the server has gone on to the next request
        w.fd.process_state().barrier()
        if w.rank == 0:
            signed_store = own_job().signed_store
            post = signed_store.set
            signed_store.set = lambda key, value: store.set(key, unsigned) if "chunk" in key else post(key, value)
        with pytest.raises(RuntimeError, match="not signed") if w.rank else contextlib.nullcontext():
            learn.load("model")

    ranks(scenario, folder=tmp_path, env=SECRET, machines=2)
    assert not list(tmp_path.rglob("unpickled"))


def test_a_rank_with_another_secret_is_refused_in_a_line_that_rank_0_logs_as_it_goes_on_waiting(tmp_path):
    place = dict(WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())

    def scenario(w):
        try:
            import fastai_dist
        except SystemExit as stop:
            print(stop.code, file=sys.stderr)  # as the interpreter does
            sys.exit(1)
        return fastai_dist.gather_objects(int(os.environ["RANK"]))

    def start(rank, user, **env):
        return Processes(scenario, env=dict(place, RANK=rank, XDG_CONFIG_HOME=tmp_path / user, **env), imports=False)

    first = start(0, "owner")
    try:
        for strangers in (start(1, "stranger"), start(1, "stranger", FASTAI_DIST_TRUST_NETWORK=1)):
            [refused] = strangers.wait(LIMIT)
            assert refused.code == 1 and refused.err.count("\n") == 1 and "has another secret. Copy" in refused.err
        assert until(lambda: first.text(0, ".err"))
        outcomes = start(1, "owner").wait(LIMIT) + first.wait(LIMIT)
    finally:
        first.kill()
    assert values(outcomes) == [[0, 1]] * 2
    assert outcomes[1].err == refused.err.replace("/stranger/", "/owner/")
    assert not any(file.read_text().strip() in refused.err for file in tmp_path.rglob("secret"))


def test_the_ranks_of_one_machine_share_a_secret_though_the_home_cannot_be_written(tmp_path):
    def scenario(w):
        tempfile.tempdir = str(tmp_path)
        from fastai_dist import gather_objects
        from fastai_dist.network.secret import job_secret

        return gather_objects(len(job_secret()))

    assert ranks(scenario, 3, env={"XDG_CONFIG_HOME": "/proc/home"}, imports=False) == [[64] * 3] * 3


def test_stray_and_silent_clients_on_a_ranks_ports_block_nothing():
    def scenario(w):
        learn = learner(w, norm=True)
        fitted(w, learn, 1)
        listeners = [c.laddr for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_LISTEN]
        clients = []
        for address in listeners:
            for text in (b"", b"\r\n", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"):
                clients.append(socket.create_connection(address))
                clients[-1].sendall(text)
        w.fd.teardown_distrib()
        fitted(w, learn, 1)
        return len(listeners)

    assert all(ranks(scenario, env=SECRET, machines=2, limit=LIMIT))
