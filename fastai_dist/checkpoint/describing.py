"""Describing a function or an object by what decides its behaviour, in a way that is the same in every run of a script.

Left out is whatever an unchanged script may have differently the next time: addresses, paths, line numbers, comments,
the order of sets, a rank's own numbers, and attributes that the object's methods change.
"""

import dis
import hashlib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from torch import Tensor, nn

from ..model.optimizers import is_sharded
from ..nested import SEQUENCES

Description = dict[str, Any]  # plain values, by a name that can stand in a sentence

_MAX_DEPTH = 6
_MAX_LENGTH = 64  # of a list that counts as a setting
_NOT_A_SETTING = re.compile(
    r"(^|_)(rank|world|world_size|nprocs|gpus?|is_main|device|cuda|seed|pid|port|host|url|path|dir|folder|root|file|"
    r"fname|name|id|time|start|t0|verbose|debug|log(?!_input|_target)|logger|workers|cache|inplace|training)(_|$)",
    re.IGNORECASE,
)
_ENTRY_POINTS = ("forward", "__call__", "encodes", "step", "__getitem__")
_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "IS_OP", "CONTAINS_OP")
_PYTHON = f"Python {sys.version_info[0]}.{sys.version_info[1]}"


def short_digest(parts: Iterable[Any]) -> str:
    """Twelve characters that stand for a sequence of values, each as `str` gives it."""
    return hashlib.blake2b("\0".join(map(str, parts)).encode(errors="replace"), digest_size=6).hexdigest()


def class_of(obj: Any) -> type:
    """The object's class, and not the subclass of it that FSDP2 has made."""
    kind = type(obj)
    return kind.__bases__[1] if kind.__bases__ and kind.__bases__[0].__name__ == "FSDPModule" else kind


def is_users(func: FunctionType) -> bool:
    """Whether the function is the user's own. A library's is known by its name, so that it can be upgraded."""
    package = str(func.__globals__.get("__name__")).partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in ("fastai", "fastai_dist", "fastcore", "torch")
    return not is_library and not re.search(r"[\\/](site|dist)-packages[\\/]", func.__code__.co_filename)


class Code(NamedTuple):
    """What a function's bytecode does."""

    digest: str
    attributes: frozenset[str]  # that it reads
    variables: tuple[str, ...]  # the global and enclosing ones that it reads
    assigned: frozenset[str]  # attributes and such variables
    changes_containers: bool
    keys: frozenset[str]  # its string constants


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)
        else:
            yield instruction


@cache
def read_code(code: CodeType) -> Code:
    """The digest covers names, numbers and operators, in their order. A local variable counts by its first use."""
    steps: list[Any] = []
    local_names: dict[str, int] = {}
    attributes, assigned, keys = set(), set(), set()
    variables: dict[str, None] = {}  # an ordered set
    changes_containers = False
    for instruction in _instructions(code):
        operation, value = instruction.opname, instruction.argval
        if operation.startswith(_OPERATORS):
            steps.append((operation, instruction.argrepr or instruction.arg))
        elif "_FAST" in operation or operation in ("LOAD_DEREF", "STORE_DEREF"):
            for name in value if isinstance(value, tuple) else (value,):
                steps.append(("variable", local_names.setdefault(name, len(local_names))))
        elif operation in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            steps.append(value)
        elif "CONST" in operation or operation == "LOAD_SMALL_INT":
            is_prose = isinstance(value, str) and not re.fullmatch(r"[\w-]*|.*->.*", value)  # but einsum's counts
            steps.append("text" if is_prose else sorted(map(repr, value)) if type(value) is frozenset else repr(value))
            keys.add(value if isinstance(value, str) else "")
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.add(value)
        elif operation in ("LOAD_GLOBAL", "LOAD_DEREF"):
            variables[value] = None
        elif operation in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            assigned.add(value)
        changes_containers |= operation == "STORE_SUBSCR" or (isinstance(value, str) and value == "append")
    digest = short_digest(steps)
    return Code(
        digest, frozenset(attributes), tuple(variables), frozenset(assigned), changes_containers, frozenset(keys)
    )


