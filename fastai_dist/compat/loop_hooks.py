"""Our hooks in a Learner's loop, kept outermost when a subclass or another library replaces the same methods."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from fastai.callback.core import Callback
from fastai.learner import Learner
from fastcore.foundation import L

from .patching import Function, patched_attributes, replaced

_hooks: dict[str, Function] = {}


def hook(name: str) -> Callable[[Function], Function]:
    """Decorate a function to wrap the Learner's method `name`. It is given that method as its first argument.

    A second hook on the same method goes around the first.
    """

    def install(ours: Function) -> Function:
        if inner := _hooks.get(name):
            _hooks[name] = lambda original, *args, **kwargs: ours(partial(inner, original), *args, **kwargs)
        else:
            _hooks[name] = ours
            _wrap(Learner, name)
        return ours

    return install


def restore_hooks(learn: Learner) -> None:
    """Wrap those methods again that the Learner's class has overridden, or that have been patched since."""
    for name in _hooks:
        if not _is_hook(getattr(type(learn), name)):
            _wrap(next(kind for kind in type(learn).__mro__ if name in vars(kind)), name)


@contextmanager
def subclass_as_written(learn: Learner) -> Iterator[None]:
    """Remove the hooks from the Learner's subclass for a while, since cloudpickle stores it with its methods."""
    with ExitStack() as stack:
        for kind in type(learn).__mro__:
            for name in _hooks:
                if kind is not Learner and _is_hook(vars(kind).get(name)):
                    stack.enter_context(replaced(kind, name, vars(kind)[name].__wrapped__))
        yield


def _is_hook(method: object) -> bool:
    """Return whether `_wrap` made this very function. `wraps` copies attributes, so a flag would not do."""
    return method is not None and getattr(method, "hook", None) is method


def _wrap(owner: type, name: str) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def replacement(learn: Learner, *args: Any, **kwargs: Any) -> Any:
        outermost = getattr(type(learn), name)
        if outermost is not replacement and _is_hook(outermost):
            return original(learn, *args, **kwargs)  # reached through `super()`, so the hook has run
        return _hooks[name](original, learn, *args, **kwargs)

    replacement.hook = replacement  # type: ignore[attr-defined]
    setattr(owner, name, replacement)


class _AllCallbacks(Callback):
    """One callback that takes the place of all of a Learner's, and passes each event to `call`."""

    def __init__(self, learn: Learner, call: Callable[[str], None]) -> None:
        self.__dict__.update(learn=learn, callbacks=learn.cbs, call=call)

    def __call__(self, event: str) -> None:
        with patched_attributes(self.learn, cbs=self.callbacks):
            self.call(event)


def call_through(call_one: Function, learn: Learner, event: str, call: Callable[[str], None]) -> Any:
    """Run the callbacks of `event` with `call`, in place of `call_one`, the Learner's `_call_one`.

    If a subclass or a patch has replaced `_call_one`, that still runs, around `call`.
    """
    if getattr(call_one, "__globals__", {}).get("__name__") == Learner.__module__:
        return call(event)
    with patched_attributes(learn, cbs=L([_AllCallbacks(learn, call)])):
        return call_one(learn, event)
