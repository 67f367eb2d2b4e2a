"""Repairs of what fastcore 2.3 breaks in fastai 2.8.12, in a plain process too."""

import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import fastai.basics
import fastai.text.core
import fastcore.basics

from ..compat.patching import Function, around

# fastai expects these names from its star imports of fastcore. It has tokenised with the first since
# https://github.com/fastai/fastai/issues/4152.
vars(fastai.text.core).setdefault("ProcessPoolExecutor", ProcessPoolExecutor)
# WandbCallback's module needs wandb, so it is not imported here. If it is imported later, it copies fastai.basics.
for _module in (fastai.basics, sys.modules.get("fastai.callback.wandb", fastai.basics)):
    vars(_module).setdefault("ignore_exceptions", partial(suppress, Exception))


if hasattr(fastcore.basics, "init_args"):

    @around(fastcore.basics, "init_args")
    def _init_args(original: Function, obj: Any) -> Any:
        """Accept an object with no `__dict__`, such as a number among the arguments that WandbCallback logs.

        See https://github.com/fastai/fastai/issues/4173.
        """
        return original(obj) if hasattr(obj, "__dict__") else {}
