"""The job of the chaos run: two fits with dropout, batch norm, accumulation and a loader worker.

The file `plan`, if there is one, names the faults that the ranks bring about themselves.
"""

import signal
import socket
from contextlib import suppress

import psutil
from fastai.vision.all import *

from fastai_dist import *

state = process_state()
plan = json.loads(Path("plan").read_text()) if Path("plan").exists() else {}
is_chosen = plan.get("rank") == state.rank
batches = 0
clients = []


class Caught(RuntimeError):
    pass


def on_signal(number, frame):
    raise {"raise": RuntimeError("injected"), "catch": Caught("injected"), "exit 0": SystemExit(0)}[plan["fault"]]


def connect_stray_clients():
    """To this job's own ports: one client that says nothing, and one that says what a browser would."""
    listeners = [c.laddr for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    for address in [*listeners, (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))]:
        for text in (b"", b"GET / HTTP/1.1\r\n\r\n"):
            clients.append(socket.create_connection(address))
            clients[-1].sendall(text)


def before_forward(model, inputs):
    """A hook and not a callback, which would take the step off its usual path."""
    global batches
    if not model.training:
        if is_chosen and plan["nuisance"] == "slow rank" and batches == len(dls.train) // state.world_size:
            time.sleep(1.2)  # in the first validation, which thus outlasts the timeout
        return
    batches += 1
    if is_chosen:
        os.truncate("progress", batches)
        if batches == 1 and plan["nuisance"] == "stray clients":
            connect_stray_clients()
    if batches == plan.get("batch"):
        if plan["fault"] == "all hang":
            time.sleep(1000)
        if plan["fault"] == "other collective" and is_chosen:
            state.barrier()


def noisy(item):
    return item[0] + 0.1 * torch.randn(20), item[1]


set_seed(0)
items = [(x, x[:3].argmax()) for x in torch.randn(156, 20)]
train = TfmdDL(items[:103], bs=4, shuffle=True, num_workers=1, after_item=ItemTransform(noisy))
dls = DataLoaders(train, TfmdDL(items[103:], bs=4, num_workers=0))
model = nn.Sequential(LinBnDrop(20, 200, p=0.1, act=nn.ReLU()), LinBnDrop(200, 200, p=0.1), nn.Linear(200, 3))
model.register_forward_pre_hook(before_forward)
learn = Learner(dls, model, CrossEntropyLossFlat(), metrics=accuracy, splitter=lambda m: [params(m[0]), params(m[1:])])

signal.signal(signal.SIGUSR2, on_signal)
Path(f"pid{state.rank}.draft").write_text(str(os.getpid()))
Path(f"pid{state.rank}.draft").rename(f"pid{state.rank}")
with suppress(Caught):
    with learn.distrib_ctx():
        cbs = [CheckpointCallback("checkpoints", every=2), GradientAccumulation(8), SaveModelCallback()]
        learn.fine_tune(2, cbs=cbs)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    weights = {name: value.cpu() for name, value in learn.model.state_dict().items()}
    log = [[float(value) for value in row] for row in learn.recorder.values]
    torch.save([weights, log, [float(loss) for loss in learn.recorder.losses]], f"result{state.rank}")
