"""Opening what `weights=` names. Files are memory-mapped, so only the rows that are asked for are read."""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from fastcore.foundation import L
from safetensors import safe_open
from torch import Tensor

from ...compat.pytorch.torch_internals import uncompiled_name
from ...errors import DistributedError

WeightsChoice: TypeAlias = str | os.PathLike[str] | Mapping[str, Tensor]

# What to look for in a folder, best first.
_IN_A_FOLDER = (
    *("model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_WRAPPING_KEYS = ("model", "state_dict", "model_state_dict")  # fastai's, Lightning's, and that of torch's tutorial
_LFS_POINTER = b"version https://git-lfs"


def open_weights(weights: WeightsChoice) -> dict[str, Tensor]:
    """Return the tensors of a state dict, a file or a folder, by name."""
    found = _tensors_of(weights, "weights") if isinstance(weights, Mapping) else _open_path(Path(weights).expanduser())
    return {uncompiled_name(name): tensor for name, tensor in found.items()}


def _open_path(path: Path) -> dict[str, Tensor]:
    if not path.exists():
        raise FileNotFoundError(
            f"weights: there is no {path}. Give a file or a folder that every machine has. For a model on the "
            "Hugging Face Hub, huggingface_hub.snapshot_download(name) gives one."
        )
    files = _choose_files(path) if path.is_dir() else [path]
    if files[0].suffix == ".json":
        files = _listed_in(files[0])
    tensors: dict[str, Tensor] = {}
    for file in files:
        part = _open_file(file)
        if twice := part.keys() & tensors.keys():
            raise DistributedError(f"weights: several files in {path} have {min(twice)}. Name the one to load.")
        tensors.update(part)
    return tensors


def _choose_files(folder: Path) -> list[Path]:
    for pattern in _IN_A_FOLDER:
        files = sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))  # such as macOS's ._x
        if len(files) > 1 and pattern.endswith(".json"):
            raise DistributedError(f"weights: {folder} has {files[0].name} and {files[1].name}. Name the one to load.")
        if files:
            return files
    raise FileNotFoundError(f"weights: {folder} has no .safetensors file and no pytorch_model.bin. Name the file.")


def _listed_in(index: Path) -> list[Path]:
    _refuse_placeholder(index)
    try:
        files = [index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DistributedError(f"weights: {index} is not an index with a weight_map ({error!r}).") from None
    if missing := [file.name for file in files if not file.exists()]:
        raise FileNotFoundError(f"weights: {index} lists {', '.join(missing)}, which is not there. Download it again.")
    return files


def _refuse_placeholder(file: Path) -> None:
    with file.open("rb") as opened:
        start = opened.read(64)
    if _LFS_POINTER in start:
        raise DistributedError(f"weights: {file} is a Git LFS pointer, and not the file itself. Run `git lfs pull`.")
    if not start:
        raise DistributedError(f"weights: {file} is empty. Download or save it again.")


def _open_file(file: Path) -> dict[str, Tensor]:
    _refuse_placeholder(file)
    with file.open("rb") as opened:
        is_safetensors = file.suffix == ".safetensors" or opened.read(9)[8:] == b"{"  # a cache's blobs have no suffix
    try:
        if is_safetensors:
            with safe_open(file, "pt") as tensors:
                return {name: tensors.get_tensor(name) for name in tensors.keys()}  # noqa: SIM118 - it is no dict
        state = load_weights_only(file, mmap=can_be_mapped(file))
    except Exception as error:
        kind = "safetensors file" if is_safetensors else "torch state dict"
        raise DistributedError(
            f"weights: {file} is cut short, damaged, or no {kind}. Download it again, or save a model's state_dict() "
            f"and not the model or the Learner. ({type(error).__name__}: {str(error).partition(chr(10))[0][:120]})"
        ) from error
    return _tensors_of(state, str(file))


def can_be_mapped(file: str | os.PathLike[str]) -> bool:
    """Return whether a file of `torch.save` can be memory-mapped. One that was compressed afterwards cannot."""
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())


def load_weights_only(file: str | os.PathLike[str], mmap: bool) -> Any:
    """Load a file of `torch.save` onto the host, allowing only the further types that `learn.save` writes."""
    kinds: list[Any] = [L, np.dtype, np.float64(0).__reduce__()[0], *(getattr(np.dtypes, n) for n in np.dtypes.__all__)]
    # torch keeps one set for all threads. As pairs, ours are neither taken out by `learn.load`, nor take its own out.
    with torch.serialization.safe_globals([(kind, f"{kind.__module__}.{kind.__qualname__}") for kind in kinds]):
        return torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)


def _tensors_of(state: object, source: str) -> dict[str, Tensor]:
    if isinstance(state, Mapping):
        state = next((state[key] for key in _WRAPPING_KEYS if isinstance(state.get(key), Mapping)), state)
        if tensors := {str(name): value for name, value in state.items() if isinstance(value, Tensor)}:
            return tensors
    raise DistributedError(f"weights: {source} holds no tensors by name. Save a model's state_dict().")
