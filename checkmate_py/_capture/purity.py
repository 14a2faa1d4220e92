"""What a function's bytecode shows: whether it reads more than its arguments, and whether it catches errors."""

import dis
import inspect
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from .._torch import private_dynamo

PURE_PACKAGES = frozenset({
    "torch", "builtins", "abc", "bisect", "cmath", "collections", "contextlib", "copy", "dataclasses", "enum",
    "functools", "heapq", "inspect", "itertools", "math", "numbers", "operator", "re", "string", "types", "typing",
})  # fmt: skip
"""They read nothing but their arguments and the state that Dynamo guards."""

_CONSTANTS = (bool, int, float, complex, str, type(None), torch.dtype)
_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"}


def package_of(thing: Any) -> str:
    """The top-level package that defines a module, a class, a function or an object."""
    if inspect.isbuiltin(thing) and not thing.__module__ and not isinstance(thing.__self__, ModuleType | None):
        thing = thing.__self__
    is_named = isinstance(thing, type) or inspect.isroutine(thing)
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None) if is_named else None
    package = (name or getattr(thing, "__objclass__" if is_named else "__class__", type(thing)).__module__).split(".")[
        0
    ]
    return package.lstrip("_") if package in sys.stdlib_module_names else package  # `_operator` is `operator`


def is_pure(function: Any, seen: frozenset[Any] = frozenset()) -> bool:
    """Even a number counts as state if it has a name outside the function, because the name can be bound anew."""
    if isinstance(function, private_dynamo.OPS):  # it is recorded, and runs at every step
        return True
    if _is_wrapper_of_torchs(function):
        return is_pure(function.__wrapped__, seen)
    is_code = isinstance(function, ModuleType | type) or inspect.isroutine(function)
    if is_code and (function in seen or package_of(function) in PURE_PACKAGES):
        return True
    if not isinstance(function, FunctionType):
        return False
    code, steps = function.__code__, list(_instructions(function.__code__))
    if any(s.opname in _WRITES or (s.opname == "STORE_DEREF" and s.argval in code.co_freevars) for s in steps):
        return False
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & function.__globals__.keys()
    read = [*(function.__globals__[name] for name in names), *(c.cell_contents for c in function.__closure__ or ())]
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return all(isinstance(item, _CONSTANTS) for item in defaults) and all(is_pure(f, seen | {function}) for f in read)


def _is_wrapper_of_torchs(function: Any) -> bool:
    """Such as `once_differentiable`. A user's own decorator may read anything."""
    is_wrapper = isinstance(function, FunctionType) and hasattr(function, "__wrapped__")
    return is_wrapper and str(function.__globals__.get("__name__")).startswith("torch.")


def stores_attributes(function: Any) -> bool:
    return any(step.opname == "STORE_ATTR" for step in _instructions(inspect.unwrap(function).__code__))


@lru_cache(1024)
def catches_errors(code: CodeType) -> bool:
    """Whether it has an `except` clause. A bare one drops the error as soon as it is entered."""
    names = [step.opname for step in dis.get_instructions(code)]
    return any("EXC_MATCH" in name for name in names) or ("PUSH_EXC_INFO", "POP_TOP") in pairwise(names)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
