"""The real torch-xla, on its CPU device, against plain fastai on the CPU."""

import pytest
from fastai.vision.all import *
from torch.utils import data as td

from tests.harness import assert_close, job, oracle, ranks, same_as_one
from tests.learners import Note, fitted, halves, learner, mlp, per_rank, points, report

pytestmark = pytest.mark.xla
XLA = {"PJRT_DEVICE": "CPU", "FASTAI_DIST_DEVICE": "xla"}
SPMD = {**XLA, "CPU_NUM_DEVICES": 4}
THREADS = {**SPMD, "PJRT_CPU_ASYNC_CLIENT": 0, "XLA_THREAD_POOL_SIZE": 16}


@pytest.fixture(params=[(1, XLA), (2, XLA), (1, SPMD)], ids=["one device", "two processes", "SPMD"])
def same(request):
    count, env = request.param
    return lambda scenario, **options: same_as_one(scenario, count, env=env, **options)


def tied():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 3))
    model[2].weight = model[0].weight
    return model


def test_the_weights_move_on_the_device_as_they_do_on_the_cpu(same):
    def scenario(w):
        learn = learner(w, 8, model=tied, loss_func=CrossEntropyLossFlat(weight=tensor([1.0, 2, 3])), opt_func=Adam)
        start, places = learn.model[0].weight.clone(), Note(lambda learn: (learn.pred.device.type, learn.x.device.type))
        result = fitted(w, learn, cbs=places)
        assert w.is_oracle or set(places.notes) == {("xla", "xla")}
        assert learn.model[2].weight is learn.model[0].weight and learn.model[0].weight.is_cpu
        return result, float((learn.model[0].weight - start).abs().max())

    assert same(scenario)[1] > 0.02


def test_batch_norm_has_torchs_statistics(same):
    same(lambda w: fitted(w, learner(w, 8, train=54, norm=True, opt_func=partial(SGD, mom=0.9))))


def test_fine_tune_lr_find_metrics_predictions_and_files(same, tmp_path):
    def scenario(w):
        sets = Datasets(points(60), [ItemGetter(0), ItemGetter(1)], splits=[range(49), range(49, 60)])
        metrics = [accuracy, F1Score(average="macro"), AvgMetric(lambda pred, y: pred.max())]
        learn = learner(w, dls=lambda: sets.dataloaders(bs=w.bs(8), num_workers=0), splitter=halves, metrics=metrics)
        with w.ctx(learn):
            found = learn.lr_find(num_it=20, end_lr=1, show_plot=False)
            learn.fine_tune(
                1, cbs=[SaveModelCallback(with_opt=True), GradientAccumulation(w.bs(16)), GradientClip(0.1)]
            )
            learn.save("both")
            learn.fit(1)
            learn.load("both")
            learn.fit(1)
            learn.export()
            return found.valley, report(learn), learn.get_preds(with_loss=True), learn.predict(points(1)[0])[2]

    def elsewhere(w):
        prediction = load_learner("export.pkl").predict(points(1)[0])[2]
        assert "torch_xla" not in sys.modules
        return prediction

    assert_close(same(scenario, folder=tmp_path)[3], oracle(elsewhere, folder=tmp_path))


def test_spmd_spreads_each_batch_over_the_devices():
    def scenario(w):
        import torch_xla

        note = Note(lambda learn: torch_xla._XLAC._get_xla_sharding_spec(learn.x))
        fitted(w, learner(w, 8, train=16), 1, cbs=note)
        return note.notes

    assert ranks(scenario, 1, env=SPMD) == [["{devices=[4,1]0,1,2,3}"] * 2]


@pytest.mark.parametrize("count", [1, 2])
def test_compilation_stops_after_the_second_epoch_and_nothing_falls_back(count):
    def scenario(w):
        from torch_xla.debug import metrics

        set_seed(0)
        images = [(TensorImage(torch.rand(3, 8, 8)), TensorCategory(index % 3)) for index in range(40)]
        make = partial(TfmdDL, bs=6, num_workers=0, after_batch=aug_transforms())
        dls = DataLoaders(make(images[:29], shuffle=True), make(images[29:]))
        model = nn.Sequential(ConvLayer(3, 4), PoolFlatten(), nn.Dropout(0.2), nn.Linear(4, 3))
        compiled = []
        count = Callback(after_epoch=lambda _: compiled.append(metrics.metric_data("CompileTime")[0]))
        fitted(w, Learner(dls, model, CrossEntropyLossFlat(), metrics=accuracy), 5, cbs=count)
        return compiled, [name for name in metrics.counter_names() if "aten::" in name]

    for compiled, fallbacks in ranks(scenario, count, env=XLA):
        assert compiled[1] == compiled[-1] and fallbacks == []


