"""Running a script or a module in a rank, with the `__main__`, `sys.argv` and exit that `python` would give it."""

import atexit
import builtins
import multiprocessing.util
import os
import runpy
import sys
import tempfile
import traceback
import types
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Literal, NoReturn

from ... import settings
from ...compat.patching import patched_attributes
from ...errors import DistributedError
from .console import set_up_rank
from .scratch import Scratch

_unloaded_modules: list[object] = []  # they have left sys.modules, but their code is still on the stack


@dataclass(frozen=True)
class Program:
    """A script, a module or a piece of code, with its arguments."""

    kind: Literal["script", "module", "code"]  # as in `python FILE`, `python -m NAME` and `python -c TEXT`
    target: str
    args: list[str] = field(default_factory=list)

    @property
    def home(self) -> str:
        """The first entry of its `sys.path`."""
        return os.path.dirname(os.path.realpath(self.target)) if self.kind == "script" else os.getcwd()

    def source(self) -> bytes:
        """Return the code that runs first. It is empty where finding it would mean importing a package."""
        if self.kind == "code":
            return self.target.encode()
        path = Path(self.target) if self.kind == "script" else Path(self.home, f"{self.target}.py")
        return path.read_bytes() if path.is_file() else b""

    def run_in_new_interpreter(self) -> NoReturn:
        """Replace this process with a new interpreter that runs the program."""
        python = [sys.executable, "-u", "-m", "fastai_dist.launchers.ranks.program"]
        os.execv(sys.executable, [*python, self.kind, self.target, *self.args])

    def run(self) -> NoReturn:
        """Run the program in this process. It ends by SystemExit, so that the interpreter shuts down as usual."""
        _keep_sockets_in_scratch()
        set_up_rank()
        main = self._set_up_main()
        try:
            if self.kind == "module":
                runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]  # noqa: SLF001
            else:
                exec(compile(self.source(), vars(main).get("__file__", "<string>"), "exec"), vars(main))
        except SystemExit:
            raise
        except BaseException as error:
            _report(error)
            sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
        sys.exit(0)

    def _set_up_main(self) -> types.ModuleType:
        """Give this process the `__main__`, `sys.argv` and `sys.path` that `python` would give the program."""
        # The launcher holds a bare fastai_dist. The program's own import must load all of it, and join the job.
        for name in [name for name in sys.modules if name.partition(".")[0] in ("fastai_dist", "__main__")]:
            _unloaded_modules.append(sys.modules.pop(name))
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        sys.modules["__mp_main__"] = main  # multiprocessing's other name for it, given when that was imported
        vars(main).update(__builtins__=builtins, __annotations__={})
        flag = {"script": [], "module": ["-m"], "code": ["-c"]}[self.kind]
        sys.argv[:] = [*(flag or [self.target]), *self.args]
        sys.orig_argv[:] = [sys.executable, *flag, self.target, *self.args]
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = self.home
        if self.kind == "script":
            path = os.path.abspath(self.target)
            vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        return main


def _keep_sockets_in_scratch() -> None:
    """Put multiprocessing's temporary folder inside the job's, which is deleted even if this rank is killed."""
    with patched_attributes(tempfile, tempdir=os.path.dirname(os.path.dirname(os.environ[settings.REPORT_FILE]))):
        folder = Path(multiprocessing.util.get_temp_dir())
    scratch = Scratch(folder.parent)

    def restore() -> None:
        with suppress(OSError, DistributedError):
            scratch.restore(folder)

    os.register_at_fork(before=restore)  # each epoch's workers need it
    atexit.register(restore)  # and multiprocessing complains if there is none to delete


def _report(error: BaseException) -> None:
    """Handle an uncaught exception as the interpreter does, except that all ranks together print one traceback."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename in (__file__, runpy.run_path.__code__.co_filename):
        trace = trace.tb_next
    error.__traceback__ = trace
    sys.last_type = type(error)
    sys.last_value = error
    sys.last_traceback = trace
    if sys.excepthook is not sys.__excepthook__:
        sys.excepthook(type(error), error, trace)
        return
    text = "".join(traceback.format_exception(error))
    what = "was interrupted.\n" if isinstance(error, KeyboardInterrupt) else f"failed:\n{text}"
    if not settings.write_failure_report(f"fastai_dist: rank {os.environ.get('RANK')} {what}"):
        sys.stderr.write(text)


if __name__ == "__main__":
    Program(sys.argv[1], sys.argv[2], sys.argv[3:]).run()  # type: ignore[arg-type]
