"""Having one rank make each call of fastai's functions that download, unpack, resize and tokenise."""

import inspect
import os
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from pathlib import Path, PurePath
from typing import Any

import fastdownload.core
from fastai.data import external
from fastai.text import core as text
from fastai.vision import utils as vision

from ..common.digest import digest_text
from ..compat.patching import Function, around, patched_attributes
from ..coordination.shared_writes import write_once
from ..process.state import joined_job

ArgumentsByName = dict[str, Any]

_PATH_PARAMETERS = ("path", "dest", "src", "fname", "outname", "output_dir", "url_file")
_SPEED_PARAMETERS = ("n_workers", "max_workers")


def _once(
    owner: Any, name: str, outputs: Callable[[ArgumentsByName, Any], Iterable[Path]], tokenizer: str = "tok"
) -> None:
    """Patch a function that writes files. `outputs` lists them, given the arguments and the result.

    A tokenizer that the call trains, in the parameter that `tokenizer` names, is trained on the other ranks too.
    """

    @around(owner, name)
    def call_once(original: Function, *args: Any, **kwargs: Any) -> Any:
        if joined_job() is None:
            return original(*args, **kwargs)
        bound = inspect.signature(original).bind_partial(*args)
        bound.apply_defaults()
        arguments = {**bound.arguments, **kwargs}
        tok = arguments.get(tokenizer)
        tok_state = vars(tok) if hasattr(tok, "setup") else {}
        result, trained = write_once(
            name,
            _key(name, arguments),
            lambda: (original(*args, **kwargs), tok_state),
            lambda returned: outputs(arguments, returned[0]),
        )
        tok_state.update(trained)
        return result


def _key(name: str, arguments: ArgumentsByName) -> str:
    """Return a digest that is equal on the ranks that ask for the same files."""
    described = {
        parameter: _describe(Path(value) if parameter in _PATH_PARAMETERS and isinstance(value, str) else value)
        for parameter, value in sorted(arguments.items())
        if parameter not in _SPEED_PARAMETERS
    }
    home = os.environ.get("FASTAI_HOME") if name == "untar_data" else None
    return digest_text(ascii((name, home, described)))


def _describe(value: Any, with_attributes: bool = True) -> Any:
    """Return plain data that identifies an argument, and holds no memory address."""
    if isinstance(value, PurePath):
        return os.path.abspath(value)
    if isinstance(value, str):  # it may be one of a corpus's texts
        return digest_text(value)
    if isinstance(value, bytes | int | float | None):
        return value
    if isinstance(value, Iterator):  # it cannot be read without using it up, so it is like no other
        return uuid.uuid4().hex
    if isinstance(value, Collection):
        parts = [_describe(part, with_attributes) for part in (value.items() if isinstance(value, Mapping) else value)]
        return sorted(parts, key=repr) if isinstance(value, Set) else parts
    attributes = _describe(getattr(value, "__dict__", {}), False) if with_attributes else None
    return getattr(value, "__qualname__", type(value).__qualname__), attributes


def _resized(arguments: ArgumentsByName, _: None) -> Iterable[Path]:
    return Path(arguments["dest"]).glob("**/*" if arguments["recurse"] else "*")


def _one_resized(arguments: ArgumentsByName, _: None) -> Iterable[Path]:
    file = Path(arguments["dest"], arguments["file"])
    return [file.with_suffix(arguments["ext"] or file.suffix)]


def _tokenized_csv(arguments: ArgumentsByName, _: None) -> Iterable[Path]:
    source = arguments["fname"]
    return [arguments["outname"] or source.with_name(f"{source.stem}_tok.csv")]


@around(text.SentencePieceTokenizer, "setup")
def _train_in_private(original: Function, tok: Any, *args: Any, **kwargs: Any) -> Any:
    """Train in a folder of this rank's own. In a sweep, ranks would overwrite each other's corpus in `cache_dir`."""
    if joined_job() is None or tok.tok is not None:
        return original(tok, *args, **kwargs)
    with tempfile.TemporaryDirectory(prefix=".", dir=tok.cache_dir) as private:
        with patched_attributes(tok, cache_dir=tok.cache_dir / Path(private).name):
            model = original(tok, *args, **kwargs)["sp_model"]
        for file in Path(private).iterdir():
            file.replace(tok.cache_dir / file.name)
    return {"sp_model": tok.cache_dir / model.name}


_once(fastdownload.core, "download_url", lambda _, file: [file])
_once(external, "untar_data", lambda _, path: [path, *path.glob("*")])
_once(vision, "download_images", lambda arguments, _: Path(arguments["dest"]).glob("*"))
_once(vision, "resize_images", _resized)
_once(vision, "resize_image", _one_resized)
_once(text, "tokenize_folder", lambda _, folder: folder.glob("*"))
_once(text, "tokenize_files", lambda _, folder: folder.glob("*"))
_once(text, "tokenize_csv", _tokenized_csv)
_once(text.SentencePieceTokenizer, "setup", lambda arguments, _: arguments["self"].cache_dir.glob("spm.*"), "self")