def test_the_forward_pass_of_a_step_is_executed_once():
    """A value that is read before the step's graph is flushed has the forward pass run for it, and then again."""

    def scenario(w):
        from torch_xla.debug import metrics

        executions = []
        loss = CrossEntropyLossFlat(weight=tensor([1.0, 2, 3]))
        learn = learner(w, train=48, loss_func=loss)
        count = lambda *_: executions.append((metrics.metric_data("ExecuteTime") or [0])[0])
        learn.model.register_forward_pre_hook(per_rank(count))
        reduce = (backend := w.fd.process_state()._backend).all_reduce

        def flushing_first(tensor):
            count()
            reduce(tensor)

        backend.all_reduce = flushing_first
        fitted(w, learn, 1)
        forward, gradients, _, next_forward = executions[9:13]
        return gradients - forward, next_forward - forward

    # Nothing runs before the gradients are reduced. Then: both passes, the reduced gradients, the step, the smoothing.
    assert ranks(scenario, env=XLA) == [[0, 4]] * 2


def test_a_loss_of_the_users_own_is_computed_on_the_global_batch():
    root = lambda pred, y: F.cross_entropy(pred, y).sqrt()
    same_as_one(lambda w: fitted(w, learner(w, 8, loss_func=root)), 2, env=XLA)


def test_the_next_batch_is_loaded_before_the_loss_is_read():
    def scenario(w):
        events = []
        noted = lambda items: (events.append("load"), td.default_collate(items))[1]
        dls = lambda: DataLoaders(td.DataLoader(points(12), 4, collate_fn=noted), td.DataLoader(points(1), 4))
        first = Callback(after_batch=lambda cb: events.append("read") if cb.training else None)
        fitted(w, learner(w, dls=dls), 1, cbs=first)
        return events

    assert ranks(scenario, 1, env=XLA) == [["load", "load", "read", "load", "read", "read"]]


def test_the_loader_keeps_its_attributes_and_its_exceptions():
    def scenario(w):
        def failing(items):
            if len(items) < 4:
                raise OSError("bad file")
            return td.default_collate(items)

        dl = td.DataLoader(points(10), 4, collate_fn=failing)
        note = Note(lambda learn: (learn.dl.batch_sampler, learn.dl.dataset) == (dl.batch_sampler, dl.dataset))
        learn = learner(w, dls=lambda: DataLoaders(dl, dl))
        with pytest.raises(OSError, match="bad file"):
            fitted(w, learn, cbs=note)
        return note.notes[0], learn.model[0].weight.is_cpu

    assert ranks(scenario, 1, env=XLA) == [[True, True]]


def test_mixed_precision_is_bfloat16_and_fp16_says_so():
    def scenario(w):
        results = []
        for method in (Learner.to_bf16, Learner.to_fp16):
            learn, types = method(learner(w, lr=0.1)), set()
            learn.model[0].register_forward_hook(lambda _, __, out, types=types: types.add(str(out.dtype)))
            log = fitted(w, learn, 3)["log"]
            results.append((list(types), log[-1][0] < log[0][0]))
        return results

    [outcome] = job(scenario, 1, env=XLA)
    assert outcome.value == [[["torch.bfloat16"], True]] * 2, outcome.err
    assert "to_fp16() trains in bfloat16" in outcome.err


def test_a_checkpoint_resumes_to_the_bit():
    def scenario(w):
        def attempt(folder, stop=None):
            def crash(cb):
                if cb.train_iter == stop:
                    raise KeyError

            learn = learner(w, dropout=0.3)
            return fitted(w, learn, cbs=[w.fd.CheckpointCallback(folder, 2), Callback(before_batch=crash)])

        with pytest.raises(KeyError):
            attempt("broken", 5)
        return attempt("broken"), attempt("whole")

    for resumed, unbroken in ranks(scenario, env=XLA):
        assert_close(resumed, unbroken, 0)


def test_it_is_imported_only_when_chosen_and_refuses_sharding():
    def unchosen(w):
        fitted(w, learner(w), 1)
        return w.fd.process_state().backend, "torch_xla" in sys.modules

    def sharded(w):
        with pytest.raises(RuntimeError, match="does not work on XLA"):
            fitted(w, learner(w), options={"shard": "optimizer"})
        return w.fd.process_state().backend

    assert ranks(unchosen, env={"PJRT_DEVICE": "CPU", "FASTAI_DIST_DEVICE": ""}) == [["gloo", False]] * 2
    assert ranks(sharded, 1, env=XLA) == ["xla"]


