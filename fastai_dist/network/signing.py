"""Signs the messages of a job with its secret, so that nothing from a stranger is ever unpickled."""

import hashlib
import hmac

from ..errors import DistributedError
from .secret import job_secret

_SIGNATURE_BYTES = hashlib.sha256().digest_size


class BadSignature(DistributedError):
    """A message was not signed with this process's secret."""


class Signer:
    """Signs and verifies with this process's secret, within a `scope`: a job's id, or none before there is a job."""

    def __init__(self, scope: str = "") -> None:
        self._keyed = hmac.new(job_secret(), scope.encode() + b"\0", hashlib.sha256)

    def sign(self, message: bytes, context: str) -> bytes:
        """Return the signature followed by `message`. `context` says where it belongs, such as its key in the store."""
        return self._signature(message, context) + message

    def verified(self, signed: bytes, context: str) -> bytes:
        """Return the message that `sign` was given. Raise `BadSignature` if the secret, scope or context differs."""
        message = signed[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signed[:_SIGNATURE_BYTES], self._signature(message, context)):
            raise BadSignature("A message was not signed with this job's secret. Give every machine the same secret.")
        return message

    def _signature(self, message: bytes, context: str) -> bytes:
        signature = self._keyed.copy()
        signature.update(context.encode(errors="backslashreplace") + b"\0")
        signature.update(message)
        return signature.digest()
