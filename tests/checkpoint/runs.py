"""Playing several runs of a script in one process, which is quicker than starting a job for each."""

import io
import sys
from contextlib import redirect_stdout


def new_run():
    """Forget the fits so far, as a new process would."""
    if "fastai_dist" in sys.modules:
        sys.modules["fastai_dist.common.ledger"]._entries.clear()


def run_script(source, is_new_run=True):
    """Return the script's variables, with what it has printed as `printed`."""
    if is_new_run:
        new_run()
    scope = {"__name__": "__main__"}
    with redirect_stdout(io.StringIO()) as printed:
        exec("from fastai.vision.all import *\nfrom fastai_dist import *\n" + source, scope)
    return {**scope, "printed": printed.getvalue()}


def edited(source, old, new):
    assert old in source, old
    return source.replace(old, new)
