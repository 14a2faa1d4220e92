"""Names each call by its module, its op and its ordinal there, so that a skipped layer renumbers nothing else."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from importlib import resources
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling as is_compiling

from .._torch import private
from .._torch.private_autograd import never_compiled, next_node_number

_SHARDED = {"FSDPModule"}
_NOT_THE_USERS = tuple(f"{resources.files(package)}{os.sep}" for package in ("torch", "checkmate_py"))


class Directory:
    """The modules that a model or a function has called, from step to step. It keeps none alive but the model."""

    def __init__(self, model: nn.Module | None) -> None:
        self.buffers: set[int] = set()
        self.lines: dict[str, str] = {}  # the user's source line of each call and stage that the first forward had
        self.on_new_root: Callable[[nn.Module], object] | None = None
        self.places: dict[int, tuple[str, bool, weakref.ref[nn.Module]]] = {}  # the path, and whether it is sharded
        self._model, self._roots = model, list[weakref.ref[nn.Module]]()
        if model is not None:
            self._add(model, "")

    @property
    def roots(self) -> list[nn.Module]:
        """The outermost ones."""
        return [root for reference in self._roots if (root := reference()) is not None]

    def refresh(self) -> None:
        """Buffers may have been replaced."""
        modules = (reference() for _, _, reference in list(self.places.values()))
        tensors = (t for module in modules if module is not None for t in private.own_buffers(module).values())
        self.buffers.clear()
        self.buffers.update(private.dense_storage_keys(tensors))

    def meet(self, module: nn.Module, caller: str) -> tuple[str, bool, Any]:
        """One that is not known yet. Without weights or buffers it counts as part of its caller."""
        if next(module.parameters(), None) is None and next(module.buffers(), None) is None:
            return caller, False, None
        paths = {id(inner): path for path, inner in self._model.named_modules()} if self._model is not None else {}
        self._add(module, paths.get(id(module), f"model{len(self.roots)}"), is_root=id(module) not in paths)
        self.refresh()
        return self.places[id(module)]

    def _add(self, outer: nn.Module, prefix: str, is_root: bool = True) -> None:
        if is_root:
            self._roots = [*map(weakref.ref, self.roots), weakref.ref(outer)]
            if self.on_new_root is not None:
                self.on_new_root(outer)
        for path, module in outer.named_modules(prefix=prefix):
            is_sharded = any(kind.__name__ in _SHARDED for kind in type(module).__mro__)
            forget = partial(self.places.pop, id(module))
            self.places.setdefault(id(module), (path, is_sharded, weakref.ref(module, forget)))


class Scope:
    """Where one forward is. `unit` numbers the visit to the innermost sharded module, and is 0 outside any."""

    def __init__(self, directory: Directory) -> None:
        self.path, self.unit = "", 0
        self.changes: list[tuple[int, str, int]] = []  # autograd's next number, and the path and the unit from there
        self.node_lines: dict[int, str] = {}  # by autograd's number
        self._directory, self._thread = directory, threading.get_ident()
        self._counts: dict[str, int] = {}
        self._outer: list[tuple[nn.Module, str, int]] = []

    def name(self, op: str) -> str:
        stem = f"{self.path}/{op}" if self.path else op
        self._counts[stem] = count = self._counts.get(stem, 0) + 1
        return f"{stem}_{count}"

    @never_compiled
    def enter(self, module: nn.Module, _: Any) -> None:
        if not is_compiling() and threading.get_ident() == self._thread:
            self._outer.append((module, self.path, self.unit))
            self.path, is_sharded, _ = self._directory.places.get(id(module)) or self._directory.meet(module, self.path)
            if is_sharded:
                self.unit = len(self.changes) + 1
            self.changes.append((next_node_number(), self.path, self.unit))

    @never_compiled
    def leave(self, module: nn.Module, *_: Any) -> None:
        """Modules whose exception the model has caught never left."""
        while not is_compiling() and threading.get_ident() == self._thread and self._outer:
            entered, self.path, self.unit = self._outer.pop()
            if entered is module:
                self.changes.append((next_node_number(), self.path, self.unit))
                return


class FirstScope(Scope):
    """Also notes the user's source lines, which would slow every step."""

    def name(self, op: str) -> str:
        name, frame = super().name(op), sys._getframe()
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            frame = frame.f_back
        self._directory.lines[name] = line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        self.node_lines.setdefault(next_node_number() - 1, line)  # autograd makes a call's node before the call
        return name


def module_of(name: str) -> str:
    return name.rpartition("/")[0]
