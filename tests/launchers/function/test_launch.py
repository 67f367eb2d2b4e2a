"""`launch(fn)` from one live kernel, again and again."""

import base64
import io
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
from nbclient import NotebookClient
from nbformat import v4
from PIL import Image

from fastai_dist.launchers.function.launch import launch
from fastai_dist.launchers.notebook.runner import Kernel
from tests.launchers.jobs import LIMIT, ROOT, code, wait_for, write

pytestmark = pytest.mark.slow

SESSION = """
    import os, threading, time, warnings
    from fastai.vision.all import *
    from fastai.test_utils import synth_learner
    from fastai_dist import *
    import helpers

    torch.set_num_threads(2)
    synth_learner().fit(1)
    torch.rand(500, 500) @ torch.rand(500, 500)

    FACTOR = 3
    class Net(Module):
        def __init__(self): self.layer = nn.Linear(1, 1)
        def forward(self, x): return self.layer(x) * FACTOR
    class Triple(Transform):
        def encodes(self, x: int): return x * FACTOR
    class Grade(int): pass
    class Unfit(ValueError): pass

    @patch
    def describe(self: Learner): return f"times {FACTOR}"
    @patch(as_prop=True)
    def width(self: Learner): return 7
    @patch(cls_method=True)
    def kind(cls: Learner): return cls.__name__
    @patch
    def unique(self: L): return ["wrapped", *self._orig_unique()]
    @IntToFloatTensor
    def encodes(self, x: Grade): return x + 0.5
    @dispatch
    def show_batch(x: Grade, y, samples): return "shown"
    defaults.lr = 0.25
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """Runs a cell in a live kernel, and returns what it printed."""
    folder = tmp_path_factory.mktemp("k")
    write(folder / "helpers.py", "from fastai.basics import *\nRATE = 1\ndef double(x): return 2 * x")
    manager = Kernel(transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "k.json"))
    client = NotebookClient(v4.new_notebook(), manager, timeout=LIMIT)
    client.shutdown_kernel = "immediate"
    env = {"PYTHONPATH": str(ROOT), "FASTAI_DIST_DEVICE": "cpu", "PYTHONWARNINGS": "ignore::FutureWarning"}
    env["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"  # as a kernel sets it for itself

    def run(source):
        client.nb.cells.append(v4.new_code_cell(code(source)["source"]))
        cell = client.execute_cell(client.nb.cells[-1], len(client.nb.cells) - 1)
        run.outputs = cell.outputs
        return "".join(output.get("text", "") for output in cell.outputs)

    with client.setup_kernel(cwd=str(folder), env={**os.environ, **env}, cleanup_kc=True):
        run.folder, run.process = folder, psutil.Process(manager.provisioner.pid)
        run.client = client
        run(SESSION)
        yield run


def test_a_learner_comes_back_trained_as_in_one_process_with_the_cells_definitions(kernel):
    shown = kernel("""
        def train(bs):
            sets = [[(x, 2 * x) for x in torch.rand(n, 1)] for n in (32, 8)]
            learn = Learner(DataLoaders.from_dsets(*sets, bs=bs, num_workers=0), Net(), loss_func=MSELossFlat())
            with learn.distrib_ctx():
                learn.fit(2, 0.1)
            seen = [learn.describe(), learn.width, Learner.kind(), L(1, 1).unique(), Triple()(2), defaults.lr]
            seen += [IntToFloatTensor()(Grade(1)), helpers.double(2), hasattr(learn, "summary")]
            seen += [helpers.show_batch(Grade(1), None, None)]
            return learn, gather_objects(seen), Triple()

        set_seed(1)
        learn, seen, triple = launch(train, 4, nprocs=2)
        next_draws = random.random(), np.random.rand(), torch.rand(1)
        set_seed(1)
        alone = train(8)[0]
        assert next_draws == (random.random(), np.random.rand(), torch.rand(1))
        assert seen == [["times 3", 7, "Learner", ["wrapped", 1], 6, 0.25, 1.5, 4, True, "shown"]] * 2, seen
        assert type(learn.model) is Net and type(triple) is Triple
        test_close(learn.model.layer.weight, alone.model.layer.weight, eps=1e-5)
        test_close(tensor(learn.recorder.losses), tensor(alone.recorder.losses), eps=1e-5)
        test_close(learn.validate()[0], alone.validate()[0], eps=1e-5)
        FACTOR = 0
        assert learn.model(torch.ones(1)).item() == 0, "the cell's class has been replaced by a copy"
        assert "RANK" not in os.environ
    """)
    assert "Warning" not in shown


def visible(outputs):
    """What a reader sees of each output, without the numbers in it. Neighbouring texts are joined."""
    seen = []
    for output in outputs:
        data = output.get("data", {})
        html = data.get("text/html", "")
        if "text" in output and seen and seen[-1][0] == output.name:
            seen[-1] = (output.name, seen[-1][1] + output.text)
        elif "text" in output:
            seen.append((output.name, output.text))
        elif "image/png" in data:
            seen.append(("image", Image.open(io.BytesIO(base64.b64decode(data["image/png"]))).width > 300))
        elif "<style>" not in html:
            seen.append((sorted(data), re.sub(r"[-\d.:]+", "0", html) if html else data["text/plain"]))
    return seen


def test_the_cell_shows_what_it_would_show_without_launch(kernel):
    kernel("""
        from IPython.display import HTML, clear_output

        def explore(name, *, fn, epochs):
            display("to be cleared")
            clear_output()
            process_state().print("first", name, fn)
            handle = display(HTML("<b>old</b>"), display_id=True)
            process_state().print("é" * 100_000)
            learn = synth_learner(n_trn=4)
            with learn.distrib_ctx():
                learn.lr_find(num_it=12, suggest_funcs=None)
                learn.fit(epochs, cbs=ShowGraphCallback())
            display_df(pd.DataFrame({"a": [1]}))
            handle.update(HTML("<b>new</b>"))
            plt.figure()
            plt.plot([1, 2])
            warnings.warn("from every rank")
            warnings.warn("filtered in the notebook")

        warnings.filterwarnings("ignore", "filtered in")
        plt.rcParams["figure.figsize"] = (2, 1)
    """)
    kernel("value = explore('a', fn=1, epochs=2)")
    local = visible(kernel.outputs)
    shown = kernel("value = launch(explore, 'a', fn=1, epochs=2, nprocs=3)")
    launched = visible(kernel.outputs)
    launched.remove(("stdout", "fastai_dist: 3 ranks on 1 machine, cpu; batch size 16 per rank, 48 global\n"))

    def without_stderr(seen):  # a warning comes from whichever rank is first
        return [(kind, what) for kind, what in seen if kind != "stderr"]

    assert without_stderr(launched) == without_stderr(local)
    assert [what for kind, what in launched if kind == "image"] == [True, False, False]
    assert sum("train_loss" in str(what) for _, what in launched) == 1 and "<b>new</b>" in str(launched)
    assert shown.count("UserWarning: from every rank") == 1 and "filtered in" not in shown


def test_output_arrives_while_the_function_runs_and_figures_are_shown_after_an_error(kernel):
    process_message = kernel.client.process_message

    def answer(message, *rest):
        if message["msg_type"] == "update_display_data" and "[1/2 " in str(message["content"]):
            (kernel.folder / "seen").touch()
        return process_message(message, *rest)

    kernel.client.process_message = answer
    shown = kernel("""
        def wait_to_be_seen():
            for step in progress_bar(range(2)):
                while step and not Path("seen").exists():
                    time.sleep(0.05)
            plt.plot([1, 2])
            breakpoint()

        from matplotlib_inline.backend_inline import set_matplotlib_formats
        set_matplotlib_formats("svg")
        try:
            launch(wait_to_be_seen, nprocs=1)
        except RuntimeError as error:
            print(error)
        set_matplotlib_formats("png")
    """)
    del kernel.client.process_message
    assert "Rank 0 reached a breakpoint, but the job has no terminal" in shown
    assert sum("image/svg+xml" in output.get("data", {}) for output in kernel.outputs) == 1


def test_a_workers_exception_is_raised_and_what_cannot_reach_the_workers_is_named(kernel):
    shown = kernel("""
        def fail():
            if process_state().rank == 1:
                raise Unfit("a bad batch")
            torch.distributed.all_reduce(torch.ones(helpers.RATE))

        lock = threading.Lock()
        @patch
        def guarded(self: Learner): return lock
        helpers.RATE, Recorder.order = 2, 51
        try:
            launch(fail)
        except Unfit as error:
            print("caught", error, error.__cause__)
        del Learner.guarded
        helpers.RATE, Recorder.order = 1, 50
    """)
    assert "caught a bad batch raised on rank 1" in shown and 'raise Unfit("a bad batch")' in shown
    assert "worker.py" not in shown
    assert shown.count("Traceback") == 1 and "will not have your Learner.guarded" in shown
    assert "helpers.RATE" in shown and "Recorder.order" in shown and shown.count("workers have another value") == 1


def test_a_function_that_cannot_be_sent_is_refused_with_the_variable_named(kernel):
    shown = kernel("""
        mutex = threading.Lock()
        try:
            launch(lambda: mutex.locked())
        except RuntimeError as error:
            print(error)
    """)
    assert "cannot be pickled (mutex)" in shown


def test_an_interrupt_stops_the_workers_and_the_kernel_goes_on(kernel):
    workers = []

    def interrupt():
        wait_for(lambda: len(list(kernel.folder.glob("ready-*"))) == 2)
        workers.extend(kernel.process.children(recursive=True))
        kernel.process.send_signal(signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    shown = kernel("""
        try:
            launch(lambda: (Path(f"ready-{os.getpid()}").touch(), time.sleep(600)))
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert shown == "interrupted\n" and len(workers) >= 3 and not any(worker.is_running() for worker in workers)
    assert kernel("print(launch(lambda: process_state().world_size, nprocs=1))") == "1\n"