def test_the_start_up_check_catches_a_reduction_that_does_not_reduce():
    def scenario(w):
        backend = w.fd.process_state()._backend
        backend.native = True  # XLA's CPU device has no collectives between processes, and does not say so
        with pytest.raises(RuntimeError, match="all-reduce of ones over 2 ranks gave 1"):
            backend.check(2)

    ranks(scenario, env=XLA)


def as_on_a_tpu(chips):
    """Claim a chip for rank 1 of 4, and return the variables with which the runtime would have been started."""
    from fastai_dist.backends import xla

    class Started(Exception):
        pass

    def start(*arguments):
        raise Started(arguments, {name: value for name, value in os.environ.items() if "TPU_" in name})

    xla.xr.device_type = lambda: "TPU"
    xla.xla_internals.tpu.num_available_chips = lambda: chips
    xla.xla_internals.pjrt.initialize_multiprocess = start
    with pytest.raises(Started) as started:
        xla.XlaBackend().claim(xla.DeviceRequest(1, 4, 4))
    return started.value.args


def test_fewer_ranks_than_chips_are_refused_before_the_runtime_starts():
    def scenario(w):
        with pytest.raises(RuntimeError, match="4 ranks were started on a machine with 8 TPU chips.*leave out -n"):
            as_on_a_tpu(chips=8)

    ranks(scenario, 1, env=XLA)


@pytest.mark.parametrize("addresses, kept", [("local", False), ("localhost:1,localhost:2", True)])
def test_a_preset_for_one_process_is_dropped_and_a_real_topology_is_kept(addresses, kept):
    preset = {"TPU_PROCESS_ADDRESSES": addresses, "CLOUD_TPU_TASK_ID": "0"}
    [[arguments, variables]] = ranks(lambda w: as_on_a_tpu(chips=4), 1, env={**XLA, **preset})
    assert arguments == [1, 4]
    assert {name: variables[name] for name in preset if name in variables} == (preset if kept else {})


def test_thread_replicas_are_pointed_to_spmd():
    def refused(w):
        with pytest.raises(RuntimeError, match="threads.*SPMD"):
            fitted(w, learner(w))

    ranks(lambda w: in_threads(lambda index: refused(w)), 1, env=THREADS)


def in_threads(func):
    """Runs `func(index)` as torch_xla.launch runs the replicas of a process: a thread for each device."""
    from torch_xla import runtime
    from torch_xla._internal import pjrt

    results = pjrt._run_thread_per_device(0, 1, lambda: func(runtime.global_ordinal()), pjrt.initialize_multiprocess)
    return [results[index] for index in sorted(results)]


def test_our_reducer_on_xlas_own_all_reduce_between_threads():
    def batches():
        set_seed(0)
        return mlp(), [td.default_collate(points(16, seed)) for seed in range(3)]

    def on_the_cpu(w):
        model, data = batches()
        dls = DataLoaders(DataLoader(data, bs=None), DataLoader([], bs=None))
        Learner(dls, model, CrossEntropyLossFlat(), SGD).fit(1, 0.5)
        return model.state_dict(), batches()[0].state_dict()

    def scenario(w):
        import torch_xla

        from fastai_dist.backends.xla import XlaBackend
        from fastai_dist.model.buckets import TracedBucket

        first, data = batches()
        meeting, turn = threading.Barrier(4, timeout=60), threading.Lock()

        def sync():  # the CPU device needs the replicas to compile one at a time, and then to run together
            meeting.wait()
            with turn:
                torch_xla.sync()
            meeting.wait()

        def replica(index):
            backend, model = XlaBackend(), deepcopy(first).to(torch_xla.device())
            backend.native, opt = True, SGD(params(model), 0.5)
            for x, y in data:
                x, y = (t.chunk(4)[index].to(torch_xla.device()) for t in (x, y))
                F.cross_entropy(model(x), y).backward()
                bucket = TracedBucket(params(model))
                bucket.collect()
                bucket.flat = bucket.flat / 4
                backend.all_reduce(bucket.flat)
                bucket.assign_gradients(bucket.had_gradient)
                opt.step()
                opt.zero_grad()
                sync()
            return {name: value.cpu() for name, value in model.state_dict().items()}

        return in_threads(replica)

    trained, start = oracle(on_the_cpu)
    assert not torch.allclose(trained["0.weight"], start["0.weight"], atol=1e-3)
    assert_close(ranks(scenario, 1, env=THREADS)[0], [trained] * 4)