def _functions(member: Any) -> list[FunctionType]:
    """The Python functions behind a member of a class. A Transform's `encodes` has one for each type."""
    member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    if type(member).__module__.startswith("plum"):
        return [func for method in member.methods for func in _functions(method.implementation)]
    member = inspect.unwrap(member) if isinstance(member, FunctionType) else member
    return [member] if isinstance(member, FunctionType) else []


class ClassInfo(NamedTuple):
    """What a class's code says about its instances' attributes."""

    settings: frozenset[str]  # arguments of `__init__`, and what `methods` read
    state: frozenset[str]  # what other methods than `__init__` assign
    arguments: frozenset[str]
    methods: list[FunctionType]  # the user's, that a call of an instance may run


@cache
def read_class(kind: type) -> ClassInfo:
    """Look through a class and its bases."""
    members: dict[str, list[FunctionType]] = {}
    for base in kind.__mro__:
        if base not in (object, nn.Module):
            for name, member in vars(base).items():
                members.setdefault(name, []).extend(_functions(member))
    arguments = {name for init in members.pop("__init__", ()) for name in inspect.signature(init).parameters}
    members.pop("__setstate__", None)
    state = {name for funcs in members.values() for func in funcs for name in read_code(func.__code__).assigned}
    reached = list(_ENTRY_POINTS)
    methods = []
    for name in reached:  # grows meanwhile
        for func in filter(is_users, members.get(name, ())):
            methods.append(func)
            reached.extend(sorted(read_code(func.__code__).attributes.difference(reached)))
    return ClassInfo(frozenset({*arguments, *reached} - state), frozenset(state), frozenset(arguments), methods)


def describe(obj: Any, name: str, with_tensors: bool = False) -> Description:
    """`obj` itself under `name`, and each of its settings under a name of its own."""
    describer = _Describer(with_tensors)
    describer.add(obj, name, 0)
    return describer.found


def describe_layers(layers: dict[str, nn.Module]) -> Description:
    """The settings of each module, without its submodules. Their tensors are weights, and are left out."""
    describer = _Describer(with_tensors=False, with_submodules=False)
    for name, layer in layers.items():
        describer.add(layer, name, 0)
    return describer.found


