"""Starting real jobs, and making sure that none outlives its test."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
CLI = [sys.executable, "-m", "fastai_dist"]
LIMIT = 180  # seconds; only a hang comes near it


def write(path: Path, source: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip(), encoding="utf-8")
    return path


def notebook(*cells: str | dict, **metadata) -> dict:
    """Strings become code cells."""
    full = [code(cell) if isinstance(cell, str) else cell for cell in cells]
    return {"cells": full, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4}


def code(source: str, *tags: str) -> dict:
    source = textwrap.dedent(source).strip()
    return {"cell_type": "code", "source": source, "metadata": {"tags": tags}, "outputs": [], "execution_count": None}


def write_notebook(path: Path, *cells: str | dict) -> Path:
    path.write_text(json.dumps(notebook(*cells)))
    return path


def wait_for(condition: Callable[[], object], limit: float = LIMIT) -> None:
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


class Job:
    """A command whose output goes to files, and whose descendants carry a mark by which they can be found."""

    def __init__(self, command: list, folder: Path, env: dict | None = None, stdout: int | None = None) -> None:
        self.mark = uuid.uuid4().hex
        self._out, self._err = folder / f".{self.mark}.out", folder / f".{self.mark}.err"
        base = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        base.update(PYTHONPATH=str(ROOT), GLOO_SOCKET_IFNAME="lo", FASTAI_DIST_DEVICE="cpu", TEST_JOB=self.mark)
        base.update(PYTHONWARNINGS="ignore::FutureWarning")  # fastai's import raises one of torch's
        env = {name: value for name, value in {**base, **(env or {})}.items() if value is not None}
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=stdout or out, stderr=err
            )

    @property
    def out(self) -> str:
        return self._out.read_bytes().decode()

    @property
    def err(self) -> str:
        return self._err.read_bytes().decode()

    @property
    def lines(self) -> list[str]:
        return self.out.splitlines()

    def said(self, word: str) -> list:
        """The values of the lines that are `word` and then JSON, sorted."""
        found = [line.partition(f"{word} ")[2] for line in self.lines if line.startswith(f"{word} ")]
        return [json.loads(text) for text in sorted(found)]

    def wait_until(self, condition: Callable[[], object]) -> None:
        wait_for(lambda: condition() or self.process.poll() is not None)
        assert condition(), self.err

    def wait_until_said(self, word: str, times: int) -> list:
        self.wait_until(lambda: len(self.said(word)) >= times)
        return self.said(word)

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_JOB") == self.mark:
                    found.append(process)
        return found

    def ends(self, code: int | None = 0) -> "Job":
        """Wait, and check the exit code (None: any but 0) and that nothing is left running."""
        actual = self.process.wait(LIMIT)
        assert actual == code or (code is None and actual != 0), f"exit code {actual}\n{self.out}\n{self.err}"
        wait_for(lambda: not self.processes(), 20)
        return self

    def send_to_all(self, number: int) -> None:
        """Signal every process, as a scheduler does."""
        for process in self.processes():
            with suppress(psutil.Error):
                process.send_signal(number)

    def kill(self) -> None:
        self.send_to_all(signal.SIGKILL)
        self.process.wait()


class Jobs:
    """Starts jobs in one folder, and kills what is left of them on leaving."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._started = folder, []

    def start(self, *command, folder: Path | None = None, **options) -> Job:
        self._started.append(Job(list(command), folder or self.folder, **options))
        return self._started[-1]

    def launch(self, *arguments, **options) -> Job:
        return self.start(*CLI, "launch", *arguments, **options)

    def __enter__(self) -> "Jobs":
        return self

    def __exit__(self, *_) -> None:
        for job in self._started:
            job.kill()
