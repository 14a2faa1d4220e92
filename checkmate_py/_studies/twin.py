"""The copy of a model on which a study runs its steps."""

import copy
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedBuffer, is_lazy

from .._core.errors import CheckmateError
from .._frontend.api import restore
from .._measure.trainee import Trainee
from .faults import reason_of


def twin(trainee: Trainee, shares_weights: bool = False) -> Trainee:
    """Not optimized, and with its lazy layers built. A second set of weights may take room that is being measured."""
    model = trainee.model
    tensors = [*model.parameters(), *model.buffers()]
    if any(tensor.is_meta for tensor in chain(tensors, trainee.inputs)):
        raise CheckmateError(
            "The model or an input is on the meta device, and its step has to be run and measured. Build them on the "
            "CPU or a CUDA device, or call model.to_empty(device=...) and initialize the weights."
        )
    known = _not_copied(trainee) | {
        id(weight): type(weight)(weight.data, weight.requires_grad)
        for weight in model.parameters()
        if shares_weights and not is_lazy(weight)
    }
    try:
        copied = copy.deepcopy(model, known)
    except Exception as error:  # any attribute can refuse
        raise CheckmateError(
            f"Steps are run on a copy of the model, and copy.deepcopy fails with {reason_of(error)}. Remove that "
            "attribute, or give its class a __deepcopy__."
        ) from error
    made = Trainee(restore(copied), trainee.args, trainee.kwargs)
    if any(map(is_lazy, tensors)):
        _build(made, trainee)
    return made


def _not_copied(trainee: Trainee) -> dict[int, Any]:
    """Stand-ins for what PyTorch cannot copy: a lazy buffer, and a result of an earlier step, as weight_norm keeps."""
    model, known = trainee.model, dict[int, Any]()
    for item in chain(model.buffers(), *(vars(module).values() for module in model.modules())):
        if isinstance(item, UninitializedBuffer):
            known[id(item)] = cast(Any, UninitializedBuffer)(device=item.device, dtype=item.dtype)
        elif isinstance(item, Tensor) and not item.is_leaf:
            known[id(item)] = item.detach().clone()
    return known


def _build(made: Trainee, original: Trainee) -> None:
    """The original's guard puts back the generators, the inputs and any shared weights."""
    with original.undone(), torch.no_grad():
        made.model(*made.args, **made.kwargs)
    for name, tensor in (*made.model.named_parameters(), *made.model.named_buffers()):
        if is_lazy(tensor):
            raise CheckmateError(
                f"The size of {name} is unknown, as its lazy layer is never called. Build or remove it."
            )
