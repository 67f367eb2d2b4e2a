"""Saving, loading and exporting: atomic, from rank 0, and in fastai's ordinary formats.

Each public function wraps the one of fastai's that has its name, which it is given as `original`.
"""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from inspect import signature
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from fastai.callback.progress import CSVLogger
from fastai.callback.schedule import LRFinder
from fastai.learner import Learner
from fastai.optimizer import OptimWrapper
from fastai.torch_core import get_model, rank_distrib
from fastcore.foundation import L
from fastcore.xtras import join_path_file
from torch import nn

from ..common.replacing import replacing
from ..compat.patching import patched_attributes
from ..compat.pytorch.torch_internals import uncompiled, uncompiled_name
from ..coordination.alone import warn_if_shared
from ..data.own_gpu import move_to_own_gpu
from ..errors import DistributedError
from ..process.files import reading, record_save
from ..process.state import backend, current_job, is_alone
from ..sharding import is_on_meta, placement_of, unsharded
from ..sharding.allocator import releasing_freed_memory
from ..sharding.meta.weight_files import can_be_mapped
from ..training.session import open_sessions, session_of

if TYPE_CHECKING:
    from ..sharding.fsdp import ShardedModel

File = str | os.PathLike[str] | IO[bytes]


def _unsharded_everywhere(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which `model` and its optimizer are ordinary on every rank: not sharded, not on XLA."""
    in_sessions = (session.placement for session in open_sessions() if session.learn.model is model)
    placement = placement_of(model) or next(in_sessions, None)
    return placement.whole() if placement else nullcontext()


def _weights_on_rank0(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which rank 0 has an ordinary model to write. Its optimizer may stay sharded."""
    placement = placement_of(model)
    # An optimizer that is given ready-made is exported too, and under `alone` every rank writes.
    if placement is None or isinstance(placement.learn.opt_func, OptimWrapper) or is_alone():
        return _unsharded_everywhere(model)
    return placement.unsharded_on_rank0()


class _UncompiledNames:
    """A view of a compiled model whose state dict has the keys that it would have without `torch.compile`."""

    def __init__(self, model: nn.Module) -> None:
        self.model: nn.Module = get_model(model)

    def state_dict(self, keep_vars: bool = False) -> dict[str, Any]:
        state = self.model.state_dict(keep_vars=keep_vars)
        return OrderedDict((uncompiled_name(name), value) for name, value in state.items())

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> object:
        compiled_names = {uncompiled_name(name): name for name in self.model.state_dict()}
        renamed = {compiled_names.get(name, name): value for name, value in state.items()}
        return self.model.load_state_dict(renamed, strict)


def _with_uncompiled_names(model: nn.Module) -> nn.Module | _UncompiledNames:
    is_compiled = any(uncompiled_name(name) != name for name, _ in model.named_modules())
    return _UncompiledNames(model) if is_compiled else model


def _writing(file: File) -> AbstractContextManager[File]:
    """Return a context that yields a temporary path, which then replaces `file`. An open file is used as it is."""
    if isinstance(file, str | os.PathLike):
        warn_if_shared(Path(file))
        return replacing(Path(file))
    return nullcontext(file)


def _is_lr_finder_file(file: File, placement: "ShardedModel") -> bool:
    """Return whether `file` is the one that `lr_find` keeps on each rank, which needs only that rank's shards."""
    folders = [vars(callback).get("tmp_p") for callback in placement.learn.cbs if isinstance(callback, LRFinder)]
    return isinstance(file, str | os.PathLike) and Path(file).parent.name in folders


def _sharded_for(file: File, model: nn.Module) -> "ShardedModel | None":
    """Return the model's placement, if the file can be written or read while the model stays sharded."""
    placement = placement_of(model)
    return placement if placement and (not is_alone() or _is_lr_finder_file(file, placement)) else None


def save_model(original: Callable[..., None], file: File, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Save the model and optimizer from rank 0. If they are sharded, every rank takes part in gathering them."""
    record_save(current_job(), file)
    arguments = signature(original).bind(file, _with_uncompiled_names(model), *args, **kwargs)
    given = arguments.arguments
    with ExitStack() as stack:
        if placement := _sharded_for(file, model):
            from ..sharding.state_dicts import for_saving  # DTensor is slow to import

            stack.enter_context(releasing_freed_memory())
            given["with_opt"] = given.get("with_opt", True) and given["opt"] is not None
            opt = given["opt"] if given["with_opt"] else None
            given["model"], given["opt"] = for_saving(placement, given["model"], opt, local_shards=is_alone())
        else:
            stack.enter_context(_unsharded_everywhere(model))
        if rank_distrib() == 0:
            given["file"] = stack.enter_context(_writing(file))
            original(*arguments.args, **arguments.kwargs)


def load_model(original: Callable[..., None], file: File, model: nn.Module, *args: Any, **kwargs: Any) -> None:
    """Load the model and optimizer from the file as rank 0 sees it. If they are sharded, each rank reads its part."""
    if is_on_meta(model):
        raise DistributedError(
            "The model is on the meta device, which keeps no values. Load it inside learn.distrib_ctx(), or give that "
            "the file as `weights`."
        )
    placement = _sharded_for(file, model)
    if placement is None:
        with _unsharded_everywhere(model), reading(current_job(), file) as source:
            original(source, _with_uncompiled_names(model), *args, **kwargs)
        return
    from ..sharding.state_dicts import for_loading  # DTensor is slow to import

    placement.all_gather_object("a load of sharded state")
    with reading(current_job(), file) as source, releasing_freed_memory():
        arguments = signature(original).bind(source, _with_uncompiled_names(model), *args, **kwargs)
        given = arguments.arguments
        given["device"] = "cpu"
        has_path = isinstance(file, str | os.PathLike)
        if has_path and source is not file:  # torch maps only what has a path
            given["file"] = f"/dev/fd/{source.fileno()}"
        is_mapped = kwargs.get("mmap", has_path and can_be_mapped(given["file"]))
        given["model"], given["opt"] = for_loading(given["model"], given["opt"], is_alone(), is_mapped)
        original(*arguments.args, **{**arguments.kwargs, "mmap": is_mapped})


def export(
    original: Callable[..., None], learn: Learner, fname: str | Path = "export.pkl", *args: Any, **kwargs: Any
) -> None:
    """Export from rank 0 a file that loads without this package. The Learner is left as it was, even in mid-fit."""
    record_save(current_job(), learn.path / fname)
    with _weights_on_rank0(learn.model):
        if rank_distrib() != 0:
            learn.dls.new_empty()  # rank 0's call draws random numbers, and the ranks' generators are to stay equal
            return
        with _as_plain_fastai(learn), _writing(learn.path / fname) as target:
            original(learn, target, *args, **kwargs)


@contextmanager
def _as_plain_fastai(learn: Learner) -> Iterator[None]:
    """Take off the Learner what must not be pickled. Afterwards, restore all its attributes, `opt` included."""
    with ExitStack() as stack:
        stack.callback(vars(learn).update, dict(vars(learn)))
        stack.callback(vars(learn).clear)
        ours = [cb for cb in learn.cbs if type(cb).__module__.startswith("fastai_dist.")]
        learn.cbs = L(cb for cb in learn.cbs if cb not in ours)
        for cb in ours:
            vars(learn).pop(cb.name, None)
        for cb in learn.cbs:
            if isinstance(cb, CSVLogger):
                stack.enter_context(patched_attributes(cb, file=None))  # cannot be pickled, open or closed
        if session := session_of(learn):
            learn.logger = session.logger
        learn.model = get_model(uncompiled(learn.model))
        yield


def load_learner(original: Callable[..., Learner], fname: File, *args: Any, **kwargs: Any) -> Learner:
    """Load an exported Learner from the file as rank 0 sees it. With `cpu=False`, it is on this rank's GPU."""
    job = current_job()
    with reading(job, fname) as source:
        learn = original(source, *args, **kwargs)
    if job or is_alone():  # torch.load moves the tensors, but the loaders still name the exporter's GPU
        move_to_own_gpu(learn.dls, backend().device)
    return learn


def save_encoder(original: Callable[..., None], learn: Learner, file: File) -> None:
    """Save a text Learner's encoder from rank 0."""
    record_save(current_job(), _weights_path(learn, file))
    with _weights_on_rank0(learn.model):
        if rank_distrib() != 0:
            return
        with _writing(_weights_path(learn, file)) as target:
            # Given a path, fastai would add the folder and the suffix again.
            with open(target, "wb") if isinstance(target, Path) else nullcontext(target) as opened:
                original(learn, opened)


def load_encoder(original: Callable[..., Learner], learn: Learner, file: File, *args: Any, **kwargs: Any) -> Learner:
    """Load a text Learner's encoder from the file as rank 0 sees it."""
    path = _weights_path(learn, file)
    with _unsharded_everywhere(learn.model), reading(current_job(), path) as source:
        return original(learn, file if source is path else source, *args, **kwargs)


def load_pretrained(
    original: Callable[..., Learner], learn: Learner, wgts_fname: File, *args: Any, **kwargs: Any
) -> Learner:
    """Load a text Learner's pretrained weights from the file as rank 0 sees it."""
    with unsharded(learn.model), reading(current_job(), wgts_fname) as source:
        return original(learn, source, *args, **kwargs)


def _weights_path(learn: Learner, file: File) -> File:
    """Return the path at which fastai keeps weights of this name. An open file is returned as it is."""
    return join_path_file(file, learn.path / learn.model_dir, ext=".pth")
