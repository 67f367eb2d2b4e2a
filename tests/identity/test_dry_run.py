"""The sample by which a fit is known leaves no trace, and another machine's rounding does not upset it."""

import pytest
from fastai.vision.all import *
from torch.utils._python_dispatch import TorchDispatchMode

from tests.checkpoint.runs import new_run, run_script
from tests.harness import assert_close, job, ranks, values
from tests.learners import fitted, learner

LOGGING = """
import logging, queue, csv
set_seed(0)
x = torch.randn(16, 600)
dls = DataLoaders.from_dsets(*[list(zip(x, x[:, :1]))] * 2, bs=8, num_workers=0)
model = nn.Sequential(nn.Linear(600, 600), nn.Dropout(), nn.Linear(600, 1))
average, sent, history, held = deepcopy(model), queue.Queue(), [], open("held", "w")
logging.basicConfig(filename="log", force=True)
model.register_forward_hook(lambda *_: os.mkdir(f"folder{len(history)}-{len(os.listdir())}"))
class Busy(Callback):
    steps = 0
    def before_fit(self):
        self.file = open("own", "a")
        self.model[2].weight.register_hook(lambda grad: grad * 2)
    def before_batch(self): print("printed", file=held); logging.warning("logged"); self.file.write("batch")
    def after_pred(self): held.write("pred")
    def after_loss(self): sent.put(1)
    def before_step(self): csv.writer(held).writerow([1])
    def after_step(self):
        Busy.steps += 1
        history.append(random.random())
        for mine, theirs in zip(average.parameters(), model.parameters()): mine.data.lerp_(theirs.data, 0.5)
    def after_train(self): torch.save(x, f"saved{len(os.listdir())}")
    def after_epoch(self): self.learn.save(f"epoch{len(history)}"); Path(f"text{len(history)}").write_text("x")
    def after_fit(self): self.file.close()
learn = Learner(dls, model, MSELossFlat(), cbs=[Busy(), CSVLogger()])
with learn.no_bar(): learn.fit(2, cbs=CBS)
held.close()
"""


def test_it_reaches_no_file_no_logger_and_no_variable():
    def scenario(w):
        def traces(folder, cbs):
            os.chdir(Path(folder).absolute().mkdir() or folder)
            scope = run_script(LOGGING.replace("CBS", cbs))
            files = {str(file): file.is_file() and file.stat().st_size for file in sorted(Path().rglob("*"))}
            os.chdir("..")
            weights = [scope[name].state_dict() for name in ("model", "average")]
            counts = scope["Busy"].steps, scope["sent"].qsize(), scope["printed"].count("\n")
            return files, weights, counts, scope["history"], torch.rand(1)

        return traces("with", "CheckpointCallback('../checkpoints')"), traces("without", "None")

    [outcome] = job(scenario, 1)
    assert_close(*values([outcome])[0], 0)
    assert outcome.err == ""


class Noisy(TorchDispatchMode):
    """Rounds the results of matrix products and convolutions in another way, as other kernels do."""

    def __init__(self, size):
        super().__init__()
        self.size, self.generator = size, torch.Generator().manual_seed(1)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if any(name in op.name() for name in ("mm", "convolution")):
            for tensor in result if isinstance(result, tuple) else [result]:
                if tensor is not None:
                    tensor.mul_(1 + self.size * torch.randn(tensor.shape, generator=self.generator))
        return result


@pytest.mark.slow
def test_noise_in_the_kernels_resumes_and_is_reported_if_it_is_more_than_rounding():
    def scenario(w):
        from fastai_dist.identity import record

        def fit(noise=0.0, smoothing=0.1):
            new_run()
            set_seed(0)
            items = list(zip(torch.randn(16, 3, 48, 48), torch.arange(16) % 3))
            dls = DataLoaders.from_dsets(items, items[:4], bs=16, num_workers=0)
            loss = lambda pred, y: F.cross_entropy(pred, y) + smoothing * pred.square().mean()
            learn = Learner(dls, xresnet18(n_out=3, p=0.2, widen=0.25), loss, opt_func=SGD)
            with Noisy(noise):
                learn.fit(1, cbs=w.fd.CheckpointCallback("checkpoints"))

        fit()
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            fit(noise=1e-6)
        with pytest.raises(RuntimeError, match="another experiment.*the output of the model's layer"):
            fit(noise=1e-3)
        record._device_name = lambda: "another card"
        with pytest.warns(UserWarning, match=r"layer 0.0 \(by \d.*another machine"):
            fit(noise=1e-3)
        with pytest.raises(RuntimeError, match="another experiment.*the training loss"):
            fit(noise=1e-3, smoothing=1.0)

    [outcome] = job(scenario, 1)
    values([outcome])
    assert outcome.out.count("skipping fit 1") == 2


@pytest.mark.slow
@pytest.mark.gpu(cards=2)
def test_a_fit_with_random_layers_and_transforms_moves_between_the_cpu_and_gpus(tmp_path):
    def scenario(w, shard=None):
        noise = Transform(lambda x: x + torch.randn_like(x) if x.is_floating_point() else x)
        learn = learner(w, train=48, dropout=0.3, norm=True, cbs=MixUp())
        learn.dls.train.after_batch.add(noise)
        return fitted(w, learn, 1, {"shard": shard}, cbs=w.fd.CheckpointCallback("checkpoints"))["weights"]

    [trained] = ranks(scenario, 1, folder=tmp_path)
    outcomes = job(partial(scenario, shard="model"), folder=tmp_path, gpus=True)
    assert_close(values(outcomes)[1], trained, 0)
    assert "skipping fit 1" in outcomes[0].out


def test_a_large_model_is_sampled_on_weights_that_take_no_memory():
    from fastai_dist.identity import fixed_weights

    tensors = {name: nn.Parameter(torch.zeros(()).expand(8192, 8192)) for name in "ab"}
    assert len(fixed_weights.install(tensors, None)) == 2
    assert all(tensor.untyped_storage().nbytes() < 1 << 20 for tensor in tensors.values())
    assert F.linear(torch.randn(2, 8192), tensors["a"][:512]).std().item() == pytest.approx(1, rel=0.2)


@pytest.mark.slow
def test_a_model_that_is_sampled_on_such_weights_resumes_sharded_and_refuses_an_edit():
    def scenario(w):
        from fastai_dist.identity import fixed_weights

        fixed_weights._LARGE_MODEL = fixed_weights._LARGE_TENSOR = 20

        def fit(shard=None, dropout=0.1):
            new_run()
            learn = learner(w, train=16, valid=4, dropout=dropout)
            return fitted(w, learn, 1, {"shard": shard}, cbs=w.fd.CheckpointCallback("checkpoints"))["weights"]

        trained = fit()
        with pytest.raises(RuntimeError, match="the output of the model's layer 3"):
            fit("model", dropout=0.5)
        return fit("model"), trained

    outcomes = job(scenario)
    assert_close(*values(outcomes)[0], 0)
    assert "skipping fit 1" in outcomes[0].out and outcomes[0].err == ""
