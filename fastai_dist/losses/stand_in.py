"""Intercepting fastai's call of the loss function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastai.learner import Learner


@contextmanager
def standing_in(learn: Learner, call: Callable[..., Any]) -> Iterator[None]:
    """Have the next call of `learn.loss_func` go to `call`, which is given the loss function as its first argument."""

    def intercept(func: Any, *args: Any, **kwargs: Any) -> Any:
        learn.loss_func = func
        return call(func, *args, **kwargs)

    stand_in = learn.loss_func = partial(intercept, learn.loss_func)
    try:
        yield
    finally:
        if learn.loss_func is stand_in:
            learn.loss_func = stand_in.args[0]