class _Describer:
    def __init__(self, with_tensors: bool, with_submodules: bool = True) -> None:
        self.found: Description = {}
        self._with_tensors = with_tensors
        self._with_submodules = with_submodules
        self._seen: dict[int, Any] = {}  # holds them too, so that no id is used twice

    def add(self, value: Any, name: str, depth: int) -> None:
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or isinstance(value, bool | Enum | torch.dtype):
            self.found[name] = str(value)
        elif isinstance(value, int | float):
            self.found[name] = float(value) if isinstance(value, float) else int(value)
        elif isinstance(value, str):
            if re.fullmatch(r"[\w-]{0,32}", value):  # a choice such as "mean", and no path
                self.found[name] = str(value)
        elif isinstance(value, Tensor | np.ndarray):
            self._add_tensor(value, name)
        elif depth > _MAX_DEPTH or isinstance(value, ModuleType | Learner | Callback):
            return
        elif isinstance(value, SEQUENCES) and not isinstance(value, nn.Module):
            self._add_sequence(value, name, depth)
        elif isinstance(value, dict):  # the weights of a loss's terms, or peft's alpha for each adapter
            numbers = {k: v for k, v in value.items() if isinstance(k, str) and isinstance(v, int | float)}
            self._add_each(numbers if len(value) <= _MAX_LENGTH else {}, name, depth)
        elif isinstance(value, partial):
            self.add(value.func, name, depth)
            self._add_each({f"argument {index}": arg for index, arg in enumerate(value.args)}, name, depth)
            self._add_each(value.keywords, name, depth)
            self.found[f"the arguments given to {name}"] = ", ".join(sorted(value.keywords)) or "none"
        elif isinstance(value, MethodType):
            self.add(value.__func__, name, depth)
        elif isinstance(value, type) or inspect.isroutine(value):
            self._add_routine(value, name, depth)
        elif callable(value) or depth == 0:
            self._add_instance(value, name, depth)

    def _add_each(self, values: dict[str, Any], owner: str, depth: int) -> None:
        for name, value in values.items():
            if not name.startswith("_") and not _NOT_A_SETTING.search(name):
                self.add(value, f"{name} of {owner}", depth + 1)

    def _add_tensor(self, value: Any, name: str) -> None:
        is_small = np.prod(value.shape) <= 1 << 16
        if not self._with_tensors or not is_small or isinstance(value, nn.Parameter) or is_sharded(value):
            return
        if isinstance(value, Tensor) and not (value.is_meta or value.is_complex() or value.is_sparse):
            value = value.detach().cpu().double().numpy()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            flat = value.astype(float).ravel()
            self.found[name] = flat.tolist() if len(flat) <= 16 else [float(abs(flat) @ np.linspace(1, 2, len(flat)))]

    def _add_sequence(self, values: Any, name: str, depth: int) -> None:
        if len(values) > _MAX_LENGTH or any(isinstance(value, str) for value in values):  # perhaps from a set
            return
        if all(isinstance(value, int | float) for value in values):
            self.found[name] = [float(value) for value in values]
            return
        self.found[f"the length of {name}"] = len(values)
        for index, value in enumerate(values):
            self.add(value, f"item {index} of {name}", depth + 1)

    def _add_routine(self, value: Any, name: str, depth: int) -> None:
        self.found[name] = getattr(value, "__name__", "a function")
        for func in _functions(value):
            if is_users(func):
                self._add_code([func], name, depth)
            elif "<locals>" in func.__code__.co_name + func.__qualname__ or func.__closure__:
                self._add_each({n: value for n, value in _closure(func).items() if callable(value)}, name, depth)

    def _add_code(self, funcs: list[FunctionType], name: str, depth: int) -> None:
        """Bytecode differs between versions of Python, so code is compared only within one."""
        if not funcs or id(funcs[0]) in self._seen:
            return
        self._seen[id(funcs[0])] = funcs[0]
        self.found[f"the code of {name} ({_PYTHON})"] = short_digest(read_code(f.__code__).digest for f in funcs)
        for func in funcs:
            parameters = inspect.signature(func).parameters.values()
            defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
            self._add_each({**defaults, **_variables(func)}, name, depth)

    def _add_instance(self, obj: Any, name: str, depth: int) -> None:
        kind = class_of(obj)
        self.found[name] = kind.__name__
        if id(obj) in self._seen:
            return
        self._seen[id(obj)] = obj
        info = read_class(kind)
        held = dict(getattr(obj, "__dict__", {}))
        if isinstance(obj, nn.Module):
            held.update({key: buffer for key, buffer in obj.named_buffers(recurse=False) if key in info.arguments})
            held.update(obj.named_children() if self._with_submodules else ())
        for func in _functions(held.pop("encodes", None)):  # a Transform that was made of a function
            self.add(func, f"the function of {name}", depth + 1)
        settings = {
            key: value
            for key, value in held.items()
            if key in info.settings or (callable(value) and key not in info.state and key not in _ENTRY_POINTS)
        }
        self._add_each({k: v for k, v in settings.items() if k in info.arguments or not _is_mutable(v)}, name, depth)
        self._add_code(info.methods, name, depth)


def _is_mutable(value: Any) -> bool:
    """A list or a dict that code merely reads may be a log of the run."""
    return isinstance(value, (*SEQUENCES, dict)) and not isinstance(value, tuple)


def _closure(func: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(func.__code__.co_freevars, func.__closure__ or ()):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values


def _variables(func: FunctionType) -> dict[str, Any]:
    """The global and enclosing variables that a function reads. Of a dict or a namespace, the entries that it names."""
    code = read_code(func.__code__)
    closure = _closure(func)
    found = {}
    for name in code.variables:
        scope = closure if name in closure else func.__globals__
        if name in code.assigned or name not in scope or isinstance(scope[name], ModuleType | Learner | Callback):
            continue
        value = scope[name]
        if isinstance(value, dict):
            keys = () if code.changes_containers else sorted(code.keys & value.keys())
            found.update({f"{name}_{key}": value[key] for key in keys})
        elif not callable(value) and not isinstance(value, Tensor | Enum | tuple) and hasattr(value, "__dict__"):
            read = sorted((code.attributes - code.assigned) & vars(value).keys())
            found.update({f"{name}_{key}": vars(value)[key] for key in read if not _is_mutable(vars(value)[key])})
        elif not (_is_mutable(value) and code.changes_containers):
            found[name] = value
    return found
