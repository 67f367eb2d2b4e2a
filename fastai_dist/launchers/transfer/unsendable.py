"""Pickling objects of which some parts cannot be pickled, such as open files and locks, and naming those parts."""

import copyreg
import functools
import io
import pickle
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any, NamedTuple

from ...common import pickling
from ...compat.launch_internals import leftovers_of
from ...errors import DistributedError

# A copy of one of these would work, and do everything a second time.
_TIED_TO_THEIR_PROCESS = {("wandb.sdk.wandb_run", "Run"): "a wandb run belongs to the process that began it"}


class Unsent:
    """The placeholder for an object that stayed in another process. Pickled again, it becomes None."""

    def __init__(self, what: str) -> None:
        self.__what = what

    def __repr__(self) -> str:
        return f"<not sent: {self.__what}>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{self!r} has no {name!r}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise DistributedError(f"{self!r} cannot be called in this process.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __setstate__(self, state: Any) -> None:
        """Ignore the state of the object that could not be rebuilt."""


class UnsendablePart(NamedTuple):
    """An object that cannot be pickled."""

    obj: Any
    reason: str


class PartialPickler(pickling.Pickler):
    """A pickler that replaces each object that cannot be pickled by an `Unsent`, and lists it in `left_out`.

    `placeholders` maps the ids of other objects that are not to be sent to the text of their `Unsent`. `on_object` is
    called with each object that is not a plain value or container.
    """

    def __init__(
        self,
        file: IO[bytes],
        placeholders: Mapping[int, str] | None = None,
        on_object: Callable[[Any], object] = id,
        **options: Any,
    ) -> None:
        super().__init__(file, **options)
        self.left_out: list[UnsendablePart] = []
        self._placeholders = placeholders or {}
        self._on_object = on_object
        self._leftovers: set[int] = set()  # the next pass makes these anew, so they become None unreported

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._placeholders:
            return Unsent, (self._placeholders[id(obj)],)
        self._on_object(obj)
        self._leftovers.update(map(id, leftovers_of(obj)))
        try:
            return self._reduce(obj)
        except RecursionError:
            raise
        except Exception as error:
            if id(obj) in self._leftovers:
                return type(None), ()
            self.left_out.append(UnsendablePart(obj, f"{type(error).__name__}: {error}"))
            return Unsent, (type(obj).__name__,)

    def _reduce(self, obj: Any) -> Any:
        """Reduce the object as pickle would, but here, so that an error can be traced to it."""
        kind = type(obj)
        if reason := _TIED_TO_THEIR_PROCESS.get((kind.__module__, kind.__name__)):
            raise TypeError(reason)
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented or isinstance(obj, type | types.FunctionType):
            return reduced
        reducer = self.dispatch_table.get(kind)
        reduced = reducer(obj) if reducer else obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(reduced, str):
            pickle.dumps(obj)  # it goes by name, which must lead to it
        return reduced


class ForgivingPickler(PartialPickler):
    """Also replaces an object that fails to unpickle, as one may that needs a part that was left out."""

    def _reduce(self, obj: Any) -> Any:
        reduced = super()._reduce(obj)
        if not isinstance(reduced, tuple) or isinstance(obj, type | types.FunctionType):
            return reduced
        rebuild, args, *rest = reduced
        if getattr(rebuild, "__module__", None) == copyreg.__name__:  # which only makes an empty object
            return reduced
        return (_rebuild_or_placeholder, (rebuild, *args), *rest)


def _rebuild_or_placeholder(rebuild: Callable[..., Any], *args: Any) -> Any:
    try:
        return rebuild(*args)
    except MemoryError:
        raise
    except Exception as error:
        name = getattr(rebuild, "__qualname__", "a function")
        what = f"what {name} could not rebuild ({type(error).__name__}: {error})"
        with suppress(UserWarning):
            warnings.warn(f"launch: {what} is left out.", stacklevel=1)
        return Unsent(what)


def parts_of(obj: Any, placeholders: Mapping[int, str] | None = None) -> list[UnsendablePart]:
    """Return the parts that would be left out if `obj` were sent, with all its code, to another process."""
    pickler = PartialPickler(io.BytesIO(), placeholders, receiver_has=lambda _: False, buffer_callback=lambda _: None)
    pickler.dump(obj)
    return pickler.left_out


def paths_to(parts: list[UnsendablePart], roots: Mapping[str, Any], skip: Iterable[int] = ()) -> list[str]:
    """Return the shortest path to each part from one of the named `roots`, such as "learn.csv_logger.file".

    No path leads through an object whose id is in `skip`.
    """
    wanted = {id(part.obj) for part in parts}
    found: dict[int, str] = {}
    seen: dict[int, Any] = dict.fromkeys(skip)
    queue = deque(roots.items())
    while queue and len(found) < len(wanted):
        path, obj = queue.popleft()
        if id(obj) in wanted:
            found.setdefault(id(obj), path)
        elif id(obj) not in seen:
            seen[id(obj)] = obj
            queue.extend(_children(path, obj))
    return [found.get(id(part.obj), f"a {type(part.obj).__name__}") for part in parts]


def _children(path: str, obj: Any) -> Iterator[tuple[str, Any]]:
    """Yield the objects that are pickled with `obj`, each with its path."""
    if isinstance(obj, types.FunctionType):
        yield from _variables(obj)
    elif isinstance(obj, types.MethodType):
        yield from ((f"{path}.__self__", obj.__self__), (path, obj.__func__))
    elif isinstance(obj, functools.partial):
        yield from ((path, obj.func), (f"{path}.args", obj.args), (f"{path}.keywords", obj.keywords))
    elif isinstance(obj, dict):
        yield from ((f"{path}[{key!r:.40}]", value) for key, value in obj.items())
    elif isinstance(obj, list | tuple):
        yield from ((f"{path}[{index}]", value) for index, value in enumerate(obj))
    elif isinstance(obj, type):
        if obj.__module__ == "__main__":
            yield from ((f"{obj.__name__}.{name}", value) for name, value in vars(obj).items())
    elif not isinstance(obj, types.ModuleType) and type(obj).__dictoffset__:
        for name, value in getattr(obj, "__dict__", {}).items():  # a compiled class may hide it
            is_submodules = name == "_modules" and isinstance(value, dict)
            yield from ((f"{path}.{k}", v) for k, v in (value if is_submodules else {name: value}).items())
        yield path, type(obj)


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the global and enclosing variables that are pickled with a function."""
    code = function.__code__
    if function.__globals__.get("__name__") == "__main__":
        yield from ((name, function.__globals__[name]) for name in code.co_names if name in function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        if cell != types.CellType():  # it is not empty
            yield name, cell.cell_contents
