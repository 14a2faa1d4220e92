"""Finds a function that is named on the command line, as `file.py:function` or `package.module:function`.

Only what the user has typed comes here, and never a name from a file.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._core.errors import CheckmateError, brief


def function_in(source: str, name: str, role: str) -> Callable[..., Any]:
    """`role` keeps the module of a model's file apart from that of a solver's."""
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve()
        if not path.is_file():
            raise CheckmateError(f"There is no file {source}.")
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(f"_checkmate_{role}", path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    else:
        sys.path.insert(0, os.getcwd())  # as `python -m` does
        module = importlib.import_module(source)
    if not callable(function := getattr(module, name, None)):
        raise CheckmateError(f"{source} has no function {brief(name)}.")
    return function


def solver_named(name: str) -> str | Callable[..., Any]:
    return _TypedSolver(name) if ":" in name else name


class _TypedSolver:
    """Another process gets its name, and loads it anew."""

    def __init__(self, name: str) -> None:
        self._name, (source, _, self.__name__) = name, name.rpartition(":")
        try:
            self._function = function_in(source, self.__name__, "solver")
        except CheckmateError:
            raise
        except Exception as error:  # the user's code can raise anything
            raise CheckmateError(f"Cannot load the solver {name}: {error!r}.") from error
        from .._solvers import check_settings  # they take a second to load

        check_settings({"solver": self._function})

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._name,)
