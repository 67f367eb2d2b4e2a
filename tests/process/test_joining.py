"""Ranks that cannot meet give up, and say what they waited for."""

import socket
import threading
from contextlib import suppress

import pytest

from tests.harness import Processes, job
from tests.ports import free_port

pytestmark = pytest.mark.slow  # ranks always get ten seconds to start


def joins(w):
    import fastai_dist  # noqa: F401


def test_a_rank_that_never_comes_is_named():
    def alone(rank):
        env = dict(RANK=rank, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), FASTAI_DIST_TIMEOUT=1)
        return Processes(joins, env=env, imports=False)

    for absent, processes in {1: alone(0), 0: alone(1)}.items():
        [outcome] = processes.wait(60)
        assert outcome.code == 1 and f"s for rank {absent}" in outcome.err.splitlines()[-1]


def hang_up(listener):
    with suppress(OSError):
        while True:
            listener.accept()[0].close()


@pytest.mark.parametrize("program", [hang_up, lambda listener: None], ids=["hangs up", "is silent"])
def test_all_ranks_end_if_another_program_has_the_port(program):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=program, args=[listener], daemon=True).start()
        port = listener.getsockname()[1]
        first, *others = job(joins, 3, limit=60, imports=False, env=dict(MASTER_PORT=port, FASTAI_DIST_TIMEOUT=1))
        listener.shutdown(socket.SHUT_RDWR)
    assert first.code == 1 and f"Cannot listen at 127.0.0.1:{port}" in first.err
    for other in others:
        assert other.code == 1 and f"127.0.0.1:{port}, a port that another program may have," in other.err
