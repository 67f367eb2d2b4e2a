"""Keeps signed Python objects in the job's store, which anyone who can reach its port may write to."""

import pickle
from typing import Any

import torch.distributed as dist

from .signing import BadSignature, Signer


class SignedStore:
    """Signs each value for its key, and verifies it before it is unpickled."""

    def __init__(self, store: dist.Store, signer: Signer) -> None:
        self._store = store
        self._signer = signer

    def set(self, key: str, value: Any) -> None:
        """Put a picklable value of less than 8 MiB under `key`."""
        self._store.set(key, self._signer.sign(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), key))  # type: ignore[arg-type]

    def get(self, *keys: str) -> list[Any]:
        """Return the values under `keys`, which must be there."""
        return [pickle.loads(self._verified(signed, key)) for key, signed in zip(keys, self._store.multi_get([*keys]))]

    def _verified(self, signed: bytes, key: str) -> bytes:
        try:
            return self._signer.verified(signed, key)
        except BadSignature:
            raise forged("in the job's store") from None


def forged(where: str) -> BadSignature:
    """Build the error for a message with a bad signature, after all ranks have shown that they have the secret."""
    return BadSignature(
        f"A message {where} was not signed by one of its ranks, and was not read. Something else writes to the job's "
        "ports: put them behind a firewall."
    )
