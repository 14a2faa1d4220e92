"""Checks every file that a command will write, before it starts."""

import argparse
import os
from collections.abc import Callable

from .._core.errors import CheckmateError
from .._core.paths import as_path, check_writable, is_same_file


def check_outputs(options: argparse.Namespace, check_name: Callable[[str], object] = as_path) -> None:
    """`check_name` refuses a name for -o that has the wrong ending."""
    named = options.output if isinstance(options.output, list) else [options.output]
    others = [getattr(options, name, None) for name in ("write_model", "write_problem")]
    outputs = [path for path in (*named, *others) if path is not None]
    for at, path in enumerate(outputs):
        for read in _inputs(options):
            if is_same_file(path, read):
                raise CheckmateError(f"Cannot write {path}: that would replace the input {read}. Choose another name.")
        for other in outputs[:at]:
            if is_same_file(path, other):
                raise CheckmateError(f"Cannot write {path}: the output {other} is the same file. Choose another name.")
        if path in named:
            check_name(path)
        check_writable(path)


def _inputs(options: argparse.Namespace) -> list[str]:
    paths = [getattr(options, name, None) or "" for name in ("problem", "schedule", "model")]
    model, solvers = paths[-1], [getattr(options, "solver", None) or "", *(getattr(options, "solvers", None) or ())]
    for source in filter(None, (name.rpartition(":")[0] for name in (model, *solvers))):
        module = source.replace(".", os.sep)
        paths += [source, f"{module}.py", os.path.join(module, "__init__.py")]
    if model:
        paths += [os.path.join(model.removeprefix("hf:"), "config.json")]
    return [path for path in paths if os.path.isfile(os.path.expanduser(path))]
