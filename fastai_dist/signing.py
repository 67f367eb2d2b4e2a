"""Signs the messages of a job with its secret, so that nothing from a stranger is ever unpickled."""

import hashlib
import hmac
import os

from . import settings
from .errors import DistributedError

_SIGNATURE_BYTES = hashlib.sha256().digest_size


class BadSignature(DistributedError):
    """A message was not signed with this process's secret."""


def sign(message: bytes, context: str) -> bytes:
    """`message` behind its signature. `context` says where it belongs, such as its key in the store."""
    return _signature(message, context) + message


def verified(signed: bytes, context: str) -> bytes:
    """The message that `sign` was given. Raises `BadSignature` if the secret or the context was another."""
    message = signed[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signed[:_SIGNATURE_BYTES], _signature(message, context)):
        raise BadSignature(
            f"A message was not signed with this job's secret. Give every machine the same {settings.SECRET}."
        )
    return message


def _signature(message: bytes, context: str) -> bytes:
    """Without a secret the key is empty: the messages have the same form, and anyone can sign them."""
    signature = hmac.new(os.fsencode(os.environ.get(settings.SECRET, "")), context.encode() + b"\0", hashlib.sha256)
    signature.update(message)
    return signature.digest()
