"""The secret that a job's processes share: from the environment, or from a file that is made on first use."""

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from .. import settings
from ..errors import DistributedError


def job_secret() -> bytes:
    """Return this process's secret. It is empty only if the user has chosen to trust the network."""
    if given := os.fsencode(os.environ.get(settings.SECRET, "")).strip():  # one read from a file ends in a newline
        return given
    return b"" if settings.trusts_network() else _stored_secret(secret_file())


def secret_file() -> Path:
    """Return the path of the secret, in the user's config folder."""
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    return Path(folder if os.path.isabs(folder) else os.path.expanduser("~/.config"), "fastai_dist", "secret")


@cache
def _stored_secret(path: Path) -> bytes:
    """Read or make the secret in `path`. Failing that, use the temporary folder, which serves one machine."""
    with suppress(OSError):
        if path.is_absolute():  # else the user has no home
            return _read_or_make(path)
    try:
        return _read_or_make(_private_temporary_folder() / "secret")
    except OSError as error:
        raise DistributedError(
            f"The job's secret can be kept neither in {path} nor in the temporary folder ({error}). "
            f"Set {settings.SECRET} to a long random value, the same for every rank."
        ) from None


def _private_temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"fastai_dist-user-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{folder} is open to another user")
    return folder


def _read_or_make(path: Path) -> bytes:
    """Read the file, which is made first if need be. Of many processes that make it at once, all read the same."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".secret-") as temporary:  # has mode 600
            print(secrets.token_hex(), file=temporary, flush=True)
            os.fsync(temporary.fileno())
            with suppress(FileExistsError):
                os.link(temporary.name, path)  # unlike a rename, this never replaces another process's file
    if path.stat().st_mode & 0o077:  # a copy has lost the mode
        with suppress(OSError):
            path.chmod(0o600)
    if not (secret := path.read_bytes().strip()):
        raise DistributedError(f"{path} is empty. Copy it from the job's other machines, or delete it for a new one.")
    return secret
