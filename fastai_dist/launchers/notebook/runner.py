"""The process of one rank of a notebook: it starts the kernel, feeds it the cells, and reports how that ends."""

import asyncio
import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from ... import settings
from ...common.replacing import replacing
from ..ranks.console import warnings_folder
from ..ranks.debugger import shared_descriptors
from ..ranks.scratch import Scratch
from .reading import read
from .screen import Screen, strip_colours

_KERNEL = [
    *(sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"),
    "--HistoryManager.enabled=False",
    "--IPKernelApp.log_level=CRITICAL",
    "--IPKernelApp.capture_fd_output=False",  # the watchdog's report must get out of a kernel that is stuck
]
_SETUP = """
__import__("runpy").run_path({here!r} + "/shell_commands.py")["ShellCommands"](get_ipython(), {folder!r}).install()
__import__("runpy").run_path({here!r} + "/kernel_patches.py")["install"](get_ipython())
__import__("runpy").run_path({here!r} + "/../ranks/debugger.py")["install"]()
__import__("runpy").run_path({here!r} + "/../ranks/repeated_warnings.py")["install"]({warnings!r})
"""
_SECONDARY_ERROR = re.compile(r"RemoteTraceback|PeerError|Dist\w*Error|gloo|NCCL")  # probably another rank's doing


class Kernel(AsyncKernelManager):
    """Manages a kernel that runs in the launcher's own Python, whatever kernel the notebook names."""

    @property
    def kernel_spec(self) -> KernelSpec:
        return KernelSpec(argv=_KERNEL, language="python")


class Runner(NotebookClient):
    """Runs a notebook's cells in one rank's kernel."""

    def __init__(self, path: str, parameters: list[list[str]]) -> None:
        self._path = path
        self._rank = int(os.environ["RANK"])
        self._local_rank = os.environ["LOCAL_RANK"]
        self._report = Path(os.environ[settings.REPORT_FILE])
        self._scratch = Scratch(self._report.parent.parent)
        self._progress = self._report.with_name(f"cell-{self._local_rank}")
        self._cells_begun = 0
        self._screen = Screen(rich=self._rank == 0)
        self._place = "as its kernel started"
        self._reply: dict[str, Any] = {"ename": "", "evalue": "", "traceback": []}
        files = self._report.with_name(f"kernel-{self._local_rank}")  # in a folder that only this user can enter
        self._kernel = Kernel(transport="ipc", ip=str(files), connection_file=f"{files}.json")
        super().__init__(read(Path(path), parameters), self._kernel, timeout=None, startup_timeout=600)
        self.on_cell_error = lambda execute_reply, **_: self._reply.update(execute_reply["content"])

    def process_message(self, msg: dict[str, Any], cell: nbformat.NotebookNode, cell_index: int) -> Any:
        """Show a message of the kernel, and store it in the notebook."""
        self._screen.show(msg["msg_type"], msg["content"])
        return super().process_message(msg, cell, cell_index)

    async def run(self, output: str | None) -> int:
        """Run the notebook, save it to `output` on rank 0, and return this rank's exit code."""
        env = {"PYDEVD_DISABLE_FILE_VALIDATION": "1", **os.environ}
        await self._kernel.start_kernel(env=env, pass_fds=shared_descriptors())
        process = self._kernel.provisioner.process  # type: ignore[union-attr]
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            asyncio.get_running_loop().add_signal_handler(number, process.send_signal, number)
        cells = asyncio.ensure_future(self._run_cells())
        polls_left = 20
        while not cells.done() and polls_left > 0:
            await asyncio.wait([cells], timeout=0.05)
            if not self._progress.exists():
                with suppress(OSError):  # the cleaner is still at work
                    self._write_progress()
            # Once the kernel or another rank has gone, wait only a moment for the last output.
            if process.poll() is not None:
                polls_left -= 5
            elif self._report.exists():
                polls_left -= 1
        error = cells.exception() if cells.done() else DeadKernelError("")
        code = self._conclude(error, process.poll())
        if output and self._rank == 0 and not self._save(Path(output)):
            code = code or 1
        if error is None or self._reply["ename"] == "SystemExit":
            self.nb.cells.append(nbformat.v4.new_code_cell("get_ipython().run_exit_handlers()"))
            with suppress(CellExecutionError, DeadKernelError):
                await self.async_execute_cell(self.nb.cells[-1], len(self.nb.cells) - 1)
        process.kill()
        return code

    async def _run_cells(self) -> None:
        client = await self.async_start_new_kernel_client()
        setup = _SETUP.format(
            here=str(Path(__file__).parent), folder=str(self._report.parent), warnings=warnings_folder()
        )
        reply = await self.async_wait_for_reply(client.execute(setup, silent=True))
        if reply and reply["content"]["status"] != "ok":
            raise RuntimeError(strip_colours("\n".join(reply["content"]["traceback"])))
        number = 0
        for index, cell in enumerate(self.nb.cells):
            if cell.metadata.pop("fastai_dist", None) is None:
                number += 1  # as the user counts, without our own cell
            self._place = f"in cell {number} of {self._path}"
            self._advance()
            await self.async_execute_cell(cell, index, execution_count=self.code_cells_executed + 1)
        self._advance()

    def _advance(self) -> None:
        """Count a cell as begun. `shell_commands.py` reads the count in the machine's other kernels."""
        self._cells_begun += 1
        self._write_progress()

    def _write_progress(self) -> None:
        """Store the count as a file's size, which needs no disk space. A deleted file is made again."""
        if not self._progress.exists():
            self._scratch.restore(self._progress.parent)
        with self._progress.open("ab") as file:
            file.truncate(self._cells_begun)

    def _conclude(self, error: BaseException | None, kernel_code: int | None) -> int:
        """Report a failure, and return this rank's exit code. `kernel_code` is None while the kernel lives."""
        if error is None:
            return 0
        if isinstance(error, CellExecutionError):
            return self._cell_failed()
        if kernel_code is None and not self._report.exists():
            raise error
        if kernel_code is None or kernel_code == settings.FOLLOWER_EXIT_CODE:
            return settings.FOLLOWER_EXIT_CODE
        how = f"signal {-kernel_code}" if kernel_code < 0 else f"exit code {kernel_code}"
        settings.write_failure_report(f"fastai_dist: the kernel of rank {self._rank} died {self._place} ({how}).\n")
        return 128 - kernel_code if kernel_code < 0 else kernel_code or 1

    def _cell_failed(self) -> int:
        """Report the exception or the `sys.exit` that has ended a cell, and return this rank's exit code."""
        name = self._reply["ename"]
        value = str(self._reply["evalue"])
        value = {"": "0", "None": "0", "False": "0", "True": "1"}.get(value, value) if name == "SystemExit" else value
        if name == "SystemExit" and re.fullmatch(r"-?\d+", value):
            return int(value) % 256
        if name == "KeyboardInterrupt":
            settings.write_failure_report(f"fastai_dist: rank {self._rank} was interrupted {self._place}.\n")
            return 130
        lines = [line for line in map(strip_colours, self._reply["traceback"]) if line.strip("-")]
        text = "\n".join(lines).strip() or f"{name}: {value}"
        if _SECONDARY_ERROR.search(f"{name} {value}") or "RemoteTraceback" in text:
            time.sleep(1.5)
            if self._report.exists():
                return settings.FOLLOWER_EXIT_CODE
        settings.write_failure_report(f"fastai_dist: rank {self._rank} failed {self._place}:\n{text}\n")
        return 1

    def _save(self, output: Path) -> bool:
        """Write the executed notebook, or say why that failed and return False."""
        self.set_widgets_metadata()
        try:
            with replacing(output) as temporary:
                temporary.write_text(nbformat.v4.writes(self.nb) + "\n", encoding="utf-8", errors="replace")
        except OSError as error:
            print(f"fastai_dist: --output {output} could not be written: {error.strerror}.", file=sys.stderr)
            return False
        return True


def main() -> None:
    """Run the notebook that `notebook_program` has described in `sys.argv`, and exit."""
    path, output, *words = sys.argv[1:]
    parameters = [[name, text] for name, text in zip(words[::2], words[1::2])]
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a kernel's output is any Unicode
    code = asyncio.new_event_loop().run_until_complete(Runner(path, parameters).run(output))
    sys.stdout.flush()
    os._exit(code)  # the tasks that waited for a dead kernel would each complain


if __name__ == "__main__":
    main()
