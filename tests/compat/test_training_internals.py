"""The names of fastai and torch that training patches or reads are where we expect them. Each fails by its name."""

import contextlib
import inspect
import pkgutil

import pytest
from fastai.vision.all import *

from tests.harness import oracle

# What we wrap or call, with the first parameters that we count on.
FUNCTIONS = {
    "fastai.learner:Learner._with_events": ["self", "f", "event_type", "ex", "final"],
    "fastai.learner:Learner._call_one": ["self", "event_name"],
    "fastai.learner:Learner.add_cbs": ["self", "cbs"],
    "fastai.learner:Learner._do_one_batch": ["self"],
    "fastai.learner:Learner._do_grad_opt": ["self"],
    "fastai.learner:Learner._backward": ["self"],
    "fastai.learner:Learner.one_batch": ["self", "i", "b"],
    "fastai.learner:Learner.validate": ["self", "ds_idx", "dl", "cbs"],
    "fastai.learner:Learner.get_preds": ["self", "ds_idx", "dl"],
    "fastai.learner:Learner.tta": ["self", "ds_idx", "dl"],
    "fastai.learner:Learner.export": ["self", "fname"],
    "fastai.learner:_maybe_item": ["t"],
    "fastai.learner:save_model": ["file", "model"],
    "fastai.learner:load_model": ["file", "model"],
    "fastai.learner:load_learner": ["fname"],
    "fastai.learner:distrib_barrier": [],
    "fastai.text.learner:load_model_text": ["file", "model"],
    "fastai.torch_core:maybe_gather": ["x", "axis"],
    "fastai.optimizer:Lookahead._copy_weights": ["self"],
    "fastai.callback.core:GatherPredsCallback.all_tensors": ["self"],
    "fastai.callback.training:GradientAccumulation.after_loss": ["self"],
    "fastai.callback.training:GradientAccumulation.before_step": ["self"],
    "fastai.callback.mixup:MixUp.before_batch": ["self"],
    "fastai.callback.mixup:MixHandler.lf": ["self", "pred"],
    "fastai.vision.gan:_tk_mean": ["fake_pred"],
    "fastai.vision.gan:_tk_diff": ["real_pred"],
    "torch.nn.functional:batch_norm": [
        "input",
        "running_mean",
        "running_var",
        "weight",
        "bias",
        "training",
        "momentum",
        "eps",
    ],
    "torch.autograd:backward": ["tensors"],
    "torch.distributed.nn.functional:_AllGather.forward": ["ctx", "group", "tensor"],
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module": [],
}
KERNELS = [
    *(f"_foreach_{name}" for name in ("add_", "addcdiv_", "addcmul_", "copy_", "mul_", "sqrt", "zero_")),
    *(f"batch_norm_{name}" for name in ("update_stats", "stats", "gather_stats_with_counts", "elemt")),
    *("batch_norm_backward_reduce", "batch_norm_backward_elemt", "_fused_adam_", "_fused_adamw_"),
    *("ops.aten.native_batch_norm_backward", "nn.modules.batchnorm._BatchNorm"),
    *("_C._current_graph_task_id", "_C.DisableTorchFunctionSubclass"),
]
torch_loader = lambda: torch.utils.data.DataLoader([0])
ATTRIBUTES = {
    "Tensor._base": lambda: torch.ones(2)[:1]._base.shape == (2,),
    "Tensor._version": lambda: torch.ones(1).add_(1)._version == 1,
    "DTensor._local_tensor": lambda: hasattr(pkgutil.resolve_name("torch.distributed.tensor:DTensor"), "_local_tensor"),
    "Module._compiled_call_impl": lambda: nn.Tanh()._compiled_call_impl is None,
    "Module._forward_hooks": lambda: nn.Tanh()._forward_hooks == nn.Tanh()._forward_pre_hooks == {},
    "DataLoader._iterator": lambda: torch_loader()._iterator is None,
    "DataLoader._index_sampler": lambda: list(torch_loader()._index_sampler) == [[0]],
    "AccumulateGrad.variable": lambda: (
        (x := torch.ones(1, requires_grad=True)).exp().grad_fn.next_functions[0][0].variable is x
    ),
    "profiler._is_profiler_enabled": lambda: torch.autograd.profiler._is_profiler_enabled is False,
    "Callback._default": lambda: Callback._default == "learn",
    "Recorder._train_mets": lambda: isinstance(Recorder._train_mets, property),
    "Recorder._valid_mets": lambda: isinstance(Recorder._valid_mets, property),
    "DataLoaders._device": lambda: "_device" in vars(DataLoaders(DataLoader([0]), device="cpu")),
    "DataLoader.fake_l": lambda: DataLoader([0], num_workers=3).fake_l.num_workers == 3,
}


@pytest.fixture(scope="module")
def parameters():
    """From a process that has not imported us, and so has no wrappers of ours."""

    def scenario(w):
        found = {}
        for name in FUNCTIONS:
            with contextlib.suppress(AttributeError, ImportError):
                found[name] = list(inspect.signature(pkgutil.resolve_name(name)).parameters)
        return found

    return oracle(scenario)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_function_has_its_parameters(parameters, name):
    assert parameters[name][: len(FUNCTIONS[name])] == FUNCTIONS[name]


@pytest.mark.parametrize("name", KERNELS)
def test_torch_has(name):
    assert callable(operator.attrgetter(name)(torch))


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_the_attribute_means_what_we_expect(name):
    assert ATTRIBUTES[name]()


def test_a_graph_shows_its_parameters_and_its_reentrant_checkpoints():
    from fastai_dist.compat.pytorch.torch_internals import function_of, graph_nodes

    layer = nn.Linear(2, 2)
    x = torch.ones(2, requires_grad=True)
    checkpointed = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True)
    assert any(getattr(node, "variable", None) is layer.weight for node in graph_nodes([layer(x)]))
    assert function_of(next(graph_nodes([checkpointed]))).__name__ == "CheckpointFunction"


def test_a_patch_of_torch_is_seen_by_one_thread_only():
    from fastai_dist.compat.patching import replaced_on_this_thread

    seen = []
    with replaced_on_this_thread(torch.distributed, "is_available", lambda original: "replaced"):
        thread = threading.Thread(target=lambda: seen.append(torch.distributed.is_available()))
        thread.start()
        thread.join()
        seen.append(torch.distributed.is_available())
    assert [*seen, torch.distributed.is_available()] == [True, "replaced", True]
