"""Names the tensors in what a model returns."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from .._torch import private


def outputs_in(returned: Any, drop_logits: bool) -> dict[str, Tensor]:
    """Other objects than containers, such as a distribution, are opened only if nothing else needs a gradient."""
    found = dict(_tensors_in(returned, (), drop_logits, None))
    if not any(tensor.requires_grad for tensor in found.values()):
        found = dict(_tensors_in(returned, (), drop_logits, set()))
    return {f"output {'.'.join(path) or 0}": tensor for path, tensor in found.items()}


def _tensors_in(
    item: Any, path: tuple[str, ...], drop_logits: bool, opened: set[int] | None
) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(item, Tensor):
        yield path, item
    elif isinstance(item, Mapping):
        is_dropped = drop_logits and item.get("loss") is not None
        parts = ((key, part) for key, part in item.items() if not (is_dropped and key == "logits"))
    elif isinstance(item, list | tuple):
        parts = enumerate(item)
    elif is_dataclass(item):
        parts = ((field.name, getattr(item, field.name, None)) for field in fields(item))
    elif leaves := [leaf for leaf in private.tree_leaves(item) if leaf is not item]:
        parts = enumerate(leaves)
    elif opened is not None and id(item) not in opened and not isinstance(item, nn.Module | ModuleType | type):
        opened.add(id(item))
        parts = sorted(getattr(item, "__dict__", {}).items())
    for key, part in parts:
        yield from _tensors_in(part, (*path, str(key)), drop_logits, opened)