def test_a_worker_that_dies_is_an_error(kernel):
    shown = kernel("""
        try:
            launch(lambda: os.kill(os.getpid(), 9), nprocs=1)
        except RuntimeError as error:
            print(error)
    """)
    assert "rank 0 was killed by SIGKILL" in shown


def test_a_finished_run_is_not_lost_and_a_learner_that_is_dropped_is_named(kernel):
    shown = kernel("""
        import resource
        logged, dropped, weighed = synth_learner(cbs=CSVLogger()), synth_learner(), synth_learner()
        def train_all():
            for each in (logged, dropped, weighed):
                each.fit(1)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))  # as good as a full disk
            return logged, weighed.model.state_dict(), bytes(8 << 20)

        back, _, _ = launch(train_all, nprocs=1)
        assert back.model.a != logged.model.a
        back.fit(1)
    """)
    assert "result[0].csv_logger.file cannot be sent back" in shown
    assert re.findall("trained a copy of `(.*?)`", shown) == ["dropped"]


def test_with_nprocs_the_kernel_trains_its_own_learner_and_outlives_an_interrupt(kernel):
    kernel("""
        sets = [[(x, 2 * x) for x in torch.rand(n, 1)] for n in (33, 7)]
        own = Learner(DataLoaders.from_dsets(*sets, bs=4, num_workers=1), Net(), loss_func=MSELossFlat())
        class Signals(Callback):
            def after_epoch(self): Path("training").touch()
        with own.distrib_ctx(nprocs=2):
            own.fit(2, cbs=ShowGraphCallback())
    """)
    seen = visible(kernel.outputs)
    assert sum("train_loss" in str(what) for _, what in seen) == 1 and [kind for kind, _ in seen].count("image") == 1
    assert "stderr" not in [kind for kind, _ in seen]
    workers = kernel.process.children()

    def interrupt():
        wait_for((kernel.folder / "training").exists)
        for process in (kernel.process, *(child for child in kernel.process.children() if child not in workers)):
            with suppress(psutil.Error):  # Jupyter signals the kernel's group, which its loaders' workers are in
                process.send_signal(signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    shown = kernel("""
        before = own.model.layer.weight.item()
        try:
            with own.distrib_ctx(nprocs=2):
                own.fit(10_000, cbs=Signals())
        except KeyboardInterrupt:
            print("interrupted", own.model.layer.weight.item() != before)
    """)
    assert shown == "interrupted True\n"
    kernel("""
        class Net(Module):
            def __init__(self): self.layer = nn.Linear(1, 1)
            def forward(self, x): return self.layer(x) - 5
        own.model = Net()
        with own.distrib_ctx(nprocs=2):
            together = own.get_preds()[0]
        test_close(together, own.get_preds()[0])
    """)
    assert all(worker.is_running() for worker in workers)
    kernel("sys.modules['fastai_dist.live.caller'].pool.close()")  # other tests count the kernel's children


@pytest.mark.parametrize("launched", [False, True])
def test_a_script_needs_no_main_guard_and_runs_under_the_cli_too(jobs, tmp_path, launched):
    folder = tmp_path / "run 12:30"  # PYTHONPATH cannot hold it
    write(folder / "own.py", "from fastai_dist import *\ndef five(): return gather_objects(5)")
    script = write(folder / "a.py", "from own import *\nprint('got', launch(five))")
    job = jobs.launch(script) if launched else jobs.start(sys.executable, script)
    assert job.ends().said("got") == [[5, 5]] * (2 if launched else 1) and job.err == ""


@pytest.mark.parametrize("when", ["the ranks run", "the launcher starts"])
def test_a_caller_that_is_killed_leaves_no_process_and_no_file(jobs, tmp_path_factory, tmp_path, when):
    temporary = tmp_path_factory.mktemp("t")
    source = "import time\nfrom fastai_dist import *\nlaunch(lambda: (print('ready 1'), time.sleep(600)))"
    job = jobs.start(sys.executable, write(tmp_path / "a.py", source), env={"TMPDIR": str(temporary)})
    if when == "the ranks run":
        job.wait_until_said("ready", 2)
    else:
        job.wait_until(lambda: any("--report" in process.cmdline() for process in job.processes()))
        time.sleep(0.3)
    assert list(temporary.glob("fastai_dist-*/call"))
    job.process.kill()
    job.ends(-signal.SIGKILL)
    assert list(temporary.glob("fastai_dist-*")) == []


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match=r"not launch\(train\(\)\)"):
        launch(None)
    with pytest.raises(ValueError, match="nprocs=0"):
        launch(print, nprocs=0)
