"""The process that the user started. It only passes signals on, so that Ctrl-Z stops nothing that the job needs.

The agent serves the ranks' store and drains their output. Stopped, it would hold up healthy ranks until the timeout.
"""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from ...errors import DistributedError
from ..ranks.output import say, stopping
from .fork_server import FORWARDED_SIGNALS

Work = Callable[[list[int]], int]


def run_detached(work: Work) -> int:
    """Run `work` in a child that has a session of its own, and return its exit code.

    `work` gets a list to which each signal that this process receives is added. The child ends when this process does.
    """
    reader, writer = os.pipe()
    sys.stdout.flush()
    sys.stderr.flush()
    # The child keeps them blocked: a scheduler signals every process of a job, and it must not count one twice.
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED_SIGNALS)
    if (pid := os.fork()) == 0:
        os.close(writer)
        _run_child(work, reader)

    def send(number: int, frame: FrameType | None) -> None:
        os.write(writer, bytes([number]))

    for number in FORWARDED_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, send)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED_SIGNALS)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code < 0:
        raise DistributedError(f"The process that watches the ranks was killed by signal {-code}, and they with it.")
    return code


def _run_child(work: Work, reader: int) -> NoReturn:
    signals: list[int] = []

    def receive() -> None:
        while data := os.read(reader, 1):
            signals.append(data[0])
            stopping.set()
        os._exit(1)

    code = 1
    try:
        os.setsid()
        threading.Thread(target=receive, daemon=True).start()
        code = work(signals)
    except SystemExit as stop:
        code = int(stop.code or 0)
    except (DistributedError, OSError) as error:
        say(f"fastai-dist: {error}\n")
    except BaseException:
        say(traceback.format_exc())
    finally:
        os._exit(code)  # a thread may be blocked for good, in a call to a machine that has vanished
