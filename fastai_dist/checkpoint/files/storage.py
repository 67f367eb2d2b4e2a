"""File operations in a folder of checkpoints, which is on a disk or at any URL that fsspec knows."""

import errno
import io
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec

from ...common.replacing import TEMPORARY_SUFFIX, replacing

CHUNK = 4 << 20
Location = str | os.PathLike[str]


class DamagedFileError(Exception):
    """A file of a checkpoint is missing or corrupt. A failure to reach the storage is another error."""


def locate(path: Location) -> Path | str:
    """Return `path` as an absolute Path, or as a URL whose driver is installed. Makes no connection."""
    text = os.fspath(path)
    collapsed = re.match(r"(\w\w+):/(?!/)", text)
    if collapsed and collapsed[1] in fsspec.available_protocols():
        raise ValueError(f"{text} looks like a URL from which Path has dropped a slash. Give a URL as a str.")
    if "://" not in text:
        return Path(text).expanduser().absolute()
    for protocol in (part.partition("://")[0] for part in text.split("::")):
        try:
            driver = fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            raise ImportError(f"There is no driver for {protocol}:// URLs: {error}") from None
    if driver is fsspec.get_filesystem_class("file") and "::" not in text:
        return Path(fsspec.url_to_fs(text)[1])
    return text.rstrip("/")


class ChecksumWriter(io.RawIOBase):
    """Writes to a file, and keeps the CRC-32 and the first error, which `torch.save` hides behind its own."""

    def __init__(self, file: IO[bytes], with_checksum: bool) -> None:
        self.checksum = 0
        self.error: Exception | None = None
        self._file = file
        self._with_checksum = with_checksum
        self._position = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        try:
            for start in range(0, len(view), CHUNK):  # a driver copies all that it is given
                chunk = view[start : start + CHUNK]
                self._file.write(chunk)
                if self._with_checksum:
                    self.checksum = zlib.crc32(chunk, self.checksum)
        except Exception as error:
            self.error = self.error or error
            raise
        self._position += len(view)
        return len(view)


class Storage:
    """The files of one folder, by their names within it. `location` is what `locate` returned."""

    def __init__(self, location: Path | str, options: dict[str, Any] | None = None) -> None:
        self.location = location
        self._options = options or {}
        self.is_local = isinstance(location, Path)
        if self.is_local:
            self._fs, self._root = fsspec.filesystem("file"), str(location)
        else:
            self._fs, self._root = fsspec.url_to_fs(location, **self._options)

    def with_own_connection(self) -> "Storage":
        """Return the same folder for another thread. fsspec shares file systems, and FTP's has one connection."""
        return self if self._fs.async_impl else Storage(self.location, {**self._options, "skip_instance_cache": True})

    def __str__(self) -> str:
        """Return the location for messages, without a password that the URL may hold."""
        return re.sub(r"(://[^/:@]*):[^/]*@", r"\1:***@", str(self.location))

    def _path(self, name: str) -> str:
        self._fs.invalidate_cache()  # other processes write here too
        return f"{self._root}/{name}"

    def names(self) -> list[str]:
        """List the files and folders directly in this one."""
        try:
            return [path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(self._path(""), detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def exists(self, name: str) -> bool:
        """Return whether there is such a file. Unlike fsspec's `exists`, this raises on a network error."""
        try:
            self._fs.info(self._path(name))
        except FileNotFoundError:
            return False
        return True

    def make_folder(self, name: str = "") -> None:
        """Make the folder, or one in it. An object store has none, and fsspec would try to make the bucket."""
        if not self._fs.async_impl:
            self._fs.makedirs(self._path(name), exist_ok=True)

    def write(self, name: str, data: bytes) -> None:
        """Write a small file in place."""
        self._fs.pipe_file(self._path(name), data)

    def delete(self, name: str) -> None:
        """Delete a file, or a folder of shards, if it is there."""
        path = self._path(name)
        with suppress(FileNotFoundError):
            if not name.endswith(".shards"):
                self._fs.rm_file(path)
                return
            for file in self._fs.find(path):
                self._fs.rm_file(file)
            if not self._fs.async_impl:
                self._fs.rmdir(path)

    def open(self, name: str) -> IO[bytes]:
        """Open a file for reading."""
        file: IO[bytes] = self._fs.open(self._path(name), "rb")
        return file

    @contextmanager
    def creating(self, name: str, is_part: bool = False) -> Iterator[ChecksumWriter]:
        """Open a new file for writing. It has a temporary name until it is complete.

        With `is_part` it gets a checksum, and at a URL no temporary name: it is unused until a checkpoint refers to it.
        """
        path = self._path(name)
        temporary = path if is_part else self._path(f".{name}.upload{TEMPORARY_SUFFIX}")
        with ExitStack() as stack:
            if self.is_local:
                file = stack.enter_context(stack.enter_context(replacing(Path(path))).open("wb"))
            else:
                file = stack.enter_context(self._fs.open(temporary, "wb"))
            writer = ChecksumWriter(file, is_part)
            try:
                yield writer
            finally:
                if writer.error:
                    raise writer.error from None
        if not self.is_local and temporary != path:
            self._rename(temporary, path)

    def _rename(self, old: str, new: str) -> None:
        if type(self._fs).mv is not fsspec.AbstractFileSystem.mv:
            self._fs.mv(old, new)
            return
        self._fs.cp_file(old, new)  # fsspec's own `mv` takes brackets in a path for a pattern
        with suppress(Exception):  # pruning tries again
            self._fs.rm_file(old)

    @contextmanager
    def on_disk(self, name: str) -> Iterator[Path]:
        """Yield the file's local path, after downloading it if need be."""
        if self.is_local:
            yield Path(self._path(name))
            return
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            with Path(folder, "download").open("wb") as copy:
                copy.writelines(self._chunks(name))
            yield Path(folder, "download")

    def _chunks(self, name: str) -> Iterator[bytes]:
        """Yield a whole file. A connection that ends early raises ConnectionError, lest the file count as damaged."""
        count = 0
        with self.open(name) as file:
            while chunk := file.read(CHUNK):
                yield chunk
                count += len(chunk)
        if count < (size := self._fs.size(self._path(name)) or 0):
            raise ConnectionError(f"only {count} of the {size} bytes of {name} have arrived")

    def require(self, name: str) -> None:
        """Raise `DamagedFileError` unless there is such a file."""
        if not self.exists(name):
            raise DamagedFileError(f"{name} is missing")

    def verify(self, name: str, checksum: int) -> None:
        """Raise `DamagedFileError` unless the file has this CRC-32."""
        found = 0
        for chunk in self._chunks(name):
            found = zlib.crc32(chunk, found)
        if found != checksum:
            raise DamagedFileError(f"wrong checksum in {name}")

    def write_error(self, error: BaseException) -> OSError:
        """Return the error to give the user for a write that has failed."""
        number = getattr(error, "errno", None)
        if number in (errno.ENOSPC, errno.EDQUOT):
            cause = "its disk is full" if number == errno.ENOSPC else "the disk quota is used up"
            fix = "Free some space, or choose another folder."
        else:
            cause = f"{type(error).__name__}: {error}"
            fix = "Check the folder and the right to write to it, or choose another."
        message = f"No checkpoint can be written to {self} ({cause}). Earlier ones are intact. {fix}"
        return OSError(number, message) if number else OSError(message)
