"""Fast digests of tensors, bytes and text. They find accidental differences, and are no defence against forgery."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
import xxhash
from torch import Tensor

from .nested import plain

_ROW_WORDS = 1021  # of 8 bytes. A prime, so that the rows do not line up with those of a matrix.


def digest_bytes(data: bytes | bytearray | memoryview | np.ndarray) -> bytes:
    """Return a 16-byte digest of a contiguous buffer."""
    return xxhash.xxh3_128_digest(data)  # type: ignore[arg-type]


def digest_text(text: str) -> str:
    """Return a digest of the text, as 32 hexadecimal digits."""
    return digest_bytes(text.encode(errors="surrogatepass")).hex()


def digest(tensors: Iterable[Tensor]) -> bytes:
    """Return a 16-byte digest of the tensors' dtypes, shapes and bits, which is the same on any device.

    Each tensor is first summed by row and by column on its own device, so little is copied to the host, and the host
    waits once for each device. Values that have only changed places give another digest.
    """
    hashed = xxhash.xxh3_128()
    reduced = []
    for tensor in tensors:
        hashed.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        reduced += [_reduce(part) for part in _dense_parts(plain(tensor.detach()))]
    by_device = defaultdict(list)
    for part in reduced:
        by_device[part.device].append(part)
    on_host = {
        device: iter(torch.cat(parts).cpu().split([len(part) for part in parts])) for device, parts in by_device.items()
    }
    for part in reduced:
        hashed.update(next(on_host[part.device]).numpy().tobytes())
    return hashed.digest()


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_meta:
        return []
    if tensor.device.type == "xla":  # it would compile a program for each shape
        return [tensor.cpu()]
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return [sparse.indices(), sparse.values()]
    return [tensor.resolve_conj().resolve_neg()]


def _reduce(tensor: Tensor) -> Tensor:
    """Return the sums of the rows and columns of the tensor's bits, and the bytes that fill no row."""
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.element_size() % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    end = len(data) - len(data) % (8 * _ROW_WORDS)
    if not end:
        return data
    words = data[:end].view(torch.int64).view(-1, _ROW_WORDS)
    reductions = (words.sum(0), words.sum(1), words.amax(1))  # in a sum, flips of the top bit cancel in pairs
    return torch.cat([data[end:], *(reduction.view(torch.uint8) for reduction in reductions)])
