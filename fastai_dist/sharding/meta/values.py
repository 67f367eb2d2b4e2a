"""Working out a model's values, from stored weights or from its constructor, one tensor at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from fastai.learner import Learner
from torch import Tensor, nn

from ...common.digest import digest_text
from ...common.nested import map_tensors, tensors_in
from ...compat.pytorch.meta_internals import is_hugging_face_model, own_initializer
from ...compat.pytorch.sharding_internals import parameter_slots
from ...compat.pytorch.torch_internals import local_shard, plain_attributes, uncompiled_name
from ...errors import DistributedError
from ...model import optimizers
from . import recording
from .key_matching import list_names, match
from .weight_files import WeightsChoice, open_weights

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_SAMPLED_TENSORS = 16
_SAMPLED_VALUES = 64


def is_on_meta(model: nn.Module) -> bool:
    """Return whether any of the model's parameters or buffers is on the meta device."""
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


class ModelValues:
    """The values for a model. The constructor does all that may fail, and changes nothing; `apply` puts them in.

    With a `mesh`, a meta parameter becomes a DTensor on `device`, and only this rank's rows of it are read and kept.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: WeightsChoice | None,
        seed: int,
        mesh: "DeviceMesh | None",
        device: torch.device,
    ) -> None:
        self.model = model
        self.notices: list[str] = []
        self._mesh = mesh
        self._device = device
        self._stored: dict[Tensor, Tensor] = {}  # by the model's tensor
        self._new_adapters: set[Tensor] = set()
        if weights is not None:
            self._find_stored(weights)
        names = _meta_tensors(model)
        self._new = {
            tensor: self._replacement(tensor, self._stored[tensor]) for tensor in names if tensor in self._stored
        }
        self._compute({t: name for t, name in names.items() if t not in self._new}, seed, weights is not None)

    def _find_stored(self, weights: WeightsChoice) -> None:
        source = "The state dict" if isinstance(weights, Mapping) else str(weights)
        stored = open_weights(weights)
        found = match(self.model, stored, source)
        self.notices += found.notices
        self._new_adapters = found.new_adapters
        for tensor, (first, *others) in found.keys.items():
            self._stored[tensor] = stored[first]
            for other in others:
                if not torch.equal(self._own_rows(tensor, stored[first]), self._own_rows(tensor, stored[other])):
                    raise DistributedError(
                        f"{first} and {other} differ in {source}, and are one tied weight in the model. Untie them."
                    )

    def digest(self) -> str:
        """Return a digest of a sample of the stored values, to check that all machines have the same file."""
        tensors = list(self._stored.values())
        sample = tensors[:: max(1, len(tensors) // _SAMPLED_TENSORS)]
        values = [torch.atleast_1d(tensor)[:1].flatten()[:_SAMPLED_VALUES].tolist() for tensor in sample]
        return digest_text(repr(values))

    def _mesh_for(self, tensor: Tensor) -> "DeviceMesh | None":
        will_be_sharded = isinstance(tensor, nn.Parameter) and tensor.is_meta and tensor.ndim > 0
        return self._mesh if will_be_sharded else getattr(tensor, "device_mesh", None)

    def _own_rows(self, tensor: Tensor, whole: Tensor) -> Tensor:
        """Return the rows of `whole`, the value of the model's `tensor`, that this rank keeps."""
        if (mesh := self._mesh_for(tensor)) is None:
            return whole
        from .. import dtensors  # DTensor is slow to import

        return whole[dtensors.own_rows(len(whole), mesh)]

    def _replacement(self, tensor: Tensor, whole: Tensor) -> Tensor:
        """Return the tensor or Parameter, sharded if need be, that replaces a meta tensor whose value is `whole`."""
        mesh = self._mesh_for(tensor)
        rows = self._own_rows(tensor, whole.detach())
        device = torch.device("cpu") if mesh is None else self._device
        kept = rows.to(device, tensor.dtype, copy=True, memory_format=torch.contiguous_format)
        if mesh is not None:
            from .. import dtensors

            kept = dtensors.from_rows(kept, tensor.shape, mesh)
        return nn.Parameter(kept, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else kept

    def _compute(self, pending: dict[Tensor, str], seed: int, has_weights: bool) -> None:
        """Compute the tensors that are not stored, by replaying their constructors or else `reset_parameters()`."""
        if changed := [name for tensor, name in pending.items() if recording.was_changed_unrecorded(tensor)]:
            raise DistributedError(
                f"What was done to {list_names(changed)} after the model was built is lost, since the meta device "
                "keeps no values. Do it inside `with torch.device('meta'):`, where it is recorded."
            )
        seed -= recording.first_call(list(pending))
        random = []

        def replay_pending() -> list[str]:
            done = []
            for tensor in list(pending):
                if replayed := recording.replay(tensor, seed):
                    self._new[tensor] = self._replacement(tensor, replayed.value)
                    done.append(pending.pop(tensor))
                    if replayed.is_random and tensor not in self._new_adapters:
                        random.append(done[-1])
            return done

        if has_weights:
            replay_pending()
        if pending:
            self._initialize(_hugging_face_initializers(self.model))
            replay_pending()
        if pending:
            self._initialize(_layer_initializers(self.model, pending))
            self.notices.append(
                f"{list_names(replay_pending())} got their values from reset_parameters(), and any other "
                "initialisation is lost. To keep it, build and convert the model inside "
                "`with torch.device('meta'):`, after importing fastai_dist."
            )
        if pending:
            raise DistributedError(
                f"Nothing gives a value to {list_names(pending.values())}. Import fastai_dist first, and then build, "
                "initialise and convert the model inside `with torch.device('meta'):`."
            )
        if has_weights and random:
            self.notices.append(
                f"{list_names(random)} are random and not stored with the weights, so they are drawn anew."
            )

    def _initialize(self, initializers: list[Callable[[], object]]) -> None:
        """Run the initializers on the meta device, so that they are recorded and change no real tensor."""
        with _all_on_meta(self.model), torch.device("meta"), torch.no_grad():
            for initialize in initializers:
                initialize()

    @torch.no_grad()
    def apply(self, learn: Learner) -> None:
        """Put the values in the model, and have the optimizer train the new parameters."""
        for tensor, whole in self._stored.items():
            if not tensor.is_meta:
                local_shard(tensor).copy_(self._own_rows(tensor, whole))
        _replace_tensors(self.model, self._new)
        optimizers.replace_parameters(learn.opt, {id(old): new for old, new in self._new.items()})


def _meta_tensors(model: nn.Module) -> dict[Tensor, str]:
    """Return the parameters, buffers and plain attributes that are on the meta device, each with a name."""
    named = [*model.named_parameters(), *model.named_buffers()]
    for prefix, module in model.named_modules():
        for name, value in plain_attributes(module):
            named += [(f"{prefix}.{name}".lstrip("."), tensor) for tensor in tensors_in(value)]
    names: dict[Tensor, str] = {}
    for name, tensor in named:
        if tensor.is_meta:
            names.setdefault(tensor, uncompiled_name(name))
    return names


def _replace_tensors(model: nn.Module, new: Mapping[Tensor, Tensor]) -> None:
    for slot in parameter_slots(model):
        if isinstance(param := new.get(slot.get()), nn.Parameter):
            slot.set(param)
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer in new:
                setattr(module, name, new[buffer])
        for name, value in list(plain_attributes(module)):
            if any(tensor in new for tensor in tensors_in(value)):
                vars(module)[name] = map_tensors(lambda tensor: new.get(tensor, tensor), value)


@contextmanager
def _all_on_meta(model: nn.Module) -> Iterator[None]:
    placeholders: dict[Tensor, Tensor] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_meta:
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            is_parameter = isinstance(tensor, nn.Parameter)
            placeholders[tensor] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
    _replace_tensors(model, placeholders)
    try:
        yield
    finally:
        _replace_tensors(model, {placeholder: tensor for tensor, placeholder in placeholders.items()})


def _hugging_face_initializers(module: nn.Module) -> list[Callable[[], object]]:
    if is_hugging_face_model(module):
        return [module.initialize_weights]  # type: ignore[list-item]
    return [initialize for child in module.children() for initialize in _hugging_face_initializers(child)]


def _layer_initializers(module: nn.Module, pending: Mapping[Tensor, str]) -> list[Callable[[], object]]:
    """Return the initializers of the layers that have a `pending` tensor, children first as in a constructor."""
    found = [initialize for child in module.children() for initialize in _layer_initializers(child, pending)]
    has_pending = any(tensor in pending for tensor in (*module.parameters(), *module.buffers()))
    initialize = own_initializer(module)
    return [*found, initialize] if has_pending and initialize else found
