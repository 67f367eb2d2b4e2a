"""Reading a notebook as people save them, and giving it its parameters."""

import importlib.util
import json
import os
import stat
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import DistributedError
from ..ranks.program import Program
from .parameters import assignments

if TYPE_CHECKING:
    from nbformat import NotebookNode

_INJECTED_TAG = "injected-parameters"


def is_notebook(path: Path) -> bool:
    """Return whether the file is a notebook, by its name or content. Run as a script, its JSON might succeed."""
    if path.suffix.lower() == ".ipynb":
        return True
    with path.open("rb") as file:
        head = file.read(1024)
        with suppress(ValueError, RecursionError):
            if head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("{"):
                return isinstance(json.loads(head + file.read()), dict)
    return False


def notebook_program(path: Path, output: Path | None, parameters: list[list[str]]) -> Program:
    """Check the notebook, `--output` and `-p`, and return the program that each rank runs for them."""
    if missing := [name for name in ("nbformat", "nbclient", "ipykernel") if not importlib.util.find_spec(name)]:
        raise DistributedError(f"Running a notebook needs {missing[0]}. Run: pip install nbclient ipykernel")
    read(path, parameters)
    if output:
        _check_output(output, path)
    words = [word for parameter in parameters for word in parameter]
    return Program("module", "fastai_dist.launchers.notebook.runner", [str(path), str(output or ""), *words])


def read(path: Path, parameters: list[list[str]]) -> "NotebookNode":
    """Return the notebook in the current format, without outputs, and with a cell that sets `parameters`."""
    try:
        notebook = _normalise(json.loads(path.read_bytes()))  # json finds the encoding, and skips a BOM
    except json.JSONDecodeError as error:  # Jupyter could not open it either
        raise DistributedError(
            f"{path} is not a notebook (invalid JSON: {error}). "
            "Look there for a merge conflict or an edit by hand, or download the raw file again."
        ) from None
    except Exception as error:
        reason = str(error).partition("\n")[0] if isinstance(error, ValueError) else "it has no list of valid cells"
        raise DistributedError(f"{path} is not a notebook ({reason}). Open it in Jupyter and save it again.") from None
    metadata = notebook.metadata
    language = metadata.get("kernelspec", {}).get("language") or metadata.get("language_info", {}).get("name")
    if "python" not in str(language or "python").lower():
        raise DistributedError(f"{path} is a notebook in {language}. Only Python notebooks can be launched.")
    if parameters:
        _inject(notebook, path, parameters)
    return notebook


def _normalise(raw: dict[str, Any]) -> "NotebookNode":
    """Rebuild the notebook so that it fits the schema: other tools leave out required keys, and add others."""
    import nbformat
    from nbformat import v4

    if "worksheets" in raw:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            raw = nbformat.convert(nbformat.reader.reads(json.dumps(raw)), 4)
    notebook = v4.new_notebook()
    notebook.metadata = nbformat.from_dict({k: v for k, v in (raw.get("metadata") or {}).items() if v is not None})
    for key in ("kernelspec", "language_info"):
        if not isinstance(notebook.metadata.get(key, {}), dict):
            del notebook.metadata[key]
    notebook.metadata.pop("widgets", None)  # they belong to the old outputs
    makers = {"code": v4.new_code_cell, "markdown": v4.new_markdown_cell, "raw": v4.new_raw_cell}
    for number, old in enumerate(raw["cells"], 1):
        if old["cell_type"] not in makers:
            raise ValueError(f"cell {number} has the unknown type {old['cell_type']!r}")
        cell = makers[old["cell_type"]]("".join(old.get("source") or "").replace("\r\n", "\n"))
        cell.metadata = nbformat.from_dict(old.get("metadata") or {})
        cell.metadata.pop("execution", None)
        if not isinstance(found := cell.metadata.get("tags", []), list):
            cell.metadata.tags = [found] if isinstance(found, str) else []
        if old.get("attachments") and cell.cell_type != "code":
            cell.attachments = nbformat.from_dict(old["attachments"])
        notebook.cells.append(cell)
    return notebook


def _check_output(output: Path, notebook: Path) -> None:
    """Refuse an `--output` that could not be written at the end. It may be a link, a device or a pipe."""
    try:
        found = output.stat()
    except FileNotFoundError:
        folder = os.path.dirname(os.path.realpath(output))
        is_writable = os.access(folder, os.W_OK)
    except OSError as error:
        raise DistributedError(f"--output {output} cannot be written: {error.strerror}. Give another name.") from None
    else:
        if os.path.samestat(found, notebook.stat()):
            raise DistributedError(
                f"--output {output} is the notebook itself, which is never changed. Give another name."
            )
        is_writable = not stat.S_ISDIR(found.st_mode) and os.access(output, os.W_OK)
    if not is_writable:
        raise DistributedError(f"--output {output} cannot be written. Name a file in a folder that exists.")


def _tags(cell: "NotebookNode") -> list[str]:
    return list(cell.metadata.get("tags") or [])


def _inject(notebook: "NotebookNode", path: Path, parameters: list[list[str]]) -> None:
    """Add a cell that sets `parameters`, after the cell that holds their defaults."""
    from nbformat import v4

    cells = notebook.cells
    tagged = [index for index, cell in enumerate(cells) if cell.cell_type == "code" and "parameters" in _tags(cell)]
    if not tagged:
        raise DistributedError(f"{path} has no cell tagged 'parameters'. Tag the cell that sets the defaults for -p.")
    source = assignments(path, [cells[index].source for index in tagged], parameters)
    # A notebook that was itself an --output has such a cell already, and ours must come after it.
    last = max(index for index, cell in enumerate(cells) if index in tagged or _INJECTED_TAG in _tags(cell))
    cells.insert(last + 1, v4.new_code_cell(source, metadata={"tags": [_INJECTED_TAG], "fastai_dist": "new"}))
