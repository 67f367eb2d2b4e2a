"""What the caller shows of a worker's output, and of its death."""

import os
import signal
import subprocess

import pytest

from fastai_dist.live.output import WorkerOutput
from fastai_dist.live.pool import Worker


@pytest.fixture
def pipes():
    stdout, stderr = os.pipe(), os.pipe()
    yield stdout, stderr
    for descriptor in (*stdout, *stderr):
        os.close(descriptor)


@pytest.mark.parametrize(
    ("mode", "out", "err", "hidden"),
    [
        ("show", "a row\r\ndone\n", "oh\n", []),
        ("label", "[rank 2] a row\r\n[rank 2] done\n", "[rank 2] oh\n", []),
        ("hide", "", "", ["a row", "done", "oh"]),
    ],
)
def test_lines_arrive_whole_however_they_are_cut(capsys, pipes, mode, out, err, hidden):
    stdout, stderr = pipes
    output = WorkerOutput(2, stdout[0], stderr[0])
    output.mode = mode
    for pipe, piece in [(stdout, b"a row\r"), (stdout, b"\n\r10%\rdo"), (stdout, b"ne\n"), (stderr, b"oh\n")]:
        os.write(pipe[1], piece)
        output.read()
    assert tuple(capsys.readouterr()) == (out, err) and list(output.hidden_lines) == hidden


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="needs real-time signals")
def test_a_worker_that_is_killed_by_a_signal_without_a_name_is_reported(monkeypatch):
    popen = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda command, **options: popen(["sleep", "60"], **options))
    worker = Worker(1)
    try:
        worker.process.send_signal(signal.SIGRTMIN + 1)
        assert worker.describe_death() == f"The worker of rank 1 was killed by signal {signal.SIGRTMIN + 1}."
    finally:
        worker.close()
