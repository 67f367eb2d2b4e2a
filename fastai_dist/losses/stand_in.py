"""An object that takes the place of `learn.loss_func` while its calls have to be intercepted."""

import operator
from collections.abc import Callable
from typing import Any


class LossStandIn:
    """Passes a call to `call`. In all else it is the loss function `func`, for callbacks that look at that."""

    def __init__(self, func: Any, call: Callable[..., Any]) -> None:
        vars(self).update(__wrapped__=func, _call=call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce_ex__(self, _: Any) -> Any:
        return operator.getitem, ([self.__wrapped__], 0)  # so that a pickle holds nothing of ours

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)


def unwrapped(func: Any) -> Any:
    """The user's loss function."""
    return func.__wrapped__ if type(func) is LossStandIn else func
