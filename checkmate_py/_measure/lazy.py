"""Builds a model's lazy layers for a while."""

import contextlib
from collections.abc import Iterator

import torch
from torch.nn.parameter import is_lazy

from .trainee import Trainee, is_unbuilt


@contextlib.contextmanager
def lazy_layers_built(trainee: Trainee) -> Iterator[None]:
    """They are lazy again afterwards, so that the first real call draws the weights that it would have drawn."""
    model = trainee.model
    layers = [(layer, type(layer), dict(vars(layer))) for layer in model.modules() if is_unbuilt(layer)]
    tables = [(item, dict(item)) for *_, before in layers for item in before.values() if isinstance(item, dict)]
    tensors = [(x, type(x), x.data) for x in (*model.parameters(), *model.buffers()) if is_lazy(x)]
    try:
        if layers:
            with trainee.undone(), torch.no_grad():
                model(*trainee.args, **trainee.kwargs)
        yield
    finally:
        for tensor, tensor_type, data in tensors:
            tensor.data, tensor.__class__ = data, tensor_type
        for layer, layer_type, attributes in layers:
            layer.__class__ = layer_type
            tables.append((vars(layer), attributes))
        for table, entries in tables:
            table.clear()
            table.update(entries)
