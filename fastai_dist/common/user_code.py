"""Telling the user's code from Python's, an installed library's and this package's.

Use the answer to decide where to look or whom to name. It never shows that code is safe to run on a slice.
"""

import os
import sys
import sysconfig
from functools import cache
from pathlib import Path

STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}{os.sep}"
_THIS_PACKAGE = f"{Path(__file__).parent.parent}{os.sep}"


def is_user_file(path: str) -> bool:
    """Return whether a source file is the user's."""
    is_installed = "site-packages" in path or "dist-packages" in path
    return not (is_installed or path.startswith((STANDARD_LIBRARY, _THIS_PACKAGE)))


@cache
def is_user_module(name: str | None) -> bool:
    """Return whether the module with this name is the user's. `__main__` always is."""
    package = str(name).partition(".")[0]
    if package == "__main__":
        return True
    if package in sys.stdlib_module_names:
        return False
    return is_user_file(str(getattr(sys.modules.get(package), "__file__", "")))
